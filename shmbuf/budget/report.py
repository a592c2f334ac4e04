"""A plan as text, for 80 columns and without a table library."""

from __future__ import annotations

from collections.abc import Sequence

from shmbuf.budget.footprint import Footprint
from shmbuf.budget.growth import expected_rows
from shmbuf.budget.limits.limit import Limit
from shmbuf.format.layout import BufferLayout, needs_of
from shmbuf.spec.specs import Specs, is_compressed
from shmbuf.support.text import aligned, format_bytes, printable

_MOST_BUFFERS = 20


def _contents(buffer: BufferLayout, specs: Specs) -> str:
    count, unit = needs_of(buffer.spec, specs).contents
    if (geometry := buffer.geometry) and geometry.least_blocks:
        count = count if is_compressed(buffer.spec) else geometry.least_blocks * geometry.block_rows
        return f"at least {count:,} rows of {format_bytes(buffer.payload_bytes / count)}"
    return f"{count:,} {unit} of {format_bytes(buffer.payload_bytes / count)}"


def growth_lines(footprint: Footprint, limits: Sequence[Limit]) -> list[str]:
    """What each elastic buffer is expected to grow to. Those that compete get equal shares."""
    left, limit = footprint.growth(limits)
    rows, elastic = [], sorted(footprint.elastic, key=lambda b: b.most_bytes - b.least_bytes)
    for number, buffer in enumerate(elastic):
        assert buffer.geometry
        grown = min(buffer.most_bytes - buffer.least_bytes, left // (len(elastic) - number))
        left -= grown
        count = expected_rows(buffer, grown)
        key = list(footprint.layout.buffers)[buffer.index]
        size = format_bytes(buffer.least_bytes + grown)
        rows.append(
            (
                f"  {printable(key)}",
                size,
                f"about {count:,} rows"
                + ", or more as they compress"
                * (is_compressed(buffer.spec) and count < buffer.geometry.rows),
            )
        )
    cause = "  as far as its spec allows"
    if limit:
        cushion = format_bytes(footprint.usage.cushion.under(limit, limits))
        cause = f"  which leaves a cushion of {cushion} under the {limit.name} limit"
        if limit.kind == "mount":
            cause += '\n  (with backing="auto" the mount does not limit it)'
    return [*aligned([("Expected to grow to", "", ""), *rows], "<><"), *cause.split("\n")]


def size_lines(footprint: Footprint) -> list[str]:
    buffers = footprint.layout.buffers
    shown = sorted(buffers, key=lambda key: -buffers[key].least_bytes)[:_MOST_BUFFERS]
    rows = [("Buffers", "", "")]
    rows += [
        (
            f"  {printable(key)}",
            format_bytes(buffer.least_bytes),
            _contents(buffer, footprint.layout.specs),
        )
        for key, buffer in buffers.items()
        if key in shown
    ]
    if rest := [buffer.least_bytes for key, buffer in buffers.items() if key not in shown]:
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
