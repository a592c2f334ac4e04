"""No silent loss: a counter says how much, and the logger says once why."""

import numpy as np
import pytest
from replay_kit import STEP_FIELDS, episodes, one_replay, steps

import shmbuf
from shmbuf import Field, ReplaySpec, RingSpec

X = {"x": Field()}


def told(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "shmbuf"]


def test_equal_writers_hear_nothing(caplog):
    with one_replay(
        STEP_FIELDS, 4000, writers=4, pooled=False, episodes=episodes(store_once=True)
    ) as (arena, _):
        lanes = [arena.replay(lane=lane) for lane in range(4)]
        for t in np.split(np.arange(5000), 50):
            for lane in lanes:
                lane.add(steps(t, done=t % 100 == 99), valid=t % 100 != 0)
        stats = arena.stats()["replay"]
        assert (stats.evicted_early, stats.breaks) == (0, 0)
        assert stats.lanes == 4 * (
            shmbuf.LaneStats(capacity=1000, held=990, written=4950, has_writer=True),
        )
    assert told(caplog) == []


def test_the_stock_layout_takes_a_mean_length():
    specs = shmbuf.offpolicy(4, 100, 3, 1, 0, 8, 1, store_once=True, mean_length=7)
    assert specs["replay"].episodes.mean_length == 7


def test_a_running_normaliser_is_told(caplog):
    with one_replay(STEP_FIELDS, 1000, episodes=episodes(store_once=True)) as (arena, replay):
        replay.add(steps(np.arange(500), np.arange(500) + 0.5))
        assert arena.stats()["replay"].breaks == 499
    (message,) = told(caplog)
    assert "normaliser" in message and "check_continuity off" in message


def test_invalid_rows_that_put_min_size_out_of_reach_are_named(caplog):
    with one_replay(X, 100, min_size=80) as (arena, replay):
        replay.add({"x": np.zeros(200)}, valid=np.arange(200) % 2 == 0)
        with pytest.raises(shmbuf.Timeout, match="50 invalid rows take up room"):
            replay.sample(1, timeout=0)
        assert arena.stats()["replay"].unsampleable == 50
    assert "cannot sample 50 of its 100 rows" in told(caplog)[0]


def test_handles_that_share_one_env_keep_its_windows(caplog):
    with one_replay(STEP_FIELDS, 1000, episodes=episodes()) as (arena, replay):
        for t in range(0, 30, 3):
            replay.add(steps([t]))
            arena.replay().add(steps([t + 1]))
            arena.replay().add(steps([t + 2]))
        assert replay.sample(500, n_step=3, gamma=1)["reward"].mean() > 2.8
    assert told(caplog) == []


def test_a_reader_that_min_version_starves_is_told(caplog):
    with shmbuf.allocate(None, {"ring": RingSpec(X, slots=2)}) as arena:
        ring = arena.ring()
        for count in range(1, 9):
            with ring.write(version=3):
                pass
            with pytest.raises(shmbuf.Timeout, match=f"{count} of its {count} .* stale.*version 3"):
                ring.read(min_version=5, timeout=0)
    assert "min_version" in told(caplog)[0]


@pytest.mark.parametrize("envs", [4, 1, 3])
def test_exported_chunks_keep_their_envs_apart(envs, caplog):
    t = np.arange(400)
    obs = t // 4 + 1000 * (t % 4)
    specs = {
        key: ReplaySpec(STEP_FIELDS, 1200, envs_per_writer=count, episodes=episodes())
        for key, count in (("from", 4), ("to", envs))
    }
    with shmbuf.allocate(None, specs) as arena:
        source, copy = arena.replay("from"), arena.replay("to", seed=0)
        source.add(steps(obs), valid=t % 41 != 7)
        for chunk in source.export():
            copy.add(chunk)
        copy.add(steps(np.full(envs, -1), done=True))
        batch = copy.sample(5000, n_step=3, gamma=1)
        assert len(copy) == 390 + envs
    assert np.array_equal(batch["next_obs"], batch["obs"] + batch["reward"])
    assert batch["reward"].mean() > 2.7 and told(caplog) == []


def test_chunks_are_whole_steps():
    with one_replay(STEP_FIELDS, 40, envs_per_writer=4, episodes=episodes()) as (_, replay):
        replay.add(steps(np.arange(20)))
        assert [len(chunk["obs"]) for chunk in replay.export(chunk_rows=9)] == [8, 8, 4]
