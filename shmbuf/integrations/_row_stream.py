"""A replay buffer's rows as a stream of bytes, for checkpoints that another library lays out.

A snapshot is a file of its own and makes a new arena. This goes inside a pickle or a state dict, a
few megabytes at a time, and is added back to a buffer that already exists.

Each record is its length, its CRC-32 and a body. The first body is the version and the spec, each
later one a run of whole steps from one lane, and the last one is empty.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.buffers.replay import Replay
from shmbuf.buffers.replay_end import ReplayEnd
from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.spec.codec import decode_specs, encode_specs
from shmbuf.spec.fields import leaves, nest, storage_dtype
from shmbuf.spec.specs import ReplaySpec, field_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

_VERSION_1 = b"shmbuf rows 1\n"
_FRAME = struct.Struct("<QI")
_RUN = struct.Struct("<IQ?")  # lane, rows, whether a break in time comes before them
_RUN_BYTES = 2 << 20


class Run(NamedTuple):
    lane: int
    after_break: bool
    rows: dict[str, Any]
    valid: NDArray[np.bool_]


def _framed(body: bytes) -> bytes:
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def records(replay: Replay) -> Iterator[bytes]:
    """Writers may go on. Rows that cannot be sampled keep their places, as invalid ones."""
    end = replay._end()
    spec, envs = end.spec, end.spec.envs_per_writer
    yield _framed(_VERSION_1 + encode_specs({"replay": spec}))
    most = max(1, _RUN_BYTES // (field_bytes(spec.fields) * envs)) * envs
    for lane in range(spec.writers):
        oldest, stop = end.lane(lane)[:2]
        for start in range(oldest, stop, most):
            positions = np.arange(start, min(start + most, stop))
            breaks = _breaks(end, lane, positions)  # before the rows, whose copy vouches for them
            for first, last in itertools.pairwise(sorted({0, *breaks, len(positions)})):
                head = _RUN.pack(lane, last - first, first in breaks)
                yield _framed(
                    head + _row_bytes(replay, positions[first:last] * spec.writers + lane)
                )
    yield _framed(b"")


def _breaks(end: ReplayEnd, lane: int, positions: NDArray[np.int64]) -> set[int]:
    """Where in ``positions`` a step is cut off from the last, with no end flag to say so."""
    flags, envs = end.lane_array("flags")[lane], end.spec.envs_per_writer
    cut = flags[positions % end.lane_rows] & _native.ROW_CUT != 0
    before = flags[(positions - envs) % end.lane_rows]
    unexplained = cut & (before & (_native.ROW_ENDS | _native.ROW_INVALID) == 0)
    return set((np.flatnonzero(unexplained) // envs * envs).tolist())


def _row_bytes(replay: Replay, ids: NDArray[np.int64]) -> bytes:
    found = replay.get(ids)
    valid = np.isin(ids, found.ids)
    columns = [valid]
    for _, array in leaves(found):
        columns.append(np.zeros((len(ids), *array.shape[1:]), array.dtype))
        columns[-1][valid] = array
    return b"".join(column.tobytes() for column in columns)


class RunReader:
    """Takes the stream in pieces of any size, and hands each checked run to ``take``."""

    def __init__(self, spec: ReplaySpec, take: Callable[[Run], None]) -> None:
        self._spec, self._take = spec, take
        self._pending = bytearray()
        self._begun = self._ended = False

    def feed(self, piece: bytes) -> None:
        pending = self._pending
        pending += piece
        while len(pending) >= _FRAME.size:
            length, checksum = _FRAME.unpack_from(pending)
            if len(pending) < _FRAME.size + length:
                return
            body = pending[_FRAME.size : _FRAME.size + length]
            del pending[: _FRAME.size + length]
            if zlib.crc32(body) != checksum or self._ended:
                raise CorruptSegment("the saved rows are damaged; use an earlier checkpoint")
            if not self._begun:
                self._check_spec(bytes(body))
            elif body:
                self._take(self._run(body))
            self._begun, self._ended = True, not body

    def finish(self) -> None:
        if self._pending or not self._ended:
            raise CorruptSegment("the saved rows are cut short; use an earlier checkpoint")

    def _check_spec(self, body: bytes) -> None:
        if not body.startswith(_VERSION_1):
            raise CorruptSegment("these rows were not saved by this version of shmbuf; upgrade it")
        saved = decode_specs(body.removeprefix(_VERSION_1))["replay"]
        assert isinstance(saved, ReplaySpec)

        def form(spec: ReplaySpec) -> dict[str, object]:
            fields = {path: (field.dtype, field.shape) for path, field in leaves(spec.fields)}
            return {"fields": fields, "writers": spec.writers, "envs": spec.envs_per_writer}

        if form(saved) != form(self._spec):
            raise SchemaError(
                f"the rows were saved from a buffer with {form(saved)}, and this one has "
                f"{form(self._spec)}; make it from the same fields, writers and envs_per_writer"
            )
        self._fields = list(leaves(saved.fields))

    def _run(self, body: bytearray) -> Run:
        lane, count, after_break = _RUN.unpack_from(body)
        valid = np.frombuffer(body, bool, count, _RUN.size)
        offset, rows = _RUN.size + count, []
        for path, field in self._fields:
            raw = body[offset : (offset := offset + count * field.nbytes)]
            rows.append((path, np.frombuffer(raw, storage_dtype(field)).reshape(-1, *field.shape)))
        return Run(lane, after_break, nest(rows), valid)


def add_run(replay: Replay, run: Run) -> None:
    if run.after_break:
        replay.break_episodes()
    replay.add(run.rows, valid=run.valid)
