"""Checks of single arguments, and the immutable objects that keep the checked values."""

from __future__ import annotations

import enum
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from shmbuf.errors import SchemaError
from shmbuf.support.text import listing, suggestion

# More than any machine can map, and small enough that no sum of sizes overflows 63 bits.
MAX_BYTES = 1 << 56

_Value = TypeVar("_Value")
DEFAULT_DIRECTORY = "/dev/shm"


def _plain(value: Any) -> object:
    """Unwraps a number or a bool that comes from a config file or an array library."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, str):
        # YAML 1.1, and so PyYAML, takes 1e6 and 1e-6 for text.
        is_number = re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)[eE][+-]?\d+", value, re.ASCII)
        return float(value) if is_number else value
    return value.item() if getattr(value, "ndim", None) == 0 and hasattr(value, "item") else value


def whole_number(name: str, value: object, least: int = 1, most: int = MAX_BYTES) -> int:
    """Checks that an argument is a whole number within a range.

    Args:
        name: What an error calls the argument.
        value: The argument. A NumPy or torch scalar passes, and so does a whole float such as
            ``1e6``. A bool does not.
        least: The smallest value allowed.
        most: The largest value allowed.

    Returns:
        The value as an int.

    Raises:
        SchemaError: The value is not a whole number, or is out of range.
    """
    value = _plain(value)
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SchemaError(f"{name} must be a whole number, got {value!r}")
    number = int(value)
    if number < least:
        raise SchemaError(f"{name} must be at least {least:,}, got {number:,}")
    if number > most:
        shown = f"{number:,}" if number.bit_length() < 128 else "a far larger number"
        raise SchemaError(f"{name} must be at most {most:,}, got {shown}")
    return number


def real_number(
    name: str, value: object, least: float = 0.0, most: float = math.inf, *, above: bool = False
) -> float:
    """Checks that an argument is a finite number within a range.

    Args:
        name: What an error calls the argument.
        value: The argument. A NumPy or torch scalar passes. A bool does not.
        least: The smallest value allowed.
        most: The largest value allowed.
        above: Whether ``least`` itself is refused too.

    Returns:
        The value as a float.

    Raises:
        SchemaError: The value is not a finite number, or is out of range.
    """
    value = _plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise SchemaError(f"{name} must be a number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and least <= number <= most) or (above and number == least):
        low = f"above {least:g}" if above else f"at least {least:g}"
        high = f" and at most {most:g}" if most < math.inf else ""
        raise SchemaError(f"{name} must be a finite number {low}{high}, got {number!r}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(plain := _plain(value), int) or plain not in (0, 1):
        raise SchemaError(f"{name} must be True or False, got {value!r}")
    return bool(plain)


def one_of(name: str, value: object, choices: Sequence[str]) -> str:
    if isinstance(value, enum.Enum):  # how a structured config spells a choice
        value = value.value if isinstance(value.value, str) else value.name
    if not isinstance(value, str) or value not in choices:
        raise SchemaError(
            f"{name} must be one of {listing(choices)}, got {value!r}.{suggestion(value, choices)}"
        )
    return str(value)


def label(what: str, value: object) -> str:
    """Checks the name of a field or a buffer."""
    if not isinstance(value, str) or not 0 < len(value) <= 255:
        raise SchemaError(f"{what} must be a string of 1 to 255 characters, got {value!r:.300}")
    return str.__str__(value)  # str() of a str Enum is its qualified name


def settle(frozen: object, **values: object) -> None:
    """Stores checked values on a frozen dataclass, from its ``__post_init__``."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


class ValueObject:
    """Gives a frozen dataclass the usual ``==``, hash and repr, which go by its fields.

    Declare the class with ``eq=False, repr=False``. Otherwise `dataclasses` compiles those three
    methods for each class, and every actor pays for that when it imports shmbuf.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def _values(self) -> tuple[object, ...]:
        return tuple([getattr(self, name) for name in self.__dataclass_fields__])

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self._values() == other._values()

    def __hash__(self) -> int:
        return hash(self._values())

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in self.__dataclass_fields__)
        return f"{type(self).__qualname__}({', '.join(shown)})"


class FrozenMap(Mapping[str, _Value]):
    """An immutable dict, so that a spec can be hashed and cannot change after its checks."""

    def __init__(self, items: Mapping[str, _Value]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> _Value:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def resolve_directory(directory: str | os.PathLike[str] | None = None) -> str:
    """The argument, else ``SHMBUF_DIR``, else /dev/shm, as an absolute path."""
    chosen = directory or os.environ.get("SHMBUF_DIR") or DEFAULT_DIRECTORY
    return os.path.abspath(os.path.expanduser(os.fsdecode(chosen)))
