"""The limit that the other tools' memory checks are held against."""

from __future__ import annotations

from collections.abc import Iterable

from shmbuf import Limit


def tightest(limits: Iterable[Limit], kind: str) -> Limit | None:
    """The limit of that kind with the least headroom, if any has a size."""
    sized = (limit for limit in limits if limit.kind == kind and limit.limit_bytes)
    return min(sized, key=lambda limit: limit.headroom_bytes or 0, default=None)
