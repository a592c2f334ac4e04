"""One self-erasing line of progress, for work that turns out to be long."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from shmbuf.support.text import format_bytes

_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1


@contextlib.contextmanager
def progress(doing: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the bytes done. It draws only on a terminal."""
    stream = sys.stderr
    on_terminal = stream is not None and not stream.closed and stream.isatty()
    due = time.monotonic() + _QUIET_SECONDS
    drawn = False

    def show(done_bytes: int) -> None:
        nonlocal due, drawn
        if on_terminal and time.monotonic() >= due:
            due, drawn = time.monotonic() + _REDRAW_SECONDS, True
            share = min(1.0, done_bytes / max(1, total_bytes))
            stream.write(f"\rshmbuf: {doing} {format_bytes(total_bytes)}: {share:.0%}\x1b[K")
            stream.flush()

    try:
        yield show
    finally:
        if drawn:
            stream.write("\r\x1b[K")
            stream.flush()
