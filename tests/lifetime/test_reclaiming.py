"""No leak and no theft: what killed runs leave is freed, and nothing else."""

import os
import sys
from pathlib import Path

import psutil
import pytest
from lifetime_kit import SPECS, has_ended, held, holding, kill, killed_after, python, rows, unshare
from processes import eventually

import shmbuf


@pytest.mark.exhaustive
def test_a_container_restarts_with_the_same_name_and_pid_on_a_mount_that_fits_one_run(tmp_path):
    (tmp_path / "container.py").write_text("""if True:
        import os, shmbuf
        specs = {"replay": shmbuf.ReplaySpec({"x": shmbuf.Field((1024,))}, 1400)}
        left = os.listdir(os.environ["SHMBUF_DIR"])
        arena = shmbuf.allocate("run", specs)
        print(os.getpid(), left, flush=True)
        os._exit(137)  # pid 1 cannot send itself SIGKILL, and this cleans up as little
    """)
    container = f"unshare --pid --fork {sys.executable} {tmp_path}/container.py"
    script = f'mount -t tmpfs -o size=8m none "$SHMBUF_DIR"; {container}; {container}'
    result = python("", *unshare("--mount"), "sh", "-c", script)
    assert (result.stdout, result.stderr) == ("1 []\n1 ['shmbuf.run']\n", "")


@pytest.mark.exhaustive
def test_twenty_killed_runs_are_freed_to_the_byte_and_their_neighbours_are_spared():
    source = """
        import contextlib, os, signal, subprocess
        from pathlib import Path
        import shmbuf
        from lifetime_kit import SPECS, file_bytes, holding, rows, used_bytes
        from processes import eventually
        from shmbuf.memory.collection import survey

        folder = Path(os.environ["SHMBUF_DIR"])
        subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
        foreign = {"psm_1234": b"data", "shmbuf.notes": b"not an arena", "shmbuf.empty": b""}
        for name, content in foreign.items():
            (folder / name).write_bytes(content)
        live = subprocess.Popen(
            ["unshare", "--pid", "--fork", sys.executable, "-c", '''if True:
                import shmbuf
                arena = shmbuf.allocate("live", {"w": shmbuf.WeightsSpec({"x": shmbuf.Field()})})
                print(flush=True)
                input()
            '''], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        live.stdout.readline()
        before = used_bytes(folder)

        def run(number):
            os.setpgrp()
            arena = shmbuf.allocate(f"run{number}", SPECS)
            worker = holding(lambda: arena.replay().add(rows(1)))
            worker.__enter__()
            return arena, worker

        with contextlib.ExitStack() as stack:
            runs = [stack.enter_context(holding(lambda: run(number))) for number in range(20)]
            for process in runs:
                os.killpg(process.pid, signal.SIGKILL)
        eventually(lambda: [file.state for file in survey()].count("dead") == 20)
        assert used_bytes(folder) == before + 20 * file_bytes(SPECS)
        assert len(shmbuf.collect_garbage()) == 20
        eventually(lambda: used_bytes(folder) == before)
        assert all((folder / name).read_bytes() == content for name, content in foreign.items())
        assert [peer.pid for peer in shmbuf.attach("live").peers()] == [1, os.getpid()]
        listing = subprocess.check_output([sys.executable, "-m", "shmbuf", "ls"], text=True)
        assert "pid 1 of another PID namespace" in listing
        live.communicate(b"\\n")
    """
    result = python(source, *unshare("--mount"))
    assert (result.returncode, result.stderr) == (0, "")


def test_the_guard_of_a_killed_trainer_leaves_and_takes_the_arena_along(shm_dir):
    with holding(lambda: shmbuf.allocate("run", SPECS, guard=shmbuf.Guard())) as trainer:
        (guard,) = psutil.Process(trainer.pid).children()
        kill(trainer)
        eventually(lambda: has_ended(guard))
    assert os.listdir(shm_dir) == []


def test_the_last_peer_of_a_killed_owner_removes_the_name(shm_dir):
    with holding(lambda: shmbuf.allocate("run", SPECS)):
        first, last = shmbuf.attach("run"), shmbuf.attach("run")
    first.close()
    assert shmbuf.collect_garbage() == []
    last.close()
    assert os.listdir(shm_dir) == []


def test_a_child_that_outlives_a_killed_owner_does_not_keep_the_arena_alive():
    def own_and_fork():
        arena, child = shmbuf.allocate("run", SPECS), holding(lambda: None)
        child.__enter__()
        return arena, child

    with holding(own_and_fork) as owner:
        (child,) = psutil.Process(owner.pid).children()
        try:
            owner.kill()
            eventually(lambda: shmbuf.collect_garbage() == ["run"])
        finally:
            child.kill()


def test_any_allocation_frees_the_dead_of_other_names(shm_dir):
    killed_after(lambda: shmbuf.allocate("old", SPECS))
    with shmbuf.allocate("new", SPECS):
        assert os.listdir(shm_dir) == ["shmbuf.new"]


def test_a_live_name_is_refused_and_left_alone():
    with shmbuf.allocate("run", SPECS) as arena:
        arena.replay().add(rows(1))
        for options in ({}, {"keep": True, "if_exists": "adopt"}):
            with pytest.raises(FileExistsError, match="live owner"):
                shmbuf.allocate("run", SPECS, **options)
        assert held(shmbuf.attach("run").replay()) == [1]


def test_an_owner_whose_name_was_unlinked_spares_its_successor():
    old = shmbuf.allocate("run", SPECS)
    shmbuf.unlink("run")
    with shmbuf.allocate("run", SPECS):
        old.close()
        assert len(shmbuf.attach("run").peers()) == 2


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt", "1 / 0"])
def test_an_owner_that_never_closes_leaves_nothing(ending, shm_dir):
    result = python(f"""
        from lifetime_kit import SPECS, shmbuf
        arena = shmbuf.allocate("run", SPECS)
        print("allocated")
        {ending}
    """)
    assert (result.stdout, os.listdir(shm_dir)) == ("allocated\n", [])
    assert "shmbuf" not in result.stderr


def test_a_killed_allocators_draft_is_collected_once_it_is_old(shm_dir):
    """Only a file system without O_TMPFILE has drafts."""
    young, old = (Path(shm_dir, f"shmbuf-draft.{name}") for name in ("young", "old"))
    young.touch()
    old.touch()
    os.utime(young, (2e9, 2e9))
    os.utime(old, (0, 0))
    shmbuf.collect_garbage()
    assert (young.exists(), old.exists()) == (True, False)


def test_an_arena_cannot_be_kept_under_a_name_that_nobody_knows(shm_dir, tmp_path):
    with shmbuf.allocate(None, SPECS) as arena:
        arena.save(tmp_path / "snapshot")
    with pytest.raises(shmbuf.SchemaError, match="keep=True needs a name"):
        shmbuf.allocate(None, SPECS, keep=True)
    with pytest.raises(shmbuf.SchemaError, match="keep=True needs a name"):
        shmbuf.restore(None, tmp_path / "snapshot", keep=True)
    assert os.listdir(shm_dir) == []
