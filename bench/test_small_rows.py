"""Small rows in one process, where the cost of a call is all that counts."""

from functools import partial

import pytest

from bench import turns
from bench.lines import Line
from bench.replays import PEERS, NumPyJoined, NumPyShared, opened, sized
from bench.run import LIMIT, OURS
from bench.workloads import CAPACITY, SMALL

pytestmark = pytest.mark.usefixtures("one_core")

BATCH, NUMPY = 256, (NumPyShared.name,)
PLAIN, INTO_ARRAYS = "a plain sample", "shmbuf, out="


@pytest.fixture(scope="module")
def buffers(run):
    with opened(run, SMALL, CAPACITY, (*PEERS, NumPyJoined)) as buffers:
        yield buffers


# First, since the adds fill the buffers with copies of one row.
def test_small_sample(run, race, buffers):
    ours, size = buffers[OURS], sized(buffers, CAPACITY)
    samples = {
        name: turns.sampling(race, name, buffer, BATCH, 400)
        for name, buffer in buffers.items()
        if name != NumPyJoined.name  # which samples as the other NumPy does
    }

    def into_arrays(count):
        return partial(ours.replay.sample, count, out=ours.replay.sample(count))

    samples[INTO_ARRAYS] = turns.sampling(race, OURS, ours, BATCH, 400, into_arrays)
    times = race.times(samples, run.many_rounds)
    with_out = {OURS: times.pop(INTO_ARRAYS), PLAIN: times[OURS]}
    with_out |= {name: times[name] for name in times.keys() & {LIMIT}}
    race.record(
        Line.of("small: sample 256 rows", times, faster=2, held_to=NUMPY, charted=True, **size),
        Line.of("small: sample 256 rows with out=", with_out, within=1.1, **size),
    )
    if LIMIT in times:
        case, both = (
            "small: that sample against the bare loop",
            {n: times[n] for n in (OURS, LIMIT)},
        )
        race.record(Line.of(case, both, against=LIMIT, within=1.1, **size))


@pytest.mark.parametrize("single", [False, True], ids=["add", "add_one"])
def test_small_adding(run, race, buffers, single):
    times = race.times(
        {n: turns.adding(race, n, b, 1, 2000, single) for n, b in buffers.items()}, run.many_rounds
    )
    case, size = "small: add_one" if single else "small: add 1 row", sized(buffers, CAPACITY)
    race.record(Line.of(case, times, faster=8, held_to=NUMPY, charted=not single, **size))
