"""What a dead writer or an earlier run has left never passes for the present run's rows."""

import numpy as np
from cache_kit import Stream
from store_kit import opened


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
