"""Follows a limit's headroom over time, and says when its fall is worth a warning."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable

from shmbuf.budget.limits.limit import Limit
from shmbuf.support.text import format_bytes, printable

# The shares of a limit below which shrinking headroom is worth a warning: always, and if fast.
LOW_SHARE, FALLING_SHARE = 0.10, 0.25
_SOON_SECONDS = 60.0
_TREND_SECONDS = 10.0
_QUIET_SECONDS = 300.0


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
