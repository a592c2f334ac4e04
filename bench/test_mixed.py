"""A slot that is filled from two replay buffers, beside one filled from a single buffer."""

import contextlib

import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.replays import Shmbuf
from bench.run import OURS, allocate
from bench.workloads import CAPACITY, G1, POOL_ROWS, SMALL

PLAIN = "one source"
WITHIN = 1.15
# The rows of a minibatch, the minibatches of a slot, and the slots in a turn.
SLOTS = {G1: (8192, 8, 4), SMALL: (256, 32, 200)}


class Mixed(Shmbuf):
    """The same rows in all, so that both contenders go through as much memory."""

    def __init__(self, workload, specs):
        self.workload, self.arena = workload, allocate(specs)
        for key, spec in specs.items():
            for _ in range(getattr(spec, "capacity", 0) // POOL_ROWS):
                self.arena.replay(key).add(workload.pool)


@pytest.mark.parametrize("share", [0.5, 0.3])
@pytest.mark.parametrize("workload", SLOTS, ids=lambda workload: workload.name)
def test_mixed_fill(run, race, one_core, workload, share):
    size, updates, slots = SLOTS[workload]

    def specs(capacity, shares="replay"):
        keys = [shares] if isinstance(shares, str) else shares
        replays = dict.fromkeys(keys, workload.spec(capacity // len(keys)))
        return replays | {"batches": shmbuf.BatchSpec(shares, size, updates)}

    wanted = CAPACITY if run.full or workload is SMALL else CAPACITY // 4
    capacity = run.fit(specs, wanted, copies=2, step=2 * POOL_ROWS)
    with contextlib.ExitStack() as stack:
        fills = {}
        for name, shares in ((OURS, {"online": 1 - share, "demos": share}), (PLAIN, "replay")):
            stack.callback((buffer := Mixed(workload, specs(capacity, shares))).close)
            fills[name] = turns.Learner(buffer).turn(run.scaled(slots, least=4))
        times = race.times(fills)
    case = f"{workload.name}: fill {updates} x {size:,} rows, {share:.0%} from a second source"
    sized = {"size": workload.describe(capacity), "reduced": capacity < CAPACITY}
    race.record(Line.of(case, times, within=WITHIN, **sized))
