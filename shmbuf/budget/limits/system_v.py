"""The limits on System V shared memory, which holds an anonymous arena."""

from __future__ import annotations

import contextlib
import errno
import mmap

from shmbuf import _native
from shmbuf.budget.limits.kernel_files import UNLIMITED, read_number, read_text
from shmbuf.budget.limits.limit import Limit

FORBIDDEN = "System V"
_SETTINGS = "/proc/sys/kernel"
# What the kernel itself answers when it is asked about a segment that is not there.
_ANSWERS = (errno.ENOENT, errno.EINVAL, errno.EACCES)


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
        limits.append(Limit("shmall", "system_v", path, total, max(0, _in_use() - freed_bytes)))
    return limits


def _in_use() -> int:
    """Returns the sizes of all segments, which count whether or not their pages exist."""
    used = 0
    for line in (read_text("/proc/sysvipc/shm") or "").split("\n")[1:]:
        with contextlib.suppress(IndexError, ValueError):
            used += -(-int(line.split()[3]) // mmap.PAGESIZE) * mmap.PAGESIZE
    return used


def segments_outlive_their_users() -> bool:
    return not read_number(f"{_SETTINGS}/shm_rmid_forced")
