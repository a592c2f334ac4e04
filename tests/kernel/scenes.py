"""Runs in the guest, as root: real cgroups, and what else holds memory in them."""

import contextlib
import mmap
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

MIB = 1 << 20
LIMIT = 320 * MIB
NEIGHBOUR = 96 * MIB
DISK = Path("/mnt")
TOP = Path(os.environ["JOB_CGROUP"]).parent
V2 = (TOP / "cgroup.controllers").exists()

FORK = multiprocessing.get_context("fork")


class Group:
    def __init__(self, path, limit=None):
        self.path = path
        path.mkdir()
        if limit:
            (path / ("memory.max" if V2 else "memory.limit_in_bytes")).write_text(str(limit))

    def child(self, name):
        if V2:
            (self.path / "cgroup.subtree_control").write_text("+memory")
        return Group(self.path / name)

    def enter(self):
        (self.path / "cgroup.procs").write_text("0")

    def start(self, function, *arguments):
        def run():
            self.enter()
            function(*arguments)

        process = FORK.Process(target=run)
        process.start()
        return process

    def remove(self):
        """Kills what is left in it, which is only ever what this program put there."""
        for directory in sorted(self.path.glob("**/"), reverse=True):
            while pids := (directory / "cgroup.procs").read_text().split():
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), 9)
                time.sleep(0.02)
            directory.rmdir()


def oom_kills():
    """Over the whole guest, since the victim can be a neighbour."""
    counters = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counters["oom_kill"])


def mount_disk():
    subprocess.run(["/sbin/mkfs.ext4", "-qF", "-O", "^has_journal", "/dev/vda"], check=True)
    subprocess.run(["mount", "/dev/vda", DISK], check=True)


def heap(size=NEIGHBOUR):
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def shared_memory(size=NEIGHBOUR):
    with open("/dev/shm/neighbour", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, size)


def warm_cache(size=2 * NEIGHBOUR):
    with open(DISK / "dataset", "w+b", buffering=0) as file:
        file.truncate(size)
        for _ in range(2):  # the second reading makes it active
            file.seek(0)
            while file.read(MIB):
                pass


def dirty_cache():
    with open(DISK / "checkpoint", "wb", buffering=0) as file:
        for _ in range(NEIGHBOUR // MIB):
            file.write(bytes(MIB))


def mixture():
    shared_memory(NEIGHBOUR // 2)
    warm_cache(NEIGHBOUR)
    return heap(NEIGHBOUR // 2)


# What the neighbour does, and whether the limit is on a parent with the neighbour as a sibling.
SCENES = {
    "alone": (lambda: None, False),
    "neighbour's heap": (heap, False),
    "neighbour's shared memory": (shared_memory, False),
    "warm file cache": (warm_cache, False),
    "dirty file cache": (dirty_cache, False),
    "limit on a parent": (mixture, True),
}


@contextlib.contextmanager
def scene(name):
    """Yields the cgroup for the job, once its neighbour has settled in."""
    occupy, on_parent = SCENES[name]
    top = Group(TOP / "case", LIMIT)
    job, next_door = (top.child("job"), top.child("sibling")) if on_parent else (top, top)
    settled = FORK.Event()

    def neighbour():
        _held = occupy()
        settled.set()
        time.sleep(3600)

    try:
        next_door.start(neighbour)
        assert settled.wait(120), f"the neighbour of {name!r} did not settle in"
        yield job
    finally:
        top.remove()
        multiprocessing.active_children()
        for path in ("/dev/shm/neighbour", DISK / "dataset", DISK / "checkpoint"):
            Path(path).unlink(missing_ok=True)
