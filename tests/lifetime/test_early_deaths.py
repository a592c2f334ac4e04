"""A worker that dies before its first write or read is missed, and a monitor that dies is not."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
from lifetime_kit import FIELDS, PATIENCE, SPECS, holding, kill, killed_after, put, python, rows
from processes import eventually, running

import shmbuf
from shmbuf.arena.failed_workers import FailedWorkers
from shmbuf.budget.limits import job_usage
from shmbuf.format.words import FAILED_WORKERS
from shmbuf.peers import newcomers

FORK = multiprocessing.get_context("fork")
PACED = shmbuf.ReplaySpec(FIELDS, 64, pacing=shmbuf.Pacing(samples_per_insert=1, tolerance=8))
EARLY = "died before its first"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """A waiter gives up at its first look unless it has a reason for a long wait."""
    for name in ("BRIEF_SECONDS", "_LOOK_SECONDS", "_SLOW_LOOK_SECONDS"):
        monkeypatch.setattr(newcomers, name, 0.0)
    # The rest of the test run has started processes too.
    below, strangers = job_usage.workers_below, set(job_usage.workers_below({os.getpid()}))
    monkeypatch.setattr(job_usage, "workers_below", lambda roots: set(below(roots)) - strangers)


@pytest.fixture
def arena():
    specs = {**SPECS, "batches": shmbuf.BatchSpec("replay", 4), "paced": PACED}
    with shmbuf.allocate("run", specs) as arena:
        yield arena


def sample(arena, timeout=PATIENCE):
    return arena.replay("replay").sample(1, timeout=timeout)


def goes_on_waiting(arena):
    with pytest.raises(shmbuf.Timeout):
        sample(arena, 0.05)


def await_failure(arena):
    eventually(lambda: arena._ref.session().segment.control[FAILED_WORKERS])


WAITS = {
    "sample": (lambda a: a.replay("replay"), sample),
    "batches": (lambda a: a.replay("replay"), lambda a: next(a.batches(timeout=PATIENCE))),
    "ring.read": (lambda a: a.ring(), lambda a: a.ring().read(timeout=PATIENCE)),
    "ring.write": (lambda a: a.ring(), lambda a: [put(a.ring(), n) for n in range(3)]),
    "weights.read": (lambda a: a.weights(), lambda a: a.weights().read(timeout=PATIENCE)),
    "paced add": (
        lambda a: a.replay("paced"),
        lambda a: [a.replay("paced").add(rows(n), timeout=PATIENCE) for n in range(64)],
    ),
}


@pytest.mark.parametrize("name", WAITS)
def test_every_wait_hears_of_a_worker_that_died_with_a_handle(arena, name):
    get_handle, wait = WAITS[name]
    killed_after(lambda: get_handle(arena))
    with pytest.raises(shmbuf.PeerDied, match=EARLY):
        wait(arena)


def test_it_is_told_once_and_the_successors_death_is_told_too(arena):
    for program in ("shmbuf.attach('run').replay('replay')", "shmbuf.attach('run')"):
        python(f"import shmbuf; held = {program}; 1 / 0")
        with pytest.raises(shmbuf.PeerDied, match=EARLY):
            sample(arena)
        goes_on_waiting(arena)
    with running(arena.replay("replay").add, rows(1)):
        assert sample(arena)["x"].tolist() == [[1] * 4]


def fail_to_make_the_env(*unused):
    sys.exit(3)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.exhaustive
def test_a_child_that_fails_before_it_touches_the_arena_is_missed(arena, method):
    with running(fail_to_make_the_env, arena.replay("replay"), method=method) as worker:
        with pytest.raises(shmbuf.PeerDied, match=EARLY):
            sample(arena)
        worker.join()
        assert worker.exitcode == 3


def test_a_script_that_fails_before_it_attaches_is_missed(arena):
    with subprocess.Popen([sys.executable, "-S", "-c", "raise SystemExit(3)"]) as worker:
        with pytest.raises(shmbuf.PeerDied, match=EARLY):
            sample(arena)
        goes_on_waiting(arena)
    assert worker.returncode == 3


def test_other_programs_and_scripts_that_end_in_order_are_no_failed_workers(arena):
    segment = arena._ref.session().segment
    watch = FailedWorkers(segment)
    terminate = "import os; os.kill(os.getpid(), 15)"
    commands = [["false"], *([sys.executable, "-S", "-c", code] for code in ("pass", terminate))]
    for command in commands:
        with subprocess.Popen(command) as child:
            os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
            watch.check()
            watch.check()
    assert not segment.control[FAILED_WORKERS]


def test_a_failed_child_is_left_for_the_programs_own_join(arena):
    with running(fail_to_make_the_env) as worker:
        await_failure(arena)
        assert os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT).si_status == 3


def test_a_learner_that_is_not_the_owner_hears_of_its_sibling(arena):
    def learner():
        with pytest.raises(shmbuf.PeerDied, match=EARLY):
            sample(arena)

    replay = arena.replay("replay")  # which the owner only passes on
    for _ in range(replay.spec.writers):
        killed_after(lambda: arena.replay("replay"))
    with running(learner) as process:
        process.join()
    assert process.exitcode == 0


def read_weights_and_die(replay, weights):
    weights.read()
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_actor_that_was_given_the_handle_and_had_read_the_weights_is_missed(arena, method):
    arena.weights().publish({"x": [1] * 4})
    with (
        running(read_weights_and_die, arena.replay("replay"), arena.weights(), method=method),
        pytest.raises(shmbuf.PeerDied, match=EARLY),
    ):
        sample(arena)


def test_monitors_evaluators_and_a_finished_pool_raise_no_alarm(arena, monkeypatch):
    replay = arena.replay("replay")
    arena.weights().publish({"x": [1] * 4})
    with FORK.Pool(1) as pool:
        pool.apply(os.getpid)
    for look in (arena.stats, arena.peers, lambda: len(arena.replay("replay"))):
        killed_after(look)
    with monkeypatch.context() as patch:
        patch.setattr(newcomers, "DOUBTFUL_SECONDS", 0.0)
        with pytest.raises(shmbuf.Timeout):
            sample(arena, 0.6)  # three of the owner's rounds
    killed_after(lambda: arena.weights().read())
    goes_on_waiting(arena)
    with running(replay.add, rows(1)):
        assert sample(arena)["x"].tolist() == [[1] * 4]


@pytest.mark.parametrize(
    "progress",
    [lambda a: None, lambda a: a.specs, lambda a: a.weights(), lambda a: a.replay("replay")],
    ids=["not joined", "joined", "has another handle", "has the handle"],
)
def test_one_death_raises_nothing_while_another_worker_is_starting(arena, progress):
    with holding(lambda: progress(arena)) as slow:
        killed_after(lambda: arena.replay("replay"))
        goes_on_waiting(arena)
        kill(slow)
        with pytest.raises(shmbuf.PeerDied, match=EARLY):
            sample(arena)


def test_an_idle_child_hides_no_death_for_ever(arena, monkeypatch):
    with holding(lambda: None), running(fail_to_make_the_env):
        await_failure(arena)
        goes_on_waiting(arena)
        monkeypatch.setattr(newcomers, "LONG_SECONDS", 0.0)
        with pytest.raises(shmbuf.PeerDied, match=EARLY):
            sample(arena)


def test_an_actors_early_death_is_not_taken_for_the_learners(arena, monkeypatch):
    def actor():
        with pytest.raises(shmbuf.Timeout):
            weights.read(timeout=0.05)

    monkeypatch.setattr(newcomers, "LONG_SECONDS", 0.0)
    weights = arena.weights()
    killed_after(arena.weights)
    with running(actor) as process:
        process.join()
    assert process.exitcode == 0


def test_the_deaths_of_an_earlier_run_are_not_this_ones():
    def earlier_run():
        arena = shmbuf.allocate("run", SPECS, keep=True)
        killed_after(arena.replay)
        with running(fail_to_make_the_env):
            await_failure(arena)
        return arena

    killed_after(earlier_run)
    with shmbuf.allocate("run", SPECS, keep=True, if_exists="adopt") as arena:
        goes_on_waiting(arena)


def test_a_kept_arenas_paced_writer_waits_for_the_next_learner_but_not_for_ever(monkeypatch):
    def fill(timeout):
        for number in range(64):
            replay.add(rows(number), timeout=timeout)

    with shmbuf.allocate("run", {"replay": PACED}, keep=True) as arena:
        replay = arena.replay()
        replay.add(rows(1))
        killed_after(lambda: replay.sample(1))
        with pytest.raises(shmbuf.Timeout):
            fill(0.05)
        monkeypatch.setattr(newcomers, "LONG_SECONDS", 0.0)
        killed_after(lambda: replay.sample(1))
        with pytest.raises(shmbuf.PeerDied, match="last of the readers"):
            fill(PATIENCE)
