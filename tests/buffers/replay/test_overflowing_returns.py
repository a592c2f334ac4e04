"""Finite rewards whose n-step sum is not."""

import numpy as np
import pytest
from replay_kit import STEP_FIELDS, episodes, one_replay, steps

import shmbuf
from shmbuf import Field, Guard
from shmbuf.guard.scanner import Scanner

pytestmark = pytest.mark.usefixtures("no_guard_process")


@pytest.fixture(params=["guard ahead", "reader ahead"])
def add_huge_rewards(request):
    def add(arena, dtype="float32"):
        huge = 0.9 * float(np.finfo(dtype).max)
        arena.replay().add(steps(np.arange(6), reward=np.array([1, 1, huge, huge, 0, 0])))
        if request.param == "guard ahead":
            Scanner(arena._ref.session()).scan_round()

    return add


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_under_quarantine_the_window_stops_short_of_the_overflow(dtype, tmp_path, add_huge_rewards):
    fields, guard = {**STEP_FIELDS, "reward": Field(dtype=dtype)}, Guard(dump_dir=tmp_path)
    with one_replay(fields, 10, episodes=episodes(), guard=guard) as (arena, replay):
        add_huge_rewards(arena, dtype)
        batch = replay.sample(300, n_step=3, gamma=0.5)
        assert np.isfinite(batch["reward"]).all()
        assert set(zip(batch["obs"], batch["next_obs"], batch.discounts, strict=True)) == {
            *((0, 3, 0.125), (1, 4, 0.125), (2, 3, 0.5), (3, 6, 0.125), (4, 6, 0.25), (5, 6, 0.5))
        }
        assert [(e.field, e.step, e.value) for e in arena.guard_events()] == [("reward", 3, np.inf)]


def test_it_halts_a_run_that_asks_for_that(tmp_path, add_huge_rewards):
    guard = Guard(mode="halt", dump_dir=tmp_path)
    with one_replay(STEP_FIELDS, 10, episodes=episodes(), guard=guard) as (arena, replay):
        add_huge_rewards(arena)
        with pytest.raises(shmbuf.BadValue, match="inf in reward"):
            replay.sample(300, n_step=3)


def test_an_observing_guard_reports_it_and_changes_nothing(tmp_path, add_huge_rewards):
    guard = Guard(mode="observe", dump_dir=tmp_path)
    with one_replay(STEP_FIELDS, 10, episodes=episodes(), guard=guard) as (arena, replay):
        add_huge_rewards(arena)
        assert np.isinf(replay.sample(300, n_step=3)["reward"]).any()
        assert len(arena.guard_events()) == 1
