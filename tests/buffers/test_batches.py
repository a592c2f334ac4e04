import sys
import time

import numpy as np
import pytest
from processes import eventually

import shmbuf
from shmbuf import BatchSpec, Field, ReplaySpec


def arena_of(width=3, batch_size=8, **options):
    fields = {"flag": Field(dtype="bool"), "obs": {"x": Field(width)}, "n": Field(dtype="int64")}
    replay = ReplaySpec(fields, 100, **options)
    return shmbuf.allocate(None, {"replay": replay, "batches": BatchSpec("replay", batch_size, 4)})


def add(arena, start, count=100):
    n, width = np.arange(start, start + count), arena.replay().spec.fields["obs"]["x"].shape[0]
    arena.replay().add({"flag": n % 2 == 0, "obs": {"x": n[:, None] + np.arange(width)}, "n": n})


def assert_whole(batch):
    x = batch["obs"]["x"]
    assert np.array_equal(batch.ids, batch["n"]) and np.array_equal(
        batch["flag"], batch.ids % 2 == 0
    )
    assert np.array_equal(x, batch.ids[:, None] + np.arange(x.shape[1]))


@pytest.mark.parametrize(("width", "batch_size"), [(3, 8), (431, 300), (63, 1111), (3000, 30)])
def test_a_step_is_minibatches_in_one_block(width, batch_size):
    with arena_of(width, batch_size) as arena:
        add(arena, 0)
        for _, step in zip(range(3), arena.batches(timeout=60), strict=False):
            assert [len(batch.ids) for batch in step] == [batch_size] * 4
            assert np.array_equal(np.concatenate([batch.ids for batch in step]), step.whole.ids)
            for batch in step:
                assert_whole(batch)
                assert np.may_share_memory(batch["obs"]["x"], step.block)
                assert batch["obs"]["x"].flags.aligned and batch["n"].flags.aligned


def test_the_other_slot_fills_while_the_leased_one_stands_still():
    with arena_of() as arena:
        add(arena, 0)
        steps = arena.batches(timeout=60)
        step = next(steps)
        before = step.block.copy()
        eventually(lambda: arena.stats()["batches"].written == 2)
        add(arena, 100)
        assert np.array_equal(step.block, before)
        assert next(steps).whole.ids.max() < 100 <= next(steps).whole.ids.min()


def wait_for_both_slots(arena):
    eventually(lambda: arena.stats()["batches"].held)
    time.sleep(0.01)  # for the packer to prepare its next fill


def test_a_released_slot_is_filled_while_the_learner_keeps_the_gil():
    def is_refilled():
        released = next(steps).block
        wait_for_both_slots(arena)
        before, end = released.tobytes(), time.monotonic() + 1
        next(steps)
        while (unchanged := released.tobytes() == before) and time.monotonic() < end:
            pass
        return not unchanged

    interval = sys.getswitchinterval()
    with arena_of() as arena:
        add(arena, 0)
        steps = arena.batches(timeout=60)
        sys.setswitchinterval(1000)
        try:
            # Ten times a second the packer is briefly back in Python, where it needs the GIL.
            eventually(is_refilled)
        finally:
            sys.setswitchinterval(interval)


@pytest.mark.parametrize("late", [False, True], ids=["before", "after"])
def test_a_leased_slot_stands_still_whatever_an_earlier_learner_released(late):
    """A thread can be overtaken by the closing of its arena, and release its slot after that."""
    with arena_of() as arena:
        add(arena, 0)
        with shmbuf.attach(arena.name) as earlier:
            steps = earlier.batches(timeout=60)
            next(steps)
            release = steps._end()._release
            if not late:
                release()
        step = next(arena.batches(timeout=60))
        before = step.block.copy()
        if late:
            time.sleep(0.1)
            release()
        time.sleep(0.3)  # several of the packer's sleeps
        assert np.array_equal(step.block, before)


def test_a_seed_repeats_its_steps_however_long_the_learner_takes():
    def ids_drawn(pause):
        with arena_of() as arena:
            add(arena, 0)
            steps = arena.batches(timeout=60, seed=7)
            return [(time.sleep(pause), next(steps).whole.ids.tolist())[1] for _ in range(5)]

    drawn = ids_drawn(0)
    assert drawn == ids_drawn(0.12) and len({tuple(ids) for ids in drawn}) == 5


def test_a_later_seed_repeats_its_steps_but_for_the_one_that_was_filled():
    def ids_drawn(pause):
        with arena_of() as arena:
            add(arena, 0)
            steps = arena.batches(timeout=60)
            next(steps), next(steps)
            if pause:
                wait_for_both_slots(arena)
            steps = arena.batches(timeout=60, seed=7)
            return [next(steps).whole.ids.tolist() for _ in range(4)][1:]

    assert ids_drawn(pause=False) == ids_drawn(pause=True)


def test_a_fill_that_was_prepared_takes_a_later_beta():
    with arena_of(priority=shmbuf.Priority()) as arena:
        add(arena, 0)
        arena.replay().update_priorities(np.arange(100), np.arange(1, 101))
        steps = arena.batches(timeout=60, seed=0)
        next(steps)
        wait_for_both_slots(arena)
        steps.beta = 0
        assert next(steps).whole.weights.min() < 1
        assert next(steps).whole.weights.min() == 1


@pytest.mark.parametrize("copy", [False, True])
def test_ids_are_always_the_callers_and_with_copy_so_is_the_rest(copy):
    with arena_of() as arena:
        add(arena, 0)
        steps = arena.batches(timeout=60, copy=copy, seed=0)
        kept = next(steps)[-1]
        ids = kept.ids.tolist()
        for _ in range(3):
            next(steps)
        assert kept.ids.tolist() == ids
        assert (kept["n"].tolist() == ids) == copy


def test_a_starved_learner_is_told_why_and_can_go_on():
    with arena_of(min_size=50) as arena:
        add(arena, 0, 49)

        def says_why():
            with pytest.raises(shmbuf.Timeout) as raised:
                next(arena.batches(timeout=0.05))
            return "holds 49 valid rows, and min_size is 50" in str(raised.value)

        eventually(says_why)
        add(arena, 49, 1)
        assert_whole(next(arena.batches(timeout=60)).whole)


def test_a_double_buffer_has_one_learner_at_a_time():
    with arena_of() as arena:
        add(arena, 0)
        with shmbuf.attach(arena.name) as first:
            next(first.batches())
            with pytest.raises(shmbuf.ShmbufError, match="a BatchSpec of its own"):
                next(arena.batches())
        assert_whole(next(arena.batches()).whole)
