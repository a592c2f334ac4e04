"""Writes a snapshot. It reads as any reader does, so that no writer waits for it."""

from __future__ import annotations

import os
from pathlib import Path

from shmbuf.buffers.kinds import all_states
from shmbuf.format.snapshot import RecordWriter
from shmbuf.peers.job_limits import room_for_snapshot
from shmbuf.peers.session import Session
from shmbuf.snapshot.earlier import check_replaceable, keep_if_fuller, with_peaks
from shmbuf.spec.guard import Guard
from shmbuf.support.atomic_write import atomic_write
from shmbuf.support.deadline import Deadline
from shmbuf.support.progress import progress


def save(
    session: Session, guard: Guard | None, path: str | os.PathLike[str], timeout: float | None
) -> None:
    Deadline(timeout)
    layout, target = session.segment.layout, Path(os.path.realpath(os.path.expanduser(path)))
    with (
        atomic_write(path, room_for_snapshot) as file,
        progress("saving up to", layout.payload_bytes) as show,
    ):
        check_replaceable(target)
        writer = RecordWriter(file, layout.specs, guard, show)
        for state in all_states(session):
            state.save(writer, timeout)
        counts = dict(zip(layout.specs, writer.row_counts(), strict=True))
        writer.write_counts(with_peaks(target, counts))
        writer.finish()
        # Syncing is slow, and another save may finish meanwhile, so it comes before the comparison.
        file.flush()
        os.fdatasync(file.fileno())
        keep_if_fuller(target, counts)
