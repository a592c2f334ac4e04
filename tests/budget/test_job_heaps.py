"""A declared limit that no cgroup accounts for, read natively from real processes."""

import subprocess
import sys
import textwrap

import pytest

# Each job runs in a process of its own, where nothing else moves. Nobody looks for new limits.
_PRELUDE = """
import ctypes, mmap, os, subprocess, sys, time
import numpy as np
import shmbuf
from shmbuf.budget.limits.cgroup import Cgroup
from shmbuf.budget.limits.job_usage import job_processes
from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.arena.memory_monitor import MonitoredLimits

MIB, DIRECTORY = 1 << 20, sys.argv[1]
Cgroup.job_level = None  # as outside a container

def start_reading(limit="256MiB"):
    global limits, reader
    limits = MonitoredLimits(DIRECTORY, on_mount=False, memory_limit=limit, fixed_bytes=0)
    reader = limits.new_reader()
    return used()

def used(name="declared", elastic_bytes=0):
    read = limits.describe(reader.read(elastic_bytes))
    return next(x.used_bytes for x in read if x.name == name) / MIB

def by_the_kernel(key="Pss_Anon"):
    return sum(read_table(f"/proc/{pid}/smaps_rollup").get(key, 0) for pid in job_processes()) / MIB

def comes_to(mib):
    deadline = time.monotonic() + 90
    while abs(used() - mib) > 8:
        assert time.monotonic() < deadline, (used(), mib)
        time.sleep(0.005)

def stays_at(mib, seconds=0.15):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert abs((now := used()) - mib) <= 8, (now, mib)
        time.sleep(0.001)

class Fork:
    def __init__(self):
        (orders, self.orders), (self.done, done) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            os.close(self.orders)
            while order := os.read(orders, 1000):
                exec(order, globals())
                os.write(done, b".")
            os._exit(0)
        os.close(done)
        self.pid = pid

    def run(self, order):
        os.write(self.orders, order.encode())
        assert os.read(self.done, 1)

    def end(self):
        os.kill(self.pid, 9)
        os.waitpid(self.pid, 0)
"""


@pytest.fixture
def run(shm_dir, monkeypatch):
    monkeypatch.setenv("SHMBUF_DIR", shm_dir)

    def run(script):
        command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(script), shm_dir]
        done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        assert done.returncode == 0, done.stderr

    return run


def test_heaps_show_at_the_next_read_in_this_process_and_in_new_grandchildren(run):
    run("""
        start = start_reading()
        assert abs(start - by_the_kernel()) < 3
        heap = np.ones(40 * MIB, "u1")
        assert abs(used() - start - 40) < 4
        del heap
        assert abs(used(elastic_bytes=10 * MIB) - start - 10) < 4
        leak = "heap = b'x' * (50 << 20); print(flush=True); input()"
        shell = subprocess.Popen(["sh", "-c", '"$0" -Sc "$1"; true', sys.executable, leak],
                                 stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        shell.stdout.readline()
        assert 48 < used() - start < 60
        shell.communicate(b"\\n")
        assert abs(used() - start) < 4
    """)


def test_a_fork_is_no_growth_and_its_end_makes_no_room(run):
    run("""
        heap = np.ones(64 * MIB, "u1")
        early = Fork()
        start, forks = start_reading(), [early]
        assert abs(start - by_the_kernel()) < 4
        for _ in range(2):
            forks.append(Fork())
            stays_at(start)
        for fork in forks:
            fork.end()
            stays_at(start, 0.05)
    """)


@pytest.mark.parametrize(
    "loss",
    [
        "del heap",
        # Once its first thread has ended, a process shows no memory, as one that is exiting does.
        "threading.Thread(target=time.sleep, args=[99]).start(); ctypes.CDLL(None).pthread_exit(0)",
    ],
    ids=["frees", "exits"],
)
def test_a_fork_still_shares_a_heap_that_its_parent_lost_before_the_fork_was_seen(run, loss):
    run(f"""
        import threading
        def total(walk):
            heaps = meter.follow(sorted(job_processes()), walk)[0]
            return sum(size for size, _ in heaps) / MIB
        def resident(pid):
            return int(open(f"/proc/{{pid}}/statm").read().split()[1]) * mmap.PAGESIZE / MIB

        heap = np.ones(64 * MIB, "u1")
        meter, parent = shmbuf._native.HeapMeter(), Fork()
        try:
            start, before = start_reading(), resident(parent.pid)
            total(walk=True)
            parent.run("child = Fork()")
            os.write(parent.orders, {loss!r}.encode())
            while resident(parent.pid) > before - 32:
                time.sleep(0.005)
            assert total(walk=False) < start + 16
            deadline = time.monotonic() + 90
            while abs(total(walk=True) - by_the_kernel()) > 8 or used() > start + 16:
                assert time.monotonic() < deadline, (total(walk=True), used(), start)
                time.sleep(0.005)
        finally:
            parent.end()
    """)


@pytest.mark.exhaustive
def test_what_a_fork_adds_or_copies_on_write_is_growth(run):
    run("""
        heap = np.ones(64 * MIB, "u1")
        start, fork = start_reading(), Fork()
        stays_at(start)
        fork.run("more = np.ones(20 * MIB, 'u1')")
        assert abs(used() - start - 20) < 8
        fork.run("heap[: 32 * MIB] = 2")
        comes_to(start + 52)
        heap[32 * MIB :] = 3
        comes_to(start + 84)
        fork.end()
        comes_to(start)
    """)


@pytest.mark.exhaustive
def test_a_page_that_a_fork_still_holds_is_not_freed_with_the_parents(run):
    run("""
        heap = np.ones(64 * MIB, "u1")
        start, fork = start_reading(), Fork()
        stays_at(start)
        del heap
        stays_at(start)
        fork.run("del heap; used()")
        comes_to(start - 64)
    """)


@pytest.mark.exhaustive
def test_threads_and_short_lived_commands_are_no_growth(run):
    run("""
        import threading
        heap = np.ones(64 * MIB, "u1")
        start = start_reading()
        def commands():
            for _ in range(30):
                subprocess.run("true")
        thread = threading.Thread(target=commands)
        thread.start()
        while thread.is_alive():
            stays_at(start, 0.01)
    """)


@pytest.mark.exhaustive
def test_more_processes_than_are_kept_open_are_counted(run):
    run("""
        start, descriptors = start_reading("2GiB"), len(os.listdir("/proc/self/fd"))
        leak = "heap = b'x' * (2 << 20); print(flush=True); input()"
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        workers = [subprocess.Popen([sys.executable, "-Sc", leak], **pipes) for _ in range(70)]
        for worker in workers:
            worker.stdout.readline()
        comes_to(by_the_kernel())
        assert len(os.listdir("/proc/self/fd")) <= descriptors + 2 * 70 + 48
        for worker in workers:
            worker.communicate(b"\\n")
        comes_to(start)
        assert len(os.listdir("/proc/self/fd")) <= descriptors
    """)


@pytest.mark.parametrize("backing", ["shm", "anonymous"])
@pytest.mark.exhaustive
def test_the_jobs_other_arenas_count_as_they_are_now(run, backing):
    run(f"""
        spec = shmbuf.ReplaySpec({{"obs": shmbuf.Field(1022, "uint8")}}, 48 << 10)
        with shmbuf.allocate(None, {{"replay": spec}}, backing="{backing}"):
            start = start_reading()
            assert abs(start - by_the_kernel() - 48) < 3
            spans = [[int(end, 16) for end in line.split()[0].split("-")]
                     for line in open("/proc/self/maps") if " rw-s " in line]
            middle = ctypes.c_void_p(next(a for a, b in spans if b - a > 40 * MIB) + 8 * MIB)
            assert ctypes.CDLL(None).madvise(middle, 32 * MIB, mmap.MADV_REMOVE) == 0
            assert abs(used() - start + 32) < 3
    """)


@pytest.mark.exhaustive
def test_slurms_sum_of_rss_counts_a_fork_again(run, tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text("JobAcctGatherParams=OverMemoryKill\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    run("""
        heap = np.ones(64 * MIB, "u1")
        start_reading()
        before, fork = (used("slurm"), used("slurm RSS")), Fork()
        assert abs(used("slurm") - before[0]) < 8 and used("slurm RSS") > before[1] + 64
        assert abs(used("slurm RSS") - by_the_kernel("Rss")) < 4
    """)


def test_each_process_has_its_share_of_what_forks_share(run):
    run("""
        heap = np.ones(64 * MIB, "u1")
        fork, meter = Fork(), shmbuf._native.HeapMeter()
        fork.run("more = np.ones(20 * MIB, 'u1')")
        parent, child, gone = meter.measure([os.getpid(), fork.pid, 2**31 - 1])
        assert abs((child - parent) / MIB - 20) < 3 and gone == 0
        assert abs((parent + child) / MIB - by_the_kernel()) < 3
        fork.end()
    """)
