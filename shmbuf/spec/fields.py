"""Fields, and the nested dicts that they come in."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from shmbuf.errors import SchemaError
from shmbuf.spec.foreign import dtype_name, to_mapping, to_numpy
from shmbuf.support.arguments import (
    MAX_BYTES,
    FrozenMap,
    ValueObject,
    flag,
    label,
    real_number,
    settle,
    whole_number,
)
from shmbuf.support.locks import importing
from shmbuf.support.text import listing, suggestion

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *FLOAT_DTYPES,
)
MAX_DIMENSIONS = 16
MAX_NESTING = 8
MAX_FIELDS = 4096

Path: TypeAlias = tuple[str, ...]
Fields: TypeAlias = Mapping[str, "Field | Fields"]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Field(ValueObject):
    """The shape and dtype of one named value, such as an observation or a reward.

    A spec takes a dict of fields, and such dicts can be nested. A nested dict is called a group.
    Options name a nested field by its path, as in ``"obs/camera"``.

    Args:
        shape: The shape of one value. A number stands for a vector, and the default is a scalar.
        dtype: bool, an integer type of 8 to 64 bits, float16, bfloat16, float32 or float64. Give
            its name, or a NumPy or torch dtype. The arrays of a bfloat16 field have the dtype
            ``ml_dtypes.bfloat16``.
        bound: The largest magnitude that is sound. The guard reports any larger one, as it reports
            NaN and Inf. Giving a bound turns the guard on.
        check: Whether the guard scans this field. Turn it off where Inf is normal, as in masked
            logits. ``bound`` then has no effect either.
        compress: Whether a replay buffer stores the values compressed, without loss. Their memory
            is then reserved as rows arrive. Other kinds of buffer ignore this.
        mutable: Whether `Replay.update` can change the value after its row was added. Other kinds
            of buffer ignore this.

    Raises:
        SchemaError: An argument is invalid, or both ``compress`` and ``mutable`` are set.

    Example:
        >>> shmbuf.Field((84, 84), "uint8").nbytes
        7056
        >>> shmbuf.Field(6, bound=1.0).shape
        (6,)
    """

    shape: tuple[int, ...]
    dtype: str
    bound: float | None
    check: bool
    compress: bool = False
    mutable: bool = False

    def __init__(
        self,
        shape: int | Sequence[int] = (),
        dtype: DTypeLike = "float32",
        *,
        bound: float | None = None,
        check: bool = True,
        compress: bool = False,
        mutable: bool = False,
    ) -> None:
        settle(
            self,
            shape=_checked_shape(shape),
            dtype=_dtype_name(dtype),
            bound=None if bound is None else real_number("bound", bound, above=True),
            check=flag("check", check),
            compress=flag("compress", compress),
            mutable=flag("mutable", mutable),
        )
        if self.nbytes > MAX_BYTES:
            raise SchemaError(f"a field of shape {self.shape} is larger than any machine can map")
        if self.bound is not None and self.dtype == "bool":
            raise SchemaError("a bool field cannot have a bound; leave bound out")
        if self.compress and self.mutable:
            raise SchemaError(
                "a field cannot be both compressed and mutable, since a new value might not fit "
                "where the old one lies; leave one out. Other fields can still be compressed"
            )

    @property
    def nbytes(self) -> int:
        """The size of one value in bytes, before any compression."""
        return math.prod(self.shape) * storage_dtype(self).itemsize


def _checked_shape(shape: Any) -> tuple[int, ...]:
    is_sequence = isinstance(shape, Sequence) and not isinstance(shape, str | bytes)
    sizes = list(shape) if is_sequence or getattr(shape, "ndim", None) else [shape]
    if len(sizes) > MAX_DIMENSIONS:
        raise SchemaError(f"a field has at most {MAX_DIMENSIONS} dimensions, got {len(sizes)}")
    return tuple(whole_number("each size in a field's shape", size, 0) for size in sizes)


def _dtype_name(dtype: Any) -> str:
    # As torch and TensorFlow spell their dtypes, and as a config file names those of a library.
    spelled = str(getattr(dtype, "name", dtype))
    if (bare := spelled.rpartition(".")[2]) in DTYPES:
        return bare
    try:
        name = np.dtype(dtype).name if isinstance(dtype, str | type | np.dtype) else None
    except (TypeError, ValueError, SyntaxError):
        name = None
    if name is None or name not in DTYPES:
        raise SchemaError(
            f"dtype must be one of {listing(DTYPES)}, got {dtype!r}.{suggestion(dtype, DTYPES)}"
        )
    return name


def storage_dtype(field: Field) -> np.dtype[Any]:
    return bfloat16_dtype() if field.dtype == "bfloat16" else np.dtype(field.dtype)


@functools.cache
def bfloat16_dtype() -> np.dtype[Any]:
    with importing:
        import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]


def is_scanned(field: Field) -> bool:
    can_be_bad = field.dtype in FLOAT_DTYPES or field.bound is not None
    return field.check and can_be_bad and field.nbytes > 0


def path_name(path: Path) -> str:
    """How a nested field is named in options, messages, events and dumps."""
    return "/".join(path)


def leaves(tree: Mapping[str, Any], prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Walks through a nested mapping, such as fields or a batch, in its own order.

    Args:
        tree: The mapping.
        prefix: Keys to put in front of every path.

    Yields:
        A pair for each value that is not itself a mapping: the tuple of keys that leads to it, and
        the value.
    """
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*prefix, key))
        else:
            yield (*prefix, key), value


def named_values(given: object, path: Path = ()) -> Iterator[tuple[str, object]]:
    """Each value of a user's nested mapping, with the name of the field that it is for."""
    if (members := to_mapping(given)) is None:
        yield path_name(path), given
    for name, value in (members or {}).items():
        yield from named_values(value, (*path, str(name)))


def nest(items: Iterable[tuple[Path, Any]]) -> dict[str, Any]:
    """Builds a nested dict from paths and values. It is the inverse of `leaves`.

    Args:
        items: Pairs of a tuple of keys and a value.

    Returns:
        The dict, with each value under its keys.
    """
    tree: dict[str, Any] = {}
    for path, value in items:
        group = tree
        for key in path[:-1]:
            group = group.setdefault(key, {})
        group[path[-1]] = value
    return tree


def freeze_fields(fields: object) -> Fields:
    frozen = _freeze_group(fields, ())
    names: set[str] = set()
    for path, _ in leaves(frozen):
        if path_name(path) in names:
            raise SchemaError(f"two fields are both called {path_name(path)!r}; rename one")
        names.add(path_name(path))
    if not any(field.nbytes for _, field in leaves(frozen)):
        raise SchemaError("every field has a size of 0 in its shape, so there is nothing to store")
    if len(names) > MAX_FIELDS:
        raise SchemaError(f"a buffer has at most {MAX_FIELDS:,} fields, got {len(names):,}")
    return frozen


def without_replay_options(fields: Fields) -> Fields:
    if not any(field.compress or field.mutable for _, field in leaves(fields)):
        return fields
    plain = ((path, replace(f, compress=False, mutable=False)) for path, f in leaves(fields))
    return freeze_fields(nest(plain))


def field_names(names: object, option: str = "fields") -> tuple[str, ...]:
    """Checks the form of an option that names fields. One name stands for a list of it."""
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Collection) or isinstance(names, bytes) or not len(names):
        raise SchemaError(
            f"{option} must be a list of names, such as ['obs', 'action']; got {names!r:.200}"
        )
    for name in names:
        if not isinstance(name, str):
            raise SchemaError(
                f"{option} must name each field by a string, with 'group/name' for a nested one; "
                f"got {name!r:.200}"
            )
    plain = map(str.__str__, names)
    return tuple(dict.fromkeys(sorted(plain) if isinstance(names, set | frozenset) else plain))


def picked(fields: Fields, names: Iterable[str] | None) -> list[int]:
    """Returns the indices of the fields that ``names`` selects, by field or group. None is all."""
    paths = [path for path, _ in leaves(fields)]
    if names is None:
        return list(range(len(paths)))
    members: dict[str, list[int]] = {}
    for number, path in enumerate(paths):
        for depth in range(1, len(path) + 1):
            members.setdefault(path_name(path[:depth]), []).append(number)
    numbers: set[int] = set()
    for name in names:
        if name not in members:
            raise SchemaError(
                f"there is no field {name!r:.300}; the fields are {listing(members)}."
                f"{suggestion(name, members)}"
            )
        numbers.update(members[name])
    return sorted(numbers)


def picked_along(fields: Fields, names: Iterable[str] | None, along: Iterable[str]) -> set[int]:
    """The numbers of the fields that ``along`` names, among those that ``names`` picks."""
    wanted, numbers = set(picked(fields, names)), set()
    for name in along:
        try:
            members = wanted.intersection(picked(fields, [name]))
        except SchemaError as error:
            raise SchemaError(f"along must name fields, but {error}") from None
        if not members:
            raise SchemaError(
                f"along names {name!r:.300}, which fields= leaves out; add it to fields, or remove "
                "it from along"
            )
        numbers |= members
    return numbers


def for_each_step(field: Field, steps: int) -> Field:
    """Returns the field with a leading axis of steps, as a sample has it if ``along`` names it."""
    return Field((steps, *field.shape), field.dtype)


def _freeze_group(given: object, path: Path) -> Fields:
    if not (group := to_mapping(given)):
        what = f"field {path_name(path)!r} must be a Field or" if path else "fields must be"
        raise SchemaError(
            f"{what} a non-empty dict of Fields, such as {{'obs': Field((17,))}}; "
            f"got {given!r:.200}"
        )
    if len(path) >= MAX_NESTING:
        raise SchemaError(f"fields nest at most {MAX_NESTING} deep; {path_name(path)!r} is deeper")
    frozen: dict[str, Field | Fields] = {}
    for key, value in group.items():
        name = label("a field's name", key)
        frozen[name] = value if isinstance(value, Field) else _freeze_group(value, (*path, name))
    return FrozenMap(frozen)


def fields_like(example: Mapping[str, Any], *, batched: bool = False) -> dict[str, Any]:
    """Makes the fields for a spec from one example transition.

    Args:
        example: A dict of arrays, tensors or numbers, which may be nested. Arrays keep their dtype,
            and Python floats become float32.
        batched: Whether axis 0 of every value counts rows. That axis is then left out of the
            shapes.

    Returns:
        A `Field` for each value, nested as the example is.

    Raises:
        SchemaError: The example is empty, or has a value that no field can hold, such as a string.

    Example:
        >>> fields = shmbuf.fields_like({"obs": np.zeros(17, np.float32), "reward": 0.0})
        >>> fields["obs"].shape, fields["reward"].dtype
        ((17,), 'float32')
    """
    if not (parts := to_mapping(example)):
        raise SchemaError(f"the example must be a non-empty dict of values, got {example!r:.200}")
    return nest(_fields_like(parts, (), batched))


def _fields_like(
    parts: Mapping[str, Any], prefix: Path, batched: bool
) -> Iterator[tuple[Path, Field]]:
    for key, value in parts.items():
        path = (*prefix, key)
        try:
            if not isinstance(value, Mapping):
                yield path, _field_like(value, batched)
                continue
        except (ValueError, TypeError, RuntimeError) as error:
            # A named tuple of numbers is an array, and one of anything else is a group.
            if to_mapping(value) is None:
                raise SchemaError(
                    f"no field can hold the example's {path_name(path)!r}: {error}"
                ) from None
        yield from _fields_like(to_mapping(value) or {}, path, batched)


def _field_like(value: object, batched: bool) -> Field:
    array = to_numpy(value)
    if batched and array.ndim == 0:
        raise SchemaError("batched=True needs a leading axis")
    if dtype_name(value) == "bfloat16":
        return Field(array.shape[batched:], "bfloat16")
    python_floats = array.dtype.kind == "f" and not hasattr(value, "dtype")
    return Field(array.shape[batched:], "float32" if python_floats else array.dtype)
