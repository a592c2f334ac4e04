"""The ``timeout`` that every wait takes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from shmbuf.support.arguments import real_number


class Deadline:
    """The moment at which a timeout ends, so that several waits can share one timeout.

    Args:
        timeout: The seconds allowed. With None or infinity it never expires.
        started: When the timeout began, by `time.monotonic`. The default is now.

    Attributes:
        timeout: The seconds allowed, as a float, which is infinite if there is no limit.

    Raises:
        SchemaError: ``timeout`` is negative, or is not a number.
    """

    def __init__(self, timeout: float | None, started: float | None = None) -> None:
        forever = timeout is None or timeout == math.inf
        self.timeout = math.inf if forever else real_number("timeout", timeout)
        self._end = (time.monotonic() if started is None else started) + self.timeout

    @property
    def left(self) -> float:
        """The seconds that are left. It is 0 once the deadline has passed."""
        return max(0.0, self._end - time.monotonic())

    @property
    def expired(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() >= self._end


def poll(condition: Callable[[], bool], timeout: float) -> bool:
    """Tests ``condition`` until it holds or the timeout ends, and returns whether it held.

    This is for conditions that nobody signals, such as a file lock becoming free.
    """
    deadline, pause = Deadline(timeout), 0.001
    while not condition():
        if deadline.expired:
            return False
        time.sleep(min(pause, deadline.left))
        pause = min(2 * pause, 0.02)
    return True
