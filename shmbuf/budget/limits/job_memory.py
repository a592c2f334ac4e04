"""Sorts a job's shared memory into what can grow, which a watch must follow, and the rest."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.budget.limits.shared_memory import mapped_by, names_and_sizes

_MOST_FOLLOWED = 64


class SharedMemory(NamedTuple):
    arena_files: list[str]
    segment_ids: list[int]
    other_bytes: int


def shared_memory_of(processes: list[int], directory: str) -> SharedMemory:
    """Finds what `held_bytes` counts beside the heaps."""
    mappings = sorted(mapped_by(processes), key=lambda each: (-each.size_bytes, each.key))
    arenas = [each for each in mappings if each.is_arena]
    # An open arena that has no name is still reached through its descriptor.
    places = ["/proc/self/fd", *sorted({os.path.dirname(each.path) for each in arenas})]
    paths = {key: path for place in places for key, path in _files(place)}
    named = [each for each in arenas if each.key in paths][:_MOST_FOLLOWED]
    segments = [each for each in mappings if each.is_system_v][:_MOST_FOLLOWED]
    closed = [each for each in arenas if each.key not in paths]
    others = [
        each
        for each in mappings
        if (each.is_system_v or each.is_arena or each.is_in(directory))
        and each not in (*named, *segments, *closed)
    ]
    # A closed arena's mapping may be mostly holes, so it counts for no more than what is mapped in.
    touched = max(read_table(f"/proc/{pid}/status").get("RssShmem", 0) for pid in processes)
    return SharedMemory(
        [paths[each.key] for each in named],
        [each.inode for each in segments],
        sum(size for _, size in names_and_sizes(others))
        + min(touched, sum(each.size_bytes for each in closed)),
    )


def _files(directory: str) -> Iterator[tuple[tuple[int, int, bool], str]]:
    names = []
    with contextlib.suppress(OSError):
        names = os.listdir(directory)
    for name in names:
        with contextlib.suppress(OSError):  # it went meanwhile
            status = os.stat(path := os.path.join(directory, name))
            yield (status.st_dev, status.st_ino, False), path
