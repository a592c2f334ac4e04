"""More rows, more writers and more calls must cost next to nothing more."""

import contextlib
import multiprocessing
from functools import partial

import psutil
import pytest

import shmbuf
from bench import turns
from bench.lines import Line
from bench.replays import Shmbuf
from bench.run import OURS, allocate
from bench.timing import Turn
from bench.workers import Worker, together
from bench.workloads import CAPACITY, POOL_ROWS, SMALL

NEARLY_FLAT = 1.5
NO_GROWTH = 1 << 20
TENTH = "a tenth the capacity"
BATCH = 256


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def sampling_peer(name):
    """A new interpreter's private memory, once it has attached and sampled all over the buffer."""
    with shmbuf.attach(name) as arena:

        def sample(calls):
            replay = arena.replay()
            for _ in range(calls):
                batch = replay.sample(BATCH)
            SMALL.check(batch, BATCH)
            return private_bytes()

        yield sample


def spawned(job, *arguments):
    """A fork's inherited heap has room that would hide growth."""
    return Worker(job, *arguments, context=multiprocessing.get_context("spawn"))


class TestCapacity:
    @pytest.fixture(scope="class")
    @staticmethod
    def buffers(run):
        capacity = run.fit(lambda n: SMALL.specs(11 * n), CAPACITY, copies=1, step=POOL_ROWS)
        with contextlib.ExitStack() as stack:
            buffers = {}
            for name, rows in ((OURS, 10 * capacity), (TENTH, capacity)):
                buffers[name] = stack.enter_context(contextlib.closing(Shmbuf(SMALL, rows)))
                buffers[name].fill()
            yield buffers

    def line(self, what, figures, buffers, **target):
        capacity = buffers[OURS].capacity
        size = {"size": SMALL.describe(capacity), "reduced": capacity < 10 * CAPACITY}
        return Line.of(f"Ten times the capacity: {what}", figures, **target, **size)

    def test_growth_of_sample(self, race, buffers, one_core):
        times = race.times({n: turns.sampling(race, n, b, BATCH, 1500) for n, b in buffers.items()})
        race.record(self.line("sample 256 rows", times, buffers, within=NEARLY_FLAT))

    def test_growth_of_add(self, race, buffers, one_core):
        times = race.times({n: turns.adding(race, n, b, 1, 15_000) for n, b in buffers.items()})
        race.record(self.line("add 1 row", times, buffers, within=NEARLY_FLAT))

    def test_growth_of_private_memory(self, run, race, buffers):
        with contextlib.ExitStack() as stack:
            peers = {
                name: stack.enter_context(spawned(sampling_peer, buffer.arena.name))
                for name, buffer in buffers.items()
            }
            calls = run.scaled(1000)
            held = race.times({n: Turn(partial(peer.ask, calls)) for n, peer in peers.items()}, 1)
        more = {OURS: held[OURS][-1] - held[TENTH][-1]}
        race.record(self.line("more private memory", more, buffers, unit="B", under=NO_GROWTH))


def writing(stack, buffer, writers, seconds):
    """Processor time for each row, since writers outnumber the cores and wait for one."""
    rows, share = SMALL.fresh_rows(1), buffer.capacity // writers
    workers = [
        stack.enter_context(Worker(turns.writer, buffer, rows, share)) for _ in range(writers)
    ]
    added = [0] * writers

    def play():
        answers = together(workers, seconds)
        for number, (calls, _) in enumerate(answers):
            added[number] += len(calls)
        return sum(spent for _, spent in answers) / sum(len(calls) for calls, _ in answers)

    def check():
        assert buffer.replay.added == buffer.capacity + sum(added)
        SMALL.check_added(buffer, rows, sum(added), spare=0.01 * (writers > 1))

    return Turn(play, check)


def test_growth_with_writers(run, race):
    counts = (1, 4, 16)
    capacity = run.fit(partial(SMALL.specs, writers=16), CAPACITY, copies=3, step=16 * POOL_ROWS)
    with contextlib.ExitStack() as stack:
        plays = {}
        for writers in counts:
            buffer = Shmbuf(SMALL, capacity, SMALL.specs(capacity, writers=writers))
            stack.callback(buffer.close)
            plays["add 1 row", writers] = writing(stack, buffer, writers, run.turn_seconds)
            check = partial(SMALL.check, count=BATCH)
            plays["sample 256 rows", writers] = race.calls(OURS, buffer.sampler(BATCH), 1000, check)
        times = race.times(plays)
    size = {"size": SMALL.describe(capacity), "reduced": capacity < CAPACITY}
    for what, writers in sorted(times):
        if writers > 1:
            figures = {OURS: times[what, writers], "1 writer": times[what, 1]}
            race.record(Line.of(f"{writers} writers: {what}", figures, within=NEARLY_FLAT, **size))


def busy_peer(name):
    """Makes every kind of call that a training loop repeats."""
    with shmbuf.attach(name) as arena:
        replay, ring, weights = arena.replay(), arena.ring(), arena.weights()
        batches = arena.batches(timeout=60)
        replay.add(SMALL.pool)
        rows = SMALL.fresh_rows(4)
        row, policy = {n: a[0] for n, a in rows.items()}, {"obs": rows["obs"]}
        received = {"obs": rows["obs"] * 0}

        def loop(passes):
            for _ in range(passes):
                replay.add(rows)
                replay.add_one(row)
                batch, step = replay.sample(32), next(batches)
                replay.update_priorities(batch.ids, batch["rewards"])
                with ring.write() as slot:
                    slot["obs"] = rows["obs"]
                with ring.read() as slot:
                    assert slot["obs"][-1, -1] == rows["obs"][-1, -1]
                weights.publish(policy)
                weights.read_into(received)
            SMALL.check(batch, 32)
            SMALL.check(step[0], 32)
            assert (received["obs"] == rows["obs"]).all()
            return private_bytes()

        yield loop


def test_growth_with_calls(run, race):
    fields = {"obs": shmbuf.Field((4, SMALL.obs))}
    specs = SMALL.specs(POOL_ROWS, priority=shmbuf.Priority()) | {
        "batches": shmbuf.BatchSpec("replay", 32),
        "ring": shmbuf.RingSpec(fields),
        "weights": shmbuf.WeightsSpec(fields),
    }
    passes = run.scaled(5000 if run.full else 3000)
    with allocate(specs) as arena, spawned(busy_peer, arena.name) as peer:
        held = race.times({OURS: Turn(partial(peer.ask, passes))})[OURS]
    case = f"Private memory gained in {passes * (len(held) - 1):,} passes of 9 calls"
    # Tight enough to show one leaked Python object in each pass.
    race.record(Line.of(case, {OURS: held[-1] - held[0]}, unit="B", under=NO_GROWTH // 4))
