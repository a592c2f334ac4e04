"""A cursor: how far an export has read each lane of a replay buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from shmbuf.buffers.replay.storage import LaneState
from shmbuf.errors import SchemaError
from shmbuf.memory.segment import Segment
from shmbuf.support.locks import importing
from shmbuf.support.text import printable

_VERSION = 1


class Mark(NamedTuple):
    """A position in one lane. Every valid row before it has been exported or counted as missed."""

    position: int
    # The valid rows before it. With this, missed rows can be counted long after they are gone.
    valid_before: int
    given: int = 0  # bit i: the row at ``position + i`` has been given too


def oldest_mark(lane: LaneState) -> Mark:
    return Mark(lane.oldest, lane.oldest - (lane.invalid_ever - lane.invalid_held))


def end_mark(lane: LaneState) -> Mark:
    return Mark(lane.end, lane.end - lane.invalid_ever)


class Origin(NamedTuple):
    """One buffer of one arena, or of one store between two resumes."""

    uuid: bytes
    key: str
    name: str  # the arena's, and only for messages, since a later run can reuse it
    epoch: int = 0  # how often the store had been resumed


def origin_of(segment: Segment, key: str) -> Origin:
    if store := segment.store:
        return Origin(bytes.fromhex(store.id), key, segment.address.name, store.epoch)
    return Origin(segment.header.uuid, key, segment.address.name)


@dataclass(frozen=True, repr=False)
class Cursor:
    """A position in a replay buffer, from `Replay.cursor` or from an export's ``cursor``.

    Pass it to `Replay.export` as ``since``, to read only the rows that were added after it. A
    cursor never changes. It can be pickled, and works in any process for as long as its arena or
    its store exists.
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
        origin = self._origin if self._origin.epoch else self._origin[:-1]
        return _VERSION, tuple(origin), [tuple(mark) for mark in self._marks]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _VERSION:
            raise SchemaError(
                f"this cursor has version {state[0]!r:.20}, and this release reads version "
                f"{_VERSION}; upgrade shmbuf"
            )
        vars(self).update(_origin=Origin(*state[1]), _marks=tuple(Mark(*m) for m in state[2]))


def checked_marks(
    cursor: object, segment: Segment, own_key: str, lanes: list[LaneState]
) -> list[Mark]:
    """The marks of a cursor, if it is one of this buffer, whose lanes were read just now."""
    if not isinstance(cursor, Cursor):
        raise SchemaError(
            "since must be what replay.cursor() returned, or the .cursor of an earlier export; "
            f"got {cursor!r:.200}"
        )
    origin, (uuid, key, name, epoch) = origin_of(segment, own_key), cursor._origin
    if uuid != origin.uuid:
        which = f"an earlier arena called {name!r}" if name == origin.name else f"arena {name!r}"
        raise SchemaError(
            f"this cursor is from {printable(which)}, and means nothing in this one, even if it "
            "was restored from the other. Start again with export(), for all the rows, "
            "or with replay.cursor(), for those to come"
        )
    if key != origin.key:
        raise SchemaError(
            f"this cursor is from the buffer {key!r}, not {origin.key!r}; keep one for each buffer"
        )
    marks = list(cursor._marks)
    fits = len(marks) == len(lanes) and 0 <= epoch <= origin.epoch
    if fits and segment.store and epoch < origin.epoch:
        marks = _after_resumes(marks, segment.store.path, key, slice(epoch, origin.epoch))
    if not fits or not all(
        0 <= mark.valid_before <= mark.position <= lane.end - mark.given.bit_length()
        for mark, lane in zip(marks, lanes, strict=True)
    ):
        raise SchemaError(
            f"this cursor names rows that {key!r} never had: it is damaged, or the arena is an "
            "older copy. Start again with export() or replay.cursor()"
        )
    return marks


def _after_resumes(marks: list[Mark], store: str, key: str, epochs: slice) -> list[Mark]:
    """Updates a cursor's marks for the resumes that its store has had since.

    A resume cuts each lane back, and gives the positions after the cut to new rows.
    """
    with importing:
        from shmbuf.format.store import MANIFEST, decode_manifest
        from shmbuf.support.disk_errors import explaining

    with explaining(store, "read"), open(f"{store}/{MANIFEST}", "rb") as file:
        forks = decode_manifest(file.read()).forks
    for fork in forks[epochs]:
        for lane, (mark, (end, invalid)) in enumerate(zip(marks, fork.lanes[key], strict=True)):
            if mark.position + mark.given.bit_length() <= end:
                continue
            if fork.checkpoint is not None:
                raise SchemaError(
                    f"this cursor has passed rows of {key!r} that were forgotten when the run went "
                    f"back to checkpoint {fork.checkpoint}. Use a cursor that was saved with that "
                    "checkpoint, or start again with export() or replay.cursor()"
                )
            # A crash lost those rows, and the ones in their place are new to this cursor.
            kept = mark._replace(given=mark.given % (1 << max(0, end - mark.position)))
            marks[lane] = kept if mark.position < end else Mark(end, end - invalid)
    return marks
