"""Sizes and counts, read as people type them and written as platforms want them."""

from __future__ import annotations

import math
import numbers
import re
from typing import TYPE_CHECKING, TypeAlias

from shmbuf.errors import SchemaError
from shmbuf.support.arguments import whole_number
from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from fractions import Fraction

Size: TypeAlias = int | float | str

MIB, GIB = 1 << 20, 1 << 30

_MOST = 1 << 62
_MOST_BARE_MIB = 1 << 16  # Slurm takes a bare number as MiB, and its users write them so
_PREFIXES = "kmgtp"
_MARKS = {".": "point", ",": "comma"}
# Every actor imports this module and few parse a text, so that work waits for the first one.
_QUANTITY = r"""(?ax)
        (?P<digits> [+-]? (?: [1-9]\d{0,2} (?P<mark>[,' ]) \d{3} (?:(?P=mark)\d{3})* (?:\.\d*)?
                            | \d+ (?:_\d+)* (?:\.\d*)?
                            | \.\d+ )
                   (?: e[+-]?\d{1,3} )? )
        \ ? (?: (?P<prefix>[kmgtp]) (?P<binary>i)? )? (?P<bytes>b|bytes?)?"""


def parse_size(size: int | float | str, name: str = "a size") -> int:
    """Reads a size in bytes.

    Args:
        size: A number of bytes, or a text with a unit. ``8g``, ``8Gi`` and ``8GiB`` are binary,
            and ``8 GB`` is decimal.
        name: What an error calls it.

    Returns:
        The bytes, rounded down.

    Raises:
        SchemaError: It is no size, or it could be read in two ways, as ``1,500GB`` and ``1.5`` can.
    """
    amount: Fraction | float | None = None
    if isinstance(size, str):
        _refuse_ambiguous(size, name, grouped_units="km")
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
    if 0 < amount < 1024 and amount % 1 and not _has_prefix(size):
        raise _needs_unit(size, name)
    return whole_number(name, math.floor(amount), 0, _MOST)


def parse_reserve(size: Size, name: str = "reserve") -> int:
    """`parse_size` for what heaps will grow by. A small bare number was meant in MiB or GiB."""
    amount = parse_size(size, name)
    if 0 < amount <= (_MOST_BARE_MIB if isinstance(size, str) else 512) and not _has_prefix(size):
        raise _needs_unit(size, name)
    return amount


def parse_number(text: str, name: str) -> int | float:
    """A number such as ``1e6``, ``1_000_000``, ``1,000,000``, ``1M``, ``1Mi`` or ``0.99``."""
    _refuse_decimal_comma(text, name)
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
    _refuse_ambiguous(text, name, grouped_units="k")
    return whole_number(name, parse_number(text, name), least)


def _refuse_ambiguous(text: str, name: str, grouped_units: str) -> None:
    """Raises for a number such as ``1,500``, whose separator could mark thousands or decimals.

    With no unit, or one of the ``grouped_units``, people most likely mean thousands. With a larger
    unit they most likely mean decimals. A text passes only if its English reading is the likely
    one.
    """
    _refuse_decimal_comma(text, name)
    found = re.fullmatch(r"(?ai)\+?([1-9]\d{0,2})([.,])(\d{3})\s?([a-df-z][a-z]*)?", text.strip())
    if not found:
        return
    whole, mark, rest, unit = found.groups("")
    is_large = unit != "" and unit[0].lower() in set(_PREFIXES) - set(grouped_units)
    if is_large if mark == "," else not is_large or rest == "000":
        decimal = f"{whole}.{rest}".rstrip("0").rstrip(".")
        other = f", or {decimal}{unit}" if rest.endswith("0") or is_large else ""
        raise SchemaError(
            f"{name} is ambiguous: in {text.strip()!r} the {_MARKS[mark]} could mark thousands or "
            f"decimals. Write {whole}{rest}{unit}{other}"
        )


def _refuse_decimal_comma(text: str, name: str) -> None:
    if not _match(text) and _match(with_point := text.replace(",", ".")):
        raise SchemaError(
            f"{name} is ambiguous: {text!r} has a comma that does not mark thousands. For "
            f"decimals write {with_point.strip()}"
        )


def _has_prefix(size: Size) -> bool:
    return isinstance(size, str) and bool((match := _match(size)) and match["prefix"])


def _needs_unit(size: Size, name: str) -> SchemaError:
    number = str(size).strip().lower().rstrip("bytes ")
    return SchemaError(
        f"{name} is ambiguous: {number} with no unit would be read as bytes. Write "
        f"'{number}GiB' or '{number}MiB'"
    )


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
