"""Checks and converts what callers hand in. Nothing is written until all of it has passed."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.errors import SchemaError
from shmbuf.format.slots import slot_format
from shmbuf.spec.fields import (
    FLOAT_DTYPES,
    Field,
    Fields,
    Path,
    bfloat16_dtype,
    leaves,
    nest,
    path_name,
    storage_dtype,
)
from shmbuf.spec.foreign import to_mapping, to_numpy
from shmbuf.support.text import listing, suggestion

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Values may move to a kind of the same or a higher rank.
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2}


def matched(fields: Fields, given: object, prefix: Path = ()) -> Iterator[tuple[Path, Field, Any]]:
    """Pairs every field with its value, in the order declared."""
    where = f" in {path_name(prefix)!r}" if prefix else ""
    values = to_mapping(given)
    if values is None and isinstance(given, tuple | list) and "0" in fields:
        values = by_place(given)
    if values is None:
        raise SchemaError(
            f"expected a dict with the fields {listing(fields)}{where}, got {type(given).__name__}"
        )
    missing = [name for name in fields if name not in values]
    unknown = [name for name in values if name not in fields and not _is_empty(values[name])]
    if missing or unknown:
        faults = [f"missing {listing(missing)}"] if missing else []
        faults += [f"unknown {listing(unknown)}"] if unknown else []
        hint = suggestion(unknown[0], missing) if unknown else ""
        raise SchemaError(
            f"expected the fields {listing(fields)}{where}, got {listing(values)}: "
            f"{' and '.join(faults)}.{hint}"
        )
    for name, field in fields.items():
        if isinstance(field, Field):
            yield (*prefix, name), field, values[name]
        else:
            yield from matched(field, values[name], (*prefix, name))


def by_place(parts: Sequence[Any]) -> dict[str, Any]:
    """Names the parts as the fields of a Tuple space are named."""
    return {str(place): part for place, part in enumerate(parts)}


def as_dict(given: object) -> dict[Any, Any] | None:
    """Returns a group's members as a dict, for the native code, or None if Python must do it."""
    parts = to_mapping(given)
    if parts is None and isinstance(given, tuple | list):
        return by_place(given)
    return parts if parts is None or type(parts) is dict else {key: parts[key] for key in parts}


def nesting(fields: Field | Fields, key: str = "") -> tuple[tuple[str, int], ...]:
    """Flattens the tree of fields for the native code, as each key with its number of members.

    The keys are interned, so that looking one up in the user's dict mostly compares only pointers.
    """
    members = {} if isinstance(fields, Field) else fields
    below = (node for name, member in members.items() for node in nesting(member, name))
    return (sys.intern(key), len(members)), *below


def _is_empty(value: object) -> bool:
    """Whether it is a group with no value in it, which `fields_like` leaves out."""
    parts = to_mapping(value)
    return parts is not None and all(map(_is_empty, parts.values()))


def as_array(what: str, value: object) -> NDArray[Any]:
    """Reads any library's array, a list or a scalar as a NumPy array.

    Args:
        what: What an error calls the value, such as ``"field 'obs'"``.
        value: The value. If it is on a GPU, it is copied to the host.

    Returns:
        The array, which shares the value's memory where it can. bfloat16 and float8 become float32.

    Raises:
        SchemaError: The value cannot be read as an array.
    """
    if type(value) is np.ndarray and value.dtype.isbuiltin == 1:
        return value
    try:
        return to_numpy(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(f"{what} cannot be read as an array: {error}") from None


def converted(
    path: Path, field: Field, value: object, leading: tuple[int, ...], guarded: bool = False
) -> NDArray[Any]:
    """Casts a value to the field's dtype. Its shape must be ``leading + field.shape``.

    A cast may round a value, and is refused if it would change it in any other way. In a
    ``guarded`` buffer a value may overflow to Inf, because the guard will report it.
    """
    what = f"field {path_name(path)!r}"
    shape, dtype = (*leading, *field.shape), storage_dtype(field)
    array = value if type(value) is np.ndarray and value.dtype == dtype else as_array(what, value)
    if array.shape != shape:
        raise SchemaError(
            f"{what}: expected shape {shape}, got {array.shape}. Values are never broadcast"
        )
    if array.dtype == dtype:
        return array
    if not array.size:
        return np.empty(shape, dtype)
    _check_kind(what, field, array)
    if field.dtype in FLOAT_DTYPES:
        return _as_floats(what, array, dtype, may_overflow=guarded and field.check)
    if not np.can_cast(array.dtype, dtype):
        low, high, limits = int(array.min()), int(array.max()), np.iinfo(dtype)
        if low < limits.min or high > limits.max:
            raise SchemaError(
                f"{what}: expected dtype {field.dtype}, got {array.dtype} with values from {low} "
                f"to {high}, which do not fit; declare a wider dtype"
            )
    return array.astype(dtype)


def _check_kind(what: str, field: Field, array: NDArray[Any]) -> None:
    if field.dtype == "bfloat16" and array.dtype.name in ("uint16", "int16"):
        raise SchemaError(
            f"{what}: expected dtype bfloat16, got {array.dtype}, which could be its bits or whole "
            "numbers; use .view(ml_dtypes.bfloat16) for bits, or .astype('float32') for numbers"
        )
    kind = "f" if field.dtype in FLOAT_DTYPES else storage_dtype(field).kind
    if _RANKS.get(array.dtype.kind, 3) > _RANKS[kind]:
        hint = " (as for None, or an integer of over 64 bits)" * (array.dtype == object)
        raise SchemaError(
            f"{what}: expected dtype {field.dtype}, got {array.dtype}{hint}, which could lose "
            "information; convert it yourself, or declare another dtype"
        )


def _as_floats(
    what: str, array: NDArray[Any], dtype: np.dtype[Any], may_overflow: bool
) -> NDArray[Any]:
    overflows: list[object] = []
    with np.errstate(all="ignore", over="call", call=lambda *report: overflows.append(report)):
        if dtype.kind == "f":
            result = array.astype(dtype)
        else:
            # bfloat16 is rounded by way of float32, as torch does it. ml_dtypes may not report an
            # overflow, so look for the bits of Inf.
            result = array.astype(np.float32, copy=False).astype(dtype)
            overflows += [True] * bool((result.view(np.uint16) & 0x7FFF == 0x7F80).any())
        if overflows and not may_overflow and (lost := np.isinf(result) & np.isfinite(array)).any():
            raise SchemaError(
                f"{what}: {array[lost][0]} is too large for {dtype}, and would be stored as Inf; "
                "clip it, or declare a wider dtype. Nothing was stored"
            )
    return result


def memory_of(value: Any) -> Any:
    """Views a CPU tensor as a NumPy array."""
    if not (getattr(value, "is_cpu", False) and (torch := sys.modules.get("torch"))):
        return value
    if value.dtype == torch.bfloat16:
        return value.detach().view(torch.int16).numpy().view(bfloat16_dtype())
    return value.detach().numpy()


def destination(path: Path, field: Field, value: object, leading: tuple[int, ...]) -> NDArray[Any]:
    """Checks an array of the caller's that a field is to be copied into, and returns it."""
    shape, dtype = (*leading, *field.shape), storage_dtype(field)
    if type(value) is not np.ndarray or value.dtype != dtype:
        value = memory_of(value)
    if not isinstance(value, np.ndarray):
        found = type(value).__name__
    elif (value.shape, value.dtype) != (shape, dtype):
        found = f"{value.dtype} {value.shape}"
    elif not value.flags.writeable:
        found = "a read-only one"
    else:
        return value
    raise SchemaError(
        f"field {path_name(path)!r}: expected a writable NumPy array or CPU tensor of "
        f"{dtype} {shape}, got {found}"
    )


def per_row(name: str, value: object, count: int, kinds: str, spread: bool = False) -> NDArray[Any]:
    """Checks that there is one value for each row. ``spread`` also allows a scalar or a column."""
    array = as_array(name, value)
    if spread and array.shape in ((), (count, 1)):
        array = np.broadcast_to(array.reshape(-1), count)
    if array.shape != (count,) or (array.dtype.kind not in kinds and count):
        kind = {"b": "bools", "iu": "integers"}.get(kinds, "numbers")
        raise SchemaError(
            f"{name}: expected {kind} of shape ({count},), got {array.dtype} {array.shape}"
        )
    return array


def priorities(name: str, value: object, count: int) -> NDArray[np.float32]:
    array = as_array(name, value)
    if (ready := _native.magnitudes(array, count)) is not None:
        return ready
    array = per_row(name, array, count, "fiu", spread=True)
    if not (finite := np.isfinite(array)).all():
        row = int(finite.argmin())
        raise SchemaError(
            f"{name} must be finite, got {array[row]} for row {row}; nothing was changed"
        )
    magnitudes = np.minimum(np.abs(array, dtype=np.float64), np.finfo(np.float32).max)
    return np.asarray(magnitudes, dtype=np.float32)


def field_view(memory: NDArray[np.uint8], offset: int, field: Field) -> NDArray[Any]:
    """Views one field of the records in the last axis of ``memory``, keeping the other axes."""
    part = memory[..., offset : offset + field.nbytes].view(storage_dtype(field))
    return part.reshape((*memory.shape[:-1], *field.shape))


def slot_fields(fields: Fields, memory: NDArray[np.uint8]) -> dict[str, Any]:
    """Views the bytes of a ring's slot, or of a copy of weights, as its fields."""
    placed = zip(leaves(fields), slot_format(fields)[0], strict=True)
    return nest((path, field_view(memory, offset, field)) for (path, field), offset in placed)
