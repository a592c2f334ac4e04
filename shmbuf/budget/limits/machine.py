"""Gathers every limit that applies here, or that is stated for another machine."""

from __future__ import annotations

import os
from dataclasses import replace

from shmbuf.budget.limits.cgroup import (
    COUNTERS_LAG_BYTES,
    HIDDEN_PARENT,
    Cgroup,
    cgroup_limits,
    find_cgroup,
)
from shmbuf.budget.limits.declared import PRETENCE, declared_limit, pretended_limits, stated_limit
from shmbuf.budget.limits.gauge import Gauge
from shmbuf.budget.limits.host import (
    disk_type,
    host_gauges,
    host_limits,
    mount_limits,
    process_limits,
)
from shmbuf.budget.limits.job_usage import held_bytes, job_processes, resident_bytes
from shmbuf.budget.limits.kernel_files import mount_of, read_mounts
from shmbuf.budget.limits.limit import Doubt, Held, Kind, Limit, noted
from shmbuf.budget.limits.numa import numa_gauges, numa_limits
from shmbuf.budget.limits.shared_memory import dead_arena_sizes, in_kubernetes, shared_in_pod
from shmbuf.budget.limits.slurm import RSS_SUM, RSS_SUM_AT_WORST, adds_up_rss, slurm_limit
from shmbuf.support.directory import resolve_directory
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes


class Machine:
    """This process's cgroup and mount, found once so that they can be reread cheaply."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        mounts = read_mounts()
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
        """Whether a limit above the container could be missed. cgroup v1 gives those away."""
        cgroup = self.cgroup
        return isinstance(cgroup, Cgroup) and cgroup.version == 2 and cgroup.parents_hidden

    def moving_limits(self) -> list[Limit]:
        """Returns the limits whose headroom other processes can take."""
        cgroup, freed = self.cgroup, self._dead_in_memory()
        protected = self._protected_on_host()
        host = [_using(x, protected * (x.name == "host") - freed) for x in host_limits()]
        mount = mount_limits(self.directory, self.mount)
        mount[0] = _using(mount[0], -self.freeing.file_bytes)
        if self.dead_bytes:
            note = f"{format_bytes(self.dead_bytes)} of dead arenas count as free"
            mount[0] = noted(_using(mount[0], -self.dead_bytes), note)
        return [*cgroup_limits(cgroup), *host, *numa_limits(self.mount, freed), *mount]

    def _protected_on_host(self) -> int:
        cgroup = self.cgroup
        if isinstance(cgroup, Cgroup) and not cgroup.parents_hidden:
            return cgroup.protected_bytes(cgroup.levels[-1])
        return 0

    def gauges(self, memory_limit: Size | None = None) -> list[Gauge]:
        """Returns the files behind each memory limit, for a watch that cannot call `limits`.

        No file tells the mount's room, which is ``f_bavail * f_frsize`` of statvfs. Nor does one
        tell the use of a pretended limit, of Slurm's sum of RSS, or of a stated limit outside a
        container or a Slurm job's cgroup. Only `limits` has those.
        """
        gauges = [*host_gauges(self._protected_on_host()), *numa_gauges(self.mount)]
        if not isinstance(cgroup := self.cgroup, Cgroup):
            return gauges
        limits = self.limits(memory_limit)
        for limit in limits:
            level = cgroup.levels[-1] if limit.name == HIDDEN_PARENT else cgroup.job_level
            if level and limit.limit_bytes and limit.name in (HIDDEN_PARENT, "declared", "slurm"):
                gauge = cgroup.gauge(limit.name, limit.limit_bytes, level)
                left = 0 if limit.name == "slurm" else self._leftover_bytes(limits)
                gauges.append(gauge._replace(withheld_bytes=gauge.withheld_bytes + left))
        return cgroup.gauges() + gauges

    def limits(self, memory_limit: Size | None = None, shm_size: Size | None = None) -> list[Limit]:
        found, pretended = self.moving_limits(), pretended_limits()
        replaced = {limit.kind for limit in pretended}
        found = pretended + [limit for limit in found if limit.kind not in replaced]
        stated = declared_limit(memory_limit)
        if "memory" in replaced:
            stated = [replace(limit, used_bytes=pretended[0].used_bytes) for limit in stated]
        else:
            found = [
                self._with_leftovers(x, found) if x.name == HIDDEN_PARENT else x for x in found
            ]
            stated = [self._with_leftovers(self._with_job(limit), found) for limit in stated]
            stated += self._slurm_limits(found)
        if shm_size is not None:
            limit = stated_limit("declared mount", "mount", "shm_size", shm_size)
            stated.append(replace(limit, used_bytes=_mount_used(found)))
        unmapped = self.freeing.mapped_bytes
        own = [_using(x, -unmapped * (x.kind == "address_space")) for x in process_limits()]
        return found + stated + own

    def _with_job(self, limit: Limit) -> Limit:
        """Fills in what the job holds: its cgroup if it has its own, and else its processes."""
        if not limit.known:
            return limit
        used = self.cgroup.job_usage() if isinstance(self.cgroup, Cgroup) else None
        if used is None:
            used = held_bytes(job_processes(), self.directory)
            used = max(0, used - min(self.freeing.mapped_bytes, self._dead_in_memory()))
        return replace(limit, used_bytes=used)

    def _leftover_bytes(self, limits: list[Limit]) -> int:
        """Returns the shared memory that is charged outside this container, as to its pod."""
        cgroup = self.cgroup
        if not (isinstance(cgroup, Cgroup) and cgroup.parents_hidden and cgroup.job_level):
            return 0
        on_mount = 0 if disk_type(self.directory) else _mount_used(limits)
        left = shared_in_pod(self.directory, on_mount) - cgroup.shared_bytes()
        return left if left >= COUNTERS_LAG_BYTES else 0

    def _with_leftovers(self, limit: Limit, limits: list[Limit]) -> Limit:
        if not (left := self._leftover_bytes(limits)):
            return limit
        note = f"other or earlier containers' shared memory is {format_bytes(left)} of its use"
        return noted(_using(limit, left), note)

    def _slurm_limits(self, found: list[Limit]) -> list[Limit]:
        own = isinstance(self.cgroup, Cgroup) and self.cgroup.job_level
        cgroups = [x for x in found if own and x.name.startswith(("cgroup", HIDDEN_PARENT))]
        limits = list(map(self._with_job, slurm_limit(cgroups)))
        # Slurm adds up the RSS whether or not a cgroup holds the job too.
        if (request := slurm_limit([])) and request[0].known and adds_up_rss():
            note = "OverMemoryKill counts a page once for each process that touches it"
            used = resident_bytes(job_processes())
            limits.append(replace(request[0], name=RSS_SUM, used_bytes=used, note=note))
        return limits

    def doubts(self, limits: list[Limit]) -> list[Doubt]:
        """Returns the stricter limits that may hide behind these."""
        named, doubts = {limit.name: limit for limit in limits if limit.limit_bytes}, []
        if (slurm := named.get(RSS_SUM) or named.get("slurm")) and adds_up_rss() is not False:
            worst = replace(
                slurm, name=RSS_SUM_AT_WORST, used_bytes=resident_bytes(job_processes())
            )
            reason = "If Slurm's OverMemoryKill counts the whole arena once for each process"
            doubts.append(Doubt(worst, reason, RSS_SUM in named))
        own = named.get("cgroup")
        unbounded = not named.keys() & {"declared", HIDDEN_PARENT}
        if own and unbounded and own.source != PRETENCE and (left := self._leftover_bytes(limits)):
            reason = (
                f"If a pod has this container's limit too, and holds the {format_bytes(left)} of "
                "shared memory that other or earlier containers made"
            )
            doubts.append(Doubt(_using(own, left), reason, in_kubernetes()))
        return doubts


def _using(limit: Limit, more_bytes: int) -> Limit:
    if limit.used_bytes is None:
        return limit
    return replace(limit, used_bytes=max(0, limit.used_bytes + more_bytes))


def _mount_used(limits: list[Limit]) -> int | None:
    return next(limit.used_bytes for limit in limits if limit.name == "mount")


def current_limits(directory: str | os.PathLike[str] | None = None) -> tuple[Limit, ...]:
    """Returns every limit on an arena in ``directory``, read afresh."""
    return tuple(Machine(directory).limits())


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
