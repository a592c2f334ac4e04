"""A job that leaks more memory than its replay buffer left free, and is then resumed."""

from __future__ import annotations

import logging
import mmap
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import shmbuf
from shmbuf import Field
from shmbuf.budget.heaps import INTERPRETER_BYTES
from shmbuf.budget.limits.job_usage import held_bytes
from shmbuf.budget.limits.machine import Machine
from shmbuf.cli.demo.job import ACTORS, PATIENCE_SECONDS, Job, running_actors, transitions_of
from shmbuf.cli.demo.pendulums import ACTION_DIM, OBS_DIM, GravityFit, Pendulums
from shmbuf.support.sizes import MIB

ROOM_BYTES, DISK_BYTES = 256 * MIB, 768 * MIB
_CUSHION_BYTES, _LEAK_BYTES, _BURST_BYTES = 32 * MIB, 96 * MIB, 3 * MIB
_JOB = Job(Pendulums, envs=256, steps=0, rollouts=0)
_BATCH_SIZE, _UPDATE_SECONDS = 256, 0.025
_MOST_UPDATES_TO_FILL, _UPDATES_AT_REST, _UPDATES_RESUMED = 200, 10, 30
_MOST_UPDATES_TO_SETTLE = 120
_FIELDS = {
    "obs": Field(OBS_DIM),
    "actions": Field(ACTION_DIM),
    "next_obs": Field(OBS_DIM),
    "image": Field((64, 64), "uint8"),
}
_PACING = shmbuf.Pacing(samples_per_insert=0.5, tolerance=2 * _BATCH_SIZE)
SPECS = {
    "replay": shmbuf.ReplaySpec(_FIELDS, writers=ACTORS, envs_per_writer=_JOB.envs, pacing=_PACING)
}


class Setting(NamedTuple):
    """Where the job runs. Its limit is `ROOM_BYTES` more than other processes use at the start."""

    name: str
    directory: str
    store: str
    others_bytes: int

    @property
    def options(self) -> dict[str, Any]:
        """The options that `plan` and `allocate` both take."""
        return {
            "directory": self.directory,
            "backing": "auto",
            "reserve": 0,
            "memory_limit": self.others_bytes + ROOM_BYTES,
            "store": self.store,
            "max_disk": DISK_BYTES,
        }


class Moment(NamedTuple):
    """The job after one update. ``job_bytes`` is what the kernel reports, the buffer included."""

    seconds: float
    phase: str
    job_bytes: int
    buffer_bytes: int
    rows_held: int
    rows_in_memory: int


@dataclass
class Progress:
    """The learner's own state, which it saves with its checkpoint and resumes from."""

    fit: GravityFit = field(default_factory=GravityFit)
    spoiled_images: int = 0
    moments: list[Moment] = field(default_factory=list)
    checkpoint: int | None = None
    rows_before_kill: int = 0  # that had been added when the checkpoint began
    rows_resumed: int = 0
    rows_added: int = 0  # by both runs together
    rows_read_back: int = 0

    def learn(self, rows: shmbuf.Batch) -> None:
        self.fit.learn(rows["obs"], rows["actions"], rows["next_obs"])
        self.spoiled_images += int((rows["image"] != _shade(rows["obs"])).any(axis=(1, 2)).sum())


def counted_bytes(directory: str) -> int:
    """Returns the memory that a stated limit counts as used, which includes a whole container."""
    machine = Machine(directory)
    machine.discount_dead_arenas()
    return next(x.used_bytes or 0 for x in machine.limits(1 << 50) if x.name == "declared")


def _shade(obs: NDArray[Any]) -> NDArray[np.uint8]:
    """The value of every pixel in a row's image. It is never 0, since a freed page reads as 0."""
    return np.asarray(128 + 100 * obs[:, 0], np.uint8)[:, None, None]


def _add_rows(arena: shmbuf.Arena, job: Job, actor: int) -> None:
    replay, images = arena.replay(lane=actor), np.empty((job.envs, 64, 64), np.uint8)
    for rows, real in transitions_of(job, actor):
        images[:] = _shade(rows["obs"])
        replay.add({name: rows.get(name, images) for name in _FIELDS}, valid=real)


def _filling_and_leaking(arena: shmbuf.Arena, leak: mmap.mmap, progress: Progress) -> Iterator[str]:
    """Yields the phase before each update. The leak never waits for the buffer to shrink."""
    for _ in range(_MOST_UPDATES_TO_FILL):
        yield "filling"
        stats = arena.stats()["replay"]
        if stats.held > stats.rows_in_memory + 5000:
            break
    for _ in range(_LEAK_BYTES // _BURST_BYTES):
        leak.write(bytes(_BURST_BYTES))
        yield "leaking"
    yield from ["leaking"] * _UPDATES_AT_REST
    for _ in range(_MOST_UPDATES_TO_SETTLE):  # the memory monitor may have had no processor
        if progress.moments[-1].job_bytes <= ROOM_BYTES:
            break
        yield "leaking"


def _train(
    arena: shmbuf.Arena, phases: Iterator[str], actors: list[Any], others: int, progress: Progress
) -> None:
    replay, processes = arena.replay(), [os.getpid(), *(actor.pid for actor in actors)]
    freed = 0
    for phase in phases:
        due = time.monotonic() + _UPDATE_SECONDS
        progress.learn(replay.sample(_BATCH_SIZE, timeout=PATIENCE_SECONDS))
        stats, own = arena.stats()["replay"], held_bytes(processes, arena.directory)
        if others > INTERPRETER_BYTES:  # so the limit also counts processes besides the demo's
            # The buffer may take memory that those processes free, so leave that out.
            freed = max(freed, others - max(0, counted_bytes(arena.directory) - own))
        sizes = (own - freed, stats.reserved_bytes, stats.held, stats.rows_in_memory)
        progress.moments.append(Moment(time.monotonic(), phase, *sizes))
        time.sleep(max(0, due - time.monotonic()))


def learner(setting: Setting, progress: Progress, parent: Connection) -> None:
    """Runs the learner, and sends the parent its progress, or the reason why it cannot start."""
    os.setsid()  # so that one signal kills the whole job
    logging.getLogger("shmbuf").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="error", category=shmbuf.BudgetWarning):
            arena = shmbuf.allocate(
                setting.name,
                SPECS,
                cushion=_CUSHION_BYTES,
                resume=progress.checkpoint,
                **setting.options,
            )
    except (shmbuf.BudgetWarning, shmbuf.BudgetExceeded) as reason:
        parent.send(str(reason))
        return
    with arena:
        if progress.checkpoint is None:
            _run_until_killed(arena, setting.others_bytes, progress, parent)
        else:
            _run_resumed(arena, setting.others_bytes, progress)
    parent.send(progress)


def _run_until_killed(
    arena: shmbuf.Arena, others: int, progress: Progress, parent: Connection
) -> None:
    with (
        running_actors(_add_rows, arena, _JOB) as actors,
        mmap.mmap(-1, _LEAK_BYTES, mmap.MAP_PRIVATE) as leak,
    ):
        _train(arena, _filling_and_leaking(arena, leak, progress), actors, others, progress)
        progress.rows_before_kill = arena.replay().added
        progress.checkpoint = arena.checkpoint(PATIENCE_SECONDS)
        parent.send(progress)
        parent.recv()  # waits to be killed


def _run_resumed(arena: shmbuf.Arena, others: int, progress: Progress) -> None:
    replay = arena.replay()
    progress.rows_resumed = len(replay)
    with running_actors(_add_rows, arena, _JOB) as actors:
        _train(arena, iter(["resumed"] * _UPDATES_RESUMED), actors, others, progress)
    progress.rows_added = replay.added
    for rows in replay.export(chunk_rows=1024):
        progress.learn(rows)
        progress.rows_read_back += len(rows.ids)
