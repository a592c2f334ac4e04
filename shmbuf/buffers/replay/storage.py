"""A replay buffer's memory, as one process sees it.

A row's position is the number of rows that were added to its lane before it. Its id is
``position * lanes + lane``. Only _native/replay/locate.h knows where in memory a position lies.
row_range.py reads rows out.
"""

from __future__ import annotations

import functools
import os
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.disk_wait import DiskWait
from shmbuf.buffers.replay.row_checks import checklists, value_checks
from shmbuf.buffers.values import nesting
from shmbuf.errors import CorruptSegment, ShmbufError, Timeout
from shmbuf.format import words
from shmbuf.format.extents import log_salt, manifest_opening, require_crc32
from shmbuf.format.layout import BufferLayout
from shmbuf.format.rows import RowFormat, row_format
from shmbuf.format.updates import log_entries, update_format
from shmbuf.memory.segment import Segment, wants_huge_pages
from shmbuf.spec.fields import (
    FLOAT_DTYPES,
    Fields,
    field_names,
    leaves,
    nest,
    picked,
    storage_dtype,
)
from shmbuf.spec.specs import ReplaySpec, is_elastic, usable_rows
from shmbuf.support.arguments import MAX_BYTES
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shmbuf.peers.session import Session

_MOST_PICKINGS = 32
_NO_DEADLINE = Deadline(None)
CONTENDED_REASON = "its rows are updated faster than they can be copied; update them less often"


class LaneState(NamedTuple):
    """A lane's counters, all read at one moment.

    To validate a copy, read these after it. The copied rows from ``oldest`` on are intact.
    """

    oldest: int
    end: int
    invalid_ever: int
    scanned_end: int
    invalid_held: int
    evicted_early: int  # 1 if its latest eviction was for lack of room in the log
    breaks: int
    cache_floor: int  # with a store: rows below are read from disk
    written: int  # with a store: rows below are on disk


def _picking(fields: Fields, names: tuple[str, ...]) -> bytes:
    numbers = set(picked(fields, names))
    return bytes(number in numbers for number, _ in enumerate(leaves(fields)))


def _sampled_fields(form: RowFormat, picking: bytes | None) -> Fields:
    columns = form.columns if picking is None else compress(form.columns, picking)
    return nest((column.path, column.sampled) for column in columns)


def _files_of(segment: Segment, layout: BufferLayout) -> tuple[bytes, int, bytes]:
    """The directory of the buffer's log, that log's salt, and how the store's manifest begins."""
    if not (layout.cache and (store := segment.store)):
        return b"", 0, b""
    directory, salt = os.fsencode(f"{store.path}/{layout.index}"), log_salt(store.id, layout.index)
    return directory, salt, manifest_opening(store.id, store.epoch)


def require_lz4() -> None:
    """Lets the native code call the LZ4 that is inside the ``lz4`` package."""
    try:
        with importing:
            from lz4.block import _block  # type: ignore[import-untyped]
    except ImportError:
        _block = None
    if not (_block and _native.load_lz4(_block.__file__)):
        raise ShmbufError("Field(compress=True) needs the lz4 package; run `pip install lz4`")


class ReplayStorage:
    """One process's view of a replay buffer's lanes."""

    def __init__(
        self, segment: Segment, key: str, layout: BufferLayout, spec: ReplaySpec, ticket: int
    ) -> None:
        """``ticket`` is this peer's, or 0 for an observer."""
        self._ticket = ticket
        self._limits: _native.LimitReader | None = None
        self._in_file = segment.layout.backing == "shm"
        self._segment, self._key, self.regions = segment, key, layout.regions
        self.spec = spec
        self.envs = spec.envs_per_writer
        self.form = form = row_format(spec.fields, spec.episodes)
        if form.compressed and ticket:  # an observer decodes nothing
            require_lz4()
        if layout.cache:
            require_crc32()
        remember = functools.lru_cache(_MOST_PICKINGS)
        self._picking = remember(functools.partial(_picking, spec.fields))
        self._sampled_fields = remember(functools.partial(_sampled_fields, form))
        assert layout.geometry
        self.geometry = geometry = layout.geometry
        self.is_elastic = is_elastic(spec)
        self.cache, self._can_grow = layout.cache, layout.can_grow
        sizes = layout.least_bytes, int(spec.max_bytes or MAX_BYTES) + layout.index_bytes[0]
        self.updates, priority = update_format(spec, form), spec.priority
        self.native = _native.Storage(
            segment.mapping,
            segment.native_regions(layout.regions),
            index=layout.index,
            lanes=spec.writers,
            envs=self.envs,
            geometry=geometry,
            cache=layout.cache,
            files=_files_of(segment, layout),
            pooled=spec.pooled,
            memory=(layout.yields, *sizes, self._in_file, wants_huge_pages()),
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
            nesting=nesting(spec.fields),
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

    def writer(self, lane: int, session: Session | None = None) -> _native.Writer:
        """Makes the native writer for a lane that this peer holds.

        When that writer grows the buffer, it checks this process's own limits. Its waits for the
        disk end if ``session`` is closed or loses its owner.
        """
        on_wait = DiskWait(self._segment, self._key, session)
        if not self._can_grow:
            return _native.Writer(self.native, lane, self._ticket, on_wait)
        if self._limits is None:
            with importing:
                from shmbuf.budget.limits.machine import writers_reader

            self._limits = writers_reader(self._segment.address.directory, on_mount=self._in_file)
        return _native.Writer(self.native, lane, self._ticket, on_wait, self._limits)

    def compression_ratio(self) -> float:
        """The plain size of the held rows' compressed fields, divided by their size in the log."""
        blocks = self.region("log_blocks", "uint64").reshape(-1, words.BLOCK_BYTES // 8)
        least = (self.cache.geometry if self.cache else self.geometry).least_log_blocks
        opened = self._segment.words(self.regions["control"])[words.OPEN_LOG_BLOCKS]
        blocks = blocks[: max(least, opened)]  # the other headers may have no memory
        owners, lanes = blocks[:, words.UNIT_OWNER].copy(), self.lanes()
        floors = np.array([max(lane.oldest, lane.cache_floor) for lane in lanes], np.uint64)
        positions = (owners & np.uint64(words.OWNER_PRESENT - 1)) >> np.uint64(
            words.OWNER_LANE_BITS
        )
        of_lane = (owners % np.uint64(1 << words.OWNER_LANE_BITS)).astype(np.int64)
        in_use = (owners >= words.OWNER_PRESENT) & (positions >= floors.take(of_lane, mode="clip"))
        stored = int(blocks[in_use, words.LOG_BLOCK_USED].sum())
        size = sum(column.field.nbytes for column in self.form.compressed if column.in_row)
        rows = sum(lane.end for lane in lanes) - int(floors.sum())
        return size * rows / stored if stored and rows > 0 else 1.0

    def rows_with_memory(self) -> int:
        """Returns how many rows fit into the blocks that have memory now."""
        geometry = self.cache.geometry if self.cache else self.geometry
        return self.native.reserved()[1] * geometry.block_rows

    @property
    def most_rows(self) -> int:
        """The capacity. If none was given it is huge, or with a store what the plan chose."""
        return self.geometry.lane_rows if self.cache else usable_rows(self.spec)

    def lane(self, index: int) -> LaneState:
        return LaneState(*self.native.lane(index))

    def lanes(self) -> list[LaneState]:
        return [self.lane(index) for index in range(self.spec.writers)]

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
        self,
        ids: NDArray[np.int64],
        picked: bytes | None = None,
        deadline: Deadline = _NO_DEADLINE,
        threads: int = 1,
    ) -> Batch:
        """Copies those of the rows that can be sampled. Overwrites ``ids``."""
        while isinstance(result := self.native.fetch(ids, picked, threads, deadline.left), int):
            self.raise_if_broken(result)
            self.raise_if_expired(deadline)
        fields, found = result
        if found == len(ids):
            return Batch(fields, ids)
        if 2 * found < len(ids):
            # Most rows are gone. A slice would keep all the memory alive, and a copy would need
            # more for a moment, so read the remaining rows again.
            del fields, result
            return self.fetch(ids[:found].copy(), picked, deadline, threads)
        fields = nest((path, array[:found]) for path, array in leaves(fields))
        return Batch(fields, ids[:found])

    def region(self, name: str, dtype: str = "uint8") -> NDArray[Any]:
        """Views a region. Do not use it for rows, whose memory can be freed: use `RowRange`."""
        return self._segment.array(self.regions[name], dtype)

    def top_leaf(self) -> float:
        """The leaf that a row without a priority gets."""
        bits = self._segment.words(self.regions["control"])[words.TOP_LEAF] & 0xFFFFFFFF
        return float(np.uint32(bits).view(np.float32)) or 1.0

    def raise_if_expired(self, deadline: Deadline) -> None:
        """Raises `Timeout` if a read that concurrent updates keep spoiling has run out of time."""
        if deadline.expired:
            raise Timeout(f"waited {deadline.timeout:g} s on {self._key!r}: {CONTENDED_REASON}")

    def raise_if_broken(self, outcome: int) -> None:
        """Raises if the native code has reported an error that waiting cannot fix."""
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
