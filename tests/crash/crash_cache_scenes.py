"""Scenes for a buffer with a store. Whoever has to wait for the disk plays the flusher."""

import contextlib
import signal
from functools import partial
from unittest import mock

from crash_victim import Victim, at_crash_point
from elastic_kit import UNBOUNDED, let_grow, look, vise
from store.cache_kit import Stream, two_levels

import shmbuf
from shmbuf.arena.memory_monitor import MemoryMonitor
from shmbuf.budget.growth import Cushion
from shmbuf.format import geometry

CAPACITY, INDEX_BLOCK, CACHE_BLOCK = 40, 4, 3


def _block_steps(steps, step_bytes, writers, elastic, ample=None):
    return INDEX_BLOCK if ample is None else CACHE_BLOCK


class Caching:
    """The victim laps the cache. Wherever it stops, no unwritten row goes, and nobody is stuck."""

    stream, capacity = Stream(), CAPACITY

    def __init__(self, stack):
        self.limit = stack.enter_context(vise(stepped=True))
        spec = self.stream.spec(self.capacity, writers=2)
        with (
            mock.patch.object(geometry, "_block_steps", _block_steps),
            mock.patch.object(geometry, "_PLANNED_FINALS_BYTES", 0),
            two_levels(1000, CAPACITY),
        ):
            self.arena = stack.enter_context(shmbuf.allocate("run", {"buffer": spec}, guard=False))
        self.replay = self.arena.replay(lane=1)
        self.add(1, 5)

    def add(self, lane, steps):
        self.stream.add_and_write(self.arena.replay(lane=lane), lane, steps)

    def shrink(self):
        held = len(self.replay)
        for limit in (0, UNBOUNDED):
            self.limit.set(limit)
            look(self.arena)
        assert len(self.replay) == held
        self.stream.check_cached(self.replay)

    def act(self, arm):
        self.add(0, CAPACITY - 3)
        arm()
        self.add(0, 10)
        self.arena.replay(lane=0).break_episodes()

    def while_stopped(self):
        with contextlib.suppress(shmbuf.Timeout):
            self.stream.add(self.replay, 1, 2 * CAPACITY, timeout=0)
        self.shrink()
        self.add(1, 2 * CAPACITY)
        self.stream.check_cached(self.replay)
        assert len(self.replay) >= CAPACITY

    def afterwards(self, killed):
        self.stream.check_cached(self.replay)
        self.add(0, 1)
        self.while_stopped()
        let_grow(self.replay)
        self.add(0, 2 * CAPACITY)
        self.shrink()
        assert len(self.replay) >= CAPACITY


class CachingEpisodes(Caching):
    stream = Stream("once", episode=3)


class CachingCompressed(Caching):
    stream = Stream("compressed", episode=2)


class GrowingTheIndex(Caching):
    capacity = None

    def act(self, arm):
        arm()
        self.add(0, 10)


class ShrinkingTheCache(CachingEpisodes):
    """The victim is the monitor."""

    def __init__(self, stack):
        super().__init__(stack)
        self.add(1, CAPACITY)

    def act(self, arm):
        self.limit.set(0)
        monitor = MemoryMonitor(self.arena._ref.session(), Cushion(), None, None)
        arm()
        monitor.native.look()

    def while_stopped(self):
        self.add(1, 2 * CAPACITY)
        self.stream.check_cached(self.replay)
        assert len(self.replay) >= CAPACITY


class TakingABlockThatGetsRows(Caching):
    """The victim has found the survivor's part-filled block written. The survivor then adds."""

    def act(self, arm):
        self.stream.write(self.replay)
        arm()
        self.add(0, CAPACITY + 4 * INDEX_BLOCK)

    def while_stopped(self):
        with contextlib.suppress(shmbuf.Timeout):
            self.stream.add(self.replay, 1, 1, timeout=0)

    def afterwards(self, killed):
        self.stream.check_cached(self.replay)


class FreeingADeadWritersLog(Caching):
    """The victim's predecessor took blocks of the log for rows that it never committed."""

    stream = Stream("once", episode=1)

    def __init__(self, stack):
        super().__init__(stack)
        arm = partial(at_crash_point, "append.written", signal.SIGKILL, 1, len)
        assert Victim(lambda: (arm(), self.add(0, CACHE_BLOCK))).wait() == signal.SIGKILL

    def act(self, arm):
        arm()
        self.add(0, 1)


WRITING = [Caching, CachingEpisodes, CachingCompressed]
