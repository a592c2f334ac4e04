"""Copies the steps that led to a finding out of the buffer, which is its own history.

Writers go on meanwhile, so this copies a short run of steps and then asks what was overwritten. It
goes from the bad step back until it meets the writer, which leaves no gap however slow it is.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from shmbuf import _native
from shmbuf.buffers.checks import Placed, checklist
from shmbuf.buffers.findings import GuardEvent, leading_axes
from shmbuf.buffers.replay_end import ReplayEnd, has_final
from shmbuf.buffers.ring import RingEnd, SlotState
from shmbuf.guard.dump_file import Evidence, Streamed
from shmbuf.guard.settings import Guard
from shmbuf.guard.spool import PIECE_BYTES, Spool
from shmbuf.segment.member import Member
from shmbuf.spec.fields import Field, Fields, leaves, path_name, storage_dtype
from shmbuf.spec.layout import slot_format

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Envs: TypeAlias = "NDArray[np.intp]"
# Given a field's name, steps, envs and a slice of the field's bytes: (steps, envs, those bytes).
_Read: TypeAlias = "Callable[[str, range, _Envs, slice], NDArray[np.uint8]]"

_VALID = ""  # no field has this name
_INDEX_BYTES = 32  # what finding a row takes, beside its data
_ENVS_PER_SCAN = 4096
_SINGLE_STEPS_BACK = 1024


def gather_evidence(
    member: Member, event: GuardEvent, guard: Guard, spool: Spool
) -> Evidence | None:
    """None if the bad step itself has been overwritten. The arrays are read from ``spool``."""
    # These ends are not the member's own, which close while it waits for the dump.
    if event.sequence is None:
        return _from_lane(ReplayEnd(member, event.buffer), event, guard, spool)
    return _from_ring(RingEnd(member, event.buffer), event, guard, spool)


def _meta(event: GuardEvent, fields: Fields) -> dict[str, Any]:
    rules = {
        path_name(path): {"dtype": field.dtype, "bound": field.bound, "check": field.check}
        for path, field in leaves(fields)
    }
    return {"buffer": event.buffer, "writer": event.writer, "fields": json.dumps(rules)}


class _Run(NamedTuple):
    """Steps that lie in the spool field by field. The first ``lost`` were overwritten."""

    start: int
    steps: int
    lost: int


class _History:
    """Some envs' steps, with ``fields`` as one env has them at one step."""

    def __init__(self, spool: Spool, fields: Mapping[str, Field], envs: _Envs) -> None:
        self._spool, self._fields, self._envs = spool, fields, envs
        self._runs: list[_Run] = []  # newest first
        self.length = 0

    def prepend(self, steps: range, read: _Read, oldest_intact: Callable[[], int]) -> bool:
        """Copies steps that come before those it has. Returns whether it got them all."""
        row_bytes = sum(field.nbytes for field in self._fields.values()) + _INDEX_BYTES
        most = max(1, PIECE_BYTES // (row_bytes * len(self._envs)))
        for stop in range(steps.stop, steps.start, -most):
            run, start = range(max(stop - most, steps.start), stop), self._spool.size
            try:
                self._copy(run, read)
            except OSError:
                if not self.length:
                    raise
                return False  # a short history is better than none
            lost = min(max(0, oldest_intact() - run.start), len(run))
            self._runs.append(_Run(start, len(run), lost))
            self.length += len(run) - lost
            if lost:
                return False
        return True

    def _copy(self, run: range, read: _Read) -> None:
        """Only a run of one step can exceed a piece, so the pieces come in the array's order."""
        for name, field in self._fields.items():
            group = max(1, PIECE_BYTES // (field.nbytes + _INDEX_BYTES))
            for first in range(0, len(self._envs), group):
                for byte in range(0, field.nbytes, PIECE_BYTES):
                    part = slice(byte, min(byte + PIECE_BYTES, field.nbytes))
                    piece = read(name, run, self._envs[first : first + group], part)
                    self._spool.append(piece.reshape(-1))

    def arrays(self) -> dict[str, Streamed]:
        arrays, offset = {}, 0
        for name, field in self._fields.items():
            shape, size = (self.length, len(self._envs), *field.shape), field.nbytes
            pieces = partial(self._pieces, offset * len(self._envs), size * len(self._envs))
            arrays[name] = Streamed(storage_dtype(field), shape, pieces)
            offset += size
        return arrays

    def _pieces(self, step_offset: int, step_bytes: int) -> Iterator[bytes]:
        for start, steps, lost in reversed(self._runs):
            first = start + steps * step_offset
            yield from self._spool.read(first + lost * step_bytes, first + steps * step_bytes)


class _Lane:
    """All that the dump knows of where a lane's rows lie."""

    def __init__(self, end: ReplayEnd, lane: int) -> None:
        self._end, self._index = end, lane
        self._columns = {column.name: column for column in end.form.columns}
        self._rows = end.lane_array("rows", width=end.form.row_bytes)[lane]
        self._flags = end.lane_array("flags")[lane]
        if end.lane_finals:
            self._finals = end.lane_array("finals", width=end.form.final_bytes)[lane]
            self._final_slots = end.lane_array("final_slots", "uint32")[lane]
        self.envs = end.spec.envs_per_writer
        self.fields = {name: column.field for name, column in self._columns.items()}

    def oldest_step(self) -> int:
        """What was read before this call is intact from this step on."""
        return -(-self._end.lane(self._index).oldest // self.envs)

    def is_bad(self, step: int, env: int) -> bool:
        end, cell = self._end, (step * self.envs + env) % len(self._rows)
        if (flags := int(self._flags[cell])) & _native.ROW_INVALID:
            return False
        if end.row_checks.find(self._rows[cell], 1):
            return True
        if not (end.lane_finals and flags & _native.ROW_ENDS):
            return False
        return bool(end.final_checks.find(self._finals[self._final_of(cell)], 1))

    def _final_of(self, cells: Any) -> Any:
        return self._final_slots[cells] % len(self._finals)

    def read(
        self, last: int, name: str, steps: range, envs: _Envs, part: slice
    ) -> NDArray[np.uint8]:
        """A stored-once field is the final, or else the next step's, and zero at step ``last``."""
        rows = self._rows
        cells = (np.arange(steps.start, steps.stop)[:, None] * self.envs + envs) % len(rows)
        if name == _VALID:
            return np.asarray(self._flags[cells, None] & _native.ROW_INVALID == 0, np.uint8)
        column = self._columns[name]
        if column.in_row:
            return np.asarray(rows[:, column.offset :][cells, part])
        source = self._end.form.columns[column.source]
        values = np.asarray(rows[:, source.offset :][(cells + self.envs) % len(rows), part])
        values[last - steps.start :] = 0
        ends = has_final(self._flags[cells])
        values[ends] = self._finals[:, column.offset :][self._final_of(cells[ends]), part]
        return values


def _from_lane(end: ReplayEnd, event: GuardEvent, guard: Guard, spool: Spool) -> Evidence | None:
    lane, found = _Lane(end, event.writer), event.step or 0
    if (oldest := lane.oldest_step()) > found:
        return None
    onset = _onset(partial(lane.is_bad, env=event.env or 0), found, oldest)
    for step in dict.fromkeys((onset, found)):
        # The event's own row may be bad in what a reader makes of it, such as an n-step sum.
        named = event.env if step == found else None
        envs = (env for env in range(lane.envs) if env == named or lane.is_bad(step, env))
        bad = np.fromiter(envs, np.intp)
        if not len(dumped := bad[: guard.max_envs_to_dump]):
            continue
        history = _History(spool, {**lane.fields, _VALID: Field(dtype="bool")}, dumped)
        steps = range(max(step - guard.history + 1, oldest), step + 1)
        history.prepend(steps, partial(lane.read, step), lane.oldest_step)
        if history.length:
            timed = history.arrays()
            meta = {**_meta(event, end.spec.fields), "valid": timed.pop(_VALID)}
            return Evidence(
                step=step,
                total_envs=lane.envs,
                bad_envs=bad,
                dumped_envs=dumped,
                timed=timed,
                meta=meta,
            )
    return None


def _onset(is_bad: Callable[[int], bool], found: int, oldest: int) -> int:
    """A bad step at or before ``found`` that follows a good one, or is the oldest.

    A simulator that has diverged stays so, and a reader ahead of the guard meets any of its rows.
    Through millions of them the stride doubles, and the last stride is then bisected.
    """
    bad, stride = found, 1
    while (good := max(bad - stride, oldest - 1)) >= oldest and is_bad(good):
        bad = good
        stride *= 1 if found - bad < _SINGLE_STEPS_BACK else 2
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if is_bad(middle) else (middle, bad)
    return bad


class _SlotField(NamedTuple):
    offset: int
    axes: int  # how many of the ring's envs and steps it starts with
    each: Field  # what follows those axes


class _Rollouts:
    """A ring's slots as steps of envs. In a ring without steps, each slot is one step."""

    def __init__(self, end: RingEnd) -> None:
        self._end, spec = end, end.spec
        self.envs, self.steps = spec.envs or 1, spec.steps or 1
        self._fields: dict[str, _SlotField] = {}
        self.timed: dict[str, Field] = {}
        self.untimed: dict[str, Field] = {}
        offsets = slot_format(spec.fields)[0]
        for (path, field), offset in zip(leaves(spec.fields), offsets, strict=True):
            name, axes = path_name(path), leading_axes(spec, field)
            each = replace(field, shape=field.shape[axes:])
            self._fields[name] = _SlotField(offset, axes, each)
            (self.untimed if spec.steps and axes < 2 else self.timed)[name] = each

    def _bytes(self, slot: int, name: str) -> NDArray[np.uint8]:
        offset, axes, each = self._fields[name]
        shape = (self.envs if axes else 1, self.steps if axes == 2 else 1, each.nbytes)
        return self._end.memory[slot, offset : offset + math.prod(shape)].reshape(shape)

    def first_bad_step(self, slot: int) -> tuple[int, _Envs]:
        """The earliest bad step and the envs bad at it. A field without steps counts as last."""
        firsts = np.full(self.envs, self.steps)
        for name, (_, axes, each) in self._fields.items():
            data, count = self._bytes(slot, name), math.prod(each.shape)
            for start in range(0, len(data), _ENVS_PER_SCAN):
                envs, steps, _ = (group := data[start : start + _ENVS_PER_SCAN]).shape
                checks = checklist([Placed(0, replace(each, shape=(envs, steps, count)), 0, envs)])
                for _, index, _ in checks.find(group.reshape(-1), envs):
                    env, step = divmod(index // count, steps)
                    step = step if axes == 2 else self.steps - 1
                    firsts[start + env] = min(firsts[start + env], step)
        step = min(int(firsts.min()), self.steps - 1)
        return step, np.flatnonzero(firsts == step)

    def copy(self, state: SlotState, steps: range, history: _History) -> bool:
        def read(name: str, run: range, envs: _Envs, part: slice) -> NDArray[np.uint8]:
            data = self._bytes(state.slot, name).swapaxes(0, 1)
            return data[run.start : run.stop, envs % data.shape[1], part]

        def oldest_intact() -> int:
            return 0 if self._end.look(state.slot).generation == state.generation else self.steps

        return history.prepend(steps, read, oldest_intact)


def _from_ring(end: RingEnd, event: GuardEvent, guard: Guard, spool: Spool) -> Evidence | None:
    states = [state for state in end.states() if state.published]
    if not (found := next((state for state in states if state.sequence == event.sequence), None)):
        return None
    rollouts = _Rollouts(end)
    step, bad = rollouts.first_bad_step(found.slot)
    if not len(dumped := bad[: guard.max_envs_to_dump]):
        return None
    untimed = _History(spool, rollouts.untimed, dumped)
    if not rollouts.copy(found, range(1), untimed):
        return None
    # Freed slots keep their data until reused, so the writer's earlier rollouts may still be there.
    by_serial = {state.serial: state for state in states if state.ticket == found.ticket}
    timed, serial, stop = _History(spool, rollouts.timed, dumped), found.serial, step + 1
    while (wanted := guard.history - timed.length) and serial in by_serial:
        if not rollouts.copy(by_serial[serial], range(max(0, stop - wanted), stop), timed):
            break
        serial, stop = serial - 1, rollouts.steps
    if not timed.length:
        return None
    return Evidence(
        step=step,
        total_envs=rollouts.envs,
        bad_envs=bad,
        dumped_envs=dumped,
        timed=timed.arrays(),
        untimed={name: one.reshape(one.shape[1:]) for name, one in untimed.arrays().items()},
        meta={**_meta(event, end.spec.fields), "sequence": event.sequence},
    )
