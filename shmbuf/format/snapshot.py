"""A snapshot's framing: a preamble, then records, each followed by the CRC-32 of all before it.

The checksum runs on from record to record, so a missing or moved record fails it too.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from enum import IntEnum
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32  # the same sums as those of zlib, up to ten times as fast

from shmbuf.errors import CorruptSegment
from shmbuf.format.description import (
    FORMAT_VERSION,
    MAX_DESCRIPTION_BYTES,
    check_version,
    encode_specs,
)
from shmbuf.format.layout import needs_of
from shmbuf.format.words import NOTE_BYTES
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import ReplaySpec, Specs
from shmbuf.support.linux import MADV_NOHUGEPAGE

MAGIC = b"\x89shmsnap"
STAGING_BYTES = 1 << 20  # what is read at once
_SKIPPED_TOGETHER = 256 << 10
# A save copies one record at a time into a private staging buffer, and a larger record in parts.
_MOST_STAGING_BYTES = 8 << 20
_STAGED_SHARE_OF_REPLAY = 512

_PREAMBLE = struct.Struct("<8sII")  # magic, version, length of the description
_RECORD = struct.Struct("<IIQQQQ")  # kind, buffer, four numbers
_CHECKSUM = struct.Struct("<I")
_BARE_RECORD_BYTES = _RECORD.size + _CHECKSUM.size
_SEALED_RECORD = struct.Struct(f"<I{_RECORD.size}sI")  # one without data, between its two checksums


class Kind(IntEnum):
    """The kinds of record. Each comment says what that record's four numbers mean."""

    END = 0  # the file's size
    ROWS = 1  # lane, first position, count, the age of their first block
    LANE = 2  # lane, end, invalid rows ever, rows with a leaf
    REPLAY = 3  # rows sampled, late updates, the largest leaf's bits
    WEIGHTS = 4  # version
    SLOT = 5  # version, writer
    GUARD = 6  # the length of its settings. If there is one, it is the first record.
    COUNTS = 7  # a `RowCounts`. Each buffer has one, and they come just before END.
    PENDING = 8  # lane, end: the stored-once next values of its last step. It comes before LANE.
    CHANGES = 9  # the length of its data. Only a store's checkpoints have these.


class Record(NamedTuple):
    kind: int
    buffer: int = 0
    first: int = 0
    second: int = 0
    third: int = 0
    fourth: int = 0


class RowCounts(NamedTuple):
    """What a snapshot has of a replay buffer. All are 0 for a buffer of another kind."""

    held: int
    peak: int  # the most rows that this snapshot held, or one that it replaced
    added: int  # valid rows, ever


def _peek(file: BinaryIO, offset: int, count: int) -> bytes:
    """Reads elsewhere in the file, and leaves its position as it was."""
    position = file.tell()
    file.seek(offset)
    data = file.read(count)
    file.seek(position)
    return data


def is_snapshot(file: BinaryIO) -> bool:
    """Whether the file starts as a snapshot does. An empty one may be a snapshot cut short."""
    return MAGIC.startswith(_peek(file, 0, len(MAGIC)))


def require(condition: object) -> None:
    """For a loader's checks of a record's numbers."""
    if not condition:
        raise CorruptSegment("a record in it is damaged, or does not fit its buffers")


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def saving_bytes(specs: Specs) -> int:
    """Returns the size of a save's staging buffer.

    A replay buffer can do with less than a record, since it retries with half the rows if a writer
    overwrites them during the copy.
    """
    sizes = [STAGING_BYTES]
    for spec in specs.values():
        needs = needs_of(spec, specs)
        share = needs.payload_bytes // _STAGED_SHARE_OF_REPLAY
        sizes.append(
            min(needs.record_bytes, share) if isinstance(spec, ReplaySpec) else needs.record_bytes
        )
    return min(max(sizes), _MOST_STAGING_BYTES)


class RecordWriter:
    def __init__(
        self, file: BinaryIO, specs: Specs, guard: Guard | None, show: Callable[[int], None]
    ) -> None:
        self._file = file
        self._show = show
        memory = mmap.mmap(-1, saving_bytes(specs), flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a kernel without huge pages
            memory.madvise(MADV_NOHUGEPAGE)
        self._staging = np.frombuffer(memory, np.uint8)
        self._staged = self._checksum = 0
        description = encode_specs(specs)
        self._put(_PREAMBLE.pack(MAGIC, FORMAT_VERSION, len(description)) + description)
        self._seal()
        self._buffers = len(specs)
        self._held: Counter[int] = Counter()
        self._added: Counter[int] = Counter()
        if guard:
            settings = np.frombuffer(json.dumps(asdict(guard)).encode(), np.uint8)
            self.write(Record(Kind.GUARD, first=len(settings)), [settings])

    def write(
        self,
        record: Record,
        parts: Iterable[NDArray[Any]] = (),
        still_whole: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Writes one record, whose data is ``parts``. Returns False if it had to be taken back.

        The parts may be shared memory that peers overwrite. So ``still_whole`` is called after they
        have been copied, and the record stays only if that is true. For a record that fits the
        staging buffer, the call comes before any slow system call, when it is likeliest to succeed.
        """
        start, checksum = self._file.tell(), self._checksum
        self._put(_RECORD.pack(*record))
        for part in parts:
            self._put(_bytes_of(part))
        if not still_whole():
            self._staged, self._checksum = 0, checksum
            if self._file.tell() != start:
                self._file.truncate(self._file.seek(start))
            return False
        self._seal()
        if record.kind == Kind.ROWS:
            self._held[record.buffer] += record.third
        elif record.kind == Kind.LANE:
            self._added[record.buffer] += record.second - record.third
        return True

    def row_counts(self) -> list[RowCounts]:
        """Counts what has been written of each buffer."""
        held, added = self._held, self._added
        return [RowCounts(held[index], held[index], added[index]) for index in range(self._buffers)]

    def write_counts(self, counts: Iterable[RowCounts]) -> None:
        """Call this last before `finish`, since readers look for the counts at the end."""
        for index, each in enumerate(counts):
            self.write(Record(Kind.COUNTS, index, *each))

    def finish(self) -> None:
        self.write(Record(Kind.END, first=self._file.tell() + _BARE_RECORD_BYTES))

    def _put(self, data: bytes | NDArray[np.uint8]) -> None:
        rest = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data
        while len(rest):
            if self._staged == len(self._staging):
                self._flush()
            count = min(len(rest), len(self._staging) - self._staged)
            self._staging[self._staged : self._staged + count] = rest[:count]
            self._staged, rest = self._staged + count, rest[count:]

    def _flush(self) -> None:
        staged, self._staged = self._staging[: self._staged].data, 0
        self._checksum = crc32(staged, self._checksum)
        self._file.write(staged)
        self._show(self._file.tell())

    def _seal(self) -> None:
        self._flush()
        self._file.write(_CHECKSUM.pack(self._checksum))


class Parts(Protocol):
    """The data of the record that is being loaded."""

    def read_into(self, array: NDArray[Any]) -> None: ...


class RecordReader:
    """Reads records. Raises `CorruptSegment` with text that the caller prefixes with the path."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._checksum = 0
        self.size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self.show: Callable[[int], None] = lambda done: None
        if not is_snapshot(file):
            raise CorruptSegment("it is not a shmbuf snapshot")
        _, version, length = _PREAMBLE.unpack(self._take(_PREAMBLE.size))
        check_version(version)
        self.description = self._take(min(length, MAX_DESCRIPTION_BYTES))
        self._verify()
        # Report a truncated file at once, and not after allocating and reading it all.
        tail = _peek(file, max(0, self.size - _BARE_RECORD_BYTES), _RECORD.size)
        if tail != _RECORD.pack(*Record(Kind.END, first=self.size)):
            raise CorruptSegment("it is cut short, or its end is damaged")
        self.guard = self._read_guard()

    def _read_guard(self) -> Guard | None:
        if _peek(self._file, self.offset, 4) != Kind.GUARD.to_bytes(4, "little"):
            return None
        record = Record(*_RECORD.unpack(self._take(_RECORD.size)))
        settings = self._take(min(record.first, NOTE_BYTES))
        self._verify()
        try:
            return Guard(**json.loads(settings))
        except (TypeError, ValueError, RecursionError):
            raise CorruptSegment("its guard's settings are damaged") from None

    def row_counts(self, buffers: int) -> list[RowCounts] | None:
        """Reads only the file's end. None if it has no counts, or they fail their checksums."""
        counts = []
        for index in range(buffers):
            start = self.size - (buffers - index + 1) * _BARE_RECORD_BYTES - _CHECKSUM.size
            data = _peek(self._file, max(0, start), _SEALED_RECORD.size)
            if len(data) < _SEALED_RECORD.size:
                return None
            before, packed, after = _SEALED_RECORD.unpack(data)
            record = Record(*_RECORD.unpack(packed))
            if record[:2] != (Kind.COUNTS, index) or crc32(packed, before) != after:
                return None
            counts.append(RowCounts(*record[2:5]))
        return counts

    def __iter__(self) -> Iterator[Record]:
        """The caller reads each record's parts with `read_into` before it asks for the next."""
        while (record := Record(*_RECORD.unpack(self._take(_RECORD.size)))).kind != Kind.END:
            if record.kind != Kind.COUNTS:
                yield record
            self._verify()
        self._verify()

    @contextlib.contextmanager
    def rewinding(self) -> Iterator[None]:
        """Lets the records that are read inside the block be read again after it."""
        offset, checksum = self.offset, self._checksum
        yield
        self._file.seek(offset)
        self._checksum = checksum

    def read_into(self, array: NDArray[Any]) -> None:
        target = _bytes_of(array)
        for start in range(0, len(target), STAGING_BYTES):
            piece = target[start : start + STAGING_BYTES].data
            if self._file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                raise CorruptSegment("it is cut short")
            self._checksum = crc32(piece, self._checksum)
            self.show(self._file.tell())

    @property
    def offset(self) -> int:
        return self._file.tell()

    def skip(self, count: int) -> None:
        """Skips that many bytes, but still adds them to the checksum."""
        scratch = np.empty(min(count, _SKIPPED_TOGETHER), np.uint8)
        for done in range(0, count, _SKIPPED_TOGETHER):
            self.read_into(scratch[: count - done])

    def read_at(self, offset: int, array: NDArray[Any]) -> None:
        """Fills a contiguous array from any place, once all the records have been checked."""
        rest = _bytes_of(array).data
        self._file.seek(offset)
        while len(rest):
            if not (count := self._file.readinto(rest)):  # type: ignore[attr-defined]
                raise CorruptSegment("it was cut short while it was being read")
            rest = rest[count:]

    def _take(self, count: int) -> bytes:
        if len(taken := self._file.read(count)) != count:
            raise CorruptSegment("it is cut short")
        self._checksum = crc32(taken, self._checksum)
        return taken

    def _verify(self) -> None:
        if self._file.read(_CHECKSUM.size) != _CHECKSUM.pack(self._checksum):
            raise CorruptSegment(f"it fails its checksum before byte {self._file.tell():,}")
