"""Counts the owner's `multiprocessing` children that fail before they join the arena.

They leave no trace in the arena, so without this count a learner would wait for them for ever.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import weakref
from typing import TYPE_CHECKING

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
        segment.control[FAILED_WORKERS] = 0

    def check(self) -> None:
        # Asking for an exit code reaps the child. These ended a round ago, so that by now no other
        # thread is in the middle of a `join` that this would upset.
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


def _has_ended(pid: int) -> bool:
    return not os.path.exists(f"/proc/{pid}/exe")  # which a zombie does not have
