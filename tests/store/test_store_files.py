"""Where a store may be, who may hold it, and what becomes of files that are foreign or damaged."""

import errno
import json
import os
import shutil
import stat
import struct
from unittest import mock

import pytest
from click.testing import CliRunner
from processes import eventually, running
from store_kit import EVERYTHING, PLAIN, Owner, files_of, numbers, opened, rows, state_of, step

import shmbuf
from shmbuf.cli import _shmbuf
from shmbuf.format import words
from shmbuf.peers.session import Session
from shmbuf.persistence.store.directory import StoreDirectory
from shmbuf.persistence.store.keeper import Keeper
from shmbuf.support.atomic_write import UncachedFile


def made(store, count=30):
    with opened(PLAIN, store) as arena:
        arena.replay().add(rows(0, count))


def resumed_numbers(store):
    with opened(PLAIN, store, "latest") as arena:
        return numbers(arena.replay())


def inspect(*arguments, status=0):
    result = CliRunner().invoke(_shmbuf, ["inspect", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result.output


def test_a_path_may_have_a_tilde_a_link_and_missing_parents(tmp_path, monkeypatch):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    monkeypatch.setenv("HOME", str(tmp_path))
    made("~/link/a/b c/ü")
    store = tmp_path / "real" / "a" / "b c" / "ü"
    assert resumed_numbers(store) == list(range(30))
    modes = {stat.filemode(path.stat().st_mode) for path in (store, *store.rglob("*"))}
    assert modes == {"drwx------", "-rw-------"}
    assert "found no damage" in inspect("~/link/a/b c/ü")


def test_a_relative_path_outlasts_a_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with opened(PLAIN, "store") as arena:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        arena.replay().add(rows(0, 30))
        arena.checkpoint()
    assert resumed_numbers(tmp_path / "store") == list(range(30))
    assert not os.listdir()


@pytest.mark.parametrize("copy_file", [shutil.copy, os.link])
def test_a_copy_is_a_store_of_its_own(tmp_path, copy_file):
    made(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=copy_file)
    (tmp_path / "first").rename(tmp_path / "moved")
    for name, start in (("moved", 100), ("copy", 200)):
        with opened(PLAIN, tmp_path / name, "latest") as arena:
            arena.replay().add(rows(start, start + 10))
    for name, start in (("moved", 100), ("copy", 200)):
        assert resumed_numbers(tmp_path / name) == [*range(30), *range(start, start + 10)]


@pytest.mark.parametrize("name", ["model.pt", "manifest", "lock", "0/head", "checkpoints/1.state"])
def test_a_directory_with_other_files_is_refused_and_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("precious")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(shmbuf.NameTaken, match=f"other files in it: '{name.split('/')[0]}'"):
        opened(PLAIN, tmp_path, "latest")
    assert sorted(tmp_path.rglob("*")) == before and (tmp_path / name).read_text() == "precious"


def test_a_store_deletes_only_its_own_files(tmp_path):
    (tmp_path / "lost+found").mkdir()
    made(tmp_path)
    foreign = [tmp_path / x for x in ("notes", "0/007.rows", "0/1.rows.bak", "checkpoints/model")]
    for path in foreign:
        path.write_text("precious")
    with opened(PLAIN, tmp_path, "latest") as arena:
        for _ in range(3):
            arena.checkpoint()
    StoreDirectory.own(str(tmp_path), "run").discard()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(foreign)
    assert (tmp_path / "lost+found").is_dir()


@pytest.mark.exhaustive
def test_a_store_that_another_run_holds_is_refused_even_without_its_lock_file(
    tmp_path, no_patience
):
    owner = Owner("other", PLAIN, store=tmp_path)
    try:
        who = f"in use by arena 'other' \\(process {owner.process.pid} on "
        with pytest.raises(shmbuf.NameTaken, match=who):
            opened(PLAIN, tmp_path, "latest")
        assert "in use by arena 'other'" in inspect(tmp_path)
        (tmp_path / "lock").unlink()
        with pytest.raises(shmbuf.NameTaken, match="in use by another run"):
            opened(PLAIN, tmp_path, "latest")
    finally:
        owner.kill()
    assert resumed_numbers(tmp_path) == []


def test_readers_and_an_owner_exclude_each_other(tmp_path, no_patience):
    made(tmp_path)
    with (
        StoreDirectory.read(str(tmp_path)),
        StoreDirectory.read(str(tmp_path)),
        pytest.raises(shmbuf.NameTaken, match="being read"),
    ):
        opened(PLAIN, tmp_path, "latest")
    with opened(PLAIN, tmp_path, "latest"), pytest.raises(shmbuf.NameTaken, match="arena 'run'"):
        StoreDirectory.read(str(tmp_path))


def test_a_forked_child_does_not_keep_its_killed_parents_lock(tmp_path):
    alive, keeping_alive = os.pipe()

    def own_and_fork():
        directory = StoreDirectory.own(str(tmp_path), "other")
        if not os.fork():
            os.close(keeping_alive)
            (tmp_path.parent / f"{tmp_path.name}.forked").touch()
            os.read(alive, 1)
        os._exit(bool(directory) - 1)

    try:
        with running(own_and_fork) as parent:
            eventually(lambda: parent.exitcode is not None)
            eventually((tmp_path.parent / f"{tmp_path.name}.forked").exists)
            made(tmp_path)
    finally:
        os.close(alive), os.close(keeping_alive)


def test_a_store_that_is_moved_away_stops_add_until_it_is_back(tmp_path):
    with opened(PLAIN, tmp_path / "store") as arena:
        (replay := arena.replay()).add(rows(0, 30))
        (tmp_path / "store").rename(tmp_path / "away")
        for refused in (arena.checkpoint, lambda: replay.add(rows(30, 31))):
            with pytest.raises(OSError, match="deleted or moved") as caught:
                refused()
            assert caught.value.errno == errno.ENOENT
        (tmp_path / "away").rename(tmp_path / "store")
        arena.checkpoint()
        replay.add(rows(30, 40))
    assert resumed_numbers(tmp_path / "store") == list(range(40))


def test_the_rows_in_memory_can_be_saved_after_the_store_was_deleted(tmp_path, caplog):
    with opened(PLAIN, tmp_path / "store") as arena:
        (replay := arena.replay()).add(rows(0, 30))
        arena.checkpoint()
        shutil.rmtree(tmp_path / "store")
        with pytest.raises(OSError, match="deleted or moved"):
            arena.checkpoint()
        eventually(lambda: replay._state().control[words.DISK_ERROR])
        arena.save(tmp_path / "rescued")
    assert "may lack" in caplog.text and not (tmp_path / "store").exists()
    with shmbuf.restore("run", tmp_path / "rescued") as arena:
        assert numbers(arena.replay()) == list(range(30))


def test_no_checkpoint_rests_on_a_deleted_segment(tmp_path):
    with opened(PLAIN, tmp_path) as arena:
        arena.replay().add(rows(0, 30))
        arena.checkpoint()
        (tmp_path / "0" / "0.rows").unlink()
        with pytest.raises(shmbuf.CorruptSegment, match=r"0\.rows.*missing"):
            arena.checkpoint()


@pytest.mark.parametrize("name", ["manifest", "0/head"])
def test_a_crash_between_the_two_halves_of_a_rename_on_nfs_loses_nothing(tmp_path, name):
    """NFS first moves a file that is open out of the way, and then renames the new one."""
    made(tmp_path)
    (tmp_path / name).rename(tmp_path / f"{name}.new")
    assert "found no damage" in inspect(tmp_path)
    with (
        mock.patch.object(UncachedFile, "sync", side_effect=OSError(errno.EIO, "")),
        pytest.raises(OSError, match="Check its disk"),
    ):
        opened(PLAIN, tmp_path, "latest")
    assert (tmp_path / "manifest").exists()
    with (
        mock.patch.object(Keeper, "_look", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        opened(PLAIN, tmp_path, "latest")
    assert resumed_numbers(tmp_path) == list(range(30))


def test_a_newer_format_and_an_unknown_checkpoint_are_refused(tmp_path):
    with opened(PLAIN, tmp_path) as arena:
        assert [arena.checkpoint() for _ in range(3)] == [1, 2, 3]
    before = files_of(tmp_path)
    with pytest.raises(shmbuf.NotFound, match=r"no checkpoint 1\..*has 2 and 3"):
        opened(PLAIN, tmp_path, 1)
    assert files_of(tmp_path) == before
    with open(tmp_path / "manifest", "r+b") as file:
        file.seek(8)
        file.write(struct.pack("<I", 2))
    with pytest.raises(shmbuf.CorruptSegment, match=r"has format 2.*upgrade shmbuf"):
        opened(PLAIN, tmp_path, "latest")
    assert "upgrade shmbuf" in inspect(tmp_path, status=1)


@pytest.fixture
def full_store(tmp_path):
    """It has several segments, two checkpoints, and the one that `close` makes."""
    with opened(EVERYTHING, tmp_path / "store", max_disk="640KiB") as arena:
        for number in range(12):
            step(arena, number)
            if number in (5, 8):
                arena.checkpoint()
        state = state_of(arena)
    return tmp_path / "store", state


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing": os.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "shortened": lambda path: os.truncate(path, path.stat().st_size - 1),
    "flipped": flip,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_is_named_and_a_copy_of_it_mends_the_store(full_store, damage):
    store, state = full_store
    for name, contents in files_of(store).items():
        DAMAGE[damage](store / name)
        assert name in inspect(store, status=1)
        before = files_of(store)
        try:
            with shmbuf.restore("run", store) as arena:
                assert state_of(arena) == state
                assert name.startswith("checkpoints/")  # of another checkpoint
        except shmbuf.CorruptSegment as error:
            assert str(store / name) in str(error)
        assert files_of(store) == before
        (store / name).write_bytes(contents)
    with opened(EVERYTHING, store, "latest", max_disk="640KiB") as arena:
        assert state_of(arena) == state


def test_inspect_lists_the_buffers_and_the_checkpoints(full_store):
    store, _ = full_store
    lines = [line.split() for line in inspect(store).splitlines()]
    assert ["policy", "weights"] in lines and ["latest", "replay", "480", "whole"] in lines
    assert [line[:1] + line[3:] for line in lines if line[:1] == ["1"]] == [
        ["1", "replay", "240", "whole"]
    ]
    report = json.loads(inspect(store, "--json"))
    assert [(x["resume"], x["rows"]) for x in report["checkpoints"]] == [
        *(("latest", {"replay": 480}), (2, {"replay": 360}), (1, {"replay": 240}))
    ]
    segments = sum(path.stat().st_size for path in (store / "1").glob("*.*"))
    assert report["buffers"]["replay"]["disk_bytes"] == segments <= report["verified_bytes"]
    assert "are for a dump" in inspect(store, "--plot", status=2)


def test_inspect_says_which_checkpoints_are_whole_and_they_resume(full_store):
    store, _ = full_store
    flip(store / "1" / "head")
    assert "pass resume=2 or 1" in inspect(store, status=1)
    with pytest.raises(shmbuf.CorruptSegment, match="1/head"):
        opened(EVERYTHING, store, "latest", max_disk="640KiB")
    with opened(EVERYTHING, store, 2, max_disk="640KiB") as arena:
        assert len(arena.replay()) == 360
    inspect(store)


def test_the_store_stays_locked_for_as_long_as_the_arena_has_an_owner(tmp_path, no_patience):
    """Or a peer could take another run's rows for its own, since it checks only without one."""

    def leave(session, by_error, really=Session._leave):
        patch.undo()
        with pytest.raises(shmbuf.NameTaken, match="store"):
            shmbuf.allocate(None, PLAIN, store=tmp_path, resume="latest").close()
        really(session, by_error)

    with pytest.MonkeyPatch.context() as patch, opened(PLAIN, tmp_path) as arena:
        arena.replay().add(rows(0, 30))
        patch.setattr(Session, "_leave", leave)
    assert resumed_numbers(tmp_path) == list(range(30))
