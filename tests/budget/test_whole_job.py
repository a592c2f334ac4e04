"""What the plan makes of real processes: those to come, siblings, and arenas that were left."""

import gc
import json
import os
import re
import subprocess
import sys
import warnings

import pytest
from click.testing import CliRunner
from processes import run_as_own_job

import shmbuf
from shmbuf.budget import heaps, plan
from shmbuf.budget.limits.job_usage import job_processes
from shmbuf.cli import _shmbuf
from shmbuf.support.sizes import parse_size
from shmbuf.testing import pretend_limits

MIB = 1 << 20
PRELUDE = """
import json, multiprocessing, os, subprocess, sys, time, numpy, shmbuf
from shmbuf.budget.limits.cgroup import Cgroup
Cgroup.job_level = None  # as on a host, even if the tests run in a container
MIB = 1 << 20
def rows(mib, writers=1):
    fields = {"obs": shmbuf.Field(1022, "uint8")}
    return {"replay": shmbuf.ReplaySpec(fields, mib << 10, writers=writers)}
def estimate(writers):
    return shmbuf.plan(rows(1, writers)).to_dict()["heaps"]["estimate_bytes"]
"""


def rows(mib, writers=1):
    fields = {"obs": shmbuf.Field(1022, "uint8")}
    return {"replay": shmbuf.ReplaySpec(fields, mib << 10, writers=writers)}


def printed_by(script, tmp_path):
    (tmp_path / "job.py").write_text(PRELUDE + script)
    return json.loads(subprocess.check_output([sys.executable, tmp_path / "job.py"], timeout=100))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_is_estimated_until_it_has_started(method, tmp_path):
    before, after, learner, real, server = printed_by(
        f"""
def work(pipe):
    from shmbuf.budget.limits.kernel_files import read_table
    pipe.send(read_table("/proc/self/smaps_rollup")["Private_Dirty"])
    time.sleep(100)
if __name__ == "__main__":
    multiprocessing.set_start_method({method!r})
    from shmbuf.budget.heaps import this_program
    program = this_program()
    server = program.imports_bytes * (program.start_method == "forkserver with preload")
    before, (ours, theirs) = estimate(2), multiprocessing.Pipe()
    multiprocessing.Process(target=work, args=(theirs,), daemon=True).start()
    real = ours.recv()
    print([before, estimate(2), estimate(1), real, server])
""",
        tmp_path,
    )
    assert learner == heaps._WORKING_BYTES
    assert after - learner == pytest.approx((before - server - learner) / 2, rel=0.15)
    assert real < after - learner < real + 16 * MIB


def test_data_is_not_taken_for_what_a_spawned_worker_imports(tmp_path):
    lean, laden = printed_by(
        "lean = estimate(1); data = numpy.ones(300 * MIB, 'u1'); print([lean, estimate(1)])",
        tmp_path,
    )
    assert lean <= laden < lean + 50 * MIB


@pytest.fixture
def heavy_workers(monkeypatch):
    """A container of 1 GiB, whose spawned workers will take 200 MiB each."""
    program = heaps.Program(192 * MIB, 192 * MIB, 0, 0, 192 * MIB, "spawn", ("a heavy one",))
    limits = [shmbuf.Limit("cgroup", "memory", "here", 1024 * MIB, 0)]
    monkeypatch.setattr(plan, "this_program", lambda: program)
    monkeypatch.setattr(heaps, "running_workers", lambda: 0)
    monkeypatch.setattr(plan.Machine, "limits", lambda *arguments: limits)


def test_an_estimate_warns_and_never_refuses(heavy_workers):
    specs = rows(4, writers=20)
    estimated, given = shmbuf.plan(specs), shmbuf.plan(specs, reserve=0)
    assert (estimated.verdict, given.verdict) == ("warn", "ok")
    assert estimated.memory_bytes == given.memory_bytes
    assert re.search(r"Heaps to come +3.91 GiB .*reserve=\n  a heavy one\n", str(estimated))
    assert "20 process(es) yet to start, by spawn, take 200.0 MiB each" in str(estimated)
    assert re.search(r"reserve +0 B +as given", str(given))
    with pytest.warns(shmbuf.BudgetWarning, match="estimated 3.91 GiB"):
        shmbuf.allocate(None, specs).close()
    assert shmbuf.plan(specs, reserve="3.91GiB").verdict == "refuse"


def test_the_largest_fit_and_the_settings_allow_for_the_estimate(heavy_workers):
    with warnings.catch_warnings(action="error"):
        fit = shmbuf.largest_fit(rows(1, writers=2))
    assert fit == shmbuf.largest_fit(rows(1, writers=2), reserve=408 * MIB)
    assert int(re.search(r"--memory=(\d+)m", str(shmbuf.plan(rows(600, 2))))[1]) > 1008 / 0.8


def test_an_estimate_that_leaves_no_room_shrinks_the_fit_only_so_far_and_says_so(heavy_workers):
    with pytest.warns(shmbuf.BudgetWarning, match="reserve= replaces it") as seen:
        fit = shmbuf.largest_fit(rows(1, writers=8))
    assert 159 << 10 < fit < 192 << 10
    assert [each.filename for each in seen if each.category is shmbuf.BudgetWarning] == [__file__]


def test_the_weights_count_for_each_actor_and_thrice_for_the_learner(heavy_workers):
    policy = {"policy": shmbuf.WeightsSpec({"w": shmbuf.Field(10 * MIB, "uint8")})}
    judged = shmbuf.plan(rows(1, writers=2) | policy)
    assert judged.to_dict()["heaps"]["estimate_bytes"] == (408 + 5 * 10) * MIB


def test_there_is_no_estimate_under_pretended_limits():
    with pretend_limits(memory_limit="1g"):
        assert shmbuf.plan(rows(1, 8)).to_dict()["heaps"]["estimate_bytes"] == 0
        assert shmbuf.largest_fit(rows(1, 8)) == shmbuf.largest_fit(rows(1, 8), reserve=0)


def test_the_commands_settings_allow_for_an_installed_framework(monkeypatch):
    def memory(flags=""):
        job = "appo --num-envs 8 --steps-per-env 8 --obs-dim 8 --action-dim 1 --writers 4"
        printed = CliRunner().invoke(_shmbuf, f"plan {job} --settings docker {flags}").stdout
        return parse_size(re.search(r"--memory=(\w+)", printed)[1]) // MIB

    monkeypatch.setattr(heaps, "_FRAMEWORKS", {"pytest": heaps._Framework(200 * MIB)})
    assert memory("--reserve 0") < 200 and memory() > 5 * 232


SIBLINGS = """
if len(sys.argv) == 1:
    def start():
        command = [sys.executable, __file__, "rank"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with start() as first, start() as second:
        print(sorted(int(rank.stdout.readline()) for rank in (first, second)))
        first.stdin.close()
else:
    try:
        arena = shmbuf.allocate(None, rows(120), memory_limit="260m", reserve=0)
        print(1, flush=True)
    except shmbuf.BudgetExceeded:
        print(0, flush=True)
    sys.stdin.read()
"""


def test_sibling_ranks_share_a_declared_limit(tmp_path):
    assert printed_by(SIBLINGS, tmp_path) == [0, 1]


def count_the_job():
    assert job_processes() == [os.getpid()]


def test_a_job_of_the_tests_has_none_of_their_processes():
    with shmbuf.allocate(None, rows(1)):
        run_as_own_job(count_the_job)


SUM_OF_RSS = """
from shmbuf.budget.limits.job_usage import resident_bytes
def read_all(arena, pipe):
    for _ in arena.replay().export(): pass
    pipe.send(None)
    time.sleep(100)
if __name__ == "__main__":
    multiprocessing.set_start_method("fork")
    fit = shmbuf.largest_fit(rows(1), processes=4, share=0.79) >> 10
    with shmbuf.allocate(None, rows(fit), processes=4) as arena:
        for _ in range(fit):
            arena.replay().add({"obs": numpy.ones((1024, 1022), "u1")})
        ours, theirs = multiprocessing.Pipe()
        pids = [os.getpid()]
        for _ in range(3):
            worker = multiprocessing.Process(target=read_all, args=(arena, theirs), daemon=True)
            worker.start()
            pids.append(worker.pid)
            ours.recv()
        print(resident_bytes(pids) >> 20)
"""


def test_the_largest_fit_stays_within_slurms_sum_of_rss(tmp_path, monkeypatch):
    (tmp_path / "slurm.conf").write_text("JobAcctGatherParams=OverMemoryKill")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "500")
    assert 300 < printed_by(SUM_OF_RSS, tmp_path) < 500
    assert "sum of the processes' RSS" in CliRunner().invoke(_shmbuf, "doctor").stdout


def test_a_dead_arena_is_room_and_a_kept_or_live_one_is_not(with_own_mounts):
    with_own_mounts(
        """
        import sys
        mount("size=32m")
        empty = shmbuf.largest_fit(rows(MIB))
        for keep in (False, True):
            if not (child := os.fork()):
                sys.frozen = True  # so that it has no clean-up process
                arena = shmbuf.allocate("old", rows(16 * MIB), keep=keep)
                os._exit(1)
            os.waitpid(child, 0)
            assert (shmbuf.largest_fit(rows(MIB)) == empty) != keep
            assert ("dead arenas count as free" in str(shmbuf.plan(rows(MIB)))) != keep
            assert os.listdir("/dev/shm") == ["shmbuf.old"]
        shmbuf.unlink("old")
        with shmbuf.allocate(None, rows(16 * MIB)):
            assert shmbuf.largest_fit(rows(MIB)) < empty / 2
        """
    )


@pytest.mark.parametrize("backing", ["shm", "anonymous"])
def test_a_refusal_names_the_arena_that_this_process_still_holds(backing, shm_dir, monkeypatch):
    monkeypatch.setenv("SHMBUF_DIR", shm_dir)
    gc.collect()  # what earlier tests have left would be named first

    def refusal():
        with pytest.raises(shmbuf.BudgetExceeded) as refused:
            shmbuf.allocate("again", rows(64), memory_limit="32m")
        return str(refused.value)

    ring = {"ring": shmbuf.RingSpec({"x": shmbuf.Field(7 * MIB, "uint8")}, slots=1)}
    with shmbuf.allocate("cell", ring, backing=backing) as arena:
        assert re.search(r"still holds the arena 'cell' \(7\.\d+ MiB\)", refusal())
        slot = arena.ring().write()
        view = slot["x"]
    assert re.search(r"still holds 7\.\d+ MiB of a closed", refusal())
    slot.discard()
    assert not re.search(r"still holds .*7\.\d+ MiB", refusal()) and not view.any()
