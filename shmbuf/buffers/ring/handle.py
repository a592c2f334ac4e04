"""The rollout ring, as its writers and readers use it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shmbuf import _native
from shmbuf.buffers.base import Handle
from shmbuf.buffers.ring.slot import Slot
from shmbuf.buffers.ring.state import RingState
from shmbuf.errors import Timeout
from shmbuf.format import words
from shmbuf.peers.roles import PeerStatus
from shmbuf.spec.specs import RingSpec
from shmbuf.support.arguments import flag, whole_number
from shmbuf.support.deadline import Deadline

_MAX_VERSION = (1 << 63) - 1
_LEAST_BAD_STREAK = 8


class Ring(Handle, _native.Leaser):
    """A handle of a ring of rollouts, from `Arena.ring`.

    Actors fill its slots with `write`, and learners take them with `read`. Each rollout goes to one
    reader. ``len(ring)`` is the number of rollouts that are waiting to be read.
    """

    __module__ = "shmbuf"

    if TYPE_CHECKING:

        def write(
            self, *, version: int = 0, clear: bool = True, timeout: float | None = None
        ) -> Slot:
            """Takes a free slot for a ``with`` block, and publishes it at the block's end.

            ``help(ring.write)`` has the arguments, the errors and an example.
            """

        def read(self, *, min_version: int = 0, timeout: float | None = None) -> Slot:
            """Takes the oldest rollout for a ``with`` block.

            ``help(ring.read)`` has the arguments, the errors and an example.
            """

    def _state(self) -> RingState:
        return RingState.of(self._ref.session(), self._key)

    @property
    def spec(self) -> RingSpec:
        """The `RingSpec` that the ring was allocated with."""
        return self._state().spec

    def __len__(self) -> int:
        """Returns the number of rollouts that are waiting to be read."""
        return self._state().core.filled()

    def __bool__(self) -> bool:
        return True

    def _write(self, version: int, timeout: float | None, clear: bool) -> Slot:
        """Does a `write` that the native call has declined: checks, looks at the peers, waits."""
        version, deadline = whole_number("version", version, 0, _MAX_VERSION), Deadline(timeout)
        clear, state = flag("clear", clear), self._state()
        core, entry = state.core, state.serve_as("writers")
        self._route_writes(core, entry)
        seconds = 0.0
        while True:
            state.session.check_owner()
            if (slot := core.write(self, version, seconds, clear, entry, True)) is not None:
                return slot
            state.session.check_open()
            state.check_served_by("readers")
            if deadline.expired and not core.free_withheld_slot():
                raise state.timed_out(
                    deadline, f"all {state.spec.slots} slots are filled or leased"
                )
            seconds = deadline.left

    def _read(
        self, slot: Slot | None, min_version: int, timeout: float | None, started: float
    ) -> Slot:
        """Goes on with a `read` for which the native call got no rollout, or a bad one."""
        min_version = max(0, whole_number("min_version", min_version, -_MAX_VERSION, _MAX_VERSION))
        deadline = Deadline(timeout, started)
        state = self._state()
        state.serve_as("readers")
        state.unblocker.start()
        self._route_reads(core := state.core)
        while True:
            if slot is None:
                slot = core.read(self, min_version, 0.0)
            if slot is None:
                state.session.check_open()
                state.check_not_halted()
                # Read the writers' status first, and look for a rollout afterwards. A writer may
                # have published just before it ended.
                status = state.role_tables["writers"].status()
                if (slot := core.read(self, min_version, 0.0)) is None:
                    state.raise_for("writers", status)
                    if deadline.expired:
                        if self._bad_streak and not (
                            core.has_delivered or state.control[words.DELIVERED]
                        ):
                            raise state.all_bad("rollout")
                        raise _nothing_to_read(state, status, min_version, deadline)
                    slot = core.read(self, min_version, deadline.left)
            if slot is not None:
                if _passes(state, slot, deadline):
                    self._bad_streak = 0
                    return slot
                slot, self._bad_streak = None, self._bad_streak + 1
                if self._bad_streak >= max(_LEAST_BAD_STREAK, 2 * state.spec.slots):
                    raise state.all_bad("rollout")


def _passes(state: RingState, slot: Slot, deadline: Deadline) -> bool:
    """Returns whether to deliver the rollout, after any masking. If not, it releases the slot."""
    if not slot._bad:
        return True
    quarantining = state.segment.findings[words.GUARD_MODE] >= words.GUARD_QUARANTINE
    if quarantining and state.spec.on_bad == "mask":
        return _masked(state, slot, deadline)
    if quarantining:
        slot._quarantine()
    try:
        state.tell_of_findings()
    finally:
        if quarantining:
            slot.discard()
    return not quarantining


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
    if not masked:
        slot._quarantine()
        slot.discard()
    return masked


def _nothing_to_read(
    state: RingState, status: PeerStatus, min_version: int, deadline: Deadline
) -> Timeout:
    version = f" of version {min_version} or later" if min_version else ""
    writers = "" if status is PeerStatus.PRESENT else ", and it has no writer"
    stale = f". It {state.explain_stale()}" if min_version and state.control[words.STALE] else ""
    error = state.timed_out(deadline, f"no usable rollout{version} was published{writers}{stale}")
    if not deadline.timeout:
        writer = state.role_tables["writers"].seen_alive if status is PeerStatus.PRESENT else 0
        state.core.note_empty_poll(Timeout, str(error), min_version, writer)
    return error
