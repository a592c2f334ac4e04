"""A replay buffer's rows in shared memory: where they lie, their ids, and how they are read.

A row's position counts the rows that its lane has ever had. Nothing outside this module and the
native `locate` knows where a position lies, or how an id is made from one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from itertools import chain, compress, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.row_checks import checklists, value_checks
from shmbuf.errors import CorruptSegment, Timeout
from shmbuf.format import words
from shmbuf.format.layout import BufferLayout
from shmbuf.format.rows import RowFormat, row_format
from shmbuf.format.updates import log_entries, samplers_of, update_format
from shmbuf.memory.segment import Segment, wants_huge_pages
from shmbuf.spec.fields import (
    FLOAT_DTYPES,
    Field,
    Fields,
    field_names,
    leaves,
    nest,
    picked,
    storage_dtype,
)
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.arguments import MAX_BYTES
from shmbuf.support.deadline import Deadline
from shmbuf.support.forking import importing

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shmbuf.buffers.replay.log_entries import Spans

_PIECE_BYTES = 256 << 10
# What the native raw read takes in place of a column.
_BAD, _FLAGS = -1, -2
_MOST_PICKINGS = 32
_NO_DEADLINE = Deadline(None)
CONTENDED_REASON = "its rows are updated faster than they can be copied; update them less often"


class LaneState(NamedTuple):
    """A lane's counters. Rows from ``oldest`` on that were copied before reading them are whole."""

    oldest: int
    end: int
    invalid_ever: int
    scanned_end: int
    synced: int
    invalid_held: int
    evicted_early: int  # rows that it would hold, had their finals' room not been reused
    # In a pool, that is only whether it was a final that took its last rows.
    breaks: int


def _nesting(key: str, fields: Field | Fields) -> Iterator[tuple[str, int]]:
    """Each key with its number of members. Interned, a key is found by identity in most dicts."""
    members = {} if isinstance(fields, Field) else fields
    yield sys.intern(key), len(members)
    for name, member in members.items():
        yield from _nesting(name, member)


def _picking(fields: Fields, names: tuple[str, ...]) -> bytes:
    numbers = set(picked(fields, names))
    return bytes(number in numbers for number, _ in enumerate(leaves(fields)))


def _sampled_fields(form: RowFormat, picking: bytes | None) -> Fields:
    columns = form.columns if picking is None else compress(form.columns, picking)
    return nest((column.path, column.sampled) for column in columns)


class ReplayStorage:
    """One process's view of a replay buffer's lanes."""

    def __init__(
        self, segment: Segment, key: str, layout: BufferLayout, spec: ReplaySpec, ticket: int
    ) -> None:
        """``ticket`` is this peer's, or 0 for an observer."""
        self._ticket = ticket
        self._limits: _native.LimitReader | None = None
        self._in_file = segment.layout.backing == "shm"
        self._segment, self._key, self._regions = segment, key, layout.regions
        self.spec = spec
        self.envs = spec.envs_per_writer
        self.form = form = row_format(spec.fields, spec.episodes)
        if form.compressed and ticket:  # an observer decodes nothing
            with importing:
                from shmbuf.buffers.replay.lz4 import require_lz4

            require_lz4()
        remember = functools.lru_cache(_MOST_PICKINGS)
        self._picking = remember(functools.partial(_picking, spec.fields))
        self._sampled_fields = remember(functools.partial(_sampled_fields, form))
        assert layout.geometry
        self.geometry = geometry = layout.geometry
        # The most that one lane can hold. Pooled lanes hold it at each other's expense.
        sharers = 1 if spec.pooled else spec.writers
        self.lane_rows, self.lane_finals = geometry.rows // sharers, geometry.finals // sharers
        self.is_elastic = bool(geometry.least_blocks)
        most = int(spec.max_bytes or MAX_BYTES)
        elastic = (layout.least_bytes, most, self._in_file, wants_huge_pages())
        self.updates, priority = update_format(spec, form), spec.priority
        self.native = _native.Store(
            segment.mapping,
            segment.native_regions(layout.regions),
            index=layout.index,
            lanes=spec.writers,
            envs=self.envs,
            geometry=geometry,
            pooled=spec.pooled,
            elastic=elastic if self.is_elastic else None,
            row_bytes=form.row_bytes,
            final_bytes=form.final_bytes,
            columns=[
                (
                    *(storage_dtype(c.field), c.field.shape, storage_dtype(c.field).itemsize),
                    *(c.field.dtype in FLOAT_DTYPES, c.offset, c.in_row, c.role, c.source),
                    *(c.stack, c.field.check, c.compressed, c.compared),
                    *value_checks(form, number),
                )
                for number, c in enumerate(form.columns)
            ],
            nesting=tuple(_nesting("", spec.fields)),
            **checklists(form),
            episodic=spec.episodes is not None,
            pad_with_zeros=spec.episodes is not None and spec.episodes.pad == "zero",
            checks_continuity=spec.episodes is not None and spec.episodes.check_continuity,
            priority=None
            if priority is None
            else (priority.alpha, priority.epsilon, priority.samplers, log_entries(geometry.rows)),
            updates=self.updates,
            ticket=ticket,
        )

    def writer(self, lane: int) -> _native.Writer:
        """For a lane that this peer holds. An elastic buffer grows under its writer's limits."""
        if not self.is_elastic:
            return _native.Writer(self.native, lane, self._ticket)
        if self._limits is None:
            with importing:
                from shmbuf.budget.limits.machine import writers_reader

            self._limits = writers_reader(self._segment.address.directory, on_mount=self._in_file)
        return _native.Writer(self.native, lane, self._ticket, self._limits)

    def compression_ratio(self) -> float:
        """What the held rows' compressed fields would take, over what the log has for them."""
        blocks = self.region("log_blocks", "uint64", words.BLOCK_BYTES // 8)
        owners, lanes = blocks[:, words.UNIT_OWNER].copy(), self.lanes()
        floors = np.array([lane.oldest for lane in lanes], np.uint64)
        positions = (owners & np.uint64(words.OWNER_PRESENT - 1)) >> np.uint64(
            words.OWNER_LANE_BITS
        )
        of_lane = (owners % np.uint64(1 << words.OWNER_LANE_BITS)).astype(np.int64)
        in_use = (owners >= words.OWNER_PRESENT) & (positions >= floors.take(of_lane, mode="clip"))
        stored = int(blocks[in_use, words.LOG_BLOCK_USED].sum())
        size = sum(column.field.nbytes for column in self.form.compressed if column.in_row)
        return size * sum(lane.end - lane.oldest for lane in lanes) / stored if stored else 1.0

    def rows_with_memory(self) -> int:
        if not self.is_elastic:
            return self.geometry.rows
        return self.native.reserved()[1] * self.geometry.block_rows

    def lane(self, index: int) -> LaneState:
        return LaneState(*self.native.lane(index))

    def lanes(self) -> list[LaneState]:
        return [self.lane(index) for index in range(self.spec.writers)]

    def blocks_taken(self) -> int:
        """How many blocks a pool's writers have ever asked for."""
        return self._segment.words(self._regions["control"])[words.NEXT_BLOCK]

    def age(self, lane: int, position: int) -> int:
        """Orders a pool's blocks as they were taken, the oldest lowest. The row must be held."""
        return self.native.locate(lane, position)[3]

    def start_lane(self, lane: int, position: int, invalid_before: int = 0) -> None:
        """Makes an unused lane go on from ``position``, as if its earlier rows had aged out."""
        self.native.restore_lane(lane, position, position, invalid_before, invalid_before, 0, 0)

    def run(self, lane: int, start: int, stop: int) -> Run:
        return Run(self, lane, start, stop)

    def newest_run(self, lane: int, start: int, stop: int) -> Run:
        """The last of those rows that lie side by side in memory."""
        before = self.native.locate(lane, stop - 1)[1]
        return Run(self, lane, max(start, stop - 1 - before), stop)

    def episode_ids(self, first_id: int, steps: int) -> NDArray[np.int64]:
        stride = self.envs * self.spec.writers
        return np.arange(first_id, first_id + steps * stride, stride, dtype=np.int64)

    def picking(self, names: object) -> bytes | None:
        """Checks a ``fields=``, and returns a bool for each column, or None for all of them."""
        if names is None:
            return None
        return self._picking(field_names(names))

    def sampled_fields(self, picked: bytes | None) -> Fields:
        """The picked fields, as one step of a sample has them."""
        return self._sampled_fields(picked)

    def fetch(
        self, ids: NDArray[np.int64], picked: bytes | None = None, deadline: Deadline = _NO_DEADLINE
    ) -> Batch:
        """Copies those of the rows that can be sampled. It uses ``ids`` up."""
        while isinstance(result := self.native.fetch(ids, picked), int):
            self.raise_if_broken(result)
            self.raise_if_expired(deadline)
        fields, found = result
        if found == len(ids):
            return Batch(fields, ids)
        if 2 * found < len(ids):
            # A view would keep the room of all that were asked for, and a copy would add to it.
            del fields, result
            return self.fetch(ids[:found].copy(), picked, deadline)
        fields = nest((path, array[:found]) for path, array in leaves(fields))
        return Batch(fields, ids[:found])

    def region(self, name: str, dtype: str = "uint8", width: int = 0) -> NDArray[Any]:
        """A view of a region, with rows of ``width`` items if that is given.

        An elastic buffer's rows can lose their memory at any time, so `copy_spans` reads those.
        """
        array = self._segment.array(self._regions[name], dtype)
        return array.reshape(-1, width) if width else array

    def copy_spans(
        self, lane: int, position: int, name: str, spans: Spans, out: NDArray[Any], skipped: int = 0
    ) -> None:
        """Fills ``out`` from those bytes of a region, or with zeros if that row is gone."""
        self.native.read_spans(lane, position, self._regions[name], *spans, skipped, out)

    def raise_if_expired(self, deadline: Deadline) -> None:
        """For a read that has to be repeated because updates kept changing its rows."""
        if deadline.expired:
            raise Timeout(f"waited {deadline.timeout:g} s on {self._key!r}: {CONTENDED_REASON}")

    def raise_if_broken(self, outcome: int) -> None:
        """Raises for a native outcome that waiting cannot mend."""
        if outcome == _native.NO_MEMORY:
            raise MemoryError(f"no memory to work on {self._key!r}")
        if outcome == _native.CORRUPT:
            raise CorruptSegment(
                f"the counters of {self._key!r} make no sense: something other than shmbuf has "
                "written to the arena. Allocate it anew, or restore a snapshot"
            )


def positions_of(ids: NDArray[np.int64], lanes: int) -> NDArray[np.int64]:
    return ids // lanes


def lane_of(row_id: int, lanes: int) -> int:
    return row_id % lanes


def _span_of(cells: slice, item_bytes: int) -> Spans:
    return np.array([cells.start * item_bytes]), np.array([(cells.stop - cells.start) * item_bytes])


def _has_final(flags: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """In a snapshot, every row with a final has ROW_ENDS."""
    return np.asarray(flags & (words.ROW_ENDS | words.ROW_INVALID) == words.ROW_ENDS)


class Run:
    """Consecutive rows of one lane, read while its writer goes on.

    Copy what you need in any of these forms, and then ask `lost`: the rest was copied whole.
    """

    def __init__(self, storage: ReplayStorage, lane: int, start: int, stop: int) -> None:
        self._storage, self.lane, self.start, self.stop = storage, lane, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def lost(self) -> int:
        """How many of its first rows have been overwritten by now."""
        return min(max(0, self._storage.lane(self.lane).oldest - self.start), len(self))

    def ids(self) -> NDArray[np.int64]:
        lanes = self._storage.spec.writers
        return np.arange(self.start * lanes + self.lane, self.stop * lanes, lanes, dtype=np.int64)

    def places(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Which of its rows have those ids."""
        return positions_of(ids, self._storage.spec.writers) - self.start

    def flags(self) -> NDArray[np.uint8]:
        """Those of rows that are gone may be anything."""
        flags, done = np.empty(len(self), np.uint8), 0
        for cells in self._cells():
            part = flags[done : (done := done + cells.stop - cells.start)]
            last = self.start + done - 1
            self._storage.copy_spans(self.lane, last, "flags", _span_of(cells, 1), part)
        return flags

    def sampled(self, picked: bytes | None = None) -> Batch:
        """The rows that can be sampled, as a sample has them. It leaves out those that are lost."""
        return self._storage.fetch(self.ids(), picked)

    def raw(self, column: int, places: NDArray[np.int64], part: slice) -> NDArray[np.uint8]:
        """Some bytes of a field in those rows, good or bad, with stored-once values rebuilt."""
        out = np.empty((*places.shape, part.stop - part.start), np.uint8)
        positions = (places + self.start).reshape(-1)
        while not self._storage.native.read_raw(self.lane, positions, column, part.start, out):
            pass
        return out

    def are_bad(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self.raw(_BAD, places, slice(0, 1))[..., 0].view(bool)

    def are_valid(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.asarray(self.raw(_FLAGS, places, slice(0, 1))[..., 0] & words.ROW_INVALID == 0)

    def stored(self, deadline: Deadline) -> Iterator[NDArray[Any]]:
        """The parts of a contiguous run's record in a snapshot, each valid until the next."""
        if self._storage.is_elastic:
            return self._stored_as_copies(deadline)
        (cells,) = self._cells()
        flags, as_added, *per_row = self._per_row(cells)
        rows = self._updated_rows(cells, deadline) if self._storage.updates else [as_added]
        if samplers_of(self._storage.spec) > 1:
            per_row[1] = self._shared_leaves()
        if not self._storage.form.final_bytes:
            return chain([flags], rows, per_row)
        flags, slots = flags.copy(), per_row.pop()
        self._storage.lane(self.lane)  # a fence: a break's flag is set after its final is written
        slots = slots.copy()
        flags[flags & words.ROW_BREAKS != 0] |= words.ROW_ENDS
        sources = slots[ending := np.flatnonzero(_has_final(flags))]
        if self._storage.spec.pooled:
            return chain([flags], rows, per_row, [slots], self._finals(sources))
        # A break's final may be handed out after others of its step. A loader takes the last row's
        # slot for the newest, so each step's slots are saved in the order of their handing out.
        steps, room = ending // self._storage.envs, self._storage.lane_finals
        ages = sources.astype(np.int64) - sources[np.searchsorted(steps, steps)]
        slots[ending] = sources[np.lexsort(((ages + room // 2) % room, steps))]
        return chain([flags], rows, per_row, [slots], self._finals(sources))

    def _stored_as_copies(self, deadline: Deadline) -> Iterator[NDArray[Any]]:
        """`stored` for rows whose pages may be given back. Once one is lost, the rest is zeros."""
        storage, form, (cells,) = self._storage, self._storage.form, self._cells()
        flags = self._copy("flags", _span_of(cells, 1))
        flags[flags & words.ROW_BREAKS != 0] |= words.ROW_ENDS
        yield flags
        rows = _span_of(cells, form.row_bytes)
        yield from (
            self._updated_rows(cells, deadline) if storage.updates else self._pieces("rows", rows)
        )
        if storage.spec.priority:
            yield self._copy("first_priorities", _span_of(cells, 4))
            shared = samplers_of(storage.spec) > 1
            yield self._shared_leaves() if shared else self._copy("tree", _span_of(cells, 4))
        offsets = np.empty(0, np.int64)
        if form.final_bytes:
            offsets = self._copy("final_offsets", _span_of(cells, 8)).view(np.int64)
            offsets = offsets[_has_final(flags)]
            yield np.zeros(len(self), np.uint32)
        finals = offsets, np.full(len(offsets), form.final_bytes)
        if not form.compressed:
            yield from self._pieces("log", finals)
            return
        with importing:
            from shmbuf.buffers.replay.log_entries import entry_spans, span_table

        yield (copied := self._copy("log", finals).reshape(-1, form.final_bytes or 1))
        references = self._copy("rows", rows).reshape(-1, form.row_bytes)
        entries = entry_spans(form, references, copied, functools.partial(self._copy, "log"))
        yield span_table(entries)
        yield from self._pieces("log", entries)

    def _copy(self, name: str, spans: Spans) -> NDArray[np.uint8]:
        copy = np.empty(spans[1].sum(), np.uint8)
        self._storage.copy_spans(self.lane, self.start, name, spans, copy)
        return copy

    def _pieces(self, name: str, spans: Spans) -> Iterator[NDArray[np.uint8]]:
        """`_copy` in small pieces, which all use the same memory."""
        size = int(spans[1].sum())
        piece = np.empty(min(size, _PIECE_BYTES), np.uint8)
        for done in range(0, size, _PIECE_BYTES):
            piece = piece[: size - done]
            self._storage.copy_spans(self.lane, self.start, name, spans, piece, done)
            yield piece

    def load(self, read_into: Callable[[NDArray[Any]], None]) -> tuple[int, int | None]:
        """The inverse of `stored`, in a fixed lane.

        Returns its invalid rows, and the slot after its last final.
        """
        with importing:
            from shmbuf.format.snapshot import require

        storage, next_final = self._storage, None
        require(len(parts := list(self._cells())) == 1)
        for array in (per_row := self._per_row(parts[0])):
            read_into(array)
        flags = per_row[0]
        flags &= 0xFF ^ words.ROW_REPORTED  # the new run has had no report of them
        if storage.form.final_bytes and len(ending := np.flatnonzero(_has_final(flags))):
            slots = per_row[-1][ending]
            require(slots.max() < storage.lane_finals)
            for finals in self._finals(slots):
                read_into(finals)
            self._of_lane("final_owners", "uint64")[slots] = self.start + ending
            next_final = (int(slots[-1]) + 1) % storage.lane_finals
        return int(np.count_nonzero(flags & words.ROW_INVALID)), next_final

    def _cells(self, skipped: int = 0) -> Iterator[slice]:
        position = self.start + skipped
        while position < self.stop:
            cell, _, ahead, _ = self._storage.native.locate(self.lane, position)
            count = min(ahead, self.stop - position)
            yield slice(cell, cell + count)
            position += count

    def _per_row(self, cells: slice) -> list[NDArray[Any]]:
        storage = self._storage
        regions = [storage.region("flags"), storage.region("rows", width=storage.form.row_bytes)]
        if storage.spec.priority:
            regions += [storage.region(name, "float32") for name in ("first_priorities", "tree")]
        if storage.geometry.finals:
            regions.append(storage.region("final_slots", "uint32"))
        return [region[cells] for region in regions]

    def _updated_rows(self, cells: slice, deadline: Deadline) -> Iterator[NDArray[np.uint8]]:
        """The run's rows with their latest values, which are copied a small piece at a time."""
        storage, row_bytes = self._storage, self._storage.form.row_bytes
        step = max(1, _PIECE_BYTES // row_bytes)
        for first in range(0, len(self), step):
            piece = np.empty((min(step, len(self) - first), row_bytes), np.uint8)
            span = _span_of(cells, row_bytes)
            storage.copy_spans(self.lane, self.start, "rows", span, piece, first * row_bytes)
            while not storage.native.apply_updates(self.lane, self.start + first, piece):
                storage.raise_if_expired(deadline)
            yield piece

    def _shared_leaves(self) -> NDArray[np.float32]:
        shared = np.zeros(len(self), np.float32)
        self._storage.native.read_leaves(self.lane, self.start, shared)
        return shared

    def _of_lane(self, name: str, dtype: str = "uint8", width: int = 0) -> NDArray[Any]:
        """This lane's part of a region that has an item for each final."""
        room = self._storage.lane_finals
        first = 0 if self._storage.spec.pooled else self.lane * room
        return self._storage.region(name, dtype, width)[first:][:room]

    def _finals(self, slots: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
        """The finals in those slots. They were handed out in order, so they lie in few runs."""
        finals = self._of_lane("finals", width=self._storage.form.final_bytes)
        slots = slots.astype(np.int64) % len(finals)
        edges = np.flatnonzero(np.diff(slots, prepend=-2, append=-2) != 1)
        for first, stop in pairwise(edges):
            yield finals[slots[first] : slots[stop - 1] + 1]
