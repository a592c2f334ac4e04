"""Reading a replay buffer's rows in order, all of them or those since a cursor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.chunks import LINK_FLAGS, ExportedBatch, Provenance
from shmbuf.buffers.replay.cursor import (
    Cursor,
    Mark,
    checked_marks,
    end_mark,
    oldest_mark,
    origin_of,
)
from shmbuf.buffers.replay.row_range import RowRange, lane_ranges
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.replay.storage import LaneState, ReplayStorage
from shmbuf.format import words
from shmbuf.spec.specs import field_bytes
from shmbuf.support.arguments import whole_number

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHUNK_BYTES = 16 << 20
_BYTES_PER_ROW = 48  # counted for each row besides its data: its id and scratch memory
_IDS_AT_ONCE = 1 << 13
_SETTLED_FLAGS = words.ROW_ENDS | words.ROW_BREAKS | words.ROW_INVALID


class _Progress(NamedTuple):
    """How far an export has read one lane. It is immutable, so Ctrl-C cannot half update it."""

    mark: Mark
    missed: int
    next: int  # the position to read from
    stop: int
    settled: int  # a row before it that cannot be sampled now never can be

    def past_lost(self, lane: LaneState) -> _Progress:
        """Skips the rows that have aged out."""
        return self.moved_to(oldest_mark(lane), 0) if lane.oldest > self.mark.position else self

    def moved_to(self, mark: Mark, given: int) -> _Progress:
        """Moves the mark forward, and counts the valid rows passed and not exported as missed.

        ``given`` is the number of rows that were just exported, whether before or after the new
        mark.
        """
        ahead = self.mark.given >> (mark.position - self.mark.position) | mark.given
        given += self.mark.given.bit_count() - ahead.bit_count()
        return self._replace(
            mark=mark._replace(given=ahead),
            missed=self.missed + mark.valid_before - self.mark.valid_before - given,
            next=max(self.next, mark.position),
        )


class Export(Iterator[Batch]):
    """An iterator over a replay buffer's rows, in chunks, from `Replay.export`.

    At any moment, each valid row between where it began and its `cursor` has either been given
    once, or been counted in `missed`.
    """

    def __init__(
        self,
        state: Callable[[], ReplayState],
        chunk_rows: int | None,
        since: Cursor | None,
        fields: object,
    ) -> None:
        """``state`` is called again for each chunk, which raises if the arena has been closed."""
        self._state, now = state, state()
        storage, lanes = now.storage, now.storage.lanes()
        self._origin = origin_of(now.segment, now.key)
        self._picked = storage.picking(fields)
        self._size = _chunk_size(storage, self._picked, chunk_rows)
        self._provenance = Provenance(self._origin, storage) if storage.spec.episodes else None
        if self._provenance:
            self._provenance.warning_due = self._size < storage.envs
        marks = list(map(oldest_mark, lanes))
        if since is not None:
            marks = checked_marks(since, now.segment, now.key, lanes)
        self._lane, self._lanes = 0, []
        for mark, lane, settled in zip(marks, lanes, _settled_ends(storage, lanes), strict=True):
            # An export from a cursor stops before a step that is still incomplete. The next export
            # then has that step whole, so windows in a copy can go on across it.
            stop = lane.end if since is None else settled
            self._lanes.append(_Progress(mark, 0, mark.position, stop, settled).past_lost(lane))

    @property
    def cursor(self) -> Cursor:
        """The position after the chunks given so far. Pass it as ``since`` to go on from there."""
        return Cursor(self._origin, tuple(lane.mark for lane in self._lanes))

    @property
    def missed(self) -> int:
        """How many valid rows have been left out so far.

        Such a row was overwritten before it was read, is in quarantine, or has lost its next
        observation or the frames of its stack.
        """
        return sum(lane.missed for lane in self._lanes)

    def __repr__(self) -> str:
        return f"<shmbuf export of {self._origin.key!r}: {self.missed:,} rows missed>"

    def __next__(self) -> Batch:
        while self._lane < len(self._lanes):
            lane, progress = self._lane, self._lanes[self._lane]
            if progress.next < progress.stop:
                storage = self._state().storage
                for run in lane_ranges(storage, lane, progress.next, progress.stop, self._size):
                    chunk, self._lanes[lane] = self._read(run, self._lanes[lane])
                    if len(chunk.ids):
                        return chunk
                self._lanes[lane] = self._lanes[lane].past_lost(storage.lane(lane))
            self._lane += 1
        raise StopIteration

    def _read(self, run: RowRange, progress: _Progress) -> tuple[Batch, _Progress]:
        storage, mark = run.storage, progress.mark
        flags, ids = run.flags(), run.ids()
        if given := mark.given >> (run.start - mark.position):
            ids = np.delete(ids, np.flatnonzero(_unpacked(given)[: len(run)]))
        batch = storage.fetch(ids, self._picked)
        found = np.zeros(len(run), bool)
        for first in range(0, len(batch.ids), _IDS_AT_ONCE):
            found[run.places(batch.ids[first : first + _IDS_AT_ONCE])] = True
        progress = _after(progress, run, flags, found, storage.lane(self._lane))
        if self._provenance is None:
            return batch, progress
        chunk = ExportedBatch(dict(batch), batch.ids)
        flags &= LINK_FLAGS
        chunk._export, chunk._links = self._provenance, flags[found]
        return chunk, progress


def cursor_at_end(state: ReplayState) -> Cursor:
    return Cursor(origin_of(state.segment, state.key), tuple(map(end_mark, state.storage.lanes())))


def _chunk_size(storage: ReplayStorage, picked: bytes | None, chunk_rows: int | None) -> int:
    if chunk_rows is not None:
        rows = whole_number("chunk_rows", chunk_rows)
        if storage.spec.episodes is None:
            return rows
    else:
        row_bytes = _BYTES_PER_ROW + field_bytes(storage.sampled_fields(picked))
        rows = max(1, _CHUNK_BYTES // row_bytes)
    # Whole steps, so that a copy's windows go on from one chunk to the next.
    return rows - rows % storage.envs if rows > storage.envs else rows


def _settled_ends(storage: ReplayStorage, lanes: list[LaneState]) -> Iterator[int]:
    """Yields each lane's end, without its last step if that still waits for next observations.

    Those come from the lane's writer or, if that has died, from the lane's next writer.
    """
    for number, lane in enumerate(lanes):
        last = RowRange(storage, number, max(lane.oldest, lane.end - storage.envs), lane.end)
        is_pending = storage.native.read_newest(number) != (lane.end, lane.invalid_ever, False)
        is_open = (
            storage.form.final_bytes and is_pending and not (last.flags() & _SETTLED_FLAGS).all()
        )
        yield last.start if is_open else lane.end


def _after(
    progress: _Progress,
    run: RowRange,
    flags: NDArray[np.uint8],
    found: NDArray[np.bool_],
    lane: LaneState,
) -> _Progress:
    """Returns the progress after a run of rows has been read.

    ``lane`` must be read after the run. The flags of the rows that it still holds are then
    reliable.
    """
    known = max(progress.mark, oldest_mark(lane))
    position = max(known.position, min(run.stop, progress.settled))
    counted = flags[max(0, known.position - run.start) : max(0, position - run.start)]
    valid = len(counted) - int(np.count_nonzero(counted & words.ROW_INVALID))
    beyond = max(run.start, position)
    ahead = _packed(found[beyond - run.start :]) << (beyond - position)
    mark = Mark(position, known.valid_before + valid, ahead)
    return progress._replace(next=run.stop).moved_to(mark, int(np.count_nonzero(found)))


def _packed(bits: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")


def _unpacked(bits: int) -> NDArray[np.uint8]:
    raw = bits.to_bytes(-(-bits.bit_length() // 8), "little")
    return np.unpackbits(np.frombuffer(raw, np.uint8), bitorder="little")
