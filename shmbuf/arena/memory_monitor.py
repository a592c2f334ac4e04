"""The owner's memory monitor: a native thread that acts, and a Python thread that tells the user.

_native/memory/monitor.c reads the limits and takes memory from elastic buffers, without the GIL.
The thread here logs, calls ``on_low_memory``, and looks for limits that have appeared or moved.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from shmbuf import _native
from shmbuf.budget.growth import Cushion
from shmbuf.budget.limits.cgroup import Cgroup, without_repeats
from shmbuf.budget.limits.declared import declared_limit, pretended_sources
from shmbuf.budget.limits.limit import Limit, memory_limits
from shmbuf.budget.limits.machine import Machine, bounds_growth
from shmbuf.budget.limits.reader import LimitSource, native_reader
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import Closed, ShmbufError
from shmbuf.format import words
from shmbuf.format.layout import BufferLayout
from shmbuf.peers.job_limits import publish_limits
from shmbuf.peers.session import Session
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes, printable

_log = logging.getLogger("shmbuf")

# Shrinking headroom is worth a warning below LOW_SHARE of its limit, or below FALLING_SHARE if it
# is shrinking fast.
LOW_SHARE, FALLING_SHARE = 0.10, 0.25
_SOON_SECONDS, _TREND_SECONDS, _QUIET_SECONDS = 60.0, 10.0, 300.0
# The search for new limits may use this share of a core. The pause between searches follows from
# that, within these bounds.
_SEARCH_SHARE, _SEARCH_PAUSE_SECONDS = 0.001, (2.0, 60.0)
_FLOOR_DIVISOR = 10

_Level = tuple[int, int, int, int]


class MonitoredLimits:
    """The limits that the monitor watches. ``fixed_bytes`` is as for `native_reader`."""

    def __init__(
        self,
        directory: str,
        *,
        on_mount: bool,
        memory_limit: Size | None,
        fixed_bytes: int,
        grows: bool = False,
    ) -> None:
        self._grows = grows
        self._directory, self._on_mount, self._fixed_bytes = directory, on_mount, fixed_bytes
        self._declared = next((x.limit_bytes for x in declared_limit(memory_limit)), None)
        self._first_pretended = pretended_sources(self._declared)
        self._found: dict[int, LimitSource] = {}
        self._cgroups: tuple[str, ...] = ()  # the cgroup levels in which `_found` was found
        self._current: list[LimitSource] | None = None
        self._by_id: dict[int, LimitSource] = {}
        self._heaps: _native.HeapMeter | None = None
        self._next_search = 0.0

    def new_reader(self) -> _native.LimitReader | None:
        """Returns a new reader at the first call and when the set of limits changes, else None.

        The set changes, for example, when the process is moved to another cgroup.
        """
        if (now := time.monotonic()) >= self._next_search:
            started, (least, most) = time.thread_time(), _SEARCH_PAUSE_SECONDS
            self._next_search = now + least
            self._search()
            self._next_search = now + max(
                least, min((time.thread_time() - started) / _SEARCH_SHARE, most)
            )
        # Pretended limits stay in force after the block in which the arena was made.
        pretended = self._first_pretended + pretended_sources(self._declared)
        sources = self._found | {source.id: source for source in pretended}
        current = [x for x in sources.values() if self._matters(x.limit)]
        if current == self._current:
            return None
        if any(source.processes for source in current):
            self._heaps = self._heaps or _native.HeapMeter()
        reader = native_reader(current, self._directory, self._heaps, self._fixed_bytes)
        self._current, self._by_id = current, self._by_id | sources
        return reader

    def _matters(self, limit: Limit) -> bool:
        return bounds_growth(limit, self._on_mount) or (limit.kind == "memory" and not self._grows)

    def _search(self) -> None:
        """Looks for limits. One that has vanished stays: its file may just have failed to open."""
        machine = Machine(self._directory, self._on_mount)
        sources = machine.kernel_sources()
        if all(source.limit.kind != "memory" for source in self._first_pretended):
            sources += machine.stated_sources(self._declared)
        if isinstance(machine.cgroup, Cgroup) and machine.cgroup.levels != self._cgroups:
            self._found, self._cgroups = {}, machine.cgroup.levels
        self._found |= {source.id: source for source in sources if source.limit.known}

    def describe(self, levels: Iterable[_Level]) -> list[Limit]:
        return [self._by_id[id].with_level(*level) for id, *level in levels]


def _grows(buffer: BufferLayout) -> bool:
    """Whether the buffer reserves memory while it runs. Not all of those give it back."""
    return buffer.yields or buffer.can_grow


def _has_floor(buffer: BufferLayout) -> bool:
    """Whether the buffer gets the default floor, below which it does not shrink.

    A buffer with ``min_capacity`` has its own floor. A store's cache needs none: it loses no rows.
    """
    spec, drops_rows = buffer.spec, buffer.yields and not buffer.cache
    return drops_rows and isinstance(spec, ReplaySpec) and spec.min_capacity is None


class MemoryMonitor:
    """Starts the native monitor for an owner, and reports what it does.

    ``planned`` has the limits as the plan saw them. It is None for an adopted arena.
    """

    def __init__(
        self,
        session: Session,
        cushion: Cushion,
        on_low_memory: Callable[[Limit], object] | None = None,
        memory_limit: Size | None = None,
        planned: Sequence[Limit] | None = None,
    ) -> None:
        segment, layout = session.segment, session.segment.layout
        self._name, self._on_low_memory = segment.address.name, on_low_memory
        self._entry: _native.Words | None = session.entry
        self._is_elastic = any(buffer.yields for buffer in layout.buffers.values())
        self._trends: defaultdict[str, Trend] = defaultdict(Trend)
        growing = {key: each for key, each in layout.buffers.items() if _grows(each)}
        stores = {key: ReplayState.of(session, key).storage.native for key in growing}
        fixed_bytes = layout.least_bytes - sum(each.least_bytes for each in growing.values())
        on_mount = layout.backing == "shm"
        self._limits = MonitoredLimits(
            segment.address.directory,
            on_mount=on_mount,
            memory_limit=memory_limit,
            fixed_bytes=fixed_bytes,
            grows=bool(growing),
        )
        reader, held = self._limits.new_reader(), 0
        assert reader
        self._publish(memory_limits(without_repeats(self._limits.describe(reader.read(0)))))
        if planned is None:
            grown = sum(store.reserved()[0] for store in stores.values())
            planned, held = self._limits.describe(reader.read(grown)), fixed_bytes + grown
        kinds = ("memory", "mount") if on_mount else ("memory",)
        headrooms = [x.headroom_bytes or 0 for x in planned if x.kind in kinds and x.limit_bytes]
        self.native = _native.MemoryMonitor(
            reader,
            [(stores[key], x.yields, _has_floor(x)) for key, x in growing.items()],
            session.ticket,
            cushion,
            (min(headrooms, default=0) + held) // _FLOOR_DIVISOR,
            not segment.control[words.PAGES_STAY],
            on_low_memory is not None,
        )

    def start(self) -> None:
        self.native.look()
        self.native.start()
        threading.Thread(target=self._run, name="shmbuf-memory", daemon=True).start()

    def close(self, forked: bool) -> None:
        """Stops the monitor. It does not wait for ``on_low_memory``, since that could deadlock."""
        self._entry = None
        self.native.stop()

    def _run(self) -> None:
        seen, told = 0, (False, 0, False)
        describe = self._limits.describe
        while report := self.native.wait(seen):
            seen, levels, shrink_cause, alarms, alarm_cause, cushion, punch_failed = report
            if shrink_cause and not told[0]:
                self._log_shrinking(*describe(shrink_cause))
            if punch_failed and not told[2]:
                _log.warning(
                    "the kernel would not take back memory of arena %r, which will grow no more",
                    self._name,
                )
            if alarms > told[1] and (self._is_elastic or self._on_low_memory):
                self._raise_alarm(describe(alarm_cause)[0], cushion)
            told = bool(shrink_cause), alarms, punch_failed
            limits = memory_limits(without_repeats(describe(levels)))
            with contextlib.suppress(Closed):
                self._publish(limits)
            if not self._is_elastic:  # an elastic arena uses the headroom up on purpose
                self._warn_of_trends(limits)
            # Out of descriptors, or a variable has become invalid: the limits stay as they are.
            with contextlib.suppress(OSError, ShmbufError):
                self._follow_new_limits()

    def _follow_new_limits(self) -> None:
        if self._entry is not None and (reader := self._limits.new_reader()):
            self.native.set_reader(reader)

    def _publish(self, limits: list[Limit]) -> None:
        if (entry := self._entry) is not None:
            publish_limits(entry, limits)

    def _warn_of_trends(self, limits: list[Limit]) -> None:
        for limit in limits:
            if warning := self._trends[limit.name].warning(limit, time.monotonic()):
                _log.warning(
                    "memory is running out: %s. Past the limit this job may be killed. Arena %r "
                    "cannot give memory back, so look for a heap that grows, with `shmbuf top`",
                    warning,
                    self._name,
                )

    def _log_shrinking(self, limit: Limit) -> None:
        _log.warning(
            "arena %r is giving back the memory of its oldest rows, since only %s was left under "
            "the %s limit of %s. Those rows are dropped, unless a store has them on disk. It grows "
            "again when there is room; stats() has the amounts",
            self._name,
            format_bytes(limit.headroom_bytes or 0),
            limit.name,
            format_bytes(limit.limit_bytes or 0),
        )

    def _raise_alarm(self, limit: Limit, cushion: int) -> None:
        _log.warning(
            "memory is low: %s of a cushion of %s is left under the %s limit, and arena %r has "
            "no more rows that it can drop to free some",
            format_bytes(limit.headroom_bytes or 0),
            format_bytes(cushion),
            limit.name,
            self._name,
        )
        try:
            if self._on_low_memory:
                self._on_low_memory(limit)
        except BaseException:  # sys.exit too, which would end only this thread
            _log.exception("on_low_memory of arena %r raised, and the run goes on", self._name)


class Trend:
    """Follows one limit's headroom over time, and decides when to warn.

    It warns only once the headroom has halved. So a run that is tight from its start gets no
    warning, and a leak gets one each time that it has taken half of what was left.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._reference = 0
        self._warned_at = -math.inf

    def warning(self, limit: Limit, now: float) -> str | None:
        left, cap = limit.headroom_bytes or 0, limit.limit_bytes or 0
        self._recent.append((now, left))
        while len(self._recent) > 2 and self._recent[1][0] <= now - _TREND_SECONDS:
            self._recent.popleft()
        # So that fluctuations do not warn again and again.
        if now - self._warned_at > _QUIET_SECONDS:
            self._reference = max(self._reference, left)
        then, before = self._recent[0]
        seconds_left = left * (now - then) / (before - left) if before > left else math.inf
        share = FALLING_SHARE if seconds_left < _SOON_SECONDS else LOW_SHARE
        if 2 * left >= self._reference or left >= share * cap:
            return None
        earlier, self._reference, self._warned_at = self._reference, left, now
        soon = f", and gone in about {seconds_left:.0f} s" if 1 <= seconds_left < 3600 else ""
        return (
            f"{format_bytes(left)} is left under the {limit.name} limit of {format_bytes(cap)} "
            f"({printable(limit.source)}), down from {format_bytes(earlier)}{soon}"
        )
