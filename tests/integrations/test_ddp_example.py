"""The data-parallel example, run as a user runs it, with two ranks on gloo."""

import os
import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")

Run = runpy.run_path(str(Path(__file__).parents[2] / "bench" / "trainers.py"))["Run"]


@pytest.mark.timeout(300)
def test_two_ranks_learn_one_policy_from_shared_priorities_and_demonstrations(tmp_path, shm_dir):
    with Run("ddp", tmp_path, "--steps", 60) as run:
        assert run.finish() == 0, run.output
    assert "Traceback" not in run.output and not os.listdir(shm_dir)
    ranks = dict(re.findall(r"rank (\d)  right turns 12 of 12  value (\S+)", run.output))
    assert len(ranks) == 2 and ranks["0"] == ranks["1"], run.output
    assert float(ranks["0"]) > 0.05, "the reward should have reached the first turn"
    played, shown = map(int, re.findall(r"sampled (\d+) played rows and (\d+)", run.output)[0])
    assert shown >= 2 * 60 * 4 * 16 and played / shown == pytest.approx(3, abs=0.1)
