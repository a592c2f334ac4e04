"""What an arena can say about itself: its buffers' counters, its guard and its peers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.kinds import all_states
from shmbuf.buffers.replay.losses import LaneStats
from shmbuf.format import words
from shmbuf.guard.settings import read_settings
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.peers.roles import RoleTable
from shmbuf.peers.session import Session
from shmbuf.spec.specs import kind_of

_COUNTERS = {
    "written": words.WRITTEN,
    "read": words.DELIVERED,
    "dropped": words.DROPPED,
    "stale": words.STALE,
    "quarantined": words.QUARANTINED,
    "masked_envs": words.MASKED_ENVS,
    "late_updates": words.LATE_UPDATES,
    "findings": words.FINDINGS,
    "guard_missed": words.MISSED,
}


@dataclass(frozen=True, kw_only=True)
class BufferStats:
    """Counts are since allocation, over all peers, and 0 where they do not apply.

    Their unit is the row for ``"replay"``, the slot for ``"ring"`` and ``"batches"``, the
    version for ``"weights"``, and the request for ``"exchange"``. For a ring, written = read +
    dropped + stale + quarantined + held, apart from the rollouts that are being read. For a replay
    buffer with no stated capacity, ``capacity`` is the rows that it has memory for now, or with a
    store, the most that it will hold.
    """

    __module__ = "shmbuf"

    kind: str
    capacity: int
    held: int
    written: int
    read: int
    dropped: int  # recycled unread, or its reader raised, died or discarded it
    stale: int  # below a reader's min_version
    quarantined: int  # kept from readers
    late_updates: int  # of priorities
    writers_waited: float  # seconds
    readers_waited: float
    findings: int
    guard_lag: int  # held, and not yet scanned by the guard
    guard_missed: int  # overwritten before the guard came to them
    evicted_early: int = 0  # that an elastic buffer dropped, for lack of room in its log
    unsampleable: int = 0  # take up room, but are invalid or lack frames or a successor
    breaks: int = 0  # stored-once rows that kept a final observation in mid-episode
    lanes: tuple[LaneStats, ...] = ()
    reserved_bytes: int = 0
    given_back_bytes: int = 0  # by an elastic buffer
    compression_ratio: float = 1.0  # of the compressed fields of the rows held
    limited_by: str = ""  # the name of the limit that bounds it, or "capacity" or "max_bytes"
    masked_envs: int = 0  # zeroed under on_bad="mask", summed over the rollouts read
    # With a store. A row can be both in memory and on disk.
    rows_in_memory: int = 0
    rows_on_disk: int = 0
    disk_bytes: int = 0
    pinned_bytes: int = 0  # of those, what only checkpoints still need
    disk_lag_rows: int = 0  # that a crash of the machine would lose now
    disk_lag_seconds: float = 0.0  # since the disk last had every row
    disk_error: str = ""  # why rows cannot be written now
    # For each place of an exchange, or None where it has no client.
    silent_seconds: tuple[float | None, ...] = ()  # since its client was last inside `ask`
    client_pids: tuple[int | None, ...] = ()
    longest_silence: float = 0.0

    @property
    def samples_per_insert(self) -> float:
        return self.read / self.written if self.written else 0.0


@dataclass(frozen=True, kw_only=True)
class GuardStats:
    __module__ = "shmbuf"

    mode: str | None
    alive: bool
    halted: bool
    restarts: int
    findings: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """``stats[key]`` is short for ``stats.buffers[key]``."""

    __module__ = "shmbuf"

    buffers: Mapping[str, BufferStats]
    guard: GuardStats

    def __getitem__(self, key: str) -> BufferStats:
        return self.buffers[key]


@dataclass(frozen=True, kw_only=True)
class Peer:
    """``pid`` is as the peer itself sees it. ``writes`` and ``reads`` are keys of buffers."""

    __module__ = "shmbuf"

    ticket: int
    pid: int
    alive: bool
    owner: bool
    guard: bool
    writes: tuple[str, ...]
    reads: tuple[str, ...]


def read_stats(session: Session) -> Stats:
    segment = session.segment
    guard = read_settings(segment)
    buffers = {state.key: _buffer_stats(state, guard is not None) for state in all_states(session)}
    return Stats(
        buffers=buffers,
        guard=GuardStats(
            mode=guard.mode if guard else None,
            alive=segment.has_guard,
            halted=bool(segment.findings[words.HALTED]),
            restarts=segment.control[words.GUARD_RESTARTS],
            findings=sum(buffer.findings for buffer in buffers.values()),
        ),
    )


def _buffer_stats(state: BufferState[Any], guarded: bool) -> BufferStats:
    figures: dict[str, Any] = {name: state.control[word] for name, word in _COUNTERS.items()}
    figures["writers_waited"] = state.control[words.WRITERS_WAITED_NS] / 1e9
    figures["readers_waited"] = state.control[words.READERS_WAITED_NS] / 1e9
    figures["reserved_bytes"] = state.layout.segment_bytes
    figures |= state.stats()
    figures["guard_lag"] = figures.get("guard_lag", 0) if guarded else 0
    return BufferStats(kind=kind_of(state.spec), **figures)


def flatten(stats: Stats) -> dict[str, float]:
    """Numbers only, under keys such as ``replay/held``, which loggers group by their prefix."""
    groups = {
        key: {**vars(buffer), "samples_per_insert": buffer.samples_per_insert}
        for key, buffer in stats.buffers.items()
    }
    return {
        f"{prefix}/{name}": float(value)
        for prefix, figures in [("guard", asdict(stats.guard)), *groups.items()]
        for name, value in figures.items()
        if isinstance(value, int | float)
    }


def read_peers(segment: Segment) -> list[Peer]:
    """Live peers and dead ones, in the order of joining. Those that left in order are gone."""
    served = {
        side: {
            key: set(RoleTable(segment, buffer.regions[side]).holders().values())
            for key, buffer in segment.layout.buffers.items()
            if side in buffer.regions
        }
        for side in ("writers", "readers")
    }
    peers = [
        Peer(
            ticket=ticket,
            pid=entry[words.PEER_PID],
            alive=segment.is_alive(ticket),
            owner=ticket == segment.control[words.OWNER_TICKET],
            guard=bool(entry[words.PEER_IS_GUARD]),
            writes=tuple(key for key, tickets in served["writers"].items() if ticket in tickets),
            reads=tuple(key for key, tickets in served["readers"].items() if ticket in tickets),
        )
        for entry in peer_table.entries(segment)
        if (ticket := entry[words.PEER_TICKET])
    ]
    return sorted(peers, key=lambda peer: peer.ticket)
