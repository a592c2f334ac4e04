"""One replay buffer's flusher, and the segments that it has written."""

from __future__ import annotations

import errno
from collections.abc import Set as AbstractSet
from typing import BinaryIO, NamedTuple

from shmbuf import _native
from shmbuf.budget.disk import LARGE_SEGMENT_BYTES, BufferOnDisk, reserved_bytes
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.format import words
from shmbuf.format.store import HEAD, Head, Place, head_bytes, tail_bytes
from shmbuf.persistence.store.log import Log
from shmbuf.spec.specs import field_bytes, least_rows

# A round's bytes are dirty in the page cache until it ends.
_MOST_ROUND_BYTES = 16 << 20
_BLOCK_BYTES = 4096
_LARGE_SEGMENT_DIVISOR = 16  # of the log's present size


class Status(NamedTuple):
    """See `struct flusher_status` in _native/disk/flusher.h."""

    tried: int
    served: int
    commits: int
    appended: int
    place: tuple[int, int, int]
    error: int
    is_held: bool

    @property
    def found_no_space(self) -> bool:
        return self.error in (errno.ENOSPC, errno.EDQUOT)


class Flushing:
    """Owns one buffer's native flusher, and keeps track of the segments that it has written.

    Only one thread at a time may use it. `flusher` itself may be used by any.
    """

    def __init__(
        self, log: Log, state: ReplayState, plan: BufferOnDisk, head: Head, end: Place
    ) -> None:
        """The log's files must stop at ``end``."""
        self.log, self.state, self.plan, self.head = log, state, plan, head
        assert state.layout.cache
        spec, room = state.spec, state.layout.cache.unwritten_bytes
        self.reserved_bytes = reserved_bytes(spec, room)
        self._round_bytes = max(1, min(room // 2, _MOST_ROUND_BYTES))
        self.may_drop = spec.capacity is None
        tails = spec.writers * tail_bytes(spec) * bool(state.storage.form.final_bytes)
        self._heads_bytes = 2 * (head_bytes(spec) + tails)
        # The size on disk of each segment that is complete.
        self._sizes = {n: self._size(n) for n in log.segments() if n < end.segment}
        self._complete = end.segment
        self.flusher = _native.Flusher(
            *(state.storage.native, log.folder.descriptor, end, bytes.fromhex(log.store_id)),
            *(log.salt, plan.segment_bytes, self._round_bytes),
        )
        self.status = Status(*self.flusher.status())

    def _size(self, segment: int) -> int:
        """A segment's disk space, with an allowance for its files' partly empty last blocks."""
        return self.log.segment_bytes(segment) + min(_BLOCK_BYTES, self.plan.segment_bytes // 256)

    def open_head(self) -> BinaryIO | None:
        descriptor = self.flusher.open_head()
        return None if descriptor is None else open(descriptor, "rb")

    def catch_up(self) -> None:
        """Reads what the flusher has done."""
        status = Status(*self.flusher.status())
        if status.commits != self.status.commits and (file := self.open_head()):
            with file:
                self.head = self.log.decode_head(file, self.log.folder.path_of(HEAD))
        for segment in range(self._complete, status.place[0]):
            self._sizes[segment] = self._size(segment)
        self.status, self._complete = status, status.place[0]

    @property
    def disk_bytes(self) -> int:
        return sum(self._sizes.values()) + sum(self.status.place[1:]) + self._heads_bytes

    @property
    def segment_bytes(self) -> int:
        """The size at which the flusher begins a new segment.

        A quota can stop the log far short of its plan, and rows are then dropped a whole segment at
        a time. So segments become very large only once the log is.
        """
        grown = max(LARGE_SEGMENT_BYTES, self.disk_bytes // _LARGE_SEGMENT_DIVISOR)
        return min(self.plan.segment_bytes, grown) if self.may_drop else self.plan.segment_bytes

    @property
    def next_round_bytes(self) -> int:
        """Roughly the disk space that the flusher's next round needs."""
        spec, storage = self.state.spec, self.state.storage
        rows = sum(lane.end - max(lane.oldest, lane.written) for lane in storage.lanes())
        return min(rows * field_bytes(spec.fields), self._round_bytes) + self._heads_bytes

    def _old_segments(self) -> list[int]:
        """Lists the segments before the one that the durable head ends in, oldest first."""
        return [segment for segment in self._sizes if segment < self.head.place.segment]

    @property
    def droppable_bytes(self) -> int:
        return sum(map(self._sizes.__getitem__, self._old_segments())) if self.may_drop else 0

    def clean_up(self, pinned: AbstractSet[int]) -> None:
        """Deletes the segments that neither the lanes nor a checkpoint need."""
        live, pinned_bytes = self.head.segments, 0
        for segment in self._old_segments():
            if segment in live:
                continue
            if segment in pinned:
                pinned_bytes += self._sizes[segment]
            else:
                self.log.remove(segment)
                del self._sizes[segment]
        self.state.control[words.DISK_BYTES] = self.disk_bytes
        self.state.control[words.DISK_PINNED_BYTES] = pinned_bytes

    def drop_oldest(self) -> bool:
        """Drops the oldest segment, unless that would leave too few rows to sample."""
        if not self.droppable_bytes:
            return False
        segment, storage = self._old_segments()[0], self.state.storage
        if segment in self.head.segments:
            spans = self.log.segment(segment, self.head.place).spans()
            floors = {lane: stop for lane, _, stop in spans}
            lanes = enumerate(storage.lanes())
            left = sum(lane.end - max(lane.oldest, floors.get(n, 0)) for n, lane in lanes)
            if left < least_rows(self.state.spec):
                return False
            for lane, floor in floors.items():
                storage.native.drop_below(lane, floor)
        self.log.give_up(segment)
        del self._sizes[segment]
        self.state.control[words.DISK_BYTES] = self.disk_bytes
        return True

    def missing_segment(self, head: Head) -> str | None:
        """The name of a file that the head needs, if somebody has deleted one."""
        names = set(self.log.folder.names())
        needed = (n for n in head.segments if n in self._sizes or n >= self._complete)
        files = (f"{segment}.{suffix}" for segment in needed for suffix in ("rows", "index"))
        return next((name for name in files if name not in names), None)

    @property
    def refusal(self) -> int:
        """The cause for which `add` raises, or 0. See support/disk_errors.py."""
        return self.state.control[words.DISK_ERROR]

    def refuse(self, cause: int) -> None:
        if cause != self.refusal:
            self.state.control[words.DISK_ERROR] = cause
            self.state.control.notify(words.ROOM_SIGNAL)

    def allow(self, more_bytes: int, left_free_bytes: int) -> None:
        self.flusher.allow(self.status.appended + more_bytes, left_free_bytes, self.segment_bytes)
