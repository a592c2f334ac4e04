"""Work over the whole buffer is done in shares, so that a call can keep its timeout."""

import signal

import numpy as np
import pytest
from replay_kit import FLAG, episodes, one_replay

import shmbuf
from shmbuf import Field, Priority

BYTE = {"x": Field(dtype="uint8")}


def polled(call):
    """The result, and how many calls without a timeout ran out of time before it."""
    for timeouts in range(1000):
        try:
            return call(timeout=0), timeouts
        except shmbuf.Timeout as error:
            assert "next call goes on" in str(error)
    raise AssertionError("the calls make no progress")


def fill_sparsely(replay, rows, usable):
    for start in range(0, rows, 1 << 20):
        ids = np.arange(start, min(start + (1 << 20), rows))
        replay.add({"x": np.zeros(len(ids), np.uint8)}, valid=np.isin(ids, usable))


def test_polling_finishes_a_search_for_a_few_rows():
    usable = [5, 20_000_000, 39_999_999]
    with one_replay(BYTE, 40_000_000) as (_, replay):
        fill_sparsely(replay, 40_000_000, usable)
        batch, timeouts = polled(lambda timeout: replay.sample(3000, timeout=timeout))
    ids, counts = np.unique(batch.ids, return_counts=True)
    assert timeouts and ids.tolist() == usable and counts.min() > 900


def test_polling_finishes_the_walk_of_one_long_episode():
    with one_replay({"done": FLAG}, 6_000_000, episodes=episodes(reward=None)) as (_, replay):
        replay.add({"done": np.arange(6_000_000) == 5_000_000})
        (episode,), timeouts = polled(lambda timeout: replay.sample_episodes(1, timeout=timeout))
    assert timeouts and np.array_equal(episode.ids, np.arange(5_000_001))


def test_polling_finishes_the_first_catch_up_of_priorities():
    with one_replay(BYTE, 8_000_000, priority=Priority(alpha=1, epsilon=0)) as (_, replay):
        priority = (np.arange(8_000_000) == 7_999_990).astype(np.float32)
        replay.add({"x": np.zeros(8_000_000, np.uint8)}, priority=priority)
        batch, timeouts = polled(lambda timeout: replay.sample(9, timeout=timeout))
        assert timeouts and set(batch.ids) == {7_999_990}
        replay.add({"x": np.zeros(8_000_000, np.uint8)}, priority=priority)
        assert replay.update_priorities([7_999_990, 15_999_990, 8_000_000], [1, 0, 1]) == 1
        assert set(replay.sample(9, timeout=0).ids) == {8_000_000}


def test_a_signal_handler_can_close_the_arena_during_a_search():
    with one_replay({"done": FLAG}, 6_000_000, episodes=episodes(reward=None)) as (arena, replay):
        replay.add({"done": np.zeros(6_000_000, bool)})
        before = signal.signal(signal.SIGVTALRM, lambda *_: arena.close())
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)
            with pytest.raises(shmbuf.Closed):
                replay.sample_episodes(1)
        finally:
            signal.signal(signal.SIGVTALRM, before)
