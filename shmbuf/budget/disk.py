"""How a store's room on disk is shared among its buffers, and how many rows each then holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shmbuf.budget.limits.disk import Disk
from shmbuf.budget.limits.limit import Limit, memory_limits
from shmbuf.format.geometry import Stored
from shmbuf.format.rows import entry_bytes, row_format, worst_log_bytes
from shmbuf.format.updates import samplers_of, update_format
from shmbuf.spec.specs import (
    ReplaySpec,
    RingSpec,
    Specs,
    WeightsSpec,
    field_bytes,
    least_rows,
    usable_rows,
)
from shmbuf.support.arguments import MAX_BYTES
from shmbuf.support.sizes import GIB, MIB

_MOST_UNWRITTEN_BYTES = 64 * MIB
_UNWRITTEN_DIVISORS = {"memory": 32, "mount": 4, "disk": 32}  # of each headroom
_INDEX_DIVISOR = 10  # of the memory headroom, for the buffers with no capacity
_RESUMED_INDEX_DIVISOR = 2  # so that a resume with less headroom still has all its rows
_SEGMENTS = 64
_SPARE_SEGMENTS = 3  # the oldest and the newest are part empty, and the sizes are estimates
# Under the usual limit on open files, a process keeps 256 segments open, and so over 3 TiB.
_LEAST_SEGMENT_BYTES, LARGE_SEGMENT_BYTES, _MOST_SEGMENT_BYTES = MIB, GIB, 16 * GIB
_GROUP_FRAMING_BYTES, _LEAST_GROUP_BYTES = 40, 1 << 10
# Each step of a slow writer is an extent of its own, with an entry in the index file and a group.
_STEP_FRAMING_BYTES = 44 + _GROUP_FRAMING_BYTES
_RESERVE_FACTOR = 9 / 8  # for framing, and for the blocks that writers have begun
_FLAG_BYTES, _PRIORITY_BYTES, _LOCATION_BYTES, _SHARED_LEAF_BYTES = 1, 4, 8, 8
_TREE_BYTES = 4.5  # a leaf, and its share of the sums
_BEST_COMPRESSION = 256
_KEPT_CHECKPOINTS = 2
# Those that are kept, the one that `close` makes, and one that is being made.
_CHECKPOINTS_AT_ONCE = _KEPT_CHECKPOINTS + 2
_SMALL_FILES_BYTES = 64 << 10  # of each buffer
_UNKNOWN_DISK_BYTES, _UNKNOWN_HEADROOM_BYTES = 1 << 40, 64 * GIB


class BufferOnDisk(NamedTuple):
    stored: Stored
    segment_bytes: int
    needed_bytes: int  # for a stated capacity, or else for the fewest rows that can be sampled
    full_bytes: int  # once it holds all its rows, if none of them compresses
    max_bytes: int  # its share of the room, which also serves what checkpoints pin


class DiskPlan(NamedTuple):
    path: str
    max_bytes: int  # all that the store may take
    max_disk: int | None  # as given
    left_free_bytes: int  # of the file system
    buffers: Mapping[str, BufferOnDisk]
    checkpoint_bytes: int  # the most that the checkpoints' own files take together
    needed_bytes: int

    @property
    def stored(self) -> dict[str, Stored]:
        return {key: buffer.stored for key, buffer in self.buffers.items()}

    @property
    def pinned_bytes(self) -> int:
        """The most that checkpoints can pin, if the rows have all been replaced since each."""
        return sum(
            min(_KEPT_CHECKPOINTS * each.full_bytes, max(0, each.max_bytes - each.full_bytes))
            for each in self.buffers.values()
        )


def _step_bytes(spec: ReplaySpec) -> int:
    """One step of every writer."""
    return field_bytes(spec.fields) * spec.writers * spec.envs_per_writer


def _tails_bytes(spec: ReplaySpec) -> int:
    return _step_bytes(spec) if spec.episodes and spec.episodes.store_once else 0


def reserved_bytes(spec: ReplaySpec, unwritten_bytes: int) -> int:
    """What may still have to be written once `add` is refused."""
    return int((unwritten_bytes + _step_bytes(spec)) * _RESERVE_FACTOR)


class _Sizer:
    """What one replay buffer takes on disk and in its index, for any number of rows."""

    def __init__(self, spec: ReplaySpec, unwritten_bytes: int, least_segment_bytes: int) -> None:
        self._spec, self._least_segment_bytes = spec, least_segment_bytes
        self._unwritten_bytes = min(unwritten_bytes, int(spec.max_bytes or MAX_BYTES) // 4)
        self.promised_rows = usable_rows(spec) if spec.capacity else least_rows(spec)
        form, samplers = row_format(spec.fields, spec.episodes), samplers_of(spec)
        ends = 1 / spec.episodes.mean_length if spec.episodes else 0
        logged, final = worst_log_bytes(form)
        entries = (column.field.nbytes for column in form.compressed if column.in_row)
        shrunk = sum(entry_bytes(size // _BEST_COMPRESSION) for size in entries)
        plain = form.row_bytes + _FLAG_BYTES + _PRIORITY_BYTES * bool(samplers)
        # These four are bytes for each row.
        self._compressed = _with_framing(plain + shrunk + ends * form.final_bytes)
        self._uncompressed = _with_framing(plain + logged + ends * final)
        updates = update_format(spec, form)
        changing = 2 * _FLAG_BYTES + _PRIORITY_BYTES * bool(samplers)
        changing += updates.cell_bytes if updates else 0
        self._in_checkpoints = changing * _CHECKPOINTS_AT_ONCE
        self._in_index = changing + _LOCATION_BYTES + _TREE_BYTES * samplers
        self._in_index += _SHARED_LEAF_BYTES * (samplers > 1)

    def checkpoint_bytes(self, rows: int) -> int:
        return rows * self._in_checkpoints

    def holding(self, rows: int, spare_bytes: float = 0) -> BufferOnDisk:
        """Sizes the buffer for that many rows. It may take ``spare_bytes`` more than it needs."""
        spec, unwritten = self._spec, self._unwritten_bytes
        step = self._uncompressed * spec.envs_per_writer
        if spec.capacity:
            unwritten = min(unwritten, int(rows * self._uncompressed))
        working = reserved_bytes(spec, unwritten) + 2 * _tails_bytes(spec)  # a head, and its draft
        working += self.promised_rows // spec.envs_per_writer * _STEP_FRAMING_BYTES
        if spec.writers > 1:  # one's rows can overtake another's, and then keep those on disk
            working += unwritten + int(step * spec.writers)

        # A resume reads a whole segment's index into the heap. So a segment may be very large only
        # if it still holds a small part of the rows when they compress well.
        largest = max(LARGE_SEGMENT_BYTES, rows * self._compressed / _SEGMENTS)

        def segment_bytes(log_bytes: float) -> int:
            size = max(log_bytes / _SEGMENTS, self._least_segment_bytes, step)
            return int(min(size, largest, _MOST_SEGMENT_BYTES))

        def with_working_room(log_bytes: float) -> int:
            return int(log_bytes + working + _SPARE_SEGMENTS * segment_bytes(log_bytes))

        needed = with_working_room(self.promised_rows * self._compressed)
        full, most = with_working_room(rows * self._uncompressed), needed + int(spare_bytes)
        segment = segment_bytes(min(rows * self._uncompressed, most))
        return BufferOnDisk(Stored(rows, unwritten), segment, needed, full, most)

    def filling(
        self, spare_bytes: float, headroom_bytes: float, resumed_rows: int
    ) -> tuple[BufferOnDisk, int]:
        """Sizes a buffer with no capacity. Also returns the spare bytes that its checkpoints take.

        With compression, the index is sized for the best ratio, and the disk then limits the rows.
        Rows that are resumed are on the disk already, so only the memory limits them.
        """
        usable = spare_bytes * (1 - _SPARE_SEGMENTS / _SEGMENTS)
        indexed = headroom_bytes / self._in_index
        fitting = self.promised_rows + usable / (self._compressed + self._in_checkpoints)
        resumed = min(resumed_rows, indexed / _RESUMED_INDEX_DIVISOR)
        more = max(
            0, int(max(resumed, min(fitting, indexed / _INDEX_DIVISOR))) - self.promised_rows
        )
        saved = self.checkpoint_bytes(more)
        envs = self._spec.envs_per_writer
        rows = (self.promised_rows + more) // envs * envs
        return self.holding(rows, max(0, spare_bytes - saved)), saved


def _with_framing(row_bytes: float) -> float:
    """Adds a row's share of its group's head, and of that group's place in the index file."""
    return row_bytes + _GROUP_FRAMING_BYTES * min(1, row_bytes / _LEAST_GROUP_BYTES)


def _unwritten_bytes(limits: Iterable[Limit], buffers: int) -> int:
    """Returns each buffer's room in memory for the rows that are not on disk yet."""
    shares = [
        limit.headroom_bytes // _UNWRITTEN_DIVISORS[limit.kind] // buffers
        for limit in limits
        if limit.kind in _UNWRITTEN_DIVISORS and limit.headroom_bytes is not None
    ]
    return min([_MOST_UNWRITTEN_BYTES, *shares])


def _fixed_checkpoint_bytes(specs: Specs) -> int:
    """Returns what checkpoints take however few rows there are."""
    total = 0
    for spec in specs.values():
        if isinstance(spec, RingSpec | WeightsSpec):
            total += field_bytes(spec.fields) * (spec.slots if isinstance(spec, RingSpec) else 1)
        elif isinstance(spec, ReplaySpec):
            total += _tails_bytes(spec)
    return total * _CHECKPOINTS_AT_ONCE + _SMALL_FILES_BYTES * len(specs)


def plan_disk(specs: Specs, disk: Disk, limits: Iterable[Limit]) -> DiskPlan:
    """Gives each stated capacity its room first. Buffers with no capacity share the rest.

    ``limits`` are those on the arena's memory.
    """
    limits = [*(limit for limit in limits if limit.kind != "disk"), disk.limit]
    room = _UNKNOWN_DISK_BYTES if disk.limit.limit_bytes is None else disk.limit.limit_bytes
    replays = {key: spec for key, spec in specs.items() if isinstance(spec, ReplaySpec)}
    count = max(1, len(replays))
    least_segment = min(_LEAST_SEGMENT_BYTES, room // (_SEGMENTS * count))
    sizers = {
        key: _Sizer(spec, _unwritten_bytes(limits, count), least_segment)
        for key, spec in replays.items()
    }
    buffers = {key: sizer.holding(sizer.promised_rows) for key, sizer in sizers.items()}
    checkpoints = _fixed_checkpoint_bytes(specs)
    checkpoints += sum(sizer.checkpoint_bytes(sizer.promised_rows) for sizer in sizers.values())
    needed = checkpoints + sum(each.needed_bytes for each in buffers.values())
    spare = max(0, room - needed)

    # A stated capacity may want more: for rows that compress badly, and for what checkpoints pin.
    wanted = {key: buffers[key].full_bytes for key, spec in replays.items() if spec.capacity}
    unsized, total = [key for key in replays if key not in wanted], sum(wanted.values())
    taken = sum(buffers[key].needed_bytes for key in wanted)
    given = min(spare / 2, (1 + _KEPT_CHECKPOINTS) * total - taken) if unsized else spare
    for key, size in wanted.items():
        buffers[key] = sizers[key].holding(sizers[key].promised_rows, given * size / total)
    headroom = next((x.headroom_bytes or 0 for x in memory_limits(limits)), _UNKNOWN_HEADROOM_BYTES)
    for key in unsized:
        shares = (spare - given) / len(unsized), headroom / len(unsized)
        buffers[key], saved = sizers[key].filling(*shares, disk.resumed_rows.get(key, 0))
        checkpoints += saved
    return DiskPlan(
        disk.path, room, disk.max_disk, disk.left_free_bytes, buffers, checkpoints, needed
    )
