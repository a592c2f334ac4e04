"""Arenas' names, and opening and removing the files that have them."""

import contextlib
import errno
import io
import os
import re
import stat
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import posix_ipc

from shmbuf.errors import CorruptSegment, NotFound, SchemaError
from shmbuf.format.words import NAME_BYTE
from shmbuf.memory.locks import LockHolder
from shmbuf.support.arguments import DEFAULT_DIRECTORY
from shmbuf.support.deadline import poll
from shmbuf.support.locks import importing
from shmbuf.support.text import listing, printable

PREFIX = "shmbuf."
DRAFT_PREFIX = "shmbuf-draft."
PENDING_PREFIX = "shmbuf-pending."

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@+=,-]{0,199}")
_NAME_LOCK_SECONDS = 0.5


class OutOfReach(NotFound):
    """The arena is there, but this process cannot use it, and waiting would not help."""


class OtherUsersFile(OutOfReach):
    """The file belongs to another user."""


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise SchemaError(
            "an arena's name is 1 to 200 letters, digits and characters from '_.:@+=,-', and "
            f"starts with a letter, a digit or '_'; got {name!r:.300}. "
            "To use another mount, pass directory="
        )
    return name


def names_in(directory: str, prefix: str = PREFIX) -> list[str]:
    try:
        entries = os.listdir(directory)
    except OSError:
        return []
    return sorted(entry.removeprefix(prefix) for entry in entries if entry.startswith(prefix))


class Address(NamedTuple):
    directory: str
    name: str
    prefix: str = PREFIX

    @property
    def path(self) -> str:
        return os.path.join(self.directory, self.prefix + self.name)

    @property
    def _posix_name(self) -> str | None:
        usable = self.directory == DEFAULT_DIRECTORY and _NAME.fullmatch(self.name)
        return f"/{self.prefix}{self.name}" if usable else None

    def not_found(self, why: str = "") -> NotFound:
        with importing:
            from shmbuf.budget.limits.logind import REMEDY, remove_ipc_risk

        if not os.path.isdir(self.directory):
            return NotFound(f"{self.directory} is not a directory; pass the owner's directory=")
        message = (
            f"no arena {self.name!r} in {self.directory}{why}. Arenas there: "
            f"{listing(names_in(self.directory))}. To wait for one, attach with a timeout. "
            "Containers and Slurm jobs can each have a /dev/shm of their own"
        )
        if not why and (risk := remove_ipc_risk(self.directory, os.geteuid())).at_risk:
            message += (
                f". If its owner still runs, logind deleted it at your last logout: {risk.reason}; "
                f"{REMEDY}"
            )
        return NotFound(message)

    @contextlib.contextmanager
    def opened(self, *, other_users: bool = False) -> Iterator[int]:
        """Yields a descriptor of a regular file, reached through no link."""
        try:
            self._check(os.lstat(self.path), other_users)
            file = self._open()
        except (FileNotFoundError, NotADirectoryError, posix_ipc.ExistentialError) as error:
            raise error if isinstance(error, NotFound) else self.not_found() from None
        except (PermissionError, posix_ipc.PermissionsError):
            raise OtherUsersFile(
                f"no permission to open {printable(self.path)}; run as the user who made it"
            ) from None
        with file:
            self._check(os.fstat(file.fileno()), other_users)
            yield file.fileno()

    def _open(self) -> io.FileIO:
        """Opens the file and wraps its descriptor in one step, so that Ctrl-C cannot leak it."""
        if self._posix_name:
            opening = map(attrgetter("fd"), map(posix_ipc.SharedMemory, [self._posix_name]))
        else:
            opening = map(os.open, [self.path], [os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK])
        return next(map(io.FileIO, opening, ["r+"]))

    def _check(self, status: os.stat_result, other_users: bool) -> None:
        if not stat.S_ISREG(status.st_mode):
            raise CorruptSegment(
                f"{printable(self.path)} is a link or some other thing, not an arena's file; "
                "remove it or use another name"
            )
        if status.st_uid != os.geteuid() and not other_users:
            raise OtherUsersFile(
                f"{printable(self.path)} belongs to user {status.st_uid}; run as that user or, "
                "if you trust it, attach with other_users=True"
            )

    def names(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.lstat(self.path), os.fstat(descriptor))
        except OSError:
            return False

    def remove(self, descriptor: int) -> bool:
        """Unlinks the name, unless it has meanwhile been given to a newer arena.

        All who remove a name hold the file's name lock, so it cannot change between check and act.
        """
        with contextlib.closing(LockHolder(descriptor)) as holder:
            if not (
                poll(lambda: holder.take(NAME_BYTE), _NAME_LOCK_SECONDS) and self.names(descriptor)
            ):
                return False
            try:
                if self._posix_name:
                    posix_ipc.unlink_shared_memory(self._posix_name)
                else:
                    os.unlink(self.path)
            except (posix_ipc.ExistentialError, posix_ipc.PermissionsError):
                return False
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.EPERM, errno.EACCES, errno.EROFS):
                    return False
                raise
        return True


def unique_name() -> str:
    return f"{os.getpid()}-{os.urandom(6).hex()}"
