"""Regions of an arena, and how a kind of buffer asks for its own."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from shmbuf.format.geometry import Cache, Geometry
from shmbuf.format.rows import round_up
from shmbuf.spec.specs import MAX_PEERS

REGION_ALIGNMENT = 256  # what DLPack asks of a tensor
CACHE_LINE = 64
ROLE_TABLE_BYTES = 8 * MAX_PEERS


class Region(NamedTuple):
    offset: int
    size: int


class Needs(NamedTuple):
    """What one buffer takes: its regions' ``sizes``, and what the plan wants to know besides."""

    sizes: dict[str, int]
    payload_bytes: int
    contents: tuple[int, str]  # such as (4, "slots")
    writers: int = 0  # processes
    private_bytes: int = 0
    private_to: Literal["one", "writers"] = "one"  # who holds the private bytes
    record_bytes: int = 0  # the most that saving holds at once
    geometry: Geometry | None = None
    learners: int = 1  # processes
    cache: Cache | None = None


def place(sizes: Mapping[str, int], start: int = 0) -> tuple[dict[str, Region], int]:
    regions = {}
    for name, size in sizes.items():
        regions[name] = Region(start, size)
        start = round_up(start + size, REGION_ALIGNMENT)
    return regions, start
