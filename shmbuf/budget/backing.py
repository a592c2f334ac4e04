"""Chooses between the file on the mount and anonymous memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shmbuf.budget.footprint import Footprint
from shmbuf.budget.limits.limit import Limit, memory_limits
from shmbuf.budget.limits.numa import MOUNT_POLICY
from shmbuf.spec.specs import is_compressed
from shmbuf.support.arguments import one_of

CHOICES = ("shm", "anonymous", "auto")
# An arena that grows stays on a mount that has this share of the memory headroom. A host's
# /dev/shm, which is half of its memory, passes.
_ENOUGH_OF_HEADROOM = 0.4


class Backed(NamedTuple):
    footprint: Footprint
    limits: list[Limit]
    auto_would_fit: bool = False  # the mount is too small, and anonymous memory would do
    # The mount, if "auto" chose anonymous memory because the mount cannot hold what is reserved.
    small_mount: Limit | None = None


def checked_backing(backing: object, directory: object = None) -> str:
    """Returns the argument, else ``SHMBUF_BACKING``, else "shm" for a directory, else "auto"."""
    if backing is not None:
        return one_of("backing", backing, CHOICES)
    chosen = os.environ.get("SHMBUF_BACKING", "").strip().lower()
    return one_of("SHMBUF_BACKING", chosen or ("shm" if directory else "auto"), CHOICES)


def choose_backing(
    backing: str,
    unbounded: Footprint,
    limits: list[Limit],
    off_the_mount: Callable[[list[Limit]], list[Limit]],
) -> Backed:
    """Resolves ``backing``, and returns the footprint on that backing with the limits on it.

    ``off_the_mount`` gives the limits on anonymous memory. It is called only if that may be needed,
    since a sandbox can kill a process for asking about System V.
    """
    in_file = unbounded.within(limits)
    too_small = [limit for limit in limits if _is_of_file(limit) and in_file.exceeds(limit)]
    stays = backing == "shm" or (backing == "auto" and _can_grow(in_file, unbounded, limits))
    if stays and not too_small:
        return Backed(in_file, limits)
    outside = off_the_mount(limits)
    anonymous = Footprint(in_file.layout.specs, replace(unbounded.usage, backing="anonymous"))
    anonymous = anonymous.within([limit for limit in outside if not _is_of_file(limit)])
    refusing = {limit.kind for limit in outside if anonymous.exceeds(limit)}
    if backing == "anonymous":
        return Backed(anonymous, outside)
    if backing == "auto" and "system_v" not in refusing and (too_small or not refusing):
        mount = next((limit for limit in too_small if limit.kind == "mount"), None)
        return Backed(anonymous, outside, small_mount=mount)
    return Backed(in_file, limits, auto_would_fit=not refusing)


def _is_of_file(limit: Limit) -> bool:
    return limit.kind in ("mount", "file_size") or limit.source.endswith(MOUNT_POLICY)


def _can_grow(in_file: Footprint, unbounded: Footprint, limits: Sequence[Limit]) -> bool:
    """Whether the file has room for all of the arena's growth, or for enough of the headroom."""
    if not any(each.yields or is_compressed(each.spec) for each in in_file.layout.buffers.values()):
        return True
    of_file = [limit for limit in limits if _is_of_file(limit)]
    others = [limit for limit in limits if not _is_of_file(limit)]
    rooms = [x.headroom_bytes for x in of_file if x.headroom_bytes is not None]
    if any(limit.kind == "file_size" for limit in of_file) and (
        in_file.most_growth_bytes < unbounded.within(others).most_growth_bytes
    ):
        rooms.append(in_file.file_bytes + in_file.most_growth_bytes)
    elif in_file.growth(of_file, with_heaps=False)[1] is None:
        return True
    memory = memory_limits(others)
    return bool(memory) and min(rooms) >= _ENOUGH_OF_HEADROOM * (memory[0].headroom_bytes or 0)
