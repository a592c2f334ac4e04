"""An anonymous arena against one in the file."""

import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.replays import Shmbuf, opened, sized
from bench.run import OURS
from bench.workloads import CAPACITY, G1, SMALL

pytestmark = [
    pytest.mark.usefixtures("one_core"),
    pytest.mark.skipif(not hasattr(shmbuf.Arena, "backing"), reason="this release has one backing"),
]


class Anonymous(Shmbuf):
    def __init__(self, *arguments):
        super().__init__(*arguments, backing="anonymous")


class InTheFile(Shmbuf):
    name = "in the file"

    def __init__(self, *arguments):
        super().__init__(*arguments, backing="shm")


@pytest.mark.parametrize(
    ("workload", "capacity", "batch", "samples", "adds"),
    [(SMALL, CAPACITY, 256, 500, 5000), (G1, CAPACITY // 4, 8192, 4, 20)],
    ids=["small", "G1"],
)
def test_anonymous_backing(run, race, workload, capacity, batch, samples, adds):
    with opened(run, workload, capacity, (), ours=(Anonymous, InTheFile)) as buffers:
        batch = min(batch, buffers[OURS].capacity)
        # All samples come first, since the adds fill the buffers with copies of one step.
        sampling = {n: turns.sampling(race, n, b, batch, samples) for n, b in buffers.items()}
        sampled = {name: [] for name in buffers}
        for _ in range(3 * run.rounds):
            for name, turn in sampling.items():
                sampled[name] += list(turn.play())
                turn.check()
        adding = {n: turns.adding(race, n, b, workload.envs, adds) for n, b in buffers.items()}
        added = race.times(adding, count=3 * run.rounds)
        options = {"within": 1.05, **sized(buffers, capacity)}
    case = f"Anonymous, {workload.name}:"
    race.record(
        Line.of(f"{case} sample {batch:,} rows", sampled, **options),
        Line.of(f"{case} add {workload.envs:,} row{'s' * (workload.envs > 1)}", added, **options),
    )
