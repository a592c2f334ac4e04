"""Reads a running arena again and again, without becoming its peer or writing to it."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, replace

import psutil

from shmbuf import _native
from shmbuf.arena.stats import Peer, Stats, read_peers, read_stats
from shmbuf.arena.step_tracker import Published
from shmbuf.budget.limits.limit import Limit, memory_limits
from shmbuf.budget.limits.machine import Machine
from shmbuf.buffers.events import describe_finding
from shmbuf.cli.top.report import BufferReport, PeerReport, Report, find_bottleneck
from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.peers.job_limits import owners_limits
from shmbuf.peers.session import Session
from shmbuf.spec.specs import BatchSpec, shares_of


@dataclass(frozen=True)
class _PeerReading:
    peer: Peer
    process: tuple[int, int]  # its PID namespace and pid: one process may be several peers
    tracked: Published
    cpu_seconds: float | None
    heap_bytes: int | None


@dataclass(frozen=True)
class _Reading:
    time: float
    stats: Stats
    peers: dict[int, _PeerReading]


def _cpu_seconds(pid: int) -> float | None:
    with contextlib.suppress(psutil.Error, OSError):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system
    return None


class Watcher:
    """Reports on an arena at intervals. It holds no lock, so there is nothing to close."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._session = Session(segment)
        self._machine = Machine(segment.address.directory)
        self._namespace = peer_table.pid_namespace()
        self._heaps = _native.HeapMeter()
        self._last = self._read()

    def report(self) -> Report:
        """Reports on the time since the last call.

        Raises `Closed` or `PeerDied` at the run's end.
        """
        self._session.check_owner()
        segment, before, now = self._segment, self._last, self._read()
        self._last, seconds = now, now.time - before.time
        buffers = {key: self._buffer(key, before, now) for key in now.stats.buffers}
        peers = [_peer(now, seconds, p, before.peers.get(t)) for t, p in now.peers.items()]
        heaps = {
            now.peers[p.peer.ticket].process: p.memory_bytes or 0 for p in peers if p.peer.alive
        }
        found = segment.findings[words.EVENT_COUNT]
        dump = segment.read_note("dump_note").get("path")
        return Report(
            name=segment.address.name,
            directory=segment.address.directory,
            age_seconds=max(0.0, time.time() - segment.header.created_ns / 1e9),
            interval_seconds=seconds,
            arena_bytes=segment.layout.least_bytes
            + sum(
                now.stats[key].reserved_bytes - buffer.least_bytes
                for key, buffer in segment.layout.buffers.items()
            ),
            heaps_bytes=sum(heaps.values()),
            bottleneck=find_bottleneck(buffers),
            guard=now.stats.guard,
            latest_finding=describe_finding(segment, first=False).split("; dump in ")[0]
            if found
            else None,
            dump=None if dump is None else str(dump),
            buffers=buffers,
            peers=tuple(peers),
            limits=self._limits(),
        )

    def _read(self) -> _Reading:
        when, stats = time.monotonic(), read_stats(self._session)
        entries = peer_table.by_ticket(self._segment)
        found = [(p, entries[p.ticket]) for p in read_peers(self._segment) if p.ticket in entries]
        visible = [p for p, e in found if e[words.PEER_PID_NAMESPACE] == self._namespace]
        pids = [peer.pid for peer in visible if peer.alive and 0 < (peer.pid or 0) < 1 << 31]
        peers, heaps = {}, dict(zip(pids, self._heaps.measure(pids), strict=True))
        for peer, entry in found:
            cpu, heap = None, None
            if peer.alive and peer in visible and peer.pid in heaps:
                cpu, heap = _cpu_seconds(peer.pid), heaps[peer.pid] or None
            process = (entry[words.PEER_PID_NAMESPACE], peer.pid)
            peers[peer.ticket] = _PeerReading(peer, process, Published.read(entry), cpu, heap)
        return _Reading(when, stats, peers)

    def _buffer(self, key: str, before: _Reading, now: _Reading) -> BufferReport:
        old, new, seconds = before.stats[key], now.stats[key], now.time - before.time
        live = [reading.peer for reading in now.peers.values() if reading.peer.alive]
        spec = self._segment.layout.specs[key]
        sources = tuple(shares_of(spec)) if isinstance(spec, BatchSpec) else ()

        def share(waited: float, peers: int) -> float:
            return min(1.0, max(0.0, waited / seconds / max(peers, 1)))

        written, read = max(0, new.written - old.written), max(0, new.read - old.read)
        return BufferReport(
            totals=new,
            written_per_second=written / seconds,
            read_per_second=read / seconds,
            lost_per_second=(new.dropped + new.stale - old.dropped - old.stale) / seconds,
            samples_per_insert=read / written if written else None,
            writers_waiting=share(
                new.writers_waited - old.writers_waited, sum(key in peer.writes for peer in live)
            ),
            readers_waiting=share(
                new.readers_waited - old.readers_waited, sum(key in peer.reads for peer in live)
            ),
            replay=next(iter(sources), None),
            sources=sources,
        )

    def _limits(self) -> tuple[Limit, ...]:
        here = self._machine.limits()
        mounts = [limit for limit in here if limit.kind == "mount" and limit.limit_bytes]
        return (*memory_limits(owners_limits(self._segment) or here), *mounts)


def _roles(peer: Peer, stats: Stats) -> tuple[str, ...]:
    def data(keys: tuple[str, ...]) -> bool:
        return any(stats[key].kind != "weights" for key in keys)

    served = tuple(key for key in peer.reads if stats[key].kind == "exchange")
    roles = {
        "learner": data(tuple(key for key in peer.reads if key not in served)),
        "server": bool(served),
        "actor": data(peer.writes),
        "guard": peer.guard,
        "owner": peer.owner,
    }
    return tuple(role for role, holds in roles.items() if holds)


def _peer(
    reading: _Reading, seconds: float, new: _PeerReading, old: _PeerReading | None
) -> PeerReport:
    tracked, cpu, memory = new.tracked, None, new.heap_bytes
    if old and new.cpu_seconds is not None and old.cpu_seconds is not None:
        cpu = 100 * max(0.0, new.cpu_seconds - old.cpu_seconds) / seconds
    if new.peer.alive and tracked.clock_ns and memory is None:  # as in another container
        cpu, memory = tracked.cpu_permille / 10, tracked.memory_bytes
    roles = _roles(new.peer, reading.stats)
    report = PeerReport(peer=new.peer, roles=roles, cpu_percent=cpu, memory_bytes=memory)
    if not tracked.clock_ns:
        return report
    return replace(
        report,
        peak_memory_bytes=max(tracked.peak_memory_bytes, memory or 0),
        steps=tracked.steps,
        steps_per_second=_step_rate(old.tracked, tracked) if old and new.peer.alive else None,
        last_step_seconds=tracked.last_ns / 1e9,
        mean_step_seconds=tracked.total_ns / max(tracked.steps, 1) / 1e9,
    )


def _step_rate(old: Published, new: Published) -> float | None:
    """Returns steps per second by the tracker's own clock, since it publishes only at times."""
    if not old.clock_ns or new.steps < old.steps:
        return None
    return (new.steps - old.steps) * 1e9 / max(new.clock_ns - old.clock_ns, 1e6)
