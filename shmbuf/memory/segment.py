"""An arena, checked and mapped as one range of addresses, whatever its backing."""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.format import words
from shmbuf.format.header import Header, read_header
from shmbuf.format.layout import EarlierFormat, Layout, stored_layout
from shmbuf.format.regions import Region
from shmbuf.format.words import ENDED, GUARD_BYTE, NOTE_STRUCT, OWNER_BYTE
from shmbuf.memory.names import Address
from shmbuf.support.locks import importing
from shmbuf.support.text import printable

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_NOTE_HEAD = struct.Struct(NOTE_STRUCT)


def wants_huge_pages() -> bool:
    return os.environ.get("SHMBUF_HUGE_PAGES") != "0"


def map_arena(
    address: Address, descriptor: int, header: Header, vacated: _native.Mapping | None = None
) -> _native.Mapping:
    """Maps an arena of either backing, at the addresses of ``vacated`` if there is one."""
    if not header.anonymous:
        return _native.Mapping(descriptor, header.segment_bytes, -1, vacated)
    with importing:
        from shmbuf.memory import system_v

    return system_v.attach(address, descriptor, header, vacated)


class StoreNote(NamedTuple):
    """Which store an arena has. It is written before the arena has any row, and never changes."""

    path: str
    id: str
    epoch: int  # how often the store had been resumed, this arena's own resume included


class Segment:
    """A mapped arena. Mapping it does not make this process a peer: `Session.join` does."""

    cleanup_registration: object = None  # in the process that made the arena

    def __init__(
        self, address: Address, mapping: _native.Mapping, header: Header, layout: Layout
    ) -> None:
        self.address = address
        self.header = header
        self.layout = layout
        self.mapping = mapping
        self.descriptor = self.mapping.fileno()  # holds no lock, so it can probe them all
        self.control = self.words(layout.regions["control"])
        self.findings = self.words(layout.regions["findings"])

    @classmethod
    def open(cls, address: Address, *, other_users: bool = False) -> Segment:
        with address.opened(other_users=other_users) as descriptor:
            try:
                header = read_header(descriptor)
                layout = stored_layout(header)
                size = os.fstat(descriptor).st_size
                if not size == header.segment_bytes == layout.file_bytes:
                    raise CorruptSegment(
                        f"it has {size:,} bytes where its buffers take {layout.file_bytes:,}"
                    )
                if header.anonymous and not size < header.anonymous.size == layout.segment_bytes:
                    raise CorruptSegment("its System V segment does not have its buffers' size")
            except EarlierFormat as error:
                raise CorruptSegment(
                    f"cannot use {printable(address.path)}: {error}. Run one release in all "
                    "processes. If the arena is kept, allocate with if_exists='adopt' converts it"
                ) from None
            except (CorruptSegment, SchemaError) as error:
                raise CorruptSegment(
                    f"cannot use {printable(address.path)}: {error}. "
                    "Use another name, or remove the file if nobody needs it"
                ) from None
            return cls(address, map_arena(address, descriptor, header), header, layout)

    @property
    def store(self) -> StoreNote | None:
        note = self.read_note("store_note")
        is_whole = [type(note.get(name)) for name in StoreNote._fields] == [str, str, int]
        return StoreNote(*map(note.__getitem__, StoreNote._fields)) if is_whole else None

    @property
    def has_owner(self) -> bool:
        return self.mapping.is_locked(OWNER_BYTE)

    @property
    def has_guard(self) -> bool:
        return self.mapping.is_locked(GUARD_BYTE)

    def is_alive(self, ticket: int) -> bool:
        return 0 < ticket < words.TICKET_LIMIT and self.mapping.is_locked(ticket)

    def words(self, region: Region) -> _native.Words:
        return _native.Words(self.mapping, region.offset, region.size // 8)

    def array(self, region: Region, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
        """`np.frombuffer` keeps the mapping alive for as long as any view of the array is."""
        count = region.size // np.dtype(dtype).itemsize
        return np.frombuffer(memoryview(self.mapping), dtype, count, region.offset)

    def native_regions(self, own: Mapping[str, Region]) -> dict[str, Region]:
        """A buffer's regions, with those of the arena that its native code needs."""
        regions = self.layout.regions
        ended = Region(regions["control"].offset + 8 * ENDED, 8)
        epoch = Region(regions["control"].offset + 8 * words.READ_EPOCH, 8)
        shared = {name: regions[name] for name in ("findings", "peers")}
        return {**own, **shared, "arena_closed": ended, "read_epoch": epoch}

    def write_note(self, name: str, note: Mapping[str, Any]) -> None:
        """Stores a little JSON in the named region, for the other peers to read."""
        text = json.dumps(note).encode()
        encoded = _NOTE_HEAD.pack(len(text), zlib.crc32(text)) + text
        room = self.array(self.layout.regions[name])
        if len(encoded) > len(room):
            raise SchemaError(f"these settings take over {len(room):,} bytes; use shorter paths")
        room[: len(encoded)] = np.frombuffer(encoded, np.uint8)

    def read_note(self, name: str) -> dict[str, Any]:
        """Reads a note. Returns an empty dict if there is none, or if it is half written."""
        room = self.array(self.layout.regions[name])
        length, checksum = _NOTE_HEAD.unpack(room[: _NOTE_HEAD.size].tobytes())
        text = room[_NOTE_HEAD.size :][:length].tobytes()
        try:
            note = json.loads(text) if zlib.crc32(text) == checksum else None
        except (ValueError, RecursionError):
            note = None
        return note if isinstance(note, dict) else {}
