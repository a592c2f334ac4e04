"""Turns the arguments of SB3's ``add`` into one step's rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import Field, Replay, SchemaError
from shmbuf.adapter import as_array, as_fields

if TYPE_CHECKING:
    from numpy.typing import NDArray


def end_flags(
    done: object, infos: Sequence[Mapping[str, Any]] | None, n_envs: int
) -> dict[str, NDArray[np.bool_]]:
    """Splits SB3's ``done`` in two. Without ``infos``, a time limit is a termination."""
    ended = _reshaped("done", (n_envs,), done)
    if ended.dtype != bool and (between := (ended != 0) & (ended != 1)).any():
        raise SchemaError(f"done must be true or false for each env, got {ended[between][0]}")
    ended, timed_out = ended.astype(bool), np.zeros(n_envs, bool)
    if infos is not None and ended.any():
        timed_out[:] = [info.get("TimeLimit.truncated", False) for info in infos]
    return {"terminated": ended & ~timed_out, "truncated": ended & timed_out}


def shaped(
    fields: Mapping[str, Any], values: Mapping[str, Any], n_envs: int, group: str = ""
) -> dict[str, Any]:
    """Reshapes each value as freely as the stock buffer does."""
    return {
        key: shaped(field, values[key], n_envs, f"{group}{key}/")
        if isinstance(field, dict)
        else _reshaped(group + key, (n_envs, *field.shape), values[key])
        for key, field in fields.items()
    }


def _reshaped(name: str, shape: tuple[int, ...], value: object) -> NDArray[Any]:
    array = as_array(name, value)
    if array.shape == shape:
        return array
    if name in ("reward", "done") and array.size == 1:
        return np.broadcast_to(array.ravel(), shape)
    flattens = name == "action" and array.size == math.prod(shape)
    if not flattens and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise SchemaError(f"{name}: expected shape {shape}, got {array.shape}")
    return array.reshape(shape)


def cast_copies(
    fields: Mapping[str, Any], arrays: Mapping[str, Any], replay: Replay, group: str = ""
) -> dict[str, Any]:
    """Copies each array in its field's dtype. A value that the dtype cannot hold is refused."""
    return {
        key: cast_copies(field, arrays[key], replay, f"{group}{key}/")
        if isinstance(field, dict)
        else _cast_copy(group + key, field, arrays[key], replay)
        for key, field in fields.items()
    }


def _cast_copy(name: str, field: Field, array: NDArray[Any], replay: Replay) -> NDArray[Any]:
    if array.dtype == field.dtype:
        return array.copy()
    if array.dtype.kind not in "fiu" or "float" in field.dtype:
        checked = as_fields({name: field}, {name: array}, array.shape[:1], replay=replay)
        return np.array(checked[name], order="C")
    with np.errstate(invalid="ignore"):
        cast = array.astype(field.dtype, order="C")
    if (changed := cast != array).any():
        raise SchemaError(
            f"{name}: {array[changed][0]} does not fit the space's {field.dtype}; give the space "
            "the dtype that the env returns"
        )
    return cast
