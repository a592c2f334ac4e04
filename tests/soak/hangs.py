"""Tells a hang from starvation, and shows where each process is.

The kernel counts how long each thread has run, and how long it has waited for a processor. Time
spent waiting for one says nothing about the library, so it does not use up the patience.
"""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

_LOOK_SECONDS = 1.0
# Of the patience. A peer that has run this long has had its chance to end the others' wait.
_FAIR_SHARE = 0.1


class Hang(Exception):
    pass


class Seconds(NamedTuple):
    running: float = 0
    queued: float = 0


def _stat(folder):
    """Returns the state, the parent and so on."""
    return (folder / "stat").read_text().rpartition(") ")[2].split()


def _descendants():
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(folder.name)] = int(_stat(folder)[1])
    found = [os.getpid()]
    for pid in found:  # which grows meanwhile
        found += [child for child, parent in parents.items() if parent == pid]
    return found[1:]


def _threads():
    """Returns the times of every descendant's threads, by pid and by folder in /proc."""
    threads = {}
    for pid in _descendants():
        with contextlib.suppress(OSError):
            for folder in Path(f"/proc/{pid}/task").iterdir():
                nanoseconds = (folder / "schedstat").read_text().split()[:2]
                threads[pid, folder] = Seconds(*(int(each) / 1e9 for each in nanoseconds))
    return threads


class Wait:
    """One wait for late processes. Most are over before it first looks at them."""

    def __init__(self, patience):
        self.patience, self.next_look = patience, time.monotonic() + _LOOK_SECONDS
        self.started, self.first = None, {}
        self.seconds, self.spent = 0.0, {}
        self.starved = False

    def has_hung(self, late_pids):
        """Whether the late have run or slept for all the patience, and no other was starved."""
        if (now := time.monotonic()) < self.next_look:
            return False
        self.next_look, threads = now + _LOOK_SECONDS, _threads()
        if self.started is None:
            self.started, self.first = now, threads
        self.seconds = now - self.started
        for thread, (running, queued) in threads.items():
            first = self.first.get(thread, Seconds())
            threads[thread] = Seconds(running - first.running, queued - first.queued)
        self.spent = threads
        return self.seconds >= self.patience and all(
            self.seconds - spent.queued >= self.patience
            or (pid not in late_pids and spent.running >= _FAIR_SHARE * self.patience)
            for (pid, _), spent in threads.items()
        )

    def has_just_starved(self):
        """True once, when a wait that is no hang yet has lasted twice the patience."""
        if self.starved or self.seconds < 2 * self.patience:
            return False
        self.starved = True
        return True

    def report(self, names, stacks):
        lines = [f"In the last {self.seconds:.0f} s, at a load of {os.getloadavg()[0]:.1f}:"]
        for (pid, folder), spent in self.spent.items():
            with contextlib.suppress(OSError):
                lines.append(
                    f"  {names.get(pid, 'another process'):24} {pid}/{folder.name}: "
                    f"ran {spent.running:.2f} s, waited {spent.queued:.2f} s for a processor, "
                    f"state {_stat(folder)[0]} in {(folder / 'wchan').read_text()}"
                )
        for pid in dict.fromkeys(pid for pid, _ in self.spent if stacks):
            lines += [f"\n== {names.get(pid, 'another process')}, pid {pid}", _stacks(pid)]
        return "\n".join(lines)


def _stacks(pid):
    """Returns the Python and native frames of every thread, also of a stopped process."""
    if not (py_spy := shutil.which("py-spy", path=sysconfig.get_path("scripts"))):
        return "Install py-spy to see its stacks."
    command = [py_spy, "dump", "--pid", str(pid)]
    output = ""
    # Native frames need ptrace, which may be forbidden, and which cannot stop a stopped process.
    for option in ("--native", "--nonblocking"):
        with contextlib.suppress(subprocess.TimeoutExpired):
            done = subprocess.run([*command, option], capture_output=True, text=True, timeout=20)
            output = done.stdout + done.stderr
            if not done.returncode:
                break
    return output
