"""Specs as JSON, the form in which arenas and snapshots describe themselves."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.spec.fields import Field, leaves, nest
from shmbuf.spec.options import Episodes, Pacing, Priority
from shmbuf.spec.specs import KINDS, Spec, Specs, checked_specs, kind_of

MAX_DESCRIPTION_BYTES = 8 << 20

_OPTION_TYPES = {"episodes": Episodes, "priority": Priority, "pacing": Pacing}


def encode_specs(specs: Specs) -> bytes:
    plain = {key: {"kind": kind_of(spec), **_attributes(spec)} for key, spec in specs.items()}
    encoded = json.dumps(plain, separators=(",", ":"), default=dict).encode()
    if len(encoded) > MAX_DESCRIPTION_BYTES:
        raise SchemaError("the specs take over 8 MiB to describe; use fewer or shorter names")
    return encoded


def _attributes(described: Any) -> dict[str, Any]:
    plain = {}
    for attribute in dataclasses.fields(described):
        value = getattr(described, attribute.name)
        if attribute.name == "fields":
            value = [{"path": path, **_attributes(field)} for path, field in leaves(value)]
        elif dataclasses.is_dataclass(value):
            value = _attributes(value)
        plain[attribute.name] = value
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
