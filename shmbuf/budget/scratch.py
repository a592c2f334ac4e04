"""The private memory that reading and writing a store's rows takes. See _native/disk/."""

from __future__ import annotations

from typing import cast

from shmbuf.format.rows import row_format, worst_log_bytes
from shmbuf.format.updates import samplers_of
from shmbuf.spec.specs import BatchSpec, ReplaySpec, Specs, shares_of

_PIECE_BYTES, _CHUNK_BYTES, _GROUP_BYTES = 256 << 10, 512 << 10, 1024
_KEYS_BYTES = 2 << 20  # of the rows of one piece, whose compressed values may each need a key
_SPARE_BYTES = 256 << 10  # room to grow into, and the tables for a piece's rows
_BYTES_PER_LOADED_ROW = 96
_EXTENT_ROWS = 1 << 18


def _largest_row(spec: ReplaySpec) -> int:
    """Returns the size of a row with its final observation, and a key for each compressed value."""
    form = row_format(spec.fields, spec.episodes)
    return form.row_bytes + sum(worst_log_bytes(form)) * (2 if form.compressed else 1)


def reading_bytes(spec: ReplaySpec, steps: int = 1, threads: int = 1) -> int:
    """The most that one call takes, which reads windows of that many steps from disk.

    ``steps`` is ``n_step``, or a sequence with its burn-in. The size of the batch plays no part.
    """
    form = row_format(spec.fields, spec.episodes)
    window = steps + max(1, *(column.stack for column in form.columns))
    each = _largest_row(spec) + 2 * _GROUP_BYTES + _BYTES_PER_LOADED_ROW
    keys = 2 * _KEYS_BYTES if form.compressed else 0  # a key comes with the rest of its group
    return threads * (_PIECE_BYTES + _SPARE_BYTES + keys + window * each)


def writing_bytes(spec: ReplaySpec) -> int:
    """The most that the flusher takes to encode that buffer's rows."""
    index_bytes = max(_EXTENT_ROWS, spec.envs_per_writer) * (14 if spec.priority else 6)
    return _CHUNK_BYTES + _SPARE_BYTES + _largest_row(spec) + index_bytes


def scratch_bytes(specs: Specs) -> int:
    """Adds up the scratch memory of the flushers, the samplers and the double buffers."""
    total = 0
    for spec in specs.values():
        if isinstance(spec, ReplaySpec):
            total += writing_bytes(spec) + reading_bytes(spec) * max(1, samplers_of(spec))
        elif isinstance(spec, BatchSpec):
            steps = spec.burn_in + spec.length if spec.length else spec.n_step
            sources = (cast(ReplaySpec, specs[key]) for key in shares_of(spec))
            total += max(reading_bytes(source, steps, spec.threads) for source in sources)
    return total
