"""The room that a store has on its disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from shmbuf.budget.limits.declared import cap_bytes
from shmbuf.budget.limits.host import memory_type
from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError, ShmbufError
from shmbuf.support.arguments import FrozenMap
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes, printable

MAX_DISK = "max_disk"  # the name of the limit, where the user's cap is what binds
_LEFT_FREE_DIVISOR = 10
_STAT_BLOCK_BYTES = 512
_STORE_DEPTH = 2


class Disk(NamedTuple):
    """The disk that a store is on. Space that the store already uses counts as available to it."""

    path: str
    limit: Limit
    max_disk: int | None = None
    left_free_bytes: int = 0  # of the file system, when no ``max_disk`` is given
    spared_bytes: int = 0  # how much of that is free now
    problem: str = ""  # why no store can be there, with the remedy
    resumed_rows: Mapping[str, int] = FrozenMap({})  # that each buffer is about to be loaded with


def store_path(store: object) -> str:
    """Returns the absolute path that ``store=`` names."""
    if not isinstance(store, str | os.PathLike) or not (path := os.fsdecode(store)) or "\0" in path:
        raise SchemaError(
            f"store must be the path of a directory on a disk, such as 'runs/7', got {store!r:.200}"
        )
    if "://" in path:
        raise SchemaError(
            f"store={path!r:.200} looks like a URL. A store is a directory on a mounted disk"
        )
    return os.path.realpath(os.path.expanduser(path))


def disk_of(store: object, max_disk: Size | None, elsewhere: bool = False) -> Disk | None:
    """Reads the room for a store, which need not exist yet. ``elsewhere`` reads nothing."""
    if store is None:
        if max_disk is not None:
            raise SchemaError("max_disk limits a store, so pass store= too")
        return None
    path = store_path(store)
    cap = None if max_disk is None else cap_bytes(max_disk, "max_disk")
    if elsewhere:
        unknown = Limit("disk", "disk", "max_disk", known=False, note="not given")
        return Disk(path, Limit(MAX_DISK, "disk", "max_disk", cap, 0) if cap else unknown, cap)
    existing = path
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    try:
        status = os.statvfs(existing)
    except OSError as error:
        raise ShmbufError(
            f"the store {printable(path)} cannot be used ({error.strerror}); choose another"
        ) from None
    held, free = _held_bytes(path), status.f_bavail * status.f_frsize
    left_free = 0 if cap else status.f_blocks * status.f_frsize // _LEFT_FREE_DIVISOR
    room = held + max(0, free - left_free)
    if cap and (cap <= room or not status.f_blocks):
        limit = Limit(MAX_DISK, "disk", path, cap, 0)
    elif status.f_blocks:
        note = f"{format_bytes(free)} free"
        note += f", and {format_bytes(left_free)} must stay free" * bool(left_free)
        note += f"; the store has {format_bytes(held)} already" * bool(held)
        limit = Limit("disk", "disk", path, room, 0, note=note)
    else:
        limit = Limit("disk", "disk", path, known=False, note="its file system reports no size")
    return Disk(path, limit, cap, left_free, min(free, left_free), _problem(path, existing, status))


def _problem(path: str, existing: str, status: os.statvfs_result) -> str:
    remedy = "Give store= a directory on a disk that this user may write to."
    if not os.path.isdir(existing):
        return (
            f"The store cannot be at {printable(path)}: {printable(existing)} is a file. {remedy}"
        )
    if kind := memory_type(existing):
        return (
            f"The store {printable(path)} would be on a {kind}, which is memory. It would count "
            f"against the memory limit, and be lost with the machine. {remedy}"
        )
    if status.f_flag & os.ST_RDONLY:
        return f"The store {printable(path)} is on a read-only mount. {remedy}"
    if not os.access(existing, os.W_OK | os.X_OK, effective_ids=True):
        return f"This user may not write to {printable(existing)}, for the store. {remedy}"
    return ""


def _held_bytes(path: str) -> int:
    """Returns what the store at that path takes. Its owner may be deleting files meanwhile."""

    def below(folder: str, depth: int) -> int:
        total = 0
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    total += entry.stat(follow_symlinks=False).st_blocks * _STAT_BLOCK_BYTES
                    if depth and entry.is_dir(follow_symlinks=False):
                        total += below(entry.path, depth - 1)
        return total

    return below(path, _STORE_DEPTH) if os.path.isfile(os.path.join(path, "manifest")) else 0
