"""A cursor: how far an export has read each lane of a replay buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from shmbuf.buffers.replay.storage import LaneState
from shmbuf.errors import SchemaError
from shmbuf.support.text import printable

_VERSION = 1


class Mark(NamedTuple):
    """A place in one lane. Every valid row before it has been given or counted as missed."""

    position: int
    valid_before: int  # which makes the count of missed rows exact, however long they are gone
    given: int = 0  # bit i: the row at ``position + i`` has been given too


def oldest_mark(lane: LaneState) -> Mark:
    return Mark(lane.oldest, lane.oldest - (lane.invalid_ever - lane.invalid_held))


def end_mark(lane: LaneState) -> Mark:
    return Mark(lane.end, lane.end - lane.invalid_ever)


class Origin(NamedTuple):
    """One buffer of one arena. The name is only for messages, since a later run can reuse it."""

    uuid: bytes
    key: str
    name: str


@dataclass(frozen=True, repr=False)
class Cursor:
    """A place in a replay buffer, for ``export(since=)``.

    It never changes, can be pickled, and serves any process for as long as the arena lives.
    """

    _origin: Origin
    _marks: tuple[Mark, ...]

    def __repr__(self) -> str:
        rows = sum(mark.valid_before + mark.given.bit_count() for mark in self._marks)
        return (
            f"<shmbuf cursor after {rows:,} rows of {self._origin.key!r} "
            f"in arena {self._origin.name!r}>"
        )

    def __getstate__(self) -> tuple[Any, ...]:
        return _VERSION, tuple(self._origin), [tuple(mark) for mark in self._marks]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _VERSION:
            raise SchemaError(
                f"this cursor has version {state[0]!r:.20}, and this release reads version "
                f"{_VERSION}; upgrade shmbuf"
            )
        vars(self).update(_origin=Origin(*state[1]), _marks=tuple(Mark(*m) for m in state[2]))


def checked_marks(cursor: object, origin: Origin, lanes: list[LaneState]) -> list[Mark]:
    """The marks of a cursor, if it is one of this buffer, whose lanes were read just now."""
    if not isinstance(cursor, Cursor):
        raise SchemaError(
            "since must be what replay.cursor() returned, or the .cursor of an earlier export; "
            f"got {cursor!r:.200}"
        )
    uuid, key, name = cursor._origin
    if uuid != origin.uuid:
        which = f"an earlier arena called {name!r}" if name == origin.name else f"arena {name!r}"
        raise SchemaError(
            f"this cursor is from {printable(which)}, and means nothing in this one, even if it "
            "was restored from the other's snapshot. Start again with export(), for all the rows, "
            "or with replay.cursor(), for those to come"
        )
    if key != origin.key:
        raise SchemaError(
            f"this cursor is from the buffer {key!r}, not {origin.key!r}; keep one for each buffer"
        )
    marks = list(cursor._marks)
    if len(marks) != len(lanes) or not all(
        0 <= mark.valid_before <= mark.position <= lane.end - mark.given.bit_length()
        for mark, lane in zip(marks, lanes, strict=True)
    ):
        raise SchemaError(
            f"this cursor names rows that {key!r} never had: it is damaged, or the arena is an "
            "older copy. Start again with export() or replay.cursor()"
        )
    return marks
