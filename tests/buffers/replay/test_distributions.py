"""Sampling has the distribution that it should. The seeds are fixed, so no test is flaky."""

import numpy as np
import pytest
from replay_kit import one_replay

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec

X = {"x": Field(dtype="int64")}


def assert_distributed(draws, masses):
    """A chi-squared test, within five standard deviations either way."""
    expected = np.asarray(masses, float) / np.sum(masses) * len(draws)
    counts, possible = np.bincount(draws, minlength=len(expected)), expected > 0
    assert not counts[~possible].any()
    statistic = ((counts - expected)[possible] ** 2 / expected[possible]).sum()
    freedom = possible.sum() - 1
    assert abs(statistic - freedom) < 5 * np.sqrt(2 * freedom)


def draws(replay, calls=100, count=2000):
    return np.concatenate([replay.sample(count)["x"] for _ in range(calls)])


def test_the_test_notices_a_tilt_of_a_few_percent():
    tilt = np.linspace(0.93, 1.07, 300)
    tilted = np.random.default_rng(0).choice(300, 200_000, p=tilt / tilt.sum())
    with pytest.raises(AssertionError):
        assert_distributed(tilted, np.ones(300))


@pytest.mark.parametrize("pooled", [True, False])
def test_rows_are_uniform_whatever_the_lanes_fill(pooled):
    with shmbuf.allocate(None, {"replay": ReplaySpec(X, 1000, writers=5, pooled=pooled)}) as arena:
        for lane, rows in {0: range(3), 1: range(3, 100), 4: range(100, 350)}.items():
            arena.replay(lane=lane).add({"x": np.array(rows)}, valid=np.array(rows) % 7 > 0)
        x = np.arange(350)
        held = (x % 7 > 0) & (pooled | (x < 100) | (x >= 150))
        assert_distributed(draws(arena.replay(seed=1)), held)
        assert_distributed(draws(arena.replay(seed=2), 20_000, 1), held)


def test_rows_are_uniform_when_few_are_valid():
    with shmbuf.allocate(None, {"replay": ReplaySpec(X, 20_000)}) as arena:
        valid = np.arange(20_000) % 100 == 0
        arena.replay().add({"x": np.arange(20_000)}, valid=valid)
        assert_distributed(draws(arena.replay(seed=3), 30), valid)


@pytest.mark.parametrize("rows", [16, 300, 4100])
def test_rows_are_drawn_in_proportion_to_their_priorities(rows):
    random = np.random.default_rng(rows)
    spec = ReplaySpec(X, rows, writers=2, priority=Priority(alpha=0.7, epsilon=0))
    with shmbuf.allocate(None, {"replay": spec, "batches": BatchSpec("replay", 1000, 4)}) as arena:
        priorities = random.uniform(0.5, 20, rows) * (np.arange(rows) % 9 > 0)
        for lane in range(2):
            arena.replay(lane=lane).add(
                {"x": np.arange(rows)[lane::2]}, priority=priorities[lane::2]
            )
        replay = arena.replay(seed=4)
        assert_distributed(draws(replay), priorities**0.7)
        priorities[::3] = random.uniform(0.5, 50, len(priorities[::3]))
        assert replay.update_priorities(np.arange(rows)[::3], -priorities[::3]) == 0
        assert_distributed(draws(replay), priorities**0.7)
        steps = arena.batches(seed=5)
        packed = [next(steps).whole["x"].copy() for _ in range(50)]
        assert_distributed(np.concatenate(packed), priorities**0.7)


def test_episodes_are_equally_likely_whatever_their_length():
    episodes = Episodes(reward=None, truncated=None)
    spec = ReplaySpec(X | {"terminated": Field(dtype="bool")}, 2000, episodes=episodes)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        replay = arena.replay(seed=6)
        for number, length in enumerate(range(1, 40)):
            replay.add(
                {"x": np.full(length, number), "terminated": np.arange(length) == length - 1}
            )
        firsts = [episode["x"][0] for episode in replay.sample_episodes(100_000)]
        assert_distributed(np.array(firsts), np.ones(39))


def test_priorities_tell_neighbours_apart_in_a_tree_beyond_a_floats_precision():
    """The first row outweighs 2 ** 25 of the others, as that many rows would."""
    with one_replay({"x": Field()}, 1 << 20, priority=Priority(alpha=1, epsilon=0)) as (_, replay):
        priority = np.ones(1 << 20)
        priority[0] = 1 << 25
        replay.add({"x": np.zeros(1 << 20)}, priority=priority)
        ids = replay.sample(1_000_000).ids
    ids = ids[ids > 0]
    assert len(ids) == pytest.approx(1_000_000 / 33, rel=0.03)
    assert np.bincount(ids % 4) / len(ids) == pytest.approx([0.25] * 4, abs=0.012)


@pytest.mark.parametrize("way", ["added", "added in a later lane", "updated"])
def test_the_highest_priority_so_far_may_be_small(way):
    with one_replay({"x": Field()}, 100, writers=2, priority=Priority(alpha=1)) as (arena, replay):
        first = arena.replay(lane=int(way == "added in a later lane"))
        first.add({"x": np.zeros(9)}, priority=None if way == "updated" else 0.01)
        if way == "updated":
            replay.update_priorities(np.arange(0, 18, 2), np.full(9, 0.01))
        arena.replay(lane=0).add({"x": np.ones(1)})
        assert replay.sample(20_000)["x"].mean() == pytest.approx(0.1, abs=0.01)


def test_seeds_that_differ_in_any_one_bit_draw_differently():
    specs = {"replay": shmbuf.ReplaySpec({"x": Field()}, 1000)}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add({"x": np.zeros(1000)})
        seeds = [0, *(1 << bit for bit in range(128))]
        assert len({arena.replay(seed=seed).sample(8).ids.tobytes() for seed in seeds}) == 129
