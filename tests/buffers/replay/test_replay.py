import array
import contextlib
import itertools
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from processes import eventually, finish, running

import shmbuf
from shmbuf import Field, ReplaySpec, _native
from shmbuf.spec.fields import DTYPES, leaves, storage_dtype

FIELDS = {
    "obs": {"camera": Field((3, 5), "uint8"), "joints": Field(7)},
    "action": Field(dtype="int64"),
    "reward": Field(),
    "done": Field(dtype="bool"),
}


def rows_for(numbers):
    n = np.asarray(numbers)
    return {
        "obs": {
            "camera": (n[:, None, None] + np.arange(15).reshape(3, 5)).astype(np.uint8),
            "joints": (n[:, None] + np.arange(7) / 8).astype(np.float32),
        },
        "action": n.astype(np.int64),
        "reward": -n.astype(np.float32),
        "done": n % 3 == 0,
    }


def assert_whole(batch):
    for (path, got), (_, wanted) in zip(
        leaves(batch), leaves(rows_for(batch["action"])), strict=True
    ):
        assert got.dtype == wanted.dtype and got.flags.c_contiguous
        assert np.array_equal(got, wanted), path


_arenas = contextlib.ExitStack()


@pytest.fixture(autouse=True)
def arenas_closed_afterwards():
    """Or their threads would run on into later tests, until the garbage collector came."""
    with _arenas:
        yield


def replay_of(capacity=100, fields=FIELDS, seed=0, **options):
    arena = shmbuf.allocate(None, {"replay": ReplaySpec(fields, capacity, **options)})
    return _arenas.enter_context(arena).replay(seed=seed)


def test_the_newest_rows_are_held_and_come_back_nested():
    replay = replay_of(100)
    for start in range(0, 259, 37):
        replay.add(rows_for(range(start, start + 37)))
    batch = replay.sample(5000)
    assert (len(replay), replay.added) == (100, 259)
    assert set(batch["action"].tolist()) == set(range(159, 259))
    assert np.array_equal(batch.ids, batch["action"])
    assert batch.weights is batch.discounts is batch.mask is None
    assert_whole(batch)


@pytest.mark.parametrize("width", [1, 2, 3, 5, 8, 9, 16, 17, 33, 64, 65, 128, 129, 1000, 5000])
def test_every_dtype_and_size_is_copied_exactly(width):
    random, count = np.random.default_rng(width), 600
    for dtypes in (["uint8"], DTYPES if width < 200 else ["float32", "int8"]):
        fields = {dtype: Field(width, dtype) for dtype in dtypes}
        rows = {
            n: random.integers(0, 100, (count, width)).astype(storage_dtype(f))
            for n, f in fields.items()
        }
        replay = replay_of(4 * count, fields)
        replay.add(rows)
        batch = replay.sample(700)
        for name in fields:
            assert np.array_equal(batch[name], rows[name][batch.ids])


def test_a_sample_that_is_streamed_field_by_field_is_exact():
    fields = {"a": Field(257, "uint8"), "b": Field(), "c": Field(101), "d": Field(3, "int16")}
    random = np.random.default_rng(0)
    rows = {n: random.integers(0, 255, (500, *f.shape)).astype(f.dtype) for n, f in fields.items()}
    replay = replay_of(500, fields)
    replay.add(rows)
    batch = replay.sample(5003)
    assert all(np.array_equal(batch[name], rows[name][batch.ids]) for name in fields)


def test_more_fields_than_the_native_code_keeps_on_its_stack():
    replay = replay_of(4, {f"f{i}": Field() for i in range(100)})
    for _ in range(2):
        replay.add_one({f"f{i}": float(i) for i in range(100)})
    assert [value[0] for value in replay.sample(1).values()] == list(range(100))


FORMS = {
    "float64": lambda a: a.astype(np.float64) if a.dtype.kind == "f" else a,
    "lists": lambda a: a.tolist(),
    "Fortran order": np.asfortranarray,
    "every other row": lambda a: np.repeat(a, 2, axis=0)[::2],
    "reversed memory": lambda a: a[::-1].copy()[::-1],
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "long long": lambda a: array.array("q", a) if a.dtype == np.int64 else a,
    "a subclass": lambda a: a.view(np.recarray),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_are_taken_in_any_form(form):
    replay = replay_of()
    for start in (0, 10):  # the first add takes the careful path, and the second the fast one
        rows = rows_for(range(start, start + 10))
        rows["obs"] = {name: FORMS[form](value) for name, value in rows["obs"].items()}
        replay.add({k: v if k == "obs" else FORMS[form](v) for k, v in rows.items()})
    assert_whole(batch := next(replay.export()))
    assert batch["action"].tolist() == list(range(20))


@pytest.mark.parametrize("scalar", [lambda x: x, lambda x: x.item(), np.asarray])
def test_add_one_takes_python_and_numpy_scalars(scalar):
    replay, rows = replay_of(), rows_for(range(6))
    for i in range(6):
        obs = {name: value[i] for name, value in rows["obs"].items()}
        replay.add_one(
            {"obs": obs, **{k: scalar(rows[k][i]) for k in ("action", "reward", "done")}},
            valid=i != 4,
        )
    assert_whole(batch := next(replay.export()))
    assert batch["action"].tolist() == [0, 1, 2, 3, 5]


STRINGS = "T" if hasattr(np.dtypes, "StringDType") else "U"  # no built-in type number
BAD_ROWS = {
    "missing 'reward'": lambda r: r.pop("reward"),
    "unknown 'extra'": lambda r: r.update(extra=r["reward"]),
    "Did you mean 'reward'": lambda r: r.update(rewards=r.pop("reward")),
    "in 'obs'.*missing 'joints'": lambda r: r["obs"].pop("joints"),
    "expected a dict": lambda r: r.update(obs=r["reward"]),
    r"expected shape \(4, 7\), got \(4, 6\)": lambda r: r["obs"].update(joints=np.zeros((4, 6))),
    r"expected shape \(4,\), got \(2,\)": lambda r: r.update(reward=np.zeros(2, "f")),
    r"expected shape \(4,\), got \(4, 1\)": lambda r: r.update(reward=np.zeros((4, 1), "f")),
    "never broadcast": lambda r: r.update(reward=1.0),
    "expected dtype int64, got float64": lambda r: r.update(action=np.zeros(4)),
    "expected dtype bool, got int64": lambda r: r.update(done=np.zeros(4, int)),
    "got object": lambda r: r.update(reward=[None] * 4),
    "got (<U1|StringDType)": lambda r: r.update(action=np.array(list("abcd"), STRINGS)),
    "got complex": lambda r: r.update(reward=np.zeros(4, complex)),
    "from 300 to 300": lambda r: r["obs"].update(camera=np.full((4, 3, 5), 300)),
    "cannot be read as an array": lambda r: r.update(reward=[1, [2], 3, 4]),
    "whole steps": lambda r: r.update(rows_for(range(3))),
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_add_says_why_and_writes_nothing(message):
    replay = replay_of(4, envs_per_writer=2)
    replay.add(rows_for(range(4)))
    BAD_ROWS[message](rows := rows_for(range(50, 54)))
    with pytest.raises(shmbuf.SchemaError, match=message):
        replay.add(rows)
    assert replay.added == 4
    assert_whole(held := next(replay.export()))
    assert held["action"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("use add_one", lambda r: r.add({"x": np.zeros(3)})),
        ("valid: expected bools", lambda r: r.add({"x": np.zeros((2, 3))}, valid=[1, 0])),
        ("valid: expected bools", lambda r: r.add_one({"x": np.zeros(3)}, valid=None)),
        ("no priorities", lambda r: r.add({"x": np.zeros((2, 3))}, priority=1.0)),
        ("batch_size must be at least 1", lambda r: r.sample(0)),
        ("batch_size must be a whole number", lambda r: r.sample("4")),
        ("where episodes end", lambda r: r.sample(4, n_step=2)),
        ("length must be a whole number", lambda r: r.sample_sequences(4, None)),
        ("timeout must be", lambda r: r.sample(4.0, timeout=-1)),
        ("expected a writable", lambda r: r.sample(4, out={"x": np.zeros((4, 3))})),
        ("C-contiguous", lambda r: r.sample(4, out={"x": np.zeros((3, 4), "f").T})),
    ],
)
def test_a_bad_call_says_why(message, call):
    replay = replay_of(4, {"x": Field(3)})
    replay.add_one({"x": np.ones(3)})
    replay.sample(1)
    with pytest.raises(shmbuf.SchemaError, match=message):
        call(replay)


def test_the_one_valid_row_among_many_is_found():
    replay = replay_of(50_000)
    replay.add(rows_for(range(50_000)), valid=np.arange(50_000) == 31_337)
    assert (len(replay), replay.added) == (1, 1)
    assert set(replay.sample(300)["action"].tolist()) == {31_337}


def test_sampling_waits_for_min_size_and_is_then_released():
    replay, batches = replay_of(min_size=10), []
    replay.add(rows_for(range(10)), valid=np.arange(10) > 0)
    with pytest.raises(shmbuf.Timeout, match="holds 9 valid rows, and min_size is 10"):
        replay.sample(1, timeout=0.05)
    waiter = threading.Thread(target=lambda: batches.append(replay.sample(4, timeout=60)))
    waiter.start()
    waiter.join(0.1)
    assert waiter.is_alive()
    replay.add(rows_for([10]))
    waiter.join()
    assert_whole(batches[0])


def test_a_seed_repeats_its_draws_whatever_path_each_call_takes():
    with shmbuf.allocate(None, {"replay": ReplaySpec(FIELDS, 1000)}) as arena:
        arena.replay().add(rows_for(range(1000)))

        def draws(seed, count):
            replay = arena.replay(seed=seed)
            return np.concatenate([replay.sample(count).ids for _ in range(5)]).tolist()

        assert draws(7, 16) == draws(7, np.int64(16))
        assert len({tuple(draws(seed, 16)) for seed in (0, 1, 2, None, None)}) == 5


@pytest.mark.parametrize("count", [8, 20_000])
def test_a_batch_is_unchanged_after_the_buffer_has_been_overwritten(count):
    replay = replay_of(100)
    replay.add(rows_for(range(100)))
    batch = replay.sample(count)
    lone_view, actions = replay.sample(count)["obs"]["joints"][::2], batch["action"].copy()
    lone_copy = lone_view.copy()
    for start in range(100, 600, 100):
        replay.add(rows_for(range(start, start + 100)))
        replay.sample(count)
    assert np.array_equal(batch["action"], actions) and np.array_equal(lone_view, lone_copy)
    assert_whole(batch)


def test_out_is_filled_in_place():
    replay = replay_of()
    replay.add(rows_for(range(100)))
    first = replay.sample(32)
    second = replay.sample(32, out=first)
    assert second["obs"]["joints"] is first["obs"]["joints"]
    assert np.array_equal(first["action"], second.ids)


def test_get_leaves_out_the_rows_that_are_gone_or_yet_to_come():
    replay = replay_of(10)
    replay.add(rows_for(range(25)))
    batch = replay.get([24, 3, 15, 25, 15])
    assert batch.ids.tolist() == batch["action"].tolist() == [24, 15, 15]
    assert len(replay.get([]).ids) == 0


def write_without_end(name, lane):
    with shmbuf.attach(name) as arena:
        replay, rows = arena.replay(lane=lane), [rows_for(range(i, i + 7)) for i in range(500)]
        while True:
            for some in rows:
                replay.add(some)


def check_samples(name):
    with shmbuf.attach(name) as arena:
        replay = arena.replay()
        while replay.added < 2_000_000:
            assert_whole(replay.sample(2000, timeout=60))


def test_no_row_is_torn_while_writers_lap_their_readers():
    with (
        shmbuf.allocate(None, {"replay": ReplaySpec(FIELDS, 64, writers=2)}) as arena,
        running(write_without_end, arena.name, 0),
        running(write_without_end, arena.name, 1),
        running(check_samples, arena.name) as other_reader,
    ):
        check_samples(arena.name)
        finish(other_reader)


@pytest.mark.parametrize("vectors", range(3), ids=["baseline", "avx2", "avx512"])
def test_no_row_is_torn_by_adds_that_are_streamed(vectors):
    """The rows are reordered by width and padded, and most adds start within a cache line."""
    fields = {"frame": Field(4099, "uint8"), "done": Field(dtype="bool"), "joints": Field(101)}
    count, capacity = 67, 301

    def filled_with(n):
        return {k: np.add.outer(n, np.zeros(f.shape)).astype(f.dtype) for k, f in fields.items()}

    def write(replay):
        _native.choose_vectors(vectors)
        additions = [
            filled_with(np.arange(first, first + count)) for first in (0, count, 2 * count)
        ]
        for rows in itertools.cycle(additions):
            replay.add(rows)

    replay = replay_of(capacity, fields)
    with running(write, replay):
        samples = 0
        while samples < 100 or replay.added < 300 * capacity:
            batch, samples = replay.sample(64, timeout=60), samples + 1
            wanted = filled_with(batch.ids % (3 * count))
            assert all(np.array_equal(batch[name], wanted[name]) for name in fields)


def test_one_writer_too_many_is_told_what_to_raise():
    with shmbuf.allocate(None, {"replay": ReplaySpec(FIELDS, 10)}) as arena:
        arena.replay().add(rows_for([0]))
        with shmbuf.attach(arena.name) as other, pytest.raises(shmbuf.NoFreeLane, match="writers="):
            other.replay().add(rows_for([1]))


def test_several_buffers_of_one_kind_are_told_apart_by_key():
    specs = {"red": ReplaySpec(FIELDS, 10), "blue": ReplaySpec({"x": Field()}, 10)}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay("red").add(rows_for(range(3)))
        assert (len(arena.replay("red")), len(arena.replay("blue"))) == (3, 0)
        with pytest.raises(shmbuf.SchemaError, match="name one of 'red', 'blue'"):
            arena.replay()
        with pytest.raises(shmbuf.SchemaError, match="no RingSpec"):
            arena.ring()


@pytest.mark.usefixtures("no_owner_threads")
def test_no_memory_grows_with_the_number_of_calls():
    specs = shmbuf.offpolicy(2, 50, 3, 1, 0, 4, 2, priority=shmbuf.Priority(), n_step=2)
    specs |= {"ring": shmbuf.RingSpec({"x": Field()}), "w": shmbuf.WeightsSpec({"x": Field()})}
    with shmbuf.allocate(None, specs) as arena:
        replay, ring, weights, steps = (
            arena.replay(),
            arena.ring(),
            arena.weights(),
            arena.batches(),
        )
        rows = {name: np.zeros((2, *field.shape)) for name, field in replay.spec.fields.items()}

        def work(rounds):
            for _ in range(rounds):
                replay.add(rows)
                replay.update_priorities(replay.sample(8).ids, np.ones(8, "f"))
                replay.sample_sequences(2, 3)
                replay.get([1])
                with ring.write(), ring.write():
                    pass
                with ring.read(), ring.read():
                    pass
                weights.publish({"x": 1.0})
                weights.read_into({"x": np.zeros((), "f")})
            for _ in range(rounds // 10):
                next(steps)

        work(100)
        tracemalloc.start()
        work(1000)
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert grown < 30_000


def test_large_copies_let_other_threads_run():
    replay, rows = replay_of(64, {"x": Field(1 << 16)}), {"x": np.ones((64, 1 << 16), "f")}
    replay.add(rows)
    replay.sample(1)
    for call in (lambda: replay.add(rows), lambda: replay.sample(64)):
        until_another_thread_runs_beside(call)


def until_another_thread_runs_beside(call):
    """With switching by the clock put off, another thread runs only if the GIL is given up."""
    turns, shared, stop, interval = [], [], threading.Event(), sys.getswitchinterval()

    def take_turns():
        while not stop.wait(0.0001):
            turns.append(None)

    def has_shared_often():
        before = len(turns)
        call()
        shared.append(len(turns) > before)
        return sum(shared) > 3

    thread = threading.Thread(target=take_turns)
    thread.start()
    sys.setswitchinterval(1000)
    try:
        eventually(has_shared_often)
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()
