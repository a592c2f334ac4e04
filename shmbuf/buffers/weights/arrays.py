"""Checks the caller's arrays, and views them as the native code takes them, without a copy."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers import values
from shmbuf.format.regions import CACHE_LINE
from shmbuf.spec.fields import (
    FLOAT_DTYPES,
    Field,
    Fields,
    Path,
    leaves,
    nest,
    path_name,
    picked,
    storage_dtype,
)
from shmbuf.spec.foreign import dtype_name, to_mapping

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NUMPY_FLOATS = frozenset(map(np.dtype, ("float16", "float32", "float64")))


def _is_float(dtype: np.dtype[Any]) -> bool:
    """Whether the native code can cast it to the other floats, and from them."""
    return dtype in _NUMPY_FLOATS or (dtype.type.__name__ == "bfloat16" and dtype.isnative)


def source(path: Path, field: Field, value: Any, guarded: bool) -> NDArray[Any]:
    """Checks a value to publish. Floats are left to be cast as they are stored."""
    if field.dtype in FLOAT_DTYPES:
        array = value = value if type(value) is np.ndarray else _viewed(path, value)
        if array.shape == field.shape and _is_float(array.dtype):
            return array
    return values.converted(path, field, value, (), guarded)


def _viewed(path: Path, value: Any) -> NDArray[Any]:
    """As `values.as_array`, which would copy bfloat16 to float32."""
    if dtype_name(value) == "bfloat16" and not isinstance(value, np.ndarray):
        if isinstance(value.dtype, np.dtype):  # JAX
            return np.asarray(value)
        if isinstance(array := values.memory_of(value), np.ndarray):
            return array
    return values.as_array(f"field {path_name(path)!r}", value)


def _destination(path: Path, field: Field, value: Any) -> NDArray[Any]:
    """Checks an array to read into. A tensor may have another float dtype, as for ``copy_``."""
    if type(value) is not np.ndarray and (array := values.memory_of(value)) is not value:
        value = array
        if field.dtype in FLOAT_DTYPES and array.shape == field.shape and _is_float(array.dtype):
            field = (
                field if array.dtype == storage_dtype(field) else replace(field, dtype=array.dtype)
            )
    return values.destination(path, field, value, ())


def _aligned_array(field: Field) -> NDArray[Any]:
    """JAX copies an array that is not aligned."""
    memory = np.empty(field.nbytes + CACHE_LINE, np.uint8)
    return np.ndarray(field.shape, storage_dtype(field), memory, -memory.ctypes.data % CACHE_LINE)


class Selection:
    """The fields that one ``fields=`` picks."""

    def __init__(self, fields: Fields, names: Iterable[str] | None) -> None:
        self._all_fields, declared = fields, list(leaves(fields))
        self._count, self.numbers = len(declared), picked(fields, names)
        self._leaves = [declared[number] for number in self.numbers]
        self._is_all = len(self.numbers) == self._count
        self._fields = nest(self._leaves)

    def destinations(self, given: object) -> list[NDArray[Any]]:
        """The caller's array for each picked field. Those for other fields are passed over."""
        if not self._is_all:
            given = _without_unpicked(given, self._all_fields, self._fields)
        return [_destination(*each) for each in values.matched(self._fields, given)]

    def new_arrays(self) -> list[NDArray[Any]]:
        """Each has memory of its own, so that keeping a small one does not keep the others."""
        return [_aligned_array(field) for _, field in self._leaves]

    def named(self, arrays: list[NDArray[Any]]) -> dict[str, Any]:
        return nest((path, array) for (path, _), array in zip(self._leaves, arrays, strict=True))

    def spread(self, arrays: list[NDArray[Any]]) -> tuple[NDArray[Any] | None, ...]:
        """One item for every field of the weights, with None for those that are not picked."""
        if self._is_all:
            return tuple(arrays)
        return tuple(map(dict(zip(self.numbers, arrays, strict=True)).get, range(self._count)))


def _without_unpicked(given: Any, fields: Any, wanted: Any) -> object:
    """Drops the entries for fields that are not picked. Unknown names stay, to be reported."""
    if isinstance(fields, Field):
        return given
    members = to_mapping(given)
    if members is None and isinstance(given, tuple | list) and "0" in fields:
        members = values.by_place(given)
    if members is None:
        return given
    return {
        name: _without_unpicked(value, fields[name], wanted[name]) if name in wanted else value
        for name, value in members.items()
        if name in wanted or name not in fields
    }
