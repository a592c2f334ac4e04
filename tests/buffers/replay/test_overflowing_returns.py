"""Finite rewards whose n-step sum is not."""

import numpy as np
import pytest
from replay_kit import STEP_FIELDS, episodes, one_replay, steps

import shmbuf
from shmbuf import Field, Guard


def huge_rewards(dtype):
    return steps(
        np.arange(6), reward=np.array([1, 1, 0.9, 0.9, 0, 0]) * [1, 1, *[np.finfo(dtype).max] * 4]
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_under_quarantine_the_window_stops_short_of_the_overflow(dtype, tmp_path):
    fields, guard = {**STEP_FIELDS, "reward": Field(dtype=dtype)}, Guard(dump_dir=tmp_path)
    with one_replay(fields, 10, episodes=episodes(), guard=guard) as (arena, replay):
        replay.add(huge_rewards(dtype))
        batch = replay.sample(300, n_step=3, gamma=0.5)
        assert np.isfinite(batch["reward"]).all()
        assert set(zip(batch["obs"], batch["next_obs"], batch.discounts, strict=True)) == {
            *((0, 3, 0.125), (1, 4, 0.125), (2, 3, 0.5), (3, 6, 0.125), (4, 6, 0.25), (5, 6, 0.5))
        }
        assert [(e.field, e.step, e.value) for e in arena.guard_events()] == [("reward", 3, np.inf)]


def test_it_halts_a_run_that_asks_for_that(tmp_path):
    guard = Guard(mode="halt", dump_dir=tmp_path)
    with one_replay(STEP_FIELDS, 10, episodes=episodes(), guard=guard) as (_, replay):
        replay.add(huge_rewards("float32"))
        with pytest.raises(shmbuf.BadValue, match="inf in reward"):
            replay.sample(300, n_step=3)


def test_an_observing_guard_reports_it_and_changes_nothing(tmp_path):
    guard = Guard(mode="observe", dump_dir=tmp_path)
    with one_replay(STEP_FIELDS, 10, episodes=episodes(), guard=guard) as (arena, replay):
        replay.add(huge_rewards("float32"))
        assert np.isinf(replay.sample(300, n_step=3)["reward"]).any()
        assert len(arena.guard_events()) == 1
