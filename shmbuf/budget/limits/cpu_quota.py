"""Reads how much processor time this process's cgroups allow it."""

from __future__ import annotations

import functools
import math
from pathlib import PurePosixPath

from shmbuf.budget.limits.kernel_files import read_text

# By the controller that a line of /proc/self/cgroup names: the mount, and the quota and its period.
_QUOTA_FILES = {
    "": ("/sys/fs/cgroup", ("cpu.max",)),
    "cpu": ("/sys/fs/cgroup/cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
}


@functools.cache
def cpu_quota() -> float:
    """The CPUs' worth of the tightest quota, such as ``docker run --cpus`` sets, or infinity."""
    tightest = math.inf
    for line in (read_text("/proc/self/cgroup") or "").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            (mount, names), own = _QUOTA_FILES[controller], PurePosixPath(path)
            for level in (own, *own.parents):
                texts = (read_text(f"{mount}{level}/{name}") or "" for name in names)
                numbers = [int(word) for text in texts for word in text.split() if word.isdecimal()]
                if len(numbers) == 2 and all(numbers):
                    tightest = min(tightest, numbers[0] / numbers[1])
    return tightest
