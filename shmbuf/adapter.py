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
    """Consecutive whole steps of one lane, with no break in time between them, from `read_runs`.

    Attributes:
        lane: The lane that the rows are from.
        after_break: Whether `Replay.break_episodes` was called just before the first step.
        rows: An array for each field, as `Replay.add` takes them. So a stacked field has one frame
            for each row. A row that cannot be read keeps its place, and is zero.
        valid: For each row, whether it could be read.
        ids: Each row's id.
        priorities: Each row's present priority, as `Replay.add` takes it. It is None if the buffer
            has no priorities.
    """

    lane: int
    after_break: bool
    rows: dict[str, Any]
    valid: NDArray[np.bool_]
    ids: NDArray[np.int64]
    priorities: NDArray[np.float32] | None = None


def read_runs(replay: Replay) -> Iterator[Run]:
    """Reads the rows that a replay buffer holds, in a form from which it can be rebuilt.

    Unlike `Replay.export`, this keeps a place for each row that cannot be read. So adding the runs
    to an empty buffer of the same spec rebuilds this one. Writers may go on adding meanwhile.

    Args:
        replay: The buffer to read.

    Yields:
        Runs of about 2 MiB, or of one step if that is larger. They come oldest first, or with
        ``pooled=False`` one lane after another. Each lane's runs are in the order of time.

    Raises:
        CorruptSegment: A file of the store is damaged or missing.
    """
    storage = replay._state().storage
    envs = storage.envs
    step_bytes = envs * sum(column.sampled.nbytes for column in storage.form.columns)
    most = max(1, _RUN_BYTES // max(step_bytes, 8 * envs)) * envs
    for whole in ranges_by_age(storage, most):
        lane, start, end = whole.lane, whole.start, whole.stop
        # Read the flags before the rows, so that the check after copying the rows covers them too.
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
    """Returns the offsets from ``start`` of the steps that follow a `Replay.break_episodes`.

    At those steps every env is cut off from its previous step, although no end flag says so.
    """
    envs = storage.envs
    flags = RowRange(storage, lane, max(0, start - envs), stop).flags().reshape(-1, envs)
    ended = flags[:-1] & (words.ROW_ENDS | words.ROW_BREAKS) == words.ROW_ENDS
    going_on = ~ended & (flags[:-1] & words.ROW_INVALID == 0)
    if any(column.compared for column in storage.form.columns):
        going_on &= flags[1:] & words.ROW_JUMPS == 0  # `add` will find these jumps again by itself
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
    """Calls `Replay.add`, and returns the new rows' ids.

    Only one thread at a time may add through the handle, or the ids could be another call's.

    Args:
        replay: The buffer to add to.
        rows: The rows, as `Replay.add` takes them.
        **options: The options of `Replay.add`.

    Returns:
        The id of each row that was given, valid or not.

    Raises:
        ShmbufError: The same errors as `Replay.add`.
    """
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
    """Finds the arena and the buffer that a handle or a slot belongs to.

    Args:
        source: A buffer's handle, or a slot inside its ``with`` block.

    Returns:
        The arena, and the buffer's key in it.

    Raises:
        Closed: The arena has been closed, or the slot's block has ended.
    """
    if isinstance(source, Slot):
        len(source)  # raises once the lease has ended
    handle = source._handle if isinstance(source, Slot) else source
    return Arena(handle._ref), handle._key


def slot_bytes(slot: Slot) -> NDArray[np.uint8]:
    """Returns the memory behind all of a slot's fields, so that one copy can move them.

    Args:
        slot: A slot inside its ``with`` block.

    Returns:
        A view of the slot's bytes. As with its fields, a reader may keep the view, and a writer may
        use it only inside the block.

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
    """Keeps one object of the adapter's own for each process and buffer.

    Args:
        source: A handle or a slot of the buffer.
        factory: Makes the object, at the first call. It also identifies the object, so pass the
            same function or class each time. The object must have a method ``close(forked)``, which
            is called before the arena is unmapped. ``forked`` is true in a forked child that has
            only inherited the object.

    Returns:
        The object that ``factory`` made for this buffer in this process.

    Raises:
        Closed: The arena has been closed.
    """
    arena, key = origin(source)
    return arena._ref.session().part((factory, key), factory)


def current_limits(
    directory: str | os.PathLike[str] | None = None, *, only_pretended: bool = False
) -> tuple[Limit, ...]:
    """Reads the limits that would apply to an arena, without making a plan.

    Args:
        directory: The tmpfs that the arena would be on, as for `shmbuf.allocate`.
        only_pretended: Whether to return only the limits that `shmbuf.testing.pretend_limits` has
            set. No file is read then.

    Returns:
        Each limit, with how much of it is in use now.
    """
    return tuple(pretended_limits() if only_pretended else Machine(directory).limits())


def atomic_write(path: str | os.PathLike[str]) -> AbstractContextManager[BinaryIO]:
    """Opens a file that replaces ``path`` once its ``with`` block has ended.

    Args:
        path: The file to write. Its directory is made if need be.

    Returns:
        A context manager that gives the open file.

    Raises:
        ShmbufError: The file cannot be written, or is on a tmpfs and would exceed a memory limit.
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
    """Writes a dump in the guard's format, for data that is not in an arena.

    Args:
        states: The recent physics states, shaped ``(time, dumped envs, ...)`` with the oldest
            first, or None if there are none.
        latest: Further arrays from the bad step alone, by name, each shaped ``(dumped envs, ...)``.
        step: The number of the step at which the bad value was found.
        num_envs: The number of envs in the run.
        bad_envs: The envs that had a bad value.
        dumped_envs: The envs that ``states`` and ``latest`` have, in their order there.
        history: The most steps that the caller keeps. It is only recorded in the dump.
        playback: Whether a viewer can replay ``states`` in the simulator.
        directory: Where to write the dump. The default is a new private temporary directory.
        model_file: A file to copy beside the dump, such as the simulator's model of the robot.

    Returns:
        The path of the dump, which is an ``.npz`` file.

    Raises:
        OSError: The file cannot be written, or is on a tmpfs and would exceed a memory limit.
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
