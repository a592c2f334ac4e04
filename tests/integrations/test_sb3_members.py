"""Every member of SB3's replay buffers gives the stock result, or an error with the remedy."""

import copy
import pickle

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import torch
from inherited import assert_all_decided, inherited_members
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer
from test_sb3 import LINE, PUSH, assert_same, collected, counters, tensors_of

import shmbuf
from shmbuf.integrations.sb3 import ShmReplayBuffer

N_STEP = {"n_steps": 3, "gamma": 0.5}
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
ATTRIBUTES = (
    *("buffer_size", "n_envs", "observation_space", "action_space", "obs_shape", "action_dim"),
    *("pos", "full", "device", "optimize_memory_usage", "handle_timeout_termination", *N_STEP),
)


def one_step(buffer):
    """The arguments of `add`, for the step after the newest."""
    obs = buffer.next_observations[buffer.pos - 1].copy()
    return obs, obs + 1, np.ones((2, 1)), np.arange(2), np.arange(2), [{}, {}]


def then_state(change):
    def use(buffer):
        change(buffer)
        return buffer.size(), buffer.pos, buffer.size() and tensors_of(buffer.sample(200))

    return use


# How each member is used. The result must be the stock buffer's.
AS_STOCK = {
    **{name: lambda buffer, name=name: repr(getattr(buffer, name)) for name in ATTRIBUTES},
    **{name: lambda buffer, name=name: np.array(getattr(buffer, name)) for name in ARRAYS},
    "__init__": lambda buffer: type(buffer)(9, LINE, PUSH, "cpu", 2, False, False).buffer_size,
    "size": lambda buffer: buffer.size(),
    "add": then_state(lambda buffer: buffer.add(*one_step(buffer))),
    "extend": then_state(lambda buffer: buffer.extend(*([each] for each in one_step(buffer)))),
    "reset": then_state(lambda buffer: buffer.reset()),
    "sample": lambda buffer: tensors_of(buffer.sample(200)),
    "_get_samples": lambda buffer: tensors_of(buffer._get_samples(np.arange(-30, 30))),
    "swap_and_flatten": lambda buffer: np.array(buffer.swap_and_flatten(buffer.observations)),
    "to_torch": lambda buffer: buffer.to_torch(buffer.rewards[:3]),
    "_normalize_obs": lambda buffer: np.array(buffer._normalize_obs(buffer.observations[:3])),
    "_normalize_reward": lambda buffer: np.array(buffer._normalize_reward(buffer.rewards[:3])),
    "_maybe_cast_dtype": lambda buffer: repr(buffer._maybe_cast_dtype(np.float64)),
}


def test_no_member_is_left_out():
    stock = NStepReplayBuffer(8, LINE, PUSH)
    members = inherited_members(ShmReplayBuffer, "stable_baselines3", stock)
    for replaced in (NStepReplayBuffer, DictReplayBuffer):
        members |= inherited_members(replaced, "stable_baselines3")
    assert_all_decided(members, AS_STOCK, refused=())


@pytest.fixture(scope="module")
def saved():
    kinds = (ShmReplayBuffer, NStepReplayBuffer)
    buffers = [collected(counters(), kind, **N_STEP).replay_buffer for kind in kinds]
    return [pickle.dumps(buffer) for buffer in buffers]


@pytest.mark.parametrize("name", AS_STOCK)
def test_a_member_gives_the_stock_result(name, saved):
    results = []
    for pickled in saved:
        np.random.seed(0)
        results.append(AS_STOCK[name](pickle.loads(pickled)))
    if isinstance(results[0], str):
        assert results[0] == results[1]
    else:
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "value"), [("n_steps", 2), ("gamma", 0.9)])
def test_the_returns_follow_an_assignment(name, value, saved):
    samples = []
    for buffer in map(pickle.loads, saved):
        setattr(buffer, name, value)
        np.random.seed(0)
        samples.append(buffer.sample(200))
    assert_same(*samples)


class Marking(ShmReplayBuffer):
    """Overrides the hooks that subclasses of the stock buffer do."""

    def _get_samples(self, batch_inds, env=None):
        samples = super()._get_samples(batch_inds, env)
        return samples._replace(rewards=self.to_torch(batch_inds[:, None]))

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "unpicklable"}


def test_a_subclass_keeps_its_hooks():
    buffer = collected(counters(n_envs=1), Marking, 20).replay_buffer
    buffer.unpicklable, buffer.note = lambda: None, "kept"
    for each in (buffer, pickle.loads(pickle.dumps(buffer)), copy.copy(buffer)):
        samples = each.sample(50)
        assert np.array_equal(each.observations[samples.rewards[:, 0], 0], samples.observations)
        assert each.note == "kept"


def test_an_index_that_names_no_step_is_refused():
    buffer = collected(counters(), ShmReplayBuffer, 20).replay_buffer
    with pytest.raises(shmbuf.SchemaError, match="step 10 is not held"):
        buffer._get_samples(np.array([9, 10]))
    with pytest.raises(IndexError):
        buffer._get_samples(np.array([30]))
