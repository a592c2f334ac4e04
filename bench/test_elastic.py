"""An elastic buffer: how much it fills, what it costs, and how fast a job can grow beside it."""

import contextlib
import dataclasses
import json
import subprocess
import sys

import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.run import OURS, SMALL_PAGES
from bench.test_pool import CALLS, adding, filled
from bench.workloads import CAPACITY, POOL_ROWS, SMALL, Workload
from shmbuf.support.text import format_bytes

POOL = "a fixed pool"
WITHIN = 1.05
LIMIT = 2 << 30


@dataclasses.dataclass(frozen=True)
class Elastic(Workload):
    def specs(self, capacity, **options):
        return super().specs(capacity, min_capacity=POOL_ROWS, **options)


@pytest.mark.parametrize("workload", CALLS, ids=lambda workload: workload.name)
def test_elastic_speed(run, race, one_core, workload):
    wanted = CAPACITY if run.full or workload is SMALL else CAPACITY // 4
    capacity = run.fit(workload.specs, wanted, copies=2, step=64 * POOL_ROWS)
    (added, adds), (sampled, samples) = CALLS[workload]
    with contextlib.ExitStack() as stack:
        kinds = {OURS: Elastic(*dataclasses.astuple(workload)), POOL: workload}
        both = {name: filled(stack, kind, capacity, 1, True) for name, kind in kinds.items()}
        assert len(both[OURS][0].replay) > 0.98 * capacity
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
        figures = {name: times[what, name] for name in both}
        race.record(Line.of(f"Elastic, {workload.name}: {what}", figures, within=WITHIN, **size))


def job(*arguments):
    command = [sys.executable, "-m", "bench.elastic_job", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, start_new_session=True)
    return json.loads(done.stdout)


def test_elastic_under_a_limit(run, monkeypatch):
    if shmbuf.plan(SMALL.specs(LIMIT // (4 * SMALL.width))).verdict != "ok":
        pytest.skip("too little memory, or too small a /dev/shm")
    found = {OURS: job("limited", LIMIT, int(run.full))}
    if run.full:
        monkeypatch.setenv("SHMBUF_HUGE_PAGES", "0")
        found[SMALL_PAGES] = job("limited", LIMIT, 1)
    for key, case, target in (
        ("filled", "share of it that rows fill", {"unit": "%", "over": 0.63}),
        ("idle", "the idle monitor's share of a core", {"unit": "%", "under": 0.005}),
        ("growth", "fastest growth that stays under it", {"unit": "B/s", "over": 500e6}),
    ):
        figures = {name: each[key] for name, each in found.items()}
        run.lines.append(Line.of(f"Elastic, limit of 2 GiB: {case}", figures, **target))


@pytest.mark.parametrize("limit", [512 << 20, LIMIT], ids=format_bytes)
def test_elastic_burst(run, monkeypatch, limit):
    """Promise 10. Each trial has a new arena, with a buffer that has just filled up."""
    if shmbuf.plan(SMALL.specs(limit // (4 * SMALL.width))).verdict != "ok":
        pytest.skip("too little memory, or too small a /dev/shm")
    trials = 20 if run.full else 2
    found = {OURS: job("burst", limit, trials)}
    monkeypatch.setenv("SHMBUF_HUGE_PAGES", "0")
    found[SMALL_PAGES] = job("burst", limit, trials)
    for pages, each in found.items():  # a line's target holds only for its first figure
        case = f"highest use in {trials} bursts of 30%" + ", small pages" * (pages != OURS)
        name = f"Elastic, limit of {format_bytes(limit)}: {case}"
        run.lines.append(Line.of(name, {OURS: max(each["peaks"])}, unit="%", under=1.0))


def test_elastic_billion(run):
    found = job("billion")
    for key, case, target in (
        ("cost", "memory before use", {"unit": "B", "under": 16 << 20}),
        ("idle", "the idle monitor's share of a core", {"unit": "%", "under": 0.005}),
    ):
        run.lines.append(Line.of(f"Elastic, a billion rows: {case}", {OURS: found[key]}, **target))
