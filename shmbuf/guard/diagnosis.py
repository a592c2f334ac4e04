"""Works out from a dump what went bad first, and what grew before it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.checks import Placed, checklist, element_of, value_of
from shmbuf.errors import SchemaError
from shmbuf.guard.dump_reading import Dump, Series
from shmbuf.spec.fields import FLOAT_DTYPES, Field, is_scanned
from shmbuf.support.text import listing

# A field is growing once it stays above this many times its usual magnitude.
_GROWTH_FACTOR = 10.0
_LEAST_USUAL_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A field's first bad element in one env. ``offset`` is in steps, and 0 is the dump's last."""

    field: str
    element: tuple[int, ...]
    env: int
    offset: int
    value: float
    bound: float | None
    timed: bool


@dataclass(frozen=True, kw_only=True)
class Growth:
    """A rise that lasts up to the bad value. ``element`` is the largest at its start."""

    field: str
    element: tuple[int, ...]
    offset: int
    usual: float
    reached: float


@dataclass(frozen=True, kw_only=True)
class Curve:
    """A field's largest magnitude in one env at each step: NaN or Inf where any element is."""

    field: str
    magnitudes: NDArray[np.float64]
    bad: NDArray[np.bool_]
    bound: float | None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What went wrong in a dump.

    ``faults`` and ``growths`` are earliest first; curves and growths are those of ``env``.
    """

    dump: Dump
    env: int | None
    faults: tuple[Fault, ...]
    growths: tuple[Growth, ...]
    curves: tuple[Curve, ...]
    valid: NDArray[np.bool_]

    def to_dict(self) -> dict[str, Any]:
        """Returns it for JSON, where NaN and Inf are strings and an invalid row's value is null."""
        dump = self.dump
        faults = [{**vars(fault), "value": _jsonable(fault.value)} for fault in self.faults]
        return {
            "dump": str(dump.path),
            "buffer": dump.buffer,
            "writer": dump.writer,
            "sequence": dump.sequence,
            "step": dump.step,
            "steps_kept": dump.length,
            "total_envs": dump.total_envs,
            "bad_envs": dump.bad_envs,
            "dumped_envs": dump.dumped_envs,
            "first": faults[0] if faults else None,
            "faults": faults,
            "env": self.env,
            "growth": [vars(growth) for growth in self.growths],
            "magnitudes": {
                curve.field: [
                    _jsonable(float(magnitude)) if valid else None
                    for magnitude, valid in zip(curve.magnitudes, self.valid, strict=True)
                ]
                for curve in self.curves
            },
        }


def _jsonable(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def diagnose(dump: Dump, env: int | None = None) -> Diagnosis:
    """Diagnoses a dump, following ``env`` or else the one that went bad first."""
    if env is not None and env not in dump.dumped_envs:
        raise SchemaError(
            f"env {env} is not in the dump, whose envs are {listing(dump.dumped_envs)}"
        )
    faults, curves, growths = [], {}, {}
    for column, dumped in enumerate(dump.dumped_envs):
        valid = dump.valid[:, column]
        for series in dump.series:
            found = _faults(series, column, dumped, valid if series.timed else valid[-1:])
            faults += found[:1]
            if series.timed and (is_scanned(series.rule) or series.rule.dtype in FLOAT_DTYPES):
                sizes = _magnitudes(series, column)
                bad = np.zeros(dump.length, bool)
                bad[[fault.offset - 1 for fault in found]] = True
                curve = Curve(
                    field=series.name, magnitudes=sizes.max(1), bad=bad, bound=series.rule.bound
                )
                curves[dumped, series.name] = curve
                if series.rule.check and (growth := _growth(series, sizes, curve, valid)):
                    growths[dumped, series.name] = growth

    def order(fault: Fault) -> tuple[int, bool, float]:
        """Sorts by step, and then by which field grew first, as that is the likely cause."""
        growth = growths.get((fault.env, fault.field))
        return fault.offset, not fault.timed, growth.offset if growth else math.inf

    faults.sort(key=order)
    if env is None:
        env = faults[0].env if faults else next(iter(dump.dumped_envs), None)
    own_growths = [growth for (its_env, _), growth in growths.items() if its_env == env]
    return Diagnosis(
        dump=dump,
        env=env,
        faults=tuple(faults),
        growths=tuple(sorted(own_growths, key=lambda growth: growth.offset)),
        curves=tuple(curve for (its_env, _), curve in curves.items() if its_env == env),
        valid=np.ones(0, bool) if env is None else dump.valid[:, dump.dumped_envs.index(env)],
    )


def _faults(series: Series, column: int, env: int, valid: NDArray[np.bool_]) -> list[Fault]:
    """Finds a fault for each bad step, with the guard's own scan."""
    rule, values = series.rule, np.ascontiguousarray(series.values[:, column])
    field = Field(values.shape, rule.dtype, bound=rule.bound, check=rule.check)
    checks, faults = checklist([Placed(0, field, 0, len(values))]), []
    for _, flat_index, bits in checks.find(values, len(values)):
        step, *element = element_of(field, flat_index)
        if valid[step]:
            faults.append(
                Fault(
                    field=series.name,
                    element=tuple(element),
                    env=env,
                    offset=step - len(values) + 1,
                    value=value_of(field, bits),
                    bound=rule.bound,
                    timed=series.timed,
                )
            )
    return faults


def _magnitudes(series: Series, column: int) -> NDArray[np.float64]:
    """Returns one env's absolute values, shaped (time, elements)."""
    values = series.values[:, column].reshape(len(series.values), -1)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.abs(values.astype(np.float64))


def _growth(
    series: Series, sizes: NDArray[np.float64], curve: Curve, valid: NDArray[np.bool_]
) -> Growth | None:
    """Finds where a field took off from its usual magnitude.

    That is the median over the first third of the steps, without zeros, which a flag is full of.
    """
    steps = np.flatnonzero(valid & np.isfinite(curve.magnitudes) & (curve.magnitudes > 0))
    if len(steps) <= _LEAST_USUAL_STEPS:
        return None
    peaks = curve.magnitudes[steps]
    early = np.sort(peaks[: max(_LEAST_USUAL_STEPS, len(peaks) // 3)])
    usual = float(early[len(early) // 2])
    calm = np.flatnonzero(peaks / _GROWTH_FACTOR <= usual)[-1]
    if calm == len(peaks) - 1:
        return None
    start = int(steps[calm + 1])
    element = np.unravel_index(sizes[start].argmax(), series.values.shape[2:])
    return Growth(
        field=series.name,
        element=tuple(map(int, element)),
        offset=start - len(sizes) + 1,
        usual=usual,
        reached=float(peaks[calm + 1 :].max()),
    )
