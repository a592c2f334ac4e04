"""The lock by which one owner, or any number of readers, hold a store."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import weakref
from collections.abc import Callable

from shmbuf._native import fork_depth
from shmbuf.budget.limits.kernel_files import mount_of, read_mounts
from shmbuf.errors import NameTaken, ShmbufError
from shmbuf.format.store import LOCK
from shmbuf.memory.locks import LockHolder, is_locked
from shmbuf.persistence.store.folder import Folder
from shmbuf.support.deadline import poll
from shmbuf.support.locks import recording_descriptor
from shmbuf.support.text import printable

_OWNER_BYTE, _USE_BYTE = 0, 1  # an owner locks both, and readers share the second
_NOTE_START = b'{"shmbuf_store_owner":'
_MOST_NOTE_BYTES = 4096
_PATIENCE_SECONDS = 1.0  # for the lock of an owner that has just been killed
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
# With these options of Lustre and NFS, one node does not see another's locks.
_LOCAL_LOCKS = frozenset({"localflock", "nolock", "local_lock=all", "local_lock=posix"})

_held: weakref.WeakSet[StoreLock] = weakref.WeakSet()


def _note(root: Folder) -> bytes:
    with root.read(LOCK) as file:
        return file.read(_MOST_NOTE_BYTES)


def is_ours(root: Folder) -> bool:
    """Whether the file with the lock's name was made by a store."""
    try:
        return _NOTE_START.startswith(_note(root)[: len(_NOTE_START)].rstrip(b"\0"))
    except ShmbufError:
        return False


def owner_of(root: Folder) -> str | None:
    """Describes the run that holds the store, if one does."""
    try:
        with root.read(LOCK) as probe:
            if not is_locked(probe.fileno(), _OWNER_BYTE):
                return None
    except (OSError, ShmbufError):
        return None
    if not (signature := _signature(root)):
        return "another run"
    arena, pid, host = signature
    return printable(f"arena {arena!r} (process {pid} on {host})")


def may_have_unseen_owner(root: Folder) -> bool:
    """Whether the store's last owner may be on another node, whose locks do not reach this one."""
    mount = mount_of(root.path, read_mounts())
    if not (mount and _LOCAL_LOCKS.intersection(mount.options)):
        return False
    signature = _signature(root)
    return not signature or signature[2] != os.uname().nodename


def _signature(root: Folder) -> tuple[str, int, str] | None:
    """The arena, process and host of the store's last owner, if its note can be read."""
    with contextlib.suppress(OSError, ShmbufError, ValueError, LookupError, TypeError):
        arena, pid, host = json.loads(_note(root))["shmbuf_store_owner"]
        return arena, pid, host
    return None


class StoreLock:
    """Locks on the file ``lock``, which reach other machines too.

    An owner also locks the directory itself, where the file system can, so that deleting what
    looks like a stale lock file lets no second run in. A forked child keeps neither.
    """

    def __init__(self, root: Folder) -> None:
        self._root, self._fork_depth = root, fork_depth()
        self._file: LockHolder | None = None
        self._directory: Folder | None = None

    def take_as_owner(self) -> None:
        path = printable(self._root.path)
        try:
            self._wait(self._take_directory, "Stop that run, or give this one another store=")
            file = self._open(os.O_RDWR | os.O_CREAT)
            self._wait(lambda: file.take(_OWNER_BYTE), "Stop that run, or use another store=")
            if not poll(lambda: file.take(_USE_BYTE), _PATIENCE_SECONDS):
                raise NameTaken(f"the store {path} is being read by `restore`. Let that finish")
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise ShmbufError(
                f"the file system of the store {path} has no locks, so two runs could overwrite "
                "each other's rows. Mount it with locks (on Lustre, `-o flock`), or choose another"
            ) from None

    def sign(self, arena: str) -> None:
        """Writes the owner's name into the lock file, so that other runs can tell who it is.

        Call it only once there is a manifest. After a torn write, only that shows the file to be a
        store's.
        """
        note = json.dumps({"shmbuf_store_owner": [arena, os.getpid(), os.uname().nodename]})
        with (
            contextlib.suppress(OSError),  # readers cope with a missing note
            open(self._root.open(LOCK, os.O_WRONLY | os.O_TRUNC), "w") as written,
        ):
            written.write(note + "\n")

    def take_as_reader(self) -> None:
        """Takes the shared lock, unless the lock file is missing or locks do not work here."""
        try:
            file = self._open(os.O_RDONLY)
            self._wait(
                lambda: file.take(_USE_BYTE),
                "Stop that run, or let it call arena.save() and restore the snapshot",
            )
        except OSError as error:
            if error.errno not in (errno.ENOENT, *_NO_LOCKS):
                raise

    def _open(self, flags: int) -> LockHolder:
        descriptor = self._root.open(LOCK, flags)
        try:
            self._file = LockHolder(descriptor, shared=flags == os.O_RDONLY)
        finally:
            os.close(descriptor)
        return self._file

    def _take_directory(self) -> bool:
        with recording_descriptor:
            _held.add(self)
            self._directory = self._directory or Folder(".", self._root)
        try:
            fcntl.flock(self._directory.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def _wait(self, take: Callable[[], bool], remedy: str) -> None:
        if not poll(take, _PATIENCE_SECONDS):
            raise NameTaken(
                f"the store {printable(self._root.path)} is in use by "
                f"{owner_of(self._root) or 'another run'}. {remedy}"
            )

    def close(self) -> None:
        with recording_descriptor:
            if self._file:
                self._file.close()
            if self._directory:
                if self._fork_depth == fork_depth():
                    with contextlib.suppress(OSError, ValueError):
                        fcntl.flock(self._directory.descriptor, fcntl.LOCK_UN)
                self._directory.close()


def _close_inherited() -> None:
    for held in list(_held):
        held.close()


os.register_at_fork(after_in_child=_close_inherited)
