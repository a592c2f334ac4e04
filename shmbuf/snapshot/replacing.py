"""Replacing a file so that its name always leads to the old one or to the whole new one."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shmbuf.errors import ShmbufError


class SaveFailed(ShmbufError, OSError):
    pass


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    part = target.with_name(f"{_part_prefix(target)}{os.urandom(8).hex()}.part")
    try:
        if target.exists() and not target.is_file():
            raise SaveFailed(f"{path} is not a regular file; name the snapshot's own file")
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_parts(target)
        with open(part, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            os.fsync(file.fileno())
            part.replace(target)
        _sync_directory(target.parent)
    except OSError as error:
        if isinstance(error, ShmbufError):
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise SaveFailed(
            error.errno,
            f"could not save to {path}: {error.strerror}. An earlier snapshot there is untouched; "
            f"{'make room for both' if full else 'check the path'}, or save to another place",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            part.unlink()


def _part_prefix(target: Path) -> str:
    return f".{target.name[:50]}.shmbuf-"


def _remove_abandoned_parts(target: Path) -> None:
    """A saver that was killed leaves its part unlocked."""
    for part in target.parent.glob(f"{glob.escape(_part_prefix(target))}*.part"):
        with contextlib.suppress(OSError), part.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:  # an empty one may be just about to be locked
                part.unlink()


def _sync_directory(directory: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
