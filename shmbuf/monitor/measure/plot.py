"""A measured job's timeline as a picture."""

from __future__ import annotations

import importlib.util
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from shmbuf.errors import ShmbufError
from shmbuf.monitor.measure.report import PARTS, time_unit
from shmbuf.support.sizes import GIB, MIB
from shmbuf.support.text import format_bytes


def check_can_plot(path: Path) -> None:
    """Refuses before the job runs. It leaves matplotlib unloaded, which would share its limit."""
    if importlib.util.find_spec("matplotlib") is None:
        raise ShmbufError("--plot needs matplotlib: pip install matplotlib")
    existed = os.path.lexists(path)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666))
    except OSError as error:
        raise ShmbufError(
            f"cannot write the plot to {path}: {error.strerror}. Name a file in a directory that "
            "exists, and that you may write to"
        ) from None
    if not existed:
        path.unlink()


def plot(facts: dict[str, Any], path: Path) -> None:
    """Draws the result of `report`."""
    from matplotlib.figure import Figure

    timeline, peak = facts["timeline"], facts["peak_bytes"]
    time_name, time_scale = time_unit(facts["seconds"])
    size_name, size_scale = ("GiB", GIB) if peak >= 4 * GIB else ("MiB", MIB)
    figure = Figure(figsize=(9, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.stackplot(
        np.divide(timeline["seconds"], time_scale),
        np.divide([timeline[part] for part in PARTS], size_scale),
        labels=list(PARTS.values()),
    )
    axes.axhline(peak / size_scale, color="black", linestyle=":")
    axes.set(xlabel=f"time ({time_name})", ylabel=f"memory ({size_name})")
    axes.set_xlim(left=0)
    axes.set_title(f"Peak: {format_bytes(peak)}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", reverse=True)
    picture = io.BytesIO()
    figure.savefig(picture, format="png")
    path.write_bytes(picture.getvalue())
