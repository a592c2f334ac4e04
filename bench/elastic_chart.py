"""Runs the demo's elastic scene, and draws the README's plot of it at the path given."""

import sys

import numpy as np

from shmbuf.cli.demo import elastic
from shmbuf.cli.demo.leaking_job import ROOM_BYTES, Moment
from shmbuf.support.sizes import MIB

BUFFER, DISK, REST, LIMIT, INK = "#1f6fd0", "#cfe1f7", "#aab1b9", "#c62828", "#24292f"
LABEL = {"fontweight": "bold", "ha": "center", "va": "center"}
TOP = ROOM_BYTES / MIB


def columns(run, *phases):
    """A `Moment` of arrays, in seconds from the start, MiB and thousands of rows."""
    moments = [moment for phase in phases for moment in run.during(phase)]
    seconds, names, job, buffer, held, in_memory = map(np.array, zip(*moments, strict=True))
    seconds -= run.progress.moments[0].seconds
    return Moment(seconds, names, job / MIB, buffer / MIB, held / 1000, in_memory / 1000)


def draw_memory(axes, run):
    for part in columns(run, "filling", "leaking"), columns(run, "resumed"):
        rest = part.job_bytes - part.buffer_bytes
        axes.stackplot(part.seconds, rest, part.buffer_bytes, colors=(REST, BUFFER))
    axes.axhline(TOP, color=LIMIT)
    axes.text(0, 1.03 * TOP, f" Limit: {TOP:.0f} MiB", color=LIMIT)
    filling, leaking = columns(run, "filling"), columns(run, "leaking")
    fixed = leaking.job_bytes - leaking.buffer_bytes + filling.buffer_bytes[-1]
    over = np.argmax(fixed > TOP)
    axes.plot(leaking.seconds[: over + 1], fixed[: over + 1], ":", color=LIMIT)
    axes.plot(leaking.seconds[over], fixed[over], "X", color=LIMIT, markersize=9)
    text = "A fixed buffer would pass it   "
    axes.text(leaking.seconds[over], 1.03 * TOP, text, color=LIMIT, ha="right")
    full = filling.seconds[-1]
    axes.text(0.85 * full, 0.56 * TOP, "Replay buffer", color="white", **LABEL)
    axes.text(0.85 * full, 0.14 * TOP, "Rest of the job", color=INK, **LABEL)
    axes.set(ylabel="Memory (MiB)", ylim=(0, 1.16 * TOP))


def draw_rows(axes, run):
    first, second = columns(run, "filling", "leaking"), columns(run, "resumed")
    for part in first, second:
        on_disk = part.rows_held - part.rows_in_memory
        axes.stackplot(part.seconds, part.rows_in_memory, on_disk, colors=(BUFFER, DISK))
        axes.plot(part.seconds, part.rows_held, color=INK)
    gap = [first.seconds[-1], second.seconds[0]], [first.rows_held[-1], second.rows_held[0]]
    axes.plot(*gap, ":", color=INK)
    filling = columns(run, "filling")
    full, cached = filling.seconds[-1], filling.rows_in_memory[-1]
    axes.text(0.85 * full, 0.4 * cached, "In memory", color="white", **LABEL)
    end, held = first.seconds[-1], first.rows_held[-1]
    axes.text(end, 0.55 * held, "Only on disk  ", color=INK, **LABEL | {"ha": "right"})
    text = "Rows held: none is lost"
    axes.text(full, 1.25 * filling.rows_held[-1], text, color=INK, **LABEL | {"ha": "right"})
    axes.set(xlabel="Seconds", ylabel="Rows (thousands)", ylim=(0, 1.05 * second.rows_held[-1]))


def draw(run, path):
    from matplotlib.figure import Figure  # only here, or each process of the job would import it

    figure = Figure(figsize=(10, 4.4), layout="constrained", facecolor="white")
    memory, rows = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    draw_memory(memory, run)
    draw_rows(rows, run)
    leaking, resumed = columns(run, "leaking").seconds, columns(run, "resumed").seconds
    edges = [0, leaking[0], leaking[-1], resumed[0], resumed[-1]]
    captions = ["The buffer fills\nwhat is free", "The learner leaks:\nthe buffer yields"]
    captions += ["Checkpoint,\nthen SIGKILL", "The job\nresumes"]
    for start, end, caption in zip(edges, edges[1:], captions, strict=False):
        memory.text((start + end) / 2, 1.26 * TOP, caption, color=INK, **LABEL)
    for edge in edges[1:-1]:
        memory.axvline(edge, 1, 1.17, color=REST, linewidth=0.8, clip_on=False)
    for axes in memory, rows:
        axes.set_xlim(0, edges[-1])
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    run = elastic.run()
    if not all(run.checks.values()):
        sys.exit(f"the scene failed its checks: {run.checks}")
    if run.peak_bytes > elastic.ROOM_BYTES:
        sys.exit("the job went over its limit for a moment; try again on an idle machine")
    draw(run, sys.argv[1])
