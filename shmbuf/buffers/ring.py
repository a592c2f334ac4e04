"""The rollout ring."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.checks import Placed, checklist
from shmbuf.buffers.end import End, FindingHook, Handle, Side
from shmbuf.buffers.findings import leading_axes
from shmbuf.errors import SchemaError
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.link import Link
from shmbuf.segment.member import Member
from shmbuf.segment.roster import Attendance
from shmbuf.spec.arguments import whole_number
from shmbuf.spec.fields import Fields, leaves, nest
from shmbuf.spec.layout import slot_format
from shmbuf.spec.specs import RingSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_VERSION = (1 << 63) - 1
_LEAST_BAD_STREAK = 8


class Slot(_native.Lease, Mapping[str, Any]):
    """A lease on one slot: its fields as views of shared memory, valid inside the ``with`` block.

    ``version`` is what the writer gave or set, ``writer`` its number, and ``sequence`` the
    rollout's place among all published, from 0. `discard` ends the lease and publishes nothing.
    """

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __setitem__(self, name: str, value: object) -> None:
        """Copies a whole field, or group of fields, under the rules of `Replay.add`."""
        if self._fields and self.sequence is not None:
            raise SchemaError("a slot that is being read cannot be written; copy the field first")
        fields = self._handle.spec.fields
        given = values.matched({name: fields[name]} if name in fields else fields, {name: value})
        checked = [values.converted(path, field, part, ()) for path, field, part in given]
        for (_, view), array in zip(leaves({name: self[name]}), checked, strict=True):
            np.copyto(view, array)


class SlotState(NamedTuple):
    """A slot seen without a lease. A copy is whole if ``generation`` is the same afterwards."""

    slot: int
    phase: int
    generation: int
    published: bool
    vouched: bool
    sequence: int
    version: int
    writer: int
    ticket: int
    serial: int


def slot_fields(fields: Fields, memory: NDArray[np.uint8]) -> dict[str, Any]:
    placed = zip(leaves(fields), slot_format(fields)[0], strict=True)
    return nest(
        (path, values.field_view(memory, offset, field)) for (path, field), offset in placed
    )


class RingEnd(End[RingSpec]):
    def __init__(self, member: Member, key: str) -> None:
        super().__init__(member, key)
        spec = self.spec
        offsets, slot_bytes = slot_format(spec.fields)
        self.checks = checklist(
            Placed(number, field, offset, field.shape[0] if leading_axes(spec, field) else 1)
            for number, ((_, field), offset) in enumerate(
                zip(leaves(spec.fields), offsets, strict=True)
            )
        )
        self.memory = self.segment.array(self.layout.regions["slots"]).reshape(spec.slots, -1)
        self.core = _native.Ring(
            self.segment.mapping,
            self.segment.native_regions(self.layout.regions),
            index=self.layout.index,
            slots=spec.slots,
            slot_bytes=slot_bytes,
            drop_oldest=spec.when_full == "drop_oldest",
            checks=self.checks,
            ticket=member.ticket,
            liveness_lock=member.presence,
            slot_type=Slot,
        )
        self._views: dict[Side, list[dict[str, Any]]] = {}

    def views(self, side: Side) -> list[dict[str, Any]]:
        if side not in self._views:
            memory = self.memory
            if side == "readers":
                memory = np.frombuffer(memory.data.toreadonly(), np.uint8).reshape(memory.shape)
            self._views[side] = [slot_fields(self.spec.fields, slot) for slot in memory]
        return self._views[side]

    def look(self, slot: int) -> SlotState:
        return SlotState(*self.core.look(slot))

    def states(self) -> list[SlotState]:
        return [self.look(slot) for slot in range(self.spec.slots)]

    def explain_stale(self) -> str:
        """Says how many rollouts were below a reader's ``min_version``, and what to do."""
        newest = max((state.version for state in self.states() if state.published), default=0)
        return (
            f"has dropped {self.control[_native.STALE]:,} of its {self.control[_native.WRITTEN]:,} "
            f"rollouts as stale, and the newest has version {newest}. Lower min_version, or have "
            "the writers fetch newer weights and pass version="
        )

    def close(self, forked: bool) -> None:
        self.core.close(forked)
        for views in self._views.values():
            views.clear()  # handles hold these lists, and must not hold the memory through them


class Ring(Handle):
    """A rollout ring, from `Arena.ring`."""

    def __init__(self, link: Link, key: str, on_finding: FindingHook) -> None:
        super().__init__(link, key, on_finding)
        # What a call needs to go straight to the native ring, which refuses when it must not.
        self._writing: tuple[_native.Ring, list[dict[str, Any]], int] | None = None
        self._reading: tuple[_native.Ring, list[dict[str, Any]]] | None = None
        self._bad_streak = 0  # over calls, since one bad rollout before a timeout proves nothing

    def _end(self) -> RingEnd:
        return RingEnd.of(self._link.member(), self._key)

    @property
    def spec(self) -> RingSpec:
        return self._end().spec

    def __len__(self) -> int:
        """The rollouts that wait to be read."""
        return sum(state.phase == _native.SLOT_FILLED for state in self._end().states())

    def __bool__(self) -> bool:
        return True

    def write(self, *, version: int = 0, timeout: float | None = None) -> Slot:
        """Leases a free slot, with old data in it. A clean exit from ``with`` publishes it."""
        slot: Slot | None
        if self._writing is not None and type(version) is int and 0 <= version <= _MAX_VERSION:
            core, views, seat = self._writing
            slot = core.write(self, views, version, 0.0, seat, False)
            if slot is not None:
                return slot
        version, deadline = whole_number("version", version, 0, _MAX_VERSION), Deadline(timeout)
        end = self._end()
        core, views, seat = self._writing = end.core, end.views("writers"), end.serve_as("writers")
        seconds = 0.0
        while True:
            end.member.check_owner()
            if (slot := core.write(self, views, version, seconds, seat, True)) is not None:
                return slot
            end.member.check_open()
            end.check_served_by("readers")
            if deadline.expired:
                raise end.timed_out(deadline, f"all {end.spec.slots} slots are filled or leased")
            seconds = deadline.left

    def read(self, *, min_version: int = 0, timeout: float | None = None) -> Slot:
        """Leases the oldest rollout. Those with a version below ``min_version`` are dropped."""
        started = time.monotonic()
        slot: Slot | None = None
        if type(min_version) is not int or not 0 <= min_version <= _MAX_VERSION:
            least = whole_number("min_version", min_version, -_MAX_VERSION, _MAX_VERSION)
            min_version = max(least, 0)
        if self._reading is not None:
            core, views = self._reading
            slot = core.read(self, views, min_version, 1.0 if timeout is None else timeout)
            if slot is not None and not slot._bad:
                self._bad_streak = 0
                return slot
        return self._read_with_care(slot, min_version, Deadline(timeout, started))

    def _read_with_care(self, slot: Slot | None, min_version: int, deadline: Deadline) -> Slot:
        end = self._end()
        end.serve_as("readers")
        core, views = self._reading = end.core, end.views("readers")
        while True:
            if slot is None:
                slot = core.read(self, views, min_version, 0.0)
            if slot is None:
                end.member.check_open()
                end.check_not_halted()
                # Writers that are gone have published all they will, so look once more, then tell.
                attendance = end.rosters["writers"].attendance()
                if (slot := core.read(self, views, min_version, 0.0)) is None:
                    end.raise_for("writers", attendance)
                    if deadline.expired:
                        if self._bad_streak and not end.control[_native.DELIVERED]:
                            raise end.all_bad("rollout")
                        raise end.timed_out(
                            deadline, _nothing_to_read(end, attendance, min_version)
                        )
                    slot = core.read(self, views, min_version, deadline.left)
            if slot is not None:
                if self._passes(end, slot):
                    self._bad_streak = 0
                    return slot
                slot, self._bad_streak = None, self._bad_streak + 1
                if self._bad_streak >= max(_LEAST_BAD_STREAK, 2 * end.spec.slots):
                    raise end.all_bad("rollout")

    def _passes(self, end: RingEnd, slot: Slot) -> bool:
        if not slot._bad:
            return True
        withheld = end.segment.findings[_native.GUARD_MODE] >= _native.GUARD_QUARANTINE
        end.control.add(_native.QUARANTINED if withheld else _native.DELIVERED, 1)
        try:
            self._on_finding(end.member)
        finally:
            if withheld:
                slot.discard()
        return not withheld


def _nothing_to_read(end: RingEnd, attendance: Attendance, min_version: int) -> str:
    version = f" of version {min_version} or later" if min_version else ""
    writers = "" if attendance is Attendance.PRESENT else ", and it has no writer"
    stale = f". It {end.explain_stale()}" if min_version and end.control[_native.STALE] else ""
    return f"no usable rollout{version} was published{writers}{stale}"
