"""Fills a new arena's replay buffers from a store, without reading the rows or writing any file."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.replay.chunks import LINK_EXACT, LINK_FLAGS
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.format import words
from shmbuf.format.extents import index_rows
from shmbuf.format.store import Head, decode_tail
from shmbuf.peers.session import Session
from shmbuf.persistence.store.directory import Point, StoreDirectory
from shmbuf.persistence.store.folder import damaged
from shmbuf.persistence.store.log import Cut, Log
from shmbuf.spec.fields import nest
from shmbuf.support.disk_errors import explaining
from shmbuf.support.text import logger, printable


def load(directory: StoreDirectory, point: Point, session: Session) -> None:
    """Gives each replay buffer its rows and counters. A smaller buffer keeps the newest rows."""
    for key, cut in point.cuts.items():
        with explaining(directory.path, "read"):
            _load_log(directory.log(key), cut, ReplayState.of(session, key))
        if cut.dropped_rows:
            logger().warning(
                "the store %s ran short of room, so %r resumes without its oldest %s rows, and "
                "has %s",
                *(printable(directory.path), key, f"{cut.dropped_rows:,}", f"{cut.head.held:,}"),
            )


def _load_log(log: Log, cut: Cut, state: ReplayState) -> None:
    storage, head = state.storage, cut.head
    invalid_held = _invalid_held(log, cut).tolist()
    for number, (lane, invalid) in enumerate(zip(head.lanes, invalid_held, strict=True)):
        if not 0 <= lane.invalid_ever - invalid <= lane.floor:
            raise damaged(cut.folder.path_of(cut.name), "it miscounts the invalid rows")
        if lane.floor:
            storage.native.start_lane(number, lane.floor, lane.invalid_ever - invalid)
    state.control[words.NEWEST_SEGMENT] = head.place.segment
    for segment, runs in log.held(head):
        flags, priorities, locations = index_rows(
            segment.entries, log.salt, segment.number, storage.envs
        )
        for number, position, start, stop in zip(*(x.tolist() for x in runs), strict=True):
            first = priorities[start:stop] if state.spec.priority else None
            storage.native.enter(number, position, flags[start:stop], first, locations[start:stop])
    for number, tail in log.tails(cut):
        _add_tail(storage, number, *decode_tail(tail, log.spec))
    state.control[words.DELIVERED] = head.sampled
    state.control[words.LATE_UPDATES] = head.late_updates
    state.control[words.TOP_LEAF] = head.top_leaf_bits


def _invalid_held(log: Log, cut: Cut) -> NDArray[np.int64]:
    head: Head = cut.head
    counts = np.zeros(len(head.lanes), np.int64)
    if not any(lane.invalid_ever for lane in head.lanes):
        return counts
    for segment, runs in log.held(head):
        flags = index_rows(
            segment.entries, log.salt, segment.number, log.spec.envs_per_writer
        ).flags
        invalid = np.flatnonzero(flags & words.ROW_INVALID)
        np.add.at(
            counts, runs.lane, invalid.searchsorted(runs.stop) - invalid.searchsorted(runs.start)
        )
    for number, tail in log.tails(cut):
        counts[number] += int(
            np.count_nonzero(decode_tail(tail, log.spec).flags & words.ROW_INVALID)
        )
    return counts


def _add_tail(
    storage: ReplayStorage,
    lane: int,
    flags: NDArray[np.uint8],
    priorities: NDArray[np.float32] | None,
    values: list[NDArray[Any]],
) -> None:
    """Adds the step again, which leaves its next values pending as they were."""
    fields = nest(zip((column.path for column in storage.form.columns), values, strict=True))
    valid, links = flags & words.ROW_INVALID == 0, flags & LINK_FLAGS | LINK_EXACT
    outcome = storage.writer(lane).add(fields, valid, priorities, links, False)
    if isinstance(outcome, int):
        storage.raise_if_broken(outcome)
        raise MemoryError("no memory for the newest step of a buffer that is being resumed")
