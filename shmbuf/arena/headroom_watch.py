"""The owner's watch on memory: it warns while there is still time, and tells ``top`` its limits."""

from __future__ import annotations

import logging
import struct
import time

from shmbuf.budget import Limit
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.watch import Trend, memory_limits
from shmbuf.format import words
from shmbuf.format.words import OWNER_TICKET
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.peers.session import Session
from shmbuf.spec.specs import is_elastic
from shmbuf.support.deadline import Deadline
from shmbuf.support.sizes import Size

_log = logging.getLogger("shmbuf")

# Checks take these shares of a core at most: as a rule, and while headroom is low or falling.
_CALM_CPU_SHARE, _ALERT_CPU_SHARE = 0.005, 0.05
_CALM_PAUSE_SECONDS = (1.0, 3.0)

_RECORD = struct.Struct(words.PEER_LIMIT_STRUCT)
_RECORDS = words.PEER_LIMIT_COUNT
_WORDS = struct.Struct(f"<{_RECORDS * _RECORD.size // 8}Q")


class HeadroomWatch:
    def __init__(self, session: Session, memory_limit: Size | None) -> None:
        self._session = session
        self._memory_limit = memory_limit
        # Such an arena uses the headroom up on purpose, and its own watch gives the warnings.
        self._is_elastic = any(map(is_elastic, session.segment.layout.specs.values()))
        self._machine: Machine | None = None
        self._trends: dict[str, Trend] = {}
        self._next_check = Deadline(0)

    def check(self) -> None:
        if not self._next_check.expired:
            return
        address = self._session.segment.address
        self._machine = self._machine or Machine(address.directory)
        started = time.thread_time()
        limits = memory_limits(self._machine.limits(self._memory_limit))
        self._publish(limits)
        for limit in limits:
            trend = self._trends.setdefault(limit.name, Trend())
            if (warning := trend.warning(limit, time.monotonic())) and not self._is_elastic:
                _log.warning(
                    "memory is running out: %s. Past the limit this job may be killed. Arena %r "
                    "does not grow, so look for a heap that does, with `shmbuf top`",
                    warning,
                    address.name,
                )
        self._next_check = Deadline(self._pause(time.thread_time() - started))

    def _pause(self, cost: float) -> float:
        if not self._is_elastic and any(trend.alert for trend in self._trends.values()):
            return cost / _ALERT_CPU_SHARE
        least, most = _CALM_PAUSE_SECONDS
        return max(least, min(cost / _CALM_CPU_SHARE, most), cost / _ALERT_CPU_SHARE)

    def _publish(self, limits: list[Limit]) -> None:
        records = b"".join(
            _RECORD.pack(limit.name.encode(), limit.limit_bytes, limit.used_bytes or 0)
            for limit in sorted(limits[:_RECORDS], key=lambda limit: limit.name)
        )
        for index, word in enumerate(_WORDS.unpack(records.ljust(_WORDS.size, b"\0"))):
            self._session.entry[words.PEER_LIMITS + index] = word


def owners_limits(segment: Segment) -> list[Limit]:
    """The job's own view. Another terminal may be in another cgroup, and knows no declared cap."""
    owner = segment.control[OWNER_TICKET]
    for entry in peer_table.entries(segment):
        if entry[words.PEER_TICKET] == owner and segment.is_alive(owner):
            stored = (entry[words.PEER_LIMITS + index] for index in range(_WORDS.size // 8))
            return [
                Limit(name.rstrip(b"\0").decode(errors="replace"), "memory", "owner", cap, used)
                for name, cap, used in _RECORD.iter_unpack(_WORDS.pack(*stored))
                if cap
            ]
    return []
