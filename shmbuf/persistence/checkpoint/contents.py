"""What a checkpoint holds besides the rows: a few notes, and some files for each buffer.

A ring or weights have one file of a snapshot's records. A replay buffer has a chain of files. The
first is a base, with every row's priority leaf, update and guard verdict. The others are deltas,
with those that changed. A checkpoint reuses the files of the one before it that are still valid.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shmbuf import _native
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.ring.state import RingState
from shmbuf.buffers.weights.state import WeightsState
from shmbuf.errors import CorruptSegment
from shmbuf.format import words
from shmbuf.format.snapshot import STAGING_BYTES, Kind, Record, RecordReader, RecordWriter, require
from shmbuf.persistence.saving import SAVERS
from shmbuf.persistence.slots import LOADERS, warn_of_bad_weights
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import kind_of

Notes: TypeAlias = Mapping[str, Any]
NewFile: TypeAlias = Callable[[], tuple[str, BinaryIO]]

_MARK_CHANGED = 2  # as in _native/replay/change_marks.h
_MOST_FILES = 256  # in a chain
_COUNTERS = {
    "late_updates": words.LATE_UPDATES,
    "quarantined": words.QUARANTINED,
    "top_leaf_bits": words.TOP_LEAF,
}
_LANE_WORDS = (words.LANE_SYNCED, words.LANE_LEAVES_END, words.LANE_SCANNED_END)


def write_contents(
    states: Sequence[BufferState[Any]], guard: Guard | None, last: Notes, new_file: NewFile
) -> Notes:
    """Writes the new files, and returns the checkpoint's notes. Cut the logs afterwards.

    ``last`` has the notes of the previous checkpoint, since which the changed rows have been
    marked. If it is empty, everything is written.
    """
    buffers = {}
    for state in states:
        before = last.get("buffers", {}).get(state.key, {})
        if isinstance(state, ReplayState):
            buffers[state.key] = _write_replay(state, before, new_file)
        elif isinstance(state, WeightsState) and (version := state.version):
            is_new = version != before.get("version")
            files = [_write_slots(state, new_file)] if is_new else before["files"]
            buffers[state.key] = {"files": files, "version": version}
        elif isinstance(state, RingState) and any(x.published for x in state.slots.filled()):
            buffers[state.key] = {"files": [_write_slots(state, new_file)]}
    return {"guard": guard and asdict(guard), "buffers": buffers}


def files_of(notes: Notes) -> list[str]:
    return [name for buffer in notes["buffers"].values() for name in buffer["files"]]


@contextlib.contextmanager
def _records(state: BufferState[Any], new_file: NewFile) -> Iterator[tuple[str, RecordWriter]]:
    name, file = new_file()
    writer = RecordWriter(file, {state.key: state.spec}, None, lambda done: None)
    yield name, writer
    writer.finish()
    file.close()


def _write_slots(state: BufferState[Any], new_file: NewFile) -> str:
    with _records(state, new_file) as (name, writer):
        SAVERS[kind_of(state.spec)](writer, state, None)
    return name


def _lanes(state: ReplayState) -> Iterator[tuple[_native.Words, int]]:
    """Yields the words of all lanes, with the index of each lane's first."""
    lanes = state.segment.words(state.layout.regions["lanes"])
    return ((lanes, lane * words.LANE_BYTES // 8) for lane in range(state.spec.writers))


def _write_replay(state: ReplayState, before: Notes, new_file: NewFile) -> Notes:
    # These come first, so that the changes below cover all that they count.
    sampled = state.control[words.DELIVERED]
    lanes = [[lanes[first + word] for word in _LANE_WORDS] for lanes, first in _lanes(state)]
    changed, ever = _count_marks(state.storage.region("changed"))
    files, groups = list(before.get("files", ())), before.get("groups", 0) + changed
    is_base = not before or groups > 2 * ever or len(files) >= _MOST_FILES
    if is_base:
        files, groups = [], ever
    if ever if is_base else changed:
        with _records(state, new_file) as (name, writer):
            _write_changes(state, writer, is_base)
        files.append(name)
    counters = {name: state.control[word] for name, word in _COUNTERS.items()}
    return {"files": files, "groups": groups, "lanes": lanes, "sampled": sampled, **counters}


def _count_marks(marks: NDArray[np.uint8]) -> tuple[int, int]:
    """Returns how many groups of rows have changed since the last checkpoint, and ever."""
    parts = (marks[start : start + STAGING_BYTES] for start in range(0, len(marks), STAGING_BYTES))
    changed = sum(np.count_nonzero(part == _MARK_CHANGED) for part in parts)
    return int(changed), int(np.count_nonzero(marks))


def _record_bytes(state: ReplayState) -> int:
    """The most in one record, which has room for a row however large its update is."""
    updates = state.storage.updates
    return STAGING_BYTES // 4 + (updates.cell_bytes if updates else 0)


def _write_changes(state: ReplayState, writer: RecordWriter, everything: bool) -> None:
    changes = np.empty(_record_bytes(state), np.uint8)
    place: tuple[int, int] | None = (0, 0)
    while place:
        place, size = state.storage.native.take_changes(everything, place, changes)
        if size:
            writer.write(Record(Kind.CHANGES, state.layout.index, size), [changes[:size]])


def guard_of(notes: Notes) -> Guard | None:
    return Guard(**notes["guard"]) if notes["guard"] else None


def load_notes(state: ReplayState, notes: Notes, *, with_sampled: bool) -> None:
    """Call this for a new buffer that has its rows, and then `load_file` for each of its files."""
    own, storage = notes["buffers"][state.key], state.storage
    for name, word in _COUNTERS.items():
        state.control[word] = own[name]
    if with_sampled:
        state.control[words.DELIVERED] = own["sampled"]
    waiting = storage.envs * bool(storage.form.final_bytes)  # a step that has provisional leaves
    for (lanes, first), lane, counts in zip(
        _lanes(state), storage.lanes(), own["lanes"], strict=True
    ):
        bounds = (0, max(0, lane.end - waiting)), (0, lane.end), (lane.oldest, lane.end)
        for word, count, (least, most) in zip(_LANE_WORDS, counts, bounds, strict=True):
            lanes[first + word] = min(max(count, least), most)


def load_file(state: BufferState[Any], file: BinaryIO) -> None:
    reader = RecordReader(file)
    for record in reader:
        require(record.buffer == state.layout.index)
        if not isinstance(state, ReplayState):
            require(kind_of(state.spec) in LOADERS)
            LOADERS[kind_of(state.spec)](state, record, reader)
            continue
        require(record.kind == Kind.CHANGES and record.first <= _record_bytes(state))
        reader.read_into(changes := np.empty(record.first, np.uint8))
        if not state.storage.native.apply_changes(changes):
            raise CorruptSegment("its changes do not fit the buffer")
    if isinstance(state, WeightsState):
        warn_of_bad_weights(state)
