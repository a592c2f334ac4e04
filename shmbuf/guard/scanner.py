"""The guard's loop, which scans rows and slots so that readers do not have to."""

from __future__ import annotations

import time
from collections.abc import Callable

from shmbuf.buffers.kinds import all_states
from shmbuf.format import words
from shmbuf.guard.dumper import dump_now
from shmbuf.peers.session import Session
from shmbuf.support.deadline import Deadline

_SHORTEST_PAUSE = 0.001
_LONGEST_PAUSE = 0.016
_LAST_PASS_SECONDS = 1.0


class Scanner:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._states = all_states(session)

    def _dump(self) -> None:
        dump_now(self._session)

    def scan_round(self) -> bool:
        """Scans each buffer once, and returns whether there was anything to scan."""
        scanned = sum(state.scan_ahead(self._dump) for state in self._states)
        self._dump()
        return scanned > 0

    def run(self, should_stop: Callable[[], bool], after_round: Callable[[], None]) -> None:
        """Scans until told to stop, the guard is switched off, or no other peer is left."""
        session, pause = self._session, _SHORTEST_PAUSE
        while (
            not should_stop()
            and session.segment.findings[words.GUARD_MODE] != words.GUARD_OFF
            and session.liveness_lock is not None
            and session.liveness_lock.sees_other_peers()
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
