"""Counts the owner's Python children that fail before they join the arena.

They leave no trace in the arena, so without this count a learner would wait for them for ever.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import weakref
from typing import TYPE_CHECKING

from shmbuf.budget.limits.kernel_files import read_text, subdirectories
from shmbuf.format.words import FAILED_WORKERS
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess


class FailedWorkers:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._settled = weakref.WeakSet(c for c, pid in _children().items() if _has_ended(pid))
        self._running: dict[BaseProcess, int] = {}
        self._ended: list[BaseProcess] = []
        self._zombies = self._settled_zombies = _failed_zombies()
        segment.control[FAILED_WORKERS] = 0

    def check(self) -> None:
        self._check_processes()
        self._check_zombies()

    def _check_zombies(self) -> None:
        """Counts failed children of `subprocess` or `os.fork` that nobody has waited for.

        A program that does wait for its children learns of their failure by itself.
        """
        before, self._zombies = self._zombies, _failed_zombies()
        lasting = before & self._zombies  # the guard's supervisor reaps it within a round
        new, self._settled_zombies = lasting - self._settled_zombies, lasting
        if new:
            new -= {*_children().values(), *peer_table.pids_seen(self._segment)}
            self._segment.control.add(FAILED_WORKERS, len(new))

    def _check_processes(self) -> None:
        # Asking for an exit code reaps the child, which could upset another thread's `join` on it.
        # These children ended a round ago, so any such `join` has returned by now.
        for child in self._ended:
            with contextlib.suppress(ValueError):  # the user has closed it
                # SIGTERM is the parent's own `terminate`, as at the end of `with Pool()`.
                if child.exitcode not in (None, 0, -signal.SIGTERM):
                    self._segment.control.add(FAILED_WORKERS, 1)
        self._ended = []
        self._running |= {c: pid for c, pid in _children().items() if c not in self._settled}
        if not self._running:
            return
        ended = {child for child, pid in self._running.items() if _has_ended(pid)}
        joined = peer_table.pids_seen(self._segment)
        for child, pid in list(self._running.items()):
            if pid in joined or child in ended:
                self._settled.add(child)
                del self._running[child]
                if pid not in joined:
                    self._ended.append(child)


def _children() -> dict[BaseProcess, int]:
    """The processes that this one has started. `active_children` would omit those that ended."""
    found = {}
    module = sys.modules.get("multiprocessing.process")
    with contextlib.suppress(RuntimeError):  # another thread has made one meanwhile
        for child in list(getattr(module, "_dangling", ())):
            with contextlib.suppress(ValueError):  # the user has closed it
                if getattr(child, "_parent_pid", None) == os.getpid() and child.pid:
                    found[child] = child.pid
    return found


def _failed_zombies() -> set[int]:
    """The children that ran Python and failed, and that nobody has waited for."""
    try:
        if not os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return set()
    except ChildProcessError:
        return set()
    lists = (read_text(f"{thread}/children") or "" for thread in subdirectories("/proc/self/task"))
    return set(filter(_is_failed_python, map(int, " ".join(lists).split())))


def _is_failed_python(pid: int) -> bool:
    try:
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    if not end or end.si_status == (0 if end.si_code == os.CLD_EXITED else signal.SIGTERM):
        return False
    name = read_text(f"/proc/{pid}/comm") or ""
    return name.startswith("python") or name == read_text("/proc/self/comm")


def _has_ended(pid: int) -> bool:
    return not os.path.exists(f"/proc/{pid}/exe")  # which a zombie does not have
