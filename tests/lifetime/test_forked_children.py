"""A forked child holds an arena's memory only while it uses the arena."""

import multiprocessing
import os
import resource

import psutil
import pytest
from lifetime_kit import MIB, PATIENCE, SPECS, held, in_container, python, rows, sized
from processes import finish, run_to_end, running

import shmbuf

FORK = multiprocessing.get_context("fork")
BACKINGS = pytest.mark.parametrize("backing", ["shm", "anonymous"])


def test_neither_an_idle_child_nor_a_kept_array_holds_a_closed_arenas_memory():
    in_container("""
        import time

        def check(backing):
            specs = {**SPECS, "large": sized(16 * MIB)["replay"]}
            specs["batches"] = shmbuf.BatchSpec("replay", 4)
            arena = shmbuf.allocate("run", specs, backing=backing)
            arena.replay("replay").add(rows(5))
            put(arena.ring(), 6)
            with arena.ring().read() as slot:
                kept = [next(arena.batches())[0]["x"], slot["x"]]
            time.sleep(0.3)  # so that the owner's threads have run, and refer to the arena

            def use_and_leave():
                assert held(arena.replay("replay")) == [5]
                arena.close()

            def look_at_the_arrays():
                assert [set(array.flat) for array in kept] == [{5}, {6}]

            with holding(look_at_the_arrays), holding(use_and_leave):
                assert used_bytes("/dev/shm") + sum(segments().values()) > 16 * MIB
                arena.close()
                eventually(lambda: used_bytes("/dev/shm") < MIB and not segments())
                look_at_the_arrays()

        check("shm")
        check("anonymous")
    """)


@BACKINGS
@pytest.mark.parametrize("unlinked", [False, True])
def test_inherited_handles_work_in_children_and_grandchildren(backing, unlinked):
    def child():
        run_to_end(replay.add, rows(1))  # before the child has used the arena
        replay.add(rows(2))
        run_to_end(replay.add, rows(3))
        replay.add(rows(4))

    specs = {"replay": shmbuf.ReplaySpec(SPECS["replay"].fields, 64, writers=3)}
    with shmbuf.allocate("run", specs, backing=backing) as arena:
        replay = arena.replay()
        if unlinked:
            shmbuf.unlink("run")
        run_to_end(child)
        assert held(replay) == [1, 2, 3, 4]


@BACKINGS
def test_a_child_whose_first_use_comes_too_late_is_told_and_spares_the_successor(backing):
    closed = FORK.Event()

    def child():
        assert closed.wait(PATIENCE)
        with pytest.raises(shmbuf.Closed, match="before this forked process first used it"):
            arena.replay().add(rows(1))

    arena = shmbuf.allocate("run", SPECS, backing=backing)
    with running(child) as process:
        arena.close()
        with shmbuf.allocate("run", SPECS, backing=backing) as successor:
            closed.set()
            finish(process)
            assert len(successor.peers()) == 1


def test_a_program_that_daemonizes_after_allocate_is_told_to_allocate_later(shm_dir):
    result = python("""
        import os, pytest
        from lifetime_kit import SPECS, rows, shmbuf
        from processes import eventually
        import warnings
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # from Python 3.12
        arena, parent = shmbuf.allocate("run", SPECS), os.getpid()
        if os.fork():
            sys.exit()
        eventually(lambda: os.getppid() != parent)
        with pytest.raises(shmbuf.PeerDied, match="must allocate after its last fork"):
            arena.replay().add(rows(1))
        print("told")
    """)
    assert (result.stdout, result.stderr, os.listdir(shm_dir)) == ("told\n", "", [])


@BACKINGS
def test_a_child_needs_no_more_address_space_than_its_parent(backing):
    def child():
        limit = psutil.Process().memory_info().vms + 16 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        arena.replay().add({"x": [[1] * 1024]})

    with shmbuf.allocate("run", sized(32 * MIB), backing=backing) as arena:
        run_to_end(child)
        assert len(arena.replay()) == 1


def test_an_export_that_a_child_inherits_goes_on_with_the_right_rows():
    def child():
        assert next(chunks)["x"][:, 0].tolist() == [3, 4]

    with shmbuf.allocate("run", SPECS) as arena:
        arena.replay().add(rows(*range(1, 9)))
        chunks = iter(arena.replay().export(chunk_rows=2))
        next(chunks)
        run_to_end(child)
        assert next(chunks)["x"][:, 0].tolist() == [3, 4]
