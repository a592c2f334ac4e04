"""Viewing a block of bytes as a step of a double buffer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.buffers.batches.minibatches import Minibatches
from shmbuf.format.batch_slots import BatchFormat
from shmbuf.spec.fields import Field, nest, storage_dtype
from shmbuf.spec.specs import BatchSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _View(NamedTuple):
    """Where an array lies in a block."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]


def _strides(shape: tuple[int, ...], item_bytes: int) -> tuple[int, ...]:
    return tuple(item_bytes * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class StepViews:
    """Makes each step's arrays anew, so that its block lives for as long as one of them does."""

    def __init__(self, spec: BatchSpec, form: BatchFormat, weighted: bool, episodic: bool) -> None:
        leading = (form.rows, form.steps_per_row) if spec.length else (form.rows,)

        def of_field(offset: int, field: Field) -> _View:
            dtype, start = storage_dtype(field), form.regions["steps"].offset
            strides = _strides(leading, form.step_bytes) + _strides(field.shape, dtype.itemsize)
            return _View((*leading, *field.shape), dtype, start + offset, strides)

        def of_region(name: str, kind: type) -> _View:
            dtype = np.dtype(kind)
            shape = leading if name == "mask" else (form.rows,)
            return _View(shape, dtype, form.regions[name].offset, _strides(shape, dtype.itemsize))

        self._batch_size = spec.batch_size
        self._fields = [(path, *of_field(form.offsets[path], f)) for path, f in form.fields.items()]
        self._extras = (
            of_region("weights", np.float32) if weighted else None,
            of_region("discounts", np.float32) if episodic and not spec.length else None,
            of_region("mask", np.bool_) if spec.length else None,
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
