"""The rollout ring, as its writers and readers use it."""

from __future__ import annotations

import time
from typing import Any

from shmbuf import _native
from shmbuf.buffers.base import Handle
from shmbuf.buffers.ring.slot import Slot
from shmbuf.buffers.ring.state import RingState
from shmbuf.format import words
from shmbuf.peers.arena_ref import ArenaRef
from shmbuf.peers.roles import PeerStatus
from shmbuf.spec.specs import RingSpec
from shmbuf.support.arguments import whole_number
from shmbuf.support.deadline import Deadline

_MAX_VERSION = (1 << 63) - 1
_LEAST_BAD_STREAK = 8


class Ring(Handle):
    """A rollout ring, from `Arena.ring`."""

    def __init__(self, ref: ArenaRef, key: str) -> None:
        super().__init__(ref, key)
        # What a call needs to go straight to the native ring, which refuses when it must not.
        self._writing: tuple[_native.Ring[Slot], list[dict[str, Any]], int] | None = None
        self._reading: tuple[_native.Ring[Slot], list[dict[str, Any]]] | None = None
        self._bad_streak = 0  # over calls, since one bad rollout before a timeout proves nothing

    def _state(self) -> RingState:
        return RingState.of(self._ref.session(), self._key)

    @property
    def spec(self) -> RingSpec:
        return self._state().spec

    def __len__(self) -> int:
        """The rollouts that wait to be read."""
        return len(self._state().slots.filled())

    def __bool__(self) -> bool:
        return True

    def write(self, *, version: int = 0, timeout: float | None = None) -> Slot:
        """Leases a free slot, with old data in it. A clean exit from ``with`` publishes it."""
        if self._writing is not None and type(version) is int and 0 <= version <= _MAX_VERSION:
            core, views, entry = self._writing
            slot = core.write(self, views, version, 0.0, entry, False)
            if slot is not None:
                return slot
        version, deadline = whole_number("version", version, 0, _MAX_VERSION), Deadline(timeout)
        state = self._state()
        core, views, entry = self._writing = (
            state.core,
            state.views("writers"),
            state.serve_as("writers"),
        )
        seconds = 0.0
        while True:
            state.session.check_owner()
            if (slot := core.write(self, views, version, seconds, entry, True)) is not None:
                return slot
            state.session.check_open()
            state.check_served_by("readers")
            if deadline.expired:
                raise state.timed_out(
                    deadline, f"all {state.spec.slots} slots are filled or leased"
                )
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
        return self._read_slow(slot, min_version, Deadline(timeout, started))

    def _read_slow(self, slot: Slot | None, min_version: int, deadline: Deadline) -> Slot:
        state = self._state()
        state.serve_as("readers")
        core, views = self._reading = state.core, state.views("readers")
        while True:
            if slot is None:
                slot = core.read(self, views, min_version, 0.0)
            if slot is None:
                state.session.check_open()
                state.check_not_halted()
                # Writers that are gone have published all they will, so look once more, then tell.
                status = state.role_tables["writers"].status()
                if (slot := core.read(self, views, min_version, 0.0)) is None:
                    state.raise_for("writers", status)
                    if deadline.expired:
                        if self._bad_streak and not state.control[words.DELIVERED]:
                            raise state.all_bad("rollout")
                        raise state.timed_out(
                            deadline, _nothing_to_read(state, status, min_version)
                        )
                    slot = core.read(self, views, min_version, deadline.left)
            if slot is not None:
                if _passes(state, slot, deadline):
                    self._bad_streak = 0
                    return slot
                slot, self._bad_streak = None, self._bad_streak + 1
                if self._bad_streak >= max(_LEAST_BAD_STREAK, 2 * state.spec.slots):
                    raise state.all_bad("rollout")


def _passes(state: RingState, slot: Slot, deadline: Deadline) -> bool:
    """Whether the rollout is to be delivered, masked if need be. If not, its lease has ended."""
    if not slot._bad:
        return True
    withheld = state.segment.findings[words.GUARD_MODE] >= words.GUARD_QUARANTINE
    if withheld and state.spec.on_bad == "mask":
        return _masked(state, slot, deadline)
    state.control.add(words.QUARANTINED if withheld else words.DELIVERED, 1)
    try:
        state.tell_of_findings()
    finally:
        if withheld:
            slot.discard()
    return not withheld


def _masked(state: RingState, slot: Slot, deadline: Deadline) -> bool:
    """Zeroes the bad envs once the dump has their values, or drops what cannot be masked."""
    try:
        if not state.evidence_wait.until_copied(state, slot, deadline):
            state.check_not_halted()
            raise state.timed_out(
                deadline, "the dump is still copying the next rollout, which is to be masked"
            )
        halting = state.segment.findings[words.GUARD_MODE] == words.GUARD_HALT
        masked = not halting and slot._mask()
    except BaseException:
        slot._put_back()
        raise
    state.control.add(words.DELIVERED if masked else words.QUARANTINED, 1)
    if not masked:
        slot.discard()
    return masked


def _nothing_to_read(state: RingState, status: PeerStatus, min_version: int) -> str:
    version = f" of version {min_version} or later" if min_version else ""
    writers = "" if status is PeerStatus.PRESENT else ", and it has no writer"
    stale = f". It {state.explain_stale()}" if min_version and state.control[words.STALE] else ""
    return f"no usable rollout{version} was published{writers}{stale}"
