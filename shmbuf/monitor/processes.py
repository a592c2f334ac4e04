"""The CPU and memory of the peers' processes, read from outside them."""

from __future__ import annotations

import contextlib
import time

import psutil

from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.monitor.tracker import heap_bytes
from shmbuf.support.deadline import Deadline

_MOST_WALKING_SHARE = 0.01


def cpu_seconds(pid: int) -> float | None:
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system
    return None


class HeapGauge:
    """A process's heap, with the pages that it shares since a fork divided among the sharers.

    The kernel walks all of a process's page tables to tell that, and holds up its `mmap` calls
    meanwhile. So it is asked for at most 1% of the time, and between, a cheap counter is followed.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._others_bytes = 0
        self._next_walk = Deadline(0)

    def read(self) -> int | None:
        if not (resident := heap_bytes(self._pid)):
            return None
        if self._next_walk.expired:
            started = time.monotonic()
            rollup = read_table(f"/proc/{self._pid}/smaps_rollup")
            self._next_walk = Deadline((time.monotonic() - started) / _MOST_WALKING_SHARE)
            if "Pss_Anon" in rollup:
                self._others_bytes = rollup.get("Anonymous", resident) - rollup["Pss_Anon"]
        return max(0, resident - self._others_bytes)
