"""How a replay buffer's rows are divided into blocks. A fixed lane is one block of its own."""

from __future__ import annotations

import math
from typing import NamedTuple

from shmbuf.format.rows import RowFormat, round_up
from shmbuf.format.words import BLOCK_BYTES, LOG_ALIGNMENT
from shmbuf.spec.specs import ReplaySpec, is_elastic, lane_rows, least_rows, usable_rows

_FINALS_FLOOR_BYTES = 1 << 20
_MOST_FINALS = (1 << 32) - 1  # a row names its final in 32 bits
# A writer leaves at most two blocks part empty, and the capacity a remainder: 2% in all.
_BLOCKS_PER_WRITER = 100
_SMALL_TABLES_BYTES = 4 << 20
_SIZES_TRIED = 2000
_FEW_LOG_BLOCKS = 1 << 14
_WORTHWHILE_BLOCK_BYTES = 64 << 10
TABLE_ENTRY_BYTES = 4
MOST_ROOM_BYTES = 1 << 42  # that an elastic buffer maps for its rows, where no limit is known


class Geometry(NamedTuple):
    """Format 2 stores these, so a later release may choose others for the same spec."""

    block_rows: int
    blocks: int
    finals: int  # the final observations that the whole buffer has room for
    # An elastic buffer always has memory for some of its blocks, and keeps its finals in a log.
    least_blocks: int = 0
    log_block_bytes: int = 0
    log_blocks: int = 0
    least_log_blocks: int = 0

    @property
    def rows(self) -> int:
        return self.block_rows * self.blocks

    @property
    def table_entries(self) -> int:
        """Of a pooled lane's table: a power of two, with room for every block."""
        return 1 << (self.blocks - 1).bit_length()


def geometry_of(spec: ReplaySpec, form: RowFormat, room_bytes: int = MOST_ROOM_BYTES) -> Geometry:
    """``room_bytes`` is more than an elastic buffer could ever get on this machine."""
    if is_elastic(spec):
        return _elastic(spec, form, min(room_bytes, int(spec.max_bytes or room_bytes)))
    if not spec.pooled:
        rows = lane_rows(spec)
        return Geometry(rows, spec.writers, spec.writers * _finals(spec, form, rows, 1))
    block_rows, blocks = _pool_blocks(spec, form, usable_rows(spec) // spec.envs_per_writer)
    return Geometry(block_rows, blocks, _finals(spec, form, block_rows * blocks, spec.writers))


def is_possible(geometry: Geometry, spec: ReplaySpec, form: RowFormat) -> bool:
    """Whether a stored geometry can serve the spec."""
    if not spec.pooled:
        return geometry == geometry_of(spec, form)
    elastic, once = is_elastic(spec), bool(form.final_bytes)

    def suits(count: int, is_used: bool, most: int) -> bool:
        return spec.writers <= count <= most if is_used else count == 0

    return (
        geometry.block_rows > 0
        and geometry.block_rows % spec.envs_per_writer == 0
        and suits(geometry.blocks, True, _MOST_FINALS)
        and suits(geometry.finals, once and not elastic, _MOST_FINALS)
        and suits(geometry.least_blocks, elastic, geometry.blocks)
        and suits(geometry.log_blocks, once and elastic, _MOST_FINALS)
        and suits(geometry.least_log_blocks, once and elastic, geometry.log_blocks)
        and geometry.log_block_bytes % LOG_ALIGNMENT == 0
        and geometry.log_block_bytes >= form.final_bytes * elastic
    )


def _elastic(spec: ReplaySpec, form: RowFormat, room_bytes: int) -> Geometry:
    envs, writers = spec.envs_per_writer, spec.writers
    least_steps, step_bytes = -(-least_rows(spec) // envs), envs * (form.row_bytes + 2)
    steps = min(usable_rows(spec) // envs, max(room_bytes // step_bytes, 2 * least_steps))
    # The minimum has spare blocks for the writers, and tables for the most. This size makes the
    # sum of the two least.
    spares = 2 * writers - 1
    per_block = BLOCK_BYTES * (1 + bool(form.final_bytes)) + 2 * TABLE_ENTRY_BYTES * writers
    balanced = max(1, math.isqrt(steps * per_block // ((spares + 1) * step_bytes)))
    block_rows, blocks = _pool_blocks(spec, form, steps)
    if block_rows > balanced * envs:
        # Blocks of less than this are not worth the system calls that reserve them.
        most = min(block_rows // envs, max(balanced, _WORTHWHILE_BLOCK_BYTES // step_bytes))
        block_steps = _best_divisor(steps, most)
        block_rows, blocks = block_steps * envs, steps // block_steps
    least = -(-least_steps * envs // block_rows) + (spares if block_rows > envs else writers)
    geometry = Geometry(block_rows, blocks, 0, min(least, blocks))
    if not form.final_bytes:
        return geometry
    final_bytes = round_up(form.final_bytes, LOG_ALIGNMENT)
    together = max(1, block_rows * form.row_bytes // (4 * final_bytes))
    least_finals = _finals(spec, form, geometry.least_blocks * block_rows, writers)
    least_log = -(-least_finals // together) + writers
    most_finals = min(
        geometry.rows, room_bytes // final_bytes, together * max(blocks, _FEW_LOG_BLOCKS)
    )
    return geometry._replace(
        log_block_bytes=together * final_bytes,
        log_blocks=max(least_log, -(-most_finals // together) + writers),
        least_log_blocks=least_log,
    )


def _pool_blocks(spec: ReplaySpec, form: RowFormat, steps: int) -> tuple[int, int]:
    """A pool's rows in a block, and its blocks."""
    envs, writers = spec.envs_per_writer, spec.writers
    small = max(1, steps // (_BLOCKS_PER_WRITER * (writers + 1)))
    # Every lane's table can name every block, so with hundreds of writers small blocks cost more
    # than they save. Larger ones are then made up for with a spare for each writer.
    balanced = math.isqrt(TABLE_ENTRY_BYTES * steps // (envs * form.row_bytes))
    if balanced > small and writers * TABLE_ENTRY_BYTES * steps // small > _SMALL_TABLES_BYTES:
        return balanced * envs, -(-steps // balanced) + writers
    block_steps = _best_divisor(steps, small)
    return block_steps * envs, steps // block_steps


def _best_divisor(steps: int, most: int) -> int:
    """A size near ``most`` that leaves the least remainder, so that one writer can fill all."""
    sizes = range(most, max((most - 1) // 2, most - _SIZES_TRIED), -1)
    return min(sizes, key=lambda size: steps % size)


def _finals(spec: ReplaySpec, form: RowFormat, rows: int, writers: int) -> int:
    """The room for finals that goes with that many rows, from that many writers."""
    if not (form.final_bytes and spec.episodes):
        return 0
    envs = writers * spec.envs_per_writer
    expected = rows // spec.episodes.mean_length + envs
    floor = max(4 * envs, _FINALS_FLOOR_BYTES // form.final_bytes)
    return min(rows, max(expected, floor), _MOST_FINALS)
