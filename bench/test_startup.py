"""Allocating, attaching, importing, an actor's memory, and tracking steps."""

import contextlib
import json
import mmap
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import shmbuf
from bench.lines import Figure, Line
from bench.report import quantity
from bench.run import OURS, SMALL_PAGES, allocate
from bench.timing import Turn

LARGE_BYTES = 2 << 30
MIB = 1 << 20

# The first call in a new interpreter, which is the one that an actor makes.
NEW_PEER = """
import sys, time
import numpy
stamps = [time.perf_counter()]
import shmbuf
stamps.append(time.perf_counter())
with shmbuf.attach(sys.argv[1]) as arena:
    stamps.append(time.perf_counter())
    with arena.ring().read(timeout=60) as slot:
        print([stamps[1] - stamps[0], stamps[2] - stamps[1], int(slot["bytes"][-1])])
"""

# The heap that a new interpreter gains by being an actor, beyond NumPy's and its own rows'.
NEW_ACTOR = """
import re, sys
import numpy
def heap():
    with open("/proc/self/status") as status:
        return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", status.read())[1])
rows = {"obs": numpy.ones((64, 17), "f4"), "reward": numpy.ones(64, "f4")}
policy, before = {"w": numpy.ones(1024, "f4")}, heap()
import shmbuf
with shmbuf.attach(sys.argv[1]) as arena:
    replay, weights = arena.replay(), arena.weights()
    for _ in range(2000):
        replay.add(rows)
        weights.read_into(policy)
    assert not policy["w"].any()
    print(heap() - before)
"""


def one_slot(size):
    return {"ring": shmbuf.RingSpec({"bytes": shmbuf.Field(size, "uint8")}, slots=1)}


def touched(memory, started):
    """Writes to every page, so that no contender leaves its page faults for later."""
    pages = memory[:: mmap.PAGESIZE]
    pages[:] = 1
    seconds = time.perf_counter() - started
    assert pages.all() and not memory[1 :: mmap.PAGESIZE].any()
    return seconds


def test_allocate(run, race, one_core):
    wanted = LARGE_BYTES if run.full else LARGE_BYTES // 4
    size = run.fit(one_slot, wanted, copies=1, step=MIB)
    with allocate(one_slot(1)) as arena:
        directory = arena.directory

    def ours(huge_pages):
        started = time.perf_counter()
        with (
            allocate(one_slot(size), huge_pages=huge_pages) as arena,
            arena.ring().write(clear=False) as slot,
        ):
            return touched(slot["bytes"], started)

    def by_hand():
        started = time.perf_counter()
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, size)
            return touched(np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8), started)

    allocations = {
        OURS: Turn(lambda: ours(True)),
        SMALL_PAGES: Turn(lambda: ours(False)),
        "fallocate": Turn(by_hand),
    }
    case = f"Allocate and touch {quantity(size, 'B')}"
    race.record(
        Line.of(case, race.times(allocations, run.few_rounds), faster=1, reduced=size < wanted)
    )


def new_peer(arena):
    command = [sys.executable, "-c", NEW_PEER, arena.name]

    def play():
        with arena.ring().write(clear=False) as slot:
            slot["bytes"][-1] = mark = (int(slot["bytes"][-1]) + 1) % 256
        printed = subprocess.check_output(command, timeout=120)
        *seconds, seen = json.loads(printed)
        assert seen == mark
        return seconds

    return Turn(play)


def test_import_and_attach(run, race, bytecode):
    large = run.fit(one_slot, LARGE_BYTES, copies=2, step=MIB)
    with contextlib.ExitStack() as stack:
        arenas = {size: stack.enter_context(allocate(one_slot(size))) for size in (MIB, large)}
        results = race.rounds(
            {size: new_peer(arena) for size, arena in arenas.items()}, run.few_rounds
        )
    for size, rounds in results.items():
        attaches, reduced = {OURS: [attach for _, attach in rounds]}, MIB < size < LARGE_BYTES
        case = f"attach to {quantity(size, 'B')}"
        race.record(Line.of(case, attaches, under=0.005, reduced=reduced))
    imports = [seconds for rounds in results.values() for seconds, _ in rounds]
    race.record(Line.of("import shmbuf, after NumPy", {OURS: imports}, under=0.05))


def test_an_actors_memory(race, bytecode):
    specs = {
        "replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17), "reward": shmbuf.Field()}, 100_000),
        "policy": shmbuf.WeightsSpec({"w": shmbuf.Field(1024)}),
    }
    with allocate(specs) as arena:
        arena.weights().publish({"w": np.zeros(1024)})
        command = [sys.executable, "-c", NEW_ACTOR, arena.name]
        gained = race.times({OURS: Turn(lambda: int(subprocess.check_output(command)))}, count=1)
        assert arena.replay().added == 2 * 2000 * 64
    race.record(Line.of("An actor's heap, beyond NumPy's", gained, unit="B"))


def test_step_tracker(run, race, one_core):
    with allocate(one_slot(1)) as arena:
        tracker = shmbuf.StepTracker(arena)

        def step():
            with tracker:
                pass

        def check(_):
            stats = tracker.stats()
            assert stats.steps == steps.made and stats.memory_bytes > 0

        steps = race.calls(OURS, step, 200_000 if run.full else 50_000, check)
        seconds = race.times({OURS: steps})[OURS]
    # The mean, so that the few steps that sample the process are counted.
    figures = {OURS: Figure.of(seconds.mean(), seconds)}
    race.record(Line("Step tracker: one step", figures, under=2e-6))
