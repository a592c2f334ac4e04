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
from shmbuf.format.header import Anonymous, Header, has_magic, read_header
from shmbuf.format.words import OWNER_BYTE, PENDING_BYTE
from shmbuf.memory import system_v
from shmbuf.memory.locks import LockHolder, has_peers, is_locked, is_locked_here
from shmbuf.memory.names import (
    DRAFT_PREFIX,
    PENDING_PREFIX,
    Address,
    OtherUsersFile,
    checked_name,
    names_in,
)
from shmbuf.support.arguments import resolve_directory
from shmbuf.support.deadline import poll
from shmbuf.support.locks import importing
from shmbuf.support.text import logger

State = Literal["live", "kept", "orphaned", "dead", "foreign"]

_ORPHANS_SECONDS = 2.0
_DRAFT_UNLOCKED_SECONDS = 5.0


@dataclass(frozen=True)
class ArenaFile:
    """An arena's file, as ``shmbuf ls`` lists it.

    The state ``orphaned`` has peers but no owner. ``foreign`` is another user's file, or not a
    known format. ``size`` is the memory that it holds, with an anonymous arena's segment unless it
    is dead.
    """

    name: str
    size: int
    uid: int
    state: State
    header: Header | None = None


def state_of(descriptor: int) -> State:
    header = read_header(descriptor)
    if is_locked(descriptor, OWNER_BYTE):
        return "live"
    if has_peers(descriptor):
        return "kept" if header.kept else "orphaned"
    return "kept" if header.kept and not system_v.is_lost(header) else "dead"


def survey(
    directory: str | os.PathLike[str] | None = None, *, other_users: bool = False
) -> list[ArenaFile]:
    directory, files = resolve_directory(directory), []
    for name in names_in(directory):
        address = Address(directory, name)
        state: State = "foreign"
        header = None
        with (
            contextlib.suppress(OSError, CorruptSegment),
            address.opened(other_users=other_users) as descriptor,
        ):
            header, state = read_header(descriptor), state_of(descriptor)
        with contextlib.suppress(OSError):
            status = os.lstat(address.path)
            segment = header.anonymous if header and state != "dead" else None
            size = segment.size if segment else status.st_size
            if header:  # elastic buffers leave holes
                outside = _resident_bytes(segment) if segment else 0
                size = min(size, 512 * status.st_blocks + outside)
            files.append(ArenaFile(name, size, status.st_uid, state, header))
    return files


def _resident_bytes(segment: Anonymous) -> int:
    with importing:
        from shmbuf.budget.limits.shared_memory import system_v_segments

    found = system_v_segments().get(segment.id) if system_v.is_here(segment) else None
    return found[1] if found else segment.size


def collect_garbage(
    *, directory: str | os.PathLike[str] | None = None, other_users: bool = False
) -> list[str]:
    """Frees the arenas that killed jobs have left behind. `allocate` does this too.

    It removes only arenas that are not kept, and that no live process is attached to.

    Args:
        directory: The directory to look in, as for `allocate`.
        other_users: Whether to remove other users' dead arenas too, where this user is allowed to.

    Returns:
        The names of the arenas that were removed.
    """
    directory, removed = resolve_directory(directory), []
    for name in names_in(directory):
        address = Address(directory, name)
        with (
            contextlib.suppress(OSError, CorruptSegment),
            address.opened(other_users=other_users) as descriptor,
        ):
            if state_of(descriptor) == "dead" and address.remove(descriptor):
                removed.append(name)
    for name in names_in(directory, DRAFT_PREFIX):
        _collect_draft(Address(directory, name, DRAFT_PREFIX))
    for name in names_in(directory, PENDING_PREFIX):
        _collect_pending(Address(directory, name, PENDING_PREFIX), other_users)
    return removed


def collect_abandoned_draft(path: str) -> None:
    """Removes what this draft's maker left, for a caller who knows that the maker is dead."""
    directory, file_name = os.path.split(path)
    address = Address(directory, file_name, prefix="")
    with contextlib.suppress(OSError, CorruptSegment), address.opened() as descriptor:
        if file_name.startswith(PENDING_PREFIX) and has_magic(descriptor):
            _collect_pending(address, other_users=False)
        elif not is_locked(descriptor, PENDING_BYTE):
            address.remove(descriptor)


def _collect_draft(address: Address) -> None:
    with contextlib.suppress(OSError, CorruptSegment), address.opened() as descriptor:
        age = time.time() - os.fstat(descriptor).st_mtime
        if age > _DRAFT_UNLOCKED_SECONDS and not is_locked(descriptor, OWNER_BYTE):
            address.remove(descriptor)


def _collect_pending(address: Address, other_users: bool) -> None:
    """Removes what a maker of an anonymous arena left when it was killed.

    The file stays while its segment may exist in another IPC namespace, for a collector there.
    """
    with (
        contextlib.suppress(OSError, CorruptSegment),
        address.opened(other_users=other_users) as descriptor,
    ):
        if not has_magic(descriptor):  # no header yet, so no segment has been made
            _collect_draft(address)
        elif not is_locked(descriptor, PENDING_BYTE):
            unpublished = has_only_this_name(address, descriptor)
            if not unpublished or system_v.remove(descriptor, read_header(descriptor)):
                address.remove(descriptor)


def has_only_this_name(address: Address, descriptor: int) -> bool:
    # In this order: if another removes this name meanwhile, the one link left is the arena's own.
    return os.fstat(descriptor).st_nlink == 1 and address.names(descriptor)


def free_name(address: Address) -> None:
    """Frees a name for a new arena, or raises with the reason why it is taken."""
    try:
        with address.opened() as descriptor:
            state = state_of(descriptor)
            if state == "live" and is_locked_here(descriptor, OWNER_BYTE):
                raise NameTaken(
                    f"{address.path} has a live owner, which is this very process, as when a "
                    "notebook's cell is run again; pass if_exists='replace', or close that arena"
                )
            if state == "live":
                raise NameTaken(
                    f"{address.path} has a live owner; use another name, or name=None for a "
                    "unique one"
                )
            if state == "kept":
                raise NameTaken(
                    f"{address.path} is a kept arena; take it over with if_exists='adopt', or drop "
                    f"its data with if_exists='replace', shmbuf.unlink({address.name!r}) or "
                    f"`shmbuf rm {address.name}`"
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
    """Removes an arena's name, so that no further process can attach. This ends a kept arena.

    Processes that are attached keep the memory, and it is freed when the last of them has left. The
    arena's store is not touched.

    Args:
        name: The arena's name.
        directory: The arena's directory, if one was given to `allocate`.

    Raises:
        NotFound: There is no such arena, or it belongs to another user.
        CorruptSegment: The file of that name is not an arena. It is left alone.
        NameTaken: The directory's permissions forbid the removal, or a stopped process is in the
            middle of removing the name.
    """
    address = Address(resolve_directory(directory), checked_name(name))
    with address.opened() as descriptor:
        _check_magic(address, descriptor)
        remove_arena(address, descriptor)


def remove_if_unused(address: Address, *, other_users: bool = False) -> None:
    """Removes an arena that has no owner and no peer, kept or not, and else raises `NameTaken`."""
    with address.opened(other_users=other_users) as descriptor:
        _check_magic(address, descriptor)
        with contextlib.closing(LockHolder(descriptor)) as holder:
            check_unused(address, descriptor)
            # Take the owner's lock, so that nobody adopts the arena while it is being removed. Only
            # for a kept one: with that lock, a dead arena would look alive again.
            header = _header_if_whole(descriptor)
            if header and header.kept and not holder.take(OWNER_BYTE):
                raise NameTaken(f"{address.path} has a live owner, who adopted it just now")
            remove_arena(address, descriptor)


def check_unused(address: Address, descriptor: int) -> None:
    if is_locked(descriptor, OWNER_BYTE):
        raise NameTaken(f"{address.path} has a live owner; end that process, or use another name")
    if has_peers(descriptor):
        raise NameTaken(
            f"{address.path} has no owner, but processes are attached to it, which `shmbuf top "
            f"{address.name}` shows; close their handles or end them, or use another name"
        )


def _check_magic(address: Address, descriptor: int) -> None:
    if not has_magic(descriptor):
        raise CorruptSegment(f"{address.path} is not a shmbuf arena, so it was left alone")


def _header_if_whole(descriptor: int) -> Header | None:
    with contextlib.suppress(CorruptSegment):
        return read_header(descriptor)
    return None


def remove_arena(address: Address, descriptor: int) -> None:
    """Removes any System V segment, and then the name. A kill in between leaks no memory."""
    header = _header_if_whole(descriptor)
    may_remove = os.access(address.directory, os.W_OK, effective_ids=True)
    reached = not (header and may_remove) or system_v.remove(descriptor, header)
    if not address.remove(descriptor) and address.names(descriptor):
        raise NameTaken(
            f"could not remove {address.path}: the mount forbids it, or a stopped process is "
            "in the midst of removing it; check the permissions, or end that process"
        )
    if header and header.anonymous and not reached:
        logger().warning(
            "the name of arena %r is removed, but its memory is out of this process's reach. If "
            "the IPC namespace in which it was made still exists, run `ipcrm -M %#x` there",
            address.name,
            header.anonymous.key,
        )
