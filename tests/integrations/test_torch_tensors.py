# ruff: noqa: E402
import contextlib
import gc
import itertools
import pickle

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from exchange_kit import in_thread
from inherited import assert_all_decided, inherited_members
from torch.utils.data import DataLoader

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, RingSpec, SchemaError
from shmbuf.integrations._internals import map_slots
from shmbuf.integrations.torch import ReplayDataset, TensorSteps, as_tensors
from shmbuf.spec.fields import DTYPES, leaves, storage_dtype

pytestmark = pytest.mark.filterwarnings("error::UserWarning:shmbuf")
every_device = pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
        ),
    ],
)

FIELDS = {
    "obs": {dtype: Field((3,), dtype) for dtype in DTYPES},
    "reward": Field(),
    "terminated": Field(dtype="bool"),
}


def numbered(numbers):
    """Rows that hold their own number in every dtype."""
    numbers = np.asarray(numbers)
    wide = np.stack([numbers] * 3, axis=-1)
    obs = {dtype: wide.astype(storage_dtype(field)) for dtype, field in FIELDS["obs"].items()}
    return {"obs": obs, "reward": np.ones(numbers.shape), "terminated": numbers % 10 == 9}


def assert_numbered(tensors, numbers):
    wide = torch.tensor(np.stack([numbers] * 3, axis=-1))
    for name, tensor in tensors["obs"].items():
        assert tensor.dtype == getattr(torch, name)
        assert tensor.tolist() == wide.to(tensor.dtype).tolist()


def filled(priority=None, pooled=False, **sampling):
    options = {"episodes": Episodes(truncated=None), "priority": priority, "pooled": pooled}
    specs = {
        "replay": ReplaySpec(FIELDS, 100, writers=4 if pooled else 1, **options),
        "batches": BatchSpec("replay", 5, 3, **sampling),
        "ring": RingSpec(FIELDS, 3),
    }
    arena = shmbuf.allocate(None, specs)
    arena.replay().add(numbered(range(100)))
    return arena


@every_device
def test_an_exchanges_requests_become_tensors_and_its_reply_takes_them(device):
    reply = {
        "action": Field(2),
        "group": {"half": Field(2, "bfloat16"), "best": Field((), "int32")},
    }
    spec = shmbuf.ExchangeSpec({"obs": Field(2, "bfloat16")}, reply, clients=1, envs_per_client=2)
    scale = torch.tensor(2.0, device=device, requires_grad=True)
    with shmbuf.allocate(None, {"exchange": spec}) as arena:
        asked = in_thread(arena.exchange().ask, {"obs": torch.tensor([[1.5, 2], [4, 3]])})
        with arena.exchange().gather() as requests:
            obs = as_tensors(requests, device=device)["obs"]
            assert obs.dtype == torch.bfloat16 and obs.is_contiguous()
            group = {"half": obs.T, "best": obs.argmax(1)}
            requests.reply({"action": scale * obs.float(), "group": group})
        assert asked.result()["action"].tolist() == [[3, 4], [8, 6]]
        assert asked.result()["group"]["half"].astype(float).tolist() == [[1.5, 4], [2, 3]]
        assert asked.result()["group"]["best"].tolist() == [1, 0]
    assert obs.tolist() == [[1.5, 2], [4, 3]]


@every_device
@pytest.mark.parametrize("copy", [False, True])
def test_a_mixed_step_says_where_its_rows_are_from(device, copy):
    episodes, shares = Episodes(truncated=None), {"online": 0.6, "demos": 0.4}
    specs = {
        "online": ReplaySpec(FIELDS, 100, episodes=episodes, priority=Priority()),
        "demos": ReplaySpec(dict(reversed(FIELDS.items())), 100, episodes=episodes),
        "batches": BatchSpec(shares, 5, 3, length=2, full=True, fields=["obs/bfloat16"]),
    }
    with shmbuf.allocate(None, specs) as arena:
        arena.replay("online").add(numbered(range(50)))
        arena.replay("demos").add(numbered(range(50, 100)))
        steps = TensorSteps(arena.batches(timeout=60), device=device, copy=copy)
        for batch in next(steps):
            for moved in (batch, batch.to("cpu")):
                assert list(moved) == ["obs"] and list(moved["obs"]) == ["bfloat16"]
                assert moved.sources.tolist() == [0, 0, 0, 1, 1]
                assert moved.weights[moved.sources == 1].tolist() == [1, 1]
                assert_numbered(moved, moved.step_ids % 2**30 + 50 * moved.sources[:, None])
        step_ids = batch.step_ids.tolist()
        next(steps), next(steps)
        assert batch.step_ids.tolist() == step_ids


def test_a_dataset_takes_every_option_of_sampling():
    with filled(Priority()) as arena:
        arena.replay().update_priorities(np.arange(100), 1.0 * (np.arange(100) == 0))
        options = {"length": 3, "stride": 4, "full": True, "fields": ["obs"], "threads": 2}
        dataset = ReplayDataset(arena.replay(seed=0), 50, uniform=True, **options)
        batch = next(iter(DataLoader(dataset, batch_size=None)))
        assert list(batch) == ["obs"] and batch.weights is None and batch.mask.all()
        assert set(batch.ids % 10) == {0, 4}
        assert_numbered(batch, batch.step_ids)
        with pytest.raises(SchemaError, match="no field 'ob'"):
            ReplayDataset(arena.replay(), 50, fields=["ob"])
        with pytest.raises(SchemaError, match="beta or uniform"):
            ReplayDataset(arena.replay(), 50, beta=1, uniform=True)


def publish(ring, number):
    with ring.write() as slot:
        for name, value in numbered(number).items():
            slot[name] = value


def assert_shared(tensors, arrays):
    for (_, tensor), (_, array) in zip(leaves(tensors), leaves(arrays), strict=True):
        assert tensor.data_ptr() == array.ctypes.data


def test_a_batch_becomes_tensors_without_a_copy():
    with filled(Priority()) as arena:
        batch = arena.replay().sample(8, n_step=2)
        tensors = as_tensors(batch, fields=FIELDS)
        assert_shared(tensors, batch)
        assert_numbered(tensors, batch.ids)
        assert tensors.weights.data_ptr() == batch.weights.ctypes.data
        assert tensors.discounts.tolist() == batch.discounts.tolist()
        assert tensors.mask is None
        assert arena.replay().update_priorities(tensors.ids, tensors["reward"]) == 0
        assert tensors.to("meta").weights.is_meta and tensors.to("meta")["obs"]["int8"].is_meta


def test_slots_are_written_and_read_through_tensors_without_a_copy():
    with filled() as arena:
        with arena.ring().write() as slot:
            for _, tensor in leaves(as_tensors(slot)):
                tensor.fill_(1)
        with arena.ring().read() as slot:
            tensors = as_tensors(slot)
            assert_shared(tensors, slot)
            assert not slot["reward"].flags.writeable
    del arena, slot
    gc.collect()
    assert_numbered(tensors, 1)  # they keep the memory mapped


@every_device
def test_each_slot_of_a_ring_reaches_the_device(device):
    with filled() as arena:
        for number in range(3):
            publish(arena.ring(), number)
        for number in range(3):
            with arena.ring().read() as slot:
                tensors = as_tensors(slot, device=device)
                assert tensors["reward"].device.type == device
                assert_numbered(tensors, number)


@every_device
@pytest.mark.parametrize("copy", [False, True])
def test_steps_are_minibatches_of_the_rows_that_their_ids_name(device, copy):
    with filled(Priority(), n_step=2, gamma=0.5) as arena:
        for step in itertools.islice(TensorSteps(arena.batches(copy=copy), device=device), 6):
            assert [len(batch.ids) for batch in step] == [5, 5, 5]
            for batch in step:
                assert_numbered(batch, batch.ids)
                assert batch.weights.device.type == device
                assert batch.weights.tolist() == [1] * 5
                assert batch.discounts.tolist() == [0.5 if i % 10 == 9 else 0.25 for i in batch.ids]


@every_device
def test_steps_of_sequences_have_their_mask(device):
    with filled(length=4) as arena:
        for batch in next(TensorSteps(arena.batches(), device=device)):
            numbers = batch.ids[:, None] + np.arange(4)
            mask = numbers // 10 == batch.ids[:, None] // 10
            assert batch.mask.tolist() == mask.tolist()
            assert_numbered(batch, numbers * mask)


@every_device
@pytest.mark.parametrize("options", [{}, {"length": 4}])
@pytest.mark.parametrize("copy", [False, True])
def test_a_steps_tensors_can_be_viewed_flat(device, options, copy):
    with filled(**options) as arena:
        batches = next(TensorSteps(arena.batches(), device=device, copy=copy))
        batches.append(as_tensors(next(arena.batches())[1], device=device, copy=copy))
    for batch in batches:
        assert all(tensor.view(-1).equal(tensor.flatten()) for _, tensor in leaves(batch))
        assert all(tensor.is_contiguous() for _, tensor in leaves(batch))


def test_what_is_contiguous_in_a_step_is_not_copied_on_the_cpu():
    with filled(Priority()) as arena:
        slots = {next(arena.batches()).block.ctypes.data for _ in range(2)}
        for step in itertools.islice(TensorSteps(arena.batches()), 3):
            assert step[0].weights.untyped_storage().data_ptr() in slots


def test_every_member_that_the_dataset_inherits_acts_as_any_iterable_datasets():
    tried = {"__iter__", "__add__", "__getitem__"}
    for_typing = {"__orig_bases__", "__parameters__"}
    assert_all_decided(inherited_members(ReplayDataset, "torch"), tried | for_typing, ())
    with filled() as arena:
        dataset = ReplayDataset(arena.replay(), 4)
        batch = next(iter(dataset + dataset))
        assert_numbered(batch, batch.ids)
        with pytest.raises(NotImplementedError):
            dataset[0]


@pytest.mark.parametrize("make", [lambda a: TensorSteps(a.batches(timeout=0.01)), None])
def test_iteration_goes_on_after_a_timeout(make):
    specs = {"replay": ReplaySpec(FIELDS, 9), "batches": BatchSpec("replay", 2)}
    with shmbuf.allocate(None, specs) as arena:
        source = make(arena) if make else iter(ReplayDataset(arena.replay(), 2, timeout=0.01))
        with pytest.raises(shmbuf.Timeout):
            next(source)
        arena.replay().add(numbered([7]))
        got = None
        while got is None:
            with contextlib.suppress(shmbuf.Timeout):
                got = next(source)
        assert_numbered(got[0] if make else got, [7, 7])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("workers", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_data_loader_yields_batches_that_differ_between_workers(workers, method):
    with filled() as arena:
        dataset = ReplayDataset(arena.replay(seed=1), 16, n_step=2)
        loader = DataLoader(dataset, None, num_workers=workers, multiprocessing_context=method)
        batches = list(itertools.islice(loader, 4))
    assert len({tuple(batch.ids) for batch in batches}) == 4
    for batch in batches:
        assert_numbered(batch, batch.ids)
        assert batch.discounts.shape == (16,)


def test_steps_and_a_dataset_draw_from_all_of_a_pool():
    with filled(Priority(), pooled=True, n_step=2) as arena:
        batches = [
            b for step in itertools.islice(TensorSteps(arena.batches(), copy=True), 9) for b in step
        ]
    with filled(pooled=True) as arena:
        batches.append(next(iter(ReplayDataset(arena.replay(seed=0), 2000, n_step=2))))
    for batch in batches:
        assert_numbered(batch, batch.ids // 4)
    assert len(set(batches[-1].ids)) == 100


def test_a_dataset_of_sequences():
    with filled() as arena:
        batch = next(iter(ReplayDataset(arena.replay(), 4, length=3, burn_in=2)))
    assert batch.mask.shape == batch["reward"].shape == (4, 5)
    assert batch["obs"]["int64"][:, 2, 0].tolist() == batch.ids.tolist()


def test_action_chunks_become_tensors_with_their_masks():
    spec = ReplaySpec(
        {"action": Field(2), "done": Field(dtype="bool")},
        8,
        episodes=shmbuf.Episodes(reward=None, terminated="done", truncated=None),
    )
    options = {"n_step": 3, "along": ["action"]}
    specs = {"replay": spec, "batches": BatchSpec("replay", 40, 2, **options)}
    with shmbuf.allocate(None, specs) as arena:
        numbers = np.arange(8)
        arena.replay().add({"action": numbers[:, None] + [0, 0], "done": numbers % 4 == 3})
        sampled = next(iter(ReplayDataset(arena.replay(), 40, **options)))
        for batch in (sampled, *next(TensorSteps(arena.batches()))):
            steps = torch.from_numpy(batch.ids)[:, None] + torch.arange(3)
            assert batch.mask.equal(steps // 4 == steps[:, :1] // 4)
            assert batch["action"].equal((steps * batch.mask)[..., None].expand(40, 3, 2).float())


def test_wrong_arguments_are_refused_at_once():
    with filled() as arena:
        with pytest.raises(SchemaError, match="TensorSteps"):
            as_tensors(next(arena.batches()))
        with pytest.raises(SchemaError, match=r"arena\.batches\(\)"):
            TensorSteps(arena)
        with pytest.raises(SchemaError, match=r"arena\.replay\(\)"):
            ReplayDataset(arena, 4)
        with pytest.raises(SchemaError, match="beta needs priorities"):
            ReplayDataset(arena.replay(), 4, beta=0.5)
        publish(arena.ring(), 1)
        with arena.ring().read() as slot:
            pass
        with pytest.raises(shmbuf.Closed, match="lease has ended"):
            as_tensors(slot)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_steps_on_a_busy_gpu_are_whole_and_the_callers_to_keep():
    with filled() as arena:
        work, kept = torch.eye(4096, device="cuda"), []
        for step in itertools.islice(TensorSteps(arena.batches(), device="cuda"), 200):
            work = work @ work
            kept += step
    for batch in kept:
        assert_numbered(batch, batch.ids)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_failure_to_pin_is_not_blamed_on_the_next_kernel(monkeypatch):
    with filled() as arena:
        publish(arena.ring(), 1)
        with arena.ring().read() as slot:
            block, runtime = map_slots(slot), torch.cuda.cudart()
            monkeypatch.setattr("shmbuf.integrations._transfer.map_slots", lambda slot: block)
            assert not int(runtime.cudaHostRegister(block.ctypes.data, block.nbytes, 0))
            with pytest.raises(shmbuf.ShmbufError, match="cudaHostRegister"):  # pinned already
                as_tensors(slot, device="cuda")
            assert torch.ones(2, device="cuda").sum() == 2
            runtime.cudaHostUnregister(block.ctypes.data)


def test_with_copy_tensors_outlast_the_recycling_of_their_memory():
    with filled() as arena:
        kept = []
        for number in range(7):
            publish(arena.ring(), number)
            with arena.ring().read() as slot:
                kept.append(as_tensors(slot, copy=True))
        steps = list(itertools.islice(TensorSteps(arena.batches(), copy=True), 6))
    for number, tensors in enumerate(kept):
        assert_numbered(tensors, number)
    for batch in itertools.chain(*steps):
        assert_numbered(batch, batch.ids)


def test_kept_tensors_of_steps_never_change():
    with filled() as arena:
        steps = list(itertools.islice(TensorSteps(arena.batches()), 6))
        wrapped = [as_tensors(next(arena.batches())[0]) for _ in range(6)]
    for batch in itertools.chain(wrapped, *steps):
        assert_numbered(batch, batch.ids)


def test_a_mixed_batchs_ids_keep_their_source_as_a_tensor_and_in_a_pickle():
    specs = dict.fromkeys("ab", ReplaySpec(FIELDS, 50))
    specs["mix"] = BatchSpec({"a": 0.5, "b": 0.5}, 8, fields=["reward"])
    with shmbuf.allocate(None, specs) as arena:
        arena.replay("a").add(numbered(range(50)))
        arena.replay("b").add(numbered(range(50, 100)))
        (batch,) = pickle.loads(pickle.dumps(next(TensorSteps(arena.batches(timeout=60)))))
        rows = as_tensors(arena.replay("b").get(torch.as_tensor(batch.ids)))
    assert rows["reward"].equal(batch["reward"][4:])


def test_an_empty_field_is_an_empty_tensor():
    fields = {"none": Field(0, "bfloat16"), "x": Field()}
    specs = {"r": ReplaySpec(fields, 4), "b": BatchSpec("r", 3), "q": RingSpec(fields)}
    with shmbuf.allocate(None, specs) as arena, arena.ring().write() as slot:
        arena.replay().add_one({"none": [], "x": 1})
        assert next(TensorSteps(arena.batches()))[0]["none"].shape == (3, 0)
        for device in ("cpu", "meta"):
            assert as_tensors(slot, device=device)["none"].dtype == torch.bfloat16
