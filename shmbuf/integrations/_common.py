"""Helpers that several adapters share. None of them imports a framework."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

import shmbuf
from shmbuf import Field
from shmbuf.adapter import leaves, nest

# A batch's attributes that say where its rows are from. They stay NumPy arrays of 64 bits.
ROW_NAMES = ("ids", "step_ids", "sources")


def quoted(names: Iterable[object]) -> str:
    return f"{', '.join(map(repr, names)) or 'none':.2000}"


def nearest(wrong: object, known: Collection[str], cutoff: float = 0.6) -> str:
    """A sentence to append that offers the nearest known name, if one is near."""
    matches = difflib.get_close_matches(str(wrong), known, 1, cutoff)
    return "".join(f" Did you mean {match!r}?" for match in matches)


def refuse_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise TypeError(
                f"{function}() got an unexpected keyword argument {name!r}.{nearest(name, known)}"
            )


def numpy_dtype(field: Field) -> np.dtype[Any]:
    """The dtype of a field's arrays."""
    if field.dtype != "bfloat16":
        return np.dtype(field.dtype)
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]


def from_bits(arrays: Mapping[str, Any], fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Views the uint16 arrays of bfloat16 fields, such as a dump holds, as bfloat16."""
    declared = {path: field for path, field in leaves(fields) if field.dtype == "bfloat16"}
    bits = {
        path: array.view(numpy_dtype(declared[path]))
        for path, array in leaves(arrays)
        if path in declared and getattr(array, "dtype", None) == np.uint16
    }
    return nest((path, bits.get(path, array)) for path, array in leaves(arrays)) if bits else arrays


def check_specs(specs: Mapping[str, Any]) -> None:
    """Raises what `allocate` would for specs that do not go together. It reads no limit."""
    shmbuf.plan(specs, elsewhere=True)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first line outside shmbuf."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("shmbuf."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
