"""Wording shared by messages and reports, and the "shmbuf" logger."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from logging import Logger


def printable(text: object) -> str:
    """Escapes control characters, so that untrusted text is safe on a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def format_bytes(count: float) -> str:
    """Writes a size in binary units, as shmbuf's own reports do.

    Args:
        count: A number of bytes.

    Returns:
        A text such as ``1.68 GiB``.
    """
    if abs(count) < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):  # noqa: B007
        count /= 1024
        if abs(count) < 1024:
            break
    return f"{count:.{2 if abs(count) < 10 else 1}f} {unit}"


def listing(names: Iterable[object], most: int = 20) -> str:
    """Quoted names for a message, cut short when there are many."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest if quoted else "none"


def suggestion(wrong: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest known name, or nothing when none is near."""
    with importing:
        import difflib

    nearest = difflib.get_close_matches(str(wrong)[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def aligned(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """A table as lines of text. ``alignments`` has ``<`` or ``>`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in rows]


def logger() -> Logger:
    """Most actors never log, so `logging` is imported at the first message."""
    with importing:
        import logging

    return logging.getLogger("shmbuf")
