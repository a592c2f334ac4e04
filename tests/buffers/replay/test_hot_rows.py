"""Reading a row that another process updates without a pause."""

import itertools
import os
import signal

import numpy as np
import pytest
from processes import eventually, running
from replay_kit import one_replay

import shmbuf
from shmbuf import Field

WIDTH = 1 << 20
FIELDS = {"latent": Field(WIDTH, mutable=True), "terminated": Field(dtype="bool")}
EPISODES = shmbuf.Episodes(reward=None, truncated=None)
READS = {
    "sample": lambda arena, path, timeout: arena.replay().sample(2, timeout=timeout),
    "episodes": lambda arena, path, timeout: arena.replay().sample_episodes(1, timeout=timeout)[0],
    "save": lambda arena, path, timeout: arena.save(path, timeout=timeout),
}


@pytest.fixture
def arena():
    with one_replay(FIELDS, 2, episodes=EPISODES) as (arena, replay):
        replay.add({"latent": np.zeros((1, WIDTH)), "terminated": [True]})
        yield arena


def update_for_ever(replay):
    for values in itertools.cycle([np.full((1, WIDTH), n, np.float32) for n in (1, 2)]):
        replay.update([0], {"latent": values})


def test_every_read_gets_a_whole_value(arena):
    replay = arena.replay()
    with running(update_for_ever, replay):
        eventually(lambda: replay.get([0])["latent"].any())
        for _ in range(5):
            for batch in (replay.sample(2), replay.get([0, 0]), *replay.export()):
                assert len(batch.ids) and batch["latent"].all()
                assert (batch["latent"] == batch["latent"][:, :1]).all()


def change_the_version_for_ever(arena):
    """Stands for more updaters than a reader can ask to pause."""
    state = memoryview(arena.replay()._state().storage.region("updates", "uint64"))
    for state[0] in itertools.count(0, 1 << shmbuf.format.words.UPDATE_JOURNAL_BITS):
        pass


two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the two must run at once")


@pytest.mark.exhaustive
@two_cores
def test_an_update_that_always_comes_second_hears_ctrl_c(arena):
    replay, before = arena.replay(), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with running(change_the_version_for_ever, arena), pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
            update_for_ever(replay)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert replay.update([0], {"latent": np.full((1, WIDTH), 3, np.float32)}) == 0
    assert (replay.get([0])["latent"] == 3).all()


@pytest.mark.exhaustive
@two_cores
@pytest.mark.parametrize("read", READS)
def test_a_read_that_cannot_finish_keeps_its_timeout(arena, read, tmp_path):
    def timed_out():
        try:
            READS[read](arena, tmp_path / "snapshot", 0)
        except shmbuf.Timeout as error:
            return str(error)

    with running(change_the_version_for_ever, arena):
        assert "updated faster than they can be copied" in eventually(timed_out, 60)
