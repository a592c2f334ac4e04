"""`restore` from a store, into a store, and both."""

import dataclasses
import lzma
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from store_kit import (
    EVERYTHING,
    FIELDS,
    PLAIN,
    column,
    die,
    files_of,
    numbers,
    opened,
    rows,
    run_until_killed,
    state_of,
    step,
)

import shmbuf
from shmbuf import CorruptSegment, Field, NameTaken, ReplaySpec, SchemaError
from shmbuf.guard.settings import read_settings, write_settings
from shmbuf.persistence.store.keeper import Keeper
from shmbuf.support.deadline import Deadline

STORED = Path(__file__).parents[1] / "stored"


def assert_same(found, expected):
    """A priority goes through its leaf and back."""
    assert found | {"priorities": 0} == expected | {"priorities": 0}
    assert found["priorities"] == pytest.approx(expected["priorities"])


@pytest.fixture
def saved(tmp_path):
    """The states of the store "old" by ``resume``. The snapshot "snapshot" has the latest."""
    with opened(EVERYTHING, tmp_path / "old") as arena:
        for number in range(30):
            step(arena, number)
        arena.checkpoint()
        states = {arena.checkpoint(): state_of(arena)}
        step(arena, 30)
        arena.save(tmp_path / "snapshot")
        return states | {"latest": state_of(arena)}


def test_a_store_is_restored_and_only_read(tmp_path, saved):
    before = files_of(tmp_path / "old")
    for resume, expected in [*saved.items(), (None, saved["latest"])]:
        with shmbuf.restore(None, tmp_path / "old", resume=resume) as arena:
            assert_same(state_of(arena), expected)
            assert arena.specs == EVERYTHING
            with pytest.raises(SchemaError, match="no store"):
                arena.checkpoint()
    assert files_of(tmp_path / "old") == before
    assert not [name for name in os.listdir(os.environ["SHMBUF_DIR"]) if "shmbuf." in name]


def test_a_store_is_converted_into_another(tmp_path, saved):
    wider = ReplaySpec(FIELDS | {"cost": Field()}, 3000, writers=3)
    options = {
        "specs": {"replay": wider, "policy": shmbuf.WeightsSpec({"w": Field(5), "b": Field()})},
        "fill": {"replay": {"cost": 7}, "policy": {"b": 1}},
        "drop": ["rollouts"],
        "store": tmp_path / "new",
        "resume": 2,
    }
    for _ in range(2):  # the same line serves for every start
        with shmbuf.restore("run", tmp_path / "old", **options) as arena:
            replay = arena.replay()
            held = zip(numbers(replay), column(replay, "reward"), strict=True)
            assert sorted(held) == sorted(zip(saved[2]["obs"], saved[2]["reward"], strict=True))
            assert set(column(replay, "cost")) == {7}
            version, arrays = arena.weights().read()
            assert (version, arrays["w"][0], arrays["b"]) == (30, 29, 1)
            replay.add(rows(0, 5) | {"cost": np.zeros(5)})
            assert arena.checkpoint() > 2


@pytest.mark.parametrize("source", ["snapshot", "old"])
def test_a_store_that_restore_made_is_whole_at_once(tmp_path, saved, source):
    def crash():
        arena = shmbuf.restore("run", tmp_path / source, store=tmp_path / "new")
        assert not arena.closed
        die()

    run_until_killed(crash)
    with pytest.raises(NameTaken, match="already has data"):
        shmbuf.restore("run", tmp_path / source, store=tmp_path / "new")
    with opened(EVERYTHING, tmp_path / "new", "latest") as arena:
        assert_same(state_of(arena), saved["latest"])


def test_a_store_that_restore_half_made_does_not_pass_for_whole(tmp_path, saved):
    def flush_and_die(keeper, *_):
        keeper.flush(Deadline(None))
        die()

    def crash():
        with mock.patch.object(Keeper, "commit", flush_and_die):
            shmbuf.restore("run", tmp_path / "snapshot", store=tmp_path / "new")

    run_until_killed(crash)
    for resume in ("latest", None):
        with pytest.raises(CorruptSegment, match="Run that restore again"):
            opened(EVERYTHING, tmp_path / "new", resume)
    with pytest.raises(CorruptSegment, match="Run that restore again"):
        shmbuf.restore(None, tmp_path / "new")
    options = {"store": tmp_path / "new", "resume": "latest"}
    with shmbuf.restore("run", tmp_path / "snapshot", **options) as arena:
        assert_same(state_of(arena), saved["latest"])


@pytest.mark.parametrize("damaged", ["snapshot", "old/1/*.rows"])
def test_a_damaged_source_leaves_no_store(tmp_path, saved, damaged):
    path = max(tmp_path.glob(damaged), key=lambda path: path.stat().st_size)
    data = path.read_bytes()
    path.write_bytes(data[:-2000] + bytes(x ^ 1 for x in data[-2000:-1000]) + data[-1000:])
    with pytest.raises(CorruptSegment, match=path.name):
        shmbuf.restore("run", tmp_path / damaged.partition("/")[0], store=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_what_cannot_be_restored_is_refused(tmp_path, saved):
    old, snapshot, before = tmp_path / "old", tmp_path / "snapshot", files_of(tmp_path / "old")
    other = {"specs": {"policy": EVERYTHING["policy"]}}
    for source, options, error, message in [
        (old, {"store": old}, SchemaError, "new directory"),
        (old, {"resume": 7}, shmbuf.NotFound, "no checkpoint 7"),
        (old, other, SchemaError, r"drop=\['replay'\]"),
        (tmp_path, {}, shmbuf.NotFound, "no store at"),
        (snapshot, {"resume": "latest"}, SchemaError, "pass store= too"),
        (snapshot, {"resume": 1, "store": tmp_path / "new"}, shmbuf.NotFound, "no checkpoint 1"),
    ]:
        with pytest.raises(error, match=message):
            shmbuf.restore(None, source, **options)
    assert files_of(old) == before


@pytest.mark.exhaustive
def test_the_guard_is_remembered_from_source_to_store(tmp_path):
    guard = shmbuf.Guard(mode="observe", dump_dir=tmp_path)
    with opened(PLAIN, tmp_path / "old") as arena:
        write_settings(arena._ref.session().segment, guard)
        arena.replay().add(rows(0, 5))
        number = arena.checkpoint()
    shmbuf.restore(None, tmp_path / "old", resume=number, store=tmp_path / "new").close()
    with opened(PLAIN, tmp_path / "new", "latest") as arena:
        assert read_settings(arena._ref.session().segment) == guard


def test_a_source_may_be_larger_than_the_memory_for_its_rows(tmp_path):
    spec, count = ReplaySpec({"obs": Field(1024)}, 6000), 6000
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add({"obs": np.repeat(np.arange(count, dtype="f4")[:, None], 1024, 1)})
        arena.save(tmp_path / "snapshot")
    specs = {"replay": dataclasses.replace(spec, max_bytes="4MiB")}
    for source, store in [("snapshot", "first"), ("first", "second")]:
        with shmbuf.restore(None, tmp_path / source, specs=specs, store=tmp_path / store) as arena:
            assert numbers(arena.replay()) == [*range(count)]
            assert arena.stats()["replay"].reserved_bytes < 5 << 20


QUICK = "7941ced/runs/fixed"


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name != QUICK))
        for path in sorted(STORED.glob("golden/*/runs/*.npz"))
        for name in [str(path.relative_to(STORED / "golden").with_suffix(""))]
    ],
)
def test_a_golden_snapshot_becomes_a_store_and_a_snapshot_again(tmp_path, monkeypatch, run):
    monkeypatch.setattr(sys, "path", [*sys.path, str(STORED)])
    import runs

    packed = (STORED / "golden" / f"{run}.snapshot.xz").read_bytes()
    (tmp_path / "snapshot").write_bytes(lzma.decompress(packed))
    options = dict(runs.RUNS[Path(run).name].options)
    with shmbuf.restore(None, tmp_path / "snapshot", store=tmp_path / "store", **options) as arena:
        specs = arena.specs
        assert all(getattr(spec, "pooled", True) for spec in specs.values())
    for again in (
        lambda: shmbuf.restore(None, tmp_path / "store", **options),
        lambda: opened(specs, tmp_path / "store", "latest", **options),
    ):
        with again() as arena, np.load(STORED / "golden" / f"{run}.npz") as due:
            for name, array in runs.contents(arena).items():
                np.testing.assert_array_equal(array, due[name], err_msg=name)
