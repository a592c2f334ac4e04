"""JAX: batches, slots and weights as JAX arrays. A `Batch` is a pytree without this module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from shmbuf import Batch, SchemaError
from shmbuf.adapter import leaves, nest
from shmbuf.integrations._common import ROW_NAMES, from_bits

__all__ = ["as_arrays"]


def as_arrays(
    arrays: Mapping[str, Any],
    *,
    device: Any = None,
    fields: Mapping[str, Any] | None = None,
    copy: bool = True,
) -> Any:
    """Moves a batch, a slot or a dict of arrays to a JAX device.

    Args:
        arrays: A `Batch`, a `Slot`, or a nested dict of arrays.
        device: Where they go, as for ``jax.device_put``.
        fields: The spec's fields. With them, a dict's uint16 arrays for bfloat16 fields, as in a
            dump, are taken as their bits.
        copy: Whether to copy first. ``jax.device_put`` may alias host memory, or read it later.

    Returns:
        A `Batch` for a batch, whose ``ids``, ``step_ids`` and ``sources`` stay NumPy arrays of 64
        bits. Otherwise a dict.

    Raises:
        SchemaError: A value does not fit the 32 bits that JAX narrows its field to.
    """
    if not isinstance(arrays, Mapping):
        raise SchemaError(
            f"expected a Batch, a Slot or a dict of arrays, got {type(arrays).__name__}; "
            "for a step of a double buffer pass step.whole"
        )
    batch = arrays
    if not isinstance(batch, Batch):  # only a Batch has its values checked on the way into JAX
        batch = Batch(nest(leaves(from_bits(arrays, fields or {}))), np.empty(0, np.int64))
    result = jax.device_put(jax.tree.map(np.array, batch) if copy else batch, device)
    if not isinstance(arrays, Batch):
        return dict(result)
    for name in ROW_NAMES:
        setattr(result, name, getattr(arrays, name))
    return result
