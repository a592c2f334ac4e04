"""DQN on an Atari game, with several actors: python examples/dqn.py --game pong

The buffer keeps each frame once, compressed, and rebuilds the stacks when it samples. Nothing here
is sized to the machine: memory is taken as rows arrive, and a small /dev/shm does not matter.
"""

import argparse
import contextlib
import copy
import dataclasses
import multiprocessing
import sys
import time

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch import nn

import shmbuf
from shmbuf.integrations.gymnasium import Recorder, transition_fields
from shmbuf.integrations.torch import TensorSteps, publish_module, read_into_module, weights_spec

ENVS_PER_ACTOR, STACK = 16, 4
BATCH_SIZE, N_STEP, GAMMA, LEARNING_RATE = 32, 3, 0.99, 1e-4
UPDATES_PER_STEP, UPDATES_PER_TARGET = 4, 1000
LEAST_EPSILON, EXPLORING_ROWS = 0.02, 1_000_000
REPORT_SECONDS = 30


class QNetwork(nn.Sequential):
    """The small network of Mnih et al. (2013)."""

    def __init__(self, actions):
        super().__init__(
            *(nn.Conv2d(STACK, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.ReLU()),
            nn.Linear(256, actions),
        )

    def forward(self, frames):
        return super().forward(frames / 255)


def make_envs(game, count):
    return AtariVectorEnv(game, count, num_threads=1, stack_num=STACK)


def make_specs(envs, network, args):
    fields = transition_fields(envs, single_frame=True)
    fields["obs"] = dataclasses.replace(fields["obs"], compress=True)
    replay = shmbuf.ReplaySpec(
        fields,
        capacity=2**20,
        min_capacity=1000,  # so that it drops its oldest rows if memory is short
        writers=args.actors,
        envs_per_writer=ENVS_PER_ACTOR,
        min_size=1000,
        episodes=shmbuf.Episodes(store_once=True, stack={"obs": STACK}, pad="zero"),
        pacing=shmbuf.Pacing(
            samples_per_insert=BATCH_SIZE / args.rows_per_update, tolerance=50 * BATCH_SIZE
        ),
    )
    batches = shmbuf.BatchSpec("replay", BATCH_SIZE, UPDATES_PER_STEP, n_step=N_STEP, gamma=GAMMA)
    return {"replay": replay, "batches": batches, "network": weights_spec(network)}


@torch.no_grad()
def act(arena, game, seed, returns):
    torch.set_num_threads(1)
    rng, replay, weights = np.random.default_rng(seed), arena.replay(), arena.weights()
    with arena, contextlib.suppress(shmbuf.Closed, shmbuf.PeerDied, KeyboardInterrupt):
        envs = Recorder(make_envs(game, ENVS_PER_ACTOR), replay)
        network, version = QNetwork(envs.single_action_space.n), 0
        obs, _ = envs.reset(seed=seed * ENVS_PER_ACTOR)
        scores = np.zeros(ENVS_PER_ACTOR)
        while True:
            if weights.version > version:
                version = read_into_module(weights, network)
            epsilon = max(1 - replay.added / EXPLORING_ROWS, LEAST_EPSILON)
            actions = rng.integers(envs.single_action_space.n, size=ENVS_PER_ACTOR)
            if (greedy := rng.random(ENVS_PER_ACTOR) > epsilon).any():
                actions[greedy] = network(torch.from_numpy(obs[greedy])).argmax(1).numpy()
            obs, reward, terminated, truncated, _ = envs.step(actions)
            scores += reward
            for env in np.flatnonzero(terminated | truncated):
                returns.put(scores[env])
                scores[env] = 0


def update(network, target, optimizer, batch):
    with torch.no_grad():
        future = target(batch["next_obs"]).amax(1)
        wanted = batch["reward"] + batch.discounts * ~batch["terminated"] * future
    values = network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    optimizer.zero_grad()
    nn.functional.huber_loss(values, wanted).backward()
    optimizer.step()


def report(arena, updates, returns):
    stats, scores = arena.stats()["replay"], []
    while not returns.empty():
        scores.append(returns.get())
    print(
        f"updates {updates}  rows {arena.replay().added}  held {len(arena.replay())}  "
        f"MiB {stats.reserved_bytes / 2**20:.1f}  ratio {stats.compression_ratio:.1f}"
        + (f"  return {np.mean(scores):.1f}" if scores else "")
    )


def train(arena, network, returns, rows):
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, fused=True)
    updates, due = 0, time.monotonic() + REPORT_SECONDS
    for step in TensorSteps(arena.batches(timeout=120)):
        for batch in step:
            update(network, target, optimizer, batch)
            updates += 1
            if updates % UPDATES_PER_TARGET == 0:
                target.load_state_dict(network.state_dict())
        publish_module(arena.weights(), network)
        if arena.replay().added >= rows:
            break
        if time.monotonic() > due:
            due += REPORT_SECONDS
            report(arena, updates, returns)
    report(arena, updates, returns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="pong", help="a ROM of ale-py, such as ms_pacman")
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--rows", type=int, default=5_000_000, help="to collect, before it stops")
    parser.add_argument("--rows-per-update", type=float, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch", "ale_py"])  # so that actors start at once
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    envs, returns = make_envs(args.game, 1), multiprocessing.SimpleQueue()
    network = QNetwork(envs.single_action_space.n)
    with shmbuf.allocate(None, make_specs(envs, network, args)) as arena:
        publish_module(arena.weights(), network)
        for seed in range(args.seed * args.actors, (args.seed + 1) * args.actors):
            actor_args = (arena, args.game, seed, returns)
            multiprocessing.Process(target=act, args=actor_args, daemon=True).start()
        train(arena, network, returns, args.rows)


if __name__ == "__main__":
    main()
