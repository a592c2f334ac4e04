"""An add that needs the monitor to free memory keeps its timeout and its rows."""

import numpy as np
import pytest
from cache_kit import Stream, mark_written, two_levels
from elastic_kit import UNBOUNDED, look, vise

import shmbuf
from shmbuf import Field, ReplaySpec


def test_an_index_drops_no_row_while_the_owner_is_stopped():
    specs, rows = {"replay": ReplaySpec({"x": Field()})}, {"x": np.zeros(10_000, np.float32)}
    with (
        vise(stepped=True) as limit,
        two_levels(256 << 10, rows=10**6),
        shmbuf.allocate(None, specs, guard=False, cushion=0, processes=2) as arena,
    ):
        replay = arena.replay()
        limit.set(0)
        look(arena)
        with pytest.raises(shmbuf.Timeout, match="only the arena's owner can free"):
            for _ in range(50):
                replay.add(rows, timeout=0)
                mark_written(replay)
        mark_written(replay)
        limit.set(UNBOUNDED)
        look(arena)
        replay.add(rows, timeout=0)
        assert len(replay) == replay.added > 10_000


def test_a_log_that_must_grow_waits_under_the_timeout_too():
    stream = Stream("once", width=4096, episode=1)
    with vise(stepped=True) as limit, shmbuf.allocate(None, {"r": stream.spec(2000)}) as arena:
        replay = arena.replay()
        limit.set(0)
        look(arena)
        with pytest.raises(shmbuf.Timeout, match="only the arena's owner can free"):
            stream.add(replay, 0, 2000, timeout=0)
        limit.set(UNBOUNDED)
        look(arena)
        stream.add(replay, 0, 2000 - len(replay), timeout=0)
        assert np.array_equal(replay.get(np.arange(2000))["reward"], np.arange(2000))
