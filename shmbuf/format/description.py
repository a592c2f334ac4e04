"""Specs as JSON, the form in which arenas and snapshots describe themselves."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.fields import Field, leaves, nest
from shmbuf.spec.options import OPTION_TYPES
from shmbuf.spec.specs import (
    KINDS,
    Spec,
    Specs,
    field_arguments,
    kind_of,
)
from shmbuf.support.locks import importing

MAX_DESCRIPTION_BYTES = 8 << 20
FORMAT_VERSION = 3  # of arenas and of snapshots


def check_version(version: int) -> None:
    if not 1 <= version <= FORMAT_VERSION:
        raise CorruptSegment(
            f"it has format {version}, and this shmbuf reads up to format {FORMAT_VERSION}; "
            "upgrade shmbuf"
        )


def encode_specs(specs: Specs) -> bytes:
    """Writes specs as JSON, which `decode_specs` of this and every later release can read.

    Args:
        specs: The specs, by key.

    Returns:
        The JSON, encoded as UTF-8.

    Raises:
        SchemaError: The JSON would take more than 8 MiB.
    """
    return encode_json(plain_specs(specs))


def plain_specs(specs: Specs) -> dict[str, Any]:
    return {key: {"kind": kind_of(spec), **_attributes(spec)} for key, spec in specs.items()}


def encode_json(plain: Mapping[str, Any]) -> bytes:
    encoded = json.dumps(plain, separators=(",", ":"), default=dict).encode()
    if len(encoded) > MAX_DESCRIPTION_BYTES:
        raise SchemaError("the specs take over 8 MiB to describe; use fewer or shorter names")
    return encoded


def _attributes(described: object) -> dict[str, Any]:
    """Every argument is stored, so that a later change of its default cannot reinterpret it."""
    plain = {}
    ours = (Field, *OPTION_TYPES.values(), *KINDS.values())  # and not a user's subclass
    kind: Any = next(kind for kind in ours if isinstance(described, kind))
    for key in (field.name for field in dataclasses.fields(kind)):
        value = getattr(described, key)
        if key in field_arguments(kind):
            value = [{"path": path, **_attributes(field)} for path, field in leaves(value)]
        elif key in OPTION_TYPES and value is not None:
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
    """Reads specs that `encode_specs` wrote, in this release or an earlier one.

    Args:
        encoded: The JSON.

    Returns:
        The specs, by key.

    Raises:
        CorruptSegment: The JSON is damaged, or does not describe valid specs.
    """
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
    for name in field_arguments(spec_type):
        options[name] = nest((tuple(f.pop("path")), Field(**f)) for f in options[name])
    for name, option_type in OPTION_TYPES.items():
        if options.get(name) is not None:
            options[name] = option_type(**options[name])
    return spec_type(**options)
