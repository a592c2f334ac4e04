"""A shared capacity beside private shares: the time of an add and of a sample, and the memory."""

import contextlib
import itertools
from functools import partial

import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.replays import Shmbuf
from bench.run import OURS
from bench.workloads import CAPACITY, G1, POOL_ROWS, SMALL

FIXED = "pooled=False"
WITHIN = 1.1
# The rows of an add and the adds in a turn, and the same for a sample.
CALLS = {SMALL: ((1, 4000), (256, 250)), G1: ((2048, 12), (8192, 3))}


def filled(stack, workload, capacity, writers, pooled):
    """The lanes take turns, so that their blocks are interleaved as they are in a run."""
    specs = workload.specs(capacity, writers=writers, pooled=pooled)
    stack.callback((buffer := Shmbuf(workload, capacity, specs)).close)
    handles = [buffer.arena.replay(lane=lane) for lane in range(writers)]
    count = max(workload.envs, 128)
    for turn in range(capacity // count):
        rows = {
            name: array[turn * count % POOL_ROWS :][:count] for name, array in workload.pool.items()
        }
        handles[turn % writers].add(rows)
    return buffer, handles


def adding(race, buffer, handles, count, calls):
    """The lanes add in turn, so that private shares go through as much memory as the pool does."""
    rows, before = buffer.workload.fresh_rows(count), buffer.replay.added
    adds = itertools.cycle([partial(handle.add, rows) for handle in handles])

    def check(_):
        assert buffer.replay.added == before + turn.made * count
        buffer.workload.check(buffer.replay.sample(256), 256)

    turn = race.calls(OURS, lambda: next(adds)(), calls, check)
    return turn


@pytest.mark.parametrize("writers", [1, 64])
@pytest.mark.parametrize("workload", CALLS, ids=lambda workload: workload.name)
def test_pool_speed(run, race, one_core, workload, writers):
    wanted = CAPACITY if run.full or workload is SMALL else CAPACITY // 4
    capacity = run.fit(workload.specs, wanted, copies=2, step=64 * POOL_ROWS)
    (added, adds), (sampled, samples) = CALLS[workload]
    with contextlib.ExitStack() as stack:
        both = {
            name: filled(stack, workload, capacity, writers, name == OURS) for name in (OURS, FIXED)
        }
        plays = {}
        for name, (buffer, _) in both.items():
            plays[f"sample {sampled:,}", name] = turns.sampling(
                race, OURS, buffer, sampled, samples
            )
        for name, (buffer, handles) in both.items():
            plays[f"add {added:,}", name] = adding(race, buffer, handles, added, adds)
        times = race.times(plays, run.many_rounds)
    size = {"size": workload.describe(capacity), "reduced": capacity < CAPACITY}
    for what in dict.fromkeys(what for what, _ in times):
        case = f"Pool, {workload.name}, {writers} writer{'s' * (writers > 1)}: {what}"
        figures = {name: times[what, name] for name in both}
        race.record(Line.of(case, figures, within=WITHIN, **size))


def test_pool_memory(run):
    def size(pooled):
        specs = SMALL.specs(2**30 // (4 * SMALL.width), writers=16, pooled=pooled)
        return shmbuf.plan(specs).segment_bytes

    more = {OURS: size(True) / size(False) - 1}
    run.lines.append(Line.of("Pool of 1 GiB, 16 writers: more memory", more, unit="%", under=0.03))
