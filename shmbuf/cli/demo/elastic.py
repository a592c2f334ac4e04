"""Runs the leaking job with a store, kills it, resumes it, and judges what it reports."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import shmbuf
from shmbuf.budget.limits.disk import disk_of
from shmbuf.cli.demo import leaking_job
from shmbuf.cli.demo.leaking_job import DISK_BYTES, ROOM_BYTES, Moment, Progress, Setting
from shmbuf.memory.names import unique_name
from shmbuf.support.arguments import resolve_directory
from shmbuf.support.sizes import MIB


@dataclass(frozen=True)
class ElasticResult:
    setting: Setting
    progress: Progress

    def during(self, phase: str) -> list[Moment]:
        return [moment for moment in self.progress.moments if moment.phase == phase]

    @property
    def peak_bytes(self) -> int:
        return max(moment.job_bytes for moment in self.progress.moments)

    @property
    def settled_bytes(self) -> int:
        """What the job takes after the leak. Unlike the peak, no stall of a thread changes it."""
        return self.during("leaking")[-1].job_bytes

    @property
    def peak_without_yielding(self) -> int:
        """What the job would have taken, had the buffer kept its size."""
        full, squeezed = self.during("filling")[-1], self.during("leaking")[-1]
        return squeezed.job_bytes - squeezed.buffer_bytes + full.buffer_bytes

    @property
    def checks(self) -> dict[str, bool]:
        done = self.progress
        return {
            "elastic_yielded": self.settled_bytes <= ROOM_BYTES < self.peak_without_yielding,
            "elastic_resumed": done.rows_resumed >= done.rows_before_kill > 0,
            "elastic_lost_nothing": done.rows_read_back == done.rows_added > done.rows_resumed,
            "elastic_rows_right": done.fit.is_right and not done.spoiled_images,
        }


class CannotShow(Exception):
    """This machine has too little memory or disk for the scene, or cannot take memory back."""


def _folder_on_a_disk() -> str:
    """Finds a place for the store. The temporary directory is often a tmpfs, which will not do."""
    folders = (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"), os.curdir)
    for folder in filter(os.path.isdir, folders):
        disk = disk_of(folder, DISK_BYTES)
        if disk and not disk.problem and disk.limit.limit_bytes == DISK_BYTES:
            return folder
    raise CannotShow(
        f"Its store needs {DISK_BYTES // MIB} MiB on a disk. Set TMPDIR to a directory there."
    )


def _run_and_kill(setting: Setting, progress: Progress) -> Progress:
    """Starts the job, and sends SIGKILL to all its processes once it has reported."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    learner = context.Process(target=leaking_job.learner, args=(setting, progress, theirs))
    learner.start()
    try:
        theirs.close()
        report: Progress | str = ours.recv()
    except EOFError:
        raise shmbuf.PeerDied("the demo's learner ended before it had reported") from None
    finally:
        assert learner.pid
        learner.kill()  # it may not have its own process group yet
        with contextlib.suppress(ProcessLookupError):
            os.killpg(learner.pid, signal.SIGKILL)
        learner.join()
        ours.close()
    if isinstance(report, str):
        raise CannotShow(report)
    return report


def run(directory: str | None = None) -> ElasticResult:
    mount = resolve_directory(directory)
    with tempfile.TemporaryDirectory(prefix="shmbuf-demo-", dir=_folder_on_a_disk()) as store:
        setting = Setting(unique_name(), mount, store, leaking_job.counted_bytes(mount))
        plan = shmbuf.plan(leaking_job.SPECS, **setting.options)
        if (binding := plan.to_dict()["growth"]["limit"]) != "declared":
            raise CannotShow(f"The {binding} limit leaves less than {ROOM_BYTES // MIB} MiB.")
        saved = _run_and_kill(setting, Progress())
        return ElasticResult(setting, _run_and_kill(setting, saved))


def timeline(run: ElasticResult, width: int = 40) -> Iterator[str]:
    """Yields a header, and then a bar of the job's memory at even steps through each phase."""
    started = run.progress.moments[0].seconds

    def bars(phase: str, count: int) -> Iterator[str]:
        moments = run.during(phase)
        for index in np.linspace(0, len(moments) - 1, count).round().astype(int):
            moment = moments[index]
            total = round(width * moment.job_bytes / ROOM_BYTES)
            buffer = min(total, round(width * moment.buffer_bytes / ROOM_BYTES))
            bar = "#" * (total - buffer) + "=" * buffer
            rows = f"{moment.rows_held:>17,}{moment.rows_in_memory:>11,}"
            yield f"{moment.seconds - started:4.1f} s  {phase:<8}{bar:<{width}}|{rows}"

    yield f"{'':16}{'# rest of the job   = replay buffer':<{width}}| limit  rows held  in memory"
    yield from bars("filling", 5)
    yield from bars("leaking", 5)
    yield f"{'':8}The learner makes a checkpoint. Then the whole job gets SIGKILL."
    yield from bars("resumed", 3)
