"""TorchRL's collector, samplers, value estimators and losses, on its own buffer and on ours.

The two draw different rows, so each test draws enough to have them all, and compares the same ones.
"""

import pytest

pytest.importorskip("torchrl")

import torch
from tensordict.nn import TensorDictModule
from test_torchrl_collectors import ENVS, STEPS, collector
from torch import nn
from torchrl.data import (
    LazyTensorStorage,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.data.postprocs import MultiStep
from torchrl.data.replay_buffers.samplers import prioritized
from torchrl.modules import ValueOperator
from torchrl.objectives import DDPGLoss, ValueEstimators
from torchrl.objectives.value import GAE
from torchrl_kit import Buffers

from shmbuf import Priority

GAMMA, ROWS = 0.9, ENVS * STEPS
pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


@pytest.fixture(scope="module")
def collected():
    return torch.cat([batch.clone() for batch in collector()], 1)


@pytest.fixture
def ours():
    with Buffers() as buffers:
        yield lambda data, options=(), **spec: buffers.holding(
            data.exclude("collector"), options, envs_per_writer=ENVS, **spec
        )


def stock(data, kind=TensorDictReplayBuffer, **options):
    generator = torch.Generator().manual_seed(0)
    buffer = kind(storage=LazyTensorStorage(120), generator=generator, **options)
    buffer.extend(data.reshape(-1).clone())
    return buffer


class Wave(nn.Linear):
    """Keeps the large observations' values small, and different."""

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1).sin())


def ddpg(estimator=ValueEstimators.TD0):
    torch.manual_seed(0)
    actor = TensorDictModule(Wave(1, 1), ["observation"], ["action"])
    loss = DDPGLoss(actor, ValueOperator(Wave(2, 1), ["observation", "action"]))
    loss.make_value_estimator(estimator, gamma=GAMMA)
    return loss


def each_once(sample, only=None):
    """The sample's distinct rows or slices, in the order of their first observations."""
    firsts = sample["observation"].reshape(len(sample), -1)[:, 0].tolist()
    places = {first: place for place, first in enumerate(firsts) if only is None or first in only}
    return sample[[places[first] for first in sorted(places)]]


def assert_same_losses(first, second, loss):
    assert first.shape == second.shape
    wanted, found = loss(first), loss(second)
    for name in ("loss_actor", "loss_value"):
        assert found[name].item() == pytest.approx(wanted[name].item(), rel=1e-4)


def test_transitions(collected, ours):
    wanted, found = (each_once(b.sample(2000)) for b in (stock(collected), ours(collected)))
    assert len(found) == ROWS
    assert_same_losses(wanted, found, ddpg())
    assert torch.allclose(wanted["td_error"], found["td_error"])


def test_n_step_returns(collected, ours):
    summed = MultiStep(GAMMA, 3)(collected.clone())
    # MultiStep leaves each row its first step's flags, and so bootstraps past a termination.
    last = torch.arange(STEPS) + summed["steps_to_next_obs"] - 1
    summed["next", "terminated"] = collected["next", "terminated"].gather(1, last.unsqueeze(-1))
    buffers = stock(summed), ours(collected, {"n_step": 3, "gamma": GAMMA})
    wanted, found = (each_once(buffer.sample(2000)) for buffer in buffers)
    assert found["steps_to_next_obs"].equal(wanted["steps_to_next_obs"]) and len(found) == ROWS
    assert_same_losses(wanted, found, ddpg())
    assert torch.allclose(wanted["td_error"], found["td_error"], atol=1e-4)


@pytest.mark.parametrize("estimator", [ValueEstimators.TD0, ValueEstimators.TDLambda])
@pytest.mark.parametrize(("length", "full"), [(3, True), (6, False)])
def test_slices(collected, ours, length, full, estimator):
    """No episode has six steps, so those slices are padded. Some stop at the newest step."""
    padding = {} if full else {"strict_length": False, "pad_output": True}
    slicer = stock(collected, sampler=SliceSampler(slice_len=length, **padding))
    wanted = each_once(slicer.sample(length * 2000).reshape(-1, length))
    firsts = set(wanted["observation"][:, 0, 0].tolist())
    sample = ours(collected, {"length": length, "full": full}).sample(2000)
    found = each_once(sample, None if full else firsts)
    real = found["collector", "mask"]
    assert real.all() == full
    value = ValueOperator(Wave(1, 1), ["observation"])
    advantages = (
        GAE(gamma=GAMMA, lmbda=0.8, value_network=value)(data.clone())["advantage"][real]
        for data in (wanted, found)
    )
    assert torch.allclose(*advantages, atol=1e-4)
    assert_same_losses(wanted, found, ddpg(estimator))


class SumTree:
    """Stands in for TorchRL's compiled trees, where its extension cannot be loaded."""

    reduce = torch.sum

    def __init__(self, size):
        self.leaves = torch.zeros(size)

    def __getitem__(self, index):
        return self.leaves[index]

    def __setitem__(self, index, value):
        self.leaves[index] = value

    def query(self, start, stop):
        return self.reduce(self.leaves[start:stop]).item()

    def scan_lower_bound(self, mass):
        return torch.searchsorted(self.leaves.cumsum(0), mass)


class MinTree(SumTree):
    reduce = torch.min


def test_priorities(collected, ours, monkeypatch):
    if prioritized.SumSegmentTreeFp32 is None:
        for bits in (32, 64):
            monkeypatch.setattr(prioritized, f"SumSegmentTreeFp{bits}", SumTree)
            monkeypatch.setattr(prioritized, f"MinSegmentTreeFp{bits}", MinTree)
    options = {"alpha": 0.5, "beta": 0.7}
    buffers = (
        stock(collected, TensorDictPrioritizedReplayBuffer, eps=0.5, **options),
        ours(collected, priority=Priority(epsilon=0.5, **options)),
    )
    for _ in range(2):
        samples = [buffer.sample(20_000) for buffer in buffers]
        wanted, found = map(each_once, samples)
        assert len(found) == ROWS
        assert torch.allclose(wanted["priority_weight"], found["priority_weight"], atol=1e-4)
        counts = [sample["observation"].unique(return_counts=True)[1] for sample in samples]
        assert ((counts[0] - counts[1]) ** 2 / (counts[0] + counts[1])).sum() < 2 * ROWS
        assert_same_losses(wanted, found, ddpg())
        for buffer, rows in zip(buffers, (wanted, found), strict=True):
            buffer.update_tensordict_priority(rows)
    assert found["priority_weight"].min() < 0.8
