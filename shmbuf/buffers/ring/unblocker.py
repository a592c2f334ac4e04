"""A reader's thread that frees the slots which its kept views withhold from waiting writers.

The reader itself may be waiting for those writers, as at a barrier, and so never drop its views.
"""

from __future__ import annotations

import _thread
import contextlib
from typing import Any

from shmbuf import _native

_LEAST_PATIENCE_SECONDS = 0.05
# Freeing a slot copies it. Waiting about ten times as long first bounds the time spent on copies.
_PATIENCE_BYTES_PER_SECOND = 100e6


class Unblocker:
    def __init__(self, core: _native.Ring[Any], slot_bytes: int) -> None:
        self._core, self._started = core, False
        self._patience = _LEAST_PATIENCE_SECONDS + slot_bytes / _PATIENCE_BYTES_PER_SECOND
        self._running = _thread.allocate_lock()  # held until `stop`
        self._running.acquire()

    def start(self) -> None:
        """Starts the thread, once. Without it, views that outlive their block are copied."""
        if not self._started:
            with contextlib.suppress(RuntimeError):
                # A bare thread, since Ctrl-C inside `Thread.start` can leak its target for good.
                _thread.start_new_thread(self._run, ())
                self._core.allow_withholding()
            self._started = True

    def _run(self) -> None:
        while not self._running.acquire(timeout=self._patience):
            self._core.free_overdue_slots()
        self.stop()  # for a second thread, which two first reads at once can have started

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # it was stopped before
            self._running.release()
