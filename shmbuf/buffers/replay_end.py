"""The replay buffer's state, as the guard and snapshots reach it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from shmbuf import _native
from shmbuf.buffers.replay.sampler import seeds
from shmbuf.buffers.replay.state import ReplayEnd

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["ReplayEnd", "has_final", "seeds"]


def has_final(flags: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Which rows of a store-once buffer end an episode, and so have a final observation."""
    ends: NDArray[np.bool_] = flags & (_native.ROW_ENDS | _native.ROW_INVALID) == _native.ROW_ENDS
    return ends
