"""The share of a core that ``shmbuf measure`` takes while a job runs."""

import json
import subprocess
import sys

import pytest

from bench.lines import Line
from bench.run import OURS

MOST_OF_A_CORE = 0.02
# Forked workers that never stop mapping, copying and freeing memory, which keeps every kind of
# reading due. With no lifetime they run to the end, and otherwise each is replaced after that long.
JOB = """
import mmap, os, sys, time
import numpy as np, shmbuf
workers, lifetime, end = int(sys.argv[1]), float(sys.argv[2]), time.time() + float(sys.argv[3])
model = np.ones(128 << 20, np.uint8)
spec = shmbuf.ReplaySpec({"x": shmbuf.Field(4096, "uint8")}, 8192)

def start():
    if not os.fork():
        stop, size = min(end, time.time() + (lifetime or 1e9)), 1 << 20
        while time.time() < stop:
            size = size % (2 << 20) + 4096
            with mmap.mmap(-1, size) as scratch:
                scratch[::4096] = bytes(size // 4096)
                model[size] = 0
                time.sleep(0.02 * workers)
        os._exit(0)

with shmbuf.allocate(None, {"replay": spec}, reserve=0):
    for _ in range(workers):
        start()
    while workers:
        os.wait()
        workers -= 1
        if time.time() < end:
            start()
            workers += 1
"""
CASES = {"4 workers": (4, 0), "8 that last 0.1 s each": (8, 0.1), "200 workers": (200, 0)}


@pytest.mark.parametrize("case", CASES)
def test_measure(race, run, benchmark, case, bytecode):
    if not run.full and case != "200 workers":
        pytest.skip("only in the full set")
    measure = [sys.executable, "-m", "shmbuf", "measure", "--json", "--"]
    subprocess.check_output([*measure, "true"])  # for the bytecode: a burst goes by the start-up
    job = [sys.executable, "-c", JOB, *map(str, CASES[case]), "60" if run.full else "15"]
    report = json.loads(benchmark.pedantic(subprocess.check_output, [measure + job]))
    assert report["arena_bytes"] >= 32 << 20 and report["heap_bytes"] >= 128 << 20
    share, gap = report["cpu_seconds"] / report["seconds"], report["longest_gap_seconds"]
    race.record(
        Line.of(f"measure, {case}: share of a core", {OURS: share}, unit="%", under=MOST_OF_A_CORE),
        Line.of(f"measure, {case}: longest gap between samples", {OURS: gap}),
    )
