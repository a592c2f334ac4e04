"""The guard process: it judges rows and slots ahead of the readers, who then need not."""

from __future__ import annotations

import time
from collections.abc import Callable

from shmbuf import _native
from shmbuf.buffers.replay_end import ReplayEnd
from shmbuf.buffers.ring import RingEnd
from shmbuf.guard.first_dump import dump_now
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.member import Member
from shmbuf.spec.specs import ReplaySpec, RingSpec

_ROUND_BYTES = 8 << 20  # of one lane, before the others get their turn
_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.016
_LAST_PASS_SECONDS = 1.0


class Scanner:
    def __init__(self, member: Member) -> None:
        self._member = member
        specs = member.segment.layout.specs.items()
        self._replays = [
            ReplayEnd.of(member, k) for k, spec in specs if isinstance(spec, ReplaySpec)
        ]
        self._rings = [RingEnd.of(member, key) for key, spec in specs if isinstance(spec, RingSpec)]

    def _dump(self) -> None:
        dump_now(self._member)

    def scan_round(self) -> bool:
        """Returns whether there was anything to judge."""
        judged = sum(end.store.scan_ahead(_ROUND_BYTES) for end in self._replays)
        for end in self._rings:
            waiting = [state for state in end.states() if state.published and not state.vouched]
            for state in sorted(waiting, key=lambda state: state.sequence):
                judged += end.core.scan_slot(state.slot, self._dump)
        self._dump()
        return judged > 0

    def run(self, should_stop: Callable[[], bool], after_round: Callable[[], None]) -> None:
        """Scans until told to stop, the guard is switched off, or no other peer is left."""
        member, pause = self._member, _SHORTEST_PAUSE
        while (
            not should_stop()
            and member.segment.findings[_native.GUARD_MODE] != _native.GUARD_OFF
            and member.presence is not None
            and member.presence.sees_other_peers()
        ):
            started = time.monotonic()
            busy = self.scan_round()
            after_round()
            pause = _SHORTEST_PAUSE if busy else min(2 * pause, _LONGEST_PAUSE)
            # Following a writer row by row would take a core and fight it for cache lines.
            time.sleep(max(0.0, pause - (time.monotonic() - started)))
        last_pass = Deadline(_LAST_PASS_SECONDS)
        while self.scan_round() and not last_pass.expired:
            pass
        after_round()
