"""Reports a job's memory and the settings that it needs, as JSON, as text and as a plot."""

from __future__ import annotations

import importlib.util
import io
import math
import os
import re
import signal
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from shmbuf.budget.fit import DEFAULT_SHARE
from shmbuf.budget.footprint import DUMP_BYTES, GUARD_BYTES
from shmbuf.budget.remedies import PLATFORMS, Room, settings_table
from shmbuf.cli.measure.job import Job
from shmbuf.cli.measure.meter import CLEANUP_PROCESS, Meter, Usage, helper_name
from shmbuf.cli.measure.tree import Process
from shmbuf.errors import ShmbufError
from shmbuf.support.arguments import DEFAULT_DIRECTORY
from shmbuf.support.sizes import GIB, MIB, setting
from shmbuf.support.text import aligned, format_bytes, printable

PARTS = {
    "arena_bytes": "arenas",
    "other_shared_bytes": "other shared memory",
    "heap_bytes": "processes' own memory",
    "library_bytes": "programs and libraries",
    "kernel_bytes": "page tables and kernel",
}
_DEFAULT_MOUNT_BYTES = 64 * MIB  # Docker's
_RESERVE_MARGIN = 1.1
_MOST_ROWS = 16
_LABEL_WIDTH = 48
_MULTIPROCESSING = re.compile(r"from multiprocessing\.(\w+) import")
_ROLES = {"spawn": "spawned worker", "forkserver": "fork server"}


def facts_of(job: Job) -> dict[str, Any]:
    meter, code = job.meter, job.return_code
    peak, room = meter.peak, _room(meter)
    arenas: Counter[str] = Counter()
    for each, size in peak.shared_bytes.items():
        if name := each.arena:
            arenas[name] += size
    # An arena that is still being reserved has no name, and may have gained one since the peak.
    named_since = arenas.total() - peak.usage.arena_bytes
    usage = peak.usage._replace(
        arena_bytes=arenas.total(), other_shared_bytes=peak.usage.other_shared_bytes - named_since
    )
    processes = [
        {
            "pid": process.pid,
            "name": _label(process),
            "bytes_at_peak": peak.own_bytes.get(process),
            "peak_bytes": size,
        }
        for process, size in meter.own_peaks.items()
        # The clean-up process is started through a short-lived one, which is not listed.
        if process in peak.own_bytes or helper_name(process) != CLEANUP_PROCESS
    ]
    return {
        "command": job.command,
        "exit_status": job.exit_status,
        "signal": _signal_name(-code) if code and code < 0 else None,
        "oom_kills": job.oom_kills,
        "seconds": round(meter.seconds, 3),
        "peak_bytes": usage.total_bytes,
        "peak_at_seconds": round(usage.seconds, 3),
        **{part: getattr(usage, part) for part in PARTS},
        "arenas": [{"name": name, "size_bytes": size} for name, size in arenas.most_common()],
        "processes": processes,
        "processes_seen": meter.processes_seen,
        "still_running": list(meter.tree.processes),
        "reserve_bytes": _reserve_bytes(meter),
        "memory_limit_bytes": room.memory_bytes,
        "mount_bytes": room.mount_bytes,
        "directory": room.directory,
        "settings": {platform: lines_for(room) for platform, lines_for in PLATFORMS.items()},
        "notes": _notes(job),
        "samples": meter.samples,
        "longest_gap_seconds": round(meter.longest_gap_seconds, 3),
        "cpu_seconds": round(meter.cpu_seconds, 3),
        "timeline": {
            name: [round(getattr(point, name), 3) for point in meter.history.points]
            for name in Usage._fields
        },
    }


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _label(process: Process) -> str:
    program, *arguments = process.arguments
    words = " ".join([program if " " in program else os.path.basename(program), *arguments])
    if name := helper_name(process):
        return name
    if found := _MULTIPROCESSING.search(words):
        words = f"multiprocessing's {_ROLES.get(found[1], found[1].replace('_', ' '))}"
    return f"fork of {words}" if process.stat.forked else words


def _reserve_bytes(meter: Meter) -> int | None:
    growth = meter.heap_growth_bytes
    return None if growth is None else math.ceil(_RESERVE_MARGIN * max(growth, MIB))


def _room(meter: Meter) -> Room:
    """Returns the limits that the job needs, including room for a guard and its dump."""
    with_arena = [each.directory for each in meter.peak.shared_bytes if each.arena]
    directory = next(filter(None, with_arena), DEFAULT_DIRECTORY)
    memory = meter.peak.usage.total_bytes
    if (reserve := _reserve_bytes(meter)) is not None:
        memory += reserve - (meter.heap_growth_bytes or 0) + GUARD_BYTES + DUMP_BYTES
    mount = math.ceil(meter.directory_peaks[directory] / DEFAULT_SHARE)
    if directory == DEFAULT_DIRECTORY and mount <= _DEFAULT_MOUNT_BYTES:
        mount = 0
    return Room(max(MIB, math.ceil(memory / DEFAULT_SHARE)), mount, directory)


def _notes(job: Job) -> list[str]:
    meter, notes = job.meter, []
    if job.oom_kills:
        likely = "probably" if job.exit_status == 128 + signal.SIGKILL else "perhaps"
        notes.append(
            f"The kernel killed {job.oom_kills} process(es) for lack of memory, {likely} this "
            "job's. If so, it needs more than is shown here: raise the limit, and measure again."
        )
    elif job.exit_status:
        notes.append("The job did not end normally, so a whole run may need more.")
    if left := meter.tree.processes:
        pids = ", ".join(map(str, list(left)[:10])) + (", ..." if len(left) > 10 else "")
        notes.append(f"{len(left)} of its processes are still running: {pids}.")
    if meter.overcounts:
        notes.append(
            "The kernel did not tell what forked processes share, so each is counted in full, and "
            "the peak is too high. For an exact peak, use Linux 5.3 or later, and allow ptrace."
        )
    if meter.unwalked_at_peak:
        notes.append(
            f"{meter.unwalked_at_peak} forked process(es) ended too soon to be measured, so the "
            "peak lacks the pages that they copied from their parent."
        )
    if meter.samples <= 3:
        notes.append("The job was too short to be sampled well.")
    return notes


def describe(facts: dict[str, Any]) -> str:
    """Formats the result of `facts_of` for a terminal."""
    end = f"exited with {facts['exit_status']}"
    end = f"was killed by {facts['signal']}" if facts["signal"] else end
    rows = []
    for part, title in PARTS.items():
        if part == "arena_bytes" and len(facts["arenas"]) <= _MOST_ROWS:
            rows += [(f"arena {_cut(a['name'])}", a["size_bytes"]) for a in facts["arenas"]]
        elif facts[part]:
            rows.append((title, facts[part]))
    lines = [
        f"The job {end} after {_duration(facts['seconds'])}.",
        f"Its peak was {format_bytes(facts['peak_bytes'])}, "
        f"at {_duration(facts['peak_at_seconds'])}:",
        *_table([(title, format_bytes(size)) for title, size in rows], "<>"),
        "",
        *_process_table(facts["processes"]),
    ]
    if (reserve := facts["reserve_bytes"]) is not None:
        lines.append(
            f'Pass reserve="{setting(reserve, "MiB", "GiB")}" to allocate, for what the job took '
            "after its arena was allocated."
        )
    room = Room(facts["memory_limit_bytes"], facts["mount_bytes"], facts["directory"])
    lines += ["Settings with room to spare:", *map(printable, settings_table(room))]
    return "\n".join(lines + [f"\n{note}" for note in facts["notes"]])


def _process_table(processes: list[dict[str, Any]]) -> list[str]:
    """Makes a row for each process. If there are many, it groups them by name."""
    groups: dict[object, list[dict[str, Any]]] = {}
    for process in processes:
        key = process["name"] if len(processes) > _MOST_ROWS else len(groups)
        groups.setdefault(key, []).append(process)
    ranked = sorted(groups.values(), key=lambda group: -sum(p["peak_bytes"] for p in group))
    if len(ranked) > _MOST_ROWS:
        rest = [{**p, "name": "others"} for group in ranked[_MOST_ROWS - 1 :] for p in group]
        ranked[_MOST_ROWS - 1 :] = [rest]
    rows = [("pid", "own memory of", "at the peak", "most in one")]
    for group in ranked:
        at_peak = [p["bytes_at_peak"] for p in group if p["bytes_at_peak"] is not None]
        rows.append(
            (
                str(group[0]["pid"]) if len(group) == 1 else f"{len(group)} x",
                _cut(group[0]["name"]),
                format_bytes(sum(at_peak)) if at_peak else "-",
                format_bytes(max(p["peak_bytes"] for p in group)),
            )
        )
    return [*_table(rows, "><>>"), ""] if ranked else []


def _table(rows: list[Any], alignments: str) -> list[str]:
    return [f"  {line}" for line in aligned(rows, alignments)] if rows else []


def _cut(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LABEL_WIDTH else text[: _LABEL_WIDTH - 3] + "..."


def time_unit(seconds: float) -> tuple[str, int]:
    """The unit to give such a time in, and its length in seconds."""
    return ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 300 else ("s", 1)


def _duration(seconds: float) -> str:
    name, length = time_unit(seconds)
    return f"{seconds / length:.1f} {name}"


def check_can_plot(path: Path) -> None:
    """Raises before the job runs if the plot could not be made afterwards.

    It does not import matplotlib, whose memory would count against the job's limit.
    """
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
    """Draws the result of `facts_of`."""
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
