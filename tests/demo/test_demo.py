import json
import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from processes import run_as_own_job

import shmbuf
from shmbuf.cli.demo import elastic
from shmbuf.cli.demo.job import ACTORS, Job, learn_from_rollouts, learn_off_policy
from shmbuf.cli.demo.pendulums import GRAVITY, GravityFit, Pendulums
from shmbuf.testing import pretend_limits


@pytest.mark.exhaustive
def test_the_demo_passes_on_a_mount_of_dockers_size_and_with_a_tmpfs_for_temporary_files(tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("needs user namespaces, for a small mount")
    # The job sees no cgroup, or in a container its limit would count the other tests too.
    script = (
        'mount -t tmpfs -o size=64m tmpfs "$SHMBUF_DIR" && mount -t tmpfs tmpfs "$2"'
        " && mount -t tmpfs tmpfs /sys/fs/cgroup"
        ' && TMPDIR="$2" "$1" -m shmbuf demo --json && find "$SHMBUF_DIR" "$2" -mindepth 1 >&2'
    )
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", sys.executable, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert len(report["checks"]) == 9 and all(report["checks"].values())
    # That the peak stays under a limit is tested in tests/kernel, by a clock that no load affects.
    figures = report["elastic"]
    assert figures["peak_bytes"] > 200 << 20 and figures["settled_bytes"] <= figures["limit_bytes"]
    assert report["plan"]["verdict"] == "ok"


NEIGHBOUR = """
import os, time
heap, folder = b"x" * (120 << 20), os.environ["SHMBUF_DIR"]
print(flush=True)
while not os.listdir(folder):
    time.sleep(0.01)
"""


@pytest.mark.exhaustive
def test_the_elastic_scene_passes_when_a_neighbour_under_its_limit_leaves():
    run_as_own_job(play_beside_a_neighbour)


def play_beside_a_neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            run = elastic.run()
        finally:
            neighbour.kill()
    assert run.setting.others_bytes >= 120 << 20
    assert all(run.checks.values()), run.checks
    assert not os.path.exists(run.setting.store)


def test_the_elastic_scene_is_left_out_where_it_could_get_the_job_killed():
    with pretend_limits(memory_limit="128MiB"), pytest.raises(elastic.CannotShow, match="cgroup"):
        elastic.run()


def test_the_elastic_scene_is_left_out_where_no_disk_has_room(monkeypatch):
    monkeypatch.setattr(elastic, "DISK_BYTES", 1 << 55)
    with pytest.raises(elastic.CannotShow, match="Set TMPDIR"):
        elastic.run()


def gymnasium_pendulums(count):
    envs = gymnasium.make_vec("Pendulum-v1", count, "sync", g=GRAVITY)
    envs.set_attr("max_speed", 1000.0)  # clipping is not in the learner's equation
    return envs


@pytest.mark.exhaustive
def test_the_same_job_runs_on_gymnasium_vector_environments(tmp_path, shm_dir):
    job = Job(gymnasium_pendulums, envs=4, steps=450, rollouts=10)
    with shmbuf.allocate(None, job.specs, guard=shmbuf.Guard(dump_dir=tmp_path)) as arena:
        off_policy, on_policy = learn_off_policy(arena, job), learn_from_rollouts(arena, job)
        (event,) = arena.guard_events()
    assert off_policy.fit.is_right and on_policy.fit.is_right
    assert off_policy.rows_written == ACTORS * 4 * (450 - 2)  # less two autoresets
    assert on_policy.fit.rows == ACTORS * 4 * (240 - 1)
    assert (event.field, event.env, event.step) == ("obs", *job.spoiled)
    assert os.listdir(shm_dir) == []


@pytest.mark.parametrize("wrong", [np.nan, 0.123])
def test_one_wrong_value_among_many_spoils_the_learners_result(wrong):
    envs, fit = Pendulums(5000), GravityFit()
    obs, torques = envs.reset(seed=0)[0], np.linspace(-2, 2, 5000, dtype="f")[:, None]
    next_obs = envs.step(torques)[0]
    fit.learn(obs, torques, next_obs)
    assert fit.is_right
    next_obs[17, 2] = wrong
    fit.learn(obs, torques, next_obs)
    assert not fit.is_right
