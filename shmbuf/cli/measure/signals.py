"""Passes signals on to a job, except those that the job has received directly.

The job stays in this process's group, so that it can read the terminal. Ctrl-C, `killpg` and a
scheduler that signals all of a job then reach both, and a second copy could cut short the job's
last checkpoint. An idle child, the witness, gets those signals too, and tells them apart from one
that was sent to this process alone.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_PING = signal.SIGRTMIN  # delivered after any of the others that is pending
# A scheduler signals one process after another. Signals this close count as one.
_SAME_SENDING_SECONDS = 0.1
_WITNESS_TIMEOUT_SECONDS = 30.0
_WITNESS = """
import _signal, os, sys
while True: os.write(1, bytes([_signal.sigwait(map(int, sys.argv[1:]))]))
"""


class Received(NamedTuple):
    number: int
    to_all: bool  # the witness got it too


class SignalRelay(contextlib.ExitStack):
    """Catches signals until it is closed. ``prepare`` runs in the witness before it starts."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()
        # A signal that is ignored, as under nohup, stays ignored so that the job inherits that.
        caught = [n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
        self._own, wake = os.pipe()
        for descriptor in (self._own, wake):
            os.set_blocking(descriptor, False)
            self.callback(os.close, descriptor)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wake, warn_on_full_buffer=False))
        for number in (*caught, signal.SIGCHLD):
            self.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        watched = [*caught, _PING]

        def prepare_witness() -> None:
            signal.pthread_sigmask(signal.SIG_BLOCK, watched)
            prepare()

        python = os.path.realpath(sys.executable)
        self._witness = subprocess.Popen(
            [python, "-I", "-S", "-c", _WITNESS, *(str(int(number)) for number in watched)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=prepare_witness,
        )
        self.enter_context(self._witness)
        self.callback(self._witness.kill)
        assert self._witness.stdout
        self._reports = [self._witness.stdout.fileno()]  # empty once the witness is gone
        self._witnessed: dict[int, float] = {}
        self._catch_up()

    def wait(self, seconds: float) -> list[Received]:
        """Sleeps until a signal comes, a child ends, or the time is up."""
        ready = select.select([self._own, *self._reports], [], [], seconds)[0]
        numbers = [n for n in self._read_own() if n != signal.SIGCHLD]
        if not numbers:
            if self._reports and self._reports[0] in ready:
                self._read_reports()
            return []
        since = time.monotonic() - 5 * _SAME_SENDING_SECONDS
        time.sleep(_SAME_SENDING_SECONDS)
        self._catch_up()
        # `timeout` signals its child and then its group, which is one request.
        numbers += [n for n in self._read_own() if n != signal.SIGCHLD]
        self._catch_up()
        return [Received(n, self._witnessed.pop(n, 0) > since) for n in dict.fromkeys(numbers)]

    def _read_own(self) -> bytes:
        with contextlib.suppress(BlockingIOError):
            return os.read(self._own, 4096)
        return b""

    def _read_reports(self) -> bytes:
        if not (numbers := os.read(self._reports[0], 4096)):
            self._reports = []
        self._witnessed.update(dict.fromkeys(numbers, time.monotonic()))
        return numbers

    def _catch_up(self) -> None:
        """Returns once the witness has reported all that it has been sent."""
        self._witness.send_signal(_PING)
        while self._reports and select.select(self._reports, [], [], _WITNESS_TIMEOUT_SECONDS)[0]:
            if _PING in self._read_reports():
                return
