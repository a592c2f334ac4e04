"""Runs in the guest, outside any limit: plays jobs that have a store, and prints JSON for each."""

import contextlib
import errno
import faulthandler
import fcntl
import functools
import importlib
import json
import logging
import os
import struct
import subprocess
import sys
import time
import traceback
import warnings

import numpy as np
from scenes import DISK, FORK, MIB, TOP, V2, Group, heap, oom_kills, play_cases

import shmbuf

LIMIT, LEAK = 128 * MIB, 56 * MIB
WIDTH, ROW_BYTES, STEP = 4096, 16384, 32
STORE = DISK / "store"
PATIENCE = 120  # by the guest's clock
# Ends the file system's life at once, and writes neither its data nor its journal.
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, 2


def run(*command):
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def opened(capacity, **options):
    specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(WIDTH, "int32")}, capacity)}
    # The job is forked, so it is far smaller than what a plan expects.
    return shmbuf.allocate("run", specs, store=STORE, resume="latest", reserve=0, **options)


def add(replay, size):
    """Each row has its number in every value."""
    rows = np.empty((STEP, WIDTH), np.int32)
    for _ in range(max(1, size // rows.nbytes)):
        rows[:] = np.arange(replay.added, replay.added + STEP)[:, None]
        replay.add({"x": rows}, timeout=PATIENCE)


def check_batch(batch):
    assert (batch["x"][:, ::93] == batch.ids[:, None]).all(), "a row is wrong"


def check_every_row(replay):
    for start in range(replay.added - len(replay), replay.added, STEP):
        ids = np.arange(start, min(start + STEP, replay.added))
        check_batch(batch := replay.get(ids))
        assert len(batch.ids) == len(ids), "a row is missing"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def beyond_the_limit(backing, group):
    """An actor writes four times the limit, and leaks during the last part. The learner samples."""
    capacity = 3 * LIMIT // ROW_BYTES

    def act(before):
        with shmbuf.attach("run") as arena:
            add(replay := arena.replay(), 3 * LIMIT)
            before.value, leaked = arena.stats()["replay"].rows_in_memory, []
            for _ in range(LEAK // MIB):
                leaked.append(heap(MIB))
                add(replay, LIMIT // (LEAK // MIB) + MIB // 2)
                assert len(replay) == capacity, "rows were lost"
            stats = arena.stats()["replay"]
            assert stats.given_back_bytes and stats.rows_in_memory < before.value / 2, stats

    with opened(capacity, backing=backing) as arena:
        before, dirty, replay = FORK.RawValue("q", 0), 0, arena.replay()
        (actor := FORK.Process(target=act, args=(before,))).start()
        while actor.is_alive():
            check_batch(replay.sample(16, timeout=PATIENCE))
            stat = dict(map(str.split, (group.path / "memory.stat").read_text().splitlines()))
            names = ("file_dirty", "file_writeback") if V2 else ("dirty", "writeback")
            dirty = max(dirty, sum(int(stat[name]) for name in names))
            time.sleep(0.02)
        assert actor.exitcode == 0, "the actor failed"
        added = replay.added
    with opened(capacity, backing=backing) as arena:
        replay = arena.replay()
        assert (len(replay), replay.added) == (capacity, added)
        check_every_row(replay)
    assert added * ROW_BYTES >= 4 * LIMIT
    return (
        f"wrote {added * ROW_BYTES >> 20} MiB under {LIMIT >> 20}, cached "
        f"{before.value * ROW_BYTES >> 20} before the leak, and had up to {dirty / MIB:.1f} dirty"
    )


def free_bytes():
    status = os.statvfs(DISK)
    return status.f_bavail * status.f_frsize


def take_all_but(size):
    with open(DISK / "others", "ab") as file, contextlib.suppress(OSError):
        for piece in (MIB, 4096):
            while free_bytes() >= size + piece:
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, piece)


def filling(at_once, capacity, group):
    """With a max_disk nothing is left free, so a disk that fills at once makes a write fail."""
    status = os.statvfs(DISK)
    tenth = status.f_blocks * status.f_frsize // 10
    options = {"max_disk": "80MiB"} if at_once else {}
    with opened(capacity, **options) as arena:
        add(replay := arena.replay(), 24 * MIB)
        arena.checkpoint()
        take_all_but(0 if at_once else tenth + 8 * MIB)
        try:
            add(replay, 24 * MIB)
            arena.checkpoint()
            assert not capacity, "it was not refused"
            assert len(replay) < replay.added and len(replay) * ROW_BYTES > 12 * MIB
        except OSError as error:
            assert capacity and error.errno == errno.ENOSPC, error
            assert len(replay) == replay.added, "rows were lost"
        wait_until(lambda: at_once or not arena.stats()["replay"].disk_lag_rows)
        assert at_once or free_bytes() >= tenth, "less than a tenth is free"
        check_every_row(replay)
        summary = (
            f"kept {len(replay):,} of {replay.added:,} rows, with {free_bytes() >> 20} MiB free"
        )
        (DISK / "others").unlink()
        wait_until(lambda: not arena.stats()["replay"].disk_error)
        add(replay, 4 * MIB)
        counts = len(replay), replay.added
    with opened(capacity, **options) as arena:
        replay = arena.replay()
        assert (len(replay), replay.added) == counts
        check_every_row(replay)
    return summary


def losing_power(group):
    """Rows come at 5 MiB/s, and the file system is shut down at another moment each time."""
    lost = []
    for seconds in (2.3, 2.55, 2.8):

        def until_cut_off(pipe, seconds=seconds):
            arena, times = opened(1024), []
            replay, end = arena.replay(), time.monotonic() + seconds
            while time.monotonic() < end:
                add(replay, 1)
                times.append((replay.added, time.monotonic()))
                time.sleep(0.1)
            fcntl.ioctl(os.open(DISK, os.O_RDONLY), SHUT_DOWN, struct.pack("I", WITHOUT_FLUSHING))
            pipe.send([(added, time.monotonic() - at) for added, at in times])
            with contextlib.suppress(shmbuf.ShmbufError):
                arena.checkpoint()
                os._exit(1)
            os._exit(0)

        ours, theirs = FORK.Pipe()
        (owner := FORK.Process(target=until_cut_off, args=(theirs,))).start()
        owner.join()
        assert owner.exitcode == 0, "the owner failed, or made a checkpoint on a dead disk"
        run("umount", DISK)
        run("mount", "/dev/vda", DISK)
        with opened(1024) as arena:
            check_every_row(replay := arena.replay())
            lost.append(max((age for added, age in ours.recv() if added > replay.added), default=0))
    assert 0 < max(lost) < 2, lost
    return f"the oldest row that was lost had been added {max(lost):.2f} s before"


CASES = {
    "three times the limit, shm": functools.partial(beyond_the_limit, "shm"),
    "three times the limit, anonymous": functools.partial(beyond_the_limit, "anonymous"),
    "others fill the disk, with a capacity": functools.partial(filling, False, 4096),
    "others fill the disk, with none": functools.partial(filling, False, None),
    "the disk is full at once, with a capacity": functools.partial(filling, True, 4096),
    "the disk is full at once, with none": functools.partial(filling, True, None),
    "the power goes": losing_power,
}


def play(name):
    run("/sbin/mkfs.ext4", "-qF", "-m0", "-b4096", "/dev/vda", "1G" if "limit" in name else "128M")
    run("mount", "/dev/vda", DISK)
    group, kills, (ours, theirs) = Group(TOP / "case", LIMIT), oom_kills(), FORK.Pipe()

    def job():
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        try:
            theirs.send({"summary": CASES[name](group)})
        except Exception:
            theirs.send({"failure": traceback.format_exc()})

    group.start(job).join()
    record = ours.recv() if ours.poll() else {"failure": "it ended without a word"}
    group.remove()
    shmbuf.collect_garbage()
    run("umount", DISK)
    return record | {"oom_kills": oom_kills() - kills}


def main(names, skipped):
    (TOP / "cgroup.procs").write_text("0")
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", shmbuf.BudgetWarning)
    # Whatever a job loads on first use is loaded here, once, and not after every fork.
    importlib.import_module("shmbuf.arena.storing")
    play_cases({name: functools.partial(play, name) for name in json.loads(names)}, skipped)


if __name__ == "__main__":
    main(*sys.argv[1:])
