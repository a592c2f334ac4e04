"""Runs in the guest, as root: real cgroups, and what else holds memory in them."""

import contextlib
import ctypes
import errno
import json
import mmap
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
LIMIT = 512 * MIB
NEIGHBOUR = 96 * MIB
DISK = Path("/mnt")
OOM_SCORE = Path("/proc/self/oom_score_adj")
TOP = Path(os.environ["JOB_CGROUP"]).parent
V2 = (TOP / "cgroup.controllers").exists()

FORK = multiprocessing.get_context("fork")
LIBC = ctypes.CDLL(None)
CLONE_NEWNS, CLONE_NEWCGROUP, MNT_DETACH = 0x20000, 0x2000000, 2
ENDS = object()  # what a neighbour returns if it leaves, and its files stay


class Group:
    def __init__(self, path, limit=None):
        self.path, self.on_entry = path, lambda: None
        path.mkdir()
        if limit:
            (path / ("memory.max" if V2 else "memory.limit_in_bytes")).write_text(str(limit))

    def child(self, name):
        if V2:
            (self.path / "cgroup.subtree_control").write_text("+memory")
        return Group(self.path / name)

    def enter(self):
        (self.path / "cgroup.procs").write_text("0")
        OOM_SCORE.write_text("0")
        self.on_entry()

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
            while not _removed(directory):
                for pid in (directory / "cgroup.procs").read_text().split():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), 9)
                time.sleep(0.02)


def _removed(cgroup):
    """A dying process leaves the cgroup's list before it leaves the cgroup."""
    try:
        cgroup.rmdir()
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
    return not cgroup.exists()


def play_cases(cases, skipped):
    """Prints what runner.py reads. ``cases`` has a function for each name, which gives a record."""
    for name, play in cases.items():
        if name not in json.loads(skipped):
            record = {"case": name, **play(), "kernel": os.uname().release}
            print(json.dumps(record | {"at": round(time.monotonic())}), flush=True)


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


def dead_arena():
    import shmbuf

    def crash():
        fields = {"bytes": shmbuf.Field(NEIGHBOUR, "uint8")}
        _arena = shmbuf.allocate("crashed", {"ring": shmbuf.RingSpec(fields, slots=1)})
        os.kill(os.getpid(), 9)

    (process := FORK.Process(target=crash)).start()
    process.join()


def hide_cgroups():
    """Gives this process a mount namespace in which no cgroup can be read."""
    assert LIBC.unshare(CLONE_NEWNS) == 0
    assert LIBC.umount2(bytes(TOP), MNT_DETACH) == 0


def enter_container():
    """Makes this process's cgroup the top of what it sees, as a container runtime does."""
    hide_cgroups()
    assert LIBC.unshare(CLONE_NEWCGROUP) == 0
    kind, options = (b"cgroup2", None) if V2 else (b"cgroup", b"memory")
    assert LIBC.mount(kind, bytes(TOP), kind, 0, options) == 0


def together(top):
    return top, top


def siblings(top):
    return top.child("job"), top.child("sibling")


def protect(top, child, size):
    """Without the parent's floor, a full NUMA node would still take the cache."""
    for group in (top, child):
        (group.path / "memory.min").write_text(str(size))


def protected_sibling(top):
    job, sibling = siblings(top)
    protect(top, sibling, NEIGHBOUR)
    return job, sibling


def protected_job(top):
    """The job's own cache stays too, since the sibling leaves it no room to outgrow its floor."""
    job, sibling = siblings(top)
    protect(top, job, LIMIT)
    job.start(warm_cache, NEIGHBOUR // 2).join()
    return job, sibling


def pod(top):
    """The limit is the pod's, which the new container cannot see and so declares."""
    job, earlier = siblings(top)

    def enter():
        enter_container()
        os.environ["SHMBUF_MEMORY_LIMIT"] = str(LIMIT)

    job.on_entry = enter
    return job, earlier


def small_pages(top):
    """The job then needs its page tables, and also saves, so it takes all that was planned."""
    top.on_entry = lambda: os.environ.update(SHMBUF_HUGE_PAGES="0")
    return top, top


def leftovers():
    shared_memory()
    return ENDS


def one_node(top):
    """Binds the job to the last NUMA node, which is far less than the machine has."""
    node = Path("/sys/devices/system/node/has_memory").read_text().strip()[-1]
    if V2:
        (TOP / "cgroup.subtree_control").write_text("+cpuset")
        (top.path / "cpuset.mems").write_text(node)
        return top, top
    if not (cpuset := Path("/sys/fs/cgroup/cpuset/job")).exists():
        cpuset.parent.mkdir()
        subprocess.run(["mount", "-t", "cgroup", "-o", "cpuset", "none", cpuset.parent], check=True)
        cpuset.mkdir()
        (cpuset / "cpuset.cpus").write_text((cpuset.parent / "cpuset.cpus").read_text())
        (cpuset / "cpuset.mems").write_text(node)
    top.on_entry = lambda: (cpuset / "cgroup.procs").write_text("0")
    return top, top


def slurm_node(top):
    """Slurm makes no cgroups here, so the neighbour's job is in its daemon's with ours."""
    daemon = top.child("slurmd.service")
    return daemon, daemon


class Scene(NamedTuple):
    occupy: Callable = lambda: None  # what the neighbour does
    arrange: Callable = together  # gives the job's cgroup and the neighbour's
    limit: int | None = LIMIT


SCENES = {
    "alone": Scene(),
    "neighbour's heap": Scene(heap),
    "neighbour's shared memory": Scene(shared_memory),
    "small pages, and a save": Scene(heap, small_pages),
    "warm file cache": Scene(warm_cache),
    "dirty file cache": Scene(dirty_cache),
    "limit on a parent": Scene(mixture, siblings),
    "pod with leftovers": Scene(leftovers, pod),
    "dead arena": Scene(dead_arena),
    "one NUMA node": Scene(arrange=one_node, limit=None),
}
if V2:
    SCENES["sibling's memory.min"] = Scene(warm_cache, protected_sibling)
    SCENES["own memory.min"] = Scene(heap, protected_job)


@contextlib.contextmanager
def scene(setting):
    """Yields the cgroup for the job, once its neighbour has settled in."""
    top = Group(TOP / "case", setting.limit)
    settled = FORK.Event()

    def neighbour():
        held = setting.occupy()
        settled.set()
        if held is not ENDS:
            time.sleep(3600)

    try:
        job, next_door = setting.arrange(top)
        next_door.start(neighbour)
        assert settled.wait(300), f"the neighbour of {setting} did not settle in"
        yield job
    finally:
        top.remove()
        multiprocessing.active_children()
        Path("/dev/shm/shmbuf.case").unlink(missing_ok=True)  # of the job that took all there was
        for path in ("/dev/shm/neighbour", DISK / "dataset", DISK / "checkpoint"):
            Path(path).unlink(missing_ok=True)
