"""Samples a job's memory, and records its peak and its history."""

from __future__ import annotations

import heapq
import time
from collections import Counter
from typing import NamedTuple

from shmbuf import _native
from shmbuf.budget.footprint import page_index_bytes
from shmbuf.cli.measure.allowance import Allowance
from shmbuf.cli.measure.shared import SharedMemory, SharedObject
from shmbuf.cli.measure.tree import Process, ProcessTree
from shmbuf.support.linux import CLOCK_BOOTTIME

MOST_POINTS = 512
# Shares of a core: for reading the counters, finding shared memory, and walking page tables.
_SAMPLE_SHARE, _SCAN_SHARE, _WALK_SHARE = 0.007, 0.002, 0.005
_STEADY_SECONDS, _RISING_SECONDS = 0.1, 0.02
_MARKED_SHARE = 0.01  # a rise of this share of the peak counts as significant
_MARKED_BYTES = 8 << 20  # more than imports add between two samples
_WALK_ANYWAY_SECONDS = 60.0
_STARTING_SECONDS = 0.5
_WALKED_BYTES_PER_SECOND = 50e9  # roughly, in small pages
MOST_ENDED_PROCESSES = 100
CLEANUP_PROCESS = "shmbuf's clean-up process"


class Usage(NamedTuple):
    """The job's memory at one time. Each page is counted in only one of the parts."""

    seconds: float = 0.0
    arena_bytes: int = 0
    other_shared_bytes: int = 0
    heap_bytes: int = 0
    library_bytes: int = 0
    kernel_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return int(sum(self[1:]))


class UsageHistory:
    """Keeps the highest usage in each interval. With too many intervals, it doubles them."""

    def __init__(self) -> None:
        self.points: list[Usage] = []
        self._span_seconds = 0.01

    def add(self, usage: Usage) -> None:
        self._merge(usage)
        while len(self.points) > MOST_POINTS:
            points, self.points, self._span_seconds = self.points, [], 2 * self._span_seconds
            for point in points:
                self._merge(point)

    def _merge(self, usage: Usage) -> None:
        span, points = self._span_seconds, self.points
        if not points or points[-1].seconds // span != usage.seconds // span:
            points.append(usage)
        elif usage.total_bytes > points[-1].total_bytes:
            points[-1] = usage


class Moment(NamedTuple):
    """A sample, with each process's own memory and each shared object's size."""

    usage: Usage
    own_bytes: dict[Process, int]
    shared_bytes: dict[SharedObject, int]

    def with_heap(self, process: Process, size: int) -> Moment:
        heaps = {**self.own_bytes, process: size}
        return Moment(self.usage._replace(heap_bytes=sum(heaps.values())), heaps, self.shared_bytes)


class Meter:
    """Measures the descendants that this process starts from now on."""

    def __init__(self) -> None:
        # The allowances' bursts scale with the CPU time that starting Python took, so that a slow
        # machine gets as many samples as a fast one.
        start_up = time.thread_time()
        self._sampling = Allowance(_SAMPLE_SHARE, 0.1 * start_up)
        self._walking = Allowance(_WALK_SHARE, 0.25 * start_up)
        self._scanning = Allowance(_SCAN_SHARE, 0.1 * start_up)
        self.tree, self._shared = ProcessTree(), SharedMemory(self._scanning)
        self._heap_meter = _native.HeapMeter()
        self._own_bytes: dict[Process, int] = {}
        # See `heap_accuracy` in _native/memory/job_heaps.h.
        self._missing_bytes = self._unwalked = 0
        self.overcounts = False
        self._settled = True  # whether `_missing_bytes` has nearly stopped growing
        self._started = self._walked_at = time.monotonic()
        self._grew_at = 0.0  # when the number of processes last reached a new high
        self._cpu_at_start = self._cpu_charged = start_up
        self._highest_water = self._most_file_data = self._most_processes = 0
        self.unwalked_at_peak = 0
        self._last = self.peak = Moment(Usage(), {}, {})
        self.history = UsageHistory()
        self.own_peaks: dict[Process, int] = {}
        self.directory_peaks: Counter[str] = Counter()
        self.heap_growth_bytes: int | None = None  # the most since an arena appeared
        self.processes_seen = self.samples = 0
        self.longest_gap_seconds = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def cpu_seconds(self) -> float:
        return time.thread_time() - self._cpu_at_start

    def sample(self) -> float:
        """Takes a sample, and returns the seconds until the next is due."""
        self._read_processes()
        spent_elsewhere = self._scanning.spent + self._walking.spent
        self._shared.refresh(self.tree.processes)
        moment, last = self._moment(), self._last
        for process in self.tree.processes.values():
            self._note_spike(process, min(last, moment, key=_total))
        if self._is_walk_due(_total(moment)):
            self._record(moment)
            with self._walking.spending():
                self._read_processes(walk=True)
            self._walked_at, moment = time.monotonic(), self._moment()
        self._record(moment)
        self.samples += 1
        gap = moment.usage.seconds - last.usage.seconds
        self._last, self.longest_gap_seconds = moment, max(self.longest_gap_seconds, gap)
        # The rest of this thread's work, such as reaping orphans, is charged to sampling.
        spent_elsewhere = self._scanning.spent + self._walking.spent - spent_elsewhere
        charged, self._cpu_charged = self._cpu_charged, time.thread_time()
        self._sampling.spend(self._cpu_charged - charged - spent_elsewhere)
        return self._pause_after(last, moment)

    def _pause_after(self, last: Moment, moment: Moment) -> float:
        marked = max(_MARKED_BYTES, _MARKED_SHARE * _total(self.peak))
        rising = _total(moment) > max(_total(last) + marked, _total(self.peak) - marked)
        # The longest pause between samples. On an ordinary machine, the allowance never needs a
        # longer one. On an emulated machine it would, and peaks would be missed.
        longest = 0.2 + 0.03 * len(self.tree.processes) + 0.001 * self.tree.pids_on_host
        in_debt = min(longest, self._sampling.seconds_in_debt())
        return max(_RISING_SECONDS if rising else _STEADY_SECONDS, in_debt)

    def note_end(self, pid: int, most_resident_bytes: int, killed: bool) -> None:
        """Counts the kernel's peak RSS for a child that ended, and the children that it reaped.

        That shows what they took after the last sample, as on the way to an OOM kill.
        """
        process = self.tree.processes.get(pid)
        if process and most_resident_bytes > self._highest_water:
            shared = process.now.shared if killed else max(process.now.shared, self._all_shared())
            files = max(process.now.files, self._last.usage.library_bytes + self._most_file_data)
            self._note_heap(process, most_resident_bytes - files - shared, self._last)

    def _read_heaps(self, walk: bool) -> None:
        processes, before = self.tree.processes, self._missing_bytes
        heaps, missing, self._unwalked, self.overcounts = self._heap_meter.follow(
            list(processes), walk
        )
        self._missing_bytes, self._settled = missing, 20 * (missing - before) <= missing
        self._own_bytes = {
            process: heap + max(0, process.now.swapped - swap_excess)
            for process, (heap, swap_excess) in zip(processes.values(), heaps, strict=True)
        }

    def _read_processes(self, walk: bool = False) -> None:
        self.tree.refresh()
        self._read_heaps(walk)
        processes = self.tree.processes
        if len(processes) > self._most_processes:
            self._most_processes = len(processes)
            self._grew_at = max(process.stat.started for process in processes.values())
        for process in processes.values():
            now = process.now
            self.processes_seen += process.readings == 1
            self._highest_water = max(self._highest_water, now.high_water)
            self._most_file_data = max(self._most_file_data, now.files - now.code)
        if len(self.own_peaks) > len(processes) + 2 * MOST_ENDED_PROCESSES:
            peaks = self.own_peaks
            gone = (process for process in peaks if processes.get(process.pid) is not process)
            largest = heapq.nlargest(MOST_ENDED_PROCESSES, gone, key=peaks.__getitem__)
            kept = {*largest, *processes.values(), *self.peak.own_bytes}
            self.own_peaks = {process: size for process, size in peaks.items() if process in kept}

    def _moment(self) -> Moment:
        processes = self.tree.processes.values()
        heaps = dict(self._own_bytes)
        # However forked processes share pages, together they hold at least what the largest does.
        if largest := max(processes, key=lambda process: process.now.anonymous, default=None):
            heaps[largest] += max(0, largest.now.anonymous - sum(heaps.values()))
        sizes = {each: each.size_bytes or 0 for each in self._shared.objects.values()}
        arenas = sum(size for each, size in sizes.items() if each.arena)
        # Shared memory that a process has touched counts, even if no scan has found it yet.
        touched = max((process.now.shared for process in processes), default=0)
        shared = max(sum(sizes.values()) + self._shared.unsized_bytes(), touched)
        # Processes share their libraries. File pages beyond the size of the code count as mapped
        # data, which the kernel can drop.
        libraries = max((min(p.now.files, p.now.code) for p in processes), default=0)
        kernel = sum(process.now.kernel for process in processes) + page_index_bytes(shared)
        usage = Usage(self.seconds, arenas, shared - arenas, sum(heaps.values()), libraries, kernel)
        return Moment(usage, heaps, sizes)

    def _all_shared(self) -> int:
        return self._last.usage.arena_bytes + self._last.usage.other_shared_bytes

    def _note_spike(self, process: Process, around: Moment) -> None:
        """Counts a heap that rose and fell between two samples, from its high-water mark."""
        now, before = process.now, process.before
        resident = now.anonymous + now.files + now.shared
        if process.readings > 1 and now.high_water > max(before.high_water, resident):
            shared = max(before.shared, now.shared)
            if not 0 < before.shared <= now.shared:  # it may have mapped and unmapped an arena
                shared = max(shared, self._all_shared())
            files = max(before.files, now.files, self._most_file_data)
            self._note_heap(process, now.high_water - files - shared, around)

    def _note_heap(self, process: Process, anonymous_bytes: int, around: Moment) -> None:
        own = self._own_bytes.get(process, 0) + anonymous_bytes - process.now.anonymous
        if own > around.own_bytes.get(process, 0):
            self._record(around.with_heap(process, own))

    def _is_walk_due(self, total: int) -> bool:
        """Whether to walk the page tables now, which shows how much memory forks still share.

        A walk is costly. So the allowance is saved for when its result could raise the peak, and if
        possible for when the memory has stopped rising.
        """
        forks = self._missing_bytes or any(p.stat.forked for p in self.tree.processes.values())
        if not forks or (balance := self._walking.balance) <= 0:
            return False
        starting = time.clock_gettime(CLOCK_BOOTTIME) < self._grew_at + _STARTING_SECONDS
        if starting and not self._is_walk_cheap(balance):
            return False  # the walk would soon be out of date, and use up the allowance
        if total + self._missing_bytes > (1 + _MARKED_SHARE) * max(total, _total(self.peak)):
            return self._settled or balance > 1.5 * self._walking.last_cost
        return time.monotonic() > self._walked_at + _WALK_ANYWAY_SECONDS

    def _is_walk_cheap(self, balance: float) -> bool:
        resident = sum(p.now.anonymous + p.now.shared for p in self.tree.processes.values())
        return resident / _WALKED_BYTES_PER_SECOND < balance / 4

    def _record(self, moment: Moment) -> None:
        if _total(moment) > _total(self.peak):
            self.peak, self.unwalked_at_peak = moment, self._unwalked
        elif not self._unwalked and self.peak.own_bytes.keys() <= moment.own_bytes.keys():
            self.unwalked_at_peak = 0
        self.history.add(moment.usage._replace(seconds=self.seconds))
        for process, size in moment.own_bytes.items():
            self.own_peaks[process] = max(size, self.own_peaks.get(process, 0))
        directories: Counter[str] = Counter()
        for each, size in moment.shared_bytes.items():
            if each.heap_before is None:
                each.heap_before = _unplanned_bytes(self._last, shared=False)
            if each.arena:
                growth = _unplanned_bytes(moment, shared=True) - each.heap_before
                self.heap_growth_bytes = max(growth, self.heap_growth_bytes or 0)
            if directory := each.directory:
                directories[directory] += size
        self.directory_peaks |= directories


def _total(moment: Moment) -> int:
    return moment.usage.total_bytes


def _unplanned_bytes(moment: Moment, shared: bool) -> int:
    """The memory that ``reserve=`` is for. A plan counts shmbuf's own processes itself."""
    heaps = sum(size for p, size in moment.own_bytes.items() if not helper_name(p))
    return heaps + shared * moment.usage.other_shared_bytes


def helper_name(process: Process) -> str | None:
    """What to call a process that shmbuf has started. None for any other."""
    command = "\0".join(process.arguments)
    if command.endswith("/shmbuf/memory/cleanup_process.py"):
        return CLEANUP_PROCESS
    return "shmbuf guard" if "\0shmbuf\0guard\0" in command else None
