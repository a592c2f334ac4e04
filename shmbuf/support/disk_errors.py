"""What to tell the user when a store's disk fails."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from shmbuf.errors import ShmbufError
from shmbuf.support.text import printable

# A cause is an error number, or one of these, whose low bits are the errno that the user sees.
_ERRNO_BITS = 16
MAX_DISK_REACHED = 1 << _ERRNO_BITS | errno.ENOSPC
DISK_NEARLY_FULL = 2 << _ERRNO_BITS | errno.ENOSPC
NO_SPACE = errno.ENOSPC

_RELEASE = "or call arena.checkpoint() twice if old checkpoints pin rows that are gone"
_GONE = "it was deleted or moved, or its disk was unmounted. Put it back"
_EXPLANATIONS = {
    MAX_DISK_REACHED: f"it has reached max_disk. Resume with a larger max_disk, {_RELEASE}",
    DISK_NEARLY_FULL: (
        "only a tenth of its disk is still free. Free some space, pass max_disk= to use that tenth "
        f"too, {_RELEASE}"
    ),
    errno.ENOSPC: f"its disk is full. Free some space, {_RELEASE}",
    errno.EDQUOT: f"this user's disk quota is used up. Free some space, {_RELEASE}",
    errno.EROFS: "its disk is read-only. Mount it for writing, or use a copy on another disk",
    errno.EACCES: "this user has no permission. Check the owner and the mode of its files",
    errno.EFBIG: "a file has reached the largest size allowed. Raise `ulimit -f`",
    errno.EMFILE: "this process has too many open files. Raise `ulimit -n`",
    errno.ENOENT: _GONE,
    errno.ESTALE: _GONE,
}


class DiskError(ShmbufError, OSError):
    """A store cannot be written or read. ``errno`` has the cause."""


def disk_problem(cause: int) -> str:
    """Returns what is wrong with a store, and the remedy."""
    return _EXPLANATIONS.get(cause) or f"{os.strerror(cause % (1 << _ERRNO_BITS))}. Check its disk"


def disk_error(cause: int, path: str, action: str = "written") -> DiskError:
    message = f"the store {printable(path)} cannot be {action}: {disk_problem(cause)}"
    return DiskError(cause % (1 << _ERRNO_BITS), message)


@contextlib.contextmanager
def explaining(path: str, action: str = "written") -> Iterator[None]:
    """Turns an `OSError` into a `DiskError` about the store at that path."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ShmbufError) or not error.errno:
            raise
        raise disk_error(error.errno, path, action) from error
