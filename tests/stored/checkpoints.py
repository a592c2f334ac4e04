"""The Stable-Baselines3 pickles and TorchRL checkpoints that are golden files."""

import pickle

import numpy as np
import runs
import torch
from gymnasium.spaces import Box, Dict
from ml_dtypes import bfloat16

from shmbuf import Episodes, Field, ReplaySpec
from shmbuf.integrations import sb3, torchrl

_LINE = Box(-1e3, 1e3, (4,))
_ONCE = {"store_once": True, "n_steps": 3, "gamma": 0.5}
# By name: the first format of arena that it needs, the observations, and the keywords.
SB3 = {
    "plain": (1, _LINE, {}),
    "dict_stored_once": (1, Dict({"a": _LINE, "b": Box(-1e3, 1e3, (1,))}), _ONCE),
    "stacked": (2, _LINE, {"frame_stack": 2}),
    "elastic": (2, Box(-1e3, 1e3, (32,)), {"compress": True, "min_capacity": 10, **_ONCE}),
}


def _observation(space, step, episode_start):
    if isinstance(space, Dict):
        return {key: _observation(part, step, episode_start) for key, part in space.items()}
    newest = np.array([[step], [step + 100]], np.float32)
    older = newest - 1 if step > episode_start else 0 * newest
    return np.hstack([older, newest]).repeat(-(-space.shape[0] // 2), 1)[:, -space.shape[0] :]


def sb3_pickle(name):
    _, space, keywords = SB3[name]
    buffer = sb3.ShmReplayBuffer(40, space, Box(0, 99, (1,)), "cpu", 2, **keywords)
    for step in range(27):
        obs, next_obs = (_observation(space, step + later, step // 9 * 9) for later in (0, 1))
        infos = [{"TimeLimit.truncated": step == 17}] * 2
        done = np.full(2, step % 9 == 8)
        buffer.add(obs, next_obs, np.full((2, 1), step), np.array([step, -step]), done, infos)
    pickled = pickle.dumps(buffer)
    buffer.reset()
    return pickled


def sb3_contents(pickled):
    """Each distinct transition that the loaded buffer gives, as one row of numbers."""
    buffer = pickle.loads(pickled)
    np.random.seed(0)
    drawn = {k: v for k, v in buffer.sample(2000)._asdict().items() if v is not None}
    columns = [a.reshape(2000, -1) for _, a in sorted(runs.flat("", drawn).items())]
    values = {"rows": np.unique(np.hstack(columns), axis=0), "size": np.array(buffer.size())}
    buffer.reset()
    return values


def torchrl_spec(**options):
    flag = Field(1, "bool")
    later = {"observation": Field(2), "reward": Field(1), "terminated": flag, "done": flag}
    episodes = Episodes(
        reward="next/reward",
        terminated="next/terminated",
        truncated="next/done",
        next_of={"next/observation": "observation"},
    )
    fields = {"observation": Field(2), "half": Field(dtype="bfloat16"), "next": later}
    return ReplaySpec(fields, 40, writers=2, episodes=episodes, **options)


def save_with_torchrl(arena, folder):
    for lane in range(2):
        step = np.arange(9.0 + 5 * lane)[:, None]
        obs, done = np.hstack([step, step * 0 + lane]), step == 4
        later = {
            "observation": np.add(obs, [1, 0]),
            "reward": step,
            "terminated": done,
            "done": done,
        }
        rows = {"observation": obs, "half": (step[:, 0] + 0.5).astype(bfloat16), "next": later}
        arena.replay(lane=lane).add(rows, valid=step[:, 0] != 7)
    buffer = torchrl.ShmReplayBuffer(arena.replay())
    buffer.dumps(folder / "torchrl")
    torch.save(buffer.state_dict(), folder / "torchrl.pt")


def torchrl_contents(arena):
    return runs.rows_by_id("rows", [arena.replay().sample(2000, n_step=2, gamma=0.5)])
