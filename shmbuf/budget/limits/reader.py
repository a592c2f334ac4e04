"""Describes where a limit's figures are, and has the native reader evaluate them.

The plan, the memory monitor and writers all get their headroom in this way. The arithmetic is in
_native/memory/limit_reader.c, which needs no GIL.
"""

from __future__ import annotations

import enum
import mmap
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shmbuf import _native
from shmbuf.budget.limits import kernel_files
from shmbuf.budget.limits.limit import Limit, noted

# By how much memory.stat can be out of date: each CPU reports in batches of 64 pages.
COUNTERS_LAG_BYTES = max(2 << 20, 64 * mmap.PAGESIZE * (os.cpu_count() or 1))

# As the enums in limit_reader.h, which explains each.
Term = enum.IntEnum(
    "Term", "LIMIT USAGE CACHE DIRTY SLAB SHARED KERNEL SWAP SWAP_FREE ARENA_FILE SEGMENT", start=0
)
UsageFrom = enum.IntEnum("UsageFrom", "FIGURES MOUNT ARENA JOB JOB_RSS", start=0)

Figure = tuple[Term, str, str]


def figures(term: Term, path: str, *keys: str) -> tuple[Figure, ...]:
    """The lines with these keys, or with no keys the one number in the file."""
    return tuple((term, path, key) for key in keys or ("",))


class LimitSource(NamedTuple):
    """How to read one limit. Its size is ``limit.limit_bytes`` if that is set."""

    limit: Limit
    figures: tuple[Figure, ...] = ()
    usage: UsageFrom = UsageFrom.FIGURES
    extra_bytes: int = 0  # usage that no figure shows, or less for memory about to be freed
    is_stated: bool = False  # by the user or the scheduler, and not by the kernel
    processes: tuple[int, ...] = ()  # the job's, where the usage goes by them

    @property
    def id(self) -> int:
        return hash((self.limit.name, self.limit.source)) % (1 << 63)

    def plus(self, more_bytes: int, note: str = "") -> LimitSource:
        return self._replace(
            limit=noted(self.limit, note), extra_bytes=self.extra_bytes + more_bytes
        )

    def with_level(self, cap: int, used: int, dirty: int) -> Limit:
        """Returns the limit with the figures of a native read, in which -1 is unknown."""
        if cap < 0:
            return replace(self.limit, known=False, note="cannot be read")
        if used < 0:
            limit = replace(self.limit, limit_bytes=cap, used_bytes=None)
            return noted(limit, "its usage cannot be read, so less may be left")
        return replace(self.limit, limit_bytes=cap, used_bytes=used, dirty_bytes=dirty)

    def for_native(self) -> tuple[object, ...]:
        limit, most = self.limit, kernel_files.UNLIMITED - 1
        cap = -1 if limit.limit_bytes is None else min(limit.limit_bytes, most)
        extra, is_mount = max(-most, min(self.extra_bytes, most)), limit.kind == "mount"
        paths = [(t, os.fsencode(kernel_files.ROOT + path), key) for t, path, key in self.figures]
        return self.id, limit.name, cap, extra, self.usage, is_mount, self.is_stated, paths


def native_reader(
    sources: Sequence[LimitSource],
    directory: str,
    heaps: _native.HeapMeter | None = None,
    fixed_bytes: int = 0,
) -> _native.LimitReader:
    """Opens the sources' files. ``fixed_bytes`` is the arena apart from the buffers that grow."""
    if processes := sorted({pid for source in sources for pid in source.processes}):
        heaps = heaps or _native.HeapMeter()
        heaps.measure(processes)
    described = [source.for_native() for source in sources if source.limit.known]
    return _native.LimitReader(
        os.fsencode(directory), described, heaps, fixed_bytes, COUNTERS_LAG_BYTES
    )


def read_limits(sources: Iterable[LimitSource], directory: str = "/") -> list[Limit]:
    """Returns a limit for each source, as it is now. One that is unlimited has no size."""
    sources = list(sources)
    levels = {id: level for id, *level in native_reader(sources, directory).read(0)}
    return [x.with_level(*levels[x.id]) if x.id in levels else x.limit for x in sources]
