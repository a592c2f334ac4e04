"""A humanoid's rows by the thousand, where the memory's speed is the limit."""

import time
from functools import partial

import numpy as np
import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.replays import LIBRARIES, PEERS, Cpprb, CpprbShared, Shmbuf, opened, sized
from bench.run import LIMIT, MEMCPY, OURS, SMALL_PAGES, needs
from bench.timing import Turn, spin
from bench.workloads import G1, g1_capacity, g1_specs

ROW_BYTES = 4 * G1.width
BARE_ALONE = "bare C loop, one thread"
HEADLINE = {"held_to": (Cpprb.name,), "near_limit": 1.1, "charted": True}


@pytest.fixture(scope="module")
def buffers(run):
    # With rows this large, cpprb's two buffers are as fast as each other.
    peers = [peer for peer in PEERS if peer is not CpprbShared]
    with opened(run, G1, g1_capacity(run), peers, specs_for=g1_specs) as buffers:
        yield buffers


@pytest.fixture(scope="module")
def memory(buffers):
    """What memcpy copies from and to: up to 512 MiB, which no cache holds."""
    words = min(buffers[OURS].capacity * ROW_BYTES, 512 << 20) // 8
    return np.arange(words, dtype=np.int64).view(np.uint8)


def test_g1_add(run, race, buffers, one_core):
    adds = {
        name: turns.adding(race, name, buffer, G1.envs, 100) for name, buffer in buffers.items()
    }
    size = sized(buffers, g1_capacity(run))
    race.record(Line.of("G1: add 2,048 rows", race.times(adds), faster=2, **HEADLINE, **size))


def test_g1_sample(run, race, buffers, one_core):
    count = min(8192, buffers[OURS].capacity)
    samples = {n: turns.sampling(race, n, buffer, count, 16) for n, buffer in buffers.items()}
    case, size = f"G1: sample {count:,} rows", sized(buffers, g1_capacity(run))
    race.record(Line.of(case, race.times(samples), faster=3, **HEADLINE, **size))


@needs(shmbuf.Replay.sample, "threads")
def test_g1_sample_with_threads(run, race, buffers):
    ours, count = buffers[OURS], min(8192, buffers[OURS].capacity)
    ways = {
        OURS: (ours, lambda count: partial(ours.replay.sample, count, threads=2)),
        "one thread": (ours, ours.sampler),
    }
    if bare := buffers.get(LIMIT):
        ways[LIMIT] = bare, partial(bare.sampler, threads=2)
        ways[BARE_ALONE] = bare, bare.sampler
    times = race.times(
        {n: turns.sampling(race, OURS, b, count, 12, s) for n, (b, s) in ways.items()}
    )
    case, size = f"G1: sample {count:,} rows with threads=2", sized(buffers, g1_capacity(run))
    race.record(Line.of(case, times, against="one thread", faster=1.7, **size))


def test_g1_fill_slot(run, race, buffers, memory, one_core):
    count, fills = turns.Learner(buffers[OURS]).rows, {}
    for name, buffer in buffers.items():
        if isinstance(buffer, Shmbuf):
            fills[name] = turns.Learner(buffer).turn(run.scaled(4, least=4))
        else:
            fills[name] = turns.sampling(race, name, buffer, count, 4, buffer.slot_filler)
    fills[MEMCPY] = turns.copying(race, MEMCPY, memory, count * ROW_BYTES, 4)
    times, size = race.times(fills, run.few_rounds), sized(buffers, g1_capacity(run))
    case = f"G1: fill a slot of {count:,} rows"
    with_limit = {name: times[name] for name in (OURS, SMALL_PAGES, MEMCPY)}
    race.record(
        Line.of(case, times, faster=4, held_to=LIBRARIES, charted=True, **size),
        Line.of("G1: that fill against memcpy", with_limit, against=MEMCPY, within=1.3, **size),
    )


@pytest.mark.parametrize(
    ("work", "what"),
    [(time.sleep, "waits for a device"), (spin, "holds the GIL")],
    ids=["device", "python"],
)
def test_learner_wait(run, race, buffers, work, what):
    learner = turns.Learner(buffers[OURS])
    step_seconds = 2 * np.median(learner.turn(6).play())

    def learn():
        waits, started = [], time.perf_counter()
        for _ in range(run.scaled(10 if run.full else 4, least=3)):
            asked = time.perf_counter()
            learner.take()
            waits.append(time.perf_counter() - asked)
            work(step_seconds)
        return sum(waits) / (time.perf_counter() - started)

    shares = race.times({OURS: Turn(learn, learner.check)})
    case = f"Learner's wait, if its step {what} for two fills"
    race.record(Line.of(case, shares, unit="%", under=0.01, **sized(buffers, g1_capacity(run))))
