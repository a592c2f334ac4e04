"""Counts how far a replay buffer falls short of its capacity, and says why."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers.replay.storage import LaneState, ReplayStorage
from shmbuf.format import words
from shmbuf.spec.specs import usable_rows
from shmbuf.support.disk_errors import disk_problem

# A loss is worth a warning once it passes one of these shares of the capacity. _LARGE is for losses
# that are normal in small amounts, such as invalid rows.
_MARKED, _LARGE = 0.1, 0.25
_FINALS_ADVICE = (
    "it dropped old rows early, since it could not get the memory for the final observations of "
    "episodes. Give the job more memory"
)


@dataclass(frozen=True, kw_only=True)
class LaneStats:
    """The counters of one lane of a replay buffer, from `BufferStats.lanes`.

    Attributes:
        capacity: The most rows that the lane can hold. That is the whole buffer's capacity, unless
            the buffer has ``pooled=False``.
        held: The valid rows that it holds now.
        written: The valid rows that were ever added to it.
        has_writer: Whether a live process holds the lane.
    """

    __module__ = "shmbuf"

    capacity: int
    held: int
    written: int
    has_writer: bool


def replay_stats(storage: ReplayStorage, writing: set[int]) -> dict[str, Any]:
    """A replay buffer's part of `BufferStats`. ``writing`` are the lanes with a live writer."""
    spec, states = storage.spec, storage.lanes()
    capacity = min(usable_rows(spec), storage.geometry.rows) if spec.capacity else _room(storage)
    lanes = tuple(
        LaneStats(
            capacity=min(capacity, storage.geometry.lane_rows),
            held=state.end - state.oldest - state.invalid_held,
            written=state.end - state.invalid_ever,
            has_writer=index in writing,
        )
        for index, state in enumerate(states)
    )
    return {
        "capacity": capacity,
        "held": sum(lane.held for lane in lanes),
        "written": sum(lane.written for lane in lanes),
        "guard_lag": sum(max(0, s.end - max(s.oldest, s.scanned_end)) for s in states),
        "lanes": lanes,
        "reserved_bytes": storage.native.reserved()[0],
        "evicted_early": _evicted_early(storage, states),
        "unsampleable": _unsampleable(storage, states),
        "breaks": sum(state.breaks for state in states),
    }


def disk_stats(storage: ReplayStorage, control: _native.Words) -> dict[str, Any]:
    """The part of `BufferStats` for a buffer with a store."""
    durable_ns, durable_rows = control[words.DISK_DURABLE_NS], control[words.DISK_DURABLE_ROWS]
    lanes = storage.lanes()
    lag = max(0, sum(lane.end for lane in lanes) - durable_rows)
    return {
        "rows_in_memory": sum(max(0, x.end - max(x.oldest, x.cache_floor)) for x in lanes),
        "rows_on_disk": sum(max(0, min(x.written, x.end) - x.oldest) for x in lanes),
        "disk_bytes": control[words.DISK_BYTES],
        "pinned_bytes": control[words.DISK_PINNED_BYTES],
        "disk_lag_rows": lag,
        "disk_lag_seconds": max(0, time.monotonic_ns() - durable_ns) / 1e9 if lag else 0.0,
        "disk_error": disk_problem(code) if (code := control[words.DISK_ERROR]) else "",
    }


def _room(storage: ReplayStorage) -> int:
    """The rows that it can hold with the memory that it has now."""
    if storage.cache:
        return storage.most_rows
    return min(storage.rows_with_memory(), usable_rows(storage.spec))


def _evicted_early(storage: ReplayStorage, lanes: Sequence[LaneState]) -> int:
    if not any(lane.evicted_early for lane in lanes):
        return 0
    due = min(sum(lane.end for lane in lanes), _room(storage))
    return max(0, due - sum(lane.end - lane.oldest for lane in lanes))


def _index_shortfall(storage: ReplayStorage) -> int:
    """The rows that a store's index lacks, if it began to reuse its blocks before it had all."""
    geometry = storage.geometry
    if (
        not storage.cache
        or storage.region("control", "uint64")[words.NEXT_BLOCK] <= geometry.blocks
    ):
        return 0
    reserved = np.count_nonzero(np.unpackbits(storage.region("reserved_blocks")))
    return (geometry.blocks - int(reserved)) * geometry.block_rows


def _unsampleable(storage: ReplayStorage, lanes: Sequence[LaneState]) -> int:
    """The invalid rows, and the most that can lack the frames of their stack or their successor."""
    older = max(max(column.stack for column in storage.form.columns) - 1, 0)
    newest = bool(storage.form.final_bytes)
    steps = sum(older * (lane.oldest > 0) + newest for lane in lanes if lane.end > lane.oldest)
    return sum(lane.invalid_held for lane in lanes) + storage.envs * steps


def _capacity_setting(storage: ReplayStorage) -> str:
    """The setting that makes sure of more rows."""
    can_grow = not storage.cache and storage.rows_with_memory() < storage.geometry.rows
    return "min_capacity" if can_grow else "capacity"


def shortfall_hint(storage: ReplayStorage) -> str:
    """Says why the buffer does not fill, to end a message. Empty if it only needs more time."""
    lanes, hints = storage.lanes(), [""]
    if not storage.spec.pooled and (idle := sum(not lane.end for lane in lanes)):
        hints.append(f"{idle} of its {len(lanes)} lanes have had no row")
    if invalid := sum(lane.invalid_held for lane in lanes if lane.oldest):
        more = _capacity_setting(storage)
        hints.append(f"{invalid:,} invalid rows take up room, so lower min_size or raise {more}")
    if any(lane.evicted_early for lane in lanes):
        hints.append(_FINALS_ADVICE)
    return "; ".join(hints)


def explain_losses(storage: ReplayStorage, lanes: Sequence[LaneState]) -> Iterator[tuple[str, str]]:
    """Yields a key for each cause of a large loss, and a sentence with its remedy."""
    capacity, added = _room(storage), sum(lane.end for lane in lanes)
    # A compressed buffer always runs out of log first, and `explain_ceiling` reports that.
    if (
        early := _evicted_early(storage, lanes)
    ) > _MARKED * capacity and not storage.form.compressed:
        yield "evicted_early", f"holds {early:,} rows fewer than it could: {_FINALS_ADVICE}"
    if _index_shortfall(storage) > _MARKED * capacity:
        held = sum(lane.end - lane.oldest for lane in lanes)
        yield (
            "index",
            f"drops its oldest rows to stay at about {held:,}, though its store has room for "
            f"{capacity:,}, since no memory is left for their index. Give the job more memory, or "
            "state a capacity, whose index is reserved at the start",
        )
    if (
        breaks := sum(lane.breaks for lane in lanes)
    ) > _LARGE * added and added >= 100 * storage.envs:
        yield (
            "breaks",
            f"has a break in time after {breaks / added:.0%} of its rows, as where an obs "
            "differs from the next_obs before it under a running normaliser. Each takes a final "
            "observation's room, and n-step returns, sequences and stacks stop at it. Add raw "
            "observations, or turn store_once and check_continuity off",
        )
    if added > capacity and (rows := _unsampleable(storage, lanes)) > _LARGE * capacity:
        yield (
            "unsampleable",
            f"cannot sample {rows:,} of its {capacity:,} rows, which are invalid, "
            "or lack the frames of their stack or their successor. Raise "
            f"{_capacity_setting(storage)} to make room",
        )


def explain_ceiling(
    storage: ReplayStorage, lanes: Sequence[LaneState], limit: str
) -> Iterator[tuple[str, str]]:
    """As `explain_losses`, for an elastic buffer that ``limit`` keeps from a stated capacity."""
    rows, capacity = storage.rows_with_memory(), storage.spec.capacity
    if storage.form.compressed:
        rows = sum(lane.end - lane.oldest for lane in lanes)
    full = sum(lane.end for lane in lanes) > rows and any(lane.oldest for lane in lanes)
    if (
        capacity
        and full
        and limit not in ("capacity", "max_bytes")
        and rows < (1 - _MARKED) * capacity
    ):
        why = (
            "no more could be mapped under the limits at allocate. To hold more, lift `ulimit -v` "
            "and `ulimit -f`, and allocate anew"
            if limit == "mapping"
            else f"it leaves the cushion free under the {limit} limit. To hold more, raise that "
            "limit or lower cushion="
        )
        yield "ceiling", f"has room for {rows:,} rows of its capacity of {capacity:,}, since {why}"
