"""The limits that an arena's owner has published, and the room that they leave for a file."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Sequence
from pathlib import Path

from shmbuf import _native
from shmbuf.budget.limits.declared import PRETENCE
from shmbuf.budget.limits.limit import Limit, memory_limits
from shmbuf.budget.limits.machine import Machine, least_headroom
from shmbuf.budget.limits.slurm import RSS_SUM
from shmbuf.errors import Closed
from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.peers.arena_ref import open_segments
from shmbuf.support.atomic_write import MOST_DIRTY_BYTES

_RECORD = struct.Struct(words.PEER_LIMIT_STRUCT)
_WORDS = struct.Struct(f"<{words.PEER_LIMIT_COUNT * _RECORD.size // 8}Q")
_SMALL_FILE_BYTES = 4 << 20
_LEAST_DIRTY_BYTES = 256 << 10


def publish_limits(entry: _native.Words, limits: Sequence[Limit]) -> None:
    """Stores the first few limits in the owner's entry of the table of peers."""
    records = b"".join(
        _RECORD.pack(limit.name.encode(), limit.limit_bytes, limit.used_bytes or 0)
        for limit in sorted(limits[: words.PEER_LIMIT_COUNT], key=lambda limit: limit.name)
    )
    for index, word in enumerate(_WORDS.unpack(records.ljust(_WORDS.size, b"\0"))):
        entry[words.PEER_LIMITS + index] = word


def owners_limits(segment: Segment) -> list[Limit]:
    """Returns the limits as the owner sees them.

    A process in another terminal may be in another cgroup, and does not know of a declared limit.
    """
    owner = segment.control[words.OWNER_TICKET]
    if (entry := peer_table.by_ticket(segment).get(owner)) is None or not segment.is_alive(owner):
        return []
    stored = (entry[words.PEER_LIMITS + index] for index in range(_WORDS.size // 8))
    return [
        Limit(name.rstrip(b"\0").decode(errors="replace"), "memory", "owner", cap, used)
        for name, cap, used in _RECORD.iter_unpack(_WORDS.pack(*stored))
        if cap
    ]


def room_for_dirty_cache(segment: Segment | None = None) -> int:
    """Returns how much of a file may wait to be written out. The plan counts only the least.

    Given an arena, it goes by the limits that the owner has published, and so takes no lock.
    """
    if segment:
        headroom = min((x.headroom_bytes or 0 for x in owners_limits(segment)), default=math.inf)
    else:
        headroom = least_headroom()
    return int(min(max(headroom / 16, _LEAST_DIRTY_BYTES), MOST_DIRTY_BYTES))


def room_for_snapshot(path: Path, written_bytes: int) -> float:
    """Returns how large a snapshot may get, which is limited only on a tmpfs.

    It must not take the cushion, or elastic buffers would drop the very rows that are being saved.
    """
    return _room_for_file(path, written_bytes, 0.05, keeps_cushion=True)


def room_for_dump(path: Path, written_bytes: int) -> float:
    return _room_for_file(path, written_bytes, 0.01, keeps_cushion=False)


def _room_for_file(path: Path, written_bytes: int, free_share: float, keeps_cushion: bool) -> float:
    """Returns the size that a file may reach: any, unless it is on a tmpfs."""
    machine = Machine(path.parent)
    if machine.mount is None or machine.mount.type not in ("tmpfs", "ramfs", "devtmpfs"):
        return math.inf
    declared, cushion = _stated_by_owners()
    limits = [limit for limit in memory_limits(machine.limits(declared)) if limit.name != RSS_SUM]
    smallest = min((limit.limit_bytes or 0 for limit in limits), default=0)
    kept_free, room = max(free_share * smallest, cushion * keeps_cushion), math.inf
    for limit in limits:
        headroom = limit.headroom_bytes or 0
        if limit.name in ("declared", "slurm") and not machine.has_job_cgroup:
            headroom -= _size(path)  # only a cgroup would count the file to be replaced
        elif limit.source != PRETENCE:
            headroom += written_bytes
        room = min(room, max(headroom - kept_free, min(headroom / 2, _SMALL_FILE_BYTES), 0))
    return room


def _stated_by_owners() -> tuple[int | None, int]:
    """Returns the least declared limit and the largest cushion of this process's arenas."""
    declared, cushions = [], [0]
    for segment in open_segments():
        with contextlib.suppress(Closed):
            declared += [x.limit_bytes or 0 for x in owners_limits(segment) if x.name == "declared"]
            cushions += [
                segment.words(buffer.regions["control"])[words.CUSHION]
                for buffer in segment.layout.buffers.values()
                if buffer.yields
            ]
    return min(declared, default=None), max(cushions)


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0
