"""The job's shared memory, with each file or segment counted once and whole.

A page that is reserved but untouched is in nobody's RSS, so sizes come from the objects: a file's
blocks, or a System V segment's pages. This module holds none of them open, because that would keep
its memory alive.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shmbuf.budget.limits.kernel_files import read_text
from shmbuf.budget.limits.shared_memory import mapped_by, shared_mappings, system_v_segments
from shmbuf.cli.measure.allowance import Allowance
from shmbuf.cli.measure.tree import Process, read_proc
from shmbuf.memory.names import DRAFT_PREFIX, PENDING_PREFIX, PREFIX
from shmbuf.support.sizes import MIB

_STALE_SECONDS = 5.0
_DELETED = " (deleted)"
_HOST_SHMEM = re.compile(rb"\nShmem: +(\d+)")
_MEMORY_MOUNT = re.compile(r"^\d+ \d+ (\d+):(\d+) .* - (?:tmpfs|ramfs) ", re.MULTILINE)

_Key = tuple[int, int, bool]  # device, inode or id, and whether it is a System V segment


@dataclass(eq=False)
class SharedObject:
    """A file in memory, a System V segment, or a shared anonymous mapping."""

    key: _Key
    path: str
    size_bytes: int | None = None  # None if we know of it only from its mappings
    mapped_bytes: int = 0
    # The processes that hold it, each with the /proc path of a descriptor if it has one.
    holders: dict[Process, str | None] = field(default_factory=dict)
    follows: SharedObject | None = None  # for an anonymous arena's segment, that arena's file
    heap_before: int | None = None  # the job's other memory just before it appeared

    @property
    def arena(self) -> str | None:
        """The name of the arena that it belongs to."""
        name = os.path.basename((self.follows or self).path)
        return name.removeprefix(PREFIX) if name.startswith(PREFIX) else None

    @property
    def directory(self) -> str | None:
        """The directory whose mount it takes room on."""
        directory = os.path.dirname(self.path)
        return None if directory in ("/", "/dev", "") else directory


class _Scan(NamedTuple):
    """When a process's mappings and descriptors were last looked through, and its counters then."""

    at: float = 0.0
    other_mappings: int = 0
    shared: int = 0


class SharedMemory:
    def __init__(self, allowance: Allowance) -> None:
        self.objects: dict[_Key, SharedObject] = {}
        self._allowance = allowance
        self._scans: dict[Process, _Scan] = {}
        with mmap.mmap(-1, 1):  # on the kernel's hidden tmpfs, as are memfds and segments
            own = mapped_by(["self"])
        self._in_memory = {each.device: True for each in own if each.path.startswith("/dev/zero")}
        self._strangers_bytes = _host_bytes()
        self._grew_at = 0.0

    def refresh(self, processes: Mapping[int, Process]) -> None:
        """Updates the sizes, and looks for new objects until the CPU allowance is used up."""
        for process in [p for p in self._scans if processes.get(p.pid) is not p]:
            del self._scans[process]
            self._forget(process)
        self._update_sizes()
        # If the host's shared memory grew by more than what is known, the job may have a new file.
        unknown = _host_bytes() - sum(each.size_bytes or 0 for each in self.objects.values())
        now = time.monotonic()
        if unknown > self._strangers_bytes + MIB:
            self._strangers_bytes, self._grew_at = unknown, now
        self._strangers_bytes = min(self._strangers_bytes, unknown)
        scanned = False
        for process in self._due(processes, now):
            if self._allowance.balance <= 0:
                break
            with self._allowance.spending():
                self._scan(process)
            self._scans[process] = _Scan(now, process.now.other_mappings, process.now.shared)
            scanned = True
        if scanned:
            self._update_sizes()

    def unsized_bytes(self) -> int:
        """Estimates the objects of unknown size, from their mappings and their holders' RSS."""
        unsized = [each for each in self.objects.values() if each.size_bytes is None]
        holders = {holder for each in unsized for holder in each.holders}
        return min(sum(each.mapped_bytes for each in unsized), sum(p.now.shared for p in holders))

    def _due(self, processes: Mapping[int, Process], now: float) -> list[Process]:
        """Lists the processes that may hold a new object, the likeliest first."""
        due = []
        for process in processes.values():
            scan, counters = self._scans.get(process, _Scan()), process.now
            remapped = counters.other_mappings != scan.other_mappings or not scan.shared
            if (counters.shared and remapped) or scan.at < self._grew_at:
                due.append((0, scan.shared - counters.shared, process))
            elif counters.shared and scan.at + _STALE_SECONDS < now:
                due.append((1, int(scan.at), process))
        return [process for *_, process in sorted(due, key=lambda each: each[:2])]

    def _forget(self, process: Process) -> None:
        for each in self.objects.values():
            each.holders.pop(process, None)

    def _scan(self, process: Process) -> None:
        self._forget(process)
        pid, previous = process.pid, None
        maps = (read_text(f"/proc/{pid}/maps") or "").split("\n")
        for mapped in shared_mappings(line for line in maps if "s " in line[:40]):
            if mapped.path.startswith("/") and self._is_in_memory(mapped.device, pid):
                # Another IPC namespace has ids of its own, which must not be looked up in ours.
                segment = mapped.is_system_v and _shares_ipc_namespace(pid)
                found = self._object((mapped.device, mapped.inode, segment), mapped.path)
                found.holders[process] = None
                found.mapped_bytes = max(found.mapped_bytes, mapped.size_bytes)
                if mapped.is_system_v and previous and previous[0].is_arena:
                    found.follows = previous[1]
                previous = mapped, found
        for link, path, status in _open_files(pid):
            if self._is_in_memory(status.st_dev, pid):
                self._object((status.st_dev, status.st_ino, False), path).holders[process] = link

    def _object(self, key: _Key, path: str) -> SharedObject:
        return self.objects.setdefault(key, SharedObject(key, path.removesuffix(_DELETED)))

    def _is_in_memory(self, device: int, pid: int) -> bool:
        """Whether a device is a tmpfs or ramfs. That process's mounts may differ from ours."""
        if device not in self._in_memory and (mounts := read_text(f"/proc/{pid}/mountinfo")):
            self._in_memory[device] = False
            for major, minor in _MEMORY_MOUNT.findall(mounts):
                self._in_memory[os.makedev(int(major), int(minor))] = True
        return self._in_memory.get(device, False)

    def _update_sizes(self) -> None:
        """Reads each object's size. One that outlives its holders, as a kept arena does, stays."""
        segments = system_v_segments() if any(key[2] for key in self.objects) else {}
        for key, each in list(self.objects.items()):
            if key[2]:
                each.size_bytes = segments[key[1]][1] if key[1] in segments else None
            else:
                each.size_bytes = _file_bytes(each)
            # Only a holder with no descriptor counts. One whose descriptor no longer leads here has
            # closed it, and as a rule has unmapped the object too.
            held = not key[2] and each.mapped_bytes and None in each.holders.values()
            if each.size_bytes is None and not held:
                del self.objects[key]


def _host_bytes() -> int:
    found = _HOST_SHMEM.search(read_proc("meminfo"))
    return int(found[1]) << 10 if found else 0


def _shares_ipc_namespace(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/ipc") == os.readlink("/proc/self/ns/ipc")
    return True


def _open_files(pid: int) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yields the /proc link, the path and the status of each open regular file."""
    numbers = []
    with contextlib.suppress(OSError):
        numbers = os.listdir(f"/proc/{pid}/fd")
    for number in numbers:
        with contextlib.suppress(OSError):
            path = os.readlink(link := f"/proc/{pid}/fd/{number}")
            if path.startswith("/") and stat.S_ISREG((status := os.stat(link)).st_mode):
                yield link, path, status


def _file_bytes(file: SharedObject) -> int | None:
    """Reads a file's size, by a holder's descriptor or by name. It also notes any new name."""
    for path in (*filter(None, file.holders.values()), file.path):
        with contextlib.suppress(OSError):
            if ((status := os.stat(path)).st_dev, status.st_ino) == file.key[:2]:
                # An arena is mapped before it has a name, and /proc goes on calling it "#inode".
                provisional = f"#{status.st_ino}", DRAFT_PREFIX, PENDING_PREFIX
                if status.st_nlink and os.path.basename(file.path).startswith(provisional):
                    file.path = _name_of(status, path, os.path.dirname(file.path)) or file.path
                return 512 * status.st_blocks
    return None


def _name_of(status: os.stat_result, link: str, directory: str) -> str | None:
    holders_root = link.partition("/fd/")[0] + "/root"
    with contextlib.suppress(OSError), os.scandir(holders_root + directory) as entries:
        names = [entry.name for entry in entries if entry.inode() == status.st_ino]
        for name in sorted(names, key=lambda name: not name.startswith(PREFIX)):
            return os.path.join(directory, name)
    return None
