"""What an adapter for another library needs beyond the names in `shmbuf`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, BinaryIO, Protocol, TypeVar

import numpy as np

from shmbuf.arena.handle import Arena
from shmbuf.budget.limits.declared import pretended_limits
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.machine import Machine
from shmbuf.buffers.batches.handle import Batches
from shmbuf.buffers.replay.handle import Replay
from shmbuf.buffers.replay.row_range import RowRange, ranges_by_age
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.ring.handle import Ring
from shmbuf.buffers.ring.slot import Slot
from shmbuf.buffers.values import as_array, converted, matched
from shmbuf.buffers.weights.handle import Weights
from shmbuf.format import words
from shmbuf.format.description import decode_specs, encode_specs
from shmbuf.format.dump import STATE_FIELD, Evidence, write_dump
from shmbuf.peers.job_limits import room_for_dirty_cache, room_for_dump, room_for_snapshot
from shmbuf.spec.fields import Fields, leaves, nest
from shmbuf.support.arguments import real_number, whole_number
from shmbuf.support.atomic_write import atomic_write as _atomic_write
from shmbuf.support.deadline import Deadline
from shmbuf.support.sizes import parse_size
from shmbuf.support.text import format_bytes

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
    `Replay.break_episodes` was called before the first step. ``priorities`` are those that the
    rows are sampled by now, as `Replay.add` takes them, or None in a buffer that has none.
    """

    lane: int
    after_break: bool
    rows: dict[str, Any]
    valid: NDArray[np.bool_]
    ids: NDArray[np.int64]
    priorities: NDArray[np.float32] | None = None


def read_runs(replay: Replay) -> Iterator[Run]:
    """Reads the rows now held, each lane's in time order, about 2 MiB or one step at a time.

    The runs come in the order in which they age out, or with ``pooled=False`` lane by lane.
    Writers may go on. Adding the runs to an empty buffer of the same spec rebuilds this one.
    """
    storage = replay._state().storage
    envs = storage.envs
    step_bytes = envs * sum(column.sampled.nbytes for column in storage.form.columns)
    most = max(1, _RUN_BYTES // max(step_bytes, 8 * envs)) * envs
    for whole in ranges_by_age(storage, most):
        lane, start, end = whole.lane, whole.start, whole.stop
        # Before the rows, whose copy validates the flags.
        breaks = {start + place for place in _breaks(storage, lane, start, end)}
        for first, last in pairwise(sorted({start, *breaks, end})):
            run = RowRange(storage, lane, first, last)
            priorities = run.priorities() if storage.spec.priority else None
            rows, valid = _rows_in_place(storage, run)
            yield Run(
                lane=lane,
                after_break=first in breaks,
                rows=rows,
                valid=valid,
                ids=run.ids(),
                priorities=priorities,
            )


def _breaks(storage: ReplayStorage, lane: int, start: int, stop: int) -> list[int]:
    """Where, from ``start``, all envs are cut off from the last step, and no end flag says so."""
    envs = storage.envs
    flags = RowRange(storage, lane, max(0, start - envs), stop).flags().reshape(-1, envs)
    ended = flags[:-1] & (words.ROW_ENDS | words.ROW_BREAKS) == words.ROW_ENDS
    going_on = ~ended & (flags[:-1] & words.ROW_INVALID == 0)
    if any(column.compared for column in storage.form.columns):
        going_on &= flags[1:] & words.ROW_JUMPS == 0  # adding the rows finds those again
    steps = np.flatnonzero((flags[1:] & words.ROW_CUT != 0).all(1) & going_on.any(1))
    return [(int(step) + (start == 0)) * envs for step in steps]


def _rows_in_place(
    storage: ReplayStorage, run: RowRange
) -> tuple[dict[str, Any], NDArray[np.bool_]]:
    found, valid, rows = run.sampled(), np.zeros(len(run), bool), []
    valid[run.places(found.ids)] = True
    for column, (path, array) in zip(storage.form.columns, leaves(found), strict=True):
        whole = np.zeros((len(run), *column.field.shape), array.dtype)
        whole[valid] = array[:, -1] if column.stack else array
        rows.append((path, whole))
    return nest(rows), valid


def add_rows(replay: Replay, rows: Mapping[str, Any], **options: Any) -> NDArray[np.int64]:
    """Calls `Replay.add`, and returns the new rows' ids. One thread may add at a time."""
    replay.add(rows, **options)
    return replay.last_ids


def as_fields(
    fields: Fields, values: object, leading: tuple[int, ...] = (), *, replay: Replay | None = None
) -> dict[str, Any]:
    """Checks and casts nested values as `Replay.add` does.

    Args:
        fields: The fields that the values are for.
        values: A value for each field, nested as they are.
        leading: The axes that each value has in front of its field's shape.
        replay: The buffer that the values will be added to. If it has a guard, a value that
            overflows becomes Inf, for the guard to report.

    Returns:
        An array of each field's dtype, nested as declared.

    Raises:
        SchemaError: A name or a shape is wrong, or a value does not fit its field's dtype.
    """
    guarded = replay is not None and replay._state().guarded
    given = matched(fields, values)
    return nest((path, converted(path, f, value, leading, guarded)) for path, f, value in given)


def origin(source: Replay | Batches | Ring | Weights | Slot) -> tuple[Arena, str]:
    """The arena that a handle or a slot belongs to, and its buffer's key there."""
    if isinstance(source, Slot):
        len(source)  # raises once the lease has ended
    handle = source._handle if isinstance(source, Slot) else source
    return Arena(handle._ref), handle._key


def slot_bytes(slot: Slot) -> NDArray[np.uint8]:
    """The block of memory that all of a leased slot's fields are views of.

    Args:
        slot: A slot inside its ``with`` block.

    Returns:
        The bytes. They outlive the block as the slot's fields do.

    Raises:
        Closed: The block has ended.
    """
    return slot._view_bytes()  # which zeroes what a writer has not touched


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
    return arena._ref.session().part((factory, key), factory)


def current_limits(
    directory: str | os.PathLike[str] | None = None, *, only_pretended: bool = False
) -> tuple[Limit, ...]:
    """Every limit on an arena in ``directory``, read afresh.

    ``only_pretended`` reads no file, and gives those of `shmbuf.testing.pretend_limits`.
    """
    return tuple(pretended_limits() if only_pretended else Machine(directory).limits())


def atomic_write(path: str | os.PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """Opens a file that replaces ``path`` once its ``with`` block has ended.

    Args:
        path: The file to write. Its directory is made if need be.

    Returns:
        A context manager that gives the open file.

    Raises:
        ShmbufError: The file cannot be written, or is on a tmpfs and would pass a memory limit.
    """
    return _atomic_write(path, room_for_snapshot, room_for_dirty_cache())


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
    return str(
        write_dump(
            evidence,
            directory=directory,
            history=history,
            model_file=model_file,
            room=room_for_dump,
        )
    )
