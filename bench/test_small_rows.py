"""Small rows in one process, where the cost of a call is all that counts."""

import pytest

from bench import turns
from bench.lines import Line
from bench.replays import PEERS, opened, sized
from bench.workloads import CAPACITY, SMALL

pytestmark = pytest.mark.usefixtures("one_core")


@pytest.fixture(scope="module")
def buffers(run):
    with opened(run, SMALL, CAPACITY, PEERS) as buffers:
        yield buffers


# First, since the adds fill the buffers with copies of one row.
def test_small_sample(race, buffers):
    times = race.times({n: turns.sampling(race, n, b, 256, 3000) for n, b in buffers.items()})
    size = sized(buffers, CAPACITY)
    race.record(Line.of("small: sample 256 rows", times, faster=5, charted=True, **size))


@pytest.mark.parametrize("single", [False, True], ids=["add", "add_one"])
def test_small_adding(race, buffers, single):
    times = race.times({n: turns.adding(race, n, b, 1, 30_000, single) for n, b in buffers.items()})
    case = "small: add_one" if single else "small: add 1 row"
    race.record(Line.of(case, times, faster=15, charted=not single, **sized(buffers, CAPACITY)))
