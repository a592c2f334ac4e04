"""The first bytes of an arena, written once before it has a name.

They are the same in every format, as are the lock bytes, so any arena can be listed and collected.
"""

import os
import struct
import zlib
from typing import NamedTuple

from shmbuf.errors import CorruptSegment
from shmbuf.format.description import FORMAT_VERSION, MAX_DESCRIPTION_BYTES, check_version

MAGIC = b"\x89shmbuf\n"
HEADER_BYTES = 64

# magic, version, kept, file size, creation time in ns, UUID, length of what follows the header,
# whether that starts with an anonymous arena's record; then a CRC-32
_FIELDS = struct.Struct(f"<8sIIQQ16sII{HEADER_BYTES - 60}x")
_CHECKSUM = struct.Struct("<I")
_ANONYMOUS = struct.Struct("<iiQQ")
ANONYMOUS_BYTES = _ANONYMOUS.size


class Anonymous(NamedTuple):
    """The System V segment that holds an anonymous arena's buffers."""

    key: int
    id: int  # -1 until it is made
    ipc_namespace: int
    size: int  # the whole arena's


class Header(NamedTuple):
    """An arena's header, as parsed."""

    kept: bool
    segment_bytes: int
    created_ns: int
    uuid: bytes
    description: bytes
    version: int = FORMAT_VERSION
    anonymous: Anonymous | None = None

    def encode(self) -> bytes:
        rest = (_ANONYMOUS.pack(*self.anonymous) if self.anonymous else b"") + self.description
        fields = _FIELDS.pack(
            MAGIC,
            self.version,
            self.kept,
            self.segment_bytes,
            self.created_ns,
            self.uuid,
            len(rest),
            self.anonymous is not None,
        )
        return fields + _CHECKSUM.pack(zlib.crc32(fields + rest)) + rest


def has_magic(descriptor: int) -> bool:
    return os.pread(descriptor, len(MAGIC), 0) == MAGIC


def read_header(descriptor: int) -> Header:
    """Parses the header. The caller prefixes the text of a `CorruptSegment` with the path."""
    start = os.pread(descriptor, HEADER_BYTES, 0)
    if not start.startswith(MAGIC):
        raise CorruptSegment("it is not a shmbuf arena")
    if len(start) < HEADER_BYTES:
        raise CorruptSegment("it is cut short inside its header")
    _, version, kept, size, created_ns, uuid, length, anonymous = _FIELDS.unpack_from(start)
    description = os.pread(
        descriptor, min(length, MAX_DESCRIPTION_BYTES + ANONYMOUS_BYTES), HEADER_BYTES
    )
    (checksum,) = _CHECKSUM.unpack_from(start, _FIELDS.size)
    if checksum != zlib.crc32(start[: _FIELDS.size] + description):
        check_version(version)
        raise CorruptSegment("its header fails its checksum")
    record = None
    if anonymous and len(description) >= ANONYMOUS_BYTES:
        record = Anonymous(*_ANONYMOUS.unpack_from(description))
        description = description[ANONYMOUS_BYTES:]
    return Header(bool(kept), size, created_ns, uuid, description, version, record)
