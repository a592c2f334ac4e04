"""Follows this process's descendants, and reads the kernel's cheap counters for each."""

from __future__ import annotations

import contextlib
import os
import re
import time
from typing import NamedTuple

from shmbuf.errors import ShmbufError

_PF_FORKNOEXEC = 0x40
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_MOST_COMMAND_BYTES = 1024
_RELIST_SECONDS = 1.0
# A thread's kernel stack and task structure, and a process's mappings and open files.
_KERNEL_BYTES_PER_THREAD, _KERNEL_BYTES_PER_PROCESS = 24 << 10, 32 << 10
_COUNTER = re.compile(rb"\n(Vm\w+|Rss\w+|Threads):\s+(\d+)")


def read_proc(path: str, most_bytes: int = 4096) -> bytes:
    """Reads the start of a file under /proc in one call. Empty if it is gone or denied."""
    try:
        descriptor = os.open(f"/proc/{path}", os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.read(descriptor, most_bytes)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


class Counters(NamedTuple):
    """A process's /proc/PID/status, in bytes."""

    anonymous: int = 0  # resident, including pages that it shares with a fork
    swapped: int = 0
    files: int = 0
    shared: int = 0
    high_water: int = 0  # of anonymous + files + shared
    code: int = 0  # the size of its executable mappings
    other_mappings: int = 0  # the size of those that are neither code nor heap
    kernel: int = 0


class Stat(NamedTuple):
    parent: int
    forked: bool  # and has not called exec since
    started: float  # on CLOCK_BOOTTIME


def _read_counters(status: bytes) -> Counters | None:
    """Returns None for a process that has given up its memory, such as a zombie."""
    kib = {key: int(number) for key, number in _COUNTER.findall(status)}
    if b"VmRSS" not in kib:
        return None
    get = kib.get
    code = get(b"VmExe", 0) + get(b"VmLib", 0)
    return Counters(
        get(b"RssAnon", kib[b"VmRSS"]) << 10,
        get(b"VmSwap", 0) << 10,
        get(b"RssFile", 0) << 10,
        get(b"RssShmem", 0) << 10,
        get(b"VmHWM", 0) << 10,
        code << 10,
        (get(b"VmSize", 0) - get(b"VmData", 0) - get(b"VmStk", 0) - code) << 10,
        (get(b"VmPTE", 0) << 10)
        + get(b"Threads", 1) * _KERNEL_BYTES_PER_THREAD
        + _KERNEL_BYTES_PER_PROCESS,
    )


def _read_stat(pid: int) -> Stat | None:
    fields = read_proc(f"{pid}/stat").rpartition(b") ")[2].split(None, 20)
    if len(fields) < 21:
        return None
    forked = bool(int(fields[6]) & _PF_FORKNOEXEC)
    return Stat(int(fields[1]), forked, int(fields[19]) / _TICKS_PER_SECOND)


class Process:
    """One of the job's processes. ``before`` has the counters of the reading before ``now``."""

    def __init__(self, pid: int, stat: Stat) -> None:
        self.pid = pid
        self.stat = stat
        self.now = self.before = Counters()
        self.arguments: list[str] = []
        self.readings = 0
        self._name = b""

    def read(self) -> bool:
        """Returns whether it is still running."""
        status = read_proc(f"{self.pid}/status", 1 << 16)
        # Read this after the counters. If the process has still not called exec, they are certainly
        # those of a fork.
        stat = _read_stat(self.pid) if self.stat.forked else self.stat
        if stat and self.stat.forked and not stat.forked:
            status, self._name = read_proc(f"{self.pid}/status", 1 << 16), b""
        if not (stat and (counters := _read_counters(status))):
            return False
        self.before, self.now, self.stat = self.now, counters, stat
        self.readings += 1
        name = status[: status.find(b"\n")].partition(b"\t")[2]
        # A worker may set its title some time after it has started.
        if name != self._name or self.readings.bit_count() == 1:
            line = read_proc(f"{self.pid}/cmdline", _MOST_COMMAND_BYTES).rstrip(b"\0")
            self.arguments = line.decode(errors="replace").split("\0") if line else self.arguments
            self.arguments = self.arguments or [name.decode(errors="replace")]
            self._name = name
        return True


def _list_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()}


class ProcessTree:
    """The descendants that start after it is made, eldest first.

    This process must be a subreaper, so that an orphan stays its descendant.
    """

    def __init__(self) -> None:
        self._own, seen_as = os.getpid(), None
        with contextlib.suppress(OSError):
            seen_as = os.readlink("/proc/self")
        if seen_as != str(self._own):
            raise ShmbufError(
                "/proc is missing, or shows another PID namespace; mount it for this one, as "
                "`unshare --mount-proc` does"
            )
        self.processes: dict[int, Process] = {}
        self._known = _list_pids()  # the job's processes, and those known not to be the job's
        self._members = {self._own}  # including those that are ending, which may have children
        self._last_pid, self._listed_at = b"", 0.0

    @property
    def pids_on_host(self) -> int:
        return len(self._known)

    def refresh(self) -> None:
        """Finds new processes, reads all, and forgets those that have ended."""
        self._discover()
        for process in list(self.processes.values()):
            if not process.read():
                del self.processes[process.pid]

    def has_newcomers(self) -> bool:
        """Lists /proc afresh, and returns whether the job still has a process.

        One may have forked and ended since the last listing.
        """
        self._last_pid = b""
        self._discover()
        return bool(self.processes)

    def own_children(self) -> list[int]:
        stats = {pid: _read_stat(pid) for pid in self.processes}
        return [pid for pid, stat in stats.items() if stat and stat.parent == self._own]

    def _discover(self) -> None:
        """Finds new processes. Listing /proc is slow, so it first checks for a new pid."""
        last_pid, now = read_proc("loadavg").rpartition(b" ")[2], time.monotonic()
        if last_pid == self._last_pid and now < self._listed_at + _RELIST_SECONDS:
            return
        self._last_pid, self._listed_at = last_pid, now
        listed = _list_pids()
        self._known &= listed
        self._members &= listed
        children: dict[int, list[Process]] = {}
        for pid in sorted(listed - self._known):
            if stat := _read_stat(pid):
                children.setdefault(stat.parent, []).append(Process(pid, stat))
        # A process whose parent has just ended is left for the next listing, which shows its new
        # parent.
        parents = [pid for pid in children if pid in self._known or not pid]
        for parent in parents:  # the list grows during the loop
            for child in children.pop(parent, ()):
                if parent in self._members:
                    self._members.add(child.pid)
                    self.processes[child.pid] = child
                self._known.add(child.pid)
                parents.append(child.pid)
        if children:
            self._last_pid = b""
