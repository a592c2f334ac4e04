"""What sampling returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shmbuf.buffers.pytree import changed_by_narrowing, when_jax_is_imported
from shmbuf.errors import SchemaError
from shmbuf.spec.fields import leaves, path_name

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_EXTRAS = ("ids", "weights", "discounts", "mask", "step_ids", "sources")


class Batch(Mapping[str, Any]):
    """Sampled rows, as a mapping from each field's name to an array with the rows along axis 0.

    Groups of fields are nested dicts. ``len(batch)`` counts the fields, so use ``len(batch.ids)``
    to count the rows. The attributes that do not apply to a batch are None.

    Once JAX is imported, a batch is a pytree whose leaves are the fields and these attributes. JAX
    narrows arrays to 32 bits unless its 64-bit mode is on. If that would change a field by more
    than rounding, passing the batch to JAX raises `SchemaError`.

    Attributes:
        ids: Each row's id, for `Replay.update_priorities`, `Replay.update` and `Replay.get`.
        weights: With priorities, each row's importance weight. The largest in a minibatch is 1.
        discounts: With episodes, ``gamma ** k`` for a row whose reward is the sum of k steps. It is
            not zeroed where an episode terminates, so your target must do that.
        mask: For sequences, and for the fields that ``along`` names, True for each real step and
            False for padding.
        step_ids: For sequences, the id of each step, and -1 for padding.
        sources: If a `BatchSpec` mixes several buffers, the one that each row is from, as an index
            into its dict of shares.
    """

    __slots__ = (
        "_fields",
        "discounts",
        "ids",
        "mask",
        "sources",
        "step_ids",
        "weights",
    )

    def __init__(
        self,
        fields: dict[str, Any],
        ids: NDArray[np.int64],
        weights: NDArray[np.float32] | None = None,
        discounts: NDArray[np.float32] | None = None,
        mask: NDArray[np.bool_] | None = None,
        step_ids: NDArray[np.int64] | None = None,
        sources: NDArray[np.int64] | None = None,
    ) -> None:
        self._fields = fields
        self.ids = ids
        self.weights = weights
        self.discounts = discounts
        self.mask = mask
        self.step_ids = step_ids
        self.sources = sources

    def __init_subclass__(cls) -> None:
        _register_as_pytree(cls)

    def _take_extras(self, other: Batch) -> None:
        """For a batch that was given as ``out``, whose fields now hold the rows of ``other``."""
        for name in _EXTRAS:
            setattr(self, name, getattr(other, name))

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = (f"{path_name(path)}: {_form(value)}" for path, value in leaves(self))
        return f"<shmbuf.Batch {', '.join(fields)}>"


def _form(value: Any) -> str:
    """Mapping over a pytree can leave anything in an array's place."""
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else repr(value)


def _check_narrowing(fields: Mapping[str, Any]) -> None:
    for path, array in leaves(fields):
        if value := changed_by_narrowing(array):
            raise SchemaError(
                f"field {path_name(path)!r} holds {value}, which does not fit the 32 bits that JAX "
                f"narrows {array.dtype} to. Call jax.config.update('jax_enable_x64', True), or "
                "leave the field out with fields="
            )


def _register_as_pytree(kind: type[Batch]) -> None:
    def register(jax: Any) -> None:
        trees = jax.tree_util

        def flatten(batch: Batch) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
            fields = batch._fields
            if not jax.config.jax_enable_x64:
                _check_narrowing(fields)
            children = [(trees.DictKey(name), value) for name, value in fields.items()]
            children += [(trees.GetAttrKey(name), getattr(batch, name)) for name in _EXTRAS]
            return children, tuple(fields)

        def unflatten(names: tuple[str, ...], children: Any) -> Batch:
            values = list(children)
            return Batch(dict(zip(names, values, strict=False)), *values[len(names) :])

        trees.register_pytree_with_keys(kind, flatten, unflatten)

    when_jax_is_imported(register)


_register_as_pytree(Batch)
