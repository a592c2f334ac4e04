"""Large files that get their name only when they are whole, and take little memory meanwhile."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import math
import os
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from shmbuf.errors import ShmbufError
from shmbuf.support.linux import O_TMPFILE
from shmbuf.support.text import format_bytes

if TYPE_CHECKING:
    from typing_extensions import Buffer

# Unwritten page cache counts against a cgroup, and cannot be dropped until it is on disk.
MOST_DIRTY_BYTES = 8 << 20
_ABANDONED_SECONDS = 3600

# Given a file's final path and the bytes written so far, returns the size that it may reach.
Room = Callable[[Path, int], float]
_REMEDIES = {
    errno.ENOSPC: "make room for both",
    errno.EDQUOT: "make room for both",
    errno.ENOMEM: "give the job more memory",
}


def unlimited(path: Path, written_bytes: int) -> float:
    return math.inf


class UncachedFile(io.BufferedRandom):
    """A file that syncs and drops its page cache each time that much has been written."""

    def __init__(self, descriptor: int, most_dirty_bytes: int = MOST_DIRTY_BYTES) -> None:
        super().__init__(io.FileIO(descriptor, "r+"))
        self._dirty_bytes, self._most_dirty_bytes = 0, most_dirty_bytes

    def write(self, data: Buffer, /) -> int:
        count = (view := memoryview(data)).nbytes
        if self._dirty_bytes + count >= self._most_dirty_bytes:
            view = view.cast("B")
            while len(view) >= (room := self._most_dirty_bytes - self._dirty_bytes):
                super().write(view[:room])
                self.sync()
                view = view[room:]
        self._dirty_bytes += super().write(view)
        return count

    def sync(self) -> None:
        self.flush()
        os.fdatasync(self.fileno())
        os.posix_fadvise(self.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._dirty_bytes = 0


class PartFile(UncachedFile):
    """A private file being written. It has no name, and so dies with its process, where the file
    system supports O_TMPFILE."""

    def __init__(self, path: Path, room: Callable[[int], float], most_dirty_bytes: int) -> None:
        self._room, self._allowed_bytes = room, 0.0
        self._path, descriptor = path, None
        with contextlib.suppress(OSError):  # not every file system has unnamed files
            descriptor = os.open(path.parent, O_TMPFILE | os.O_RDWR, 0o600)
        self._named = descriptor is None
        if descriptor is None:
            descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        super().__init__(descriptor, most_dirty_bytes)
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(self, fcntl.LOCK_EX)

    def write(self, data: Buffer, /) -> int:
        """Rechecks the room after each `MOST_DIRTY_BYTES`, since others may be taking it too."""
        if (end := self.tell() + memoryview(data).nbytes) > self._allowed_bytes:
            if end > (most := self._room(self.tell())):
                raise OSError(
                    errno.ENOMEM,
                    "that directory is in memory, and the job's limit leaves only "
                    f"{format_bytes(most)} for a file there",
                )
            self._allowed_bytes = most if most == math.inf else min(most, end + MOST_DIRTY_BYTES)
        return super().write(data)

    def finish(self) -> Path:
        """Puts it on disk, and returns a hidden path to rename or link it from."""
        self.sync()
        if not self._named:
            # Naming any directory descriptor makes Python use linkat, which can follow /proc.
            os.link(f"/proc/self/fd/{self.fileno()}", self._path, src_dir_fd=self.fileno())
        return self._path


@contextlib.contextmanager
def part_file(
    folder: Path, name: str, room: Room = unlimited, most_dirty_bytes: int = MOST_DIRTY_BYTES
) -> Iterator[PartFile]:
    """Yields a file that will become ``name``. It first removes parts left by killed writers."""
    prefix, host = f".{name[:50]}.shmbuf-", f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"
    for other in folder.glob(".*.shmbuf-" + "[0-9a-f]" * 16 + ".part"):
        _remove_if_abandoned(other, other.name.startswith(prefix) or host in other.name)
    path = folder / f"{prefix}{host}{os.urandom(4).hex()}.part"
    try:
        with PartFile(path, lambda written: room(folder / name, written), most_dirty_bytes) as file:
            yield file
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def _remove_if_abandoned(part: Path, trust_lock: bool) -> None:
    """Removes a part file that nobody has locked.

    Another host's lock may not show here, and an empty part may be about to be locked, so those are
    removed only when they are old.
    """
    with contextlib.suppress(OSError), part.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(file.fileno())
        if (trust_lock and status.st_size) or time.time() - status.st_mtime > _ABANDONED_SECONDS:
            part.unlink()


class SaveFailed(ShmbufError, OSError):
    pass


@contextlib.contextmanager
def atomic_write(
    path: str | os.PathLike[str], room: Room, most_dirty_bytes: int
) -> Iterator[BinaryIO]:
    """Replaces a file so that its name always leads to the old one or to the whole new one."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if target.exists() and not target.is_file():
            raise SaveFailed(f"{path} is not a regular file; name the snapshot's own file")
        target.parent.mkdir(parents=True, exist_ok=True)
        with part_file(target.parent, target.name, room, most_dirty_bytes) as file:
            yield file
            file.finish().replace(target)
        _sync_directory(target.parent)
    except OSError as error:
        if isinstance(error, ShmbufError):
            raise
        remedy = _REMEDIES.get(error.errno or 0, "check the path")
        raise SaveFailed(
            error.errno,
            f"could not save to {path}: {error.strerror}. An earlier snapshot there is untouched; "
            f"{remedy}, or save to another place",
        ) from error


def _sync_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
