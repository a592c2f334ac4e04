"""Turns a run into a Markdown table, a JSON file and, for a full run, the chart."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import sys
from pathlib import Path

import shmbuf
from bench.run import LIMIT, OURS, SMALL_PAGES, allocate

JSON_VERSION = 1
PACKAGES = (
    *("numpy", "cpprb", "torch", "torchrl", "stable-baselines3"),
    *("posix-ipc", "faster-fifo", "iceoryx2"),
)
SCALES = {
    "s": [(1, " s"), (1e-3, " ms"), (1e-6, " µs")],
    "/s": [(1e6, "M/s"), (1e3, "k/s"), (1, "/s")],
    "B": [(1 << 30, " GiB"), (1 << 20, " MiB"), (1 << 10, " KiB"), (1, " B")],
    "B/s": [(1e9, " GB/s"), (1e6, " MB/s")],
    "%": [(0.01, "%")],
}


def number(value):
    digits = 0 if abs(value) >= 100 or value == 0 else 1 if abs(value) >= 10 else 2
    return f"{value:,.{digits}f}"


def quantity(value, unit):
    scales = SCALES[unit]
    scale, suffix = next((entry for entry in scales if abs(value) >= entry[0]), scales[-1])
    return number(value / scale) + suffix


def markdown(header, rows):
    rows = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _median(line, name):
    return quantity(line.figures[name].median, line.unit) if name in line.figures else ""


def _p99(figure):
    return "" if figure.p99 is None else quantity(figure.p99, "s")


def _target(line):
    if line.under is not None:
        return f"< {quantity(line.under, line.unit)}"
    if line.over is not None:
        return f"≥ {quantity(line.over, line.unit)}"
    if not (line.within or line.faster):
        return ""
    target = f"≤ {line.within:g}x time" if line.within else f"≥ {line.faster:g}x"
    if line.held_to:
        target += f" {line.target_rival or line.held_to[0]}"
    return target + (f", or ≤ {line.near_limit:g}x the limit" if line.near_limit else "")


def _result(line):
    result = {True: "met", False: "MISSED", None: ""}[line.met]
    if result and line.target_rival not in (line.rival, None):
        result += f", {number(line.ratio_to(line.target_rival))}x"
    return result


def summary(lines):
    header = [
        *("Case", "shmbuf", "p99", "No huge pages", "Limit, and time over it"),
        *("Fastest peer, or baseline", "Ratio", "Target", "Result"),
    ]
    rows = [
        [
            line.case + " *" * line.reduced,
            _median(line, OURS),
            _p99(line.figures[OURS]),
            _median(line, SMALL_PAGES),
            f"{_median(line, LIMIT)}, {number(line.over_limit)}x" if line.over_limit else "",
            f"{_median(line, line.rival)}, {line.rival}" if line.rival else "",
            f"{number(line.ratio)}x{' time' * line.ratio_is_of_time}" if line.rival else "",
            _target(line),
            _result(line),
        ]
        for line in lines
    ]
    return markdown(header, rows)


def every_contender(lines):
    header = ["Case", "Size", "Contender", "Median", "p99", "Samples", "shmbuf's speed over it"]
    rows = [
        [
            *((line.case, line.size) if name == OURS else ("", "")),
            name,
            _median(line, name),
            _p99(figure),
            f"{figure.samples:,}",
            f"{number(line.speedup_over(name))}x" if name != OURS and line.rival else "",
        ]
        for line in lines
        for name, figure in line.figures.items()
    ]
    return markdown(header, rows)


def _gets_huge_pages():
    with allocate({"probe": shmbuf.RingSpec({"x": shmbuf.Field(1 << 20)}, slots=1)}) as arena:
        with arena.ring().write() as slot:
            slot["x"].fill(0)
        mapped = re.findall(r"ShmemPmdMapped:\s+(\d+)", Path("/proc/self/smaps").read_text())
    return any(map(int, mapped))


def machine(run):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {"Linux": platform.release().partition("-")[0], "Python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load_at_start": round(run.load_at_start, 2),
        "huge_pages": _gets_huge_pages(),
        "versions": versions,
    }


def _notes(run, host, failed):
    verdicts = [line.met for line in run.lines if line.met is not None]
    versions = ", ".join(f"{name} {version}" for name, version in host["versions"].items())
    yield (
        f"{sum(verdicts)} of {len(verdicts)} targets met, by the {'full' if run.full else 'quick'} "
        f"set on {host['cores']} cores of {host['processor']}, with a load of "
        f"{host['load_at_start']} at the start. {versions}."
    )
    if not host["huge_pages"]:
        yield "shmbuf got no huge pages here, so its two columns measure the same thing."
    if any(line.reduced for line in run.lines):
        yield "\\* Shrunk, by --scale or to fit the memory or /dev/shm, so it may fit in the cache."
    by_reason = {}
    for name, reason in run.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        yield f"Left out ({reason}): {'; '.join(names)}."
    if failed:
        yield f"FAILED, so not in the table: {', '.join(failed)}."


def _draw(run, host, failed, root, folder):
    """Only a whole run at full size may replace the README's chart."""
    from bench import chart

    lines = [line for line in run.lines if line.charted]
    whole = len(lines) == chart.PANELS and not failed and not run.left_out
    published = whole and not any(line.reduced for line in lines)
    path = (root / "docs" / "images" if published else folder) / "speed.png"
    chart.draw(lines, host, path)
    return path


def publish(run, failed, root):
    """Writes the files, and returns the text for the terminal."""
    folder, mode = root / "build" / "bench", "full" if run.full else "quick"
    folder.mkdir(parents=True, exist_ok=True)
    host = machine(run)
    written = [folder / f"{mode}.json", folder / f"{mode}.md"]
    if run.full and any(line.charted for line in run.lines):
        if importlib.util.find_spec("matplotlib"):
            written.append(_draw(run, host, failed, root, folder))
        else:
            run.left_out["the chart"] = "matplotlib is not installed"
    record = {
        "version": JSON_VERSION,
        "arguments": sys.argv[1:],
        "package": str(Path(shmbuf.__file__).parent),
        "machine": host,
        "left_out": run.left_out,
        "failed": failed,
        "lines": [line.to_dict() for line in run.lines],
    }
    text = "\n\n".join([summary(run.lines), *_notes(run, host, failed)])
    written[0].write_text(json.dumps(record, indent=2) + "\n")
    written[1].write_text(f"{text}\n\n{every_contender(run.lines)}\n", encoding="utf-8")
    return f"\n{text}\n\nWrote {', '.join(str(path.relative_to(root)) for path in written)}"
