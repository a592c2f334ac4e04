"""A replay buffer's rows in shared memory: where they lie, their ids, and how they are read.

A row's position counts the rows that its lane has ever had. Nothing outside this module and the
native `locate` knows where a position lies, or how an id is made from one.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.checks import Placed, checklist
from shmbuf.errors import CorruptSegment
from shmbuf.segment.mapped import Segment
from shmbuf.spec.fields import FLOAT_DTYPES, Field, Fields, is_scanned, leaves, nest, storage_dtype
from shmbuf.spec.layout import BufferLayout, lane_finals
from shmbuf.spec.rows import Column, Role, RowFormat, row_format
from shmbuf.spec.specs import ReplaySpec, lane_rows

if TYPE_CHECKING:
    from numpy.typing import NDArray


class LaneState(NamedTuple):
    """A lane's counters. Rows from ``oldest`` on that were copied before reading them are whole."""

    oldest: int
    end: int
    invalid_ever: int
    vouched: int
    synced: int
    invalid_held: int
    evicted_early: int  # rows that it would hold, had their finals' room not been reused
    breaks: int


def _nesting(key: str, fields: Field | Fields) -> Iterator[tuple[str, int]]:
    """Each key with its number of members. Interned, a key is found by identity in most dicts."""
    members = {} if isinstance(fields, Field) else fields
    yield sys.intern(key), len(members)
    for name, member in members.items():
        yield from _nesting(name, member)


def _stricter_than_source(form: RowFormat, column: Column) -> bool:
    """Whether a value that passes as an observation may fail as this next observation."""
    source = form.columns[column.source].field
    return is_scanned(column.field) and column.field != source


def _checklists(form: RowFormat) -> dict[str, Any]:
    """The checks of a row, of a final, and of next observations that the following row lends."""
    own = [(c, Placed(n, c.field, c.offset)) for n, c in enumerate(form.columns)]
    lent = [
        (c, placed._replace(offset=form.columns[c.source].offset))
        for c, placed in own
        if c.role == Role.NEXT
    ]
    stricter = [(c, placed) for c, placed in lent if _stricter_than_source(form, c)]
    # A row's observation is also a frame of its next stack, and must pass as that too.
    in_row = [p for c, p in own if c.in_row] + [p for c, p in stricter if c.stack > 1]
    return {
        "row_checks": checklist(in_row),
        "final_checks": checklist(placed for c, placed in own if not c.in_row),
        "borrowed_checks": checklist(placed for c, placed in lent if not c.in_row),
        "borrowed_checks_differ": any(not c.in_row for c, _ in stricter),
    }


class ReplayStorage:
    """One process's view of a replay buffer's lanes."""

    def __init__(self, segment: Segment, key: str, layout: BufferLayout, spec: ReplaySpec) -> None:
        self._segment, self._key, self._regions = segment, key, layout.regions
        self.spec = spec
        self.envs = spec.envs_per_writer
        self.form = form = row_format(spec.fields, spec.episodes)
        self.lane_rows = lane_rows(spec)
        self.lane_finals = lane_finals(spec, form)
        self.checks = _checklists(form)
        self.native = _native.Store(
            segment.mapping,
            segment.native_regions(layout.regions),
            index=layout.index,
            lanes=spec.writers,
            capacity=self.lane_rows,
            envs=self.envs,
            final_capacity=self.lane_finals,
            row_bytes=form.row_bytes,
            final_bytes=form.final_bytes,
            columns=[
                (
                    *(storage_dtype(c.field), c.field.shape, storage_dtype(c.field).itemsize),
                    *(c.field.dtype in FLOAT_DTYPES, c.offset, c.in_row, c.role, c.source),
                    *(c.stack, c.field.check),
                )
                for c in form.columns
            ],
            nesting=tuple(_nesting("", spec.fields)),
            **self.checks,
            episodic=spec.episodes is not None,
            pad_with_zeros=spec.episodes is not None and spec.episodes.pad == "zero",
            priority=(spec.priority.alpha, spec.priority.epsilon) if spec.priority else None,
        )

    def lane(self, index: int) -> LaneState:
        return LaneState(*self.native.lane(index))

    def lanes(self) -> list[LaneState]:
        return [self.lane(index) for index in range(self.spec.writers)]

    def ids(self, lane: int, start: int, stop: int) -> NDArray[np.int64]:
        """The ids of the lane's rows at those positions."""
        lanes = self.spec.writers
        return np.arange(start * lanes + lane, stop * lanes, lanes, dtype=np.int64)

    def episode_ids(self, first_id: int, steps: int) -> NDArray[np.int64]:
        stride = self.envs * self.spec.writers
        return np.arange(first_id, first_id + steps * stride, stride, dtype=np.int64)

    def positions(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return ids // self.spec.writers

    def fetch(self, ids: NDArray[np.int64]) -> Batch:
        """Copies those of the rows that can be sampled. It uses ``ids`` up."""
        if isinstance(result := self.native.fetch(ids), int):
            self.raise_if_broken(result)
            raise AssertionError(f"fetch gave outcome {result}")
        fields, found = result
        if found == len(ids):
            return Batch(fields, ids)
        # A view would keep the room of all that were asked for.
        kept = np.array if 2 * found < len(ids) else np.asarray
        return Batch(nest((p, kept(a[:found])) for p, a in leaves(fields)), kept(ids[:found]))

    def flags(self, lane: int, start: int, stop: int) -> NDArray[np.uint8]:
        """A copy of the rows' flags, which holds for those rows that are intact afterwards."""
        flags = self.region("flags")
        return np.concatenate([flags[:0], *(flags[at] for at in self.cells(lane, start, stop))])

    def cells(self, lane: int, start: int, stop: int) -> Iterator[slice]:
        """Where the rows lie in a region that has an item for each."""
        while start < stop:
            cell, _, ahead = self.native.locate(lane, start)
            count = min(ahead, stop - start)
            yield slice(cell, cell + count)
            start += count

    def region(self, name: str, dtype: str = "uint8") -> NDArray[Any]:
        return self._segment.array(self._regions[name], dtype)

    def raise_if_broken(self, outcome: int) -> None:
        """Raises for a native outcome that waiting cannot mend."""
        if outcome == _native.NO_MEMORY:
            raise MemoryError(f"no memory to work on {self._key!r}")
        if outcome == _native.CORRUPT:
            raise CorruptSegment(
                f"the counters of {self._key!r} make no sense: something other than shmbuf has "
                "written to the arena. Allocate it anew, or restore a snapshot"
            )
