"""Helpers that several adapters share. None of them imports a framework."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import shmbuf
from shmbuf import BatchSpec, Field, ReplaySpec


def quoted(names: Iterable[object]) -> str:
    return f"{', '.join(map(repr, names)) or 'none':.2000}"


def numpy_dtype(field: Field) -> np.dtype[Any]:
    """The dtype of a field's arrays, which for bfloat16 hold its bits."""
    return np.dtype(field.dtype.replace("bfloat16", "uint16"))


def check_specs(specs: Mapping[str, Any]) -> None:
    """Raises what `allocate` would for specs that do not go together. It reads no limit."""
    shmbuf.plan(specs, elsewhere=True)


def sampling(spec: ReplaySpec, batch_size: int, **options: Any) -> BatchSpec:
    """The options of `BatchSpec`, once a buffer of that spec is known to allow them."""
    way = BatchSpec("replay", batch_size, **options)
    check_specs({"replay": spec, "batches": way})
    return way


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first line outside shmbuf."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("shmbuf."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
