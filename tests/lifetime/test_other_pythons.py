"""Pythons that were built otherwise than the one that runs the tests."""

import re
import subprocess
import sys
from pathlib import Path

import shmbuf

ROOT = Path(__file__).resolve().parents[2]
MODULES = "os|fcntl|mmap|errno|signal|resource|socket|select|time"
# What POSIX or a C library of 2005 defines, and so every build of Python.
EVERYWHERE = re.compile(
    r"errno\.E[A-Z0-9]+|signal\.SIG\w+|signal\.ITIMER_\w+|resource\.(RLIMIT_(AS|FSIZE|NOFILE|CORE)"
    r"|RLIM_INFINITY|RUSAGE_(SELF|CHILDREN))|fcntl\.(LOCK_\w+|F_(UN|WR|RD)LCK)|select\.POLL(IN|HUP)"
    r"|socket\.(AF_UNIX|SOCK_SEQPACKET)"
    r"|mmap\.(PAGESIZE|MAP_(PRIVATE|SHARED|ANONYMOUS)|PROT_\w+|ACCESS_\w+)|time\.CLOCK_MONOTONIC"
    r"|os\.(O_(CREAT|EXCL|RDONLY|RDWR|WRONLY|APPEND|TRUNC|DIRECTORY|NOFOLLOW|NONBLOCK)|[RWXF]_OK"
    r"|POSIX_FADV_\w+|ST_RDONLY|SEEK_(SET|CUR|END)|W[A-Z]+|P_(ALL|PID|PGID)|EX_\w+|CLD_\w+|F_TEST)"
)


def test_no_constant_is_taken_from_python_that_a_build_may_lack():
    taken = {
        constant
        for path in Path(shmbuf.__file__).parent.rglob("*.py")
        for constant in re.findall(rf"(?<![\w.])(?:{MODULES})\.[A-Z][A-Z_0-9]+\b", path.read_text())
    }
    assert "os.O_RDWR" in taken
    assert not {name for name in taken if not EVERYWHERE.fullmatch(name)}, "use support/linux.py"


def test_the_numbers_are_those_of_a_python_that_has_them():
    import fcntl
    import mmap
    import os

    from shmbuf.support import linux

    known = vars(os) | vars(fcntl) | vars(mmap)
    ours = {name: value for name, value in vars(linux).items() if name.isupper()}
    assert ours == {name: known.get(name, value) for name, value in ours.items()}


def test_a_run_works_without_linuxs_own_constants(tmp_path):
    program = """
import fcntl, mmap, os, sys
for module in (os, fcntl, mmap):
    for name in dir(module):
        if name.startswith(("O_TMPFILE", "O_PATH", "F_OFD_", "MADV_", "MFD_", "memfd_", "pidfd_")):
            delattr(module, name)
import shmbuf
with shmbuf.allocate(None, {"r": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 1 << 20)}) as arena:
    shmbuf.attach(arena.name).replay().add_one({"x": 3.0})
    arena.save(sys.argv[1])
with shmbuf.restore(None, sys.argv[1]) as arena:
    assert arena.replay().sample(1)["x"][0] == 3
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "saved"], check=True)


def test_building_for_free_threaded_python_says_what_to_use():
    program = """
import runpy, sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
runpy.run_path("setup.py")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("shmbuf does not support free-threaded Python")
