"""Turns a spec file into specs. Its keys are the arguments of the Python interface."""

from __future__ import annotations

import contextlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shmbuf.budget.backing import checked_backing
from shmbuf.budget.limits.declared import cap_bytes
from shmbuf.budget.limits.disk import store_path
from shmbuf.cli.data_file import read_data
from shmbuf.errors import SchemaError
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.fields import MAX_DIMENSIONS, Field
from shmbuf.spec.options import OPTION_TYPES
from shmbuf.spec.presets import appo, offpolicy
from shmbuf.spec.specs import KINDS, Spec, Specs
from shmbuf.support.arguments import one_of, whole_number
from shmbuf.support.sizes import parse_count, parse_number, parse_reserve
from shmbuf.support.text import listing, printable, suggestion

VERSION = 1
STOCK_LAYOUTS: dict[str, Callable[..., dict[str, Spec]]] = {"offpolicy": offpolicy, "appo": appo}

_PLAN_OPTIONS = ("processes", "reserve", "guard", "backing", "store", "max_disk")
_FIELD_KEYS = tuple(inspect.signature(Field).parameters)
_FLAGS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_OFTEN_THOUSANDS = ("bound", "tolerance")
# The words that stand for None, since TOML has no null.
_NOTHING = ("", "none", "null")


class SpecFile(NamedTuple):
    specs: Specs
    plan_options: dict[str, Any]


def read_spec_file(path: str) -> SpecFile:
    with _at("standard input" if path == "-" else path):
        top = _table(read_data(path))
        version = _count(top.get("version", VERSION), "version")
        if version != VERSION:
            raise SchemaError(
                f"it has version {version}, and this shmbuf reads version {VERSION}; upgrade shmbuf"
            )
        _check_keys(top, ("version", *STOCK_LAYOUTS, "buffers", *_PLAN_OPTIONS))
        return SpecFile(_specs(top), _plan_options(top))


@contextlib.contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise SchemaError(printable(f"{place:.300}: {error}")) from None


def _plan_options(top: dict[str, Any]) -> dict[str, Any]:
    readers: dict[str, Callable[[Any, str], object]] = {
        "processes": _count,
        "reserve": lambda value, key: parse_reserve(str(value), key),
        "guard": _flag,
        "backing": lambda value, key: checked_backing(value),
        "store": _store,
        "max_disk": lambda value, key: cap_bytes(str(value), key),
    }
    given = {key: top[key] for key in readers if not _is_nothing(top.get(key))}
    return {key: readers[key](value, key) for key, value in given.items()}


def _store(value: object, name: str) -> str:
    """A path, in which variables such as ``$SCRATCH`` are expanded."""
    if isinstance(value, str) and not value.isdecimal():
        # YAML's `store: false` arrives as text, and is as little a path as TOML's.
        value = _FLAGS.get(value.lower(), os.path.expandvars(value))
        if unset := re.search(r"\$[\w{][^/]*", str(value)):
            raise SchemaError(
                f"{name} has the variable {unset[0]:.100}, which is not set. Set it, or write the "
                "path out"
            )
    return store_path(value)


def _specs(top: dict[str, Any]) -> dict[str, Spec]:
    specs: dict[str, Spec] = {}
    for name, layout in STOCK_LAYOUTS.items():
        if name in top:
            with _at(name):
                specs |= _call(layout, top[name])
    with _at("buffers"):
        for key, described in _table(top.get("buffers") or {}).items():
            with _at(key):
                if key in specs:
                    raise SchemaError("the stock layout has a buffer of that name; rename this one")
                specs[key] = _buffer(key, dict(_table(described)))
    if not specs:
        raise SchemaError("it describes no buffer; add 'buffers', 'offpolicy' or 'appo'")
    return checked_specs(specs)


def _buffer(key: str, options: dict[str, Any]) -> Spec:
    if "kind" not in options and key not in KINDS:
        _check_keys(options, {"kind"}.union(*map(_parameters, KINDS.values())))
        raise SchemaError(f"'kind' is missing; it is one of {listing(KINDS)}")
    kind = one_of("kind", _word(options.pop("kind", key)), tuple(KINDS))
    spec: Spec = _call(KINDS[kind], options, ("kind",))
    return spec


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


def _call(function: Callable[..., Any], described: object, also: Iterable[str] = ()) -> Any:
    """Calls a spec's constructor with a table from the file as its arguments.

    Each value is parsed by its parameter's annotation, so a new option needs no change here.
    """
    table, parameters = _table(described), _parameters(function)
    _check_keys(table, (*parameters, *also))
    required = [name for name, p in parameters.items() if p.default is p.empty]
    if missing := [name for name in required if table.get(name) is None]:
        raise SchemaError(f"it needs {listing(missing)}")
    return function(**{k: _value(v, k, str(parameters[k].annotation)) for k, v in table.items()})


def _value(value: Any, name: str, annotation: str) -> object:
    if annotation.endswith("| None") and _is_nothing(value):
        return None
    if annotation == "Fields":
        with _at(name):
            return _fields(value)
    if name == "replay" and isinstance(value, dict):
        with _at(name):
            return {key: _real(share, key) for key, share in value.items()}
    if name in OPTION_TYPES:
        with _at(name):
            if isinstance(value, dict):
                return _call(OPTION_TYPES[name], value)
            return _call(OPTION_TYPES[name], {}) if _flag(value, "without options, it") else None
    if name == "shape":
        return _shape(value)
    if name == "stack":
        with _at(name):
            return {key: _count(depth, key) for key, depth in _table(value).items()}
    match annotation.removesuffix(" | None"):
        case "int":
            return _count(value, name)
        case "float":
            return _real(value, name)
        case "bool":
            return _flag(value, name)
    return _word(value) if name == "dtype" or annotation.startswith("Literal") else value


def _fields(group: object) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, described in _table(group).items():
        with _at(name):
            if described is None:
                raise SchemaError("it has no shape; write [] for a single number")
            if not isinstance(described, dict):
                fields[name] = Field(_shape(described))
            elif "fields" in described:
                _check_keys(described, ("fields",))
                fields[name] = _fields(described["fields"])
            else:
                _check_keys(described, (*_FIELD_KEYS, "fields"), " A group goes under 'fields'.")
                fields[name] = _call(Field, described)
    return fields


def _shape(shape: object) -> list[int]:
    """A list, a number, or a text such as ``(84, 84)`` or ``84x84``."""
    if isinstance(shape, str):
        text = shape.strip().lower()
        if text.startswith(("(", "[")) and text.endswith((")", "]")):
            shape = [size for size in text[1:-1].split(",") if size.strip()]
        elif "," in text or re.search(r"\d\s+\d", text) or text.startswith("0x"):
            raise SchemaError(f"the shape {shape!r:.100} is ambiguous; write a list, as in [3, 4]")
        else:
            shape = text.split("x")
    sizes = shape if isinstance(shape, list) else [shape]
    if len(sizes) > MAX_DIMENSIONS:
        raise SchemaError(f"a field has at most {MAX_DIMENSIONS} dimensions, got {len(sizes):,}")
    typed = ",".join(str(size).strip() for size in sizes)
    if split := re.search(r"(?<![^,])[1-9]\d{0,2}(,\d{3})*?(,0\d\d)(?!\d)", typed):
        raise SchemaError(
            f"the shape [{typed:.100}] is ambiguous: a comma starts another axis. Write a size "
            f"without one, as in {split[0].replace(',', '')}"
        )
    if re.search(r"\d\s+[1-9]", typed):
        raise SchemaError(
            f"the shape [{typed:.100}] is ambiguous: put a comma between axes, as in [3, 4], and "
            "no space inside a size"
        )
    return [_count(size, "each size in a shape") for size in sizes]


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _is_nothing(value: object) -> bool:
    return value is None or _word(value) in _NOTHING


def _count(value: object, name: str) -> int:
    return parse_count(value, name, 0) if isinstance(value, str) else whole_number(name, value, 0)


def _real(value: object, name: str) -> object:
    if isinstance(value, str) and "," in value:
        raise SchemaError(f"{name} is ambiguous: write {value!r:.100} with a point and no comma")
    if name in _OFTEN_THOUSANDS and re.fullmatch(r"[1-9]\d{0,2}\.\d00", str(value).strip()):
        raise SchemaError(
            f"{name} is ambiguous: in {value!r} the point could mark thousands or decimals. "
            f"Write {str(value).replace('.', '')}, or {float(str(value)):g}"
        )
    return parse_number(value, name) if isinstance(value, str) else value


def _flag(value: object, name: str) -> bool:
    if (flag := _FLAGS.get(str(value).strip().lower())) is None:
        raise SchemaError(f"{name} must be true or false, got {value!r:.100}")
    return flag


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SchemaError(f"expected keys with values, got {value!r:.100}")
    return value


def _check_keys(table: dict[str, Any], known: Iterable[str], remedy: str = "") -> None:
    known = sorted(known)
    for key in table:
        if key in _PLAN_OPTIONS and key not in known:
            raise SchemaError(f"{key!r} is for the whole arena, so put it at the top of the file")
        if key not in known:
            hint = suggestion(key.lower(), known) or f" The keys are {listing(known, 30)}."
            raise SchemaError(f"unknown key {key!r:.100}.{hint}{remedy}")
