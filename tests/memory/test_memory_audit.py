"""No call or background task takes memory that the plan did not count, however large the buffer."""

import json
import os
import subprocess
import sys

import memory_audit
import numpy as np
import pytest
from memory_audit import ENVIRONMENT, MIB, SCENES

import shmbuf
from shmbuf.support.atomic_write import MOST_DIRTY_BYTES, unlimited
from shmbuf.testing import pretend_limits

# The plan's margin for one process, and as much again for the kernel's lagging counters.
MARGIN = 2 * MIB

pytestmark = pytest.mark.skipif(
    "asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer keeps what is freed"
)


def excess(scene, scale):
    command = [sys.executable, memory_audit.__file__, scene, str(scale)]
    figures = json.loads(subprocess.check_output(command, env=os.environ | ENVIRONMENT))
    if "dump" in figures:  # the rest of its share is for unwritten page cache
        figures["dump"]["planned"] -= MOST_DIRTY_BYTES
    return {task: one["peak"] - one["planned"] for task, one in figures.items()}


@pytest.mark.exhaustive
@pytest.mark.parametrize("scale", [1, 10], ids=["usual_size", "larger"])
@pytest.mark.parametrize("scene", SCENES)
def test_each_task_stays_within_the_plan(scene, scale):
    over = {task: f"{n / MIB:.1f} MiB" for task, n in excess(scene, scale).items() if n > MARGIN}
    assert over == {}


@pytest.mark.parametrize(("left", "most"), [(1000 * MIB, MOST_DIRTY_BYTES), (8 * MIB, MIB // 2)])
def test_a_save_has_less_unwritten_cache_the_less_memory_is_left(left, most, tmp_path, monkeypatch):
    """Under cgroup v2, a job whose last memory is unwritten cache can be killed."""
    synced, path = [0], tmp_path / "saved"
    monkeypatch.setattr(os, "fdatasync", lambda fd: synced.append(os.fstat(fd).st_size))
    monkeypatch.setattr("shmbuf.persistence.saving.room_for_snapshot", unlimited)  # on a tmpfs too
    spec = shmbuf.ReplaySpec({"x": shmbuf.Field(MIB, "uint8")}, 20)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add({"x": np.ones((20, MIB), np.uint8)})
        with pretend_limits(memory_limit=1000 * MIB, memory_used=1000 * MIB - left):
            arena.save(path)
    assert synced[-1] == path.stat().st_size > 20 * MIB and np.diff(synced).max() == most
