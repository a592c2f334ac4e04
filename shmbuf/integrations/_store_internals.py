"""The store's internals that adapters need. The other internals are in `_internals`."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from typing import NamedTuple

from shmbuf.arena.allocate import check_resume as check_resume
from shmbuf.arena.handle import Arena
from shmbuf.arena.options import checked_resume as checked_resume
from shmbuf.budget.limits.disk import store_path as store_path
from shmbuf.errors import BudgetExceeded, NameTaken, ShmbufError
from shmbuf.persistence.checkpoint.maker import CheckpointMaker
from shmbuf.persistence.store.directory import StoreDirectory
from shmbuf.persistence.store.directory import is_store as is_store
from shmbuf.persistence.store.folder import Folder
from shmbuf.persistence.store.lock import may_have_unseen_owner, owner_of
from shmbuf.spec.specs import Specs
from shmbuf.support.deadline import poll
from shmbuf.support.disk_errors import explaining
from shmbuf.support.text import printable


class StoreState(NamedTuple):
    specs: Specs
    has_data: bool
    in_use: bool
    checkpoints: list[int]
    progress: tuple[int, int]  # of two copies of a store, the one that went on has the higher


def look_at_store(path: str, patience: float = 0) -> StoreState | None:
    """Returns None if there is no store. It takes no lock, and changes nothing.

    It waits up to ``patience`` seconds for an owner to let go.
    """
    if not is_store(path):
        return None
    with StoreDirectory.read(path, beside_owner=True) as directory:
        in_use = not poll(lambda: owner_of(directory.root) is None, patience)
    with StoreDirectory.read(path, beside_owner=True) as directory:
        manifest = directory.current
        progress = manifest.next_number, manifest.epoch
        return StoreState(manifest.specs, directory.has_data, in_use, manifest.numbers, progress)


def set_store_aside(path: str) -> str | None:
    """Renames a store that has data, and returns its new path. One that is in use is refused."""
    if not is_store(path):
        return None
    with StoreDirectory.own(path, "") as directory:
        if not directory.has_data:
            return None
        names = (f"{path}.earlier-{number}" for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        try:
            os.rename(path, aside)
        except OSError as error:
            raise NameTaken(
                f"the store {printable(path)} has rows, and cannot be renamed to keep them "
                f"({error.strerror}). Give store= a directory inside that volume"
            ) from None
    return aside


def remove_store(path: str, *, only_if_empty: bool = False) -> None:
    """Deletes a store's own files. One that is in use is refused."""
    with explaining(path), StoreDirectory.own(path, "") as directory:
        if not (only_if_empty and directory.has_data):
            directory.discard()


def remove_if_abandoned(path: str) -> None:
    """Deletes a store and its directory, if that is this user's and no run holds it."""
    with contextlib.suppress(OSError, ShmbufError):
        status = os.lstat(path)
        if not (stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and is_store(path)):
            return
        with contextlib.closing(Folder(path)) as root:
            if owner_of(root) or may_have_unseen_owner(root):
                return
        remove_store(path)
        os.rmdir(path)


def is_refused_for_disk(error: BudgetExceeded) -> bool:
    """Whether it is the store that has no room, or cannot be where it was asked for."""
    footprint = error.plan and error.plan._footprint
    disk = footprint and footprint.usage.disk
    return bool(disk and (disk.problem or footprint.exceeds(disk.limit)))


def _maker(arena: Arena) -> CheckpointMaker:
    def refuse() -> CheckpointMaker:
        raise ShmbufError(f"this process does not own a store of arena {arena.name!r}")

    return arena._ref.session().part(CheckpointMaker, refuse)


def next_checkpoint(arena: Arena, at_least: int = 0) -> int:
    """Returns the number of the owner's next checkpoint, having raised it to ``at_least``."""
    maker = _maker(arena)
    maker.next_number = max(maker.next_number, at_least)
    return maker.next_number


def keep_checkpoint(arena: Arena, number: int | None) -> None:
    """Makes later checkpoints keep that one beside the newest, in place of the last but one."""
    _maker(arena).kept_number = number
