"""The clean-up process, which removes an owner's arenas once that owner has died.

`cleanup.py` runs this file as a script. It imports neither shmbuf nor NumPy while it waits, and it
keeps no arena open. Its standard input is a socket, on which the owner describes its arenas, and
which the kernel closes however the owner ends.

A scheduler may kill what is left of a job as soon as its main process has ended. So the names are
removed at once, by code that is already loaded.
"""

import fcntl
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
_PATIENCE_SECONDS = 5.0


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


def _write_lock(byte: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0)


def _try_to_remove(path: str, uuid: bytes) -> bool:
    """Removes the name by the rules of `Address.remove`. Returns False to be called again.

    The kernel may close a dying owner's socket before it drops that owner's lock.
    """
    try:
        with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            if os.pread(file.fileno(), len(uuid), UUID_OFFSET) != uuid:
                return True  # a successor has the name
            owners_lock = _FLOCK.unpack(fcntl.fcntl(file, F_OFD_GETLK, _write_lock(OWNER_BYTE)))
            if owners_lock[0] != fcntl.F_UNLCK:
                return False
            fcntl.fcntl(file, F_OFD_SETLK, _write_lock(NAME_BYTE))
            if os.path.samestat(os.lstat(path), os.fstat(file.fileno())):
                os.unlink(path)
    except BlockingIOError:  # another process is removing it, and might be killed first
        return False
    except OSError:
        pass
    return True


def _remove_names(names: list[tuple[str, bytes]]) -> None:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while names := [name for name in names if not _try_to_remove(*name)]:
        if time.monotonic() > give_up_at:
            return
        time.sleep(0.001)


def _remove_drafts(paths: list[str]) -> None:
    """Only a kill inside `allocate` leaves one, so this rare case may take the time to import."""
    for path in filter(os.path.lexists, paths):
        from shmbuf.memory.collection import collect_abandoned_draft

        collect_abandoned_draft(path)


def main() -> None:
    _detach()
    arenas = _listen()
    _remove_names([(path, uuid) for uuid, (path, _) in arenas.items() if path])
    _remove_drafts([draft for _, draft in arenas.values()])


if __name__ == "__main__":
    main()
