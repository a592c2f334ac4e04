"""A replay buffer's blocks: how many and how large, and which have memory from the start."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shmbuf.format import words
from shmbuf.format.rows import RowFormat, entry_bytes, round_up, worst_log_bytes
from shmbuf.spec.specs import ReplaySpec, is_elastic, lane_rows, least_rows

_PLANNED_FINALS_BYTES = 1 << 20  # at least, so that a small buffer's log never has to grow
_MOST_BLOCKS = 1 << 31  # a table names blocks and its own entries in 32 bits
_SPARE_SHARE_DIVISOR = 100
_SMALL_TABLES_BYTES = 4 << 20
_MOST_PAGE_BITS = 16
_FEW_SPARE_BYTES, _MOST_SPARE_BYTES = 2 << 20, 4 << 20
_FEW_LOG_BLOCKS, _MOST_LOG_BLOCKS = 1 << 14, 1 << 16
_COMPRESSED_BLOCK_BYTES = 1 << 19
_WORTHWHILE_BLOCK_BYTES = 64 << 10
_TABLE_ENTRY_BYTES = 4
# A writer has about 24 * sqrt(blocks) bytes of tables, and this is (24 / 4) ** 2.
_TABLE_GROWTH = 36
MOST_ROOM_BYTES = 1 << 42  # the addresses that a buffer maps if no limit is known
_CACHE_BLOCK_BYTES = 1 << 20  # preferred, since fewer blocks make lookups faster
_CACHE_SPARE_DIVISOR = 8  # of the room for unwritten rows
_MOST_PIECE_ROWS = 4096  # as in _native/replay/appender.c
# The regions that have an equal part for each block of rows. With a store, those in BY_CACHED_ROW
# belong to the cache, and the others to the index.
BY_CACHED_ROW = "final_offsets", "rows"
BY_ROW = (
    *BY_CACHED_ROW,
    *("flags", "verdicts", "first_priorities", "shared_leaves", "updates", "locations"),
)


class Geometry(NamedTuple):
    """The number and size of a replay buffer's blocks, and of its log's blocks.

    The first ``least_blocks`` always have memory, and the others get it as the buffer grows. An
    arena stores these figures, so a later release may choose others for the same spec.
    """

    lane_rows: int  # the most that one lane holds
    block_rows: int
    blocks: int
    least_blocks: int
    log_block_bytes: int = 0
    log_blocks: int = 0
    least_log_blocks: int = 0
    page_bits: int = 0  # if the lanes share pages of their tables, one lists 2**page_bits blocks

    @property
    def rows(self) -> int:
        """The rows that its blocks have room for, spare ones included."""
        return self.block_rows * self.blocks

    @property
    def can_grow(self) -> bool:
        return self.least_blocks < self.blocks or self.least_log_blocks < self.log_blocks


class Stored(NamedTuple):
    """What the plan has chosen for a replay buffer whose rows go to a store."""

    rows: int  # the capacity to use if the spec has none
    unwritten_bytes: int  # the room in memory for rows that are not on disk yet


class Cache(NamedTuple):
    """With a store, the blocks that have the newest rows. See _native/replay/cache.h."""

    geometry: Geometry
    unwritten_bytes: int


def tables_bytes(spec: ReplaySpec, geometry: Geometry) -> int:
    """The size of the tables that list the lanes' blocks. See _native/replay/tables.h."""
    entries = 1 << (geometry.blocks // (1 if spec.pooled else spec.writers) - 1).bit_length()
    if not (bits := geometry.page_bits):
        return _TABLE_ENTRY_BYTES * entries * spec.writers
    directory, pages = 2 * max(1, entries >> bits), (geometry.blocks >> bits) + 2 * spec.writers
    return 8 * pages + _TABLE_ENTRY_BYTES * (spec.writers * directory + (pages << bits))


def geometry_of(spec: ReplaySpec, form: RowFormat, room_bytes: int = MOST_ROOM_BYTES) -> Geometry:
    """Chooses the blocks of a buffer with no store. ``room_bytes`` bounds how far it can grow."""
    room_bytes = min(room_bytes, int(spec.max_bytes or room_bytes))
    geometry = _row_blocks(spec, form, room_bytes)
    return _with_its_log(geometry, spec, form, room_bytes, least_rows(spec))


def index_of(spec: ReplaySpec, form: RowFormat, stored: Stored) -> Geometry:
    """Chooses the blocks of the index of a buffer with a store.

    With a capacity, they match those of a buffer with no store, so that both hold the same rows.
    """
    envs, grows = spec.envs_per_writer, spec.capacity is None
    steps = least_steps = -(-(spec.capacity or max(stored.rows, least_rows(spec))) // envs)
    if grows:
        least_steps = -(-least_rows(spec) // envs)
    size = _block_steps(steps, envs * (_indexed_bytes(spec, form) + 8), spec.writers, grows)
    return _blocks_for(spec, steps, least_steps, size)


def cache_of(spec: ReplaySpec, form: RowFormat, stored: Stored, room_bytes: int) -> Cache:
    """Chooses the blocks of the cache of a buffer with a store.

    Its minimum has room for the rows that are not on disk yet, or for ``min_capacity`` if that is
    more.
    """
    room_bytes = min(room_bytes, int(spec.max_bytes or room_bytes))
    envs, writers, (row, final) = spec.envs_per_writer, spec.writers, worst_log_bytes(form)
    step_bytes, held = envs * _cached_bytes(form), index_of(spec, form, stored).lane_rows // envs
    unwritten = stored.unwritten_bytes // (step_bytes + envs * row)
    least_steps = min(held, max(unwritten, -(-(spec.min_capacity or 1) // envs)))
    steps = min(held, max(_steps_in(room_bytes, step_bytes, spec, form), 2 * least_steps))
    ample = stored.unwritten_bytes // (_CACHE_SPARE_DIVISOR * 2 * writers)
    size = _block_steps(steps, step_bytes, writers, True, min(ample, _CACHE_BLOCK_BYTES))
    # A writer may be filling one block while its last step, in another, is still unwritten.
    geometry = _blocks_for(spec, steps, least_steps, size, spares=2 * writers)
    geometry = _with_its_log(geometry, spec, form, room_bytes, least_steps * envs)
    if geometry.log_blocks:
        # `add` appends rows a piece at a time. The flusher cannot write any of a piece until all of
        # it is in the log, keys included, so the log needs room for one more piece.
        rows = min(geometry.block_rows, _MOST_PIECE_ROWS)
        if plain := sum(c.field.nbytes for c in form.compressed if c.in_row):
            rows = min(rows, geometry.log_block_bytes // plain)
        piece = max(rows, envs) * (row + final) * (2 if row else 1)
        more = -(-piece // geometry.log_block_bytes) + 1
        geometry = geometry._replace(
            log_blocks=geometry.log_blocks + more, least_log_blocks=geometry.least_log_blocks + more
        )
    return Cache(geometry, max(1, stored.unwritten_bytes))


def is_possible(
    geometry: Geometry, spec: ReplaySpec, form: RowFormat, cache: Cache | None = None
) -> bool:
    """Whether a stored geometry can serve the spec."""
    has_log, rows = bool(form.final_bytes or form.compressed), cache.geometry if cache else geometry
    logs = rows.least_log_blocks, rows.log_blocks
    return (
        all(_blocks_are_possible(each, spec) for each in (geometry, rows))
        and (is_elastic(spec) or geometry.least_blocks == geometry.blocks)
        and (spec.writers <= logs[0] <= logs[1] <= _MOST_BLOCKS if has_log else not any(logs))
        and rows.log_block_bytes % words.LOG_ALIGNMENT == 0
        and _least_log_block(form) <= rows.log_block_bytes < 1 << 32
        and (not cache or (spec.pooled and 0 < cache.unwritten_bytes < 1 << 62))
    )


def _blocks_are_possible(geometry: Geometry, spec: ReplaySpec) -> bool:
    sizes = geometry.lane_rows, geometry.block_rows
    return (
        all(0 < rows <= geometry.rows and rows % spec.envs_per_writer == 0 for rows in sizes)
        and 0 <= geometry.page_bits <= _MOST_PAGE_BITS
        and spec.writers <= geometry.least_blocks <= geometry.blocks <= _MOST_BLOCKS
    )


def _row_blocks(spec: ReplaySpec, form: RowFormat, room_bytes: int) -> Geometry:
    envs, sharers = spec.envs_per_writer, spec.writers if spec.pooled else 1
    step_bytes = envs * (_cached_bytes(form) + _indexed_bytes(spec, form))
    steps = least_steps = lane_rows(spec) // envs
    if elastic := is_elastic(spec):
        least_steps = -(-least_rows(spec) // envs)
        steps = min(steps, max(_steps_in(room_bytes, step_bytes, spec, form), 2 * least_steps))
    return _blocks_for(spec, steps, least_steps, _block_steps(steps, step_bytes, sharers, elastic))


def _steps_in(room_bytes: int, step_bytes: int, spec: ReplaySpec, form: RowFormat) -> int:
    """Returns the most steps that could fit into ``room_bytes``, with the best compression.

    A compressed value takes at least its entry's head, and LZ4 shrinks it by at most about 255
    times.
    """
    logged = sum(entry_bytes(c.field.nbytes // 256) for c in form.compressed if c.in_row)
    return room_bytes // (step_bytes + spec.envs_per_writer * logged)


def _blocks_for(
    spec: ReplaySpec, steps: int, least_steps: int, size: int, spares: int = 0
) -> Geometry:
    """Returns blocks of ``size`` steps, for that many steps at most and at least."""
    envs, sharers = spec.envs_per_writer, spec.writers if spec.pooled else 1
    # Spare blocks keep the capacity exact. Each writer's newest block is partly empty. So is its
    # oldest, if it was idle for so long that another writer took its open block. That cannot have
    # happened to all the writers at once, hence one less.
    spares = spares or (sharers if size == 1 else 2 * sharers - 1)
    pools = spec.writers // sharers
    blocks, least = (pools * (-(-count // size) + spares) for count in (steps, least_steps))
    geometry = Geometry(steps * envs, size * envs, blocks, min(least, blocks))
    if tables_bytes(spec, geometry) <= _SMALL_TABLES_BYTES:
        return geometry  # pages would add about a twentieth to a sample of small rows
    # Pages that are about as long as a directory take the least memory.
    return geometry._replace(page_bits=min((blocks.bit_length() + 1) // 2, _MOST_PAGE_BITS))


def _block_steps(steps: int, step_bytes: int, writers: int, elastic: bool, ample: int = 0) -> int:
    """Returns the steps in a block of a pool that holds that many, for that many writers."""
    small = max(1, steps // (_SPARE_SHARE_DIVISOR * 2 * writers))
    if not elastic:
        return small
    # The minimum has two spare blocks for each writer, so blocks are small. But each block takes
    # system calls and has a header, so they are larger in a buffer that can grow large.
    room, spares = steps * step_bytes, 2 * writers
    worthwhile = min(_WORTHWHILE_BLOCK_BYTES, _FEW_SPARE_BYTES // spares)
    balanced = min(math.isqrt(room * words.BLOCK_BYTES // spares), _MOST_SPARE_BYTES // spares)
    # Below this size, each writer's part of the tables would gain more than its spare blocks lose.
    least = round((_TABLE_GROWTH * room) ** (1 / 3))
    return min(small, max(1, max(worthwhile, balanced, least, ample) // step_bytes))


def _cached_bytes(form: RowFormat) -> int:
    """Returns the size of a row, with the offset of its final observation in the log."""
    return form.row_bytes + 8 * bool(form.final_bytes)


def _indexed_bytes(spec: ReplaySpec, form: RowFormat) -> int:
    """A row's flags, its updates and its priorities, rounded up."""
    mutable = sum(column.field.nbytes for column in form.columns if column.field.mutable)
    updates = words.UPDATE_HEAD_BYTES + round_up(mutable, 8) if mutable else 0
    priorities = 12 + 5 * spec.priority.samplers if spec.priority else 0
    return 2 + updates + priorities


def _least_log_block(form: RowFormat) -> int:
    """Room for a final, and for a value with its key."""
    return max(form.final_bytes, *(2 * entry_bytes(c.field.nbytes) for c in form.compressed), 0)


def _with_its_log(
    geometry: Geometry, spec: ReplaySpec, form: RowFormat, room_bytes: int, rows: int
) -> Geometry:
    if form.compressed:
        return _with_compressed_log(geometry, spec, form, room_bytes, rows)
    return _with_log_of_finals(geometry, spec, form, room_bytes) if form.final_bytes else geometry


def _with_log(
    geometry: Geometry, block_bytes: int, least: int, most: int, writers: int
) -> Geometry:
    """Adds a log with spare blocks.

    Each lane's oldest and newest log blocks are partly empty, and a failed add can leave a third.
    """
    least, most = least + (3 if least >= most else 2) * writers, max(least, most) + 3 * writers
    return geometry._replace(log_block_bytes=block_bytes, log_blocks=most, least_log_blocks=least)


def _with_compressed_log(
    geometry: Geometry, spec: ReplaySpec, form: RowFormat, room_bytes: int, rows: int
) -> Geometry:
    """Adds a log for compressed values, whose minimum holds ``rows`` even if none compresses."""
    (row, final), writers, envs = worst_log_bytes(form), spec.writers, spec.envs_per_writer
    # Each block repeats every env's keys, and wastes what the next value does not fit into.
    steps = min(
        max(_COMPRESSED_BLOCK_BYTES // (envs * row), 4), 64, max(2, geometry.rows // (100 * envs))
    )
    most = min(room_bytes, geometry.rows * (row + final))
    steps = max(steps, min(most // (_MOST_LOG_BLOCKS * envs * row), 1024))
    block_bytes = steps * envs * (row + round_up(form.final_bytes, words.LOG_ALIGNMENT))
    block_bytes = max(block_bytes, round_up(_least_log_block(form), words.LOG_ALIGNMENT))
    largest = max(entry_bytes(column.field.nbytes) for column in form.compressed)
    finals = min(rows, rows // spec.episodes.mean_length + writers * envs) if spec.episodes else 0
    least, filled = rows * row + finals * final, block_bytes - largest + words.LOG_ALIGNMENT
    return _with_log(geometry, block_bytes, -(-least // filled), -(-most // filled), writers)


def _with_log_of_finals(
    geometry: Geometry, spec: ReplaySpec, form: RowFormat, room_bytes: int
) -> Geometry:
    """Adds a log for final observations.

    Its minimum is enough for episodes of ``mean_length``. It can grow until every row has a final.
    """
    assert spec.episodes
    size, envs = (
        round_up(form.final_bytes, words.LOG_ALIGNMENT),
        spec.writers * spec.envs_per_writer,
    )
    rows = geometry.least_blocks * geometry.block_rows
    planned = max(rows // spec.episodes.mean_length + envs, 4 * envs, _PLANNED_FINALS_BYTES // size)
    most, blocks = min(geometry.rows, room_bytes // size), max(geometry.blocks, _FEW_LOG_BLOCKS)
    together = max(1, geometry.block_rows * form.row_bytes // (4 * size), -(-most // blocks))
    together = min(together, max(1, (1 << 30) // size))
    least = -(-min(rows, planned) // together)
    return _with_log(geometry, together * size, least, -(-most // together), spec.writers)


def tree_levels(rows: int) -> list[int]:
    """The nodes of the leaves and of each level of sums, each padded to whole groups."""
    level = round_up(rows, words.TREE_FAN_OUT)
    return [
        level,
        *([] if level == words.TREE_FAN_OUT else tree_levels(level // words.TREE_FAN_OUT)),
    ]


def _open_blocks(least: int, most: int, writers: int) -> int:
    """How many blocks have a header from the start. See `open_units` in replay/tables.h."""
    return min(least + 2 * writers + 2, most)


def holes(
    geometry: Geometry, cache: Cache | None, writers: int, sizes: Mapping[str, int]
) -> Iterator[tuple[str, int, int]]:
    """Yields a region's name, and the start and end in it of bytes that have no memory yet."""
    rows = cache.geometry if cache else geometry
    for name in filter(sizes.__contains__, BY_ROW):
        own = rows if name in BY_CACHED_ROW else geometry
        yield name, sizes[name] // own.blocks * own.least_blocks, sizes[name]
    yield "log", rows.log_block_bytes * rows.least_log_blocks, sizes["log"]
    opened = _open_blocks(rows.least_log_blocks, rows.log_blocks, writers)
    yield "log_blocks", words.BLOCK_BYTES * opened, sizes["log_blocks"]
    for prefix, pool in {"": geometry, **({"cache_": rows} if cache else {})}.items():
        opened, bits = _open_blocks(pool.least_blocks, pool.blocks, writers), pool.page_bits
        yield f"{prefix}blocks", words.BLOCK_BYTES * opened, sizes[f"{prefix}blocks"]
        if bits:
            pages, end = (pool.blocks >> bits) - (opened >> bits), sizes[f"{prefix}tables"]
            yield f"{prefix}tables", end - _TABLE_ENTRY_BYTES * (pages << bits), end
    start = 0
    while 4 * start < sizes["tree"]:  # each sampler has one
        used = geometry.least_blocks * geometry.block_rows
        for nodes in tree_levels(geometry.rows):
            used = round_up(used, words.TREE_FAN_OUT)
            yield "tree", 4 * (start + used), 4 * (start + nodes)
            start, used = start + nodes, used // words.TREE_FAN_OUT


def first_contents(geometry: Geometry, cache: Cache | None) -> Iterator[tuple[str, bytes]]:
    """Yields a region's name and its first bytes, which mark the blocks that have memory."""
    counts = {"blocks": geometry.least_blocks, "log_blocks": geometry.least_log_blocks}
    if cache:
        rows = cache.geometry
        counts |= {"cache_blocks": rows.least_blocks, "log_blocks": rows.least_log_blocks}
    for name, count in counts.items():
        units = np.zeros((count, words.BLOCK_BYTES // 8), np.uint64)
        units[:, words.UNIT_OWNER] = words.OWNER_RESERVED
        yield name, units.tobytes()
        yield f"reserved_{name}", ((1 << count) - 1).to_bytes(-(-count // 8), "little")
