"""The owner's watch on rows and rollouts that are lost: it says once why, and what cures it."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator

from shmbuf import _native
from shmbuf.buffers.replay.losses import AgeGauge, explain_losses
from shmbuf.buffers.replay.state import ReplayEnd
from shmbuf.buffers.ring import RingEnd
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.member import Member
from shmbuf.spec.specs import ReplaySpec, RingSpec

_PAUSE_SECONDS = 0.5


class LossWatch:
    def __init__(self, member: Member) -> None:
        specs = member.segment.layout.specs.items()
        self._name = member.segment.address.name
        # Made now, so that they close after this watch, whose last look is at closing.
        self._replays = [ReplayEnd.of(member, k) for k, s in specs if isinstance(s, ReplaySpec)]
        self._rings = [RingEnd.of(member, k) for k, s in specs if isinstance(s, RingSpec)]
        self._gauges: dict[str, AgeGauge] = defaultdict(AgeGauge)
        self._told: set[tuple[str, str]] = set()
        self._next_check = Deadline(0)

    def check(self, *, last: bool = False) -> None:
        if not (last or self._next_check.expired):
            return
        self._next_check = Deadline(_PAUSE_SECONDS)
        for key, cause, sentence in self._losses():
            if (key, cause) not in self._told:
                self._told.add((key, cause))
                logging.getLogger("shmbuf").warning("%r of arena %r %s", key, self._name, sentence)

    def _losses(self) -> Iterator[tuple[str, str, str]]:
        for replay in self._replays:
            lanes = replay.storage.lanes()
            aged = self._gauges[replay.key].outdated(replay.storage, lanes)
            replay.control[_native.OUTDATED] = sum(aged)
            for cause, sentence in explain_losses(replay.storage, lanes, aged, replay.live_lanes()):
                yield replay.key, cause, sentence
        for ring in self._rings:
            stale = ring.control[_native.STALE]
            if stale >= 4 * ring.spec.slots and 2 * stale > ring.control[_native.WRITTEN]:
                yield ring.key, "stale", ring.explain_stale()
