"""Gathers every limit that applies here, or that is stated for another machine."""

from __future__ import annotations

import math
import os
from dataclasses import replace

from shmbuf import _native
from shmbuf.budget.limits.cgroup import (
    HIDDEN_PARENT,
    Cgroup,
    cgroup_limits,
    find_cgroup,
    is_of_cgroup,
)
from shmbuf.budget.limits.declared import (
    PRETENCE,
    declared_limit,
    pretended_limits,
    pretended_sources,
    stated_limit,
)
from shmbuf.budget.limits.host import (
    COMMIT,
    disk_type,
    host_sources,
    mount_limits,
    mount_source,
    process_limits,
    system_v_limits,
)
from shmbuf.budget.limits.job_usage import job_processes, job_source, resident_bytes, rss_source
from shmbuf.budget.limits.kernel_files import mount_of, read_mounts
from shmbuf.budget.limits.limit import (
    Held,
    Kind,
    Limit,
    PossibleLimit,
    memory_limits,
    noted,
    with_more_used,
)
from shmbuf.budget.limits.numa import NUMA, numa_sources
from shmbuf.budget.limits.reader import (
    COUNTERS_LAG_BYTES,
    LimitSource,
    Term,
    native_reader,
    read_limits,
)
from shmbuf.budget.limits.shared_memory import dead_arena_sizes, in_kubernetes, shared_in_pod
from shmbuf.budget.limits.slurm import (
    RSS_SUM,
    RSS_SUM_AT_WORST,
    Request,
    over_memory_kill,
    slurm_requests,
)
from shmbuf.support.arguments import resolve_directory
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes


class Machine:
    """This process's cgroup and mount, found once so that they can be reread cheaply."""

    def __init__(self, directory: str | os.PathLike[str] | None, on_mount: bool = True) -> None:
        mounts = read_mounts()
        self.on_mount = on_mount  # False for an anonymous arena
        self.directory = resolve_directory(directory)
        self.cgroup = find_cgroup(mounts)
        self.mount = mount_of(self.directory, mounts)
        self.dead_bytes = 0
        self.freeing = Held()

    def discount(self, held: Held) -> None:
        """Makes the limits read as they will once the arena that holds this much is gone."""
        self.freeing = held
        if isinstance(self.cgroup, Cgroup):
            self.cgroup = replace(self.cgroup, dead_arenas=(self._dead_in_memory(),))

    def discount_dead_arenas(self) -> None:
        """Makes the limits read as they will once `allocate` has freed the dead arenas."""
        sizes = dead_arena_sizes(self.directory)
        self.dead_bytes = sum(sizes)
        if self._dead_in_memory() and isinstance(self.cgroup, Cgroup):
            self.cgroup = replace(self.cgroup, dead_arenas=sizes)

    def _dead_in_memory(self) -> int:
        files = self.dead_bytes + self.freeing.file_bytes
        in_memory = 0 if not files or disk_type(self.directory) else files
        return in_memory + self.freeing.system_v_bytes

    @property
    def parents_hidden(self) -> bool:
        """Whether a limit above the container could be missed. cgroup v1 does show those limits."""
        cgroup = self.cgroup
        return isinstance(cgroup, Cgroup) and cgroup.version == 2 and cgroup.parents_hidden

    @property
    def has_job_cgroup(self) -> bool:
        return isinstance(self.cgroup, Cgroup) and self.cgroup.job_level is not None

    def kernel_sources(self) -> list[LimitSource]:
        """Returns the kernel's limits that other processes share. The mount's is the last."""
        cgroup, freed, protected = self.cgroup, self._dead_in_memory(), 0
        sources = cgroup.sources() if isinstance(cgroup, Cgroup) else []
        sources = [self._with_leftovers(x) if x.limit.name == HIDDEN_PARENT else x for x in sources]
        if isinstance(cgroup, Cgroup) and not cgroup.parents_hidden:
            protected = cgroup.protected_bytes(cgroup.levels[-1])
        sources += host_sources(protected - freed)
        sources += numa_sources(self.mount if self.on_mount else None, freed)
        return [*sources, self._mount_source()]

    def _mount_source(self) -> LimitSource:
        dead = self.dead_bytes
        note = f"{format_bytes(dead)} of dead arenas count as free" if dead else ""
        return mount_source(self.directory).plus(-dead - self.freeing.file_bytes, note)

    def stated_sources(self, memory_limit: Size | None) -> list[LimitSource]:
        """Returns the limits on the whole job that the user declares, or that Slurm does."""
        sources = [self._with_leftovers(self._on_job(x)) for x in declared_limit(memory_limit)]
        return sources + self._slurm_sources()

    def _slurm_requests(self) -> tuple[list[Request], int | None]:
        """Returns each reading of the job's request, and the cap of a cgroup that enforces it.

        A site may set the cap somewhat above the request. If the cap is far from every reading and
        Slurm made the cgroup, the variables are wrong and the cap counts. If it is a container's
        cgroup, such a cap is taken to be the whole node's.
        """
        requests, cgroup = slurm_requests(), self.cgroup
        if not (requests and isinstance(cgroup, Cgroup) and cgroup.job_level):
            return requests, None
        caps = [x for x in read_limits(cgroup.sources()) if x.limit_bytes]
        of_job = [x for x in caps if x.source.startswith(f"{cgroup.job_level}/")]
        if cgroup.is_slurm_job and of_job:
            cap = min(x.limit_bytes or 0 for x in of_job)
            near = [x for x in requests if cap <= 2 * (x.size_bytes or 0) <= 2 * cap]
            return near[-1:] or [Request(of_job[0].source, cap)], cap
        least = min((x.limit_bytes or 0 for x in caps), default=0)
        return requests, least if 0 < least <= 2 * (requests[-1].size_bytes or 0) else None

    def _slurm_sources(self) -> list[LimitSource]:
        """Returns Slurm's limits, by the largest reading, so that no job is wrongly refused."""
        requests, enforced = self._slurm_requests()
        if not requests or (size := requests[-1].size_bytes) == 0:  # which asks for the whole node
            return []
        limit = Limit("slurm", "memory", requests[-1].source, size)
        if size is None:
            return [LimitSource(replace(limit, known=False, note="cannot be made into a size"))]
        count, cgroup, sources = over_memory_kill(), self.cgroup, []
        has_cache = isinstance(cgroup, Cgroup) and cgroup.version == 2 and self.has_job_cgroup
        if count == "cgroup" and has_cache and not (enforced and enforced <= size):
            source = self._on_job(noted(limit, "OverMemoryKill counts the file cache too"))
            usage = tuple(figure for figure in source.figures if figure[0] == Term.USAGE)
            sources.append(source._replace(figures=usage))
        elif not enforced:
            sources.append(self._on_job(noted(limit, "Slurm's bare numbers are in MiB")))
        if count == "rss":  # whether or not a cgroup holds the job too
            note = "OverMemoryKill counts a page once for each process that touches it"
            sources.append(rss_source(replace(limit, name=RSS_SUM, note=note), job_processes()))
        return sources

    def moving_limits(self) -> list[Limit]:
        """Reads the kernel's limits, whose headroom other processes can take at any time."""
        *memory, mount = read_limits(self.kernel_sources(), self.directory)
        return [
            *cgroup_limits(self.cgroup, filter(is_of_cgroup, memory)),
            *(limit for limit in memory if not is_of_cgroup(limit)),
            *mount_limits(mount, self.mount),
        ]

    def limits(self, memory_limit: Size | None = None, shm_size: Size | None = None) -> list[Limit]:
        pretended = read_limits(pretended_sources(memory_limit))
        replaced = {limit.kind for limit in pretended}
        found = pretended + [limit for limit in self.moving_limits() if limit.kind not in replaced]
        if "memory" not in replaced:
            found += read_limits(self.stated_sources(memory_limit))
        if shm_size is not None:
            limit = stated_limit("declared mount", "mount", "shm_size", shm_size)
            found.append(replace(limit, used_bytes=self._mount_used()))
        unmapped = self.freeing.mapped_bytes
        return found + [
            with_more_used(x, -unmapped * (x.kind == "address_space")) for x in process_limits()
        ]

    def off_the_mount(self, limits: list[Limit]) -> list[Limit]:
        """Returns the limits on anonymous memory, given those on the mount's file."""
        if not any(limit.kind == "memory" for limit in pretended_limits()):
            limits = [limit for limit in limits if limit.name != NUMA]
            limits += read_limits(numa_sources(None, self._dead_in_memory()))
        return limits + system_v_limits(self.freeing.system_v_bytes)

    def _on_job(self, limit: Limit) -> LimitSource:
        """The job's usage is that of its cgroup if it has its own, and else of its processes."""
        if not limit.known:
            return LimitSource(limit)
        if isinstance(self.cgroup, Cgroup) and (level := self.cgroup.job_level):
            return self.cgroup.source(limit, level)._replace(is_stated=True)
        freed = min(self.freeing.mapped_bytes, self._dead_in_memory())
        return job_source(limit, job_processes(), self.directory).plus(-freed)

    def _mount_used(self) -> int | None:
        limits = pretended_limits() + read_limits([self._mount_source()], self.directory)
        return next(limit.used_bytes for limit in limits if limit.kind == "mount")

    def _leftover_bytes(self) -> int:
        """Returns the shared memory that is charged outside this container, as to its pod."""
        cgroup = self.cgroup
        if not (isinstance(cgroup, Cgroup) and cgroup.parents_hidden and cgroup.job_level):
            return 0
        on_mount = 0 if disk_type(self.directory) else self._mount_used()
        left = shared_in_pod(self.directory, on_mount) - cgroup.shared_bytes()
        return left if left >= COUNTERS_LAG_BYTES else 0

    def _with_leftovers(self, source: LimitSource) -> LimitSource:
        left = self._leftover_bytes()
        note = f"other or earlier containers' shared memory is {format_bytes(left)} of its use"
        return source.plus(left, note) if left else source

    def possible_limits(self, limits: list[Limit]) -> list[PossibleLimit]:
        """Returns the stricter limits that may hide behind these."""
        named, possible = {limit.name: limit for limit in limits if limit.limit_bytes}, []
        slurm = named.get(RSS_SUM) or named.get("slurm")
        requests, enforced = self._slurm_requests()
        is_pretended = any(limit.kind == "memory" for limit in pretended_limits())
        if (
            len(requests) > 1
            and not (enforced or is_pretended)
            and (size := requests[0].size_bytes)
        ):
            source = requests[0].source
            (least,) = read_limits([self._on_job(Limit("slurm", "memory", source, size))])
            reason = f"If this job's own request is {source}, which is {format_bytes(size)}"
            possible.append(PossibleLimit(least, reason))
        if slurm and over_memory_kill() in ("rss", "unknown"):
            worst = replace(
                slurm, name=RSS_SUM_AT_WORST, used_bytes=resident_bytes(job_processes())
            )
            reason = "If Slurm's OverMemoryKill counts the whole arena once for each process"
            possible.append(PossibleLimit(worst, reason, RSS_SUM in named))
        own = named.get("cgroup")
        unbounded = not named.keys() & {"declared", HIDDEN_PARENT}
        if own and unbounded and own.source != PRETENCE and (left := self._leftover_bytes()):
            reason = (
                f"If a pod has this container's limit too, and holds the {format_bytes(left)} of "
                "shared memory that other or earlier containers made"
            )
            possible.append(PossibleLimit(with_more_used(own, left), reason, in_kubernetes()))
        return possible


def current_limits(directory: str | os.PathLike[str] | None = None) -> tuple[Limit, ...]:
    """Returns every limit on an arena in ``directory``, read afresh."""
    return tuple(Machine(directory).limits())


def least_headroom(directory: str | None = None) -> float:
    """Returns the bytes that are left under the tightest limit on memory, or infinity."""
    limits = memory_limits(current_limits(directory))
    return min((limit.headroom_bytes or 0 for limit in limits), default=math.inf)


def writers_reader(directory: str, *, on_mount: bool) -> _native.LimitReader:
    """Opens the kernel's limits on this process, which pays for the pages that it reserves."""
    sources = Machine(directory, on_mount).kernel_sources()
    return native_reader([x for x in sources if bounds_growth(x.limit, on_mount)], directory)


def bounds_growth(limit: Limit, on_mount: bool) -> bool:
    """Whether the limit restricts how far the arena can grow.

    An anonymous arena is not on the mount, and counts against the commit limit in full from the
    start.
    """
    return on_mount or (limit.kind != "mount" and limit.name != COMMIT)


def limits_elsewhere(
    memory_limit: Size | None, shm_size: Size | None, processes: int, each_bytes: int
) -> list[Limit]:
    def stated(name: str, kind: Kind, source: str, size: Size | None, used: int) -> Limit:
        if size is None:
            return Limit(name, kind, source, known=False, note="not given")
        limit = stated_limit(name, kind, source, size)
        guess = f"in use is a guess for {processes} bare Python process(es)" if used else ""
        return noted(replace(limit, used_bytes=used), guess)

    return [
        stated("declared", "memory", "memory_limit", memory_limit, processes * each_bytes),
        stated("mount", "mount", "shm_size", shm_size, 0),
    ]
