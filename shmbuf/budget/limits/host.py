"""The limits of the machine, of the mount and of this process."""

from __future__ import annotations

import os
import resource

from shmbuf.budget.limits.gauge import Gauge, Reading
from shmbuf.budget.limits.kernel_files import (
    UNLIMITED,
    Mount,
    mount_of,
    read_mounts,
    read_number,
    read_table,
)
from shmbuf.budget.limits.limit import Limit

_MEMINFO = "/proc/meminfo"
_FREE_OR_CACHE = ("MemFree", "Active(file)", "Inactive(file)")
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


def host_limits() -> list[Limit]:
    info = read_table(_MEMINFO)
    limits = [_available(info)]
    strict = read_number("/proc/sys/vm/overcommit_memory") == 2
    if strict and "CommitLimit" in info:
        cap, used = info["CommitLimit"], info.get("Committed_AS")
        limits.append(Limit("commit", "memory", _MEMINFO, cap, used, note="overcommit is off"))
    return limits


def host_gauges(protected_bytes: int) -> list[Gauge]:
    def meminfo(*keys: str) -> tuple[Reading]:
        return (Reading(_MEMINFO, keys),)

    total = meminfo("MemTotal")
    free = ("MemAvailable",) if "MemAvailable" in read_table(_MEMINFO) else _FREE_OR_CACHE
    gauges = {
        "host": Gauge("host", total, total, meminfo(*free), protected_bytes),
        "commit": Gauge("commit", meminfo("CommitLimit"), meminfo("Committed_AS")),
    }
    return [gauges[limit.name] for limit in host_limits() if limit.known]


def _available(info: dict[str, int]) -> Limit:
    if "MemTotal" not in info or not info.keys() & {"MemAvailable", "MemFree"}:
        return Limit("host", "memory", _MEMINFO, known=False, note="cannot be read")
    free = sum(info.get(key, 0) for key in _FREE_OR_CACHE)
    total = info["MemTotal"]
    available = min(total, info.get("MemAvailable", free))
    dirty = min(available, info.get("Dirty", 0) + info.get("Writeback", 0))
    return Limit("host", "memory", _MEMINFO, total, total - available, dirty)


def mount_limits(directory: str, mount: Mount | None) -> list[Limit]:
    try:
        status = os.statvfs(directory)
    except OSError as error:
        return [Limit("mount", "mount", directory, known=False, note=str(error.strerror))]
    total, free = status.f_blocks * status.f_frsize, status.f_bavail * status.f_frsize
    note = ""
    if mount and mount.type not in _IN_MEMORY:
        note = f"{mount.type} is not in memory, so writes will also go to disk"
    if status.f_files and not status.f_favail:
        limit = Limit("mount", "mount", directory, total, total, note="it has no inodes left")
    elif 0 < total < UNLIMITED:
        limit = Limit("mount", "mount", directory, total, max(0, total - free), note=note)
    else:
        limit = Limit("mount", "mount", directory, note=note or "it has no size cap")
    if mount and any(o.startswith(("usrquota", "grpquota", "quota")) for o in mount.options):
        note = "the mount has quotas, which its free space does not show"
        return [limit, Limit("quota", "mount", directory, known=False, note=note)]
    return [limit]


def disk_type(directory: str) -> str | None:
    """The type of the directory's file system, if that is known not to be in memory."""
    mounts = read_mounts()
    if not (mount := mount_of(directory, mounts)) and os.path.isdir(directory):
        # btrfs and overlayfs give their files other device numbers than the mount has.
        path = os.path.realpath(directory) + "/"
        above = [each for each in mounts if path.startswith(each.point.rstrip("/") + "/")]
        mount = max(reversed(above), key=lambda each: len(each.point), default=None)
    return mount.type if mount and mount.type not in _IN_MEMORY else None


def process_limits() -> list[Limit]:
    limits = []
    if 0 <= (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) < UNLIMITED:
        mapped = read_table("/proc/self/status").get("VmSize")
        limits.append(Limit("RLIMIT_AS", "address_space", "ulimit -v", cap, mapped))
    if 0 <= (cap := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < UNLIMITED:
        limits.append(Limit("RLIMIT_FSIZE", "file_size", "ulimit -f", cap, 0))
    return limits
