"""A replay buffer's rows as a stream of bytes, for checkpoints that another library lays out.

A snapshot is a file of its own and makes a new arena. This goes inside a pickle or a state dict, a
few megabytes at a time, and is added back to a buffer that already exists.

Each record is its length, its CRC-32 and a body. The first body is the version and the spec, each
later one a run of whole steps from one lane, and the last one is empty. Version 2 is for a buffer
with priorities, which follow each run's rows. Its first body also has the highest priority so
far, before the spec.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import CorruptSegment, Replay, ReplaySpec, SchemaError
from shmbuf.adapter import Run, decode_specs, encode_specs, leaves, nest
from shmbuf.integrations._internals import storage_dtype

if TYPE_CHECKING:
    from numpy.typing import NDArray

_VERSION_1 = b"shmbuf rows 1\n"
_VERSION_2 = b"shmbuf rows 2\n"
_PRIORITY = np.dtype("<f4")
_HIGHEST = struct.Struct("<f")  # the highest priority so far, or -1
_FRAME = struct.Struct("<QI")
_RUN = struct.Struct("<IQ?")  # lane, rows, whether a break in time comes before them
_SPARE_BYTES = 32 << 20  # a record is a spec, a few megabytes of rows, or one step


class SavedRun(NamedTuple):
    """A `shmbuf.adapter.Run` as it is stored, which is without its ids."""

    lane: int
    after_break: bool
    rows: dict[str, Any]
    valid: NDArray[np.bool_]
    priorities: NDArray[np.float32] | None = None


def _framed(body: bytes) -> bytes:
    return _FRAME.pack(len(body), zlib.crc32(body)) + body


def records(
    spec: ReplaySpec, runs: Iterable[Run], highest_priority: float | None = None
) -> Iterator[bytes]:
    highest = _HIGHEST.pack(-1 if highest_priority is None else highest_priority)
    start = _VERSION_2 + highest if spec.priority else _VERSION_1
    yield _framed(start + encode_specs({"replay": spec}))
    for run in runs:
        head = _RUN.pack(run.lane, len(run.valid), run.after_break)
        columns = [run.valid, *(array for _, array in leaves(run.rows))]
        if spec.priority:
            columns.append(np.asarray(run.priorities, _PRIORITY))
        yield _framed(b"".join([head, *(column.tobytes() for column in columns)]))
    yield _framed(b"")


class RunReader:
    """Takes the stream in pieces of any size, and hands each checked run to ``take``."""

    def __init__(self, spec: ReplaySpec, take: Callable[[SavedRun], None]) -> None:
        self._spec, self._take = spec, take
        self.highest_priority: float | None = None
        self._pending = bytearray()
        self._begun = self._ended = False
        step_bytes = spec.envs_per_writer * sum(f.nbytes + 1 for _, f in leaves(spec.fields))
        self._longest = _SPARE_BYTES + step_bytes

    def feed(self, piece: bytes) -> None:
        pending = self._pending
        pending += piece
        while len(pending) >= _FRAME.size:
            length, checksum = _FRAME.unpack_from(pending)
            if length > self._longest:  # or all the rest would pile up in memory
                raise CorruptSegment("the saved rows are damaged; use an earlier checkpoint")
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
        version, description = body[: len(_VERSION_1)], body[len(_VERSION_1) :]
        if version not in (_VERSION_1, _VERSION_2):
            raise CorruptSegment("these rows were not saved by this version of shmbuf; upgrade it")
        if version == _VERSION_2:
            (highest,) = _HIGHEST.unpack_from(description)
            self.highest_priority = highest if highest >= 0 else None
            description = description[_HIGHEST.size :]
        saved = decode_specs(description)["replay"]
        assert isinstance(saved, ReplaySpec)

        def form(spec: ReplaySpec) -> dict[str, object]:
            fields = {path: (field.dtype, field.shape) for path, field in leaves(spec.fields)}
            return {"fields": fields, "writers": spec.writers, "envs": spec.envs_per_writer}

        if saved.pooled and not self._spec.pooled:
            raise SchemaError(
                "the rows were saved from a pool, where a lane may hold more than a private share; "
                "give this buffer's ReplaySpec pooled=True"
            )
        wanted = form(self._spec)
        if self._spec.pooled:  # where a lane that stays empty takes no room
            wanted["writers"] = min(self._spec.writers, saved.writers)
        if form(saved) != wanted:
            raise SchemaError(
                f"the rows were saved from a buffer with {form(saved)}, and this one has "
                f"{form(self._spec)}; make it from the same fields, writers and envs_per_writer"
            )
        self._fields = list(leaves(saved.fields))
        self._takes_priorities = version == _VERSION_2 and self._spec.priority is not None

    def _run(self, body: bytearray) -> SavedRun:
        lane, count, after_break = _RUN.unpack_from(body)
        valid = np.frombuffer(body, bool, count, _RUN.size)
        offset, rows = _RUN.size + count, []
        for path, field in self._fields:
            raw = body[offset : (offset := offset + count * field.nbytes)]
            rows.append(
                (path, np.frombuffer(raw, storage_dtype(field)).reshape(count, *field.shape))
            )
        priorities = None
        if self._takes_priorities:
            priorities = np.frombuffer(body[offset:], _PRIORITY, count)
        return SavedRun(lane, after_break, nest(rows), valid, priorities)


def add_run(replay: Replay, run: SavedRun) -> None:
    if run.after_break:
        replay.break_episodes()
    replay.add(run.rows, valid=run.valid, priority=run.priorities)
