"""A diagnosis as text for 80 columns, and as a picture."""

from __future__ import annotations

import functools
import io
import math
from pathlib import Path

import numpy as np

from shmbuf.errors import ShmbufError
from shmbuf.guard.diagnosis import Curve, Diagnosis, Fault
from shmbuf.guard.dump_reading import Dump
from shmbuf.support.text import aligned, listing, printable

_MOST_LINES = 6
_OFFSETS = (-10, -3, -1, 0)
_SPARK_WIDTH = 16
_LEAST_DECADES = 3.0  # that a sparkline spans, so that noise looks flat
_MOST_CURVES = 10  # matplotlib's colours repeat after that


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


def plot(diagnosis: Diagnosis, path: Path) -> None:
    """Draws up to ten fields, with those that went bad or grew first."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError:
        raise ShmbufError("--plot needs matplotlib: pip install matplotlib") from None
    if not diagnosis.curves:
        raise ShmbufError("the dump has no history to plot; capture states before each check")

    figure = Figure(figsize=(9, 4.5), dpi=110, layout="constrained")
    axes, dump = figure.subplots(), diagnosis.dump
    offsets = np.arange(1 - dump.length, 1)
    growing = {growth.field for growth in diagnosis.growths}
    curves = sorted(diagnosis.curves, key=lambda c: (not c.bad.any(), c.field not in growing))
    lines, labels, marks = [], [], 0
    for curve in curves[:_MOST_CURVES]:
        # Exponents on a linear axis, since a logarithmic one overflows near the largest float.
        drawn = diagnosis.valid & np.isfinite(curve.magnitudes) & (curve.magnitudes > 0)
        decades = np.log10(np.where(drawn, curve.magnitudes, np.nan))
        width = 2.0 if curve.bad.any() else 1.0
        (line,) = axes.plot(offsets, decades, ".-", linewidth=width, markersize=2 * width)
        lines.append(line)
        labels.append(_plain(curve.field) + ("" if drawn.any() or curve.bad.any() else " (zero)"))
        cross = functools.partial(axes.scatter, color=line.get_color(), marker="X", s=80, zorder=3)
        cross(offsets[curve.bad & drawn], decades[curve.bad & drawn])
        if (beyond := curve.bad & ~drawn).any():  # NaN and Inf have no height, so go on top
            heights = np.full(beyond.sum(), 0.97 - 0.05 * marks)
            cross(offsets[beyond], heights, transform=axes.get_xaxis_transform())
            marks += 1
        if curve.bound:
            axes.axhline(np.log10(curve.bound), color=line.get_color(), linestyle=":")
    low, high = axes.get_ylim()
    axes.set_ylim(np.floor(low), np.ceil(high + (high - low) * 0.06 * marks))
    axes.set_xlim(0.5 - dump.length - 0.01 * dump.length, 0.5 + 0.02 * dump.length)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda exponent, _: f"$10^{{{round(exponent)}}}$")
    axes.set_xlabel(
        f"steps before step {dump.step} (a cross is a bad value, a dotted line a bound)"
    )
    axes.set_ylabel(f"largest magnitude in env {diagnosis.env}")
    if diagnosis.faults:
        axes.set_title(_plain(f"First bad value: {describe_fault(diagnosis.faults[0], dump)}"))
    axes.grid(alpha=0.3)
    figure.legend(lines, labels, loc="outside right upper")
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    path.write_bytes(picture.getvalue())


def _plain(text: str) -> str:
    """Escapes text for matplotlib, which reads what is between dollar signs as a formula."""
    return printable(text).replace("$", r"\$")
