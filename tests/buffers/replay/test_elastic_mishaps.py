"""Elastic buffers after mishaps: a failed save, damage, a shrink at a bad time."""

import errno
from unittest import mock

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, let_grow, look, vise

import shmbuf
from shmbuf import Field, Priority, ReplaySpec
from shmbuf.format import geometry
from shmbuf.format.snapshot import RecordWriter

SPECS = {"replay": ReplaySpec({"obs": Field(250)}, 10**9, min_capacity=1000)}


def fill(arena):
    arena.replay().add({"obs": np.ones((20_000, 250), np.float32)})


def gives_back_without_haste(arena, limit):
    """The cushion is untouched, so the monitor waits for every read that it believes in flight."""
    limit.set(arena.stats()["replay"].reserved_bytes + 1000)
    look(arena)
    return arena.stats()["replay"].given_back_bytes > 0


def test_a_failed_save_whose_error_is_kept_holds_no_memory(tmp_path):
    def write(self, record, parts=(), *rest):
        if next(iter(parts), None) is not None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return True

    with vise(stepped=True) as limit, shmbuf.allocate(None, SPECS, cushion=0) as arena:
        fill(arena)
        with (
            mock.patch.object(RecordWriter, "write", write),
            pytest.raises((OSError, shmbuf.ShmbufError)) as kept,
        ):
            arena.save(tmp_path / "snapshot")
        assert gives_back_without_haste(arena, limit), kept


def test_sums_over_a_block_that_was_given_back_and_has_grown_again_are_no_damage():
    rows = 1 << 16
    spec = ReplaySpec({"x": Field()}, 8 * rows, min_capacity=1, priority=Priority(alpha=1))
    with (
        mock.patch.object(
            geometry, "_row_blocks", return_value=geometry.Geometry(8 * rows, rows, 8, 1)
        ),
        vise(stepped=True) as limit,
        shmbuf.allocate(None, {"replay": spec}, cushion=0) as arena,
    ):
        replay = arena.replay(seed=0)

        def add(count, priority):
            replay.add({"x": np.full(count, priority, "f")}, priority=np.full(count, priority))

        add(7 * rows, 1e6)
        add(rows, 1e-3)
        replay.sample(1)
        limit.set(0)
        look(arena)
        limit.set(UNBOUNDED)
        let_grow(replay)
        add(2 * rows + 1, 1e-3)
        assert replay.sample(1, timeout=30)["x"] < 1


def test_a_minimum_that_invalid_rows_keep_under_min_size_is_told_to_rise():
    specs = {"replay": ReplaySpec({"obs": Field(250)}, 10**6, min_size=5000, max_bytes="1GiB")}
    with vise(stepped=True) as limit, shmbuf.allocate(None, specs, cushion=0) as arena:
        rows = {"obs": np.ones((10_000, 250), np.float32)}
        arena.replay().add(rows, valid=np.arange(10_000) % 5 > 0)
        limit.set(0)
        look(arena)
        with pytest.raises(shmbuf.Timeout, match="raise min_capacity"):
            arena.replay().sample(1, timeout=0)


def test_no_limit_is_blamed_for_rows_that_went_before_the_snapshot(tmp_path, caplog):
    with vise(stepped=True) as limit, shmbuf.allocate(None, SPECS, cushion=0) as arena:
        fill(arena)
        limit.set(0)
        look(arena)
        arena.save(tmp_path / "shrunk")
    assert "has room for" in caplog.text
    caplog.clear()
    shmbuf.restore(None, tmp_path / "shrunk").close()
    assert "has room for" not in caplog.text


def test_stats_bear_marks_of_memory_that_are_all_gone():
    with vise(stepped=True), shmbuf.allocate(None, SPECS) as arena:
        fill(arena)
        arena.replay()._state().storage.region("reserved_blocks")[:] = 0
        assert arena.stats()["replay"].held == 20_000
