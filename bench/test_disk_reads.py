"""Sampling rows that are on disk and not in the page cache. The files go where TMPDIR says."""

import contextlib
import ctypes
import mmap
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from zlib_ng import zlib_ng

import shmbuf
from bench import frames, limits
from bench.frames import STACK
from bench.lines import Line
from bench.replays import one_thread_torch
from bench.run import LIMIT, OURS, allocate, needs
from bench.test_compression import film_specs
from bench.timing import Turn

pytestmark = needs(shmbuf.allocate, "store")

BATCH, STACKS, N_STEP = 256, 32, 3
POOL_BYTES = 8 << 20
libc = ctypes.CDLL(None)
random = np.random.default_rng(0)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def file_bytes(run):
    return run.scaled(2 << 30 if run.full else 128 << 20, least=POOL_BYTES)


def for_each_file(folder, act):
    for path in filter(Path.is_file, folder.rglob("*")):
        # A store deletes files in the background.
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            act(file.fileno())


def drop_from_page_cache(folder):
    for_each_file(folder, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))


def unmap_pages(array):
    """The page cache keeps whatever is mapped."""
    start, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)
    assert libc.madvise(start, size, mmap.MADV_DONTNEED) == 0


def cold_turn(folder, call, check, count=1, mapped=()):
    def play():
        seconds = []
        for _ in range(count):
            for array in mapped:
                unmap_pages(array)
            drop_from_page_cache(folder)
            started = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - started)
            check(result)
        return np.array(seconds)

    for_each_file(folder, os.fsync)  # or its pages could not be dropped
    return Turn(play)


@contextlib.contextmanager
def on_disk(folder, specs, rows, laps):
    """A buffer that has been filled and resumed, which leaves all of its rows on disk."""
    with allocate(specs, store=folder) as arena:
        for _ in range(laps):
            arena.replay().add(rows)
    with allocate(specs, store=folder, resume="latest") as arena:
        yield arena.replay()


def flat_file(folder, pool, laps):
    folder.mkdir()
    with open(folder / "rows", "wb") as file:
        for _ in range(laps):
            file.write(pool)
    return np.memmap(folder / "rows", np.uint8, "r").reshape(laps * len(pool), -1)


@contextlib.contextmanager
def bare_loop(rows, count, steps=1, kept_steps=1):
    """Yields a call that reads random windows of the rows' file, and gives their first rows."""
    read, size = limits.library("disk_limit.c").read_windows, rows.shape[1]
    read.restype = ctypes.c_int64
    scratch = np.ones(steps * size, np.uint8)
    out = np.ones((count, 1 + (steps > 1), kept_steps, size), np.uint8)
    sizes = [ctypes.c_size_t(n) for n in (count, steps * size, kept_steps * size)]
    places = [ctypes.c_void_p(array.ctypes.data) for array in (scratch, out)]
    places.append(ctypes.CDLL(zlib_ng.__file__).zng_crc32_z)

    def call():
        starts = random.integers(len(rows) - steps, size=count)
        offsets = starts * size
        at = ctypes.c_void_p(offsets.ctypes.data)
        assert read(file.fileno(), at, *sizes, ctypes.c_bool(steps > 1), *places) >= 0
        return starts, out[:, 0, 0]

    with open(rows.filename, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield call


class LazyMemmap:
    name, module, quick = "TorchRL LazyMemmapStorage", "torchrl", False

    def __init__(self, folder, pool, laps):
        from tensordict import TensorDict
        from torchrl.data import LazyMemmapStorage, ReplayBuffer

        storage = LazyMemmapStorage(laps * len(pool), scratch_dir=folder)
        self.buffer = ReplayBuffer(storage=storage)
        for _ in range(laps):
            self.buffer.extend(TensorDict({"row": one_thread_torch().tensor(pool)}, [len(pool)]))
        self.mapped = [storage._storage["row"].numpy()]

    def __call__(self):
        batch, info = self.buffer.sample(BATCH, return_info=True)
        return info["index"].numpy(), batch["row"].numpy()


def checker(pool):
    def check(result):
        numbers, rows = result
        assert np.array_equal(rows, pool[numbers % len(pool)].reshape(len(rows), -1))

    return check


@pytest.mark.parametrize("size", [172, 28_000, 98_000])
def test_rows_from_disk(run, race, folder, size):
    pool = random.integers(0, 256, (POOL_BYTES // size, size), np.uint8)
    laps, check = file_bytes(run) // POOL_BYTES, checker(pool)
    specs = {"replay": shmbuf.ReplaySpec({"row": shmbuf.Field(size, "uint8")}, laps * len(pool))}
    rows = flat_file(folder / "flat", pool, laps)

    def ours():
        batch = replay.sample(BATCH)
        return batch.ids, batch["row"]

    def memmap():
        numbers = random.integers(len(rows), size=BATCH)
        return numbers, rows[numbers]

    with (
        on_disk(folder / "store", specs, {"row": pool}, laps) as replay,
        bare_loop(rows, BATCH) as bare,
    ):
        turns = {
            OURS: cold_turn(folder / "store", ours, check, 3),
            LIMIT: cold_turn(folder / "flat", bare, check, 3, [rows]),
            "np.memmap": cold_turn(folder / "flat", memmap, check, 1, [rows]),
        }
        for peer in run.available([LazyMemmap]):
            lazy = peer(folder / "lazy", pool, laps)
            turns[peer.name] = cold_turn(folder / "lazy", lazy, check, 1, lazy.mapped)
        times = race.times(turns)
    case, size = f"Disk: sample {BATCH} rows of {size:,} B", f"{len(rows):,} rows"
    with_limit = {name: times[name] for name in (OURS, LIMIT)}
    race.record(
        Line.of(case, times, faster=1, size=size),
        Line.of(f"{case}, against the limit", with_limit, against=LIMIT, within=1.3, size=size),
    )


@pytest.mark.parametrize("compress", [False, True], ids=["raw", "compressed"])
def test_stacks_from_disk(run, race, folder, compress):
    """The bare loop reads raw frames in both cases."""
    film = frames.atari("Breakout", 4096 if run.full else 2048)  # which is remembered
    pool = film.rows["obs"]
    laps = max(1, file_bytes(run) // pool.nbytes)
    specs = film_specs(film, laps * len(film), compress)
    rows = flat_file(folder / "flat", pool, laps)

    def check(batch):
        assert np.array_equal(batch["obs"], film.windows(batch["action"])[:, :-1])

    with (
        on_disk(folder / "store", specs, film.rows, laps) as replay,
        bare_loop(rows, STACKS, STACK + N_STEP, STACK) as bare,
    ):
        times = race.times(
            {
                OURS: cold_turn(
                    folder / "store", lambda: replay.sample(STACKS, n_step=N_STEP), check, 8
                ),
                LIMIT: cold_turn(folder / "flat", bare, checker(pool), 8),
            }
        )
    kind = "compressed" if compress else "raw"
    case = f"Disk: sample {STACKS} Atari stacks with {N_STEP}-step returns, {kind}"
    race.record(Line.of(case, times, against=LIMIT, within=1.5, size=f"{len(rows):,} rows"))
