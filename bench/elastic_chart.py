"""Runs the demo's elastic scene, and draws the README's plot of it at the path given."""

import logging
import sys

import numpy as np

from shmbuf.cli.demo import elastic
from shmbuf.support.sizes import MIB

BUFFER, REST, LIMIT, INK = "#1f6fd0", "#aab1b9", "#c62828", "#24292f"
CAPTIONS = {
    "filling": "The buffer fills what is free",
    "leaking": "The learner leaks: the buffer yields",
    "freed": "Freed: it grows back",
}


def draw(run, path):
    from matplotlib.figure import Figure  # only now, or it would be part of the job

    seconds, phases, job, buffer, _, learned = map(np.array, zip(*run.moments, strict=True))
    job, buffer, limit = job / MIB, buffer / MIB, run.limit_bytes / MIB
    figure = Figure(figsize=(10, 3.7), layout="constrained", facecolor="white")
    memory, training = figure.subplots(2, sharex=True, height_ratios=(4.5, 1))
    memory.stackplot(seconds, job - buffer, buffer, colors=(REST, BUFFER))
    memory.axhline(limit, color=LIMIT)
    memory.text(seconds[0], limit + 8, f" Limit: {limit:.0f} MiB", color=LIMIT)
    full, later = run.last("filling"), seconds >= run.last("filling").seconds
    fixed = (job - buffer + full.buffer_bytes / MIB)[later & (phases != "freed")]
    times = seconds[later & (phases != "freed")]
    over = np.argmax(fixed > limit) + 1
    memory.plot(times[:over], fixed[:over], ":", color=LIMIT)
    memory.plot(times[over - 1], fixed[over - 1], "X", color=LIMIT, markersize=9)
    memory.text(times[over - 1], limit + 8, "   A fixed buffer would pass it", color=LIMIT)
    bold = {"fontweight": "bold", "ha": "center"}
    memory.text(full.seconds, 0.52 * limit, "Replay buffer", color="white", **bold)
    squeezed = run.last("leaking").seconds
    memory.text(
        0.3 * full.seconds + 0.7 * squeezed, 0.2 * limit, "Rest of the job", color=INK, **bold
    )
    for phase, caption in CAPTIONS.items():
        span = seconds[phases == phase]
        memory.text((span[0] + span[-1]) / 2, 1.18 * limit, caption, color=INK, **bold)
        memory.axvline(span[-1], 0.9, 1, color=REST, linewidth=0.8)
    memory.set(ylabel="Memory (MiB)", xlim=(seconds[0], seconds[-1]), ylim=(0, 1.28 * limit))
    training.plot(seconds, learned / 1000, color=INK)
    training.text(0.01, 0.7, "Training goes on", transform=training.transAxes, color=INK)
    training.set(xlabel="Seconds", ylabel="Samples\n(thousands)", ylim=(0, None))
    for axes in (memory, training):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    logging.getLogger("shmbuf").setLevel(logging.ERROR)
    run = elastic.run()
    if not all(run.checks.values()):
        sys.exit(f"the scene failed its checks: {run.checks}")
    draw(run, sys.argv[1])
