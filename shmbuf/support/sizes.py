"""Sizes and counts, read as people type them and written as platforms want them."""

from __future__ import annotations

import math
import numbers
import re
from typing import TYPE_CHECKING, TypeAlias

from shmbuf.errors import SchemaError
from shmbuf.support.arguments import whole_number
from shmbuf.support.forking import importing

if TYPE_CHECKING:
    from fractions import Fraction

Size: TypeAlias = int | float | str

MIB, GIB = 1 << 20, 1 << 30

_MOST = 1 << 62
_PREFIXES = "kmgtp"
# Every actor imports this module and few parse a text, so that work waits for the first one.
_QUANTITY = r"""(?ax)
        (?P<digits> [+-]? (?: [1-9]\d{0,2} (?P<mark>[,' ]) \d{3} (?:(?P=mark)\d{3})* (?:\.\d*)?
                            | \d+ (?:_\d+)* (?:\.\d*)?
                            | \.\d+ )
                   (?: e[+-]?\d{1,3} )? )
        \ ? (?: (?P<prefix>[kmgtp]) (?P<binary>i)? )? (?P<bytes>b|bytes?)?"""


def parse_size(size: int | float | str, name: str = "a size") -> int:
    """Bytes from a number or a text. ``8g``, ``8Gi`` and ``8GiB`` are binary; ``8 GB`` is not."""
    amount: Fraction | float | None = None
    if isinstance(size, str):
        if match := _match(size):
            decimal = bool(match["bytes"]) and not match["binary"]
            amount = _amount(match, 1000 if decimal else 1024)
    elif isinstance(size, numbers.Integral) and not isinstance(size, bool):
        amount = int(size)
    elif isinstance(size, numbers.Real) and not isinstance(size, bool) and math.isfinite(size):
        amount = float(size)
    if amount is None:
        raise SchemaError(
            f"{name} must be a number of bytes or a text such as '512m', '1.5Gi' or '8 GB', "
            f"got {size!r:.100}"
        )
    return whole_number(name, math.floor(amount), 0, _MOST)


def parse_number(text: str, name: str) -> int | float:
    """A number such as ``1e6``, ``1_000_000``, ``1,000,000``, ``1M``, ``1Mi`` or ``0.99``."""
    match = _match(text)
    if not match or match["bytes"]:
        raise SchemaError(
            f"{name} must be a number such as 4096, 1_000_000, 1e6, 100k or 0.99, got {text!r:.100}"
        )
    amount = _amount(match, 1024 if match["binary"] else 1000)
    if abs(amount) > 1e300:
        raise SchemaError(f"{name} is too large: {text!r:.100}")
    return int(amount) if amount.denominator == 1 else float(amount)


def parse_count(text: str, name: str, least: int = 1) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text.strip()):
        raise SchemaError(f"{name} is ambiguous: write {text.strip()!r} without the point")
    return whole_number(name, parse_number(text, name), least)


def _match(text: str) -> re.Match[str] | None:
    return re.fullmatch(_QUANTITY, " ".join(text.lower().split())) if len(text) <= 100 else None


def _amount(match: re.Match[str], base: int) -> Fraction:
    with importing:
        from fractions import Fraction

    power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
    scale: int = base**power
    return Fraction(re.sub(r"[_,' ]", "", match["digits"])) * scale


def setting(size_bytes: int, mib: str, gib: str) -> str:
    """A size rounded up to a round figure, with a platform's own suffixes."""
    if size_bytes > 4 * GIB:
        return f"{-(-size_bytes // GIB)}{gib}"
    step = 256 if size_bytes > GIB else 16
    mebibytes = -(-size_bytes // (step * MIB)) * step
    return f"{mebibytes}{mib}" if mebibytes % 1024 else f"{mebibytes // 1024}{gib}"
