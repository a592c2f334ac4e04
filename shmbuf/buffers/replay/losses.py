"""Counts how far a replay buffer falls short of its capacity, and says why."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmbuf.buffers.replay.storage import LaneState, ReplayStorage

# Shares of the capacity from which a loss is worth a warning. The second is for what a run brings
# about on purpose, or in the ordinary course of things.
_MARKED, _LARGE = 0.1, 0.25
_HISTORY_MARKS = 8


@dataclass(frozen=True, kw_only=True)
class LaneStats:
    """One lane of a replay buffer. ``held`` and ``written`` count valid rows.

    A pooled lane's ``capacity`` is the whole buffer's.
    """

    capacity: int
    held: int
    written: int
    has_writer: bool


class Losses(NamedTuple):
    """The counters of `BufferStats` that have these names."""

    unused: int
    outdated: int
    evicted_early: int
    unsampleable: int
    breaks: int


def replay_stats(storage: ReplayStorage, writing: set[int], outdated: int) -> dict[str, Any]:
    """A replay buffer's part of `BufferStats`. ``writing`` are the lanes with a live writer."""
    states = storage.lanes()
    lanes = tuple(
        LaneStats(
            capacity=storage.lane_rows,
            held=state.end - state.oldest - state.invalid_held,
            written=state.end - state.invalid_ever,
            has_writer=index in writing,
        )
        for index, state in enumerate(states)
    )
    return {
        "capacity": storage.geometry.rows,
        "held": sum(lane.held for lane in lanes),
        "written": sum(lane.written for lane in lanes),
        "guard_lag": sum(max(0, s.end - max(s.oldest, s.scanned_end)) for s in states),
        "lanes": lanes,
        **count_losses(storage, states, outdated)._asdict(),
    }


def count_losses(storage: ReplayStorage, lanes: Sequence[LaneState], outdated: int = 0) -> Losses:
    """``outdated`` is what an `AgeGauge` has found, which the lanes' counters alone cannot show."""
    evicted_early = sum(lane.evicted_early for lane in lanes)
    if storage.spec.pooled:
        due = min(
            sum(lane.end for lane in lanes), storage.rows_with_memory(), storage.spec.capacity
        )
        missing = max(0, due - sum(lane.end - lane.oldest for lane in lanes))
        unused, evicted_early = (0, missing) if evicted_early else (missing, 0)
    else:
        overwritten = sum(max(0, lane.end - storage.lane_rows) for lane in lanes)
        unused = min(overwritten, sum(max(0, storage.lane_rows - lane.end) for lane in lanes))
    return Losses(
        unused=unused,
        outdated=max(outdated, sum(_beyond_share(storage, lanes))),
        evicted_early=evicted_early,
        unsampleable=sum(lane.invalid_held for lane in lanes) + _waiting_rows(storage, lanes),
        breaks=sum(lane.breaks for lane in lanes),
    )


def _beyond_share(storage: ReplayStorage, lanes: Sequence[LaneState]) -> list[int]:
    """The rows that each fixed lane holds beyond its share of all that were ever added."""
    if storage.spec.pooled:
        return [0] * len(lanes)
    capacity, added = storage.lane_rows * len(lanes), max(1, sum(lane.end for lane in lanes))
    return [max(0, lane.end - lane.oldest - -(-capacity * lane.end // added)) for lane in lanes]


def _waiting_rows(storage: ReplayStorage, lanes: Sequence[LaneState]) -> int:
    """At most this many lack the older frames of their stack, or their successor."""
    older = max(max(column.stack for column in storage.form.columns) - 1, 0)
    newest = bool(storage.form.final_bytes)
    return storage.envs * sum(older * (lane.oldest > 0) + newest * (lane.end > 0) for lane in lanes)


class AgeGauge:
    """Finds the rows that a fixed lane still holds though `capacity` newer ones have been added."""

    def __init__(self) -> None:
        self._marks: deque[list[int]] = deque()  # the lanes' ends at earlier times

    def outdated(self, storage: ReplayStorage, lanes: Sequence[LaneState]) -> list[int]:
        if storage.spec.pooled:
            return [0] * len(lanes)
        capacity, ends, marks = storage.lane_rows * len(lanes), [s.end for s in lanes], self._marks
        if not marks or _HISTORY_MARKS * (sum(ends) - sum(marks[-1])) >= capacity:
            marks.append(ends)
        while len(marks) > 1 and sum(ends) - sum(marks[1]) >= capacity:
            marks.popleft()
        if sum(ends) - sum(marks[0]) < capacity:
            return [0] * len(lanes)
        return [max(0, end - lane.oldest) for end, lane in zip(marks[0], lanes, strict=True)]


def _finals_advice(storage: ReplayStorage, lanes: Sequence[LaneState]) -> str:
    if storage.is_elastic:
        return "its final observations need memory that it could not get. Give the job more"
    if pooled := storage.spec.pooled:
        shortest = sum(lane.end - lane.oldest for lane in lanes)
    else:
        shortest = min(lane.end - lane.oldest for lane in lanes if lane.evicted_early)
    length = max(1, int(0.9 * shortest / storage.lane_finals))
    cure = f"Episodes(mean_length={length})"
    return (
        f"store_once has room for {storage.lane_finals:,} final observations"
        f"{'' if pooled else ' in a lane'}, and its episodes end or break more often than "
        f"that. Pass {cure}"
        f"{', or turn store_once off' if length <= 2 else ''}"
    )


def _capacity_setting(storage: ReplayStorage) -> str:
    """The setting that makes sure of more rows."""
    can_grow = storage.rows_with_memory() < storage.geometry.rows
    return "min_capacity" if can_grow else "capacity"


def shortfall_hint(storage: ReplayStorage) -> str:
    """What keeps the buffer from filling, as the end of a sentence. Empty if only time does."""
    lanes, hints = storage.lanes(), [""]
    if not storage.spec.pooled and (idle := sum(not lane.end for lane in lanes)):
        hints.append(f"{idle} of its {len(lanes)} lanes have had no row")
    if invalid := sum(lane.invalid_held for lane in lanes if lane.oldest):
        more = _capacity_setting(storage)
        hints.append(f"{invalid:,} invalid rows take up room, so lower min_size or raise {more}")
    if any(lane.evicted_early for lane in lanes):
        hints.append(_finals_advice(storage, lanes))
    return "; ".join(hints)


def explain_losses(
    storage: ReplayStorage, lanes: Sequence[LaneState], aged: Sequence[int], writing: set[int]
) -> Iterator[tuple[str, str]]:
    """Yields the cause of each marked loss, and a sentence with its cure.

    ``aged`` is an `AgeGauge`'s count for each lane, and ``writing`` the lanes with a live writer.
    """
    spec, losses = storage.spec, count_losses(storage, lanes, sum(aged))
    capacity, added = storage.rows_with_memory(), sum(lane.end for lane in lanes)
    if losses.unused > _MARKED * capacity and not spec.pooled:
        yield (
            "unused",
            f"has overwritten {losses.unused:,} rows that its other lanes have room for, since "
            f"each writer has one lane of {storage.lane_rows:,} rows. Pass pooled=True, so that "
            "they share the capacity, or set writers= to the number that really write",
        )
    outdated = map(max, aged, _beyond_share(storage, lanes))
    abandoned = [
        index
        for index, (lane, rows) in enumerate(zip(lanes, outdated, strict=True))
        if index not in writing and rows > max(0.75 * (lane.end - lane.oldest), 0.01 * capacity)
    ]
    if abandoned:
        yield (
            "abandoned",
            f"still samples the old rows of {len(abandoned)} lane(s) that nobody writes, such as "
            f"lane {abandoned[0]}. They stay until a writer takes that lane: pass pooled=True, "
            "start one with arena.replay(lane=...), or lower writers=",
        )
    elif losses.outdated > _LARGE * capacity:
        yield (
            "outdated",
            f"keeps {losses.outdated:,} old rows in slow writers' lanes while fast ones overwrite "
            "newer rows, so its samples do not follow what is added. Pass pooled=True, or share "
            "the envs evenly among the writers",
        )
    # Under compression it is the log that the limits bound, which `explain_ceiling` tells.
    if losses.evicted_early > _MARKED * capacity and not storage.form.compressed:
        yield (
            "evicted_early",
            f"holds {losses.evicted_early:,} rows fewer than it could: "
            f"{_finals_advice(storage, lanes)}",
        )
    if losses.breaks > _LARGE * added and added >= 100 * storage.envs:
        yield (
            "breaks",
            f"has a break in time after {losses.breaks / added:.0%} of its rows, as where an obs "
            "differs from the next_obs before it under a running normaliser. Each takes a final "
            "observation's room, and n-step returns, sequences and stacks stop at it. Add raw "
            "observations, or turn store_once and check_continuity off",
        )
    if added > capacity and losses.unsampleable > _LARGE * capacity:
        yield (
            "unsampleable",
            f"cannot sample {losses.unsampleable:,} of its {capacity:,} rows, which are invalid, "
            "or lack the frames of their stack or their successor. Raise "
            f"{_capacity_setting(storage)} to make room",
        )
    if not storage.is_elastic and capacity < min(added, (1 - _MARKED) * spec.capacity):
        yield (
            "remainder",
            f"holds {capacity:,} rows and not {spec.capacity:,}, since each lane holds whole "
            f"steps. Make capacity a multiple of "
            f"{storage.envs * (1 if spec.pooled else len(lanes)):,}",
        )


def explain_ceiling(
    storage: ReplayStorage, lanes: Sequence[LaneState], limit: str
) -> Iterator[tuple[str, str]]:
    """As `explain_losses`, for an elastic buffer that ``limit`` keeps from its capacity."""
    rows, capacity = storage.rows_with_memory(), storage.spec.capacity
    if storage.form.compressed:
        rows = sum(lane.end - lane.oldest for lane in lanes)
    full = sum(lane.end for lane in lanes) > rows and any(lane.oldest for lane in lanes)
    if full and limit not in ("capacity", "max_bytes") and rows < (1 - _MARKED) * capacity:
        why = (
            "no more could be mapped under the limits at allocate. To hold more, lift `ulimit -v` "
            "and `ulimit -f`, and allocate anew"
            if limit == "mapping"
            else f"it leaves the cushion free under the {limit} limit. To hold more, raise that "
            "limit or lower cushion="
        )
        yield "ceiling", f"has room for {rows:,} rows of its capacity of {capacity:,}, since {why}"
