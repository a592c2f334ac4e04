"""Writing back to the mutable fields of a replay buffer's rows."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from shmbuf.buffers import values
from shmbuf.buffers.replay.ids import id_array
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import SchemaError
from shmbuf.format.rows import Column
from shmbuf.spec.fields import named_values, picked, storage_dtype
from shmbuf.spec.foreign import to_mapping
from shmbuf.support.deadline import Deadline
from shmbuf.support.text import listing

if TYPE_CHECKING:
    from numpy.typing import NDArray

_Arrays: TypeAlias = "tuple[NDArray[Any] | None, ...]"  # by column
_Part: TypeAlias = tuple[int | slice, ...] | EllipsisType

_PIECE_BYTES = 512 << 10
_JOURNAL_PATIENCE_SECONDS = 10.0
_JOURNAL_POLL_SECONDS = 0.001


def update_rows(state: ReplayState, ids: object, given: object) -> int:
    """Checks everything, then writes, and returns how many ids name no row that can be read."""
    checked = id_array(ids, lambda: state.storage)
    arrays = _checked_values(state, given, checked.shape)
    columns = state.storage.form.columns

    def piece(part: _Part) -> _Arrays:
        leading = checked[part].shape
        return tuple(
            None
            if array is None
            else np.ascontiguousarray(
                values.converted(c.path, c.field, array[part], leading, state.guarded)
            )
            for c, array in zip(columns, arrays, strict=True)
        )

    parts = _parts(checked.shape, columns, arrays)
    # Writing goes piece by piece, but an error must change nothing. A wrong dtype or shape shows in
    # the first piece. A value that is out of range may not, so check the other pieces now.
    for column, array in zip(columns, arrays, strict=True):
        if array is not None and array.dtype != storage_dtype(column.field):
            for part in parts[1:]:
                leading = checked[part].shape
                values.converted(column.path, column.field, array[part], leading, state.guarded)
    return sum(_write(state, checked[part].reshape(-1), piece(part)) for part in parts)


def _parts(leading: tuple[int, ...], columns: Sequence[Column], arrays: _Arrays) -> list[_Part]:
    """Cuts the ids so that what must be converted, or made contiguous, takes little memory."""
    row_bytes = sum(
        max(column.field.nbytes, array.itemsize * math.prod(column.field.shape))
        for column, array in zip(columns, arrays, strict=True)
        if array is not None
        and not (array.dtype == storage_dtype(column.field) and array.flags.c_contiguous)
    )
    for axis in range(len(leading) if row_bytes * math.prod(leading) > _PIECE_BYTES else 0):
        each = row_bytes * math.prod(leading[axis + 1 :])
        if each <= _PIECE_BYTES or axis == len(leading) - 1:
            step = max(1, _PIECE_BYTES // each)
            return [
                (*outer, slice(first, first + step))
                for outer in np.ndindex(leading[:axis])
                for first in range(0, leading[axis], step)
            ]
    return [...]


def _write(state: ReplayState, ids: NDArray[np.int64], arrays: _Arrays) -> int:
    deadline = Deadline(_JOURNAL_PATIENCE_SECONDS)
    while (late := state.storage.native.update(ids, arrays)) is None:
        if deadline.expired:
            reason = "too many peers are stopped inside update(); resume or end them"
            raise state.timed_out(deadline, reason)
        time.sleep(_JOURNAL_POLL_SECONDS)
    return late


def _checked_values(state: ReplayState, given: object, leading: tuple[int, ...]) -> _Arrays:
    """Checks the names and shapes, and returns an array or None for each column, not yet cast."""
    columns = state.storage.form.columns
    if not (mutable := {column.name: column for column in columns if column.field.mutable}):
        raise SchemaError(
            f"no field of {state.key!r} can be updated; declare one with Field(..., mutable=True)"
        )
    if to_mapping(given) is None or not (named := dict(named_values(given))):
        raise SchemaError(
            f"values must be a dict with one or more of {listing(mutable)}, got {given!r:.200}"
        )
    arrays = {}
    for name, value in named.items():
        if (column := mutable.get(name)) is None:
            members = [columns[number].name for number in picked(state.spec.fields, [name])]
            raise SchemaError(
                f"{name!r} is not mutable, so nothing was updated. Give only {listing(mutable)}, "
                "or declare it with Field(..., mutable=True)"
                if members == [name]
                else f"{name!r} is a group; give a dict with its mutable fields"
            )
        array, shape = values.as_array(f"field {name!r}", value), (*leading, *column.field.shape)
        if array.shape != shape and (array.size or math.prod(shape)):
            hint = " For the steps of sequences, give step_ids." * (array.ndim == len(shape) + 1)
            raise SchemaError(
                f"field {name!r}: expected shape {shape}, got {array.shape}: one value for each of "
                f"the ids, whose shape is {leading}.{hint}"
            )
        arrays[name] = array.reshape(shape)
    return tuple(arrays.get(column.name) for column in columns)
