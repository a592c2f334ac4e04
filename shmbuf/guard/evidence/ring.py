"""Keeps a bad rollout from writers, and copies the steps that led to it out of the ring's slots."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.checks import Placed, checklist
from shmbuf.buffers.events import GuardEvent
from shmbuf.buffers.ring.slot import Slots, SlotStatus
from shmbuf.format import words
from shmbuf.format.dump import Evidence
from shmbuf.format.slots import slot_format
from shmbuf.guard.evidence.history import Envs, History, dump_meta
from shmbuf.guard.evidence.spool import Spool
from shmbuf.spec.fields import Field, leaves, path_name
from shmbuf.spec.specs import RingSpec, leading_axes

_ENVS_PER_SCAN = 4096


class _SlotField(NamedTuple):
    offset: int
    axes: int  # how many of the ring's envs and steps it starts with
    each: Field  # what follows those axes


class _Rollouts:
    """A ring's slots as steps of envs. In a ring without steps, each slot is one step."""

    def __init__(self, slots: Slots) -> None:
        self._slots, spec = slots, slots.spec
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
        return self._slots.memory[slot, offset : offset + math.prod(shape)].reshape(shape)

    def first_bad_step(self, slot: int) -> tuple[int, Envs]:
        """Finds the earliest bad step, and its bad envs. A field without steps counts as last."""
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

    def copy(self, status: SlotStatus, steps: range, history: History) -> bool:
        def read(name: str, run: range, envs: Envs, part: slice) -> NDArray[np.uint8]:
            data = self._bytes(status.slot, name).swapaxes(0, 1)
            return data[run.start : run.stop, envs % data.shape[1], part]

        def oldest_intact() -> int:
            return 0 if self._slots.still_holds(status) else self.steps

        return history.prepend(steps, read, oldest_intact)


def ring_evidence(
    slots: Slots, event: GuardEvent, history: int, most_envs: int, spool: Spool
) -> Evidence | None:
    statuses = [status for status in slots.statuses() if status.published]
    if not (
        found := next((status for status in statuses if status.sequence == event.sequence), None)
    ):
        return None
    rollouts = _Rollouts(slots)
    step, bad = rollouts.first_bad_step(found.slot)
    if not len(dumped := bad[:most_envs]):
        return None
    untimed = History(spool, rollouts.untimed, dumped)
    if not rollouts.copy(found, range(1), untimed):
        return None
    # Freed slots keep their data until reused, so the writer's earlier rollouts may still be there.
    by_serial = {status.serial: status for status in statuses if status.ticket == found.ticket}
    timed, serial, stop = History(spool, rollouts.timed, dumped), found.serial, step + 1
    while (missing := history - timed.length) and serial in by_serial:
        if not rollouts.copy(by_serial[serial], range(max(0, stop - missing), stop), timed):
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
        meta={**dump_meta(event, slots.spec.fields), "sequence": event.sequence},
    )


class SlotPin:
    """Pins the bad slot that this session leased last, and is about to discard.

    The lease passes to a second ticket of the reader's. The reader's own release then changes
    nothing, and if its process dies or leaves, writers free the slot as they free any dead peer's.
    """

    def __init__(self, ring: BufferState[RingSpec]) -> None:
        self._session, self._control = ring.session, ring.control
        self._states = ring.segment.words(ring.layout.regions["states"])
        self._slots = range(
            0, ring.spec.slots * words.SLOT_STATE_BYTES // 8, words.SLOT_STATE_BYTES // 8
        )
        self._held: tuple[int, int, int] | None = None  # the state's word, generation and ticket

    def take(self) -> None:
        states, session = self._states, self._session
        leased = [
            slot
            for slot in self._slots
            if states[slot + words.SLOT_STATE]
            == words.slot_state(
                states[slot + words.SLOT_REPORTED], session.ticket, words.SLOT_READING
            )
        ]
        ticket, liveness_lock = (
            session.segment.control.add(words.LAST_TICKET, 1) + 1,
            session.liveness_lock,
        )
        if leased and liveness_lock and ticket < words.TICKET_LIMIT and liveness_lock.take(ticket):
            slot = max(leased, key=lambda slot: states[slot + words.SLOT_SEQUENCE])
            generation = states[slot + words.SLOT_REPORTED]
            self._held = slot + words.SLOT_STATE, generation, ticket
            states.compare_exchange(
                slot + words.SLOT_STATE,
                words.slot_state(generation, session.ticket, words.SLOT_READING),
                words.slot_state(generation, ticket, words.SLOT_READING),
            )

    def release(self) -> None:
        if self._held:
            word, generation, ticket = self._held
            pinned = words.slot_state(generation, ticket, words.SLOT_READING)
            self._states.compare_exchange(
                word, pinned, words.slot_state(generation, 0, words.SLOT_FREE)
            )
            self._control.notify(words.ROOM_SIGNAL)
