"""Specs as JSON, the form in which arenas and snapshots describe themselves."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from shmbuf.errors import CorruptSegment, SchemaError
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
    checked_specs,
    kind_of,
)

MAX_DESCRIPTION_BYTES = 8 << 20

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


def encode_specs(specs: Specs) -> bytes:
    plain = {key: {"kind": kind_of(spec), **_attributes(spec)} for key, spec in specs.items()}
    encoded = json.dumps(plain, separators=(",", ":"), default=dict).encode()
    if len(encoded) > MAX_DESCRIPTION_BYTES:
        raise SchemaError("the specs take over 8 MiB to describe; use fewer or shorter names")
    return encoded


def _attributes(described: object) -> dict[str, Any]:
    plain = {}
    for key in next(keys for kind, keys in STORED_KEYS.items() if isinstance(described, kind)):
        value = getattr(described, key)
        if key == "fields":
            value = [{"path": path, **_attributes(field)} for path, field in leaves(value)]
        elif key in _OPTION_TYPES and value is not None:
            value = _attributes(value)
        plain[key] = value
    return plain


def decode_specs(encoded: bytes) -> dict[str, Spec]:
    """Every value goes through the specs' own checks, so that nothing in a file is trusted."""
    try:
        return checked_specs({key: _spec(plain) for key, plain in json.loads(encoded).items()})
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CorruptSegment(f"its list of buffers is unusable: {error!r:.300}") from None


def _spec(plain: Mapping[str, Any]) -> Spec:
    options = dict(plain)
    spec_type = KINDS[options.pop("kind")]
    if "fields" in options:
        options["fields"] = nest((tuple(f.pop("path")), Field(**f)) for f in options["fields"])
    for name, option_type in _OPTION_TYPES.items():
        if options.get(name) is not None:
            options[name] = option_type(**options[name])
    return spec_type(**options)
