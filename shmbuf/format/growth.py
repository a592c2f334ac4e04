"""Which bytes of a replay buffer have memory from the start, and what they then hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from shmbuf.format import words
from shmbuf.format.geometry import Geometry
from shmbuf.format.rows import round_up

# Each of these has an equal part for each block of rows.
BY_ROW = (
    "flags",
    "verdicts",
    "first_priorities",
    "final_offsets",
    "shared_leaves",
    "updates",
    "rows",
)


def tree_levels(rows: int) -> list[int]:
    """The nodes of the leaves and of each level of sums, each padded to whole groups."""
    level = round_up(rows, words.TREE_FAN_OUT)
    return [
        level,
        *([] if level == words.TREE_FAN_OUT else tree_levels(level // words.TREE_FAN_OUT)),
    ]


def holes(geometry: Geometry, sizes: Mapping[str, int]) -> Iterator[tuple[str, int, int]]:
    """Yields a region's name, and the start and end in it of bytes that have no memory yet."""
    for name in filter(sizes.__contains__, BY_ROW):
        yield name, sizes[name] // geometry.blocks * geometry.least_blocks, sizes[name]
    yield "log", geometry.log_block_bytes * geometry.least_log_blocks, sizes["log"]
    start = 0
    while 4 * start < sizes["tree"]:  # each sampler has one
        used = geometry.least_blocks * geometry.block_rows
        for nodes in tree_levels(geometry.rows):
            used = round_up(used, words.TREE_FAN_OUT)
            yield "tree", 4 * (start + used), 4 * (start + nodes)
            start, used = start + nodes, used // words.TREE_FAN_OUT


def first_contents(geometry: Geometry) -> Iterator[tuple[str, bytes]]:
    """Yields a region's name and its first bytes, which mark the blocks that have memory."""
    for name, count in (
        ("blocks", geometry.least_blocks),
        ("log_blocks", geometry.least_log_blocks),
    ):
        units = np.zeros((count, words.BLOCK_BYTES // 8), np.uint64)
        units[:, words.UNIT_OWNER] = words.OWNER_RESERVED
        yield name, units.tobytes()
        yield f"reserved_{name}", ((1 << count) - 1).to_bytes(-(-count // 8), "little")
