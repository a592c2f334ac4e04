"""The reference to an arena that every handle holds, which survives fork and pickling."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from shmbuf._native import fork_depth
from shmbuf.errors import Closed, NotFound
from shmbuf.format.words import ENDED, OPENING
from shmbuf.memory.inherited import InheritedSegment
from shmbuf.memory.names import Address, OutOfReach
from shmbuf.memory.segment import Segment
from shmbuf.peers.program_end import is_failure, program_failed, watch_child_of_multiprocessing
from shmbuf.peers.session import Session, closed_error
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import Mutex, is_inside_fork

_RETRY_SECONDS = 0.01

_refs: weakref.WeakSet[ArenaRef] = weakref.WeakSet()
_exit_hook: Any = None


def open_live(address: Address, timeout: float | None, other_users: bool) -> Segment:
    """Opens an arena, waiting up to ``timeout``. One with a dead owner is absent, unless kept."""
    deadline = Deadline(timeout)
    while True:
        try:
            segment = Segment.open(address, other_users=other_users)
            is_opening = segment.control[OPENING]
            is_live = segment.header.kept or (segment.has_owner and not segment.control[ENDED])
            if is_live and not is_opening:
                return segment
            del segment
            raise address.not_found(
                ": the one by that name has not finished resuming its store"
                if is_live
                else ": the owner of the one by that name is gone"
            )
        except NotFound as error:
            if deadline.expired or isinstance(error, OutOfReach):
                raise
        time.sleep(min(_RETRY_SECONDS, deadline.left))


class ClosingNeedsThread(threading.Thread):
    """A thread that has work to do while its arena closes.

    The garbage collector can run a finaliser on it at any point. If that closes an arena, the
    closing moves to a new thread.
    """


class ArenaRef:
    """Leads to this process's session, and joins at first use after a fork or unpickling.

    Dropping the last reference closes the session.
    """

    _session: Session | None = None
    _leaving: Session | None = None  # kept until it has closed, so that closing can be retried

    def __init__(self, address: Address, uuid: bytes, other_users: bool = False) -> None:
        self.address = address
        self._uuid = uuid
        self._other_users = other_users
        self._inherited: InheritedSegment | None = None
        self._keys: set[str] = set()  # of the buffers whose handles were made in this process
        self._mutex = Mutex()
        self.closed = False
        self._fork_depth, self._pid = fork_depth(), os.getpid()
        _refs.add(self)

    @classmethod
    def of(cls, session: Session, other_users: bool = False) -> ArenaRef:
        ref = cls(session.segment.address, session.segment.header.uuid, other_users)
        ref._session = session
        _close_before_multiprocessing_exits()
        return ref

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.address, self._uuid, self._other_users)

    def session(self) -> Session:
        if self._fork_depth != fork_depth():
            self._forget()
        if self._session is None and is_inside_fork():
            # The child is finalising its parent's other threads, whose work is not its own.
            raise Closed("an arena cannot be joined from inside os.fork; use it after the fork")
        _close_before_multiprocessing_exits()
        if (session := self._session) is not None:
            return session
        with self._mutex:
            if self.closed:
                raise closed_error()
            if self._session is None:
                joining = Session(self._inherited.open() if self._inherited else self._reopen())
                joining.join()
                for key in self._keys | self._keys_given_by_parent():
                    joining.note_handle(key)
                self._inherited, self._session = None, joining
            joined: Session | None = self._session
            if self.closed or joined is None:  # by a signal handler
                self.close()
                raise closed_error()
            return joined

    def note_handle(self, key: str) -> None:
        """Records that this process has made or unpickled a handle of that buffer."""
        if self._fork_depth != fork_depth():
            self._forget()
        if key not in self._keys:
            self._keys.add(key)
            if session := self._session:
                session.note_handle(key)

    def _keys_given_by_parent(self) -> set[str]:
        """A forked child inherits every handle, but those among its arguments are meant for it."""
        module = sys.modules.get("multiprocessing.process")
        process = module and module.current_process()
        given = [*getattr(process, "_args", ()), *getattr(process, "_kwargs", {}).values()]
        handles = [each for each in given if isinstance(each, BufferRef)]
        return {handle._key for handle in handles if handle._ref is self}

    def _reopen(self) -> Segment:
        segment = open_live(self.address, 0, self._other_users)
        if segment.header.uuid != self._uuid:
            raise NotFound(
                f"the arena that this handle was made for is gone, and {self.address.path} is a "
                "later one; attach to that by name"
            )
        return segment

    def close(self, *, by_error: bool = False) -> Exception | None:
        """Returns the error that kept a store from getting everything, if no call has raised it."""
        # A forked child finalises the other threads' locals before it runs the fork hooks.
        if self._fork_depth != fork_depth():
            self._forget()
        elif isinstance(threading.current_thread(), ClosingNeedsThread):
            close = functools.partial(self.close, by_error=by_error)
            threading.Thread(target=close, name="shmbuf-exit", daemon=False).start()
            return None
        with self._mutex:
            self.closed = True
            session = self._leaving = self._session or self._leaving
            self._session = self._inherited = None
        if session is None:
            return None
        session.close(by_error=by_error)
        self._leaving = None
        return session.store.take_failure() if session.store else None

    def __del__(self) -> None:
        if self._session or self._leaving:
            self.close(by_error=program_failed())

    def _forget(self) -> None:
        """In a forked child, lets go of the parent's session and of the arena's memory."""
        self._mutex, self._fork_depth = Mutex(), fork_depth()
        parent, self._pid, self._keys = self._pid, os.getpid(), set()
        session, self._session, self._leaving = self._session or self._leaving, None, None
        if session is not None:
            session.forget()
            self._inherited = InheritedSegment(session.segment, parent)


class BufferRef:
    """Names one buffer of an arena."""

    def __init__(self, ref: ArenaRef, key: str) -> None:
        self._ref = ref
        self._key = key
        ref.note_handle(key)


def open_segments() -> list[Segment]:
    """Lists the arenas that this process has joined."""
    sessions = (ref._session for ref in list(_refs) if ref._pid == os.getpid())
    return [session.segment for session in sessions if session]


def close_all_of(uuid: bytes) -> None:
    """Closes every handle that this process has to that arena."""
    for ref in list(_refs):
        if ref._uuid == uuid:
            ref.close()


@contextlib.contextmanager
def closed_on_failure(ref: ArenaRef) -> Iterator[ArenaRef]:
    try:
        yield ref
    except BaseException as error:
        ref.close(by_error=is_failure(error))
        raise


def _close_all() -> None:
    """Closes every arena at exit, once the program's other threads have ended.

    A child of multiprocessing runs its exit hooks before it waits for those threads.
    """
    by_error = is_failure(sys.exception()) or program_failed()
    working = [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not thread.daemon and thread is not threading.current_thread()
    ]

    def close_after_them() -> None:
        for thread in working:
            thread.join()
        for ref in list(_refs):
            ref.close(by_error=by_error)

    if working:
        threading.Thread(target=close_after_them, name="shmbuf-exit").start()
    else:
        close_after_them()


def _close_before_multiprocessing_exits() -> None:
    """Registers `_close_all` with multiprocessing, whose children skip `atexit`.

    It has to be repeated, since multiprocessing clears its hooks when each child starts.
    """
    global _exit_hook
    if not (_exit_hook and _exit_hook.still_active()) and "multiprocessing.util" in sys.modules:
        finalize = sys.modules["multiprocessing.util"].Finalize
        # Below zero it runs after a parent has joined its children, which may still need the arena.
        _exit_hook = finalize(None, _close_all, exitpriority=-1)
        watch_child_of_multiprocessing()


def _forget_all() -> None:
    global _exit_hook
    _exit_hook = None
    for ref in list(_refs):
        ref._forget()


def _close_at_exit() -> None:
    if not (_exit_hook and _exit_hook.still_active()):
        _close_all()


atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_forget_all)
