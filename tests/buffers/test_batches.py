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


def test_an_arena_is_not_adopted_with_its_shares_in_another_order():
    def specs(shares):
        replay = shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8)
        return {"a": replay, "b": replay, "batches": shmbuf.BatchSpec(shares, 4)}

    shmbuf.allocate("run", specs({"a": 0.5, "b": 0.5}), keep=True).close()
    with pytest.raises(shmbuf.SchemaError, match="'batches' has replay"):
        shmbuf.allocate("run", specs({"b": 0.5, "a": 0.5}), keep=True, if_exists="adopt")
