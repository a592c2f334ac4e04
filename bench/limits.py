"""The limit of a case: a loop of ``limits.c`` that moves the same bytes, and does nothing else."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import shmbuf
from bench.run import allocate
from bench.timing import SelfTimed

_STREAMED_FROM = 128 << 10
_seeds = itertools.count()
_best_ways = {}  # of gathering, by the sizes


class _Job(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in (
            *("store", "block", "rows", "row_bytes", "count", "cursor", "streamed"),
            *("piece_count", "pieces", "ahead", "threads"),
        )
    ]


@functools.cache
def library(source="limits.c"):
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-O2",
            "-march=native",
            "-shared",
            "-fPIC",
            "-pthread",
            "-o",
            f"{folder}/limits.so",
        ]
        path = Path(__file__).with_name(source)
        subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags, path], check=True)
        return ctypes.CDLL(f"{folder}/limits.so")


@contextlib.contextmanager
def memory(size):
    """Bytes on the same kind of pages that shmbuf gets."""
    specs = {"ring": shmbuf.RingSpec({"bytes": shmbuf.Field(size, "uint8")}, slots=1)}
    with allocate(specs) as arena, arena.ring().write(clear=False) as slot:
        yield slot["bytes"]


class _Loop(SelfTimed):
    def __init__(self, function, store, block, **job):
        self._function, self._store, self._block = function, store, block
        shared = {"store": store.ctypes.data, "rows": len(store), "row_bytes": store.strides[0]}
        self._job = _Job(block=block.ctypes.data, **shared | job)

    def times(self, count):
        seconds = np.empty(count)
        arguments = ctypes.c_uint64(count), ctypes.c_void_p(seconds.ctypes.data)
        self._function(ctypes.byref(self._job), *arguments)
        return seconds, self._block

    def best_of(self, ways, calls):
        """Finds the fastest of the ways, since which that is depends on the processor."""
        trials = [[] for _ in ways]
        for _ in range(2):
            for way, seconds in zip(ways, trials, strict=True):
                self._set(way)
                seconds.extend(self.times(calls)[0])
        return ways[np.argmin([np.percentile(seconds, 25) for seconds in trials])]

    def _set(self, way):
        for name, value in way.items():
            setattr(self._job, name, value)


class Append(_Loop):
    """Copies ``rows``, which are packed already, into one stretch of ``store`` after another."""

    def __init__(self, store, rows):
        assert len(store) % len(rows) == 0
        super().__init__(library().append, store, rows, count=len(rows))
        if rows.nbytes >= _STREAMED_FROM:
            # With rows that are there already, so that the trials add none of the new ones.
            scratch = _Loop(library().append, store, store[: len(rows)].copy(), count=len(rows))
            self._set(scratch.best_of([{"streamed": 0}, {"streamed": 1}], 8))


class Gather(_Loop):
    """Copies ``count`` random rows of ``store`` side by side, and returns them.

    ``pieces`` are the (offset, size) in bytes to take in place of the row. They may reach into the
    rows after it.
    """

    def __init__(self, store, count, pieces=None, threads=1):
        row_bytes = store.strides[0]
        self._pieces = np.array(pieces or [(0, row_bytes)], np.uint64)
        each, reach = int(self._pieces[:, 1].sum()), int(self._pieces.sum(axis=1).max())
        block = np.zeros((count, each), np.uint8).view(store.dtype)
        super().__init__(
            library().gather,
            store,
            block,
            rows=len(store) - (reach - 1) // row_bytes,
            count=count,
            cursor=next(_seeds),
            piece_count=len(self._pieces),
            pieces=self._pieces.ctypes.data,
            threads=threads,
        )
        large = block.nbytes >= _STREAMED_FROM and self._pieces[:, 1].min() >= 128
        aheads = (1, 3, 8) if each > 1024 else (8, 32, 256)
        ways = [{"ahead": n, "streamed": s} for n in aheads for s in range(1 + large)]
        if (sizes := (store.shape, block.shape, threads)) not in _best_ways:
            _best_ways[sizes] = self.best_of(ways, max(1, min(50, (32 << 20) // block.nbytes)))
        self._set(_best_ways[sizes])


class FutexPair:
    """Two words that processes forked from now on hand numbers through, in loops of C."""

    def __init__(self):
        self._library = library()
        self._memory = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), np.uint8)

    def _stamps(self, function, count, *more):
        stamps = np.empty(count, np.int64)
        out, back = (ctypes.c_void_p(self._memory[at:].ctypes.data) for at in (0, 128))
        numbers = map(ctypes.c_int64, (count, *more))
        function(out, back, *numbers, ctypes.c_void_p(stamps.ctypes.data))
        return stamps

    def asker(self):
        yield lambda count, pause: self._stamps(self._library.ask, count, round(pause * 1e9))

    def echoer(self):
        yield lambda count: self._stamps(self._library.echo, count)
