"""The TorchRL buffer on an arena with a store."""

import contextlib

import pytest

pytest.importorskip("torchrl")

import torch
from rows_on_disk import evict
from tensordict import assert_close
from torch.utils.data import DataLoader
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl_kit import EPISODES, seen, steps

import shmbuf
from shmbuf import Priority, ReplaySpec
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.integrations.torch import ReplayDataset
from shmbuf.integrations.torchrl import ShmReplayBuffer, ShmStorage, ShmWriter
from shmbuf.testing import pretend_limits

RANKED = {"priority": Priority(alpha=1, epsilon=0)}


@pytest.fixture
def arena_for():
    def allocate(data, store=None, resume=None, capacity=600, **spec):
        spec = ReplaySpec(shmbuf.fields_like(data[0]), capacity, episodes=EPISODES, **spec)
        arena = shmbuf.allocate(None, {"replay": spec}, store=store, resume=resume)
        return arenas.enter_context(arena)

    with contextlib.ExitStack() as arenas:
        yield allocate


def wide(count):
    data = steps(count)
    return data.set("picture", data["observation"].expand(count, 1 << 14).clone())


def draws(buffer):
    buffer.set_rng(torch.Generator().manual_seed(0))
    return buffer.sample(200)


def test_indices_and_slices_give_the_stock_rows(arena_for, tmp_path):
    data, arena = steps(600), arena_for(steps(), tmp_path)
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(600))
    ours = TensorDictReplayBuffer(storage=ShmStorage(arena.replay()), writer=ShmWriter())
    for buffer in (stock, ours):
        buffer.extend(data.clone())
    evict(arena)
    for index in (
        *(slice(*ends) for ends in [(None,), (-10, None), (-300, -5), (3, 400), (0,), (-900, 4)]),
        *(slice(None, None, 7), slice(-900, None), slice(590, 900), torch.tensor([5, 599, 5]), 17),
    ):
        assert seen(ours[index]) == seen(stock[index]), index
    sample = ours.sample(100)
    assert_close(sample.exclude("index"), data[sample["index"]])


def test_a_slice_at_either_end_reads_few_rows(arena_for, tmp_path, monkeypatch):
    arena = arena_for(steps(), tmp_path, capacity=5000, writers=2)
    for lane in (0, 1, 0):
        ShmReplayBuffer(arena.replay(lane=lane)).extend(steps(2000, first=arena.replay().added))
    evict(arena)
    buffer, fetch, asked = ShmReplayBuffer(arena.replay()), ReplayStorage.fetch, []
    whole = seen(buffer[:])
    monkeypatch.setattr(
        ReplayStorage, "fetch", lambda *given: asked.append(len(given[1])) or fetch(*given)
    )
    assert seen(buffer[-10:]) == whole[-10:] and seen(buffer[:10]) == whole[:10]
    assert sum(asked) < 600 and seen(buffer[-3000:]) == whole[-3000:]


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "gamma": 0.9}, {"length": 4}], ids=str)
def test_samples_and_priorities_survive_every_kind_of_checkpoint(options, arena_for, tmp_path):
    def buffer_on(*store):
        arena = arena_for(steps(), *store, **RANKED)
        return arena, ShmReplayBuffer(arena.replay(), **options)

    (_, plain), (arena, stored) = buffer_on(), buffer_on(tmp_path / "store")
    for buffer in (plain, stored):
        buffer.extend(steps(500).set("td_error", torch.arange(500.0) % 5 + 1))
        buffer.sample(1)
    evict(arena)
    for buffer in (plain, stored):
        buffer.update_priority(torch.arange(20), torch.full((20,), 64.0))
    wanted = draws(plain)
    assert_close(draws(stored), wanted)

    stored.dumps(tmp_path / "dump")
    state, number = stored.state_dict(), arena.checkpoint()
    stored.extend(steps(50, first=1000))
    arena.close()
    assert_close(draws(buffer_on(tmp_path / "store", number)[1]), wanted)
    (arena, loaded), (_, in_memory) = buffer_on(tmp_path / "other"), buffer_on()
    loaded.loads(tmp_path / "dump")
    evict(arena)
    in_memory.load_state_dict(state)
    for buffer in (loaded, in_memory):
        assert_close(draws(buffer), wanted)


def test_a_data_loaders_worker_reads_rows_from_disk(arena_for, tmp_path):
    data, arena = steps(600), arena_for(steps(), tmp_path)
    ShmReplayBuffer(arena.replay()).extend(data.clone())
    evict(arena)
    dataset = ReplayDataset(arena.replay(), 100, timeout=60)
    loader = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
    batch = next(iter(loader))
    assert seen(batch) == batch.ids.tolist()


def test_a_resumed_store_is_neither_loaded_over_nor_emptied(arena_for, tmp_path):
    with arena_for(steps(), tmp_path / "store") as arena:
        (buffer := ShmReplayBuffer(arena.replay())).extend(steps(10))
        buffer.dumps(tmp_path / "dump")
        state = buffer.state_dict()
        buffer.extend(steps(10, first=10))
    buffer = ShmReplayBuffer(arena_for(steps(), tmp_path / "store", "latest").replay())
    for call in (
        lambda: buffer.loads(tmp_path / "dump"),
        lambda: buffer.load_state_dict(state),
        buffer.empty,
    ):
        with pytest.raises(shmbuf.ShmbufError, match="new store="):
            call()
    assert seen(buffer[:]) == list(range(20))


def test_a_large_batch_waits_for_the_disk_and_copies_beyond_memory_are_refused(arena_for, tmp_path):
    data = wide(600)
    buffer = ShmReplayBuffer(arena_for(data, tmp_path, max_bytes="4MiB").replay())
    buffer.extend(data.clone())  # many times the room for unwritten rows, under timeout=0
    with pretend_limits(memory_limit="100MiB", memory_used="80MiB"):
        for call, remedy in (
            (buffer.state_dict, r"arena\.checkpoint"),
            (lambda: buffer[:], "smaller slice"),
            (buffer.query, "smaller slice"),
        ):
            with pytest.raises(shmbuf.BudgetExceeded, match=remedy):
                call()
        assert buffer[:200]["picture"].equal(data["picture"][:200])
    assert buffer[:]["picture"].equal(data["picture"])
