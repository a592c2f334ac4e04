"""A directory that others can write to holds nothing that shmbuf trusts."""

import os
import stat
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from lifetime_kit import SPECS, held, killed_after, rows
from processes import run_to_end

import shmbuf
from shmbuf.cli import gc, ls, rm

NOBODY = 65534
ESCAPE = "\x1b[31m"


def give_away(path):
    try:
        os.chown(path, NOBODY, NOBODY)
    except OSError:
        pytest.skip("only root can make another user's file")


@pytest.mark.parametrize("mask", [0, 0o277])
def test_the_file_is_private_whatever_the_umask(mask, shm_dir):
    before = os.umask(mask)
    try:
        with shmbuf.allocate("run", SPECS):
            assert stat.S_IMODE(Path(shm_dir, "shmbuf.run").stat().st_mode) == 0o600
    finally:
        os.umask(before)


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../x", "a/b", "/x", "a\0", "a\n", "-x", "a b", "x" * 201, ESCAPE, 7]
)
def test_a_name_cannot_leave_the_directory(name, shm_dir):
    for call in (lambda name: shmbuf.allocate(name, SPECS), shmbuf.attach, shmbuf.unlink):
        with pytest.raises(shmbuf.SchemaError, match="an arena's name is") as caught:
            call(name)
        assert str(caught.value).isprintable()
    assert os.listdir(shm_dir) == []


@pytest.mark.parametrize("kind", ["link", "dangling link", "fifo", "folder", "other file"])
def test_what_is_not_an_arenas_file_is_neither_followed_nor_removed(kind, shm_dir):
    path, elsewhere = Path(shm_dir, "shmbuf.run"), Path(shm_dir, "elsewhere")
    elsewhere.mkdir()
    shmbuf.allocate("run", SPECS, keep=True, directory=elsewhere).close()
    {
        "link": lambda: path.symlink_to(elsewhere / "shmbuf.run"),
        "dangling link": lambda: path.symlink_to(elsewhere / "absent"),
        "fifo": lambda: os.mkfifo(path),
        "folder": path.mkdir,
        "other file": lambda: path.write_text("notes"),
    }[kind]()
    for call in (shmbuf.attach, shmbuf.unlink):
        with pytest.raises(shmbuf.CorruptSegment):
            call("run")
    with pytest.raises(shmbuf.NameTaken, match="not ours"):
        shmbuf.allocate("run", SPECS, keep=True, if_exists="adopt")
    assert shmbuf.collect_garbage() == []
    assert os.path.lexists(path)
    assert os.listdir(elsewhere) == ["shmbuf.run"]


def test_another_users_arena_is_attached_only_on_request(shm_dir):
    with shmbuf.allocate("run", SPECS, keep=True) as arena:
        arena.replay().add(rows(1))
    give_away(Path(shm_dir, "shmbuf.run"))
    for call in (lambda name: shmbuf.attach(name, timeout=None), shmbuf.unlink):
        with pytest.raises(shmbuf.NotFound, match=f"belongs to user {NOBODY}"):
            call("run")
    with pytest.raises(shmbuf.NameTaken):
        shmbuf.allocate("run", SPECS, keep=True, if_exists="adopt")
    assert held(shmbuf.attach("run", other_users=True).replay()) == [1]
    os.chown(Path(shm_dir, "shmbuf.run"), os.geteuid(), -1)


def test_another_user_can_neither_attach_a_segment_nor_have_it_removed(shm_dir):
    path = Path(shm_dir, "shmbuf.run")
    shmbuf.allocate("run", SPECS, keep=True, backing="anonymous").close()
    content = path.read_bytes()

    def with_a_copy_of_the_file():
        os.setuid(NOBODY)
        for name in ("shmbuf.copy", "shmbuf.other", "shmbuf-pending.copy"):
            Path(shm_dir, name).write_bytes(content)
        with pytest.raises(shmbuf.NotFound, match="may not attach"):
            shmbuf.attach("copy")
        shmbuf.unlink("copy")

    give_away(shm_dir)
    shmbuf.attach("run").close()  # that user may be unable to import anything
    run_to_end(with_a_copy_of_the_file)
    shmbuf.collect_garbage(other_users=True)
    assert "Removed other" in CliRunner().invoke(rm.command, ["other", "--other-users"]).output
    shmbuf.attach("run").close()


def test_another_users_dead_arena_is_collected_only_on_request(shm_dir):
    killed_after(lambda: shmbuf.allocate("run", SPECS))
    give_away(Path(shm_dir, "shmbuf.run"))
    shmbuf.allocate("mine", SPECS).close()
    assert "1 foreign" in CliRunner().invoke(gc.command).output
    assert "Freed run" in CliRunner().invoke(gc.command, ["--other-users"]).output


def test_an_ordinary_user_works_beside_files_that_it_cannot_open(shm_dir):
    def as_nobody():
        os.setuid(NOBODY)
        with pytest.raises(shmbuf.NotFound, match="no permission"):
            shmbuf.attach("theirs", other_users=True)
        with shmbuf.allocate("mine", SPECS) as arena:
            shmbuf.attach("mine").replay().add(rows(1))
            assert held(arena.replay()) == [1]
        assert shmbuf.collect_garbage(other_users=True) == []

    give_away(shm_dir)
    shmbuf.allocate("warm", SPECS).close()  # that user may be unable to import anything
    killed_after(lambda: shmbuf.allocate("theirs", SPECS))
    run_to_end(as_nobody)
    assert os.listdir(shm_dir) == ["shmbuf.theirs"]


def test_attaching_and_restoring_unpickle_nothing(tmp_path):
    def audited():
        loaded = []
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and loaded.append(event))
        with shmbuf.attach("run") as arena:
            assert arena.specs == SPECS
            arena.stats()
            arena.save(tmp_path / "snapshot")
        shmbuf.restore("copy", tmp_path / "snapshot").close()
        assert not loaded

    with shmbuf.allocate("run", SPECS):
        run_to_end(audited)


def test_other_peoples_file_names_reach_the_terminal_as_text(shm_dir):
    killed_after(lambda: shmbuf.allocate("run", SPECS))
    os.rename(f"{shm_dir}/shmbuf.run", f"{shm_dir}/shmbuf.dead{ESCAPE}\n")
    Path(shm_dir, os.fsdecode(b"shmbuf.\xff\x9b\r")).touch()
    with pytest.raises(shmbuf.NotFound) as caught:
        shmbuf.attach("run")
    outputs = [CliRunner().invoke(tool.command, color=True).output for tool in (ls, gc)]
    for text in (str(caught.value), *outputs):
        assert r"dead\x1b[31m\n" in text
        assert all(line.isprintable() for line in text.split("\n"))


def test_field_names_reach_the_terminal_as_text():
    def specs(name):
        return {"replay": shmbuf.ReplaySpec({name: shmbuf.Field()}, 8)}

    with pytest.raises(shmbuf.SchemaError) as caught:
        shmbuf.allocate("run", specs(f"x{ESCAPE}"), keep=True).close()
        shmbuf.allocate("run", specs("y"), keep=True, if_exists="adopt")
    assert r"x\x1b[31m" in str(caught.value)
    assert str(caught.value).isprintable()
