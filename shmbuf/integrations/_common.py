"""Helpers that several adapters share. None of them imports a framework."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

import shmbuf
from shmbuf import Arena, Batch, BatchSpec, Field, Replay, ReplaySpec, SchemaError
from shmbuf.adapter import leaves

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


def buffer_fields(arena: Arena, key: str) -> Mapping[str, Any]:
    """Of a double buffer, its first source's. It may pick fewer, on which all agree."""
    spec = arena.specs[key]
    if isinstance(spec, BatchSpec):
        spec = arena.specs[spec.replay if isinstance(spec.replay, str) else next(iter(spec.replay))]
    fields: Mapping[str, Any] = vars(spec)["fields"]
    return fields


def bfloat16_paths(fields: Mapping[str, Any]) -> set[tuple[str, ...]]:
    return {path for path, field in leaves(fields) if field.dtype == "bfloat16"}


def numpy_dtype(field: Field) -> np.dtype[Any]:
    """The dtype of a field's arrays, which for bfloat16 hold its bits."""
    return np.dtype(field.dtype.replace("bfloat16", "uint16"))


def check_specs(specs: Mapping[str, Any]) -> None:
    """Raises what `allocate` would for specs that do not go together. It reads no limit."""
    shmbuf.plan(specs, elsewhere=True)


def sampling(
    spec: ReplaySpec, batch_size: int, *, uniform: bool = False, **options: Any
) -> BatchSpec:
    """The options of `BatchSpec`, once a buffer of that spec is known to allow them."""
    way = BatchSpec("replay", batch_size, **options)
    check_specs({"replay": spec, "batches": way})
    if uniform not in (False, True):
        raise SchemaError(f"uniform must be True or False, got {uniform!r:.200}")
    if uniform and way.beta is not None:
        raise SchemaError("a uniform sample has no weights: give beta or uniform, not both")
    return way


def draw_options(way: BatchSpec, uniform: bool) -> dict[str, Any]:
    """The keywords of `draw` that sample as a double buffer of that spec would."""
    own = ("length", "burn_in", "stride", "full") if way.length else ("n_step", "gamma")
    options = {name: getattr(way, name) for name in (*own, "beta", "fields", "threads")}
    return {**options, "uniform": bool(uniform)}


def draw(replay: Replay, batch_size: int, **options: Any) -> Batch:
    """Sequences if there is a ``length``, and otherwise transitions."""
    sample: Any = replay.sample_sequences if "length" in options else replay.sample
    batch: Batch = sample(batch_size, **options)
    return batch


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the first line outside shmbuf."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("shmbuf."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
