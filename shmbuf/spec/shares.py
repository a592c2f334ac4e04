"""The checks of a double buffer that mixes several replay buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from shmbuf.errors import SchemaError
from shmbuf.spec.columns import resolve_parts
from shmbuf.spec.fields import Fields, Path, leaves, path_name, picked
from shmbuf.spec.foreign import to_mapping
from shmbuf.spec.options import Episodes
from shmbuf.support.arguments import FrozenMap, label, real_number

_SUM_TOLERANCE = 1e-6  # enough for shares that were float32


class Shares(FrozenMap[float]):
    """Shares by key. Their order matters for equality, since `Batch.sources` counts in it."""

    def __eq__(self, other: object) -> bool:
        same_order = not isinstance(other, Shares) or list(self) == list(other)
        return same_order and super().__eq__(other)

    __hash__ = FrozenMap.__hash__

    def __setitem__(self, key: str, share: float) -> None:
        raise TypeError("shares change together: assign a whole dict to batches.shares")


def checked_shares(given: object) -> Mapping[str, float]:
    if not (entries := to_mapping(given)):
        raise SchemaError(
            f"shares must be a dict such as {{'online': 0.5, 'demos': 0.5}}, got {given!r:.200}"
        )
    shares = {}
    for key, share in entries.items():
        name = label("the key of a BatchSpec's replay buffer", key)
        shares[name] = real_number(f"the share of {name!r}", share)
    if abs((total := math.fsum(shares.values())) - 1) > _SUM_TOLERANCE:
        raise SchemaError(
            f"shares must add up to 1, and {shares!r:.300} add up to {total:g}; "
            "divide each by their sum"
        )
    return Shares(shares)


def check_sources_agree(
    key: str, sources: Mapping[str, tuple[Fields, Episodes | None]], names: Iterable[str] | None
) -> None:
    """Raises unless the sources' samples have the same fields. Their storage may differ."""
    (first, expected), *others = ((name, _sampled(*form, names)) for name, form in sources.items())
    for other, found in others:
        for path in expected | found:
            if expected.get(path) != found.get(path):
                raise SchemaError(
                    f"{key!r} mixes buffers whose fields differ: {path_name(path)!r} is "
                    f"{expected.get(path, 'missing')} in {first!r}, and "
                    f"{found.get(path, 'missing')} in {other!r}. Declare them alike, or pick "
                    "those that agree with fields="
                )


def _sampled(
    fields: Fields, episodes: Episodes | None, names: Iterable[str] | None
) -> dict[Path, str]:
    stacks, declared = resolve_parts(fields, episodes).stacks, list(leaves(fields))
    forms = {}
    for number in picked(fields, names):
        path, field = declared[number]
        frames = (stacks[number],) if number in stacks else ()
        forms[path] = f"{field.dtype} {(*frames, *field.shape)}"
    return forms
