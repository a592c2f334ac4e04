"""Stable-Baselines3's pickles and TorchRL's checkpoints, which hold row streams, load whole."""

import itertools
import pickle

import numpy as np
import pytest
import recipes
from numbered_rows import Stream
from plain_values import assert_unchanged

import shmbuf


def _sb3_steps(buffer, random, steps):
    def observation():
        values = random.random((2, 3), np.float32)
        return {"a": values, "b": values[:, :1]} if isinstance(buffer.obs_shape, dict) else values

    obs = observation()
    for step in range(steps):
        done, next_obs = (random.random(2) < 0.1) | (step == steps - 1), observation()
        infos = [{"TimeLimit.truncated": step % 2 == 0}] * 2
        buffer.add(obs, next_obs, random.random((2, 1)), random.random(2), done, infos)
        obs = next_obs


def pickled_sb3_buffer(dictionary, n_steps, store_once, steps, dump_dir):
    from gymnasium.spaces import Box, Dict

    from shmbuf.integrations.sb3 import ShmReplayBuffer

    space = Dict({"a": Box(0, 1, (3,)), "b": Box(0, 1, (1,))}) if dictionary else Box(0, 1, (3,))
    options = {"n_steps": n_steps, "gamma": 0.5, "store_once": store_once}
    if dictionary and store_once:
        options |= {"guard": shmbuf.Guard(dump_dir=dump_dir), "reserve": "1MiB"}
    buffer = ShmReplayBuffer(100, space, Box(0, 1, (1,)), "cpu", 2, **options)
    _sb3_steps(buffer, np.random.default_rng(0), steps)
    pickled = pickle.dumps(buffer)
    buffer.reset()
    return pickled


def loaded_sb3_buffer(pickled):
    """What it holds and gives, once it has been added to and pickled again."""
    buffer = pickle.loads(pickled)
    loaded = [buffer.size(), buffer.pos, buffer.full, buffer.n_steps, buffer.gamma]
    rows = list(buffer.arena.replay("replay").export())
    _sb3_steps(buffer, np.random.default_rng(1), 5)
    np.random.seed(0)
    again = pickle.loads(pickle.dumps(buffer))
    found = [loaded, rows, again.sample(64)._asdict(), again.arena.stats().guard.mode]
    buffer.reset()
    again.reset()
    return found


@pytest.mark.parametrize(
    ("dictionary", "n_steps", "store_once", "steps"),
    [*itertools.product([False, True], [1, 3], [False, True], [70]), (0, 1, 0, 0), (0, 3, 0, 9)],
)
def test_a_pickled_sb3_buffer_loads(old, new, tmp_path, dictionary, n_steps, store_once, steps):
    pickled = old.run(pickled_sb3_buffer, dictionary, n_steps, bool(store_once), steps, tmp_path)
    before, after = (side.run(loaded_sb3_buffer, pickled) for side in (old, new))
    assert before[0][0] == min(steps, 50)
    assert_unchanged(before, after)


def save_with_torchrl(arena, folder):
    import torch

    from shmbuf.integrations.torchrl import ShmReplayBuffer

    buffer = ShmReplayBuffer(arena.replay())
    buffer.dumps(folder / "dumped")
    torch.save(buffer.state_dict(), folder / "state.pt")
    return list(arena.replay().export()), pickle.dumps(buffer)


def load_with_torchrl(recipe, folder, way):
    import torch

    from shmbuf.integrations.torchrl import ShmReplayBuffer

    with shmbuf.allocate(None, recipes.specs_of(recipe)) as arena:
        buffer = ShmReplayBuffer(arena.replay())
        if way == "dumps":
            buffer.loads(folder / "dumped")
        else:
            buffer.load_state_dict(torch.load(folder / "state.pt"))
        return list(arena.replay().export())


def length_of_pickled(pickled):
    return len(pickle.loads(pickled))


# Checkpoints take neither stacks nor pacing.
@pytest.mark.parametrize("recipe", [0, 1, 8, 9, 16, 17, 40, 41])
def test_a_torchrl_checkpoint_loads_in_the_other(pair, recipe, tmp_path):
    maker, other = pair
    arena = maker.hold(recipes.play, recipe)
    saved, pickled = arena.run(save_with_torchrl, tmp_path)
    for way in ("dumps", "state_dict"):
        loaded = other.run(load_with_torchrl, recipe, tmp_path, way)
        assert_unchanged(*([chunk["contents"] for chunk in rows] for rows in (saved, loaded)))
    if maker.version == "release":
        assert other.run(length_of_pickled, pickled) == maker.run(length_of_pickled, pickled)


def pickled_tensors():
    from shmbuf.integrations.torch import as_tensors

    with shmbuf.allocate(None, {"replay": Stream().spec()}) as arena:
        Stream().add(arena.replay(), 0, 0, 20)
        tensors = as_tensors(arena.replay().sample(4))
    return pickle.dumps(tensors), tensors


def test_a_pickled_batch_of_tensors_loads(old, new):
    pickled, tensors = old.run(pickled_tensors)
    assert_unchanged(tensors, new.run(pickle.loads, pickled))
