"""The owner's side of the guard: starts its process, starts it again if it dies, and stops it."""

from __future__ import annotations

import logging
import signal
import subprocess

from shmbuf.format.words import GUARD_RESTARTS, PEER_IS_GUARD, PEER_TICKET
from shmbuf.guard.dumper import poll_while_dump_advances
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.support.deadline import Deadline, poll
from shmbuf.support.own_python import own_python

_log = logging.getLogger("shmbuf")
_START_SECONDS = 30.0
_STOP_SECONDS = 5.0
_LONGEST_BACKOFF_SECONDS = 60.0


class GuardSupervisor:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._process: subprocess.Popen[bytes] | None = None
        self._backoff = 0.0
        self._next_start = Deadline(0)

    def _running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Starts the guard and waits until it runs, unless an adopted arena still has one."""
        if not self._segment.has_guard:
            self._spawn()
            poll(lambda: self._is_listed() or not self._running(), _START_SECONDS)

    def _is_listed(self) -> bool:
        """Whether the table of peers shows a live guard, which it does after the guard's lock."""
        return any(
            entry[PEER_IS_GUARD] and self._segment.is_alive(entry[PEER_TICKET])
            for entry in peer_table.entries(self._segment)
        )

    def _spawn(self) -> None:
        address = self._segment.address
        uuid = self._segment.header.uuid.hex()
        command = ["-P", "-m", "shmbuf", "guard", address.name, "--quiet", "--uuid", uuid]
        try:
            python, environment = own_python()
            self._process = subprocess.Popen(
                [python, *command, "--directory", address.directory],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=environment,
                # Only the owner should get Ctrl-C. But a Unix session of its own would undo the
                # guard's low priority: Linux's autogroups share the processors equally among
                # sessions.
                process_group=0,
            )
        except OSError as error:
            _log.error(
                "could not start the guard of arena %r: %s; start `shmbuf guard` yourself",
                address.name,
                error,
            )

    def restart_if_dead(self) -> None:
        if self._segment.has_guard:
            self._backoff = 0.0
        elif not self._running() and self._next_start.expired:
            _log.warning(
                "the guard of arena %r is gone, and is being started again; meanwhile readers "
                "scan for themselves",
                self._segment.address.name,
            )
            self._backoff = min(2 * self._backoff + 0.5, _LONGEST_BACKOFF_SECONDS)
            self._next_start = Deadline(self._backoff)
            self._segment.control.add(GUARD_RESTARTS, 1)
            self._spawn()

    def stop(self) -> None:
        """Stops the guard, after its last pass and any dump that is due."""
        if self._process is None:
            return
        try:
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)
            poll_while_dump_advances(self._segment, lambda: not self._running(), _STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()

    def disown(self) -> None:
        """Forgets the process in a forked child, since only the parent can wait for it."""
        if self._process is not None:
            self._process.returncode = 0
