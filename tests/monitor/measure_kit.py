"""Runs small programs under ``shmbuf measure``."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

MIB = 1 << 20
MEASURE = [sys.executable, "-m", "shmbuf", "measure"]
PRELUDE = """
import mmap, os, signal, subprocess, sys, time
MIB = 1 << 20
def heap(mebibytes): return bytearray(b"x") * (mebibytes * MIB)
MEASURING = os.getppid()
def sleeps():
    with open(f"/proc/{MEASURING}/status") as status:
        return [line for line in status if line.startswith("voluntary")]
def hold():
    "Lasts for 1.5 s, and for five of the command's sleeps, of which one follows each sample."
    for _ in range(5):
        before = sleeps()
        time.sleep(0.3)
        while sleeps() == before:
            time.sleep(0.01)
def child(work):
    if not (pid := os.fork()):
        work()
        os._exit(0)
    return pid
"""


def program(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def run(*arguments, **options):
    return subprocess.run([*MEASURE, *arguments], capture_output=True, text=True, **options)


def measured(source, status=0):
    done = run("--json", "--", *program(source))
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@contextlib.contextmanager
def started(source, **options):
    """Yields the running command, in a session of its own, and the job's first line of output."""
    with subprocess.Popen(
        [*MEASURE, "--json", "--", *program(source)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    ) as command:
        try:
            yield command, command.stderr.readline()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
