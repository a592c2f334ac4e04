"""Runs in the guest, outside any limit: presses on full buffers, and prints JSON for each case."""

import contextlib
import ctypes
import errno
import functools
import json
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
from scenes import DISK, FORK, MIB, TOP, V2, Group, heap, mount_disk, oom_kills, play_cases

import shmbuf

LIMIT = 192 * MIB
# A fixed buffer of this share fits, until the job grows by GROWTH or the limit falls as far.
FIXED_SHARE = 0.6
GROWTH = 84 * MIB
# The job grows at up to 200 MiB/s, on one core that runs 10^9 instructions a second.
STEP, PAUSE = 2 * MIB, 0.01
WIDTH, ROW_BYTES, MIN_ROWS = 1024, 4096, 1024
# A buffer leaves a fortieth of its size free, and grows only with a block and 512 KiB to spare.
FAIR_GAP = 48 * MIB
PATIENCE = 60  # by the guest's clock


class Killed(Exception):
    """The kernel has killed a process of the job."""


def spec_of(fixed_bytes):
    fields = {"obs": shmbuf.Field(WIDTH, "float32")}
    if fixed_bytes:
        return shmbuf.ReplaySpec(fields, fixed_bytes // ROW_BYTES, writers=2, pooled=True)
    return shmbuf.ReplaySpec(fields, 10_000_000, writers=2, min_capacity=MIN_ROWS)


class Role:
    """What one process of the job does. It works, and between two steps of that takes orders."""

    pause = 0.01

    def __init__(self):
        self.held = []

    def work(self):
        pass

    def grow(self):
        self.held.append(heap(STEP))

    def let_go(self):
        self.held.clear()

    def hurry(self):
        """Makes it likely that a stop finds it inside a call."""
        self.pause = 0


class Learner(Role):
    def __init__(self, name, backing, fixed_bytes, guard):
        super().__init__()
        warnings.simplefilter("ignore", shmbuf.BudgetWarning)
        specs = {"replay": spec_of(fixed_bytes)}
        # The job is forked, so it is far smaller than what a plan expects of five processes.
        self.arena = shmbuf.allocate(name, specs, backing=backing, guard=guard, reserve=0)
        assert self.arena.backing == backing

    def stats(self):
        return self.arena.stats()["replay"]

    def guard_is_alive(self):
        return self.arena.stats().guard.alive

    def hold_the_gil(self, holding, released):
        libc = ctypes.PyDLL(None)  # whose calls keep the GIL
        libc.write(holding, b".", 1)
        assert libc.read(released, ctypes.create_string_buffer(1), 1) == 1

    def close(self):
        self.arena.close()


class Actor(Role):
    def __init__(self, name):
        super().__init__()
        self.arena, self.adds = shmbuf.attach(name), 0
        self.replay, self.rows = self.arena.replay(), np.empty((128, WIDTH), np.float32)

    def work(self):
        self.adds += 1
        self.rows[:] = self.adds
        self.replay.add({"obs": self.rows})


class Reader(Role):
    pause = 0.03

    def __init__(self, name):
        super().__init__()
        self.arena = shmbuf.attach(name)
        self.replay = self.arena.replay()

    def work(self):
        rows = self.replay.sample(128, timeout=PATIENCE)["obs"][:, ::93]
        assert rows.all() and (rows == rows[:, :1]).all(), "a row was torn or punched"


class Loader(Role):
    """Writes a checkpoint and reads a data set, each several times the headroom, over and over."""

    pause, CHECKPOINT_MIB, DATA_MIB = 0, 48, 96

    def __init__(self):
        super().__init__()
        self.done, self.chunk = 0, bytearray(MIB)
        self.checkpoint = os.open(DISK / "checkpoint", os.O_CREAT | os.O_WRONLY)
        self.data = os.open(DISK / "dataset", os.O_CREAT | os.O_RDWR)
        os.ftruncate(self.data, self.DATA_MIB * MIB)

    def work(self):
        os.pwrite(self.checkpoint, self.chunk, self.done % self.CHECKPOINT_MIB * MIB)
        for part in (0, 1, 1):  # the second reading makes a page active
            os.preadv(self.data, [self.chunk], (2 * self.done + part) % self.DATA_MIB * MIB)
        self.done += 1

    def has_been_through(self):
        return self.done > self.CHECKPOINT_MIB


def serve(pipe, role, *arguments):
    role = role(*arguments)
    pipe.send(None)
    while True:
        role.work()
        if pipe.poll(role.pause):
            order, *arguments = pipe.recv()
            pipe.send(getattr(role, order)(*arguments))


class Peer:
    def __init__(self, job, role, *arguments):
        self.job, (self.pipe, theirs) = job, FORK.Pipe()
        self.process = job.group.start(serve, theirs, role, *arguments)
        job.peers.append(self)
        self.answer()

    def ask(self, *order):
        self.pipe.send(order)
        return self.answer()

    def answer(self):
        self.job.wait_until(lambda: self.pipe.poll(0.05), "an answer", pause=0)
        return self.pipe.recv()


class Run:
    """One arena, with its learner, two actors and a reader."""

    def __init__(self, job, name, guard):
        self.job = job
        self.learner = Peer(job, Learner, name, job.backing, job.fixed_bytes, guard)
        if guard:
            job.wait_until(lambda: self.learner.ask("guard_is_alive"), "the guard")
        self.actors = [Peer(job, Actor, name) for _ in range(2)]
        self.reader = Peer(job, Reader, name)

    def stats(self):
        return self.learner.ask("stats")


class Job:
    def __init__(self, backing, fixed_bytes):
        self.backing, self.fixed_bytes = backing, fixed_bytes
        self.group, self.kills = Group(TOP / "case", LIMIT), oom_kills()
        self.peers, self.runs, self.report = [], [], {}
        self.holding, self.released = os.pipe(), os.pipe()

    def check(self):
        if oom_kills() > self.kills:
            raise Killed
        assert not (ended := [x.process.exitcode for x in self.peers if x.process.exitcode]), ended

    def wait_until(self, condition, what, pause=0.1):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            self.check()
            assert time.monotonic() < deadline, f"gave up waiting for {what}"
            time.sleep(pause)

    def file(self, v2, v1):
        return self.group.path / (v2 if V2 else v1)

    def stat(self, key):
        lines = (self.group.path / "memory.stat").read_text().splitlines()
        return int(dict(map(str.split, lines))[key])

    def shared_bytes(self):
        return self.stat("shmem")

    def used_share(self):
        usage = int(self.file("memory.current", "memory.usage_in_bytes").read_text())
        limit = int(self.file("memory.max", "memory.limit_in_bytes").read_text())
        return (usage - self.stat("active_file") - self.stat("inactive_file")) / limit

    def fill(self):
        """Waits until elastic buffers have taken what there is. A fixed one starts with it."""
        if not self.fixed_bytes:
            self.wait_until(lambda: self.used_share() > 0.64, "the buffer to grow")

    def end(self):
        self.group.remove()
        for peer in self.peers:
            peer.process.join()
        for descriptor in (*self.holding, *self.released):
            os.close(descriptor)
        shmbuf.collect_garbage()
        for name in ("checkpoint", "dataset"):
            (DISK / name).unlink(missing_ok=True)


def grow(peer, size):
    for _ in range(size // STEP):
        peer.ask("grow")
        time.sleep(PAUSE)


def leak(job):
    grow(job.runs[0].actors[0], GROWTH)


def late_workers(job):
    for _ in range(3):
        grow(Peer(job, Role), GROWTH // 3)


def lowered_limit(job):
    """In steps below the cushion, since cgroup v2 kills in the very write that goes under use."""
    file = job.file("memory.max", "memory.limit_in_bytes")
    for limit in range(LIMIT - STEP, LIMIT - GROWTH - 1, -STEP):
        job.check()
        try:
            file.write_text(str(limit))
        except OSError as error:  # which is v1's answer
            assert error.errno == errno.EBUSY and job.fixed_bytes, "the limit could not be lowered"
            break
        time.sleep(PAUSE)
    grow(job.runs[0].actors[0], 3 * STEP)


def large_files(job):
    """File cache alone kills nobody, and must cost no rows. Then the job leaks as well."""
    loader = Peer(job, Loader)
    time.sleep(0.5)
    before = least = job.shared_bytes()
    while not loader.ask("has_been_through"):
        least = min(least, job.shared_bytes())
    job.report["kept_beside_cache"] = least / before
    leak(job)


def two_runs(job):
    """The second starts when the first has taken everything. Then the first one leaks."""
    job.runs.append(second := Run(job, "second", guard=False))
    if not job.fixed_bytes:

        def gap():
            return abs(job.shared_bytes() - 2 * second.stats().reserved_bytes)

        job.wait_until(lambda: gap() < FAIR_GAP, "a fair share")
        before = second.stats()
        time.sleep(3)
        job.report |= {"gap": gap(), "second": second.stats().reserved_bytes}
        job.report["churn"] = (second.stats().given_back_bytes - before.given_back_bytes) / LIMIT
    grow(job.runs[0].actors[0], GROWTH - 10 * MIB)


@contextlib.contextmanager
def gil_held(job, run):
    run.learner.pipe.send(("hold_the_gil", job.holding[1], job.released[0]))
    os.read(job.holding[0], 1)
    yield
    assert not run.learner.pipe.poll(), "the learner did not keep the GIL"
    os.write(job.released[1], b".")
    run.learner.answer()


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    yield
    assert Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")
    os.kill(pid, signal.SIGCONT)


def peer_stopped(peer):
    peer.ask("hurry")
    time.sleep(0.05)
    return stopped(peer.process.pid)


def guard_stopped(job, run):
    pids = set(map(int, (job.group.path / "cgroup.procs").read_text().split()))
    (guard,) = (x for x in pids if b"\0guard\0" in Path(f"/proc/{x}/cmdline").read_bytes())
    return stopped(guard)


PRESSURES = {
    "leak": leak,
    "late workers": late_workers,
    "lowered limit": lowered_limit,
    "large files": large_files,
    "two runs": two_runs,
}
HINDRANCES = {
    "none": lambda job, run: contextlib.nullcontext(),
    "GIL held": gil_held,
    "writer stopped": lambda job, run: peer_stopped(run.actors[1]),
    "reader stopped": lambda job, run: peer_stopped(run.reader),
    "guard stopped": guard_stopped,
}


def play(job, pressure, hindrance):
    job.runs.append(run := Run(job, "first", guard=hindrance == "guard stopped"))
    job.fill()
    job.report |= {"was_running": True, "before": job.shared_bytes()}
    with HINDRANCES[hindrance](job, run):
        PRESSURES[pressure](job)
        job.check()
        job.report["after"] = job.shared_bytes()
    for peer in job.peers * 2:  # each works once more in between
        peer.ask("work")
    stats = run.stats()
    job.report |= {"given_back": stats.given_back_bytes, "held": stats.held}
    job.report["limited_by"] = stats.limited_by
    if hindrance == "none":
        job.file("memory.max", "memory.limit_in_bytes").write_text(str(LIMIT))
        for peer in job.peers:
            peer.ask("let_go")
        job.fill()
        job.report["regrown"] = job.shared_bytes()
    job.check()


def outcome(backing, pressure, hindrance, is_fixed):
    fixed_bytes = int(FIXED_SHARE * LIMIT) // (2 if pressure == "two runs" else 1)
    job, started = Job(backing, fixed_bytes * is_fixed), time.monotonic()
    try:
        play(job, pressure, hindrance)
    except Exception:
        if oom_kills() == job.kills:
            job.report["failure"] = traceback.format_exc(limit=-2)
    job.report["killed"] = oom_kills() > job.kills
    job.end()
    return job.report | {"seconds": round(time.monotonic() - started, 1)}


@functools.cache
def control(backing, pressure):
    """A fixed buffer gives nothing back, so no hindrance can change its fate."""
    return outcome(backing, pressure, "none", is_fixed=True)


def case(backing, pressure, hindrance):
    elastic = outcome(backing, pressure, hindrance, is_fixed=False)
    return {"pressure": pressure, "elastic": elastic, "fixed": control(backing, pressure)}


def main(cases, skipped):
    (TOP / "cgroup.procs").write_text("0")
    mount_disk()
    logging.disable(logging.WARNING)  # every case would tell of its shrinking
    # Whatever a job loads on first use is loaded here, once, and not after every fork.
    with shmbuf.allocate(None, {"replay": spec_of(0)}, guard=False) as arena:
        arena.replay().add({"obs": np.ones((1, WIDTH), np.float32)})
        arena.replay().sample(1)
        arena.stats()
    play_cases({", ".join(x): functools.partial(case, *x) for x in json.loads(cases)}, skipped)


if __name__ == "__main__":
    main(*sys.argv[1:])
