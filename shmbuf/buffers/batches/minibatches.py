"""One step of a double buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Path, nest

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Minibatches(Sequence[Batch]):
    """The minibatches of one step. Their fields may be strided.

    ``whole`` is all of them as one batch, and ``block`` the bytes that its arrays are views of,
    so that one copy moves everything to a device. Keeping any of those arrays keeps the whole
    block in memory. Only ``ids``, ``step_ids`` and ``sources`` lie outside it.
    """

    _is_nested = True  # False only saves time
    _slot: int | None = None  # the number of the slot that the block is in, unless it is private

    def __init__(
        self,
        block: NDArray[np.uint8],
        whole: Batch,
        batch_size: int,
        arrays: list[tuple[Path, NDArray[Any]]],
    ) -> None:
        self.block = block
        self.whole = whole
        self._batch_size = batch_size
        self._arrays = arrays  # the fields of `whole`
        self._is_nested = dict in map(type, whole._fields.values())

    def __len__(self) -> int:
        return len(self.whole.ids) // self._batch_size

    def __repr__(self) -> str:
        return f"<shmbuf.Minibatches: {len(self)} of {self._batch_size:,} rows>"

    def __iter__(self) -> Iterator[Batch]:
        return map(self._minibatch, range(0, len(self.whole.ids), self._batch_size))

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, str):
            raise SchemaError(
                f"a step is a sequence of minibatches: loop over it, or use step.whole[{index!r}]"
            )
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._minibatch(range(len(self))[index] * self._batch_size)

    def _minibatch(self, start: int) -> Batch:
        rows, whole = slice(start, start + self._batch_size), self.whole
        if self._is_nested:
            fields = nest([(path, array[rows]) for path, array in self._arrays])
        else:
            fields = {name: array[rows] for (name,), array in self._arrays}
        weights, discounts, mask = whole.weights, whole.discounts, whole.mask
        return Batch(
            fields,
            whole.ids[rows],
            None if weights is None else weights[rows],
            None if discounts is None else discounts[rows],
            None if mask is None else mask[rows],
            None if whole.step_ids is None else whole.step_ids[rows],
            None if whole.sources is None else whole.sources[rows],
        )
