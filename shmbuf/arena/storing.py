"""The store's part in `allocate` and `restore`: starting one, resuming one, or adopting its arena.

A store that has data is changed only once the new arena has passed every check.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from shmbuf.arena.adoption import differences
from shmbuf.arena.opening import Opening
from shmbuf.arena.options import CheckedOptions
from shmbuf.arena.replacement import Predecessor
from shmbuf.budget.admission import Admission
from shmbuf.budget.disk import plan_disk
from shmbuf.budget.limits.disk import disk_of
from shmbuf.budget.limits.machine import Machine
from shmbuf.errors import CorruptSegment, NameTaken, NotFound, SchemaError, ShmbufError
from shmbuf.format import words
from shmbuf.format.description import encode_specs
from shmbuf.guard.settings import read_settings
from shmbuf.memory.collection import remove_arena
from shmbuf.memory.names import Address
from shmbuf.memory.segment import Segment, StoreNote
from shmbuf.peers.arena_ref import open_segments
from shmbuf.peers.session import Session
from shmbuf.persistence.checkpoint.contents import Notes
from shmbuf.persistence.checkpoint.maker import CheckpointMaker
from shmbuf.persistence.checkpoint.resuming import guard_at, load_point, losses_at
from shmbuf.persistence.saving import SAVERS
from shmbuf.persistence.store.directory import Point, StoreDirectory, is_store, peek
from shmbuf.persistence.store.keeper import Keeper
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import ReplaySpec, Spec, Specs, kind_of
from shmbuf.support.text import printable

if TYPE_CHECKING:
    from shmbuf.persistence.loading import Snapshot


def check_whole(directory: StoreDirectory) -> None:
    """Refuses a store that `restore` had begun to put rows into."""
    if not directory.manifest or directory.manifest.whole:
        return
    has_rows = False
    with contextlib.suppress(ShmbufError):  # it was being made, or removed
        has_rows = any(directory.log(key).segments() for key in directory.manifest.replays)
    if has_rows:
        raise CorruptSegment(
            f"the store {printable(directory.path)} has only a part of its rows, since the "
            "`restore` that was filling it did not finish. Run that restore again, or delete the "
            "directory to start empty"
        )


def _stores_nothing(spec: Spec) -> bool:
    return kind_of(spec) not in SAVERS


def _resumed_as(stored: Spec, wanted: Spec | None) -> Spec:
    """Returns the stored spec, changed towards the wanted one as far as a resume allows."""
    if not (isinstance(stored, ReplaySpec) and isinstance(wanted, ReplaySpec)):
        return stored
    sizes = {name: getattr(wanted, name) for name in ("capacity", "min_capacity", "max_bytes")}
    with contextlib.suppress(SchemaError):  # then more than the sizes differ
        return replace(stored, **sizes)
    return stored


class StoreOpening(Opening):
    """Holds the store during one `allocate`, until the new arena's checkpoint thread takes over.

    Call `open` first, and then the steps of `Opening`. A resumed store's data takes the place of
    the snapshot, and its buffers and fields keep the store's order.

    Attributes:
        point: The state that is resumed, or None if the store starts empty.
    """

    def __init__(
        self,
        path: str,
        address: Address,
        specs: Specs,
        options: CheckedOptions,
        snapshot: Snapshot | None,
    ) -> None:
        # A buffer's files are named by its place. So those that store nothing come last, where a
        # resume can add or remove them.
        super().__init__(dict(sorted(specs.items(), key=lambda x: _stores_nothing(x[1]))), snapshot)
        self.path = path
        self.point: Point | None = None
        self._address, self._options = address, options
        self._offered = snapshot  # the one that `restore` was given, even if it is not used
        self._holder: Predecessor | None = None  # this process's own arena, which has the lock
        self._directory: StoreDirectory | None = None
        self._maker: CheckpointMaker | None = None
        self._is_owned = self._is_disposable = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._directory and self._is_disposable:
            self._directory.discard()
        elif self._directory:
            self._directory.close()

    def open(self) -> None:
        """Opens and locks an existing store, and creates nothing.

        If the arena that is being replaced holds the lock, the store is only read for now.
        """
        if not is_store(self.path):
            peek(self.path)  # which refuses a directory of other files
            return
        old = Predecessor.at(self._address) if self._options.if_exists == "replace" else None
        holders = [x.header.uuid for x in open_segments() if x.store and x.store.path == self.path]
        if old and old.is_own and old.header.uuid in holders:
            self._holder = old
            self._directory = StoreDirectory.read(self.path, beside_owner=True)
        else:
            self._take_lock()

    def _take_lock(self) -> None:
        self._directory = StoreDirectory.own(self.path, self._address.name)
        self._is_owned, self._is_disposable = True, not self._directory.manifest

    def choose_point(self) -> None:
        """Chooses the state to resume. Raises if ``resume`` or the specs do not suit the store."""
        directory, path, resume = self._directory, printable(self.path), self._options.resume
        if directory and not self._offered:
            check_whole(directory)
        if not (directory and directory.has_data):
            if isinstance(resume, int) and not (self._offered and self._offered.number == resume):
                raise NotFound(
                    f"there is no checkpoint {resume} at {path}, which has no data. Check the "
                    'path and that its disk is mounted, or pass resume="latest" to start empty'
                )
            return
        if resume is None:
            numbers = " or ".join(map(str, directory.current.numbers))
            raise NameTaken(
                f'the store {path} already has data. Pass resume="latest" to go on from all of it'
                + f", or resume={numbers} to go back to that checkpoint" * bool(numbers)
                + ". To start over, choose another store=, or delete that directory"
            )
        self.specs = self._checked_specs(directory.current.specs)
        self.point = directory.point(None if resume == "latest" else resume)
        self.snapshot = None

    def _checked_specs(self, stored: Specs) -> Specs:
        resumed = {
            key: _resumed_as(spec, self.specs.get(key))
            for key, spec in stored.items()
            if not _stores_nothing(spec)
        }
        resumed |= {k: x for k, x in self.specs.items() if k not in resumed and _stores_nothing(x)}
        if found := list(differences(resumed, self.specs, "the store")):
            raise SchemaError(
                f"the store {printable(self.path)} was made from other specs: "
                f"{'; '.join(found[:5])}. A resume can change only capacity, min_capacity and "
                "max_bytes, and add, change or remove an ExchangeSpec or a BatchSpec. To convert "
                f"it, call shmbuf.restore(name, {self.path!r}, specs=specs, store=...) with a new "
                "directory"
            )
        return resumed

    @property
    def resumes(self) -> bool:
        return self.point is not None

    @property
    def guard(self) -> Guard | None:
        if self._directory and self.point:
            return guard_at(self._directory, self.point)
        return super().guard

    @property
    def resumed_rows(self) -> dict[str, int]:
        return {key: cut.head.held for key, cut in self.point.cuts.items()} if self.point else {}

    def may_adopt(self, kept: Segment) -> bool:
        """False for a kept arena that is older than the store, or newer than ``resume`` wants."""
        resume = self._options.resume
        note, name, path = kept.store, kept.address.name, printable(self.path)
        manifest = self._directory.manifest if self._directory else None
        if not (note and manifest and note.id == manifest.id):
            has = f"another store, which was at {printable(note.path)}" if note else "no store"
            raise NameTaken(
                f"the kept arena {name!r} has {has}, so it cannot be adopted with the store "
                f"{path}. Adopt it as it was allocated, or give up its data with "
                "if_exists='replace'"
            )
        if resume is None:
            raise NameTaken(
                f"the kept arena {name!r} and its store {path} are still there. Pass "
                'resume="latest" to adopt them'
            )
        if resume != "latest" or note.epoch != manifest.epoch or kept.control[words.OPENING]:
            return False
        if note.path != self.path:
            raise NameTaken(
                f"the kept arena {name!r} has its store at {printable(note.path)}, and may have "
                f"rows that {path} lacks. Adopt it with the store at its old path, or give up "
                "those rows with if_exists='replace'"
            )
        return True

    def adopt(self, session: Session) -> None:
        options, segment = self._options, session.segment
        disk = disk_of(self.path, options.max_disk)
        assert disk
        limits = Machine(options.directory).limits(options.memory_limit, None)
        arguments = session, plan_disk(segment.layout.specs, disk, limits), read_settings(segment)
        # The last owner may have cleared the marks of changed rows for a checkpoint that it never
        # finished. Empty notes make the next checkpoint save everything.
        self._keep(session, functools.partial(Keeper.adopt, self._owned(), *arguments), {})
        self._hand_over()

    def lock(self) -> None:
        """Takes the lock, if `open` could not, and looks at the store again."""
        if self._is_owned:
            return
        if self._holder and self._directory:
            self._directory.close()
            self._holder.remove()
        self._take_lock()
        admitted = encode_specs(self.specs)
        self.choose_point()
        if encode_specs(self.specs) != admitted or (self.point and self._offered):
            raise NameTaken(
                f"the store {printable(self.path)} got data while this arena was being planned. "
                "Call again"
            )

    def bind(self, segment: Segment) -> None:
        directory, snapshot = self._owned(), self.snapshot
        if not self.point:
            self._is_disposable = True
            directory.create(self.specs, read_settings(segment), whole=not snapshot)
            if snapshot and (number := snapshot.next_number) > directory.current.next_number:
                directory.write_manifest(replace(directory.current, next_number=number))
        epoch = directory.current.epoch + 1 if self.point else 0
        note = StoreNote(self.path, directory.current.id, epoch)
        segment.write_note("store_note", note._asdict())

    def fill(self, session: Session, admission: Admission) -> list[str]:
        directory, point = self._owned(), self.point
        if point:
            session.segment.control[words.OPENING] = 1
            load_point(directory, point, session)
            return [f"resumed from {self.path}, {loss}" for loss in losses_at(point, session)]
        assert admission.disk
        start_keeper = functools.partial(Keeper, directory, session, admission.disk)
        maker = self._keep(session, start_keeper, {})
        losses = super().fill(session, admission)
        if self.snapshot:
            maker.make(self.snapshot.number)
        return losses

    def start(self, session: Session, admission: Admission) -> None:
        """Cuts the store back to the resumed state, and starts writing to it."""
        assert admission.disk
        if point := self.point:
            segment = session.segment
            arguments = session, admission.disk, point, self.specs, read_settings(segment)
            start_keeper = functools.partial(Keeper.resume, self._owned(), *arguments)
            last = point.checkpoint.state if point.checkpoint else {}
            try:
                self._keep(session, start_keeper, last)
            except BaseException:
                with contextlib.suppress(OSError, ShmbufError):  # even if it was to be kept
                    remove_arena(segment.address, segment.descriptor)
                raise
            segment.control[words.OPENING] = 0
        self._hand_over()

    def _hand_over(self) -> None:
        assert self._maker
        self._is_disposable = False
        self._maker.start()
        self._directory = self._maker = None

    def _owned(self) -> StoreDirectory:
        assert self._directory and self._is_owned
        return self._directory

    def _keep(
        self, session: Session, start_keeper: Callable[[], Keeper], last: Notes
    ) -> CheckpointMaker:
        read_guard = functools.partial(read_settings, session.segment)
        arguments = session, self._owned(), start_keeper, last, read_guard
        self._maker = session.part(CheckpointMaker, lambda: CheckpointMaker(*arguments))
        return self._maker


class TrialPassed(Exception):
    """Ends a `ResumeTrial` that nothing has refused."""


class ResumeTrial(StoreOpening):
    """Loads a checkpoint into a new arena, and stops before that arena would get its name."""

    def fill(self, session: Session, admission: Admission) -> list[str]:
        super().fill(session, admission)
        raise TrialPassed
