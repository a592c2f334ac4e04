"""Gymnasium's spaces as fields, and their members as arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from shmbuf import Field, SchemaError
from shmbuf.adapter import as_array, leaves, nest

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def fields_of(space: Space[Any]) -> Field | dict[str, Any]:
    """Describes a Gymnasium space as fields.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of such
            spaces.

    Returns:
        A `Field` with the space's shape and dtype, or for a Dict or Tuple a nested dict of them.
        The parts of a Tuple are called ``"0"``, ``"1"`` and so on. An empty Dict inside a Dict is
        left out.

    Raises:
        SchemaError: The space has no fixed size, or two keys of a Dict are the same as strings.
    """
    return fields_at(space, ())


def fields_at(space: object, path: tuple[str, ...]) -> Field | dict[str, Any]:
    if isinstance(space, _ARRAY_SPACES):
        return Field(space.shape or (), np.dtype(space.dtype))
    where = f" at {'/'.join(path)!r}" if path else ""
    if not (parts := _parts(space)):
        raise SchemaError(
            f"no field can hold {space!r:.200}{where}. Fields have a fixed size: use Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a non-empty Dict or Tuple of those, and "
            "pad what varies"
        )
    group = {str(key): fields_at(part, (*path, str(key))) for key, part in parts.items()}
    if len(group) < len(parts):
        raise SchemaError(f"the Dict{where} has two keys that read the same; rename one")
    return group


def _parts(space: object) -> Mapping[Any, Space[Any]]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    return {key: p for key, p in parts.items() if not isinstance(p, spaces.Dict) or _parts(p)}


def values_of(space: Space[Any], value: Any) -> Any:
    """Arranges an observation or an action as `fields_of` arranges its space.

    Args:
        space: The space of one env.
        value: A member of the space, or a batch of them.

    Returns:
        The value itself, or for a Dict or Tuple space a nested dict of its parts. Nothing is
        copied.

    Raises:
        SchemaError: The value lacks a part that the space has.
    """
    if not (parts := _parts(space)):
        return value
    return {str(key): values_of(part, _part(value, key, space)) for key, part in parts.items()}


def _part(value: Any, key: object, space: Space[Any]) -> Any:
    try:
        return value[key]
    except (LookupError, TypeError):
        raise SchemaError(
            f"expected a member of {space!r:.200}, but {value!r:.200} has no part {key!r}"
        ) from None


def copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return nest((path, copied(part)) for path, part in leaves(value))
    return as_array("a value of the envs", value).copy()
