"""Temporary storage for a dump's steps, which are copied newest first and written oldest first."""

from __future__ import annotations

import contextlib
import errno
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shmbuf.support.atomic_write import PartFile, part_file
from shmbuf.support.locks import importing

PIECE_BYTES = 512 << 10  # the most that is copied at once
IN_MEMORY_BYTES = 3 << 20
# Where files are memory, the spool and then the dump each take this much of the headroom at most.
_SHARE_OF_HEADROOM = 0.25


class Spool(contextlib.ExitStack):
    """A stream of bytes, of which the first 3 MiB are in memory and the rest in a temporary file.

    A usual dump is thus copied with no wait for the disk. ``tick`` is called for each piece.
    """

    def __init__(self, directory: str | os.PathLike[str] | None, tick: Callable[[], None]) -> None:
        super().__init__()
        self._directory = directory
        self._tick = tick
        self._head = np.empty(IN_MEMORY_BYTES, np.uint8)
        self._tail: PartFile | None = None
        self._most_bytes = math.inf
        self.size = 0

    def append(self, piece: NDArray[np.uint8]) -> None:
        """Adds bytes at the end. Raises `OSError` when there is no more room."""
        room = self._head[self.size :][: len(piece)]
        room[:] = piece[: len(room)]
        if len(rest := piece[len(room) :]):
            tail = self._tail or self._open_tail()
            if self.size + len(piece) > self._most_bytes:
                raise OSError(errno.ENOMEM, "the directory is in memory, and too little is free")
            tail.write(rest.data)
        self.size += len(piece)
        self._tick()

    def _open_tail(self) -> PartFile:
        with importing:
            import tempfile

            from shmbuf.peers.job_limits import room_for_dump

        folder = Path(self._directory or tempfile.gettempdir())
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._most_bytes = _SHARE_OF_HEADROOM * room_for_dump(folder / "nan_dump", 0)
        self._tail = self.enter_context(part_file(folder, "nan_dump"))
        return self._tail

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        for first in range(start, stop, PIECE_BYTES):
            last = min(first + PIECE_BYTES, stop)
            yield self._head[first:last].tobytes()
            if self._tail and last > IN_MEMORY_BYTES:
                offset = self._tail.seek(max(0, first - IN_MEMORY_BYTES))
                yield self._tail.read(last - IN_MEMORY_BYTES - offset)
                os.posix_fadvise(self._tail.fileno(), offset, last - first, os.POSIX_FADV_DONTNEED)
            self._tick()

    def end_copying(self) -> None:
        """Syncs the file, so that its dirty pages and the dump's are never in memory at once."""
        if self._tail:
            self._tail.sync()
