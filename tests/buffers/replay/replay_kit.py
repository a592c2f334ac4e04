"""Small replay buffers and streams, for the tests of single features."""

import contextlib

import numpy as np

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec
from shmbuf.guard.settings import write_settings

FLAG = Field(dtype="bool")
STEP_FIELDS = {"obs": Field(), "next_obs": Field(), "reward": Field(), "done": FLAG}


def episodes(**options):
    return Episodes(terminated="done", truncated=None, **options)


@contextlib.contextmanager
def one_replay(fields, capacity, *, guard=False, **options):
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


def guard_without_process(arena, folder, mode="quarantine"):
    """So that readers scan every row themselves."""
    write_settings(arena._ref.session().segment, shmbuf.Guard(mode=mode, dump_dir=folder))


def assert_near(counts, shares):
    """A chi-squared test that a right sampler fails for one seed in a million or so."""
    expected = np.asarray(shares) / np.sum(shares) * np.sum(counts)
    free = len(expected) - 1
    assert ((counts - expected) ** 2 / expected).sum() < free + 7 * (2 * free) ** 0.5
