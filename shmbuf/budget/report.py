"""A plan as text, for 80 columns and without a table library."""

from __future__ import annotations

from collections.abc import Sequence

from shmbuf.budget.footprint import Footprint
from shmbuf.budget.limits.limit import Limit
from shmbuf.format.layout import BufferLayout, needs_of
from shmbuf.spec.specs import Specs
from shmbuf.support.text import aligned, format_bytes, printable

_MOST_BUFFERS = 20


def _contents(buffer: BufferLayout, specs: Specs) -> str:
    count, unit = needs_of(buffer.spec, specs).contents
    return f"{count:,} {unit} of {format_bytes(buffer.payload_bytes / count)}"


def size_lines(footprint: Footprint) -> list[str]:
    buffers = footprint.layout.buffers
    shown = sorted(buffers, key=lambda key: -buffers[key].segment_bytes)[:_MOST_BUFFERS]
    rows = [("Buffers", "", "")]
    rows += [
        (
            f"  {printable(key)}",
            format_bytes(buffer.segment_bytes),
            _contents(buffer, footprint.layout.specs),
        )
        for key, buffer in buffers.items()
        if key in shown
    ]
    if rest := [buffer.segment_bytes for key, buffer in buffers.items() if key not in shown]:
        rows.append((f"  {len(rest)} smaller", format_bytes(sum(rest)), ""))
    rows += [("", "", ""), ("Memory", "", "")]
    for name, size, exact in footprint.parts:
        how = "as given" if name == "reserve" else "exact" if exact else "estimate"
        if name == "page tables":
            how += f", for {footprint.processes} process(es)"
            how += " and the guard" if footprint.usage.guard else ""
        rows.append((f"  {name}", format_bytes(size), how))
    if not (heaps := footprint.usage.heaps):
        if not footprint.usage.reserve_bytes:
            rows.append(("  reserve", format_bytes(0), "as given, so no heap may grow"))
        return aligned([*rows, ("  total", format_bytes(footprint.memory_bytes), "")], "<><")
    rows += [
        ("  total", format_bytes(footprint.memory_bytes), ""),
        ("", "", ""),
        ("Heaps to come", format_bytes(heaps.size_bytes), "estimate, until you give reserve="),
    ]
    return aligned(rows, "<><") + [f"  {line}" for line in heaps.basis]


def limit_lines(limits: Sequence[Limit], footprint: Footprint | None = None) -> list[str]:
    """Each limit, and under it where it was read; with a footprint, also what that needs."""
    rows = [["Limits", "limit", "in use", "headroom", "needed" if footprint else "", ""]]
    for limit in limits:
        row = [f"  {limit.name}", "none" if limit.known else "unknown", "", "", "", ""]
        if limit.limit_bytes is not None:
            used, headroom = limit.used_bytes, limit.headroom_bytes or 0
            row[1] = format_bytes(limit.limit_bytes)
            row[2:4] = "unknown" if used is None else format_bytes(used), format_bytes(headroom)
            if footprint:
                needed = footprint.needed(limit)
                share = "too much" if needed > headroom else f"{needed / headroom:.0%}"
                row[4:] = format_bytes(needed), share
        rows.append(row)
    heading, *figures = aligned(rows, "<>>>>>")
    lines = [heading]
    for limit, line in zip(limits, figures, strict=True):
        origin = f"{limit.source}: {limit.note}" if limit.note else limit.source
        lines += [line, f"    {printable(origin)}"]
    return lines
