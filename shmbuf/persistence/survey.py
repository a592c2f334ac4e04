"""Finds out what a snapshot holds, without loading it into an arena."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO, Protocol

from shmbuf.format.description import decode_specs
from shmbuf.format.layout import layout_of
from shmbuf.format.snapshot import Record, RecordReader, RowCounts, require
from shmbuf.persistence.replay.saved_rows import SavedReplay
from shmbuf.persistence.slots import SavedSlots
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import ReplaySpec, RingSpec, Specs, WeightsSpec
from shmbuf.support.progress import progress


class Index(Protocol):
    """Checks one buffer's records, and notes where they lie."""

    index_bytes: int

    def index(self, record: Record) -> None: ...
    def finish(self) -> None: ...
    @property
    def held(self) -> int: ...


class Source(Protocol):
    """What `restore` reads. `SnapshotFile` describes the methods."""

    specs: Specs
    guard: Guard | None
    size: int
    number: int | None  # the checkpoint's number, if the source is a store's checkpoint
    next_number: int  # the number that its store would give the next checkpoint

    def row_counts(self) -> dict[str, RowCounts] | None: ...
    def indexes(self, specs: Specs) -> dict[str, Index]: ...
    def records(self, doing: str) -> Iterator[tuple[str, Record, RecordReader]]: ...
    def verify(self) -> dict[str, int]: ...


class SnapshotFile:
    """Raises `CorruptSegment` or `SchemaError` for a file that is not a sound snapshot."""

    number: int | None = None
    next_number = 1

    def __init__(self, file: BinaryIO) -> None:
        self.reader = RecordReader(file)
        self.guard, self.size = self.reader.guard, self.reader.size
        self.specs = layout_of(decode_specs(self.reader.description)).specs

    def row_counts(self) -> dict[str, RowCounts] | None:
        """Reads the counts at the file's end, which older snapshots lack."""
        counts = self.reader.row_counts(len(self.specs))
        return dict(zip(self.specs, counts, strict=True)) if counts else None

    def indexes(self, specs: Specs) -> dict[str, Index]:
        """Returns an empty index for each of those saved buffers whose kind saves anything."""
        indexes: dict[str, Index] = {}
        for key, spec in specs.items():
            if isinstance(spec, ReplaySpec):
                indexes[key] = SavedReplay(spec, self.reader)
            elif isinstance(spec, RingSpec | WeightsSpec):
                indexes[key] = SavedSlots(spec, self.reader)
        return indexes

    def records(self, doing: str) -> Iterator[tuple[str, Record, RecordReader]]:
        """Yields each record with its buffer's key, and the reader to take its data from."""
        keys = dict(enumerate(self.specs))
        with progress(doing, self.size) as self.reader.show:
            for record in self.reader:
                yield keys.get(record.buffer, ""), record, self.reader

    def verify(self) -> dict[str, int]:
        """Checks every byte, and returns how many rows, rollouts or versions each buffer has."""
        indexes = self.indexes(self.specs)
        with self.reader.rewinding():
            for key, record, _ in self.records("checking"):
                require(key in indexes)
                indexes[key].index(record)
        for index in indexes.values():
            index.finish()
        return {key: index.held for key, index in indexes.items()}
