"""The names of a store's files, and the bytes of its manifest and its heads.

The segments' bytes are in _native/disk/extent.h, and _native/disk/head.h writes heads too.
"""

from __future__ import annotations

import dataclasses
import json
import re
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmbuf.errors import CorruptSegment
from shmbuf.format.description import MAX_DESCRIPTION_BYTES, decoding, plain_specs, specs_from_plain
from shmbuf.format.words import POSITION_LIMIT
from shmbuf.spec.fields import leaves, storage_dtype
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import ReplaySpec, Specs, field_bytes

STORE_VERSION = 1
LOCK, MANIFEST, CHECKPOINTS, HEAD = "lock", "manifest", "checkpoints", "head"
DRAFT_SUFFIX = ".new"  # of a file that is about to replace another
# A file called N.dropped says that segment N and all before it were given up for lack of room.
SEGMENT_FILE = re.compile(r"(0|[1-9][0-9]{0,17})\.(rows|index|dropped)")
CHECKPOINT_FILE = re.compile(r"(0|[1-9][0-9]{0,17})\.(state|head)")
LOG_FOLDER = re.compile(r"0|[1-9][0-9]{0,5}")
MOST_MANIFEST_BYTES = 8 * MAX_DESCRIPTION_BYTES

_MANIFEST_MAGIC, _HEAD_MAGIC = b"\x89shmstor", b"\x89shmhead"
_PREAMBLE = struct.Struct("<8sII")
_HEAD = struct.Struct("<8s16sII7Q")
_LANE = struct.Struct("<6Q")
_CHECKSUM = struct.Struct("<I")
_ID_BYTES = 16
_MOST_SEGMENTS_HELD = 1 << 20  # a row's location can tell only this many segments apart


def is_log_file(name: str) -> bool:
    """Whether a store could have made a file of that name in a log's directory."""
    name = name.removesuffix(DRAFT_SUFFIX)
    return name == HEAD or bool(SEGMENT_FILE.fullmatch(name))


def _sealed(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(zlib.crc32(data))


def _is_sealed(data: bytes) -> bool:
    return data[-_CHECKSUM.size :] == _CHECKSUM.pack(zlib.crc32(data[: -_CHECKSUM.size]))


class StoredFile(NamedTuple):
    """A file under ``checkpoints/``."""

    name: str
    size: int
    checksum: int


class Checkpoint(NamedTuple):
    number: int | None  # None for the one that `close` makes
    created: float  # seconds since the epoch
    heads: Mapping[str, StoredFile]  # by buffer; empty without a number, which pins no rows
    files: tuple[StoredFile, ...]  # it may share some with older checkpoints
    state: Mapping[str, Any]  # its maker's own notes

    @property
    def all_files(self) -> tuple[StoredFile, ...]:
        return (*self.heads.values(), *self.files)


class Fork(NamedTuple):
    """A record of one resume. The positions from the lanes' ends on were then given to new rows."""

    checkpoint: int | None  # None for "latest"
    lanes: Mapping[str, tuple[tuple[int, int], ...]]  # each one's end, and its invalid rows ever


@dataclass(frozen=True)
class Manifest:
    id: str
    specs: Specs
    guard: Guard | None
    whole: bool = True  # False while the store is being made, or filled by `restore`
    next_number: int = 1
    checkpoints: tuple[Checkpoint, ...] = ()  # oldest first
    forks: tuple[Fork, ...] = ()  # the first one began epoch 1
    # While the logs are being cut back to this checkpoint, its heads count in place of theirs.
    going_back_to: int | None = None

    @property
    def epoch(self) -> int:
        return len(self.forks)

    @property
    def numbers(self) -> list[int]:
        return [each.number for each in self.checkpoints if each.number is not None]

    @property
    def latest(self) -> Checkpoint | None:
        return self.checkpoints[-1] if self.checkpoints else None

    def find(self, number: int) -> Checkpoint:
        return next(each for each in self.checkpoints if each.number == number)

    @property
    def replays(self) -> dict[str, tuple[int, ReplaySpec]]:
        """The index and the spec of each buffer that has a log."""
        return {
            key: (index, spec)
            for index, (key, spec) in enumerate(self.specs.items())
            if isinstance(spec, ReplaySpec)
        }


def encode_manifest(manifest: Manifest) -> bytes:
    plain = {
        "epoch": manifest.epoch,  # see `manifest_opening` in extents.py
        **vars(manifest),
        "specs": plain_specs(manifest.specs),
        "guard": manifest.guard and dataclasses.asdict(manifest.guard),
        "checkpoints": [each._asdict() for each in manifest.checkpoints],
        "forks": [each._asdict() for each in manifest.forks],
    }
    body = json.dumps(plain, separators=(",", ":"), default=dict).encode()
    return _sealed(_PREAMBLE.pack(_MANIFEST_MAGIC, STORE_VERSION, len(body)) + body)


def is_manifest(data: bytes) -> bool:
    return data.startswith(_MANIFEST_MAGIC)


def decode_manifest(data: bytes) -> Manifest:
    if len(data) < _PREAMBLE.size or not is_manifest(data):
        raise CorruptSegment("it does not begin as a store's manifest does")
    _, version, length = _PREAMBLE.unpack_from(data)
    if version > STORE_VERSION:
        raise NewerStore(version)
    if not version or len(data) != _PREAMBLE.size + length + _CHECKSUM.size:
        raise CorruptSegment("it is truncated or damaged")
    if not _is_sealed(data):
        raise CorruptSegment("its checksum is wrong")
    with decoding():
        return _manifest(json.loads(data[_PREAMBLE.size : -_CHECKSUM.size]))


class NewerStore(Exception):
    """The store has the version in ``args``, which this release cannot read."""


def _count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"{value!r} is not a count")
    return value


def _count_or_none(value: object) -> int | None:
    return None if value is None else _count(value)


def _stored_file(plain: Any) -> StoredFile:
    name, size, checksum = plain
    if not CHECKPOINT_FILE.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a checkpoint's file")
    return StoredFile(name, _count(size), _count(checksum))


def _manifest(plain: Mapping[str, Any]) -> Manifest:
    checkpoints = (
        Checkpoint(
            _count_or_none(each["number"]),
            float(_count(int(each["created"]))),
            {key: _stored_file(head) for key, head in each["heads"].items()},
            tuple(map(_stored_file, each["files"])),
            dict(each["state"]),
        )
        for each in plain["checkpoints"]
    )
    forks = (
        Fork(
            _count_or_none(each["checkpoint"]),
            {
                key: tuple((_count(end), _count(invalid)) for end, invalid in lanes)
                for key, lanes in each["lanes"].items()
            },
        )
        for each in plain["forks"]
    )
    manifest = Manifest(
        plain["id"],
        specs_from_plain(plain["specs"]),
        None if plain["guard"] is None else Guard(**plain["guard"]),
        bool(plain["whole"]),
        _count(plain["next_number"]),
        tuple(checkpoints),
        tuple(forks),
        _count_or_none(plain["going_back_to"]),
    )
    numbered = [each for each in manifest.checkpoints if each.number is not None]
    if (
        len(bytes.fromhex(manifest.id)) != _ID_BYTES
        or manifest.going_back_to not in (None, *manifest.numbers)
        or any(number >= manifest.next_number for number in manifest.numbers)
        or any(each.heads.keys() != manifest.replays.keys() for each in numbered)
    ):
        raise ValueError("its parts contradict one another")
    return manifest


class LaneHead(NamedTuple):
    """One lane's counters in a head.

    The lane holds the positions from ``floor`` up to ``end``. Those below ``written`` lie in the
    segments from ``first_segment`` to ``last_segment``. The others are its tail, which is the
    newest step and is stored in the head's own file.
    """

    floor: int = 0
    written: int = 0
    end: int = 0
    invalid_ever: int = 0
    first_segment: int = 0
    last_segment: int = 0


class Place(NamedTuple):
    """A point in a log: a segment, and the bytes before it in that segment's two files."""

    segment: int = 0
    rows_bytes: int = 0
    index_bytes: int = 0


class Head(NamedTuple):
    """One durable state of a log. In its file, the lanes' tails follow it."""

    lanes: tuple[LaneHead, ...]
    place: Place = Place()
    sampled: int = 0
    late_updates: int = 0
    top_leaf_bits: int = 0
    tails_checksum: int = 0

    @property
    def held(self) -> int:
        return sum(lane.end - lane.floor for lane in self.lanes)

    @property
    def segments(self) -> range:
        """The segments that it needs.

        Some may have no row that is held. Those must stay too, since a lane whose rows lie before
        them may yet add rows after them.
        """
        firsts = (lane.first_segment for lane in self.lanes if lane.floor < lane.written)
        end = self.place.segment + bool(self.place.index_bytes)
        return range(min(firsts, default=self.place.segment), end)


def head_bytes(spec: ReplaySpec) -> int:
    return _HEAD.size + spec.writers * _LANE.size + _CHECKSUM.size


def tail_bytes(spec: ReplaySpec) -> int:
    """A tail is one step: its flags, any first priorities, and each field's plain values."""
    return spec.envs_per_writer * (1 + 4 * bool(spec.priority) + field_bytes(spec.fields))


class Tail(NamedTuple):
    flags: NDArray[np.uint8]
    first_priorities: NDArray[np.float32] | None
    values: list[NDArray[Any]]  # of each field, in declared order


def decode_tail(data: bytes, spec: ReplaySpec) -> Tail:
    envs, offset = spec.envs_per_writer, 0

    def take(dtype: DTypeLike, shape: tuple[int, ...] = ()) -> NDArray[Any]:
        nonlocal offset
        part = np.ndarray((envs, *shape), dtype, data, offset)
        offset += part.nbytes
        return part.copy()  # which is aligned

    return Tail(
        take(np.uint8),
        take(np.float32) if spec.priority else None,
        [take(storage_dtype(field), field.shape) for _, field in leaves(spec.fields)],
    )


def encode_head(head: Head, store_id: str, index: int) -> bytes:
    names = _HEAD_MAGIC, bytes.fromhex(store_id), index, len(head.lanes)
    lanes = b"".join(_LANE.pack(*lane) for lane in head.lanes)
    return _sealed(_HEAD.pack(*names, *head.place, *head[2:]) + lanes)


def decode_head(data: bytes, store_id: str, index: int, spec: ReplaySpec) -> Head:
    """``data`` is the first `head_bytes` of the file."""
    if len(data) != head_bytes(spec):
        raise CorruptSegment("it is truncated")
    if not _is_sealed(data):
        raise CorruptSegment("its checksum is wrong")
    fields = _HEAD.unpack_from(data)
    if fields[:4] != (_HEAD_MAGIC, bytes.fromhex(store_id), index, spec.writers):
        raise CorruptSegment("it belongs to another store or buffer")
    lanes = tuple(map(LaneHead._make, _LANE.iter_unpack(data[_HEAD.size : -_CHECKSUM.size])))
    head = Head(lanes, Place(*fields[4:7]), *fields[7:])
    if max(head.place) >= POSITION_LIMIT or not all(
        _makes_sense(lane, head.place, spec.envs_per_writer) for lane in lanes
    ):
        raise CorruptSegment("its counters make no sense")
    return head


def _makes_sense(lane: LaneHead, place: Place, envs: int) -> bool:
    are_in_reach = lane.first_segment <= lane.last_segment and (
        place.segment - lane.first_segment < _MOST_SEGMENTS_HELD
    )
    return (
        max(lane.floor, lane.invalid_ever) <= lane.end < POSITION_LIMIT
        and lane.end - lane.written in (0, envs)
        and lane.floor % envs == lane.end % envs == 0
        and (lane.floor >= lane.written or are_in_reach)
        and lane.last_segment <= place.segment
    )
