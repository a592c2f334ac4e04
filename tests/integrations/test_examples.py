"""The examples, run as a user runs them. SAC and APPO train until they reach their targets."""

import os
import re
import runpy
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from processes import eventually

import shmbuf

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[2]
harness = runpy.run_path(str(ROOT / "bench" / "trainers.py"))
Run, EVALUATED, ACTOR_STARTED = (harness[name] for name in ("Run", "EVALUATED", "ACTOR_STARTED"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_ended_cleanly(run, *folders):
    assert run.finish() == 0, run.output
    assert "Traceback" not in run.output and "Warning" not in run.output, run.output
    assert not any(os.listdir(folder) for folder in folders)


@pytest.fixture
def temporary(monkeypatch):
    """The examples' TMPDIR. Under `tmp_path`, a fork server's socket could get too long a path."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield Path(folder)


def test_appo_learns_although_an_env_stays_broken_and_all_its_actors_are_killed(
    tmp_path, shm_dir, temporary
):
    with Run("appo", tmp_path, "--break-env", "--evaluate-every", 5) as run:
        run.wait_for(EVALUATED)
        for pid in run.actors:
            os.kill(pid, signal.SIGKILL)
        assert_ended_cleanly(run, tmp_path, shm_dir)
    assert len(run.actors) == 4 and run.last_evaluation[2] >= 475
    counts = re.search(r"masked (\d+) envs in (\d+) rollouts, dropped (\d+)", run.output)
    masked, read, dropped = map(int, counts.groups())
    # Each actor's first three rollouts are sound.
    assert 0 < read - 3 * len(run.actors) <= masked < read and not dropped
    (path,) = temporary.glob("*/nan_dump_*_step*.npz")
    with np.load(path) as dump:
        assert dump["meta_nan_env_ids"].tolist() == [7]
        assert np.isnan(dump["untimed_obs"]).any() and dump["field_log_prob"].all()


def test_sac_learns_although_it_is_killed_three_times(tmp_path, shm_dir):
    def wait_until_resumed(run, saved):
        updates, rows = map(int, run.wait_for(r"resumed at update (\d+) with (\d+) rows"))
        assert updates >= saved and rows >= 2 * updates  # as the pacing demands

    saved = 0
    for whole_job in (True, False, True):
        with Run("sac", tmp_path, "--evaluate-every", 200) as run:
            if saved:
                wait_until_resumed(run, saved)
            saved = int(run.wait_for(EVALUATED)[0])
            (os.killpg if whole_job else os.kill)(run.process.pid, signal.SIGKILL)
            eventually(lambda: not any(map(is_running, run.actors)))
            assert run.finish() == -signal.SIGKILL and "Traceback" not in run.output, run.output
        shutil.rmtree(shm_dir, ignore_errors=True)  # the clean-up process may be emptying it too
        os.mkdir(shm_dir, 0o700)

    with Run("sac", tmp_path, "--evaluate-every", 500) as last:
        wait_until_resumed(last, saved)
        (actor,) = last.wait_for(ACTOR_STARTED)
        with shmbuf.attach("sac") as arena:
            eventually(lambda: any(p.pid == int(actor) and p.writes for p in arena.peers()))
        os.kill(int(actor), signal.SIGKILL)
        assert_ended_cleanly(last, tmp_path, shm_dir)
    assert len(last.actors) == 3 and last.last_evaluation[2] > -200


def test_central_inference_learns_although_an_actor_and_the_server_are_killed(tmp_path, shm_dir):
    def has_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    with Run("central_inference", tmp_path, "--actors", 2) as run:
        (server,) = map(int, run.wait_for(r"started the server, pid (\d+)"))
        assert float(run.wait_for(EVALUATED)[2]) < 4
        run.process.send_signal(signal.SIGSTOP)  # so that it cannot finish first
        assert [has_torch(pid) for pid in (*run.actors, server)] == [False, False, True]
        for pid in (run.actors[0], server):
            os.kill(pid, signal.SIGKILL)
        run.process.send_signal(signal.SIGCONT)
        assert_ended_cleanly(run, tmp_path, shm_dir)
    assert len(run.actors) == 3 and run.output.count("started the server") > 1
    assert run.last_evaluation[2] >= 7.6


def test_dqn_holds_all_its_frames_compressed(tmp_path, shm_dir):
    pytest.importorskip("ale_py")
    with Run("dqn", tmp_path, "--actors", 1, "--rows", 2000, "--rows-per-update", 50) as run:
        assert_ended_cleanly(run, tmp_path, shm_dir)
    last = re.findall(r"updates (\d+)  rows (\d+)  held (\d+) .* ratio (\S+)", run.output)[-1]
    updates, rows, held, ratio = map(float, last)
    assert updates >= 4 and rows >= 2000 and held > 0.9 * rows and ratio > 15


def test_vtrace_agrees_with_its_definition():
    appo = runpy.run_path(str(ROOT / "examples" / "appo.py"))
    torch.manual_seed(0)
    values, rewards = torch.randn(3, 7), torch.randn(3, 6)
    discounts, ratios = 0.9 * (torch.rand(3, 6) > 0.2), 2 * torch.rand(3, 6)
    capped = ratios.clamp(max=1)
    errors = capped * (rewards + discounts * values[:, 1:] - values[:, :-1])
    decay = discounts * appo["LAMBDA"] * capped
    sums = [sum(decay[:, s:t].prod(1) * errors[:, t] for t in range(s, 6)) for s in range(6)]
    targets, _ = appo["vtrace"](values, rewards, discounts, ratios)
    torch.testing.assert_close(targets, values[:, :-1] + torch.stack(sums, 1))
