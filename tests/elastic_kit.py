"""A limit on an arena's elastic buffers that a test can move, and a monitor that it can step."""

import contextlib
import os
import tempfile
from unittest import mock

from shmbuf.arena import memory_monitor
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.reader import LimitSource, Term, UsageFrom, figures, native_reader
from shmbuf.format import words

UNBOUNDED = 1 << 30  # for these tests


class Vise:
    """Only the elastic buffers use this limit. The owner's monitor knows of it, and of no other."""

    def __init__(self, path, is_mount=False):
        self._descriptor = os.open(path, os.O_RDWR)
        self.set(UNBOUNDED)
        limit = Limit("vise", "mount" if is_mount else "memory", path)
        self._source = LimitSource(limit, figures(Term.LIMIT, path), UsageFrom.ARENA, 0, True)

    def new_reader(self):
        return native_reader([self._source], "/")

    def describe(self, levels):
        return [self._source.with_level(*level[1:]) for level in levels]

    def set(self, limit):
        os.pwrite(self._descriptor, b"%019d\n" % max(1, limit), 0)

    def close(self):
        os.close(self._descriptor)


@contextlib.contextmanager
def vise(directory=None, *, stepped=False, is_mount=False, floor=False):
    """For the arenas allocated meanwhile. With ``stepped``, their monitors look only at `look`."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=directory))
        made = stack.enter_context(contextlib.closing(Vise(file.name, is_mount)))
        stack.enter_context(mock.patch.object(memory_monitor, "MonitoredLimits", return_value=made))
        if not floor:  # which would go by the machine's limits
            stack.enter_context(mock.patch.object(memory_monitor, "_has_floor", return_value=False))
        if stepped:
            stack.enter_context(
                mock.patch.object(
                    memory_monitor.MemoryMonitor, "start", lambda self: self.native.look()
                )
            )
        yield made


def look(arena):
    """Looks until nothing more is given back."""
    session = arena._ref.session()
    controls = [
        session.segment.words(b.regions["control"]) for b in session.segment.layout.buffers.values()
    ]
    before = None
    while before != (before := [(c[words.RETIREMENTS], c[words.GIVEN_BACK]) for c in controls]):
        session._parts[memory_monitor.MemoryMonitor].native.look()


@contextlib.contextmanager
def stopped_read(arena):
    """Counts a read of this process's as being in flight."""
    session = arena._ref.session()
    peers = session.segment.array(session.segment.layout.regions["peers"], "uint64")
    peers = peers.reshape(-1, words.PEER_BYTES // 8)
    own = peers[:, words.PEER_TICKET] == session.ticket
    peers[own, words.PEER_READS] += 1
    try:
        yield
    finally:
        peers[own, words.PEER_READS] -= 1


def let_grow(replay):
    """Ends the pause after a shrink, until the next look."""
    replay._state().control[words.CEILING] = UNBOUNDED
