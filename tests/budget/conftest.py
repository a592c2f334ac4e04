import os
import subprocess
import sys
import textwrap

import pytest

from shmbuf.budget.limits import kernel_files
from shmbuf.testing import pretend_limits

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
TOP = "/sys/fs/cgroup"


@pytest.fixture(autouse=True)
def no_stated_limits(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SHMBUF_")):
            monkeypatch.delenv(name)


class Tree:
    """The /proc and /sys of a machine that is not this one. Sizes are in GiB."""

    def __init__(self, root):
        self.root = root
        self.host(700, available=690)

    def write(self, path, content):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else os.fsencode(f"{content}\n"))

    def host(self, total, available):
        lines = f"MemTotal: {total << 20} kB\nMemFree: 1 kB\nMemAvailable: {available << 20} kB"
        self.write("/proc/meminfo", lines)

    def member(self, cgroup, *mounts):
        self.write("/proc/self/cgroup", cgroup)
        self.write("/proc/self/mountinfo", "\n".join(mounts))

    @staticmethod
    def v2_mount(root="/", point=TOP):
        return f"30 24 0:26 {root} {point} rw,nosuid shared:4 master:1 - cgroup2 cgroup2 rw"

    @staticmethod
    def v1_mount(root="/", point=f"{TOP}/memory", controllers="memory"):
        return f"40 36 0:36 {root} {point} rw,relatime - cgroup cgroup rw,{controllers}"

    def v2(self, path, limit=None, *, heap=0, shmem=0, cache=0, dirty=0, high=None):
        heap, shmem, cache, dirty = (int(size * GIB) for size in (heap, shmem, cache, dirty))
        self.write(f"{path}/memory.max", int(limit * GIB) if limit else "max")
        self.write(f"{path}/memory.high", int(high * GIB) if high else "max")
        self.write(f"{path}/memory.current", heap + shmem + cache)
        self.write(
            f"{path}/memory.stat",
            f"anon {heap}\nfile {cache + shmem}\nshmem {shmem}\nfile_dirty {dirty}\n"
            f"inactive_anon {heap + shmem}\ninactive_file {cache // 4}\n"
            f"active_file {cache - cache // 4}",
        )

    def v1(self, path, limit=None, *, heap=0, shmem=0, cache=0, inherited=None):
        heap, shmem, cache = (int(size * GIB) for size in (heap, shmem, cache))
        caps = [int(cap * GIB) for cap in (limit, inherited) if cap]
        self.write(f"{path}/memory.limit_in_bytes", int(limit * GIB) if limit else V1_UNLIMITED)
        self.write(f"{path}/memory.soft_limit_in_bytes", 4096)
        self.write(f"{path}/memory.usage_in_bytes", heap + shmem + cache)
        self.write(
            f"{path}/memory.stat",
            f"cache 0\nactive_file 0\nhierarchical_memory_limit {min(caps, default=V1_UNLIMITED)}\n"
            f"total_cache {cache + shmem}\ntotal_shmem {shmem}\ntotal_rss {heap}\n"
            f"total_inactive_file {cache // 4}\ntotal_active_file {cache - cache // 4}",
        )

    def container(self, limit=None, **usage):
        self.member("0::/", self.v2_mount())
        self.v2(TOP, limit, **usage)


@pytest.fixture
def tree(tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("machine")
    monkeypatch.setattr(kernel_files, "ROOT", str(root))
    with pretend_limits(shm_size="1Ti"):
        yield Tree(root)


@pytest.fixture(scope="session")
def can_mount():
    command = ["unshare", "-Urm", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("user namespaces are not available, so no private tmpfs can be mounted")


_PRELUDE = """
import os, subprocess, time, shmbuf
os.environ["SHMBUF_BACKING"] = "shm"
MIB = 1 << 20
def rows(size):
    return {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(1022, "uint8")}, size // 1024)}
def mount(options):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "/dev/shm"], check=True)
def used():
    status = os.statvfs("/dev/shm")
    return (status.f_blocks - status.f_bfree) * status.f_frsize

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.005)

def address_space():
    "Returns its size once closed arenas' threads have ended, whose stacks the next ones reuse."
    until(lambda: len(os.listdir("/proc/self/task")) == 1)
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * os.sysconf("SC_PAGESIZE")
"""


@pytest.fixture
def with_own_mounts(can_mount):
    """Runs a script that can call ``mount(options)`` for a /dev/shm of its own, and stays on it."""

    def run(script):
        prelude = _PRELUDE + "import pytest\n" * ("pytest" in script)  # which is slow to import
        command = ["unshare", "-Urm", sys.executable, "-c", prelude + textwrap.dedent(script)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run
