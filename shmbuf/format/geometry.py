"""How a replay buffer's rows are divided into blocks. A fixed lane is one block of its own."""

from __future__ import annotations

from typing import NamedTuple

from shmbuf.format.rows import RowFormat
from shmbuf.spec.specs import ReplaySpec, lane_rows

_FINALS_FLOOR_BYTES = 1 << 20
_MOST_FINALS = (1 << 32) - 1  # a row names its final in 32 bits


class Geometry(NamedTuple):
    """Format 2 stores these, so a later release may choose others for the same spec."""

    block_rows: int
    blocks: int
    finals: int  # the final observations that the whole buffer has room for

    @property
    def rows(self) -> int:
        return self.block_rows * self.blocks


def geometry_of(spec: ReplaySpec, form: RowFormat) -> Geometry:
    rows = lane_rows(spec)
    return Geometry(rows, spec.writers, spec.writers * _finals(spec, form, rows, 1))


def is_possible(geometry: Geometry, spec: ReplaySpec, form: RowFormat) -> bool:
    """Whether a stored geometry can serve the spec."""
    return geometry == geometry_of(spec, form)


def _finals(spec: ReplaySpec, form: RowFormat, rows: int, writers: int) -> int:
    """The room for finals that goes with that many rows, from that many writers."""
    if not (form.final_bytes and spec.episodes):
        return 0
    envs = writers * spec.envs_per_writer
    expected = rows // spec.episodes.mean_length + envs
    floor = max(4 * envs, _FINALS_FLOOR_BYTES // form.final_bytes)
    return min(rows, max(expected, floor), _MOST_FINALS)
