"""The speed of the scan for bad values, and what quarantine costs a pipeline."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest

import shmbuf
from bench import turns
from bench.lines import Figure, Line
from bench.replays import Bare, Shmbuf, opened, sized
from bench.report import quantity
from bench.run import LIMIT, OURS, allocate
from bench.timing import Turn, time_calls_until, wait_for
from bench.workers import Worker
from bench.workloads import CAPACITY, G1, SMALL, g1_capacity, g1_specs

UNGUARDED = "no guard"


def scanned_specs(count):
    return {"ring": shmbuf.RingSpec({"values": shmbuf.Field(count)}, slots=1)}


@contextlib.contextmanager
def guard_stopped(arena):
    """Readers scan what the guard has not, so this puts the scan inside a public call."""
    wait_for(lambda: any(peer.guard for peer in arena.peers()), "the guard")
    (pid,) = (peer.pid for peer in arena.peers() if peer.guard)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("wanted", "calls"), [(1 << 20, 150), (32 << 20, 6)], ids=["cached", "large"]
)
def test_guard_scan(run, race, one_core, tmp_path, wanted, calls):
    count = run.fit(scanned_specs, wanted, copies=3, step=1024)
    values = np.random.default_rng(0).standard_normal(count, np.float32)
    finite = np.ones(count, bool)
    guard = shmbuf.Guard(dump_dir=tmp_path)
    with allocate(scanned_specs(count), guard=guard) as arena, guard_stopped(arena):
        ring = arena.ring()
        with ring.write() as slot:
            slot["values"] = values
            slot.discard()

        def hand_over():
            with ring.write(clear=False):
                pass
            with ring.read(timeout=60) as slot:
                return slot["values"][-1] == values[-1]

        def isfinite():
            return np.isfinite(values, out=finite).all()

        def check(clean):
            assert clean

        scans = {OURS: hand_over, "np.isfinite": isfinite}
        times = race.times({n: race.calls(n, scan, calls, check) for n, scan in scans.items()})

        # The timed call does scan, and to the very end: it keeps back a slot that ends in a NaN.
        with ring.write() as slot:
            slot["values"][-1] = np.nan
        with pytest.raises(shmbuf.Timeout):
            ring.read(timeout=0.05)
        assert arena.stats()["ring"].quarantined == 1
    case = f"Guard: scan {quantity(4 * count, 'B')} of float32"
    race.record(Line.of(case, times, faster=1.5, reduced=count < wanted))


class Quarantined(Shmbuf):
    def __init__(self, *arguments):
        super().__init__(*arguments, guard=shmbuf.Guard(mode="quarantine"))


class Unguarded(Shmbuf):
    name = UNGUARDED


class Pipeline:
    """An actor process adds steps of 2,048 rows while the learner takes slots."""

    def __init__(self, stack, buffer, seconds):
        self._buffer, self._seconds, self._added = buffer, seconds, 0
        self._rows, self._learner = G1.fresh_rows(G1.envs), turns.Learner(buffer)
        self._actor = stack.enter_context(Worker(turns.writer, buffer, self._rows, None, 1))

    def _adds(self):
        self._added += len(adds := self._actor.answer()[0])
        return adds

    def _one_add_and_one_slot(self):
        self._actor.tell(0)
        self._learner.take()
        self._adds()

    def in_step(self):
        deadline = time.monotonic() + self._seconds
        return None, time_calls_until(deadline, self._one_add_and_one_slot, burst=4)[2:]

    def flat_out(self):
        self._actor.tell(deadline := time.monotonic() + self._seconds)
        slots = time_calls_until(deadline, self._learner.take, burst=4)[2:]
        return self._adds(), slots

    def check(self):
        self._learner.check()
        wait_for_the_guard(self._buffer)
        G1.check_added(self._buffer, self._rows, self._added * G1.envs)


def wait_for_the_guard(buffer):
    wait_for(lambda: not buffer.arena.stats()["replay"].guard_lag, "the guard to catch up")
    if isinstance(buffer, Quarantined):
        guard = buffer.arena.stats().guard
        assert guard.alive and not guard.findings


@pytest.fixture(scope="module")
def pipelines(run):
    wanted, kinds = g1_capacity(run), (Quarantined, Unguarded)
    with contextlib.ExitStack() as stack:
        buffers = stack.enter_context(
            opened(run, G1, wanted, [Bare], ours=kinds, specs_for=g1_specs, full=False)
        )
        both = {k.name: Pipeline(stack, buffers[k.name], 1.5 * run.turn_seconds) for k in kinds}
        yield both, buffers.get(LIMIT), sized(buffers, wanted)


def of_whole_turns(calls):
    """Their means: the guard takes a core in bursts, which a median would hide."""
    return Figure.of([each.mean() for each in calls], np.hstack(calls))


def side(results, index):
    return {n: of_whole_turns([sides[index] for sides in each]) for n, each in results.items()}


def test_quarantine_in_step(race, pipelines):
    both, _, size = pipelines
    results = race.rounds({name: Turn(each.in_step, each.check) for name, each in both.items()})
    case = "Quarantine, G1 pipeline: one add and one slot"
    race.record(Line(case, side(results, 1), within=1.1, **size))


def test_quarantine_flat_out(race, pipelines):
    both, bare, size = pipelines
    plays = {name: Turn(each.flat_out, each.check) for name, each in both.items()}
    if bare:
        bare.fill()
        plays[LIMIT] = turns.adding(race, LIMIT, bare, G1.envs, 100)
    results = race.rounds(plays)
    limit = {LIMIT: of_whole_turns(results.pop(LIMIT))} if bare else {}
    race.record(
        Line("Quarantine, G1 flat out: an add", side(results, 0) | limit, within=1.3, **size),
        Line("Quarantine, G1 flat out: a slot", side(results, 1), cost=True, **size),
    )


def test_quarantine_of_small_adds(run, race):
    """The guard has a core of its own here, so it can cost the writer only cache lines."""

    def adding(buffer):
        turn = turns.adding(race, OURS, buffer, 1, 100_000)
        return Turn(turn.play, lambda: (wait_for_the_guard(buffer), turn.check()))

    with opened(run, SMALL, CAPACITY, (), ours=(Quarantined, Unguarded)) as buffers:
        results = race.rounds({name: adding(buffer) for name, buffer in buffers.items()})
        size = sized(buffers, CAPACITY)
    figures = {name: of_whole_turns(calls) for name, calls in results.items()}
    race.record(Line("Quarantine, small flat out: an add", figures, within=1.3, **size))
