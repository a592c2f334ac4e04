"""Pacing: which side of a replay buffer is ahead, and which sampler is next."""

from __future__ import annotations

import math
import threading
import time

from shmbuf import _native
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.format import words
from shmbuf.spec.options import Pacing

# A waiter renews its place each time it checks. If it has not for this long, it is stopped or dead.
_PLACE_KEPT_NS = 200_000_000


class Pacer:
    """Keeps the rows sampled in proportion to the rows added.

    Adding rows earns credit, and sampling spends it. The sampler that has waited longest announces
    how many rows it wants, and the others leave it that much credit. Otherwise small samples would
    use up all credit as it comes. A wrong or lost announcement changes only who goes first, and
    never the ratio.
    """

    def __init__(self, pacing: Pacing, storage: ReplayStorage, control: _native.Words) -> None:
        self._pacing, self._storage, self._control = pacing, storage, control
        self._thread = threading.local()

    def _credit(self) -> float:
        """How many sampled rows the readers are behind the writers."""
        added = self._storage.native.totals()[1] - self._storage.spec.min_size
        return added * self._pacing.samples_per_insert - self._control[words.DELIVERED]

    def writer_wait_reason(self) -> str:
        """Says why a writer must wait, or returns "" if it may add one more step."""
        step = self._storage.envs * self._pacing.samples_per_insert
        excess = self._credit() + step - self._pacing.tolerance
        if excess <= 0 or self._control.compare_exchange(words.GRANT, 1, 0):
            return ""
        return f"pacing holds writers back until {math.ceil(excess):,} more rows are sampled"

    def grant_a_step(self) -> bool:
        """Lets writers add one step beyond the tolerance, for a sampler that needs more rows.

        Returns False if the last such grant is still unused.
        """
        return self._control.compare_exchange(words.GRANT, 0, 1)

    def reader_wait_reason(self, rows: int, *, take_turns: bool) -> str:
        """Says why a sampler must wait, or returns "" if it may sample that many rows now."""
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
        """Gives up the first place in the queue, and returns whether the caller had it.

        A caller that was not ``served`` keeps the time at which it began to wait, for its next try.
        """
        since = self._waiting_since
        if served:
            self._thread.since = 0
        return bool(since) and self._control.compare_exchange(words.QUEUE_SINCE, since, 0)
