"""Finds the largest version of some specs that fits given limits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shmbuf.budget.footprint import Footprint, Usage
from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.fields import leaves, nest
from shmbuf.spec.specs import (
    ExchangeSpec,
    ReplaySpec,
    RingSpec,
    Spec,
    Specs,
    field_bytes,
    is_elastic,
    least_rows,
    usable_rows,
)
from shmbuf.support.arguments import MAX_BYTES, one_of
from shmbuf.support.text import listing, suggestion

# Below the share at which a plan warns, so that a small change of headroom causes no warning.
DEFAULT_SHARE = 0.75
# An estimate of the heaps can be wrong, so it never squeezes the arena out altogether.
_MOST_FOR_HEAPS = 0.75
# With more buffers than this, laying them all out for each value that is tried takes too long.
MANY_BUFFERS = 32
_ROUNDING_BYTES = 2 << 20  # by which the parts of an arena may fall short of the whole


class SearchVariable(NamedTuple):
    """Specs as a function of one number, which moves in multiples of ``step``."""

    specs_for: Callable[[int], Specs]
    step: int
    buffer: str = ""
    vary: str = ""  # the setting that the number is


def variable_for(
    specs: Specs, vary: str, buffer: str | None = None, on_disk: bool = False
) -> SearchVariable:
    if one_of("vary", vary, ("capacity", "envs")) == "envs":
        return _envs_variable(specs, buffer)
    return _capacity_variable(specs, buffer, on_disk)


def _capacity_variable(specs: Specs, buffer: str | None, on_disk: bool) -> SearchVariable:
    """Varies the capacity of the named replay buffer, or else of the largest.

    An elastic buffer's capacity costs almost nothing, so its ``min_capacity`` is varied instead.
    The exception is a store (``on_disk``), in which every stated capacity needs its room.
    """

    def by_minimum(spec: ReplaySpec) -> bool:
        return spec.capacity is None if on_disk else is_elastic(spec)

    replays = {key: spec for key, spec in specs.items() if isinstance(spec, ReplaySpec)}
    if not replays:
        raise SchemaError("only a replay buffer has a capacity, and there is none; vary the envs")
    sizes = {
        key: (least_rows(spec) if by_minimum(spec) else usable_rows(spec))
        * field_bytes(spec.fields)
        for key, spec in replays.items()
    }
    key = _chosen(buffer, sizes, "replay buffers")
    replay = replays[key]
    step = replay.envs_per_writer * (1 if replay.pooled else replay.writers)

    def specs_for(rows: int) -> Specs:
        if by_minimum(replay):
            return {**specs, key: replace(replay, min_capacity=rows)}
        return {**specs, key: replace(replay, capacity=rows)}

    return SearchVariable(
        specs_for, step, key, "min_capacity" if by_minimum(replay) else "capacity"
    )


def _envs_variable(specs: Specs, buffer: str | None) -> SearchVariable:
    """Varies one buffer's envs, and the others' in proportion. The steps for each env stay."""
    counts = {key: envs for key, spec in specs.items() if (envs := envs_of(spec))}
    if not counts:
        raise SchemaError("no buffer has envs to vary; give envs= to the RingSpec")
    key = _chosen(buffer, counts, "buffers with envs")
    lead = specs[key]

    def specs_for(envs: int) -> Specs:
        return {name: _scaled(spec, envs, counts[key]) for name, spec in specs.items()}

    processes = lead.writers if isinstance(lead, ReplaySpec) else getattr(lead, "clients", 1)
    return SearchVariable(specs_for, processes, key, "envs")


def _chosen(buffer: str | None, sizes: dict[str, int], what: str) -> str:
    if buffer is None:
        return max(sizes, key=sizes.__getitem__)
    if buffer not in sizes:
        raise SchemaError(
            f"buffer is {buffer!r}, but the {what} are {listing(sizes)}.{suggestion(buffer, sizes)}"
        )
    return buffer


def envs_of(spec: Spec) -> int | None:
    if isinstance(spec, ReplaySpec):
        return spec.writers * spec.envs_per_writer
    if isinstance(spec, ExchangeSpec):
        return spec.clients * spec.envs_per_client
    return spec.envs if isinstance(spec, RingSpec) else None


def _scaled(spec: Spec, times: int, over: int) -> Spec:
    if isinstance(spec, ReplaySpec):
        each = -(-spec.envs_per_writer * times // over)
        steps = usable_rows(spec) // spec.envs_per_writer  # of all the writers together
        least = spec.min_capacity
        if least is not None:
            least = max(spec.min_size, min(least * each // spec.envs_per_writer, steps * each))
        capacity = spec.capacity and steps * each
        return replace(spec, envs_per_writer=each, capacity=capacity, min_capacity=least)
    if isinstance(spec, ExchangeSpec):
        return replace(spec, envs_per_client=-(-spec.envs_per_client * times // over))
    if isinstance(spec, RingSpec) and spec.envs:
        envs = -(-spec.envs * times // over)
        fields = [
            (path, replace(f, shape=(envs, *f.shape[1:])) if f.shape[:1] == (spec.envs,) else f)
            for path, f in leaves(spec.fields)
        ]
        return replace(spec, fields=nest(fields), envs=envs)
    return spec


class Found(NamedTuple):
    value: int
    fits: bool  # if not, the value is the smallest that the specs allow


def search(variable: SearchVariable, usage: Usage, limits: Sequence[Limit], share: float) -> Found:
    """Finds by bisection the largest value whose specs take at most ``share`` of each headroom.

    The specs may be invalid below some value and above another. In between, their size must grow
    with the value. A pool's size does so only to within a block, so the answer always fits, but may
    be up to a block too low.
    """
    errors: list[SchemaError] = []
    rest = [0] * len(limits)  # what the buffers that are not laid out each time need of each limit

    def footprint_at(steps: int) -> Footprint:
        nonlocal usage, rest
        specs = variable.specs_for(steps * variable.step)
        if len(specs) <= MANY_BUFFERS or "capacity" not in variable.vary:
            return Footprint(specs, usage)
        varied = {variable.buffer: checked_specs(specs)[variable.buffer]}
        if not any(rest):
            whole = Footprint(specs, usage)
            alone = Footprint(varied, usage := replace(usage, processes=whole.processes))
            rest = [whole.needed(x) - alone.needed(x) + _ROUNDING_BYTES for x in limits]
        return Footprint(varied, usage)

    @functools.cache
    def fits(steps: int) -> bool | None:
        try:
            footprint = footprint_at(steps)
        except SchemaError as error:
            errors.append(error)
            return None
        return all(_within(footprint, *each, share) for each in zip(limits, rest, strict=True))

    valid = 1
    while fits(valid) is None:
        if (valid := valid * 2) > MAX_BYTES:
            raise SchemaError(f"no value tried gives valid specs; {_HINT}: {errors[0]}")
    least = _last(valid // 2, valid, lambda steps: fits(steps) is None) + 1
    if not fits(least):
        return Found(least * variable.step, False)
    high = valid
    while fits(high):
        if (high := high * 2) > MAX_BYTES:
            raise SchemaError("the specs fit at every value, so there is no largest")
    errors.clear()
    best = _last(max(least, high // 2), high, lambda steps: bool(fits(steps)))
    if errors and fits(high) is not None:
        raise SchemaError(f"some values give valid specs and some do not; {_HINT}: {errors[0]}")
    return Found(best * variable.step, True)


def _within(footprint: Footprint, limit: Limit, rest_bytes: int, share: float) -> bool:
    if limit.headroom_bytes is None:
        return True
    room = share * limit.headroom_bytes
    heaps = min(footprint.estimated(limit), _MOST_FOR_HEAPS * room)
    return footprint.needed(limit) + rest_bytes + heaps <= room


_HINT = "if the value must be a multiple of something, pass multiple_of="


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The last number for which ``holds``, given that it does at ``low`` and not at ``high``."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
