"""A buffer holds the newest rows, whoever wrote them."""

import os
import pickle
import signal

import numpy as np
import pytest
from processes import eventually, finish, run_to_end, running
from replay_kit import STEP_FIELDS, episodes, exported, one_replay, steps

import shmbuf
from shmbuf import Field, Pacing, Priority, ReplaySpec
from shmbuf.format import geometry
from shmbuf.format.layout import layout_of

FIELDS = {"time": Field(dtype="int64"), "writer": Field(dtype="int16")}
CAPACITY = 100_000


def rows(start, count, writer):
    return {"time": np.arange(start, start + count), "writer": np.full(count, writer, np.int16)}


def add_in_shares(arena, shares, total, envs=1):
    """Writers take turns at random, and each row has the time of its adding."""
    writers = [arena.replay(lane=lane) for lane in range(len(shares))]
    turns = np.random.default_rng(0).choice(len(shares), total // (10 * envs), p=shares)
    for turn, lane in enumerate(turns):
        writers[lane].add(rows(turn * 10 * envs, 10 * envs, lane))
    return turns


@pytest.mark.parametrize("priority", [None, Priority()])
@pytest.mark.parametrize("envs", [1, 8])
def test_each_writer_is_sampled_as_it_writes(priority, envs):
    shares = [0.88, 0.1, 0.01, 0.01]
    options = {"writers": 4, "envs_per_writer": envs, "priority": priority}
    with one_replay(FIELDS, CAPACITY, **options) as (arena, replay):
        turns = add_in_shares(arena, shares, 3 * CAPACITY, envs)
        batch = replay.sample(100_000)
        recent = np.bincount(turns[-len(turns) // 3 :]) / (len(turns) // 3)
        assert np.allclose(np.bincount(batch["writer"]) / 100_000, recent, atol=0.01)
        assert CAPACITY <= len(replay) <= 1.01 * CAPACITY
        assert np.mean(batch["time"] >= 2 * CAPACITY) > 0.99


@pytest.mark.parametrize("capacity", [7, 1000, 99_991, 2**17, CAPACITY])
@pytest.mark.parametrize("writers", [1, 4])
def test_one_writer_holds_exactly_the_newest_capacity(capacity, writers):
    with one_replay(FIELDS, capacity, writers=writers) as (arena, replay):
        assert arena.stats()["replay"].capacity == capacity
        for count in (capacity, 1, capacity // 3, 2 * capacity + 1):
            replay.add(rows(replay.added, count, 0))
            oldest = replay.added - capacity
            assert exported(replay, "time") == list(range(oldest, replay.added))
            assert len(replay) == capacity and replay.sample(2000)["time"].min() >= oldest


@pytest.mark.parametrize(("pooled", "held"), [(True, 120), (False, 160)])
def test_the_capacity_rounds_up_to_whole_steps(pooled, held):
    with one_replay(FIELDS, 100, writers=2, envs_per_writer=40, pooled=pooled) as (arena, replay):
        for lane in range(1 if pooled else 2):
            arena.replay(lane=lane).add(rows(0, 400, lane))
        assert len(replay) == arena.stats()["replay"].capacity == held


@pytest.mark.parametrize(
    ("writers", "capacity"), [(2, 4000), (3, 20), (8, 16_001), (64, CAPACITY), (200, CAPACITY)]
)
def test_it_stays_full_when_writers_idle_and_come_back(writers, capacity):
    random, spare = np.random.default_rng(0), max(capacity // 100, writers + 1)
    with one_replay(FIELDS, capacity, writers=writers) as (arena, replay):
        lanes = [arena.replay(lane=lane) for lane in range(writers)]
        lanes[0].add(rows(0, capacity, 0))
        for _ in range(1000):
            most = capacity if random.random() < 0.05 else spare // writers + 2
            lanes[random.integers(writers)].add(rows(0, random.integers(1, most), 0))
            assert capacity <= len(replay) <= capacity + spare


def test_private_shares_are_equal_and_no_writer_takes_anothers():
    with one_replay(FIELDS, 3000, writers=3, pooled=False) as (arena, replay):
        for lane, count in enumerate((10, 50_001, 1000)):
            arena.replay(lane=lane).add(rows(0, count, lane))
        assert exported(replay, "time") == [*range(10), *range(49_001, 50_001), *range(1000)]


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": None},
        {"min_capacity": 5},
        {"max_bytes": "1GiB"},
        {"fields": {"x": Field(99, compress=True)}},
    ],
)
def test_private_shares_need_a_fixed_size(options):
    with pytest.raises(shmbuf.SchemaError, match="pooled=False"):
        ReplaySpec(**{"fields": FIELDS, "capacity": 100, "pooled": False} | options)


def add_for_ever(name):
    replay = shmbuf.attach(name).replay(lane=1)
    while True:
        replay.add(rows(0, 333, 1))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_stopped_writers_rows_age_out(number):
    with one_replay(FIELDS, 10_000, writers=2) as (arena, replay):
        replay.add(rows(0, 1, 0))
        with running(add_for_ever, arena.name) as writer:
            eventually(lambda: replay.added > 30_000)
            os.kill(writer.pid, number)
            os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            replay.add(rows(0, 20_100, 0))
            assert not replay.sample(5000)["writer"].any()
            assert len(replay) == 10_000


def test_an_idle_writer_goes_on_where_it_was_after_losing_every_row():
    options = {"writers": 2, "episodes": episodes(stack={"obs": 2})}
    with one_replay(STEP_FIELDS, 10_000, **options) as (arena, busy):
        idle = arena.replay(lane=1)
        idle.add(steps([1, 2, 3]))
        busy = arena.replay(lane=0)
        busy.add(steps(np.full(10_100, -5)))
        assert not len(idle.get([1, 3, 5]).ids)
        idle.add(steps([4, 5]))
        found = idle.get([7, 9])  # the first has lost the older frame of its stack
        assert (found.ids.tolist(), found["obs"].tolist()) == ([9], [[4, 5]])


def test_min_size_may_be_the_whole_capacity():
    pacing = Pacing(samples_per_insert=1, tolerance=1000)
    options = {"writers": 3, "min_size": CAPACITY, "pacing": pacing}
    with one_replay(FIELDS, CAPACITY, **options) as (arena, replay):
        add_in_shares(arena, [0.5, 0.3, 0.2], CAPACITY - 2000)
        with pytest.raises(shmbuf.Timeout, match="min_size"):
            replay.sample(1, timeout=0)
        replay.add(rows(0, 2000, 0))
        assert len(replay.sample(8, timeout=0).ids) == 8


def test_the_guard_dumps_the_steps_before_a_bad_row_across_blocks(tmp_path):
    guard = shmbuf.Guard(dump_dir=tmp_path, history=100)
    with one_replay(STEP_FIELDS, 3000, writers=2, guard=guard) as (arena, _):
        first, second = arena.replay(lane=0), arena.replay(lane=1)
        for start in range(0, 200, 5):
            first.add(steps(np.full(5, -1)))
            second.add(steps(range(start, start + 5)))
        second.add(steps([200], reward=np.nan))
        event = eventually(lambda: next((e for e in arena.guard_events() if e.dump), None))
        assert np.load(event.dump)["field_obs"].ravel().tolist() == list(range(101, 201))
        assert np.isfinite(first.sample(5000)["reward"]).all()


def fill_and_die(specs):
    with shmbuf.allocate("kept", specs, keep=True) as arena:
        arena.replay().add(rows(0, 1500, 0))


def test_a_kept_pool_is_adopted_only_as_a_pool():
    specs = {"replay": ReplaySpec(FIELDS, 1000, writers=2)}
    run_to_end(fill_and_die, specs)
    with pytest.raises(shmbuf.SchemaError):
        fixed = {"replay": ReplaySpec(FIELDS, 1000, writers=2, pooled=False)}
        shmbuf.allocate("kept", fixed, keep=True, if_exists="adopt")
    with shmbuf.allocate("kept", specs, keep=True, if_exists="adopt") as arena:
        assert exported(arena.replay(), "time") == list(range(500, 1500))


@pytest.mark.parametrize("row_bytes", [32, 172, 1720, 7056])
@pytest.mark.parametrize("writers", [16, 64, 1024])
def test_its_tables_take_little_memory(row_bytes, writers):
    def size(pooled):
        fields = {"row": Field(row_bytes, "uint8")}
        spec = ReplaySpec(fields, 2**30 // row_bytes, writers=writers, pooled=pooled)
        return layout_of({"replay": spec}).segment_bytes

    assert size(True) <= (1.01 if writers <= 64 else 1.03) * size(False)


@pytest.mark.parametrize("writers", [80, 300, 1024])
@pytest.mark.parametrize("capacity", [5000, 10**6, 10**8])
def test_the_spare_room_is_bounded_with_many_writers_of_tiny_rows(writers, capacity):
    spec = ReplaySpec({"x": Field()}, capacity, writers=writers)
    rows = layout_of({"replay": spec}).buffers["replay"].geometry.rows
    assert rows - capacity <= max(capacity // 100, writers + 1)


def test_the_plan_is_exact(shm_dir):
    specs = shmbuf.offpolicy(8, 5000, 17, 6, 0, 64, 2, writers=4, store_once=True)
    with shmbuf.allocate("exact", specs):
        size = os.stat(os.path.join(shm_dir, "shmbuf.exact")).st_blocks * 512
    assert shmbuf.plan(specs).segment_bytes == size


def test_a_spec_keeps_it_through_pickle_and_refuses_what_is_no_flag():
    assert not pickle.loads(pickle.dumps(ReplaySpec(FIELDS, 10, pooled=False))).pooled
    with pytest.raises(shmbuf.SchemaError, match="pooled"):
        ReplaySpec(FIELDS, 10, pooled="no")


def add_counted(name, lane, count):
    with shmbuf.attach(name) as arena:
        replay = arena.replay(lane=lane)
        for start in range(0, count, 7):
            replay.add(rows(start, 7, lane))


@pytest.mark.parametrize("most_without_pages", [0, 1 << 20])
def test_racing_writers_tear_nothing(most_without_pages, monkeypatch):
    monkeypatch.setattr(geometry, "_SMALL_TABLES_BYTES", most_without_pages)
    with one_replay(FIELDS, 3000, writers=3) as (arena, replay):
        with (
            running(add_counted, arena.name, 0, 140_000) as fast,
            running(add_counted, arena.name, 1, 70_000) as slow,
        ):
            while replay.added < 210_000:
                batch = replay.sample(1000, timeout=30)
                assert (batch["time"] * 3 + batch["writer"] == batch.ids).all()
            finish(fast)
            finish(slow)
        assert 3000 <= len(replay) <= 3030
