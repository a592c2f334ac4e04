"""An actor-learner job, first off-policy with a double buffer, then on-policy with a ring."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import shmbuf
from shmbuf.cli.demo.pendulums import ACTION_DIM, OBS_DIM, GravityFit
from shmbuf.spec.specs import Spec
from shmbuf.support.deadline import poll

ACTORS = 2
_ROLLOUT_STEPS = 24
PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Job:
    """``make_envs(count)`` gives a vector environment; the counts are for each actor."""

    make_envs: Callable[[int], Any]
    envs: int
    steps: int
    rollouts: int

    @property
    def specs(self) -> dict[str, Spec]:
        sizes = (OBS_DIM, ACTION_DIM, 0)
        pacing = shmbuf.Pacing(samples_per_insert=1, tolerance=64 * self.envs)
        return shmbuf.offpolicy(
            *(ACTORS * self.envs, self.steps // 8, *sizes, 2 * self.envs, 4),
            writers=ACTORS,
            pooled=False,  # or a late actor could overwrite the NaN before the guard has seen it
            min_size=8 * self.envs,
            pacing=pacing,
        ) | shmbuf.appo(self.envs, _ROLLOUT_STEPS, *sizes, writers=ACTORS)

    @property
    def spoiled(self) -> tuple[int, int]:
        """The env and step of actor 0's NaN. It comes late, so that its row is not overwritten."""
        return self.envs // 3, self.steps - 10


@dataclass(frozen=True)
class Outcome:
    fit: GravityFit
    rows_written: int
    seconds: float


def transitions_of(job: Job, seed: int) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields each step's fields, and a mask that is false for envs that were only reset."""
    envs, random = job.make_envs(job.envs), np.random.default_rng(seed)
    obs, _ = envs.reset(seed=seed)
    done = np.zeros(job.envs, bool)
    while True:
        actions = random.uniform(-2, 2, (job.envs, ACTION_DIM)).astype(np.float32)
        next_obs, rewards, terminated, truncated, _ = envs.step(actions)
        real, done = ~done, terminated | truncated
        step = {"obs": obs, "next_obs": next_obs, "actions": actions, "rewards": rewards}
        yield step | {"dones": done, "truncated": truncated}, real
        obs = next_obs


def _add_rows(arena: shmbuf.Arena, job: Job, actor: int) -> None:
    replay = arena.replay(lane=actor)
    for step, (rows, real) in zip(range(job.steps), transitions_of(job, actor), strict=False):
        if (actor, step) == (0, job.spoiled[1]):
            rows["obs"] = rows["obs"].copy()
            rows["obs"][job.spoiled[0], 2] = np.nan
        replay.add(rows, valid=real, timeout=PATIENCE_SECONDS)


def _write_rollouts(arena: shmbuf.Arena, job: Job, actor: int) -> None:
    ring, transitions = arena.ring(), transitions_of(job, ACTORS + actor)
    for _ in range(job.rollouts):
        with ring.write(timeout=PATIENCE_SECONDS) as slot:
            for t in range(_ROLLOUT_STEPS):
                rows, real = next(transitions)
                for name in ("obs", "actions", "rewards", "dones", "truncated"):
                    slot[name][:, t] = rows[name]
                slot["log_probs"][:, t] = np.where(real, np.log(1 / 4), 0)  # 0: no action was taken
            slot["last_obs"] = rows["next_obs"]


def _act(work: Callable[..., None], name: str, job: Job, actor: int, ready: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the learner ends the actors
    with shmbuf.attach(name) as arena:
        ready.send(None)
        ready.recv()
        work(arena, job, actor)


@contextlib.contextmanager
def running_actors(work: Callable[..., None], arena: shmbuf.Arena, job: Job) -> Iterator[list[Any]]:
    """Spawns the actors, which attach by the arena's name and then all start work together."""
    context = multiprocessing.get_context("spawn")
    processes, pipes = [], []
    try:
        for actor in range(ACTORS):
            ours, theirs = context.Pipe()
            process = context.Process(target=_act, args=(work, arena.name, job, actor, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        for pipe in pipes:
            pipe.send(None)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _until_all_have_left(actors: list[Any], learn_once: Callable[[], None]) -> None:
    """Learns until every actor has ended.

    If one actor is done before another has begun, the buffer seems closed although more will come.
    """
    while True:
        try:
            learn_once()
        except shmbuf.Closed:
            if poll(lambda: not any(actor.is_alive() for actor in actors), 0.05):
                break
    with contextlib.suppress(shmbuf.Closed):
        while True:
            learn_once()


def learn_off_policy(arena: shmbuf.Arena, job: Job) -> Outcome:
    fit, steps = GravityFit(), arena.batches(timeout=PATIENCE_SECONDS)

    def learn_once() -> None:
        for batch in next(steps):
            fit.learn(batch["obs"], batch["actions"], batch["next_obs"])

    with running_actors(_add_rows, arena, job) as actors:
        started = time.perf_counter()
        _until_all_have_left(actors, learn_once)
        seconds = time.perf_counter() - started
    poll(lambda: any(event.dump for event in arena.guard_events()), PATIENCE_SECONDS)
    return Outcome(fit, arena.replay().added, seconds)


def learn_from_rollouts(arena: shmbuf.Arena, job: Job) -> Outcome:
    fit, ring = GravityFit(), arena.ring()

    def learn_once() -> None:
        with ring.read(timeout=PATIENCE_SECONDS) as slot:
            next_obs = np.concatenate([slot["obs"][:, 1:], slot["last_obs"][:, None]], axis=1)
            real = slot["log_probs"] != 0
            fit.learn(slot["obs"][real], slot["actions"][real], next_obs[real])

    with running_actors(_write_rollouts, arena, job) as actors:
        started = time.perf_counter()
        _until_all_have_left(actors, learn_once)
        seconds = time.perf_counter() - started
    return Outcome(fit, arena.stats()["rollouts"].read * job.envs * _ROLLOUT_STEPS, seconds)
