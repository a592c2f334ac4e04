"""The interface that every kind of buffer implements, and the base class of their handles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, cast

from shmbuf.errors import BadValue, Closed, PeerDied, ShmbufError, Timeout
from shmbuf.format import words
from shmbuf.peers.arena_ref import BufferRef
from shmbuf.peers.newcomers import Newcomers
from shmbuf.peers.roles import PeerStatus, RoleTable
from shmbuf.peers.session import Session
from shmbuf.spec.specs import Spec
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import importing

Side = Literal["writers", "readers"]
_Spec = TypeVar("_Spec", bound=Spec)

# A reader that finds a bad value calls these while it still holds the value. They start the dump.
finding_listeners: list[Callable[[BufferState[Any]], None]] = []

_SIGNALS = {"writers": words.ROOM_SIGNAL, "readers": words.DATA_SIGNAL}
_CALLS = {"writers": "write", "readers": "read", "clients": "ask", "servers": "gather"}
_WAITED = {"writers": words.WRITERS_WAITED_NS, "readers": words.READERS_WAITED_NS}


class BufferState(Generic[_Spec]):
    """One process's state for one buffer.

    A kind of buffer overrides those of the methods from `close` to `losses` that apply to it.
    """

    side_names: ClassVar[Mapping[Side, str]] = {"writers": "writers", "readers": "readers"}

    def __init__(self, session: Session, key: str) -> None:
        self.session = session
        self.segment = session.segment
        self.key = key
        self.layout = self.segment.layout.buffers[key]
        self.spec = cast(_Spec, self.layout.spec)
        self.control = self.segment.words(self.layout.regions["control"])
        self.role_tables = {
            side: RoleTable(self.segment, self.layout.regions[side])
            for side in ("writers", "readers")
            if side in self.layout.regions
        }
        # If the spec says how many writers there are, they are actors, and that many are expected.
        # Any other side is taken to be the learner.
        counted = getattr(self.spec, self.side_names["writers"], None)
        actors = {"writers": counted, "readers": None}
        self._newcomers = {
            side: Newcomers(self.segment, self.layout.index, actors[side])
            for side in self.role_tables
        }
        self._entries: dict[Side, int] = {}

    @classmethod
    def of(cls, session: Session, key: str) -> Self:
        return session.part(key, lambda: cls(session, key))

    @property
    def guarded(self) -> bool:
        return self.segment.findings[words.GUARD_MODE] != words.GUARD_OFF

    def close(self, forked: bool) -> None:
        """Releases what it holds.

        In a ``forked`` child it must not touch the parent's shared state.
        """

    def stats(self) -> dict[str, Any]:
        """Returns ``capacity``, ``held``, and any `BufferStats` field that no control word has."""
        raise NotImplementedError

    def scan_ahead(self, on_bad: Callable[[], object]) -> int:
        """Scans data that the guard has not seen yet, and returns how much it scanned.

        It calls ``on_bad``, which makes the dump, before a bad value can be overwritten.
        """
        return 0

    def losses(self) -> Iterator[tuple[str, str]]:
        """Yields a key for each cause of a large loss of data, and a message with its remedy."""
        return iter(())

    def tell_of_findings(self) -> None:
        """Calls the `finding_listeners`, if the arena has had a bad value."""
        if self.segment.findings[words.EVENT_COUNT]:
            for listener in finding_listeners:
                listener(self)

    def serve_as(self, side: Side) -> int:
        """Registers this peer as a writer or a reader, once. Returns its entry in that table."""
        if side not in self._entries:
            if (entry := self.session.take_role(self.role_tables[side], self.layout.index)) is None:
                raise ShmbufError(self.no_room_message(side))
            self._entries.setdefault(side, entry)
        return self._entries[side]

    def no_room_message(self, side: Side) -> str:
        return f"{self.key!r} has as many live {self.side_names[side]} as it has room for"

    def _finding(self, *, first: bool, buffer: str | None = None) -> str:
        with importing:
            from shmbuf.buffers.events import describe_finding

        return describe_finding(self.segment, first=first, buffer=buffer)

    def check_not_halted(self) -> None:
        if self.segment.findings[words.HALTED]:
            raise BadValue(f"the guard has halted this run: {self._finding(first=True)}")

    def all_bad(self, what: str) -> BadValue:
        return BadValue(
            f"every {what} of {self.key!r} has a bad value and is in quarantine; the latest: "
            f"{self._finding(first=False, buffer=self.key)}"
        )

    def death_of(self, side: Side) -> PeerDied:
        self.role_tables[side].acknowledge_deaths()
        self._newcomers[side].forget_deaths()
        return PeerDied(
            f"the last of the {self.side_names[side]} of {self.key!r} died; start another and "
            "call again. If it was a worker of a multiprocessing.Pool: leaving `with Pool(...)` "
            "ends even idle workers by SIGTERM, so call pool.close() and pool.join() inside the "
            "block"
        )

    def departure_of(self, side: Side) -> Closed:
        return Closed(f"the {self.side_names[side]} of {self.key!r} have all left")

    def check_served_by(self, side: Side) -> None:
        """Raises `PeerDied` or `Closed` if nobody is left on that side to end a wait."""
        self.raise_for(side, self.role_tables[side].status())

    def raise_for(self, side: Side, status: PeerStatus) -> None:
        if status is PeerStatus.DIED:
            raise self.death_of(side)
        self.session.check_owner()
        if status is PeerStatus.LEFT:
            raise self.departure_of(side)
        self.check_newcomers(side, status)

    def check_newcomers(self, side: Side, status: PeerStatus) -> None:
        """Raises `PeerDied` if the processes meant for that side died before their first call."""
        table, newcomers = self.role_tables[side], self._newcomers[side]
        if (
            status is PeerStatus.NOBODY_YET
            and newcomers.have_died(self.session.ticket)
            and table.status() is PeerStatus.NOBODY_YET
            and not table.may_return()
        ):
            newcomers.forget_deaths()
            name = self.side_names[side]
            raise PeerDied(
                f"{self.key!r} has no {name}, and a process that may have been meant as one died "
                f"before its first {_CALLS[name]}. Look for that process's error, start another, "
                "and call again"
            )

    def timed_out(self, deadline: Deadline, wait_reason: str) -> Timeout:
        return Timeout(f"waited {deadline.timeout:g} s on {self.key!r}: {wait_reason}")

    def signal(self, waiter: Side) -> int:
        """Returns the waiter's futex word. Read it before testing a condition, then `wait`."""
        return self.control[_SIGNALS[waiter]]

    def wait(self, waiter: Side, seen: int, seconds: float) -> None:
        """Sleeps until the word changes, or 100 ms at most, so the caller can check its peers."""
        self.control.add(_WAITED[waiter], self.control.wait(_SIGNALS[waiter], seen, seconds))

    def wake(self, waiter: Side) -> None:
        self.control.notify(_SIGNALS[waiter])


class Handle(BufferRef):
    """The base of the objects that users call. It holds no pointer into the arena."""

    def _arguments(self) -> tuple[Any, ...]:
        return ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._ref, self._key, *self._arguments())

    def __repr__(self) -> str:
        return f"<shmbuf.{type(self).__name__} {self._key!r} of arena {self._ref.address.name!r}>"
