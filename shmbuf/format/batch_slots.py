"""The layout of a double buffer."""

from __future__ import annotations

from typing import NamedTuple, cast

from shmbuf.format.regions import Needs, Region, place
from shmbuf.format.rows import RowFormat, pack, row_format
from shmbuf.spec.specs import BatchSpec, ReplaySpec, Specs, shares_of


class BatchFormat(NamedTuple):
    """One slot of a double buffer: packed steps, then what a sample has besides its fields."""

    rows: int
    steps_per_row: int
    offsets: dict[int, int]
    step_bytes: int
    regions: dict[str, Region]
    slot_bytes: int


def batches_needs(spec: BatchSpec, specs: Specs) -> Needs:
    replay = cast(ReplaySpec, specs[next(iter(shares_of(spec)))])
    rows = row_format(replay.fields, replay.episodes)
    slot = batch_format(spec, rows)
    step_payload = sum(column.sampled.nbytes for column in rows.columns)
    payload = 2 * slot.rows * slot.steps_per_row * step_payload
    sizes = {"readers": 8, "slots": 2 * slot.slot_bytes}
    return Needs(sizes, payload, (2, "slots"), private_bytes=16 * slot.rows)


def batch_format(spec: BatchSpec, form: RowFormat) -> BatchFormat:
    rows = spec.batch_size * spec.updates_per_step
    steps = spec.burn_in + spec.length if spec.length else 1
    offsets, step_bytes = pack(dict(enumerate(column.sampled for column in form.columns)))
    regions, slot_bytes = place(
        {
            "steps": rows * steps * step_bytes,
            "ids": 8 * rows,
            "weights": 4 * rows,
            "discounts": 4 * rows,
            "mask": rows * steps if spec.length else 0,
        }
    )
    return BatchFormat(rows, steps, offsets, step_bytes, regions, slot_bytes)
