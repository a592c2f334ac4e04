"""A signal handler's checkpoint needs no lock that the code which it interrupted may hold."""

import _imp
import contextlib
import errno
import gc
import logging
import pickle
import threading
from unittest import mock

import numpy as np
import pytest
from crashing_run import keeper_of
from processes import eventually
from store_kit import EVERYTHING, opened, state_of, step

import shmbuf
from shmbuf import Field, ReplaySpec
from shmbuf.arena import handle, maintenance
from shmbuf.support.locks import importing, recording_descriptor


@contextlib.contextmanager
def every_lock_held(arena):
    """The locks are reentrant, so this thread stands for both a handler and what it interrupted."""
    states = [arena.replay()._state(), arena.replay()._state().sampler, arena._ref.session()]
    with contextlib.ExitStack() as held:
        gc.disable()  # or any thread could finalise an earlier test's files
        held.callback(gc.enable)
        for lock in (importing, recording_descriptor, logging._lock, arena._ref._mutex):
            held.enter_context(lock)
        for each in states:
            held.enter_context(each._mutex)
        _imp.acquire_lock()
        held.callback(_imp.release_lock)
        yield


def test_a_checkpoint_of_everything_needs_none(tmp_path, monkeypatch):
    monkeypatch.setenv("SHMBUF_MEMORY_LIMIT", "1024GiB")  # parsing a size imports a module
    with opened(EVERYTHING, tmp_path) as arena:
        step(arena, 1)
        wanted = state_of(arena)
        with every_lock_held(arena):
            number = arena.checkpoint(timeout=30)
    with opened(EVERYTHING, tmp_path, number) as arena:
        assert state_of(arena) == wanted


def test_nor_does_one_during_which_the_store_warns(tmp_path, caplog):
    rows = {"x": np.zeros((50, 1024), np.float32)}
    with opened({"replay": ReplaySpec({"x": Field(1024)})}, tmp_path, max_disk="1MiB") as arena:
        (replay := arena.replay()).add(rows)
        with every_lock_held(arena):
            while not keeper_of(arena)._space._warned:
                replay.add(rows, timeout=30)
                arena.checkpoint(timeout=30)
    assert "drops its oldest rows" in caplog.text


@pytest.mark.parametrize("error", [OSError(errno.EIO, "broken"), ValueError("broken")], ids=repr)
def test_nor_does_one_after_a_failure(tmp_path, caplog, error):
    with opened(EVERYTHING, tmp_path) as arena:
        step(arena, 1)
        with every_lock_held(arena):
            with (
                mock.patch.object(keeper_of(arena)._space, "share_out", side_effect=error),
                contextlib.suppress(shmbuf.ShmbufError),
            ):
                arena.checkpoint(timeout=30)
            assert arena.checkpoint(timeout=30)
    assert "takes no more rows" in caplog.text or "a checkpoint failed" in caplog.text


def test_asking_for_one_imports_nothing(tmp_path):
    with opened(EVERYTHING, tmp_path) as arena:
        for join in (lambda: shmbuf.attach("run"), lambda: pickle.loads(pickle.dumps(arena))):
            handle._checkpoint_asker.cache_clear()
            with join() as peer, mock.patch.object(handle, "importing", None):
                assert peer.checkpoint()


def test_close_does_not_wait_for_ever_for_a_thread_that_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "_LONGEST_JOIN_SECONDS", 0.01)
    before, running, locked = set(threading.enumerate()), threading.Event(), threading.Event()
    with opened(EVERYTHING, tmp_path) as arena:
        step(arena, 1)
        wanted = state_of(arena)
        chores = arena._ref.session().part(maintenance.MaintenanceThread, None)._chores
        chores.append(lambda: (running.set(), locked.wait(60), logging.getLogger("shmbuf")))
        assert running.wait(60)
        with logging._lock:
            locked.set()
            arena.close()
    eventually(lambda: set(threading.enumerate()) <= before)
    with opened(EVERYTHING, tmp_path, "latest") as arena:
        assert state_of(arena) == wanted
