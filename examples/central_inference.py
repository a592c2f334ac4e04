"""A recurrent policy in one inference process: python examples/central_inference.py

Actors only step their envs, and import no torch. At each step they ask a server for actions. The
server batches their requests and keeps each env's recurrent state. The learner trains on the
actors' episodes, and publishes its weights to the server. Kill an actor or the server, and another
takes its place. With --own-policies each actor runs the policy itself, to compare their memory.

The task needs memory: an env shows a random symbol at each step, and rewards naming the first one.
"""

import argparse
import contextlib
import multiprocessing
import sys

import numpy as np

import shmbuf
from shmbuf import Field

SYMBOLS, STEPS, TARGET_RETURN = 4, 8, 7.6  # a policy without memory gets 2.75
ENVS, HIDDEN, LEARNING_RATE, ENTROPY_BONUS = 32, 32, 2e-3, 0.15
EVALUATE_EVERY = 10

REQUEST = {"obs": Field(SYMBOLS), "first": Field(dtype="bool")}
REPLY = {"action": Field(dtype="int64")}
EPISODES = {
    "obs": Field((ENVS, STEPS, SYMBOLS)),
    "action": Field((ENVS, STEPS), "int64"),
    "reward": Field((ENVS, STEPS)),
}
ENDINGS = (shmbuf.Closed, shmbuf.PeerDied, KeyboardInterrupt)


def make_policy():
    import torch  # not at the top, since every spawned actor imports this file

    torch.set_num_threads(1)
    return torch.nn.ModuleList([torch.nn.GRU(SYMBOLS, HIDDEN), torch.nn.Linear(HIDDEN, SYMBOLS)])


class Inference:
    """The newest policy, and the recurrent state of each env that it acts for."""

    def __init__(self, arena, envs, seed):
        import torch

        torch.manual_seed(seed)
        self.policy, self.state = make_policy().requires_grad_(False), torch.zeros(1, envs, HIDDEN)
        self.weights, self.version = arena.weights(), 0

    def act(self, requests, envs, fresh):
        from shmbuf.integrations.torch import as_tensors, read_into_module

        if self.weights.version != self.version:
            self.version = read_into_module(self.weights, self.policy)
        gru, head = self.policy
        self.state[:, envs[fresh | requests["first"]]] = 0
        features, self.state[:, envs] = gru(as_tensors(requests)["obs"][None], self.state[:, envs])
        return {"action": head(features[0]).softmax(-1).multinomial(1)[:, 0]}


def serve(arena, seed):
    with arena, contextlib.suppress(*ENDINGS):
        exchange = arena.exchange()
        inference = Inference(arena, exchange.spec.clients * ENVS, seed)
        while True:
            with exchange.gather() as requests:
                requests.reply(inference.act(requests, requests.envs, requests.fresh))


def play(ask, rng, slot):
    """Runs one episode in each env."""
    symbols = rng.integers(SYMBOLS, size=(ENVS, STEPS))
    slot["obs"] = np.eye(SYMBOLS)[symbols]
    for t in range(STEPS):
        action = ask({"obs": slot["obs"][:, t], "first": np.full(ENVS, t == 0)})["action"]
        slot["action"][:, t] = action
        slot["reward"][:, t] = slot["action"][:, t] == symbols[:, 0]


def act(arena, seed, client, own_policy):
    with arena, contextlib.suppress(*ENDINGS):
        ring, ask, rng = (
            arena.ring(),
            arena.exchange(client=client).ask,
            np.random.default_rng(seed),
        )
        if own_policy:
            inference = Inference(arena, ENVS, seed)

            def ask(rows):
                return inference.act(rows, np.arange(ENVS), fresh=False)

        while True:
            with ring.write() as slot:
                try:
                    play(ask, rng, slot)
                except shmbuf.PeerDied:  # the server did, and these episodes' state with it
                    slot.discard()


def update(policy, optimizer, episodes):
    """One step of REINFORCE. An action earns only its own step's reward."""
    gru, head = policy
    log_probs = head(gru(episodes["obs"].transpose(0, 1))[0]).transpose(0, 1).log_softmax(-1)
    chosen = log_probs.gather(-1, episodes["action"][..., None])[..., 0]
    gain = chosen * (episodes["reward"] - episodes["reward"].mean(0))
    entropy = -(log_probs.exp() * log_probs).sum(-1)  # or it may give up on one symbol for long
    optimizer.zero_grad()
    (-gain - ENTROPY_BONUS * entropy).mean().backward()
    optimizer.step()


def start_missing(workers, jobs, arena, rng):
    for number, (name, job, *arguments) in enumerate(jobs):
        if number not in workers or not workers[number].is_alive():
            arguments = arena, int(rng.integers(1 << 31)), *arguments
            workers[number] = multiprocessing.Process(target=job, args=arguments, daemon=True)
            workers[number].start()
            print(f"started {name}, pid {workers[number].pid}")


def train(args):
    """Returns whether the target was reached."""
    import torch

    from shmbuf.integrations.torch import as_tensors, publish_module, weights_spec

    torch.manual_seed(args.seed)
    policy, rng = make_policy(), np.random.default_rng(args.seed)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    specs = {
        "actions": shmbuf.ExchangeSpec(REQUEST, REPLY, clients=args.actors, envs_per_client=ENVS),
        "episodes": shmbuf.RingSpec(EPISODES, slots=args.actors + 1, writers=args.actors),
        "policy": weights_spec(policy),
    }
    jobs = [("an actor", act, client, args.own_policies) for client in range(args.actors)]
    jobs += [] if args.own_policies else [("the server", serve)]
    workers, returns = {}, []
    with shmbuf.allocate(None, specs) as arena:
        ring, weights = arena.ring(), arena.weights()
        publish_module(weights, policy)
        while len(returns) < args.max_updates:
            start_missing(workers, jobs, arena, rng)
            try:
                with ring.read(timeout=0.2) as slot:
                    update(policy, optimizer, as_tensors(slot))
                    returns.append(slot["reward"].sum(1).mean())
            except (shmbuf.Timeout, shmbuf.PeerDied):
                continue
            publish_module(weights, policy)
            if (updates := len(returns)) % EVALUATE_EVERY == 0:
                mean_return = np.mean(returns[-EVALUATE_EVERY:])
                print(f"updates {updates}  rows {updates * ENVS * STEPS}  return {mean_return:.2f}")
                if mean_return >= TARGET_RETURN:
                    return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--max-updates", type=int, default=3000)
    parser.add_argument("--own-policies", action="store_true", help="run no server")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    multiprocessing.set_start_method("spawn")
    reached = train(args)
    print(f"{'reached' if reached else 'did not reach'} the target of {TARGET_RETURN}")
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
