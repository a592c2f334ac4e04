"""The Green Agent compute-efficiency tracker, on top of `shmbuf.StepTracker`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from shmbuf import Arena, StepTracker

__all__ = ["GreenAgentTracker", "GreenMetrics"]

_Result = TypeVar("_Result")


@dataclass
class GreenMetrics:
    """Memory is the process's heap in MiB, so a shared buffer is not counted in each process."""

    step_time_ms: float = 0.0
    avg_step_time_ms: float = 0.0
    total_steps: int = 0
    total_time_s: float = 0.0
    peak_memory_mb: float = 0.0
    current_memory_mb: float = 0.0
    cpu_percent: float = 0.0

    def to_dict(self) -> dict[str, float]:
        return {
            f"green_{name}": round(value, _DECIMALS[name.rpartition("_")[2]])
            for name, value in vars(self).items()
        }


_DECIMALS = {"ms": 3, "s": 3, "steps": 0, "mb": 2, "percent": 1}


class GreenAgentTracker:
    """Given an ``arena``, its figures also show in ``shmbuf top``."""

    def __init__(self, enabled: bool = True, *, arena: Arena | None = None) -> None:
        self.enabled = enabled
        self._tracker = StepTracker(arena)

    def track_step(self, fn: Callable[[], _Result]) -> tuple[_Result, dict[str, float]]:
        if not self.enabled:
            return fn(), {}
        with self._tracker:
            result = fn()
        return result, self.get_summary()

    def track_reset(self, fn: Callable[[], _Result]) -> tuple[_Result, dict[str, float]]:
        """Starts afresh, with ``fn`` as the first step."""
        self.reset()
        return self.track_step(fn)

    def reset(self) -> None:
        self._tracker.reset()

    def get_metrics(self) -> GreenMetrics:
        """All zero before the first step."""
        if not (stats := self._tracker.stats()).steps:
            return GreenMetrics()
        return GreenMetrics(
            step_time_ms=1000 * stats.last_seconds,
            avg_step_time_ms=1000 * stats.mean_seconds,
            total_steps=stats.steps,
            total_time_s=stats.total_seconds,
            peak_memory_mb=stats.peak_memory_bytes / 2**20,
            current_memory_mb=stats.memory_bytes / 2**20,
            cpu_percent=stats.cpu_percent,
        )

    def get_summary(self) -> dict[str, float]:
        return self.get_metrics().to_dict()
