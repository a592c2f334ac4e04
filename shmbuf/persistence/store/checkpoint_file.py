"""A file that is being written for a checkpoint."""

from __future__ import annotations

import functools
import os
import zlib
from typing import TYPE_CHECKING

from shmbuf.format.store import StoredFile
from shmbuf.persistence.store.folder import Folder, pieces
from shmbuf.support.atomic_write import UncachedFile
from shmbuf.support.disk_errors import explaining

if TYPE_CHECKING:
    from typing_extensions import Buffer


class CheckpointFile(UncachedFile):
    """A file that computes its checksum as it is written. It is reread only after a seek."""

    def __init__(self, folder: Folder, name: str, most_dirty_bytes: int) -> None:
        super().__init__(folder.create(name), most_dirty_bytes)
        self._store, self._name = os.path.dirname(folder.path), name
        self._checksum, self._summed_bytes = 0, 0
        self._is_summed = True
        self._finished: StoredFile | None = None

    def write(self, data: Buffer, /) -> int:
        with explaining(self._store):
            self._is_summed &= self.tell() == self._summed_bytes
            count = super().write(data)
        self._checksum = zlib.crc32(data, self._checksum)
        self._summed_bytes += count
        return count

    def finish(self) -> StoredFile:
        """Makes its bytes durable, and closes it."""
        if not self._finished:
            with explaining(self._store):
                self.flush()
                size = os.fstat(self.fileno()).st_size
                if not self._is_summed or size != self._summed_bytes:
                    self._checksum = functools.reduce(
                        lambda checksum, piece: zlib.crc32(piece, checksum), pieces(self), 0
                    )
                self.sync()
                super().close()
            self._finished = StoredFile(self._name, size, self._checksum)
        return self._finished

    def close(self) -> None:
        if not self.closed:
            self.finish()

    def abandon(self) -> None:
        """Closes it, and writes nothing more."""
        self.raw.close()

    __del__ = abandon
