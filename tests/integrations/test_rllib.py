"""`shmbuf.compat.rllib` on RLlib's own configs and batches. `make test-oldest` installs RLlib."""

# ruff: noqa: E402
import numpy as np
import pytest

for needed in ("ray", "tree", "pyarrow", "pydantic"):
    pytest.importorskip(needed)

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dreamerv3 import DreamerV3Config
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.policy.sample_batch import SampleBatch

import shmbuf
from shmbuf import Field, Priority, ReplaySpec
from shmbuf.compat import rllib

FIELDS = {"obs": Field(4), "rewards": Field(), "terminateds": Field(dtype="bool")}


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("kind", [DQNConfig, SACConfig])
@pytest.mark.parametrize("each", [None, 100])
def test_the_specs_follow_an_algorithms_config_in_silence(kind, each, as_dict, caplog):
    config = kind().training(n_step=3, gamma=0.9)
    if each:
        config.training(train_batch_size_per_learner=each).learners(num_learners=2)
    specs = rllib.specs_from_config(config.to_dict() if as_dict else config, FIELDS)
    replay, batches, section = specs["replay"], specs["batches"], config.replay_buffer_config
    assert replay.capacity == section["capacity"]
    assert replay.min_size == config.num_steps_sampled_before_learning_starts
    assert replay.priority == Priority(alpha=section["alpha"], beta=section["beta"])
    assert batches.batch_size == config.total_train_batch_size
    assert (batches.n_step, batches.gamma) == (3, 0.9)
    assert not [record for record in caplog.records if record.name == "shmbuf"]


def test_dreamers_sequences_are_followed_and_its_ratio_is_named(caplog):
    batches = rllib.specs_from_config(config := DreamerV3Config(), FIELDS)["batches"]
    assert (batches.batch_size, batches.length) == (config.batch_size_B, config.batch_length_T)
    assert "'training_ratio'" in caplog.text


def test_a_multi_agent_batch_takes_its_td_errors_to_the_rows():
    spec = ReplaySpec({"obs": Field()}, 8, priority=Priority(epsilon=0))
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add(SampleBatch({"obs": np.arange(3.0)}))
        batch = SampleBatch({"batch_indexes": np.arange(3)}).as_multi_agent()
        results = {"default_policy": {"td_error": np.array([0, -2.0, 0])}}
        rllib.update_priorities_in_replay_buffer(arena.replay(), DQNConfig(), batch, results)
        assert set(arena.replay().sample(50)["obs"]) == {1}
