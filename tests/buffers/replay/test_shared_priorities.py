"""`Priority(samplers=n)`: one set of priorities for several peers."""

import contextlib
import os
import signal

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, let_grow, look, vise
from processes import eventually, running
from replay_kit import STEP_FIELDS, assert_near, one_replay, steps

import shmbuf
from shmbuf import Priority, ReplaySpec

KINDS = {"fixed": {}, "pooled": {"pooled": True}, "elastic": {"min_capacity": 10}}


def shared(samplers=2):
    return Priority(alpha=1, epsilon=0, samplers=samplers)


@contextlib.contextmanager
def ranks(capacity, samplers=2, **options):
    with contextlib.ExitStack() as stack:
        made = one_replay(STEP_FIELDS, capacity, priority=shared(samplers), **options)
        arena, first = stack.enter_context(made)
        others = [stack.enter_context(shmbuf.attach(arena.name)) for _ in range(samplers - 1)]
        yield arena, first, *(other.replay(seed=1) for other in others)


def priorities_seen(replay, count=20_000):
    """By id, as multiples of the least."""
    batch = replay.sample(count, beta=1, timeout=30)
    return dict(zip(batch.ids.tolist(), np.round(1 / batch.weights, 2).tolist(), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_every_rank_draws_by_what_any_has_set(kind):
    with ranks(60, 3, **KINDS[kind]) as (_, *handles):
        handles[0].add(steps(range(60)))
        wanted, rng = np.ones(60), np.random.default_rng(0)
        for turn in range(6):
            ids = rng.permutation(60)[:20]
            wanted[ids] = rng.uniform(0.5, 5, 20)
            assert handles[turn % 3].update_priorities(ids, wanted[ids]) == 0
            for handle in handles:
                assert_near(np.bincount(handle.sample(10_000).ids), wanted)


def test_a_row_without_a_priority_gets_the_same_one_on_every_rank():
    with ranks(10) as (_, first, second):
        first.add(steps([0, 1]), priority=[1.0, 2.0])
        first.add(steps([2]))
        first.update_priorities([0], [8.0])
        first.update_priorities([0], [1.0])
        assert priorities_seen(second) == priorities_seen(first) == {0: 1, 1: 2, 2: 2}


def test_a_rank_that_the_log_has_lapped_misses_nothing():
    with ranks(8) as (_, first, second):
        first.add(steps(range(8)))
        second.sample(1)
        first.update_priorities([3], [5.0])
        first.update_priorities(np.zeros(5000, int), np.ones(5000))
        assert priorities_seen(second) == dict.fromkeys(range(8), 1) | {3: 5}


def test_a_late_update_leaves_the_successor_alone_on_every_rank():
    with ranks(4) as (_, first, second):
        first.add(steps(range(4)))
        first.update_priorities(range(4), [9.0] * 4)
        first.add(steps(range(4)), priority=[1.0, 2.0, 3.0, 4.0])
        assert second.update_priorities([0, 7], [50.0, 6.0]) == 1
        assert priorities_seen(first) == priorities_seen(second) == {4: 1, 5: 2, 6: 3, 7: 6}


def test_a_stopped_rank_blocks_nobody_and_a_dead_ones_seat_is_free():
    def rank():
        while True:
            replay.update_priorities(replay.sample(64).ids, np.full(64, 2.0, np.float32))

    with one_replay(STEP_FIELDS, 16, priority=shared()) as (arena, replay):
        replay.add(steps(range(16)), priority=np.ones(16))
        with running(rank) as process, shmbuf.attach(arena.name) as third:
            eventually(lambda: arena.stats()["replay"].read > 1000)
            os.kill(process.pid, signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            replay.update_priorities(range(16), 1 + np.arange(16))
            assert priorities_seen(replay) == {i: i + 1 for i in range(16)}
            with pytest.raises(shmbuf.ShmbufError, match=r"2 other live.*samplers=3"):
                third.replay().sample(1)
            process.kill()
            process.join()
            assert priorities_seen(third.replay()) == priorities_seen(replay)


@pytest.mark.parametrize(("saved", "restored"), [(2, 2), (2, 1), (1, 3)])
def test_a_snapshot_keeps_every_ranks_updates(tmp_path, saved, restored):
    with ranks(6, saved) as (arena, *handles):
        handles[0].add(steps(range(9)), priority=np.full(9, 2.0))
        handles[0].update_priorities([4], [1.0])
        handles[-1].update_priorities([8], [7.0])
        arena.save(tmp_path / "run")
    specs = {"replay": ReplaySpec(STEP_FIELDS, 6, priority=shared(restored))}
    with shmbuf.restore(None, tmp_path / "run", specs=specs) as arena:
        assert priorities_seen(arena.replay()) == dict.fromkeys(range(3, 9), 2) | {4: 1, 8: 7}


def test_every_rank_follows_a_buffer_that_shrinks_and_grows(tmp_path):
    with vise(tmp_path, stepped=True) as limit, ranks(200_000, min_capacity=100) as peers:
        arena, *handles = peers
        for _ in range(2):
            limit.set(UNBOUNDED)
            let_grow(handles[0])
            handles[0].add(steps(np.zeros(200_000)), priority=1.0)
            for handle in handles:
                handle.sample(1)
            grown = arena.stats()["replay"].reserved_bytes
            limit.set(1)
            look(arena)
            assert arena.stats()["replay"].reserved_bytes < grown / 2
            on_mount = os.stat(arena._ref.address.path).st_blocks
            newest = handles[0].last_ids[-1]
            handles[1].update_priorities([newest], [1e9])
            for handle in handles:
                assert (handle.sample(100).ids == newest).mean() > 0.9
            assert os.stat(arena._ref.address.path).st_blocks == on_mount  # no hole was touched


@pytest.mark.parametrize("samplers", [1, 2])
def test_rows_from_before_any_priority_do_not_raise_a_restored_highest(tmp_path, samplers):
    with ranks(8, samplers, pooled=True) as (arena, replay, *_):
        replay.add(steps([0]))
        replay.sample(1)
        replay.add(steps([1]), priority=0.25)
        replay.sample(1)
        arena.save(tmp_path / "run")
    with shmbuf.restore(None, tmp_path / "run") as arena:
        arena.save(tmp_path / "run")
    with shmbuf.restore(None, tmp_path / "run") as arena:
        arena.replay().add(steps([2]))
        assert priorities_seen(arena.replay()) == {0: 4, 1: 1, 2: 1}
