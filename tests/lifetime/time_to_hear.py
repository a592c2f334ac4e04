"""Prints how long a survivor takes to get `PeerDied` after a SIGKILL. Run it by hand."""

import contextlib
import random
import statistics
import sys
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from lifetime_kit import SPECS, holding, put, rows, take

import shmbuf

TRIALS = 20


def seconds_to_hear(victim, call):
    killed_at = []

    def kill():
        killed_at.append(time.monotonic())
        victim.kill()

    threading.Timer(random.uniform(0.01, 0.11), kill).start()
    with contextlib.suppress(shmbuf.PeerDied):
        while True:
            call()
    return time.monotonic() - killed_at[0]


def reader_of_a_ring():
    with shmbuf.allocate(None, SPECS) as arena, holding(lambda: put(arena.ring(), 1)) as victim:
        return seconds_to_hear(victim, lambda: take(arena.ring()))


def writer_of_a_ring():
    with shmbuf.allocate(None, SPECS) as arena:
        put(ring := arena.ring(), 1)
        with holding(ring.read) as victim:
            return seconds_to_hear(victim, lambda: put(ring, 1))


def sampler():
    with shmbuf.allocate(None, SPECS) as arena:
        replay = arena.replay()
        with holding(lambda: replay.add(rows(1))) as victim:
            return seconds_to_hear(victim, lambda: replay.sample(1))


def actor_whose_owner_died():
    name = f"time-to-hear-{time.time_ns()}"
    with holding(lambda: shmbuf.allocate(name, SPECS)) as victim, shmbuf.attach(name) as arena:
        replay, row = arena.replay(), rows(1)
        return seconds_to_hear(victim, lambda: replay.add(row))


if __name__ == "__main__":
    for case in (reader_of_a_ring, writer_of_a_ring, sampler, actor_whose_owner_died):
        times = [1000 * case() for _ in range(TRIALS)]
        label = case.__name__.replace("_", " ")
        print(f"{label}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")
