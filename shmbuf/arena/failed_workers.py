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

# SIGTERM is the parent's own `terminate`, as at the end of `with Pool()`.
_NO_FAILURE = (None, 0, -signal.SIGTERM)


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
        for child in self._ended:
            with contextlib.suppress(ValueError):  # the user has closed it
                if _exit_code(child) not in _NO_FAILURE:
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


def _exit_code(child: BaseProcess) -> int | None:
    """Reads it without reaping the child, which would leave another thread's `join` without it.

    Only a fork server's child has to be asked. It ended a round ago, so a `join` that was waiting
    for it has returned by now.
    """
    try:
        return _peek_exit_code(child.pid or 0)
    except ChildProcessError:
        return child.exitcode


def _peek_exit_code(pid: int) -> int | None:
    """Returns None while the child runs, and the negative number of a signal that ended it."""
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    if end is None:
        return None
    return end.si_status if end.si_code == os.CLD_EXITED else -end.si_status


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
        if _peek_exit_code(pid) in _NO_FAILURE:
            return False
    except ChildProcessError:
        return False
    name = read_text(f"/proc/{pid}/comm") or ""
    return name.startswith("python") or name == read_text("/proc/self/comm")


def _has_ended(pid: int) -> bool:
    return not os.path.exists(f"/proc/{pid}/exe")  # which a zombie does not have
