"""Reads other libraries' arrays and containers as NumPy arrays and dicts. It imports none."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


def dtype_name(value: object) -> str:
    """The name of an array's dtype as NumPy or ml_dtypes spells it, or ``""``."""
    dtype = getattr(value, "dtype", "")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def to_numpy(value: Any) -> NDArray[Any]:
    """The array on the host, without a copy where it is there already.

    Floats that NumPy lacks, such as bfloat16 and float8, become float32, which holds them exactly.
    """
    if type(value) is not np.ndarray:
        value = _on_host(value)
        _refuse_masked(value)
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):
        if not isinstance(value, list | tuple):
            raise
        array = np.asarray([to_numpy(part) for part in value])
    is_narrow = array.dtype.isbuiltin == 2 and "float" in array.dtype.name
    return array.astype(np.float32) if is_narrow else array


def _refuse_masked(value: Any) -> None:
    """`np.asarray` would drop the mask, and give whatever lies under it."""
    if isinstance(value, list | tuple):
        if not set(map(type, value)) <= {int, float, bool}:
            for part in value:
                _refuse_masked(part)
    elif (masked := sys.modules.get("numpy.ma")) and masked.is_masked(value):
        raise ValueError("some of its values are masked; give them a value with .filled()")


@functools.cache
def _is_narrow(torch_dtype: object) -> bool:
    return str(torch_dtype).removeprefix("torch.").startswith(("bfloat", "float8"))


def _from_torch(tensor: Any) -> Any:
    if _is_narrow(tensor.dtype):
        tensor = tensor.float()
    if getattr(tensor, "is_cpu", False) and not tensor.requires_grad:
        try:
            return tensor.numpy()  # `force` doubles its time
        except RuntimeError:  # a view that is negated or conjugated
            pass
    return tensor.numpy(force=True)


def _on_host(value: Any) -> Any:
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):  # a torch tensor
        return _from_torch(value)
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return value.get()
    if hasattr(value, "numpy") and not hasattr(value, "__array__"):  # Warp
        return value.numpy()
    return value


def to_mapping(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, a named tuple, a dataclass or a record array, or else None."""
    if isinstance(value, dict):
        return value
    if isinstance(value, type):
        return None
    if callable(getattr(value, "keys", None)):
        # Iterating over a TensorDict gives its rows, and a tensorclass is indexed by row only.
        part = value.get if dataclasses.is_dataclass(value) and hasattr(value, "get") else None
        return {key: part(key) if part else value[key] for key in value.keys()}  # noqa: SIM118
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return None
