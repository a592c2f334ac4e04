"""An arena's statistics: its buffers' counters, its guard and its peers."""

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
    """The counters of one buffer, from `Arena.stats`.

    They count from the arena's allocation, over all processes, and are 0 where they do not apply.
    The unit is the row for a replay buffer, the rollout for a ring, the step for a double buffer,
    the version for weights, and the request for an exchange. For a ring, written = read + dropped +
    stale + quarantined + held, apart from the rollouts that are being read.

    Attributes:
        kind: ``"replay"``, ``"batches"``, ``"ring"``, ``"weights"`` or ``"exchange"``.
        capacity: How much there is room for. For a replay buffer with no stated capacity, it is the
            rows that it has memory for now, or with a store, the most that it will hold.
        held: The valid rows in the buffer now, or whatever else is waiting to be read.
        written: All that was ever added or published.
        read: All that was ever handed to readers.
        dropped: Rollouts that were overwritten unread, or whose reader raised, died or discarded
            them. In an exchange, requests that were withdrawn, as at a timeout.
        stale: Rollouts that were skipped because they were older than a reader's ``min_version``.
        quarantined: What the guard has kept from readers because of a bad value.
        late_updates: Updates, of priorities or of mutable fields, that came too late for their row.
        writers_waited: The seconds for which writers were blocked, summed over them.
        readers_waited: The seconds for which readers were blocked, summed over them.
        findings: The bad values that have been found.
        guard_lag: What is held, and has not yet been scanned by the guard.
        guard_missed: Rows that were overwritten before the guard could scan them.
        evicted_early: Rows that an elastic buffer dropped for lack of memory for final observations
            or compressed values.
        unsampleable: Rows that take up room but cannot be sampled, because they are invalid, or
            lack the frames of their stack or their next observation.
        breaks: With ``store_once``, rows whose next observation had to be stored although their
            episode did not end.
        lanes: A `LaneStats` for each lane of a replay buffer.
        reserved_bytes: The memory that the buffer has now.
        given_back_bytes: All the memory that an elastic buffer has ever freed.
        compression_ratio: What the held rows' compressed fields would take uncompressed, divided by
            what they take.
        limited_by: What keeps an elastic buffer from growing further: the name of a `Limit`,
            ``"capacity"``, ``"max_bytes"``, or ``"mapping"`` if the limits at `allocate` left it no
            more address space.
        masked_envs: Envs that ``on_bad="mask"`` has zeroed, summed over the rollouts read.
        rows_in_memory: With a store, the rows that are in memory, invalid ones included.
        rows_on_disk: With a store, the rows that are on disk. A row can be in both places.
        disk_bytes: The size of the buffer's files in the store.
        pinned_bytes: The part of ``disk_bytes`` that only checkpoints still need.
        disk_lag_rows: The rows that a crash of the machine would lose now.
        disk_lag_seconds: The time since the disk last had every row.
        disk_error: Why rows cannot be written to the store now, or ``""`` if they can.
        silent_seconds: For each place of an exchange, how long ago its client was last inside
            ``ask``. It is None for a place that has no client.
        client_pids: For each place of an exchange, the pid of its client, or None.
        longest_silence: The largest of ``silent_seconds``.
    """

    __module__ = "shmbuf"

    kind: str
    capacity: int
    held: int
    written: int
    read: int
    dropped: int
    stale: int
    quarantined: int
    late_updates: int
    writers_waited: float
    readers_waited: float
    findings: int
    guard_lag: int
    guard_missed: int
    evicted_early: int = 0
    unsampleable: int = 0
    breaks: int = 0
    lanes: tuple[LaneStats, ...] = ()
    reserved_bytes: int = 0
    given_back_bytes: int = 0
    compression_ratio: float = 1.0
    limited_by: str = ""
    masked_envs: int = 0
    rows_in_memory: int = 0
    rows_on_disk: int = 0
    disk_bytes: int = 0
    pinned_bytes: int = 0
    disk_lag_rows: int = 0
    disk_lag_seconds: float = 0.0
    disk_error: str = ""
    silent_seconds: tuple[float | None, ...] = ()
    client_pids: tuple[int | None, ...] = ()
    longest_silence: float = 0.0

    @property
    def samples_per_insert(self) -> float:
        """The replay ratio so far: ``read`` divided by ``written``, or 0 before the first write."""
        return self.read / self.written if self.written else 0.0


@dataclass(frozen=True, kw_only=True)
class GuardStats:
    """The state of an arena's guard, from `Arena.stats`.

    Attributes:
        mode: The mode of the `Guard`, or None if the arena has none.
        alive: Whether the guard's process is running. While it is not, readers scan for themselves.
        halted: Whether a bad value has halted the run, under ``mode="halt"``.
        restarts: How often the owner has had to start the guard's process again.
        findings: The bad values that have been found, in all the buffers.
    """

    __module__ = "shmbuf"

    mode: str | None
    alive: bool
    halted: bool
    restarts: int
    findings: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """An arena's counters, from `Arena.stats`. ``stats[key]`` is short for ``stats.buffers[key]``.

    Attributes:
        buffers: A `BufferStats` for each buffer, by its key.
        guard: The state of the guard.
    """

    __module__ = "shmbuf"

    buffers: Mapping[str, BufferStats]
    guard: GuardStats

    def __getitem__(self, key: str) -> BufferStats:
        return self.buffers[key]


@dataclass(frozen=True, kw_only=True)
class Peer:
    """A process that has attached to an arena, from `Arena.peers`.

    Attributes:
        ticket: A number that identifies it within the arena. It is never reused.
        pid: Its process id, as that process itself sees it. In another container it may differ from
            the one that you see.
        alive: False if it was killed, or ended with an exception.
        owner: Whether it is the arena's owner.
        guard: Whether it is the guard's process.
        writes: The keys of the buffers that it writes to.
        reads: The keys of the buffers that it reads from.
    """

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
    """Lists live and dead peers in the order of joining, without those that left normally."""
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
