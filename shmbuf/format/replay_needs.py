"""The sizes of a replay buffer's regions, and the private memory that using it takes."""

from __future__ import annotations

from shmbuf.format.geometry import (
    Cache,
    Geometry,
    geometry_of,
    tables_bytes,
    tree_levels,
)
from shmbuf.format.regions import (
    CACHE_LINE,
    ROLE_TABLE_BYTES,
    Needs,
)
from shmbuf.format.rows import RowFormat, round_up, row_format, worst_log_bytes
from shmbuf.format.updates import samplers_of, update_sizes
from shmbuf.format.words import (
    BLOCK_BYTES,
    LANE_BYTES,
    PENDING_HEAD_BYTES,
)
from shmbuf.spec.specs import (
    ReplaySpec,
    Specs,
    is_elastic,
    least_rows,
    usable_rows,
)

_ROWS_RECORD_BYTES = 4 << 20
_ROW_EXTRA_BYTES = 32  # a saved row's flags and priorities, and the indices that saving works with
_CELLS_PER_MARK = 16  # in the region "changed"


def replay_needs(
    spec: ReplaySpec, specs: Specs, geometry: Geometry | None = None, cache: Cache | None = None
) -> Needs:
    form = row_format(spec.fields, spec.episodes)
    geometry = geometry or geometry_of(spec, form)
    in_memory = cache.geometry if cache else geometry
    rows, once = geometry.rows, bool(form.final_bytes)
    pending = PENDING_HEAD_BYTES + round_up(spec.envs_per_writer * form.pending_bytes, CACHE_LINE)
    sizes = {
        "writers": 8 * spec.writers,
        "readers": ROLE_TABLE_BYTES,
        "lanes": LANE_BYTES * spec.writers,
        "pending": 2 * pending * spec.writers * once,
        "blocks": BLOCK_BYTES * geometry.blocks,
        "tables": tables_bytes(spec, geometry),
        "reserved_blocks": round_up(geometry.blocks, 64) // 8,
        "reserved_log_blocks": round_up(in_memory.log_blocks, 64) // 8,
        "log_blocks": BLOCK_BYTES * in_memory.log_blocks,
        **(_store_sizes(spec, form, rows, in_memory) if cache else {}),
        "flags": rows,
        "verdicts": rows,
        "first_priorities": 4 * rows if spec.priority else 0,
        "tree": 4 * sum(tree_levels(rows)) * samplers_of(spec),
        "final_offsets": 8 * in_memory.rows * once,
        "log": in_memory.log_block_bytes * in_memory.log_blocks,
        **update_sizes(spec, form, rows),
        "rows": form.row_bytes * in_memory.rows,
    }
    least = least_rows(spec)
    if cache:
        rows = least = min(geometry.lane_rows, in_memory.least_blocks * in_memory.block_rows)
    elif not is_elastic(spec):
        rows = usable_rows(spec)
    else:
        rows = least if form.compressed else geometry.least_blocks * geometry.block_rows
    payload = sum(
        column.field.nbytes * (least if column.compressed else rows)
        for column in form.columns
        if column.in_row
    )
    saved = min(geometry.lane_rows, saved_together(spec, form))
    return Needs(
        sizes,
        payload,
        (rows, "rows"),
        spec.writers,
        private_bytes=_writers_heap(spec, form),
        private_to="writers",
        record_bytes=saved * _saving_bytes_per_row(form),
        geometry=geometry,
        learners=max(1, samplers_of(spec)),
        cache=cache,
    )


def _store_sizes(spec: ReplaySpec, form: RowFormat, rows: int, cache: Geometry) -> dict[str, int]:
    """The regions that only a buffer with a store has. Its index has room for ``rows``."""
    return {
        "cache_blocks": BLOCK_BYTES * cache.blocks,
        "cache_tables": tables_bytes(spec, cache),
        "reserved_cache_blocks": round_up(cache.blocks, 64) // 8,
        "changed": -(-rows // _CELLS_PER_MARK),
        "changed_updates": rows * any(column.field.mutable for column in form.columns),
        "locations": 8 * rows,
    }


def _writers_heap(spec: ReplaySpec, form: RowFormat) -> int:
    """Returns the private memory of one writer.

    That is its last step's next observations and, with compression, each env's keys and some
    scratch.
    """
    expected = sum(
        column.field.nbytes for column in form.columns if column.compared and column.in_row
    )
    sizes = [column.field.nbytes for column in form.compressed if column.in_row]
    scratch = 5 * max(sizes, default=0)  # with a sampler's
    return spec.envs_per_writer * (expected + 3 * sum(sizes)) + scratch


def saved_together(spec: ReplaySpec, form: RowFormat) -> int:
    """The most rows in one record of a snapshot."""
    step_bytes = (
        form.row_bytes + form.final_bytes + _ROW_EXTRA_BYTES + worst_log_bytes(form)[0]
    ) * spec.envs_per_writer
    return max(1, _ROWS_RECORD_BYTES // step_bytes) * spec.envs_per_writer


def _saving_bytes_per_row(form: RowFormat) -> int:
    logged = worst_log_bytes(form)[0] + 4 * _ROW_EXTRA_BYTES * len(form.compressed)
    return (
        logged
        + form.row_bytes
        + form.final_bytes
        + _ROW_EXTRA_BYTES * (3 if form.final_bytes else 1)
    )
