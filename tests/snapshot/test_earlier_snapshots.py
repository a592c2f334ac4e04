"""What `save` does with the file that is already at its path."""

import errno
import os

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, let_grow, look, vise

import shmbuf
from shmbuf import Field, ReplaySpec
from shmbuf.format.snapshot import RecordWriter

FIELDS = {"x": Field(dtype="int64")}


def save_run(path, added, **capacities):
    """Saves a run that has had ``added`` rows in each buffer, and still holds the last of them."""
    specs = {key: ReplaySpec(FIELDS, capacity) for key, capacity in capacities.items()}
    with shmbuf.allocate(None, specs) as arena:
        for key in specs:
            arena.replay(key).add({"x": np.arange(added)})
        arena.save(path)


def rows_in(folder, key="replay"):
    """How many rows each file restores, by its name."""
    found = {}
    for path in folder.iterdir():
        with shmbuf.restore(None, path) as arena:
            found[path.name] = len(arena.replay(key))
    return found


def test_saves_after_a_shrink_leave_the_good_snapshot(tmp_path, caplog):
    spec = ReplaySpec({"x": Field(1024)}, 4000, min_capacity=100)
    with vise(stepped=True) as limit, shmbuf.allocate(None, {"replay": spec}, cushion=0) as arena:
        replay, rows = arena.replay(), {"x": np.ones((100, 1024))}
        for _ in range(30):
            replay.add(rows)
        arena.save(tmp_path / "run")
        good = (tmp_path / "run").read_bytes()
        limit.set(1)
        look(arena)
        for _ in range(3):
            arena.save(tmp_path / "run")
            replay.add(rows)
        limit.set(UNBOUNDED)
        let_grow(replay)
        for _ in range(40):
            replay.add(rows)
        arena.save(tmp_path / "run")
        assert rows_in(tmp_path) == {"run": len(replay), "run.earlier-1": 3000}
    assert (tmp_path / "run.earlier-1").read_bytes() == good
    assert caplog.text.count(f"kept as {tmp_path / 'run.earlier-1'}") == 1


def test_a_restore_into_less_room_does_not_cost_the_rows_that_it_left_out(tmp_path):
    save_run(path := tmp_path / "run", 1000, replay=1000)
    for _ in range(3):
        with shmbuf.restore(None, path, specs={"replay": ReplaySpec(FIELDS, 100)}) as arena:
            arena.save(path)
    assert rows_in(tmp_path) == {"run": 100, "run.earlier-1": 1000}


@pytest.mark.parametrize(("added", "capacity"), [(2000, 2000), (2000, 500), (10, 1000), (0, 1000)])
def test_a_buffer_that_has_not_lost_most_of_its_rows_replaces_the_file(added, capacity, tmp_path):
    save_run(tmp_path / "run", 1000, replay=1000)
    save_run(tmp_path / "run", added, replay=capacity)
    assert rows_in(tmp_path) == {"run": min(added, capacity)}


def test_a_slow_loss_is_noticed_and_files_do_not_pile_up(tmp_path):
    for held in (1000, 800, 600, 450, 350, 250, 200, 120, 70, 30, 5, 1):
        save_run(tmp_path / "run", 1000, replay=held)
        assert len(os.listdir(tmp_path)) <= 3
    assert sorted(rows_in(tmp_path).values()) == [1, 5, 600]


def test_after_many_shrinks_the_fullest_and_the_latest_good_snapshots_are_left(tmp_path):
    for cycle, held in enumerate((900, 1000, 800, 700, 600), 1):
        save_run(tmp_path / "run", 1000 * cycle, replay=held)
        save_run(tmp_path / "run", 1000 * cycle, replay=10)
    assert rows_in(tmp_path) == {"run": 10, "run.earlier-2": 1000, "run.earlier-5": 600}


def test_each_buffer_is_judged_by_its_own_rows(tmp_path):
    for demos, replay in ((100, 10), (1, 1000), (1, 10), (1, 900), (1, 10)):
        save_run(tmp_path / "run", 1000, demos=demos, replay=replay)
    assert max(rows_in(tmp_path, "demos").values()) == 100
    assert sorted(rows_in(tmp_path).values()) == [10, 10, 900, 1000]


def test_a_snapshot_without_counts_is_kept_too(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RecordWriter, "write_counts", lambda writer, counts: None)
        save_run(tmp_path / "run", 1000, replay=1000)
    save_run(tmp_path / "run", 1000, replay=10)
    assert rows_in(tmp_path) == {"run": 10, "run.earlier-1": 1000}


def test_it_is_kept_on_a_file_system_without_hard_links(tmp_path, monkeypatch):
    link = os.link

    def refuse(source, target, **options):
        if ".earlier-" in str(target):
            raise OSError(errno.EPERM, "no hard links")
        link(source, target, **options)

    monkeypatch.setattr(os, "link", refuse)
    for held in (1000, 10):
        save_run(tmp_path / "run", 1000, replay=held)
    assert rows_in(tmp_path) == {"run": 10, "run.earlier-1": 1000}


def test_a_good_snapshot_that_lands_during_the_save_is_kept(tmp_path, monkeypatch):
    finish = RecordWriter.finish

    def let_another_finish_first(writer):
        monkeypatch.setattr(RecordWriter, "finish", finish)
        save_run(tmp_path / "run", 1000, replay=1000)
        finish(writer)

    monkeypatch.setattr(RecordWriter, "finish", let_another_finish_first)
    save_run(tmp_path / "run", 1000, replay=10)
    assert rows_in(tmp_path) == {"run": 10, "run.earlier-1": 1000}


def test_a_file_that_is_no_snapshot_is_neither_replaced_nor_deleted(tmp_path):
    for name in ("model.pt", "run.earlier-1"):
        (tmp_path / name).write_bytes(b"the only copy")
    with pytest.raises(OSError, match="not a shmbuf snapshot"):
        save_run(tmp_path / "model.pt", 10, replay=10)
    for held in (1000, 10):
        save_run(tmp_path / "run", 1000, replay=held)
    assert sorted(os.listdir(tmp_path)) == ["model.pt", "run", "run.earlier-1", "run.earlier-2"]
    assert {(tmp_path / name).read_bytes() for name in ("model.pt", "run.earlier-1")} == {
        b"the only copy"
    }


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_an_empty_file_or_a_snapshot_that_was_cut_short_is_replaced(length, tmp_path):
    save_run(path := tmp_path / "run", 1000, replay=1000)
    path.write_bytes(path.read_bytes()[:length])
    save_run(path, 1000, replay=10)
    assert rows_in(tmp_path) == {"run": 10}
