"""Asynchronous Soft Actor-Critic on Pendulum-v1: python examples/sac.py

Actor processes fill a replay buffer. The learner takes minibatches from the double buffer and
broadcasts its policy. Kill an actor, and another takes its lane. Kill the learner, or lose the
whole machine, and run this again: it goes on from its last checkpoint, with that checkpoint's rows.
"""

import argparse
import contextlib
import copy
import math
import multiprocessing
import shutil
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmbuf
from shmbuf.integrations.gymnasium import Recorder, transition_fields
from shmbuf.integrations.torch import TensorSteps, publish_module, read_into_module, weights_spec

ENV, TARGET_RETURN = "Pendulum-v1", -200
OBS_DIM, ACTION_DIM, MAX_ACTION = 3, 1, 2.0
ACTORS, ENVS_PER_ACTOR = 2, 4
BATCH_SIZE, UPDATES_PER_STEP = 128, 10
LEARNING_RATE, GAMMA, N_STEP, TAU = 2e-3, 0.98, 3, 0.01
EPISODES_PER_EVALUATION = 100


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(OBS_DIM, 2 * ACTION_DIM)

    def forward(self, obs, explore=True):
        """An action from a squashed Gaussian, and its log-probability."""
        mean, log_std = self.net(obs).chunk(2, dim=-1)
        log_std = log_std.clamp(-5, 2)
        noise = torch.randn_like(mean) * explore
        squashed = torch.tanh(mean + noise * log_std.exp())
        gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        log_prob = gaussian - torch.log(1 - squashed.square() + 1e-6)
        return MAX_ACTION * squashed, log_prob.sum(-1)


class Critics(nn.ModuleList):
    def __init__(self):
        super().__init__(mlp(OBS_DIM + ACTION_DIM, 1) for _ in range(2))

    def forward(self, obs, action):
        both = torch.cat([obs, action], dim=-1)
        return torch.stack([critic(both).squeeze(-1) for critic in self])


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.critics = Policy(), Critics()
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.policy_side = [*self.policy.parameters(), self.log_alpha]
        trained = [*self.policy_side, *self.critics.parameters()]
        self.optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
        self.updates = 0

    def update(self, batch):
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.policy(batch["next_obs"])
            future = self.targets(batch["next_obs"], action).amin(0) - alpha * log_prob
            # A time limit does not stop the bootstrap; only termination does.
            target = batch["reward"] + batch.discounts * ~batch["terminated"] * future
        critic_loss = (self.critics(batch["obs"], batch["action"]) - target).square().mean()

        action, log_prob = self.policy(batch["obs"])
        policy_loss = (alpha * log_prob - self.critics(batch["obs"], action).amin(0)).mean()
        alpha_loss = self.log_alpha * (ACTION_DIM - log_prob.detach()).mean()

        self.optimizer.zero_grad()
        critic_loss.backward()
        (policy_loss + alpha_loss).backward(inputs=self.policy_side)
        self.optimizer.step()
        for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
            old.data.lerp_(new.data, TAU)
        self.updates += 1

    def save(self, path, buffer):
        """Moves a whole file into place, so that a kill never leaves half a checkpoint."""
        draft = path.with_suffix(".draft")
        model = [self.state_dict(), self.optimizer.state_dict(), self.updates]
        torch.save({"model": model, "buffer": buffer}, draft)
        draft.replace(path)

    def load(self, model):
        networks, optimizer, self.updates = model
        self.load_state_dict(networks)
        self.optimizer.load_state_dict(optimizer)


def make_specs(policy):
    replay = shmbuf.ReplaySpec(
        transition_fields(gym.make(ENV)),
        capacity=100_000,
        writers=ACTORS,
        envs_per_writer=ENVS_PER_ACTOR,
        min_size=1000,
        episodes=shmbuf.Episodes(),
        # One update for every two rows, however fast or busy the machine is.
        pacing=shmbuf.Pacing(samples_per_insert=BATCH_SIZE / 2, tolerance=50 * BATCH_SIZE),
    )
    batches = shmbuf.BatchSpec("replay", BATCH_SIZE, UPDATES_PER_STEP, n_step=N_STEP, gamma=GAMMA)
    return {"replay": replay, "batches": batches, "policy": weights_spec(policy)}


@torch.no_grad()
def act(arena, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy, weights, version = Policy(), arena.weights(), 0
    with arena, contextlib.suppress(shmbuf.Closed, shmbuf.PeerDied, KeyboardInterrupt):
        envs = Recorder(gym.make_vec(ENV, ENVS_PER_ACTOR), arena.replay())
        obs, _ = envs.reset(seed=seed)
        while True:
            if weights.version > version:
                version = read_into_module(weights, policy)
            action, _ = policy(torch.from_numpy(obs))
            obs, *_ = envs.step(action.numpy())


def start_missing_actors(arena, rng):
    for _ in range(ACTORS - len(multiprocessing.active_children())):
        seed = int(rng.integers(1 << 31))
        actor = multiprocessing.Process(target=act, args=(arena, seed), daemon=True)
        actor.start()
        print(f"started an actor, pid {actor.pid}")


@torch.no_grad()
def evaluate(policy, rng):
    """The mean return of new episodes, without exploration."""
    envs = gym.make_vec(ENV, EPISODES_PER_EVALUATION)
    obs, _ = envs.reset(seed=int(rng.integers(1 << 31)))
    returns, ended = np.zeros(envs.num_envs), np.zeros(envs.num_envs, bool)
    while not ended.all():
        action, _ = policy(torch.from_numpy(obs), explore=False)
        obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        returns += reward * ~ended
        ended |= terminated | truncated
    return returns.mean()


def train(arena, learner, path, args):
    """Returns whether the target was reached."""
    rng, started = np.random.default_rng([args.seed, learner.updates]), time.monotonic()
    weights, steps = arena.weights(), TensorSteps(arena.batches(timeout=1))
    publish_module(weights, learner.policy)
    due = learner.updates + args.evaluate_every
    while learner.updates < args.max_updates:
        start_missing_actors(arena, rng)
        try:
            step = next(steps)
        except (shmbuf.Timeout, shmbuf.PeerDied):
            continue
        for batch in step:
            learner.update(batch)
        publish_module(weights, learner.policy)
        if learner.updates >= due:
            due += args.evaluate_every
            learner.save(path, buffer=arena.checkpoint())
            mean_return = evaluate(learner.policy, rng)
            print(
                f"updates {learner.updates}  rows {arena.replay().added}  "
                f"return {mean_return:.1f}  seconds {time.monotonic() - started:.1f}"
            )
            if mean_return > TARGET_RETURN:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--name", default="sac", help="of the arena, NAME.pt and NAME.store")
    parser.add_argument("--max-updates", type=int, default=30_000)
    parser.add_argument("--evaluate-every", type=int, default=1000, metavar="UPDATES")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch", "gymnasium"])  # so that actors start at once
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    learner, path, store = Learner(), Path(f"{args.name}.pt"), f"{args.name}.store"
    saved = torch.load(path) if path.exists() else {}
    specs, resume = make_specs(learner.policy), saved.get("buffer", "latest")
    with shmbuf.allocate(args.name, specs, guard=True, store=store, resume=resume) as arena:
        if saved:
            learner.load(saved["model"])
            print(f"resumed at update {learner.updates} with {len(arena.replay())} rows")
        reached = train(arena, learner, path, args)
    path.unlink(missing_ok=True)  # a finished example leaves no files
    shutil.rmtree(store)
    print(f"{'reached' if reached else 'did not reach'} the target of {TARGET_RETURN}")
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
