"""A pooled buffer's snapshot keeps its rows, their ids, and the order in which they age out."""

import contextlib
import itertools
import os
from dataclasses import replace

import numpy as np
import pytest
from golden_pooled_run import SNAPSHOT, SPEC
from processes import eventually, running

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec
from shmbuf.buffers.replay.row_range import RowRange

# A row's number counts the rows of all lanes, in the order added.
POOL = ReplaySpec({"number": Field(dtype="int64")}, 10_000, writers=4, pooled=True)
SHARES = [0.88, 0.09, 0.02, 0.01]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def add_unequally(arena, start, stop, shares=SHARES):
    rng, lanes = np.random.default_rng(start), [arena.replay(lane=n) for n in range(len(shares))]
    for first in range(start, stop, 10):
        lanes[rng.choice(len(shares), p=shares)].add({"number": np.arange(first, first + 10)})


def held(arena, name="number"):
    """Each row's value, by its id."""
    chunks = arena.replay().export()
    return {int(i): int(x) for c in chunks for i, x in zip(c.ids, c[name], strict=True)}


def test_the_golden_snapshot_opens_whole():
    with shmbuf.restore(None, SNAPSHOT) as arena:
        replay = arena.replay(seed=0)
        assert arena.specs == {"replay": SPEC} and (len(replay), replay.added) == (9, 13)
        assert held(arena, "next_obs") == {6: 3, 12: 5, 15: 99, 18: 7, 21: 8, 1: 21, 4: 22}
        batch = replay.sample(500, beta=1, timeout=0)
        priorities = dict(zip(batch["obs"], np.round(3 / batch.weights), strict=True))
        assert priorities == {2: 3, 4: 40, 5: 6, 6: 7, 7: 8, 20: 21, 21: 22}


def test_the_golden_snapshot_keeps_its_newest_rows_in_private_shares():
    spec = ReplaySpec({"obs": SPEC.fields["obs"]}, 4, writers=2, pooled=False)
    with shmbuf.restore(None, SNAPSHOT, specs={"replay": spec}) as arena:
        assert sorted(held(arena, "obs").values()) == [6, 7, 8, 22]


def test_rows_keep_their_ids_and_age_out_as_they_would_have(path, caplog):
    with shmbuf.allocate(None, {"replay": POOL}) as arena:
        add_unequally(arena, 0, 25_000)
        arena.save(path)
        with shmbuf.restore(None, path) as copy:
            assert "left out" not in caplog.text
            for start in range(25_000, 37_000, 3000):
                differing = held(copy).items() ^ held(arena).items()
                assert len(differing) <= (start > 25_000) * 100 and copy.replay().added == start
                add_unequally(arena, start, start + 3000)
                add_unequally(copy, start, start + 3000)


def test_an_empty_snapshot_is_format_3_and_keeps_its_specs(path):
    for spec in (POOL, replace(POOL, pooled=False)):
        with shmbuf.allocate(None, {"replay": spec}) as arena:
            arena.save(path)
        assert path.read_bytes()[8] == 3
        with shmbuf.restore(None, path) as arena:
            assert arena.specs == {"replay": spec} and len(arena.replay()) == 0


@pytest.mark.parametrize(
    "changes",
    [{}, {"writers": 9}, {"writers": 1}, {"pooled": False}, {"pooled": False, "writers": 3}],
    ids=str,
)
def test_a_smaller_buffer_gets_the_newest_rows_whoever_wrote_them(path, changes):
    with shmbuf.allocate(None, {"replay": POOL}) as arena:
        add_unequally(arena, 0, 22_000)
        add_unequally(arena, 22_000, 25_000, [0.5, 0, 0.5])  # lanes 1 and 3 have gone quiet
        arena.save(path)
    spec = replace(POOL, capacity=2400, **changes)
    with shmbuf.restore(None, path, specs={"replay": spec}) as arena:
        numbers = np.array(list(held(arena).values()))
    assert len(set(numbers)) >= 0.98 * 2400
    assert np.count_nonzero(numbers >= 25_000 - 2400) >= 0.97 * 2400


def test_fixed_lanes_become_a_pool_in_which_an_abandoned_lane_ages_out(path):
    with shmbuf.allocate(None, {"replay": replace(POOL, pooled=False)}) as arena:
        add_unequally(arena, 0, 25_000)
        arena.save(path)
        before = held(arena)
    with shmbuf.restore(None, path, specs={"replay": POOL}) as arena:
        assert held(arena) == before
        add_unequally(arena, 25_000, 35_100, [1])
        assert min(held(arena).values()) >= 25_000


def test_an_idle_lane_that_is_evicted_while_it_is_saved_is_no_cause_to_wait(path, monkeypatch):
    lost = RowRange.lost

    def evict_and_ask(run):
        monkeypatch.setattr(RowRange, "lost", lost)
        arena.replay(lane=1).add({"number": np.arange(1, 10_101)})
        return lost(run)

    with shmbuf.allocate(None, {"replay": POOL}) as arena:
        arena.replay(lane=0).add({"number": [0]})
        monkeypatch.setattr(RowRange, "lost", evict_and_ask)
        arena.save(path, timeout=0)
    with shmbuf.restore(None, path) as arena:
        assert sorted(held(arena).values()) == list(range(101, 10_101))
        assert arena.replay().added == 10_101


def test_damage_is_refused_and_leaves_no_arena(path, shm_dir):
    whole = SNAPSHOT.read_bytes()
    for at in range(0, len(whole), 29):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        with pytest.raises(shmbuf.CorruptSegment, match="cannot restore"):
            shmbuf.restore("run", path)
        assert os.listdir(shm_dir) == []


def next_of(ids, stride):
    return np.where(ids // stride % 7 == 6, -ids, ids + stride)


def write_ids(arena, lane, steps):
    """Every value in a row is its id, and the next observation the next row's."""
    replay = arena.replay(lane=lane)
    for start in itertools.count(0, 2 * steps):
        ids = np.arange(start, start + 2 * steps) * 3 + lane
        obs, next_obs = (np.repeat(x[:, None], 32, axis=1) for x in (ids, next_of(ids, 6)))
        rows = {"obs": obs, "next_obs": next_obs, "terminated": next_obs[:, 0] < 0}
        replay.add(rows, valid=ids % 11 > 0)


@pytest.mark.parametrize("store_once", [False, True])
def test_a_live_snapshot_has_whole_rows_while_unequal_writers_evict_each_other(path, store_once):
    obs = Field(32, "int64")
    spec = ReplaySpec(
        {"obs": obs, "next_obs": obs, "terminated": Field(dtype="bool")},
        12_000,
        writers=3,
        envs_per_writer=2,
        pooled=True,
        episodes=Episodes(reward=None, truncated=None, store_once=store_once, mean_length=3),
        priority=Priority(),
    )
    with shmbuf.allocate(None, {"replay": spec}) as arena, contextlib.ExitStack() as writers:
        for lane, steps in enumerate((200, 20, 1)):
            writers.enter_context(running(write_ids, arena, lane, steps))
        eventually(lambda: all(lane.written for lane in arena.stats()["replay"].lanes))
        # A lane has no rows if the others have lapped the pool just before its turn to be saved.
        with_rows = 0
        while with_rows < 4:
            before = arena.replay().added
            arena.save(path)
            with shmbuf.restore(None, path) as copy:
                assert copy.replay().added >= before - 6
                chunks = list(copy.replay().export())
            for chunk in chunks:
                ids = chunk.ids
                assert (chunk["obs"] == ids[:, None]).all()
                assert (chunk["next_obs"] == next_of(ids, 6)[:, None]).all()
                # Stored once, a row of the newest step may wait for its successor.
                whole = [n for n in range(ids[0], ids[-1] - 5, 3) if n % 11]
                assert ids[: len(whole)].tolist() == whole
            with_rows += bool(chunks)
