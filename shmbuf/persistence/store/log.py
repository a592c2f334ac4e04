"""One replay buffer's directory in a store: its segments and its head.

The store's code calls this the buffer's *log*. It is unrelated to the log in the arena, which has
the finals and the compressed values.
"""

from __future__ import annotations

import itertools
import operator
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf.errors import CorruptSegment
from shmbuf.format.extents import Extents, log_salt, read_index
from shmbuf.format.store import (
    DRAFT_SUFFIX,
    HEAD,
    SEGMENT_FILE,
    Head,
    LaneHead,
    Manifest,
    Place,
    decode_head,
    encode_head,
    head_bytes,
    is_log_file,
    tail_bytes,
)
from shmbuf.persistence.store.folder import Folder, damaged, pieces


class Runs(NamedTuple):
    """Runs of consecutive rows of one lane, with an item in each array for each run.

    A run has the rows from ``start`` to ``stop`` of its segment. Slow writers make millions of runs
    in a week, so they are handled as arrays.
    """

    lane: NDArray[np.int64]
    position: NDArray[np.int64]
    start: NDArray[np.int64]
    stop: NDArray[np.int64]


class Segment(NamedTuple):
    number: int
    entries: bytes  # of its N.index
    extents: Extents

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Yields each extent's lane, its first position and the one after its last."""
        lane, position, rows = (each.tolist() for each in self.extents[:3])
        return zip(lane, position, map(operator.add, position, rows), strict=True)

    def runs_from(self, floors: NDArray[np.int64]) -> Runs:
        """Returns a run for each extent, without the rows that lie below their lane's floor."""
        lane, position, rows = self.extents[:3]
        gone, stop = np.maximum(0, floors[lane] - position), rows.cumsum()
        return Runs._make(x[gone < rows] for x in (lane, position + gone, stop - rows + gone, stop))

    def place_after(self, extent: int) -> Place:
        rows_bytes = self.extents.offset[extent] + self.extents.size[extent]
        return Place(self.number, int(rows_bytes), int(self.extents.index_end[extent]))


def _expected_positions(
    lanes: NDArray[np.int64], ends: NDArray[np.int64], reached: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Each run must begin where its lane's last one ended, or else where the lane had reached."""
    expected, by_lane = reached[lanes], np.argsort(lanes, kind="stable")
    earlier, later = by_lane[:-1], by_lane[1:]
    follows = lanes[earlier] == lanes[later]
    expected[later[follows]] = ends[earlier[follows]]
    return expected


class Cut(NamedTuple):
    """A state of a log, as its own head or a checkpoint's copy of one describes it."""

    head: Head
    folder: Folder  # where that file is, which has the tails
    name: str
    dropped_rows: int = 0  # rows that it had, but that were dropped for lack of disk space


class Log:
    def __init__(self, root: Folder, manifest: Manifest, key: str, *, make: bool = False) -> None:
        self.key, self.store_id = key, manifest.id
        self.index, self.spec = manifest.replays[key]
        self.salt = log_salt(manifest.id, self.index)
        self.folder = root.folder(str(self.index), make=make)

    def segments(self, suffix: str = "") -> list[int]:
        """Lists the segments that have a file with that suffix, by default rows or an index."""
        wanted = (suffix,) if suffix else ("rows", "index")
        matches = filter(None, map(SEGMENT_FILE.fullmatch, self.folder.names()))
        return sorted({int(match[1]) for match in matches if match[2] in wanted})

    def first_kept(self) -> int:
        """Returns the first segment that was not dropped for lack of room."""
        return max(self.segments("dropped"), default=-1) + 1

    def decode_head(self, file: BinaryIO, path: str) -> Head:
        try:
            data = os.pread(file.fileno(), head_bytes(self.spec), 0)
            head = decode_head(data, self.store_id, self.index, self.spec)
        except CorruptSegment as error:
            raise damaged(path, error) from None
        tails = sum(lane.end > lane.written for lane in head.lanes)
        if os.fstat(file.fileno()).st_size != len(data) + tails * tail_bytes(self.spec):
            raise damaged(path, "it has the wrong size")
        return head

    def cut(self, folder: Folder, name: str) -> Cut:
        """Reads and verifies a head, and leaves out the rows that have been dropped since."""
        with folder.read(name) as file:
            head, checksum = self.decode_head(file, folder.path_of(name)), 0
            for piece in pieces(file, head_bytes(self.spec)):
                checksum = zlib.crc32(piece, checksum)
        if checksum != head.tails_checksum:
            raise damaged(folder.path_of(name), "its checksum is wrong")
        kept = self._without_dropped(head)
        return Cut(kept, folder, name, head.held - kept.held)

    def _without_dropped(self, head: Head) -> Head:
        first, lanes = self.first_kept(), list(head.lanes)
        cut_short = {
            number
            for number, lane in enumerate(lanes)
            if lane.floor < lane.written and lane.first_segment < first
        }
        for number in cut_short:
            lanes[number] = lanes[number]._replace(floor=lanes[number].written)
        for segment in range(max(first, head.segments.start), head.segments.stop):
            cut_short = {number for number in cut_short if lanes[number].last_segment >= segment}
            for number, start, _ in self.segment(segment, head.place).spans() if cut_short else ():
                if number in cut_short:
                    cut_short.remove(number)
                    floor = max(start, head.lanes[number].floor)
                    lanes[number] = lanes[number]._replace(floor=floor, first_segment=segment)
        return head._replace(lanes=tuple(lanes), place=max(head.place, Place(first)))

    def tails(self, cut: Cut) -> Iterator[tuple[int, bytes]]:
        """Yields each lane that has a tail, with its bytes."""
        with cut.folder.read(cut.name) as file:
            file.seek(head_bytes(self.spec))
            for number, lane in enumerate(cut.head.lanes):
                if lane.end > lane.written:
                    yield number, file.read(tail_bytes(self.spec))

    def unchecked_segment(self, number: int, index_bytes: int = -1) -> Segment:
        """Reads a segment's index, up to the first entry that is torn or damaged."""
        with self.folder.read(f"{number}.index") as file:
            data = file.read(min(index_bytes, os.fstat(file.fileno()).st_size))
        return Segment(number, data, read_index(data, self.salt, number, self.spec.envs_per_writer))

    def segment(self, number: int, end: Place) -> Segment:
        """Reads a segment's index up to the log's ``end``, and checks it against its rows' size."""
        is_last = number == end.segment
        segment = self.unchecked_segment(number, end.index_bytes if is_last else -1)
        index, rows = (self.folder.path_of(f"{number}.{x}") for x in ("index", "rows"))
        reached = segment.place_after(-1) if len(segment.extents.lane) else Place(number)
        if reached.index_bytes < len(segment.entries):
            raise damaged(index, f"the entry at byte {reached.index_bytes:,} is damaged")
        if (size := self.folder.size(f"{number}.rows")) is None:
            raise damaged(rows, "it is missing")
        if size < reached.rows_bytes:
            raise damaged(rows, f"it has {size:,} bytes, and should have {reached.rows_bytes:,}")
        if reached != end if is_last else size > reached.rows_bytes or not size:
            raise damaged(index, f"it does not describe all of {number}.rows")
        lanes, _, counts, offsets, sizes, _ = segment.extents
        are_adjacent = (offsets == sizes.cumsum() - sizes).all()
        if not are_adjacent or (counts > sizes).any() or lanes.max() >= self.spec.writers:
            raise damaged(index, "its entries make no sense")
        return segment

    def held(self, head: Head) -> Iterator[tuple[Segment, Runs]]:
        """Yields the segments that a head needs, oldest first, with the rows that it holds in each.

        It raises if any lane's rows have a gap.
        """
        floors, written = np.array([(lane.floor, lane.written) for lane in head.lanes]).T
        reached = np.minimum(floors, written)
        for number in head.segments:
            segment = self.segment(number, head.place)
            runs = segment.runs_from(floors)
            ends = runs.position + runs.stop - runs.start
            expected = _expected_positions(runs.lane, ends, reached)
            for run in np.flatnonzero((runs.position != expected) | (ends > written[runs.lane])):
                raise self._gap(f"{number}.index", runs.lane[run], expected[run])
            np.maximum.at(reached, runs.lane, ends)
            yield segment, runs
        for lane in np.flatnonzero(reached != written).tolist():
            raise self._gap(f"{head.lanes[lane].last_segment}.index", lane, reached[lane])

    def _gap(self, name: str, lane: int, position: int) -> CorruptSegment:
        problem = f"it lacks the rows of lane {lane} from position {position:,} on"
        return damaged(self.folder.path_of(name), problem)

    def end_of_written(self, head: Head, written: Sequence[int]) -> tuple[Place, list[int]]:
        """Finds where the log of a kept arena ends, and each lane's position at that end.

        Its last owner synced rows before it moved a lane's ``written``, and wrote a head only now
        and then. So all is durable up to the last extent that lies below any lane's ``written``.
        """
        end, reached = head.place, [lane.written for lane in head.lanes]
        seen = list(reached)
        for number in itertools.count(head.place.segment):
            if self.folder.size(f"{number}.index") is None:
                break
            segment = self.unchecked_segment(number)
            for extent, (lane, _, stop) in enumerate(segment.spans()):
                if (place := segment.place_after(extent)) > head.place and lane < len(seen):
                    seen[lane] = stop
                    if stop <= written[lane]:
                        end, reached = place, list(seen)
        return end, reached

    def start_empty(self) -> None:
        head = Head((LaneHead(),) * self.spec.writers)
        self.folder.replace(HEAD, [encode_head(head, self.store_id, self.index)])

    def make_head(self, cut: Cut) -> None:
        """Makes a copy of that cut's head the log's current head."""
        with cut.folder.read(cut.name) as file:
            fixed = encode_head(cut.head, self.store_id, self.index)
            self.folder.replace(HEAD, itertools.chain([fixed], pieces(file, len(fixed))))

    def cut_off(self, end: Place) -> None:
        """Removes all that lies beyond the log's end, and finishes what a crash interrupted."""
        self.folder.finish_replacing(HEAD)
        self.folder.sync()  # a killed owner's last head may not have been durable
        for name in self.folder.names():
            if name.endswith(DRAFT_SUFFIX) and is_log_file(name):
                self.folder.remove(name)
        if first := self.first_kept():
            self.folder.empty(f"{first - 1}.dropped")
        for segment in self.segments():
            if segment < first or Place(segment) >= end:
                self.remove(segment)
        for suffix, size in (("rows", end.rows_bytes), ("index", end.index_bytes)):
            if end.index_bytes:
                self.folder.shorten(f"{end.segment}.{suffix}", size)

    def remove(self, segment: int) -> None:
        self.folder.empty(f"{segment}.rows")
        for suffix in ("rows", "index"):
            self.folder.remove(f"{segment}.{suffix}")

    def give_up(self, segment: int) -> None:
        """Drops that segment and all before it. A rename records this even on a full disk."""
        markers = self.segments("dropped")
        self.folder.rename(f"{segment}.rows", f"{segment}.dropped")
        self.folder.sync()
        self.folder.empty(f"{segment}.dropped")
        self.folder.remove(f"{segment}.index")
        for marker in markers:
            self.folder.remove(f"{marker}.dropped")

    def segment_bytes(self, segment: int) -> int:
        return sum(self.folder.size(f"{segment}.{suffix}") or 0 for suffix in ("rows", "index"))
