"""A Stable-Baselines3 job with a store is killed in the middle of an episode, and resumes."""

import copy
import json
import os
import shutil
import signal
import tempfile

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from gymnasium import spaces
from processes import running, without_cleanup
from stable_baselines3.common.buffers import ReplayBuffer
from test_sb3 import PUSH, assert_alike

from shmbuf.budget.limits.kernel_files import Mount
from shmbuf.integrations.sb3 import ShmReplayBuffer
from shmbuf.persistence.store import lock

DEPTH, LENGTHS = 3, (7, 10)  # of a stack, and of each env's episodes


def buffer_of(kind=ShmReplayBuffer, **options):
    return kind(100, spaces.Box(0, 1e6, (DEPTH,)), PUSH, "cpu", len(LENGTHS), **options)


def stack(step, length, later=0):
    """A frame is its step plus 1. An episode's first stacks are padded with zeros."""
    steps = np.arange(step + later - DEPTH, step + later) + 1
    return np.where(steps >= step - step % length, steps + 1, 0)


def fill(buffer, steps):
    for step in steps:
        obs, later = (np.array([stack(step, n, ahead) for n in LENGTHS]) for ahead in (0, 1))
        ends = np.array([step % length == length - 1 for length in LENGTHS])
        buffer.add(obs, later, np.zeros((2, 1)), np.array([step, step]), ends, [{}] * 2)
    return buffer


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Checkpoint 1 has 10 steps, so one env is in an episode, and the other has just ended one."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def job():
        without_cleanup()
        buffer = fill(buffer_of(store=tmp_path / "store", frame_stack=DEPTH), range(10))
        buffer.arena.checkpoint()
        fill(buffer, range(10, 12)).copied = copy.copy(buffer)
        os.kill(os.getpid(), signal.SIGKILL)

    with running(job) as process:
        process.join(120)
        assert process.exitcode == -signal.SIGKILL
    return tmp_path / "store"


def test_it_goes_on_with_every_step_and_leaves_no_temporary_store(store):
    (left,) = store.parent.glob("store.copy-*")
    backup = shutil.copytree(store, store.with_name("store.copy-20260101"))
    (link := left.with_name(f"other.{left.name}")).symlink_to(backup)
    resumed = fill(buffer_of(store=store, frame_stack=DEPTH, resume=1), range(10, 16))
    assert set(store.parent.iterdir()) == {store, backup, link} and (backup / "manifest").exists()
    stock = fill(buffer_of(ReplayBuffer), range(16))
    copies = [copy.copy(resumed) for _ in range(2)]  # the second must leave the first alone
    assert len(list(store.parent.glob("store.copy-*"))) == 3
    for buffer in (resumed, *copies):
        assert np.array_equal(buffer.observations[:16], stock.observations[:16])
        assert_alike(buffer, stock)
        buffer.reset()


def test_a_temporary_store_that_is_named_as_the_store_is_kept(store):
    (left,) = store.parent.glob("store.copy-*")
    named = store.rename(f"{left}2")
    resumed = buffer_of(store=named, frame_stack=DEPTH, resume=1)
    assert resumed.size() == 10 and not left.exists()
    resumed.reset()


@pytest.mark.parametrize(
    ("option", "host", "is_kept"),
    [
        ("localflock", "another-node", True),
        ("local_lock=all", "another-node", True),
        ("localflock", os.uname().nodename, False),
        ("local_lock=none", "another-node", False),
    ],
    ids=["lustre", "nfs", "this node", "locks that reach other nodes"],
)
def test_a_temporary_store_is_kept_if_its_lock_cannot_be_seen_from_here(
    store, monkeypatch, option, host, is_kept
):
    (left,) = store.parent.glob("store.copy-*")
    (left / "lock").write_text(json.dumps({"shmbuf_store_owner": ["theirs", 7, host]}))
    device = f"{os.major(left.stat().st_dev)}:{os.minor(left.stat().st_dev)}"
    mount = Mount(device, "/", str(store.parent), "shared", ("rw", option))
    monkeypatch.setattr(lock, "read_mounts", lambda: [mount])
    resumed = buffer_of(store=store, frame_stack=DEPTH, resume=1)
    assert resumed.size() == 10 and (left / "manifest").exists() == is_kept
    resumed.reset()


def test_after_a_gap_it_samples_only_stacks_that_the_envs_gave(store):
    steps = [*range(10), *range(12, 18)]
    resumed = fill(buffer_of(store=store, frame_stack=DEPTH, resume=1), steps[10:])
    np.random.seed(0)
    sample = resumed.sample(2000)
    resumed.reset()
    seen = np.hstack([sample.rewards, sample.observations, sample.next_observations])
    true = {(step, *stack(step, n), *stack(step, n, 1)) for step in steps for n in LENGTHS}
    lacking = {row for row in true if {11, 12} & set(row[1 : DEPTH + 1])}
    assert set(map(tuple, seen.tolist())) == true - lacking
