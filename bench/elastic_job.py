"""Jobs with an elastic buffer. Each is a program of its own, since a limit counts all of a job."""

import json
import logging
import mmap
import os
import sys
import threading
import time
from pathlib import Path

import shmbuf
from bench.timing import wait_for
from bench.workloads import G1, POOL_ROWS, SMALL
from shmbuf.budget.limits.cgroup import Cgroup
from shmbuf.budget.limits.kernel_files import read_table

IDLE_SECONDS = 3
STEP = 2 << 20
RATES = (250e6, 500e6, 1e9, 2e9, 4e9, 8e9)


def idle_share():
    """Of the memory monitor's threads."""
    others = {x.native_id for x in threading.enumerate() if x.name != "shmbuf-memory"}
    tasks = [x for x in Path("/proc/self/task").iterdir() if int(x.name) not in others]

    def seconds():
        in_threads = sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)
        return in_threads / 1e9

    time.sleep(0.3)
    before = seconds()
    time.sleep(IDLE_SECONDS)
    return (seconds() - before) / IDLE_SECONDS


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


def limited(limit, is_full):
    Cgroup.job_level = None  # so that a container's other processes do not count
    specs = G1.specs(10**9, min_capacity=POOL_ROWS, episodes=None)
    figures = {"growth": 0.0}
    for rate in RATES if is_full else RATES[-1:] + RATES[1:2]:
        with shmbuf.allocate(None, specs, guard=False, memory_limit=limit, backing="shm") as arena:
            replay, file = arena.replay(), file_of(arena)

            def used(file=file):
                return read_table("/proc/self/status")["RssAnon"] + 512 * file.stat().st_blocks

            def is_filled(replay=replay):
                before = len(replay)
                for _ in range(32):
                    replay.add(G1.pool)
                return len(replay) <= before and used() > 0.65 * limit

            wait_for(is_filled, "the buffer to fill")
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
    print(json.dumps({"billion": billion, "limited": limited}[name](*map(int, numbers))))
