"""The README's chart: a panel for each headline case, and a bar for each contender."""

from matplotlib.figure import Figure

from bench.report import quantity
from bench.run import LIMIT, MEMCPY, OURS, SMALL_PAGES

PANELS = 8
COLOURS = {OURS: "#1f6fd0", SMALL_PAGES: "#9cc3f0", MEMCPY: "#dcdfe3"}
PEER_COLOUR = "#8b939c"


def _panel(axes, line):
    rates = {
        name: figure.median if line.unit == "/s" else 1 / figure.median
        for name, figure in line.figures.items()
        if name != LIMIT  # a loop in C is no choice for a Python program
    }
    names = sorted(rates, key=rates.get)
    colours = [COLOURS.get(name, PEER_COLOUR) for name in names]
    bars = axes.barh(names, [rates[name] for name in names], color=colours, height=0.72)
    labels = [quantity(line.figures[name].median, line.unit) for name in names]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_title(line.case, loc="left", fontsize=10.5, fontweight="bold")
    axes.set_xlim(0, 1.22 * max(rates.values()))
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(lines, host, path):
    rows = -(-len(lines) // 2)
    figure = Figure(figsize=(11, 2.0 * rows + 0.7), layout="constrained", facecolor="white")
    for place, line in enumerate(lines, 1):
        _panel(figure.add_subplot(rows, 2, place), line)
    title = "Longer bars are faster. Labels give the time of one call, or calls a second."
    figure.suptitle(title, fontsize=12, fontweight="bold")
    figure.supxlabel(
        f"Medians on {host['cores']} cores of {host['processor']}. "
        "Rows are 172 bytes (small) or 1,720 bytes (G1), and the buffers are full.",
        fontsize=9,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
