"""Liveness, by open-file-description (OFD) locks on single bytes of an arena's file.

The kernel drops such a lock when its holder dies, in any PID namespace, and before the holder is
reaped. The peer with ticket ``n`` locks byte ``n``. The bytes for the owner, the guard and the name
come after all the tickets.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import struct
import weakref

from shmbuf._native import fork_depth
from shmbuf.errors import ShmbufError
from shmbuf.format.words import TICKET_LIMIT
from shmbuf.support.linux import F_OFD_GETLK, F_OFD_SETLK
from shmbuf.support.locks import recording_descriptor

_FLOCK = struct.Struct("hhqqi4x")
_TO_THE_END = 0  # as a lock's length

# A child shares its parent's descriptions, and would keep a dead parent's locks alive.
_open_holders: weakref.WeakSet[LockHolder] = weakref.WeakSet()


def is_locked(descriptor: int, byte: int, count: int = 1) -> bool:
    """Whether anybody locks those bytes. Locks held through ``descriptor`` itself do not show."""
    answer = fcntl.fcntl(descriptor, F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, count, 0))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def is_locked_here(descriptor: int, byte: int) -> bool:
    """Whether this process holds the lock. It tests which holder cannot see the lock as taken."""
    status = os.fstat(descriptor)
    with recording_descriptor:
        for holder in list(_open_holders):
            with contextlib.suppress(OSError):
                own = holder._descriptor
                if os.path.samestat(os.fstat(own), status) and not is_locked(own, byte):
                    return is_locked(descriptor, byte)
    return False


def has_peers(descriptor: int) -> bool:
    return is_locked(descriptor, 1, TICKET_LIMIT - 1)


class LockHolder:
    """Opens the file again, to hold locks on it.

    This open file description is never mapped, since a mapping would keep its locks after `close`.
    """

    # Not a bare descriptor, which Ctrl-C could leak, and with it the arena's memory.
    _file: io.FileIO | None = None

    def __init__(self, same_file_as: int, *, shared: bool = False) -> None:
        """``shared`` takes read locks, which exclude only write locks and need no write access."""
        self._kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        with recording_descriptor:
            _open_holders.add(self)
            self._fork_depth = fork_depth()
            try:
                self._file = io.FileIO(f"/proc/self/fd/{same_file_as}", "r" if shared else "r+")
            except FileNotFoundError:
                raise ShmbufError(
                    "shmbuf needs /proc/self/fd to hold its locks; mount /proc in this sandbox"
                ) from None

    @property
    def _descriptor(self) -> int:
        return self._file.fileno() if self._file and not self._file.closed else -1

    def take(self, byte: int) -> bool:
        try:
            self._set(self._kind, byte)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise
        return True

    def release(self, byte: int) -> None:
        if self._descriptor >= 0:  # in a cycle, the garbage collector may have closed this first
            self._set(fcntl.F_UNLCK, byte)

    def _set(self, kind: int, byte: int, count: int = 1) -> None:
        fcntl.fcntl(self._descriptor, F_OFD_SETLK, _FLOCK.pack(kind, 0, byte, count, 0))

    def sees_other_peers(self) -> bool:
        return has_peers(self._descriptor)

    def close(self) -> None:
        """Unlocks, then closes. Closing alone would leave the locks to a newly forked child."""
        with recording_descriptor:
            try:
                if self._descriptor >= 0 and self._fork_depth == fork_depth():
                    self._set(fcntl.F_UNLCK, 0, _TO_THE_END)
            finally:
                if self._file:
                    self._file.close()

    def __del__(self) -> None:
        self.close()


def _close_inherited() -> None:
    # Close, never unlock: that would release the parent's locks too.
    for holder in list(_open_holders):
        holder.close()


os.register_at_fork(after_in_child=_close_inherited)
