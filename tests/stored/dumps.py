"""The findings whose dumps are golden files."""

import json
import subprocess
import sys

import numpy as np
from ml_dtypes import bfloat16

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec, RingSpec

STEPS, ENVS = 12, 3


def growing(*shape):
    """Steps by envs. Env 1 grows a thousandfold in the last four steps."""
    values = np.random.default_rng(0).random((STEPS, ENVS, *shape), np.float32) + 1
    values[-4:, 1] *= 1e3
    return values


def _replay(folder):
    fields = {"obs": {"a": Field(2)}, "next_obs": {"a": Field(2)}, "physics_state": Field(4)}
    fields |= {"reward": Field(bound=1e9), "half": Field(dtype="bfloat16")}
    episodes = Episodes(terminated=None, truncated=None, store_once=True)
    spec = ReplaySpec(fields, 300, writers=2, envs_per_writer=ENVS, episodes=episodes)
    obs, reward = growing(2).reshape(-1, 2), growing().ravel()
    reward[-5] = np.nan
    rows = {"obs": {"a": obs}, "next_obs": {"a": np.roll(obs, -ENVS, 0)}, "reward": reward}
    rows |= {"physics_state": growing(4).reshape(-1, 4), "half": np.full(len(obs), 1.5, bfloat16)}
    with shmbuf.allocate(None, {"replay": spec}, guard=shmbuf.Guard(dump_dir=folder)) as arena:
        arena.replay(lane=1).add(rows)
        arena.replay().sample(4096)
        arena.guard_events()


def _ring(folder):
    spec = RingSpec({"obs": Field((ENVS, STEPS, 2)), "last": Field((ENVS, 2))}, envs=ENVS)
    with shmbuf.allocate(None, {"ring": spec}, guard=shmbuf.Guard(dump_dir=folder)) as arena:
        for value in (np.inf, 1):
            with arena.ring().write() as slot:
                slot["obs"], slot["last"] = growing(2).swapaxes(0, 1), growing(2)[0]
                slot["obs"][1, 10, 1] = value
        with arena.ring().read(timeout=5):
            arena.guard_events()


def _unilab(folder):
    from shmbuf.compat.unilab import NanGuard, NanGuardCfg

    guard = NanGuard(NanGuardCfg(enabled=True, output_dir=str(folder)), ENVS, True)
    for state in growing(4):
        guard.capture(state)
    guard.dump(guard.check({"obs": np.array([[1], [np.nan], [1]])}, np.ones(ENVS)), "", STEPS)


WRITERS = {"replay": _replay, "ring": _ring, "unilab": _unilab}


def report(*arguments):
    """What a command of shmbuf's prints with --json."""
    command = [sys.executable, "-m", "shmbuf", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
