"""examples/robot.py, on a small mount and under a memory limit that its rows exceed."""

import os
import re
import runpy
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shmbuf

ROOT = Path(__file__).parents[2]
Run = runpy.run_path(str(ROOT / "bench" / "trainers.py"))["Run"]
robot = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "robot.py")))

LIMIT_BYTES, IMAGE_BYTES = 128 << 20, 2 * 3 * 64 * 64
# The job sees no cgroup, or in a container its limit would count the other tests too.
SMALL_MACHINE = [
    *("unshare", "-Urm", "sh", "-c"),
    'mount -t tmpfs -o size=64m tmpfs "$SHMBUF_DIR" && mount -t tmpfs tmpfs /sys/fs/cgroup'
    f' && SHMBUF_MEMORY_LIMIT={LIMIT_BYTES} exec "$@"',
    "sh",
]


def reports(run):
    pattern = r"updates (\d+)  rows (\d+)  in memory (\d+)  success (\S+)"
    names = ("updates", "rows", "in_memory", "success")
    lines = (zip(names, map(float, x), strict=True) for x in re.findall(pattern, run.output))
    return [SimpleNamespace(**dict(line)) for line in lines]


def whole_rows_in(store, checkpoint):
    """Counts the rows, of which the demonstrations must be those that the seed gives."""
    rng, rows = np.random.default_rng([0, 0]), 0
    with shmbuf.allocate(None, robot.SPECS, store=store, resume=checkpoint) as arena:
        for episode in arena.replay("demos").export(chunk_rows=robot.ENVS * robot.EPISODE_STEPS):
            steps = []
            robot.play(None, rng, SimpleNamespace(add=steps.append))
            for camera, images in episode["obs"].items():
                assert np.array_equal(images, np.concatenate([x["obs"][camera] for x in steps]))
            rows += len(episode.ids)
        assert rows == robot.DEMO_ROWS
        online = arena.replay("online")
        ends = np.concatenate([chunk["truncated"] for chunk in online.export()])
        assert len(ends) == online.added
    step_in_episode = np.arange(len(ends)) // robot.ENVS % robot.EPISODE_STEPS
    assert np.array_equal(ends, step_in_episode == robot.EPISODE_STEPS - 1)
    return rows + len(ends)


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_the_robot_learns_and_loses_no_row_to_sigterm_on_a_mount_of_dockers_size(tmp_path):
    if subprocess.run([*SMALL_MACHINE, "true"]).returncode:
        pytest.skip("needs user namespaces, for a small mount")
    with Run("robot", tmp_path, "--updates", 10**6, launcher=SMALL_MACHINE) as first:
        first.wait_for("updates 512 ")
        os.killpg(first.process.pid, signal.SIGTERM)
        assert first.finish() == 128 + signal.SIGTERM, first.output
    untrained, *_, stopped = reports(first)
    assert f"stopped at update {stopped.updates:.0f};" in first.output
    assert stopped.rows * IMAGE_BYTES > LIMIT_BYTES > stopped.in_memory * IMAGE_BYTES
    with np.load(tmp_path / "robot.npz") as saved:
        rows = whole_rows_in(tmp_path / "robot.store", int(saved["buffer"]))
    assert rows >= stopped.rows

    updates = int(stopped.updates) + 128
    with Run("robot", tmp_path, "--updates", updates, launcher=SMALL_MACHINE) as second:
        assert second.finish() == 0, second.output
    resumed, *_, last = reports(second)
    assert (resumed.updates, resumed.rows) == (stopped.updates, rows)
    assert last.updates == updates and last.rows > rows
    assert untrained.success < 0.2 and min(resumed.success, last.success) >= robot.TARGET_SUCCESS
    assert not re.search("Traceback|Warning", first.output + second.output)
    assert not os.listdir(tmp_path)
