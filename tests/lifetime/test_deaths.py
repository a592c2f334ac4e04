"""No silent death: each side hears how the other ended, and can go on."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from lifetime_kit import (
    FIELDS,
    PATIENCE,
    SPECS,
    held,
    holding,
    kill,
    killed_after,
    put,
    python,
    rows,
    take,
)
from processes import eventually, run_to_end, running

import shmbuf


@pytest.fixture
def arena():
    with shmbuf.allocate("run", {**SPECS, "batches": shmbuf.BatchSpec("replay", 4)}) as arena:
        yield arena


@contextlib.contextmanager
def blocked(call, has_waited):
    """Yields a function that returns the result of a call that is waiting by now."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call)
        eventually(has_waited)
        assert not future.done()
        yield future.result


def test_a_blocked_learner_hears_that_the_last_collector_was_killed_and_can_go_on(arena):
    ring = arena.ring()
    with holding(lambda: put(ring, 1)) as first, holding(lambda: put(ring, 2)) as last:
        kill(first)
        assert [take(ring), take(ring)] == [1, 2]
        with pytest.raises(shmbuf.Timeout):
            take(ring, timeout=0.01)
        waited = arena.stats()["ring"].readers_waited
        with blocked(
            lambda: take(ring), lambda: arena.stats()["ring"].readers_waited > waited
        ) as result:
            kill(last)
            with pytest.raises(shmbuf.PeerDied, match="writers of 'ring'"):
                result()
    with running(put, ring, 3):
        assert take(ring) == 3


def fail_in_with_block(ring):
    with contextlib.suppress(RuntimeError), shmbuf.attach("run") as own:
        put(own.ring(), 1)
        raise RuntimeError


def fail_uncaught(ring):
    put(ring, 1)
    raise RuntimeError("expected by the test")


def be_interrupted(ring):
    with contextlib.suppress(KeyboardInterrupt), shmbuf.attach("run") as own:
        put(own.ring(), 1)
        raise KeyboardInterrupt


def be_signalled(number):
    return lambda ring: (put(ring, 1), signal.raise_signal(number))


@pytest.mark.parametrize(
    ("collect", "news"),
    [
        (lambda ring: put(ring, 1), shmbuf.Closed),
        (be_interrupted, shmbuf.Closed),
        (fail_in_with_block, shmbuf.PeerDied),
        (fail_uncaught, shmbuf.PeerDied),
        (be_signalled(signal.SIGTERM), shmbuf.PeerDied),
        (be_signalled(signal.SIGKILL), shmbuf.PeerDied),
    ],
    ids=["returns", "ctrl-c", "fails-in-with", "fails-uncaught", "sigterm", "sigkill"],
)
def test_a_learner_drains_the_ring_and_then_learns_how_its_collector_ended(arena, collect, news):
    with running(collect, arena.ring()) as collector:
        collector.join()
    assert take(arena.ring()) == 1
    with pytest.raises(news):
        take(arena.ring())


def attach_and_fail():
    arena = shmbuf.attach("run")
    fail_uncaught(arena.ring())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_that_fails_with_its_arena_in_a_local_counts_as_dead(arena, method):
    with running(attach_and_fail, method=method) as collector:
        collector.join()
    assert take(arena.ring()) == 1
    with pytest.raises(shmbuf.PeerDied):
        take(arena.ring())


def test_a_script_that_fails_without_a_with_block_counts_as_dead(arena):
    python("from lifetime_kit import *; ring = shmbuf.attach('run').ring(); put(ring, 1); 1 / 0")
    assert take(arena.ring()) == 1
    with pytest.raises(shmbuf.PeerDied):
        take(arena.ring())


def test_blocked_writers_hear_that_the_learner_died_holding_a_slot(arena):
    ring = arena.ring()
    put(ring, 1)
    put(ring, 2)

    def write_on():
        put(ring, 3)  # into the dead learner's slot
        put(ring, 4)

    with (
        holding(ring.read) as learner,
        blocked(write_on, lambda: arena.stats()["ring"].writers_waited) as result,
    ):
        kill(learner)
        with pytest.raises(shmbuf.PeerDied, match="readers of 'ring'"):
            result()
    assert take(ring) == 2


def test_a_sampler_hears_once_that_the_last_writer_died(arena):
    replay = arena.replay()
    with holding(lambda: replay.add(rows(1))):
        replay.sample(1)
    with pytest.raises(shmbuf.PeerDied):
        eventually(lambda: replay.sample(1) is None)
    time.sleep(0.15)
    assert replay.sample(1)["x"].tolist() == [[1] * 4]


def test_the_double_buffer_tells_of_it_too_and_goes_on(arena):
    batches = arena.batches(timeout=PATIENCE)
    with holding(lambda: arena.replay().add(rows(1))):
        next(batches)
    with pytest.raises(shmbuf.PeerDied):
        eventually(lambda: next(batches) is None)
    assert next(batches)[0]["x"].tolist() == [[1] * 4] * 4


def test_a_peer_that_only_looked_is_not_mourned(arena):
    killed_after(arena.stats)
    for wait in (arena.ring().read, arena.weights().read):
        with pytest.raises(shmbuf.Timeout):
            wait(timeout=0.01)


def test_a_reader_of_weights_hears_that_the_publisher_died(arena):
    killed_after(lambda: arena.weights().publish({"x": [1] * 4}))
    assert arena.weights().read(timeout=0)[0] == 1
    with pytest.raises(shmbuf.PeerDied):
        arena.weights().read(newer_than=1, timeout=PATIENCE)


def test_a_writer_hears_that_the_owner_was_killed():
    with holding(lambda: shmbuf.allocate("run", SPECS)):
        replay = shmbuf.attach("run").replay()
        replay.add(rows(1))
    with pytest.raises(shmbuf.PeerDied, match="keep=True"):
        eventually(lambda: replay.add(rows(1)))


def test_a_writer_hears_at_once_that_the_owner_closed():
    with shmbuf.allocate("run", SPECS):
        replay = shmbuf.attach("run").replay()
        replay.add(rows(1))
    with pytest.raises(shmbuf.Closed, match="owner"):
        replay.add(rows(2))
    assert held(replay) == [1]


@pytest.mark.parametrize(
    "wait",
    [
        lambda arena: arena.ring().read(),
        lambda arena: [put(arena.ring(), n, timeout=None) for n in range(3)],
        lambda arena: arena.replay().sample(1),
        lambda arena: next(arena.batches()),
        lambda arena: arena.weights().read(),
        lambda arena: shmbuf.attach("absent", timeout=None),
    ],
    ids=["read", "write", "sample", "batches", "weights", "attach"],
)
def test_every_wait_takes_ctrl_c(arena, wait):
    def child():
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        arena.stats()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            wait(arena)

    run_to_end(child)


def test_a_starved_sampler_says_what_it_lacks_and_a_restored_one_does_not_wait(tmp_path):
    with shmbuf.allocate("run", {"replay": shmbuf.ReplaySpec(FIELDS, 8, min_size=3)}) as arena:
        replay = arena.replay()
        replay.add(rows(1, 2))
        with pytest.raises(TimeoutError, match="holds 2 valid rows, and min_size is 3"):
            replay.sample(1, timeout=0.01)
        replay.add(rows(3))
        arena.save(tmp_path / "snapshot")
    with shmbuf.restore("run", tmp_path / "snapshot") as arena:
        assert set(arena.replay().sample(200, timeout=0)["x"][:, 0]) == {1, 2, 3}
