"""Fills a new arena from a store, and changes nothing there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.kinds import all_states
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import CorruptSegment, SchemaError
from shmbuf.format.description import decoding
from shmbuf.format.store import MANIFEST
from shmbuf.peers.session import Session
from shmbuf.persistence.checkpoint.contents import guard_of, load_file, load_notes
from shmbuf.persistence.store.directory import Point, StoreDirectory
from shmbuf.persistence.store.folder import damaged
from shmbuf.persistence.store.loading import load
from shmbuf.spec.guard import Guard


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    """Turns an error in a store's file into one that names that file."""
    try:
        yield
    except (CorruptSegment, SchemaError) as error:
        raise damaged(path, error) from None


@contextlib.contextmanager
def _reading_notes(directory: StoreDirectory) -> Iterator[None]:
    with blaming(directory.root.path_of(MANIFEST)), decoding():
        yield


def guard_at(directory: StoreDirectory, point: Point) -> Guard | None:
    if point.number is None or not point.checkpoint:
        return directory.current.guard
    with _reading_notes(directory):
        return guard_of(point.checkpoint.state)


def files_at(directory: StoreDirectory, point: Point, key: str) -> Iterator[tuple[str, BinaryIO]]:
    """Verifies and opens a buffer's files, oldest first. The caller closes each."""
    if checkpoint := point.checkpoint:
        stored = {file.name: file for file in checkpoint.files}
        with _reading_notes(directory):
            names = checkpoint.state["buffers"].get(key, {"files": ()})["files"]
            files = [stored[name] for name in names]
        for file in files:
            yield directory.checkpoints.path_of(file.name), directory.open_file(file)


def load_point(
    directory: StoreDirectory, point: Point, session: Session, *, only_replays: bool = False
) -> None:
    """Loads the index of the rows, and then the checkpoint."""
    load(directory, point, session)
    for state in all_states(session):
        if isinstance(state, ReplayState):
            _load_replay(directory, point, state)
        elif not only_replays:
            _load_files(directory, point, state)


def _load_replay(directory: StoreDirectory, point: Point, state: ReplayState) -> None:
    if point.checkpoint:
        with _reading_notes(directory):
            load_notes(state, point.checkpoint.state, with_sampled=point.number is not None)
    _load_files(directory, point, state)
    for number, lane in enumerate(point.cuts[state.key].head.lanes):
        if lane.end > lane.written:  # its writer is gone, so nothing follows from its last step
            state.storage.writer(number).cut()


def _load_files(directory: StoreDirectory, point: Point, state: BufferState[Any]) -> None:
    for path, file in files_at(directory, point, state.key):
        with file, blaming(path):
            load_file(state, file)


def losses_at(point: Point, session: Session) -> Iterator[str]:
    """Gives a sentence for each buffer that has no room for all its stored rows."""
    for key, cut in point.cuts.items():
        state = ReplayState.of(session, key)
        held = sum(lane.end - lane.oldest for lane in state.storage.lanes())
        if held < cut.head.held:
            remedy = "raise capacity" if state.spec.capacity else "give the job more memory or disk"
            yield (
                f"{key!r} left out the oldest {cut.head.held - held:,} of its {cut.head.held:,} "
                f"rows, which do not fit ({remedy} to keep them)"
            )
