"""Adopting a kept arena of an earlier format, by restoring its contents into a new arena."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, cast

import numpy as np

from shmbuf.arena.adoption import check_same_specs
from shmbuf.errors import BudgetExceeded, CorruptSegment, NameTaken, NotFound, ShmbufError
from shmbuf.format.description import FORMAT_VERSION, decode_specs, decoding
from shmbuf.format.header import Header, read_header
from shmbuf.format.migrate import with_later_arguments
from shmbuf.format.migrate.arenas import OldArena, old_arena_description
from shmbuf.format.words import OWNER_BYTE
from shmbuf.memory.collection import state_of
from shmbuf.memory.draft import Draft
from shmbuf.memory.locks import LockHolder, has_peers
from shmbuf.memory.names import Address
from shmbuf.memory.segment import map_arena
from shmbuf.peers.session import Session
from shmbuf.persistence.loading import Snapshot
from shmbuf.persistence.survey import SnapshotFile
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import Specs

_NO_ROOM = (
    "The kept arena {name!r} was made by an earlier release, so adopting it needs memory for a "
    "second copy. It is as it was. Give the job more memory, or save the arena with the release "
    "that made it, and restore that snapshot with if_exists='replace'."
)


@dataclass(frozen=True)
class Upgrade:
    """An old kept arena, which this process has locked as its owner."""

    address: Address
    descriptor: int
    header: Header
    guard: Guard | None
    contents: Snapshot
    offered: Snapshot | None  # the one that `restore` was given

    def finish(self, made: Draft, session: Session, losses: list[str]) -> None:
        """Gives the name to the new arena, if that has all of the old one's contents."""
        if losses:
            raise ShmbufError(f"{losses[0]}. {_NO_ROOM.format(name=self.address.name)}")
        if self.offered:
            self.offered.check_not_newer_than(session)
        _check_unused(self.address, self.descriptor)
        made.publish_in_place_of(self.descriptor, self.header)


@contextlib.contextmanager
def upgrade_at(
    address: Address, specs: Specs, offered: Snapshot | None
) -> Iterator[Upgrade | None]:
    """Yields None unless the name belongs to a kept arena of an earlier format."""
    with contextlib.ExitStack() as stack:
        header = None
        with contextlib.suppress(NotFound, CorruptSegment):
            descriptor = stack.enter_context(address.opened())
            header = read_header(descriptor) if state_of(descriptor) == "kept" else None
        if header is None or header.version >= FORMAT_VERSION:
            yield None
            return
        lock = stack.enter_context(contextlib.closing(LockHolder(descriptor)))
        if not (lock.take(OWNER_BYTE) and address.names(descriptor)):
            raise NameTaken(f"another process is adopting {address.path}; attach instead")
        _check_unused(address, descriptor)
        with _naming(address):
            description = old_arena_description(header.version, header.description)
            held = decode_specs(description)
        check_same_specs(address, with_later_arguments(held, specs), specs)
        with _naming(address):
            memory = _mapped(address, descriptor, header)
            file = stack.enter_context(OldArena(memory, header.version, header.description, held))
            del memory
            saved, settings = SnapshotFile(cast(BinaryIO, file)), file.guard_settings()
            guard = Guard(**settings) if settings else None
        contents = Snapshot(address.path, saved, header.created_ns, specs, None, ())
        try:
            yield Upgrade(address, descriptor, header, guard, contents, offered)
        except BudgetExceeded as error:
            note = _NO_ROOM.format(name=address.name)
            raise BudgetExceeded(f"{error}\n\n{note}", error.plan) from None


def _mapped(address: Address, descriptor: int, header: Header) -> np.ndarray:
    if os.fstat(descriptor).st_size != header.segment_bytes:
        raise CorruptSegment("it is cut short")
    return np.frombuffer(memoryview(map_arena(address, descriptor, header)), np.uint8)


def _check_unused(address: Address, descriptor: int) -> None:
    if has_peers(descriptor):
        raise NameTaken(
            f"{address.path} was made by an earlier release of shmbuf, and processes of that "
            "release are still attached to it. End them, and adopt it again"
        )


@contextlib.contextmanager
def _naming(address: Address) -> Iterator[None]:
    try:
        with decoding():
            yield
    except CorruptSegment as error:
        raise CorruptSegment(
            f"cannot adopt {address.path}: {error}. Restore a snapshot with if_exists='replace'"
        ) from None
