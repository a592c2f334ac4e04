"""Adopting a kept arena of an earlier format loses nothing, whatever goes wrong."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import arena_images
import numpy as np
import pickled_objects
import pytest
import runs
from processes import eventually
from test_golden_files import GOLDEN, assert_gives, unpacked

import shmbuf
from shmbuf.memory.locks import LockHolder
from shmbuf.testing import pretend_limits

RUNS = GOLDEN / "5ca3275" / "runs"


def put_back(name, folder):
    path = Path(folder, "shmbuf.old")
    arena_images.put_back(unpacked(RUNS / f"{name}.arena.xz"), path)
    return path


def adopt(name, **options):
    return shmbuf.allocate("old", runs.RUNS[name].specs(), if_exists="adopt", **options)


def assert_whole(name):
    with adopt(name) as arena:
        assert_gives(RUNS / f"{name}.npz", runs.contents(arena), leaving_out="/since")


def test_attaching_says_how_to_convert_it(shm_dir):
    put_back("fixed", shm_dir)
    with pytest.raises(shmbuf.CorruptSegment, match=r"earlier release.*if_exists='adopt'"):
        shmbuf.attach("old")
    assert shmbuf.collect_garbage() == []
    assert_whole("fixed")


def test_it_is_not_converted_while_it_has_a_peer(shm_dir):
    path = put_back("fixed", shm_dir)
    with open(path, "rb") as file, contextlib.closing(LockHolder(file.fileno())) as peer:
        peer.take(5)  # a ticket
        with pytest.raises(shmbuf.NameTaken, match="still attached"):
            adopt("fixed")
    assert_whole("fixed")


def test_other_specs_are_refused(shm_dir):
    put_back("paced", shm_dir)
    spec = dataclasses.replace(runs.RUNS["paced"].specs()["replay"], capacity=60)
    with pytest.raises(shmbuf.SchemaError, match="capacity = 90, not 60"):
        shmbuf.allocate("old", {"replay": spec}, if_exists="adopt")
    assert_whole("paced")


def test_it_stays_if_a_second_copy_does_not_fit(shm_dir):
    put_back("fixed", shm_dir)
    with pretend_limits(memory_limit="1MiB"), pytest.raises(shmbuf.BudgetExceeded, match="second"):
        adopt("fixed")
    assert os.listdir(shm_dir) == ["shmbuf.old"]
    assert_whole("fixed")


def test_it_keeps_its_guard_and_its_backing(shm_dir):
    put_back("guarded", shm_dir)
    with adopt("guarded") as arena:
        assert arena.stats().guard.mode == "quarantine"
        assert np.isfinite(arena.replay().sample(2000)["reward"]).all()
    shmbuf.unlink("old")
    put_back("anonymous", shm_dir)
    with adopt("anonymous") as arena:
        assert arena.backing == "anonymous"


def _adopt_and_die_at(line, name):
    """Kills this process at that line, counted over the function that swaps the two arenas."""
    lines = itertools.count()

    def at_each_line(frame, event, argument):
        if event == "line" and next(lines) == line:
            os.kill(os.getpid(), signal.SIGKILL)
        return at_each_line

    watched = ("publish_in_place_of", "_end_pending")
    sys.settrace(lambda frame, *_: at_each_line if frame.f_code.co_name in watched else None)
    adopt(name).close()


def _own_segments(pids):
    lines = (line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return [line[1] for line in lines if int(line[4]) in pids]


def _await_no_more_segments(pids, before):
    """A killed child's clean-up process may be in the midst of removing one."""
    eventually(lambda: set(_own_segments(pids)) <= before)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fixed", "anonymous"])
def test_a_kill_during_the_swap_leaves_one_whole_arena(shm_dir, name):
    for line in itertools.count():
        before = set(_own_segments({os.getpid()}))
        put_back(name, shm_dir)
        if not (child := os.fork()):
            try:
                _adopt_and_die_at(line, name)
            finally:
                os._exit(sys.exc_info()[0] is not None)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert_whole(name)
        shmbuf.collect_garbage()
        shmbuf.unlink("old")
        _await_no_more_segments({os.getpid(), child}, before)
        if status != -signal.SIGKILL:
            assert status == 0 and line > 8
            return


@pytest.mark.parametrize("name", ["stored_once", "compressed_stored_once", "mutable_pooled"])
def test_a_damaged_one_is_adopted_or_refused_and_left(shm_dir, name):
    whole, random = unpacked(RUNS / f"{name}.arena.xz"), np.random.default_rng(0)
    used = np.flatnonzero(np.frombuffer(whole, np.uint8))
    path, refused = Path(shm_dir, "shmbuf.old"), 0
    for _ in range(25 * int(os.environ.get("SHMBUF_TEST_FUZZ", 1))):
        damaged = np.frombuffer(whole, np.uint8).copy()
        places = random.choice(used[used > 300_000], 12) + random.integers(8, size=12)
        damaged[places % len(whole)] = random.choice([0, 1, 77, 255], 12)
        path.unlink(missing_ok=True)
        arena_images.put_back(damaged.tobytes(), path)
        try:
            with adopt(name) as arena:
                list(arena.replay().export())
        except shmbuf.ShmbufError:
            refused += 1
            assert path.read_bytes() == damaged.tobytes()
    assert refused


def test_the_public_classes_are_pickled_as_shmbufs():
    for name in filter(lambda name: name[0].isupper(), shmbuf.__all__):
        assert pickle.dumps(getattr(shmbuf, name), 0).startswith(f"cshmbuf\n{name}\n".encode())


def test_a_record_names_no_module_in_a_program_that_never_named_its_class():
    program = """if True:
        import pickle, shmbuf
        with shmbuf.allocate(None, {"r": shmbuf.ReplaySpec({"x": shmbuf.Field()}, 4)}) as arena:
            assert b"shmbuf." not in pickle.dumps([arena.stats(), arena.peers()])
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_old_batch_gets_its_bfloat16_values():
    (pickled, _), _ = pickle.loads(unpacked(GOLDEN / "5ca3275" / "pickles.xz"))["batch of bfloat16"]
    assert pickle.loads(pickled)["x"].astype(float).tolist() == [1.5, 1.5]


def test_an_old_pickled_chunk_can_be_added():
    (pickled, _), _ = pickle.loads(unpacked(GOLDEN / "5ca3275" / "pickles.xz"))["chunk"]
    with shmbuf.allocate(None, pickled_objects.specs()) as arena:
        arena.replay().add(chunk := pickle.loads(pickled))
        assert len(arena.replay()) == len(chunk.ids)
