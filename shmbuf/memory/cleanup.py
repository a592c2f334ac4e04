"""The owner's side of the clean-up process, which frees its arenas if it is killed.

One such process serves all the arenas of an owner, from its first `allocate` to its exit. It is not
the owner's child and has a session of its own, so `os.wait` does not wait for it, and a signal to
the owner's process group or process tree does not reach it.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
import subprocess
import weakref

from shmbuf.memory.names import Address
from shmbuf.support.deadline import Deadline
from shmbuf.support.linux import MSG_NOSIGNAL
from shmbuf.support.locks import recording_descriptor
from shmbuf.support.own_python import own_python
from shmbuf.support.text import logger

_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "cleanup_process.py")
_START_SECONDS = 30.0
_RETRY_SECONDS = 60.0  # after a start that failed


class Registration:
    """While this object lives, the clean-up process knows of one arena."""


class _LifelongSocket(socket.socket):
    def __del__(self) -> None:
        """It is meant to be open until the program's end, so that needs no `ResourceWarning`."""
        self.close()


class _CleanupProcess:
    """Every method is called under `recording_descriptor`, so no fork copies an unknown socket."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._arenas: dict[bytes, tuple[weakref.ref[Registration], tuple[str | None, str]]] = {}
        self._next_start = Deadline(0)

    def register(self, uuid: bytes, paths: tuple[str | None, str]) -> Registration:
        for old, (reference, _) in list(self._arenas.items()):
            if reference() is None:
                self._arenas.pop(old, None)
                self._send(old, None)
        registration = Registration()
        self._arenas[uuid] = weakref.ref(registration), paths
        self._send(uuid, paths)
        return registration

    def _send(self, uuid: bytes, paths: tuple[str | None, str] | None) -> None:
        try:
            if self._socket:
                self._socket.send(marshal.dumps((uuid, paths)), MSG_NOSIGNAL)
        except OSError:  # it is dead or stopped, and its successor is told everything
            self.disconnect()

    def _is_running(self) -> bool:
        try:
            if self._socket:
                self._socket.recv(1)  # it never writes, so this returns only once it has ended
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def start_if_needed(self) -> None:
        # The death of process 1 kills everything else in its container.
        if (
            self._arenas
            and os.getpid() != 1
            and self._next_start.expired
            and not self._is_running()
        ):
            self.disconnect()
            try:
                self._start()
            except (OSError, subprocess.SubprocessError):
                self._next_start = Deadline(_RETRY_SECONDS)
                raise

    def _start(self) -> None:
        python, environment = own_python()
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours = _LifelongSocket(fileno=ours.detach())
        with contextlib.ExitStack() as on_failure, theirs:
            on_failure.enter_context(ours)
            subprocess.run(
                [python, "-S", "-P", _SCRIPT],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment,
                start_new_session=True,
                timeout=_START_SECONDS,
                check=True,
            )
            ours.settimeout(_START_SECONDS)
            for uuid, (_, paths) in list(self._arenas.items()):
                ours.send(marshal.dumps((uuid, paths)), MSG_NOSIGNAL)
            ours.setblocking(False)
            self._socket = ours
            on_failure.pop_all()

    def disconnect(self) -> None:
        """The process then ends. It leaves alone any arena whose owner is still alive."""
        ours, self._socket = self._socket, None
        if ours:
            ours.close()


_process = _CleanupProcess()


def register(uuid: bytes, address: Address | None, draft: Address) -> Registration:
    """Asks for these names to be removed if this process dies. A kept arena has no ``address``."""
    with recording_descriptor:
        registration = _process.register(uuid, (address.path if address else None, draft.path))
    keep_running()
    return registration


def keep_running() -> None:
    """Starts the process if there is none yet, or if it was killed."""
    try:
        with recording_descriptor:
            _process.start_if_needed()
    except (OSError, subprocess.SubprocessError) as error:
        logger().warning(
            "could not start the clean-up process (%s). If this process is killed, its arenas "
            "stay until `shmbuf gc` or the next allocate",
            error,
        )


def _leave_to_parent() -> None:
    """Closes the socket in a forked child, where it would hide the parent's death."""
    global _process
    _process.disconnect()
    _process = _CleanupProcess()


os.register_at_fork(after_in_child=_leave_to_parent)
