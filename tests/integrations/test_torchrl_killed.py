"""A TorchRL job with a store is killed, and resumes."""

import os
import signal

import pytest

pytest.importorskip("torchrl")

import torch
from processes import eventually, running, without_cleanup
from torchrl_kit import EPISODES, seen, steps

import shmbuf
from shmbuf import Priority, ReplaySpec
from shmbuf.integrations.torchrl import ShmReplayBuffer


def test_it_has_the_checkpoints_priorities_and_any_later_rows(tmp_path):
    priority = Priority(alpha=1, epsilon=0)
    spec = ReplaySpec(shmbuf.fields_like(steps()[0]), 100, episodes=EPISODES, priority=priority)

    def job():
        without_cleanup()
        torch.set_num_threads(1)  # a fork has none of its parent's
        arena = shmbuf.allocate(None, {"replay": spec}, store=tmp_path)
        (buffer := ShmReplayBuffer(arena.replay())).extend(steps(20))
        buffer.update_priority(torch.arange(20), (torch.arange(20) == 7).float())
        arena.checkpoint()
        buffer.extend(steps(10, first=20))
        eventually(lambda: not arena.stats()["replay"].disk_lag_rows)
        os.kill(os.getpid(), signal.SIGKILL)

    with running(job) as process:
        process.join(120)
        assert process.exitcode == -signal.SIGKILL
    for resume, held in (("latest", 30), (1, 20)):
        with shmbuf.allocate(None, {"replay": spec}, store=tmp_path, resume=resume) as arena:
            buffer = ShmReplayBuffer(arena.replay(seed=0))
            buffer.set_rng(torch.Generator().manual_seed(0))
            assert seen(buffer[:]) == list(range(held))
            assert set(seen(buffer.sample(1000))) == {7, *range(20, held)}
