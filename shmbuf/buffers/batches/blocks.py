"""The memory that a double buffer fills: its two slots, and private memory while both are viewed.

All the arrays of a step are views of one array, its block. A weak reference to the block tells
whether anything still views the step, be it a minibatch, a single field or a tensor.
"""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf import _native
from shmbuf.budget.limits.machine import least_headroom
from shmbuf.errors import BudgetExceeded
from shmbuf.format.regions import REGION_ALIGNMENT, Region
from shmbuf.peers.session import closed_error
from shmbuf.support.locks import Mutex
from shmbuf.support.text import format_bytes

_all_blocks: weakref.WeakSet[Blocks] = weakref.WeakSet()
# Held across a fork. Otherwise the user could get a step after the kept steps were copied for the
# child, and before the fork itself.
_lending = Mutex()
_HARMLESS_BYTES = 32 << 20
_BYTES_PER_LOOK, _MOST_STEPS_PER_LOOK = 8 << 20, 256
_MOST_SHARE = 0.8  # of the memory that would be free without the kept steps


class _Room:
    """Memory for one step."""

    def __init__(self, memory: Any) -> None:
        self.memory = memory
        self.block: Callable[[], NDArray[np.uint8] | None] = lambda: None
        self.lent = False  # whether the user has been given its present block
        self.copy_for_child: _native.Alias | None = None

    def is_kept_by_user(self) -> bool:
        return self.lent and self.block() is not None


class Blocks:
    """Hands out memory that no array views.

    The packer thread takes a block to fill, and the learner's thread lends it to the user. Apart
    from the steps that the user keeps, there is at most one step of private memory, the spare.
    """

    def __init__(
        self, mapping: _native.Mapping, slots: Region, on_release: Callable[[Any], None]
    ) -> None:
        """``on_release`` must be native: Ctrl-C is lost inside a Python weakref callback."""
        self._size = size = slots.size // 2
        self._on_release = on_release
        self._slots = [_Room(_native.Alias(mapping, slots.offset + at, size)) for at in (0, size)]
        self._spare: _Room | None = None
        self._kept = KeptSteps(size)
        self._closed = False
        with _lending:
            _all_blocks.add(self)

    @property
    def has_spare(self) -> bool:
        return self._spare is not None

    def take_unviewed(self) -> NDArray[np.uint8] | None:
        """Returns a block in a slot, or else in the spare, or None if all of those are viewed."""
        spare = self._spare
        spare_is_free = spare is not None and spare.block() is None
        for slot in self._slots:
            if slot.block() is None:
                if spare_is_free:
                    self._spare = None
                return self._new_block(slot)
        return self._new_block(spare) if spare and spare_is_free else None

    def take_new_spare(self) -> NDArray[np.uint8]:
        """Returns a block in new private memory. The old spare lives on while arrays view it."""
        self._kept.check_room_for_another()
        if old := self._spare:
            self._kept.add(old.block)
        memory = np.zeros(self._size + REGION_ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % REGION_ALIGNMENT
        # Without a memoryview between them, NumPy would base the block's views on `memory`.
        self._spare = spare = _Room(memory.data[start : start + self._size])
        return self._new_block(spare)

    def _new_block(self, room: _Room) -> NDArray[np.uint8]:
        room.lent = False
        block = np.frombuffer(room.memory, np.uint8)
        room.block = weakref.ref(block, self._on_release)
        return block

    def lend(self, block: NDArray[np.uint8]) -> int | None:
        """Notes that the user is about to get the block, which must then outlast the arena.

        Returns the number of its slot, or None if it is in private memory.
        """
        with _lending:
            if self._closed:
                raise closed_error()
            for number, slot in enumerate(self._slots):
                if slot.block() is block:
                    slot.lent = True
                    return number
        return None

    def close(self) -> None:
        """Moves the steps that the user keeps to private memory. Others may now fill the slots."""
        with _lending:
            self._closed, self._spare = True, None
            while self._slots:
                slot = self._slots[-1]
                if slot.is_kept_by_user():
                    copy, slot.copy_for_child = slot.copy_for_child, None
                    slot.memory.replace_with(copy or slot.memory.copy())
                else:  # a forked child never drops the block that the packer was filling
                    slot.memory.discard()
                self._slots.pop()


def _copy_for_child() -> None:
    """Copies the slots that the user keeps, just before a fork.

    The child cannot do this itself, since the parent may refill a slot before the child runs.
    """
    _lending.acquire()
    for blocks in list(_all_blocks):
        for slot in filter(_Room.is_kept_by_user, blocks._slots):
            slot.copy_for_child = slot.memory.copy()


def _after_fork_in_parent() -> None:
    try:
        for blocks in list(_all_blocks):
            for slot in blocks._slots:
                slot.copy_for_child = None
    finally:
        _stop_holding()


def _stop_holding() -> None:
    with contextlib.suppress(RuntimeError):  # this module was imported in the middle of the fork
        _lending.release()


# In the child, each arena closes its own `Blocks`.
os.register_at_fork(
    before=_copy_for_child, after_in_parent=_after_fork_in_parent, after_in_child=_stop_holding
)


class KeptSteps:
    """Counts the steps in private memory that the user still refers to, and refuses too many.

    One small array keeps its whole step alive. A list of such arrays looks harmless, but would grow
    until the kernel kills the job without a message. So filling raises once they take most of the
    memory.
    """

    def __init__(self, step_bytes: int) -> None:
        self._step_bytes = step_bytes
        self._blocks: list[Callable[[], object]] = []  # weak references
        self._steps_per_look = min(_MOST_STEPS_PER_LOOK, math.ceil(_BYTES_PER_LOOK / step_bytes))
        self._next_look = 0

    def add(self, block: Callable[[], object]) -> None:
        self._blocks.append(block)

    def check_room_for_another(self) -> None:
        if len(self._blocks) < self._next_look:
            return
        self._blocks = [block for block in self._blocks if block() is not None]
        count = len(self._blocks)
        kept = count * self._step_bytes
        # Two steps are in use in any loop.
        are_many = count > 2 and kept > _HARMLESS_BYTES
        if are_many and kept > _MOST_SHARE * (kept + least_headroom("/")):  # whatever the mount
            raise BudgetExceeded(
                f"{count:,} steps of this double buffer are still referred to. They take "
                f"{format_bytes(kept)}, and memory is nearly full. Any array or tensor of a step "
                "keeps the whole step, so copy what you collect, as in "
                'rewards.append(batch["reward"].copy()). Drop those steps, and iterate again',
                None,
            )
        self._next_look = count + self._steps_per_look
