"""One directory of a store, and the steps by which its files are changed safely."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from shmbuf.errors import CorruptSegment
from shmbuf.format.store import DRAFT_SUFFIX
from shmbuf.support.atomic_write import UncachedFile
from shmbuf.support.text import printable

_PIECE_BYTES = 1 << 20


class DamagedFile(CorruptSegment):
    path: str
    problem: str


def damaged(path: str, problem: object) -> DamagedFile:
    error = DamagedFile(
        f"the store's file {printable(path)} cannot be used: {problem}. Put back a copy of it, or "
        "run `shmbuf inspect` on the store to see which checkpoints are whole"
    )
    error.path, error.problem = path, str(problem)
    return error


def pieces(file: BinaryIO, start: int = 0, stop: int = sys.maxsize) -> Iterator[bytes]:
    """Yields a range of a file's bytes, without moving its offset."""
    while piece := os.pread(file.fileno(), min(_PIECE_BYTES, stop - start), start):
        start += len(piece)
        yield piece


class Folder:
    """An open directory.

    Files are found through its descriptor, so a `chdir` or a rename cannot misdirect a write.
    """

    descriptor = -1

    def __init__(self, path: str, parent: Folder | None = None) -> None:
        self.path = parent.path_of(path) if parent else path
        within = parent.descriptor if parent else None
        self.descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=within)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def is_in_place(self) -> bool:
        """Whether its path still leads to it, which is how other processes find its files."""
        try:
            return os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))
        except OSError:
            return False

    def names(self) -> list[str]:
        # Listing moves a descriptor's offset, which threads and forks would share.
        with contextlib.closing(Folder(".", self)) as own:
            return os.listdir(own.descriptor)

    def size(self, name: str) -> int | None:
        """Returns None if there is no such file."""
        try:
            return os.stat(name, dir_fd=self.descriptor).st_size
        except FileNotFoundError:
            return None

    def folder(self, name: str, *, make: bool = False) -> Folder:
        if make:
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=self.descriptor)
        try:
            return Folder(name, self)
        except (FileNotFoundError, NotADirectoryError):
            raise damaged(self.path_of(name), "the directory is missing") from None

    def open(self, name: str, flags: int) -> int:
        """Returns a descriptor. It does not block if the name turns out to be a FIFO."""
        return os.open(name, flags | os.O_NONBLOCK, 0o600, dir_fd=self.descriptor)

    def read(self, name: str) -> BinaryIO:
        """Opens a file that must be there, or else its draft. See `finish_replacing`."""
        for each in (name, name + DRAFT_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                descriptor = self.open(each, os.O_RDONLY)
                break
        else:
            raise damaged(self.path_of(name), "it is missing")
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise damaged(self.path_of(name), "it is not a regular file")
        return open(descriptor, "rb")

    def create(self, name: str) -> int:
        """Returns the descriptor of a new file.

        It removes any old file of that name first, since that one's pages may have failed to sync.
        """
        self.remove(name)
        return self.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL)

    def sync(self) -> None:
        try:
            os.fsync(self.descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # some file systems have no sync for directories
                raise

    def rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def replace(self, name: str, contents: Iterable[bytes]) -> None:
        """Replaces a file durably. After a crash it has the old contents or all of the new."""
        self.write_draft(name, contents)
        self.put_in_place(name)

    def write_draft(self, name: str, contents: Iterable[bytes]) -> None:
        with UncachedFile(self.create(name + DRAFT_SUFFIX)) as file:
            for piece in contents:
                file.write(piece)
            file.sync()

    def put_in_place(self, name: str) -> None:
        self.rename(name + DRAFT_SUFFIX, name)
        self.sync()

    def finish_replacing(self, name: str) -> None:
        """Call this for a file that has been read and verified, before it is replaced again.

        NFS renames over an open file in two steps, so a crash can leave only the finished draft.
        """
        if self.size(name) is None:
            self.put_in_place(name)

    def shorten(self, name: str, size: int) -> None:
        """Truncates a file, so that it can be appended to from that size on.

        If a backup has a hard link to the file, it is copied instead, so that the backup does not
        change.
        """
        with self.read(name) as file:
            status = os.fstat(file.fileno())
            if status.st_nlink > 1:
                self.write_draft(name, pieces(file, 0, size))
        if status.st_nlink > 1:
            self.put_in_place(name)
        elif status.st_size != size:
            with open(self.open(name, os.O_WRONLY), "wb") as written:
                written.truncate(size)
                os.fdatasync(written.fileno())

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.descriptor)

    def empty(self, name: str) -> None:
        """Frees a file's space even if readers have it open, unless a backup links to it."""
        with contextlib.suppress(FileNotFoundError):
            descriptor = self.open(name, os.O_WRONLY)
            try:
                if os.fstat(descriptor).st_nlink == 1:
                    os.ftruncate(descriptor, 0)
            finally:
                os.close(descriptor)
