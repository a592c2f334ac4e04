"""Copies the steps that led to a finding out of the buffer, which is its own history.

Writers go on meanwhile. As any reader does, this copies first and then asks what was overwritten.
"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers.checks import element_of
from shmbuf.buffers.findings import GuardEvent, leading_axes
from shmbuf.buffers.replay_end import ReplayEnd, has_final
from shmbuf.buffers.ring import RingEnd, SlotState, slot_fields
from shmbuf.buffers.values import field_view
from shmbuf.guard.dump_file import Evidence
from shmbuf.guard.settings import Guard
from shmbuf.segment.member import Member
from shmbuf.spec.fields import Fields, leaves, path_name

if TYPE_CHECKING:
    from numpy.typing import NDArray


def gather_evidence(member: Member, event: GuardEvent, guard: Guard) -> Evidence | None:
    """None if the bad step itself has been overwritten."""
    if event.sequence is None:
        return _from_lane(ReplayEnd.of(member, event.buffer), event, guard)
    return _from_ring(RingEnd.of(member, event.buffer), event, guard)


def _meta(event: GuardEvent, fields: Fields) -> dict[str, Any]:
    rules = {
        path_name(path): {"dtype": field.dtype, "bound": field.bound, "check": field.check}
        for path, field in leaves(fields)
    }
    return {"buffer": event.buffer, "writer": event.writer, "fields": json.dumps(rules)}


class _Lane:
    def __init__(self, end: ReplayEnd, lane: int) -> None:
        self.end = end
        self.envs = end.spec.envs_per_writer
        self.rows = end.lane_array("rows", width=end.form.row_bytes)[lane]
        self.flags = end.lane_array("flags")[lane]
        if end.lane_finals:
            self.finals = end.lane_array("finals", width=end.form.final_bytes)[lane]
            self.final_slots = end.lane_array("final_slots", "uint32")[lane]
        self._index = lane

    def oldest_step(self) -> int:
        return -(-self.end.lane(self._index).oldest // self.envs)

    def final(self, cells: Any) -> NDArray[np.uint8]:
        finals: NDArray[np.uint8] = self.finals[self.final_slots[cells] % len(self.finals)]
        return finals

    def is_bad(self, position: int) -> bool:
        cell = position % len(self.rows)
        if self.flags[cell] & _native.ROW_INVALID:
            return False
        ends = self.end.lane_finals and self.flags[cell] & _native.ROW_ENDS
        return bool(
            self.end.row_checks.find(self.rows[cell], 1)
            or (ends and self.end.final_checks.find(self.final(cell), 1))
        )

    def fields(self, positions: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        """A stored-once field comes from the next step or the final, and is zero without either."""
        columns, cells = self.end.form.columns, positions % len(self.rows)
        records, fields = self.rows[cells], {}
        for column in columns:
            if column.in_row:
                fields[column.name] = field_view(records, column.offset, column.field)
                continue
            source = field_view(records, columns[column.source].offset, column.field)
            values = np.concatenate([source[1:], np.zeros_like(source[:1])])
            ends = has_final(self.flags[cells])
            values[ends] = field_view(self.final(cells[ends]), column.offset, column.field)
            fields[column.name] = values
        return fields


def _from_lane(end: ReplayEnd, event: GuardEvent, guard: Guard) -> Evidence | None:
    lane, found = _Lane(end, event.writer), event.step or 0
    if (oldest := lane.oldest_step()) > found:
        return None
    # A simulator that has diverged stays so, and a reader ahead of the guard meets any of its rows.
    start = found
    while start > oldest and lane.is_bad((start - 1) * lane.envs + (event.env or 0)):
        start -= 1
    evidence = _up_to(lane, start, oldest, event, guard)
    return evidence or _up_to(lane, found, oldest, event, guard)


def _up_to(lane: _Lane, step: int, oldest: int, event: GuardEvent, guard: Guard) -> Evidence | None:
    first = max(step - guard.history + 1, oldest)
    bad = [env for env in range(lane.envs) if lane.is_bad(step * lane.envs + env)]
    dumped = bad[: guard.max_envs_to_dump]
    positions = np.arange(first, step + 1)[:, None] * lane.envs + np.array(dumped, int)
    timed = lane.fields(positions)
    valid = lane.flags[positions % len(lane.rows)] & _native.ROW_INVALID == 0
    lost = max(0, lane.oldest_step() - first)
    if first + lost > step or not bad:
        return None
    return Evidence(
        step=step,
        total_envs=lane.envs,
        bad_envs=bad,
        dumped_envs=dumped,
        timed={name: array[lost:] for name, array in timed.items()},
        meta={**_meta(event, lane.end.spec.fields), "valid": valid[lost:]},
    )


def _first_bad_step(end: RingEnd, slot: int) -> tuple[int, list[int]]:
    """The slot's earliest bad step and the envs bad at it. A field without steps counts as last."""
    spec, fields = end.spec, [field for _, field in leaves(end.spec.fields)]
    envs_by_step: dict[int, set[int]] = {}
    for number, flat_index, _ in end.checks.find(end.memory[slot], len(fields) * (spec.envs or 1)):
        axes, element = leading_axes(spec, fields[number]), element_of(fields[number], flat_index)
        step = element[1] if axes == 2 else (spec.steps or 1) - 1
        envs_by_step.setdefault(step, set()).add(element[0] if axes else 0)
    step = min(envs_by_step, default=0)
    return step, sorted(envs_by_step.get(step, ()))


def _copy_envs(
    end: RingEnd, state: SlotState, envs: list[int]
) -> tuple[dict[str, NDArray[Any]], dict[str, NDArray[Any]]] | None:
    """The slot's timed and untimed fields. In a ring without steps, each slot is one step."""
    spec, timed, untimed = end.spec, {}, {}
    views = leaves(slot_fields(spec.fields, end.memory[state.slot]))
    for (path, field), (_, view) in zip(leaves(spec.fields), views, strict=True):
        axes = leading_axes(spec, field)
        array = view[envs] if axes else np.repeat(view[None], len(envs), axis=0)
        if spec.steps and axes < 2:
            untimed[path_name(path)] = array
        else:
            timed[path_name(path)] = array.swapaxes(0, 1) if spec.steps else array[None]
    return (timed, untimed) if end.look(state.slot).generation == state.generation else None


def _from_ring(end: RingEnd, event: GuardEvent, guard: Guard) -> Evidence | None:
    states = [state for state in end.states() if state.published]
    if not (found := [state for state in states if state.sequence == event.sequence]):
        return None
    step, bad = _first_bad_step(end, found[0].slot)
    dumped = bad[: guard.max_envs_to_dump]
    if not bad or not (copied := _copy_envs(end, found[0], dumped)):
        return None
    parts, length = [{name: array[: step + 1] for name, array in copied[0].items()}], step + 1
    # Freed slots keep their data until reused, so the writer's earlier rollouts may still be there.
    earlier = {state.serial: state for state in states if state.ticket == found[0].ticket}
    while length < guard.history and (state := earlier.get(found[0].serial - len(parts))):
        if not (older := _copy_envs(end, state, dumped)):
            break
        parts.insert(0, older[0])
        length += end.spec.steps or 1
    return Evidence(
        step=step,
        total_envs=end.spec.envs or 1,
        bad_envs=bad,
        dumped_envs=dumped,
        timed={
            name: np.concatenate([part[name] for part in parts])[-guard.history :]
            for name in parts[0]
        },
        untimed=copied[1],
        meta={**_meta(event, end.spec.fields), "sequence": event.sequence},
    )
