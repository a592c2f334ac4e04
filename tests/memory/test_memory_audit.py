"""No call or background task takes memory that the plan did not count, however large the buffer."""

import json
import os
import subprocess
import sys

import memory_audit
import numpy as np
import pytest
from memory_audit import ENVIRONMENT, MIB, SCENES

from shmbuf.support.atomic_write import MOST_DIRTY_BYTES, part_file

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


def test_a_file_never_has_more_than_its_share_of_unwritten_cache(tmp_path, monkeypatch):
    synced, sync = [0], os.fdatasync
    monkeypatch.setattr(os, "fdatasync", lambda fd: (sync(fd), synced.append(os.fstat(fd).st_size)))
    with part_file(tmp_path, "large") as file:
        for _ in range(20):
            file.write(bytes(MIB))
        file.finish()
    assert synced[-1] == 20 * MIB and np.diff(synced).max() <= MOST_DIRTY_BYTES
