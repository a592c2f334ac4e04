"""What an arena can say about itself: its buffers' counters, its guard and its peers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from shmbuf import _native
from shmbuf.buffers.replay.losses import count_losses
from shmbuf.buffers.replay_end import ReplayEnd
from shmbuf.buffers.ring import RingEnd
from shmbuf.guard.settings import read_settings
from shmbuf.segment import peer_table
from shmbuf.segment.mapped import GUARD_RESTARTS, OWNER_TICKET, Segment
from shmbuf.segment.member import Member
from shmbuf.segment.roster import Roster
from shmbuf.spec.specs import BatchSpec, ReplaySpec, RingSpec, kind_of


@dataclass(frozen=True, kw_only=True)
class LaneStats:
    """One lane of a replay buffer. ``held`` and ``written`` count valid rows."""

    capacity: int
    held: int
    written: int
    has_writer: bool


@dataclass(frozen=True, kw_only=True)
class BufferStats:
    """Counts are since allocation, over all peers, and 0 where they do not apply.

    Their unit is the row for ``"replay"``, the slot for ``"ring"`` and ``"batches"``, and the
    version for ``"weights"``. For a ring, written = read + dropped + stale + quarantined + held.
    """

    kind: str
    capacity: int
    held: int
    written: int
    read: int
    dropped: int  # recycled unread
    stale: int  # below a reader's min_version
    quarantined: int  # kept from readers
    late_updates: int  # of priorities
    writers_waited: float  # seconds
    readers_waited: float
    findings: int
    guard_lag: int  # held, and not yet judged by the guard
    guard_missed: int  # overwritten before the guard came to them
    unused: int = 0  # room left empty in some lanes while others overwrite their rows
    outdated: int = 0  # held in a slow or abandoned lane in place of newer rows
    evicted_early: int = 0  # would be held, had store_once room for more final observations
    unsampleable: int = 0  # take up room, but are invalid or lack frames or a successor
    breaks: int = 0  # stored-once rows that kept a final observation in mid-episode
    lanes: tuple[LaneStats, ...] = ()

    @property
    def samples_per_insert(self) -> float:
        return self.read / self.written if self.written else 0.0


@dataclass(frozen=True, kw_only=True)
class GuardStats:
    mode: str | None
    alive: bool
    halted: bool
    restarts: int
    findings: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """``stats[key]`` is short for ``stats.buffers[key]``."""

    buffers: Mapping[str, BufferStats]
    guard: GuardStats

    def __getitem__(self, key: str) -> BufferStats:
        return self.buffers[key]


@dataclass(frozen=True, kw_only=True)
class Peer:
    """``pid`` is as the peer itself sees it. ``writes`` and ``reads`` are keys of buffers."""

    ticket: int
    pid: int
    alive: bool
    owner: bool
    guard: bool
    writes: tuple[str, ...]
    reads: tuple[str, ...]


def read_stats(member: Member) -> Stats:
    segment = member.segment
    guard = read_settings(segment)
    buffers = {key: _buffer_stats(member, key, guard is not None) for key in segment.layout.specs}
    return Stats(
        buffers=buffers,
        guard=GuardStats(
            mode=guard.mode if guard else None,
            alive=segment.has_guard,
            halted=bool(segment.findings[_native.HALTED]),
            restarts=segment.control[GUARD_RESTARTS],
            findings=sum(buffer.findings for buffer in buffers.values()),
        ),
    )


def _buffer_stats(member: Member, key: str, guarded: bool) -> BufferStats:
    layout = member.segment.layout.buffers[key]
    spec, control = layout.spec, member.segment.words(layout.regions["control"])
    written, read, lag = control[_native.WRITTEN], control[_native.DELIVERED], 0
    extras: dict[str, Any] = {}
    if isinstance(spec, ReplaySpec):
        replay = ReplayEnd.of(member, key)
        storage, live = replay.storage, replay.live_lanes()
        states = storage.lanes()
        lanes = tuple(
            LaneStats(
                capacity=storage.lane_rows,
                held=state.end - state.oldest - state.invalid_held,
                written=state.end - state.invalid_ever,
                has_writer=index in live,
            )
            for index, state in enumerate(states)
        )
        capacity = storage.lane_rows * spec.writers
        held, written = sum(lane.held for lane in lanes), sum(lane.written for lane in lanes)
        lag = sum(max(0, state.end - max(state.oldest, state.vouched)) for state in states)
        losses = count_losses(storage, states, control[_native.OUTDATED])
        extras = {**losses._asdict(), "lanes": lanes}
    elif isinstance(spec, RingSpec):
        filled = [s for s in RingEnd.of(member, key).states() if s.phase == _native.SLOT_FILLED]
        capacity, held, lag = spec.slots, len(filled), sum(not slot.vouched for slot in filled)
    elif isinstance(spec, BatchSpec):
        capacity, held = 2, min(2, max(0, written - read))
    else:
        capacity, held = 1, min(1, written)
    return BufferStats(
        kind=kind_of(spec),
        capacity=capacity,
        held=held,
        written=written,
        read=read,
        dropped=control[_native.DROPPED],
        stale=control[_native.STALE],
        quarantined=control[_native.QUARANTINED],
        late_updates=control[_native.LATE_UPDATES],
        writers_waited=control[_native.WRITERS_WAITED_NS] / 1e9,
        readers_waited=control[_native.READERS_WAITED_NS] / 1e9,
        findings=control[_native.FINDINGS],
        guard_lag=lag if guarded else 0,
        guard_missed=control[_native.MISSED],
        **extras,
    )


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
            key: set(Roster(segment, buffer.regions[side]).holders().values())
            for key, buffer in segment.layout.buffers.items()
            if side in buffer.regions
        }
        for side in ("writers", "readers")
    }
    peers = [
        Peer(
            ticket=ticket,
            pid=entry[peer_table.PID],
            alive=segment.is_alive(ticket),
            owner=ticket == segment.control[OWNER_TICKET],
            guard=bool(entry[peer_table.IS_GUARD]),
            writes=tuple(key for key, tickets in served["writers"].items() if ticket in tickets),
            reads=tuple(key for key, tickets in served["readers"].items() if ticket in tickets),
        )
        for entry in peer_table.entries(segment)
        if (ticket := entry[peer_table.TICKET])
    ]
    return sorted(peers, key=lambda peer: peer.ticket)
