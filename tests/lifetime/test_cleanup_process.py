"""However an owner is ended, the clean-up process frees its arenas, and touches nothing else."""

import contextlib
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from lifetime_kit import (
    MIB,
    SPECS,
    cleanup_processes,
    held,
    holding,
    in_container,
    kill,
    python,
    rows,
    segments,
)
from processes import eventually, run_to_end

import shmbuf
from shmbuf.budget.footprint import CLEANUP_BYTES
from shmbuf.format import words
from shmbuf.format.header import Header
from shmbuf.memory import cleanup, cleanup_process
from shmbuf.support import linux

_START = """
import multiprocessing, os, signal, subprocess, sys, time, shmbuf
SPECS = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field(4)}, 64)}
"""


@contextlib.contextmanager
def job(source):
    """A program in a process group of its own. It has run ``source``, and now sleeps."""
    program = f"{_START}{textwrap.dedent(source)}\nprint(flush=True)\ntime.sleep(100)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-c", program], process_group=0, **pipes) as owner:
        try:
            assert owner.stdout.readline() == b"\n"
            yield owner
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(owner.pid, signal.SIGKILL)


def await_cleanup():
    eventually(lambda: not cleanup_processes())


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_to_every_process_of_the_job_leaves_nothing(name, shm_dir):
    def own():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.chdir(shm_dir)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        return shmbuf.allocate("run", SPECS)

    with holding(own, cleaned_up=True) as owner:
        (cleaner,) = cleanup_processes()
        for pid in (cleaner.pid, owner.pid):
            os.kill(pid, getattr(signal, name))
        await_cleanup()
    assert os.listdir(shm_dir) == []


def test_sigkill_to_the_process_group_frees_every_arena_but_the_kept_one(shm_dir):
    before = set(segments())
    with job("""
        arenas = [shmbuf.allocate(name, SPECS, backing=name) for name in ("shm", "anonymous")]
        kept = shmbuf.allocate("kept", SPECS, keep=True, backing="shm")
        kept.replay().add({"x": [[7] * 4]})
        guarded = shmbuf.allocate("guarded", SPECS, guard=True)
    """) as owner:
        assert len(cleanup_processes()) == 1
        maps = Path(f"/proc/{owner.pid}/maps").read_text().splitlines()
        owners = {int(line.split()[4]) for line in maps if "/SYSV" in line} - before
        assert owners
    await_cleanup()
    eventually(lambda: os.listdir(shm_dir) == ["shmbuf.kept"])  # the guard may be removing one
    eventually(lambda: owners.isdisjoint(segments()))
    assert held(shmbuf.attach("kept").replay()) == [7]


def test_children_that_outlive_the_owner_do_not_hide_its_death(shm_dir):
    with job("""
        arena = shmbuf.allocate("run", SPECS)
        for method in ("fork", "spawn"):
            multiprocessing.get_context(method).Process(target=time.sleep, args=(100,)).start()
        subprocess.Popen(["sleep", "100"], close_fds=False)
    """) as owner:
        owner.kill()
        await_cleanup()
        assert os.listdir(shm_dir) == []


def test_a_forked_child_that_allocates_is_cleaned_up_after_by_itself(shm_dir):
    with shmbuf.allocate("parent", SPECS):
        with holding(lambda: shmbuf.allocate("child", SPECS), cleaned_up=True):
            pass
        eventually(lambda: os.listdir(shm_dir) == ["shmbuf.parent"])


def test_a_successor_is_spared_even_if_it_has_no_owner():
    with holding(lambda: shmbuf.allocate("run", SPECS), cleaned_up=True):
        shmbuf.unlink("run")

        def succeed():
            with shmbuf.allocate("run", SPECS, keep=True) as arena:
                arena.replay().add(rows(1))

        run_to_end(succeed)
    await_cleanup()
    assert held(shmbuf.attach("run").replay()) == [1]


def test_a_live_owners_arena_is_spared_when_the_socket_closes(shm_dir):
    with shmbuf.allocate("run", SPECS) as arena:
        path, uuid = f"{shm_dir}/shmbuf.run", arena._ref.session().segment.header.uuid
        assert not cleanup_process._Arena(path, uuid).try_to_free()
        assert os.path.exists(path)


def test_one_that_was_killed_is_replaced(shm_dir):
    replaced = multiprocessing.get_context("fork").RawValue("b")

    def own():
        def start_and_tell(process):
            start(process)
            replaced.value = True

        arena, start = shmbuf.allocate("run", SPECS), cleanup._CleanupProcess._start
        cleanup._CleanupProcess._start = start_and_tell
        return arena

    with holding(own, cleaned_up=True) as owner:
        (first,) = cleanup_processes()
        first.kill()
        eventually(lambda: replaced.value)
        kill(owner)
        await_cleanup()
    assert os.listdir(shm_dir) == []


def test_while_it_waits_it_holds_nothing_of_the_jobs_and_fits_the_plan(shm_dir):
    with job("os.set_inheritable(os.dup(1), True); arena = shmbuf.allocate('run', SPECS)"):
        (cleaner,) = cleanup_processes()
        eventually(lambda: cleaner.status() == "sleeping")
        proc = Path(f"/proc/{cleaner.pid}")
        opened = sorted(os.readlink(link).partition(":")[0] for link in (proc / "fd").iterdir())
        assert (opened, cleaner.cwd()) == (["/dev/null", "/dev/null", "socket"], "/")
        maps = (proc / "maps").read_text()
        assert shm_dir not in maps and "numpy" not in maps
        memory = cleaner.memory_info()
        assert MIB < memory.rss - memory.shared < CLEANUP_BYTES
    assert "clean-up process" in str(shmbuf.plan(SPECS))


def test_the_owner_has_no_child_to_wait_for_and_many_arenas_share_one_process():
    result = python("""
        import os, pytest
        from lifetime_kit import SPECS, cleanup_processes, shmbuf
        from shmbuf.memory import cleanup
        seen = set()
        for round in range(30):
            shmbuf.allocate(None, SPECS).close()
            seen.update(cleanup_processes() if round % 29 == 0 else ())
        with pytest.raises(ChildProcessError):
            os.wait()
        print(len(seen), len(cleanup._process._arenas) < 10)
    """)
    assert (result.stdout, result.stderr) == ("1 True\n", "")
    await_cleanup()


def test_a_kill_inside_allocate_leaves_nothing():
    in_container("""
        import signal
        from processes import running
        from shmbuf.memory import draft

        def die_before_publishing(backing, keep, has_tmpfile):
            if not has_tmpfile:
                draft.O_TMPFILE = os.O_DIRECTORY  # which gives EISDIR, as on an old kernel
            draft.Draft.publish = lambda self: os.kill(os.getpid(), signal.SIGKILL)
            shmbuf.allocate("run", sized(8 * MIB), backing=backing, keep=keep)

        for case in [("anonymous", True, True), ("anonymous", False, False), ("shm", True, False)]:
            with running(die_before_publishing, *case) as owner:
                owner.join()
            assert owner.exitcode == -signal.SIGKILL
            eventually(lambda: not (os.listdir("/dev/shm") or segments() or used_bytes("/dev/shm")))
    """)


def test_a_restart_waits_for_the_killed_runs_actors_to_give_up_its_memory(tmp_path):
    """The actor ends only once the restart has been held back."""
    script = Path(cleanup_process.__file__).read_text()
    (patient := tmp_path / "patient.py").write_text(
        script.replace("\n_PATIENCE_SECONDS = ", "\n_PATIENCE_SECONDS = 30 * ")
    )
    in_container(f"""
        from shmbuf.memory import cleanup, reservation
        cleanup._SCRIPT, try_flock = {str(patient)!r}, reservation._try_flock

        def run():
            arena = shmbuf.allocate("run", sized(40 * MIB), backing="shm")
            actor = holding(arena.replay)
            actor.__enter__()
            return arena, actor

        def end_the_actor_if_held_back(descriptor):
            if not (has_turn := try_flock(descriptor)) and not has_ended(actor):
                actor.kill()
                eventually(lambda: has_ended(actor))
            return has_turn

        with holding(run, cleaned_up=True) as owner:
            (actor,) = psutil.Process(owner.pid).children()
        try:
            eventually(lambda: "shmbuf.run" not in os.listdir("/dev/shm"))
            reservation._try_flock = end_the_actor_if_held_back
            shmbuf.allocate("run", sized(40 * MIB), backing="shm").close()
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                actor.kill()
    """)


def test_a_program_that_cannot_start_it_is_told_once_and_goes_on():
    result = python("""
        from lifetime_kit import SPECS, shmbuf
        sys.frozen = True
        for _ in range(2):
            shmbuf.allocate("run", SPECS).close()
    """)
    assert result.returncode == 0
    assert result.stderr.count("could not start the clean-up process") == 1


def test_its_constants_are_the_formats():
    for name in ("OWNER_BYTE", "NAME_BYTE"):
        assert getattr(cleanup_process, name) == getattr(words, name)
    for name in ("F_OFD_GETLK", "F_OFD_SETLK"):
        assert getattr(cleanup_process, name) == getattr(linux, name)
    uuid = bytes(range(100, 116))
    assert Header(False, 0, 0, uuid, b"").encode().index(uuid) == cleanup_process.UUID_OFFSET
