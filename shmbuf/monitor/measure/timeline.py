"""The job's memory over time, in a bounded number of points."""

from __future__ import annotations

from typing import NamedTuple

MOST_POINTS = 512


class Usage(NamedTuple):
    """The job's memory at one time. No page is in two parts."""

    seconds: float = 0.0
    arena_bytes: int = 0
    other_shared_bytes: int = 0
    heap_bytes: int = 0
    library_bytes: int = 0
    kernel_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return int(sum(self[1:]))


class Timeline:
    """Keeps the highest usage of each span of time, and doubles the spans when they are many."""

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
