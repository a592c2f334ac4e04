"""Reads the memory of the NUMA nodes that the arena's pages are bound to."""

from __future__ import annotations

import mmap
import re

from shmbuf.budget.limits.kernel_files import Mount, numbers_in, read_table, read_text
from shmbuf.budget.limits.limit import Limit
from shmbuf.budget.limits.reader import LimitSource, Term, figures

NUMA, MOUNT_POLICY = "NUMA nodes", "the mount's mpol="

_NODES = "/sys/devices/system/node"
_KEYS = {
    Term.LIMIT: ("MemTotal",),
    Term.USAGE: ("MemTotal",),
    Term.CACHE: ("MemFree", "Active(file)", "Inactive(file)"),
    Term.DIRTY: ("Dirty", "Writeback"),
    Term.SLAB: ("SReclaimable",),
    Term.SHARED: ("Shmem",),
}
_LIST = r"(\d{1,4}(?:[-,]\d{1,4})*)"
_BOUND = rf"bind(?:=[a-z|]+)?:{_LIST}"


def numa_sources(mount: Mount | None, freed_bytes: int = 0) -> list[LimitSource]:
    """Returns a limit if a cpuset, ``numactl --membind`` or the mount rules out some node.

    ``mount`` is None for an anonymous arena, which does not lie on it.
    """
    nodes, source = _binding(mount)
    if not source:
        return []
    tables = [read_table(_meminfo(node)) for node in nodes]
    if not all("MemTotal" in table for table in tables):
        note = "the nodes cannot be read"
        return [LimitSource(Limit(NUMA, "memory", source, known=False, note=note))]
    note = f"only node {', '.join(map(str, sorted(nodes)))} may be used"
    read = tuple(
        figure
        for node in sorted(nodes)
        for term, keys in _KEYS.items()
        for figure in figures(term, _meminfo(node), *keys)
    )
    freed = min(freed_bytes, sum(table.get("Shmem", 0) for table in tables))
    limit = Limit(NUMA, "memory", source, note=note)
    return [LimitSource(limit, read, extra_bytes=_kernels_reserve(nodes) - freed)]


def _meminfo(node: int) -> str:
    return f"{_NODES}/node{node}/meminfo"


def _binding(mount: Mount | None) -> tuple[set[int], str]:
    """Returns the nodes that the arena may lie on, and what rules out the rest, if anything."""
    nodes = _nodes(read_text(f"{_NODES}/has_memory"), _LIST)
    if len(nodes) < 2:
        return nodes, ""
    options = ",".join(mount.options) if mount else ""
    # A relative policy's numbers are not those of nodes.
    policy = MOUNT_POLICY, _nodes(options, f"mpol=(?!bind=relative){_BOUND}")
    if "mpol=" not in options:
        # Only the first line, since the kernel walks the page tables for each.
        first = (read_text("/proc/self/numa_maps", 128) or "").partition("\n")[0]
        policy = "numactl --membind", _nodes(first, rf"^\w+ {_BOUND}")
    cpuset = _nodes(read_text("/proc/self/status"), rf"Mems_allowed_list:\s*{_LIST}")
    causes = []
    for cause, allowed in (("cpuset.mems", cpuset), policy):
        if nodes & allowed and nodes - allowed:
            nodes &= allowed
            causes.append(cause)
    return nodes, " and ".join(causes)


def _nodes(text: str | None, pattern: str) -> set[int]:
    found = re.search(pattern, text or "", re.ASCII)
    return numbers_in(found[1] if found else "")


def _kernels_reserve(nodes: set[int]) -> int:
    """Adds up the free memory that each zone withholds. With less than that, the kernel kills."""
    pages = 0
    for zone in (read_text("/proc/zoneinfo") or "").split("Node ")[1:]:
        figures = re.match(
            r"(\d{1,4}),.*?\bmin +(\d{1,20}).*?managed +(\d{1,20}).*?protection: \(([\d, ]*)\)",
            zone,
            re.DOTALL | re.ASCII,
        )
        if figures and int(figures[1]) in nodes:
            kept_low = max(map(int, re.findall(r"\d{1,20}", figures[4])), default=0)
            pages += min(int(figures[3]), int(figures[2]) + kept_low)
            # Each CPU's list of free pages is not in MemFree, and is drained before a kill.
            pages -= sum(map(int, re.findall(r"count: +(\d{1,20})", zone, re.ASCII)))
    return pages * mmap.PAGESIZE
