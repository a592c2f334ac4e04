"""Jobs with an elastic buffer. Each is a program of its own, since a limit counts all of a job."""

import contextlib
import json
import logging
import mmap
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import shmbuf
from bench.timing import wait_for
from bench.workloads import G1, POOL_ROWS, SMALL
from shmbuf.budget.limits.cgroup import Cgroup
from shmbuf.budget.limits.job_usage import held_bytes, job_processes
from shmbuf.budget.limits.kernel_files import read_table

IDLE_SECONDS = 3
STEP = 2 << 20
RATES = (250e6, 500e6, 1e9, 2e9, 4e9, 8e9)


def idle_share():
    """Of the memory monitor's threads."""
    others = {x.native_id for x in threading.enumerate() if x.name != "shmbuf-memory"}

    def seconds():
        by_thread = {}
        for task in Path("/proc/self/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                by_thread[int(task.name)] = int((task / "schedstat").read_text().split()[0]) / 1e9
        return by_thread

    time.sleep(0.3)
    before = seconds()
    time.sleep(IDLE_SECONDS)
    after = seconds()
    return sum(after[x] - before.get(x, 0) for x in after.keys() - others) / IDLE_SECONDS


def file_of(arena):
    return next(Path(os.environ.get("SHMBUF_DIR", "/dev/shm")).glob(f"shmbuf.{arena.name}"))


def billion():
    def spec(**options):
        return {"replay": SMALL.spec(**options)}

    def held():
        status = read_table("/proc/self/status")
        return status["RssAnon"] + status["VmPTE"]

    shmbuf.allocate(None, spec(capacity=POOL_ROWS, min_capacity=1), guard=False).close()  # imports
    before, specs = held(), spec(capacity=10**9, min_capacity=POOL_ROWS)
    with shmbuf.allocate(None, specs, guard=False, backing="shm") as arena:
        arena.replay().add(SMALL.pool)
        SMALL.check(arena.replay().sample(256), 256)
        cost = held() - before + 512 * file_of(arena).stat().st_blocks
        return {"cost": cost, "idle": idle_share()}


def leak(rate, size, used):
    """Grows by ``size`` at up to ``rate``. Returns the rate reached, and the job's highest use."""
    heap = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    heap.madvise(mmap.MADV_HUGEPAGE)  # the fastest way to take memory
    started, highest = time.perf_counter(), 0
    for offset in range(0, size, STEP):
        time.sleep(max(0, started + offset / rate - time.perf_counter()))
        heap[offset : offset + STEP : mmap.PAGESIZE] = bytes(STEP // mmap.PAGESIZE)
        highest = max(highest, used())
    return size / (time.perf_counter() - started), highest


@contextlib.contextmanager
def full_buffer(limit):
    """Yields a buffer that has grown as far as a declared limit lets it, and the job's use."""
    Cgroup.job_level = None  # so that a container's other processes do not count
    specs = G1.specs(10**9, min_capacity=POOL_ROWS, episodes=None)
    with shmbuf.allocate(None, specs, guard=False, memory_limit=limit, backing="shm") as arena:
        replay, file = arena.replay(), file_of(arena)

        def own():
            return read_table("/proc/self/status")["RssAnon"] + 512 * file.stat().st_blocks

        def is_filled():
            before = len(replay)
            for _ in range(32):
                replay.add(G1.pool)
            return len(replay) <= before and own() > 0.6 * limit

        wait_for(is_filled, "the buffer to fill")
        others = max(0, held_bytes(job_processes(), arena.directory) - own())
        yield replay, lambda: own() + others


def burst(limit, trials):
    """Makes one array of 30% of the limit beside a full buffer. Returns each trial's peak."""
    peaks, rates, pauses = [], [], random.Random(0)
    for _ in range(trials):
        with full_buffer(limit) as (replay, used), ThreadPoolExecutor(1) as pool:
            done = threading.Event()

            def highest(done=done, used=used):
                peak = 0
                while not done.wait(0.001):
                    peak = max(peak, used())
                return peak

            sampled = pool.submit(highest)
            time.sleep(pauses.uniform(0.1, 0.2))  # so that it starts anywhere between two looks
            started = time.perf_counter()
            array = np.ones(int(0.3 * limit), np.uint8)
            rates.append(array.nbytes / (time.perf_counter() - started))
            at_end = used()
            done.set()
            peaks.append(max(at_end, sampled.result()) / limit)
            del array
            G1.check(replay.sample(POOL_ROWS), POOL_ROWS)
    return {"peaks": peaks, "rate": max(rates)}


def limited(limit, is_full):
    figures = {"growth": 0.0}
    for rate in RATES if is_full else RATES[-1:] + RATES[1:2]:
        with full_buffer(limit) as (replay, used):
            if "filled" not in figures:
                figures |= {"filled": len(replay) * 4 * G1.width / limit, "idle": idle_share()}
            reached, highest = leak(rate, limit * 3 // 4, used)
            G1.check(replay.sample(POOL_ROWS), POOL_ROWS)
        print(f"{reached / 1e6:,.0f} MB/s took {highest / limit:.1%} of the limit", file=sys.stderr)
        if highest < limit:
            figures["growth"] = max(figures["growth"], reached)
        # A full run climbs until it fails or the heap is no faster; a quick one tries the top.
        if (highest >= limit or reached < 0.8 * rate) if is_full else highest < limit:
            break
    return figures


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    name, *numbers = sys.argv[1:]
    jobs = {"billion": billion, "burst": burst, "limited": limited}
    print(json.dumps(jobs[name](*map(int, numbers))))
