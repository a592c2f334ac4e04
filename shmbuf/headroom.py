"""The owner's watch on memory: it warns while there is still time, and tells ``top`` its limits."""

from __future__ import annotations

import logging
import math
import struct
import time
from collections import deque
from collections.abc import Iterable

from shmbuf.budget import Limit
from shmbuf.budget.machine import Machine
from shmbuf.budget.stated import Size
from shmbuf.segment import peer_table
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.mapped import OWNER_TICKET, Segment
from shmbuf.segment.member import Member
from shmbuf.text import format_bytes, printable

_log = logging.getLogger("shmbuf")

# The shares of a limit below which shrinking headroom is worth a warning: always, and if fast.
LOW_SHARE, FALLING_SHARE = 0.10, 0.25
_SOON_SECONDS = 60.0
_TREND_SECONDS = 10.0
_QUIET_SECONDS = 300.0

# Checks take these shares of a core at most: as a rule, and while headroom is low or falling.
_CALM_CPU_SHARE, _ALERT_CPU_SHARE = 0.005, 0.05
_CALM_PAUSE_SECONDS = (1.0, 3.0)

# The owner's tightest limits follow the step tracker's words in its peer entry: name, cap, used.
LIMITS_WORD = peer_table.FIGURES + 8
_RECORD = struct.Struct("<24sQQ")
_RECORDS = 3
_WORDS = struct.Struct(f"<{_RECORDS * _RECORD.size // 8}Q")


def memory_limits(limits: Iterable[Limit]) -> list[Limit]:
    """Those that bound memory and have a size, the one with the least headroom first."""
    sized = [limit for limit in limits if limit.kind == "memory" and limit.limit_bytes]
    return sorted(sized, key=lambda limit: limit.headroom_bytes or 0)


class Trend:
    """One limit's headroom over time.

    Only headroom that has halved is worth a warning. So a run that starts tight and stays so hears
    nothing, and a leak is told of again each time that it has taken half of what was left.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._reference = 0
        self._warned_at = -math.inf
        self.alert = False

    def warning(self, limit: Limit, now: float) -> str | None:
        left, cap = limit.headroom_bytes or 0, limit.limit_bytes or 0
        self._recent.append((now, left))
        while len(self._recent) > 2 and self._recent[1][0] <= now - _TREND_SECONDS:
            self._recent.popleft()
        if now - self._warned_at > _QUIET_SECONDS:  # or memory that comes and goes would nag
            self._reference = max(self._reference, left)
        then, before = self._recent[0]
        seconds_left = left * (now - then) / (before - left) if before > left else math.inf
        share = FALLING_SHARE if seconds_left < _SOON_SECONDS else LOW_SHARE
        self.alert = seconds_left < _SOON_SECONDS or left < LOW_SHARE * cap
        if 2 * left >= self._reference or left >= share * cap:
            return None
        earlier, self._reference, self._warned_at = self._reference, left, now
        soon = f", and gone in about {seconds_left:.0f} s" if 1 <= seconds_left < 3600 else ""
        return (
            f"{format_bytes(left)} is left under the {limit.name} limit of {format_bytes(cap)} "
            f"({printable(limit.source)}), down from {format_bytes(earlier)}{soon}"
        )


class HeadroomWatch:
    def __init__(self, member: Member, memory_limit: Size | None) -> None:
        self._member = member
        self._memory_limit = memory_limit
        self._machine: Machine | None = None
        self._trends: dict[str, Trend] = {}
        self._next_check = Deadline(0)

    def check(self) -> None:
        if not self._next_check.expired:
            return
        address = self._member.segment.address
        self._machine = self._machine or Machine(address.directory)
        started = time.thread_time()
        limits = memory_limits(self._machine.limits(self._memory_limit))
        self._publish(limits)
        for limit in limits:
            trend = self._trends.setdefault(limit.name, Trend())
            if warning := trend.warning(limit, time.monotonic()):
                _log.warning(
                    "memory is running out: %s. Past the limit this job may be killed. Arena %r "
                    "does not grow, so look for a heap that does, with `shmbuf top`",
                    warning,
                    address.name,
                )
        self._next_check = Deadline(self._pause(time.thread_time() - started))

    def _pause(self, cost: float) -> float:
        if any(trend.alert for trend in self._trends.values()):
            return cost / _ALERT_CPU_SHARE
        least, most = _CALM_PAUSE_SECONDS
        return max(least, min(cost / _CALM_CPU_SHARE, most), cost / _ALERT_CPU_SHARE)

    def _publish(self, limits: list[Limit]) -> None:
        records = b"".join(
            _RECORD.pack(limit.name.encode(), limit.limit_bytes, limit.used_bytes or 0)
            for limit in sorted(limits[:_RECORDS], key=lambda limit: limit.name)
        )
        for index, word in enumerate(_WORDS.unpack(records.ljust(_WORDS.size, b"\0"))):
            self._member.entry[LIMITS_WORD + index] = word


def owners_limits(segment: Segment) -> list[Limit]:
    """The job's own view. Another terminal may be in another cgroup, and knows no declared cap."""
    owner = segment.control[OWNER_TICKET]
    for entry in peer_table.entries(segment):
        if entry[peer_table.TICKET] == owner and segment.is_alive(owner):
            words = (entry[LIMITS_WORD + index] for index in range(_WORDS.size // 8))
            return [
                Limit(name.rstrip(b"\0").decode(errors="replace"), "memory", "owner", cap, used)
                for name, cap, used in _RECORD.iter_unpack(_WORDS.pack(*words))
                if cap
            ]
    return []
