"""Small replay buffers and streams, for the tests of single features."""

import contextlib

import numpy as np

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec

FLAG = Field(dtype="bool")
STEP_FIELDS = {"obs": Field(), "next_obs": Field(), "reward": Field(), "done": FLAG}


def episodes(**options):
    return Episodes(terminated="done", truncated=None, **options)


@contextlib.contextmanager
def one_replay(fields, capacity, *, guard=None, **options):
    """Yields the arena and a seeded handle."""
    specs = {"replay": ReplaySpec(fields, capacity, **options)}
    with shmbuf.allocate(None, specs, guard=guard) as arena:
        yield arena, arena.replay(seed=0)


def steps(obs, next_obs=None, done=False, reward=1.0):
    obs = np.asarray(obs, np.float32)
    return {
        "obs": obs,
        "next_obs": obs + 1 if next_obs is None else np.asarray(next_obs, np.float32),
        "reward": np.broadcast_to(reward, obs.shape),
        "done": np.broadcast_to(done, obs.shape),
    }


def exported(replay, name):
    return [value for chunk in replay.export() for value in chunk[name].tolist()]
