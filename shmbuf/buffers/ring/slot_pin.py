"""Keeps a bad slot from writers after its reader has let go, until the dump has copied it.

The lease passes to a second ticket of the reader's. The reader's own release then changes nothing,
and if its process dies or leaves, writers free the slot as they free any dead peer's.
"""

from __future__ import annotations

from shmbuf.buffers.base import BufferState
from shmbuf.format import words
from shmbuf.format.words import LAST_TICKET, SLOT_STATE_BYTES
from shmbuf.spec.specs import RingSpec


class SlotPin:
    """Pins the bad slot that this session leased last, and is about to discard."""

    def __init__(self, ring: BufferState[RingSpec]) -> None:
        self._session, self._control = ring.session, ring.control
        self._states = ring.segment.words(ring.layout.regions["states"])
        self._slots = range(0, ring.spec.slots * SLOT_STATE_BYTES // 8, SLOT_STATE_BYTES // 8)
        self._held: tuple[int, int, int] | None = None  # the state's word, generation and ticket

    def take(self) -> None:
        states, session = self._states, self._session
        leased = [
            slot
            for slot in self._slots
            if states[slot + words.SLOT_STATE]
            == words.slot_state(
                states[slot + words.SLOT_REPORTED], session.ticket, words.SLOT_READING
            )
        ]
        ticket, liveness_lock = (
            session.segment.control.add(LAST_TICKET, 1) + 1,
            session.liveness_lock,
        )
        if leased and liveness_lock and ticket < words.TICKET_LIMIT and liveness_lock.take(ticket):
            slot = max(leased, key=lambda slot: states[slot + words.SLOT_SEQUENCE])
            generation = states[slot + words.SLOT_REPORTED]
            self._held = slot + words.SLOT_STATE, generation, ticket
            states.compare_exchange(
                slot + words.SLOT_STATE,
                words.slot_state(generation, session.ticket, words.SLOT_READING),
                words.slot_state(generation, ticket, words.SLOT_READING),
            )

    def release(self) -> None:
        if self._held:
            word, generation, ticket = self._held
            pinned = words.slot_state(generation, ticket, words.SLOT_READING)
            self._states.compare_exchange(
                word, pinned, words.slot_state(generation, 0, words.SLOT_FREE)
            )
            self._control.notify(words.ROOM_SIGNAL)
