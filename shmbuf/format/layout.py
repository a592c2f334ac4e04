"""The byte layout of an arena: one function gives both the estimate and the offsets.

An arena stores its offsets, so a later release may choose others for the same specs.
"""

from __future__ import annotations

import json
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any, Literal

from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.format.description import (
    FORMAT_VERSION,
    check_version,
    decoding,
    encode_json,
    plain_specs,
    specs_from_plain,
)
from shmbuf.format.geometry import (
    MOST_ROOM_BYTES,
    Cache,
    Geometry,
    Stored,
    cache_of,
    geometry_of,
    holes,
    index_of,
    is_possible,
)
from shmbuf.format.header import ANONYMOUS_BYTES, HEADER_BYTES, Header
from shmbuf.format.regions import (
    REGION_ALIGNMENT,
    Needs,
    Region,
    place,
)
from shmbuf.format.replay_needs import replay_needs
from shmbuf.format.rows import round_up, row_format
from shmbuf.format.slots import batches_needs, exchange_needs, ring_needs, weights_needs
from shmbuf.format.words import (
    CONTROL_BYTES,
    FINDINGS_BYTES,
    NOTE_BYTES,
    PEER_BYTES,
)
from shmbuf.spec.cross_checks import checked_specs
from shmbuf.spec.specs import (
    MAX_PEERS,
    BatchSpec,
    ExchangeSpec,
    ReplaySpec,
    RingSpec,
    Spec,
    Specs,
    WeightsSpec,
    is_elastic,
    max_bytes_problem,
)
from shmbuf.support.arguments import MAX_BYTES, ValueObject

FILE_ALIGNMENT = 4096
LARGEST_PAGE = 64 << 10

Backing = Literal["shm", "anonymous"]

# Slack for the pages that a buffer's holes lose to alignment, which depends on where it is placed.
_PAGES_SHARED_BYTES = 32 << 10
_CACHE_REGIONS = {
    *("cache_blocks", "cache_tables", "reserved_cache_blocks", "rows", "final_offsets"),
    *("log", "log_blocks", "reserved_log_blocks"),
}
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class EarlierFormat(CorruptSegment):
    """Peers of different formats never share an arena."""


@dataclass(frozen=True, eq=False, repr=False)
class BufferLayout(ValueObject):
    """Where one buffer lies in its arena, and what it takes."""

    spec: Spec
    index: int
    regions: Mapping[str, Region]
    payload_bytes: int  # the fields' data alone
    segment_bytes: int  # with its counters, flags, tree and padding
    private_bytes: int  # the heap that each process which uses it needs
    geometry: Geometry | None = None  # of a replay buffer; with a store, of its index
    cache: Cache | None = None  # with a store

    @property
    def row_geometry(self) -> Geometry | None:
        """That of the blocks that have the rows' bytes, and of their log."""
        return self.cache.geometry if self.cache else self.geometry

    @property
    def yields(self) -> bool:
        """Whether it gives memory back when the job needs it."""
        return bool(self.cache) or is_elastic(self.spec)

    @property
    def can_grow(self) -> bool:
        return any(each and each.can_grow for each in (self.geometry, self.row_geometry))

    @property
    def holes(self) -> list[Region]:
        """The pages that a replay buffer gets only as it grows, in order."""
        if not (self.geometry and self.can_grow):
            return []
        assert isinstance(self.spec, ReplaySpec)
        sizes, found = {name: size for name, (_, size) in self.regions.items()}, []
        for name, start, end in holes(self.geometry, self.cache, self.spec.writers, sizes):
            offset = self.regions[name].offset
            start = round_up(offset + start, _PAGE_BYTES)
            if (size := (offset + end) // _PAGE_BYTES * _PAGE_BYTES - start) > 0:
                found.append(Region(start, size))
        return sorted(found)

    @property
    def least_bytes(self) -> int:
        """What it takes from the start, and never gives back."""
        return self.segment_bytes - sum(size for _, size in self.holes)

    @property
    def most_bytes(self) -> int:
        """What it could grow to if no limit stood in the way."""
        most = int(getattr(self.spec, "max_bytes", 0) or MAX_BYTES)
        return min(self.segment_bytes, most + self.index_bytes[1])

    @property
    def index_bytes(self) -> tuple[int, int]:
        """With a store, the least and the most that the index takes. ``max_bytes`` excludes it."""
        if not self.cache:
            return 0, 0
        cached = [region for name, region in self.regions.items() if name in _CACHE_REGIONS]
        most = self.segment_bytes - sum(size for _, size in cached)
        missing = sum(
            size for start, size in self.holes if not any(0 <= start - a < n for a, n in cached)
        )
        return most - missing, most


@dataclass(frozen=True, eq=False, repr=False)
class Layout(ValueObject):
    """Where everything lies in an arena."""

    specs: Specs
    description: bytes
    regions: Mapping[str, Region]
    buffers: Mapping[str, BufferLayout]
    segment_bytes: int
    backing: Backing = "shm"

    @property
    def file_bytes(self) -> int:
        """How much of the arena, from its start, is in the file. The rest is in System V memory."""
        return self.segment_bytes if self.backing == "shm" else _small_file_bytes(self.regions)

    @property
    def reserved(self) -> list[Region]:
        """The ranges that `allocate` reserves: all but the holes of buffers that grow."""
        ranges, start = [], 0
        for hole in (hole for buffer in self.buffers.values() for hole in buffer.holes):
            ranges.append(Region(start, hole.offset - start))
            start = hole.offset + hole.size
        return [each for each in (*ranges, Region(start, self.segment_bytes - start)) if each.size]

    @property
    def least_bytes(self) -> int:
        return sum(size for _, size in self.reserved)

    @property
    def payload_bytes(self) -> int:
        return sum(buffer.payload_bytes for buffer in self.buffers.values())


def layout_of(
    specs: Specs,
    backing: Backing = "shm",
    room_bytes: int = MOST_ROOM_BYTES,
    stored: Mapping[str, Stored] | None = None,
) -> Layout:
    """The layout of a new arena.

    ``room_bytes`` is more than a buffer could ever grow to on this machine. ``stored`` names
    the replay buffers whose rows go to a store.
    """
    specs, stored = checked_specs(specs), stored or {}
    needs = {key: _needs_within(x, specs, room_bytes, stored.get(key)) for key, x in specs.items()}
    # The table of regions is in the header, and its offsets depend on the header's size.
    header_bytes = FILE_ALIGNMENT
    while True:
        regions, buffers, size = _placed(specs, needs, header_bytes, backing)
        description = encode_json(
            {
                "specs": plain_specs(specs),
                "regions": regions,
                "buffers": {key: _plain_buffer(buffer) for key, buffer in buffers.items()},
            }
        )
        if _header_bytes(description, backing) <= header_bytes:
            return Layout(specs, description, regions, buffers, size, backing)
        header_bytes = round_up(_header_bytes(description, backing), FILE_ALIGNMENT)


def _needs_within(spec: Spec, specs: Specs, room_bytes: int, stored: Stored | None) -> Needs:
    if not isinstance(spec, ReplaySpec):
        return needs_of(spec, specs)
    if stored and not spec.pooled:
        raise SchemaError(
            "pooled=False gives each writer a fixed share of memory, so it cannot go with store=; "
            "leave pooled out, or give each writer a buffer of its own"
        )
    form, tried = row_format(spec.fields, spec.episodes), spec
    while True:  # a larger max_bytes needs larger tables, so repeat until one suffices
        if stored:
            cache = cache_of(tried, form, stored, room_bytes)
            needs = replay_needs(tried, specs, index_of(tried, form, stored), cache)
        else:
            needs = replay_needs(tried, specs, geometry_of(tried, form, room_bytes))
        if spec.max_bytes is None:
            return needs
        alone = _buffer_layout(tried, 0, needs, *place(_buffer_sizes(needs)))
        least = alone.least_bytes - alone.index_bytes[0] + _PAGES_SHARED_BYTES
        if least <= (most := int(tried.max_bytes or least)):
            if tried is spec:
                return needs
            if stored and not spec.min_capacity:
                raise SchemaError(
                    f"max_bytes={spec.max_bytes:,} leaves the writers no room for rows that are "
                    f"not on disk yet; pass max_bytes='{most >> 20}MiB' or more"
                )
            raise SchemaError(max_bytes_problem(spec, most))
        tried = replace(tried, max_bytes=round_up(least, 1 << 20))


def _header_bytes(description: bytes, backing: Backing) -> int:
    return HEADER_BYTES + ANONYMOUS_BYTES * (backing == "anonymous") + len(description)


def _small_file_bytes(regions: Mapping[str, Region]) -> int:
    """An anonymous arena's file has the arena's own regions, in whole pages, and no buffer."""
    return round_up(max(offset + size for offset, size in regions.values()), LARGEST_PAGE)


def stored_layout(header: Header) -> Layout:
    """The layout of an existing arena. The caller prefixes an error's text with the path."""
    check_version(header.version)
    if header.version < FORMAT_VERSION:
        raise EarlierFormat("it was made by an earlier release of shmbuf")
    backing: Backing = "anonymous" if header.anonymous else "shm"
    with decoding():
        plain = json.loads(header.description)
        specs, buffers = specs_from_plain(plain["specs"]), {}
        header_bytes = _header_bytes(header.description, backing)
        regions, end = _stored_regions(plain["regions"], _arena_sizes(header_bytes), 0)
        for index, (key, spec) in enumerate(specs.items()):
            stored, start = plain["buffers"][key], end
            needs = _stored_needs(spec, specs, stored)
            placed, end = _stored_regions(stored["regions"], _buffer_sizes(needs), start)
            buffers[key] = _buffer_layout(spec, index, needs, placed, end - start)
    size = round_up(end, FILE_ALIGNMENT)
    return Layout(specs, header.description, regions, buffers, size, backing)


def _arena_sizes(header_bytes: int) -> dict[str, int]:
    return {
        "header": header_bytes,
        "control": CONTROL_BYTES,
        "peers": PEER_BYTES * MAX_PEERS,
        "findings": FINDINGS_BYTES,
        "guard_note": NOTE_BYTES,
        "dump_note": NOTE_BYTES,
        "store_note": NOTE_BYTES,
        "checkpoint_note": NOTE_BYTES,
    }


def _buffer_sizes(needs: Needs) -> dict[str, int]:
    return {"control": CONTROL_BYTES, **needs.sizes}


def _buffer_layout(
    spec: Spec, index: int, needs: Needs, regions: Mapping[str, Region], size: int
) -> BufferLayout:
    sizes = needs.payload_bytes, size, needs.private_bytes
    return BufferLayout(spec, index, regions, *sizes, needs.geometry, needs.cache)


def _placed(
    specs: Specs, needs: Mapping[str, Needs], header_bytes: int, backing: Backing = "shm"
) -> tuple[dict[str, Region], dict[str, BufferLayout], int]:
    """The arena's own regions, each buffer's layout, and the size of all."""
    regions, end = place(_arena_sizes(header_bytes))
    if backing == "anonymous":
        end = _small_file_bytes(regions)
    buffers = {}
    for index, (key, spec) in enumerate(specs.items()):
        start = end
        placed, end = place(_buffer_sizes(needs[key]), start)
        buffers[key] = _buffer_layout(spec, index, needs[key], placed, end - start)
    if end > MAX_BYTES:
        raise SchemaError(f"the buffers take {end:,} bytes, more than any machine can map")
    return regions, buffers, round_up(end, FILE_ALIGNMENT)


def _plain_buffer(buffer: BufferLayout) -> dict[str, Any]:
    plain = {"regions": buffer.regions, **_plain_geometry(buffer.geometry)}
    if cache := buffer.cache:
        plain["cache"] = {
            **_plain_geometry(cache.geometry),
            "unwritten_bytes": cache.unwritten_bytes,
        }
    return plain


def _plain_geometry(geometry: Geometry | None) -> dict[str, Any]:
    return {name: size for name, size in geometry._asdict().items() if size} if geometry else {}


def _stored_geometry(plain: Mapping[str, Any]) -> Geometry:
    return Geometry(*(operator.index(plain.get(name, 0)) for name in Geometry._fields))


def _stored_needs(spec: Spec, specs: Specs, stored: Mapping[str, Any]) -> Needs:
    if not isinstance(spec, ReplaySpec):
        return needs_of(spec, specs)
    geometry, cache = _stored_geometry(stored), None
    if plain := stored.get("cache"):
        cache = Cache(_stored_geometry(plain), operator.index(plain["unwritten_bytes"]))
    if not is_possible(geometry, spec, row_format(spec.fields, spec.episodes), cache):
        raise CorruptSegment("its blocks do not suit its buffers")
    return replay_needs(spec, specs, geometry, cache)


def _stored_regions(
    table: Mapping[str, Any], sizes: Mapping[str, int], start: int
) -> tuple[dict[str, Region], int]:
    """Takes the regions from a stored table. They must be large enough, aligned and in order."""
    regions = {}
    for name, least in sizes.items():
        offset, size = map(operator.index, table[name])
        if offset < start or offset % REGION_ALIGNMENT or size < least:
            raise CorruptSegment(f"its region {name!r} is too small or out of place")
        regions[name] = Region(offset, least)
        start = round_up(offset + size, REGION_ALIGNMENT)
    return regions, start


@singledispatch
def needs_of(spec: Spec, specs: Specs) -> Needs:
    """The needs of a buffer among those ``specs``. Each kind registers its own."""
    raise SchemaError(f"no format is known for a {type(spec).__name__}")


needs_of.register(BatchSpec, batches_needs)
needs_of.register(ExchangeSpec, exchange_needs)
needs_of.register(ReplaySpec, replay_needs)
needs_of.register(RingSpec, ring_needs)
needs_of.register(WeightsSpec, weights_needs)
