"""Writes a snapshot. It reads as any reader does, so that no writer waits for it."""

from __future__ import annotations

import os

from shmbuf.buffers.kinds import all_states
from shmbuf.format.snapshot import RecordWriter
from shmbuf.peers.session import Session
from shmbuf.support.atomic_write import atomic_write
from shmbuf.support.deadline import Deadline
from shmbuf.support.progress import progress


def save(session: Session, path: str | os.PathLike[str], timeout: float | None) -> None:
    Deadline(timeout)
    layout = session.segment.layout
    with atomic_write(path) as file, progress("saving up to", layout.payload_bytes) as show:
        writer = RecordWriter(file, layout.specs, show)
        for state in all_states(session):
            state.save(writer, timeout)
        writer.finish()
