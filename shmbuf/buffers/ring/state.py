"""One process's state for a rollout ring."""

from __future__ import annotations

import _thread
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from shmbuf import _native
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.checks import Placed, checklist
from shmbuf.buffers.ring.evidence_wait import EvidenceWait
from shmbuf.buffers.ring.slot import Slot, Slots
from shmbuf.buffers.values import slot_fields
from shmbuf.format import words
from shmbuf.format.slots import slot_format
from shmbuf.peers.session import Session
from shmbuf.spec.fields import leaves, nest
from shmbuf.spec.specs import RingSpec, leading_axes

_LEAST_PATIENCE_SECONDS = 0.05
# Freeing a slot copies it. Waiting about ten times as long first bounds the time spent on copies.
_PATIENCE_BYTES_PER_SECOND = 100e6


class Unblocker:
    """A thread in a reader that frees slots for waiting writers.

    A slot stays withheld while the reader keeps arrays that view it. The reader may itself be
    waiting for the writers, as at a barrier, and so never drop those arrays. This thread then moves
    the arrays to private memory.
    """

    def __init__(self, core: _native.Ring[Any], slot_bytes: int) -> None:
        self._core, self._started = core, False
        self._patience = _LEAST_PATIENCE_SECONDS + slot_bytes / _PATIENCE_BYTES_PER_SECOND
        self._running = _thread.allocate_lock()  # held until `stop`
        self._running.acquire()

    def start(self) -> None:
        """Starts the thread, once. Without it, views that outlive their block are copied."""
        if not self._started:
            with contextlib.suppress(RuntimeError):
                # A bare thread, since Ctrl-C inside `Thread.start` can leak its target for good.
                _thread.start_new_thread(self._run, ())
                self._core.allow_withholding()
            self._started = True

    def _run(self) -> None:
        while not self._running.acquire(timeout=self._patience):
            self._core.free_overdue_slots()
        self.stop()  # for a second thread, which two first reads at once can have started

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was stopped before
            self._running.release()


os.register_at_fork(before=_native.Ring.expect_fork)


class RingState(BufferState[RingSpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        spec = self.spec
        offsets, slot_bytes = slot_format(spec.fields)
        placed = [
            Placed(number, field, offset, field.shape[0] if leading_axes(spec, field) else 1)
            for number, ((_, field), offset) in enumerate(
                zip(leaves(spec.fields), offsets, strict=True)
            )
        ]
        self.checks = checklist(placed)
        self.memory = self.segment.array(self.layout.regions["slots"]).reshape(spec.slots, -1)
        arrays = dict(leaves(slot_fields(spec.fields, self.memory[0])))
        fields = [
            (offset, array.dtype, array.shape)
            for offset, array in zip([*offsets, 0], [*arrays.values(), self.memory[0]], strict=True)
        ]
        # Each writer needs a slot, and so does a reader. "drop_oldest" needs one more, with a
        # rollout to drop.
        needed = spec.writers + 1 + (spec.when_full == "drop_oldest")
        self.core = _native.Ring(
            self.segment.mapping,
            self.segment.native_regions(self.layout.regions),
            index=self.layout.index,
            slots=spec.slots,
            slot_bytes=slot_bytes,
            most_withheld=max(0, spec.slots - needed),
            drop_oldest=spec.when_full == "drop_oldest",
            checks=self.checks,
            ticket=session.ticket,
            liveness_lock=session.liveness_lock,
            slot_type=Slot,
            spec=spec,
            numbers=nest((path, number) for number, path in enumerate(arrays)),
            fields=fields,
            envs=spec.envs or 0,
            env_fields=[
                (each.offset, each.field.nbytes // each.parts)
                for each in placed
                if leading_axes(spec, each.field) and each.field.nbytes
            ],
        )
        self.evidence_wait = EvidenceWait(self.segment)
        self.slots = Slots(spec, self.core, self.memory)
        self.unblocker = Unblocker(self.core, slot_bytes)

    def stats(self) -> dict[str, Any]:
        filled = self.slots.filled()
        lag = sum(not slot.scanned for slot in filled)
        return {
            "capacity": self.spec.slots,
            "held": len(filled),
            "guard_lag": lag,
            "dropped": self.control[words.DROPPED] + self.core.lost(),
        }

    def scan_ahead(self, on_bad: Callable[[], object]) -> int:
        waiting = [slot for slot in self.slots.statuses() if slot.published and not slot.scanned]
        return sum(self.core.scan_slot(status.slot, on_bad) for status in waiting)

    def losses(self) -> Iterator[tuple[str, str]]:
        stale = self.control[words.STALE]
        if stale >= 4 * self.spec.slots and 2 * stale > self.control[words.WRITTEN]:
            yield "stale", self.explain_stale()
        masked, read = self.control[words.MASKED_ENVS], self.control[words.DELIVERED]
        envs = read * (self.spec.envs or 0)
        if masked and read >= 4 * self.spec.slots and 10 * masked >= envs:
            yield (
                "masked",
                f"has masked {masked:,} of the {envs:,} envs in the rollouts read, for their bad "
                "values. arena.guard_events() names them: reset those envs, or widen the field's "
                "bound if the values are sound",
            )

    def explain_stale(self) -> str:
        """Says how many rollouts were below a reader's ``min_version``, and what to do."""
        newest = max((slot.version for slot in self.slots.statuses() if slot.published), default=0)
        return (
            f"has dropped {self.control[words.STALE]:,} of its {self.control[words.WRITTEN]:,} "
            f"rollouts as stale, and the newest has version {newest}. Lower min_version, or have "
            "the writers fetch newer weights and pass version="
        )

    def close(self, forked: bool) -> None:
        self.core.close(forked)
        self.unblocker.stop()
