import os
import signal
import time

import numpy as np
import pytest
from processes import eventually, finish, running

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, ReplaySpec

ROW = {"x": 1.0}


def paced(tolerance=20, keep=False, **options):
    pacing = Pacing(samples_per_insert=4, tolerance=tolerance)
    replay = ReplaySpec({"x": Field()}, 100, min_size=10, pacing=pacing, **options)
    return shmbuf.allocate(
        "run", {"replay": replay, "batches": BatchSpec("replay", 4, 2)}, keep=keep
    )


def times_until_held_back(call, message):
    for count in range(1000):
        try:
            call()
        except shmbuf.Timeout as error:
            assert message in str(error)
            return count


def test_whichever_side_runs_ahead_is_held_at_the_tolerance():
    with paced() as arena:
        replay = arena.replay()
        assert times_until_held_back(lambda: replay.add_one(ROW, timeout=0), "holds writers") == 15
        assert replay.added == 15
        assert times_until_held_back(lambda: replay.sample(8, timeout=0), "holds readers") == 5
        assert times_until_held_back(lambda: replay.add_one(ROW, timeout=0), "holds writers") == 10


def test_a_sample_too_large_for_the_tolerance_is_refused_and_not_waited_for():
    with paced() as arena, pytest.raises(shmbuf.SchemaError, match="would deadlock"):
        arena.replay().sample(37)


def add_rows(replay, count):
    for _ in range(count):
        replay.add_one(ROW, timeout=60)


def test_the_ratio_holds_through_the_double_buffer_and_ends_with_the_writers():
    with paced(writers=2) as arena:
        sampled = 0
        with (
            running(add_rows, arena.replay(), 500) as one,
            running(add_rows, arena.replay(), 500) as two,
        ):
            eventually(lambda: sum(bool(peer.writes) for peer in arena.peers()) == 2)
            with pytest.raises(shmbuf.Closed, match="have all left"):
                for step in arena.batches(timeout=60):
                    sampled += len(step.whole.ids)
                    owed = 4 * (arena.replay().added - 10) - sampled
                    assert -20 <= owed <= 20 + 4 + 16  # a second writer's row, and two slots
            finish(one), finish(two)
        assert abs(4 * 990 - sampled) <= 20


def sample_and_stay(replay):
    replay.sample(4, timeout=60)
    time.sleep(60)


@pytest.mark.parametrize(("keep", "error"), [(False, shmbuf.PeerDied), (True, shmbuf.Timeout)])
def test_a_held_writer_hears_that_the_learner_died_unless_the_arena_is_kept(keep, error):
    with paced(keep=keep) as arena:
        replay = arena.replay()
        add_rows(replay, 15)
        with running(sample_and_stay, replay):
            replay.add_one(ROW, timeout=60)
        with pytest.raises(error):
            replay.add_one(ROW, timeout=0.01)


def add_one_long_episode(replay):
    for t in range(50):
        replay.add_one({"terminated": t == 49}, timeout=60)


def test_pacing_lets_through_the_rows_that_a_starved_sampler_needs():
    spec = ReplaySpec(
        {"terminated": Field(dtype="bool")},
        100,
        episodes=Episodes(reward=None, truncated=None),
        pacing=Pacing(samples_per_insert=1, tolerance=2),
    )
    with (
        shmbuf.allocate(None, {"replay": spec}) as arena,
        running(add_one_long_episode, arena.replay()),
    ):
        (episode,) = arena.replay().sample_episodes(1, timeout=60)
        assert np.array_equal(episode.ids, np.arange(50))


def _paced_arena():
    pacing = shmbuf.Pacing(samples_per_insert=8, tolerance=512)
    spec = shmbuf.ReplaySpec({"x": shmbuf.Field()}, 1000, pacing=pacing)
    return shmbuf.allocate(None, {"replay": spec})


def _sample_for_ever(replay, rows):
    while True:
        replay.sample(rows)


def _trickle(replay):
    while True:
        replay.add({"x": np.zeros(2)})
        time.sleep(0.002)


@pytest.mark.parametrize(("theirs", "ours"), [(8, 500), (500, 8)])
def test_samplers_of_unequal_batches_are_all_served(theirs, ours):
    with (
        _paced_arena() as arena,
        running(_trickle, arena.replay()),
        running(_sample_for_ever, arena.replay(), theirs),
    ):
        eventually(lambda: arena.stats()["replay"].read >= 1000)
        for _ in range(4):
            assert len(arena.replay().sample(ours, timeout=20).ids) == ours


def test_a_stopped_sampler_loses_its_place():
    with _paced_arena() as arena:
        replay = arena.replay()
        replay.add({"x": np.zeros(1)})
        replay.sample(400)
        with running(_sample_for_ever, replay, 500) as waiter:
            eventually(lambda: arena.stats()["replay"].readers_waited)
            os.kill(waiter.pid, signal.SIGSTOP)
            assert len(replay.sample(100, timeout=20).ids) == 100
