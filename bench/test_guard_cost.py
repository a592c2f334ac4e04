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
from bench.replays import Shmbuf, opened, sized
from bench.report import quantity
from bench.run import OURS, allocate
from bench.timing import Turn, time_calls_until, wait_for
from bench.workers import Worker
from bench.workloads import G1, g1_capacity, g1_specs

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
    ("wanted", "calls"), [(1 << 20, 300), (32 << 20, 12)], ids=["cached", "large"]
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
            with ring.write():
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


def pipeline(stack, buffer, seconds, paced):
    """An actor process adds steps of 2,048 rows while the learner takes slots."""
    rows, learner, added = G1.fresh_rows(G1.envs), turns.Learner(buffer), []
    actor = stack.enter_context(Worker(turns.writer, buffer, rows, None, 1))

    def one_add_and_one_slot():
        actor.tell(0)
        learner.take()
        added.append(len(actor.answer()[0]))

    def in_step():
        return None, time_calls_until(time.monotonic() + seconds, one_add_and_one_slot, burst=4)[2:]

    def flat_out():
        actor.tell(deadline := time.monotonic() + seconds)
        slots = time_calls_until(deadline, learner.take, burst=4)[2:]
        added.append(len(adds := actor.answer()[0]))
        return adds, slots

    def check():
        learner.check()
        wait_for(lambda: not buffer.arena.stats()["replay"].guard_lag, "the guard to catch up")
        G1.check_added(buffer, rows, sum(added) * G1.envs)

    return Turn(in_step if paced else flat_out, check)


@pytest.mark.parametrize("paced", [True, False], ids=["paced", "flat_out"])
def test_quarantine_cost(run, race, paced):
    wanted, kinds, seconds = g1_capacity(run), (Quarantined, Unguarded), 1.5 * run.turn_seconds
    with contextlib.ExitStack() as stack:
        buffers = stack.enter_context(
            opened(run, G1, wanted, (), ours=kinds, specs_for=g1_specs, full=False)
        )
        results = race.rounds({n: pipeline(stack, b, seconds, paced) for n, b in buffers.items()})
        guard = buffers[OURS].arena.stats().guard
        assert guard.alive and not guard.findings
        size = sized(buffers, wanted)

    def line(case, side, **target):
        # Means of whole turns: the guard takes a core in bursts, which a median would hide.
        figures = {}
        for name, rounds in results.items():
            calls = [sides[side] for sides in rounds]
            figures[name] = Figure.of([each.mean() for each in calls], np.hstack(calls))
        return Line(f"Quarantine, G1 {case}", figures, **target, **size)

    if paced:
        race.record(line("pipeline: one add and one slot", 1, within=1.1))
    else:
        race.record(line("flat out: an add", 0, cost=True), line("flat out: a slot", 1, cost=True))
