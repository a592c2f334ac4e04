"""Loads a saved ring's rollouts, or saved weights, into a buffer of another spec."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.values import slot_fields
from shmbuf.format.ring_slots import slot_format
from shmbuf.format.snapshot import Kind, Record, RecordReader, require
from shmbuf.spec.fields import Fields, Path, leaves
from shmbuf.spec.specs import RingSpec, WeightsSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray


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
        saved, loader = self._saved, state.loader()
        assert loader
        for record, offset in saved.records[-_room(self._spec) :]:
            loader.load(record, _ConvertedSlot(saved, offset, self._spec.fields, self._fills))
        loader.finish()
        yield 0

    def losses(self) -> Iterator[str]:
        saved = self._saved
        if left_out := saved.held - min(len(saved.records), _room(self._spec)):
            yield (
                f"left out the oldest {left_out:,} of its {saved.held:,} unread rollouts, which do "
                "not fit (raise slots to keep them)"
            )
