"""Every way of reading gives for rows on disk what it gives for a buffer that has no store."""

import contextlib

import numpy as np
import pytest
from disk_kit import (
    add_steps,
    assert_true_rows,
    frames,
    leave_on_disk,
    on_disk,
    rows_of,
    segments,
    spec_of,
    storage_of,
)
from processes import eventually, run_to_end

import shmbuf
from shmbuf import BatchSpec, Field, Priority
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.guard.settings import write_settings

ONCE = {"store_once": True, "mean_length": 5}
STACKED = {**ONCE, "stack": {"obs": 3}}
MUTABLE = {"hidden": Field(4, mutable=True), "value": Field(mutable=True)}
KINDS = {
    "small rows": spec_of(),
    "more envs than steps": spec_of(2000, envs_per_writer=50, episodes=ONCE),
    "large rows": spec_of(150, width=5000, episodes=STACKED),
    "two lanes of stacks": spec_of(writers=2, envs_per_writer=3, episodes=STACKED),
    "compressed": spec_of(width=512, compress=True),
    "compressed stacks": spec_of(width=512, compress=True, envs_per_writer=2, episodes=STACKED),
    "priorities and updates": spec_of(priority=Priority(), extra=MUTABLE, envs_per_writer=2),
}


def each_kind(*quick):
    slow = pytest.mark.exhaustive
    cases = [pytest.param(v, id=k, marks=() if k in quick else slow) for k, v in KINDS.items()]
    return pytest.mark.parametrize("spec", cases)


def plain(batch):
    extras = (getattr(batch, name, None) for name in ("ids", "weights", "discounts", "mask"))
    return {name: array.tobytes() for name, array in batch.items()}, [
        None if array is None else array.tobytes() for array in extras
    ]


def everything_read(arena, seed):
    replay, spec, storage = arena.replay(seed=seed), arena.specs["replay"], storage_of(arena)
    batch = replay.sample(300)
    yield plain(batch)
    if spec.priority:
        replay.update_priorities(batch.ids, np.arange(300, dtype=np.float32))
        replay.update(batch.ids[:50], {"value": np.full(50, seed + 0.5)})
    yield plain(replay.sample(70, n_step=4, along=["reward", "obs"]))
    yield plain(replay.sample(70, n_step=3, threads=2))
    yield plain(replay.sample(9, fields=["reward"]))
    yield plain(replay.sample_sequences(20, 6, burn_in=2))
    yield [plain(episode) for episode in replay.sample_episodes(25)]
    yield plain(replay.get(np.append(batch.ids, [0, 10**9])))
    yield [plain(chunk) for chunk in replay.export()]
    lane = storage.lane(0)
    rows = RowRange(storage, 0, lane.oldest, lane.end)
    places = np.arange(len(rows))
    yield rows.are_bad(places).tolist()
    for number, column in enumerate(storage.form.columns):
        yield rows.raw(number, places, slice(0, column.field.nbytes)).tobytes()


@contextlib.contextmanager
def twins(spec, folder):
    with (
        shmbuf.allocate(None, {"replay": spec}) as in_memory,
        shmbuf.allocate(None, {"replay": spec}, store=folder / "store") as stored,
    ):
        yield in_memory, stored


def assert_same_reading(one, other, seed):
    ways = zip(everything_read(one, seed), everything_read(other, seed), strict=True)
    assert [way for way, (expected, got) in enumerate(ways) if expected != got] == []


def steps_held(spec):
    return spec.capacity // spec.envs_per_writer // spec.writers


@each_kind("more envs than steps", "compressed stacks", "priorities and updates")
def test_a_seed_reads_the_same_wherever_the_rows_lie(spec, tmp_path):
    with twins(spec, tmp_path) as (in_memory, stored):
        for seed, share in enumerate([0.5, 0.6, 0.97, 1.0]):
            for arena in (in_memory, stored):
                add_steps(arena, steps_held(spec) // 2 if seed % 3 == 0 else 3)
            leave_on_disk(stored, share)
            assert_same_reading(in_memory, stored, seed)


@each_kind("compressed stacks")
def test_a_snapshot_has_the_rows_on_disk(spec, tmp_path):
    with twins(spec, tmp_path) as (in_memory, stored):
        for name, arena in (("expected", in_memory), ("got", stored)):
            add_steps(arena, steps_held(spec) + 7)
            if spec.priority:
                arena.replay().update(np.arange(200, 400), {"hidden": np.ones((200, 4))})
            if arena is stored:
                leave_on_disk(arena, 0.8)
            arena.save(tmp_path / name)
    with (
        shmbuf.restore(None, tmp_path / "expected") as expected,
        shmbuf.restore(None, tmp_path / "got") as got,
    ):
        assert_same_reading(expected, got, 0)


def spoil(rows):
    rows["reward"][rows["id"] % 37 == 5] = np.nan
    rows["next_obs"][rows["done"] & (rows["id"] % 3 == 0), 1] = np.inf
    return rows


def findings(arena):
    return sorted((event.step, event.env, event.field) for event in arena.guard_events())


@each_kind("two lanes of stacks")
@pytest.mark.parametrize("scanned_ahead", [False, True])
def test_bad_rows_are_found_after_they_have_left_memory(spec, scanned_ahead, tmp_path):
    with twins(spec, tmp_path) as (in_memory, stored):
        for arena in (in_memory, stored):
            add_steps(arena, min(steps_held(spec), 300 // spec.envs_per_writer + 12), spoil)
        leave_on_disk(stored, 0.9)
        for arena in (in_memory, stored):
            write_settings(arena._ref.session().segment, shmbuf.Guard(dump_dir=tmp_path))
            while scanned_ahead and storage_of(arena).native.scan_ahead(1 << 20):
                pass
        assert_same_reading(in_memory, stored, 0)
        assert findings(stored) == findings(in_memory) != []


def test_a_guard_that_is_first_turned_on_at_a_resume_dumps_a_row_from_disk(tmp_path):
    specs, dumps = {"replay": KINDS["compressed stacks"]}, tmp_path / "dumps"

    def spoil_one(rows):
        rows["reward"][101] = np.nan
        return rows

    with shmbuf.allocate(None, specs, store=tmp_path / "store") as arena:
        add_steps(arena, 200, spoil_one)
    guard = shmbuf.Guard(dump_dir=dumps, history=4)
    with shmbuf.allocate(None, specs, store=tmp_path / "store", resume="latest", guard=guard):
        eventually((dumps / "nan_dump_latest.npz").exists)
    with np.load(dumps / "nan_dump_latest.npz") as dump:
        assert dump["field_id"][:, 0].tolist() == [95, 97, 99, 101]
        assert np.array_equal(dump["field_obs"][:, 0], frames(np.arange(95, 102, 2), 512))


def sample_in_child(name):
    with shmbuf.attach(name) as arena:
        assert_true_rows(arena.specs["replay"], arena.replay().sample(500))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_another_process_reads_them(method, tmp_path):
    with on_disk(tmp_path, spec_of(), 600) as arena:
        arena.replay().sample(10)
        run_to_end(sample_in_child, arena.name, method=method)


def test_the_double_buffer_mixes_rows_from_disk(tmp_path):
    spec = spec_of()
    others = {"online": spec, "batches": BatchSpec({"replay": 0.5, "online": 0.5}, 64)}
    with shmbuf.allocate(None, {"replay": spec, **others}, store=tmp_path) as arena:
        arena.replay("replay").add(rows_of(spec, 0, 0, 600))
    with shmbuf.allocate(
        None, {"replay": spec, **others}, store=tmp_path, resume="latest"
    ) as arena:
        arena.replay("online").add(rows_of(spec, 0, 1000, 1100))
        expected = rows_of(spec, 0, 0, 1100)
        for _, step in zip(range(4), arena.batches(), strict=False):
            (batch,) = step
            assert np.count_nonzero(batch["id"] < 600) == 32
            assert np.array_equal(batch["obs"], expected["obs"][batch["id"]])


def bytes_on_disk(store):
    return sum(p.stat().st_size + p.with_suffix(".index").stat().st_size for p in segments(store))


@pytest.mark.parametrize(("envs", "steps"), [(1, 4000), (4000, 1)])
def test_small_rows_take_little_more_on_disk(envs, steps, tmp_path):
    spec = shmbuf.ReplaySpec({"x": Field(2)}, 40_000, envs_per_writer=envs, priority=Priority())
    with shmbuf.allocate(None, {"replay": spec}, store=tmp_path) as arena:
        for _ in range(5):
            arena.replay().add({"x": np.ones((envs * steps, 2))})
            arena.checkpoint()
    assert 1 < bytes_on_disk(tmp_path) / (5 * envs * steps * 8) < 1.05


def test_compressed_rows_do_not_repeat_their_keys(tmp_path):
    """Each extent has only two steps, whose keys are many times their size."""
    spec = spec_of(1000, width=4096, compress=True, envs_per_writer=4, episodes=STACKED)
    with shmbuf.allocate(None, {"replay": spec}, store=tmp_path) as arena:
        for _ in range(25):
            add_steps(arena, 2)
            arena.checkpoint()
        storage = storage_of(arena)
        in_memory = 200 * (4 * 4096 / storage.compression_ratio() + storage.form.row_bytes)
        assert storage.compression_ratio() > 4
    assert 0.9 < bytes_on_disk(tmp_path) / in_memory < 1.1
