"""Exported chunks, and how one is added to another buffer with each env's order kept."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.cursor import Origin
from shmbuf.buffers.replay.storage import ReplayStorage, lane_of, positions_of
from shmbuf.format import words
from shmbuf.spec.fields import leaves, nest
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.log import logger

if TYPE_CHECKING:
    from numpy.typing import NDArray

LINK_FLAGS = words.ROW_CUT | words.ROW_STARTS | words.ROW_JUMPS
LINK_NO_NEXT, LINK_EXACT = 32, 128  # as in append.h


class Provenance:
    """What the chunks of one call of `Replay.export` share."""

    def __init__(self, origin: Origin, storage: ReplayStorage) -> None:
        self.origin = origin
        self.envs, self.lanes = storage.envs, storage.spec.writers
        self.stacked = {column.path for column in storage.form.columns if column.stack}
        self.warned = self.splits_steps = False

    def warn_once(self, message: str) -> None:
        if not self.warned:
            self.warned = True
            logger().warning(message)


class ExportedBatch(Batch):
    """A chunk from a buffer with episodes, which knows where in time each of its rows belongs."""

    __slots__ = ("_export", "_links", "_ragged")

    _export: Provenance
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


def rows_of(chunk: ExportedBatch, spec: ReplaySpec) -> dict[str, Any]:
    """Its fields as that buffer takes them: of a stack, the newest frame if it stores frames."""
    shapes = {path: field.shape for path, field in leaves(spec.fields)}
    framed = {
        path
        for path, array in leaves(chunk._fields)
        if path in chunk._export.stacked and np.shape(array)[2:] == shapes.get(path)
    }
    return nest((path, a[:, -1] if path in framed else a) for path, a in leaves(chunk._fields))


class Step(NamedTuple):
    """One step of a lane that was exported."""

    origin: Origin
    lane: int
    number: int


def first_step(chunk: ExportedBatch) -> Step:
    return _step_of(chunk, 0, 0)


def step_after(chunk: ExportedBatch) -> Step:
    """A chunk that starts with this step goes on from that one, whichever export it is from."""
    return _step_of(chunk, -1, 1)


def _step_of(chunk: ExportedBatch, row: int, later: int) -> Step:
    export = chunk._export
    number = int(positions_of(chunk.ids[[row]], export.lanes)[0]) // export.envs + later
    return Step(export.origin, lane_of(int(chunk.ids[row]), export.lanes), number)


class Arrangement(NamedTuple):
    """How to add an exported chunk: for each row to write, which of the chunk's it is."""

    source: NDArray[np.intp]
    valid: NDArray[np.bool_]  # false where a row only fills a step up
    links: NDArray[np.uint8]

    def of(self, rows: dict[str, Any]) -> dict[str, Any]:
        return nest((path, array[self.source]) for path, array in leaves(rows))


def arrange(chunk: ExportedBatch, spec: ReplaySpec, continues: bool) -> Arrangement:
    """Lays the chunk out for a lane of that buffer. It ``continues`` if it follows the chunk that
    was added last."""
    export, count, envs = chunk._export, len(chunk.ids), spec.envs_per_writer
    step, env = np.divmod(positions_of(chunk.ids, export.lanes), export.envs)
    order = np.arange(count)
    if export.splits_steps:
        export.warn_once(
            f"these chunks end in the middle of steps of {export.envs} envs, so in the buffer that "
            f"they are added to, windows stop at each chunk's end. Make chunk_rows a multiple of "
            f"{export.envs}, or leave it out"
        )
    if envs == export.envs:
        advance = np.diff(step, prepend=step[0] - (1 if continues else 2))
    elif envs == 1:
        order = np.argsort(env, kind="stable")
        # Each env's steps get a stretch of time of their own.
        advance = np.diff((step + env * (step[-1] - step[0] + 2))[order], prepend=step[0] - 2)
        env = np.zeros_like(env)
    else:
        export.warn_once(
            f"rows exported from {export.envs} env(s) are being added to a lane of {envs}, so each "
            "stands alone, and no window goes on from it. Use the same envs_per_writer, or 1"
        )
        return Arrangement(order, np.ones(count, bool), np.full(count, words.ROW_CUT, np.uint8))
    # A stack is padded at a cut, which at a seam would invent frames. After an invalid step, the
    # first rows only lend theirs.
    spaced = bool(spec.episodes and spec.episodes.stack)
    new_step = np.cumsum(np.minimum(advance, 1 + spaced)) - 1
    places, size = new_step * envs + env, (int(new_step[-1]) + 1) * envs
    source, valid, links = np.zeros(size, np.intp), np.zeros(size, bool), np.zeros(size, np.uint8)
    source[places], valid[places] = order, True
    links[:] = words.ROW_CUT  # a gap's steps are not counted, so it is a seam
    links[places] = chunk._links[order] | (LINK_EXACT if spaced else 0)
    if not spaced:
        links.reshape(-1, envs)[new_step[advance > 1]] |= words.ROW_CUT
    return Arrangement(source, valid, links)
