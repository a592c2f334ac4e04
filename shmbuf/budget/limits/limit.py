"""One bound on an arena's size."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["memory", "mount", "address_space", "file_size", "system_v", "disk"]


@dataclass(frozen=True)
class Limit:
    """One limit that applies to an arena, and how much of it is in use.

    Attributes:
        name: A short name, such as ``"cgroup"``, ``"host"``, ``"mount"`` or ``"slurm"``.
        kind: What it limits: ``"memory"``, ``"mount"``, ``"address_space"``, ``"file_size"``,
            ``"system_v"`` or ``"disk"``.
        source: The file, variable or argument that it was read from.
        limit_bytes: Its size. It is None both if there is no limit and if it could not be read.
        used_bytes: How much of it is in use, or None if that is unknown. File cache is left out,
            since the kernel frees that when it needs the memory.
        dirty_bytes: The part of that file cache which must be written to disk before it can be
            freed.
        known: False if the limit could not be read.
        note: A remark for the report, such as why it could not be read.
    """

    __module__ = "shmbuf"

    name: str
    kind: Kind
    source: str
    limit_bytes: int | None = None
    used_bytes: int | None = None
    dirty_bytes: int = 0
    known: bool = True
    note: str = ""

    @property
    def headroom_bytes(self) -> int | None:
        """How much is still free under the limit, or None if it has no known size."""
        if self.limit_bytes is None:
            return None
        return max(0, self.limit_bytes - (self.used_bytes or 0))


def noted(limit: Limit, note: str) -> Limit:
    return replace(limit, note="; ".join(filter(None, (limit.note, note))))


def with_more_used(limit: Limit, more_bytes: int) -> Limit:
    if limit.used_bytes is None:
        return limit
    return replace(limit, used_bytes=max(0, limit.used_bytes + more_bytes))


def memory_limits(limits: Iterable[Limit]) -> list[Limit]:
    """Those that bound memory and have a size, the one with the least headroom first."""
    sized = [limit for limit in limits if limit.kind == "memory" and limit.limit_bytes]
    return sorted(sized, key=lambda limit: limit.headroom_bytes or 0)


class PossibleLimit(NamedTuple):
    """A stricter limit that may apply, though nothing shows it. It can warn, and never refuses."""

    limit: Limit
    reason: str
    likely: bool = False  # if so, `largest_fit` keeps within it


Doubt = PossibleLimit  # its name in stored plans


class Held(NamedTuple):
    """The bytes that an existing arena takes, and that removing it would give back."""

    file_bytes: int = 0
    system_v_bytes: int = 0
    mapped_bytes: int = 0  # of this process's address space
