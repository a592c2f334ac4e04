"""Finds the file cache that cgroup v2's ``memory.min`` keeps the kernel from reclaiming."""

from __future__ import annotations

from shmbuf.budget.limits.kernel_files import UNLIMITED, read_number, read_table, subdirectories


def protected_cache(
    directory: str, own: str, recursive: bool, spare: int, granted: int = UNLIMITED
) -> int:
    """Adds up the cache below ``directory`` that stays when its limit is reached.

    A cgroup is protected up to what its parent has been ``granted``. With the ``recursive`` mount
    option its children inherit that, and otherwise they must claim it. In the cgroups above ``own``
    the arena takes the cache's place under the floor, if ``spare``, the headroom with all cache
    gone, lets them grow past that floor.
    """
    floors = {
        child: floor
        for child in subdirectories(directory)
        if (floor := min(granted, read_number(f"{child}/memory.min") or 0))
    }
    kept = 0
    for child in sorted(floors, key=lambda child: f"{own}/".startswith(f"{child}/")):  # ours last
        floor, stat = floors[child], read_table(f"{child}/memory.stat")
        cache = stat.get("active_file", 0) + stat.get("inactive_file", 0)
        rest = max(0, (read_number(f"{child}/memory.current") or 0) - cache)
        ours = f"{own}/".startswith(f"{child}/")
        if (ours and floor - rest < spare - kept) or (not recursive and _is_divided(child)):
            kept += min(floor, protected_cache(child, own, recursive, spare - kept, floor))
        else:
            kept += min(cache, max(0, floor - rest))
    return kept


def _is_divided(directory: str) -> bool:
    return any(read_number(f"{each}/memory.min") is not None for each in subdirectories(directory))
