"""Gathers every limit that applies here, or that is stated for another machine."""

from __future__ import annotations

import os
from dataclasses import replace

from shmbuf.budget.limits.cgroup import Cgroup, cgroup_limits, find_cgroup
from shmbuf.budget.limits.declared import cap_bytes, declared_limit, pretended_limits
from shmbuf.budget.limits.host import host_limits, mount_limits, process_limits
from shmbuf.budget.limits.job_usage import job_usage
from shmbuf.budget.limits.kernel_files import mount_of, read_mounts
from shmbuf.budget.limits.limit import Kind, Limit
from shmbuf.budget.limits.slurm import slurm_limit
from shmbuf.support.directory import resolve_directory
from shmbuf.support.sizes import MIB, Size

# A generous figure for Python with NumPy, for machines whose processes cannot be measured.
INTERPRETER_BYTES = 32 * MIB


class Machine:
    """This process's cgroup and mount, found once so that they can be reread cheaply."""

    def __init__(self, directory: str | os.PathLike[str] | None) -> None:
        mounts = read_mounts()
        self.directory = resolve_directory(directory)
        self.cgroup = find_cgroup(mounts)
        self.mount = mount_of(self.directory, mounts)

    @property
    def parents_hidden(self) -> bool:
        """Whether a limit above the container could be missed. cgroup v1 gives those away."""
        cgroup = self.cgroup
        return isinstance(cgroup, Cgroup) and cgroup.version == 2 and cgroup.parents_hidden

    def moving_limits(self) -> list[Limit]:
        """Those whose headroom other processes can take."""
        mount = mount_limits(self.directory, self.mount)
        return [*cgroup_limits(self.cgroup), *host_limits(), *mount]

    def limits(self, memory_limit: Size | None = None, shm_size: Size | None = None) -> list[Limit]:
        found = self.moving_limits()
        stated = slurm_limit([limit for limit in found if limit.name not in _NOT_CGROUPS])
        pretended = pretended_limits()
        if replaced := {limit.kind for limit in pretended}:
            found = pretended + [limit for limit in found if limit.kind not in replaced]
            stated = [limit for limit in stated if limit.kind not in replaced]
        if stated := declared_limit(memory_limit) + stated:
            pretence = [limit.used_bytes for limit in pretended if limit.kind == "memory"]
            used = pretence[0] if pretence else job_usage(self.cgroup, self.directory)
            stated = [replace(limit, used_bytes=used) if limit.known else limit for limit in stated]
        if shm_size is not None:
            used = next(limit.used_bytes for limit in found if limit.name == "mount")
            cap = cap_bytes(shm_size, "shm_size")
            stated.append(Limit("declared mount", "mount", "shm_size", cap, used))
        return found + stated + process_limits()


_NOT_CGROUPS = ("host", "commit", "mount", "quota")


def current_limits(directory: str | os.PathLike[str] | None = None) -> tuple[Limit, ...]:
    """Every limit on an arena in ``directory``, read afresh."""
    return tuple(Machine(directory).limits())


def limits_elsewhere(
    memory_limit: Size | None, shm_size: Size | None, processes: int
) -> list[Limit]:
    def stated(name: str, kind: Kind, source: str, size: Size | None, used: int) -> Limit:
        if size is None:
            return Limit(name, kind, source, known=False, note="not given")
        note = f"in use is a guess for {processes} bare Python process(es)" if used else ""
        return Limit(name, kind, source, cap_bytes(size, source), used, note=note)

    return [
        stated("declared", "memory", "memory_limit", memory_limit, processes * INTERPRETER_BYTES),
        stated("mount", "mount", "shm_size", shm_size, 0),
    ]
