"""The errors that shmbuf raises. Where a built-in error fits, they derive from that too."""

from __future__ import annotations

from typing import Any


class ShmbufError(Exception):
    """The base class of all shmbuf's errors."""


class BudgetExceeded(ShmbufError, MemoryError):
    """The arena does not fit into the memory or onto the disk, or memory has run out since.

    Attributes:
        plan: The `Plan` that was refused, with its sizes, limits and remedies. It is None if memory
            ran out after the arena was allocated, as in `Replay.add`.
    """

    def __init__(self, message: str, plan: Any = None) -> None:
        super().__init__(message)
        self.plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.plan)


class SchemaError(ShmbufError, ValueError):
    """A spec, an argument or the data has a wrong name, type, shape or value."""


class NameTaken(ShmbufError, FileExistsError):
    """The arena's name or its store is not free.

    The name may belong to a live or kept arena, or to another program's file. The store may be in
    use, have other files in it, or have data although no ``resume`` was given.
    """


class NotFound(ShmbufError, FileNotFoundError):
    """There is no such arena, directory, snapshot, store or checkpoint."""


class Timeout(ShmbufError, TimeoutError):
    """A wait ran out of time. The message says what it was waiting for."""


class SlowRead(Timeout):
    """There were rows to sample, but the store's disk did not give them in time."""


class PeerDied(ShmbufError):
    """A process that this call depends on was killed, or ended with an exception.

    That process is the arena's owner, or the last one at the buffer's other end, such as a reader's
    last writer. In the second case you can start another process and call again.
    """


class Closed(ShmbufError):
    """The arena has been closed, or the processes at the buffer's other end have left normally."""


class BadValue(ShmbufError):
    """The guard has stopped this call because of a NaN, an Inf or a value beyond its bound."""


class CorruptSegment(ShmbufError):
    """An arena, a snapshot or a store is damaged, is not shmbuf's, or needs a newer release."""


class NoFreeLane(ShmbufError):
    """Live processes hold all the lanes of a replay buffer, or all the places of an exchange.

    It is also raised if a live process holds the one that ``lane=`` or ``client=`` asks for.
    """


class BudgetWarning(UserWarning):
    """An arena is allocated although memory is tight, or not quite in the way that was asked."""
