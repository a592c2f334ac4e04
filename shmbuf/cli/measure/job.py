"""Runs a command under a `Meter`, until it and its orphans have ended."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from shmbuf.budget.limits.kernel_files import read_table
from shmbuf.cli.measure.meter import Meter
from shmbuf.cli.measure.signals import ENDING, Received, SignalRelay
from shmbuf.errors import ShmbufError

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# How long orphans get to end by themselves, after a job that was killed or told to end.
_GRACE_SECONDS = 2.0
_libc = ctypes.CDLL(None, use_errno=True)


class CannotStart(ShmbufError):
    """The command could not be run. As in a shell, ``exit_status`` is 127 if missing, or 126."""

    def __init__(self, program: str, error: OSError) -> None:
        missing = not program or (error.errno == errno.ENOENT and not shutil.which(program))
        if missing:
            cause = "there is no such command. Check its name and PATH"
            if len(program.split()) > 1:
                cause += ", and give its arguments as words of their own, or use `sh -c`"
            elif program and os.path.isfile(program):
                cause += f", or write ./{program}"
        elif error.errno == errno.ENOENT:
            cause = "the interpreter in its #! line is missing"
        elif error.errno in (errno.EACCES, errno.ENOEXEC) and not os.path.isdir(program):
            cause = (
                f"{error.strerror}. Put its interpreter first, as in `python train.py`, or give it "
                "a #! line and `chmod +x`"
            )
        else:
            cause = "it is a directory" if os.path.isdir(program) else str(error.strerror)
        super().__init__(f"cannot run {program!r:.200}: {cause}")
        self.exit_status = 127 if missing else 126


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(*map(ctypes.c_ulong, (option, value, 0, 0, 0))):
        raise OSError(number := ctypes.get_errno(), f"prctl: {os.strerror(number)}")


def _die_with_parent() -> None:
    """Asks the kernel to kill this child when its parent dies, since SIGKILL cannot be relayed."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _oom_kills() -> int:
    return read_table("/proc/vmstat").get("oom_kill", 0)


class Job(contextlib.ExitStack):
    """A running command. Until this is closed, our signals are passed on to it and do not end us.

    ``stdout`` is the descriptor for the command's standard output, if not this process's.
    """

    def __init__(self, command: Sequence[str], stdout: int | None = None) -> None:
        super().__init__()
        self.command = list(command)
        self.return_code: int | None = None  # negative for a signal, as in `subprocess`
        self.interrupted = False  # by a Ctrl-C that the whole process group got
        self.oom_kills = 0  # on the whole machine, while it ran
        self._give_up_at = math.inf
        self._told_to_end = False
        with contextlib.ExitStack() as stack:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
            self._signals = stack.enter_context(SignalRelay(_die_with_parent))
            self._oom_kills_before = _oom_kills()
            self.meter = Meter()
            missed = self._signals.wait(0)
            try:
                self._child = subprocess.Popen(
                    self.command, stdout=stdout, close_fds=False, preexec_fn=_die_with_parent
                )
            except OSError as error:
                raise CannotStart(self.command[0], error) from None
            for received in missed:
                self._pass_on(received._replace(to_all=False))
            self.push(stack.pop_all())

    @property
    def exit_status(self) -> int:
        """The command's exit status, or 128 plus the number of the signal that killed it."""
        assert self.return_code is not None
        return self.return_code if self.return_code >= 0 else 128 - self.return_code

    def follow(self, on_waiting: Callable[[int], None]) -> None:
        """Samples until the command and its orphans have ended.

        If orphans outlast the command, ``on_waiting`` is called once with their number.
        """
        sample_at, tell_at = 0.0, math.inf
        while True:
            if self._reap():
                sample_at, tell_at = 0.0, time.monotonic() + _GRACE_SECONDS
            if time.monotonic() >= sample_at:
                pause = self.meter.sample()
                sample_at = time.monotonic() + pause
            left = self.meter.tree.processes
            if self.return_code is not None and not left and not self.meter.tree.has_newcomers():
                break
            if (now := time.monotonic()) >= self._give_up_at:
                break
            if now >= tell_at and self._give_up_at == math.inf:
                on_waiting(len(left))
                tell_at = math.inf
            wake_at = min(sample_at, self._give_up_at, tell_at if now < tell_at else math.inf)
            for received in self._signals.wait(max(0, wake_at - now)):
                self._pass_on(received)
        self.oom_kills = _oom_kills() - self._oom_kills_before

    def _reap(self) -> bool:
        """Collects the children and orphans that have ended. Returns whether the command has."""
        ended = False
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = reaped
                # A child inherits this process's peak RSS, so only a higher peak is the child's
                # own. Ours is read from /proc, since our ru_maxrss includes our parent's.
                if usage.ru_maxrss << 10 > read_table("/proc/self/status").get("VmHWM", 0):
                    self.meter.note_end(pid, usage.ru_maxrss << 10, os.WIFSIGNALED(status))
                if pid == self._child.pid:
                    self.return_code = self._child.returncode = os.waitstatus_to_exitcode(status)
                    ended = True
        if ended and (self._told_to_end or self.exit_status > 128):
            self._give_up_at = time.monotonic() + _GRACE_SECONDS
        return ended

    def _pass_on(self, received: Received) -> None:
        """Sends a signal on to the command or, if that has ended, to the orphans that it left."""
        targets = [self._child.pid]
        if self.return_code is not None:
            targets = self.meter.tree.own_children()
        for pid in targets:  # none has been reaped, so no pid has been reused
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if not (received.to_all and os.getpgid(pid) == os.getpgrp()):
                    os.kill(pid, received.number)
        if received.number in ENDING:
            self._told_to_end = True
            self.interrupted |= received == (signal.SIGINT, True)
            if self.return_code is not None:
                self._give_up_at = min(self._give_up_at, time.monotonic() + _GRACE_SECONDS)
