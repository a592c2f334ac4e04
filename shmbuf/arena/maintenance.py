"""The owner's background thread: it logs findings and losses, and supervises the guard."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable

from shmbuf.arena.failed_workers import FailedWorkers
from shmbuf.buffers.kinds import all_states
from shmbuf.errors import Closed, CorruptSegment
from shmbuf.guard.event_log import EventLog
from shmbuf.guard.supervisor import GuardSupervisor
from shmbuf.memory import cleanup
from shmbuf.peers.pending_log import PendingLog
from shmbuf.peers.session import Session
from shmbuf.support.deadline import Deadline

_LOSS_CHECK_SECONDS = 0.5
_log = logging.getLogger("shmbuf")
_ROUND_SECONDS = 0.2
# The thread logs and imports. If a signal handler closes the arena, the code that it interrupted
# may hold a lock that the thread is waiting for.
_LONGEST_JOIN_SECONDS = 5.0


class LossWatch:
    """Logs a warning with the remedy, once for each cause, when a buffer loses much of its data."""

    def __init__(self, session: Session) -> None:
        self._name = session.segment.address.name
        # A session closes its parts in reverse order. Making the states now keeps them open for
        # this watch's last check, which happens while the arena closes.
        self._states = all_states(session)
        self._told: set[tuple[str, str]] = set()
        self._next_check = Deadline(0)

    def check(self, *, last: bool = False) -> None:
        if not (last or self._next_check.expired):
            return
        self._next_check = Deadline(_LOSS_CHECK_SECONDS)
        for state in self._states:
            for cause, sentence in state.losses():
                if (state.key, cause) not in self._told:
                    self._told.add((state.key, cause))
                    _log.warning("%r of arena %r %s", state.key, self._name, sentence)


class MaintenanceThread:
    def __init__(self, session: Session, guarded: bool) -> None:
        self._events = EventLog(session)
        self._supervisor = GuardSupervisor(session.segment)
        self._guarded = guarded
        self._losses = LossWatch(session)
        self._chores: list[Callable[[], None]] = [
            self._events.catch_up,
            self._losses.check,
            PendingLog.of(session).flush,
            FailedWorkers(session.segment).check,
            cleanup.keep_running,
        ]
        if guarded:
            self._chores.append(self._supervisor.restart_if_dead)
        # Held until the arena closes. Unlike an Event, a bare lock is safe under Ctrl-C.
        self._running = threading.Lock()
        self._running.acquire()
        # Ctrl-C inside `start` can leave the thread referenced for good, so it refers to the arena
        # only through the list of chores, which closing empties.
        self._thread = threading.Thread(
            target=_run, args=(self._running, self._chores), name="shmbuf-maintenance", daemon=True
        )

    def start(self) -> None:
        if self._guarded:
            self._supervisor.start()
        self._thread.start()

    def close(self, forked: bool) -> None:
        if forked:
            self._supervisor.disown()
            return
        try:
            with contextlib.suppress(RuntimeError):  # Ctrl-C makes closing start over
                self._running.release()
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join(_LONGEST_JOIN_SECONDS)
        finally:
            self._chores.clear()
            self._supervisor.stop()
        self._events.catch_up(last=True)
        with contextlib.suppress(Closed, CorruptSegment):
            self._losses.check(last=True)


def _run(running: threading.Lock, chores: list[Callable[[], None]]) -> None:
    while not running.acquire(timeout=_ROUND_SECONDS):
        for chore in list(chores):
            try:
                if chores:  # closing may not have waited for the last one
                    chore()
            except Closed:
                return
            except Exception:
                _log.exception("a background task failed, and will not be tried again")
                with contextlib.suppress(ValueError):  # closing has emptied it
                    chores.remove(chore)
