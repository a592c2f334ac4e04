"""Ids that are handed back: from a mixed batch, cut to 32 bits, or of rows that cannot be read."""

import contextlib
import pickle

import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, SchemaError
from shmbuf.guard.settings import write_settings

FIELDS = {"obs": Field(), "next_obs": Field(), "reward": Field(), "done": Field(dtype="bool")}
FIELDS |= {"z": Field(mutable=True)}
KEYS = ("online", "demos")


def spec_of(capacity=40, stack=None, store_once=False, **options):
    parts = Episodes(terminated="done", truncated=None, stack=stack or {}, store_once=store_once)
    priority = Priority(alpha=1, epsilon=0, samplers=options.pop("samplers", 1))
    return ReplaySpec(FIELDS, capacity, episodes=parts, priority=priority, **options)


def steps(count, first=0, episode=5):
    n = np.arange(first, first + count, dtype=np.float32)
    return {"obs": n, "next_obs": n + 1, "reward": n * 0, "done": n % episode == 4, "z": n * 0}


@contextlib.contextmanager
def mixed(length=None, **options):
    specs = dict.fromkeys(KEYS, spec_of(**options))
    specs["mix"] = BatchSpec(dict.fromkeys(KEYS, 0.5), 16, length=length)
    with shmbuf.allocate(None, specs) as arena:
        for number, key in enumerate(KEYS):
            arena.replay(key).add(steps(20, 100 * number))
        batch = next(arena.batches(timeout=60, seed=0))[0]
        yield [arena.replay(key) for key in KEYS], pickle.loads(pickle.dumps(batch))


@pytest.mark.parametrize("options", [{}, {"writers": 2, "pooled": True}, {"store_once": True}])
@pytest.mark.parametrize("length", [None, 3])
def test_each_buffer_updates_and_gets_only_its_own_rows_of_a_mixed_batch(length, options):
    with mixed(length, **options) as (replays, batch):
        ids = batch.step_ids if length else batch.ids
        real = ids >= 0
        assert not length or np.array_equal(real, batch.mask)
        for number, replay in enumerate(replays):
            own = real & (batch["obs"] // 100 == number)
            assert replay.update(ids, {"z": batch["obs"] + 1}) == 0
            (held,) = replay.export()
            updated = np.isin(held["obs"], batch["obs"][own])
            assert np.array_equal(held["z"], (held["obs"] + 1) * updated)
            got = replay.get(ids[real])
            assert np.array_equal(got.ids, ids[own])
            assert np.array_equal(got["obs"], batch["obs"][own])


@pytest.mark.parametrize("samplers", [1, 2])
def test_each_buffer_takes_only_its_own_priorities_of_a_mixed_batch(samplers):
    with mixed(samplers=samplers) as (replays, batch):
        for number, replay in enumerate(replays):
            replay.update_priorities(np.arange(20), 0.0)
            assert replay.update_priorities(batch.ids, np.ones(16, np.float32)) == 0
            assert set(replay.sample(2000)["obs"]) == set(batch["obs"][batch.sources == number])


def test_only_a_buffers_own_rows_of_a_mixed_batch_can_be_late():
    with mixed() as ((online, _), batch):
        online.add(steps(80, 20))
        assert online.update(batch.ids, {"z": np.ones(16)}) == 8
        assert online.update_priorities(batch.ids, np.ones(16)) == 8


def every_call(replay, ids):
    yield lambda: replay.get(ids)
    yield lambda: replay.update(ids, {"z": np.ones(len(ids))})
    yield lambda: replay.update_priorities(ids, np.ones(len(ids), np.float32))


def test_a_mixed_batchs_ids_are_refused_once_they_are_cut_to_32_bits():
    with mixed() as ((online, _), batch):
        online.sample(1)  # after which update_priorities takes its fast path
        cut = batch.ids.astype(np.int32)
        for call in (*every_call(online, cut), *every_call(online, cut.astype(np.int64))):
            with pytest.raises(SchemaError, match="JAX cuts ids to 32 bits"):
                call()


def test_ids_of_32_bits_are_refused_once_the_buffers_ids_outgrow_them():
    with shmbuf.allocate(None, {"replay": spec_of()}) as arena:
        replay = arena.replay()
        replay._state().storage.native.start_lane(0, 2**30 - 5, 0)
        replay.add(steps(5))
        ids = replay.last_ids.astype(np.int32)
        assert len(replay.get(ids).ids) == 5
        replay.add(steps(5, 5))
        for call in every_call(replay, ids):
            with pytest.raises(SchemaError, match="need 64 bits"):
                call()


def counted_in_vain(replay, ids):
    """Which of the ids both kinds of update count."""
    counts = [replay.update([each], {"z": [1.0]}) for each in ids]
    assert counts == [replay.update_priorities([each], [1.0]) for each in ids]
    assert replay.update(ids, {"z": np.ones(len(ids))}) == sum(counts)
    return [each for each, count in zip(ids, counts, strict=True) if count]


def test_invalid_rows_are_counted():
    with shmbuf.allocate(None, {"replay": spec_of()}) as arena:
        arena.replay().add(steps(5), valid=[True, False, True, True, False])
        assert counted_in_vain(arena.replay(), range(7)) == [1, 4, 5, 6]


def test_rows_in_quarantine_are_counted_before_the_guard_has_scanned_them(tmp_path):
    with shmbuf.allocate(None, {"replay": spec_of()}) as arena:
        write_settings(arena._ref.session().segment, shmbuf.Guard(dump_dir=tmp_path))
        arena.replay().add(steps(3) | {"reward": [0, np.nan, 0]})
        assert counted_in_vain(arena.replay(), range(3)) == [1]


def test_rows_that_have_lost_the_frames_of_their_stack_are_counted():
    with shmbuf.allocate(None, {"replay": spec_of(stack={"obs": 3})}) as arena:
        replay, ids = arena.replay(), range(100)
        replay.add(steps(100, episode=1000))
        readable = replay.get(ids).ids.tolist()
        assert len(readable) == len(replay) - 2
        assert counted_in_vain(replay, ids) == sorted({*ids} - {*readable})


def test_a_stored_once_row_that_waits_for_its_successor_is_not_counted():
    with shmbuf.allocate(None, {"replay": spec_of(store_once=True)}) as arena:
        replay = arena.replay()
        replay.add(steps(3))
        assert counted_in_vain(replay, range(3)) == []
        replay.add(steps(2, 3))
        assert replay.get([2])["z"] == 1


def test_a_batch_that_is_refilled_names_its_new_rows():
    with shmbuf.allocate(None, {"replay": spec_of()}) as arena:
        replay = arena.replay(seed=0)
        replay.add(steps(40), priority=np.arange(1, 41))
        batch = replay.sample(16, n_step=3)
        for handle in (replay, arena.replay(seed=1)):  # a new one takes the slow path
            drawn = handle.sample(16, n_step=3, out=batch)
            assert np.array_equal(batch.ids, batch["obs"])
            assert np.array_equal(batch.weights, drawn.weights)
            assert np.array_equal(batch.discounts, drawn.discounts)
