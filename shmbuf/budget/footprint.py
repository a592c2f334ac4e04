"""All the memory that an arena costs, which is more than its file."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shmbuf.budget.disk import DiskPlan, plan_disk
from shmbuf.budget.growth import DEFAULT_CUSHION, Cushion, growth_within
from shmbuf.budget.heaps import Heaps
from shmbuf.budget.limits.disk import Disk
from shmbuf.budget.limits.host import COMMIT
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.slurm import RSS_SUM, RSS_SUM_AT_WORST
from shmbuf.budget.scratch import scratch_bytes
from shmbuf.format.geometry import MOST_ROOM_BYTES
from shmbuf.format.layout import Backing, BufferLayout, Layout, layout_of, needs_of
from shmbuf.format.regions import Needs
from shmbuf.format.rows import round_up
from shmbuf.format.snapshot import saving_bytes
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.specs import MAX_PEERS, BatchSpec, RingSpec, Specs
from shmbuf.support.arguments import MAX_BYTES, whole_number
from shmbuf.support.sizes import MIB, Size, parse_reserve

GUARD_BYTES = 32 * MIB
CLEANUP_BYTES = 4 * MIB
# What making the dump costs: its spool, the pieces being copied, imports, and dirty page cache.
DUMP_BYTES = 16 * MIB
_HUGE_PAGE = 2 * MIB
_MARGIN_BYTES = 2 * MIB  # the owner's objects and thread, and the kernel's lagging counters
DRIFT_BYTES = _MARGIN_BYTES // 2
# Attaching, adding and sampling make a forked worker copy 2.1 MiB of its parent's pages.
_MARGIN_BYTES_PER_WORKER = 9 * MIB // 4
_SAVING_BYTES = 2 * MIB  # besides its staging buffer: imports, and a little dirty page cache
# A buffer maps enough addresses to keep growing if its limit is raised by up to this factor.
_RAISED = 4
_MOST_LAYOUTS = 4


class Part(NamedTuple):
    name: str
    size_bytes: int
    exact: bool


@dataclass(frozen=True)
class Usage:
    """How the arena will be used, as far as that costs memory."""

    processes: int | None
    reserve_bytes: int
    guard: bool
    heaps: Heaps | None = None  # the estimate that stands in where no reserve was given
    restoring: int | None = None  # under `restore`, the heap that converting a snapshot takes
    backing: Backing = "shm"
    cushion: Cushion = DEFAULT_CUSHION
    room_bytes: int = MOST_ROOM_BYTES
    disk: Disk | None = None  # of the store
    limits: tuple[Limit, ...] = ()  # from which a store's index and cache are sized

    @classmethod
    def checked(
        cls, processes: int | None, reserve: Size, guard: bool, disk: Disk | None = None
    ) -> Usage:
        if processes is not None:
            processes = whole_number("processes", processes, 1, MAX_PEERS)
        return cls(processes, parse_reserve(reserve), guard, disk=disk)


class Footprint:
    disk: DiskPlan | None = None

    def __init__(self, specs: Specs, usage: Usage) -> None:
        if usage.disk:
            self.disk = plan_disk(checked_specs(specs), usage.disk, usage.limits)
        stored = self.disk.stored if self.disk else None
        self.layout: Layout = layout_of(
            specs, backing=usage.backing, room_bytes=usage.room_bytes, stored=stored
        )
        self.usage = usage
        needs = [needs_of(spec, specs) for spec in specs.values()]
        self._learners = max(each.learners for each in needs)
        self.processes = usage.processes or default_processes(needs)
        self.file_bytes = round_up(self.layout.least_bytes, mmap.PAGESIZE)
        attached = self.processes + usage.guard
        staging = sum(map(self._staging_bytes, needs))
        saving = saving_bytes(specs)
        margin = _MARGIN_BYTES + (self.processes - 1) * _MARGIN_BYTES_PER_WORKER
        parts = (
            Part(
                "arena file" if usage.backing == "shm" else "anonymous arena", self.file_bytes, True
            ),
            Part("page index", page_index_bytes(self.file_bytes), False),
            # Eight bytes a page in each process. Huge pages need fewer, but we may not get any.
            Part("page tables", attached * (self.file_bytes * 8 // mmap.PAGESIZE), False),
            Part("private staging", staging, False),
            Part("disk buffers", scratch_bytes(specs) if self.disk else 0, False),
            Part("clean-up process", CLEANUP_BYTES, False),
            Part("guard process", GUARD_BYTES * usage.guard, False),
            Part("dump", DUMP_BYTES * usage.guard, False),
            Part("saving", saving + _SAVING_BYTES, False),
            Part("converting", max(0, (usage.restoring or 0) - saving), False),  # never both
            Part("margin", margin, False),
            Part("reserve", usage.reserve_bytes, True),
        )
        self.parts = tuple(part for part in parts if part.size_bytes)
        self.memory_bytes = sum(part.size_bytes for part in parts)

    @property
    def elastic(self) -> list[BufferLayout]:
        return [buffer for buffer in self.layout.buffers.values() if buffer.yields]

    @property
    def least_heap_bytes(self) -> int:
        return self.usage.heaps.least_bytes if self.usage.heaps else 0

    @property
    def _growing(self) -> list[BufferLayout]:
        return [b for b in self.layout.buffers.values() if b.yields or b.holes]

    @property
    def most_growth_bytes(self) -> int:
        return sum(buffer.most_bytes - buffer.least_bytes for buffer in self._growing)

    def _is_committed_whole(self, limit: Limit) -> bool:
        """Under strict overcommit, the kernel charges all of a segment when it is made."""
        return limit.name == COMMIT and self.usage.backing == "anonymous"

    def within(self, limits: Sequence[Limit]) -> Footprint:
        """Returns this footprint, with growing buffers laid out only as far as the limits allow."""
        if not (growing := self._growing):
            return self
        mappings = sum(
            1 + bool(each.row_geometry and each.row_geometry.log_blocks) for each in growing
        )
        room, addresses = self.usage.room_bytes, MAX_BYTES
        for limit in limits:
            if limit.limit_bytes and limit.kind == "memory" and not self._is_committed_whole(limit):
                room = min(room, limit.limit_bytes * (1 if limit.name == "host" else _RAISED))
            elif limit.headroom_bytes and limit.kind not in ("mount", "disk"):
                addresses = min(addresses, limit.headroom_bytes // 2)  # holes count too
        room = min(room, addresses // mappings)
        for _ in range(_MOST_LAYOUTS):  # the room is for rows, and updates and priorities add to it
            usage = replace(self.usage, room_bytes=room, limits=tuple(limits))
            bounded = Footprint(self.layout.specs, usage)
            if (holes := bounded.layout.segment_bytes - bounded.file_bytes) <= 1.05 * addresses:
                break
            room = room * addresses // holes
        return bounded

    def growth(self, limits: Sequence[Limit], with_heaps: bool = True) -> tuple[int, Limit | None]:
        """By how much the buffers are expected to grow, and the limit that stops them."""
        least = sum(buffer.least_bytes for buffer in self._growing)
        most: tuple[int, Limit | None] = self.most_growth_bytes, None
        kinds = ("memory", "mount") if self.usage.backing == "shm" else ("memory",)
        for limit in limits:
            headroom = limit.headroom_bytes
            if limit.kind in kinds and headroom is not None and not self._is_committed_whole(limit):
                taken = self.expected(limit) if with_heaps else self.needed(limit)
                spare = headroom - self.usage.cushion.under(limit, limits) - taken
                grown = growth_within(spare, least)
                most = (grown, limit) if grown < most[0] else most
        return most

    def _staging_bytes(self, needs: Needs) -> int:
        holders = min(needs.writers, self.processes) if needs.private_to == "writers" else 1
        return needs.private_bytes * max(1, holders)

    def _aliased_bytes(self) -> int:
        """Returns the size of the slots that their users map a second time, for their views."""
        return sum(
            buffer.regions["slots"].size
            for buffer in self.layout.buffers.values()
            if isinstance(buffer.spec, RingSpec | BatchSpec)
        )

    def needed(self, limit: Limit, reserved_bytes: int = 0) -> int:
        """Returns what the arena still needs of the headroom, once that much is reserved."""
        match limit.kind:
            case "memory":
                again = (self._copies(limit) - 1) * self.file_bytes
                if self._is_committed_whole(limit):
                    again = max(0, self.layout.segment_bytes - self.file_bytes)
                return (
                    self.memory_bytes
                    + self.least_heap_bytes
                    + again
                    - self.spent(limit, reserved_bytes)
                )
            case "mount":
                in_file = min(self.file_bytes, round_up(self.layout.file_bytes, mmap.PAGESIZE))
                return in_file - self.spent(limit, reserved_bytes)
            case "system_v":
                return round_up(self.layout.segment_bytes, mmap.PAGESIZE)
            case "address_space":  # the mapping is placed inside a larger one, to align it
                mapped = self.layout.segment_bytes + self._aliased_bytes()
                return round_up(mapped, _HUGE_PAGE) + _HUGE_PAGE
            case "file_size":
                return self.layout.file_bytes
            case "disk":
                return self.disk.needed_bytes if self.disk else 0

    def spent(self, limit: Limit, reserved_bytes: int) -> int:
        """Returns what the clean-up process and reserving that much have taken of the headroom."""
        if limit.kind != "memory":
            return min(reserved_bytes, self.layout.file_bytes)
        if not reserved_bytes:
            return 0
        if self._is_committed_whole(limit):
            return CLEANUP_BYTES + self.layout.segment_bytes + DRIFT_BYTES
        # Anonymous memory is reserved by mapping it, which makes the owner's page tables too.
        tables = reserved_bytes * 8 // mmap.PAGESIZE if self.usage.backing == "anonymous" else 0
        return CLEANUP_BYTES + reserved_bytes + page_index_bytes(reserved_bytes) + tables

    def _copies(self, limit: Limit) -> int:
        """Returns how often the limit counts the arena. Summed RSS counts it for each reader."""
        if limit.name == RSS_SUM:  # each learner, the guard, and the writers between them
            return min(self._learners + 1, self.processes) + self.usage.guard
        return self.processes + self.usage.guard if limit.name == RSS_SUM_AT_WORST else 1

    def estimated(self, limit: Limit) -> int:
        """Returns the heaps' estimated growth under that limit, beyond what `needed` counts."""
        if not (heaps := self.usage.heaps) or limit.kind != "memory":
            return 0
        by_rss = limit.name in (RSS_SUM, RSS_SUM_AT_WORST)
        return (heaps.resident_bytes if by_rss else heaps.size_bytes) - heaps.least_bytes

    def expected(self, limit: Limit) -> int:
        return self.needed(limit) + self.estimated(limit)

    def strains(self, limit: Limit, share: float) -> bool:
        """As `exceeds`, but with the estimate of the heaps. It can justify only a warning."""
        headroom = limit.headroom_bytes
        return headroom is not None and self.expected(limit) > share * headroom

    def exceeds(self, limit: Limit, share: float = 1.0, reserved_bytes: int = 0) -> bool:
        headroom = limit.headroom_bytes
        return headroom is not None and self.needed(limit, reserved_bytes) > share * headroom


def default_processes(needs: Sequence[Needs]) -> int:
    """The learners and the writers."""
    return max(each.learners for each in needs) + max(1, *(each.writers for each in needs))


def page_index_bytes(file_bytes: int) -> int:
    """The kernel's tree of a file's pages: a 576-byte node, and a little more, per 64 pages."""
    return file_bytes * 4096 // (440 * mmap.PAGESIZE)
