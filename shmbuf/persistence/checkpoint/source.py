"""A store as the source of a `restore`, to which it looks like a snapshot."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.replay.row_range import RowRange, lane_ranges, rows_of_one_age
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.format import words
from shmbuf.format.replay_needs import saved_together
from shmbuf.format.snapshot import Record, RecordReader, RowCounts
from shmbuf.peers.session import Session
from shmbuf.persistence.checkpoint.resuming import blaming, files_at, guard_at
from shmbuf.persistence.replay.saved_rows import SavedReplay
from shmbuf.persistence.replay.saving import parts_of, replay_record
from shmbuf.persistence.slots import SavedSlots
from shmbuf.persistence.store.directory import Point, StoreDirectory
from shmbuf.persistence.survey import Index
from shmbuf.spec.specs import ReplaySpec, RingSpec, Specs, WeightsSpec, field_bytes
from shmbuf.support.deadline import Deadline

_RECORD_BITS = 40  # of an offset, below the number of its record
_RECORDS_KEPT = 3
_SMALLER_RECORDS = 4  # than a snapshot's, since a few are kept in memory


class _RowsRecords:
    """The data of the ROWS records that a snapshot of a buffer would have, made when it is read."""

    def __init__(self, state: ReplayState) -> None:
        storage, envs = state.storage, state.storage.envs
        steps = saved_together(state.spec, storage.form) // envs
        most, held = max(1, steps // _SMALLER_RECORDS) * envs, storage.native.totals()[0]
        self.size = (held + envs) * (1 + field_bytes(state.spec.fields))
        order: dict[str, Any] = {"newest_first": True, "of_one_age": rows_of_one_age(storage, held)}
        self.ranges = [
            rows
            for number, lane in enumerate(storage.lanes())
            for rows in lane_ranges(storage, number, 0, lane.end, most, **order)
        ]
        self.data = functools.lru_cache(_RECORDS_KEPT)(_data_of)

    def read_at(self, offset: int, array: NDArray[Any]) -> None:
        number, start = divmod(offset, 1 << _RECORD_BITS)
        data = np.frombuffer(self.data(self.ranges[number]), np.uint8, array.nbytes, start)
        array.reshape(-1).view(np.uint8)[:] = data


def _data_of(rows: RowRange) -> bytearray:
    data = bytearray()
    for part in parts_of(rows, Deadline(None)):
        data += part.reshape(-1).view(np.uint8).data
    return data


def _saved_replay(state: ReplayState, records: _RowsRecords) -> SavedReplay:
    saved = SavedReplay(state.spec, cast(RecordReader, records))
    saved.index(replay_record(state))
    for number, rows in enumerate(records.ranges):
        flags = rows.flags()
        flags[flags & words.ROW_BREAKS != 0] |= words.ROW_ENDS
        saved.note_rows(
            saved.lanes[rows.lane], rows.start, rows.age(), number << _RECORD_BITS, flags
        )
    for own, lane in zip(saved.lanes, state.storage.lanes(), strict=True):
        saved.complete(own, lane.end, lane.invalid_ever, lane.end)
    return saved


class StoreSource:
    """A `Source` for a store at that point. ``session`` has its replay buffers loaded."""

    def __init__(self, directory: StoreDirectory, point: Point, session: Session) -> None:
        self.specs, self.guard = directory.current.specs, guard_at(directory, point)
        self.number, self.next_number = point.number, directory.current.next_number
        self._states = {key: ReplayState.of(session, key) for key in directory.current.replays}
        self._rows = {key: _RowsRecords(state) for key, state in self._states.items()}
        self._readers: dict[str, RecordReader] = {}
        with contextlib.ExitStack() as stack:
            for key in self.specs.keys() - self._states:
                for path, file in files_at(directory, point, key):
                    stack.enter_context(file)
                    with blaming(path):
                        self._readers[key] = RecordReader(file)
            self._files = stack.pop_all()
        self.size = sum(each.size for each in self._rows.values())

    def close(self) -> None:
        self._files.close()
        for records in self._rows.values():
            records.ranges.clear()  # which would keep the arena's memory
            records.data.cache_clear()
        self._states.clear()

    def row_counts(self) -> dict[str, RowCounts]:
        totals = {key: state.storage.native.totals() for key, state in self._states.items()}
        return {key: RowCounts(held, held, added) for key, (held, added) in totals.items()}

    def indexes(self, specs: Specs) -> dict[str, Index]:
        """A replay buffer's index is complete already."""
        indexes: dict[str, Index] = {}
        for key, spec in specs.items():
            if isinstance(spec, ReplaySpec):
                indexes[key] = _saved_replay(self._states[key], self._rows[key])
            elif isinstance(spec, RingSpec | WeightsSpec):
                indexes[key] = SavedSlots(spec, cast(RecordReader, self._readers.get(key)))
        return indexes

    def records(self, doing: str) -> Iterator[tuple[str, Record, RecordReader]]:
        for key, reader in self._readers.items():
            with reader.rewinding():
                yield from ((key, record, reader) for record in reader)

    def verify(self) -> dict[str, int]:
        for records in self._rows.values():
            for rows in records.ranges:
                _data_of(rows)
        indexes = self.indexes(self.specs)
        for key, record, _ in self.records("checking"):
            indexes[key].index(record)
        return {key: index.held for key, index in indexes.items()}
