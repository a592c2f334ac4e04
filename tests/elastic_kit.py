"""A limit on an arena's elastic buffers that a test can move, and a watch that it can step."""

import contextlib
import os
import tempfile
from unittest import mock

from shmbuf import _native
from shmbuf.arena import memory_watch
from shmbuf.budget import native_gauges
from shmbuf.format import words

UNBOUNDED = 1 << 30  # for these tests; a tenth of it is the default cushion under the real limits


class Vise:
    """Only the elastic buffers use this limit. The owner's watch knows of it, and of no other."""

    def __init__(self, path, is_mount=False):
        self._descriptor = os.open(path, os.O_RDWR)
        self.set(UNBOUNDED)
        self.native = _native.Gauges()
        figure = (native_gauges._Term.LIMIT, path, "")
        entry = native_gauges._Entry(
            "vise", 0, 0, native_gauges._Meter.ARENA, is_mount, True, (figure,)
        )
        self.native.configure("/", [entry])

    def refresh(self):
        pass

    def set(self, limit):
        os.pwrite(self._descriptor, b"%019d\n" % max(1, limit), 0)

    def close(self):
        os.close(self._descriptor)


@contextlib.contextmanager
def vise(directory=None, *, stepped=False, is_mount=False):
    """For the arenas allocated meanwhile. With ``stepped``, their watches look only at `look`."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(dir=directory))
        made = stack.enter_context(contextlib.closing(Vise(file.name, is_mount)))
        stack.enter_context(mock.patch.object(memory_watch, "OwnersGauges", return_value=made))
        if stepped:
            stack.enter_context(
                mock.patch.object(
                    memory_watch.MemoryWatch, "start", lambda self: self.native.look()
                )
            )
        yield made


def look(arena):
    """Looks until nothing more is given back: no limit tells by how much it has been passed."""
    session = arena._ref.session()
    controls = [
        session.segment.words(b.regions["control"]) for b in session.segment.layout.buffers.values()
    ]
    before = None
    while before != (before := [(c[words.RETIREMENTS], c[words.GIVEN_BACK]) for c in controls]):
        session._parts[memory_watch.MemoryWatch].native.look()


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
