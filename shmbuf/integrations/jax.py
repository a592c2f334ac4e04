"""JAX: batches, slots and weights as JAX arrays. A `Batch` is a pytree without this module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from shmbuf import Batch, SchemaError, Slot
from shmbuf.adapter import leaves, nest
from shmbuf.integrations._common import ROW_NAMES, from_bits

__all__ = ["as_arrays"]


@jax.tree_util.register_pytree_with_keys_class
class _SlotArrays(dict[str, Any]):
    """A slot's fields, with its ``valid``."""

    valid: Any = None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        fields = [(jax.tree_util.DictKey(name), value) for name, value in self.items()]
        return [*fields, (jax.tree_util.GetAttrKey("valid"), self.valid)], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], children: Iterable[Any]) -> _SlotArrays:
        *fields, valid = children
        arrays = cls(zip(names, fields, strict=True))
        arrays.valid = valid
        return arrays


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
        bits. Otherwise a dict, which for a slot also has the slot's ``valid``. Each is a pytree.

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
    if isinstance(arrays, Slot):
        slot = _SlotArrays(result)
        slot.valid = jax.device_put(arrays.valid, device)
        return slot
    if not isinstance(arrays, Batch):
        return dict(result)
    for name in ROW_NAMES:
        setattr(result, name, getattr(arrays, name))
    return result
