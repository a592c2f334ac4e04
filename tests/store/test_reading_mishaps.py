"""Reading from files that are damaged or deleted, from a slow disk, and with few descriptors."""

import contextlib
import ctypes
import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from cache_kit import Stream, wait_until_written
from disk_kit import (
    add_steps,
    assert_true_rows,
    leave_on_disk,
    on_disk,
    read_only_descriptors,
    segments,
    small_segments,
    spec_of,
    storage_of,
)
from disk_shim import run_with_shim
from elastic_kit import look, vise
from processes import eventually, run_to_end

import shmbuf
from shmbuf import BatchSpec, CorruptSegment, Field
from shmbuf.budget import disk as disk_budget
from shmbuf.budget.scratch import reading_bytes
from shmbuf.format import words
from shmbuf.guard.settings import write_settings
from shmbuf.integrations._internals import finish_draw

MUTABLE = {"hidden": Field(mutable=True), "value": Field(mutable=True)}
WIDE = spec_of(1500, width=1024)  # several segments


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def from_another_store(path):
    with on_disk(path.parents[2] / "other", spec_of(extra=MUTABLE), 600):
        shutil.copy(segments(path.parents[2] / "other")[0], path)


def shift(path):
    """Groups of one size trade places."""
    data = path.read_bytes()
    size = 8 * int.from_bytes(data[4:8], "little")
    overwrite(path, 0, data[size : 2 * size] + data[:size])


DAMAGE = {
    "zeroed": (lambda path: overwrite(path, 4096, bytes(4096)), "is damaged"),
    "shifted": (shift, "is damaged"),
    "swapped": (from_another_store, "is damaged"),
    "truncated": (lambda path: os.truncate(path, 10_000), "cut short"),
    "missing": (Path.unlink, "is missing"),
    "a pipe": (lambda path: (path.unlink(), os.mkfifo(path)), "fails with"),
}


@pytest.mark.parametrize(("damage", "said"), DAMAGE.values(), ids=DAMAGE)
def test_each_way_of_reading_names_a_bad_file_and_recovers(damage, said, tmp_path):
    spec, store, ids = spec_of(extra=MUTABLE), tmp_path / "store", np.arange(600)
    with on_disk(store, spec, 600, {"batches": BatchSpec("replay", 2000)}) as arena:
        replay, (path,) = arena.replay(seed=0), segments(store)
        good = path.read_bytes()
        damage(path)
        ways = [
            lambda: replay.sample(2000),
            lambda: replay.sample(2000, n_step=3, threads=2),
            lambda: replay.sample_sequences(500, 8),
            lambda: replay.sample_episodes(20_000),
            lambda: replay.get(ids),
            lambda: list(replay.export()),
            lambda: replay.update(ids, {"value": np.zeros(600)}),
            lambda: arena.save(tmp_path / "snapshot"),
        ]

        def take_a_step():
            """Closing ends the packer, which would go on opening the bad file."""
            with shmbuf.attach(arena.name) as learner:
                next(learner.batches())

        for way in [*ways, take_a_step]:
            with pytest.raises(CorruptSegment, match=f"{re.escape(str(path))}.* {said}"):
                way()
        assert not (tmp_path / "snapshot").exists()
        path.unlink(missing_ok=True)
        path.write_bytes(good)
        assert_true_rows(spec, replay.get(ids))
        ways[-1]()


def test_a_changed_byte_spoils_only_the_rows_that_need_it(tmp_path):
    spec = spec_of(60, 256, compress=True, episodes={"store_once": True, "mean_length": 5})
    with on_disk(tmp_path, spec, 60) as arena:
        replay, (path,) = arena.replay(), segments(tmp_path)
        good, expected = path.read_bytes(), replay.get(np.arange(59))
        for offset in range(0, len(good), 53):
            overwrite(path, offset, bytes([good[offset] ^ 1 << offset % 8]))
            refused = 0
            for row in range(59):
                try:
                    assert (replay.get([row])["next_obs"] == expected["next_obs"][row]).all()
                except CorruptSegment as error:
                    refused += path.name in str(error)
            assert refused > 0
            overwrite(path, offset, good[offset : offset + 1])


def test_the_guard_gives_no_verdict_on_rows_that_it_cannot_read(tmp_path):
    with on_disk(tmp_path / "store", spec_of(), 600) as arena:
        write_settings(arena._ref.session().segment, shmbuf.Guard(dump_dir=tmp_path))
        storage, (path,) = storage_of(arena), segments(tmp_path / "store")
        path.rename(tmp_path / "aside")
        assert storage.native.scan_ahead(1 << 20) == storage.lane(0).scanned_end == 0
        with pytest.raises(CorruptSegment, match="is missing"):
            arena.replay().sample(10, n_step=2)
        (tmp_path / "aside").rename(path)
        assert storage.native.scan_ahead(1 << 20) == 600


def read_with_few_descriptors(name, store):
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with shmbuf.attach(name) as arena, ThreadPoolExecutor(4) as threads:
        for batch in threads.map(arena.replay().sample, [100] * 12):
            assert_true_rows(spec_of(3000), batch)
        assert 8 <= len(read_only_descriptors(store)) <= 16
    assert read_only_descriptors(store) == []


def have_no_descriptor(store):
    assert read_only_descriptors(store) == []


def test_descriptors_are_bounded_and_are_not_inherited(tmp_path):
    with small_segments(), on_disk(tmp_path, spec_of(3000), 3000) as arena:
        arena.replay().sample(2000)
        assert len(read_only_descriptors(tmp_path)) > 32
        run_to_end(have_no_descriptor, tmp_path)
        run_to_end(read_with_few_descriptors, arena.name, tmp_path, method="spawn")


def test_deleted_segments_keep_neither_space_nor_descriptors(tmp_path):
    with small_segments(), on_disk(tmp_path, spec_of(), 600) as arena:
        arena.replay().sample(500)
        old = segments(tmp_path)[:-1]
        with open(old[0], "rb") as kept:
            add_steps(arena, 700)
            leave_on_disk(arena)
            arena.checkpoint()
            eventually(lambda: not any(path.exists() for path in old))
            eventually(lambda: os.fstat(kept.fileno()).st_blocks == 0)
        arena.replay().sample(500)
        assert [p for p in read_only_descriptors(tmp_path) if Path(p.split()[0]) in old] == []


class SlowDisk(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int)
        for name in ("on", "error", "microseconds", "stalling", "reads", "says_end")
    ]


@contextlib.contextmanager
def slow_disk(**settings):
    disk = SlowDisk.in_dll(ctypes.CDLL(None), "slow_disk")
    disk.__init__(**{"on": 1, "error": 0, "microseconds": 100, "reads": 0, **settings})
    try:
        yield disk
    finally:
        disk.on = disk.stalling = 0


def reads_in_flight(arena):
    segment = arena._ref.session().segment
    peers = segment.array(segment.layout.regions["peers"], "uint64")
    return int(peers.reshape(-1, 32)[:, words.PEER_READS : words.PEER_READS + 2].sum())


def stall_and_lose_the_segment(store):
    """This thread runs meanwhile, so the reader holds no GIL."""
    with on_disk(store, WIDE, 1500) as arena, ThreadPoolExecutor(1) as thread:
        old = segments(store)
        with slow_disk(stalling=1) as disk:
            drawn = thread.submit(arena.replay().sample, 8, n_step=2)
            eventually(lambda: disk.reads)
            assert reads_in_flight(arena) == 0  # which is what the monitor waits for
            add_steps(arena, 1700)
            for _ in range(2):  # they pin what they hold
                arena.checkpoint()
            eventually(lambda: not any(path.exists() for path in old[:-1]))
        assert_true_rows(WIDE, drawn.result())
        assert drawn.result().ids.min() >= 1700


def take_a_miss_for_the_end(store):
    with on_disk(store, spec_of(), 600) as arena, slow_disk(says_end=1):
        assert_true_rows(spec_of(), arena.replay().sample(5))


def stall_while_the_flags_change(store):
    """Each row had a final when it was located, and its cell says that it has none by the copy."""
    ending, endless = (Stream("once", width=8192, episode=steps) for steps in (1, 10**9))
    with (
        vise(stepped=True) as limit,
        mock.patch.object(disk_budget, "_MOST_UNWRITTEN_BYTES", 256 << 10),
        shmbuf.allocate(
            None, {"replay": ending.spec(600)}, store=store, cushion=0, backing="shm"
        ) as arena,
        ThreadPoolExecutor(1) as thread,
    ):
        replay, descriptor = arena.replay(), arena._ref.session().segment.descriptor
        ending.add(replay, 0, 600)
        wait_until_written(replay)
        limit.set(0)
        look(arena)
        with slow_disk(stalling=1) as disk:
            got = thread.submit(replay.get, np.arange(10, 200, 20))
            eventually(lambda: disk.reads)
            endless.add(replay, 0, 250)
            before = os.fstat(descriptor).st_blocks
        assert len(got.result().ids) == 0
        assert os.fstat(descriptor).st_blocks == before  # on a full mount, a touch is SIGBUS


def run_out_of_time(store):
    with on_disk(store, WIDE, 1500) as arena:
        replay = arena.replay()
        with slow_disk(microseconds=50_000) as disk:
            with pytest.raises(shmbuf.Timeout, match="disk"):
                replay.sample(1000, timeout=0.1)
            assert disk.reads < 100
        with slow_disk():
            assert_true_rows(WIDE, replay.sample(3, timeout=600))


def outlast_a_timeout_that_is_for_waiting(store):
    """Adapters pass a timeout of 0, so as not to wait for rows."""
    with on_disk(store, WIDE, 1500) as arena, slow_disk(microseconds=50_000):
        assert_true_rows(WIDE, finish_draw(lambda wait: arena.replay().sample(40, timeout=wait)))


def interrupt(store):
    def press_ctrl_c():
        eventually(lambda: disk.reads)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with on_disk(store, WIDE, 1500) as arena:
        replay = arena.replay()
        for read in (lambda: replay.sample(5000), lambda: replay.get(np.arange(5000) * 7 % 1500)):
            with slow_disk(microseconds=50_000) as disk, pytest.raises(KeyboardInterrupt):
                threading.Thread(target=press_ctrl_c).start()
                read()
            assert disk.reads < 2500
        assert_true_rows(WIDE, replay.sample(100))


def fail(store):
    with on_disk(store, spec_of(), 600) as arena:
        with (
            slow_disk(error=errno.EIO),
            pytest.raises(CorruptSegment, match=r"\.rows.*Input/output"),
        ):
            arena.replay().sample(5)
        assert_true_rows(spec_of(), arena.replay().sample(5))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("slow-disk") / "slow_disk.so"
    source = Path(__file__).with_name("slow_disk.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-ldl", "-o", built], check=True)
    return built


@pytest.mark.parametrize(
    "scene",
    [
        stall_and_lose_the_segment,
        take_a_miss_for_the_end,
        *(
            pytest.param(s, marks=pytest.mark.exhaustive)
            for s in (
                stall_while_the_flags_change,
                run_out_of_time,
                outlast_a_timeout_that_is_for_waiting,
                interrupt,
                fail,
            )
        ),
    ],
)
def test_on_a_slow_disk(scene, library, tmp_path):
    run_with_shim(library, scene, tmp_path)


def private_peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def read_within_the_plan(name):
    with shmbuf.attach(name) as arena:
        replay, planned = arena.replay(), reading_bytes(arena.specs["replay"], 2)
        replay.sample(1, fields=["reward"])
        before = private_peak()
        replay.sample(1000, n_step=2, fields=["reward"])
        assert private_peak() - before < planned + (1 << 20) < 8 << 20


@pytest.mark.parametrize(
    ("spec", "steps"),
    [(WIDE, 1500), (spec_of(600, 1 << 14, compress=True, envs_per_writer=200), 3)],
    ids=["rows", "keys"],
)
def test_scratch_memory_does_not_grow_with_the_batch(spec, steps, tmp_path):
    with on_disk(tmp_path, spec, steps) as arena:
        run_to_end(read_within_the_plan, arena.name)
