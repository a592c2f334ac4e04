"""Helpers that several adapters share. None of them imports a framework."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

import shmbuf
from shmbuf import Limit
from shmbuf.adapter import leaves, nest
from shmbuf.integrations._internals import storage_dtype, suggestion

# A batch's attributes that say where its rows are from. They stay NumPy arrays of 64 bits.
ROW_NAMES = ("ids", "step_ids", "sources")


def quoted(names: Iterable[object]) -> str:
    return f"{', '.join(map(repr, names)) or 'none':.2000}"


def refuse_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            hint = suggestion(name, known)
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}.{hint}")


def from_bits(arrays: Mapping[str, Any], fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Views the uint16 arrays of bfloat16 fields, such as a dump holds, as bfloat16."""
    declared = {path: field for path, field in leaves(fields) if field.dtype == "bfloat16"}
    bits = {
        path: array.view(storage_dtype(declared[path]))
        for path, array in leaves(arrays)
        if path in declared and getattr(array, "dtype", None) == np.uint16
    }
    return nest((path, bits.get(path, array)) for path, array in leaves(arrays)) if bits else arrays


def check_specs(specs: Mapping[str, Any]) -> None:
    """Raises what `allocate` would for specs that do not go together. It reads no limit."""
    shmbuf.plan(specs, elsewhere=True)


def tightest(limits: Iterable[Limit], kind: str) -> Limit | None:
    """The limit of that kind with the least headroom, if any has a size."""
    sized = (limit for limit in limits if limit.kind == kind and limit.limit_bytes)
    return min(sized, key=lambda limit: limit.headroom_bytes or 0, default=None)


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first line outside shmbuf."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("shmbuf."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
