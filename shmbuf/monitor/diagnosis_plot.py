"""A diagnosis as a picture."""

from __future__ import annotations

import functools
import io
from pathlib import Path

import numpy as np

from shmbuf.errors import ShmbufError
from shmbuf.monitor.diagnosis import Diagnosis
from shmbuf.monitor.diagnosis_text import describe_fault
from shmbuf.support.text import printable

_MOST_CURVES = 10  # matplotlib's colours repeat after that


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
