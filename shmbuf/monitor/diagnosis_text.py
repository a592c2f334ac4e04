"""A diagnosis as text, for 80 columns."""

from __future__ import annotations

import math

import numpy as np

from shmbuf.guard.dump_reading import Dump
from shmbuf.monitor.diagnosis import Curve, Diagnosis, Fault
from shmbuf.support.text import aligned, listing, printable

_MOST_LINES = 6
_OFFSETS = (-10, -3, -1, 0)
_SPARK_WIDTH = 16
_LEAST_DECADES = 3.0  # that a sparkline spans, so that noise looks flat


def describe(diagnosis: Diagnosis, *, blocks: bool = True) -> str:
    sections = [_origin(diagnosis.dump), _faults(diagnosis)]
    if diagnosis.curves:
        sections += [_growths(diagnosis), _table(diagnosis, "▁▂▃▄▅▆▇█" if blocks else "_.-=+*#@")]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections)


def describe_fault(fault: Fault, dump: Dump) -> str:
    beyond = f" (bound {fault.bound:g})" if fault.bound and math.isfinite(fault.value) else ""
    when = _when(dump, fault.offset) if fault.timed else "in the end"
    place = _place(fault.field, fault.element)
    return f"{fault.value:g}{beyond} in {place} of env {fault.env}, {when}"


def _place(field: str, element: tuple[int, ...]) -> str:
    return field + (str(list(element)) if element else "")


def _when(dump: Dump, offset: int) -> str:
    """Names a step. Those of a ring's earlier rollouts have no number in this one."""
    step = dump.step + offset
    return f"at step {step}" if step >= 0 else f"{-offset} step(s) before the last"


def _origin(dump: Dump) -> list[str]:
    places = {"buffer": dump.buffer, "writer": dump.writer, "rollout": dump.sequence}
    where = "".join(f"{name} {at}, " for name, at in places.items() if at is not None)
    return [
        str(dump.path),
        f"  {where}step {dump.step}",
        f"  {len(dump.bad_envs):,} of {dump.total_envs:,} envs bad: {listing(dump.bad_envs, 8)}",
        f"  it holds {dump.length} step(s) of {len(dump.dumped_envs)} of them",
    ]


def _faults(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.faults:
        return ["No value in the dump is bad: what went bad was not among the data captured."]
    first, *rest = (describe_fault(fault, diagnosis.dump) for fault in diagnosis.faults)
    return [f"First bad value: {first}", *_few([f"  also {line}" for line in rest])]


def _few(lines: list[str]) -> list[str]:
    more = [f"  and {len(lines) - _MOST_LINES} more; --json has them all"]
    return lines if len(lines) <= _MOST_LINES + 1 else lines[:_MOST_LINES] + more


def _growths(diagnosis: Diagnosis) -> list[str]:
    if not diagnosis.growths:
        return [f"Nothing in env {diagnosis.env} grew tenfold in the steps that the dump holds."]
    lines = [
        f"  {_place(growth.field, growth.element)} took off {_when(diagnosis.dump, growth.offset)}"
        f", from about {growth.usual:.3g} up to {growth.reached:.3g}"
        for growth in diagnosis.growths
    ]
    return [f"Growth in env {diagnosis.env}, earliest first:", *_few(lines)]


def _table(diagnosis: Diagnosis, glyphs: str) -> list[str]:
    length = diagnosis.dump.length
    offsets = [1 - length, *(offset for offset in _OFFSETS if offset > 1 - length)]
    rows = [["  field", *map(str, offsets), "log scale"]]
    for curve in diagnosis.curves:
        figures = [
            f"{curve.magnitudes[offset - 1]:.3g}" if diagnosis.valid[offset - 1] else "invalid"
            for offset in offsets
        ]
        rows.append([f"  {curve.field}", *figures, _sparkline(curve, diagnosis, glyphs)])
    heading = f"Largest magnitude in env {diagnosis.env}, by steps before the last (! is bad):"
    return [heading, *aligned(rows, "<" + ">" * len(offsets) + "<")]


def _sparkline(curve: Curve, diagnosis: Diagnosis, glyphs: str) -> str:
    drawn = diagnosis.valid & np.isfinite(curve.magnitudes) & (curve.magnitudes > 0)
    heights = np.zeros(len(drawn))
    if drawn.any():
        decades = np.log10(curve.magnitudes[drawn])
        decades -= decades.min()
        heights[drawn] = decades / max(decades.max(), _LEAST_DECADES) * (len(glyphs) - 1)
    # The last step has a cell to itself, so that its mark does not hide the rise before it.
    earlier = np.arange(len(drawn) - 1)
    cells = np.array_split(earlier, min(len(earlier), _SPARK_WIDTH - 1)) if len(earlier) else []
    return "".join(
        "!" if curve.bad[cell].any() else glyphs[round(heights[cell].max())]
        for cell in [*cells, np.array([-1])]
    )
