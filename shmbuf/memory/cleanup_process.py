"""The clean-up process, which removes an owner's arenas once that owner has died.

`cleanup.py` runs this file as a script. It imports neither shmbuf nor NumPy while it waits, and has
no arena open. Its standard input is a socket, on which the owner describes its arenas, and
which the kernel closes however the owner ends.

A scheduler may kill what is left of a job as soon as its main process has ended. So the names are
removed at once, by code that is already loaded.
"""

import fcntl
import io
import marshal
import os
import struct
import time

# Copies from `shmbuf.format` and `shmbuf.support.linux`. A test compares them.
UUID_OFFSET = 32
OWNER_BYTE = 1 << 30
NAME_BYTE = OWNER_BYTE + 2
F_OFD_GETLK = 36
F_OFD_SETLK = 37

_FLOCK = struct.Struct("hhqqi4x")
_LONGEST_MESSAGE = 1 << 16
_PATIENCE_SECONDS = 2.0


def _detach() -> None:
    """Becomes an orphan that only SIGKILL ends. The owner waits for the process that it started."""
    import _signal  # type: ignore[import-not-found]  # `signal` would double the start-up time

    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    if os.fork():
        os._exit(0)


def _listen() -> dict[bytes, tuple[str | None, str]]:
    """Waits for the owner's end. Returns each arena's path, unless it is kept, and its draft's."""
    arenas = {}
    while message := os.read(0, _LONGEST_MESSAGE):
        uuid, paths = marshal.loads(message)
        arenas[uuid] = paths
        if paths is None:
            del arenas[uuid]
    return arenas


def _write_lock(byte: int, count: int = 1) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, 0, byte, count, 0)


class _Arena:
    """An arena of the owner's that still has its name."""

    def __init__(self, path: str, uuid: bytes) -> None:
        """Raises `OSError` if the name is gone, or is a successor's."""
        self._path = path
        self._file = io.FileIO(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+")
        if os.pread(self._file.fileno(), len(uuid), UUID_OFFSET) != uuid:
            raise FileNotFoundError(path)
        self._removed = False

    def _is_locked(self, byte: int, count: int = 1) -> bool:
        answer = fcntl.fcntl(self._file, F_OFD_GETLK, _write_lock(byte, count))
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    def try_to_free(self) -> bool:
        """Returns whether its name is gone and its peers have left, and so its memory is free."""
        # The kernel may close a dying owner's socket before it drops that owner's lock.
        if not (self._removed or self._is_locked(OWNER_BYTE)):
            self._removed = self._try_to_remove()
        return self._removed and not self._is_locked(1, OWNER_BYTE - 1)

    def _try_to_remove(self) -> bool:
        """Follows the rules of `Address.remove`, which spare a successor."""
        try:
            fcntl.fcntl(self._file, F_OFD_SETLK, _write_lock(NAME_BYTE))
            if os.path.samestat(os.lstat(self._path), os.fstat(self._file.fileno())):
                os.unlink(self._path)
        except BlockingIOError:  # another process is removing it, and might be killed first
            return False
        except OSError:
            pass
        return True


def _free(names: list[tuple[str, bytes]]) -> None:
    """Removes the names, and holds allocators back briefly while the arenas' other peers leave.

    A restarted job would otherwise be refused because of memory that is about to be free.
    """
    arenas, turns = [], []
    for path, uuid in names:
        try:
            arenas.append(_Arena(path, uuid))
            turns.append(os.open(os.path.dirname(path), os.O_RDONLY))
            fcntl.flock(turns[-1], fcntl.LOCK_SH | fcntl.LOCK_NB)  # see `allocators_turn`
        except OSError:
            continue
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while (arenas := [a for a in arenas if not a.try_to_free()]) and time.monotonic() < give_up_at:
        time.sleep(0.001)
    arenas.clear()
    for turn in turns:
        os.close(turn)


def _remove_drafts(paths: list[str]) -> None:
    """Only a kill inside `allocate` leaves one, so this rare case may take the time to import."""
    for path in filter(os.path.lexists, paths):
        from shmbuf.memory.collection import collect_abandoned_draft

        collect_abandoned_draft(path)


def main() -> None:
    _detach()
    arenas = _listen()
    _free([(path, uuid) for uuid, (path, _) in arenas.items() if path])
    _remove_drafts([draft for _, draft in arenas.values()])


if __name__ == "__main__":
    main()
