import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from guarded import dumps_in, guard_pid, judged, load
from processes import eventually

import shmbuf
from shmbuf import Field, Guard, ReplaySpec

SPECS = {"replay": ReplaySpec({"x": Field()}, 64)}


@contextlib.contextmanager
def guard_command(*arguments):
    command = [sys.executable, "-m", "shmbuf", "guard", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            yield run
        finally:
            run.kill()


def test_it_guards_a_running_job_and_leaves_it_as_it_was(tmp_path):
    with shmbuf.allocate("run", SPECS) as arena:
        arena.replay().add({"x": np.array([1, 2, 3, np.inf, 5])})
        with guard_command("run", "--dump-dir", tmp_path, "--history", 3) as run:
            assert "quarantine" in run.stdout.readline()
            assert [event.step for event in judged(arena)] == [3]
            assert np.isfinite(arena.replay().sample(200)["x"]).all()
            run.send_signal(signal.SIGINT)
            assert "inf in x of replay" in run.communicate()[1]
            assert run.returncode == 0
        assert arena.stats().guard.mode is None
    assert load(dumps_in(tmp_path)[0])["field_x"].tolist() == [[2], [3], [np.inf]]


def test_it_waits_for_the_arena_and_leaves_with_the_last_peer():
    with guard_command("run", "--mode", "halt", "--timeout", 60) as run:
        with shmbuf.allocate("run", SPECS) as arena:
            assert "halt" in run.stdout.readline()
            assert guard_pid(arena) == run.pid
        assert run.wait(30) == 0


def test_the_owners_guard_is_spared_ctrl_c_and_gives_way_to_its_job():
    with shmbuf.allocate("run", SPECS, guard=Guard()) as arena:
        pid = guard_pid(arena)
        assert os.getpgid(pid) == pid
        assert os.getsid(pid) == os.getsid(0)  # niceness counts only within a session
        eventually(lambda: os.getpriority(os.PRIO_PROCESS, pid) == min(19, os.nice(0) + 10))


def test_a_second_guard_or_a_wrong_name_is_refused():
    with shmbuf.allocate("run", SPECS, guard=Guard()):
        for name, message in (("run", "already has a live guard"), ("rnu", "'run'")):
            with guard_command(name) as run:
                assert message in run.communicate()[1]
                assert run.returncode == 1


@pytest.mark.parametrize(
    "settings", [{"mode": "hault"}, {"history": 0}, {"max_envs_to_dump": -1}, {"dump_dir": 3}]
)
def test_wrong_settings_are_refused_by_name(settings):
    with pytest.raises(shmbuf.SchemaError, match=next(iter(settings))):
        Guard(**settings)
