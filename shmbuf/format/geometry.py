"""How a replay buffer's rows are divided into blocks. A fixed lane is one block of its own."""

from __future__ import annotations

import math
from typing import NamedTuple

from shmbuf.format.rows import RowFormat
from shmbuf.spec.specs import ReplaySpec, lane_rows, usable_rows

_FINALS_FLOOR_BYTES = 1 << 20
_MOST_FINALS = (1 << 32) - 1  # a row names its final in 32 bits
# A writer leaves at most two blocks part empty, and the capacity a remainder: 2% in all.
_BLOCKS_PER_WRITER = 100
_SMALL_TABLES_BYTES = 4 << 20
_SIZES_TRIED = 2000
TABLE_ENTRY_BYTES = 4


class Geometry(NamedTuple):
    """Format 2 stores these, so a later release may choose others for the same spec."""

    block_rows: int
    blocks: int
    finals: int  # the final observations that the whole buffer has room for

    @property
    def rows(self) -> int:
        return self.block_rows * self.blocks

    @property
    def table_entries(self) -> int:
        """Of a pooled lane's table: a power of two, with room for every block."""
        return 1 << (self.blocks - 1).bit_length()


def geometry_of(spec: ReplaySpec, form: RowFormat) -> Geometry:
    if not spec.pooled:
        rows = lane_rows(spec)
        return Geometry(rows, spec.writers, spec.writers * _finals(spec, form, rows, 1))
    block_rows, blocks = _pool_blocks(spec, form)
    return Geometry(block_rows, blocks, _finals(spec, form, block_rows * blocks, spec.writers))


def is_possible(geometry: Geometry, spec: ReplaySpec, form: RowFormat) -> bool:
    """Whether a stored geometry can serve the spec."""
    if not spec.pooled:
        return geometry == geometry_of(spec, form)
    least_finals, most_finals = (spec.writers, _MOST_FINALS) if form.final_bytes else (0, 0)
    return (
        geometry.block_rows > 0
        and geometry.block_rows % spec.envs_per_writer == 0
        and spec.writers <= geometry.blocks < 1 << 32
        and least_finals <= geometry.finals <= most_finals
    )


def _pool_blocks(spec: ReplaySpec, form: RowFormat) -> tuple[int, int]:
    """A pool's rows in a block, and its blocks."""
    envs, writers = spec.envs_per_writer, spec.writers
    steps = usable_rows(spec) // envs
    small = max(1, steps // (_BLOCKS_PER_WRITER * (writers + 1)))
    # Every lane's table can name every block, so with hundreds of writers small blocks cost more
    # than they save. Larger ones are then made up for with a spare for each writer.
    balanced = math.isqrt(TABLE_ENTRY_BYTES * steps // (envs * form.row_bytes))
    if balanced > small and writers * TABLE_ENTRY_BYTES * steps // small > _SMALL_TABLES_BYTES:
        return balanced * envs, -(-steps // balanced) + writers
    # A size that divides the capacity lets one writer fill all of it.
    sizes = range(small, max((small - 1) // 2, small - _SIZES_TRIED), -1)
    block_steps = min(sizes, key=lambda size: steps % size)
    return block_steps * envs, steps // block_steps


def _finals(spec: ReplaySpec, form: RowFormat, rows: int, writers: int) -> int:
    """The room for finals that goes with that many rows, from that many writers."""
    if not (form.final_bytes and spec.episodes):
        return 0
    envs = writers * spec.envs_per_writer
    expected = rows // spec.episodes.mean_length + envs
    floor = max(4 * envs, _FINALS_FLOOR_BYTES // form.final_bytes)
    return min(rows, max(expected, floor), _MOST_FINALS)
