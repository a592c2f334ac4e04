"""A step of a double buffer never changes, and a loop that keeps none uses only the two slots."""

import contextlib
import itertools
import multiprocessing
import os
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from processes import eventually, finish, run_to_end, running

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec
from shmbuf.buffers.batches import state
from shmbuf.buffers.batches.blocks import Blocks
from shmbuf.testing import pretend_limits

FIELDS = {"x": Field(64, "int64"), "reward": Field(), "done": Field(dtype="bool")}
ROWS = 5000
every_backing = pytest.mark.parametrize("backing", ["shm", "anonymous"])


def filled(backing="shm", batch_size=64, **options):
    episodes = Episodes(terminated="done", truncated=None)
    replay = ReplaySpec(FIELDS, ROWS, episodes=episodes, priority=Priority())
    specs = {"replay": replay, "batches": BatchSpec("replay", batch_size, 2, **options)}
    arena, n = shmbuf.allocate(None, specs, backing=backing), np.arange(ROWS)
    rows = {"x": n[:, None].repeat(64, 1), "reward": np.ones(ROWS), "done": n % 3 == 2}
    arena.replay().add(rows, priority=1 + n % 7)
    return arena


def is_whole(batch):
    return (batch["x"] == batch.ids[:, None]).all()


def take_steps(arena, count=8):
    for step in itertools.islice(arena.batches(timeout=60), count):
        assert is_whole(step.whole)


def is_one_step_ahead(arena):
    """The packer then has nothing to do until the learner asks for another step."""
    stats = arena.stats()["batches"]
    return stats.written == stats.read + 1


def mapping_at(address):
    """The line of /proc/self/maps that has it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return line
    return ""


def is_shared(array):
    return " rw-s " in mapping_at(array.ctypes.data)


KEPT = {
    "block": lambda step: step.block,
    "field": lambda step: step.whole["x"],
    "view of a minibatch": lambda step: step[1]["x"][::2].T,
    "weights": lambda step: step[0].weights,
    "discounts": lambda step: step[1].discounts,
    "ids": lambda step: step[1].ids,
    "memoryview": lambda step: step[0]["x"].data,
    "dlpack": lambda step: np.from_dlpack(step[0]["x"]),
}


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("part", KEPT.values(), ids=KEPT)
def test_whatever_is_kept_of_a_step_never_changes(part, copy):
    with filled(n_step=3) as arena:
        steps = itertools.islice(arena.batches(timeout=60, copy=copy), 12)
        kept = [(array, np.array(array)) for array in map(part, steps)]
        for _ in itertools.islice(arena.batches(timeout=60), 4):
            pass
        assert all(np.array_equal(array, then) for array, then in kept)
        assert len({then.tobytes() for _, then in kept}) == 12


def test_kept_sequences_have_their_own_masks():
    with filled(length=3) as arena:
        for step in list(itertools.islice(arena.batches(timeout=60), 8)):
            whole = step.whole
            assert np.array_equal(whole.mask, whole.step_ids >= 0)
            assert np.array_equal(whole["x"][..., 0], np.maximum(whole.step_ids, 0))


def test_steps_that_are_kept_and_dropped_at_random_are_those_of_a_plain_loop():
    with filled() as arena:
        steps = itertools.islice(arena.batches(timeout=60, seed=1), 200)
        expected = [step.whole["x"].copy() for step in steps]
    with filled() as arena:
        random, kept = np.random.default_rng(0), {}
        for number, step in zip(range(200), arena.batches(timeout=60, seed=1), strict=False):
            kept[number] = step.whole["x"]
            assert all(np.array_equal(x, expected[earlier]) for earlier, x in kept.items())
            kept = {earlier: x for earlier, x in kept.items() if random.random() < 0.6}


def test_each_thread_keeps_its_step_while_the_others_take_theirs():
    def learn():
        for step in itertools.islice(batches, 60):
            time.sleep(0.001)
            results.append(is_whole(step.whole))

    with filled() as arena:
        batches, results = arena.batches(timeout=60), []
        threads = [threading.Thread(target=learn) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert results == [True] * 240


@every_backing
def test_steps_outlast_closing_and_the_next_learner_and_hold_none_of_the_arena(backing):
    with filled(backing) as arena:
        with shmbuf.attach(arena.name) as first:
            kept = list(itertools.islice(first.batches(timeout=60), 2))
            assert all(is_shared(step.block) for step in kept)
        run_to_end(take_steps, arena)
        assert all(is_whole(step.whole) and not is_shared(step.block) for step in kept)


@every_backing
def test_a_forked_child_keeps_the_step_that_its_parent_drops(backing, monkeypatch):
    def child():
        assert is_whole(kept[0]) and not is_shared(kept[0]["x"])

    def close_late(blocks, close=Blocks.close, parent=os.getpid()):  # noqa: B008
        """As in a child that first runs when its parent has refilled the slot."""
        assert os.getpid() == parent or refilled.wait(60)
        close(blocks)

    monkeypatch.setattr(Blocks, "close", close_late)
    refilled = multiprocessing.get_context("fork").Event()
    with filled(backing) as arena:
        kept = [next(arena.batches(timeout=60)).whole]
        with running(child) as process:
            assert is_whole(kept[0]) and is_shared(kept.pop()["x"])
            take_steps(arena)
            refilled.set()
            finish(process)


def test_a_forked_child_that_becomes_the_learner_keeps_the_step_that_it_inherited():
    def child():
        assert left.wait(60)
        take_steps(arena)
        assert is_whole(kept)

    left = multiprocessing.get_context("fork").Event()
    with filled() as arena, shmbuf.attach(arena.name) as first:
        kept = next(first.batches(timeout=60)).whole
        with running(child) as process:
            first.close()
            left.set()
            finish(process)
        assert is_whole(kept)


def test_a_forked_child_maps_no_slot_even_while_the_packer_waits_in_one():
    def child():
        assert " rw-s " not in mapping_at(address)

    specs = {"replay": ReplaySpec(FIELDS, 9), "batches": BatchSpec("replay", 8)}
    with shmbuf.allocate(None, specs) as arena:
        batches = arena.batches(timeout=0)
        with pytest.raises(shmbuf.Timeout):
            next(batches)
        eventually(lambda: batches._state().filler.starved_because)
        address = batches._state()._being_filled.ctypes.data
        run_to_end(child)


def test_a_nested_loop_uses_only_the_two_slots_and_fills_one_while_the_learner_works(monkeypatch):
    monkeypatch.setattr(state, "_RELEASE_SECONDS", 60)  # the loop may lose its core between steps
    with filled() as arena:
        addresses = set()
        for step in itertools.islice(arena.batches(timeout=60), 30):
            for batch in step:
                x = batch["x"]
            eventually(lambda: is_one_step_ahead(arena))
            assert is_shared(x)
            addresses.add(step.block.ctypes.data)
        assert len(addresses) == 2


@pytest.mark.parametrize("habit", ["the first", "the last, until late", "all"])
def test_a_learner_that_keeps_steps_is_still_served_in_the_background(habit, monkeypatch):
    wait_for_news, waited_in_vain_at = state.BatchesState._wait_for_news, set()

    def wait_and_tell(batches, seconds):
        taken, heard = batches._taken, wait_for_news(batches, seconds)
        if seconds == state._RELEASE_SECONDS and not heard:
            waited_in_vain_at.add(taken)
        return heard

    monkeypatch.setattr(state.BatchesState, "_wait_for_news", wait_and_tell)
    with filled() as arena:
        kept = []
        for number, step in zip(range(1, 16), arena.batches(timeout=60), strict=False):
            # At first the packer only waits for a slot, and learns that it comes late.
            eventually(
                lambda n=number: is_one_step_ahead(arena) or (n <= 6 and n in waited_in_vain_at)
            )
            if habit == "the last, until late":
                kept.clear()
            if habit != "the first" or not kept:
                kept.append(step)
        assert all(is_whole(step.whole) for step in kept)


@pytest.mark.usefixtures("no_owner_threads")
def test_dropped_steps_free_their_memory_and_the_loop_goes_back_to_the_slots():
    with filled(batch_size=1000) as arena:
        batches = arena.batches(timeout=60)
        size = next(batches).block.nbytes
        eventually(lambda: is_one_step_ahead(arena))
        tracemalloc.start()
        try:
            kept = list(itertools.islice(batches, 12))
            eventually(lambda: is_one_step_ahead(arena))
            assert tracemalloc.get_traced_memory()[0] > 10 * size
            del kept
            planned = arena._ref.session().segment.layout.buffers["batches"].private_bytes
            assert tracemalloc.get_traced_memory()[0] < planned < 1.1 * size
            assert [is_shared(next(batches).block) for _ in range(6)][2:] == [True] * 4
            assert tracemalloc.get_traced_memory()[0] < size / 10
        finally:
            tracemalloc.stop()


def test_collecting_a_small_field_raises_before_its_steps_fill_the_memory():
    with filled(batch_size=2000) as arena:
        batches = arena.batches(timeout=60)
        rewards = [step[0]["reward"] for step in itertools.islice(batches, 40)]
        assert len(rewards) == 40  # 80 MiB, for which there is room
        eventually(lambda: is_one_step_ahead(arena))
        rewards.clear()
        with pretend_limits(memory_limit="1GiB", memory_used="1014MiB"):
            with pytest.raises(shmbuf.BudgetExceeded, match=r"\.copy\(\)"):
                rewards.extend(step[0]["reward"] for step in itertools.islice(batches, 100))
            assert 20 <= len(rewards) <= 30 and all((each == 1).all() for each in rewards)
            rewards.clear()
            with contextlib.suppress(shmbuf.BudgetExceeded):  # from before they were dropped
                next(batches)
            rewards.extend(step[0]["reward"].copy() for step in itertools.islice(batches, 40))
            assert len(rewards) == 40


def test_a_new_handle_with_the_same_seed_goes_on_with_the_draws():
    with filled() as arena:
        batches = arena.batches(seed=3, timeout=60)
        expected = [next(batches).whole.ids.tolist() for _ in range(6)]
    with filled() as arena:
        steps = [next(arena.batches(seed=3, timeout=60)) for _ in range(6)]
        assert [step.whole.ids.tolist() for step in steps] == expected
