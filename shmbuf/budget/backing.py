"""Chooses between the file on the mount and anonymous memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shmbuf.budget.footprint import Footprint
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.system_v import segments_outlive_their_users
from shmbuf.errors import ShmbufError
from shmbuf.support.arguments import one_of

CHOICES = ("shm", "anonymous", "auto")
AUTO_ADVICE = 'Pass backing="auto", or set SHMBUF_BACKING=auto, for memory outside the mount.'


class Backed(NamedTuple):
    footprint: Footprint
    limits: list[Limit]
    auto_would_fit: bool = False  # where the mount refuses


def checked_backing(backing: object) -> str:
    """Returns the argument, else ``SHMBUF_BACKING``, else "shm"."""
    if backing is not None:
        return one_of("backing", backing, CHOICES)
    chosen = os.environ.get("SHMBUF_BACKING", "").strip().lower() or "shm"
    return one_of("SHMBUF_BACKING", chosen, CHOICES)


def choose_backing(
    backing: str,
    in_file: Footprint,
    limits: Sequence[Limit],
    read_system_v: Callable[[], list[Limit]],
) -> Backed:
    """Returns the footprint on the backing that ``backing`` comes to, and the limits on it.

    System V is asked only if it may be needed, since a sandbox can kill a process for asking.
    """
    of_file = [limit for limit in limits if limit.kind in ("mount", "file_size")]
    unbounded, in_file = in_file, in_file.within(limits)
    binding = in_file.growth(limits)[1] if in_file.elastic else None
    outgrows = backing == "auto" and binding is not None and binding.kind == "mount"
    if backing == "auto" and in_file.elastic and binding is None:  # `ulimit -f` may have cut it
        beside_file = unbounded.within([limit for limit in limits if limit not in of_file])
        outgrows = in_file.layout.segment_bytes < beside_file.layout.segment_bytes
    if backing != "anonymous" and not outgrows and not any(map(in_file.exceeds, of_file)):
        return Backed(in_file, list(limits))
    anonymous = Footprint(in_file.layout.specs, replace(unbounded.usage, backing="anonymous"))
    system_v = read_system_v()
    all_limits = [*limits, *system_v]
    anonymous = anonymous.within([limit for limit in all_limits if limit not in of_file])
    is_possible = not any(map(anonymous.exceeds, system_v))
    if backing == "anonymous" or (backing == "auto" and is_possible):
        return Backed(anonymous, all_limits)
    return Backed(in_file, list(limits), not any(map(anonymous.exceeds, all_limits)))


def check_can_keep() -> None:
    if not segments_outlive_their_users():
        raise ShmbufError(
            "an anonymous arena cannot be kept here, since kernel.shm_rmid_forced frees it with "
            'its last process; set that to 0, leave out keep=True, or use backing="shm"'
        )
