"""Eight Gymnasium actors and a least-squares learner, with no framework."""

import contextlib
import multiprocessing

import gymnasium as gym
import numpy as np

import shmbuf
from shmbuf.integrations.gymnasium import Recorder, transition_fields

ENV, ACTORS, ENVS = "Pendulum-v1", 8, 4


def act(arena):
    with arena, contextlib.suppress(shmbuf.Closed):
        envs = Recorder(gym.make_vec(ENV, ENVS), arena.replay())
        envs.reset()
        while True:
            envs.step(envs.action_space.sample())


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    fields = transition_fields(gym.make(ENV))
    replay = shmbuf.ReplaySpec(
        fields, 40_000, writers=ACTORS, envs_per_writer=ENVS, min_size=38_000
    )
    with shmbuf.allocate(None, {"replay": replay}) as arena:
        for _ in range(ACTORS):
            multiprocessing.Process(target=act, args=(arena,), daemon=True).start()
        for _ in range(200):
            batch = arena.replay().sample(4096, timeout=300)
            np.linalg.lstsq(batch["obs"], batch["next_obs"], rcond=None)
        print("updates 200")
