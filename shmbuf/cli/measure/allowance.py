"""Keeps the cost of measuring to a share of one core."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator


class Allowance:
    """A token bucket of CPU time, which fills at ``share`` of a core and may be overdrawn."""

    def __init__(self, share: float, burst_seconds: float) -> None:
        self._share, self._most = share, burst_seconds
        self._balance, self._at = burst_seconds, time.monotonic()
        self.last_cost = self.spent = 0.0

    @property
    def balance(self) -> float:
        now = time.monotonic()
        # The bucket holds at least twice the last cost, so that costly work can be saved up for.
        most = max(self._most, 2 * self.last_cost)
        self._balance, self._at = min(most, self._balance + self._share * (now - self._at)), now
        return self._balance

    def seconds_in_debt(self) -> float:
        return max(0.0, -self.balance / self._share)

    def spend(self, seconds: float) -> None:
        self._balance, self.last_cost = self.balance - seconds, seconds
        self.spent += seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self.spend(time.thread_time() - started)
