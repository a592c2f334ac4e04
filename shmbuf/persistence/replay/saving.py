"""Saves a replay buffer: its counters, and each lane's rows with the newest first.

saved_rows.py describes the records, and reads them.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf import _native
from shmbuf.buffers.replay.row_range import RowRange, lane_ranges, rows_of_one_age
from shmbuf.buffers.replay.sampler import WAIT_REASONS
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.format import words
from shmbuf.format.replay_needs import saved_together
from shmbuf.format.snapshot import Kind, Record, RecordWriter
from shmbuf.persistence.replay.log_entries import span_table
from shmbuf.support.deadline import Deadline

_COUNTERS = (words.DELIVERED, words.LATE_UPDATES, words.TOP_LEAF)
_PIECE_BYTES = 128 << 10


def save_replay(writer: RecordWriter, state: ReplayState, timeout: float | None) -> None:
    storage = state.storage
    # Read the counters before the lanes. Otherwise, under pacing, the snapshot could count samples
    # of rows that it does not have.
    writer.write(replay_record(state))
    of_one_age = rows_of_one_age(storage, storage.native.totals()[0])
    for lane in range(state.spec.writers):
        deadline = Deadline(timeout)
        while not _save_lane(writer, storage, state.layout.index, lane, of_one_age, deadline):
            if deadline.expired:
                raise state.timed_out(deadline, WAIT_REASONS[_native.OVERTAKEN])


def replay_record(state: ReplayState) -> Record:
    return Record(Kind.REPLAY, state.layout.index, *(state.control[word] for word in _COUNTERS))


def _save_lane(
    writer: RecordWriter,
    storage: ReplayStorage,
    index: int,
    lane: int,
    of_one_age: int,
    deadline: Deadline,
) -> bool:
    """Saves one lane, from its newest rows back until it comes to overwritten ones.

    In that order the saved rows have no gap, however fast the writer is. Returns False if even the
    newest rows were overwritten before they were copied.
    """

    def save(rows: RowRange) -> bool:
        record = Record(Kind.ROWS, index, lane, rows.start, len(rows), rows.age())
        return writer.write(record, parts_of(rows, deadline), lambda: not rows.lost())

    envs = storage.envs
    pending = np.empty(envs * storage.form.pending_bytes, np.uint8)
    if not (newest := storage.native.read_newest(lane, pending)):
        return False
    end, invalid_ever, has_pending = newest
    most, stop = saved_together(storage.spec, storage.form), end
    ranges = functools.partial(lane_ranges, storage, lane, newest_first=True, of_one_age=of_one_age)
    while most and (rows := next(ranges(0, stop, most), None)):
        if save(rows):
            stop = rows.start
        else:
            most = len(rows) // envs // 2 * envs
    # Other writers may have taken all of an idle lane's rows, which leaves none to save.
    if stop == end and storage.lane(lane).end != end:
        return False
    if has_pending:
        writer.write(Record(Kind.PENDING, index, lane, end), [pending])
    return writer.write(Record(Kind.LANE, index, lane, end, invalid_ever, end))


def parts_of(rows: RowRange, deadline: Deadline) -> Iterator[NDArray[Any]]:
    """Yields the parts of a ROWS record, each valid until the next. Lost rows may be anything."""
    form, count, flags = rows.storage.form, len(rows), rows.flags()
    flags[flags & words.ROW_BREAKS != 0] |= words.ROW_ENDS
    has_final = flags & (words.ROW_ENDS | words.ROW_INVALID) == words.ROW_ENDS
    has_final &= form.final_bytes > 0
    yield flags
    # Compressed values are read before the records, whose references they change.
    most = count * max(form.row_bytes, form.final_bytes) if form.compressed else _PIECE_BYTES
    packed: Iterable[NDArray[np.uint8]] = rows.packed(most, deadline)
    finals: Iterable[NDArray[np.uint8]] = rows.finals(has_final, most, deadline)
    if form.compressed:
        packed, finals = list(packed), list(finals) or [np.empty(0, np.uint8)]
        entries = rows.entries(has_final, packed[0], finals[0])
    yield from packed
    for region in ("first_priorities", "tree") if rows.storage.spec.priority else ():
        yield rows.stored(region, np.float32)
    if form.final_bytes:
        yield np.zeros(count, np.uint32)
    yield from finals
    if form.compressed:
        yield span_table(entries)
        yield entries
