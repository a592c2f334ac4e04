"""A replay buffer's rows as a snapshot has them: an index of its records, and reading any of them.

A ROWS record holds these arrays, each with an item for every row:

- the flags;
- the packed rows;
- with priorities, the first priorities and then the leaves;
- with ``store_once``, four unused bytes.

Then come the final observations of the rows that have one, in the order of the rows, and last the
entries of compressed values.

A PENDING record has the next values of a lane's last step, uncompressed, by field and then by env.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.replay.row_range import priorities_of
from shmbuf.buffers.replay.storage import require_lz4
from shmbuf.buffers.values import field_view
from shmbuf.format import words
from shmbuf.format.geometry import geometry_of
from shmbuf.format.replay_needs import saved_together
from shmbuf.format.rows import Column, row_format, worst_log_bytes
from shmbuf.format.snapshot import Kind, Record, RecordReader, require
from shmbuf.persistence.replay.log_entries import SavedEntries, skip_entries
from shmbuf.persistence.replay.placement import LaneAges
from shmbuf.spec.specs import ReplaySpec

# To get some envs of each step, whole steps up to this size are read, since that is faster than
# more calls.
_SMALL_STEP_BYTES = 8 << 10
_SMALL_STEPS_TOGETHER = 16
_INDEX_BYTES_PER_RECORD = 400  # a `RowsRecord` and its part of a `LaneAges`
_LEAST_RECORD_BYTES = 46
_STOP = attrgetter("stop")
_BEFORE_ANY_PRIORITY = -2  # as in priority.c


class RowsRecord(NamedTuple):
    """One ROWS record. It counts in steps, as all of this module does, and not in positions."""

    start: int
    stop: int
    age: int  # of its first block
    offset: int  # of its flags in the file
    invalid: int
    entries: int  # the offset of its compressed values


@dataclass
class SavedLane:
    runs: list[RowsRecord] = field(default_factory=list)  # oldest first, once it is complete
    oldest: int = 0
    end: int = 0
    added: int = 0  # valid rows, ever
    synced: int = 0  # the position below which rows have a leaf
    pending: int = 0  # the offset in the file of its last step's next values, if it has any
    complete: bool = False


class Steps(NamedTuple):
    """Copies of saved rows. Each array has the axes (step, env) in front."""

    flags: NDArray[np.uint8]
    rows: NDArray[np.uint8]
    nexts: NDArray[np.uint8]  # the stored-once values, packed as in a final
    has_next: NDArray[np.bool_]  # false where those were never known
    priorities: NDArray[np.float32]  # negative for none

    def part(self, steps: slice, envs: slice) -> Steps:
        count, width = self.flags.shape
        if (*steps.indices(count), *envs.indices(width)) == (0, count, 1, 0, width, 1):
            return self
        return Steps._make(array[steps, envs] for array in self)

    def invalidate(self) -> None:
        """Marks all rows as invalid and cut, which is right for those that nothing is read into."""
        self.flags.fill(words.ROW_INVALID | words.ROW_CUT)
        self.has_next.fill(True)
        self.priorities.fill(-1)

    def values(self, column: Column) -> NDArray[Any]:
        """One field, with rows along axis 0."""
        packed = self.rows if column.in_row else self.nexts
        return field_view(packed.reshape(self.flags.size, -1), column.offset, column.field)


def _keeps_final(flags: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.asarray(flags & (words.ROW_ENDS | words.ROW_INVALID) == words.ROW_ENDS)


def _ages_by_block(lane: SavedLane, ages: list[int]) -> LaneAges:
    """Estimates when a lane's steps were added, from its blocks' ranks among all ``ages``."""
    steps, times = (
        [lane.oldest],
        [bisect_left(ages, lane.runs[0].age) / len(ages)] if lane.runs else [0.0],
    )
    for run in lane.runs:
        if (time := bisect_left(ages, run.age) / len(ages)) > times[-1]:
            steps.append(run.start)
            times.append(time)
    # The last block is taken to have filled at the pace of those before it.
    pace = (times[-1] - times[0]) / max(1, steps[-1] - steps[0])
    took = pace * (lane.end - steps[-1]) or 1 / max(1, len(ages))
    return LaneAges([*steps, lane.end], [*times, min(1.0, times[-1] + took)])


class SavedReplay:
    """Give it each of the buffer's records with `index`, call `finish`, and then read."""

    def __init__(self, spec: ReplaySpec, reader: RecordReader) -> None:
        self.spec, self.envs, self._reader = spec, spec.envs_per_writer, reader
        self._stored = form = row_format(spec.fields, spec.episodes)
        self.form = row_format(spec.fields, spec.episodes, plain=True)  # of the rows that it gives
        self._entries: tuple[RowsRecord, SavedEntries] | None = None  # the last that were read
        if form.compressed:
            require_lz4()
        self.lanes = [SavedLane() for _ in range(spec.writers)]
        self.sampled = self.late_updates = self.top_leaf_bits = 0
        geometry = geometry_of(spec, form, reader.size)  # an elastic one had no smaller blocks
        records = geometry.blocks + geometry.rows // saved_together(spec, form) + spec.writers
        self.index_bytes = _INDEX_BYTES_PER_RECORD * min(
            records, reader.size // _LEAST_RECORD_BYTES
        )
        if form.compressed:
            together = saved_together(spec, form) + 2 * self.envs  # and their keys
            self.index_bytes += min(together * worst_log_bytes(form)[0], reader.size)
        # Where each array starts, in bytes for each row of the record.
        self._rows_at = 1
        self._first_priorities_at = self._rows_at + form.row_bytes
        self._leaves_at = self._first_priorities_at + 4
        self._finals_at = (
            self._first_priorities_at + 8 * bool(spec.priority) + 4 * bool(form.final_bytes)
        )

    def index(self, record: Record) -> None:
        """Checks the record's numbers, and reads past its parts."""
        if record.kind == Kind.REPLAY:
            self.sampled, self.late_updates, self.top_leaf_bits = record[2:5]
            return
        require(
            record.kind in (Kind.ROWS, Kind.PENDING, Kind.LANE) and record.first < len(self.lanes)
        )
        require(not (lane := self.lanes[record.first]).complete and record.second % self.envs == 0)
        if record.kind == Kind.ROWS:
            self._index_rows(lane, *record[3:])
        elif record.kind == Kind.PENDING:
            require(not lane.runs or lane.runs[0].stop * self.envs == record.second)
            lane.pending = self._reader.offset
            self._reader.skip(self.envs * self.form.pending_bytes)
        else:
            self.complete(lane, *record[3:])

    def _index_rows(self, lane: SavedLane, position: int, count: int, age: int) -> None:
        require(0 < count < self._reader.size and count % self.envs == 0)
        offset = self._reader.offset
        self._reader.read_into(flags := np.empty(count, np.uint8))
        self.note_rows(lane, position, age, offset, flags)
        self._reader.skip(lane.runs[-1].entries - self._reader.offset)
        if self._stored.compressed:
            skip_entries(self._reader)

    def note_rows(
        self, lane: SavedLane, position: int, age: int, offset: int, flags: NDArray[np.uint8]
    ) -> None:
        """Notes the lane's next older ROWS record, whose data is at that offset."""
        start, stop = position // self.envs, (position + len(flags)) // self.envs
        require(not lane.runs or lane.runs[-1].start == stop)
        finals = self._stored.final_bytes and int(np.count_nonzero(_keeps_final(flags)))
        entries = offset + len(flags) * self._finals_at + finals * self._stored.final_bytes
        invalid = int(np.count_nonzero(flags & words.ROW_INVALID))
        # A block that was about to be evicted while it was saved already had its next age.
        age = min(age, lane.runs[-1].age) if lane.runs else age
        lane.runs.append(RowsRecord(start, stop, age, offset, invalid, entries))

    def complete(self, lane: SavedLane, end: int, invalid_ever: int, synced: int) -> None:
        lane.runs.reverse()
        lane.end, lane.added, lane.synced = end // self.envs, end - invalid_ever, synced
        lane.oldest, lane.complete = lane.runs[0].start if lane.runs else lane.end, True
        require(synced <= end and (not lane.runs or lane.runs[-1].stop == lane.end))
        require(
            0 <= invalid_ever - sum(run.invalid for run in lane.runs) <= lane.oldest * self.envs
        )

    def finish(self) -> None:
        require(all(lane.complete or not lane.runs for lane in self.lanes))
        # They may all come to lie in one lane, which must have positions left.
        require(sum(lane.end for lane in self.lanes) * self.envs < words.POSITION_LIMIT // 2)

    @property
    def added(self) -> int:
        return sum(lane.added for lane in self.lanes)

    @property
    def held(self) -> int:
        return sum(self.valid_rows(number, lane.oldest) for number, lane in enumerate(self.lanes))

    def valid_rows(self, lane: int, start: int) -> int:
        """How many the lane has from that step on."""
        saved = self.lanes[lane]
        invalid = sum(run.invalid for run in saved.runs if run.start >= start)
        for run, steps in self._runs(lane, start, start + 1):
            if run.invalid and steps.start:
                flags = self._flags(run, slice(steps.start, run.stop - run.start))
                invalid += int(np.count_nonzero(flags & words.ROW_INVALID))
        return (saved.end - start) * self.envs - invalid

    def ages(self) -> list[LaneAges]:
        if not self.spec.pooled:
            # Private lanes keep no times, so each is taken to have been written evenly all along.
            return [
                LaneAges((lane.oldest, lane.end), (lane.oldest / max(1, lane.end), 1))
                for lane in self.lanes
            ]
        ages = sorted({run.age for lane in self.lanes for run in lane.runs})
        return [_ages_by_block(lane, ages) for lane in self.lanes]

    def step_flags(self, lane: int, step: int) -> NDArray[np.uint8]:
        ((run, steps),) = self._runs(lane, step, step + 1)
        return self._flags(run, steps).reshape(-1)

    def blank(self, steps: int, envs: int) -> Steps:
        """Invalid rows, to read into."""
        blank = Steps(
            np.empty((steps, envs), np.uint8),
            np.zeros((steps, envs, self.form.row_bytes), np.uint8),
            np.zeros((steps, envs, self.form.final_bytes), np.uint8),
            np.empty((steps, envs), bool),
            np.empty((steps, envs), np.float32),
        )
        blank.invalidate()
        return blank

    def read(self, lane: int, start: int, env: int, out: Steps) -> None:
        """Fills ``out`` with the rows from that step and that env on."""
        count, width = out.flags.shape
        envs = slice(env, env + width)
        for run, steps in (runs := list(self._runs(lane, start, start + count))):
            part = out.part(_shifted(steps, run.start - start), slice(None))
            if width == self.envs and part.flags.flags.c_contiguous:
                self._reader.read_at(run.offset + steps.start * width, part.flags)
            else:
                part.flags[:] = self._flags(run, steps)[:, envs]
            self._read_rows(run, steps.start, env, part.rows)
            if self.spec.priority:
                self._read_priorities(self.lanes[lane].synced, run, steps.start, env, part)
        if self.form.final_bytes:
            self._borrow_nexts(lane, start + count, env, out)
            for run, steps in runs:
                part = out.part(_shifted(steps, run.start - start), slice(None))
                self._read_finals(run, steps, envs, part)

    def _read_rows(self, run: RowsRecord, step: int, env: int, out: NDArray[np.uint8]) -> None:
        if not self._stored.compressed:
            self._gather(run, self._rows_at, step, env, out)
            return
        stored = np.empty((*out.shape[:-1], self._stored.row_bytes), np.uint8)
        self._gather(run, self._rows_at, step, env, stored)
        self._expand(run, stored, out, in_row=True)

    def _expand(
        self, run: RowsRecord, stored: NDArray[np.uint8], out: NDArray[np.uint8], in_row: bool
    ) -> None:
        if not self._entries or self._entries[0] != run:
            self._entries = None  # so that only one is held at a time
            self._entries = run, SavedEntries(self._reader, run.entries)
        pairs = zip(self._stored.columns, self.form.columns, strict=True)
        self._entries[1].expand(stored, [pair for pair in pairs if pair[0].in_row == in_row], out)

    def _read_priorities(
        self, synced: int, run: RowsRecord, step: int, env: int, out: Steps
    ) -> None:
        first, leaves = np.empty((2, *out.flags.shape, 1), np.float32)
        self._gather(run, self._first_priorities_at, step, env, first.view(np.uint8))
        self._gather(run, self._leaves_at, step, env, leaves.view(np.uint8))
        latest = priorities_of(self.spec.priority, leaves[..., 0])
        latest[max(0, synced // self.envs - run.start - step) :] = -1
        given = np.where(np.isfinite(first[..., 0]), first[..., 0], -1)
        out.priorities[:] = np.where(latest >= 0, latest, given)
        if self.top_leaf_bits < np.float32(1).view(np.uint32):
            # As a priority, such a leaf would become the highest so far.
            out.priorities[(latest >= 0) & (leaves[..., 0] == 1)] = _BEFORE_ANY_PRIORITY

    def _borrow_nexts(self, lane: int, after: int, env: int, out: Steps) -> None:
        """Gives each row the stored-once values that its env's next row has."""
        following = self.blank(1, out.flags.shape[1])
        for run, steps in self._runs(lane, after, after + 1):
            following.flags[:] = self._flags(run, steps)[:, env : env + following.flags.size]
            self._read_rows(run, steps.start, env, following.rows)
        next_flags = np.concatenate([out.flags[1:], following.flags])
        out.has_next[:] = next_flags & (words.ROW_CUT | words.ROW_INVALID) == 0
        pending = self.lanes[lane].pending if after == self.lanes[lane].end else 0
        out.has_next[-1] |= bool(pending)
        for column in self.form.columns:
            if not column.in_row:
                size = slice(0, column.field.nbytes)
                into = out.nexts[..., _shifted(size, column.offset)]
                source = _shifted(size, self.form.columns[column.source].offset)
                into[:-1], into[-1:] = out.rows[1:, :, source], following.rows[..., source]
                if pending:
                    last = np.empty(into.shape[1:], np.uint8)
                    self._reader.read_at(pending + env * size.stop, last)
                    into[-1], pending = last, pending + self.envs * size.stop

    def _read_finals(self, run: RowsRecord, steps: slice, envs: slice, out: Steps) -> None:
        if not (wanted := _keeps_final(out.flags)).any():
            return
        size, kept = self._stored.final_bytes, _keeps_final(self._flags(run, slice(0, steps.stop)))
        first = self._offset(run, self._finals_at) + size * int(kept[: steps.start].sum())
        finals = np.empty((int(wanted.sum()), size), np.uint8)
        if wanted.shape[1] == self.envs:
            self._reader.read_at(first, finals)
        else:
            each, here = kept[steps].sum(axis=1), wanted.sum(axis=1)
            in_file = each.cumsum() - each + kept[steps, : envs.start].sum(axis=1)
            for number, stop, count in zip(in_file, here.cumsum(), here, strict=True):
                if count:
                    self._reader.read_at(first + size * int(number), finals[stop - count : stop])
        if self._stored.compressed:
            stored, finals = finals, np.empty((len(finals), self.form.final_bytes), np.uint8)
            self._expand(run, stored, finals, in_row=False)
        out.nexts[wanted], out.has_next[wanted] = finals, True

    def _runs(self, lane: int, start: int, stop: int) -> Iterator[tuple[RowsRecord, slice]]:
        """The records that have any of those steps, each with which of its own they are."""
        runs = self.lanes[lane].runs
        for number in range(bisect_right(runs, start, key=_STOP), len(runs)):
            if max((run := runs[number]).start, start) >= stop:
                return
            yield run, slice(max(start, run.start) - run.start, min(stop, run.stop) - run.start)

    def _offset(self, run: RowsRecord, array_at: int) -> int:
        return run.offset + array_at * (run.stop - run.start) * self.envs

    def _flags(self, run: RowsRecord, steps: slice) -> NDArray[np.uint8]:
        flags = np.empty((steps.stop - steps.start, self.envs), np.uint8)
        self._reader.read_at(run.offset + steps.start * self.envs, flags)
        return flags

    def _gather(
        self, run: RowsRecord, array_at: int, step: int, env: int, out: NDArray[np.uint8]
    ) -> None:
        """Fills ``out``, whose axes are step, env and byte, from one of the record's arrays."""
        count, width, size = out.shape
        step_bytes = self.envs * size
        offset = self._offset(run, array_at) + step * step_bytes
        if width == self.envs and out.flags.c_contiguous:
            self._reader.read_at(offset, out)
        elif step_bytes > _SMALL_STEP_BYTES:
            for number in range(count):
                self._reader.read_at(offset + number * step_bytes + env * size, out[number])
        else:
            together = _SMALL_STEPS_TOGETHER * _SMALL_STEP_BYTES // step_bytes
            for first in range(0, count, together):
                whole = np.empty((min(together, count - first), self.envs, size), np.uint8)
                self._reader.read_at(offset + first * step_bytes, whole)
                out[first : first + together] = whole[:, env : env + width]


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)
