"""Tells the native gauges where each limit's figures are, so that they need no GIL to read them."""

from __future__ import annotations

import contextlib
import enum
import time
from typing import NamedTuple

from shmbuf import _native
from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.cgroup import HIDDEN_PARENT, Cgroup, find_cgroup
from shmbuf.budget.limits.declared import declared_limit, pretended_limits
from shmbuf.budget.limits.gauge import Gauge, Reading
from shmbuf.budget.limits.host import host_gauges
from shmbuf.budget.limits.kernel_files import UNLIMITED, mount_of, read_mounts
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.numa import NUMA, numa_gauges
from shmbuf.budget.limits.slurm import RSS_SUM
from shmbuf.support.sizes import Size

_STATED = ("declared", "slurm", RSS_SUM)
_SEGMENTS = "/proc/sysvipc/shm"
# The keys of reclaimable slab and of shared memory, by the first key of the file's cache.
_SLAB_KEYS = {
    "active_file": ("slab_reclaimable", "shmem"),
    "Active(file)": ("SReclaimable", "Shmem"),
}
_LEAST_SECONDS_BETWEEN_SURVEYS = 2.0
_SURVEYS_SHARE_OF_A_CORE = 0.001


class _Term(enum.IntEnum):
    """As ``enum term`` in gauge_table.h."""

    LIMIT = 0
    USAGE = 1
    RECLAIMABLE = 2
    SLAB = 3
    SHARED = 4
    ARENA_FILE = 5
    SEGMENT = 6


class _Meter(enum.IntEnum):
    """As ``enum meter`` in gauge_table.h."""

    NONE = 0
    MOUNT = 1
    ARENA = 2
    JOB_HELD = 3
    JOB_RSS = 4


class _Entry(NamedTuple):
    """One gauge, as `Gauges.configure` takes it."""

    name: str
    stated_limit: int = 0
    withheld_bytes: int = 0
    meter: int = _Meter.NONE
    is_mount: bool = False
    is_stated: bool = False
    figures: tuple[tuple[int, str, str], ...] = ()  # a term, a path and a key

    @property
    def key(self) -> tuple[str, ...]:
        return self.name, *(path for term, path, _ in self.figures if term == _Term.LIMIT)


def writers_gauges(directory: str, *, on_mount: bool) -> _native.Gauges:
    """Returns the limits that the kernel puts on this process, and the mount's if ``on_mount``."""
    mounts = read_mounts()
    cgroup, protected = find_cgroup(mounts), 0
    if isinstance(cgroup, Cgroup) and not cgroup.parents_hidden:
        protected = cgroup.protected_bytes(cgroup.levels[-1])
    gauges = [*host_gauges(protected), *numa_gauges(mount_of(directory, mounts))]
    if isinstance(cgroup, Cgroup):
        gauges = cgroup.gauges() + _hidden_parent(cgroup) + gauges
    native = _native.Gauges()
    native.configure(directory, [*map(_entry, gauges), *_mount(on_mount)])
    return native


class OwnersGauges:
    """Every moving limit that the plan knows, the stated ones too, as ``native`` gauges.

    ``fixed_bytes`` is the arena apart from its elastic buffers, whose bytes each read is told.
    """

    def __init__(
        self,
        directory: str,
        *,
        on_mount: bool,
        memory_limit: Size | None,
        fixed_bytes: int,
    ) -> None:
        self.native = _native.Gauges()
        self._directory, self._on_mount, self._fixed_bytes = directory, on_mount, fixed_bytes
        self._declared = next((x.limit_bytes for x in declared_limit(memory_limit)), None)
        self._first_pretence = pretended_limits()
        self._real: dict[tuple[str, ...], _Entry] = {}
        self._levels: tuple[str, ...] = ()  # of the cgroup that they were found in
        self._entries: list[_Entry] = []
        self._next_survey = 0.0
        self._refresh()

    def refresh(self) -> None:
        """Finds what only Python can, such as a move to another cgroup, if it is time to."""
        with contextlib.suppress(OSError):  # out of descriptors: the gauges stay as they are
            self._refresh()

    def _refresh(self) -> None:
        if time.monotonic() >= self._next_survey:
            started = time.thread_time()
            self._next_survey = time.monotonic() + _LEAST_SECONDS_BETWEEN_SURVEYS
            self._survey()
            pause = (time.thread_time() - started) / _SURVEYS_SHARE_OF_A_CORE
            self._next_survey = max(self._next_survey, time.monotonic() + min(pause, 60))
        if (entries := [*self._real.values(), *self._pretended()]) != self._entries:
            self.native.configure(self._directory, list(entries), self._fixed_bytes)
            self._entries = entries

    def _pretended(self) -> list[_Entry]:
        """A pretence outlasts the ``with`` block in which the arena was made."""
        limits = {limit.kind: limit for limit in self._first_pretence + pretended_limits()}
        entries = [
            _stated(limit, _Meter.ARENA, limit.used_bytes or 0)
            for limit in limits.values()
            if self._on_mount or limit.kind != "mount"
        ]
        if self._declared and self._pretends_memory:
            declared = Limit("declared", "memory", "", self._declared)
            entries.append(_stated(declared, _Meter.ARENA, limits["memory"].used_bytes or 0))
        return entries

    @property
    def _pretends_memory(self) -> bool:
        return any(limit.kind == "memory" for limit in self._first_pretence)

    def _survey(self) -> None:
        """A limit that is not found again stays, since a file may only have failed to open."""
        from shmbuf.budget.limits.machine import Machine  # which no actor needs

        machine = Machine(self._directory)
        gauges, levels = machine.gauges(self._declared), self._levels
        if isinstance(machine.cgroup, Cgroup):
            left = sum(gauge.withheld_bytes for gauge in gauges if gauge.name == HIDDEN_PARENT)
            gauges = [gauge for gauge in gauges if gauge.name != HIDDEN_PARENT]
            gauges += _hidden_parent(machine.cgroup, left)
            levels = machine.cgroup.levels
        entries = [*map(_entry, gauges), *_mount(self._on_mount)]
        if self._pretends_memory:
            entries = [entry for entry in entries if not entry.is_stated]
        else:
            unaccounted = {*_STATED} - {gauge.name for gauge in gauges}
            limits = machine.limits(self._declared)
            entries += self._by_processes(
                [limit for limit in limits if limit.limit_bytes and limit.name in unaccounted]
            )
        kept = self._real if levels == self._levels else {}
        self._real, self._levels = kept | {entry.key: entry for entry in entries}, levels

    def _by_processes(self, limits: list[Limit]) -> list[_Entry]:
        """Returns gauges that go by the job's processes, for limits that no cgroup accounts for."""
        if not limits:
            return []
        from shmbuf.budget.limits.job_memory import shared_memory_of
        from shmbuf.budget.limits.job_usage import job_processes

        processes = job_processes()
        self.native.add_processes(processes)
        shared = shared_memory_of(processes, self._directory)
        figures = (
            *((_Term.ARENA_FILE, path, "") for path in shared.arena_files),
            *((_Term.SEGMENT, _SEGMENTS, str(each)) for each in shared.segment_ids),
        )
        return [
            _stated(limit, _Meter.JOB_RSS, 0)
            if limit.name == RSS_SUM
            else _stated(limit, _Meter.JOB_HELD, shared.other_bytes)._replace(figures=figures)
            for limit in limits
        ]


def _stated(limit: Limit, meter: _Meter, withheld_bytes: int) -> _Entry:
    cap, withheld = min(limit.limit_bytes or 1, UNLIMITED), min(withheld_bytes, UNLIMITED)
    return _Entry(limit.name, cap, withheld, meter, limit.kind == "mount", is_stated=True)


def _mount(on_mount: bool) -> list[_Entry]:
    return [_Entry("mount", meter=_Meter.MOUNT, is_mount=True)] if on_mount else []


def _hidden_parent(cgroup: Cgroup, withheld_bytes: int = 0) -> list[Gauge]:
    """Returns the limit above a container on cgroup v1, which too can be set at any time."""
    top = cgroup.levels[-1]
    cap = Reading(f"{top}/memory.stat", ("hierarchical_memory_limit",))
    if cgroup.version != 1 or not cgroup.parents_hidden or not cap.read():
        return []
    return [cgroup.gauge(HIDDEN_PARENT, (cap,), top)._replace(withheld_bytes=withheld_bytes)]


def _entry(gauge: Gauge) -> _Entry:
    terms = {_Term.USAGE: gauge.usage, _Term.RECLAIMABLE: gauge.reclaimable}
    stated = min(gauge.limit, UNLIMITED) if isinstance(gauge.limit, int) else 0
    if not isinstance(gauge.limit, int):
        terms[_Term.LIMIT] = gauge.limit
    caches = [
        cache for cache in gauge.reclaimable if cache.keys[:1] and cache.keys[0] in _SLAB_KEYS
    ]
    # Where memory.min keeps file cache, it keeps the kernel's too.
    if gauge.name == NUMA or not gauge.withheld_bytes:
        for index, term in enumerate((_Term.SLAB, _Term.SHARED)):
            terms[term] = tuple(Reading(x.path, (_SLAB_KEYS[x.keys[0]][index],)) for x in caches)
    figures = tuple(
        (term, kernel_files.ROOT + reading.path, key)
        for term, readings in terms.items()
        for reading in readings
        for key in reading.keys or ("",)
    )
    is_stated = gauge.name in _STATED
    return _Entry(gauge.name, stated, gauge.withheld_bytes, is_stated=is_stated, figures=figures)
