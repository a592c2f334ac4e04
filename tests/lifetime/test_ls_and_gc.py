import json
import os
import pwd
from pathlib import Path

import pytest
from click.testing import CliRunner
from lifetime_kit import SPECS, file_bytes, holding, killed_after

import shmbuf
from shmbuf.cli import _shmbuf
from shmbuf.format.words import NAME_BYTE
from shmbuf.memory.locks import LockHolder


def run(*arguments, status=0):
    result = CliRunner().invoke(_shmbuf, arguments)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def one_of_each(shm_dir):
    Path(shm_dir, "shmbuf.foreign").write_text("notes")
    shmbuf.allocate("kept", SPECS, keep=True).close()
    with holding(lambda: shmbuf.allocate("orphaned", SPECS)):
        orphan = shmbuf.attach("orphaned")
    with orphan, shmbuf.allocate("live", SPECS), shmbuf.attach("live"):
        killed_after(lambda: shmbuf.allocate("dead", SPECS))
        yield


def test_ls_shows_an_arenas_store(tmp_path):
    with shmbuf.allocate("plain", SPECS), shmbuf.allocate("stored", SPECS, store=tmp_path):
        arenas = json.loads(run("ls", "--json"))["arenas"]
        assert [arena["store"] for arena in arenas] == [None, str(tmp_path)]
        assert [line.split()[-1] for line in run("ls").splitlines()] == [
            "STORE",
            "-",
            str(tmp_path),
        ]
        assert "shmbuf.stored" in run("doctor")


def test_ls_shows_each_state_with_size_owner_and_peers(one_of_each):
    size = shmbuf.plan(SPECS).segment_bytes
    arenas = json.loads(run("ls", "--json"))["arenas"]
    assert [(a["name"], a["state"], a["bytes"], a["peers"], a["owner_pid"]) for a in arenas] == [
        ("dead", "dead", file_bytes(SPECS), 0, None),
        ("foreign", "foreign", 5, None, None),
        ("kept", "kept", size, 0, None),
        ("live", "live", size, 2, os.getpid()),
        ("orphaned", "orphaned", size, 1, None),
    ]
    lines = run("ls").splitlines()
    assert lines[0].split() == ["NAME", "STATE", "SIZE", "USER", "PEERS", "OWNER"]
    assert lines[4].replace(" anonymous", "").split() == [
        *("live", "live", f"{size / 1024:.1f}", "KiB", arenas[3]["user"]),
        *("2", "pid", str(os.getpid())),
    ]
    assert "`shmbuf gc` frees it" in lines[7]


def test_ls_shows_a_user_without_a_name_by_number(one_of_each, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert json.loads(run("ls", "--json"))["arenas"][0]["user"] == str(os.geteuid())


def test_gc_frees_the_dead_alone_and_a_dry_run_nothing(one_of_each, shm_dir):
    before = set(os.listdir(shm_dir))
    assert run("gc", "--dry-run").startswith("Would free dead (")
    foretold = json.loads(run("gc", "--dry-run", "--json"))
    assert set(os.listdir(shm_dir)) == before
    report = json.loads(run("gc", "--json"))
    assert report == {**foretold, "dry_run": False}
    size = file_bytes(SPECS)
    assert (report["freed"], report["freed_bytes"]) == ([{"name": "dead", "bytes": size}], size)
    assert set(os.listdir(shm_dir)) == before - {"shmbuf.dead"}
    assert "Left alone: 1 foreign, 1 kept, 1 live, 1 orphaned" in run("gc")


def test_gc_fails_if_it_cannot_remove_a_dead_arena(shm_dir, monkeypatch):
    monkeypatch.setattr("shmbuf.memory.names._NAME_LOCK_SECONDS", 0.01)
    killed_after(lambda: shmbuf.allocate("run", SPECS))
    with open(Path(shm_dir, "shmbuf.run"), "rb") as file:
        remover = LockHolder(file.fileno())
    assert remover.take(NAME_BYTE)
    assert "could not remove 'run'" in run("gc", status=1)


@pytest.mark.parametrize("command", ["ls", "gc"])
def test_an_empty_directory_is_fine_and_a_missing_one_is_not(command, shm_dir):
    assert f"arenas in {shm_dir}." in run(command)
    assert "is not a directory" in run(command, "--directory", f"{shm_dir}/typo", status=1)
