"""Reads a snapshot into an arena that has no name yet, trusting none of its numbers."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from shmbuf.buffers.kinds import all_states
from shmbuf.errors import CorruptSegment, NotFound, SchemaError
from shmbuf.format.description import decode_specs
from shmbuf.format.layout import layout_of
from shmbuf.format.snapshot import RecordReader, require
from shmbuf.peers.session import Session
from shmbuf.support.progress import progress


@contextlib.contextmanager
def _naming(path: object) -> Iterator[None]:
    try:
        yield
    except (CorruptSegment, SchemaError) as error:
        raise CorruptSegment(f"cannot restore {path}: {error}. Use an earlier snapshot") from None


@contextlib.contextmanager
def open_snapshot(path: str | os.PathLike[str]) -> Iterator[Snapshot]:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise NotFound(f"there is no snapshot file at {path}; pass the path given to Arena.save")
    with open(path, "rb") as file:
        with _naming(path):
            snapshot = Snapshot(path, RecordReader(file))
        yield snapshot


class Snapshot:
    def __init__(self, path: str, reader: RecordReader) -> None:
        self._path = path
        self._reader = reader
        self.specs = layout_of(decode_specs(reader.description)).specs

    def load_into(self, session: Session) -> None:
        loaders = {
            n: each for n, state in enumerate(all_states(session)) if (each := state.loader())
        }
        with _naming(self._path), progress("restoring", self._reader.size) as self._reader.show:
            for record in self._reader:
                require(record.buffer in loaders)
                loaders[record.buffer].load(record, self._reader)
            for loader in loaders.values():
                loader.finish()
