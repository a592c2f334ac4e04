"""One handle in several threads, closing under their feet, and forking at bad moments."""

import contextlib
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from lifetime_kit import FIELDS, PATIENCE, SPECS, held, holding, put, rows, take
from processes import eventually, run_to_end

import shmbuf

# Wide enough that every copy lets go of the GIL.
WIDE = {"x": shmbuf.Field((1 << 14,), dtype="int64")}
WIDE_SPECS = {
    "replay": shmbuf.ReplaySpec(WIDE, 16),
    "batches": shmbuf.BatchSpec("replay", 2),
    "ring": shmbuf.RingSpec(WIDE, slots=3),
    "policy": shmbuf.WeightsSpec(WIDE),
}


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_threads(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


def assert_whole(x):
    assert (x == x[..., :1]).all()


def calls_on_everything(arena):
    replay, ring, weights = arena.replay(), arena.ring(), arena.weights()
    batches, numbers = arena.batches("batches", timeout=PATIENCE, copy=True), itertools.count()

    def wide():
        return {"x": np.full(1 << 14, next(numbers))}

    return [
        lambda: replay.add_one(wide()),
        lambda: assert_whole(replay.sample(2, timeout=PATIENCE)["x"]),
        lambda: assert_whole(next(batches).whole["x"]),
        lambda: put(ring, next(numbers)),
        lambda: take(ring),
        lambda: weights.publish(wide(), timeout=PATIENCE),
        lambda: assert_whole(weights.read(timeout=PATIENCE)[1]["x"]),
    ]


def test_threads_that_share_a_handle_share_its_lane_and_lose_no_row():
    with shmbuf.allocate("run", {"replay": shmbuf.ReplaySpec(WIDE, 120)}) as arena:
        replay = arena.replay()

        def write(first):
            return lambda: [
                replay.add_one({"x": np.full(1 << 14, number)}) for number in range(first, 120, 4)
            ]

        in_threads(*map(write, range(4)))
        assert held(replay) == list(range(120))


def test_threads_that_share_a_ring_get_each_rollout_once():
    with shmbuf.allocate("run", SPECS) as arena:
        ring = arena.ring()
        results = in_threads(
            *[lambda: [take(ring) for _ in range(200)]] * 2,
            lambda: [put(ring, number) for number in range(200)],
            lambda: [put(ring, number) for number in range(200, 400)],
        )
        assert sorted(results[0] + results[1]) == list(range(400))


def test_every_call_can_be_made_from_two_threads_at_once():
    with shmbuf.allocate("run", WIDE_SPECS) as arena:
        calls = calls_on_everything(arena)
        in_threads(*[lambda call=call: [call() for _ in range(30)] for call in calls * 2])
        assert (arena.replay().added, arena.weights().version) == (60, 60)


@pytest.mark.parametrize("rounds_first", range(1, 9))
def test_closing_during_calls_ends_each_with_closed(rounds_first, shm_dir):
    arena = shmbuf.allocate("run", WIDE_SPECS)
    calls = calls_on_everything(arena)
    counts = [0] * len(calls)

    def repeat(index):
        with pytest.raises(shmbuf.Closed):
            while True:
                calls[index]()
                counts[index] += 1

    def close():
        try:
            eventually(lambda: min(counts) >= rounds_first)
        finally:
            arena.close()

    in_threads(close, close, *[lambda index=index: repeat(index) for index in range(len(calls))])
    assert os.listdir(shm_dir) == []


def test_closing_wakes_the_threads_that_wait_without_end():
    arena = shmbuf.allocate("run", WIDE_SPECS)
    replay = arena.replay()
    waits = [arena.ring().read, arena.weights().read, arena.batches().__next__]
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(wait) for wait in (*waits, lambda: replay.sample(1))]
        eventually(lambda: all(buffer.readers_waited for buffer in arena.stats().buffers.values()))
        arena.close()
        assert [type(future.exception()) for future in futures] == [shmbuf.Closed] * 4


def test_a_signal_handler_may_close_the_arena_under_a_waiting_call():
    def child():
        arena = shmbuf.allocate("run", SPECS)
        ring = arena.ring()
        signal.signal(signal.SIGALRM, lambda *_: arena.close())
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(shmbuf.Closed):
            ring.read()

    run_to_end(child)


def test_a_slot_that_is_leased_at_closing_is_nobody_elses_until_its_lease_ends():
    with shmbuf.allocate("run", {"ring": shmbuf.RingSpec(FIELDS, slots=1)}) as arena:
        reader = shmbuf.attach("run")
        put(arena.ring(), 1)
        with reader.ring().read() as slot:
            reader.close()
            with pytest.raises((shmbuf.Timeout, shmbuf.Closed)):
                put(arena.ring(), 2, timeout=0)
            assert slot["x"].tolist() == [1] * 4
        put(arena.ring(), 2, timeout=0)


def test_a_child_forked_under_a_lease_can_neither_use_nor_end_it():
    def child():
        for slot in (reading, writing):
            with pytest.raises(shmbuf.Closed):
                slot["x"]
            with contextlib.suppress(shmbuf.Closed), slot:
                pass
        arena.close()

    with shmbuf.allocate("run", SPECS) as arena:
        ring = arena.ring()
        put(ring, 1)
        with ring.read() as reading, ring.write() as writing:
            run_to_end(child)
            assert len(ring) == 0
            with pytest.raises(shmbuf.Timeout):
                shmbuf.attach("run").ring().write(timeout=0)
            writing["x"][:] = 2
        assert take(ring) == 2


def test_a_forked_child_is_a_new_peer_with_its_own_lane_and_random_numbers():
    def child():
        with pytest.raises(shmbuf.NoFreeLane):
            arena.replay(lane=0).add(rows(99))
        assert replay.sample(32).ids.tolist() != next_draw
        replay.add(rows(99))

    with shmbuf.allocate("run", SPECS) as arena:
        replay, twin = arena.replay(seed=1), arena.replay(seed=1)
        replay.add(rows(*range(32)))
        assert replay.sample(32).ids.tolist() == twin.sample(32).ids.tolist()
        next_draw = twin.sample(32).ids.tolist()
        run_to_end(child)
        assert held(replay) == [*range(32), 99]


def test_forking_while_the_packer_and_every_call_are_at_work():
    specs = {**WIDE_SPECS, "replay": shmbuf.ReplaySpec(WIDE, 16, writers=2)}
    specs["childs"] = shmbuf.BatchSpec("replay", 2)

    def child():
        with arena:
            arena.replay().add_one({"x": np.zeros(1 << 14, np.int64)})
            arena.weights().publish({"x": np.zeros(1 << 14, np.int64)}, timeout=PATIENCE)
            assert_whole(next(arena.batches("childs", timeout=PATIENCE)).whole["x"])

    with shmbuf.allocate("run", specs) as arena:
        done = threading.Event()
        calls = calls_on_everything(arena)

        def work():
            while not done.is_set():
                for call in calls:
                    call()

        def fork():
            try:
                eventually(lambda: arena.stats()["batches"].read)
                for _ in range(6):
                    run_to_end(child)
            finally:
                done.set()

        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            fork()
            working.result()


def test_a_fork_does_not_close_what_another_thread_holds_in_a_local():
    """The child finalises those before any fork hook has run."""
    local = threading.local()

    def own():
        local.arena = shmbuf.allocate("run", SPECS)
        local.arena.replay(lane=0).add(rows(1))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(own).result()
        run_to_end(lambda: None)
        with pytest.raises(shmbuf.NoFreeLane):
            shmbuf.attach("run").replay(lane=0).add(rows(2))
        pool.submit(lambda: local.arena.close()).result()


def test_a_forked_child_of_the_owner_leaves_its_guard_and_name_alone():
    with shmbuf.allocate("run", SPECS, guard=shmbuf.Guard()) as arena:
        run_to_end(arena.close)
        with holding(arena.stats):
            pass
        guard = shmbuf.attach("run").stats().guard
        assert (guard.alive, guard.restarts) == (True, 0)
