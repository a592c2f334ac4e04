"""Locks that `os.fork` waits for, so that no child inherits a step that is half done."""

from __future__ import annotations

# Fork hooks run in the reverse order of their registration. That of `logging` takes a lock which
# importing a module may need, so it has to be registered before the wait for `importing`.
import logging  # noqa: F401
import os
import threading

_forking_threads: set[int] = set()


def _fork_excluding_lock() -> threading.RLock:
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


# Held from opening a file that will carry locks until it is recorded, for a child to close.
recording_descriptor = _fork_excluding_lock()
# Held around every import inside a function. A child would wait for ever for a module that another
# thread of its parent was importing.
importing = _fork_excluding_lock()


def is_inside_fork() -> bool:
    """Whether this thread is in `os.fork`, whose child runs finalisers before its hooks."""
    return threading.get_ident() in _forking_threads


os.register_at_fork(
    before=lambda: _forking_threads.add(threading.get_ident()),
    after_in_parent=lambda: _forking_threads.discard(threading.get_ident()),
    after_in_child=_forking_threads.clear,
)
