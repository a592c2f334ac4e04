"""The Gymnasium recorder and RLlib's helpers, on a buffer with a store."""

import errno

import numpy as np
import pytest
from cache_kit import mark_written, two_levels
from disk_kit import assert_true_rows, on_disk, spec_of

import shmbuf
from shmbuf.compat.rllib import sample_min_n_steps_from_buffer
from shmbuf.format import words


def test_rllib_gets_episodes_from_disk(tmp_path):
    with on_disk(tmp_path, spec_of(), 500) as arena:
        batch = sample_min_n_steps_from_buffer(arena.replay(), 50, False)
        assert len(batch.ids) >= 50
        assert_true_rows(spec_of(), batch)


def test_the_recorder_loses_and_repeats_no_row_when_the_disk_holds_it_up():
    gymnasium = pytest.importorskip("gymnasium")
    from shmbuf.integrations.gymnasium import Recorder, transition_fields

    envs = gymnasium.make_vec("CartPole-v1", 1000, vectorization_mode="vector_entry_point")
    spec = shmbuf.ReplaySpec(transition_fields(envs), 10_000)  # so a step can be added in part
    with two_levels(16 << 10), shmbuf.allocate(None, {"replay": spec}) as arena:
        replay, actions = arena.replay(), np.zeros(1000, int)
        control, envs = replay._state().control, Recorder(envs, replay, timeout=0)
        obs, _ = envs.reset(seed=0)
        control[words.DISK_ERROR] = errno.ENOSPC
        with pytest.raises(OSError, match="disk is full"):
            envs.step(actions)
        control[words.DISK_ERROR] = 0
        parts = []
        while len(replay) < 1000:
            try:
                envs.step(actions)
            except shmbuf.Timeout:
                parts.append(len(replay))
            mark_written(replay)
        assert parts and np.array_equal(replay.get(np.arange(2000))["obs"], obs)
