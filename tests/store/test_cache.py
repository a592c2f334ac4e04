"""The index and the cache: what they hold, what they evict, and the memory that they take."""

import contextlib
import os

import numpy as np
import pytest
from cache_kit import Stream, mark_written, two_levels
from elastic_kit import UNBOUNDED, let_grow, look, vise
from processes import eventually

import shmbuf
from shmbuf import Field, Priority, ReplaySpec
from shmbuf.format import words
from shmbuf.format.geometry import Stored
from shmbuf.format.layout import layout_of

KIB, MIB = 1 << 10, 1 << 20
each_kind = pytest.mark.parametrize("kind", ["plain", "once", "compressed"])


@contextlib.contextmanager
def cached(spec, unwritten_bytes=64 * KIB, rows=10_000):
    """Yields the arena and its limit. The monitor looks only when it is told to."""
    with (
        vise(stepped=True, floor=True) as limit,
        two_levels(unwritten_bytes, rows),
        shmbuf.allocate(None, {"replay": spec}, guard=False, cushion=0, processes=2) as arena,
    ):
        yield arena, limit


def reserved(replay):
    return replay._storage().native.reserved()[0]


def resident(arena):
    segment = arena._ref.session().segment
    if segment.layout.backing != "shm":
        pytest.skip("only a file tells its pages")
    return 512 * os.fstat(segment.descriptor).st_blocks


def spans(replay):
    return [(lane.oldest, lane.end) for lane in replay._storage().lanes()]


@each_kind
@pytest.mark.parametrize(
    "unwritten_bytes", [pytest.param(1, marks=pytest.mark.exhaustive), 8 * KIB, MIB]
)
def test_it_holds_the_rows_that_plain_storage_holds(kind, unwritten_bytes):
    """Lane 2 goes idle, so that its tail ages out unwritten."""
    stream, rng = Stream(kind), np.random.default_rng(0)
    spec = stream.spec(2400, writers=3, envs_per_writer=2)
    with (
        shmbuf.allocate(None, {"replay": spec}, guard=False) as plain,
        cached(spec, unwritten_bytes) as (arena, _),
    ):
        for turn in range(60):
            lane, steps = int(rng.integers(3 if turn < 15 else 2)), int(rng.integers(1, 90))
            stream.add(plain.replay(lane=lane), lane, steps)
            stream.add_and_write(arena.replay(lane=lane), lane, steps)
            assert spans(arena.replay()) == spans(plain.replay())
        oldest, end = spans(arena.replay())[2]
        assert oldest == end > 0
        stream.add_and_write(arena.replay(lane=2), 2, 9)
        stream.check_cached(arena.replay())


@each_kind
@pytest.mark.parametrize("episode", [1, 5])
def test_idle_writers_hold_nobody_up_in_the_smallest_cache(kind, episode):
    stream = Stream(kind, episode=episode)
    with cached(stream.spec(4000, writers=6, envs_per_writer=2), 1) as (arena, limit):
        limit.set(0)
        look(arena)
        for lane in range(6):
            stream.add_and_write(arena.replay(lane=lane), lane, 3 + lane)
        stream.add_and_write(arena.replay(lane=0), 0, 300)
        for lane in range(6):
            stream.add_and_write(arena.replay(lane=lane), lane, 2)
        stream.check_cached(arena.replay())
        assert len(arena.replay()) == arena.replay().added
        assert reserved(arena.replay()) == arena.replay()._state().layout.least_bytes


@each_kind
def test_a_row_may_be_larger_than_the_room_for_unwritten_rows(kind):
    stream = Stream(kind, width=100 * KIB)
    with cached(stream.spec(100), 4 * KIB) as (arena, _):
        assert stream.add_and_write(arena.replay(), 0, 20) or kind == "compressed"
        stream.check_cached(arena.replay())
        assert len(arena.replay()) == 20


@pytest.mark.parametrize(("writers", "envs", "steps"), [(1024, 1, 3), (2, 4096, 8)])
def test_very_many_writers_or_envs(writers, envs, steps):
    stream = Stream("once", width=16)
    spec = stream.spec(writers * envs * steps, writers=writers, envs_per_writer=envs)
    with cached(spec, 64 * KIB) as (arena, _):
        for lane in [*range(0, writers, 1 + writers // 9), writers - 1]:
            stream.add_and_write(arena.replay(lane=lane), lane, max(2 * steps, 500 // envs))
        stream.check_cached(arena.replay())
        assert len(arena.replay()) >= min(spec.capacity, arena.replay().added)


@each_kind
def test_the_monitor_takes_the_cache_and_no_row(kind):
    stream = Stream(kind, width=KIB)
    with cached(stream.spec(3000, priority=Priority()), 64 * KIB) as (arena, limit):
        replay, at_first = arena.replay(), resident(arena)
        least = replay._state().layout.least_bytes
        for _ in range(2):
            stream.add_and_write(replay, 0, 2000)
            stream.write(replay)
            held, grown = len(replay), reserved(replay)
            assert grown > least + (MIB if kind != "compressed" else 0)
            limit.set(0)
            look(arena)
            assert len(replay) == held == min(3000, replay.added)
            assert reserved(replay) == least and resident(arena) <= at_first + 128 * KIB
            stream.check_cached(replay)
            limit.set(UNBOUNDED)
            let_grow(replay)


@each_kind
def test_the_monitor_leaves_unwritten_rows_and_does_not_wait_for_them(kind):
    stream = Stream(kind, width=4 * KIB)
    with cached(stream.spec(3000), 256 * KIB) as (arena, limit):
        replay = arena.replay()
        replay._state().control[words.UNWRITTEN_CREDIT] = UNBOUNDED  # as if it had had no owner
        stream.add(replay, 0, 2500, timeout=0)
        limit.set(0)
        look(arena)
        stream.check_cached(replay)
        assert replay._storage().lane(0).cache_floor == 0
        mark_written(replay)
        look(arena)
        assert reserved(replay) == replay._state().layout.least_bytes


@each_kind
def test_the_unwritten_rows_fit_into_the_minimum(kind):
    """So all that is above it can be given back at once."""
    stream = Stream(kind, width=4 * KIB)
    with cached(stream.spec(3000, writers=2), 512 * KIB) as (arena, limit):
        stream.add_and_write(arena.replay(lane=0), 0, 1000)
        with pytest.raises(shmbuf.Timeout):
            stream.add(arena.replay(lane=1), 1, 10_000, timeout=0)
        limit.set(0)
        look(arena)
        assert reserved(arena.replay()) <= 1.1 * arena.replay()._state().layout.least_bytes


@each_kind
def test_the_cache_takes_no_more_than_the_capacity_needs(kind):
    stream = Stream(kind, width=KIB)
    with (
        shmbuf.allocate(None, {"replay": stream.spec(2000)}, guard=False) as plain,
        cached(stream.spec(2000)) as (arena, _),
    ):
        stream.add(plain.replay(), 0, 8000)
        stream.add_and_write(arena.replay(), 0, 8000)
        assert arena.replay()._storage().lane(0).cache_floor <= 6000
        assert reserved(arena.replay()) <= 1.05 * reserved(plain.replay()) + 512 * KIB


def test_a_cache_that_is_no_longer_written_shares_its_memory():
    def fill(key, mebibytes):
        for _ in range(mebibytes):
            arena.replay(key).add({"x": np.zeros((4, 256 * KIB), np.uint8)}, timeout=0)
            mark_written(arena.replay(key))
            look(arena)

    specs = dict.fromkeys(("demos", "online"), ReplaySpec({"x": Field(256 * KIB, "uint8")}, 1000))
    with (
        vise(stepped=True) as limit,
        two_levels(2 * MIB),
        shmbuf.allocate(None, specs, guard=False, cushion=0) as arena,
    ):
        limit.set(64 * MIB)
        fill("demos", 64)
        assert reserved(arena.replay("demos")) > 50 * MIB
        fill("online", 400)
        sizes = [reserved(arena.replay(key)) for key in specs]
        assert min(sizes) > 0.8 * max(sizes) and sum(sizes) > 50 * MIB, sizes
        assert len(arena.replay("demos")) == 256


def test_max_bytes_bounds_the_cache_and_not_the_rows():
    stream = Stream(width=2 * KIB)
    with cached(stream.spec(3000, max_bytes=MIB)) as (arena, _):
        stream.add_and_write(replay := arena.replay(), 0, 3500)
        assert len(replay) == 3000
        assert MIB / 2 < reserved(replay) - replay._state().layout.index_bytes[0] <= MIB


def test_min_size_rows_need_not_fit_into_the_cache():
    stream = Stream(width=2 * KIB)
    spec = stream.spec(3000, min_size=2000, max_bytes=MIB)
    with pytest.raises(shmbuf.SchemaError, match="lower min_size"):
        layout_of({"replay": spec})
    with cached(spec) as (arena, _):
        assert arena.replay()._state().layout.least_bytes < MIB


def test_a_cache_that_is_too_small_is_told_a_size_that_fits():
    def lay_out(max_bytes):
        spec = Stream(width=100 * KIB).spec(1000, writers=8, max_bytes=max_bytes)
        layout_of({"r": spec}, stored={"r": Stored(1000, KIB)})

    with pytest.raises(shmbuf.SchemaError, match="not on disk yet") as raised:
        lay_out(MIB)
    lay_out(str(raised.value).split("'")[1])


def test_min_capacity_keeps_that_many_rows_in_memory():
    stream = Stream(width=KIB)
    with cached(stream.spec(3000, min_capacity=1000)) as (arena, limit):
        stream.add_and_write(replay := arena.replay(), 0, 3000)
        stream.write(replay)
        limit.set(0)
        look(arena)
        assert 1000 <= 3000 - replay._storage().lane(0).cache_floor < 1200


def add_numbers(replay, count):
    for _ in range(count // 10_000):
        rows = {"x": np.zeros((10_000, *replay.spec.fields["x"].shape), np.float32)}
        replay.add(rows, timeout=60)
        mark_written(replay)


@pytest.mark.parametrize("capacity", [None, 400_000])
def test_a_row_on_disk_takes_at_most_24_bytes(capacity):
    spec = ReplaySpec({"x": Field()}, capacity, priority=Priority())
    with cached(spec, 128 * KIB, rows=400_000) as (arena, limit):
        replay, at_first = arena.replay(), resident(arena)
        assert capacity or at_first < MIB
        add_numbers(replay, 450_000)
        replay.update_priorities([449_999], [2.0])
        limit.set(0)
        look(arena)
        assert len(replay) == 400_000
        assert resident(arena) <= 24 * 400_000


def test_the_cache_makes_room_for_the_index(caplog):
    spec = ReplaySpec({"x": Field(16)}, priority=Priority())
    with (
        vise() as limit,
        two_levels(MIB, rows=10**6),
        shmbuf.allocate(None, {"replay": spec}, guard=False, cushion=0, processes=2) as arena,
    ):
        limit.set(12 * MIB)
        control = arena.replay()._state().control
        eventually(lambda: 0 < control[words.HARD_CEILING] <= 12 * MIB)
        add_numbers(replay := arena.replay(), 400_000)
        assert len(replay) == 400_000 and replay._storage().lane(0).cache_floor > 300_000
    assert "their index" not in caplog.text


def test_an_index_with_no_room_drops_its_oldest_rows_and_says_so(caplog):
    spec = ReplaySpec({"x": Field()}, priority=Priority())
    with (
        vise() as limit,
        two_levels(256 * KIB, rows=10**6),
        shmbuf.allocate(None, {"replay": spec}, guard=False, cushion=0, processes=2) as arena,
    ):
        limit.set(3 * MIB)
        control = arena.replay()._state().control
        eventually(lambda: 0 < control[words.HARD_CEILING] <= 3 * MIB)
        add_numbers(replay := arena.replay(), 300_000)
        assert 30_000 < len(replay) < 200_000 and reserved(replay) <= 3 * MIB
    assert "no memory is left for their index" in caplog.text


def test_rows_on_disk_enter_the_index_and_a_gap_drops_those_before_it():
    def enter(position, count, invalid):
        flags = np.zeros(count, np.uint8)
        flags[invalid] = words.ROW_INVALID
        native.enter(0, position, flags, None, np.arange(count, dtype=np.uint64))

    stream = Stream()
    with cached(stream.spec(10_000)) as (arena, _):
        replay = arena.replay()
        native = replay._storage().native
        enter(0, 120, [3, 110])
        assert (len(replay), replay.added) == (118, 118)
        enter(125, 10_020, [2, 30])
        assert len(replay) == 9_999 and spans(replay) == [(145, 10_145)]
        with pytest.raises(shmbuf.CorruptSegment):
            enter(100, 1, [])
        stream.add_and_write(replay, 0, 77)
        assert replay._storage().lane(0).cache_floor == 10_145
        stream.check_cached(replay)


def test_neither_floor_can_be_moved_past_what_is_written():
    stream = Stream()
    with cached(stream.spec(1000)) as (arena, _):
        stream.add(replay := arena.replay(), 0, 50)
        stream.write(replay)
        stream.add(replay, 0, 50)
        storage = replay._storage()
        storage.native.evict_below(0, 80)
        assert (storage.lane(0).cache_floor, len(replay)) == (50, 100)
        storage.native.drop_below(0, 80)
        assert len(replay) == 50
        stream.check_cached(replay)


def test_private_shares_are_refused():
    with pytest.raises(shmbuf.SchemaError, match=r"pooled=False .* store="):
        layout_of({"r": Stream().spec(100, pooled=False)}, stored={"r": Stored(100, KIB)})
