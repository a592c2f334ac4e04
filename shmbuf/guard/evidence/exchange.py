"""Copies a bad request, or a bad reply with its request, out of its client's slot."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.checks import checklist
from shmbuf.buffers.events import GuardEvent
from shmbuf.buffers.exchange.state import ExchangeState
from shmbuf.format.dump import Evidence
from shmbuf.guard.evidence.history import Envs, History, dump_meta
from shmbuf.guard.evidence.spool import Spool
from shmbuf.spec.fields import path_name
from shmbuf.spec.specs import declared_fields


def exchange_evidence(
    state: ExchangeState, event: GuardEvent, most_envs: int, spool: Spool
) -> Evidence | None:
    """An exchange keeps no earlier steps, so the history is this one."""
    if event.writer >= state.spec.clients:
        return None
    slot, envs, step = state.slots[event.writer], state.spec.envs_per_client, event.step or 0
    bad_part = event.field.partition("/")[0]
    offsets = {
        path_name(path): at for (path, _), at in zip(state.fields, state.offsets, strict=True)
    }
    fields = {path_name(p): field for p, field in state.fields if p[0] in ("request", bad_part)}
    is_bad = np.zeros(envs, bool)
    for placed in state.placed(bad_part):
        for _, index, _ in checklist([placed]).find(slot, envs):
            is_bad[index // math.prod(placed.field.shape[1:])] = True

    def read(name: str, steps: range, among: Envs, part: slice) -> NDArray[np.uint8]:
        size = fields[name].nbytes
        rows: NDArray[np.uint8] = slot[offsets[name] :][: envs * size]
        return rows.reshape(1, envs, size)[:, among, part]

    def oldest_intact() -> int:
        return 0 if state.request_number(event.writer) == step + 1 else 1

    if not len(dumped := (bad_envs := np.flatnonzero(is_bad))[:most_envs]):
        return None
    history = History(spool, fields, dumped)
    if not history.prepend(range(1), read, oldest_intact):
        return None
    return Evidence(
        step=step,
        total_envs=envs,
        bad_envs=bad_envs,
        dumped_envs=dumped,
        timed=history.arrays(),
        meta=dump_meta(event, declared_fields(state.spec)),
    )
