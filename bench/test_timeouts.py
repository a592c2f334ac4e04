"""A call returns within its timeout, and other threads run, whatever the buffer holds."""

import contextlib
import threading
import time

import numpy as np
import pytest

import shmbuf
from bench.lines import Line
from bench.run import OURS, allocate
from shmbuf import Episodes, Field, Priority, ReplaySpec

ROWS, ENVS, ADDED = 50_000_000, 1000, 1_000_000
TIMEOUT, MOST_LATE = 0.02, 0.2
FIELDS = {"x": Field(), "done": Field(dtype="bool")}
# What makes nearly all rows unsampleable, and the options of the spec and the arena.
CASES = {
    "invalid": ({}, False),
    "invalid, by priority": ({"priority": Priority()}, False),
    "NaN": ({}, True),
    "NaN, by priority": ({"priority": Priority()}, True),
    "in unfinished episodes": ({}, False),
}


@contextlib.contextmanager
def ticking():
    """Yields the gaps between the turns of a thread that wants one every millisecond."""
    gaps, stop = [], threading.Event()

    def tick():
        last = time.perf_counter()
        while not (gaps and stop.is_set()):
            stop.wait(0.001)
            gaps.append(time.perf_counter() - last)
            last += gaps[-1]

    (thread := threading.Thread(target=tick)).start()
    try:
        yield gaps
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("case", CASES)
def test_timeout(race, run, benchmark, case, tmp_path):
    options, guarded = CASES[case]
    episodes = Episodes(reward=None, terminated="done", truncated=None)

    def specs(rows):
        return {"r": ReplaySpec(FIELDS, rows, envs_per_writer=ENVS, episodes=episodes, **options)}

    rows = run.fit(specs, ROWS, copies=1, step=ADDED)
    good = np.arange(ADDED) == 7
    with allocate(specs(rows), guard=guarded and shmbuf.Guard(dump_dir=tmp_path)) as arena:
        replay, late = arena.replay(seed=0), []
        x = np.where(good | (not guarded), 0, np.nan).astype(np.float32)
        for _ in range(rows // ADDED):
            valid = good if case.startswith("invalid") else None
            replay.add({"x": x, "done": np.zeros(ADDED, bool)}, valid=valid)
        sample = replay.sample_episodes if case.endswith("episodes") else replay.sample

        def call():
            started = time.perf_counter()
            with contextlib.suppress(shmbuf.Timeout):
                sample(32, timeout=TIMEOUT)
            late.append(time.perf_counter() - started - TIMEOUT)

        with ticking() as gaps:
            benchmark.pedantic(call, rounds=20)
    shown = {"under": MOST_LATE, "size": f"{rows:,} rows", "reduced": rows < ROWS}
    race.record(
        Line.of(f"Rows {case}: most past a timeout", {OURS: max(*late, 0)}, **shown),
        Line.of(f"Rows {case}: another thread's longest wait", {OURS: max(gaps)}, **shown),
    )
