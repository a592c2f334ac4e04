"""The plan judges a store's disk as it does memory."""

import json
import os
import re
import types

import pytest
from click.testing import CliRunner

import shmbuf
from shmbuf import Field, ReplaySpec
from shmbuf.budget.disk import plan_disk
from shmbuf.budget.limits.disk import disk_of
from shmbuf.cli.plan import command
from shmbuf.cli.spec_file import read_spec_file
from shmbuf.testing import pretend_limits

MIB, GIB = 1 << 20, 1 << 30
CAMERA = {"obs": Field((2, 128, 128, 3), "uint8"), "action": Field(7)}
ROW_BYTES = 2 * 128 * 128 * 3 + 28
ONE_BUFFER = {
    ".toml": "[buffers.replay.fields]\nobs = 4",
    ".yaml": "buffers: {replay: {fields: {obs: 4}}}",
}


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """Makes the disk under the test's folder report a size and its free space."""
    real = os.statvfs

    def report(size, free):
        def statvfs(path):
            if not str(path).startswith(str(tmp_path)):
                return real(path)
            return types.SimpleNamespace(f_frsize=1, f_blocks=size, f_bavail=free, f_flag=0)

        monkeypatch.setattr(os, "statvfs", statvfs)
        return tmp_path / "runs" / "7"

    return report


def plan(spec, store, **options):
    return shmbuf.plan({"r": spec}, store=store, reserve=0, **options)


def rows(judged, key="r"):
    return judged.to_dict()["store"]["buffers"][key]["rows"]


def test_a_capacity_far_beyond_memory_needs_only_the_disk_and_an_index(disk):
    store = disk(1000 * GIB, 900 * GIB)
    with pretend_limits(memory_limit="512MiB", shm_size="64MiB"):
        judged = plan(ReplaySpec(CAMERA, 10**6, writers=2), store)
    assert judged.verdict == "ok" and rows(judged) == 10**6
    assert judged.memory_bytes < 64 * MIB
    assert 1 < judged.to_dict()["store"]["needed_bytes"] / (10**6 * ROW_BYTES) < 1.05
    assert not store.parent.exists()


@pytest.mark.parametrize("options", [{}, {"min_capacity": 100}, {"max_bytes": "64MiB"}])
def test_a_capacity_that_the_disk_cannot_hold_is_refused_with_one_that_it_can(disk, options):
    store = disk(100 * GIB, 50 * GIB)
    refused = plan(ReplaySpec(CAMERA, 10**6, **options), store)
    assert refused.verdict == "refuse"
    assert re.search(r"The store needs 9\d\.\d GiB, .* more than the 40\.0 GiB", str(refused))
    assert "last tenth" not in str(refused)
    suggested = refused.to_dict()["suggestion"]
    assert suggested["vary"] == "capacity" and suggested["value"] * ROW_BYTES > 28 * GIB
    assert plan(ReplaySpec(CAMERA, suggested["value"], **options), store).verdict == "ok"


def test_a_tenth_of_the_disk_stays_free_unless_max_disk_says_otherwise(disk):
    store, spec = disk(100 * GIB, 11 * GIB), ReplaySpec(CAMERA, 20_000)
    refused = plan(spec, store)
    assert refused.verdict == "refuse"
    (size,) = re.findall(r"last tenth of the disk too, pass max_disk='(\w+)'", str(refused))
    assert plan(spec, store, max_disk=size).verdict == "ok"


def test_max_disk_refuses_with_a_size_that_passes_and_never_exceeds_what_is_free(disk):
    store, spec = disk(100 * GIB, 50 * GIB), ReplaySpec(CAMERA, 20_000)
    (size,) = re.findall(r"Pass max_disk='(\w+)'", str(plan(spec, store, max_disk="1GiB")))
    assert plan(spec, store, max_disk=size).verdict == "ok"
    assert plan(spec, disk(100 * GIB, GIB), max_disk=size).verdict == "refuse"


def test_what_a_store_already_takes_counts_as_its_own_room(disk):
    store, spec = disk(100 * MIB, 10 * MIB), ReplaySpec({"x": Field(256)}, 1000)
    assert plan(spec, store).verdict == "refuse"
    (store / "0").mkdir(parents=True)
    (store / "manifest").touch()
    (store / "0" / "0.rows").write_bytes(os.urandom(4 * MIB))
    assert plan(spec, store).verdict == "ok"


def test_with_no_capacity_the_disk_or_a_tenth_of_the_headroom_sets_it(disk):
    store = disk(1000 * GIB, 200 * GIB)
    with pretend_limits(memory_limit="1GiB"):
        by_disk = rows(plan(ReplaySpec(CAMERA), store))
        by_index = rows(plan(ReplaySpec({"x": Field(4)}, priority=shmbuf.Priority()), store))
    assert 0.95 < by_disk * ROW_BYTES / (100 * GIB) < 1
    assert 16 < GIB / 10 / by_index < 24


def test_stated_capacities_get_their_room_first_and_all_shares_fit(disk):
    specs = {"demos": ReplaySpec(CAMERA, 100_000), "a": ReplaySpec(CAMERA), "b": ReplaySpec(CAMERA)}
    judged = shmbuf.plan(specs, store=disk(100 * GIB, 40 * GIB))
    store = judged.to_dict()["store"]
    assert rows(judged, "demos") == 100_000 and rows(judged, "a") == rows(judged, "b") > 40_000
    taken = sum(each["disk_bytes"] for each in store["buffers"].values())
    assert taken + store["checkpoint_bytes"] + store["pinned_bytes"] <= 30 * GIB


def test_the_largest_fit_is_bounded_by_the_disk(disk):
    options = {"store": disk(100 * GIB, 90 * GIB), "max_disk": "4GiB"}
    most = shmbuf.largest_fit({"r": ReplaySpec(CAMERA, 10)}, **options)
    assert 0.68 < most * ROW_BYTES / (4 * GIB) < 0.75


def test_a_refusal_for_memory_offers_a_store_only_where_one_would_help():
    ring = shmbuf.RingSpec({"x": Field(GIB, "uint8")})
    with pretend_limits(memory_limit="1GiB"):
        assert "Pass store=" in str(shmbuf.plan({"r": ReplaySpec(CAMERA, 10**5)}))
        assert "store=" not in str(shmbuf.plan({"r": ReplaySpec(CAMERA, 10**5), "ring": ring}))
        private = ReplaySpec(CAMERA, 10**5, writers=2, pooled=False)
        assert "store=" not in str(shmbuf.plan({"r": private}))


def test_a_store_in_memory_or_below_a_file_is_refused(shm_dir, tmp_path):
    spec = ReplaySpec({"x": Field()}, 10)
    (tmp_path / "file").touch()
    for store, cause in ((f"{shm_dir}/store", "tmpfs"), (tmp_path / "file" / "x", "is a file")):
        refused = plan(spec, store)
        assert refused.verdict == "refuse" and cause in repr(refused)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"store": ""}, "path of a directory"),
        ({"store": True}, "path of a directory"),
        ({"store": "s3://bucket/run"}, "URL"),
        ({"max_disk": "1GiB"}, "pass store= too"),
        ({"store": "x", "max_disk": 0}, "above 0"),
        ({"store": "x", "max_disk": "lots"}, "max_disk must be"),
    ],
)
def test_bad_options_name_their_cause(options, cause):
    with pytest.raises(shmbuf.SchemaError, match=cause):
        shmbuf.plan({"r": ReplaySpec(CAMERA, 10)}, **options)


def test_a_spec_file_and_flags_take_a_store(disk, tmp_path):
    store, path = disk(100 * GIB, 90 * GIB), tmp_path / "run.toml"
    path.write_text(
        f'store = "{store}"\nmax_disk = "2 GiB"\n[buffers.replay.fields]\nobs = [1024]\n'
    )
    for flags, size in (([], 2 * GIB), (["--max-disk", "8g", "--memory-limit", "4g"], 8 * GIB)):
        result = CliRunner().invoke(command, [str(path), "--json", *flags])
        assert json.loads(result.stdout)["store"]["max_bytes"] == size


def read_options(path, text):
    path.write_text(f"{text}\n{ONE_BUFFER[path.suffix]}")
    return read_spec_file(str(path)).plan_options


def test_a_spec_files_store_is_read_as_a_shell_would(tmp_path, monkeypatch):
    monkeypatch.chdir(home := tmp_path.resolve())
    monkeypatch.setenv("HOME", f"{home}/me")
    monkeypatch.setenv("SCRATCH", f"{home}/scratch")
    for typed, meant in (("7", "7"), ("~/runs", "me/runs"), ("${SCRATCH}/7/", "scratch/7")):
        assert read_options(home / "run.yaml", f"store: {typed}") == {"store": f"{home}/{meant}"}


def test_none_in_a_spec_file_is_no_store(tmp_path):
    assert read_options(tmp_path / "run.toml", 'store = "none"\nmax_disk = "None"') == {}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.yaml", "store: false", "must be the path of a directory .* got False"),
        ("run.yaml", "store: /scratch/$NO_SUCH_USER/7", r"\$NO_SUCH_USER, which is not set"),
        ("run.toml", '[buffers.replay]\nstore = "runs"', "put it at the top of the file"),
    ],
)
def test_a_spec_files_mistaken_store_is_refused(tmp_path, name, text, cause):
    with pytest.raises(shmbuf.SchemaError, match=cause):
        read_options(tmp_path / name, text)


def test_a_store_of_terabytes_has_few_enough_segments_to_keep_them_open(disk):
    specs = {"r": ReplaySpec(CAMERA, 2048 * GIB // ROW_BYTES)}
    planned = plan_disk(specs, disk_of(disk(4096 * GIB, 4096 * GIB), None), ()).buffers["r"]
    assert planned.full_bytes / planned.segment_bytes < 1024 / 4
    assert planned.full_bytes < 1.1 * 2048 * GIB
