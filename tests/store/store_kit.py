"""Small runs with a store, real kills of their owners, and ways to compare what they hold."""

import contextlib
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
from processes import eventually, running, without_cleanup

import shmbuf
from shmbuf import Field, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.format import words

FIELDS = {"obs": Field(3), "reward": Field(mutable=True)}
PLAIN = {"replay": ReplaySpec(FIELDS, 1000)}
EVERYTHING = {
    "policy": WeightsSpec({"w": Field(5)}),
    "replay": ReplaySpec(FIELDS, 1000, writers=2, priority=Priority(alpha=1, epsilon=0)),
    "rollouts": RingSpec({"x": Field(2)}, slots=4),
}


def opened(specs, store, resume=None, **options):
    return shmbuf.allocate("run", specs, store=store, resume=resume, **options)


def rows(first, stop):
    """Each row has its number in every value."""
    counted = np.arange(first, stop, dtype=np.float32)
    return {"obs": np.repeat(counted[:, None], 3, axis=1), "reward": counted}


def column(replay, name, chunks=None):
    chunks = replay.export() if chunks is None else chunks
    values = (chunk.ids if name == "ids" else chunk[name] for chunk in chunks)
    return [each for array in values for each in array.reshape(len(array), -1)[:, 0].tolist()]


def numbers(replay, chunks=None):
    return column(replay, "obs", chunks)


def priorities(replay):
    storage = replay._state().storage
    held = (RowRange(storage, n, lane.oldest, lane.end) for n, lane in enumerate(storage.lanes()))
    return [value for each in held for value in each.priorities().tolist()]


def step(arena, number):
    """Changes every part of an arena of `EVERYTHING`, old rows included."""
    replay, rng = arena.replay(), np.random.default_rng(number)
    arena.replay(lane=number % 2).add(rows(40 * number, 40 * number + 40), priority=number + 1)
    chosen = rng.choice(column(replay, "ids"), 10, replace=False)
    replay.update_priorities(chosen, rng.uniform(0.5, 9, 10))
    replay.update(chosen[:5], {"reward": rng.normal(size=5)})
    arena.weights().publish({"w": np.full(5, number)})
    with arena.ring().write(version=number) as slot:
        slot["x"] = np.full(2, number)
    if len(arena.ring()) > 2:
        with arena.ring().read():
            pass


def state_of(arena):
    """All that an arena of `EVERYTHING` holds. It takes nothing out."""
    replay, ring = arena.replay(), arena.ring()._state()
    unread = [(x.version, ring.memory[x.slot][:8].tobytes()) for x in ring.slots.filled()]
    return {
        **{name: column(replay, name) for name in ("ids", "obs", "reward")},
        "added": replay.added,
        "priorities": priorities(replay),
        "weights": arena.weights().version and arena.weights().read()[1]["w"].tolist(),
        "version": arena.weights().version,
        "rollouts": unread,
    }


def is_durable(arena):
    """Whether every row that was added so far would survive a crash."""
    states = [arena.replay(k)._state() for k, x in arena.specs.items() if isinstance(x, ReplaySpec)]
    return all(
        state.control[words.DISK_DURABLE_ROWS] == sum(lane.end for lane in state.storage.lanes())
        for state in states
    )


def wait_until_durable(arena):
    eventually(lambda: is_durable(arena))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(target, *args):
    """Runs a function that ends in `die`, in a child."""

    def child():
        without_cleanup()
        target(*args)

    with running(child) as process:
        process.join(60)
        assert process.exitcode == -signal.SIGKILL


class Owner:
    """A child that owns an arena, and does nothing else until it is closed or killed."""

    def __init__(self, name, specs, **options):
        self._pipe, theirs = multiprocessing.Pipe()

        def own():
            without_cleanup()
            with shmbuf.allocate(name, specs, **options):
                theirs.send("ready")
                theirs.recv()

        self.process = multiprocessing.get_context("fork").Process(target=own, daemon=True)
        self.process.start()
        theirs.close()
        assert self._pipe.recv() == "ready"

    def close(self):
        self._pipe.send("close")
        self.process.join(60)
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()


@contextlib.contextmanager
def owned_elsewhere(name, specs, **options):
    """Yields the `Owner`, and this process's own handle of its arena."""
    owner = Owner(name, specs, **options)
    try:
        with shmbuf.attach(name) as arena:
            yield owner, arena
    finally:
        owner.kill()


def files_of(store):
    """Every byte of a store, but for the note in its lock."""
    paths = (path for path in Path(store).rglob("*") if path.is_file() and path.name != "lock")
    return {str(path.relative_to(store)): path.read_bytes() for path in paths}
