"""What the guard's tests share."""

import contextlib
import os
import signal

import numpy as np
import psutil
from processes import eventually

import shmbuf
from shmbuf.guard.settings import write_settings
from shmbuf.spec.fields import leaves, nest, storage_dtype


def zeros(fields, *leading):
    return nest(
        (path, np.zeros((*leading, *field.shape), storage_dtype(field)))
        for path, field in leaves(fields)
    )


def judged(arena):
    """Waits until the guard has seen all that is held."""
    eventually(lambda: not any(b.guard_lag for b in arena.stats().buffers.values()))
    return arena.guard_events()


def guard_pid(arena):
    return eventually(lambda: [p.pid for p in arena.peers() if p.guard and p.alive])[0]


@contextlib.contextmanager
def stopped_guard(arena):
    pid = guard_pid(arena)
    os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def without_scanner(specs, **settings):
    """A guarded arena whose guard process never came, so its readers find and dump everything."""
    arena = shmbuf.allocate(None, specs, guard=False)
    write_settings(arena._ref.session().segment, shmbuf.Guard(**settings))
    return arena


def dumps_in(folder):
    return sorted(folder.glob("nan_dump_*_step*.npz"))


def load(path):
    with np.load(path, allow_pickle=False) as arrays:
        return dict(arrays)
