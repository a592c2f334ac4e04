"""Finds this job's processes and what they hold, for a limit that no cgroup accounts for."""

from __future__ import annotations

import os
import re
import sys

from shmbuf.budget.limits.kernel_files import (
    UNLIMITED,
    is_absent,
    read_table,
    read_text,
    subdirectories,
)
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.reader import LimitSource, Term, UsageFrom, figures, read_limits
from shmbuf.budget.limits.shared_memory import files_in, mapped_by, names_and_sizes

# A scheduler or launcher gives all processes of a job the same value of one of these.
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PMIX_NAMESPACE")
# Unrelated jobs can have the same value of these, so they only mark parents and siblings.
_FAMILY_MARKS = ("SHMBUF_MEMORY_LIMIT", "TORCHELASTIC_RUN_ID", "MASTER_PORT")
_LAUNCHER = re.compile(r"(^|[\0/])(torchrun|torch\.distributed\.\w+|accelerate|deepspeed)\0")
_HELPER = re.compile(
    r"multiprocessing\.(resource_tracker|forkserver) |\0shmbuf\0guard\0|/cleanup_process\.py\0"
)
_MOST_FOLLOWED = 64
_ANY_SIZE = Limit("job", "memory", "", UNLIMITED - 1)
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
    for pid in members:  # the loop also visits the children that it appends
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


def job_source(limit: Limit, processes: list[int], directory: str) -> LimitSource:
    """Returns a limit on the heaps and on all shared memory, whether or not it has been touched.

    Arenas and System V segments can grow, so they are read each time.
    """
    mappings = sorted(mapped_by(processes), key=lambda each: (-each.size_bytes, each.key))
    arenas = [each for each in mappings if each.is_arena]
    # An open arena that has no name is still reached through its descriptor.
    places = ["/proc/self/fd", *sorted({os.path.dirname(each.path) for each in arenas})]
    paths = {
        (status.st_dev, status.st_ino, False): os.path.join(place, name)
        for place in places
        for name, status in files_in(place, follow_links=True)
    }
    named = [each for each in arenas if each.key in paths][:_MOST_FOLLOWED]
    segments = [each for each in mappings if each.is_system_v][:_MOST_FOLLOWED]
    closed = [each for each in arenas if each.key not in paths]
    others = [
        each
        for each in mappings
        if (each.is_system_v or each.is_arena or each.is_in(directory))
        and each not in (*named, *segments, *closed)
    ]
    # A closed arena's mapping may be mostly holes, so it counts for no more than what is mapped in.
    touched = max(read_table(f"/proc/{pid}/status").get("RssShmem", 0) for pid in processes)
    fixed = sum(size for _, size in names_and_sizes(others))
    fixed += min(touched, sum(each.size_bytes for each in closed))
    read = [figures(Term.ARENA_FILE, paths[each.key]) for each in named]
    read += [figures(Term.SEGMENT, "/proc/sysvipc/shm", str(each.inode)) for each in segments]
    return LimitSource(limit, sum(read, ()), UsageFrom.JOB, fixed, True, _running(processes))


def rss_source(limit: Limit, processes: list[int]) -> LimitSource:
    """Returns a limit on the sum of RSS, which counts a page in each process that touched it."""
    return LimitSource(limit, (), UsageFrom.JOB_RSS, 0, True, _running(processes))


def held_bytes(processes: list[int], directory: str) -> int:
    return read_limits([job_source(_ANY_SIZE, processes, directory)])[0].used_bytes or 0


def resident_bytes(processes: list[int]) -> int:
    return read_limits([rss_source(_ANY_SIZE, processes)])[0].used_bytes or 0


def _running(processes: list[int]) -> tuple[int, ...]:
    return tuple(pid for pid in processes if not is_absent(f"/proc/{pid}/statm"))
