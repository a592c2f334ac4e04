"""Writes a snapshot. It reads the buffers without locks, so no writer waits for it."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shmbuf.buffers.kinds import all_states
from shmbuf.format.snapshot import RecordWriter
from shmbuf.peers.job_limits import room_for_dirty_cache, room_for_snapshot
from shmbuf.peers.session import Session
from shmbuf.persistence.earlier import check_replaceable, keep_if_fuller, with_peaks
from shmbuf.persistence.replay.saving import save_replay
from shmbuf.persistence.slots import save_ring, save_weights
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import kind_of
from shmbuf.support.atomic_write import atomic_write
from shmbuf.support.deadline import Deadline
from shmbuf.support.progress import progress

# By kind of buffer: writes its records, without stopping its peers.
SAVERS: dict[str, Callable[[RecordWriter, Any, float | None], None]] = {
    "replay": save_replay,
    "ring": save_ring,
    "weights": save_weights,
}


def save(
    session: Session, guard: Guard | None, path: str | os.PathLike[str], timeout: float | None
) -> None:
    Deadline(timeout)
    layout, target = session.segment.layout, Path(os.path.realpath(os.path.expanduser(path)))
    with (
        atomic_write(path, room_for_snapshot, room_for_dirty_cache()) as file,
        progress("saving up to", layout.payload_bytes) as show,
    ):
        check_replaceable(target)
        writer = RecordWriter(file, layout.specs, guard, show)
        for state in all_states(session):
            if save_buffer := SAVERS.get(kind_of(state.spec)):
                save_buffer(writer, state, timeout)
        counts = dict(zip(layout.specs, writer.row_counts(), strict=True))
        writer.write_counts(with_peaks(target, counts))
        writer.finish()
        # Syncing is slow, and another save may finish meanwhile, so it comes before the comparison.
        file.flush()
        os.fdatasync(file.fileno())
        keep_if_fuller(target, counts)
