"""A buffer with a store beside one without: the time of an add and of a sample, and the memory."""

import contextlib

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


@pytest.mark.parametrize("workload", CALLS, ids=lambda workload: workload.name)
def test_store_speed(run, race, tmp_path, workload):
    wanted = CAPACITY // (1 if run.full else 2 if workload is SMALL else 16)
    capacity = run.fit(workload.specs, wanted, copies=3, step=8 * POOL_ROWS)
    (added, adds), (sampled, samples) = CALLS[workload]
    with contextlib.ExitStack() as stack:
        both = {
            OURS: filled(stack, workload, capacity, {"store": tmp_path}, min_capacity=capacity),
            PLAIN: filled(stack, workload, capacity, {}),
        }
        # The samples race first. Among the adds, one of the two would follow the flusher's turn
        # more often than the other.
        both[OURS].arena.checkpoint()
        plays = {n: turns.sampling(race, OURS, b, sampled, samples) for n, b in both.items()}
        times = {"sample": race.times(plays, run.many_rounds)}
        plays = {n: turns.adding(race, OURS, b, added, adds) for n, b in both.items()}
        plays[OURS] = at_the_disks_pace(both[OURS], plays[OURS])
        times["add"] = race.times(plays, run.many_rounds)
        lane = both[OURS].replay._storage().lane(0)
        assert lane.cache_floor <= lane.oldest, "some rows were not in memory"
    size = {"size": workload.describe(capacity), "reduced": capacity < CAPACITY}
    cases = {
        "add": (f"add {added:,} while the disk keeps up", 1.1),
        "sample": (f"sample {sampled:,} with all rows in memory", 1.05),
    }
    for what, (case, within) in cases.items():
        race.record(Line.of(f"Store, {workload.name}: {case}", times[what], within=within, **size))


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
