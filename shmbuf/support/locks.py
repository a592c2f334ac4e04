"""Locks that Ctrl-C cannot leave held, and those that `os.fork` waits for."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import threading
from collections.abc import Callable

_forking_threads: set[int] = set()
# Fork hooks run in the reverse order of their registration.
_LOGGINGS_HOOK_RUNS_FIRST = "logging" not in sys.modules


class Mutex(_thread.RLock):  # type: ignore[misc]
    """Use this for every lock that is taken by a ``with`` statement.

    Python 3.14 runs signal handlers just after a native ``__enter__`` returns. If one raises there,
    ``__exit__`` is never called (https://github.com/python/cpython/issues/148874). No handler runs
    after an attribute is read or a Python function returns, so the lock is taken in that way.
    """

    _acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired  # type: ignore[no-any-return]


def _fork_excluding_lock(acquire: Callable[[], None] | None = None) -> Mutex:
    lock = Mutex()
    os.register_at_fork(
        before=acquire or lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


def _wait_for_imports() -> None:
    """Takes `importing` for a fork, without holding the lock that `logging`'s own hook has taken.

    The module being imported may need that lock, and the two threads would deadlock.
    """
    if lock := _loggings_lock():
        with contextlib.suppress(RuntimeError):  # its hook came too late for this fork
            lock.release()
    importing.acquire()
    if lock := _loggings_lock():
        lock.acquire()  # its hooks release it after the fork, even if it was imported meanwhile


def _loggings_lock() -> threading.RLock | None:
    return getattr(sys.modules.get("logging"), "_lock", None) if _LOGGINGS_HOOK_RUNS_FIRST else None


# Held from opening a file that will carry locks until that file is recorded. A fork waits for it,
# so a child always knows every such file that it must close.
recording_descriptor = _fork_excluding_lock()
# Held around every import inside a function. A child would wait for ever for a module that another
# thread of its parent was importing.
importing = _fork_excluding_lock(_wait_for_imports)


def is_inside_fork() -> bool:
    """Whether this thread is in `os.fork`, whose child runs finalisers before its hooks."""
    return threading.get_ident() in _forking_threads


os.register_at_fork(
    before=lambda: _forking_threads.add(threading.get_ident()),
    after_in_parent=lambda: _forking_threads.discard(threading.get_ident()),
    after_in_child=_forking_threads.clear,
)
