"""Stored once, a row that nothing follows from keeps its next observation."""

import numpy as np
import pytest
from processes import eventually
from replay_kit import STEP_FIELDS, episodes, exported, one_replay, steps

import shmbuf
from shmbuf import Field, Guard, Priority

ONCE = episodes(store_once=True)


@pytest.mark.parametrize("priority", [None, Priority()])
@pytest.mark.parametrize("at_a_time", [1, 7, 600])
def test_a_normalised_stream_is_sampled_evenly(priority, at_a_time):
    t = np.arange(600.0)
    with one_replay(STEP_FIELDS, 1000, episodes=ONCE, priority=priority) as (_, replay):
        for part in np.split(t, range(at_a_time, 600, at_a_time)):
            replay.add(steps(part, part + 1.5, done=part % 30 == 29))
        batch = replay.sample(30_000)
        assert set(batch.ids) == set(range(600))
        assert np.array_equal(batch["next_obs"], batch["obs"] + 1.5)
        assert batch["done"].mean() == pytest.approx(1 / 30, abs=0.005)


def test_a_normaliser_splits_no_episode_and_a_reset_does():
    t = np.arange(60.0)
    with one_replay(STEP_FIELDS, 1000, episodes=ONCE) as (_, replay):
        replay.add(steps(t, t + 1.5, done=t % 20 == 19))
        replay.add(steps([100, 101, 102, 200, 201, 202], done=np.arange(6) == 5))
        found = {tuple(each["obs"][[0, -1]]) for each in replay.sample_episodes(3000)}
    assert found == {(0, 19), (20, 39), (40, 59), (200, 202)}


def test_short_interventions_lose_no_row_and_no_window_spans_them():
    with one_replay(STEP_FIELDS, 1000, episodes=ONCE) as (_, replay):
        for start in range(0, 300, 10):
            replay.add(steps(start + np.arange(1 + start % 20 // 10)))
        replay.break_episodes()
        batch = replay.sample(3000, n_step=3, gamma=1)
    assert len(set(batch.ids)) == 45
    assert np.array_equal(batch["next_obs"], batch["obs"] + batch["reward"])
    assert set(batch["reward"]) == {1, 2}


def test_a_writer_that_leaves_in_order_loses_no_row():
    with one_replay(STEP_FIELDS, 100, episodes=ONCE) as (arena, replay):
        with shmbuf.attach(arena.name) as actor:
            actor.replay().add(steps([1, 2, 3]))
            assert exported(replay, "next_obs") == [2, 3]
        assert exported(replay, "next_obs") == [2, 3, 4]


@pytest.mark.parametrize("stack", [None, {"obs": 3}])
@pytest.mark.parametrize(
    ("obs", "next_obs", "bad"),
    [(Field(check=False), Field(), np.inf), (Field(bound=1e9), Field(bound=99), 1e6)],
)
@pytest.mark.usefixtures("no_guard_process")
def test_a_next_observation_passes_its_own_checks_by_every_route(
    obs, next_obs, bad, stack, tmp_path
):
    x = np.where(np.arange(21) == 9, bad, np.arange(21))
    fields, guard = {**STEP_FIELDS, "obs": obs, "next_obs": next_obs}, Guard(dump_dir=tmp_path)
    options = {"episodes": episodes(store_once=True, stack=stack), "guard": guard}
    with one_replay(fields, 100, **options) as (arena, replay):
        replay.add(steps(x[:-1], x[1:], done=np.arange(20) % 5 == 4))
        batches = [
            replay.sample(300, n_step=3),
            replay.sample_sequences(300, 3, burn_in=3),
            replay.get(np.arange(20)),
            *replay.sample_episodes(100),
            *replay.export(),
        ]
        assert all(batch["next_obs"].max() < 99 for batch in batches)
        assert "next_obs" in {event.field for event in arena.guard_events()}


@pytest.mark.parametrize("then", ["a step", "an invalid step", "a break"])
def test_a_nan_in_only_a_next_observation_halts_the_run(then, tmp_path):
    guard = Guard(mode="halt", dump_dir=tmp_path)
    with one_replay(STEP_FIELDS, 100, episodes=ONCE, guard=guard) as (arena, replay):
        replay.add(steps([0, 1], [1, np.nan]))
        eventually(lambda: arena.stats()["replay"].guard_lag == 0)
        if then == "a break":
            replay.break_episodes()
        else:
            replay.add(steps([2]), valid=then == "a step")
        (event,) = eventually(arena.guard_events)
        assert (event.field, event.step) == ("next_obs", 1)
        with pytest.raises(shmbuf.BadValue):
            replay.sample(1)


@pytest.mark.parametrize("options", [{"pooled": True}, {"priority": shmbuf.Priority(samplers=2)}])
def test_a_break_that_was_half_made_restores_as_it_was(tmp_path, options):
    way = episodes(store_once=True)
    with one_replay(STEP_FIELDS, 30, envs_per_writer=3, episodes=way, **options) as (arena, replay):
        replay.add(steps([10, 20, 30]))
        # As a writer leaves it that is killed after the first env's final.
        replay._state().writer(None).native.cut(np.array([True, False, False]))
        arena.save(tmp_path / "run")
    with shmbuf.restore(None, tmp_path / "run") as arena:
        assert arena.replay().added == len(arena.replay()) == 3
        assert exported(arena.replay(), "next_obs") == [11]
