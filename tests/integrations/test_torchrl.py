import pickle
import threading
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torchrl")

import torch
from elastic_kit import look, vise
from heap_kit import peak_bytes
from processes import eventually, run_to_end, running
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import (
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from torchrl.envs import GymEnv
from torchrl.envs.transforms import RenameTransform
from torchrl.objectives.value import TD0Estimator

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec
from shmbuf.adapter import read_runs
from shmbuf.integrations.torchrl import ShmReplayBuffer, ShmStorage, ShmWriter

GOLDEN = Path(__file__).with_name("golden") / "torchrl_rows_v1"
FLAG = Field(1, "bool")
FIELDS = {
    "observation": Field(64),
    "next": {"observation": Field(64), "reward": Field(1), "terminated": FLAG, "done": FLAG},
}
EPISODES = Episodes(
    reward="next/reward",
    terminated="next/terminated",
    truncated="next/done",
    next_of={"next/observation": "observation"},
)


def rows(numbers):
    """Every part of a row follows from its number. An episode ends at each 9."""
    numbers = np.array(numbers, np.float32)[..., None]
    obs, ends = np.repeat(numbers, 64, -1), numbers % 10 == 9
    later = {"observation": obs + 1, "reward": np.ones_like(numbers), "terminated": ends}
    return {"observation": obs, "next": {**later, "done": ends}}


def numbers(data):
    return data["observation"][..., 0].long()


def allocated(capacity=100, **options):
    return shmbuf.allocate(None, {"replay": ReplaySpec(FIELDS, capacity, **options)})


def add_from_outside(name, lane, values):
    with shmbuf.attach(name) as arena:
        arena.replay(lane=lane).add(rows(values))


def plain(replay, kind=TensorDictReplayBuffer, **options):
    return kind(storage=ShmStorage(replay), writer=ShmWriter(), **options)


BUFFERS = [lambda replay: plain(replay, ReplayBuffer), plain, ShmReplayBuffer]


@pytest.mark.parametrize("make", BUFFERS, ids=["ReplayBuffer", "TensorDictReplayBuffer", "ours"])
def test_samples_what_outside_processes_and_its_own_writer_add(make):
    with allocated(90, writers=3) as arena:
        buffer = make(arena.replay(seed=0))
        run_to_end(add_from_outside, arena.name, 0, range(5))
        run_to_end(add_from_outside, arena.name, 1, range(10, 12))
        index = buffer.extend(TensorDict(rows([20, 21]), [2]))
        last = buffer.add(TensorDict(rows(22), []))
        assert (len(buffer), buffer.write_count, buffer.storage.max_size) == (10, 10, 90)
        assert numbers(buffer[index]).tolist() == [20, 21] and numbers(buffer[last]) == 22
        everything = [0, 1, 2, 3, 4, 10, 11, 20, 21, 22]
        assert numbers(buffer[:]).tolist() == everything
        assert numbers(buffer[-2:]).tolist() == everything[-2:]
        assert [numbers(row) for row in buffer.storage] == everything
        data, info = buffer.sample(500, return_info=True)
        assert data.shape == (500,) and numbers(data).unique().tolist() == everything
        assert torch.equal(numbers(buffer[info["index"]]), numbers(data))


def write_for_ever(name):
    replay = shmbuf.attach(name).replay()
    for start in range(0, 1 << 60, 4):
        replay.add(rows(np.arange(start, start + 4) % (1 << 20)))


@pytest.mark.parametrize("make", [plain, ShmReplayBuffer])
def test_a_sample_is_whole_and_is_its_index_while_a_writer_laps_the_buffer(make):
    with allocated(16) as arena, running(write_for_ever, arena.name):
        buffer = make(arena.replay(), prefetch=2, batch_size=32)
        samples = 0
        while samples < 200 or buffer.write_count < 5000:
            data, samples = buffer.sample(wait=True, timeout=60), samples + 1
            assert (data["observation"] == data["index"][:, None] % (1 << 20)).all()
            assert torch.equal(data["next", "observation"], data["observation"] + 1)
        buffer.synchronize()


def test_an_overwritten_row_is_an_error_and_never_another_row():
    with allocated(4) as arena:
        buffer = plain(arena.replay())
        index = buffer.extend(TensorDict(rows(range(6)), [6]))
        assert buffer.storage.contains(index).tolist() == [False] * 2 + [True] * 4
        assert 5 in buffer.storage and -1 not in buffer.storage
        for gone in (index, 1, 6, -1):
            with pytest.raises(IndexError, match="overwritten"):
                buffer[gone]


@pytest.mark.parametrize("make", [plain, ShmReplayBuffer])
def test_waiting_ends_when_an_outside_writer_reaches_min_size(make):
    with allocated(min_size=5) as arena:
        buffer, cancel = make(arena.replay()), threading.Event()
        run_to_end(add_from_outside, arena.name, 0, range(4))
        with pytest.raises(TimeoutError):
            buffer.sample(2, wait=True, timeout=0.05)
        cancel.set()
        assert not buffer.wait_until_sampleable(2, cancel_event=cancel)
        later = threading.Timer(0.1, add_from_outside, (arena.name, 0, [4]))
        later.start()
        assert buffer.sample(2, wait=True).shape == (2,)
        later.join()


def test_waiting_ends_when_the_writers_die():
    def add_one_and_stay(name):
        replay = shmbuf.attach(name).replay()
        replay.add(rows([0]))
        threading.Event().wait()

    with allocated(min_size=5) as arena:
        buffer = plain(arena.replay())
        with running(add_one_and_stay, arena.name):
            eventually(lambda: len(buffer))
        with pytest.raises(shmbuf.PeerDied):
            buffer.sample(2, wait=True)


def test_a_collectors_batch_keeps_each_envs_time_order():
    with allocated(envs_per_writer=2, episodes=EPISODES) as arena:
        buffer = ShmReplayBuffer(arena.replay(seed=0), length=4)
        batch = TensorDict(rows([range(5, 15), range(100, 110)]), [2, 10])
        assert torch.equal(numbers(buffer[buffer.extend(batch)]), numbers(batch))
        data = buffer.sample(200)
        first = numbers(data)[:, :1]
        expected = first + torch.arange(4)
        real = (expected // 10 == first // 10) & ((expected < 15) | (expected >= 100))
        assert data.shape == (200, 4) and torch.equal(data["mask"], real)
        assert torch.equal(numbers(data), expected * real)
        with pytest.raises(shmbuf.SchemaError, match="envs_per_writer"):
            buffer.extend(TensorDict(rows(np.zeros((4, 2))), [4, 2]))


def test_a_real_collector_in_another_process_writes_through_a_pickled_buffer():
    def collect(pickled):
        torch.set_num_threads(1)
        theirs = pickle.loads(pickled)
        for batch in Collector(GymEnv("Pendulum-v1"), frames_per_batch=8, total_frames=16):
            theirs.extend(batch.select("observation", ("next", "observation")))

    pytest.importorskip("gymnasium")
    fields = {"observation": Field(3), "next": {"observation": Field(3)}}
    with shmbuf.allocate(None, {"replay": ReplaySpec(fields, 100)}) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        run_to_end(collect, pickle.dumps(buffer))
        held = buffer[:]
        assert len(held) == 16
        assert torch.equal(held["observation"][1:], held["next", "observation"][:-1])


def test_torchrls_value_estimator_discounts_n_step_rows_rightly():
    with allocated(episodes=EPISODES) as arena:
        arena.replay().add(rows(range(14)))
        data = ShmReplayBuffer(arena.replay(seed=0), n_step=3, gamma=0.5).sample(300)
        data["next", "state_value"] = torch.full((300, 1), 8.0)
        targets = TD0Estimator(gamma=0.5, value_network=None).value_estimate(
            data, next_value=data["next", "state_value"]
        )
        expected = {7: 1.75, 8: 1.5, 9: 1, 12: 1.5 + 8 / 4, 13: 1 + 8 / 2}
        assert targets[:, 0].tolist() == [expected.get(n, 2.75) for n in numbers(data).tolist()]


@pytest.mark.parametrize("length", [None, 2])
def test_td_errors_become_priorities(length):
    with allocated(episodes=EPISODES, priority=Priority(alpha=1)) as arena:
        buffer = ShmReplayBuffer(arena.replay(seed=0), length=length, beta=1)
        buffer.extend(TensorDict(rows([9, 19]), [2]))
        data = buffer.sample(50)
        data["td_error"] = torch.where(numbers(data) == 9, 1.0, -9.0)  # padding gets -9 too
        buffer.update_tensordict_priority(data)
        data = buffer.sample(4000)
        data = data[:, 0] if length else data
        assert (numbers(data) == 19).float().mean() == pytest.approx(0.9, abs=0.03)
        assert torch.allclose(data["priority_weight"], torch.where(numbers(data) == 9, 1, 1 / 9))


def test_transforms_and_bfloat16_pass_through():
    with shmbuf.allocate(None, {"replay": ReplaySpec({"x": Field(2, "bfloat16")}, 8)}) as arena:
        buffer = ShmReplayBuffer(arena.replay(), transform=RenameTransform(["x"], ["y"]))
        value = torch.tensor([[1.5, -3]], dtype=torch.bfloat16, requires_grad=True)
        buffer.extend(TensorDict({"x": value}, [1]))
        assert torch.equal(buffer.sample(1)["y"], value)


def fill_for_saving(arena):
    """Two lanes, one of them wrapped, with an invalid row and a break in time."""
    first = arena.replay(lane=0)
    first.add(rows(range(8)), valid=np.arange(8) != 5)
    first.break_episodes()
    first.add(rows([20, 21]))
    arena.replay(lane=1).add(rows([30, 31]))


def assert_as_saved(arena):
    data = ShmReplayBuffer(arena.replay(seed=0), n_step=3).sample(500)
    ends = data["next", "observation"][:, 0].long()
    assert dict(zip(numbers(data).tolist(), ends.tolist(), strict=True)) == {
        **{2: 5, 3: 5, 4: 5, 6: 8, 7: 8},
        **{20: 22, 21: 22, 30: 32, 31: 32},
    }


def for_saving():
    return allocated(16, writers=2, pooled=False, episodes=EPISODES)


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_a_checkpoint_comes_back_and_leaves_the_lanes_free(tmp_path, way):
    with for_saving() as arena:
        fill_for_saving(arena)
        assert_as_saved(arena)
        buffer = ShmReplayBuffer(arena.replay())
        buffer.dumps(tmp_path / "saved")
        torch.save(buffer.state_dict(), tmp_path / "state.pt")
    with for_saving() as arena:
        buffer = ShmReplayBuffer(arena.replay())
        if way == "dumps":
            buffer.loads(tmp_path / "saved")
        else:
            buffer.load_state_dict(torch.load(tmp_path / "state.pt"))
        assert_as_saved(arena)
        run_to_end(add_from_outside, arena.name, 1, [40])
        with pytest.raises(shmbuf.SchemaError, match="new arena"):
            buffer.loads(tmp_path / "saved")


@pytest.mark.parametrize("way", ["dumps", "state_dict"])
def test_a_pools_checkpoint_keeps_a_lane_beyond_its_share_and_the_order_of_ageing(tmp_path, way):
    def load(arena):
        buffer = ShmReplayBuffer(arena.replay())
        buffer.loads(tmp_path) if way == "dumps" else buffer.load_state_dict(state)
        return buffer

    with allocated(20, writers=3, pooled=True, episodes=EPISODES) as arena:
        for first, stop, lane in [(0, 9, 2), (9, 12, 0), (12, 24, 2)]:
            run_to_end(add_from_outside, arena.name, lane, range(first, stop))
        buffer = ShmReplayBuffer(arena.replay())
        assert buffer.storage.max_size == 20 <= len(buffer) < 24
        assert (held := numbers(buffer[:]).tolist()) == list(range(24 - len(buffer), 24))
        buffer.dumps(tmp_path)
        state = buffer.state_dict()
    with allocated(20, writers=5, pooled=True, episodes=EPISODES) as arena:
        buffer = load(arena)
        assert numbers(buffer[:]).tolist() == held
        ids = buffer.extend(TensorDict(rows(range(24, 30)), [6]))
        assert numbers(buffer[ids]).tolist() == list(range(24, 30))
        assert len(buffer) < 29 and numbers(buffer[:]).tolist() == list(range(30 - len(buffer), 30))
    for options, said in [({"writers": 3, "pooled": False}, "pooled=True"), ({}, "writers")]:
        with allocated(20, **options) as arena, pytest.raises(shmbuf.SchemaError, match=said):
            load(arena)


def test_checkpoints_after_a_shrink_leave_the_good_rows(tmp_path):
    options = {"min_capacity": 500, "episodes": EPISODES}
    with vise(stepped=True) as limit, allocated(10**7, **options) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        buffer.extend(TensorDict(rows(range(9000)), [9000]))
        buffer.dumps(tmp_path)
        limit.set(0)
        look(arena)
        for _ in range(3):
            buffer.dumps(tmp_path)
    (kept,) = tmp_path.rglob("rows.shmbuf.*")
    kept.replace(kept.with_name("rows.shmbuf"))
    with allocated(10**7, **options) as arena:
        (buffer := ShmReplayBuffer(arena.replay())).loads(tmp_path)
        assert numbers(buffer[:]).tolist() == list(range(9000))


def test_quarantined_rows_do_not_come_back_from_a_checkpoint(tmp_path):
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 10)}
    with shmbuf.allocate(None, specs, guard=shmbuf.Guard(dump_dir=tmp_path / "dumps")) as arena:
        arena.replay().add({"x": [1, np.nan, 3]})
        ShmReplayBuffer(arena.replay()).dumps(tmp_path)
    with shmbuf.allocate(None, specs) as arena:
        (buffer := ShmReplayBuffer(arena.replay())).loads(tmp_path)
        assert buffer[:]["x"].tolist() == [1, 3]


def test_an_elastic_buffer_yields_and_its_checkpoint_comes_back(tmp_path):
    options = {"min_capacity": 500, "episodes": EPISODES}
    with vise(stepped=True) as limit, allocated(10**7, **options) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        buffer.extend(TensorDict(rows(range(9000)), [9000]))
        assert len(buffer) == 9000
        limit.set(0)
        look(arena)
        held = list(range(9000 - len(buffer), 9000))
        assert 500 <= len(held) < 4000 and numbers(buffer[:]).tolist() == held
        assert numbers(buffer.sample(500)).min() >= held[0]
        buffer.dumps(tmp_path)
    with allocated(10**7, **options) as arena:
        (buffer := ShmReplayBuffer(arena.replay())).loads(tmp_path)
        assert numbers(buffer[:]).tolist() == held


def test_fixed_lanes_rows_load_into_a_pool():
    with allocated(16, writers=2, pooled=True, episodes=EPISODES) as arena:
        ShmStorage(arena.replay()).loads(GOLDEN)
        assert_as_saved(arena)


def test_reads_rows_of_the_first_version():
    with for_saving() as arena:
        ShmStorage(arena.replay()).loads(GOLDEN)
        assert_as_saved(arena)


@pytest.mark.parametrize(
    "spoil", [lambda saved: saved[:-12], lambda saved: saved[:-30] + b"?" + saved[-29:]]
)
def test_a_damaged_checkpoint_adds_nothing(tmp_path, spoil):
    (tmp_path / "rows.shmbuf").write_bytes(spoil((GOLDEN / "rows.shmbuf").read_bytes()))
    with for_saving() as arena:
        with pytest.raises(shmbuf.CorruptSegment, match="earlier checkpoint"):
            ShmStorage(arena.replay()).loads(tmp_path)
        assert arena.replay().added == 0


def test_a_checkpoint_of_another_form_is_refused():
    with allocated() as arena, pytest.raises(shmbuf.SchemaError, match="same fields, writers"):
        ShmStorage(arena.replay()).loads(GOLDEN)


@pytest.mark.parametrize(
    "sampler",
    [
        SamplerWithoutReplacement,
        lambda: SliceSampler(slice_len=2),
    ],
)
def test_a_sampler_that_picks_by_place_is_refused(sampler):
    with allocated() as arena:
        arena.replay().add(rows(range(10)))
        with pytest.raises(shmbuf.SchemaError, match="ShmReplayBuffer"):
            plain(arena.replay(), sampler=sampler).sample(4)


def test_the_stock_writer_and_wrong_keys_are_refused_and_nothing_is_lost():
    with allocated() as arena:
        arena.replay().add(rows(range(5)))
        data = TensorDict(rows([7]), [1])
        with pytest.raises(shmbuf.SchemaError, match="ShmWriter"):
            ReplayBuffer(storage=ShmStorage(arena.replay())).extend(data)
        buffer = plain(arena.replay())
        with pytest.raises(shmbuf.SchemaError, match="unknown 'logits'"):
            buffer.extend(data.set("logits", torch.zeros(1)))
        with pytest.raises(shmbuf.ShmbufError, match="new arena"):
            buffer.empty()
        assert numbers(buffer[:]).tolist() == [0, 1, 2, 3, 4]


def test_dumps_and_loads_take_no_second_copy(tmp_path):
    def dump_and_load():
        ShmReplayBuffer(arena.replay()).dumps(tmp_path)
        with shmbuf.allocate(None, arena.specs) as other:
            ShmReplayBuffer(other.replay()).loads(tmp_path)
            assert other.replay().get([1023])["x"].min() == 1

    with shmbuf.allocate(None, {"replay": ReplaySpec({"x": Field(1 << 14)}, 1024)}) as arena:
        arena.replay().add({"x": np.ones((1024, 1 << 14), np.float32)})
        assert peak_bytes(dump_and_load) < 32 << 20  # of 64


def test_a_batch_that_is_offered_again_after_a_timeout_is_no_break():
    pacing = shmbuf.Pacing(samples_per_insert=1, tolerance=2)
    with allocated(episodes=EPISODES, pacing=pacing) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        buffer.extend(TensorDict(rows(range(5)), [5]))
        with pytest.raises(shmbuf.Timeout):
            buffer.extend(TensorDict(rows([5, 6]), [2]))
        buffer.sample(3)
        buffer.extend(TensorDict(rows([5, 6]), [2]))
        assert [len(run.ids) for run in read_runs(arena.replay())] == [7]


def test_compressed_fields_give_the_same_rows_and_load_either_way():
    packed = Field(64, compress=True)
    fields = {"observation": packed, "next": {**FIELDS["next"], "observation": packed}}
    specs = {
        key: ReplaySpec(these, 1000, pooled=True, episodes=EPISODES)
        for key, these in (("packed", fields), ("plain", FIELDS))
    }
    with shmbuf.allocate(None, specs) as arena, shmbuf.allocate(None, specs) as other:
        buffers = [
            ShmReplayBuffer(a.replay(key), n_step=3) for a in (arena, other) for key in specs
        ]
        for source, loaded in zip(buffers[:2], buffers[:1:-1], strict=True):
            source.extend(TensorDict(rows(range(50)), [50]))
            loaded.load_state_dict(source.state_dict())
        assert all(a.stats()["packed"].compression_ratio > 2 for a in (arena, other))
        assert all((buffer[:] == buffers[1][:]).all() for buffer in buffers)
        sample = buffers[0].sample(100)
        later = sample["observation"] + sample["steps_to_next_obs"].reshape(100, 1)
        assert sample["next", "observation"].equal(later)


def test_slices_are_strided_full_and_picked():
    with allocated(episodes=EPISODES, priority=Priority()) as arena:
        arena.replay().add(rows(range(100)))
        options = {"length": 3, "stride": 4, "full": True, "fields": ["observation"], "threads": 2}
        data = ShmReplayBuffer(arena.replay(seed=0), uniform=True, **options).sample(50)
        assert set(data.keys()) == {"observation", "index", "mask", "collector"}
        assert data["mask"].all()
        assert set((numbers(data)[:, 0] % 10).tolist()) == {0, 4}


def test_picked_returns_still_stop_at_end_flags_that_were_not_picked():
    episodes = Episodes(reward="next/reward", terminated=None, truncated=None)
    with allocated(episodes=episodes) as arena:
        arena.replay().add(rows(range(100)))
        picked = ["observation", "next/reward"]
        data = ShmReplayBuffer(arena.replay(seed=0), n_step=3, gamma=1, fields=picked).sample(200)
        assert list(data["next"].keys()) == ["reward"]
        assert (
            data["next", "reward"][:, 0].tolist() == (10 - numbers(data) % 10).clamp(max=3).tolist()
        )


def test_slices_have_step_ids_where_a_field_is_mutable():
    spec = ReplaySpec({**FIELDS, "latent": Field(mutable=True)}, 100, episodes=EPISODES)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        (replay := arena.replay(seed=0)).add({**rows(range(20)), "latent": np.zeros(20)})
        buffer = ShmReplayBuffer(replay, length=4)
        data = buffer.sample(200)
        assert replay.update(data["step_ids"], {"latent": numbers(data) + 0.5}) == 0
        assert buffer[:]["latent"].tolist() == [number + 0.5 for number in range(20)]


@pytest.mark.parametrize("gamma", [0.5, 1], ids=["summed by the buffer", "summed by the adapter"])
def test_chunks_have_their_steps_and_a_mask_but_no_time_axis(gamma):
    agents = {"action": Field((2, 1)), "state": Field((2, 1))}
    spec = ReplaySpec({**FIELDS, "agents": agents}, 100, episodes=EPISODES)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        values = np.arange(50.0).repeat(2).reshape(50, 2, 1)
        arena.replay().add({**rows(range(50)), "agents": dict.fromkeys(agents, values)})
        options = {"n_step": 3, "gamma": gamma, "along": ["agents/action"]}
        data = ShmReplayBuffer(arena.replay(seed=0), **options).sample(200)
    steps = numbers(data)[:, None] + torch.arange(3)
    real = steps // 10 == steps[:, :1] // 10
    assert data.shape == (200,) and data["mask"].equal(real) and not real.all()
    assert data["agents", "action"][:, :, 1, 0].equal((steps * real).float())
    assert data["agents", "state"].shape == (200, 2, 1)
    assert data["steps_to_next_obs"].equal(real.sum(1))
    assert data["next", "reward"][:, 0].equal((real * float(gamma) ** torch.arange(3)).sum(1))


def test_the_mask_of_chunks_never_replaces_a_field():
    spec = ReplaySpec({**FIELDS, "mask": FLAG}, 100, episodes=EPISODES)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        with pytest.raises(shmbuf.SchemaError, match="leave it out with fields="):
            ShmReplayBuffer(arena.replay(), n_step=2, along=["observation"])
        ShmReplayBuffer(arena.replay(), n_step=2, along=["observation"], fields=["observation"])
