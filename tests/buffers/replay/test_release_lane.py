"""`release_lane` lets short tasks share as many lanes as run at once."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
from processes import run_to_end, running
from replay_kit import STEP_FIELDS, episodes, exported, one_replay, steps

import shmbuf

_handles = []


def task(name, number, turns):
    """The worker keeps its handle, as one with a cached connection does."""
    _handles.append(replay := shmbuf.attach(name).replay())
    with turns:
        replay.add(steps([10 * number, 10 * number + 1]))
        replay.release_lane()


@pytest.mark.parametrize("pooled", [False, True])
def test_more_workers_than_lanes_take_turns(pooled):
    options = {"pooled": pooled, "episodes": episodes(store_once=True)}
    context = multiprocessing.get_context("fork")
    with one_replay(STEP_FIELDS, 1000, **options) as (arena, replay):
        with context.Manager() as manager, context.Pool(3) as pool:
            turns = manager.Lock()
            pool.starmap(task, [(arena.name, number, turns) for number in range(12)], 1)
        # The pool has ended its workers by SIGTERM, which is no writer's death.
        batch = replay.sample(500, n_step=5, timeout=5)
        assert len(set(batch["obs"])) == 24
        assert (batch["next_obs"] == batch["obs"] // 10 * 10 + 2).all()


def add_one_step(name):
    shmbuf.attach(name).replay().add(steps([7]))


def test_every_handle_of_the_lane_claims_one_again():
    with one_replay(STEP_FIELDS, 100, pooled=True) as (arena, first):
        second = arena.replay()
        first.release_lane()  # of nothing
        for handle in (first, second, first, second):
            handle.add(steps([1]))
        first.release_lane()
        first.release_lane()
        assert not arena.stats()["replay"].lanes[0].has_writer
        with shmbuf.attach(arena.name) as other:
            other.replay().add(steps([2]))
            with pytest.raises(shmbuf.NoFreeLane, match="release_lane"):
                second.add(steps([3]))
        second.add(steps([4]))
        assert exported(first, "obs") == [1, 1, 1, 1, 2, 4]


def test_it_frees_only_its_own_lane():
    with one_replay(STEP_FIELDS, 100, writers=2, pooled=True) as (arena, _):
        handles = [arena.replay(lane=lane) for lane in range(2)]
        for handle in handles:
            handle.add(steps([1]))
        handles[1].release_lane()
        assert [lane.has_writer for lane in arena.stats()["replay"].lanes] == [True, False]
        run_to_end(add_one_step, arena.name)


def release_and_wait(name):
    replay = shmbuf.attach(name).replay()
    replay.add(steps([1]))
    replay.release_lane()
    signal.raise_signal(signal.SIGSTOP)


def test_a_sampler_waits_between_tasks_while_a_worker_lives():
    with one_replay(STEP_FIELDS, 100, min_size=2, pooled=True) as (arena, replay):
        with running(release_and_wait, arena.name) as worker:
            os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
            with pytest.raises(shmbuf.Timeout) as caught:
                replay.sample(1, timeout=0)
            assert "left" not in str(caught.value)
        with pytest.raises(shmbuf.Closed):
            replay.sample(1)


def test_another_thread_may_release_at_any_moment():
    with one_replay(STEP_FIELDS, 10**6, pooled=True) as (_, replay):
        rows = steps(np.arange(20_000))
        adder = threading.Thread(target=lambda: [replay.add(rows) for _ in range(50)])
        adder.start()
        while adder.is_alive():
            replay.release_lane()
        assert exported(replay, "obs") == list(range(20_000)) * 50
