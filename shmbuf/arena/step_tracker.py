"""The step tracker. A step only reads the clock; the process is sampled four times a second."""

from __future__ import annotations

import contextlib
import os
import weakref
from dataclasses import astuple, dataclass, fields
from time import perf_counter_ns, process_time_ns
from typing import Any, Self

from shmbuf import _native
from shmbuf.arena.handle import Arena
from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.errors import SchemaError, ShmbufError
from shmbuf.format import words

_SAMPLE_NS = 250_000_000

_trackers: weakref.WeakSet[StepTracker] = weakref.WeakSet()


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """The figures of a `StepTracker`.

    Attributes:
        steps: The number of steps so far.
        last_seconds: The time that the last step took.
        mean_seconds: The mean time of a step.
        total_seconds: The time of all the steps together.
        memory_bytes: The process's own memory, without arenas and mapped files.
        peak_memory_bytes: The largest ``memory_bytes`` that was measured. It is measured at most
            four times a second, so it can miss a brief spike.
        cpu_percent: The CPU use of all the process's threads between the last two measurements. 100
            is one core.
        rows_held: The valid rows in the arena's elastic buffers together.
        reserved_bytes: The memory that those buffers have now.
        given_back_bytes: All the memory that those buffers have ever freed.
        limited_by: What keeps the largest of those buffers from growing, as in `BufferStats`.
    """

    __module__ = "shmbuf"

    steps: int
    last_seconds: float
    mean_seconds: float
    total_seconds: float
    memory_bytes: int
    peak_memory_bytes: int
    cpu_percent: float
    rows_held: int = 0
    reserved_bytes: int = 0
    given_back_bytes: int = 0
    limited_by: str = ""


@dataclass(frozen=True)
class Published:
    """The figures that a tracker stores in its peer's entry, in the order of their words there.

    ``clock_ns`` is on that peer's own clock.
    """

    steps: int = 0
    last_ns: int = 0
    total_ns: int = 0
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    cpu_permille: int = 0
    clock_ns: int = 0

    @classmethod
    def read(cls, entry: _native.Words) -> Self:
        return cls(*(entry[words.PEER_STEPS + index] for index in range(len(fields(cls)))))


def heap_bytes(process: int | str) -> int:
    """Returns a process's resident anonymous memory, or 0 if it cannot be read."""
    status = read_table(f"/proc/{process}/status")
    return status.get("RssAnon", status.get("VmRSS", 0))


def _any_yields(arena: Arena) -> bool:
    return any(each.yields for each in arena._ref.session().segment.layout.buffers.values())


class StepTracker:
    """Times the steps of one loop, and measures its process's memory and CPU use.

    Put each step in ``with tracker:``, or call `step` at the end of each. A block that raises does
    not count as a step. Use one tracker for each thread. In a forked child, or once unpickled, a
    tracker counts from zero.

    Args:
        arena: An arena. If you give one, ``shmbuf top`` shows the tracker's figures for this
            process, and `stats` includes the arena's elastic buffers.

    Raises:
        SchemaError: ``arena`` is neither an `Arena` nor None.

    Example:
        >>> tracker = shmbuf.StepTracker()
        >>> for _ in range(3):
        ...     with tracker:
        ...         pass  # one step of your loop
        >>> tracker.stats().steps
        3
    """

    __module__ = "shmbuf"

    def __init__(self, arena: Arena | None = None) -> None:
        if not isinstance(arena, Arena | None):
            raise SchemaError(
                f"arena must come from allocate or attach, or be None; got {arena!r:.200}"
            )
        self._arena = arena
        self.reset()
        _trackers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._arena,)

    def reset(self) -> None:
        """Forgets the steps so far and the peak of memory, and starts timing the next step now."""
        self._steps = self._last_ns = self._total_ns = self._next_sample_ns = 0
        self._sampled = Published(clock_ns=perf_counter_ns())
        self._cpu_ns = process_time_ns()
        self._started_ns = perf_counter_ns()

    def __enter__(self) -> Self:
        self._started_ns = perf_counter_ns()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if kind is None:
            self.step()

    def step(self) -> None:
        """Ends one step, and starts timing the next."""
        now = perf_counter_ns()
        self._last_ns = took = now - self._started_ns
        self._started_ns = now
        self._total_ns += took
        self._steps += 1
        if now >= self._next_sample_ns:
            self._sample()

    def stats(self) -> StepStats:
        """Reads the figures so far.

        Returns:
            The figures. The times are exact, and those for memory and CPU are up to 0.25 s old.
        """
        if perf_counter_ns() >= self._next_sample_ns:
            self._sample()
        return StepStats(
            steps=self._steps,
            last_seconds=self._last_ns / 1e9,
            mean_seconds=self._total_ns / max(self._steps, 1) / 1e9,
            total_seconds=self._total_ns / 1e9,
            memory_bytes=self._sampled.memory_bytes,
            peak_memory_bytes=self._sampled.peak_memory_bytes,
            cpu_percent=self._sampled.cpu_permille / 10,
            **self._elastic_figures(),
        )

    def _elastic_figures(self) -> dict[str, Any]:
        with contextlib.suppress(ShmbufError):  # the loop goes on even if the arena has closed
            if self._arena is not None and _any_yields(self._arena):
                buffers = [each for each in self._arena.stats().buffers.values() if each.limited_by]
                return {
                    "rows_held": sum(each.held for each in buffers),
                    "reserved_bytes": sum(each.reserved_bytes for each in buffers),
                    "given_back_bytes": sum(each.given_back_bytes for each in buffers),
                    "limited_by": max(buffers, key=lambda each: each.reserved_bytes).limited_by,
                }
        return {}

    def _sample(self) -> None:
        before, cpu_ns, now = self._sampled, process_time_ns(), perf_counter_ns()
        memory = heap_bytes("self")
        self._sampled = Published(
            self._steps,
            self._last_ns,
            self._total_ns,
            memory,
            max(memory, before.peak_memory_bytes),
            1000 * (cpu_ns - self._cpu_ns) // max(now - before.clock_ns, 1),
            now,
        )
        self._cpu_ns, self._next_sample_ns = cpu_ns, now + _SAMPLE_NS
        if self._arena is not None:
            with contextlib.suppress(ShmbufError):  # the loop may outlive the arena
                entry = self._arena._ref.session().entry
                for index, word in enumerate(astuple(self._sampled)):
                    entry[words.PEER_STEPS + index] = word


def _reset_all() -> None:
    for tracker in list(_trackers):
        tracker.reset()


os.register_at_fork(after_in_child=_reset_all)
