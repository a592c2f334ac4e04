"""Limits that somebody states and the kernel does not show: the user's, Slurm's, a test's."""

from __future__ import annotations

import contextlib
import os
import re
from typing import TypeAlias

from shmbuf.budget.cgroup import Cgroup, Unreachable
from shmbuf.budget.kernel_files import read_table, read_text
from shmbuf.budget.limit import Limit
from shmbuf.budget.sizes import MIB, parse_size
from shmbuf.errors import SchemaError

Size: TypeAlias = int | float | str

# Set by shmbuf.testing. They are in the environment so that child processes pretend too.
PRETENDED = {"memory": "_SHMBUF_PRETEND_MEMORY", "mount": "_SHMBUF_PRETEND_MOUNT"}

_SLURM_REQUESTS = (
    ("SLURM_MEM_PER_NODE", ()),
    ("SLURM_MEM_PER_CPU", ("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_PER_TASK")),
    ("SLURM_MEM_PER_GPU", ("SLURM_GPUS_ON_NODE",)),
)


def cap_bytes(size: Size, name: str) -> int:
    if (cap := parse_size(size, name)) == 0:
        raise SchemaError(f"{name} must be above 0; leave it out where there is no limit")
    return cap


def declared_limit(memory_limit: Size | None) -> list[Limit]:
    source = "memory_limit"
    if memory_limit is None:
        source = "SHMBUF_MEMORY_LIMIT"
        if not (memory_limit := os.environ.get(source, "").strip()):
            return []
    return [Limit("declared", "memory", source, cap_bytes(memory_limit, source))]


def slurm_limit(visible: list[Limit]) -> list[Limit]:
    """The job's request, unless a cgroup enforces it: a site may allow somewhat more."""
    request = _slurm_request()
    if request is None:
        return []
    source, cap = request
    if cap is None:
        return [Limit("slurm", "memory", source, known=False, note="cannot be made into a size")]
    enforced = any(limit.limit_bytes and limit.limit_bytes <= 2 * cap for limit in visible)
    # --mem=0 asks for the whole node.
    return [] if enforced or cap == 0 else [Limit("slurm", "memory", source, cap)]


def _slurm_request() -> tuple[str, int | None] | None:
    for variable, counters in _SLURM_REQUESTS:
        if not (text := os.environ.get(variable, "").strip()):
            continue
        try:
            each = parse_size(text) * (MIB if text.isdigit() else 1)
        except SchemaError:
            return variable, None
        if not counters:
            return variable, each
        for counter in counters:
            # A list such as "4(x2),8" does not say which entry is this node's, unless it has one.
            if count := re.fullmatch(r"([0-9]{1,6})(\(x\d+\))?", os.environ.get(counter, "")):
                return f"{variable} x {counter}", each * int(count[1])
        return variable, None
    return None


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


def pretended_limits() -> list[Limit]:
    limits = []
    for kind in ("memory", "mount"):
        if figures := re.fullmatch(r"([0-9]+) ([0-9]+)", os.environ.get(PRETENDED[kind], "")):
            name = "cgroup" if kind == "memory" else "mount"
            limits.append(Limit(name, kind, "pretend_limits", int(figures[1]), int(figures[2])))
    return limits
