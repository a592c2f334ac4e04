"""Elastic buffers grow as rows arrive, and give their oldest rows' memory back."""

import dataclasses
import mmap
import os
import re
import threading
from time import sleep

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, let_grow, look, stopped_read, vise
from processes import eventually, run_to_end
from replay_kit import episodes

import shmbuf
from shmbuf import BudgetExceeded, Field, Priority, ReplaySpec, SchemaError
from shmbuf.arena.memory_monitor import MemoryMonitor
from shmbuf.budget.limits.shared_memory import system_v_segments
from shmbuf.testing import pretend_limits

MIB = 1 << 20
WIDE = Field(250, "int32")
FIELDS = {"obs": WIDE, "time": Field(dtype="int64")}
STEPS = {**FIELDS, "next_obs": WIDE, "done": Field(dtype="bool"), "reward": Field()}
both_backings = pytest.mark.parametrize("backing", ["shm", "anonymous"])


def elastic(fields=FIELDS, capacity=10**9, **options):
    return {"replay": ReplaySpec(fields, capacity, **{"min_capacity": 1000, **options})}


def add(replay, count, length=50):
    """Every value follows from the row's time."""
    for start in range(replay.added, (end := replay.added + count), 2000):
        time = np.arange(start, min(start + 2000, end))
        done = time % length == length - 1
        rows = {"time": time, "done": done, "reward": time}
        for name, values in (("obs", time), ("next_obs", np.where(done, -time, time + 1))):
            rows[name] = np.broadcast_to(values.astype(np.int32)[:, None], (len(time), 250))
        replay.add({name: rows[name] for name in replay.spec.fields})


def assert_holds_the_newest(replay):
    chunks = [*replay.export(), replay.sample(2000, timeout=5)]
    for chunk in chunks:
        assert (chunk["obs"] == chunk["time"][:, None]).all()
        if "next_obs" in chunk:
            due = np.where(chunk["done"], -chunk["time"], chunk["time"] + 1)
            assert (chunk["next_obs"] == due[:, None]).all()
    times = np.concatenate([chunk["time"] for chunk in chunks[:-1]])
    assert times.tolist() == list(range(replay.added - len(replay), replay.added))


def resident(arena):
    """What the kernel says that the arena takes."""
    segment = arena._ref.session().segment
    anonymous = segment.header.anonymous
    beside = system_v_segments()[anonymous.id][1] if anonymous else 0
    return 512 * os.fstat(segment.descriptor).st_blocks + beside


@both_backings
@pytest.mark.parametrize("fields", [FIELDS, STEPS], ids=["plain", "once"])
@pytest.mark.parametrize("priority", [None, Priority()], ids=["uniform", "prioritized"])
@pytest.mark.exhaustive
def test_it_grows_gives_back_and_grows_again(backing, fields, priority):
    options = {"episodes": episodes(store_once=True)} if fields is STEPS else {}
    specs = elastic(fields, priority=priority, writers=2, **options)
    with (
        vise(stepped=True) as limit,
        shmbuf.allocate(None, specs, backing=backing, cushion=0) as arena,
    ):
        replay, at_first = arena.replay(), resident(arena)
        assert 0 <= at_first - shmbuf.plan(specs, backing=backing).segment_bytes <= mmap.PAGESIZE
        assert at_first < 16 * MIB
        add(replay, 60_000)
        assert len(replay) == 60_000
        assert_holds_the_newest(replay)
        limit.set(30 * MIB)
        look(arena)
        stats = arena.stats()["replay"]
        assert 27 * MIB < stats.reserved_bytes < 30 * MIB and stats.limited_by == "vise"
        assert resident(arena) == pytest.approx(stats.reserved_bytes, abs=MIB)
        assert stats.given_back_bytes > 28 * MIB
        assert_holds_the_newest(replay)
        add(replay, 50_000)
        assert_holds_the_newest(replay)
        limit.set(0)
        look(arena)
        assert len(replay) >= 1000
        assert_holds_the_newest(replay)
        assert resident(arena) == pytest.approx(at_first, abs=MIB), "a reader touched a hole"
        limit.set(UNBOUNDED)
        let_grow(replay)
        add(replay, 40_000)
        assert len(replay) > 35_000
        assert_holds_the_newest(replay)


@pytest.mark.parametrize("writers", [1, 3, 16])
def test_it_never_goes_under_the_minimum(writers):
    with (
        vise(stepped=True) as limit,
        shmbuf.allocate(None, elastic(writers=writers), cushion=0) as arena,
    ):
        handles = [arena.replay(lane=lane) for lane in range(writers)]
        add(handles[0], 20_000)
        assert len(handles[0]) == 20_000
        limit.set(0)
        random = np.random.default_rng(0)
        for _ in range(300):
            add(handles[random.integers(writers)], int(random.choice([1, 7, 900])))
            look(arena)
            assert len(handles[0]) >= 1000


def test_it_stops_at_its_capacity():
    with shmbuf.allocate(None, elastic(capacity=20_000)) as arena:
        add(replay := arena.replay(), 20_000)
        assert len(replay) == 20_000
        add(replay, 30_001)
        assert 0.98 * 20_000 <= len(replay) <= 20_000
        assert arena.stats()["replay"].limited_by == "capacity"


@pytest.mark.parametrize("length", [2, 50])
def test_it_stops_at_max_bytes_however_long_its_episodes_are(length):
    specs = elastic(STEPS, min_capacity=None, max_bytes="32MiB", episodes=episodes(store_once=True))
    with vise(stepped=True), shmbuf.allocate(None, specs, cushion=0) as arena:
        add(replay := arena.replay(), 100_000, length)
        shared = shmbuf.plan(specs).segment_bytes - replay._state().layout.least_bytes
        assert 29 * MIB < resident(arena) - shared <= 32 * MIB
        assert len(replay) > 0.85 * 32 * MIB / (1024 + 1000 / length)
        assert arena.stats()["replay"].limited_by == "max_bytes"
        assert_holds_the_newest(replay)


def test_rows_make_room_for_finals_when_episodes_get_shorter():
    specs = elastic(STEPS, max_bytes="16MiB", episodes=episodes(store_once=True))
    with vise(stepped=True), shmbuf.allocate(None, specs, cushion=0) as arena:
        add(replay := arena.replay(), 30_000, 1000)
        for _ in range(150):
            add(replay, 1000, 2)
            look(arena)
        assert len(replay) > 0.8 * 16 * MIB / 1524
        assert_holds_the_newest(replay)


def test_buffers_that_are_written_under_one_limit_come_to_equal_sizes():
    specs = {key: elastic(capacity=10**6)["replay"] for key in ("first", "second")}
    with vise(stepped=True) as limit, shmbuf.allocate(None, specs, cushion="8MiB") as arena:
        limit.set(128 * MIB)
        first, second = map(arena.replay, specs)
        for _ in range(60):
            look(arena)
            add(first, 2500)
        assert len(first) > 100_000
        sizes = []
        for _ in range(2500):
            look(arena)
            add(first, 1)
            add(second, 100)
            sizes.append(len(second))
        assert len(second) > 0.5 * len(first)
        assert max(sizes[-100:]) - min(sizes[-100:]) < 0.05 * len(second)


def test_memory_is_not_punched_from_under_a_reader_unless_it_is_short():
    with vise(stepped=True) as limit, shmbuf.allocate(None, elastic(), cushion=0) as arena:
        add(replay := arena.replay(), 50_000)
        before = resident(arena)
        with stopped_read(arena):
            limit.set(arena.stats()["replay"].reserved_bytes + 1000)
            look(arena)
            assert len(replay) < 50_000 and resident(arena) == before
            limit.set(20 * MIB)
            look(arena)
            assert resident(arena) < 21 * MIB
            replay._state().storage.region("rows")[: 20 * MIB : 4096].sum()  # as it wakes
            assert resident(arena) > 30 * MIB
        look(arena)
        assert resident(arena) < 21 * MIB


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_mount", [False, True])
def test_a_stopped_reader_does_not_keep_retired_memory_for_good(is_mount):
    with (
        vise(stepped=True, is_mount=is_mount) as limit,
        shmbuf.allocate(None, elastic(), cushion=0) as arena,
    ):
        add(arena.replay(), 50_000)
        before = resident(arena)
        with stopped_read(arena):
            limit.set(arena.stats()["replay"].reserved_bytes + 1000)
            look(arena)
            sleep(5.1)
            look(arena)
            assert resident(arena) < before


def test_the_monitor_acts_by_itself_and_the_first_shrink_is_logged(caplog):
    with vise() as limit, shmbuf.allocate(None, elastic(), cushion="4MiB") as arena:
        add(replay := arena.replay(), 60_000)
        for size in (40, 30):
            limit.set(size * MIB)
            eventually(lambda size=size: resident(arena) < 0.92 * size * MIB)
        eventually(lambda: "giving back" in caplog.text)
        assert caplog.text.count("giving back") == 1 and "under the vise limit" in caplog.text
        limit.set(UNBOUNDED)
        eventually(lambda: add(replay, 2000) or len(replay) > 40_000)
        figures = shmbuf.StepTracker(arena).stats()
        assert figures.rows_held == len(replay) and figures.given_back_bytes > 30 * MIB


def last_look(arena, limit):
    """The limit that the monitor last saw, and how many alarms it has raised."""
    never_seen = 1 << 30  # as a count of reports, so that `wait` returns at once
    _, levels, _, alarms, *_ = arena._ref.session()._parts[MemoryMonitor].native.wait(never_seen)
    return limit.describe(levels)[0].limit_bytes, alarms


@pytest.mark.parametrize("is_elastic", [False, True])
def test_the_last_call_comes_once_until_memory_recovers(is_elastic, caplog, tmp_path):
    specs = elastic() if is_elastic else {"replay": ReplaySpec(FIELDS, 1000)}
    calls = []

    def checkpoint(limit):
        arena.save(tmp_path / "last")
        calls.append((limit, len(arena.replay())))
        raise RuntimeError("from the callback")

    options = {"cushion": "64MiB", "on_low_memory": checkpoint}
    with vise() as limit, shmbuf.allocate(None, specs, **options) as arena:
        add(arena.replay(), 20_000)
        for count in (1, 2):
            limit.set(16 * MIB)
            eventually(lambda count=count: caplog.text.count("on_low_memory of") == count)
            for size in (15 * MIB, UNBOUNDED):
                limit.set(size)
                eventually(lambda size=size: last_look(arena, limit)[0] == size)
            assert len(calls) == last_look(arena, limit)[1] == count
    assert calls[0][0].limit_bytes == 16 * MIB and calls[0][1] < 3000
    with shmbuf.restore(None, tmp_path / "last") as restored:
        assert_holds_the_newest(restored.replay())


def test_a_callback_may_close_the_arena():
    closed = threading.Event()
    with vise() as limit:
        arena = shmbuf.allocate(
            None, elastic(), cushion="64MiB", on_low_memory=lambda _: (arena.close(), closed.set())
        )
        limit.set(MIB)
        assert closed.wait(30)


def fill_without_an_owner(count):
    add(shmbuf.attach("kept").replay(), count)


@both_backings
def test_a_kept_arena_grows_without_an_owner_but_not_past_its_limit(backing):
    options = {"keep": True, "if_exists": "adopt", "backing": backing}
    with pretend_limits(memory_limit="64MiB"):
        shmbuf.allocate("kept", elastic(), **options).close()
    try:
        run_to_end(fill_without_an_owner, 100_000)
        with shmbuf.allocate("kept", elastic(), **options) as arena:
            assert 40 * MIB < resident(arena) < 48 * MIB
            assert_holds_the_newest(arena.replay())
    finally:
        shmbuf.unlink("kept")


def test_a_snapshot_keeps_the_newest_rows_that_the_limit_has_room_for(tmp_path, caplog):
    specs = elastic(STEPS, episodes=episodes(store_once=True), priority=Priority())
    with shmbuf.allocate(None, specs) as arena:
        add(arena.replay(), 50_000)
        arena.save(tmp_path / "all")
    with shmbuf.restore(None, tmp_path / "all") as arena:
        assert len(arena.replay()) == 50_000
        assert_holds_the_newest(arena.replay())
    with pretend_limits(memory_limit="40MiB"), shmbuf.restore(None, tmp_path / "all") as arena:
        assert 23_000 < len(arena.replay()) < 38_000
        assert_holds_the_newest(arena.replay())
    assert "give the job more memory" in caplog.text


def test_the_plan_has_the_minimum_and_what_it_will_grow_to():
    with pretend_limits(memory_limit="128MiB"):
        plan = shmbuf.plan(elastic())
        with shmbuf.allocate(None, elastic()) as arena:
            add(arena.replay(), 130_000)
            held = len(arena.replay())
    assert plan.verdict == "ok" and plan.memory_bytes < 16 * MIB
    expected = int(re.search(r"about ([\d,]+) rows", str(plan))[1].replace(",", ""))
    assert 0.85 * held < expected <= held
    assert plan.to_dict()["growth"]["limit"] == "cgroup"


@pytest.mark.parametrize(("shm_size", "backing"), [("64MiB", "anonymous"), ("1GiB", "shm")])
def test_auto_takes_the_mount_only_if_all_the_growth_fits(shm_size, backing):
    with pretend_limits(memory_limit="512MiB", shm_size=shm_size):
        assert shmbuf.plan(elastic(), backing="auto").to_dict()["backing"] == backing


def test_where_pages_cannot_be_given_back_it_says_so_and_does_not_grow(monkeypatch):
    monkeypatch.setattr(shmbuf.memory.reservation, "MADV_REMOVE", -1)  # EINVAL
    with pytest.warns(shmbuf.BudgetWarning, match="cannot be given back"):
        arena = shmbuf.allocate(None, elastic())
    with arena:
        add(arena.replay(), 20_000)
        assert 1000 <= len(arena.replay()) < 3000


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"min_capacity": 10**9 + 1}, "capacity=1,000,000,000"),
        ({"min_size": 1001}, "from min_size=1,001"),
        ({"min_capacity": 0}, "min_capacity"),
        ({"max_bytes": "lots"}, "max_bytes must be"),
    ],
)
def test_a_spec_that_makes_no_sense_is_refused(options, advice):
    with pytest.raises(SchemaError, match=advice):
        elastic(**options)


@pytest.mark.parametrize("max_bytes", [1, 1_010_000])
@pytest.mark.parametrize("writers", [1, 64])
def test_too_few_max_bytes_are_told_how_many_would_do(max_bytes, writers):
    def specs(size):
        return elastic(max_bytes=size, writers=writers, priority=Priority())

    with pytest.raises(SchemaError, match="max_bytes=") as caught:
        shmbuf.plan(specs(max_bytes))
    shmbuf.allocate(None, specs(re.search(r"'(\d+MiB)'", str(caught.value))[1]), reserve=0).close()


@pytest.mark.parametrize("cushion", ["100%", "-5%", "ten%", 0.1, 10, "much"])
def test_a_bad_cushion_is_refused(cushion):
    with pytest.raises(SchemaError, match="cushion"):
        shmbuf.allocate(None, elastic(), cushion=cushion)


@pytest.mark.parametrize("cushion", ["99%", "1GiB"])
def test_a_cushion_that_leaves_no_room_is_told_one_that_does(cushion):
    with pretend_limits(memory_limit="256MiB"):
        with pytest.raises(BudgetExceeded, match="leaves no room") as caught:
            shmbuf.allocate(None, elastic(), cushion=cushion)
        shmbuf.allocate(None, elastic(), cushion=re.search("'(.*)'", str(caught.value))[1]).close()


def test_an_elastic_spec_is_pooled_and_can_be_replaced():
    spec = ReplaySpec(FIELDS, 5000, min_size=100, max_bytes="1GiB")
    assert (spec.pooled, spec.max_bytes) == (True, 1 << 30)
    assert dataclasses.replace(spec, min_size=2000).min_capacity is None
