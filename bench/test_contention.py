"""A writer process and a reader process on one buffer, each on its own core and flat out."""

import contextlib
from functools import partial

import numpy as np

from bench import turns
from bench.lines import Figure, Line
from bench.replays import LIBRARIES, SHARED_PEERS, Shmbuf, opened, sized
from bench.timing import Turn, time_calls_until
from bench.workers import Worker, together
from bench.workloads import CAPACITY, POOL_ROWS, SMALL

BATCH = 256


def reader(buffer):
    # A peer may hand out the row that is being written. Only shmbuf promises not to.
    torn = 0 if isinstance(buffer, Shmbuf) else 8
    with buffer.joined() as buffer:
        touch_pages = buffer.sampler(POOL_ROWS)
        for _ in range(buffer.capacity // POOL_ROWS // 4):
            touch_pages()
        yield partial(
            time_calls_until,
            call=buffer.sampler(BATCH),
            check=lambda sampled: SMALL.check(buffer.fields(sampled), BATCH, torn=torn),
        )


def contest(stack, buffer, seconds):
    rows, added = SMALL.fresh_rows(1), []
    writer = stack.enter_context(Worker(turns.writer, buffer, rows, core=0))
    workers = [writer, stack.enter_context(Worker(reader, buffer, core=1))]

    def play():
        (adds, _), samples = together(workers, seconds)
        added.append(len(adds))
        return adds, samples

    return Turn(play, lambda: SMALL.check_added(buffer, rows, sum(added)))


def test_one_writer_and_one_reader(run, race):
    with contextlib.ExitStack() as stack:
        buffers = stack.enter_context(opened(run, SMALL, CAPACITY, SHARED_PEERS, full=False))
        results = race.rounds({n: contest(stack, b, run.turn_seconds) for n, b in buffers.items()})
        size = sized(buffers, CAPACITY)
    for side, (what, target) in enumerate([("adds", 15), ("batches", 3)]):
        figures = {}
        for name, rounds in results.items():
            calls = [sides[side] for sides in rounds]
            figures[name] = Figure.of([1 / each.mean() for each in calls], np.hstack(calls))
        case = f"small, a writer and a reader: {what}"
        options = {"faster": target, "held_to": LIBRARIES, "charted": True}
        race.record(Line(case, figures, unit="/s", **options, **size))
