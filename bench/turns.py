"""The turns that several benchmarks play on a replay buffer."""

import itertools
import time
from functools import partial

import numpy as np

from bench.timing import Turn, time_calls, time_calls_until, wait_for
from bench.workloads import POOL_ROWS, origins


def adding(race, name, buffer, rows_per_call, calls, single=False):
    rows = buffer.workload.fresh_rows(rows_per_call)

    def check(_):
        buffer.workload.check_added(buffer, rows, turn.made * rows_per_call)

    turn = race.calls(name, (buffer.one_adder if single else buffer.adder)(rows), calls, check)
    return turn


def check_sample(buffer, count, sampled):
    batch = buffer.fields(sampled)
    buffer.workload.check(batch, count)
    assert len(np.unique(origins(batch))) > min(count, POOL_ROWS) / 4, (
        "the sample repeats a few rows"
    )


def sampling(race, name, buffer, count, calls, sampler=None):
    call = (sampler or buffer.sampler)(count)
    return race.calls(name, call, calls, partial(check_sample, buffer, count))


def copying(race, name, memory, nbytes, calls):
    """Contiguous copies into one block from successive stretches of a larger ``memory``."""
    block = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    stretches = itertools.cycle(memory[: len(memory) // nbytes * nbytes].reshape(-1, nbytes))

    def copy():
        stretch = next(stretches)
        np.copyto(block, stretch)
        return stretch

    def check(stretch):
        assert np.array_equal(stretch, block)

    return race.calls(name, copy, calls, check)


class Learner:
    """Takes the steps of a double buffer, and checks the last of each turn."""

    def __init__(self, buffer):
        self._buffer, self._step = buffer, None
        self._batches = buffer.arena.batches(timeout=120)
        self.rows = self._batches.spec.batch_size * self._batches.spec.updates_per_step

    def take(self):
        self._step = next(self._batches)

    def check(self):
        """Also waits for the packer, whose work must not run into the next contender's turn."""
        check_sample(self._buffer, self.rows, self._step.whole)
        wait_for(lambda: self._buffer.arena.stats()["batches"].held, "the packer")

    def turn(self, steps, take=None):
        """A learner that does nothing waits one fill a step, once the slot in hand is used up."""
        return Turn(lambda: time_calls(take or self.take, steps + 2)[0][2:], self.check)


def writer(buffer, rows, fill_rows=None, burst=128):
    """A worker that fills its share of the buffer, and then adds ``rows`` until each deadline.

    It answers with the seconds of each call, and the processor time of them all.
    """
    with buffer.joined() as buffer:
        buffer.fill(fill_rows)
        add = buffer.adder(rows)

        def write(deadline):
            started = time.process_time()
            return time_calls_until(deadline, add, burst=burst), time.process_time() - started

        yield write
