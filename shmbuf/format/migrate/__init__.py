"""Reads what earlier releases stored, in formats 1 and 2. No other package knows those formats.

This module upgrades descriptions and pickles. That is all that an old snapshot needs, since it has
a subset of today's records. `arenas` reads kept arenas.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Path, bfloat16_dtype, leaves, nest
from shmbuf.spec.naming import Time, parse_name
from shmbuf.spec.specs import ReplaySpec, Specs, is_compressed

# Old descriptions and pickles leave out these arguments, which then had these values.
OLD_DEFAULTS: dict[str, dict[str, Any]] = {
    "Field": {"compress": False, "mutable": False},
    "ReplaySpec": {"pooled": False, "min_capacity": None, "max_bytes": None},
    "BatchSpec": {"along": None, "stride": 1, "full": False, "fields": None, "threads": 1},
    "RingSpec": {"on_bad": "drop"},
    "Priority": {"samplers": 1},
    "Episodes": {"last_step": (), "check_continuity": False},
}
_CLASS_NAMES = {"replay": "ReplaySpec", "batches": "BatchSpec", "ring": "RingSpec"}


def upgrade_description(plain: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the specs in a description the arguments that an earlier release left out."""
    return {key: _upgrade_spec(described) for key, described in plain.items()}


def _upgrade_spec(described: Mapping[str, Any]) -> dict[str, Any]:
    spec = {**OLD_DEFAULTS.get(_CLASS_NAMES.get(described["kind"], ""), {}), **described}
    if spec["kind"] != "batches" and "fields" in spec:
        spec["fields"] = [OLD_DEFAULTS["Field"] | field for field in spec["fields"]]
    if spec["kind"] == "replay" and any(field["compress"] for field in spec["fields"]):
        spec |= _old_elasticity(described)
    if (episodes := spec.get("episodes")) and _is_old(episodes):
        paths = [tuple(field["path"]) for field in spec["fields"]]
        spec["episodes"] = {**episodes, "next_of": _old_pairs(episodes["next_of"], paths)}
    for option in ("episodes", "priority"):
        if spec.get(option) is not None:
            spec[option] = OLD_DEFAULTS[option.title()] | spec[option]
    return spec


def _old_elasticity(described: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps an old spec with a compressed field elastic, as it was in its own release.

    Its capacity could be far too large to reserve. Today's descriptions have every argument, and so
    are left alone.
    """
    if "min_capacity" in described or "max_bytes" in described:
        return {}
    return {"min_capacity": described["min_size"], "pooled": True}


def _is_old(episodes: Mapping[str, Any]) -> bool:
    return "check_continuity" not in episodes


def _old_pairs(next_of: Mapping[str, str] | None, paths: list[Path]) -> Mapping[str, str] | None:
    """Returns a ``next_of`` that keeps the pairs of an old spec as they were.

    Earlier releases paired only a top-level ``next_x`` with its ``x``. If today's rules could pair
    any other field, the old pairs are spelled out.
    """
    names = sorted({path[0] for path in paths})
    pairs = {name: name[5:] for name in names if name.startswith("next_") and name[5:] in names}
    others = (path[:n] for path in paths if path[0] not in pairs for n in range(1, len(path) + 1))
    if next_of is None and any(parse_name(other).time is not Time.PRESENT for other in others):
        return pairs
    return next_of


def with_later_arguments(held: Specs, given: Specs) -> Specs:
    """Returns an old arena's specs, updated with those given arguments that adoption may change.

    These are the arguments whose default or meaning has changed since, and that lose no row.
    """
    specs = dict(held)
    for key, old in held.items():
        new = given.get(key)
        if isinstance(old, ReplaySpec) and isinstance(new, ReplaySpec):
            episodes = old.episodes
            if episodes and new.episodes:
                names = "next_of", *OLD_DEFAULTS["Episodes"]
                episodes = replace(episodes, **{n: getattr(new.episodes, n) for n in names})
            implied = is_compressed(old) and old.min_capacity == old.min_size
            least = new.min_capacity if implied else old.min_capacity
            with contextlib.suppress(SchemaError):  # other fields, which the caller reports
                pooled = old.pooled or new.pooled
                specs[key] = replace(old, episodes=episodes, pooled=pooled, min_capacity=least)
    return specs


def upgrade_pickled_spec(class_name: str, state: dict[str, Any]) -> dict[str, Any]:
    if class_name == "Episodes" and _is_old(state):
        # Only the ReplaySpec around it, which is unpickled next, has the fields to pair.
        state = state | {"_is_old": True}
    episodes = state.get("episodes")
    if episodes and vars(episodes).get("_is_old"):
        pairs = _old_pairs(episodes.next_of, [path for path, _ in leaves(state["fields"])])
        state = state | {"episodes": replace(episodes, next_of=pairs)}
    return OLD_DEFAULTS[class_name] | state


def upgrade_pickled_batch(state: dict[str, Any]) -> dict[str, Any]:
    """An old batch has its bfloat16 fields as uint16 bits, beside a list of their paths."""
    state = {"step_ids": None, "sources": None, **state}
    state.pop("_ragged", None)  # of an exported chunk
    if paths := state.pop("_bfloat16", ()):
        arrays, half = leaves(state["_fields"]), bfloat16_dtype()
        state["_fields"] = nest((p, a.view(half) if p in paths else a) for p, a in arrays)
    return state
