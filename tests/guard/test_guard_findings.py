import logging
import os
import signal

import numpy as np
import pytest
from guarded import dumps_in, guard_pid, judged, stopped_guard, without_scanner, zeros
from processes import eventually, run_to_end

import shmbuf
from shmbuf import BatchSpec, Field, Guard, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.guard.scanner import Scanner

FLOATS = ("float16", "float32", "float64")
NON_FINITE = (np.nan, np.inf, -np.inf)


def place(event):
    return event.buffer, event.field, event.element, event.env, event.step, event.writer


def test_one_bad_element_of_any_float_field_is_named_in_full(tmp_path):
    envs, steps = 4096, 9
    fields = {dtype: {"x": Field((3, 5), dtype)} for dtype in FLOATS} | {"n": Field((), "int32")}
    rollout = {dtype: Field((envs, steps, 5), dtype) for dtype in FLOATS}
    specs = {
        "replay": ReplaySpec(fields, 2 * envs * steps, writers=2, envs_per_writer=envs),
        "ring": RingSpec(rollout, slots=2, envs=envs),
    }
    cases = list(enumerate((dtype, value) for dtype in FLOATS for value in NON_FINITE))
    with shmbuf.allocate(None, specs, guard=Guard(mode="observe", dump_dir=tmp_path)) as arena:
        replay, ring, expected, values = arena.replay(lane=1), arena.ring(), [], []
        for step, (dtype, value) in cases:
            rows = zeros(fields, envs)
            rows[dtype]["x"][3580, 2, 4] = value
            replay.add(rows)
            judged(arena)
            with ring.write() as slot:
                for name, array in zeros(rollout).items():
                    slot[name] = array
                slot[dtype][3580, step, 4] = value
            judged(arena)
            ring.read().discard()
            expected.append(("replay", f"{dtype}/x", (2, 4), 3580, step, 1))
            expected.append(("ring", dtype, (4,), 3580, step, 0))
            values += [value, value]
        events = arena.guard_events()
        assert list(map(place, events)) == expected
        np.testing.assert_array_equal([event.value for event in events], values)
        assert [event.sequence for event in events[1::2]] == list(range(len(cases)))
        assert [event.number for event in arena.guard_events(start=16)] == [16, 17]
        assert arena.stats()["replay"].findings == arena.stats()["ring"].findings == len(cases)


@pytest.mark.parametrize("dtype", [*FLOATS, "int32"])
def test_a_bound_is_held_like_finiteness_and_only_where_it_is_set(dtype, tmp_path):
    huge = 6e4 if dtype == "float16" else 1e6
    fields = {
        "bounded": Field(2, dtype, bound=100),
        "free": Field(2, dtype),
        "exempt": Field(2, bound=100, check=False),
    }
    with without_scanner({"replay": ReplaySpec(fields, 8)}, dump_dir=tmp_path) as arena:
        rows = zeros(fields, 4)
        rows["bounded"][:] = [[100, -100], [0, huge], [-101, 0], [0, 0]]
        rows["free"][:] = huge
        rows["exempt"][:] = [np.nan, 1e6]
        arena.replay().add(rows)
        assert set(arena.replay().sample(200).ids) == {0, 3}
        found = sorted((e.step, e.field, e.element, e.value) for e in arena.guard_events())
    assert found == [(1, "bounded", (1,), huge), (2, "bounded", (0,), -101)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_extreme_finite_values_pass_and_no_position_is_overlooked(dtype, tmp_path):
    width, limits = 67, np.finfo(dtype)  # not a multiple of any vector
    clean = np.resize(np.array([limits.max, limits.min, limits.smallest_subnormal, -0.0]), width)
    rows = np.tile(clean.astype(dtype), (width + 1, 1))
    rows[np.arange(width), np.arange(width)] = -np.nan
    specs = {"replay": ReplaySpec({"x": Field(width, dtype)}, 100)}
    with without_scanner(specs, dump_dir=tmp_path) as arena:
        arena.replay().add({"x": rows})
        assert [chunk.ids.tolist() for chunk in arena.replay().export()] == [[width]]
        assert [(e.step, *e.element) for e in arena.guard_events()] == [
            (index, index) for index in range(width)
        ]


SMALL = {"x": Field(4)}
ALL_KINDS = {
    "replay": ReplaySpec(SMALL, 64),
    "batches": BatchSpec("replay", 200),
    "ring": RingSpec(SMALL, slots=4),
    "policy": WeightsSpec(SMALL),
}


def write_good_bad_good(arena):
    for value in (1.0, np.nan, 3.0):
        arena.replay().add_one({"x": np.full(4, value)})
        with arena.ring().write() as slot:
            slot["x"][:] = value


def read_ring(arena):
    with arena.ring().read(timeout=30) as slot:
        return slot["x"][0]


@pytest.fixture(params=["guard ahead", "readers ahead"])
def with_a_nan(request, tmp_path):
    def make(mode):
        if request.param == "guard ahead":
            arena = shmbuf.allocate(None, ALL_KINDS, guard=Guard(mode=mode, dump_dir=tmp_path))
            write_good_bad_good(arena)
            judged(arena)
        else:
            write_good_bad_good(arena := without_scanner(ALL_KINDS, mode=mode, dump_dir=tmp_path))
        return arena

    return make


def test_observe_delivers_bad_data_and_reports_it_once(with_a_nan):
    with with_a_nan("observe") as arena:
        assert np.isnan(arena.replay().sample(200)["x"]).any()
        assert np.isnan(next(arena.batches(timeout=30))[0]["x"]).any()
        np.testing.assert_array_equal([read_ring(arena) for _ in range(3)], [1, np.nan, 3])
        if not arena.stats().guard.alive:  # in this mode a sampler leaves the rows to the guard
            Scanner(arena._ref.session()).scan_round()
        assert sorted(event.buffer for event in arena.guard_events()) == ["replay", "ring"]


def test_quarantine_keeps_bad_data_from_every_reader(with_a_nan):
    with with_a_nan("quarantine") as arena:
        assert set(arena.replay().sample(200)["x"].flat) == {1, 3}
        assert set(next(arena.batches(timeout=30))[0]["x"].flat) == {1, 3}
        assert arena.replay().get([0, 1, 2]).ids.tolist() == [0, 2]
        assert [read_ring(arena), read_ring(arena)] == [1, 3]
        stats = arena.stats()
        assert (stats["ring"].quarantined, stats["ring"].read, stats.guard.findings) == (1, 2, 2)


def test_halt_stops_every_reader_and_names_the_value(with_a_nan):
    with with_a_nan("halt") as arena:
        for read in (
            lambda: arena.replay().sample(200),
            lambda: next(arena.batches(timeout=30)),
            lambda: read_ring(arena),
        ):
            with pytest.raises(shmbuf.BadValue, match=r"nan in x\[0\] of (replay|ring)"):
                read()
        assert arena.stats().guard.halted


def test_a_reader_starved_by_quarantine_is_told_why(tmp_path):
    with without_scanner(ALL_KINDS, dump_dir=tmp_path) as arena:
        arena.replay().add({"x": np.full((8, 4), np.inf)})
        with arena.ring().write() as slot:
            slot["x"][:] = np.inf
        with pytest.raises(shmbuf.BadValue, match=r"every row.*inf in x"):
            arena.replay().sample(1, timeout=0)
        with pytest.raises(shmbuf.BadValue, match=r"every rollout.*inf in x"):
            arena.ring().read(timeout=0)


def test_a_polling_reader_outlives_one_bad_rollout_but_not_a_streak(tmp_path):
    with without_scanner(ALL_KINDS, dump_dir=tmp_path) as arena:
        ring = arena.ring()

        def publish_and_poll(value):
            with ring.write() as slot:
                slot["x"][:] = value
            ring.read(timeout=0).discard()

        publish_and_poll(1)
        for _ in range(7):
            with pytest.raises(shmbuf.Timeout):
                publish_and_poll(np.nan)
        with pytest.raises(shmbuf.BadValue, match="every rollout"):
            publish_and_poll(np.nan)


@pytest.mark.parametrize("priority", [None, shmbuf.Priority(epsilon=0)])
def test_a_sampler_that_is_starved_beside_clean_rows_waits(tmp_path, priority):
    fields = {"reward": shmbuf.Field(), "terminated": shmbuf.Field(dtype="bool")}
    episodes = shmbuf.Episodes(truncated=None)
    specs = {"replay": shmbuf.ReplaySpec(fields, 10, episodes=episodes, priority=priority)}
    with without_scanner(specs, dump_dir=tmp_path) as arena:
        replay, rows = (
            arena.replay(),
            {"reward": [1, np.nan, 1], "terminated": [False, False, True]},
        )
        replay.add(rows, priority=priority and [0, 1, 0])
        with pytest.raises(shmbuf.Timeout):
            replay.sample(1, timeout=0) if priority else replay.sample_episodes(1, timeout=0)
        assert arena.stats()["replay"].quarantined == 1


def test_bad_weights_are_refused_and_the_last_good_ones_stand(tmp_path):
    with without_scanner(ALL_KINDS, dump_dir=tmp_path) as arena:
        arena.weights().publish({"x": np.ones(4)})
        with pytest.raises(shmbuf.BadValue, match="Version 1 stands"):
            arena.weights().publish({"x": np.array([1, 1, np.nan, 1])})
        assert arena.weights().read()[1]["x"].tolist() == [1, 1, 1, 1]


def test_without_a_guard_nothing_is_scanned():
    with shmbuf.allocate(None, ALL_KINDS) as arena:
        write_good_bad_good(arena)
        assert np.isnan(arena.replay().sample(200)["x"]).any()
        assert (arena.guard_events(), arena.stats().guard.mode) == ([], None)


def test_five_injections_give_five_events_and_one_dump_and_alter_nothing(tmp_path):
    written = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
    written[3::8, 1] = np.nan
    with shmbuf.allocate(None, ALL_KINDS, guard=Guard(mode="observe", dump_dir=tmp_path)) as arena:
        for rows in np.split(written, 5):
            arena.replay().add({"x": rows})
            rows = np.concatenate([chunk["x"] for chunk in arena.replay().export()])
            events = judged(arena)
        assert rows.tobytes() == written.tobytes()
    assert [event.step for event in events] == [3, 11, 19, 27, 35]
    assert [event.dump for event in events] == [*dumps_in(tmp_path), None, None, None, None]


def test_a_lapped_guard_shows_in_the_figures_and_lets_nothing_through(tmp_path):
    with shmbuf.allocate(None, ALL_KINDS, guard=Guard(dump_dir=tmp_path)) as arena:
        with stopped_guard(arena):
            rows = np.ones((200, 4), np.float32)
            rows[190] = np.nan
            arena.replay().add({"x": rows})
            assert arena.stats()["replay"].guard_lag == 64
            assert np.isfinite(arena.replay().sample(2000)["x"]).all()
            assert arena.guard_events()[0].dump.exists()
        assert len(judged(arena)) == 1
        assert eventually(lambda: arena.stats()["replay"].guard_missed) == 200 - 64


def test_a_dead_guard_shows_in_the_figures_and_is_replaced(tmp_path):
    with shmbuf.allocate(None, ALL_KINDS, guard=Guard(dump_dir=tmp_path)) as arena:
        os.kill(first := guard_pid(arena), signal.SIGKILL)
        eventually(lambda: not arena.stats().guard.alive or arena.stats().guard.restarts)
        write_good_bad_good(arena)
        assert len(judged(arena)) == 2
        assert arena.stats().guard.restarts == 1
        assert [(p.pid == first, p.alive) for p in arena.peers() if p.guard] == [
            (True, False),
            (False, True),
        ]


def test_a_flood_is_all_counted_with_the_first_and_latest_kept_and_few_lines_logged(
    tmp_path, caplog
):
    specs = {"replay": ReplaySpec(SMALL, 5000)}
    with shmbuf.allocate(None, specs, guard=Guard(dump_dir=tmp_path)) as arena:
        arena.replay().add({"x": np.full((5000, 4), np.nan)})
        assert [event.step for event in judged(arena)] == [0, *range(5000 - 1024, 5000)]
        assert arena.stats().guard.findings == 5000
    lines = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    assert "step 0" in lines[0]
    assert 3 <= len(lines) <= 20
    assert any("more bad values" in line for line in lines)
    assert sum(f"shmbuf inspect {dumps_in(tmp_path)[0]}" in line for line in lines) == 1


def test_the_guard_finishes_its_scan_and_dump_when_the_owner_closes_at_once(tmp_path, caplog):
    with shmbuf.allocate(None, ALL_KINDS, guard=Guard(dump_dir=tmp_path)) as arena:
        run_to_end(lambda: arena.replay().add_one({"x": np.full(4, np.nan)}))
    assert len(dumps_in(tmp_path)) == 1
    assert "nan in x[0] of replay" in caplog.text
