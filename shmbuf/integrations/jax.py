"""JAX: batches, slots and weights as JAX arrays. A `Batch` is a pytree without this module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shmbuf import Batch, SchemaError, Slot
from shmbuf.adapter import leaves, nest, origin
from shmbuf.integrations._common import ROW_NAMES, bfloat16_paths, buffer_fields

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
    ``ids``, ``step_ids`` and ``sources`` stay NumPy arrays of 64 bits. A dict needs
    the spec's ``fields`` to get bfloat16.
    """
    if not isinstance(arrays, Mapping):
        raise SchemaError(
            f"expected a Batch, a Slot or a dict of arrays, got {type(arrays).__name__}; "
            "for a step of a double buffer pass step.whole"
        )
    tree: Any = arrays
    if not isinstance(arrays, Batch):
        halves = bfloat16_paths(
            buffer_fields(*origin(arrays)) if isinstance(arrays, Slot) else fields or {}
        )
        tree = nest((p, a.view(jnp.bfloat16) if p in halves else a) for p, a in leaves(arrays))
    result = jax.device_put(jax.tree.map(np.array, tree) if copy else tree, device)
    if isinstance(arrays, Batch):
        for name in ROW_NAMES:
            setattr(result, name, getattr(arrays, name))
    return result
