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
    """What a `GreenAgentTracker` has measured since its last reset.

    Memory is the process's private memory, so a shared buffer is not counted again in each process.

    Attributes:
        step_time_ms: The duration of the last step.
        avg_step_time_ms: The mean duration of a step.
        total_steps: The number of steps.
        total_time_s: The time spent in all the steps together.
        peak_memory_mb: The most memory that was seen, in MiB.
        current_memory_mb: The memory at the last measurement, in MiB.
        cpu_percent: The process's use of the CPU, where 100 is one core.
    """

    step_time_ms: float = 0.0
    avg_step_time_ms: float = 0.0
    total_steps: int = 0
    total_time_s: float = 0.0
    peak_memory_mb: float = 0.0
    current_memory_mb: float = 0.0
    cpu_percent: float = 0.0

    def to_dict(self) -> dict[str, float]:
        """Prepares the figures for a logger.

        Returns:
            Each figure, rounded, under its name with ``green_`` in front.
        """
        return {
            f"green_{name}": round(value, _DECIMALS[name.rpartition("_")[2]])
            for name, value in vars(self).items()
        }


_DECIMALS = {"ms": 3, "s": 3, "steps": 0, "mb": 2, "percent": 1}


class GreenAgentTracker:
    """Measures the time, memory and CPU that an env's steps take.

    Args:
        enabled: Whether to measure. If not, steps are only run.
        arena: An arena of this job. The figures then also show in ``shmbuf top``.
    """

    def __init__(self, enabled: bool = True, *, arena: Arena | None = None) -> None:
        self.enabled = enabled
        self._tracker = StepTracker(arena)

    def track_step(self, fn: Callable[[], _Result]) -> tuple[_Result, dict[str, float]]:
        """Runs one step, and measures it.

        Args:
            fn: The step, such as ``lambda: env.step(action)``. Its exceptions pass through.

        Returns:
            What ``fn`` returned, and the result of `get_summary`. The second is empty if the
            tracker is not enabled.
        """
        if not self.enabled:
            return fn(), {}
        with self._tracker:
            result = fn()
        return result, self.get_summary()

    def track_reset(self, fn: Callable[[], _Result]) -> tuple[_Result, dict[str, float]]:
        """Forgets the steps so far, and measures an env's reset as the first new step.

        Args:
            fn: The reset, such as ``env.reset``.

        Returns:
            The same as `track_step`.
        """
        self.reset()
        return self.track_step(fn)

    def reset(self) -> None:
        """Forgets the steps so far."""
        self._tracker.reset()

    def get_metrics(self) -> GreenMetrics:
        """Reads the figures.

        Returns:
            The figures since the last reset. All are zero before the first step.
        """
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
        """Reads the figures for a logger.

        Returns:
            The figures of `get_metrics`, as `GreenMetrics.to_dict` gives them.
        """
        return self.get_metrics().to_dict()
