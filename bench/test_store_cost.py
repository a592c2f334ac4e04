"""A buffer with a store beside one without: the time of an add and of a sample, and the memory."""

import contextlib
import shutil

import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.replays import Shmbuf
from bench.run import OURS, needs
from bench.timing import Turn, wait_for
from bench.workloads import CAPACITY, G1, POOL_ROWS, SMALL
from shmbuf.format import words

pytestmark = needs(shmbuf.allocate, "store")

PLAIN = "no store"
# The rows of an add and the adds in a turn, and the same for a sample.
CALLS = {SMALL: ((1, 4000), (256, 250)), G1: ((2048, 4), (8192, 3))}


def filled(stack, workload, capacity, options, **spec_options):
    buffer = Shmbuf(workload, capacity, workload.specs(capacity, **spec_options), **options)
    stack.callback(buffer.close)
    buffer.fill()
    return buffer


def at_the_disks_pace(buffer, turn):
    """The flusher works during the turns. One begins only while it is at most a turn behind."""

    def check():
        turn.check()
        wait_for(lambda: lane(0).written >= ends[-1], "the disk")
        ends.append(lane(0).end)
        buffer.replay._state().control.notify(words.FLUSH_SIGNAL)

    lane, ends = buffer.replay._storage().lane, [0]
    return Turn(turn.play, check)


@pytest.fixture(scope="module", params=CALLS, ids=lambda workload: workload.name)
def both(request, run, tmp_path_factory):
    workload, store = request.param, tmp_path_factory.mktemp("store")
    wanted = CAPACITY // (1 if run.full else 2 if workload is SMALL else 16)
    capacity = run.fit(workload.specs, wanted, copies=3, step=8 * POOL_ROWS)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, store)
        stored = filled(stack, workload, capacity, {"store": store}, min_capacity=capacity)
        yield {OURS: stored, PLAIN: filled(stack, workload, capacity, {})}


def record(run, race, both, plays, case, within):
    workload, capacity = both[OURS].workload, both[OURS].capacity
    times = race.times(plays, run.many_rounds)
    lane = both[OURS].replay._storage().lane(0)
    assert lane.cache_floor <= lane.oldest, "some rows were not in memory"
    size = {"size": workload.describe(capacity), "reduced": capacity < CAPACITY}
    race.record(Line.of(f"Store, {workload.name}: {case}", times, within=within, **size))


def test_store_sample(run, race, both):
    rows, calls = CALLS[both[OURS].workload][1]
    both[OURS].arena.checkpoint()  # so that the flusher rests
    plays = {name: turns.sampling(race, OURS, each, rows, calls) for name, each in both.items()}
    record(run, race, both, plays, f"sample {rows:,} with all rows in memory", 1.05)


def test_store_add(run, race, both):
    rows, calls = CALLS[both[OURS].workload][0]
    plays = {name: turns.adding(race, OURS, each, rows, calls) for name, each in both.items()}
    plays[OURS] = at_the_disks_pace(both[OURS], plays[OURS])
    record(run, race, both, plays, f"add {rows:,} while the disk keeps up", 1.1)


def test_memory_for_a_row_on_disk(run, tmp_path):
    """All of the buffer's memory counts, its small cache too."""
    capacity = run.scaled(CAPACITY // POOL_ROWS) * POOL_ROWS
    options = {"priority": shmbuf.Priority(), "max_bytes": "2MiB"}
    with contextlib.ExitStack() as stack:
        buffer = filled(stack, SMALL, capacity, {"store": tmp_path}, **options)
        SMALL.check(buffer.replay.sample(256), 256)
        each = buffer.arena.stats()["replay"].reserved_bytes / len(buffer.replay)
    size = {"size": SMALL.describe(capacity), "reduced": capacity < CAPACITY}
    case = "Store: memory for a row on disk, with priorities"
    run.lines.append(Line.of(case, {OURS: each}, unit="B", under=24, **size))
