"""A capacity that is stated alone is a promise. With none, the buffer is elastic."""

import functools
import os
import signal

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, look, vise
from processes import eventually, running
from replay_kit import FLAG, episodes, exported, one_replay

import shmbuf
from shmbuf import Field, Priority, ReplaySpec
from shmbuf.format import geometry, words
from shmbuf.format.layout import layout_of

MIB, WIDTH = 1 << 20, 1024
_NOISE = np.random.default_rng(0).integers(0, 256, (997, 4 * WIDTH), np.uint8)
each_kind = pytest.mark.parametrize(
    ("compress", "once"), [(False, True), (True, False), (True, True)]
)


def spec_of(capacity, compress=False, once=True, **options):
    obs = Field(4 * WIDTH, "uint8", compress=compress)
    fields = {"obs": obs, "next_obs": obs, "reward": Field(), "done": FLAG}
    return ReplaySpec(fields, capacity, episodes=episodes(store_once=once), **options)


def steps(start, stop, length=2, envs=1, width=None):
    """Episodes of that length, whose observations do not compress."""
    time = np.arange(start, stop)
    done = time // envs % length == length - 1
    following = np.where(done, 3 * time, time + envs)
    obs, next_obs = _NOISE[time % 997, :width], _NOISE[following % 997, :width]
    return {"obs": obs, "next_obs": next_obs, "reward": time.astype("f4"), "done": done}


def assert_holds(replay, start, stop, *shape):
    chunks = list(replay.export())
    for name, due in steps(start, stop, *shape).items():
        assert np.array_equal(np.concatenate([chunk[name] for chunk in chunks]), due), name


@each_kind
@pytest.mark.parametrize("length", [1, 2])
def test_neither_short_episodes_nor_noise_cost_a_row(compress, once, length):
    with shmbuf.allocate(None, {"replay": spec_of(2000, compress, once, writers=2)}) as arena:
        planned, replay = arena.stats()["replay"].reserved_bytes, arena.replay()
        for start in range(0, 7000, 500):
            replay.add(steps(start, start + 500, length))
        assert_holds(replay, 5000, 7000, length)
        needed = 2000 * 4 * WIDTH * (1 + 1 / length if once else 2)
        assert planned < needed < arena.stats()["replay"].reserved_bytes < 1.2 * needed + 2 * MIB


def hard_ceiling(arena):
    return arena.replay()._state().control[words.HARD_CEILING]


def leave_little_room(arena, limit):
    limit.set(most := arena.stats()["r"].reserved_bytes + 2 * MIB)
    eventually(lambda: hard_ceiling(arena) <= most)


def lift(arena, limit):
    limit.set(UNBOUNDED)
    eventually(lambda: hard_ceiling(arena) > UNBOUNDED / 2)


def test_writers_that_fail_and_are_replaced_cost_no_row():
    with vise() as limit, shmbuf.allocate(None, {"r": spec_of(3000)}) as arena:
        leave_little_room(arena, limit)
        for _ in range(20):
            with pytest.raises(shmbuf.BudgetExceeded):
                (replay := arena.replay()).add(steps(replay.added, 3000, 1))
            replay.release_lane()
        lift(arena, limit)
        arena.replay().add(steps(replay.added, 3000, 1))
        assert_holds(replay, 0, 3000, 1)


@pytest.mark.exhaustive
@each_kind
def test_without_room_add_raises_and_can_go_on_later(compress, once):
    with vise() as limit, shmbuf.allocate(None, {"r": spec_of(3000, compress, once)}) as arena:
        replay, start = arena.replay(), 0
        leave_little_room(arena, limit)
        with pytest.raises(shmbuf.BudgetExceeded, match="min_capacity") as raised:
            for start in range(0, 3000, 100):
                replay.add(steps(start, start + 100))
        held = len(replay)
        assert f"the first {held - start} of this call" in str(raised.value) and held < 3000
        rest_from = functools.lru_cache(1)(lambda first: steps(first, 3000))
        for _ in range(replay._state().storage.geometry.blocks + 1):  # each could lose one
            with pytest.raises(shmbuf.BudgetExceeded):
                replay.add(rest_from(len(replay)))
        assert len(replay) == replay.added >= held
        lift(arena, limit)
        replay.add(steps(len(replay), 3000))
        assert_holds(replay, 0, 3000)


def test_an_elastic_buffer_makes_room_and_a_shortage_takes_only_its_rows():
    online = ReplaySpec({"x": Field(WIDTH)}, min_capacity=10)
    specs = {"online": online, "demos": spec_of(2000, compress=True)}
    with vise() as limit, shmbuf.allocate(None, specs, cushion="1MiB") as arena:
        limit.set(24 * MIB)
        for _ in range(10):
            arena.replay("online").add({"x": np.ones((1000, WIDTH), "f4")})
        assert len(arena.replay("online")) > 4000
        arena.replay("demos").add(steps(0, 2000))
        limit.set(0)
        eventually(lambda: len(arena.replay("online")) < 500)
        assert_holds(arena.replay("demos"), 0, 2000)


def test_with_no_capacity_it_grows_shrinks_and_is_restored(tmp_path):
    specs = {"replay": ReplaySpec({"x": Field(WIDTH)}, writers=2, priority=Priority())}
    with vise(stepped=True) as limit, shmbuf.allocate(None, specs, cushion=0) as arena:
        replay = arena.replay()
        replay.add({"x": np.ones((3000, WIDTH), "f4")})
        assert len(replay) == 3000 <= arena.stats()["replay"].capacity < 3500
        arena.save(tmp_path / "saved")
        limit.set(4 * MIB)
        look(arena)
        assert 0 < len(replay) <= arena.stats()["replay"].capacity < 1024
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        assert arena.specs == specs and len(arena.replay()) == 3000


@pytest.mark.parametrize("field", [Field(256, mutable=True), Field(1, mutable=True), Field()])
def test_a_mapping_stays_within_its_room(field):
    specs = {"replay": ReplaySpec({"x": field}, priority=Priority(samplers=4))}
    assert layout_of(specs, room_bytes=1 << 30).segment_bytes < 1.02 * (1 << 30)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("envs", [3, 1])
def test_a_snapshot_has_the_newest_stored_once_step(compress, envs, tmp_path):
    with shmbuf.allocate(None, {"replay": spec_of(90, compress, envs_per_writer=3)}) as arena:
        arena.replay().add(steps(0, 30, 7, 3))
        arena.save(tmp_path / "saved")
    specs = {"replay": spec_of(90, once=envs == 3, envs_per_writer=envs)}
    with shmbuf.restore(None, tmp_path / "saved", specs=specs) as arena:
        order = np.argsort(exported(arena.replay(), "reward"))
        found = np.array(exported(arena.replay(), "next_obs"))[order]
        assert np.array_equal(found, steps(0, 30, 7, 3)["next_obs"])


def add_and_die(arena):
    arena.replay().add(steps(0, 30, 7, 3))
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("compress", [False, True])
def test_a_killed_writers_newest_step_is_in_snapshots_and_its_successor_settles_it(
    compress, tmp_path
):
    with shmbuf.allocate(None, {"replay": spec_of(90, compress, envs_per_writer=3)}) as arena:
        with running(add_and_die, arena) as writer:
            writer.join()
        arena.save(tmp_path / "saved")
        arena.replay().break_episodes()
        assert_holds(arena.replay(), 0, 30, 7, 3)
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        assert_holds(arena.replay(), 0, 30, 7, 3)


@pytest.mark.parametrize("pooled", [True, False])
def test_a_full_buffer_is_restored_whole(pooled, tmp_path):
    random = np.random.default_rng(0)
    with one_replay({"x": Field()}, 9001, writers=5, pooled=pooled) as (arena, replay):
        for _ in range(400):
            count = random.integers(1, 9000 if random.random() < 0.03 else 9)
            arena.replay(lane=int(random.integers(5))).add({"x": random.random(count, "f4")})
        due = exported(replay, "x")
        arena.save(tmp_path / "saved")
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        assert exported(arena.replay(), "x") == due and len(due) > 4000


def add_and_be_killed(arena, lane, rows):
    arena.replay(lane=lane).add(rows)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(4, 24))]
)
def test_a_full_buffer_stays_full_whatever_its_writers_do(seed, monkeypatch, tmp_path):
    """They idle, retire and die, and now and then all go on in a restored snapshot."""
    random = np.random.default_rng(seed)
    writers, envs = int(random.choice([1, 2, 3, 9])), int(random.choice([1, 3]))
    compress, once, pooled = seed % 4 == 1, seed % 3 != 2, seed % 4 != 2
    length, wanted = int(random.choice([1, 2, 50])), int(random.choice([19, 300, 4000]))
    monkeypatch.setattr(geometry, "_PLANNED_FINALS_BYTES", 0)
    monkeypatch.setattr(geometry, "_SMALL_TABLES_BYTES", int(random.choice([0, MIB])))
    obs = Field(64, "uint8", compress=compress)
    fields = {"obs": obs, "next_obs": obs, "reward": Field(), "done": FLAG}
    options = {"writers": writers, "envs_per_writer": envs, "pooled": pooled}
    spec = ReplaySpec(fields, wanted * envs, episodes=episodes(store_once=once), **options)
    share = envs * (wanted if pooled else -(-wanted // writers))
    spare = max(share // 100, (writers + 1) * envs) * (writers > 1)
    ends, handles = [0] * writers, {}

    def check():
        held = [lane.held for lane in arena.stats()["replay"].lanes]
        if pooled:
            assert min(share, sum(ends)) <= sum(held) <= share + spare
        else:
            assert held == [min(share, end) for end in ends]
        for lane, end in enumerate(ends):  # only the newest step can still await its successor
            found = arena.replay().get(np.arange(end - held[lane], end) * writers + lane)
            assert len(found.ids) >= held[lane] - envs * once
            places = found.ids // writers - (end - held[lane])
            for name, due in steps(end - held[lane], end, length, envs, 64).items():
                assert np.array_equal(found[name], due[places]), name

    arena = shmbuf.allocate(None, {"replay": spec})
    try:
        for _ in range(100):
            lane, chance = int(writers * random.random() ** 2), random.random()
            most = 2 * wanted if random.random() < 0.15 else wanted // 40 + 3
            start, ends[lane] = ends[lane], ends[lane] + envs * int(random.integers(1, most))
            rows = steps(start, ends[lane], length, envs, 64)
            if chance < 0.1 and lane in handles:
                handles.pop(lane).release_lane()
            if chance < 0.02:
                with running(add_and_be_killed, arena, lane, rows) as writer:
                    writer.join()
            else:
                handles.setdefault(lane, arena.replay(lane=lane)).add(rows)
            check()
            if chance > 0.96:
                before, handles = len(arena.replay()), {}
                arena.save(tmp_path / "saved")
                arena.close()
                arena = shmbuf.restore(None, tmp_path / "saved")
                assert len(arena.replay()) == before
                check()
    finally:
        arena.close()
