"""Replacing a file so that its name always leads to the old one or to the whole new one."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shmbuf.errors import ShmbufError
from shmbuf.support.part_file import Room, part_file

_REMEDIES = {
    errno.ENOSPC: "make room for both",
    errno.EDQUOT: "make room for both",
    errno.ENOMEM: "give the job more memory",
}


class SaveFailed(ShmbufError, OSError):
    pass


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], room: Room) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if target.exists() and not target.is_file():
            raise SaveFailed(f"{path} is not a regular file; name the snapshot's own file")
        target.parent.mkdir(parents=True, exist_ok=True)
        with part_file(target.parent, target.name, room) as file:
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
