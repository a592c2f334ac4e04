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
    """A batch as a `Batch` on the device, and a slot or a dict of arrays as a dict there.

    ``jax.device_put`` may alias host memory, or read it later, so it is not safe on a slot or a
    double buffer's step, which are recycled. With ``copy`` the result is the caller's to keep.
    ``ids``, ``step_ids`` and ``sources`` stay NumPy arrays of 64 bits. With the spec's
    ``fields``, a dict's uint16 arrays for bfloat16 fields, as in a dump, are taken as their bits.
    """
    if not isinstance(arrays, Mapping):
        raise SchemaError(
            f"expected a Batch, a Slot or a dict of arrays, got {type(arrays).__name__}; "
            "for a step of a double buffer pass step.whole"
        )
    tree = arrays if isinstance(arrays, Batch) else nest(leaves(from_bits(arrays, fields or {})))
    result = jax.device_put(jax.tree.map(np.array, tree) if copy else tree, device)
    if isinstance(arrays, Batch):
        for name in ROW_NAMES:
            setattr(result, name, getattr(arrays, name))
    return result
