"""Where an arena goes with no ``backing``, and when its workers alone get it refused."""

import multiprocessing
import os
import re
import sys
import warnings

import pytest
from click.testing import CliRunner

import shmbuf
from shmbuf.budget import fit, footprint, heaps
from shmbuf.budget.limits.machine import Machine, bounds_growth
from shmbuf.cli import _shmbuf
from shmbuf.testing import pretend_limits

MIB = 1 << 20


def rows(mib, **options):
    return {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(1022, "uint8")}, mib << 10, **options)}


def backing(specs, **options):
    return shmbuf.plan(specs, **options).to_dict()["backing"]


@pytest.mark.parametrize(
    ("specs", "mount", "expected"),
    [
        (rows(50), "64MiB", "shm"),
        (rows(70), "64MiB", "anonymous"),
        (rows(30, min_capacity=100), "64MiB", "shm"),
        (rows(10**6, min_capacity=100, writers=40), "64MiB", "anonymous"),
        (rows(10**6, min_capacity=100), "390MiB", "anonymous"),
        (rows(10**6, min_capacity=100), "410MiB", "shm"),
    ],
)
def test_the_mount_must_hold_the_arena_or_two_fifths_of_the_headroom(specs, mount, expected):
    with pretend_limits(memory_limit="1024MiB", memory_used="24MiB", shm_size=mount):
        assert backing(specs) == backing(specs, reserve="800MiB") == expected


def test_a_directory_implies_its_file():
    with pretend_limits(shm_size="4MiB"):
        assert backing(rows(8), directory="/dev/shm", backing="auto") == "anonymous"
        assert shmbuf.plan(rows(8), directory="/dev/shm").verdict == "refuse"
        assert (
            shmbuf.largest_fit(rows(8), directory="/dev/shm") < 4096 < shmbuf.largest_fit(rows(8))
        )
        with pytest.raises(shmbuf.BudgetExceeded):
            shmbuf.allocate(None, rows(8), directory="/dev/shm")


def test_leaving_a_mount_that_cannot_hold_the_minimum_warns_with_a_size_that_can():
    with pretend_limits(shm_size="4MiB"):
        with pytest.warns(shmbuf.BudgetWarning) as seen, shmbuf.allocate(None, rows(8)) as arena:
            assert arena.backing == "anonymous"
        with warnings.catch_warnings(action="error"):
            shmbuf.allocate(None, rows(8), backing="anonymous").close()
            shmbuf.allocate(None, rows(1000, min_capacity=10)).close()
    (warning,) = (each for each in seen if each.category is shmbuf.BudgetWarning)
    size = re.search(r"--shm-size=(\w+)", str(warning.message))[1]
    with pretend_limits(shm_size=size):
        assert (backing(rows(8)), shmbuf.plan(rows(8)).verdict) == ("shm", "ok")


def test_the_command_judges_a_spec_file_by_the_same_default():
    def run(text, flags=""):
        text += "\n[buffers.replay]\ncapacity = 100000\nfields = {x = 256}"
        command = f"plan - --memory-limit 8Gi --shm-size 64Mi {flags}"
        return CliRunner().invoke(_shmbuf, command, input=text)

    assert (run("").exit_code, run('backing = "shm"').exit_code) == (0, 1)
    assert "--shm-size=" in run("", "--settings docker").stdout


def test_an_arena_to_be_kept_stays_on_the_mount_where_segments_cannot_be(tree):
    tree.write("/proc/sys/kernel/shm_rmid_forced", 1)
    name, specs = f"kept-{os.getpid()}", rows(999, min_capacity=9)
    with pretend_limits(shm_size="64MiB"), shmbuf.allocate(name, specs, keep=True) as arena:
        shmbuf.unlink(name)
        assert arena.backing == "shm"


def test_strict_overcommit_charges_an_anonymous_arena_all_that_it_could_grow_to(tree):
    tree.write("/proc/sys/vm/overcommit_memory", 2)
    sizes = {"MemTotal": 8000, "MemAvailable": 8000, "CommitLimit": 4000, "Committed_AS": 1000}
    tree.write("/proc/meminfo", "\n".join(f"{key}: {mib << 10} kB" for key, mib in sizes.items()))

    def committed(backing):
        judged = shmbuf.plan(rows(10**6, min_capacity=100), backing=backing, reserve=0).to_dict()
        (limit,) = [x for x in judged["limits"] if x["name"] == "commit"]
        assert judged["verdict"] == "ok"
        return limit["needed_bytes"] // MIB, judged["growth"]["expected_bytes"] // MIB

    (whole, grown), (in_file, grown_in_file) = committed("anonymous"), committed("shm")
    assert 1400 < grown < whole < 1600 and in_file < 30 and grown_in_file > 1700
    names = [x.limit.name for x in Machine(None).kernel_sources() if bounds_growth(x.limit, False)]
    assert names == ["host"]


@pytest.fixture
def start_method(monkeypatch):
    """Sets it, in a program that has started no process."""
    for name in ("popen_fork", "popen_forkserver", "popen_spawn_posix", "forkserver"):
        monkeypatch.delitem(sys.modules, f"multiprocessing.{name}", raising=False)
    return lambda name: monkeypatch.setattr(multiprocessing, "get_start_method", lambda **_: name)


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork", None])
def test_only_workers_that_are_certain_not_to_fit_are_refused(start_method, method):
    start_method(method)
    specs = rows(150, writers=12)
    with pretend_limits(memory_limit="256MiB"):
        report = str(shmbuf.plan(specs))
        assert report.startswith("refuse") == ("bare interpreters" in report) == (method == "spawn")
        assert shmbuf.plan(specs, reserve=0).verdict != "refuse"
        assert shmbuf.plan(specs, processes=2).verdict != "refuse"
        assert (shmbuf.largest_fit(specs) < 50 << 10) == (method == "spawn")


def test_workers_that_already_run_are_not_counted_again(start_method, monkeypatch):
    start_method("spawn")
    monkeypatch.setattr(heaps, "job_processes", lambda: range(11))
    least = shmbuf.plan(rows(1, writers=12)).to_dict()["heaps"]["least_bytes"]
    assert least == 2 * heaps._LEAST_INTERPRETER_BYTES


@pytest.mark.parametrize(
    ("python", "expected"),
    [((3, 13, 9), "spawn"), ((3, 14, 0), "forkserver"), ((3, 15, 0), "forkserver with preload")],
)
def test_the_estimate_follows_this_pythons_default(start_method, monkeypatch, python, expected):
    start_method(None)
    monkeypatch.setattr(heaps, "_PYTHON", python)
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    assert heaps.this_program().start_method == expected


def test_among_many_buffers_only_the_varied_one_is_laid_out_again(monkeypatch):
    specs = {f"b{number}": rows(1, writers=4)["replay"] for number in range(40)} | rows(4000)
    sizes, layout_of = [], footprint.layout_of
    monkeypatch.setattr(
        footprint, "layout_of", lambda x, **options: sizes.append(len(x)) or layout_of(x, **options)
    )
    with pretend_limits(memory_limit="1GiB"):
        advised = shmbuf.plan(specs, reserve=0).to_dict()["suggestion"]["value"]
        assert sizes.count(41) <= 4
        monkeypatch.setattr(fit, "MANY_BUFFERS", 41)
        assert 0 <= shmbuf.largest_fit(specs, reserve=0) - advised < 12 << 10
