"""The TorchRL adapter beside TorchRL's own buffer, both fed by its collector."""

import numpy as np
import pytest

pytest.importorskip("torchrl")

import gymnasium
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.data.postprocs import MultiStep
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv
from torchrl.objectives.value import TD0Estimator

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec
from shmbuf.integrations.torchrl import ShmReplayBuffer

ENVS, STEPS = 3, 24


class Odometer(gymnasium.Env):
    """Never shows a number twice. It terminates after 2 to 6 steps, and is cut at 5."""

    observation_space = gymnasium.spaces.Box(0, 1e6, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, number):
        self.count, self.random = 1000 * number, np.random.default_rng(number)

    def reset(self, *, seed=None, options=None):
        self.count, self.left = self.count + 1, self.random.integers(2, 7)
        return np.float32([self.count]), {}

    def step(self, action):
        self.count, self.left = self.count + 1, self.left - 1
        return np.float32([self.count]), self.random.normal(), self.left == 0, False, {}


def collector(steps=8, **options):
    torch.manual_seed(0)
    makers = [lambda number=number: GymWrapper(Odometer(number)) for number in range(ENVS)]
    envs = TransformedEnv(SerialEnv(ENVS, makers), StepCounter(5))
    return Collector(
        envs, None, frames_per_batch=ENVS * steps, total_frames=ENVS * STEPS, **options
    )


@pytest.fixture(scope="module")
def batches():
    return [batch.clone() for batch in collector()]


def allocated(batch, envs=ENVS, pooled=False, **episodes):
    episodes = {
        "terminated": "next/done",
        "next_of": {"next/observation": "observation"},
        **episodes,
    }
    fields = shmbuf.fields_like(batch[0, 0].exclude("collector"))
    episodes = Episodes(**{"reward": "next/reward", "truncated": None, **episodes})
    lanes = {"writers": 10, "pooled": True} if pooled else {}  # as fixed lanes, too small
    spec = ReplaySpec(fields, 300, envs_per_writer=envs, episodes=episodes, **lanes)
    return shmbuf.allocate(None, {"r": spec})


def assert_slices_follow(replay, count=ENVS * STEPS):
    """Returns how many steps the slices from all rows hold."""
    slices = ShmReplayBuffer(replay, length=3).sample(2000)
    seen = slices["observation"][..., 0]
    assert torch.equal(seen, (seen[:, :1] + torch.arange(3)) * slices["mask"])
    lengths = dict(zip(seen[:, 0].tolist(), slices["mask"].sum(1).tolist(), strict=True))
    assert len(lengths) == count
    return sum(lengths.values())


LAYOUTS = {
    "as collected": lambda batch: batch,
    "flattened": lambda batch: batch.reshape(-1),
    "flattened, no ids": lambda batch: batch.exclude("collector").reshape(-1),
    "time first": lambda batch: batch.transpose(0, 1),
    "time first, flattened": lambda batch: batch.exclude("collector").transpose(0, 1).reshape(-1),
    "stacked workers": lambda batch: batch.unsqueeze(0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_batch_gives_the_stock_rows_and_each_envs_order(batches, layout):
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(300))
    with allocated(batches[0]) as arena, allocated(batches[0]) as plain:
        ours = ShmReplayBuffer(arena.replay())
        for batch in batches:
            ShmReplayBuffer(plain.replay()).extend(batch.clone())
            stock.extend(batch.exclude("collector").reshape(-1))
            given = LAYOUTS[layout](batch.clone())
            assert torch.equal(ours[ours.extend(given)]["observation"], given["observation"])
        held, wanted = (
            b[:][b[:]["observation"][:, 0].argsort()].exclude("index") for b in (ours, stock)
        )
        assert (held == wanted).all()
        assert assert_slices_follow(arena.replay(seed=0)) == assert_slices_follow(
            plain.replay(seed=0)
        )


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("extend_buffer", [True, False])
def test_a_collector_writes_to_the_buffer_itself(batches, extend_buffer, pooled):
    with allocated(batches[0], pooled=pooled) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        for _ in collector(replay_buffer=buffer, extend_buffer=extend_buffer):
            pass
        assert assert_slices_follow(arena.replay(seed=0)) > 2 * ENVS * STEPS - 10


@pytest.mark.parametrize("ids", [True, False])
def test_several_envs_in_one_envs_place_are_not_joined(batches, ids):
    with allocated(batches[0], envs=1) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        for batch in batches:
            buffer.extend((batch if ids else batch.exclude("collector")).reshape(-1).clone())
        assert_slices_follow(arena.replay(seed=0))


def test_no_slice_spans_a_collectors_own_reset(batches):
    with allocated(batches[0]) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        for batch in collector(3, reset_at_each_iter=True):
            buffer.extend(batch.exclude("collector"))
        assert_slices_follow(arena.replay(seed=0))


@pytest.mark.parametrize(
    "episodes",
    [
        {},
        {"terminated": "next/terminated", "truncated": "next/truncated"},
        {"terminated": "next/terminated", "next_of": None},
        {"store_once": True, "mean_length": 2},
        {"store_once": True, "mean_length": 2, "pooled": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("gamma", [0.9, 1])
def test_n_step_targets_are_torchrls_one_step_targets_chained(batches, episodes, gamma):
    value = TensorDictModule(lambda obs: obs / 10, ["observation"], ["state_value"])
    estimate = TD0Estimator(gamma=gamma, value_network=value).value_estimate
    stock, wanted = torch.cat(batches, 1), {}
    ends = stock["next"].select("terminated", "truncated")
    assert len({*zip(*(flag.ravel().tolist() for flag in ends.values()), strict=True)}) == 4
    for env in stock:
        one_step, rewards = estimate(env.clone())[:, 0], env["next", "reward"][:, 0]
        for t in range(STEPS - 4):
            last = next((u for u in (t, t + 1) if env["next", "done"][u]), t + 2)
            target = sum(gamma ** (u - t) * rewards[u] for u in range(t, last))
            target += gamma ** (last - t) * one_step[last]
            wanted[env["observation"][t].item()] = float(target), env["next", "step_count"][last]
    with allocated(stock, **episodes) as arena:
        arena.replay().add(stock.exclude("collector").transpose(0, 1).reshape(-1))
        data = ShmReplayBuffer(arena.replay(seed=0), n_step=3, gamma=gamma).sample(1500)
    found = zip(estimate(data)[:, 0].tolist(), data["next", "step_count"], strict=True)
    found = dict(zip(data["observation"][:, 0].tolist(), found, strict=True))
    for seen, (target, count) in wanted.items():
        assert found[seen] == (pytest.approx(target, abs=1e-3), count)


def test_a_layout_or_a_flag_that_cannot_be_told_is_refused(batches):
    spec = ReplaySpec(
        {"x": Field()},
        8,
        envs_per_writer=2,
        episodes=Episodes(reward=None, terminated=None, truncated=None),
    )
    with shmbuf.allocate(None, {"r": spec}) as arena:
        with pytest.raises(shmbuf.SchemaError, match=r"shaped \[2, time\]"):
            ShmReplayBuffer(arena.replay()).extend(TensorDict({"x": torch.arange(4.0)}, [4]))
        assert arena.replay().added == 0
    with (
        allocated(batches[0], terminated="next/terminated") as arena,
        pytest.raises(shmbuf.SchemaError, match="truncated='next/done'"),
    ):
        ShmReplayBuffer(arena.replay(), length=2)


def test_n_step_rows_that_would_lose_their_count_of_steps_are_refused(batches):
    summed = MultiStep(0.9, 3)(batches[0].clone()).exclude("collector")
    keys = [*batches[0].exclude("collector").keys(True, True), "steps_to_next_obs"]
    with allocated(batches[0]) as arena, pytest.raises(shmbuf.SchemaError, match="as one step"):
        ShmReplayBuffer(arena.replay()).extend(summed.select(*keys))
