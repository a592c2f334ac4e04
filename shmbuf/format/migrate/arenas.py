"""Reads a kept arena of format 1 or 2, as the snapshot that its release would have saved.

The numbers here describe files that already exist, so they never follow today's format.
"""

from __future__ import annotations

import functools
import io
import json
import struct
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf.errors import CorruptSegment
from shmbuf.format.rows import RowFormat, pack, round_up, row_format
from shmbuf.spec.fields import Fields, leaves
from shmbuf.spec.specs import BatchSpec, ReplaySpec, RingSpec, Spec, Specs, WeightsSpec

# Where its parts lie.

_Regions = Mapping[str, tuple[int, int]]  # each one's offset and size
_ARENA_REGIONS = {
    "control": 512,
    "peers": 262_144,
    "findings": 65_728,
    "guard_note": 16_384,
    "dump_note": 16_384,
}
_ROLE_TABLE_BYTES = 8192


def old_arena_description(version: int, description: bytes) -> bytes:
    """Returns the part of an arena's description that has its specs."""
    return description if version == 1 else json.dumps(json.loads(description)["specs"]).encode()


def _format_1_table(specs: Specs, description: bytes) -> dict[str, Any]:
    """Works out the offsets that format 2 stores, since format 1 leaves them to its specs."""
    end = round_up(64 + len(description), 256)

    def place(sizes: Mapping[str, int]) -> _Regions:
        nonlocal end
        regions = {}
        for name, size in sizes.items():
            regions[name], end = (end, size), round_up(end + size, 256)
        return regions

    table: dict[str, Any] = {"regions": place(_ARENA_REGIONS), "buffers": {}}
    for key, spec in specs.items():
        geometry = _format_1_geometry(spec) if isinstance(spec, ReplaySpec) else {}
        regions = place({"control": 512, **_format_1_sizes(spec, specs, geometry)})
        table["buffers"][key] = {"regions": regions, **geometry}
    return table


def _format_1_geometry(spec: ReplaySpec) -> dict[str, int]:
    envs, final_bytes = spec.envs_per_writer, row_format(spec.fields, spec.episodes).final_bytes
    rows, finals = (spec.capacity or 0) // (spec.writers * envs) * envs, 0
    if final_bytes and spec.episodes:
        wanted = max(rows // spec.episodes.mean_length + envs, 4 * envs, (1 << 20) // final_bytes)
        finals = min(rows, wanted, (1 << 32) - 1)
    return {"block_rows": rows, "blocks": spec.writers, "finals": spec.writers * finals}


def _format_1_sizes(spec: Spec, specs: Specs, geometry: Mapping[str, int]) -> dict[str, int]:
    roles = {"writers": _ROLE_TABLE_BYTES, "readers": _ROLE_TABLE_BYTES}
    if isinstance(spec, RingSpec):
        return {**roles, "states": 128 * spec.slots, "slots": _slot_bytes(spec.fields) * spec.slots}
    if isinstance(spec, WeightsSpec):
        return {**roles, "slots": 2 * _slot_bytes(spec.fields)}
    if isinstance(spec, BatchSpec):
        source = specs[str(spec.replay)]
        assert isinstance(source, ReplaySpec)
        columns = row_format(source.fields, source.episodes).columns
        step_bytes = pack({number: column.sampled for number, column in enumerate(columns)})[1]
        rows = spec.batch_size * spec.updates_per_step
        steps = rows * (spec.burn_in + spec.length if spec.length else 1)
        parts = steps * step_bytes, 8 * rows, 4 * rows, 4 * rows, steps * bool(spec.length)
        return {"readers": 8, "slots": 2 * sum(round_up(size, 256) for size in parts)}
    assert isinstance(spec, ReplaySpec)
    form, finals = row_format(spec.fields, spec.episodes), geometry["finals"]
    rows = geometry["block_rows"] * geometry["blocks"]
    nodes = level = round_up(rows, 16)
    while level > 16:
        nodes += (level := round_up(level // 16, 16))
    return {
        "writers": 8 * spec.writers,
        "readers": _ROLE_TABLE_BYTES,
        "lanes": 256 * spec.writers,
        "flags": rows,
        "verdicts": rows,
        "first_priorities": 4 * rows * bool(spec.priority),
        "tree": 4 * nodes * bool(spec.priority),
        "final_slots": 4 * rows * bool(finals),
        "final_owners": 8 * finals,
        "finals": form.final_bytes * finals,
        "rows": form.row_bytes * rows,
    }


def _slot_bytes(fields: Fields) -> int:
    return round_up(sum(round_up(field.nbytes, 64) for _, field in leaves(fields)), 256)


class _Memory(NamedTuple):
    """The regions of the arena, or of one of its buffers."""

    arena: NDArray[np.uint8]
    regions: _Regions

    def view(self, name: str, dtype: str = "uint8", width: int = 0) -> NDArray[Any]:
        offset, size = self.regions[name]
        if not 0 <= offset <= offset + size <= len(self.arena):
            raise CorruptSegment(f"its region {name!r} lies outside it")
        array = self.arena[offset : offset + size].view(dtype)
        return array.reshape(-1, width) if width else array


# Its contents, as the records of a snapshot.

_END, _ROWS, _LANE, _REPLAY, _WEIGHTS, _SLOT = range(6)
_INVALID, _ENDS, _BREAKS = 1, 8, 32
_RECORD_BYTES = 256 << 10  # of rows, unless one step is larger


class _Record(NamedTuple):
    kind: int
    numbers: tuple[int, ...]
    data: Callable[[], list[NDArray[Any]]] = list


class _OldReplay:
    def __init__(self, spec: ReplaySpec, memory: _Memory, geometry: Mapping[str, Any]) -> None:
        self._spec, self._view = spec, memory.view
        self._form: RowFormat = row_format(spec.fields, spec.episodes)
        self._block_rows, self._blocks = int(geometry["block_rows"]), int(geometry["blocks"])
        self._lane_finals = int(geometry.get("finals", 0)) // spec.writers
        self._is_elastic = "least_blocks" in geometry
        self._shares_leaves = bool(spec.priority and spec.priority.samplers > 1)
        plain = row_format(spec.fields, spec.episodes, plain=True)
        step_bytes = spec.envs_per_writer * (plain.row_bytes + plain.final_bytes)
        self._record_rows = spec.envs_per_writer * max(1, _RECORD_BYTES // step_bytes)

    def records(self) -> Iterator[_Record]:
        control = self._view("control", "uint64").tolist()
        yield _Record(_REPLAY, (control[16], control[20], control[41]))
        for lane, words in enumerate(self._view("lanes", "uint64", 32).tolist()):
            yield from self._lane_records(lane, words)

    def _lane_records(self, lane: int, words: list[int]) -> Iterator[_Record]:
        """Yields the lane's rows, the newest first, and then its counters."""
        claimed, end = words[0], words[8]
        oldest = min(end, claimed if self._spec.pooled else max(0, claimed - self._block_rows))
        if end - oldest > self._block_rows * self._blocks:
            raise CorruptSegment("the counters of its rows make no sense")
        stop = end
        while stop > oldest:
            block_start = (stop - 1) // self._block_rows * self._block_rows
            start = max(oldest, block_start, stop - self._record_rows)
            cell, age = self._locate(lane, start)
            cells = slice(cell, cell + stop - start)
            data = functools.partial(self._rows, lane, start, cells)
            yield _Record(_ROWS, (lane, start, stop - start, age), data)
            stop = start
        invalid = words[10] if words[9] == end else words[12]
        yield _Record(_LANE, (lane, end, invalid, end if self._shares_leaves else words[24]))

    def _locate(self, lane: int, position: int) -> tuple[int, int]:
        """Returns the row's cell, and its block's age."""
        number, offset = divmod(position, self._block_rows)
        if not self._spec.pooled:
            return lane * self._block_rows + offset, 0
        table = self._view("tables", "uint32").reshape(self._spec.writers, -1)[lane]
        block = int(table[number % len(table)])
        lap = int(self._view("blocks", "uint64", 8)[block, 0]) >> 30
        return block * self._block_rows + offset, max(0, lap - 1) * self._blocks + block

    def _flags(self, lane: int, start: int, cells: slice) -> NDArray[np.uint8]:
        """The flags as a snapshot has them, where a break's final is marked as an end's is."""
        flags: NDArray[np.uint8] = self._view("flags")[cells].copy()
        breaks = np.flatnonzero(flags & (_ENDS | _BREAKS) == _BREAKS)
        if self._lane_finals and not self._spec.pooled:
            # A writer of format 1 could reuse a break's final, and leave its row in place.
            owners = self._view("final_owners", "uint64")[self._final_numbers(lane, cells)[breaks]]
            reused = owners != (start + breaks).astype(np.uint64) | np.uint64(1 << 63)
            flags[breaks[reused]] ^= _BREAKS
            breaks = breaks[~reused]
        flags[breaks] |= _ENDS
        return flags

    def _final_numbers(self, lane: int, cells: slice) -> NDArray[np.int64]:
        first = 0 if self._spec.pooled else lane * self._lane_finals
        return first + self._view("final_slots", "uint32")[cells].astype(np.int64)

    def _rows(self, lane: int, start: int, cells: slice) -> list[NDArray[Any]]:
        form, flags = self._form, self._flags(lane, start, cells)
        ids = (start + np.arange(len(flags), dtype=np.uint64)) * self._spec.writers + lane
        rows = self._updated(self._view("rows", width=form.row_bytes)[cells], cells, ids)
        parts, finals = [flags, rows], np.empty((0, 0), np.uint8)
        if self._spec.priority:
            parts += [self._view("first_priorities", "float32")[cells], self._leaves(cells, ids)]
        if form.final_bytes:
            finals = self._finals(lane, cells, np.flatnonzero(flags & (_ENDS | _INVALID) == _ENDS))
            parts += [np.zeros(len(flags), np.uint32), finals]
        return parts + (self._log_entries(rows, finals) if form.compressed else [])

    def _finals(self, lane: int, cells: slice, ending: NDArray[np.intp]) -> NDArray[Any]:
        size = self._form.final_bytes
        if not self._is_elastic:
            return self._view("finals", width=size)[self._final_numbers(lane, cells)[ending]]
        log, offsets = self._view("log"), self._view("final_offsets", "int64")[cells][ending]
        return np.array([log[at : at + size] for at in offsets], np.uint8).reshape(-1, size)

    def _updated(self, rows: NDArray[Any], cells: slice, ids: NDArray[Any]) -> NDArray[Any]:
        """The rows with the latest values of their mutable fields."""
        columns = self._form.columns
        if not (mutable := {n: c.field for n, c in enumerate(columns) if c.field.mutable}):
            return rows
        offsets, size = pack(mutable)
        size = round_up(size, 8)
        updates = self._view("updates", width=16 + size)[cells].copy()
        journals = self._view("journals", width=round_up(24 + size, 64))
        for row in np.flatnonzero(updates[:, 0]):  # its updater died before the last copy
            updates[row, 8:] = journals[updates[row, 0] - 1, 16 : 24 + size]
        changed = updates.view(np.uint64)[:, 1] & np.uint64((1 << 63) - 1) == ids + np.uint64(1)
        rows = rows.copy()
        for number, field in mutable.items():
            into, source = columns[number].offset, 16 + offsets[number]
            rows[changed, into : into + field.nbytes] = updates[changed, source:][:, : field.nbytes]
        return rows

    def _leaves(self, cells: slice, ids: NDArray[Any]) -> NDArray[Any]:
        if not self._shares_leaves:
            return self._view("tree", "float32")[cells]
        # A shared leaf counts if its stamp is the top half of SplitMix64's hash of the id plus 1.
        bits = ids + np.uint64(1)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        stamped = self._view("shared_leaves", "uint32", 2)[cells]
        is_its_own = stamped[:, 1] == bits >> np.uint64(32) | np.uint64(1)
        return np.where(is_its_own, stamped[:, 0].view(np.float32), np.float32(-1))

    def _log_entries(self, rows: NDArray[Any], finals: NDArray[Any]) -> list[NDArray[Any]]:
        """The compressed values that those refer to, with their keys, each as a span of its own."""
        log, heads = self._view("log"), self._view("log", "uint32")
        references = [
            np.ascontiguousarray((rows if c.in_row else finals)[:, c.offset : c.offset + 8])
            for c in self._form.compressed
        ]
        offsets = np.concatenate(references).view(np.int64).ravel() & (1 << 48) - 1
        starts = np.union1d(offsets, offsets - heads[offsets // 4 + 1])
        sizes = 16 + -(-heads[starts // 4].astype(np.int64) // 8) * 8
        if sizes.max() > 24 + max(column.field.nbytes for column in self._form.compressed):
            raise CorruptSegment("a compressed value in it is damaged")
        entries = [log[start : start + size] for start, size in zip(starts, sizes, strict=True)]
        return [np.array([len(starts)]), np.stack([starts, sizes], axis=1), *entries]


def _ring_records(spec: RingSpec, memory: _Memory) -> Iterator[_Record]:
    """Yields the rollouts that wait to be read, the oldest first."""
    slots = memory.view("slots", width=_slot_bytes(spec.fields))
    states = enumerate(memory.view("states", "uint64", 16).tolist())
    for slot, (state, _, version, writer, _, _, published, *_) in sorted(
        states, key=lambda each: each[1][1]
    ):
        if state & 3 == 2 and published == state >> 32:
            yield _Record(_SLOT, (version, writer), functools.partial(list, slots[slot : slot + 1]))


def _weights_records(spec: WeightsSpec, memory: _Memory) -> Iterator[_Record]:
    if version := int(memory.view("control", "uint64")[24]):
        copy = memory.view("slots", width=_slot_bytes(spec.fields))[version % 2]
        yield _Record(_WEIGHTS, (version,), lambda: [copy])


class OldArena(io.RawIOBase):
    """A kept arena of format 1 or 2 that nobody writes, as a snapshot file that is only read.

    It makes each record when that is asked for, so it needs no copy of the arena. ``specs`` are
    those of `old_arena_description`.
    """

    def __init__(
        self, arena: NDArray[np.uint8], version: int, description: bytes, specs: Specs
    ) -> None:
        table = json.loads(description) if version == 2 else _format_1_table(specs, description)
        self._own = _Memory(arena, table["regions"])
        self._pieces: list[Callable[[], list[NDArray[Any]]]] = []
        self._ends = [0]  # of the pieces, in the file
        self._checksum = self._position = 0
        self._made: tuple[int, NDArray[np.uint8]] = -1, arena[:0]

        described = old_arena_description(version, description)
        self._append(struct.pack("<8sII", b"\x89shmsnap", version, len(described)) + described)
        for index, (key, spec) in enumerate(specs.items()):
            stored = table["buffers"][key]
            for kind, numbers, data in _records(spec, _Memory(arena, stored["regions"]), stored):
                self._append(struct.pack("<II4Q", kind, index, *(*numbers, 0, 0, 0)[:4]), data)
        self._append(struct.pack("<II4Q", _END, 0, self._ends[-1] + 44, 0, 0, 0))

    def guard_settings(self) -> dict[str, Any] | None:
        """The arguments of its `Guard`, if it had one."""
        if not (mode := int(self._own.view("findings", "uint64")[0])):
            return None
        note = self._own.view("guard_note").tobytes()
        length, checksum = struct.unpack_from("<II", note)
        text = note[8 : 8 + length]
        settings: dict[str, Any] = json.loads(text) if zlib.crc32(text) == checksum else {}
        return settings | {"mode": ("observe", "quarantine", "halt")[mode - 1]}

    def _append(self, head: bytes, data: Callable[[], list[NDArray[Any]]] = list) -> None:
        """Adds a head, its data and the running checksum to the file."""
        self._checksum = zlib.crc32(head, self._checksum)
        self._add_piece(lambda: [np.frombuffer(head, np.uint8)], len(head))
        self._checksum = zlib.crc32((made := _joined(data())).data, self._checksum)
        self._add_piece(data, len(made))
        self._add_piece(functools.partial(list, np.array([[self._checksum]], np.uint32)), 4)

    def _add_piece(self, data: Callable[[], list[NDArray[Any]]], size: int) -> None:
        self._pieces.append(data)
        self._ends.append(self._ends[-1] + size)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._ends[-1])[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, done = np.frombuffer(buffer, np.uint8), 0
        while done < len(out) and self._position < self._ends[-1]:
            number = bisect_right(self._ends, self._position) - 1
            if self._made[0] != number:
                self._made = number, _joined(self._pieces[number]())
            part = self._made[1][self._position - self._ends[number] :][: len(out) - done]
            out[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done

    def close(self) -> None:
        """Lets go of the arena's memory."""
        vars(self).clear()
        super().close()


def _records(spec: Spec, memory: _Memory, stored: Mapping[str, Any]) -> Iterator[_Record]:
    if isinstance(spec, ReplaySpec):
        yield from _OldReplay(spec, memory, stored).records()
    elif isinstance(spec, RingSpec):
        yield from _ring_records(spec, memory)
    elif isinstance(spec, WeightsSpec):
        yield from _weights_records(spec, memory)


def _joined(parts: list[NDArray[Any]]) -> NDArray[np.uint8]:
    """The bytes of those arrays. A single one, such as a slot, is not copied."""
    raw = [np.ascontiguousarray(part).reshape(-1).view(np.uint8) for part in parts]
    return raw[0] if len(raw) == 1 else np.concatenate([np.empty(0, np.uint8), *raw])
