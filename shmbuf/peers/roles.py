"""The table of a buffer's writers, or of its readers.

An entry is one word, with a ticket and a state. It is taken at first use, so that a monitor, or a
peer that has not yet started, is never mistaken for a dead writer. A lane is its writer's entry.
"""

from __future__ import annotations

from enum import Enum, auto

import numpy as np

from shmbuf.format.regions import Region
from shmbuf.format.words import ROLE_ACTIVE, ROLE_BITS, ROLE_LEFT, ROLE_RELEASED
from shmbuf.memory.segment import Segment

_STATE_MASK = (1 << ROLE_BITS) - 1


class PeerStatus(Enum):
    NOBODY_YET = auto()
    PRESENT = auto()
    DIED = auto()
    LEFT = auto()


class RoleTable:
    def __init__(self, segment: Segment, region: Region) -> None:
        self._segment = segment
        self._words = segment.words(region)
        self._relaxed_view = segment.array(region, np.uint64)
        self._dead: set[int] = set()
        self._acknowledged: set[int] = set()
        self.seen_alive = 0  # the ticket for which `status` last gave PRESENT

    def _used(self) -> list[int]:
        used: list[int] = self._relaxed_view.nonzero()[0].tolist()
        return used

    def holders(self) -> dict[int, int]:
        """Returns the ticket in each active entry, whether its peer is alive or dead."""
        active = (self._relaxed_view & _STATE_MASK == ROLE_ACTIVE).nonzero()[0].tolist()
        words = ((entry, self._words[entry]) for entry in active)
        return {
            entry: word >> ROLE_BITS for entry, word in words if word & _STATE_MASK == ROLE_ACTIVE
        }

    def take(self, ticket: int, entry: int | None = None) -> int | None:
        """Takes that entry, or any. Unused ones go first, so that no lane's rows are lost early."""
        if entry is not None:
            return entry if self._try_entry(entry, ticket) else None
        for held, holder in self.holders().items():
            if holder == ticket:  # taken by a call that was then interrupted
                return held
        for unused in np.flatnonzero(self._relaxed_view == 0):
            if self._words.compare_exchange(int(unused), 0, ticket << ROLE_BITS | ROLE_ACTIVE):
                return int(unused)
        dead_first = sorted(self._used(), key=lambda used: self._words[used] & _STATE_MASK)
        return next((used for used in dead_first if self._try_entry(used, ticket)), None)

    def _try_entry(self, entry: int, ticket: int) -> bool:
        while True:
            word = self._words[entry]
            if word & _STATE_MASK == ROLE_ACTIVE and self._segment.is_alive(word >> ROLE_BITS):
                return word >> ROLE_BITS == ticket
            if self._words.compare_exchange(entry, word, ticket << ROLE_BITS | ROLE_ACTIVE):
                return True

    def leave(self, ticket: int) -> None:
        """Marks this peer and any dead ones as left, so waiters get Closed and not PeerDied."""
        holders = self.holders()
        if ticket in holders.values():
            for entry, holder in sorted(holders.items(), key=lambda item: item[1] == ticket):
                if holder == ticket or not self._segment.is_alive(holder):
                    self._words.compare_exchange(
                        entry, holder << ROLE_BITS | ROLE_ACTIVE, holder << ROLE_BITS | ROLE_LEFT
                    )

    def release(self, ticket: int, entry: int) -> None:
        """Frees one entry of a peer that stays, and so may take one again."""
        held = ticket << ROLE_BITS
        self._words.compare_exchange(entry, held | ROLE_ACTIVE, held | ROLE_RELEASED)

    def may_return(self) -> bool:
        """Whether a live peer has released an entry, and so may take one again."""
        released = self._relaxed_view[self._relaxed_view & _STATE_MASK == ROLE_RELEASED]
        return any(map(self._segment.is_alive, set((released >> ROLE_BITS).tolist())))

    def status(self) -> PeerStatus:
        """Tells whether any holder is alive. `acknowledge_deaths` turns DIED into NOBODY_YET."""
        while True:
            before = self._relaxed_view.tobytes()
            tickets = set(self.holders().values())
            if alive := next(filter(self._segment.is_alive, tickets - self._acknowledged), 0):
                self.seen_alive = alive
                return PeerStatus.PRESENT
            # If the table changed meanwhile, a peer may have left normally or just joined, so look
            # again.
            if self._relaxed_view.tobytes() == before:
                break
        if not tickets:
            have_left = before != bytes(len(before)) and not self.may_return()
            return PeerStatus.LEFT if have_left else PeerStatus.NOBODY_YET
        if tickets <= self._acknowledged:
            return PeerStatus.NOBODY_YET
        self._dead = tickets
        return PeerStatus.DIED

    def acknowledge_deaths(self) -> None:
        """Forgets the deaths reported so far, so that a caller can wait for a successor."""
        self._acknowledged = self._dead
