"""Copies the steps that led to a bad row out of its lane, which is its own history."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from shmbuf.buffers.events import GuardEvent
from shmbuf.buffers.history import Envs, History, dump_meta
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.spool import Spool
from shmbuf.format.dump import Evidence
from shmbuf.spec.fields import Field

if TYPE_CHECKING:
    from numpy.typing import NDArray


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
        return storage.run(lane, step * envs, (step + 1) * envs).are_bad(among)

    def read(name: str, steps: range, among: Envs, part: slice) -> NDArray[np.uint8]:
        run = storage.run(lane, steps.start * envs, steps.stop * envs)
        places = np.arange(len(steps))[:, None] * envs + among
        if name != _VALID:
            return run.raw(columns[name], places, part)
        return run.are_valid(places)[..., None].view(np.uint8)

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
