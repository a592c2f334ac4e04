"""Copies the steps that led to a bad row out of that row's lane."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.events import GuardEvent
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.values import converted
from shmbuf.format.dump import Evidence
from shmbuf.guard.evidence.history import Envs, History, dump_meta
from shmbuf.guard.evidence.spool import Spool
from shmbuf.spec.fields import FLOAT_DTYPES, Field, storage_dtype

_VALID = ""  # no field has this name
_SINGLE_STEPS_BACK = 1024


def lane_evidence(
    storage: ReplayStorage, event: GuardEvent, history: int, most_envs: int, spool: Spool
) -> Evidence | None:
    lane, envs, found = event.writer, storage.envs, event.step or 0
    columns = {column.name: number for number, column in enumerate(storage.form.columns)}
    fields = {column.name: column.field for column in storage.form.columns}

    def oldest_step() -> int:
        return -(-storage.lane(lane).oldest // envs)

    def are_bad(step: int, among: Envs) -> NDArray[np.bool_]:
        return RowRange(storage, lane, step * envs, (step + 1) * envs).are_bad(among)

    def read(name: str, steps: range, among: Envs, part: slice) -> NDArray[np.uint8]:
        run = RowRange(storage, lane, steps.start * envs, steps.stop * envs)
        places = np.arange(len(steps))[:, None] * envs + among
        if name == _VALID:
            return run.are_valid(places)[..., None].view(np.uint8)
        raw = run.raw(columns[name], places, part)
        if name == event.field and fields[name].mutable and found in steps:
            _put_in_bad_value(raw[found - steps.start], among, part, event, fields[name])
        return raw

    if (oldest := oldest_step()) > found:
        return None
    named = np.array([event.env or 0])
    onset = _onset(lambda step: bool(are_bad(step, named)[0]), found, oldest)
    for step in dict.fromkeys((onset, found)):
        bad = are_bad(step, np.arange(envs))
        bad[named] |= step == found  # it may be bad in what a reader makes of it, such as a sum
        if not len(dumped := (bad_envs := np.flatnonzero(bad))[:most_envs]):
            continue
        copy = History(spool, {**fields, _VALID: Field(dtype="bool")}, dumped)
        copy.prepend(range(max(step - history + 1, oldest), step + 1), read, oldest_step)
        if copy.length:
            timed = copy.arrays()
            return Evidence(
                step=step,
                total_envs=envs,
                bad_envs=bad_envs,
                dumped_envs=dumped,
                meta={**dump_meta(event, storage.spec.fields), "valid": timed.pop(_VALID)},
                timed=timed,
            )
    return None


def _put_in_bad_value(
    step: NDArray[np.uint8], envs: Envs, part: slice, event: GuardEvent, field: Field
) -> None:
    """Writes the event's bad value into the copy of a mutable field.

    The stored row lacks it if quarantine refused the update, or if a later update has replaced it.
    """
    value = np.array([event.value])
    if field.dtype in FLOAT_DTYPES:
        value = converted((), Field(1, field.dtype), value, (), guarded=True)
    with np.errstate(invalid="ignore"):  # the largest integers are beyond their dtype as floats
        bits = value.astype(storage_dtype(field)).view(np.uint8)
    index = int(np.ravel_multi_index(event.element, field.shape)) if field.shape else 0
    for place, byte in enumerate(bits, index * len(bits)):
        if part.start <= place < part.stop:
            step[envs == (event.env or 0), place - part.start] = byte


def _onset(is_bad: Callable[[int], bool], found: int, oldest: int) -> int:
    """Finds where the fault began: a bad step at or before ``found`` that follows a good one.

    If there is none, it returns the oldest step. A simulator that has diverged stays bad, and a
    reader may have found any of its rows, so there can be millions. The search therefore goes back
    in doubling strides, and bisects the last one.
    """
    bad, stride = found, 1
    while (good := max(bad - stride, oldest - 1)) >= oldest and is_bad(good):
        bad = good
        stride *= 1 if found - bad < _SINGLE_STEPS_BACK else 2
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (good, middle) if is_bad(middle) else (middle, bad)
    return bad
