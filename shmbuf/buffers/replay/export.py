"""Exporting a replay buffer's rows, and adding them to another with each env's order kept."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.storage import ReplayStorage, positions_of
from shmbuf.format import words
from shmbuf.spec.fields import leaves, nest
from shmbuf.support.log import logger

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHUNK_BYTES = 16 << 20
_BYTES_PER_ROW = 48  # more than its id, which bounds the few bytes of scratch that each row takes
_IDS_AT_ONCE = 1 << 13
_LINK_FLAGS = words.ROW_CUT | words.ROW_STARTS | words.ROW_JUMPS


class _Export:
    """What the chunks of one call of `Replay.export` share."""

    def __init__(self, storage: ReplayStorage) -> None:
        self.token = os.urandom(8)
        self.envs, self.lanes = storage.envs, storage.spec.writers
        self.warned = False

    def warn_once(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            logger().warning(message)


class ExportedBatch(Batch):
    """A chunk from a buffer with episodes, which knows where in time each of its rows belongs."""

    __slots__ = ("_export", "_links", "_number", "_ragged")

    _export: _Export
    _number: int  # among its export's chunks
    _links: NDArray[np.uint8]  # per row, the flags that say how it follows from its env's last
    _ragged: bool  # whether row i is not always env i % envs

    def __getitem__(self, name: str) -> Any:
        if self._ragged:
            self._export.warn_once(
                "export() has left out rows that cannot be sampled, such as invalid ones, so its "
                "arrays are not whole steps, and adding them to a buffer would mix the envs' "
                "windows. Pass each chunk itself to add(), which puts the rows back in place"
            )
        return super().__getitem__(name)


def export_chunks(storage: Callable[[], ReplayStorage], chunk_rows: int | None) -> Iterator[Batch]:
    """Exports the rows held now. ``storage`` is asked for each chunk, since it may be closed."""
    first = storage()
    if chunk_rows is None:
        row_bytes = _BYTES_PER_ROW + sum(column.sampled.nbytes for column in first.form.columns)
        chunk_rows = max(1, _CHUNK_BYTES // row_bytes)
        chunk_rows -= chunk_rows % first.envs if chunk_rows > first.envs else 0
    return _chunks(storage, [state[:2] for state in first.lanes()], chunk_rows, _Export(first))


def _chunks(
    storage: Callable[[], ReplayStorage], spans: list[tuple[int, int]], size: int, export: _Export
) -> Iterator[Batch]:
    number = 0
    for lane, (oldest, end) in enumerate(spans):
        found = np.zeros(export.envs, bool)
        for start in range(oldest, end, size):
            chunk, found = _chunk(storage(), lane, range(start, min(start + size, end)), found)
            if len(chunk.ids):
                if isinstance(chunk, ExportedBatch):
                    chunk._export, chunk._number = export, (number := number + 1)
                yield chunk
            del chunk


def _chunk(
    storage: ReplayStorage, lane: int, span: range, before: NDArray[np.bool_]
) -> tuple[Batch, NDArray[np.bool_]]:
    """``before``, and the array returned, say which of the last step's worth of rows were found."""
    run, envs = storage.run(lane, span.start, span.stop), storage.envs
    if storage.spec.episodes is None:
        return run.sampled(), before
    flags, batch = run.flags(), run.sampled()
    found = np.concatenate([before, np.zeros(len(span), bool)])
    for first in range(0, len(batch.ids), _IDS_AT_ONCE):
        found[envs:][run.places(batch.ids[first : first + _IDS_AT_ONCE])] = True
    flags &= _LINK_FLAGS
    np.bitwise_or(flags, words.ROW_CUT, out=flags, where=~found[:-envs])
    chunk = ExportedBatch(dict(batch), batch.ids, bfloat16=storage.bfloat16)
    chunk._links = flags[found[envs:]]
    gap_edges = found[envs:-1] != found[envs + 1 :]
    gap_edges[-(span.start + 1) % envs :: envs] = False  # a gap of whole steps keeps the order
    chunk._ragged = bool(gap_edges.any())
    return chunk, found[-envs:].copy()


class Arrangement(NamedTuple):
    """How to add an exported chunk: for each row to write, which of the chunk's it is."""

    source: NDArray[np.intp]
    valid: NDArray[np.bool_]  # false where a row only fills a step up
    links: NDArray[np.uint8]

    def of(self, rows: dict[str, Any]) -> dict[str, Any]:
        return nest((path, array[self.source]) for path, array in leaves(rows))


def sequel_key(chunk: ExportedBatch, after: int = 0) -> tuple[bytes, int]:
    """Names the chunk, or one that many after it."""
    return chunk._export.token, chunk._number + after


def arrange(chunk: ExportedBatch, envs: int, continues: bool) -> Arrangement:
    """Lays the chunk out for a lane of ``envs`` envs. It ``continues`` if it follows the chunk
    that was added last."""
    export, count = chunk._export, len(chunk.ids)
    step, env = np.divmod(positions_of(chunk.ids, export.lanes), export.envs)
    if envs == export.envs:
        places = np.unique(step, return_inverse=True)[1] * envs + env
        size = -(-(int(places[-1]) + 1) // envs) * envs
        source, valid = np.zeros(size, np.intp), np.zeros(size, bool)
        source[places], valid[places] = np.arange(count), True
        links = np.where(valid, chunk._links[source], 0).astype(np.uint8)
        links[: 0 if continues else envs] |= words.ROW_CUT
        return Arrangement(source, valid, links)
    if envs == 1:
        source = np.argsort(env, kind="stable")
        links = chunk._links[source]
        links[np.diff(env[source], prepend=-1) != 0] |= words.ROW_CUT
        return Arrangement(source, np.ones(count, bool), links)
    export.warn_once(
        f"rows exported from {export.envs} env(s) are being added to a lane of {envs}, so each "
        "stands alone, and no window goes on from it. Use the same envs_per_writer, or 1"
    )
    cuts = np.full(count, words.ROW_CUT, np.uint8)
    return Arrangement(np.arange(count), np.ones(count, bool), cuts)
