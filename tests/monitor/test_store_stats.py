"""What `stats` and `top` say of a buffer with a store."""

import numpy as np
from click.testing import CliRunner

import shmbuf
from shmbuf.cli.top import command

FIELDS = {"x": shmbuf.Field(1024, "uint8")}


def test_stats_and_top_show_where_the_rows_are(tmp_path):
    spec = shmbuf.ReplaySpec(FIELDS, 10_000, max_bytes="2MiB")
    with shmbuf.allocate(None, {"r": spec}, store=tmp_path / "s") as arena:
        for _ in range(8):
            arena.replay().add({"x": np.ones((1000, 1024), "u1")}, timeout=60)
        arena.checkpoint()
        stats = arena.stats()["r"]
        assert (stats.held, stats.rows_on_disk, stats.capacity) == (8000, 8000, 10_000)
        assert 1000 < stats.rows_in_memory < 2048 and stats.limited_by == "max_bytes"
        on_disk = sum(f.stat().st_size for f in (tmp_path / "s" / "0").iterdir())
        assert on_disk > 8000 * 1024 and abs(stats.disk_bytes - on_disk) < 0.05 * on_disk
        assert (stats.disk_lag_rows, stats.disk_lag_seconds, stats.disk_error) == (0, 0, "")
        assert arena.stats(flat=True)["r/rows_on_disk"] == 8000
        shown = CliRunner().invoke(command, [arena.name, "--once", "--interval", "0.1"]).output
        assert "in memory, 8k on disk in " in shown


def test_a_stored_once_buffer_has_no_lag_after_a_checkpoint(tmp_path):
    fields = {"obs": shmbuf.Field(), "next_obs": shmbuf.Field(), "reward": shmbuf.Field()}
    fields |= dict.fromkeys(("terminated", "truncated"), shmbuf.Field(dtype="bool"))
    spec = shmbuf.ReplaySpec(fields, episodes=shmbuf.Episodes(store_once=True))
    with shmbuf.allocate(None, {"r": spec}, store=tmp_path / "s", max_disk="64MiB") as arena:
        for step in range(5):
            row = {"obs": step, "next_obs": step + 1, "reward": 0}
            arena.replay().add_one({**row, "terminated": False, "truncated": False})
        arena.checkpoint()
        stats = arena.stats()["r"]
        assert (stats.held, stats.rows_in_memory, stats.disk_lag_rows) == (5, 5, 0)
        assert stats.capacity > 10**6


def test_rows_that_wait_for_an_owner_show_as_lag(tmp_path):
    specs, options = {"r": shmbuf.ReplaySpec(FIELDS, 1000)}, {"store": tmp_path / "s"}
    shmbuf.allocate("kept", specs, keep=True, **options).close()
    try:
        with shmbuf.attach("kept") as arena:
            arena.replay().add({"x": np.ones((7, 1024), "u1")})
            stats = arena.stats()["r"]
            assert (stats.disk_lag_rows, stats.rows_on_disk) == (7, 0)
            assert stats.disk_lag_seconds > 0
    finally:
        shmbuf.unlink("kept")
