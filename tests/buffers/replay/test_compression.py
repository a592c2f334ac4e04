"""Compressed fields come back bit for bit, and take what their content needs."""

import contextlib
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
from elastic_kit import look, vise
from processes import eventually
from replay_kit import FLAG, episodes, exported, one_replay

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.spec.fields import DTYPES, storage_dtype
from shmbuf.testing import pretend_limits

MIB = 1 << 20
FRAME = Field((84, 84), "uint8", compress=True)
GAME = {"obs": FRAME, "next_obs": FRAME, "reward": Field(), "done": FLAG}
_SCENES = np.random.default_rng(0).integers(0, 256, (3, 21, 21), np.uint8).repeat(4, 1).repeat(4, 2)


def frames(times):
    """A sprite that crosses a background, which changes every 300 steps."""
    made = _SCENES[times // 300 % 3]
    for frame, time in zip(made, times, strict=True):
        frame[time % 77 : time % 77 + 6, time // 7 % 77 : time // 7 % 77 + 6] = time % 251
    return made


def play(replay, start, stop):
    for first in range(start, stop, 500):
        times = np.arange(first, min(first + 500, stop))
        done = times % 300 == 299
        following = frames(np.where(done, times // 2, times + 1))
        replay.add({"obs": frames(times), "next_obs": following, "reward": times, "done": done})


def assert_right(batch):
    times = batch["reward"].astype(int)
    assert np.array_equal(batch["obs"][:, -1], frames(times))
    assert np.array_equal(batch["obs"][:, 0], frames(np.maximum(times - 3, times // 300 * 300)))
    assert np.array_equal(batch["next_obs"][:, :3], batch["obs"][:, 1:])
    assert np.array_equal(
        batch["next_obs"][:, 3], frames(np.where(batch["done"], times // 2, times + 1))
    )


def game(fields=GAME, capacity=10**6, store_once=True, **options):
    stacked = episodes(store_once=store_once, stack={"obs": 4})
    return {"replay": ReplaySpec(fields, capacity, episodes=stacked, **options)}


def reserved(arena):
    return arena.stats()["replay"].reserved_bytes


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_of_every_dtype_comes_back(dtype):
    field, random = Field((5, 23), dtype, compress=True), np.random.default_rng(0)
    noise = random.integers(0, 2 if dtype == "bool" else 256, (900, field.nbytes), np.uint8)
    noise[100:400] = noise[100] * (random.random((300, field.nbytes)) < 0.98)
    noise[500:700, 20:] = 0
    values = noise.view(storage_dtype(field)).reshape(900, 5, 23)
    with one_replay({"value": field}, 1000, envs_per_writer=3) as (_, replay):
        replay.add({"value": values})
        assert next(replay.export())["value"].tobytes() == values.tobytes()


@pytest.mark.parametrize("store_once", [False, True])
def test_frames_take_a_small_part_of_their_size(store_once):
    specs = game(capacity=6000, store_once=store_once, priority=Priority()) | {
        "batches": BatchSpec("replay", 16)
    }
    with shmbuf.allocate(None, specs) as arena:
        play(replay := arena.replay(), 0, 6000)
        assert len(replay) == 6000 and reserved(arena) < 6000 * 7056 / 8
        assert arena.stats()["replay"].compression_ratio > 20
        assert_right(batch := replay.sample(300))
        assert_right(replay.sample(300, out=batch))
        assert_right(next(arena.batches(timeout=30))[0])
        sequences = replay.sample_sequences(4, 30, burn_in=3)
        assert_right({name: values[sequences.mask] for name, values in sequences.items()})


def test_noise_takes_hardly_more_than_raw_and_the_minimum_has_room_for_it():
    values = np.random.default_rng(0).integers(0, 256, (6000, 84, 84), np.uint8)
    specs = {"replay": ReplaySpec({"obs": FRAME}, 10**5, min_capacity=2000, writers=3)}
    with vise(stepped=True) as limit, shmbuf.allocate(None, specs, cushion=0) as arena:
        at_first = reserved(arena)
        (replay := arena.replay()).add({"obs": values})
        assert arena.stats()["replay"].compression_ratio > 0.99
        assert reserved(arena) < 1.03 * values.nbytes
        limit.set(0)
        look(arena)
        assert reserved(arena) == at_first
        for turn in range(40):
            assert len(replay) >= 2000
            arena.replay(lane=turn % 3).add({"obs": values[: 1 + 97 * (turn % 4)]})
        assert reserved(arena) == at_first


def test_padded_tokens_cost_their_content():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 400, 5000)
    tokens = random.integers(1, 50_000, (5000, 2000), np.int32) * (
        np.arange(2000) < lengths[:, None]
    )
    with one_replay({"tokens": Field(2000, "int32", compress=True)}, 5000) as (arena, replay):
        replay.add({"tokens": tokens})
        assert arena.stats()["replay"].compression_ratio > 8.5
        assert np.array_equal(exported(replay, "tokens"), tokens)


def test_under_a_limit_it_holds_the_newest_frames():
    with shmbuf.allocate(None, game(max_bytes="4MiB")) as arena:
        play(replay := arena.replay(), 0, 40_000)
        assert 8000 < len(replay) < 40_000 and reserved(arena) <= 4 * MIB
        assert_right(batch := replay.sample(500))
        assert batch["reward"].min() >= 40_000 - len(replay) - 1


def test_the_guard_names_the_element_and_dumps_the_values(tmp_path):
    fields = {"obs": Field(500, compress=True), "next_obs": Field(500, bound=50), "done": FLAG}
    obs = np.zeros((41, 500), np.float32)
    obs[:, 0], obs[20, 77], obs[30, 5] = np.arange(41), np.nan, 60
    options = {
        "guard": shmbuf.Guard(dump_dir=tmp_path),
        "episodes": episodes(reward=None, store_once=True),
    }
    with one_replay(fields, 1000, **options) as (arena, replay):
        replay.add({"obs": obs[:-1], "next_obs": obs[1:], "done": np.arange(40) == 39})
        assert set(replay.sample(3000)["obs"][:, 0]) == set(range(40)) - {19, 20, 29}
        eventually(lambda: not arena.stats()["replay"].guard_lag)
        events = arena.guard_events()
        found = {(event.field, event.step, event.element) for event in events}
        assert found == {("next_obs", 19, (77,)), ("obs", 20, (77,)), ("next_obs", 29, (5,))}
        dumped = np.load(next(event.dump for event in events if event.dump))["field_obs"][:, 0]
        assert dumped.tobytes() == obs[: len(dumped)].tobytes() and len(dumped) >= 20


def test_a_snapshot_stays_compressed_and_converts_either_way(tmp_path):
    plain = game({name: Field(f.shape, f.dtype) for name, f in GAME.items()}, 4000)
    with shmbuf.allocate(None, game()) as arena:
        play(arena.replay(), 0, 3000)
        arena.save(tmp_path / "small")
    assert os.path.getsize(tmp_path / "small") < 3000 * 7056 / 15
    for source, specs, target in (
        ("small", None, "-"),
        ("small", plain, "large"),
        ("large", game(), "-"),
    ):
        with shmbuf.restore(None, tmp_path / source, specs=specs) as arena:
            assert len(arena.replay()) == 3000
            for chunk in arena.replay().export():
                assert_right(chunk)
            arena.save(tmp_path / target)
    assert os.path.getsize(tmp_path / "large") > 3000 * 7056


@pytest.mark.parametrize("region", ["log", "rows", "final_offsets", "log_blocks"])
def test_damaged_bytes_never_reach_a_learner(region, tmp_path):
    random, refused = np.random.default_rng(0), 0
    with shmbuf.allocate(None, game(capacity=2000)) as arena:
        play(replay := arena.replay(seed=0), 200, 330)
        memory = replay._state().storage.region(region)
        used = np.flatnonzero(memory[:60_000])
        used = used[used % 16 < 8] if region == "rows" else used  # only the references
        for place in random.choice(used, 12 * int(os.environ.get("SHMBUF_TEST_FUZZ", 1))):
            memory[place] ^= (change := random.integers(1, 256, dtype=np.uint8))
            try:
                assert_right(replay.get(np.arange(3, 130)))
            except shmbuf.CorruptSegment:
                refused += 1
            with contextlib.suppress(shmbuf.CorruptSegment):
                arena.save(tmp_path / "saved")
            memory[place] ^= change
    assert refused or region == "log_blocks"


def test_other_buffers_ignore_it():
    specs = {"ring": RingSpec({"obs": FRAME}), "weights": WeightsSpec({"w": FRAME})}
    with shmbuf.allocate(None, specs) as arena, arena.ring().write() as slot:
        assert slot["obs"].shape == (84, 84)


_WITHOUT_LZ4 = """
import sys, numpy as np, shmbuf
sys.modules["lz4"] = None
for compress in (False, True):
    spec = shmbuf.ReplaySpec({"x": shmbuf.Field(99, compress=compress)}, 10)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add({"x": np.ones((1, 99))})
        print(arena.replay().sample(1)["x"].sum())
"""


def test_without_lz4_allocate_says_what_to_install():
    missing = subprocess.run([sys.executable, "-c", _WITHOUT_LZ4], capture_output=True, text=True)
    assert missing.stdout.split() == ["99.0"] and "pip install lz4" in missing.stderr


def act(name, lane):
    with shmbuf.attach(name) as arena:
        play(arena.replay(), 3000 * lane, 3000 * lane + 1200)


@pytest.mark.filterwarnings("ignore::shmbuf.BudgetWarning")  # that it leaves the mount
@pytest.mark.exhaustive
def test_an_unsized_buffer_for_ten_million_frames_runs_in_a_default_container():
    stacked = Episodes(terminated="done", truncated=None, store_once=True, stack={"obs": 4})
    spec = ReplaySpec(GAME, capacity=10_000_000, min_capacity=50_000, writers=64, episodes=stacked)
    with (
        pretend_limits(shm_size="64MiB"),
        shmbuf.allocate("run", {"replay": spec}, backing="auto", guard=True) as arena,
    ):
        assert arena.backing == "anonymous" and reserved(arena) < 500 * MIB
        with multiprocessing.get_context("fork").Pool(2) as actors:
            actors.starmap(act, [("run", lane) for lane in range(2)])
            assert len(arena.replay()) == 2400
            assert_right(arena.replay().sample(200, timeout=30))
