"""A ring's slots, seen without a lease."""

from __future__ import annotations

from typing import TYPE_CHECKING

from shmbuf import _native
from shmbuf.buffers.ring.slot import Slot, SlotStatus
from shmbuf.format import words
from shmbuf.spec.specs import RingSpec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Slots:
    def __init__(self, spec: RingSpec, core: _native.Ring[Slot], memory: NDArray[np.uint8]) -> None:
        self.spec, self.core, self.memory = spec, core, memory

    def status(self, slot: int) -> SlotStatus:
        return SlotStatus(*self.core.look(slot))

    def still_holds(self, status: SlotStatus) -> bool:
        """Whether the slot has that rollout as it was published: not reused, and not masked."""
        now = self.status(status.slot)
        return now.published and now.generation == status.generation

    def statuses(self) -> list[SlotStatus]:
        """Returns every slot's status, in the order of publication."""
        return sorted(map(self.status, range(self.spec.slots)), key=lambda status: status.sequence)

    def filled(self) -> list[SlotStatus]:
        return [status for status in self.statuses() if status.phase == words.SLOT_FILLED]
