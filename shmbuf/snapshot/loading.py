"""Reads a snapshot into an arena that has no name yet, trusting none of its numbers."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shmbuf import _native
from shmbuf.buffers.replay_end import ReplayEnd
from shmbuf.buffers.ring import RingEnd
from shmbuf.buffers.weights import WeightsEnd
from shmbuf.errors import CorruptSegment, NotFound, SchemaError
from shmbuf.progress import progress
from shmbuf.segment.member import Member
from shmbuf.snapshot.lane_parts import LaneParts
from shmbuf.snapshot.records import Kind, Record, RecordReader
from shmbuf.spec.codec import decode_specs
from shmbuf.spec.layout import layout_of
from shmbuf.spec.specs import ReplaySpec, RingSpec, Spec, WeightsSpec

_MAX_COUNT = 1 << 53


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except (CorruptSegment, SchemaError) as error:
        raise CorruptSegment(f"cannot restore {path}: {error}. Use an earlier snapshot") from None


@contextlib.contextmanager
def open_snapshot(path: str | os.PathLike[str]) -> Iterator[Snapshot]:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise NotFound(f"there is no snapshot file at {path}; pass the path given to Arena.save")
    with open(path, "rb") as file:
        with _naming(path):
            snapshot = Snapshot(path, RecordReader(file))
        yield snapshot


def _require(condition: object) -> None:
    if not condition:
        raise CorruptSegment("a record in it is damaged, or does not fit its buffers")


@dataclass
class _Loaded:
    """What the ROWS records of the current lane have brought so far."""

    lane: tuple[int, int]
    oldest: int
    end: int
    invalid: int = 0
    next_final: int | None = None


class Snapshot:
    def __init__(self, path: str, reader: RecordReader) -> None:
        self._path = path
        self._reader = reader
        self.specs = layout_of(decode_specs(reader.description)).specs
        self._keys = list(self.specs)
        self._loaded: _Loaded | None = None

    def load_into(self, member: Member) -> None:
        with _naming(self._path), progress("restoring", self._reader.size) as self._reader.show:
            for record in self._reader:
                self._load(member, record)
            _require(self._loaded is None)

    def _key(self, record: Record, kind: type[Spec]) -> str:
        _require(record.buffer < len(self._keys))
        _require(isinstance(self.specs[key := self._keys[record.buffer]], kind))
        return key

    def _load(self, member: Member, record: Record) -> None:
        if record.kind == Kind.WEIGHTS:
            weights = WeightsEnd.of(member, self._key(record, WeightsSpec))
            _require(0 < record.first < _MAX_COUNT)
            self._reader.read_into(weights.copies[record.first % 2])
            weights.stamp(record.first)
            if fault := weights.guards_objection(weights.copies[record.first % 2]):
                logging.getLogger("shmbuf").warning(
                    "the restored weights %r will not be handed out: %s. Publish good ones, or "
                    "restore an earlier snapshot",
                    weights.key,
                    fault,
                )
        elif record.kind == Kind.SLOT:
            self._load_slot(RingEnd.of(member, self._key(record, RingSpec)), record)
        elif record.kind == Kind.ROWS:
            self._load_rows(ReplayEnd.of(member, self._key(record, ReplaySpec)), record)
        elif record.kind == Kind.LANE:
            self._finish_lane(ReplayEnd.of(member, self._key(record, ReplaySpec)), record)
        else:
            _require(record.kind == Kind.REPLAY)
            control = ReplayEnd.of(member, self._key(record, ReplaySpec)).control
            control[_native.DELIVERED] = record.first
            control[_native.LATE_UPDATES] = record.second
            control[_native.TOP_LEAF] = record.third

    def _load_slot(self, end: RingEnd, record: Record) -> None:
        raw_slots = [{"bytes": memory} for memory in end.memory]
        slot = end.core.write(None, raw_slots, record.first, 0.0, record.second, True)
        if slot is None:
            raise CorruptSegment(f"it holds more rollouts than {end.key!r} has slots")
        with slot:
            self._reader.read_into(slot["bytes"])

    def _load_rows(self, end: ReplayEnd, record: Record) -> None:
        lane, start, count = record[2:5]
        loaded = self._loaded or _Loaded((record.buffer, lane), start + count, start + count)
        cells = slice(start % end.lane_rows, start % end.lane_rows + count)
        _require(loaded.lane == (record.buffer, lane) and lane < end.spec.writers)
        _require(start + count == loaded.oldest and loaded.end < _MAX_COUNT)
        _require(cells.stop <= end.lane_rows and loaded.end - start <= end.lane_rows)
        _require(start % end.spec.envs_per_writer == 0)
        parts = LaneParts(end, lane)
        for array in (parts.flags, *parts.per_row):
            self._reader.read_into(array[cells])
        parts.flags[cells] &= 0xFF ^ _native.ROW_REPORTED  # the new run has had no report of them
        ending = parts.rows_with_finals(cells)
        for run in parts.final_runs(cells, ending):
            self._reader.read_into(run)
        if len(ending):
            slots = parts.final_slots[cells][ending]
            _require(slots.max() < end.lane_finals)
            parts.final_owners[slots] = start + ending
            if loaded.next_final is None:
                loaded.next_final = (int(slots[-1]) + 1) % end.lane_finals
        loaded.invalid += int(np.count_nonzero(parts.flags[cells] & _native.ROW_INVALID))
        loaded.oldest, self._loaded = start, loaded

    def _finish_lane(self, end: ReplayEnd, record: Record) -> None:
        lane, stop, invalid_ever, synced = record[2:]
        loaded, self._loaded = self._loaded or _Loaded((record.buffer, lane), stop, stop), None
        _require((loaded.lane, loaded.end) == ((record.buffer, lane), stop))
        _require(lane < end.spec.writers and end.lane(lane).end == 0)
        _require(synced <= stop < _MAX_COUNT and stop % end.spec.envs_per_writer == 0)
        _require(0 <= (invalid_gone := invalid_ever - loaded.invalid) <= loaded.oldest)
        end.store.restore_lane(
            lane, loaded.oldest, stop, invalid_gone, invalid_ever, synced, loaded.next_final or 0
        )
