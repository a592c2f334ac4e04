import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Field, Priority, ReplaySpec


@pytest.fixture
def arena():
    replay = ReplaySpec({"x": Field()}, 4, priority=Priority(alpha=1, epsilon=0))
    with shmbuf.allocate(None, {"replay": replay, "batches": BatchSpec("replay", 64, 2)}) as arena:
        arena.replay().add({"x": np.arange(4)}, priority=[1, 2, 4, 8])
        yield arena


def weights_by_row(batch):
    return dict(zip(batch["x"].tolist(), batch.weights.tolist(), strict=True))


def test_weights_undo_the_bias_and_the_largest_is_one(arena):
    batch = arena.replay(seed=0).sample(500, beta=1)
    assert weights_by_row(batch) == {0: 1, 1: 0.5, 2: 0.25, 3: 0.125}


def test_a_row_without_a_priority_gets_the_highest_so_far(arena):
    replay = arena.replay(seed=0)
    replay.update_priorities([1], [32])
    replay.add_one({"x": 4})
    assert weights_by_row(replay.sample(2000, beta=1)) == {1: 0.125, 2: 1, 3: 0.5, 4: 0.125}


def test_an_update_for_an_overwritten_row_is_dropped_and_counted(arena):
    replay = arena.replay(seed=0)
    replay.add_one({"x": 4}, priority=2)
    assert replay.update_priorities([0, 2], [1e9, 2]) == 1
    assert weights_by_row(replay.sample(500, beta=1)) == {1: 1, 2: 1, 3: 0.25, 4: 1}
    assert arena.stats()["replay"].late_updates == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_priority_is_refused_and_changes_nothing(arena, bad):
    replay, given = arena.replay(seed=0), np.array([100, bad], np.float32)
    with pytest.raises(shmbuf.SchemaError, match=r"must be finite.*row 1"):
        replay.update_priorities(np.array([0, 1]), given)
    with pytest.raises(shmbuf.SchemaError, match="must be finite"):
        replay.add({"x": [7, 8]}, priority=given)
    assert weights_by_row(replay.sample(500, beta=1)) == {0: 1, 1: 0.5, 2: 0.25, 3: 0.125}


def test_huge_priorities_and_a_column_of_td_errors_are_taken(arena):
    replay = arena.replay(seed=0)
    replay.update_priorities([0, 1], np.array([[1e300], [-3e38]]))
    assert weights_by_row(replay.sample(100)) == {0: 1, 1: 1}


def test_beta_can_be_annealed_through_the_double_buffer(arena):
    steps = arena.batches(seed=0)
    steps.beta = 0
    assert set(next(steps).whole.weights.tolist()) == {1}
    steps.beta = 1
    next(steps), next(steps)  # these may have been filled already
    for batch in next(steps):
        assert batch.weights.max() == 1
        assert np.allclose(batch.weights, 2.0 ** (batch["x"].min() - batch["x"]))


def test_one_peer_samples_at_a_time_and_the_next_finds_its_priorities(arena):
    with shmbuf.attach(arena.name) as first:
        first.replay().update_priorities([0, 1, 2], [0, 0, 0])
        with pytest.raises(shmbuf.ShmbufError, match="only one can"):
            arena.replay().sample(1)
    assert set(arena.replay().sample(100)["x"].tolist()) == {3}
