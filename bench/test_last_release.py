"""What the safe defaults cost: this checkout beside the last release, in turns on one core."""

import json
import multiprocessing
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from bench import commits
from bench.lines import Line
from bench.run import OURS
from bench.timing import Turn
from bench.workers import Worker

SIZES = {"small": 2000, "G1": 32, "frames": 400}  # and the calls in a turn
# The text, the function in `release_cases` and its arguments, the calls in a turn, and the target.
CASES = [
    *((f"{s}: add, no episodes", "adding", (s, False), n, 1.05) for s, n in SIZES.items()),
    *((f"{s}: sample, no episodes", "sampling", (s, 1), n // 5, 1.05) for s, n in SIZES.items()),
    *((f"{s}: add, with episodes", "adding", (s, True), n, 1.25) for s, n in SIZES.items()),
    *((f"{s}: 3-step sample", "sampling", (s, 3), n // 5, 1.3) for s, n in SIZES.items()),
    ("small, 64 writers: add", "adding", ("small", False, 64), 2000, 1.15),
    ("small, 64 writers: sample", "sampling", ("small", 1, 64), 400, 1.15),
    *((f"{s}: restore", "restoring", (s, 1), 1, 1.5) for s in SIZES),
    ("small, 64 writers: restore", "restoring", ("small", 64), 1, 1.5),
    ("small: a loop over 8 steps of batches", "looping_over_batches", ("small",), 8, 1.05),
    ("G1: a loop over 8 steps of batches", "looping_over_batches", ("G1",), 1, 1.05),
    ("A ring loop over 8 slots of 12 KiB", "looping_over_a_ring", (1,), 100, 1.1),
    ("A ring loop over 8 slots of 12 MiB", "looping_over_a_ring", (1024,), 2, 1.1),
    ("read_into of 200 MiB", "reading_weights", (200,), 1, 0.7),
]


@pytest.mark.parametrize(
    ("text", "name", "arguments", "calls", "target"), CASES, ids=[case[0] for case in CASES]
)
def test_beside_the_last_release(run, race, text, name, arguments, calls, target):
    if run.alone:
        pytest.skip("--alone")
    core = None if name == "looping_over_batches" else 0  # its packer has a core of its own
    start = partial(Worker, commits.player, core=core, context=multiprocessing.get_context("spawn"))
    with (
        start(commits.ROOT, name, arguments) as ours,
        start(commits.build(), name, arguments) as theirs,
    ):
        players = {OURS: ours, commits.LAST_RELEASE: theirs}
        turns = {who: Turn(partial(player.ask, calls)) for who, player in players.items()}
        times = race.times(turns, run.rounds if name == "restoring" else run.many_rounds)
        heaps = {who: player.ask(0) for who, player in players.items()}
    race.record(Line.of(f"{text}, beside the last release", times, within=target))
    if name == "reading_weights":
        race.record(Line.of(f"{text}: heap", heaps, unit="B", under=8 << 20, cost=True))


# The second time includes what is loaded only once a replay buffer is used.
IMPORTING = """
import os, time
import numpy
started = time.perf_counter()
import shmbuf
imported = time.perf_counter()
shmbuf.Replay
print([imported - started, time.perf_counter() - started])
assert os.path.samefile(os.path.dirname(shmbuf.__file__), "shmbuf")
"""


def test_import_beside_the_last_release(run, race, bytecode):
    if run.alone:
        pytest.skip("--alone")

    def play(folder):
        return json.loads(subprocess.check_output([sys.executable, "-c", IMPORTING], cwd=folder))

    folders = {OURS: commits.ROOT, commits.LAST_RELEASE: commits.build()}
    results = race.rounds({who: Turn(partial(play, folder)) for who, folder in folders.items()})
    alone, with_replay = ({who: np.array(r)[:, i] for who, r in results.items()} for i in (0, 1))
    race.record(
        Line.of("import shmbuf, beside the last release", alone, within=0.7),
        Line.of("That import and the replay buffer's code", with_replay, cost=True),
    )
