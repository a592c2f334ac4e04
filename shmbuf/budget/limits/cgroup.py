"""Finds this process's memory cgroup, and the files of each visible level of it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from shmbuf.budget.limits.kernel_files import (
    UNLIMITED,
    Mount,
    is_absent,
    read_number,
    read_table,
    read_text,
    subdirectories,
)
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.reader import (
    COUNTERS_LAG_BYTES,
    Figure,
    LimitSource,
    Term,
    figures,
    read_limits,
)
from shmbuf.support.text import format_bytes

_MEMBERSHIP = "/proc/self/cgroup"
_MOST_SEARCHED = 4096
# A job's directory is job_ID, or has an opaque name and holds the steps.
_SLURM_JOB = re.compile(r".*slurm.*?(/job_\d+(?=/|$)|(?=/step_\w+))")

HIDDEN_PARENT = "hidden parent"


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

    def sources(self) -> list[LimitSource]:
        """Returns every cap of every level, since one can be set at any time."""
        sources = []
        for height, directory in enumerate(self.levels):
            for cap_file, usage_file in _FILES[self.version].caps:
                path = f"{directory}/{cap_file}"
                if not is_absent(path) and (height == 0 or self._caps_children(directory)):
                    note = "past it the job is slowed to a crawl" * (cap_file == "memory.high")
                    limit = Limit(_level_name(height), "memory", path, note=note)
                    cap = figures(Term.LIMIT, path)
                    sources.append(self.source(limit, directory, cap, usage_file))
        stat, key = f"{self.levels[-1]}/memory.stat", "hierarchical_memory_limit"
        if self.version == 1 and self.parents_hidden and key in read_table(stat):
            note = "what its other children use is hidden, so less may be left"
            limit = Limit(HIDDEN_PARENT, "memory", stat, note=note)
            sources.append(self.source(limit, self.levels[-1], figures(Term.LIMIT, stat, key)))
        return sources

    def _caps_children(self, directory: str) -> bool:
        return self.version == 2 or read_number(f"{directory}/memory.use_hierarchy") != 0

    def source(
        self, limit: Limit, directory: str, cap: tuple[Figure, ...] = (), usage_file: str = ""
    ) -> LimitSource:
        """Returns a limit on what the level in ``directory`` holds."""
        files, stat = _FILES[self.version], f"{directory}/memory.stat"
        usage_file = usage_file or files.caps[0][1]
        read = cap + figures(Term.USAGE, f"{directory}/{usage_file}")
        read += figures(Term.CACHE, stat, *files.cache) + figures(Term.DIRTY, stat, *files.dirty)
        if self.version == 2:
            read += figures(Term.SWAP, f"{directory}/memory.swap.current")
            read += figures(Term.SWAP_FREE, stat, "swapcached")
        else:
            read += figures(Term.KERNEL, f"{directory}/memory.kmem.usage_in_bytes")
            read += () if "memsw" in usage_file else figures(Term.SWAP, stat, "total_swap")
        dead = self._dead_among(read_table(stat).get(files.shared, 0)) if self.dead_arenas else 0
        source = LimitSource(limit, read, extra_bytes=-dead)
        if self.protected_bytes(directory, 0):  # an upper bound, to skip the next read
            spare = read_limits([source])[0].headroom_bytes
            if kept := self.protected_bytes(directory, UNLIMITED if spare is None else spare):
                # It keeps the kernel's own caches too, so those are left out.
                note = f"memory.min keeps {format_bytes(kept)} of file cache in use"
                return source.plus(kept, note)
        slab = figures(Term.SLAB, stat, "slab_reclaimable") + figures(Term.SHARED, stat, "shmem")
        return source._replace(figures=read + slab) if self.version == 2 else source

    def _dead_among(self, shared_bytes: int) -> int:
        """Returns how much of a level's shared memory belongs to dead arenas.

        Each arena is taken to be charged to one level as a whole.
        """
        dead = 0
        for size in sorted(self.dead_arenas, reverse=True):
            dead += size if dead + size <= shared_bytes + COUNTERS_LAG_BYTES else 0
        return min(dead, shared_bytes)

    def protected_bytes(self, directory: str, spare_bytes: int = UNLIMITED) -> int:
        """Returns the file cache below that level which the kernel will not give to this job."""
        if self.version == 1:
            return 0
        return _protected_cache(directory, self.levels[0], self.recursive_protection, spare_bytes)

    @property
    def is_slurm_job(self) -> bool:
        return bool(_SLURM_JOB.match(self.levels[0]))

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

    def oom_kills(self) -> dict[str, int]:
        """Returns the kills so far, by the file of each level that counts them."""
        paths = [f"{directory}/{_FILES[self.version].events}" for directory in self.levels]
        counts = {path: read_table(path).get("oom_kill") for path in paths}
        return {path: count for path, count in counts.items() if count is not None}


def _level_name(height: int) -> str:
    return {0: "cgroup", 1: "cgroup parent"}.get(height, f"cgroup parent {height}")


def is_of_cgroup(limit: Limit) -> bool:
    return limit.name.startswith(("cgroup", HIDDEN_PARENT))


def without_repeats(limits: Iterable[Limit]) -> list[Limit]:
    """Keeps each level's tightest cap, and a hidden parent only if no visible cap is as low."""
    kept: dict[tuple[str, bool], Limit] = {}
    for limit in limits:
        other = kept.setdefault((limit.name, limit.known), limit)
        if (limit.headroom_bytes or 0) < (other.headroom_bytes or 0):
            kept[limit.name, limit.known] = limit
    caps = [x.limit_bytes or UNLIMITED for x in kept.values() if x.name.startswith("cgroup")]
    lowest = min(caps, default=UNLIMITED)
    return [x for x in kept.values() if x.name != HIDDEN_PARENT or (x.limit_bytes or 0) < lowest]


def cgroup_limits(cgroup: Cgroup | Unreachable, read: Iterable[Limit]) -> list[Limit]:
    """Returns what a report shows of the cgroup, given what its sources read as."""
    if isinstance(cgroup, Unreachable):
        return [Limit("cgroup", "memory", _MEMBERSHIP, known=False, note=cgroup.reason)]
    found = without_repeats(x for x in read if x.limit_bytes is not None or not x.known)
    return found or [Limit("cgroup", "memory", cgroup.levels[0], note="no limit is visible")]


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
    """Returns the path from the mount point down to this process's cgroup."""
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
    """Whether cgroups are hidden above this mount, as in a container.

    The true root has no memory.max under v2, and is the only level with a release_agent under v1.
    """
    if version == 2:
        return not is_absent(f"{mount.point}/memory.max")
    return is_absent(f"{mount.point}/release_agent")


def _protected_cache(
    directory: str, own: str, recursive: bool, spare: int, granted: int = UNLIMITED
) -> int:
    """Adds up the cache below ``directory`` that ``memory.min`` keeps at its limit.

    A cgroup is protected up to what its parent has been ``granted``. With the ``recursive`` mount
    option its children inherit that, and otherwise they must claim it. In the cgroups above ``own``
    the arena takes the cache's place under the floor, if ``spare``, the headroom with all cache
    gone, lets them grow past that floor.
    """
    floors = {
        child: floor
        for child in subdirectories(directory)
        if (floor := min(granted, read_number(f"{child}/memory.min") or 0))
    }
    kept = 0
    for child in sorted(floors, key=lambda child: f"{own}/".startswith(f"{child}/")):  # ours last
        floor, stat = floors[child], read_table(f"{child}/memory.stat")
        cache = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        rest = max(0, (read_number(f"{child}/memory.current") or 0) - cache)
        ours = f"{own}/".startswith(f"{child}/")
        if (ours and floor - rest < spare - kept) or (not recursive and _is_divided(child)):
            kept += min(floor, _protected_cache(child, own, recursive, spare - kept, floor))
        else:
            kept += min(cache, max(0, floor - rest))
    return kept


def _is_divided(directory: str) -> bool:
    return any(read_number(f"{each}/memory.min") is not None for each in subdirectories(directory))
