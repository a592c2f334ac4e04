"""Getting to an arena: by name, by pickled handle and through /dev/shm itself."""

import contextlib
import gc
import mmap
import os
import pickle
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import posix_ipc
import pytest
from lifetime_kit import (
    FIELDS,
    PATIENCE,
    SPECS,
    file_bytes,
    held,
    holding,
    kill,
    killed_after,
    put,
    python,
    rows,
    take,
)
from processes import run_to_end

import shmbuf


def test_an_unrelated_process_attaches_and_its_exit_disturbs_nothing():
    with shmbuf.allocate("run", SPECS) as arena:
        result = python("""
            import shmbuf
            arena = shmbuf.attach("run")
            arena.replay().add_one({"x": [7, 7, 7, 7]})
            print(*arena.specs)
        """)
        assert (result.returncode, result.stdout, result.stderr) == (0, "replay ring policy\n", "")
        assert len(arena.peers()) == 1
        assert held(shmbuf.attach("run").replay()) == [7]


def use_handles(arena, replay, ring, weights):
    replay.add(rows(1))
    put(ring, 2)
    weights.publish({"x": np.full(4, 3)})
    assert [peer.pid for peer in arena.peers()][1:] == [os.getpid()]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_handles_are_small_and_work_in_a_child(method):
    with shmbuf.allocate("run", SPECS) as arena:
        handles = arena, arena.replay(), arena.ring(), arena.weights()
        assert all(len(pickle.dumps(handle)) < 500 for handle in handles)
        run_to_end(use_handles, *handles, method=method)
        assert held(arena.replay()) == [1]
        assert take(arena.ring()) == 2
        assert arena.weights().read(timeout=0)[1]["x"].tolist() == [3] * 4
        assert len(arena.peers()) == 1, "the child did not leave in order"


def test_a_handle_does_not_open_a_later_arena_of_the_same_name():
    with shmbuf.allocate("run", SPECS) as arena:
        handle = pickle.dumps(arena.replay())
    with shmbuf.allocate("run", SPECS), pytest.raises(shmbuf.NotFound, match="a later one"):
        len(pickle.loads(handle))


def test_a_failed_attach_names_the_directory_and_what_is_in_it(shm_dir):
    with shmbuf.allocate("run1", SPECS), pytest.raises(FileNotFoundError) as caught:
        shmbuf.attach("run2", timeout=0.02)
    assert all(part in str(caught.value) for part in (shm_dir, "'run1'", "'run2'", "Slurm"))
    with pytest.raises(shmbuf.NotFound, match="directory="):
        shmbuf.attach("run", directory=os.path.join(shm_dir, "missing"))


def test_attach_waits_past_a_dead_arena_for_its_successor():
    killed_after(lambda: shmbuf.allocate("run", SPECS))
    with pytest.raises(shmbuf.NotFound, match="is gone"):
        shmbuf.attach("run")
    with ThreadPoolExecutor(1) as pool:
        attaching = pool.submit(shmbuf.attach, "run", timeout=PATIENCE)
        with shmbuf.allocate("run", SPECS) as arena:
            attaching.result().replay().add(rows(1))
            assert held(arena.replay()) == [1]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_peer_that_the_cycle_collector_frees_leaves_in_order():
    with shmbuf.allocate("run", SPECS) as arena:
        cycle = [shmbuf.attach("run")]
        cycle[0].ring().write().discard()
        cycle.append(cycle)
        session = cycle[0]._ref.session()
        session.liveness_lock.close()  # whose finaliser may be the first to run
        del cycle
        gc.collect()
        assert session.liveness_lock is None and len(arena.peers()) == 1


def test_arrays_outlive_their_closed_arena_and_hold_none_of_it(shm_dir):
    def mapped():
        return shm_dir in Path("/proc/self/maps").read_text()

    arena = shmbuf.allocate("run", SPECS)
    with arena.ring().write() as slot:
        array = slot["x"]
        array[:] = [1, 2, 3, 4]
    part = array[2:]
    arena.close()
    del arena, slot
    gc.collect()
    shmbuf.collect_garbage()
    assert (os.listdir(shm_dir), array.tolist()) == ([], [1, 2, 3, 4])
    del array
    assert part.tolist() == [3, 4]
    assert not mapped()


def test_handles_of_a_closed_arena_hold_no_memory_or_descriptor(shm_dir):
    with shmbuf.allocate("run", SPECS) as arena:
        replay, ring = arena.replay(), arena.ring()
        replay.add(rows(1))
        replay.sample(1)
        put(ring, 1)
        take(ring)
    assert shm_dir not in Path("/proc/self/maps").read_text()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it was closed meanwhile
            assert shm_dir not in os.readlink(descriptor)
    for call in (lambda: replay.add(rows(1)), lambda: replay.sample(1), ring.read, ring.write):
        with pytest.raises(shmbuf.Closed):
            call()


def test_peers_show_who_does_what_and_who_died():
    def act():
        arena = shmbuf.attach("run")
        arena.replay().add(rows(1))
        return arena

    with shmbuf.allocate("run", SPECS) as arena, holding(act) as actor:
        arena.replay().sample(1)
        assert [(p.pid, p.alive, p.owner, p.writes, p.reads) for p in arena.peers()] == [
            (os.getpid(), True, True, (), ("replay",)),
            (actor.pid, True, False, ("replay",), ()),
        ]
        kill(actor)
        assert [peer.alive for peer in arena.peers()] == [True, False]


def test_short_lived_peers_never_use_up_the_tables():
    with shmbuf.allocate("run", SPECS) as arena:
        ring = arena.ring()
        for number in range(1100):
            with pytest.raises(RuntimeError), shmbuf.attach("run") as peer:
                put(peer.ring(), number)
                raise RuntimeError
            assert take(ring) == number


def test_the_real_dev_shm_is_reached_through_posix_shared_memory(monkeypatch):
    monkeypatch.delenv("SHMBUF_DIR")
    monkeypatch.setattr(
        "shmbuf.arena.allocate.collect_garbage", lambda directory: []
    )  # not ours to free
    name = f"test-{uuid.uuid4().hex}"
    with mock.patch("shmbuf.memory.names.posix_ipc", wraps=posix_ipc) as spy:
        spy.ExistentialError = posix_ipc.ExistentialError
        spy.PermissionsError = posix_ipc.PermissionsError
        with shmbuf.allocate(name, SPECS) as arena:
            assert arena.directory == "/dev/shm"
            shmbuf.attach(name).replay().add(rows(5))
            assert held(arena.replay()) == [5]
    spy.SharedMemory.assert_called_with(f"/shmbuf.{name}")
    spy.unlink_shared_memory.assert_called_once_with(f"/shmbuf.{name}")
    with pytest.raises(posix_ipc.ExistentialError):
        posix_ipc.SharedMemory(f"/shmbuf.{name}")


def huge_bytes_seen_by_an_attacher():
    with shmbuf.attach("run") as arena:
        memory = arena._ref.session().segment.mapping
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE].sum()
        start = np.frombuffer(memory, np.uint8).ctypes.data
        start += file_bytes(arena.specs) if arena.backing == "anonymous" else 0
        entry = Path("/proc/self/smaps").read_text().partition(f"{start:x}-")[2]
        return int(re.search(r"ShmemPmdMapped: +(\d+)", entry)[1]) << 10


def test_huge_pages_are_used_where_the_kernel_gives_them(shm_dir, monkeypatch):
    from shmbuf.memory.draft import huge_pages_work

    if not huge_pages_work(shm_dir):
        pytest.skip("this kernel gives no huge pages for shared memory")
    specs = {"replay": shmbuf.ReplaySpec(FIELDS, 1 << 18)}
    with shmbuf.allocate("run", specs):
        status = os.stat(os.path.join(shm_dir, "shmbuf.run"))
        assert status.st_blocks * 512 >= status.st_size == file_bytes(specs)
        assert huge_bytes_seen_by_an_attacher() >= 2 << 20
