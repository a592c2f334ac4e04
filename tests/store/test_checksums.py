"""A group's checksum is zlib's CRC-32, and covers its place."""

import struct
import zlib

import numpy as np

from shmbuf.format.extents import sound_bytes

PLACE = (0x1234ABCD, 3, 7, 4096)  # salt, lane, segment, offset


def group_of(body):
    rest = struct.pack("<I", 1 + len(body) // 8) + body
    return struct.pack("<I", zlib.crc32(struct.pack("<IIQQ", *PLACE) + rest)) + rest


def test_groups_of_every_size_pass():
    random = np.random.default_rng(0)
    for size in [*range(8, 1400, 8), 100_000]:
        group = group_of(random.bytes(size))
        assert sound_bytes(group, *PLACE) == len(group)


def test_a_changed_bit_or_place_fails():
    group = group_of(np.random.default_rng(0).bytes(1000))
    for bit in range(8 * len(group)):
        changed = bytearray(group)
        changed[bit // 8] ^= 1 << bit % 8
        assert sound_bytes(bytes(changed), *PLACE) == 0
    for index in range(4):
        assert sound_bytes(group, *(n + (i == index) for i, n in enumerate(PLACE))) == 0
    assert sound_bytes(group[:-1], *PLACE) == 0
