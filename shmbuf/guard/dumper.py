"""Writes the one dump of a run. Whichever peer first notices the first finding does it.

That peer takes two locks, each a word with its ticket. DUMP_HOLDER lets it copy the evidence, and
passes to another peer if the holder dies or is stopped. DUMP_WRITER lets it write the file, and
passes on only if the holder dies, so that there is one file. A reader does both on a thread, since
its own call has a timeout.
"""

from __future__ import annotations

import _thread
import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.events import (
    GuardEvent,
    dump_is_due,
    dump_needs_evidence,
    dump_subject,
    read_events,
)
from shmbuf.buffers.exchange.state import ExchangeState
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.ring.state import RingState
from shmbuf.errors import Closed
from shmbuf.format import words
from shmbuf.format.dump import Evidence, write_dump
from shmbuf.guard.evidence.exchange import exchange_evidence
from shmbuf.guard.evidence.replay import lane_evidence
from shmbuf.guard.evidence.ring import SlotPin, ring_evidence
from shmbuf.guard.evidence.spool import Spool
from shmbuf.guard.settings import read_settings
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.peers.session import Session
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import ExchangeSpec, ReplaySpec, RingSpec
from shmbuf.support.deadline import Deadline, poll
from shmbuf.support.locks import Mutex, importing

# How long the call that meets the first finding waits, which is enough for a usual dump.
_READER_WAIT_SECONDS = 0.08
# How long a wait for another peer's dump goes on with no sign of progress.
_STALL_SECONDS = 2.0
_RETRY_SECONDS = 0.05


def _can_advance(segment: Segment) -> bool:
    writer = segment.control[words.DUMP_WRITER]
    return dump_is_due(segment) and not (writer and peer_table.is_stopped(segment, writer))


def _is_elsewhere(session: Session) -> bool:
    """Whether another peer is making the dump."""
    segment = session.segment
    holder, writer = segment.control[words.DUMP_HOLDER], segment.control[words.DUMP_WRITER]
    if writer != session.ticket and segment.is_alive(writer):
        return True
    return (
        holder != session.ticket
        and segment.is_alive(holder)
        and not peer_table.is_stopped(segment, holder)
    )


class _Dumper:
    """A session's part in making the dump. Closing waits for it, so no exit cuts the dump short."""

    def __init__(self, session: Session) -> None:
        self._session, self._segment = session, session.segment
        # The shared locks hold a ticket, which all of a session's threads have in common. This
        # excludes the other threads.
        self.mutex = Mutex()
        self._dumping = False
        self._in_background = False
        self._pinning = False
        self._reader_deadline = Deadline(0)

    @classmethod
    def of(cls, session: Session) -> _Dumper:
        return session.part(cls, lambda: cls(session))

    def close(self, forked: bool) -> None:
        if not forked:
            self.finish()

    def start(self) -> None:
        if not self._in_background:
            self._reader_deadline = Deadline(_READER_WAIT_SECONDS)
            _in_thread(self._run)
        poll(lambda: not dump_is_due(self._segment), self._reader_deadline.left)

    def _run(self) -> None:
        """Attempts the dump until it is done. Another peer that is making it may die."""
        if self._in_background:
            return
        self._in_background = True
        try:
            while dump_is_due(self._segment) and not self._session.closed:
                with self.mutex:
                    if not self._session.closed:
                        self._attempt()
                if dump_is_due(self._segment):
                    time.sleep(_RETRY_SECONDS)
        finally:
            self._in_background = False

    def pin_evidence(self, ring: RingState) -> None:
        """Keeps a bad slot from writers until it is copied. Only one, so that they can go on."""
        if self._pinning or not dump_needs_evidence(self._segment):
            return
        segment, session, pin = self._segment, self._session, SlotPin(ring)

        def release() -> None:
            pin.release()
            self._pinning = False

        def hold() -> None:
            poll(
                lambda: not dump_needs_evidence(segment) or session.liveness_lock is None, math.inf
            )
            release()

        try:
            self._pinning = True
            pin.take()
            _in_thread(hold)
        except BaseException:
            release()
            raise

    def finish(self) -> None:
        """Makes the dump in this thread, or waits for whoever is making it."""

        def settled() -> bool:
            with self.mutex:
                self._attempt()  # each time, since the peer that was making it may have died
            return not (_can_advance(self._segment) and _is_elsewhere(self._session))

        poll_while_dump_advances(self._segment, settled, _STALL_SECONDS)

    def attempt(self) -> None:
        with self.mutex:
            self._attempt()

    def _attempt(self) -> None:
        session, segment, control = self._session, self._segment, self._segment.control
        holder = control[words.DUMP_HOLDER]
        # A signal handler or a finaliser gets through the mutex of the thread that it interrupts.
        if self._dumping or not dump_is_due(segment) or _is_elsewhere(session):
            return
        try:
            self._dumping = True
            if control.compare_exchange(words.DUMP_HOLDER, holder, session.ticket):
                self._copy_and_write(read_settings(segment) or Guard())
        except Exception as error:  # record it before unlocking, or the next peer would try too
            if self._take_turn_to_write():
                self._conclude({"error": f"{str(error) or repr(error):.1000}"})
        finally:
            self._dumping = False
            control.compare_exchange(words.DUMP_WRITER, session.ticket, 0)
            control.compare_exchange(words.DUMP_HOLDER, session.ticket, 0)

    def _copy_and_write(self, guard: Guard) -> None:
        control, gone = self._segment.control, []
        for event in read_events(self._segment, control[words.DUMP_NEXT_EVENT]):
            if (subject := dump_subject(event)) not in gone:
                with Spool(guard.dump_dir, self._tick) as spool:
                    if evidence := _copy_evidence(self._session, event, guard, spool):
                        if self._take_turn_to_write():
                            spool.end_copying()
                            self._write(evidence, guard, subject)
                        return
                gone.append(subject)
            control[words.DUMP_NEXT_EVENT] = event.number + 1

    def _tick(self) -> None:
        self._segment.control.add(words.DUMP_PROGRESS, 1)

    def _take_turn_to_write(self) -> bool:
        control, ticket = self._segment.control, self._session.ticket
        writer = control[words.DUMP_WRITER]
        return (
            (writer == ticket or not self._segment.is_alive(writer))
            and control.compare_exchange(words.DUMP_WRITER, writer, ticket)
            and not control[words.DUMP_FINISHED]
        )

    def _write(self, evidence: Evidence, guard: Guard, subject: list[object]) -> None:
        with importing:
            from shmbuf.peers.job_limits import room_for_dump

        path = write_dump(
            evidence,
            directory=guard.dump_dir,
            history=guard.history,
            model_file=guard.model_file,
            room=room_for_dump,
        )
        self._conclude({"path": str(path), "subject": subject})

    def _conclude(self, note: dict[str, object]) -> None:
        self._segment.write_note("dump_note", note)
        self._segment.control[words.DUMP_FINISHED] = 1


def _copy_evidence(
    session: Session, event: GuardEvent, guard: Guard, spool: Spool
) -> Evidence | None:
    """Copies the steps before an event. None if they are overwritten."""
    key, extent = event.buffer, (guard.history, guard.max_envs_to_dump)
    # Not the session's own states, which close while it waits for the dump.
    if isinstance(spec := session.segment.layout.specs[key], RingSpec):
        return ring_evidence(RingState(session, key).slots, event, *extent, spool)
    if isinstance(spec, ReplaySpec):
        return lane_evidence(ReplayState(session, key).storage, event, *extent, spool)
    if isinstance(spec, ExchangeSpec):
        return exchange_evidence(ExchangeState(session, key), event, guard.max_envs_to_dump, spool)
    return None


def _in_thread(work: Callable[[], None]) -> None:
    """Runs work in a bare thread. Ctrl-C inside `Thread.start` can leak its target for good."""
    _thread.start_new_thread(work, ())


def dump_if_due(session: Session) -> None:
    """Starts the dump in the background, for a reader. A failure to start it is ignored."""
    if dump_is_due(session.segment) and session.ticket:
        with contextlib.suppress(Closed, RuntimeError):  # without a thread, closing makes it
            _Dumper.of(session).start()


def on_finding(state: BufferState[Any]) -> None:
    """Starts the dump, and pins a bad value that its reader is about to drop."""
    session = state.session
    withheld = session.segment.findings[words.GUARD_MODE] >= words.GUARD_QUARANTINE
    dump_if_due(session)
    # A pin takes the lease away, so the readers of a ring that masks wait for the dump instead.
    if withheld and isinstance(state, RingState) and state.spec.on_bad != "mask":
        with contextlib.suppress(Closed, RuntimeError):
            if dump_is_due(session.segment):
                _Dumper.of(session).pin_evidence(state)


def dump_now(session: Session) -> None:
    """Makes the dump in this thread, for the guard, unless another peer is making it."""
    if dump_is_due(session.segment):
        _Dumper.of(session).attempt()


def await_dump(session: Session, timeout: float | None = None) -> None:
    """Waits for a dump that is due, so that events can name its path."""
    if not (dump_is_due(session.segment) and session.ticket):
        return
    if timeout is None:
        with contextlib.suppress(Closed):
            _Dumper.of(session).finish()
    else:
        dump_if_due(session)
        poll(lambda: session.closed or not _can_advance(session.segment), timeout)


def poll_while_dump_advances(
    segment: Segment, condition: Callable[[], bool], seconds: float
) -> None:
    """Waits for ``condition``, and gives up once the dump has not advanced for ``seconds``."""
    seen = None
    while seen != (seen := segment.control[words.DUMP_PROGRESS]) and not poll(condition, seconds):
        pass


def start_afresh(segment: Segment) -> None:
    """Clears the last run's halt and dump, for a new owner."""
    segment.findings[words.HALTED] = 0
    segment.control[words.DUMP_NEXT_EVENT] = segment.findings[words.EVENT_COUNT]
    if "error" in segment.read_note("dump_note"):
        segment.write_note("dump_note", {})
    segment.control[words.DUMP_FINISHED] = 0
