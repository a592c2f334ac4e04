"""Matches a saved buffer's fields with those wanted, and gives the added ones their values."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.values import as_array, converted
from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Field, Fields, Path, leaves, named_values, path_name
from shmbuf.spec.foreign import to_mapping
from shmbuf.support.text import listing, suggestion


def fill_values(fields: Fields, given: object) -> dict[Path, NDArray[Any]]:
    """Checks one buffer's part of ``fill=``. A number stands for a whole field or group."""
    if to_mapping(given) is None:
        raise SchemaError(f"fill= must give it a dict such as {{'cost': 0.0}}, got {given!r:.200}")
    declared = {path_name(path): (path, field) for path, field in leaves(fields)}
    values: dict[Path, NDArray[Any]] = {}
    for name, value in named_values(given):
        members = [each for key, each in declared.items() if f"{key}/".startswith(f"{name}/")]
        if not members:
            raise SchemaError(
                f"fill= names {name!r}, but the fields are {listing(declared)}."
                f"{suggestion(name, declared)}"
            )
        values |= {path: _value_for(path, field, value) for path, field in members}
    return values


def _value_for(path: Path, field: Field, value: object) -> NDArray[Any]:
    what = f"fill= for {path_name(path)!r}"
    array = as_array(what, value)
    if array.shape not in ((), field.shape):
        raise SchemaError(
            f"{what} has shape {array.shape}. Give one number, or one value of shape {field.shape}"
        )
    if field.dtype == "bool" and not array.shape and array.dtype.kind in "iu" and array in (0, 1):
        array = array.astype(bool)  # as anyone would write a flag
    array = converted(path, Field(array.shape, field.dtype), array, ())
    return np.broadcast_to(array, field.shape).copy()


def added_fields(
    key: str, saved: Fields, wanted: Fields, values: dict[Path, NDArray[Any]]
) -> dict[Path, NDArray[Any]]:
    """Returns the fill value of each field that the snapshot lacks.

    Values for saved fields are ignored, so that one call restores both old and new snapshots.
    """
    had, fields = dict(leaves(saved)), dict(leaves(wanted))
    for path, field in fields.items():
        if (old := had.get(path)) and (old.dtype, old.shape) != (field.dtype, field.shape):
            raise SchemaError(
                f"{path_name(path)!r} was saved as {old.dtype} {old.shape}, and specs= has "
                f"{field.dtype} {field.shape}. Declare it as saved, or give the field or the "
                "buffer another name, to leave the saved values out"
            )
    if missing := [path_name(path) for path in fields if path not in had and path not in values]:
        dropped = [path_name(path) for path in had if path not in fields]
        raise SchemaError(
            f"the snapshot has no values for {listing(missing)}. Give each added field one, as in "
            f"fill={ {key: {missing[0]: 0}}!r}.{suggestion(missing[0], dropped)}"
        )
    return {path: values[path] for path in fields if path not in had}
