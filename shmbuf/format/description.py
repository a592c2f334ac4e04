"""Specs as JSON, the form in which arenas and snapshots describe themselves."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.fields import Field, leaves, nest
from shmbuf.spec.options import Episodes, Pacing, Priority
from shmbuf.spec.specs import (
    KINDS,
    BatchSpec,
    ReplaySpec,
    RingSpec,
    Spec,
    Specs,
    WeightsSpec,
    declared_fields,
    kind_of,
)
from shmbuf.support.forking import importing

MAX_DESCRIPTION_BYTES = 8 << 20
LATEST_VERSION = 2  # of arenas and of snapshots

_OPTION_TYPES = {"episodes": Episodes, "priority": Priority, "pacing": Pacing}

# Format 1's keys, in the order stored. They are frozen: an attribute that a class gains later is
# not stored unless a new format lists it.
STORED_KEYS: dict[type, tuple[str, ...]] = {
    Field: ("shape", "dtype", "bound", "check"),
    ReplaySpec: (
        *("fields", "capacity", "writers", "envs_per_writer", "min_size"),
        *("episodes", "priority", "pacing"),
    ),
    BatchSpec: (
        *("replay", "batch_size", "updates_per_step"),
        *("n_step", "gamma", "beta", "length", "burn_in"),
    ),
    RingSpec: ("fields", "slots", "envs", "steps", "when_full", "writers"),
    WeightsSpec: ("fields",),
    Episodes: (
        *("reward", "terminated", "truncated", "next_of"),
        *("store_once", "stack", "pad", "mean_length"),
    ),
    Priority: ("alpha", "beta", "epsilon"),
    Pacing: ("samples_per_insert", "tolerance"),
}

# Format 2's keys. Each is stored only where it differs from its class's default.
LATER_KEYS: dict[type, tuple[str, ...]] = {
    ReplaySpec: ("pooled", "min_capacity", "max_bytes"),
    BatchSpec: ("stride", "full", "fields", "threads"),
    RingSpec: ("on_bad",),
    Field: ("compress", "mutable"),
    Priority: ("samplers",),
}


def check_version(version: int) -> None:
    if not 1 <= version <= LATEST_VERSION:
        raise CorruptSegment(
            f"it has format {version}, and this shmbuf reads up to format {LATEST_VERSION}; "
            "upgrade shmbuf"
        )


def version_of(specs: Specs) -> int:
    """The oldest format that can describe the specs."""
    parts: list[object] = list(specs.values())
    for spec in specs.values():
        parts += [getattr(spec, option, None) for option in _OPTION_TYPES]
        parts += [field for _, field in leaves(declared_fields(spec))]
        if isinstance(spec, BatchSpec) and not isinstance(spec.replay, str):
            return 2
    return 2 if any(map(_later_keys, parts)) else 1


def _later_keys(described: object) -> list[str]:
    return [
        key
        for kind, keys in LATER_KEYS.items()
        if isinstance(described, kind)
        for key in keys
        if getattr(described, key) != getattr(kind, key)
    ]


def encode_specs(specs: Specs) -> bytes:
    return encode_json(plain_specs(specs))


def plain_specs(specs: Specs) -> dict[str, Any]:
    return {key: {"kind": kind_of(spec), **_attributes(spec)} for key, spec in specs.items()}


def encode_json(plain: Mapping[str, Any]) -> bytes:
    encoded = json.dumps(plain, separators=(",", ":"), default=dict).encode()
    if len(encoded) > MAX_DESCRIPTION_BYTES:
        raise SchemaError("the specs take over 8 MiB to describe; use fewer or shorter names")
    return encoded


def _attributes(described: object) -> dict[str, Any]:
    plain = {}
    frozen = next(keys for kind, keys in STORED_KEYS.items() if isinstance(described, kind))
    for key in (*frozen, *_later_keys(described)):
        value = getattr(described, key)
        if key == "fields" and not isinstance(described, BatchSpec):
            value = [{"path": path, **_attributes(field)} for path, field in leaves(value)]
        elif key in _OPTION_TYPES and value is not None:
            value = _attributes(value)
        plain[key] = value
    return plain


@contextmanager
def decoding() -> Iterator[None]:
    """Turns whatever a damaged description raises into `CorruptSegment`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptSegment(f"its list of buffers is unusable: {error!r:.300}") from None


def decode_specs(encoded: bytes) -> dict[str, Spec]:
    """Reads a description of any format."""
    with importing:
        from shmbuf.format.migrate import upgrade_description

    with decoding():
        return specs_from_plain(upgrade_description(json.loads(encoded)))


def specs_from_plain(plain: Mapping[str, Any]) -> dict[str, Spec]:
    """Every value goes through the specs' own checks, so that nothing in a file is trusted."""
    return checked_specs({key: _spec(described) for key, described in plain.items()})


def _spec(plain: Mapping[str, Any]) -> Spec:
    options = dict(plain)
    spec_type = KINDS[options.pop("kind")]
    if "fields" in options and spec_type is not BatchSpec:
        options["fields"] = nest((tuple(f.pop("path")), Field(**f)) for f in options["fields"])
    for name, option_type in _OPTION_TYPES.items():
        if options.get(name) is not None:
            options[name] = option_type(**options[name])
    return spec_type(**options)
