"""What a dead writer or an earlier run has left never passes for the present run's rows."""

import numpy as np
import pytest
from cache_kit import Stream
from store_kit import PLAIN, opened, rows

import shmbuf


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("added", [0, 10], ids=["cut off", "overwritten"])
def test_a_peer_that_outlives_its_owner_never_reads_the_next_runs_rows(tmp_path, keep, added):
    with opened(PLAIN, tmp_path, keep=keep) as arena:
        arena.replay().add(rows(0, 10))
        number = arena.checkpoint()
        arena.replay().add(rows(10, 20))
        arena.checkpoint()
        arena.replay()._storage().native.evict_below(0, 20)
        peer = shmbuf.attach("run")
    with peer:
        assert peer.replay().get([15])["reward"] == 15
        with shmbuf.allocate("next", PLAIN, store=tmp_path, resume=number) as arena:
            arena.replay().add(rows(100, 100 + added))
        for read in (lambda replay: replay.get([15]), lambda replay: replay.sample(50)):
            with pytest.raises(shmbuf.Closed, match="resumed by another run"):
                read(peer.replay())
    if keep:
        shmbuf.unlink("run")


def test_next_values_that_a_dead_writer_never_committed_are_not_resumed(tmp_path):
    stream = Stream("once", episode=100)
    specs = {"replay": stream.spec(100)}
    with opened(specs, tmp_path) as arena:
        replay = arena.replay()
        for _ in range(2):
            stream.add(replay, 0, 1)
        # As a writer leaves them when it is killed at the crash point "append.written".
        pending = replay._storage().region("pending", "uint64").reshape(2, -1)
        pending[1], pending[1, 0] = 0xBAD, 3
        replay.release_lane()
        stream.add(replay, 0, 1)
        replay.release_lane()
    with opened(specs, tmp_path, "latest") as arena:
        wanted = stream.rows(specs["replay"], np.arange(3))["next_obs"]
        assert np.array_equal(arena.replay().get(np.arange(3))["next_obs"], wanted)
