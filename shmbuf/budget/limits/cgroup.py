"""Finds this process's memory cgroup, and reads the headroom at each visible level of it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from shmbuf.budget.limits.gauge import Gauge, Reading
from shmbuf.budget.limits.kernel_files import (
    UNLIMITED,
    Mount,
    is_absent,
    read_number,
    read_table,
    read_text,
    subdirectories,
)
from shmbuf.budget.limits.limit import Limit, kernel_cache, noted
from shmbuf.budget.limits.protection import protected_cache
from shmbuf.support.text import format_bytes

_MEMBERSHIP = "/proc/self/cgroup"
_MOST_SEARCHED = 4096
_PAGE_OVER_BUFFER_HEAD = 40  # 4,096 bytes over 104
# A job's directory is job_ID, or has an opaque name and holds the steps.
_SLURM_JOB = re.compile(r".*slurm.*?(/job_\d+(?=/|$)|(?=/step_\w+))")

HIDDEN_PARENT = "hidden parent"
COUNTERS_LAG_BYTES = 2 << 20


class _Files(NamedTuple):
    caps: tuple[tuple[str, str], ...]  # each limit with the usage that it bounds
    cache: tuple[str, ...]
    dirty: tuple[str, ...]
    events: str
    shared: str


# Only the two file lists are cache. The keys "file" and "cache" hold shared memory too.
_FILES = {
    1: _Files(
        (
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            ("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"),
        ),
        ("total_active_file", "total_inactive_file"),
        ("total_dirty", "total_writeback"),
        "memory.oom_control",
        "total_shmem",
    ),
    2: _Files(
        (("memory.max", "memory.current"), ("memory.high", "memory.current")),
        ("active_file", "inactive_file"),
        ("file_dirty", "file_writeback"),
        "memory.events",
        "shmem",
    ),
}


class Unreachable(NamedTuple):
    """Why this process's cgroup cannot be read."""

    reason: str


@dataclass(frozen=True)
class Cgroup:
    version: int
    levels: tuple[str, ...]  # directories, from this process's own up to the mount point
    parents_hidden: bool
    recursive_protection: bool = False
    dead_arenas: tuple[int, ...] = ()  # the sizes of those that count as freed already

    def limits(self) -> list[Limit]:
        """Returns the limit of each level that has one, since siblings use up a parent's."""
        found = [
            limit
            for height, directory in enumerate(self.levels)
            if height == 0 or self._caps_children(directory)
            for limit in self._level_limits(height, directory)
        ]
        if self.version == 1:
            found += self._hidden_parent(found)
        if found:
            return found
        return [Limit("cgroup", "memory", self.levels[0], note="no limit is visible")]

    def _caps_children(self, directory: str) -> bool:
        return self.version == 2 or read_number(f"{directory}/memory.use_hierarchy") != 0

    def _level_limits(self, height: int, directory: str) -> list[Limit]:
        name, capped, unread = _level_name(height), [], []
        for cap_file, usage_file in _FILES[self.version].caps:
            source = f"{directory}/{cap_file}"
            cap = read_number(source)
            if cap is None and not is_absent(source):
                unread.append(Limit(name, "memory", source, known=False, note="cannot be read"))
            elif cap is not None and cap < UNLIMITED:
                note = "past it the job is slowed to a crawl" if cap_file == "memory.high" else ""
                limit = Limit(name, "memory", source, cap, note=note)
                capped.append(self._with_usage(limit, directory, usage_file))
        return sorted(capped, key=lambda limit: limit.headroom_bytes or 0)[:1] + unread[:1]

    def _with_usage(self, limit: Limit, directory: str, usage_file: str) -> Limit:
        usage = read_number(f"{directory}/{usage_file}")
        if usage is None or usage >= UNLIMITED:
            return replace(limit, note=f"{usage_file} cannot be read, so less may be left")
        files, stat = _FILES[self.version], read_table(f"{directory}/memory.stat")
        cache = min(usage, sum(stat.get(key, 0) for key in files.cache))
        spare = (limit.limit_bytes or UNLIMITED) - usage + cache
        if protected := min(cache, self.protected_bytes(directory, spare)):
            cache -= protected
            kept = f"memory.min keeps {format_bytes(protected)} of file cache in use"
            limit = noted(limit, kept)
        dirty = min(cache, sum(stat.get(key, 0) for key in files.dirty))
        shared = stat.get(files.shared, 0)
        freed = self._dead_among(shared)
        if self.version == 1:
            # It does not tell its kernel memory apart, but written pages have buffer heads there.
            kernel = read_number(f"{directory}/memory.kmem.usage_in_bytes") or 0
            freed += kernel_cache(min(kernel, dirty // _PAGE_OVER_BUFFER_HEAD), 0)
        elif not protected:
            freed += kernel_cache(stat.get("slab_reclaimable", 0), shared)
        return replace(limit, used_bytes=max(0, usage - cache - freed), dirty_bytes=dirty)

    def _dead_among(self, shared_bytes: int) -> int:
        """Returns the dead arenas' part of a level's shared memory. One level has all of each."""
        dead = 0
        for size in sorted(self.dead_arenas, reverse=True):
            dead += size if dead + size <= shared_bytes + COUNTERS_LAG_BYTES else 0
        return min(dead, shared_bytes)

    def gauges(self) -> list[Gauge]:
        """Returns one for every cap of every visible level, since one can be set at any time."""
        gauges = []
        for height, directory in enumerate(self.levels):
            for cap_file, usage_file in _FILES[self.version].caps:
                cap = Reading(f"{directory}/{cap_file}")
                if cap.read() and (height == 0 or self._caps_children(directory)):
                    gauges.append(self.gauge(_level_name(height), (cap,), directory, usage_file))
        return gauges

    def gauge(
        self, name: str, limit: int | tuple[Reading], directory: str, usage_file: str = ""
    ) -> Gauge:
        files = _FILES[self.version]
        usage = Reading(f"{directory}/{usage_file or files.caps[0][1]}")
        cache = Reading(f"{directory}/memory.stat", files.cache)
        cap = limit if isinstance(limit, int) else limit[0].read()
        protected = self.protected_bytes(directory, cap - usage.read() + cache.read())
        return Gauge(name, limit, (usage,), (cache,), protected)

    def protected_bytes(self, directory: str, spare_bytes: int = UNLIMITED) -> int:
        """Returns the file cache below that level which the kernel will not give to this job."""
        if self.version == 1:
            return 0
        return protected_cache(directory, self.levels[0], self.recursive_protection, spare_bytes)

    def _hidden_parent(self, visible: list[Limit]) -> list[Limit]:
        source = f"{self.levels[0]}/memory.stat"
        cap = read_table(source).get("hierarchical_memory_limit", UNLIMITED)
        caps = [limit.limit_bytes for limit in visible if limit.limit_bytes is not None]
        if cap >= min(caps, default=UNLIMITED):
            return []
        note = "what its other children use is hidden, so less may be left"
        limit = Limit(HIDDEN_PARENT, "memory", source, cap, note=note)
        return [self._with_usage(limit, self.levels[-1], "memory.usage_in_bytes")]

    @property
    def job_level(self) -> str | None:
        """The directory of the Slurm job or the container; None in a cgroup shared with others."""
        if job := _SLURM_JOB.match(self.levels[0]):
            return job[0] if job[0] in self.levels else self.levels[-1]
        # Where Slurm makes no cgroups, all of a node's jobs stay in that of its daemon.
        shared = "slurmd" in self.levels[0]
        return self.levels[-1] if self.parents_hidden and not shared else None

    def shared_bytes(self) -> int:
        """Returns the shared memory that is charged to the topmost visible level."""
        shared = read_table(f"{self.levels[-1]}/memory.stat").get(_FILES[self.version].shared, 0)
        return shared - self._dead_among(shared)

    def job_usage(self) -> int | None:
        """Returns what `job_level` holds."""
        if (directory := self.job_level) is None:
            return None
        usage_file = _FILES[self.version].caps[0][1]
        return self._with_usage(Limit("", "memory", ""), directory, usage_file).used_bytes

    def oom_kills(self) -> dict[str, int]:
        """Returns the kills so far, by the file of each level that counts them."""
        paths = [f"{directory}/{_FILES[self.version].events}" for directory in self.levels]
        counts = {path: read_table(path).get("oom_kill") for path in paths}
        return {path: count for path, count in counts.items() if count is not None}


def _level_name(height: int) -> str:
    return {0: "cgroup", 1: "cgroup parent"}.get(height, f"cgroup parent {height}")


def cgroup_limits(cgroup: Cgroup | Unreachable) -> list[Limit]:
    if isinstance(cgroup, Unreachable):
        return [Limit("cgroup", "memory", _MEMBERSHIP, known=False, note=cgroup.reason)]
    return cgroup.limits()


def find_cgroup(mounts: list[Mount]) -> Cgroup | Unreachable:
    membership = _membership()
    if membership is None:
        return Unreachable("it cannot be read, or names no memory cgroup")
    version, path = membership
    candidates = [
        mount
        for mount in mounts
        if (mount.type == "cgroup2" and version == 2)
        or (mount.type == "cgroup" and version == 1 and "memory" in mount.options)
    ]
    # The shortest root shows the most ancestors.
    for mount in sorted(candidates, key=lambda mount: len(mount.root)):
        point, below = mount.point.rstrip("/"), _below(mount, _components(path))
        if below is not None and not is_absent("/".join([point, *below])):
            levels = tuple("/".join([point, *below[:n]]) for n in range(len(below), -1, -1))
            recursive = "memory_recursiveprot" in mount.options
            return Cgroup(version, levels, _has_parent(version, mount), recursive)
    if not candidates:
        return Unreachable("no cgroup file system with the memory controller is mounted")
    return Unreachable(f"{path} is outside what is mounted at {candidates[0].point}")


def _membership() -> tuple[int, str] | None:
    """Returns the version and the path. A hybrid host lists both, and v1 wins if it has memory."""
    unified = None
    for line in (read_text(_MEMBERSHIP) or "").split("\n"):
        parts = line.split(":", 2)
        if len(parts) == 3 and parts[2].startswith("/"):
            if "memory" in parts[1].split(","):
                return 1, parts[2]
            if parts[:2] == ["0", ""]:
                unified = 2, parts[2]
    return unified


def _components(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


def _below(mount: Mount, path: list[str]) -> list[str] | None:
    """Returns the way from the mount point down to this process's cgroup."""
    root = _components(mount.root)
    if path[: len(root)] == root:
        return None if ".." in path[len(root) :] else path[len(root) :]
    if set(root) == {".."} and ".." not in path:
        return _search(mount.point.rstrip("/"), len(root), path)
    return None


def _search(point: str, depth: int, path: list[str]) -> list[str] | None:
    """Finds our cgroup in a mount whose root is ``depth`` unnamed steps above our namespace."""
    directories = [point]
    for _ in range(depth):
        directories = [child for d in directories for child in subdirectories(d)][:_MOST_SEARCHED]
    for directory in directories:
        own = "/".join([directory, *path])
        if str(os.getpid()) in (read_text(f"{own}/cgroup.procs") or "").split():
            return _components(own.removeprefix(point))
    return None


def _has_parent(version: int, mount: Mount) -> bool:
    """Tells a mount from the true root, which has no memory.max on v2, a release_agent on v1."""
    if version == 2:
        return not is_absent(f"{mount.point}/memory.max")
    return is_absent(f"{mount.point}/release_agent")
