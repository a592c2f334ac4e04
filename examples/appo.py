"""Asynchronous PPO with V-trace on CartPole-v1: python examples/appo.py

Actor processes write rollouts straight into the slots of a ring. The learner reads them in place,
corrects for their policy's age with V-trace, and broadcasts its own. Kill an actor, and the ring
takes back its half-written slot while another actor starts. With --break-env, one env of each actor
goes bad for good: the guard dumps it and masks it, and the learner goes on with the others.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import shmbuf
from shmbuf import Field
from shmbuf.integrations.torch import as_tensors, publish_module, read_into_module, weights_spec

ENV, TARGET_RETURN = "CartPole-v1", 475
OBS_DIM, ACTIONS = 4, 2
ACTORS, ENVS, STEPS = 2, 32, 32
LEARNING_RATE, EPOCHS, CLIP, ENTROPY_BONUS = 1e-3, 4, 0.2, 0.01
GAMMA, LAMBDA, REWARD_SCALE = 0.99, 0.95, 0.1
MAX_LAG = 8  # a rollout from a policy more versions old than this is dropped
EPISODES_PER_EVALUATION = 100
BROKEN_ENV, BREAKS_AT_STEP = 7, 100

# An env spends the step after an episode's end on its reset. So obs[t + 1] is always what step t
# led to, and that extra step is marked as resetting.
ROLLOUT = {
    "obs": Field((ENVS, STEPS + 1, OBS_DIM)),
    "action": Field((ENVS, STEPS), "int64"),
    "log_prob": Field((ENVS, STEPS)),
    "reward": Field((ENVS, STEPS)),
    "terminated": Field((ENVS, STEPS), "bool"),
    "resetting": Field((ENVS, STEPS), "bool"),
}


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(OBS_DIM, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


def make_policy():
    return nn.Sequential(mlp(ACTIONS), nn.LogSoftmax(dim=-1))


def vtrace(values, rewards, discounts, ratios):
    """Value targets and advantages (Espeholt et al. 2018), with both ratios capped at 1.

    Time is axis 1, and ``values`` has one more step. A ratio of 0 cuts the trace at that step.
    """
    ratios = ratios.clamp(max=1)
    targets = values.clone()
    advantages = torch.empty_like(rewards)
    for t in reversed(range(rewards.shape[1])):
        future = torch.lerp(values[:, t + 1], targets[:, t + 1], LAMBDA)
        advantages[:, t] = rewards[:, t] + discounts[:, t] * future - values[:, t]
        targets[:, t] += ratios[:, t] * advantages[:, t]
    return targets[:, :-1], advantages


class Learner:
    def __init__(self):
        self.policy, self.critic = make_policy(), mlp(1)
        trained = [*self.policy.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
        self.updates = 0

    def update(self, rollout):
        obs, action = rollout["obs"], rollout["action"].unsqueeze(-1)
        valid = rollout.valid[:, None] & ~rollout["resetting"]  # a masked env is all zeros
        with torch.no_grad():
            log_prob = self.policy(obs[:, :-1]).gather(-1, action).squeeze(-1)
            targets, advantages = vtrace(
                self.critic(obs).squeeze(-1),
                REWARD_SCALE * rollout["reward"],
                GAMMA * ~rollout["terminated"],  # a time limit does not stop the bootstrap
                (log_prob - rollout["log_prob"]).exp() * valid,
            )
            advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)
        for _ in range(EPOCHS):
            log_probs = self.policy(obs[:, :-1])
            ratio = (log_probs.gather(-1, action).squeeze(-1) - rollout["log_prob"]).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            entropy = -(log_probs.exp() * log_probs).sum(-1)
            value_error = (self.critic(obs[:, :-1]).squeeze(-1) - targets).square()
            self.optimizer.zero_grad()
            (value_error - gain - ENTROPY_BONUS * entropy)[valid].mean().backward()
            self.optimizer.step()
        self.updates += 1


class Diverging(gym.vector.VectorObservationWrapper):
    """One env's observations turn to NaN and stay so, as when a simulator diverges."""

    steps = 0

    def observations(self, observations):
        self.steps += 1
        if self.steps > BREAKS_AT_STEP:
            observations = observations.copy()
            observations[BROKEN_ENV] = np.nan
        return observations


@torch.no_grad()
def act(arena, seed, break_env):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    policy, envs = make_policy(), gym.make_vec(ENV, ENVS)
    if break_env:
        envs = Diverging(envs)
    obs, _ = envs.reset(seed=seed)
    ended = np.zeros(ENVS, bool)
    with arena, contextlib.suppress(shmbuf.Closed, shmbuf.PeerDied, KeyboardInterrupt):
        ring, weights = arena.ring(), arena.weights()
        while True:
            with ring.write() as slot:
                slot.version = read_into_module(weights, policy)
                for t in range(STEPS):
                    log_probs = policy(torch.from_numpy(obs))
                    action = torch.multinomial(log_probs.exp().nan_to_num(1), 1)
                    slot["obs"][:, t], slot["resetting"][:, t] = obs, ended
                    slot["action"][:, t] = action[:, 0]
                    slot["log_prob"][:, t] = log_probs.gather(-1, action)[:, 0]
                    obs, reward, terminated, truncated, _ = envs.step(action[:, 0].numpy())
                    slot["reward"][:, t], slot["terminated"][:, t] = reward, terminated
                    ended = terminated | truncated
                slot["obs"][:, STEPS] = obs


def start_missing_actors(arena, rng, break_env):
    for _ in range(ACTORS - len(multiprocessing.active_children())):
        seed = int(rng.integers(1 << 31))
        actor = multiprocessing.Process(target=act, args=(arena, seed, break_env), daemon=True)
        actor.start()
        print(f"started an actor, pid {actor.pid}")


@torch.no_grad()
def evaluate(policy, rng):
    """The mean return of new episodes, always taking the likeliest action."""
    envs = gym.make_vec(ENV, EPISODES_PER_EVALUATION)
    obs, _ = envs.reset(seed=int(rng.integers(1 << 31)))
    returns, ended = np.zeros(envs.num_envs), np.zeros(envs.num_envs, bool)
    while not ended.all():
        action = policy(torch.from_numpy(obs)).argmax(-1)
        obs, reward, terminated, truncated, _ = envs.step(action.numpy())
        returns += reward * ~ended
        ended |= terminated | truncated
    return returns.mean()


def train(arena, learner, args):
    """Returns whether the target was reached."""
    rng, started = np.random.default_rng(args.seed), time.monotonic()
    ring, weights = arena.ring(), arena.weights()
    version = publish_module(weights, learner.policy)
    while learner.updates < args.max_updates:
        start_missing_actors(arena, rng, args.break_env)
        try:
            with ring.read(min_version=version - MAX_LAG, timeout=1) as slot:
                learner.update(as_tensors(slot))
        except (shmbuf.Timeout, shmbuf.PeerDied):
            continue
        version = publish_module(weights, learner.policy)
        if learner.updates % args.evaluate_every == 0:
            mean_return = evaluate(learner.policy, rng)
            print(
                f"updates {learner.updates}  rows {learner.updates * ENVS * STEPS}  "
                f"return {mean_return:.1f}  seconds {time.monotonic() - started:.1f}"
            )
            if mean_return >= TARGET_RETURN:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-updates", type=int, default=2000)
    parser.add_argument("--evaluate-every", type=int, default=20, metavar="UPDATES")
    parser.add_argument("--break-env", action="store_true", help="turn one env to NaN")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch", "gymnasium"])  # so that actors start at once
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)

    learner = Learner()
    specs = {
        # Actors wait when it is full, so rollouts are as fresh on a slow machine as on a fast one.
        "rollouts": shmbuf.RingSpec(
            ROLLOUT, slots=ACTORS + 1, envs=ENVS, writers=ACTORS, on_bad="mask"
        ),
        "policy": weights_spec(learner.policy),
    }
    with shmbuf.allocate(None, specs, guard=shmbuf.Guard()) as arena:
        reached = train(arena, learner, args)
        stats = arena.stats()["rollouts"]
    print(f"masked {stats.masked_envs} envs in {stats.read} rollouts, dropped {stats.quarantined}")
    print(f"{'reached' if reached else 'did not reach'} the target of {TARGET_RETURN}")
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
