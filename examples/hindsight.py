"""Hindsight relabelling, on the task of flipping bits: python examples/hindsight.py

Random play all but never reaches its goal, so it earns nothing to learn from. A relabeller follows
the played rows with a cursor, and adds each again to a second buffer, with a goal that its episode
did reach. Each minibatch mixes the two. Try --hindsight 0 to see it fail without.
"""

import argparse

import numpy as np

import shmbuf
from shmbuf import Field

BITS, ENVS = 30, 16
BATCH_SIZE, UPDATES_PER_ROUND, GAMMA, LEARNING_RATE, EPSILON = 256, 20, 0.9, 0.5, 0.3

STATE = Field(BITS, "bool")
TRANSITION = {"state": STATE, "next_state": STATE, "goal": STATE, "action": Field(dtype="int64")}
# A chunk does not say whose episode a row belongs to, so the rows do. Each env has its own number.
WHOSE = {"env": Field(dtype="int64"), "episode": Field(dtype="int64"), "last": Field(dtype="bool")}


class Relabeller:
    """Gives each played step a goal from later in its episode, as Andrychowicz et al. (2017) do.

    It can run in any process. Where rows age out unread, it relabels the rest of their episode.
    """

    def __init__(self, played, relabelled, rng):
        self.played, self.relabelled, self.rng = played, relabelled, rng
        self.cursor, self.missed = None, 0
        self.unfinished = {}  # by env, the steps of its episode so far

    def catch_up(self):
        chunks = self.played.export(since=self.cursor)
        for chunk in chunks:
            for values in zip(*chunk.values(), strict=True):
                self.take(dict(zip(chunk, values, strict=True)))
        self.cursor, self.missed = chunks.cursor, self.missed + chunks.missed

    def take(self, step):
        env = step["env"]
        if env in self.unfinished and self.unfinished[env][0]["episode"] != step["episode"]:
            self.relabel(self.unfinished.pop(env))  # its end was missed, or its actor died
        self.unfinished.setdefault(env, []).append(step)
        if step["last"]:
            self.relabel(self.unfinished.pop(env))

    def relabel(self, steps):
        rows = {name: np.stack([step[name] for step in steps]) for name in TRANSITION}
        later = self.rng.integers(np.arange(len(steps)), len(steps))
        self.relabelled.add(rows | {"goal": rows["next_state"][later]})


def cells(state, goal):
    """Each action's place in the table: how many bits are wrong, and whether its own is."""
    wrong = state != goal
    return 2 * wrong.sum(1, keepdims=True) + wrong


def play(table, rng, epsilon, replay=None, episode=0):
    """Plays an episode in each env, and returns the share that reached their goals."""
    state, goal = rng.random((2, ENVS, BITS)) < 0.5
    playing = np.ones(ENVS, bool)
    for step in range(BITS):
        action = table[cells(state, goal)].argmax(1)
        action = np.where(rng.random(ENVS) < epsilon, rng.integers(BITS, size=ENVS), action)
        next_state = state ^ (action[:, None] == np.arange(BITS))
        reached = (next_state == goal).all(1)
        if replay:
            rows = {"state": state, "next_state": next_state, "goal": goal, "action": action}
            whose = {"env": np.arange(ENVS), "episode": np.full(ENVS, episode)}
            replay.add(rows | whose | {"last": reached | (step == BITS - 1)}, valid=playing)
        state, playing = next_state, playing & ~reached
    return 1 - playing.mean()


def update(table, batch):
    """Q-learning on a table. The reward follows from the goal, so it is not stored."""
    goal, action, next_state = batch["goal"], batch["action"], batch["next_state"]
    taken = cells(batch["state"], goal)[np.arange(len(action)), action]
    future = table[cells(next_state, goal)].max(1)
    wanted = np.where((next_state == goal).all(1), 1, GAMMA * future)
    table[taken] += LEARNING_RATE * (wanted - table[taken])


def train(hindsight, rounds, seed):
    shares = {"played": 1 - hindsight, "relabelled": hindsight}
    specs = {
        "played": shmbuf.ReplaySpec(TRANSITION | WHOSE, 20_000, envs_per_writer=ENVS),
        "relabelled": shmbuf.ReplaySpec(TRANSITION, 20_000),
        "batches": shmbuf.BatchSpec(shares, BATCH_SIZE, UPDATES_PER_ROUND, fields=[*TRANSITION]),
    }
    rng, table = np.random.default_rng(seed), np.zeros(2 * BITS + 2)
    with shmbuf.allocate(None, specs) as arena:
        played, batches = arena.replay("played"), arena.batches(timeout=60)
        relabeller = Relabeller(played, arena.replay("relabelled"), rng)
        for episode in range(rounds):
            play(table, rng, EPSILON, played, episode)
            relabeller.catch_up()
            for batch in next(batches):
                update(table, batch)
            if episode % 2:
                success = np.mean([play(table, rng, 0) for _ in range(4)])
                print(f"rows {played.added}  missed {relabeller.missed}  success {success:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hindsight", type=float, default=0.8, help="its share of a minibatch")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    train(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
