"""The limits of the machine, of the mount and of this process."""

from __future__ import annotations

import os
import resource
from dataclasses import replace

from shmbuf.budget.limits.kernel_files import (
    UNLIMITED,
    Mount,
    mount_of,
    read_mounts,
    read_number,
    read_table,
)
from shmbuf.budget.limits.limit import Limit, noted
from shmbuf.budget.limits.reader import LimitSource, Term, UsageFrom, figures

_MEMINFO = "/proc/meminfo"
_FREE_OR_CACHE = ("MemFree", "Active(file)", "Inactive(file)")
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


def host_sources(extra_bytes: int) -> list[LimitSource]:
    info, limit = read_table(_MEMINFO), Limit("host", "memory", _MEMINFO)
    if "MemTotal" not in info or not info.keys() & {"MemAvailable", "MemFree"}:
        return [LimitSource(replace(limit, known=False, note="cannot be read"))]
    free = ("MemAvailable",) if "MemAvailable" in info else _FREE_OR_CACHE
    read = (
        *figures(Term.LIMIT, _MEMINFO, "MemTotal"),
        *figures(Term.USAGE, _MEMINFO, "MemTotal"),
        *figures(Term.CACHE, _MEMINFO, *free),
        *figures(Term.DIRTY, _MEMINFO, "Dirty", "Writeback"),
        *figures(Term.SWAP, _MEMINFO, "SwapTotal"),
        *figures(Term.SWAP_FREE, _MEMINFO, "SwapFree", "SwapCached"),
    )
    sources = [LimitSource(limit, read, extra_bytes=extra_bytes)]
    if read_number("/proc/sys/vm/overcommit_memory") == 2 and "CommitLimit" in info:
        limit = Limit("commit", "memory", _MEMINFO, note="overcommit is off")
        read = figures(Term.LIMIT, _MEMINFO, "CommitLimit")
        read += figures(Term.USAGE, _MEMINFO, "Committed_AS")
        sources.append(LimitSource(limit, read, extra_bytes=min(extra_bytes, 0)))
    return sources


def mount_source(directory: str) -> LimitSource:
    return LimitSource(Limit("mount", "mount", directory), usage=UsageFrom.MOUNT)


def mount_limits(limit: Limit, mount: Mount | None) -> list[Limit]:
    """Returns what a report shows of the mount, given what its source reads as."""
    try:
        status = os.statvfs(directory := limit.source)
    except OSError as error:
        return [replace(limit, known=False, note=str(error.strerror))]
    if status.f_files and not status.f_favail:
        total = limit.limit_bytes or 0
        limit = replace(limit, limit_bytes=total, used_bytes=total, note="it has no inodes left")
    elif mount and mount.type not in _IN_MEMORY:
        limit = noted(limit, f"{mount.type} is not in memory, so writes will also go to disk")
    elif limit.limit_bytes is None:
        limit = noted(limit, "it has no size cap")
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
