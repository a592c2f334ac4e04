"""What an adapter for another library needs beyond the names in `shmbuf`.

`shmbuf.integrations` and `shmbuf.compat` use nothing else, so yours can do all that they do.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from shmbuf import _native
from shmbuf.arena import Arena
from shmbuf.budget.limit import Limit
from shmbuf.budget.machine import Machine
from shmbuf.budget.sizes import parse_size
from shmbuf.budget.stated import pretended_limits
from shmbuf.buffers.batches import Batches
from shmbuf.buffers.replay import Replay
from shmbuf.buffers.replay_end import ReplayEnd
from shmbuf.buffers.ring import Ring, RingEnd, Slot
from shmbuf.buffers.values import as_array, converted, matched
from shmbuf.buffers.weights import Weights
from shmbuf.guard.dump_file import STATE_FIELD, Evidence, write_dump
from shmbuf.segment.deadline import Deadline
from shmbuf.snapshot.replacing import replacing as atomic_write
from shmbuf.spec.arguments import real_number, whole_number
from shmbuf.spec.codec import decode_specs, encode_specs
from shmbuf.spec.fields import Fields, leaves, nest
from shmbuf.text import format_bytes

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = [
    "Deadline",
    "Run",
    "add_rows",
    "as_array",
    "as_fields",
    "atomic_write",
    "current_limits",
    "decode_specs",
    "encode_specs",
    "format_bytes",
    "leaves",
    "local_state",
    "nest",
    "origin",
    "parse_size",
    "read_runs",
    "real_number",
    "slot_bytes",
    "whole_number",
    "write_nan_dump",
]

_RUN_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class Run:
    """Consecutive whole steps of one lane, with no break in time between them.

    ``rows`` are as `Replay.add` takes them, so a stacked field has one frame. A row that cannot be
    read keeps its place, is zero, and is false in ``valid``. ``after_break`` says that
    `Replay.break_episodes` was called before the first step.
    """

    lane: int
    after_break: bool
    rows: dict[str, Any]
    valid: NDArray[np.bool_]
    ids: NDArray[np.int64]


def read_runs(replay: Replay) -> Iterator[Run]:
    """Reads the rows now held, lane by lane in time order, about 2 MiB or one step at a time.

    Writers may go on. Adding the runs to an empty buffer of the same spec rebuilds this one.
    """
    end = replay._end()
    spec, envs = end.spec, end.spec.envs_per_writer
    step_bytes = envs * sum(column.sampled.nbytes for column in end.form.columns)
    most = max(1, _RUN_BYTES // max(step_bytes, 8 * envs)) * envs
    for lane in range(spec.writers):
        oldest, stop = end.lane(lane)[:2]
        for start in range(oldest, stop, most):
            positions = np.arange(start, min(start + most, stop))
            breaks = _breaks(end, lane, positions)  # before the rows, whose copy validates them
            for first, last in pairwise(sorted({0, *breaks, len(positions)})):
                ids = positions[first:last] * spec.writers + lane
                rows, valid = _rows_in_place(replay, ids)
                yield Run(lane=lane, after_break=first in breaks, rows=rows, valid=valid, ids=ids)


def _breaks(end: ReplayEnd, lane: int, positions: NDArray[np.int64]) -> set[int]:
    """Where in ``positions`` all envs are cut off from the last step, and no end flag says so."""
    flags, envs = end.lane_array("flags")[lane], end.spec.envs_per_writer
    cut = (flags[positions % end.lane_rows] & _native.ROW_CUT != 0).reshape(-1, envs)
    before = flags[(positions - envs) % end.lane_rows].reshape(-1, envs)
    going_on = before & (_native.ROW_ENDS | _native.ROW_INVALID) == 0
    return set((np.flatnonzero(cut.all(1) & going_on.any(1)) * envs).tolist())


def _rows_in_place(
    replay: Replay, ids: NDArray[np.int64]
) -> tuple[dict[str, Any], NDArray[np.bool_]]:
    found = replay.get(ids)
    valid, rows = np.isin(ids, found.ids), []
    for column, (path, array) in zip(replay._end().form.columns, leaves(found), strict=True):
        whole = np.zeros((len(ids), *column.field.shape), array.dtype)
        whole[valid] = array[:, -1] if column.stack else array
        rows.append((path, whole))
    return nest(rows), valid


def add_rows(replay: Replay, rows: Mapping[str, Any], **options: Any) -> NDArray[np.int64]:
    """Calls `Replay.add`, and returns the new rows' ids. One thread may add at a time."""
    replay.add(rows, **options)
    end = replay._end()
    lane = end.writer(replay._wanted_lane).lane
    stop, count = end.lane(lane).end, len(next(leaves(rows))[1])
    return np.arange(stop - count, stop, dtype=np.int64) * end.spec.writers + lane


def as_fields(fields: Fields, values: object, leading: tuple[int, ...] = ()) -> dict[str, Any]:
    """Checks and casts nested values as `Replay.add` does, with the ``leading`` axes in front."""
    given = matched(fields, values)
    return nest((path, converted(path, field, value, leading)) for path, field, value in given)


def origin(source: Replay | Batches | Ring | Weights | Slot) -> tuple[Arena, str]:
    """The arena that a handle or a slot belongs to, and its buffer's key there."""
    if isinstance(source, Slot):
        len(source)  # raises once the lease has ended
    handle = source._handle if isinstance(source, Slot) else source
    return Arena(handle._link), handle._key


def slot_bytes(slot: Slot) -> NDArray[np.uint8]:
    """The block of memory that all of a leased slot's fields are views of."""
    first = next(array for _, array in leaves(slot) if array.size)  # raises after the lease
    end: RingEnd = slot._handle._end()
    index = (first.ctypes.data - end.memory.ctypes.data) // end.memory.shape[1]
    return np.asarray(end.memory[index])


class _Closable(Protocol):
    def close(self, forked: bool) -> None: ...


_State = TypeVar("_State", bound=_Closable)


def local_state(
    source: Replay | Batches | Ring | Weights | Slot, factory: Callable[[], _State]
) -> _State:
    """This process's one ``factory()`` for that buffer, made at the first call.

    Its ``close(forked)`` is called before the arena is unmapped. ``forked`` is true in a child that
    has only inherited it.
    """
    arena, key = origin(source)
    return arena._link.member().part((factory, key), factory)


def current_limits(
    directory: str | os.PathLike[str] | None = None, *, only_pretended: bool = False
) -> tuple[Limit, ...]:
    """Every limit on an arena in ``directory``, read afresh.

    ``only_pretended`` reads no file, and gives those of `shmbuf.testing.pretend_limits`.
    """
    return tuple(pretended_limits() if only_pretended else Machine(directory).limits())


def write_nan_dump(
    states: NDArray[Any] | None,
    latest: Mapping[str, NDArray[Any]],
    *,
    step: int,
    num_envs: int,
    bad_envs: Sequence[int],
    dumped_envs: Sequence[int],
    history: int,
    playback: bool,
    directory: str | os.PathLike[str] | None = None,
    model_file: str | os.PathLike[str] | None = None,
) -> str:
    """Writes a dump in the guard's format, for data that is in no arena, and returns its path.

    ``states`` are shaped (time, dumped envs, ...), and each of ``latest`` (dumped envs, ...).
    """
    evidence = Evidence(
        step=step,
        total_envs=num_envs,
        bad_envs=bad_envs,
        dumped_envs=dumped_envs,
        timed={} if states is None else {STATE_FIELD: states},
        untimed=latest,
        meta={"supports_state_playback": playback},
    )
    return str(write_dump(evidence, directory=directory, history=history, model_file=model_file))
