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
LINK_CHECKED, LINK_NO_NEXT, LINK_EXACT = 16, 32, 128  # as in links.h


def forget_jumps(flags: NDArray[np.uint8], old: Episodes | None, target: ReplaySpec) -> None:
    """Clears the flags that the continuity check set, if the target buffer has that check off.

    Windows there then go on across the jumps, as if the rows had been added there directly.
    """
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
    """Returns the chunk's fields for adding to that buffer.

    A stack is cut down to its newest frame if the buffer's field is a single frame.
    """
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
    """Returns the step after the chunk's last. A chunk that starts there continues this one."""
    return _step_of(chunk, -1, 1)


def _step_of(chunk: ExportedBatch, row: int, later: int) -> Step:
    export = chunk._export
    number = int(positions_of(chunk.ids[[row]], export.lanes)[0]) // export.envs + later
    return Step(export.origin, lane_of(int(chunk.ids[row]), export.lanes), number)


class Arrangement(NamedTuple):
    """How to add an exported chunk. ``source`` has the chunk's row for each row to be written."""

    source: NDArray[np.intp]
    valid: NDArray[np.bool_]  # false for the rows that only pad a step
    links: NDArray[np.uint8]

    def of(self, rows: dict[str, Any]) -> dict[str, Any]:
        return nest((path, array[self.source]) for path, array in leaves(rows))


def arrange(chunk: ExportedBatch, spec: ReplaySpec, continues: bool) -> Arrangement:
    """Lays out the chunk's rows as whole steps of a lane of that buffer.

    ``continues`` says that the chunk directly follows the one that was added last. A seam is a
    place where the rows before and after are not consecutive in time, so windows must stop there.
    """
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
        # The envs' steps go one env after another.
        advance = np.diff((step + env * (step[-1] - step[0] + 2))[order], prepend=step[0] - 2)
        env, envs = np.zeros_like(env), 1
    # If a seam were only marked as a cut, stacks after it would be padded as at an episode's start,
    # which invents frames. So an invalid step is put in between. The first rows after it are then
    # not sampled themselves, and only supply frames to later rows.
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
    """Marks those rows as cut, and not as jumps, since `sample_episodes` goes on across jumps."""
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
