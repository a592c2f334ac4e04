"""Writing back to the mutable fields of a replay buffer's rows."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers import values
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import SchemaError
from shmbuf.spec.fields import named_values, picked
from shmbuf.spec.foreign import to_mapping
from shmbuf.support.deadline import Deadline
from shmbuf.support.text import listing

if TYPE_CHECKING:
    from numpy.typing import NDArray

_JOURNAL_PATIENCE_SECONDS = 10.0
_JOURNAL_POLL_SECONDS = 0.001


def update_rows(state: ReplayState, ids: object, given: object) -> int:
    """Checks everything, then writes, and returns how many came too late."""
    checked = _checked_ids(ids)
    arrays = _checked_values(state, given, checked.shape)
    deadline = Deadline(_JOURNAL_PATIENCE_SECONDS)
    while (late := state.storage.native.update(checked.reshape(-1), arrays)) is None:
        if deadline.expired:
            reason = "too many peers are stopped inside update(); resume or end them"
            raise state.timed_out(deadline, reason)
        time.sleep(_JOURNAL_POLL_SECONDS)
    return late


def _checked_ids(value: object) -> NDArray[np.int64]:
    array = values.as_array("ids", value)
    if array.size and array.dtype.kind not in "iu":
        raise SchemaError(f"ids must be a batch's ids or step_ids, got {array.dtype} values")
    ids = np.asarray(array, np.int64, order="C")
    if ids.size and ids.min() < -1:
        raise SchemaError(f"ids must be a batch's ids or step_ids, got {ids.min()}")
    return ids


def _checked_values(
    state: ReplayState, given: object, leading: tuple[int, ...]
) -> tuple[NDArray[Any] | None, ...]:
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
        arrays[name] = np.ascontiguousarray(
            values.converted(column.path, column.field, value, leading)
        )
    return tuple(arrays.get(column.name) for column in columns)
