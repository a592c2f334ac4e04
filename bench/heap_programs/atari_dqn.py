"""Four actors with a convolutional network each, and a DQN learner, on frames of noise."""

import contextlib
import copy
import multiprocessing

import numpy as np
import torch
from torch import nn

import shmbuf
from shmbuf.integrations.torch import publish_module, read_into_module, weights_spec

ACTORS, ENVS, FRAMES = 4, 8, (4, 84, 84)


def network():
    return nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
        nn.Linear(512, 6),
    )


@torch.no_grad()
def act(arena):
    torch.set_num_threads(1)
    policy, rng = network(), np.random.default_rng()
    with arena, contextlib.suppress(shmbuf.Closed):
        for _ in range(30):
            read_into_module(arena.weights(), policy)
            obs = rng.integers(256, size=(ENVS, *FRAMES), dtype=np.uint8)
            arena.replay().add({"obs": obs, "action": policy(torch.tensor(obs) / 255).argmax(1)})
        arena.weights().read(newer_than=1 << 30)  # stays until the learner is done


if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    torch.set_num_threads(1)
    policy = network()
    fields = {"obs": shmbuf.Field(FRAMES, "uint8"), "action": shmbuf.Field(dtype="int64")}
    replay = shmbuf.ReplaySpec(fields, 4096, writers=ACTORS, min_size=ACTORS * ENVS * 30)
    with shmbuf.allocate(None, {"replay": replay, "policy": weights_spec(policy)}) as arena:
        publish_module(arena.weights(), policy)
        for _ in range(ACTORS):
            multiprocessing.Process(target=act, args=(arena,), daemon=True).start()
        target, optimizer = copy.deepcopy(policy), torch.optim.Adam(policy.parameters())
        for _ in range(20):
            obs = torch.from_numpy(arena.replay().sample(64, timeout=300)["obs"]) / 255
            optimizer.zero_grad()
            (policy(obs) - target(obs).detach() - 1).square().mean().backward()
            optimizer.step()
        print("updates 20")
