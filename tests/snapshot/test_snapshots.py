import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from golden_run import GOLDEN, SPECS, assert_filled, fill
from heap_kit import peak_bytes
from processes import eventually, running

import shmbuf
import shmbuf.adapter
from shmbuf import Field, ReplaySpec, WeightsSpec
from shmbuf.format import snapshot as records

pytestmark = pytest.mark.usefixtures("no_guard_process")
SNAPSHOT = GOLDEN / "format-1.snapshot"


def test_a_restored_arena_holds_all_that_was_saved(tmp_path):
    with shmbuf.allocate(None, SPECS) as arena:
        fill(arena)
        arena.save(tmp_path / "new folder" / "run.snapshot")
    with shmbuf.restore("again", tmp_path / "new folder" / "run.snapshot") as arena:
        assert_filled(arena, newest=True)


@pytest.mark.parametrize("samplers", [1, 2])
def test_the_newest_stored_once_step_keeps_its_priorities(tmp_path, samplers):
    """Env 0's newest row ends an episode and was updated. Env 1's still waits for its next row."""
    fields = {"obs": Field(()), "next_obs": Field(()), "terminated": Field((), "bool")}
    spec = ReplaySpec(
        fields,
        capacity=100,
        envs_per_writer=2,
        episodes=shmbuf.Episodes(reward=None, truncated=None, store_once=True),
        priority=shmbuf.Priority(alpha=1, epsilon=1e-9, samplers=samplers),
    )
    obs, ends = np.arange(6, dtype=np.float32), np.array([0, 0, 1, 0], bool)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        replay = arena.replay(lane=0)
        first = np.array([1, 1, 1, 8], np.float32)
        replay.add({"obs": obs[:4], "next_obs": obs[2:], "terminated": ends}, priority=first)
        replay.update_priorities(np.arange(3), np.array([4, 1, 2], np.float32))
        (run,) = shmbuf.adapter.read_runs(replay)
        assert np.allclose(run.priorities, [4, 1, 2, 8])
        arena.save(tmp_path / "snapshot")
    with shmbuf.restore(None, tmp_path / "snapshot") as arena:
        batch = arena.replay(seed=0).sample(500, beta=1)
        assert set(batch.ids) == {0, 1, 2, 3}
        assert np.allclose(1 / batch.weights, np.array([4, 1, 2, 8])[batch.ids])


def test_the_golden_snapshot_opens_whole():
    with shmbuf.restore(None, SNAPSHOT) as arena:
        assert_filled(arena)


def test_the_golden_kept_arena_is_adopted_whole(shm_dir):
    Path(shm_dir, "shmbuf.old").write_bytes(
        gzip.decompress((GOLDEN / "format-1.arena.gz").read_bytes())
    )
    with shmbuf.allocate("old", SPECS, keep=True, if_exists="adopt") as arena:
        assert_filled(arena)


def test_a_kept_arena_that_survived_wins_over_the_snapshot():
    options = {"keep": True, "if_exists": "adopt"}
    for version in (4, 5):
        with shmbuf.restore("run", SNAPSHOT, **options) as arena:
            assert arena.weights().publish({"w": np.zeros(3)}) == version


@pytest.mark.parametrize("stride", [31, pytest.param(7, marks=pytest.mark.exhaustive)])
def test_any_cut_or_changed_byte_is_refused_and_leaves_no_arena(tmp_path, shm_dir, stride):
    whole, path = SNAPSHOT.read_bytes(), tmp_path / "damaged"
    cut = [whole[:size] for size in range(0, len(whole), 5 * stride + 2)]
    changed = [
        whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]
        for at in range(0, len(whole), stride)
    ]
    for damaged in (*cut, *changed, whole + b"\0"):
        path.write_bytes(damaged)
        with pytest.raises(shmbuf.CorruptSegment, match="cannot restore"):
            shmbuf.restore("run", path)
        assert os.listdir(shm_dir) == []


def test_a_newer_a_foreign_and_a_missing_file_are_each_named(tmp_path):
    whole, path = SNAPSHOT.read_bytes(), tmp_path / "file"
    with pytest.raises(shmbuf.NotFound, match="no snapshot file"):
        shmbuf.restore(None, path)
    for content, message in (
        (whole[:8] + b"\4" + whole[9:], "upgrade"),
        (b"PK\3\4" * 9, "not a shmbuf"),
    ):
        path.write_bytes(content)
        with pytest.raises(shmbuf.CorruptSegment, match=message):
            shmbuf.restore(None, path)


def test_restoring_is_budgeted(shm_dir):
    with pytest.raises(shmbuf.BudgetExceeded):
        shmbuf.restore(None, SNAPSHOT, memory_limit="1MiB")
    assert os.listdir(shm_dir) == []


def test_saving_and_restoring_need_little_memory_even_for_huge_rows(tmp_path):
    row, path = {"x": np.arange(3 << 20, dtype=np.float32)}, tmp_path / "big"
    specs = {
        "replay": ReplaySpec({"x": Field(3 << 20)}, 2),
        "w": WeightsSpec({"x": Field(3 << 20)}),
    }
    with shmbuf.allocate(None, specs) as arena:
        for _ in range(4):
            arena.replay().add_one(row)
        arena.weights().publish(row)
        assert peak_bytes(lambda: arena.save(path)) < 4 << 20
    # One step of 12 MiB, which the plan counts.
    assert peak_bytes(lambda: shmbuf.restore(None, path).close()) < 16 << 20
    with shmbuf.restore(None, path) as arena:
        assert len(arena.replay()) == 2
        assert np.array_equal(arena.replay().sample(1, timeout=0)["x"][0], row["x"])
        assert np.array_equal(arena.weights().read()[1]["x"], row["x"])


def count_without_end(replay):
    for start in range(0, 1 << 60, 8):
        numbers = np.arange(start, start + 8)
        replay.add({"x": np.repeat(numbers[:, None], 32, axis=1)}, valid=numbers % 5 > 0)


@pytest.mark.parametrize("capacity", [512, 40_000])
def test_a_lane_is_saved_whole_and_without_a_gap_while_its_writer_laps_it(tmp_path, capacity):
    spec = ReplaySpec({"x": Field(32, "int64")}, capacity, envs_per_writer=2)
    with (
        shmbuf.allocate(None, {"replay": spec}) as arena,
        running(count_without_end, arena.replay()),
    ):
        eventually(lambda: arena.replay().added > capacity)
        for _ in range(12):
            before = arena.replay().added
            arena.save(tmp_path / "live")
            with shmbuf.restore(None, tmp_path / "live") as copy:
                chunks = list(copy.replay().export())
                ids = np.concatenate([chunk.ids for chunk in chunks])
                assert all((chunk["x"] == chunk.ids[:, None]).all() for chunk in chunks)
                assert ids.tolist() == [n for n in range(ids[0], ids[-1] + 1) if n % 5]
                assert len(copy.replay()) == len(ids) and copy.replay().added >= before


def die_in_mid_save(arena, path):
    flush = records.RecordWriter._flush

    def flush_and_die(writer):
        flush(writer)
        if writer._file.tell() > 1000:
            writer._file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    records.RecordWriter._flush = flush_and_die
    arena.save(path)


def test_a_kill_in_mid_save_leaves_the_previous_snapshot(tmp_path):
    path = tmp_path / "run.snapshot"
    path.write_bytes(SNAPSHOT.read_bytes())
    with shmbuf.allocate(None, SPECS) as arena:
        with running(die_in_mid_save, arena, path) as saver:
            saver.join()
        assert saver.exitcode == -signal.SIGKILL
        with shmbuf.restore(None, path) as restored:
            assert_filled(restored)
        arena.save(path)
    assert os.listdir(tmp_path) == ["run.snapshot"]


FILL_THE_DISK = """
import errno, os, sys, numpy as np, shmbuf
with shmbuf.allocate(None, {"r": shmbuf.ReplaySpec({"x": shmbuf.Field(1000)}, 1000)}) as arena:
    arena.replay().add({"x": np.ones((10, 1000))})
    arena.save(path := sys.argv[1] + "/run")
    arena.replay().add({"x": np.ones((990, 1000))})
    try:
        arena.save(path)
    except OSError as error:
        print(errno.errorcode[error.errno], "untouched" in str(error))
print(len(shmbuf.restore(None, path).replay()), os.listdir(sys.argv[1]))
"""


def test_a_full_disk_leaves_the_previous_snapshot_whole(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("needs user namespaces, for a small mount")
    script = 'mount -t tmpfs -o size=1m tmpfs "$1" && exec "$2" -c "$3" "$1"'
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", tmp_path, sys.executable, FILL_THE_DISK]
    assert subprocess.check_output(command, text=True) == "ENOSPC True\n10 ['run']\n"
