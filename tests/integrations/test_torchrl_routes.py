"""The ways in which TorchRL reaches a buffer, besides a plain ``extend`` and ``sample``."""

import dataclasses
import pickle
import threading

import pytest

pytest.importorskip("torchrl")

import torch
from processes import run_to_end
from tensordict import TensorDict
from torch.utils.data import DataLoader
from torchrl.data import LazyTensorStorage, ReplayBufferEnsemble, TensorDictReplayBuffer
from torchrl.data.replay_buffers.dataloader import tensordict_collate
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs.transforms import MultiStepTransform
from torchrl_kit import EPISODES, Buffers, seen, steps

from shmbuf import Episodes, Pacing, Priority, SchemaError
from shmbuf.integrations.torchrl import ShmReplayBuffer, ShmStorage, ShmWriter

EXACT = Priority(alpha=1, beta=1, epsilon=0)


@pytest.fixture
def buffers():
    with Buffers() as made:
        yield made


def stock_kind(replay, **options):
    return TensorDictReplayBuffer(storage=ShmStorage(replay), writer=ShmWriter(), **options)


ENSEMBLES = [{"sample_from_all": True}, {"num_buffer_sampled": 8}, {"p": "sampleable"}]


@pytest.mark.parametrize("gamma", [0.5, 1, 0])
@pytest.mark.parametrize("choice", ENSEMBLES, ids=min)
def test_an_ensemble_gives_its_members_n_step_rows(buffers, choice, gamma):
    options = {"n_step": 3, "gamma": gamma}
    members = [buffers.holding(steps(first=first), options) for first in (0, 100)]
    sample = ReplayBufferEnsemble(*members, batch_size=64, **choice).sample().reshape(-1)
    counts = [min(3, 5 - number % 5) for number in seen(sample)]
    assert sample["steps_to_next_obs"].tolist() == counts
    assert seen(sample["next"]) == [a + b for a, b in zip(seen(sample), counts, strict=True)]
    returns = [sum(gamma**k for k in range(count)) for count in counts]
    assert sample["next", "reward"][:, 0].tolist() == returns
    assert (sample["index", "buffer_ids"] == (sample["observation"][:, 0] >= 100)).all()


@pytest.mark.parametrize("choice", ENSEMBLES, ids=min)
def test_an_ensemble_gives_its_members_slices_and_weights(buffers, choice):
    members = [buffers.holding(steps(), {"length": 4}, priority=Priority()) for _ in range(2)]
    sample = ReplayBufferEnsemble(*members, batch_size=16, prefetch=2, **choice).sample()
    sample = sample.reshape(16, 4)
    numbers = sample["observation"][:, :1, 0] + torch.arange(4)
    real = numbers // 5 == numbers[:, :1] // 5
    assert sample["collector", "mask"].equal(real) and (sample["priority_weight"] == 1).all()
    assert sample["observation"][..., 0].equal(numbers * real)


def test_an_ensemble_mixes_with_a_stock_buffer_and_saves_an_empty_member(buffers, tmp_path):
    def ensemble():
        ours = [ShmReplayBuffer(buffers.replay(steps())) for _ in range(2)]
        stock = TensorDictReplayBuffer(storage=LazyTensorStorage(50))
        return ReplayBufferEnsemble(*ours, stock, p="sampleable", num_buffer_sampled=20)

    saved, loaded = ensemble(), ensemble()
    saved[0].extend(steps(5)), saved[2].extend(steps(5, first=100))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert set(seen(loaded.sample(1000).reshape(-1))) == {*range(5), *range(100, 105)}


def add_as_lane(pickled, first):
    pickle.loads(pickled).extend(torch.stack([steps(4, 9, first), steps(4, 9, first + 10)]))


@pytest.mark.parametrize("make", [ShmReplayBuffer, stock_kind])
def test_a_query_keeps_envs_writers_and_unflagged_ends_apart(buffers, make):
    buffer = make(buffers.replay(steps(), writers=2, envs_per_writer=2))
    buffer.extend(torch.stack([steps(3, 2), steps(3, 9, 10)]))
    run_to_end(add_as_lane, pickle.dumps(buffer), 100)
    buffer.extend(torch.stack([steps(2, 9, 3), steps(2, 9, 13)]))
    buffer.extend(torch.stack([steps(1, 9, 50), steps(1, 9, 60)]))
    assert sorted(seen(found.data) for found in buffer.query()) == [
        *([0, 1], [2, 3, 4], [10, 11, 12, 13, 14], [50], [60]),
        *([100, 101, 102, 103], [110, 111, 112, 113]),
    ]
    (found,) = buffer.query(lambda trajectory: trajectory.reward.sum() > 4)
    assert set(found.keys()) == {"observation", "next"}


def test_a_query_and_an_export_go_by_stored_labels_after_the_buffer_has_wrapped(buffers):
    class Exporter:
        def to_external(self, dataset):
            return [seen(dataset[place]) for place in range(len(dataset))]

    data = torch.stack([steps(6, 9), steps(6, 9, 100)])
    data["episode"] = data["observation"][..., 0].long() // 4
    data["step"] = data["observation"][..., 0].long() % 4
    buffer = buffers.holding(data, capacity=8, envs_per_writer=2)
    episodes = [[2, 3], [4, 5], [102, 103], [104, 105]]
    assert [seen(found.data) for found in buffer.query()] == episodes
    in_order = buffer.export(Exporter(), trajectory_key="episode", step_key="step")
    assert in_order == [number for episode in episodes for number in episode]
    assert buffer.export(Exporter()) == seen(buffer[:]) == [2, 102, 3, 103, 4, 104, 5, 105]


def test_fields_with_the_names_of_a_slices_marks_keep_their_values(buffers):
    data = steps().set("mask", torch.full((20, 2), 7)).set("is_init", torch.zeros(20, 1).bool())
    data["collector", "mask"] = torch.arange(20) != 1
    sample = buffers.holding(data, {"length": 3, "burn_in": 1}).sample(200)
    real = sample["index"] >= 0
    assert (sample["mask"][real] == 7).all() and sample.names == [None, "time"]
    assert sample["collector", "mask"].equal(real & (sample["observation"][..., 0] != 1))
    assert sample["is_init"][..., 0].equal(real & (real.cumsum(1) == 1))


def weights_by_row(buffer):
    sample = buffer.sample(2000)
    rows = sample[:, buffer.sampler.options.burn_in] if sample.ndim == 2 else sample
    return dict(zip(seen(rows), rows["priority_weight"].tolist(), strict=True))


@pytest.mark.parametrize("call", ["tensordict", "index", "flat", "one for each slice"])
def test_a_slices_priority_is_the_largest_of_its_real_steps(buffers, call):
    buffer = buffers.holding(steps(3, 3), {"length": 2, "burn_in": 1}, priority=EXACT)
    sample = buffer.sample(100)
    errors = torch.where(sample["mask"], 1 + sample["observation"][..., 0], 1e6)
    if call == "tensordict":
        buffer.update_tensordict_priority(sample.set("td_error", errors.unsqueeze(-1)))
    elif call == "one for each slice":
        buffer.update_priority(sample["index"], (errors * sample["mask"]).amax(1))
    else:
        shape = (-1,) if call == "flat" else errors.shape
        buffer.update_priority(sample["index"].reshape(shape), errors.reshape(shape))
    assert weights_by_row(buffer) == pytest.approx({0: 1, 1: 2 / 3, 2: 2 / 3})


def test_any_process_gives_priorities_with_its_rows(buffers):
    def extend(pickled):
        data = torch.stack([steps(2), steps(2, first=10)])
        pickle.loads(pickled).extend(data.set("error", torch.tensor([[1.0, 2], [-4, 8]])))

    replay = buffers.replay(steps(), priority=EXACT, envs_per_writer=2, writers=2)
    buffer = ShmReplayBuffer(replay, priority_key="error")
    ignored = torch.stack([steps(1, first=20), steps(1, first=30)]).set("error", torch.zeros(2, 1))
    buffer.extend(ignored, update_priority=False)
    assert weights_by_row(buffer) == {20: 1, 30: 1}
    run_to_end(extend, pickle.dumps(buffer))
    assert weights_by_row(buffer) == {0: 1, 1: 1 / 2, 10: 1 / 4, 11: 1 / 8, 20: 1, 30: 1}


def test_torchrls_uniform_sampler_ignores_the_specs_priorities(buffers):
    data = steps(5).set("td_error", torch.tensor([1.0, 0, 0, 0, 0]))
    replay = buffers.holding(data, priority=EXACT).storage.replay
    assert set(seen(stock_kind(replay).sample(200))) == set(range(5))


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
@pytest.mark.parametrize("samplers", [1, 2])
def test_a_checkpoint_has_the_priorities_and_the_annealed_beta(buffers, tmp_path, way, samplers):
    spec = {"priority": Priority(alpha=0.5, beta=0.5, epsilon=0, samplers=samplers)}
    buffer = buffers.holding(steps(3).set("td_error", torch.tensor([1.0, 4, 9])), **spec)
    buffer.update_priority(torch.tensor([2]), torch.tensor([16.0]))
    buffer.extend(steps(1, first=3))
    LinearScheduler(buffer, "beta", 1.0, 1).step()
    loaded = ShmReplayBuffer(buffers.replay(steps(), **spec))
    uniform = ShmReplayBuffer(buffers.replay(steps()))
    buffer.dumps(tmp_path)
    for other in (loaded, uniform):
        other.loads(tmp_path) if way == "dumps" else other.load_state_dict(buffer.state_dict())
    assert weights_by_row(loaded) == pytest.approx({0: 1, 1: 1 / 2, 2: 1 / 4, 3: 1 / 4})
    assert set(seen(uniform.sample(200))) == {0, 1, 2, 3}
    assert (tmp_path / "storage/rows.shmbuf").read_bytes()[12:].startswith(b"shmbuf rows 2\n")


@pytest.mark.parametrize("samplers", [1, 2])
def test_after_a_load_new_rows_get_the_highest_priority_ever_seen(buffers, samplers):
    spec = {"priority": Priority(alpha=0.5, beta=1, epsilon=0, samplers=samplers)}
    buffer = buffers.holding(steps(2).set("td_error", torch.tensor([1.0, 4])), **spec)
    for priority in (64.0, 4.0):
        buffer.update_priority(torch.tensor([1]), torch.tensor([priority]))
    loaded = ShmReplayBuffer(buffers.replay(steps(), **spec))
    loaded.load_state_dict(buffer.state_dict())
    for each in (buffer, loaded):
        each.extend(steps(1, first=2))
        assert weights_by_row(each) == pytest.approx({0: 1, 1: 1 / 2, 2: 1 / 8})


def test_alpha_cannot_be_annealed(buffers):
    scheduler = LinearScheduler(buffers.holding(steps(), priority=Priority()), "alpha", 1.0, 9)
    with pytest.raises(SchemaError, match=r"Priority\(alpha="):
        scheduler.step()


@pytest.mark.parametrize("make", [ShmReplayBuffer, stock_kind])
def test_a_generator_decides_the_draws_and_a_checkpoint_resumes_them(buffers, make):
    first, second = (
        make(buffers.replay(steps()), generator=torch.Generator().manual_seed(seed))
        for seed in (1, 2)
    )
    first.extend(steps())
    earlier = seen(first.sample(30))
    second.load_state_dict(first.state_dict())
    assert seen(first.sample(30)) == seen(second.sample(30)) != earlier


@pytest.mark.parametrize("group", ["agents", "red"])
def test_a_group_of_agents_has_its_batch_size_in_a_process_that_adds_nothing(buffers, group):
    data = steps().set("camera", TensorDict({"pixels": torch.zeros(20, 3, 4)}, [20]))
    data[group] = TensorDict({"action": torch.zeros(20, 3, 4)}, [20, 3])
    data["next", group] = TensorDict({"reward": torch.ones(20, 3, 1)}, [20, 3])
    replay = buffers.holding(data).storage.replay
    for options, shape in [({}, (5,)), ({"length": 2}, (5, 2)), ({"n_step": 2, "gamma": 1}, (5,))]:
        sample = ShmReplayBuffer(replay, **options).sample(5)
        assert sample[group].shape == sample["next", group].shape == (*shape, 3)
        assert sample["camera"].shape == shape
    assert sample["next", group, "reward"][:, 0].equal(sample["next", "reward"])


def test_any_group_keeps_the_batch_size_that_it_was_added_with(buffers):
    data = steps().set("units", TensorDict({"place": torch.zeros(20, 3, 4)}, [20, 3]))
    assert buffers.holding(data)[:2]["units"].shape == (2, 3)


def test_a_group_of_agents_with_stacked_frames_is_sampled(buffers):
    data = steps().set("agents", TensorDict({"view": torch.zeros(20, 3, 4)}, [20, 3]))
    episodes = dataclasses.replace(EPISODES, stack={"agents/view": 2})
    assert buffers.holding(data, episodes=episodes).sample(5)["agents", "view"].shape == (
        5,
        2,
        3,
        4,
    )


def test_returns_that_a_transform_sums_keep_their_count_of_steps(buffers):
    stock = TensorDictReplayBuffer(
        storage=LazyTensorStorage(50), transform=MultiStepTransform(3, 0.5)
    )
    stock.extend(steps())
    held = stock[:].exclude("index")
    episodes = Episodes(reward="next/reward", terminated="next/done", truncated=None)
    replay = buffers.replay(held, episodes=episodes)
    ours = ShmReplayBuffer(replay, transform=MultiStepTransform(3, 0.5))
    ours.extend(steps())
    assert (ours[:] == held).all()
    with pytest.raises(SchemaError, match="Leave out n_step"):
        ShmReplayBuffer(replay, n_step=2)


def test_whole_trajectories_for_several_envs_are_refused_with_a_remedy(buffers):
    with pytest.raises(SchemaError, match="envs_per_writer=1"):
        buffers.holding(steps(7), envs_per_writer=2)


@pytest.mark.parametrize(
    ("make", "options"),
    [(stock_kind, {}), *((ShmReplayBuffer, o) for o in ({}, {"prefetch": 2}, {"timeout": None}))],
)
def test_a_sample_that_waits_also_waits_for_pacing(buffers, make, options):
    replay = buffers.replay(steps(), pacing=Pacing(samples_per_insert=1, tolerance=20))
    replay.add(steps())
    buffer = make(replay, batch_size=19, **options)
    buffer.sample(), buffer.sample()
    if "prefetch" in options:
        buffer.synchronize()
    assert not buffer.can_sample()
    with pytest.raises(TimeoutError):
        buffer.sample(wait=True, timeout=0.05)
    (writer := threading.Timer(0.1, replay.add, [steps(first=20)])).start()
    assert len(buffer.sample(wait=True, timeout=60)) == 19
    writer.join()
    buffer.shutdown()


def test_waiting_spends_no_credit_that_comes_just_after_it_has_looked(buffers, monkeypatch):
    replay = buffers.replay(steps(), pacing=Pacing(samples_per_insert=1, tolerance=20))
    replay.add(steps())
    buffer = ShmReplayBuffer(replay, batch_size=19)
    buffer.sample(), buffer.sample()
    can_sample = buffer.storage._can_sample

    def look(batch_size):
        if not (was_ready := can_sample(batch_size)) and replay.added == 20:
            replay.add(steps(first=20))
        return was_ready

    monkeypatch.setattr(buffer.storage, "_can_sample", look)
    assert buffer.wait_until_sampleable(timeout=60)
    assert len(buffer.sample()) == 19


def test_the_first_sample_of_millions_of_rows_with_priorities_does_not_time_out(buffers):
    count = 4_000_000
    like = steps().select("observation")
    replay = buffers.replay(like, count, episodes=None, priority=Priority())
    replay.add({"observation": torch.ones(count, 1)}, priority=torch.ones(count))
    assert seen(ShmReplayBuffer(replay).sample(8)) == [1] * 8


def test_a_sample_waits_for_a_full_slice_until_it_is_cancelled(buffers):
    buffer, cancel = buffers.holding(steps(2), {"length": 3, "full": True}), threading.Event()
    threading.Timer(0.05, cancel.set).start()
    with pytest.raises(RuntimeError, match="cancelled"):
        buffer.sample(1, wait=True, cancel_event=cancel)


def test_prefetched_rows_go_through_a_pickle_and_a_checkpoint(buffers):
    options = {"n_step": 2, "prefetch": 2, "batch_size": 8}
    buffer = buffers.holding(steps(), options)
    buffer.sample()
    loaded = ShmReplayBuffer(buffers.replay(steps()), **options)
    loaded.load_state_dict(buffer.state_dict())
    pickled, sample = pickle.loads(pickle.dumps(buffer)), buffer.sample()
    assert (sample == loaded.sample()).all() and (sample == pickled.sample()).all()
    moved = sample["next", "observation"] - sample["observation"]
    assert moved[:, 0].tolist() == sample["steps_to_next_obs"].tolist()
    for each in (buffer, loaded, pickled):
        each.shutdown()


def test_a_buffer_needs_no_capacity(buffers):
    buffer = buffers.holding(steps(), capacity=None)
    assert buffer.stats()["size"] == 20 and seen(buffer[:]) == list(range(20))


def test_a_data_loaders_workers_draw_different_rows(buffers):
    options = {"n_step": 2, "batch_size": 30, "generator": torch.Generator().manual_seed(0)}
    dataset = buffers.holding(steps(), options).as_dataset(num_batches=2)
    loader = DataLoader(
        dataset,
        batch_size=None,
        num_workers=2,
        collate_fn=tensordict_collate,
        multiprocessing_context="fork",
    )
    first, second = loader
    assert seen(first) != seen(second) and second["steps_to_next_obs"].max() == 2
