"""What the ends of all buffers share, and what their handles do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Literal, Self, TypeVar, cast

from shmbuf import _native
from shmbuf.buffers.findings import describe_finding
from shmbuf.errors import BadValue, Closed, PeerDied, ShmbufError, Timeout
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.link import Link
from shmbuf.segment.member import Member
from shmbuf.segment.roster import Attendance, Roster
from shmbuf.spec.specs import Spec

Side = Literal["writers", "readers"]
_Spec = TypeVar("_Spec", bound=Spec)

# Called by a reader that has met a bad value, while the evidence is still there.
FindingHook = Callable[[Member], None]

_SIGNALS = {"writers": _native.ROOM_SIGNAL, "readers": _native.DATA_SIGNAL}
_WAITED = {"writers": _native.WRITERS_WAITED_NS, "readers": _native.READERS_WAITED_NS}


class End(Generic[_Spec]):
    """One member's state for one buffer."""

    def __init__(self, member: Member, key: str) -> None:
        self.member = member
        self.segment = member.segment
        self.key = key
        self.layout = self.segment.layout.buffers[key]
        self.spec = cast(_Spec, self.layout.spec)
        self.control = self.segment.words(self.layout.regions["control"])
        self.rosters = {
            side: Roster(self.segment, self.layout.regions[side])
            for side in ("writers", "readers")
            if side in self.layout.regions
        }
        self._seats: dict[Side, int] = {}

    @classmethod
    def of(cls, member: Member, key: str) -> Self:
        return member.part(key, lambda: cls(member, key))

    def close(self, forked: bool) -> None:
        pass

    def serve_as(self, side: Side) -> int:
        """Takes a seat at first use, and returns its number."""
        if side not in self._seats:
            if (seat := self.member.take_seat(self.rosters[side])) is None:
                raise ShmbufError(self.no_seat_message(side))
            self._seats.setdefault(side, seat)
        return self._seats[side]

    def no_seat_message(self, side: Side) -> str:
        return f"{self.key!r} has as many live {side} as it has room for"

    def check_not_halted(self) -> None:
        if self.segment.findings[_native.HALTED]:
            raise BadValue(
                f"the guard has halted this run: {describe_finding(self.segment, first=True)}"
            )

    def all_bad(self, what: str) -> BadValue:
        return BadValue(
            f"every {what} of {self.key!r} has a bad value and is in quarantine; the latest: "
            f"{describe_finding(self.segment, first=False, buffer=self.key)}"
        )

    def death_of(self, side: Side) -> PeerDied:
        self.rosters[side].mourn()
        return PeerDied(
            f"the last of the {side} of {self.key!r} died; start another and call again. If it "
            "was a worker of a multiprocessing.Pool: leaving `with Pool(...)` ends even idle "
            "workers by SIGTERM, so call pool.close() and pool.join() inside the block"
        )

    def departure_of(self, side: Side) -> Closed:
        return Closed(f"the {side} of {self.key!r} have all left")

    def check_served_by(self, side: Side) -> None:
        """For a waiter: raises if nobody is left to end its wait."""
        self.raise_for(side, self.rosters[side].attendance())

    def raise_for(self, side: Side, attendance: Attendance) -> None:
        if attendance is Attendance.DIED:
            raise self.death_of(side)
        self.member.check_owner()
        if attendance is Attendance.LEFT:
            raise self.departure_of(side)

    def timed_out(self, deadline: Deadline, unmet: str) -> Timeout:
        return Timeout(f"waited {deadline.timeout:g} s on {self.key!r}: {unmet}")

    def signal(self, waiter: Side) -> int:
        """Read this before testing a condition, and pass it to `wait`."""
        return self.control[_SIGNALS[waiter]]

    def wait(self, waiter: Side, seen: int, seconds: float) -> None:
        """Returns within 100 ms whatever happens, so that the caller can look at its peers."""
        self.control.add(_WAITED[waiter], self.control.wait(_SIGNALS[waiter], seen, seconds))

    def wake(self, waiter: Side) -> None:
        self.control.notify(_SIGNALS[waiter])


class Handle:
    """The caller's side of a buffer. It keeps no pointer that would outlive the arena's closing."""

    def __init__(self, link: Link, key: str, on_finding: FindingHook) -> None:
        self._link = link
        self._key = key
        self._on_finding = on_finding

    def _arguments(self) -> tuple[Any, ...]:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._link, self._key, self._on_finding, *self._arguments())

    def __repr__(self) -> str:
        return f"<shmbuf.{type(self).__name__} {self._key!r} of arena {self._link.address.name!r}>"
