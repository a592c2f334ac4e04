"""Finds this job's processes and what they hold, for a limit that no cgroup accounts for."""

from __future__ import annotations

import os
import re
import sys

from shmbuf.budget.limits.kernel_files import read_table, read_text, subdirectories
from shmbuf.budget.limits.shared_memory import mapped_by, names_and_sizes

# A scheduler or launcher gives all processes of a job the same value of one of these.
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE")
# Unrelated jobs can have the same value of these, so they only mark parents and siblings.
_FAMILY_MARKS = ("SHMBUF_MEMORY_LIMIT", "TORCHELASTIC_RUN_ID", "MASTER_PORT")
_LAUNCHER = re.compile(r"(^|[\0/])(torchrun|torch\.distributed\.\w+|accelerate|deepspeed)\0")
_HELPER = re.compile(
    r"multiprocessing\.(resource_tracker|forkserver) |\0shmbuf\0guard\0|/cleanup_process\.py\0"
)
_PARENT_AND_GROUP = re.compile(r".*\) \S (\d{1,10}) (\d{1,10}) ", re.DOTALL)


def job_processes() -> list[int]:
    """Lists this process, the ancestors and siblings of the same job, and all their descendants."""
    parents, groups = _process_table()
    root, marks = os.getpid(), _settings(_JOB_IDS + _FAMILY_MARKS)
    climbed = {root}
    while (parent := parents.get(root, 0)) > 1 and parent not in climbed:
        if not (_started_us(parent) or _carries(parent, marks)):
            break
        climbed.add(root := parent)

    def is_sibling(pid: int) -> bool:
        if parents[pid] != parents.get(root):
            return False
        # A shell gives each job that it starts a process group of its own.
        together = groups[pid] == groups[root] or _command(pid) == _command(root)
        return _carries(pid, marks) or (together and any(m.is_arena for m in mapped_by([pid])))

    ids = _settings(_JOB_IDS)
    members = [root, *(p for p in parents if p != root and (is_sibling(p) or _carries(p, ids)))]
    return _with_descendants(members, parents)


def _with_descendants(members: list[int], parents: dict[int, int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        children.setdefault(parent, []).append(pid)
    for pid in members:  # which grows meanwhile
        members += children.pop(pid, [])
    return sorted(set(members))


def running_workers() -> int:
    """Counts the workers below this process."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return 0  # without a look at every process of the machine
    return len(workers_below({os.getpid()}))


def workers_below(roots: set[int]) -> list[int]:
    """Lists the descendants that run Python, apart from shmbuf's and multiprocessing's own."""
    parents = _process_table()[0]
    commands = {pid: _command(pid) for pid in _with_descendants(list(roots), parents)}

    def is_worker(pid: int) -> bool:
        # A forked process has its parent's command, even if that is the fork server's.
        forked = commands[pid] == commands.get(parents[pid])
        return forked or ("python" in commands[pid] and not _HELPER.search(commands[pid]))

    return [pid for pid in commands if pid not in roots and is_worker(pid)]


def _process_table() -> tuple[dict[int, int], dict[int, int]]:
    parents, groups = {}, {}
    for path in subdirectories("/proc"):
        name = os.path.basename(path)
        if name.isdecimal() and (stat := _PARENT_AND_GROUP.match(read_text(f"{path}/stat") or "")):
            parents[int(name)], groups[int(name)] = int(stat[1]), int(stat[2])
    return parents, groups


def _settings(names: tuple[str, ...]) -> set[str]:
    return {f"{name}={os.environ[name]}" for name in names if os.environ.get(name)}


def _carries(pid: int, settings: set[str]) -> bool:
    if not settings:
        return False
    return not settings.isdisjoint((read_text(f"/proc/{pid}/environ") or "").split("\0"))


def _command(pid: int) -> str:
    return read_text(f"/proc/{pid}/cmdline") or ""


def _started_us(pid: int) -> bool:
    multiprocessing = sys.modules.get("multiprocessing.process")
    starter = multiprocessing and multiprocessing.parent_process()
    return bool((starter and starter.pid == pid) or _LAUNCHER.search(_command(pid)))


def held_bytes(processes: list[int], directory: str) -> int:
    """Adds up the heaps, and the shared memory whole: an untouched page is in nobody's RSS."""
    shared = [m for m in mapped_by(processes) if m.is_system_v or m.is_arena or m.is_in(directory)]
    return sum(map(_heap_bytes, processes)) + sum(size for _, size in names_and_sizes(shared))


def _heap_bytes(pid: int) -> int:
    """Returns a proportional share where the kernel tells it, since forked workers share much."""
    shared_out = read_table(f"/proc/{pid}/smaps_rollup").get("Pss_Anon")
    return shared_out or read_table(f"/proc/{pid}/status").get("RssAnon", 0)


def resident_bytes(processes: list[int]) -> int:
    """Adds up the RSS, in which a page counts once for each process that has touched it."""
    return sum(read_table(f"/proc/{pid}/status").get("VmRSS", 0) for pid in processes)
