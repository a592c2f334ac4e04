"""A ring's unread rollouts, and weights: saving them, and loading them into any spec."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf import _native
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.ring.state import RingState
from shmbuf.buffers.values import slot_fields
from shmbuf.buffers.weights.state import WeightsState
from shmbuf.errors import CorruptSegment
from shmbuf.format.slots import slot_format
from shmbuf.format.snapshot import Kind, Parts, Record, RecordReader, RecordWriter, require
from shmbuf.format.words import POSITION_LIMIT
from shmbuf.spec.fields import Fields, Path, leaves
from shmbuf.spec.specs import RingSpec, WeightsSpec, kind_of
from shmbuf.support.deadline import Deadline
from shmbuf.support.text import logger

_SAVED_TOGETHER = 1 << 20


def save_ring(writer: RecordWriter, ring: RingState, timeout: float | None) -> None:
    """Saves the unread rollouts. One that is read or dropped during its copy is left out."""
    for status in ring.slots.filled():
        if status.published:
            record = Record(Kind.SLOT, ring.layout.index, status.version, status.writer)
            writer.write(
                record, [ring.memory[status.slot]], partial(ring.slots.still_holds, status)
            )


def save_weights(writer: RecordWriter, weights: WeightsState, timeout: float | None) -> None:
    deadline, pin = Deadline(timeout), _native.WeightsPin(weights.native)
    while weights.version:
        version, copy = pin.move_to_newest()
        if not version:
            raise weights.damaged()
        record = Record(Kind.WEIGHTS, weights.layout.index, version)
        if writer.write(record, _pieces(weights.copies[copy], pin), pin.renew):
            return
        if deadline.expired:
            raise weights.timed_out(
                deadline, "new versions kept replacing the one being saved; allow more time"
            )


def _pieces(copy: NDArray[Any], pin: _native.WeightsPin) -> Iterator[NDArray[Any]]:
    """Yields the copy's bytes for as long as the pin can be renewed."""
    for start in range(0, len(copy), _SAVED_TOGETHER):
        if not pin.renew():
            return
        yield copy[start : start + _SAVED_TOGETHER]


def _load_rollout(ring: RingState, record: Record, reader: Parts) -> None:
    require(record.kind == Kind.SLOT)
    slot = ring.core.write(None, record.first, 0.0, False, record.second, True)
    if slot is None:
        raise CorruptSegment(f"it holds more rollouts than {ring.key!r} has slots")
    with slot:
        reader.read_into(slot._view_bytes())


def _load_weights(weights: WeightsState, record: Record, reader: Parts) -> None:
    require(record.kind == Kind.WEIGHTS and 0 < record.first < POSITION_LIMIT)
    reader.read_into(weights.copies[0])
    weights.native.commit_first_copy(record.first)


# By kind of buffer: copies one record into place, trusting none of its numbers.
LOADERS: dict[str, Callable[[Any, Record, Parts], None]] = {
    "ring": _load_rollout,
    "weights": _load_weights,
}


def warn_of_bad_weights(weights: WeightsState) -> None:
    if weights.version and weights.guarded and (found := weights.checks.find(weights.copies[0], 1)):
        logger().warning(
            "the restored weights %r will not be handed out: %s. Publish good ones, or "
            "restore an earlier snapshot",
            weights.key,
            weights.describe(*found[0]),
        )


def _room(spec: RingSpec | WeightsSpec) -> int:
    return spec.slots if isinstance(spec, RingSpec) else 1


class SavedSlots:
    """Where a buffer's slots lie in a snapshot. Give it each of its records with `index`."""

    def __init__(self, spec: RingSpec | WeightsSpec, reader: RecordReader) -> None:
        self.spec, self._reader = spec, reader
        self.index_bytes = 0  # a few thousand records at most
        offsets, self._slot_bytes = slot_format(spec.fields)
        self._offsets = dict(zip(dict(leaves(spec.fields)), offsets, strict=True))
        self.records: list[tuple[Record, int]] = []  # oldest first, each with its place in the file

    def index(self, record: Record) -> None:
        require(record.kind in (Kind.SLOT, Kind.WEIGHTS) and self.held < _room(self.spec))
        self.records.append((record, self._reader.offset))
        self._reader.skip(self._slot_bytes)

    def finish(self) -> None:
        pass

    @property
    def held(self) -> int:
        return len(self.records)

    def read(self, offset: int, path: Path, out: NDArray[Any]) -> None:
        self._reader.read_at(offset + self._offsets[path], out)


class _ConvertedSlot(NamedTuple):
    """One saved slot, which a loader reads as if it had been saved with ``fields``."""

    saved: SavedSlots
    offset: int
    fields: Fields
    fills: Mapping[Path, NDArray[Any]]

    def read_into(self, array: NDArray[np.uint8]) -> None:
        for path, view in leaves(slot_fields(self.fields, array)):
            if path in self.fills:
                view[...] = self.fills[path]
            else:
                self.saved.read(self.offset, path, view)


class SlotsConversion:
    staging_bytes = 0

    def __init__(
        self, saved: SavedSlots, spec: RingSpec | WeightsSpec, fills: Mapping[Path, NDArray[Any]]
    ) -> None:
        self._saved, self._spec, self._fills = saved, spec, fills

    def load(self, state: BufferState[Any]) -> Iterator[int]:
        saved, load = self._saved, LOADERS[kind_of(self._spec)]
        for record, offset in saved.records[-_room(self._spec) :]:
            load(state, record, _ConvertedSlot(saved, offset, self._spec.fields, self._fills))
        yield 0

    def losses(self) -> Iterator[str]:
        saved = self._saved
        if left_out := saved.held - min(len(saved.records), _room(self._spec)):
            yield (
                f"left out the oldest {left_out:,} of its {saved.held:,} unread rollouts, which do "
                "not fit (raise slots to keep them)"
            )
