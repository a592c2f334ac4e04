"""How a replay buffer's rows are divided into blocks. A fixed lane is one block of its own."""

from __future__ import annotations

import math
from typing import NamedTuple

from shmbuf.format.rows import RowFormat, entry_bytes, round_up, worst_log_bytes
from shmbuf.format.words import BLOCK_BYTES, LOG_ALIGNMENT
from shmbuf.spec.specs import ReplaySpec, is_elastic, lane_rows, least_rows, usable_rows

_FINALS_FLOOR_BYTES = 1 << 20
_MOST_FINALS = (1 << 32) - 1  # a row names its final in 32 bits
# A writer leaves at most two blocks part empty, and the capacity a remainder: 2% in all.
_BLOCKS_PER_WRITER = 100
_SMALL_TABLES_BYTES = 4 << 20
_SIZES_TRIED = 2000
_FEW_LOG_BLOCKS, _MOST_LOG_BLOCKS = 1 << 14, 1 << 16
_COMPRESSED_BLOCK_BYTES = 1 << 19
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
    has_log = elastic and (once or bool(form.compressed))

    def suits(count: int, is_used: bool, most: int) -> bool:
        return spec.writers <= count <= most if is_used else count == 0

    return (
        geometry.block_rows > 0
        and geometry.block_rows % spec.envs_per_writer == 0
        and suits(geometry.blocks, True, _MOST_FINALS)
        and suits(geometry.finals, once and not elastic, _MOST_FINALS)
        and suits(geometry.least_blocks, elastic, geometry.blocks)
        and suits(geometry.log_blocks, has_log, _MOST_FINALS)
        and suits(geometry.least_log_blocks, has_log, geometry.log_blocks)
        and geometry.log_block_bytes % LOG_ALIGNMENT == 0
        and _least_log_block(form) * has_log <= geometry.log_block_bytes < 1 << 32
    )


def _least_log_block(form: RowFormat) -> int:
    """Room for a final, and for a value with its key."""
    return max(form.final_bytes, *(2 * entry_bytes(c.field.nbytes) for c in form.compressed), 0)


def _with_compressed_log(
    geometry: Geometry, spec: ReplaySpec, form: RowFormat, room_bytes: int
) -> Geometry:
    """The minimum has room for its rows as if none of their values shrank."""
    (row, final), writers, envs = worst_log_bytes(form), spec.writers, spec.envs_per_writer
    # Each block repeats every env's keys, and wastes what the next value does not fit into.
    steps = min(
        max(_COMPRESSED_BLOCK_BYTES // (envs * row), 4), 64, max(2, geometry.rows // (100 * envs))
    )
    most = min(room_bytes, geometry.rows * (row + final))
    steps = max(steps, min(most // (_MOST_LOG_BLOCKS * envs * row), 1024))
    block_bytes = steps * envs * (row + round_up(form.final_bytes, LOG_ALIGNMENT))
    block_bytes = max(block_bytes, round_up(_least_log_block(form), LOG_ALIGNMENT))
    largest = max(entry_bytes(column.field.nbytes) for column in form.compressed)
    rows = least_rows(spec)
    finals = min(rows, rows // spec.episodes.mean_length + writers * envs) if spec.episodes else 0
    filled = block_bytes - largest + LOG_ALIGNMENT
    least = -(-(rows * row + finals * final) // filled) + 2 * writers
    return geometry._replace(
        log_block_bytes=block_bytes,
        log_blocks=max(least, -(-most // filled) + 2 * writers),
        least_log_blocks=least,
    )


def _elastic(spec: ReplaySpec, form: RowFormat, room_bytes: int) -> Geometry:
    envs, writers = spec.envs_per_writer, spec.writers
    least_steps, step_bytes = -(-least_rows(spec) // envs), envs * (form.row_bytes + 2)
    # No value shrinks to less than its head, nor by much more than LZ4's limit of 255 times.
    logged = envs * sum(entry_bytes(c.field.nbytes // 256) for c in form.compressed if c.in_row)
    steps = min(
        usable_rows(spec) // envs, max(room_bytes // (step_bytes + logged), 2 * least_steps)
    )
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
    if form.compressed:
        return _with_compressed_log(geometry, spec, form, room_bytes)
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
