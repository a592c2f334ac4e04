"""The ``timeout`` that every wait takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from shmbuf.support.arguments import real_number


class Deadline:
    """The time at which a timeout ends, on `time.monotonic`. ``None`` never expires."""

    def __init__(self, timeout: float | None, started: float | None = None) -> None:
        forever = timeout is None or timeout == math.inf
        self.timeout = math.inf if forever else real_number("timeout", timeout)
        self._end = (time.monotonic() if started is None else started) + self.timeout

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._end


def poll(condition: Callable[[], bool], timeout: float) -> bool:
    """Waits for something that nobody signals, such as a file lock."""
    deadline, pause = Deadline(timeout), 0.001
    while not condition():
        if deadline.expired:
            return False
        time.sleep(min(pause, deadline.left))
        pause = min(2 * pause, 0.02)
    return True
