"""What ``top`` shows for one interval, and its verdict on who holds the run up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from shmbuf.arena.stats import BufferStats, GuardStats, Peer
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.report import limit_dict

REPORT_VERSION = 1

_NOTABLE_SHARE = 0.1

Side = Literal["actors", "learner", "server", "sampling"]


@dataclass(frozen=True, kw_only=True)
class BufferReport:
    """One buffer over an interval.

    Rates are in the unit of ``totals``. A share of time is the mean over that side's peers.
    """

    totals: BufferStats
    written_per_second: float
    read_per_second: float
    lost_per_second: float  # dropped or stale
    samples_per_insert: float | None
    writers_waiting: float
    readers_waiting: float
    replay: str | None  # the first of `sources`
    sources: tuple[str, ...] = ()  # the keys that a double buffer samples from


@dataclass(frozen=True, kw_only=True)
class PeerReport:
    """One peer over an interval. A figure is None if the peer is dead, hidden or not tracked."""

    peer: Peer
    roles: tuple[str, ...]
    cpu_percent: float | None
    memory_bytes: int | None
    peak_memory_bytes: int | None = None
    steps: int | None = None
    steps_per_second: float | None = None
    last_step_seconds: float | None = None
    mean_step_seconds: float | None = None


@dataclass(frozen=True)
class Bottleneck:
    side: Side | None
    reason: str


@dataclass(frozen=True, kw_only=True)
class Report:
    name: str
    directory: str
    age_seconds: float
    interval_seconds: float
    arena_bytes: int
    heaps_bytes: int
    bottleneck: Bottleneck
    guard: GuardStats
    latest_finding: str | None
    dump: str | None
    buffers: Mapping[str, BufferReport]
    peers: tuple[PeerReport, ...]
    limits: tuple[Limit, ...]

    def to_dict(self) -> dict[str, Any]:
        """Returns it for JSON, with one flat object for each buffer and each peer."""
        report = {"format_version": REPORT_VERSION, **asdict(self)}
        for buffer in report["buffers"].values():
            buffer.update(buffer.pop("totals"))
        for peer in report["peers"]:
            peer.update(peer.pop("peer"))
        report["memory_bytes"] = self.arena_bytes + self.heaps_bytes
        report["limits"] = [limit_dict(limit) for limit in self.limits]
        return report


def find_bottleneck(buffers: Mapping[str, BufferReport]) -> Bottleneck:
    """Finds the side that the other waits for most, or whose slowness loses the most rollouts."""
    signs = [sign for key in buffers for sign in _signs(key, buffers)]
    if signs and (strongest := max(signs, key=lambda sign: sign[0]))[0] >= _NOTABLE_SHARE:
        return strongest[1]
    if any(buffer.written_per_second or buffer.read_per_second for buffer in buffers.values()):
        return Bottleneck(None, "neither side waits for the other")
    return Bottleneck(None, "nothing is being written or read")


def _signs(key: str, buffers: Mapping[str, BufferReport]) -> Iterator[tuple[float, Bottleneck]]:
    def waiting(share: float, side: Side, who: str) -> tuple[float, Bottleneck]:
        return share, Bottleneck(side, f"{who} of {key} wait {share:.0%} of the time")

    buffer = buffers[key]
    if buffer.sources:
        # A packer that is itself starved of rows is not to blame.
        starved = sum(buffers[s].readers_waiting for s in buffer.sources) >= _NOTABLE_SHARE
        yield waiting(buffer.readers_waiting, "actors" if starved else "sampling", "readers")
    elif buffer.totals.kind == "weights":
        yield waiting(buffer.readers_waiting, "learner", "readers")
    elif buffer.totals.kind == "exchange":
        yield waiting(buffer.readers_waiting, "actors", "servers")
        yield waiting(buffer.writers_waiting, "server", "clients")
    else:
        yield waiting(buffer.readers_waiting, "actors", "readers")
        yield waiting(buffer.writers_waiting, "learner", "writers")
        if buffer.written_per_second:
            lost = min(1.0, buffer.lost_per_second / buffer.written_per_second)
            yield lost, Bottleneck("learner", f"{lost:.0%} of {key} are dropped unread")
