"""One step of a double buffer, and viewing a block of bytes as one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.batch import Batch
from shmbuf.errors import SchemaError
from shmbuf.format.slots import BatchFormat
from shmbuf.spec.fields import Field, Path, nest, storage_dtype
from shmbuf.spec.specs import BatchSpec


class Minibatches(Sequence[Batch]):
    """One step of a double buffer: a sequence of ``updates_per_step`` minibatches.

    Each minibatch is a `Batch`, whose arrays need not be contiguous. Keeping any of those arrays
    keeps the whole step in memory, so copy a small field that you collect over many steps. Only
    ``ids``, ``step_ids`` and ``sources`` have memory of their own.

    Attributes:
        whole: All the minibatches as one `Batch`.
        block: The bytes that the step's arrays are views of, so that one copy can move them all to
            a device.
    """

    __module__ = "shmbuf"

    _is_nested = True  # True is always safe, and False is faster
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


class _View(NamedTuple):
    """Where an array lies in a block."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]


def _strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class StepViews:
    """Wraps filled blocks as steps.

    Each step gets new arrays that are based on its block, so the block lives as long as any of
    them.
    """

    def __init__(self, spec: BatchSpec, form: BatchFormat, weighted: bool, episodic: bool) -> None:
        leading = (form.rows, form.steps_per_row) if spec.length else (form.rows,)

        def of_field(offset: int, field: Field) -> _View:
            dtype, start = storage_dtype(field), form.regions["steps"].offset
            strides = _strides(leading, form.step_bytes) + _strides(field.shape, dtype.itemsize)
            return _View((*leading, *field.shape), dtype, start + offset, strides)

        def of_region(name: str, kind: type) -> _View:
            dtype = np.dtype(kind)
            shape = (form.rows, form.mask_steps) if name == "mask" else (form.rows,)
            return _View(shape, dtype, form.regions[name].offset, _strides(shape, dtype.itemsize))

        self._batch_size = spec.batch_size
        self._fields = [(path, *of_field(form.offsets[path], f)) for path, f in form.fields.items()]
        self._extras = (
            of_region("weights", np.float32) if weighted else None,
            of_region("discounts", np.float32) if episodic and not spec.length else None,
            of_region("mask", np.bool_) if form.mask_steps else None,
        )
        offset, size = form.regions["ids"]
        self._ids = slice(offset, offset + size)

    def step(
        self,
        block: NDArray[np.uint8],
        step_ids: NDArray[np.int64] | None,
        sources: NDArray[np.int64] | None,
    ) -> Minibatches:
        """Wraps a filled block. The ids are copied out, so that keeping them does not keep it."""
        fields: list[Any] = [
            (path, np.ndarray(shape, dtype, block, offset, strides))
            for path, shape, dtype, offset, strides in self._fields
        ]
        extras: list[Any] = [
            view and np.ndarray(view.shape, view.dtype, block, view.offset, view.strides)
            for view in self._extras
        ]
        extras += step_ids, sources
        # Through a bytearray, since NumPy's own copy would release the GIL.
        ids = np.frombuffer(bytearray(block.data[self._ids]), np.int64)
        return Minibatches(block, Batch(nest(fields), ids, *extras), self._batch_size, fields)
