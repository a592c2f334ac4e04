"""What sampling returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shmbuf.spec.fields import leaves, path_name

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Batch(Mapping[str, Any]):
    """Sampled rows by field, nested as declared, with rows along axis 0.

    ``ids`` name the rows. ``weights`` are importance weights, with priorities. ``discounts`` are
    ``gamma ** k`` for the k steps summed, with episodes. ``mask`` marks a sequence's real steps.
    Those that do not apply are None.
    """

    __slots__ = ("_fields", "discounts", "ids", "mask", "weights")

    def __init__(
        self,
        fields: dict[str, Any],
        ids: NDArray[np.int64],
        weights: NDArray[np.float32] | None = None,
        discounts: NDArray[np.float32] | None = None,
        mask: NDArray[np.bool_] | None = None,
    ) -> None:
        self._fields = fields
        self.ids = ids
        self.weights = weights
        self.discounts = discounts
        self.mask = mask

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __repr__(self) -> str:
        fields = (f"{path_name(path)}: {a.dtype}{list(a.shape)}" for path, a in leaves(self))
        return f"<shmbuf.Batch {', '.join(fields)}>"
