"""A plan as text for 80 columns, and as plain data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from shmbuf.budget.disk import DiskPlan
from shmbuf.budget.footprint import Footprint
from shmbuf.budget.growth import expected_rows
from shmbuf.budget.heaps import Heaps
from shmbuf.budget.limits.disk import MAX_DISK
from shmbuf.budget.limits.host import FORBIDDEN
from shmbuf.budget.limits.limit import Limit
from shmbuf.format.layout import BufferLayout, needs_of
from shmbuf.spec.specs import Specs, declared_fields, field_bytes, is_compressed, kind_of
from shmbuf.support.text import aligned, format_bytes, printable

HIDDEN_PARENTS = (
    "A limit on a cgroup above this container, such as a pod's, cannot be seen from inside. "
    "If you know of one, declare it with memory_limit= or SHMBUF_MEMORY_LIMIT."
)
_MOST_BUFFERS = 20


def _contents(buffer: BufferLayout, specs: Specs) -> str:
    count, unit = needs_of(buffer.spec, specs).contents
    if buffer.cache:
        size = format_bytes(field_bytes(declared_fields(buffer.spec)))
        return f"the index, and the newest rows of {size}"
    if (geometry := buffer.geometry) and buffer.yields:
        count = count if is_compressed(buffer.spec) else geometry.least_blocks * geometry.block_rows
        return f"at least {count:,} rows of {format_bytes(buffer.payload_bytes / count)}"
    return f"{count:,} {unit} of {format_bytes(buffer.payload_bytes / count)}"


def growth_lines(footprint: Footprint, limits: Sequence[Limit]) -> list[str]:
    """What each elastic buffer is expected to grow to. Those that compete get equal shares."""
    left, limit = footprint.growth(limits)
    rows, elastic = [], sorted(footprint.elastic, key=lambda b: b.most_bytes - b.least_bytes)
    for number, buffer in enumerate(elastic):
        assert buffer.row_geometry
        grown = min(buffer.most_bytes - buffer.least_bytes, left // (len(elastic) - number))
        left -= grown
        count = expected_rows(buffer, grown)
        if buffer.cache and buffer.geometry:
            count = min(count, buffer.geometry.lane_rows)
        key = list(footprint.layout.buffers)[buffer.index]
        size = format_bytes(buffer.least_bytes + grown)
        rows.append(
            (
                f"  {printable(key)}",
                size,
                f"about {count:,} rows"
                + " in memory" * bool(buffer.cache)
                + ", or more as they compress"
                * (is_compressed(buffer.spec) and count < buffer.row_geometry.rows),
            )
        )
    cause = "  as far as its spec allows"
    if limit:
        cushion = format_bytes(footprint.usage.cushion.under(limit, limits))
        cause = f"  which leaves a cushion of {cushion} under the {limit.name} limit"
        if limit.kind == "mount":
            cause += '\n  (with backing="anonymous" the mount does not limit it)'
    return [*aligned([("Expected to grow to", "", ""), *rows], "<><"), *cause.split("\n")]


def disk_lines(disk: DiskPlan) -> list[str]:
    rows = [("Disk", "", "")]
    for key, buffer in list(disk.buffers.items())[:_MOST_BUFFERS]:
        held = f"for {buffer.stored.rows:,} rows"
        if buffer.full_bytes > buffer.max_bytes:
            held = "for as many rows as fit once compressed"
        rows.append(
            (f"  {printable(key)}", format_bytes(min(buffer.full_bytes, buffer.max_bytes)), held)
        )
    rows += [
        ("  checkpoints", format_bytes(disk.checkpoint_bytes), "at most, for their own files"),
        (
            "  pinned rows",
            format_bytes(disk.pinned_bytes),
            "at most, that only checkpoints still need",
        ),
    ]
    return aligned(rows, "<><")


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
    if least := heaps.least_bytes:
        rows.append(("  at least", format_bytes(least), "for bare interpreters, under spawn"))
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


def limit_dict(limit: Limit) -> dict[str, Any]:
    return {**dataclasses.asdict(limit), "headroom_bytes": limit.headroom_bytes}


def strain_sentence(footprint: Footprint, limit: Limit, directory: str) -> str:
    """Says how near the arena comes to the limit, or by how much it exceeds it."""
    if limit.name == FORBIDDEN:
        return f"An anonymous arena cannot be made: {limit.note} ({limit.source})."
    needed, headroom = footprint.needed(limit), limit.headroom_bytes or 0
    left = f"{format_bytes(headroom)} left under the {limit.name} limit"
    if limit.name == "mount":
        left = f"{format_bytes(headroom)} free in {printable(directory)}"
    elif limit.kind == "disk":
        room = "that max_disk allows" if limit.name == MAX_DISK else "that it may take of its disk"
        left = f"{format_bytes(headroom)} {room}"
    if needed > headroom:
        outcome = f"{format_bytes(needed - headroom)} more than the {left}"
    else:
        outcome = f"{needed / headroom:.0%} of the {left}"
        if heaps := footprint.estimated(limit):
            outcome += (
                f", or {(needed + heaps) / headroom:.0%} with an estimated "
                f"{format_bytes(heaps)} of heaps to come"
            )
        if needed > headroom - limit.dirty_bytes:
            outcome += ", and fits only once dirty file cache has been written to disk"
    with_workers = footprint.least_heap_bytes and limit.kind == "memory"
    subject = "The arena and its spawned workers need" if with_workers else "The arena needs"
    subject = "The store needs" if limit.kind == "disk" else subject
    return f"{subject} {format_bytes(needed)}, {outcome}."


def _disk_dict(disk: DiskPlan) -> dict[str, Any]:
    return {
        "path": disk.path,
        "needed_bytes": disk.needed_bytes,
        "max_bytes": disk.max_bytes,
        "checkpoint_bytes": disk.checkpoint_bytes,
        "pinned_bytes": disk.pinned_bytes,
        "buffers": {
            key: {"rows": each.stored.rows, "disk_bytes": min(each.full_bytes, each.max_bytes)}
            for key, each in disk.buffers.items()
        },
    }


def figures_dict(footprint: Footprint, limits: Sequence[Limit]) -> dict[str, Any]:
    heaps = footprint.usage.heaps or Heaps()
    growth, binding = footprint.growth(limits)
    return {
        "backing": footprint.layout.backing,
        "processes": footprint.processes,
        "payload_bytes": footprint.layout.payload_bytes,
        "segment_bytes": footprint.layout.least_bytes,
        "memory_bytes": footprint.memory_bytes,
        "growth": {"expected_bytes": growth, "limit": binding.name if binding else None},
        "buffers": {
            key: {
                "kind": kind_of(buffer.spec),
                "payload_bytes": buffer.payload_bytes,
                "segment_bytes": buffer.least_bytes,
            }
            for key, buffer in footprint.layout.buffers.items()
        },
        **({"store": _disk_dict(footprint.disk)} if footprint.disk else {}),
        "memory": [part._asdict() for part in footprint.parts],
        "heaps": {
            "estimate_bytes": heaps.size_bytes,
            "least_bytes": heaps.least_bytes,
            "basis": "; ".join(heaps.basis),
        },
        "limits": [
            {**limit_dict(limit), "needed_bytes": footprint.needed(limit)} for limit in limits
        ],
    }
