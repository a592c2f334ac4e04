"""Every release's golden files open whole, and give back what that release gave."""

import copy
import dataclasses
import json
import lzma
import pickle
from pathlib import Path

import arena_images
import numpy as np
import pickled_objects
import pytest
import runs
from click.testing import CliRunner
from plain_values import assert_unchanged, differences, outline, plain

import shmbuf
from shmbuf.cli import _shmbuf
from shmbuf.cli.spec_file import read_spec_file

pytestmark = pytest.mark.usefixtures("no_guard_process")
GOLDEN = Path(__file__).with_name("golden")


def each(pattern):
    paths = sorted(GOLDEN.glob(f"*/{pattern}"))
    assert paths
    names = [f"{path.relative_to(GOLDEN).parts[0]}-{path.name}" for path in paths]
    return pytest.mark.parametrize("path", paths, ids=names)


def unpacked(path):
    return lzma.decompress(path.read_bytes())


def assert_gives(path, found, *, leaving_out="none"):
    with np.load(path) as due:
        assert found.keys() == {name for name in due if not name.endswith(leaving_out)}
        for name, array in found.items():
            np.testing.assert_array_equal(array, due[name], err_msg=name, strict=True)


@each("runs/*.npz")
def test_a_snapshot_opens_whole_and_is_saved_again(path, tmp_path):
    (tmp_path / "old").write_bytes(unpacked(path.with_suffix(".snapshot.xz")))
    options = dict(runs.RUNS[path.stem].options)
    if path.with_suffix(".restored").exists():  # where it gives more than the kept arena
        path = path.with_suffix(".restored")
    with shmbuf.restore(None, tmp_path / "old", **options) as arena:
        arena.save(tmp_path / "new")
        assert_gives(path, runs.contents(arena), leaving_out="/since")
    with shmbuf.restore(None, tmp_path / "new", **options) as arena:
        assert_gives(path, runs.contents(arena), leaving_out="/since")


@each("runs/*.npz")
def test_a_kept_arena_is_adopted_whole_and_its_cursors_go_on(path, shm_dir):
    arena_images.put_back(unpacked(path.with_suffix(".arena.xz")), f"{shm_dir}/shmbuf.old")
    run, pickled = runs.RUNS[path.stem], path.with_suffix(".cursors")
    cursors = pickle.loads(pickled.read_bytes()) if pickled.exists() else {}
    specs = run.specs()
    if path.stem == "other_names":  # adoption takes the specs given, which would now pair more
        episodes = dataclasses.replace(
            specs["replay"].episodes, next_of={"next_obs": "obs"}, last_step=()
        )
        specs["replay"] = dataclasses.replace(specs["replay"], episodes=episodes)
    with shmbuf.allocate("old", specs, if_exists="adopt", **dict(run.options)) as arena:
        assert_gives(path, runs.rows_since(arena, cursors) | runs.contents(arena))
        replay = arena.replay("replay", lane=0)
        added, (rows, options) = replay.added, runs.steps(replay.spec, 0, 1, 3)
        replay.add(rows, **options)
    with shmbuf.allocate("old", specs, if_exists="adopt") as arena:
        assert arena.replay("replay").added == added + 2 * runs.ENVS


@each("dumps/*.npz")
def test_a_dump_reads_as_it_did(path):
    printed = CliRunner().invoke(_shmbuf, ["inspect", str(path), "--json"]).stdout
    assert_unchanged(json.loads(path.with_suffix(".json").read_text()), json.loads(printed))


@each("specs/*")
def test_a_spec_file_reads_as_it_did(path):
    due = pickle.loads(unpacked(path.parent.with_suffix(".xz")))[path.name]
    assert_unchanged(due, plain(read_spec_file(str(path)).specs))


@each("pickles.xz")
def test_pickles_load_whole_and_lack_no_attribute_of_todays(path, tmp_path):
    todays = pickled_objects.everything(tmp_path)
    for name, (pickles, held) in pickle.loads(unpacked(path)).items():
        for loaded in map(pickle.loads, pickles):
            assert type(loaded) is type(todays[name]) or name == "the arena's specs"
            for again in (loaded, copy.deepcopy(loaded)):
                assert_unchanged(held, found := pickled_objects.described(again))
                lacking = differences(
                    outline(pickled_objects.described(todays[name])), outline(found)
                )
                assert [line for line in lacking if "has lost" in line] == [], name
                assert repr(again) and str(again)
            if dataclasses.is_dataclass(loaded):
                # From Python 3.13, a dataclass that holds NaN does not equal its copy.
                rebuilt = dataclasses.replace(loaded)
                assert rebuilt == loaded or repr(rebuilt) == repr(loaded)


@each("pickles.xz")
def test_pickled_specs_and_a_pickled_guard_allocate(path):
    pickles = {name: each[0][0] for name, each in pickle.loads(unpacked(path)).items()}
    specs = {key: pickle.loads(pickles[f"spec of {key}"]) for key in pickled_objects.specs()}
    with shmbuf.allocate(None, specs, guard=pickle.loads(pickles["guard"])) as arena:
        arena.replay().add(pickled_objects.rows(4))
        assert arena.specs == specs and len(next(arena.batches(timeout=30))) == 2
