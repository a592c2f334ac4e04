"""Every error that shmbuf raises on purpose, each also the built-in that a caller would catch."""

from __future__ import annotations

from typing import Any


class ShmbufError(Exception):
    """The base of all shmbuf's errors."""


class BudgetExceeded(ShmbufError, MemoryError):
    """The arena does not fit. ``plan`` holds the sizes, the limits and the remedies.

    It is None where `Replay.add` raises this, since the buffer could not grow to its capacity.
    """

    def __init__(self, message: str, plan: Any = None) -> None:
        super().__init__(message)
        self.plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.plan)


class SchemaError(ShmbufError, ValueError):
    """A spec, an argument or the data given does not have the form that it must."""


class NameTaken(ShmbufError, FileExistsError):
    """The name belongs to a live or kept arena, or to a file that is not ours."""


class NotFound(ShmbufError, FileNotFoundError):
    """No live arena has that name, or a directory or file is missing."""


class Timeout(ShmbufError, TimeoutError):
    """A wait ran out of time. The message says what it was waiting for."""


class SlowRead(Timeout):
    """There were rows to sample, but the store's disk did not give them in time."""


class PeerDied(ShmbufError):
    """The process at the other end was killed or crashed."""


class Closed(ShmbufError):
    """This handle was closed, or the other end left in order."""


class BadValue(ShmbufError):
    """A NaN, an Inf or an out-of-bound value stops this call."""


class CorruptSegment(ShmbufError):
    """An arena, a snapshot or a store is truncated, damaged, foreign or of a newer format."""


class NoFreeLane(ShmbufError):
    """Every lane or exchange's place, or the one asked for, has a live writer or client."""


class BudgetWarning(UserWarning):
    """Memory is tight, or over budget at the caller's own risk."""
