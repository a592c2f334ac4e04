"""Turns fields into the integer tests that the scan kernel runs."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.format.words import REFERENCE_OFFSET_BITS
from shmbuf.spec.fields import FLOAT_DTYPES, Field, is_scanned, storage_dtype


class Placed(NamedTuple):
    """A field and its offset in a record, for the scan.

    The field is split into ``parts`` equal parts, such as envs, each of which can give one finding.
    If ``bit`` is set, the record has only a reference to a compressed value. That bit of the
    reference says whether the value is bad.
    """

    number: int
    field: Field
    offset: int
    parts: int = 1
    bit: int | None = None


def checklist(fields: Iterable[Placed]) -> _native.Checklist:
    checks: list[tuple[int, ...]] = []
    for number, field, offset, parts, bit in sorted(fields, key=lambda placed: placed.offset):
        if is_scanned(field) and (test := _test(field)):
            if bit is not None:
                checks.append((number, offset, 1, 1, 8, 0, 1 << REFERENCE_OFFSET_BITS + bit, 0))
                continue
            count = math.prod(field.shape)
            width = storage_dtype(field).itemsize
            checks.append((number, offset, count, count // parts, width, *test))
    return _native.Checklist(checks)


def _test(field: Field) -> tuple[int, int, int] | None:
    """Returns bias, mask and limit: bits are bad when ``(bits + bias) & mask > limit``."""
    dtype = storage_dtype(field)
    all_bits = (1 << 8 * dtype.itemsize) - 1
    bound = math.inf if field.bound is None else field.bound
    if field.dtype in FLOAT_DTYPES:
        return 0, all_bits >> 1, _largest_float_bits(field.dtype, bound)
    limit = int(bound)
    if dtype.kind == "u":
        return (0, all_bits, limit) if limit < all_bits else None
    return (limit, all_bits, 2 * limit) if 2 * limit < all_bits else None


def _largest_float_bits(dtype: str, bound: float) -> int:
    """Returns the bits of the bound, rounded to the dtype so that a value clipped to it passes."""
    if dtype == "bfloat16":
        return min((_largest_float_bits("float32", bound) + 0x8000) >> 16, 0x7F7F)
    largest = np.array(min(bound, float(np.finfo(dtype).max)), dtype)
    return int(largest.view(f"u{largest.itemsize}"))


def value_of(field: Field, bits: int) -> float:
    dtype = storage_dtype(field)
    return float(np.frombuffer(bits.to_bytes(16, "little"), dtype, 1)[0])


def element_of(field: Field, flat_index: int) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flat_index, field.shape))) if field.shape else ()
