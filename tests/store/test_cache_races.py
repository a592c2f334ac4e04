"""Real writers, a real flusher and a busy monitor, all at once."""

import contextlib
import time

import numpy as np
import pytest
from cache_kit import Stream
from elastic_kit import UNBOUNDED, let_grow, vise
from processes import eventually, running

import shmbuf
from shmbuf.budget import disk

WRITERS, CAPACITY = 3, 6000


def add_for_ever(stream, lane):
    with shmbuf.attach("run") as arena:
        replay, rng = arena.replay(lane=lane), np.random.default_rng(lane)
        while True:
            stream.add(replay, lane, int(rng.integers(1, 60)))


@pytest.mark.parametrize("seconds", [0.3, pytest.param(5, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", ["plain", "once", "compressed"])
def test_no_row_is_wrong_or_lost_while_writers_die_and_memory_comes_and_goes(
    kind, seconds, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk, "_MOST_UNWRITTEN_BYTES", 64 << 10)
    stream, rng = Stream(kind, width=256), np.random.default_rng(0)
    spec = stream.spec(CAPACITY, writers=WRITERS, envs_per_writer=2)
    with contextlib.ExitStack() as stack:

        def start(lane):
            """Waits for its first rows, since `sample` raises when all the writers are dead."""
            before = replay._storage().lane(lane).end
            writer = stack.enter_context(running(add_for_ever, stream, lane))
            eventually(lambda: replay._storage().lane(lane).end > before)
            return writer

        def check(batch):
            for name, wanted in stream.rows(spec, batch.ids).items():
                assert np.array_equal(batch[name], wanted), name

        limit = stack.enter_context(vise())
        options = {"store": tmp_path, "guard": False, "cushion": 0}
        replay = stack.enter_context(shmbuf.allocate("run", {"replay": spec}, **options)).replay()
        writers = [start(lane) for lane in range(WRITERS)]
        eventually(lambda: len(replay) >= CAPACITY)
        end, from_disk = time.monotonic() + seconds, 0
        while time.monotonic() < end or not from_disk:
            limit.set(int(rng.choice([0, UNBOUNDED])))
            let_grow(replay)
            floors = np.array([lane.cache_floor for lane in replay._storage().lanes()])
            check(batch := replay.sample(512))
            from_disk += (batch.ids // WRITERS < floors[batch.ids % WRITERS]).sum()
            if rng.random() < 0.1:
                writers[lane := int(rng.integers(WRITERS))].kill()
                writers[lane].join()
                writers[lane] = start(lane)
        for writer in writers:
            writer.kill()
            writer.join()
        assert len(replay) >= CAPACITY
        for chunk in replay.export():
            check(chunk)
