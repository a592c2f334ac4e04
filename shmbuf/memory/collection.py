"""Finding arenas, and removing those that are dead.

An arena that is not kept is dead for good once its owner's lock is gone, since only a kept one
can be adopted. So no lock is needed to keep that verdict true until the name is removed.
"""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from typing import Literal

from shmbuf.errors import CorruptSegment, NameTaken, NotFound
from shmbuf.format.header import has_magic, read_header
from shmbuf.format.words import OWNER_BYTE
from shmbuf.memory.locks import has_peers, is_locked
from shmbuf.memory.names import Address, OtherUsersFile, checked_name, names_in
from shmbuf.memory.reservation import DRAFT_PREFIX
from shmbuf.support.deadline import poll
from shmbuf.support.directory import resolve_directory

State = Literal["live", "kept", "orphaned", "dead", "foreign"]

_ORPHANS_SECONDS = 2.0
_DRAFT_UNLOCKED_SECONDS = 5.0


@dataclass(frozen=True)
class ArenaFile:
    """``orphaned`` has peers but no owner; ``foreign`` is another user's, or not a known format."""

    name: str
    size: int
    uid: int
    state: State


def _state(descriptor: int) -> State:
    kept = read_header(descriptor).kept
    if is_locked(descriptor, OWNER_BYTE):
        return "live"
    if kept:
        return "kept"
    return "orphaned" if has_peers(descriptor) else "dead"


def survey(
    directory: str | os.PathLike[str] | None = None, *, other_users: bool = False
) -> list[ArenaFile]:
    directory, files = resolve_directory(directory), []
    for name in names_in(directory):
        address = Address(directory, name)
        state: State = "foreign"
        with (
            contextlib.suppress(OSError, CorruptSegment),
            address.opened(other_users=other_users) as descriptor,
        ):
            state = _state(descriptor)
        with contextlib.suppress(OSError):
            status = os.lstat(address.path)
            files.append(ArenaFile(name, status.st_size, status.st_uid, state))
    return files


def collect_garbage(
    *, directory: str | os.PathLike[str] | None = None, other_users: bool = False
) -> list[str]:
    """Removes the arenas that have no owner and no peer and are not kept. Returns their names."""
    directory, removed = resolve_directory(directory), []
    for name in names_in(directory):
        address = Address(directory, name)
        with (
            contextlib.suppress(OSError, CorruptSegment),
            address.opened(other_users=other_users) as descriptor,
        ):
            if _state(descriptor) == "dead" and address.remove(descriptor):
                removed.append(name)
    for name in names_in(directory, DRAFT_PREFIX):
        _collect_draft(Address(directory, name, DRAFT_PREFIX))
    return removed


def _collect_draft(address: Address) -> None:
    with contextlib.suppress(OSError, CorruptSegment), address.opened() as descriptor:
        age = time.time() - os.fstat(descriptor).st_mtime
        if age > _DRAFT_UNLOCKED_SECONDS and not is_locked(descriptor, OWNER_BYTE):
            address.remove(descriptor)


def free_name(address: Address) -> None:
    """Clears the way for a new arena, or says why the name cannot be had."""
    try:
        with address.opened() as descriptor:
            state = _state(descriptor)
            if state == "live":
                raise NameTaken(
                    f"{address.path} has a live owner; use another name, or name=None for a "
                    "unique one"
                )
            if state == "kept":
                raise NameTaken(
                    f"{address.path} is a kept arena; take it over with if_exists='adopt', or "
                    f"remove it with shmbuf.unlink({address.name!r})"
                )
            # The last run's peers are about to notice and leave, and its memory goes with them.
            poll(lambda: not has_peers(descriptor), _ORPHANS_SECONDS)
            if not address.remove(descriptor) and address.names(descriptor):
                raise NameTaken(
                    f"{address.path} is dead, but a stopped process is in the midst of removing "
                    "it; end that process or use another name"
                )
    except (OtherUsersFile, CorruptSegment) as error:
        raise NameTaken(
            f"the name {address.name!r} is taken, by a file that is not ours to "
            f"remove ({error}); use another name"
        ) from None
    except NotFound:
        pass


def unlink(name: str, *, directory: str | os.PathLike[str] | None = None) -> None:
    """Removes an arena's name, kept or not. Its memory is freed when its last peer has left."""
    address = Address(resolve_directory(directory), checked_name(name))
    with address.opened() as descriptor:
        if not has_magic(descriptor):
            raise CorruptSegment(f"{address.path} is not a shmbuf arena, so it was left alone")
        if not address.remove(descriptor) and address.names(descriptor):
            raise NameTaken(
                f"could not remove {address.path}: the mount forbids it, or a stopped process is "
                "in the midst of removing it; check the permissions, or end that process"
            )
