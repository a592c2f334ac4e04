"""A checkpoint against a snapshot, and a resume against a restore.

Only the snapshot's cost follows the buffer's size, so those two targets are for the full sizes.
"""

import contextlib
import os
import shutil
import time

import pytest

import shmbuf
from bench.lines import Line
from bench.report import quantity
from bench.run import OURS, allocate, needs
from bench.timing import Turn
from bench.workloads import G1, POOL_ROWS, SMALL

pytestmark = needs(shmbuf.allocate, "store")

MIB, GIB = 1 << 20, 1 << 30
BATCH = 256


def specs_of(workload, capacity):
    return workload.specs(capacity, priority=shmbuf.Priority(), episodes=None)


def capacity_for(run, workload, wanted_bytes, folder, *, in_memory, on_disk):
    """The rows that fit in that many copies, and whether they are fewer than were wanted."""
    row_bytes, step = 4 * workload.width, 10 * POOL_ROWS
    wanted = wanted_bytes // row_bytes // step * step
    most = shutil.disk_usage(folder).free // 2 // on_disk // row_bytes // step * step
    if most < step:
        pytest.skip("too little room on the disk")
    rows = run.fit(lambda n: specs_of(workload, n), min(wanted, most), copies=in_memory, step=step)
    return rows, rows < wanted


def add(arena, workload, count):
    """Adds that many rows, and learns from one batch."""
    replay = arena.replay()
    for _ in range(max(1, count // POOL_ROWS)):
        replay.add(workload.pool)
    batch = replay.sample(BATCH)
    replay.update_priorities(batch.ids, batch["rewards"])


def test_checkpoint(run, race, tmp_path):
    wanted = 2 * GIB if run.full else GIB // 4
    capacity, reduced = capacity_for(run, G1, wanted, tmp_path, in_memory=3, on_disk=4)
    new, smaller = capacity // 100, "a tenth of the buffer"

    def turn(arena, persist):
        def play():
            started = time.perf_counter()
            add(arena, G1, new)
            persist()
            return time.perf_counter() - started

        return Turn(play)

    with contextlib.ExitStack() as stack:
        arenas = {}
        for name, rows in [(OURS, capacity), (smaller, capacity // 10), ("save", capacity)]:
            store = None if name == "save" else tmp_path / name
            arenas[name] = stack.enter_context(allocate(specs_of(G1, rows), store=store))
            add(arenas[name], G1, rows)
        turns = {name: turn(arenas[name], arenas[name].checkpoint) for name in (OURS, smaller)}
        turns["save"] = turn(arenas["save"], lambda: arenas["save"].save(tmp_path / "snapshot"))
        seconds = race.times(turns, run.rounds)
        number, added = arenas[OURS].checkpoint(), arenas[OURS].replay().added
    with allocate(specs_of(G1, capacity), store=tmp_path / OURS, resume=number) as arena:
        assert arena.replay().added == added
        G1.check(arena.replay().sample(BATCH), BATCH)
    shutil.rmtree(tmp_path)
    size = quantity(capacity * 4 * G1.width, "B")
    options = {"size": G1.describe(capacity), "reduced": reduced or not run.full}
    race.record(
        *(
            Line.of(case, {name: seconds[name] for name in (OURS, rival)}, **target, **options)
            for case, rival, target in [
                (f"Add 1% to {size}, and checkpoint", "save", {"faster": 50 if run.full else None}),
                ("The same, in ten times the buffer", smaller, {"within": 2}),
            ]
        )
    )


def forget_cached_pages(folder):
    for parent, _, names in os.walk(folder):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("workload", [G1, SMALL], ids=lambda workload: workload.name)
def test_resume(run, race, tmp_path, workload):
    if workload is SMALL and not run.full:
        pytest.skip("only with --full")
    wanted = 8 * GIB if run.full else GIB // 4
    capacity, reduced = capacity_for(run, workload, wanted, tmp_path, in_memory=1, on_disk=2)
    specs, store, snapshot = specs_of(workload, capacity), tmp_path / "store", tmp_path / "snapshot"
    with allocate(specs, store=store) as arena:
        add(arena, workload, capacity)
        number = arena.checkpoint()
        arena.save(snapshot)

    def turn(start):
        def play():
            forget_cached_pages(tmp_path)
            started = time.perf_counter()
            with start() as arena:
                batch = arena.replay().sample(BATCH)
                seconds = time.perf_counter() - started
                assert len(arena.replay()) == capacity
            workload.check(batch, BATCH)
            return seconds

        return Turn(play)

    turns = {
        OURS: turn(lambda: allocate(specs, store=store, resume=number)),
        "restore": turn(lambda: shmbuf.restore(None, snapshot)),
    }
    seconds = race.times(turns, run.few_rounds)
    shutil.rmtree(tmp_path)
    size = quantity(capacity * 4 * workload.width, "B")
    race.record(
        Line.of(
            f"Resume {size} of {workload.name} rows, to the first batch",
            seconds,
            faster=10 if run.full else None,
            size=workload.describe(capacity),
            reduced=reduced or not run.full,
        )
    )
