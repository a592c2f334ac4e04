"""Keeps a bad slot from writers after its reader has let go, until the dump has copied it.

The lease passes to a second ticket of the reader's. The reader's own release then changes nothing,
and if its process dies or leaves, writers free the slot as they free any dead peer's.
"""

from __future__ import annotations

from shmbuf import _native
from shmbuf.buffers.ring import RingEnd
from shmbuf.segment.mapped import LAST_TICKET
from shmbuf.segment.member import Member
from shmbuf.spec.layout import SLOT_STATE_BYTES

# The words of `struct slot` in ring.h.
_STATE = 0
_SEQUENCE = 1
_REPORTED = 7


def _state(generation: int, holder: int, phase: int) -> int:
    return generation << 32 | holder << 2 | phase


class SlotPin:
    """For the bad slot that this member has leased last, which it must be about to discard."""

    def __init__(self, member: Member, key: str) -> None:
        end = RingEnd.of(member, key)
        self._member, self._control = member, end.control
        self._words = member.segment.words(end.layout.regions["states"])
        self._slots = range(0, end.spec.slots * SLOT_STATE_BYTES // 8, SLOT_STATE_BYTES // 8)
        self._held: tuple[int, int, int] | None = None  # the state's word, generation and ticket

    def take(self) -> None:
        words, member = self._words, self._member
        leased = [
            slot
            for slot in self._slots
            if words[slot + _STATE]
            == _state(words[slot + _REPORTED], member.ticket, _native.SLOT_READING)
        ]
        ticket, presence = member.segment.control.add(LAST_TICKET, 1) + 1, member.presence
        if leased and presence and ticket < _native.TICKET_LIMIT and presence.take(ticket):
            slot = max(leased, key=lambda slot: words[slot + _SEQUENCE])
            generation = words[slot + _REPORTED]
            self._held = slot + _STATE, generation, ticket
            words.replace(
                slot + _STATE,
                _state(generation, member.ticket, _native.SLOT_READING),
                _state(generation, ticket, _native.SLOT_READING),
            )

    def release(self) -> None:
        if self._held:
            word, generation, ticket = self._held
            pinned = _state(generation, ticket, _native.SLOT_READING)
            self._words.replace(word, pinned, _state(generation, 0, _native.SLOT_FREE))
            self._control.notify(_native.ROOM_SIGNAL)
