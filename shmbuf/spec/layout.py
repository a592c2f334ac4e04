"""The byte layout of an arena: one function gives both the estimate and the offsets.

Any change here changes the file format, and needs a new version in segment/header.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

from shmbuf.errors import SchemaError
from shmbuf.spec.arguments import MAX_BYTES
from shmbuf.spec.codec import encode_specs
from shmbuf.spec.fields import Fields, leaves
from shmbuf.spec.rows import RowFormat, pack, round_up, row_format
from shmbuf.spec.specs import (
    MAX_PEERS,
    BatchSpec,
    ReplaySpec,
    RingSpec,
    Spec,
    Specs,
    WeightsSpec,
    checked_specs,
    field_bytes,
    lane_rows,
)

HEADER_BYTES = 64
FILE_ALIGNMENT = 4096
REGION_ALIGNMENT = 256  # what DLPack asks of a tensor
CACHE_LINE = 64

CONTROL_BYTES = 512
LANE_BYTES = 256
SLOT_STATE_BYTES = 128
PEER_BYTES = 256
FINDINGS_KEPT = 1024
NOTE_BYTES = 16384
TREE_FAN_OUT = 16

_ROSTER_BYTES = 8 * MAX_PEERS
_FINALS_FLOOR_BYTES = 1 << 20


class Region(NamedTuple):
    offset: int
    size: int


@dataclass(frozen=True)
class BufferLayout:
    spec: Spec
    index: int
    regions: Mapping[str, Region]
    payload_bytes: int  # the fields' data alone
    segment_bytes: int  # with its counters, flags, tree and padding
    private_bytes: int  # heap that each process using it holds besides


@dataclass(frozen=True)
class Layout:
    specs: Specs
    description: bytes
    regions: Mapping[str, Region]
    buffers: Mapping[str, BufferLayout]
    segment_bytes: int

    @property
    def payload_bytes(self) -> int:
        return sum(buffer.payload_bytes for buffer in self.buffers.values())


class BatchFormat(NamedTuple):
    """One slot of a double buffer: packed steps, then what a sample has besides its fields."""

    rows: int
    steps_per_row: int
    offsets: dict[int, int]
    step_bytes: int
    regions: dict[str, Region]
    slot_bytes: int


class _Needs(NamedTuple):
    sizes: dict[str, int]
    payload_bytes: int
    private_bytes: int = 0


def layout_of(specs: Specs, description: bytes | None = None) -> Layout:
    """An attacher passes the ``description`` that it read, as another release may word it."""
    specs = checked_specs(specs)
    description = description or encode_specs(specs)
    regions, end = _place(
        {
            "header": HEADER_BYTES + len(description),
            "control": CONTROL_BYTES,
            "peers": PEER_BYTES * MAX_PEERS,
            "findings": CACHE_LINE * (FINDINGS_KEPT + 3),
            "guard_note": NOTE_BYTES,
            "dump_note": NOTE_BYTES,
        }
    )
    buffers = {}
    for index, (key, spec) in enumerate(specs.items()):
        needs, start = _needs(spec, specs), end
        placed, end = _place({"control": CONTROL_BYTES, **needs.sizes}, start)
        buffers[key] = BufferLayout(
            spec, index, placed, needs.payload_bytes, end - start, needs.private_bytes
        )
    if end > MAX_BYTES:
        raise SchemaError(f"the buffers take {end:,} bytes, more than any machine can map")
    return Layout(specs, description, regions, buffers, round_up(end, FILE_ALIGNMENT))


def _place(sizes: Mapping[str, int], start: int = 0) -> tuple[dict[str, Region], int]:
    regions = {}
    for name, size in sizes.items():
        regions[name] = Region(start, size)
        start = round_up(start + size, REGION_ALIGNMENT)
    return regions, start


def _needs(spec: Spec, specs: Specs) -> _Needs:
    match spec:
        case ReplaySpec():
            return _replay_needs(spec)
        case BatchSpec():
            replay = cast(ReplaySpec, specs[spec.replay])
            rows = row_format(replay.fields, replay.episodes)
            slot = batch_format(spec, rows)
            step_payload = sum(column.sampled.nbytes for column in rows.columns)
            payload = 2 * slot.rows * slot.steps_per_row * step_payload
            return _Needs({"readers": 8, "slots": 2 * slot.slot_bytes}, payload, 16 * slot.rows)
        case RingSpec():
            sizes = {
                "writers": _ROSTER_BYTES,
                "readers": _ROSTER_BYTES,
                "states": SLOT_STATE_BYTES * spec.slots,
                "slots": slot_format(spec.fields)[1] * spec.slots,
            }
            return _Needs(sizes, field_bytes(spec.fields) * spec.slots)
        case WeightsSpec():
            copy_bytes = slot_format(spec.fields)[1]
            sizes = {"writers": _ROSTER_BYTES, "readers": _ROSTER_BYTES, "slots": 2 * copy_bytes}
            return _Needs(sizes, 2 * field_bytes(spec.fields), private_bytes=copy_bytes)


def _replay_needs(spec: ReplaySpec) -> _Needs:
    form = row_format(spec.fields, spec.episodes)
    rows = lane_rows(spec) * spec.writers
    finals = lane_finals(spec, form) * spec.writers
    sizes = {
        "writers": 8 * spec.writers,
        "readers": _ROSTER_BYTES,
        "lanes": LANE_BYTES * spec.writers,
        "flags": rows,
        "verdicts": rows,
        "first_priorities": 4 * rows if spec.priority else 0,
        "tree": 4 * _tree_nodes(rows) if spec.priority else 0,
        "final_slots": 4 * rows if finals else 0,
        "final_owners": 8 * finals,
        "finals": form.final_bytes * finals,
        "rows": form.row_bytes * rows,
    }
    payload = rows * sum(column.field.nbytes for column in form.columns if column.in_row)
    return _Needs(sizes, payload, private_bytes=spec.envs_per_writer * form.final_bytes)


def lane_finals(spec: ReplaySpec, form: RowFormat) -> int:
    """How many episodes' final observations a lane of a store-once buffer has room for."""
    if not (form.final_bytes and spec.episodes):
        return 0
    rows = lane_rows(spec)
    expected = rows // spec.episodes.mean_length + spec.envs_per_writer
    floor = max(4 * spec.envs_per_writer, _FINALS_FLOOR_BYTES // form.final_bytes)
    return min(rows, max(expected, floor), (1 << 32) - 1)


def _tree_nodes(rows: int) -> int:
    """The leaves and every level of sums above them, each level padded to whole groups."""
    level = round_up(rows, TREE_FAN_OUT)
    return level if level == TREE_FAN_OUT else level + _tree_nodes(level // TREE_FAN_OUT)


def slot_format(fields: Fields) -> tuple[list[int], int]:
    """Each field's offset in a ring's slot or a copy of the weights, and the size of that."""
    offsets, end = [], 0
    for _, field in leaves(fields):
        offsets.append(end)
        end = round_up(end + field.nbytes, CACHE_LINE)
    return offsets, round_up(end, REGION_ALIGNMENT)


def batch_format(spec: BatchSpec, form: RowFormat) -> BatchFormat:
    rows = spec.batch_size * spec.updates_per_step
    steps = spec.burn_in + spec.length if spec.length else 1
    offsets, step_bytes = pack(dict(enumerate(column.sampled for column in form.columns)))
    regions, slot_bytes = _place(
        {
            "steps": rows * steps * step_bytes,
            "ids": 8 * rows,
            "weights": 4 * rows,
            "discounts": 4 * rows,
            "mask": rows * steps if spec.length else 0,
        }
    )
    return BatchFormat(rows, steps, offsets, step_bytes, regions, slot_bytes)
