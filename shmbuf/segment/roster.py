"""Who serves one side of a buffer: its writers, or its readers.

A seat is one word, ``ticket << 2 | state``. It is taken at first use, so that a monitor, or a peer
that has not yet started, is never mistaken for a dead writer. A replay buffer's lanes are seats.
"""

from __future__ import annotations

from enum import Enum, auto

import numpy as np

from shmbuf.segment.mapped import Segment
from shmbuf.spec.layout import Region

_ACTIVE = 1
_LEFT = 2


class Attendance(Enum):
    NOBODY_YET = auto()
    PRESENT = auto()
    DIED = auto()
    LEFT = auto()


class Roster:
    def __init__(self, segment: Segment, region: Region) -> None:
        self._segment = segment
        self._words = segment.words(region)
        self._glance = segment.array(region, np.uint64)
        self._dead: set[int] = set()
        self._mourned: set[int] = set()

    def _used(self) -> list[int]:
        used: list[int] = self._glance.nonzero()[0].tolist()
        return used

    def holders(self) -> dict[int, int]:
        """The ticket in each seat that was not left in order, be its peer alive or dead."""
        active = (self._glance & 3 == _ACTIVE).nonzero()[0].tolist()
        words = ((seat, self._words[seat]) for seat in active)
        return {seat: word >> 2 for seat, word in words if word & 3 == _ACTIVE}

    def take(self, ticket: int, seat: int | None = None) -> int | None:
        """Any seat means an unused one first, so that a lane's rows are displaced last."""
        if seat is not None:
            return seat if self._try_seat(seat, ticket) else None
        for held, holder in self.holders().items():
            if holder == ticket:  # taken by a call that was then interrupted
                return held
        for unused in np.flatnonzero(self._glance == 0):
            if self._words.replace(int(unused), 0, ticket << 2 | _ACTIVE):
                return int(unused)
        dead_first = sorted(self._used(), key=lambda used: self._words[used] & 3)
        return next((used for used in dead_first if self._try_seat(used, ticket)), None)

    def _try_seat(self, seat: int, ticket: int) -> bool:
        while True:
            word = self._words[seat]
            if word & 3 == _ACTIVE and self._segment.is_alive(word >> 2):
                return word >> 2 == ticket
            if self._words.replace(seat, word, ticket << 2 | _ACTIVE):
                return True

    def leave(self, ticket: int) -> None:
        """Also buries the dead, so that the last to go decides how this side is seen to end."""
        holders = self.holders()
        if ticket in holders.values():
            for seat, holder in sorted(holders.items(), key=lambda item: item[1] == ticket):
                if holder == ticket or not self._segment.is_alive(holder):
                    self._words.replace(seat, holder << 2 | _ACTIVE, holder << 2 | _LEFT)

    def attendance(self) -> Attendance:
        """DIED until `mourn` is called; after that, NOBODY_YET until a successor comes."""
        while True:
            before = self._glance.tobytes()
            tickets = set(self.holders().values())
            if any(map(self._segment.is_alive, tickets - self._mourned)):
                return Attendance.PRESENT
            # A peer that left in order, or came, since its seat was read has not died.
            if self._glance.tobytes() == before:
                break
        if not tickets:
            return Attendance.LEFT if any(before) else Attendance.NOBODY_YET
        if tickets <= self._mourned:
            return Attendance.NOBODY_YET
        self._dead = tickets
        return Attendance.DIED

    def mourn(self) -> None:
        """Each death is told once, so that a caller can start a successor and wait for it."""
        self._mourned = self._dead
