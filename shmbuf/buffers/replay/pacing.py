"""Pacing: which side of a replay buffer is ahead, and which sampler is next."""

from __future__ import annotations

import math
import threading
import time

from shmbuf import _native
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.format import words
from shmbuf.spec.options import Pacing

# A waiter renews its place at each look. One that has not for this long is stopped or dead.
_PLACE_KEPT_NS = 200_000_000


class Pacer:
    """Holds the rows sampled to the rows added.

    The sampler that has waited longest announces its rows, and the others leave it that credit, or
    small samples would take all of it as it comes. The announcement is advice: a wrong or lost one
    changes who goes first, and never the ratio.
    """

    def __init__(self, pacing: Pacing, storage: ReplayStorage, control: _native.Words) -> None:
        self._pacing, self._storage, self._control = pacing, storage, control
        self._thread = threading.local()

    def _credit(self) -> float:
        """How many sampled rows the readers are behind the writers."""
        added = self._storage.native.totals()[1] - self._storage.spec.min_size
        return added * self._pacing.samples_per_insert - self._control[words.DELIVERED]

    def writer_wait_reason(self) -> str:
        """Empty if one more step is within the tolerance, or a starved sampler has asked for it."""
        step = self._storage.envs * self._pacing.samples_per_insert
        excess = self._credit() + step - self._pacing.tolerance
        if excess <= 0 or self._control.compare_exchange(words.GRANT, 1, 0):
            return ""
        return f"pacing holds writers back until {math.ceil(excess):,} more rows are sampled"

    def grant_a_step(self) -> bool:
        """Lets one step through, for a sampler that only more rows can help. False if one waits."""
        return self._control.compare_exchange(words.GRANT, 0, 1)

    def reader_wait_reason(self, rows: int, *, take_turns: bool) -> str:
        """Empty if the caller may sample that many rows now."""
        wanted = rows + (self._rows_ahead() if take_turns else 0)
        if (short := wanted - self._credit() - self._pacing.tolerance) <= 0:
            return ""
        more = math.ceil(short / self._pacing.samples_per_insert)
        return f"pacing holds readers back until {more:,} more rows have been added"

    @property
    def _waiting_since(self) -> int:
        return getattr(self._thread, "since", 0)

    def _rows_ahead(self) -> int:
        since = self._control[words.QUEUE_SINCE]
        if not since or 0 < self._waiting_since <= since:
            return 0
        renewed = abs(time.monotonic_ns() - self._control[words.QUEUE_SEEN]) < _PLACE_KEPT_NS
        return self._control[words.QUEUE_ROWS] if renewed else 0

    def queue(self, rows: int) -> None:
        """Takes or renews the first place, unless another sampler has waited longer."""
        self._thread.since = self._waiting_since or time.monotonic_ns()
        if not self._rows_ahead():
            self._control[words.QUEUE_ROWS] = rows
            self._control[words.QUEUE_SEEN] = time.monotonic_ns()
            self._control[words.QUEUE_SINCE] = self._waiting_since

    def leave_queue(self, *, served: bool) -> bool:
        """Returns whether the caller was first. Unserved, it keeps its seniority for a retry."""
        since = self._waiting_since
        if served:
            self._thread.since = 0
        return bool(since) and self._control.compare_exchange(words.QUEUE_SINCE, since, 0)
