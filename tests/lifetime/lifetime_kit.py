"""Specs and process helpers for the tests in this folder."""

import contextlib
import gc
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import unittest
from pathlib import Path

import numpy as np
import psutil
from processes import running, without_cleanup

import shmbuf

PATIENCE = 30
FIELDS = {"x": shmbuf.Field((4,), dtype="int64")}
SPECS = {
    "replay": shmbuf.ReplaySpec(FIELDS, 64, writers=2),
    "ring": shmbuf.RingSpec(FIELDS, slots=2),
    "policy": shmbuf.WeightsSpec(FIELDS),
}


def rows(*numbers):
    return {"x": np.repeat(np.array(numbers, np.int64)[:, None], 4, axis=1)}


def held(replay):
    """The numbers of all rows, each checked to be whole."""
    chunks = [chunk["x"] for chunk in replay.export()]
    assert all((x == x[:, :1]).all() for x in chunks)
    return sorted(int(number) for x in chunks for number in x[:, 0])


def put(ring, number, timeout=PATIENCE):
    with ring.write(timeout=timeout) as slot:
        slot["x"][:] = number


def take(ring, timeout=PATIENCE):
    with ring.read(timeout=timeout) as slot:
        (number,) = set(slot["x"].tolist())
        return number


@contextlib.contextmanager
def holding(act, *, cleaned_up=False):
    """A child that runs ``act`` and then sleeps with what it returned, until it is killed.

    Unless it is ``cleaned_up`` after, any arena that it owns is left behind.
    """
    ready = multiprocessing.get_context("fork").Event()

    def hold():
        if not cleaned_up:
            without_cleanup()
        kept = act()  # noqa: F841
        ready.set()
        signal.pause()

    with running(hold) as process:
        while not ready.wait(0.05):
            assert process.is_alive()
        yield process


def killed_after(act):
    with holding(act):
        pass


def kill(process):
    process.kill()
    process.join()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def python(source, *prefix):
    """Runs a program that shares nothing with this one but the environment."""
    start = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
    start += f"sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
    command = [*prefix, sys.executable, "-c", start + textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def unshare(*options):
    """The start of a command line for new namespaces."""
    command = ["unshare", "--map-root-user", *options]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        raise unittest.SkipTest("this machine allows no user namespaces")
    return command


def used_bytes(directory):
    status = os.statvfs(directory)
    return (status.f_blocks - status.f_bfree) * status.f_frsize


MIB = 1 << 20


def sized(size):
    return {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(1024, "uint8")}, size // 1024)}


def segments():
    """The resident bytes of each System V segment, by its id.

    A process's segments outlast even its `join` while somebody reads its files in /proc.
    """
    heading, *lines = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    return {int(line[1]): int(line[heading.index("rss")]) for line in lines}


_CONTAINER = """
import contextlib, json, os, subprocess
import numpy as np, shmbuf
from lifetime_kit import *
from processes import eventually
from shmbuf.budget.limits.cgroup import Cgroup
Cgroup.job_level = None  # or in a real container a declared limit would count the other tests
os.environ.pop("SHMBUF_DIR")
os.environ.pop("SHMBUF_BACKING", None)
subprocess.run("mount -t tmpfs -o size=64m tmpfs /dev/shm".split(), check=True)
"""


def in_container(source):
    """Runs a program with a 64 MiB /dev/shm and an IPC namespace, both of its own."""
    prelude = _CONTAINER + "import pytest\n" * ("pytest" in source)  # which is slow to import
    result = python(prelude + textwrap.dedent(source), *unshare("--mount", "--ipc"))
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def command(*arguments):
    """What a ``shmbuf`` command prints with ``--json``."""
    from click.testing import CliRunner

    from shmbuf.cli import _shmbuf

    result = CliRunner().invoke(_shmbuf, [*arguments, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    result.exc_info = None
    gc.collect()  # or this process would go on mapping what the command did
    return json.loads(result.stdout)


def file_bytes(specs):
    """What such an arena takes of the mount, on the backing that the tests run on."""
    limits = shmbuf.plan(specs).to_dict()["limits"]
    return next(limit["needed_bytes"] for limit in limits if limit["name"] == "mount")


def cleanup_processes():
    """The clean-up processes that have this test's directory in their environment."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_one = "".join(process.cmdline()).endswith("/cleanup_process.py")
            if is_one and process.environ().get("SHMBUF_DIR") == os.environ["SHMBUF_DIR"]:
                found.append(process)
    return found
