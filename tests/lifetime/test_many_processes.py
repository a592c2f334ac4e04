"""Busy processes side by side, some of them killed."""

import contextlib
import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest
from lifetime_kit import FIELDS, PATIENCE, held, kill, put, rows, take
from processes import eventually, finish, running

import shmbuf


def test_four_writers_each_see_all_ten_thousand_rows_once():
    all_added = multiprocessing.get_context("fork").Barrier(4)

    def write(first):
        replay = shmbuf.attach("run").replay()
        for start in range(first, first + 2500, 25):
            replay.add(rows(*range(start, start + 25)))
        all_added.wait(PATIENCE)
        assert (len(replay), held(replay)) == (10_000, list(range(10_000)))

    specs = {"replay": shmbuf.ReplaySpec(FIELDS, 10_000, writers=4)}
    with shmbuf.allocate("run", specs) as arena, contextlib.ExitStack() as stack:
        for writer in [stack.enter_context(running(write, n)) for n in range(0, 10_000, 2500)]:
            finish(writer)
        assert held(arena.replay()) == list(range(10_000))


def test_writers_killed_in_mid_write_leave_no_torn_row_and_their_lane_is_reused():
    """The rows are so wide that a writer spends nearly all its time copying."""
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field((1 << 16,))}, 8, writers=2)}

    def write(replay):
        for row in itertools.cycle([np.full(1 << 16, n, np.float32) for n in range(1, 8)]):
            replay.add_one({"x": row})

    pauses = random.Random(0)
    with shmbuf.allocate("run", specs) as arena:
        replay = arena.replay(lane=0)
        replay.add_one({"x": np.zeros(1 << 16)})
        for _ in range(15):
            before = replay.added
            with running(write, arena.replay(lane=1)) as writer:
                eventually(lambda before=before: replay.added > before + 4)
                time.sleep(pauses.uniform(0, 0.002))
                kill(writer)
            replay.add_one({"x": np.zeros(1 << 16)})
            x = replay.sample(32, timeout=PATIENCE)["x"]
            assert (x == x[:, :1]).all()


def produce(ring, first, count):
    for number in range(first, first + count):
        put(ring, number)


def test_a_blocking_ring_loses_nothing_and_keeps_each_writers_order():
    with shmbuf.allocate("run", {"ring": shmbuf.RingSpec(FIELDS, slots=3, writers=2)}) as arena:
        ring = arena.ring()
        ring.write().discard()  # a writer stays, though one child may end before the other starts
        with running(produce, ring, 0, 500) as first, running(produce, ring, 500, 500) as second:
            numbers = [take(ring) for _ in range(1000)]
            finish(first)
            finish(second)
        assert [n for n in numbers if n < 500] == list(range(500))
        assert [n for n in numbers if n >= 500] == list(range(500, 1000))
        stats = arena.stats()["ring"]
        assert (stats.written, stats.read, stats.dropped) == (1000, 1000, 0)


def test_a_dropping_ring_keeps_order_spares_the_leased_slot_and_accounts_for_all():
    spec = shmbuf.RingSpec(FIELDS, slots=4, when_full="drop_oldest")
    with shmbuf.allocate("run", {"ring": spec}) as arena:
        ring, numbers = arena.ring(), []
        with running(produce, ring, 0, 30_000) as producer:
            while producer.is_alive() or not numbers:
                with contextlib.suppress(shmbuf.Closed), ring.read(timeout=PATIENCE) as slot:
                    numbers.append(slot.sequence)
                    if len(numbers) == 1:
                        eventually(lambda: arena.stats()["ring"].dropped > 8)
                    time.sleep(0.001)
                    assert slot["x"].tolist() == [slot.sequence] * 4
            finish(producer)
        assert numbers == sorted(set(numbers))
        stats = arena.stats()["ring"]
        assert stats.read == len(numbers)
        assert stats.written == 30_000 == stats.read + stats.dropped + stats.held


@pytest.mark.parametrize("keep", [False, True])
def test_of_several_who_want_one_name_at_once_exactly_one_gets_it(keep):
    context = multiprocessing.get_context("fork")
    together, owners = context.Barrier(4), context.Value("i")
    specs = {"ring": shmbuf.RingSpec(FIELDS)}
    shmbuf.allocate("run", specs, keep=keep).close()

    def contend():
        together.wait(PATIENCE)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(shmbuf.NameTaken):
                stack.enter_context(shmbuf.allocate("run", specs, keep=keep, if_exists="adopt"))
                with owners.get_lock():
                    owners.value += 1
            together.wait(PATIENCE)

    with contextlib.ExitStack() as stack:
        for process in [stack.enter_context(running(contend)) for _ in range(4)]:
            finish(process)
    assert owners.value == 1
