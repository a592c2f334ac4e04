"""Refuses to fill more private memory once the steps that a learner keeps have taken most of it.

One small array keeps its whole step. A list of such arrays looks harmless, and would otherwise grow
until the kernel kills the job without a word.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from shmbuf.errors import BudgetExceeded
from shmbuf.support.forking import importing
from shmbuf.support.text import format_bytes

_HARMLESS_BYTES = 32 << 20
_BYTES_PER_LOOK, _MOST_STEPS_PER_LOOK = 8 << 20, 256
_MOST_SHARE = 0.8  # of the memory that would be free without them


class KeptSteps:
    """The steps in private memory that only the learner still refers to."""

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
        if count > 2 and kept > _HARMLESS_BYTES and kept > _MOST_SHARE * (kept + _headroom()):
            raise BudgetExceeded(
                f"{count:,} steps of this double buffer are still referred to. They take "
                f"{format_bytes(kept)}, and memory is nearly full. Any array or tensor of a step "
                "keeps the whole step, so copy what you collect, as in "
                'rewards.append(batch["reward"].copy()). Drop those steps, and iterate again',
                None,
            )
        self._next_look = count + self._steps_per_look


def _headroom() -> float:
    with importing:
        from shmbuf.budget.limits.limit import memory_limits
        from shmbuf.budget.limits.machine import current_limits

    limits = memory_limits(current_limits("/"))  # the mount plays no part
    return min((limit.headroom_bytes or 0 for limit in limits), default=math.inf)
