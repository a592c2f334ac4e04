"""Which guard an arena gets: the one given, the one remembered, or the one that its specs need."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from guarded import without_scanner

import shmbuf
from shmbuf import Field, Guard, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.cli import _shmbuf
from shmbuf.guard.settings import read_settings

PLAIN = ReplaySpec({"x": Field(32)}, 100)
BOUNDED = {"replay": ReplaySpec({"x": Field(32, bound=10)}, 100)}
KEPT = {"keep": True, "if_exists": "adopt"}


@pytest.fixture(autouse=True)
def real_process_only_where_named(request):
    if "real_process" not in request.node.name:
        request.getfixturevalue("no_guard_process")


def guard_of(arena):
    return read_settings(arena._ref.session().segment)


def add_with_nans(arena):
    values = np.ones((50, 32))
    values[::10, 3] = np.nan
    arena.replay().add({"x": values})


def assert_nans_are_withheld(arena):
    assert np.isfinite(arena.replay().sample(1000, timeout=30)["x"]).all()
    assert sum(len(chunk.ids) for chunk in arena.replay().export()) == 45


def saved_with(guard, path, spec=PLAIN):
    with shmbuf.allocate(None, {"replay": spec}, guard=guard) as arena:
        add_with_nans(arena)
        arena.save(path)
    return path


@pytest.mark.parametrize(
    ("saved", "restored"),
    [
        (PLAIN, PLAIN),
        (PLAIN, replace(PLAIN, capacity=200, writers=2, pooled=True)),
        (replace(PLAIN, fields={"x": Field(32, compress=True)}), None),
        (replace(PLAIN, fields={"x": Field(32, mutable=True)}), None),
    ],
)
def test_a_snapshot_remembers_every_setting_from_save_to_save(saved, restored, tmp_path):
    guard = Guard(dump_dir=tmp_path / "dumps", history=7, max_envs_to_dump=2, model_file="gone.xml")
    path = saved_with(guard, tmp_path / "run", saved)
    for _ in range(2):
        with shmbuf.restore(None, path, specs=restored and {"replay": restored}) as arena:
            assert guard_of(arena) == guard
            assert_nans_are_withheld(arena)
            assert arena.guard_events()[0].dump.parent == tmp_path / "dumps"
            arena.save(path)


def test_a_remembered_guard_has_a_real_process(tmp_path):
    with without_scanner({"replay": PLAIN}, dump_dir=tmp_path) as arena:
        arena.save(tmp_path / "run")
    with shmbuf.restore(None, tmp_path / "run") as arena:
        assert arena.stats().guard.alive


def test_a_kept_arena_remembers_its_guard_until_it_is_turned_off(tmp_path):
    guard = Guard(dump_dir=tmp_path, history=7)
    with shmbuf.allocate("run", {"replay": PLAIN}, guard=guard, **KEPT) as arena:
        add_with_nans(arena)
        arena.save(tmp_path / "run")
    with shmbuf.allocate("run", {"replay": PLAIN}, **KEPT) as arena:
        assert guard_of(arena) == guard
        assert_nans_are_withheld(arena)
    shmbuf.allocate("run", {"replay": PLAIN}, guard=False, **KEPT).close()
    with shmbuf.restore("run", tmp_path / "run", **KEPT) as arena:
        assert guard_of(arena) is None


@pytest.mark.parametrize(
    ("given", "expected"), [(False, None), (True, Guard()), (Guard(history=3), Guard(history=3))]
)
def test_a_guard_that_is_given_beats_the_one_remembered(given, expected, tmp_path):
    path = saved_with(Guard(mode="halt", dump_dir=tmp_path), tmp_path / "run")
    with shmbuf.restore(None, path, guard=given) as arena:
        assert guard_of(arena) == expected


def test_a_remembered_guard_beats_the_default_that_a_bound_asks_for(tmp_path):
    guard = Guard(mode="observe", dump_dir=tmp_path)
    with shmbuf.restore(None, saved_with(guard, tmp_path / "run"), specs=BOUNDED) as arena:
        assert guard_of(arena) == guard


def test_a_halted_run_halts_again_at_the_same_rows(tmp_path):
    path = saved_with(Guard(mode="halt", dump_dir=tmp_path), tmp_path / "run")
    with shmbuf.restore(None, path) as arena, pytest.raises(shmbuf.BadValue, match="halted"):
        arena.replay().sample(1000)


def test_a_replacement_does_not_inherit_the_old_arenas_guard(tmp_path):
    shmbuf.allocate("run", {"replay": PLAIN}, guard=Guard(dump_dir=tmp_path), keep=True).close()
    with shmbuf.allocate("run", {"replay": PLAIN}, if_exists="replace") as arena:
        assert guard_of(arena) is None


def test_a_dump_directory_that_cannot_be_made_here_gives_way(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = saved_with(Guard(dump_dir=tmp_path / "scratch" / "dumps"), tmp_path / "run")
    shutil.rmtree(tmp_path / "scratch", ignore_errors=True)
    (tmp_path / "scratch").write_text("not a directory")
    with shmbuf.restore(None, path) as arena:
        assert_nans_are_withheld(arena)
        assert arena.guard_events()[0].dump.is_file()
    assert "cannot be written here" in caplog.text


def test_a_remembered_guard_is_in_the_budget(tmp_path):
    path = saved_with(Guard(dump_dir=tmp_path), tmp_path / "run")
    with pytest.raises(shmbuf.BudgetExceeded, match="guard process"):
        shmbuf.restore(None, path, memory_limit="1MiB")


def test_a_bound_holds_without_a_word_about_the_guard(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with shmbuf.allocate(None, BOUNDED) as arena:
        arena.replay().add({"x": np.array([[1] * 32, [11] * 32])})
        assert arena.replay().sample(100)["x"].max() == 1


@pytest.mark.parametrize(
    ("spec", "needed"),
    [
        (PLAIN, False),
        (ReplaySpec({"obs": {"speed": Field(dtype="int8", bound=5)}}, 10), True),
        (ReplaySpec({"x": Field(bound=5, check=False)}, 10), False),
        (RingSpec({"x": Field(2)}, envs=2), False),
        (RingSpec({"x": Field(2)}, envs=2, on_bad="mask"), True),
        (RingSpec({"x": Field(bound=5)}), True),
        (WeightsSpec({"w": Field(bound=5)}), True),
    ],
)
def test_plan_and_allocate_agree_on_which_specs_need_a_guard(spec, needed):
    specs = {"buffer": spec}
    for given, expected in ((None, needed), (False, False), (True, True)):
        parts = [part["name"] for part in shmbuf.plan(specs, guard=given).to_dict()["memory"]]
        with shmbuf.allocate(None, specs, guard=given) as arena:
            assert (guard_of(arena) is not None, "guard process" in parts) == (expected, expected)


def test_largest_fit_leaves_room_for_a_guard_that_the_specs_need():
    def largest(**options):
        return shmbuf.largest_fit(BOUNDED, memory_limit="1GiB", elsewhere=True, **options)

    assert largest() == largest(guard=True) < largest(guard=False)


@pytest.mark.parametrize(
    ("setting", "flags", "counted"),
    [({}, [], True), ({"guard": False}, [], False), ({}, ["--no-guard"], False)],
)
def test_the_plan_command_counts_it_too(setting, flags, counted, tmp_path):
    replay = {"kind": "replay", "capacity": 10, "fields": {"x": {"shape": [], "bound": 1}}}
    path = tmp_path / "specs.json"
    path.write_text(json.dumps({"version": 1, "buffers": {"replay": replay}, **setting}))
    result = CliRunner().invoke(_shmbuf, ["plan", str(path), *flags])
    assert result.exit_code == 0 and ("guard process" in result.output) == counted, result.output


def test_plan_refuses_a_guard_that_allocate_would():
    with pytest.raises(shmbuf.SchemaError, match="guard must be"):
        shmbuf.plan(BOUNDED, guard="off")
