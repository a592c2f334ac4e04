"""Data-parallel Q-learning from play and demonstrations: python examples/ddp.py

The task is a lock that opens after 12 right turns in a row, which random play does once in 17
million tries. Each rank plays into one replay buffer, and all ranks sample by, and update, one set
of priorities. A quarter of each minibatch is demonstrations. Try --demos 0 to see it fail without.
"""

import argparse
import copy
import os
import tempfile

import numpy as np
import torch
from torch import distributed, multiprocessing, nn

import shmbuf
from shmbuf import Field
from shmbuf.integrations.torch import TensorSteps

TURNS, DIGITS, ENVS = 12, 4, 16
CODE = np.random.default_rng(0).integers(DIGITS, size=TURNS)
BATCH_SIZE, UPDATES_PER_STEP, N_STEP, GAMMA, LEARNING_RATE, EPSILON = 64, 4, 3, 0.95, 0.01, 0.1
NUMBER = Field(dtype="int64")
FIELDS = {"obs": NUMBER, "next_obs": NUMBER, "action": NUMBER, "reward": Field()}


def make_specs(args):
    fields = FIELDS | {"terminated": Field(dtype="bool")}
    common = {"envs_per_writer": ENVS, "episodes": shmbuf.Episodes(truncated=None)}
    priority = shmbuf.Priority(samplers=args.ranks)
    shares = {"online": 1 - args.demos, "demos": args.demos}
    batches = shmbuf.BatchSpec(shares, BATCH_SIZE, UPDATES_PER_STEP, n_step=N_STEP, gamma=GAMMA)
    return {
        "online": shmbuf.ReplaySpec(
            fields, 50_000, writers=args.ranks, priority=priority, **common
        ),
        "demos": shmbuf.ReplaySpec(fields, 1000, **common),
        **{f"batches{rank}": batches for rank in range(args.ranks)},
    }


def turn(replay, obs, action):
    """One step of every lock, where ``obs`` counts its right turns. Returns the next ``obs``."""
    next_obs = np.where(action == CODE[obs], obs + 1, 0)
    opened = next_obs == TURNS
    rows = {"obs": obs, "next_obs": next_obs % TURNS, "action": action, "reward": opened * 1.0}
    replay.add(rows | {"terminated": opened | (next_obs == 0)})
    return rows["next_obs"]


def demonstrate(replay):
    obs = np.zeros(ENVS, np.int64)
    for _ in range(2 * TURNS):
        obs = turn(replay, obs, CODE[obs])
    replay.release_lane()


def update(network, target, optimizer, batch):
    """Returns the TD errors. The ranks' gradients are averaged in ``backward``."""
    with torch.no_grad():
        future = ~batch["terminated"] * target(batch["next_obs"]).amax(1)
        wanted = batch["reward"] + batch.discounts * future
    errors = wanted - network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
    optimizer.zero_grad()
    (batch.weights * errors**2).mean().backward()
    optimizer.step()
    return errors.detach()


def learn(rank, arena, rendezvous, args):
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=args.ranks)
    values = nn.Embedding.from_pretrained(0.01 * torch.randn(TURNS, DIGITS), freeze=False)
    network, target = nn.parallel.DistributedDataParallel(values), copy.deepcopy(values)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    rng, obs = np.random.default_rng([args.seed, rank]), np.zeros(ENVS, np.int64)
    with arena:
        online = arena.replay("online", lane=rank)
        steps = TensorSteps(arena.batches(f"batches{rank}", timeout=60))
        for _ in range(args.steps):
            greedy = values.weight.argmax(1).numpy()[obs]
            explored = rng.integers(DIGITS, size=ENVS)
            obs = turn(online, obs, np.where(rng.random(ENVS) < EPSILON, explored, greedy))
            for batch in next(steps):
                errors = update(network, target, optimizer, batch)
                online.update_priorities(batch.ids, errors)  # passes over the demonstrations' ids
            target.load_state_dict(values.state_dict())
        right = (values.weight.argmax(1).numpy() == CODE).cumprod().sum()
        value = values.weight[0].max().item()
        print(
            f"rank {rank}  right turns {right} of {TURNS}  value {value:.4f}\n", end="", flush=True
        )
    distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--demos", type=float, default=0.25, help="their share of a minibatch")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # an arena is on one host, and so are its ranks
    multiprocessing.set_forkserver_preload(["torch"])

    with shmbuf.allocate(None, make_specs(args)) as arena, tempfile.TemporaryDirectory() as folder:
        demonstrate(arena.replay("demos"))
        shared = (arena, f"file://{folder}/rendezvous", args)
        multiprocessing.start_processes(learn, shared, args.ranks, start_method="forkserver")
        stats = arena.stats()
        print(f"sampled {stats['online'].read} played rows and {stats['demos'].read} demonstrated")


if __name__ == "__main__":
    main()
