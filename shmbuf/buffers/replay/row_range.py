"""Reading consecutive rows out of a replay buffer, for exports, adapters, dumps and snapshots."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.storage import ReplayStorage, positions_of
from shmbuf.format import words
from shmbuf.spec.options import Priority
from shmbuf.support.deadline import Deadline

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Passed to the native `read_raw` in place of a column, for a row's verdict, its flags, the whole
# row, or its final observation.
_BAD, _FLAGS, _ROW, _FINAL = -1, -2, -3, -4
# A copy keeps the rows' order of age to within this many bytes, or 1/256 of the buffer if less.
_SAME_AGE_BYTES, _SAME_AGE_DIVISOR = 512 << 10, 256
_LARGEST_LEAF = 1e26  # as in storage.h


class RowRange:
    """Consecutive rows of one lane, which can be read while its writer goes on.

    Copy what you need with any of the methods, and call `lost` afterwards. That many of the first
    rows may have been overwritten during the copy. The others are intact.
    """

    def __init__(self, storage: ReplayStorage, lane: int, start: int, stop: int) -> None:
        self.storage, self.lane, self.start, self.stop = storage, lane, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def lost(self) -> int:
        """How many of its first rows have aged out by now."""
        return min(max(0, self.storage.lane(self.lane).oldest - self.start), len(self))

    def age(self) -> int:
        """Returns a number that sorts ranges oldest first. It is 0 with ``pooled=False``."""
        return self.storage.native.age(self.lane, self.start)

    def ids(self) -> NDArray[np.int64]:
        lanes = self.storage.spec.writers
        return np.arange(self.start * lanes + self.lane, self.stop * lanes, lanes, dtype=np.int64)

    def places(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns the offsets, within this range, of the rows with those ids."""
        return positions_of(ids, self.storage.spec.writers) - self.start

    def flags(self) -> NDArray[np.uint8]:
        """Returns each row's flags. Those of overwritten rows are arbitrary."""
        return self.stored("flags", np.uint8)

    def sampled(self, picked: bytes | None = None) -> Batch:
        """The rows that can be sampled, as a sample has them. It leaves out those that are lost."""
        return self.storage.fetch(self.ids(), picked)

    def priorities(self) -> NDArray[np.float32]:
        """The priority that each row is sampled by. One that has none gets the highest so far."""
        storage, priority = self.storage, self.storage.spec.priority
        assert priority
        leaves = self.stored("tree", np.float32)
        given = self.stored("first_priorities", np.float32)
        top = max(priorities_of(priority, np.array([storage.top_leaf()], np.float32))[0], 0)
        latest = priorities_of(priority, leaves)
        return np.where(latest >= 0, latest, np.where(given >= 0, given, top)).astype(np.float32)

    def raw(self, column: int, places: NDArray[np.int64], part: slice) -> NDArray[np.uint8]:
        """Returns some bytes of a field for the rows at ``places``, even if they are in quarantine.

        A stored-once value is taken from wherever it lies.
        """
        out = np.empty((places.size, part.stop - part.start), np.uint8)
        positions = (places + self.start).reshape(-1)
        while not self.storage.native.read_raw(self.lane, positions, column, part.start, out):
            pass
        return out.reshape(*places.shape, out.shape[1])

    def are_bad(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        return self.raw(_BAD, places, slice(0, 1))[..., 0].view(bool)

    def are_valid(self, places: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.asarray(self.raw(_FLAGS, places, slice(0, 1))[..., 0] & words.ROW_INVALID == 0)

    def stored(self, region: str, dtype: type[np.generic]) -> NDArray[Any]:
        """Returns the rows' entries in a region that has one number for each row."""
        out, storage = np.empty(len(self), dtype), self.storage
        storage.native.read_cells(self.lane, self.start, storage.regions[region], out)
        return out

    def packed(self, most_bytes: int, deadline: Deadline) -> Iterator[NDArray[np.uint8]]:
        """Yields the packed rows, with their updates, in pieces. Each overwrites the one before."""
        return self._pieces(_ROW, None, self.storage.form.row_bytes, most_bytes, deadline)

    def finals(
        self, has_final: NDArray[np.bool_], most_bytes: int, deadline: Deadline
    ) -> Iterator[NDArray[np.uint8]]:
        """Yields the final observations of the rows that have one, in pieces as `packed` does."""
        positions = np.flatnonzero(has_final)
        positions += self.start
        return self._pieces(_FINAL, positions, self.storage.form.final_bytes, most_bytes, deadline)

    def entries(
        self, has_final: NDArray[np.bool_], rows: NDArray[np.uint8], finals: NDArray[np.uint8]
    ) -> NDArray[np.uint8]:
        """Returns a private log with the range's compressed values.

        It rewrites the references in ``rows`` and ``finals``, which are copies, to point into that
        log.
        """
        arguments = self.lane, self.start, has_final, rows, finals
        while (log := self.storage.native.read_entries(*arguments)) is None:
            pass
        return log

    def _pieces(
        self,
        part: int,
        positions: NDArray[np.int64] | None,
        size: int,
        most_bytes: int,
        deadline: Deadline,
    ) -> Iterator[NDArray[np.uint8]]:
        storage, count = self.storage, len(self if positions is None else positions)
        if not count:
            return
        # An update covers a whole row, and so does a checksum on disk.
        width = size if storage.updates or storage.cache else min(size, most_bytes)
        memory = np.empty((min(count, max(1, most_bytes // size)), width), np.uint8)
        for done in range(0, count, len(memory)):
            where = self.start + done if positions is None else positions[done:][: len(memory)]
            for start in range(0, size, width):
                piece = memory[: count - done, : size - start]
                while not storage.native.read_raw(self.lane, where, part, start, piece):
                    storage.raise_if_expired(deadline)
                yield piece


def priorities_of(priority: Priority | None, leaves: NDArray[np.float32]) -> NDArray[np.float32]:
    """Turns leaves of the sum tree back into priorities, with -1 where that is impossible."""
    if not (priority and priority.alpha):
        return np.full_like(leaves, -1)
    with np.errstate(all="ignore"):
        exact = leaves.astype(np.float64) ** (1 / priority.alpha)
        exact = np.clip(exact - priority.epsilon, 0, np.finfo(np.float32).max)
        return np.where(leaves >= 0, exact, -1).astype(np.float32)


def leaf_bits(priority: Priority, value: float) -> int:
    """The bits of the float32 leaf that a priority gives. They are ordered as the leaves are."""
    with np.errstate(over="ignore"):
        leaf = np.float64(abs(value) + priority.epsilon) ** priority.alpha
    return int(np.float32(min(leaf, _LARGEST_LEAF)).view(np.uint32))


def rows_of_one_age(storage: ReplayStorage, rows: int) -> int:
    """Returns how many of a lane's rows may be moved together, in a buffer that holds ``rows``.

    Shared blocks age out in the order in which they were taken, so a copy has to keep that order.
    """
    if storage.spec.writers == 1 or not storage.spec.pooled:
        return words.POSITION_LIMIT
    size = storage.geometry.block_rows
    most = min(rows // _SAME_AGE_DIVISOR, _SAME_AGE_BYTES // storage.form.row_bytes)
    return max(1, most // size) * size


def lane_ranges(
    storage: ReplayStorage,
    lane: int,
    start: int,
    stop: int,
    most: int,
    *,
    newest_first: bool = False,
    of_one_age: int = words.POSITION_LIMIT,
) -> Iterator[RowRange]:
    """Yields a lane's rows from ``start`` up to ``stop``, at most ``most`` at a time.

    It passes over the rows that have aged out by the time it comes to them. No range crosses a
    multiple of ``of_one_age``.
    """
    while (start := max(start, storage.lane(lane).oldest)) < stop:
        if newest_first:
            first = max(start, stop - most, (stop - 1) // of_one_age * of_one_age)
            yield RowRange(storage, lane, first, stop)
            stop = first
        else:
            end = min(stop, start + most, (start // of_one_age + 1) * of_one_age)
            yield RowRange(storage, lane, start, end)
            start = end


def ranges_by_age(storage: ReplayStorage, most: int) -> Iterator[RowRange]:
    """Yields the rows now held, up to ``most`` at a time, in the order in which they age out."""
    found, of_one_age = [], rows_of_one_age(storage, storage.native.totals()[0])
    for lane in range(storage.spec.writers):
        age, end = math.inf, storage.lane(lane).end
        ranges = lane_ranges(storage, lane, 0, end, most, newest_first=True, of_one_age=of_one_age)
        for rows in ranges:
            age = min(age, rows.age())  # a block that was just taken looks young
            found.append((age, lane, rows.start, rows.stop))
    return (RowRange(storage, *each[1:]) for each in sorted(found))
