"""The owner's thread that makes every checkpoint, the one at `close` included."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable

from shmbuf.buffers.kinds import all_states
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import ShmbufError
from shmbuf.peers.arena_ref import ClosingNeedsThread
from shmbuf.peers.held_store import HeldStore
from shmbuf.peers.pending_log import PendingLog
from shmbuf.peers.session import Session
from shmbuf.persistence.checkpoint.contents import Notes, files_of, write_contents
from shmbuf.persistence.checkpoint.requests import Requests
from shmbuf.persistence.store.directory import StoreDirectory
from shmbuf.persistence.store.keeper import Keeper
from shmbuf.spec.guard import Guard
from shmbuf.support.deadline import Deadline, poll
from shmbuf.support.disk_errors import explaining
from shmbuf.support.text import logger, printable


class CheckpointMaker:
    """A part of the owner's session. It closes the keeper.

    A signal handler may be waiting for its thread, which must therefore take no lock that the
    interrupted code may hold. So it does not import, log, or use the session's lock.

    Args:
        last: The notes of the checkpoint that the arena was loaded from, or else empty.
        read_guard: Returns the guard's present settings.

    Attributes:
        next_number: That of the next checkpoint. It may be raised, to keep several stores in step.
        kept_number: The checkpoint that stays beside a new one. By default it is the one before.
    """

    def __init__(
        self,
        session: Session,
        directory: StoreDirectory,
        start_keeper: Callable[[], Keeper],
        last: Notes,
        read_guard: Callable[[], Guard | None],
    ) -> None:
        self._session, self._directory, self._read_guard = session, directory, read_guard
        self._states = all_states(session)
        self._requests = Requests(session.segment)
        self._pending_log = PendingLog.of(session)
        self._last = last
        self._untaken: int | None = None
        self.next_number = directory.current.next_number
        self.kept_number: int | None = None
        self._thread = ClosingNeedsThread(target=self._serve, name="shmbuf-checkpoint", daemon=True)
        self._started = self._closing = self._ended = False
        self._failure_at_close: Exception | None = None
        self._held = HeldStore(directory.close)
        self._keeper = start_keeper()

    def start(self) -> None:
        """Starts the thread. From now on it is the session that unlocks the store."""
        self._thread.start()
        self._session.store = self._held
        self._started = True

    def make(self, number: int | None) -> None:
        """Makes a checkpoint on the calling thread.

        With None, it makes the unnumbered one for `close`, which keeps both numbered checkpoints.
        """
        self.next_number = max(self.next_number, (number or 0) + 1)
        # Writing takes the marks away, so after a failure the next checkpoint saves everything.
        last, self._last = self._last, {}
        try:
            with explaining(self._directory.path):
                notes = write_contents(
                    self._states, self._read_guard(), last, self._keeper.new_file
                )
        except BaseException:
            self._keeper.abandon()
            raise
        kept = self._directory.current.numbers
        if number is None and self._is_empty(notes):
            return
        if number is not None:
            self._untaken = self._requests.withdraw_offer() or self._untaken
            chosen = [each for each in kept if each == self.kept_number]
            kept = chosen or [each for each in kept if each != self._untaken][-1:]
        self._keeper.commit(number, files_of(notes), notes, kept, Deadline(None))
        self._last = notes

    def _is_empty(self, notes: Notes) -> bool:
        """Whether the store has never had any data, so that a new run may still use it."""
        replays = (state for state in self._states if isinstance(state, ReplayState))
        manifest = self._directory.current
        return (
            manifest.whole
            and not (manifest.checkpoints or files_of(notes))
            and not any(lane.end for state in replays for lane in state.storage.lanes())
        )

    def _serve(self) -> None:
        try:
            while True:
                seen = self._requests.signal()
                if self._closing:
                    break
                if self._requests.are_waiting():
                    self._answer()
                else:
                    self._requests.sleep(seen)
            self._make_last()
        finally:
            self._ended = True

    def _answer(self) -> None:
        number = self.next_number
        try:
            self.make(number)
        except Exception as error:
            self._requests.refuse(error)
            if not isinstance(error, ShmbufError):
                self._pending_log.add("a checkpoint failed", error)
        else:
            self._requests.offer(number)

    def _make_last(self) -> None:
        if not self._started:
            return
        try:
            self.make(None)
        except Exception as error:
            self._failure_at_close = error
            with contextlib.suppress(Exception):  # the rows may fit where the rest did not
                self._keeper.flush(Deadline(None))

    def close(self, forked: bool) -> None:
        if not forked:
            self._finish()
        self._keeper.close(forked)
        self._started = False
        if error := self._failure_at_close:
            self._failure_at_close, self._held.failure_at_close = None, error
            logger().error(
                "the store %s may lack the last rows, priorities and weights of arena %r: %s",
                printable(self._directory.path),
                self._session.segment.address.name,
                error,
            )

    def _finish(self) -> None:
        self._session.tell_peers_of_end()  # so that no row comes after the last cut
        self._closing = True
        self._requests.wake()
        if self._thread.is_alive():
            self._thread.join()
        # After Ctrl-C inside `join`, Python 3.11 takes the thread for dead.
        poll(lambda: self._ended or not self._started, math.inf)
