"""A job whose heap outgrows what its replay buffer left free, and which trains on regardless."""

from __future__ import annotations

import mmap
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import shmbuf
from shmbuf import Field
from shmbuf.budget.limits.job_usage import held_bytes
from shmbuf.budget.limits.machine import Machine
from shmbuf.cli.demo.job import ACTORS, PATIENCE_SECONDS, Job, running_actors, transitions_of
from shmbuf.cli.demo.pendulums import ACTION_DIM, OBS_DIM, GravityFit, Pendulums
from shmbuf.support.arguments import resolve_directory
from shmbuf.support.sizes import MIB

ROOM_BYTES = 384 * MIB
_LEAK_BYTES, _BURST_BYTES = 192 * MIB, 6 * MIB
_JOB = Job(Pendulums, envs=256, steps=0, rollouts=0)
_STEP_SECONDS, _UPDATE_SECONDS = 0.008, 0.025
_UPDATES_AT_REST = 10
_MOST_UPDATES_TO_GROW = 600
_FIELDS = {
    "obs": Field(OBS_DIM),
    "actions": Field(ACTION_DIM),
    "next_obs": Field(OBS_DIM),
    "image": Field((64, 64), "uint8"),
}
SPEC = shmbuf.ReplaySpec(
    _FIELDS, 10**9, min_capacity=2000, writers=ACTORS, envs_per_writer=_JOB.envs
)


class Moment(NamedTuple):
    """The job after one update. ``job_bytes`` is what the kernel reports, the buffer included."""

    seconds: float
    phase: str
    job_bytes: int
    buffer_bytes: int
    rows_held: int
    rows_learned: int


@dataclass(frozen=True)
class ElasticResult:
    limit_bytes: int
    moments: list[Moment]
    fit: GravityFit
    spoiled_images: int

    def last(self, phase: str) -> Moment:
        return next(moment for moment in reversed(self.moments) if moment.phase == phase)

    @property
    def peak_bytes(self) -> int:
        return max(moment.job_bytes for moment in self.moments)

    @property
    def peak_without_yielding(self) -> int:
        """What the job would have taken, had the buffer kept its size."""
        squeezed = self.last("leaking")
        return squeezed.job_bytes - squeezed.buffer_bytes + self.last("filling").buffer_bytes

    @property
    def checks(self) -> dict[str, bool]:
        full, squeezed, again = (self.last(p).rows_held for p in ("filling", "leaking", "freed"))
        return {
            "elastic_yielded": self.peak_bytes <= self.limit_bytes < self.peak_without_yielding,
            "elastic_grew_back": squeezed < 0.7 * full < again,
            "elastic_rows_right": self.fit.is_right and not self.spoiled_images,
        }


class CannotShow(Exception):
    """This machine has too little memory for the scene, or cannot take any back."""


def _shade(obs: NDArray[Any]) -> NDArray[np.uint8]:
    """The one shade of each row's image. It is never 0, which a freed page reads as."""
    return np.asarray(128 + 100 * obs[:, 0], np.uint8)[:, None, None]


def _add_rows(arena: shmbuf.Arena, job: Job, actor: int) -> None:
    replay, images = arena.replay(lane=actor), np.empty((job.envs, 64, 64), np.uint8)
    for rows, real in transitions_of(job, actor):
        images[:] = _shade(rows["obs"])
        replay.add({name: rows.get(name, images) for name in _FIELDS}, valid=real)
        time.sleep(_STEP_SECONDS)


def _phases(replay: shmbuf.Replay) -> Iterator[str]:
    """Leaks and frees the learner's memory, and yields the phase before each update."""

    def until(done: Callable[[], bool], phase: str) -> Iterator[str]:
        for _ in range(_MOST_UPDATES_TO_GROW):
            yield phase
            if done():
                break
        yield from [phase] * _UPDATES_AT_REST

    yield from until(lambda: replay.added > len(replay) + 10_000, "filling")
    full, burst = len(replay), bytes(_BURST_BYTES)
    with mmap.mmap(-1, _LEAK_BYTES, mmap.MAP_PRIVATE) as leak:
        for _ in range(_LEAK_BYTES // _BURST_BYTES):
            leak.write(burst)
            yield "leaking"
        yield from ["leaking"] * _UPDATES_AT_REST
    yield from until(lambda: len(replay) > 0.9 * full, "freed")


def _counted_bytes(directory: str) -> int:
    """Returns what a declared limit counts as used: a container counts whole."""
    machine = Machine(directory)
    machine.discount_dead_arenas()
    return next(x.used_bytes or 0 for x in machine.limits(1 << 50) if x.name == "declared")


def _allocate(directory: str | None) -> tuple[shmbuf.Arena, int, int]:
    """Returns the arena, its limit, and what others hold under that."""
    mount = resolve_directory(directory)
    others = max(0, _counted_bytes(mount) - held_bytes([os.getpid()], mount))
    others -= others % (4 * MIB)
    options: dict[str, Any] = {"directory": directory, "backing": "auto", "reserve": 0}
    options["memory_limit"] = others + ROOM_BYTES
    plan = shmbuf.plan({"replay": SPEC}, **options)
    if (binding := plan.to_dict()["growth"]["limit"]) != "declared":
        raise CannotShow(f"The {binding} limit leaves less than {ROOM_BYTES // MIB} MiB.")
    with warnings.catch_warnings(action="error", category=shmbuf.BudgetWarning):
        try:
            arena = shmbuf.allocate(None, {"replay": SPEC}, cushion=ROOM_BYTES // 10, **options)
        except shmbuf.BudgetWarning as warning:
            raise CannotShow(str(warning)) from None
    return arena, others + ROOM_BYTES, others


def run(directory: str | None = None) -> ElasticResult:
    arena, limit_bytes, others = _allocate(directory)
    fit, spoiled, moments = GravityFit(), 0, []
    with arena, running_actors(_add_rows, arena, _JOB) as actors:
        replay, started = arena.replay(), time.perf_counter()
        processes = [os.getpid(), *(actor.pid for actor in actors)]
        for phase in _phases(replay):
            due = time.perf_counter() + _UPDATE_SECONDS
            batch = replay.sample(256, timeout=PATIENCE_SECONDS)
            fit.learn(batch["obs"], batch["actions"], batch["next_obs"])
            spoiled += int((batch["image"] != _shade(batch["obs"])).any(axis=(1, 2)).sum())
            stats = arena.stats()["replay"]
            counted = _counted_bytes(arena.directory) if others else 0
            own = held_bytes(processes, arena.directory)
            # The buffer may take what others free. What they add is no part of the scene.
            others = min(others, max(0, counted - own))
            job_bytes = others + own
            seconds = time.perf_counter() - started
            moments.append(
                Moment(seconds, phase, job_bytes, stats.reserved_bytes, stats.held, fit.rows)
            )
            time.sleep(max(0, due - time.perf_counter()))
    return ElasticResult(limit_bytes, moments, fit, spoiled)


def timeline(run: ElasticResult, lines: int = 14, width: int = 40) -> Iterator[str]:
    """Yields a header, and then a bar of the job's memory at even steps through the run."""
    others = run.limit_bytes - ROOM_BYTES
    yield f"{'':16}{'# rest of the job   = replay buffer':<{width}}| limit    rows held"
    for index in np.linspace(0, len(run.moments) - 1, lines).round().astype(int):
        moment = run.moments[index]
        total = round(width * (moment.job_bytes - others) / ROOM_BYTES)
        buffer = min(total, round(width * moment.buffer_bytes / ROOM_BYTES))
        bar = "#" * (total - buffer) + "=" * buffer
        yield f"{moment.seconds:4.1f} s  {moment.phase:<8}{bar:<{width}}|{moment.rows_held:>19,}"
