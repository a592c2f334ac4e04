"""One bound on an arena's size."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["memory", "mount", "address_space", "file_size", "system_v", "disk"]


@dataclass(frozen=True)
class Limit:
    """A limit, where it was read, and how much of it is taken.

    ``limit_bytes`` is ``None`` both where there is no limit and where it could not be read;
    ``known`` tells the two apart. ``used_bytes`` leaves out file cache, which the kernel gives
    back, and ``dirty_bytes`` is the part of that cache which must first be written to disk.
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
