"""Exported chunks, and how one is added to another buffer with each env's order kept."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.storage import ReplayStorage, lane_of, positions_of
from shmbuf.format import words
from shmbuf.spec.fields import leaves, nest
from shmbuf.spec.options import Episodes
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.text import logger

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shmbuf.buffers.replay.cursor import Origin

LINK_FLAGS = words.ROW_CUT | words.ROW_STARTS | words.ROW_JUMPS
LINK_CHECKED, LINK_NO_NEXT, LINK_EXACT = 16, 32, 128  # as in append.h


def forget_jumps(flags: NDArray[np.uint8], old: Episodes | None, target: ReplaySpec) -> None:
    """For rows that move to a buffer in which the user has turned the check off: lets its windows
    go on across the jumps that the check found, as if the rows had been added there."""
    new = target.episodes
    if old and new and old.check_continuity and not (new.check_continuity or new.store_once):
        flags[flags & words.ROW_JUMPS != 0] &= 0xFF ^ LINK_FLAGS


class Provenance:
    """What the chunks of one call of `Replay.export` share."""

    episodes: Episodes | None = None
    warning_due = False  # its chunks are smaller than a step

    def __init__(self, origin: Origin, storage: ReplayStorage) -> None:
        self.origin, self.episodes = origin, storage.spec.episodes
        self.envs, self.lanes = storage.envs, storage.spec.writers
        self.stacked = {column.path for column in storage.form.columns if column.stack}


class ExportedBatch(Batch):
    """A chunk from a buffer with episodes, which knows where in time each of its rows belongs."""

    __slots__ = ("_export", "_links")

    _export: Provenance
    _links: NDArray[np.uint8]  # per row, the flags that say how it follows from its env's last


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
    export, count, envs = chunk._export, len(chunk.ids), chunk._export.envs
    step, env = np.divmod(positions_of(chunk.ids, export.lanes), export.envs)
    order = np.arange(count)
    if export.warning_due:
        export.warning_due = False
        logger().warning(
            "these chunks have less than one step of %d envs, so where they are added, each window "
            "has a single step. Pass export() a chunk_rows of several steps",
            export.envs,
        )
    if spec.envs_per_writer == envs:
        advance = np.diff(step, prepend=step[0] - (1 if continues else 2))
    else:
        order = np.argsort(env, kind="stable")
        # Each env's steps get a stretch of time of their own.
        advance = np.diff((step + env * (step[-1] - step[0] + 2))[order], prepend=step[0] - 2)
        env, envs = np.zeros_like(env), 1
    # A stack is padded at a cut, which at a seam would invent frames. After an invalid step, the
    # first rows only lend theirs.
    spaced = bool(spec.episodes and spec.episodes.stack)
    new_step = np.cumsum(np.minimum(advance, 1 + spaced)) - 1
    places, size = new_step * envs + env, (int(new_step[-1]) + 1) * envs
    source, valid, links = np.zeros(size, np.intp), np.zeros(size, bool), np.zeros(size, np.uint8)
    source[places], valid[places] = order, True
    links[:] = words.ROW_CUT  # a gap's steps are not counted, so it is a seam
    links[places] = chunk._links[order] | (LINK_EXACT if spaced else 0)
    forget_jumps(links, export.episodes, spec)
    if not spaced:
        _mark_seams(links, places[np.isin(new_step, new_step[advance > 1])])
    whole = Arrangement(source, valid, links)
    return whole if envs == spec.envs_per_writer else _folded(whole, spec.envs_per_writer, spaced)


def _mark_seams(links: NDArray[np.uint8], places: NDArray[np.intp]) -> None:
    """Whole episodes go on across a normaliser's jumps, so a seam must not look like one."""
    seams = links[places]
    links[places] = np.where(seams & words.ROW_JUMPS, 0, seams) | words.ROW_CUT


def _folded(single: Arrangement, envs: int, spaced: bool) -> Arrangement:
    """Cuts the rows of one env into a stretch for each of ``envs``, with a seam before each."""
    steps = -(-len(single.source) // envs)

    def fold(array: NDArray[Any], filler: int) -> NDArray[Any]:
        stretches = np.pad(array, (0, steps * envs - len(array)), constant_values=filler)
        gap = np.full(spaced * envs, filler, array.dtype)
        return np.concatenate([gap, stretches.reshape(envs, steps).T.ravel()])

    links = fold(single.links, words.ROW_CUT)
    _mark_seams(links, np.arange(envs))
    return Arrangement(fold(single.source, 0), fold(single.valid, False), links)
