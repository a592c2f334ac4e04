"""Compressed values in a snapshot: the log's entries as they are, in spans that keep their offsets.

A record ends with a u64 count of spans, each span's u64 offset and size, and their bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf import _native
from shmbuf.format import words
from shmbuf.format.rows import Column
from shmbuf.format.snapshot import RecordReader, require

_OFFSET_MASK = (1 << words.REFERENCE_OFFSET_BITS) - 1
_HEAD = words.ENTRY_HEAD_BYTES


def _offsets(records: NDArray[np.uint8], column: Column) -> NDArray[np.int64]:
    references = np.ascontiguousarray(records[..., column.offset : column.offset + 8])
    return references.view(np.int64).reshape(-1) & _OFFSET_MASK


def _heads(memory: NDArray[np.uint8], offsets: NDArray[np.int64]) -> tuple[Any, Any]:
    """The size of each entry's bytes, and the distance back to its key."""
    numbers = memory[: len(memory) // 4 * 4].view(np.uint32)
    sizes, distances = (numbers.take(offsets // 4 + at, mode="clip") for at in (0, 1))
    return sizes.astype(np.int64), distances.astype(np.int64)


def span_table(log: NDArray[np.uint8]) -> NDArray[np.int64]:
    """For a record that has a log of its own, which is one span."""
    return np.array([1, 0, len(log)], np.int64)


def skip_entries(reader: RecordReader) -> None:
    reader.read_into(count := np.empty(1, np.int64))
    require(0 <= count[0] < reader.size // (16 + _HEAD))
    reader.read_into(spans := np.empty((int(count[0]), 2), np.int64))
    require(((spans >= 0) & (spans[:, 1:] < reader.size)).all())
    reader.skip(sum(spans[:, 1].tolist()))


class SavedEntries:
    """The entries of one record, which start at that ``offset`` of the file."""

    def __init__(self, reader: RecordReader, offset: int) -> None:
        reader.read_at(offset, count := np.empty(1, np.int64))
        reader.read_at(offset + 8, spans := np.empty((int(count[0]), 2), np.int64))
        self._starts, sizes = spans.T
        self._places = sizes.cumsum() - sizes
        require(len(spans) and sizes.sum() >= _HEAD)
        self._bytes = np.empty(sizes.sum(), np.uint8)
        reader.read_at(offset + 8 + spans.nbytes, self._bytes)

    def _found(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        span = np.searchsorted(self._starts, offsets, side="right") - 1
        return np.asarray(offsets - self._starts[span] + self._places[span])

    def expand(
        self,
        records: NDArray[np.uint8],
        columns: Sequence[tuple[Column, Column]],
        out: NDArray[np.uint8],
    ) -> None:
        """Fills plain records from stored ones. Each pair is a column in those two forms."""
        for stored, plain in columns:
            size = plain.field.nbytes
            values = records[..., stored.offset : stored.offset + size]
            if stored.compressed:
                places = self._found(offsets := _offsets(records, stored))
                distances = _heads(self._bytes, places)[1]
                keys = np.where(distances > 0, self._found(offsets - distances).clip(0), -1)
                values = np.empty((len(places), size), np.uint8)
                require(_native.decode_entries(self._bytes, places, keys, values))
            out[..., plain.offset : plain.offset + size] = values.reshape(*out.shape[:-1], size)
