"""What this job holds, for a limit that no cgroup accounts for."""

from __future__ import annotations

import contextlib
import os
import re

from shmbuf.budget.limits.cgroup import Cgroup, Unreachable
from shmbuf.budget.limits.kernel_files import read_table, read_text


def job_usage(cgroup: Cgroup | Unreachable, directory: str) -> int:
    """What counts against a stated limit: the job's cgroup if it has one, else its processes."""
    if isinstance(cgroup, Cgroup) and (usage := cgroup.job_usage()) is not None:
        return usage
    import psutil

    processes = ["self"]
    with contextlib.suppress(psutil.Error, OSError):
        processes += [str(child.pid) for child in psutil.Process().children(recursive=True)]
    return sum(map(_heap_bytes, processes)) + _mapped_bytes(directory)


def _heap_bytes(process: str) -> int:
    """Proportional where the kernel tells, since forked workers share most of their heap."""
    shared_out = read_table(f"/proc/{process}/smaps_rollup").get("Pss_Anon")
    return shared_out or read_table(f"/proc/{process}/status").get("RssAnon", 0)


def _mapped_bytes(directory: str) -> int:
    """Files of the mount that this process maps, whole: an untouched page is in nobody's RSS."""
    ends: dict[str, int] = {}
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) ...s ([0-9a-f]+) \S+ (\d+) +"
    inside = re.escape(os.path.realpath(directory).rstrip("/") + "/")
    maps = read_text("/proc/self/maps") or ""
    for start, end, offset, inode in re.findall(pattern + inside, maps, re.MULTILINE):
        ends[inode] = max(ends.get(inode, 0), int(offset, 16) + int(end, 16) - int(start, 16))
    return sum(ends.values())
