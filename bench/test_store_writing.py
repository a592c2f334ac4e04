"""Appending to a store for longer than memory can hide the disk, and the space that rows take."""

import contextlib
import os
import shutil
import time

import numpy as np
import pytest

import shmbuf
from bench.lines import Line
from bench.run import OURS, allocate, needs
from bench.timing import Turn

pytestmark = needs(shmbuf.allocate, "store")

BARE, IN_MEMORY = "write and sync", "in memory"
MIB = 1 << 20
CAMERAS = {"obs": shmbuf.Field((2, 128, 128, 3), "uint8"), "action": shmbuf.Field(8)}
STATES = {"obs": shmbuf.Field(17), "next_obs": shmbuf.Field(17), "action": shmbuf.Field(8)}
STATES |= {"reward": shmbuf.Field()}


def noise(fields, count):
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(0, 256, (count, *x.shape)).astype(x.dtype) for name, x in fields.items()
    }


def size_on_disk(store):
    size = 0
    for path in store.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # the store has just deleted it
            size += 512 * path.stat().st_blocks
    return size


def test_sustained_appending(run, race, tmp_path):
    """In a turn, each writes a buffer's worth of rows, makes them durable, and deletes as many old
    ones. The bare loop syncs often enough to keep its dirty pages within the store's bound."""
    step = noise(CAMERAS, 16)
    data = b"".join(array.tobytes() for array in step.values())
    steps = run.scaled((2048 if run.full else 288) * MIB // len(data), least=8)
    specs = {"replay": shmbuf.ReplaySpec(CAMERAS, 16 * steps, max_bytes="256MiB")}

    def ours():
        started = time.perf_counter()
        for _ in range(steps):
            replay.add(step)
        arena.checkpoint()
        return 16 * steps / (time.perf_counter() - started)

    def check():
        oldest = replay.added - len(replay)
        assert (replay.get(range(oldest, oldest + 16))["obs"] == step["obs"]).all()
        os.sync()

    def bare():
        started, every = time.perf_counter(), 16 * MIB // len(data)
        with open(tmp_path / "new", "wb", buffering=0) as file:
            for number in range(1, steps + 1):
                file.write(data)
                if number % every == 0 or number == steps:
                    os.fdatasync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        os.replace(tmp_path / "new", tmp_path / "old")
        return 16 * steps / (time.perf_counter() - started)

    with allocate(specs, store=tmp_path / "store") as arena:
        replay = arena.replay()
        rates = race.times({OURS: Turn(ours, check), BARE: Turn(bare, os.sync)}, run.few_rounds)
    shutil.rmtree(tmp_path)
    race.record(
        Line.of(
            "Store: sustained appending of 98 KB rows",
            rates,
            unit="/s",
            faster=0.8,
            size=f"{steps * len(data) // MIB:,} MiB",
            reduced=run.scale < 1,
        )
    )


@pytest.mark.parametrize(
    ("fields", "rows"), [(STATES, 100_000), (CAMERAS, 400)], ids=["172 B", "98 KB"]
)
def test_disk_space(run, race, tmp_path, fields, rows):
    """The buffer has been filled twice over, so old segments must have gone."""
    envs, rows = 16, run.scaled(rows // 16 * (10 if run.full else 1), least=4) * 16
    spec = shmbuf.ReplaySpec(fields, rows, envs_per_writer=envs, priority=shmbuf.Priority())
    step, row_bytes = noise(fields, envs), sum(field.nbytes for field in fields.values())
    with allocate({"replay": spec}, store=tmp_path) as arena:
        replay = arena.replay()
        for _ in range(2 * rows // envs):
            replay.add(step)
        arena.checkpoint()
        assert len(replay) == rows
        turns = {
            OURS: Turn(lambda: size_on_disk(tmp_path)),
            IN_MEMORY: Turn(lambda: rows * row_bytes),
        }
        sizes = race.times(turns, 1)
    shutil.rmtree(tmp_path)
    race.record(
        Line.of(
            f"Store: disk space for {row_bytes:,} B rows, with a checkpoint",
            sizes,
            unit="B",
            within=1.1,
            size=f"{rows:,} rows",
            reduced=run.scale < 1,
        )
    )
