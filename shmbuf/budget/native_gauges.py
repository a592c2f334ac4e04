"""Tells the native gauges where each limit's figures are, so that they need no GIL to read them."""

from __future__ import annotations

import enum
import time
from collections.abc import Callable
from typing import NamedTuple

from shmbuf import _native
from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.cgroup import HIDDEN_PARENT, Cgroup, find_cgroup
from shmbuf.budget.limits.declared import PRETENCE, declared_limit, pretended_limits
from shmbuf.budget.limits.gauge import Gauge, Reading
from shmbuf.budget.limits.host import host_gauges
from shmbuf.budget.limits.kernel_files import UNLIMITED, mount_of, read_mounts
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.numa import numa_gauges
from shmbuf.budget.limits.slurm import RSS_SUM
from shmbuf.support.sizes import Size

_STATED = ("declared", "slurm", RSS_SUM)
_LEAST_SECONDS_BETWEEN_SURVEYS = 2.0
_SURVEYS_SHARE_OF_A_CORE = 0.001


class _Term(enum.IntEnum):
    """As ``enum term`` in gauge_table.h."""

    LIMIT = 0
    USAGE = 1
    RECLAIMABLE = 2
    SLAB = 3
    SHARED = 4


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
    """Every moving limit that the plan knows, the stated ones too, as ``native`` gauges."""

    def __init__(
        self,
        directory: str,
        *,
        on_mount: bool,
        memory_limit: Size | None,
        elastic_bytes: Callable[[], int],
        fixed_bytes: int,
    ) -> None:
        self.native = _native.Gauges()
        self._directory, self._on_mount = directory, on_mount
        self._elastic_bytes, self._fixed_bytes = elastic_bytes, fixed_bytes
        self._declared = next((x.limit_bytes for x in declared_limit(memory_limit)), None)
        self._entries: list[_Entry] = []
        self._next_survey = 0.0
        self.refresh()

    def refresh(self) -> None:
        """Finds what only Python can, if it is time to: a new cgroup, protected cache and such."""
        if time.monotonic() < self._next_survey:
            return
        started = time.thread_time()
        if (entries := self._survey()) != self._entries:
            self.native.configure(self._directory, list(entries))
            self._entries = entries
        pause = (time.thread_time() - started) / _SURVEYS_SHARE_OF_A_CORE
        self._next_survey = time.monotonic() + max(pause, _LEAST_SECONDS_BETWEEN_SURVEYS)

    def _survey(self) -> list[_Entry]:
        from shmbuf.budget.limits.machine import Machine  # which no actor needs

        machine = Machine(self._directory)
        gauges = machine.gauges(self._declared)
        if isinstance(machine.cgroup, Cgroup):
            left = sum(gauge.withheld_bytes for gauge in gauges if gauge.name == HIDDEN_PARENT)
            gauges = [gauge for gauge in gauges if gauge.name != HIDDEN_PARENT]
            gauges += _hidden_parent(machine.cgroup, left)
        entries = [*map(_entry, gauges), *_mount(self._on_mount)]
        pretends = any(limit.kind == "memory" for limit in pretended_limits())
        for limit in machine.limits(self._declared):
            if limit.source == PRETENCE or (pretends and limit.name == "declared"):
                if self._on_mount or limit.kind != "mount":
                    entries.append(_stated(limit, (limit.used_bytes or 0) + self._fixed_bytes))
            elif limit.limit_bytes and limit.name in {*_STATED} - {x.name for x in gauges}:
                rest = (limit.used_bytes or 0) - self._elastic_bytes()
                entries.append(_stated(limit, max(rest, self._fixed_bytes)))
        return entries


def _stated(limit: Limit, withheld_bytes: int, meter: _Meter = _Meter.ARENA) -> _Entry:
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
    figures = tuple(
        (term, kernel_files.ROOT + reading.path, key)
        for term, readings in terms.items()
        for reading in readings
        for key in reading.keys or ("",)
    )
    is_stated = gauge.name in _STATED
    return _Entry(gauge.name, stated, gauge.withheld_bytes, is_stated=is_stated, figures=figures)
