"""The limits of the machine, of the mount, of this process and of System V shared memory."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import resource
from dataclasses import replace

from shmbuf import _native
from shmbuf.budget.limits.kernel_files import (
    UNLIMITED,
    Mount,
    mount_of,
    read_mounts,
    read_number,
    read_table,
    read_text,
)
from shmbuf.budget.limits.limit import Limit, noted
from shmbuf.budget.limits.reader import LimitSource, Term, UsageFrom, figures

# The names of the limit under strict overcommit, and of the one that a sandbox sets.
COMMIT, FORBIDDEN = "commit", "System V"

_SETTINGS = "/proc/sys/kernel"
# What the kernel itself answers when it is asked about a segment that is not there.
_ANSWERS = (errno.ENOENT, errno.EINVAL, errno.EACCES)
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
        limit = Limit(COMMIT, "memory", _MEMINFO, note="overcommit is off")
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
    kind = _file_system_type(directory)
    return None if kind in _IN_MEMORY else kind


def memory_type(directory: str) -> str | None:
    """The type of the directory's file system, if that is known to be in memory."""
    kind = _file_system_type(directory)
    return kind if kind in _IN_MEMORY else None


def _file_system_type(directory: str) -> str | None:
    mounts = read_mounts()
    if not (mount := mount_of(directory, mounts)) and os.path.isdir(directory):
        # btrfs and overlayfs give their files other device numbers than the mount has.
        path = os.path.realpath(directory) + "/"
        above = [each for each in mounts if path.startswith(each.point.rstrip("/") + "/")]
        mount = max(reversed(above), key=lambda each: len(each.point), default=None)
    return mount.type if mount else None


def process_limits() -> list[Limit]:
    limits = []
    if 0 <= (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) < UNLIMITED:
        mapped = read_table("/proc/self/status").get("VmSize")
        limits.append(Limit("RLIMIT_AS", "address_space", "ulimit -v", cap, mapped))
    if 0 <= (cap := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < UNLIMITED:
        limits.append(Limit("RLIMIT_FSIZE", "file_size", "ulimit -f", cap, 0))
    return limits


def system_v_limits(freed_bytes: int = 0) -> list[Limit]:
    """Returns those that are set. Where the platform forbids such memory, that is a limit of 0."""
    for call in (_native.shm_get, _native.shm_stat):
        try:
            call(-1)
        except OSError as error:
            if error.errno not in _ANSWERS:
                note = "this platform forbids System V memory"
                return [Limit(FORBIDDEN, "system_v", str(error.strerror), 0, 0, note=note)]
    limits = []
    if (most := read_number(path := f"{_SETTINGS}/shmmax")) is not None and most < UNLIMITED:
        limits.append(Limit("shmmax", "system_v", path, most, 0))
    pages = read_number(path := f"{_SETTINGS}/shmall")
    if pages is not None and (total := pages * mmap.PAGESIZE) < UNLIMITED:
        limits.append(
            Limit("shmall", "system_v", path, total, max(0, _system_v_bytes() - freed_bytes))
        )
    return limits


def _system_v_bytes() -> int:
    """Returns the sizes of all segments, which count whether or not their pages exist."""
    used = 0
    for line in (read_text("/proc/sysvipc/shm") or "").split("\n")[1:]:
        with contextlib.suppress(IndexError, ValueError):
            used += -(-int(line.split()[3]) // mmap.PAGESIZE) * mmap.PAGESIZE
    return used


def segments_outlive_their_users() -> bool:
    return not read_number(f"{_SETTINGS}/shm_rmid_forced")
