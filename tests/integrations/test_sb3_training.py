"""With one seed, SB3's algorithms have the same losses on their own buffers and on ours."""

import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("stable_baselines3")

import torch
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from test_sb3 import assert_alike, counters, small

import shmbuf
from shmbuf.integrations.sb3 import ShmReplayBuffer

pytestmark = pytest.mark.filterwarnings("ignore:.*is ignored")  # pytest drops the adapter's filter

RETURNS = {"n_steps": 3, "gamma": 0.5}
_SMALL_MOUNT = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'


def model_of(algorithm, buffer_class, keywords=None, *, envs="", **options):
    env = counters(discrete=algorithm is DQN, as_dict="dict" in envs)
    if "stacked" in envs:
        env = VecFrameStack(env, 2)
    if "normalized" in envs:
        env = VecNormalize(
            env, clip_reward=0.5, norm_obs_keys=["count"] if "dict" in envs else None
        )
    return algorithm(
        "MultiInputPolicy" if "dict" in envs else "MlpPolicy",
        env,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs=keywords,
        **{"buffer_size": 24, "learning_starts": 0, "train_freq": 2, "seed": 3} | options,
        **small(),
    )


def trained(model, steps=40):
    """Returns the losses after each step, and the weights at the end."""
    losses = []

    def note(*_):
        logged = model.logger.name_to_value
        losses.extend(value for name, value in logged.items() if name.endswith("loss"))
        return True

    model.learn(steps, note, log_interval=None)
    assert len(set(losses)) > 5
    return torch.tensor(losses), torch.nn.utils.parameters_to_vector(model.policy.parameters())


@pytest.mark.parametrize(
    ("algorithm", "envs", "options", "keywords"),
    [
        (DQN, "", {}, {}),
        (DQN, "normalized", RETURNS, {}),
        (DQN, "dict", {}, {"store_once": True}),
        (DQN, "stacked", RETURNS, {"frame_stack": 2}),
        (SAC, "", RETURNS, {}),
        (SAC, "dict normalized", {}, {}),
        (TD3, "normalized", {}, {"compress": True}),
        (TD3, "", RETURNS, {"store_once": True}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_the_losses_and_the_weights_are_the_stock_buffers(algorithm, envs, options, keywords):
    stock = trained(model_of(algorithm, None, envs=envs, **options))
    ours = trained(model_of(algorithm, ShmReplayBuffer, keywords, envs=envs, **options))
    torch.testing.assert_close(ours, stock, rtol=1e-6, atol=1e-7)


def test_the_models_gamma_serves_the_buffers_n_steps_and_a_contradiction_is_refused():
    ours = model_of(DQN, ShmReplayBuffer, {"n_steps": 3}, gamma=0.5).learn(20)
    assert_alike(ours.replay_buffer, model_of(DQN, None, **RETURNS).learn(20).replay_buffer)
    with pytest.raises(shmbuf.SchemaError, match=r"n_steps=2.*n_steps=3; leave it out"):
        model_of(DQN, ShmReplayBuffer, {"n_steps": 3}, n_steps=2)


def test_a_loaded_model_and_its_loaded_rows_take_its_n_steps_and_gamma(tmp_path):
    saver = model_of(DQN, ShmReplayBuffer, learning_starts=99).learn(20)
    saver.save(tmp_path / "model")
    saver.save_replay_buffer(tmp_path / "rows")
    model = DQN.load(tmp_path / "model", **RETURNS)
    assert (model.replay_buffer.n_steps, model.replay_buffer.gamma) == (3, 0.5)
    model.load_replay_buffer(tmp_path / "rows")
    stock = model_of(DQN, None, learning_starts=99, **RETURNS).learn(20)
    assert_alike(model.replay_buffer, stock.replay_buffer)


def test_with_no_keywords_it_trains_on_a_64_mib_dev_shm():
    mounted = ["unshare", "-Urm", "sh", "-c", _SMALL_MOUNT, "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    variables = {name: value for name, value in os.environ.items() if "SHMBUF_" not in name}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run(
        [*mounted, sys.executable, __file__], env=variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "is ignored" not in result.stderr  # which SB3 says of the model's n_steps


if __name__ == "__main__":
    stock = trained(model_of(DQN, None, buffer_size=3_500_000, **RETURNS))
    model = model_of(DQN, ShmReplayBuffer, buffer_size=3_500_000, **RETURNS)
    torch.testing.assert_close(trained(model), stock, rtol=1e-6, atol=1e-7)
    assert model.replay_buffer.arena.stats()["replay"].reserved_bytes > 64 << 20
