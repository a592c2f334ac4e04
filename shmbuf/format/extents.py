"""Reading a store's segments with no arena. _native/disk/group.h and index_entry.h have the bytes.

An extent is consecutive steps of one lane: groups of rows in N.rows, and an entry in N.index.
"""

from __future__ import annotations

import functools
import os
import zlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.errors import ShmbufError
from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from numpy.typing import NDArray

MOST_SEGMENT_BYTES = 64 << 30  # as in group.h


class Extents(NamedTuple):
    """The entries of an N.index, with an item in each array for each of them."""

    lane: NDArray[np.int64]
    position: NDArray[np.int64]
    rows: NDArray[np.int64]
    offset: NDArray[np.int64]  # in N.rows
    size: NDArray[np.int64]
    index_end: NDArray[np.int64]  # of the entry, in N.index


class IndexedRows(NamedTuple):
    """What an N.index says of each row, extent after extent."""

    flags: NDArray[np.uint8]
    first_priorities: NDArray[np.float32]
    locations: NDArray[np.uint64]


@functools.cache
def require_crc32() -> None:
    """Lets the native code call the checksum that is inside the ``zlib-ng`` package."""
    with importing:
        from zlib_ng import zlib_ng

    if not _native.load_crc32(os.fsencode(zlib_ng.__file__)):
        raise ShmbufError(
            "a store needs zng_crc32_z, which this build of the zlib-ng package does not export; "
            "run `pip install --force-reinstall zlib-ng`"
        )


def log_salt(store_id: str, buffer_index: int) -> int:
    """The number that ties the checksums of a buffer's log to that store and that buffer."""
    return zlib.crc32(f"{store_id}/{buffer_index}".encode())


def manifest_opening(store_id: str, epoch: int) -> bytes:
    """How the JSON of the store's manifest begins, until the store is resumed again."""
    return f'{{"epoch":{epoch},"id":"{store_id}"'.encode()


def read_index(data: bytes, salt: int, segment: int, envs: int) -> Extents:
    """The entries of a segment's N.index, up to the first that is torn or damaged."""
    require_crc32()
    return Extents(*_native.read_index(data, salt, segment, envs).T)


def index_rows(data: bytes, salt: int, segment: int, envs: int) -> IndexedRows:
    """The rows of the entries that `read_index` gives."""
    require_crc32()
    return IndexedRows(*_native.index_rows(data, salt, segment, envs))


def sound_bytes(data: bytes, salt: int, lane: int, segment: int, offset: int) -> int:
    """How much of ``data``, which begins with a group at that offset of N.rows, is sound groups."""
    require_crc32()
    return _native.sound_groups(data, salt, lane, segment, offset)
