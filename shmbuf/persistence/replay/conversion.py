"""Loads a saved replay buffer into one of any spec, by appending its rows again, oldest first."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers.replay.chunks import (
    LINK_CHECKED,
    LINK_EXACT,
    LINK_FLAGS,
    LINK_NO_NEXT,
    forget_jumps,
)
from shmbuf.buffers.replay.row_range import leaf_bits, priorities_of, rows_of_one_age
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.format.rows import RowFormat, round_up, row_format
from shmbuf.persistence.replay.placement import LanePlan, Piece, Placement, Room
from shmbuf.persistence.replay.saved_rows import SavedReplay, Steps
from shmbuf.spec.columns import Role
from shmbuf.spec.fields import Path, nest
from shmbuf.spec.specs import ReplaySpec, field_bytes, is_compressed

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHUNK_BYTES = 512 << 10
_BYTES_PER_ROW = 48  # its flags and priority, and what is worked out from them


def _end_flags(form: RowFormat) -> set[Path]:
    return {column.path for column in form.columns if column.role == Role.END_FLAG}


def _compared(form: RowFormat) -> set[tuple[Path, Path]]:
    return {(c.path, form.columns[c.source].path) for c in form.columns if c.compared}


class ReplayConversion:
    """Refuses at once what it cannot convert. Call `load` when ``saved`` has had its records.

    ``fills`` has the value of each field that the snapshot lacks.
    """

    def __init__(
        self, saved: SavedReplay, spec: ReplaySpec, fills: Mapping[Path, NDArray[Any]]
    ) -> None:
        self.saved, self.spec, self._fills = saved, spec, fills
        self._form = form = row_format(spec.fields, spec.episodes)
        self._sources = {column.path: column for column in saved.form.columns}
        self._last_chunk: tuple[Steps, dict[str, Any]] | None = None
        self._check_episodes()
        kept = [column for column in form.columns if column.path not in fills]
        rebuilt = [column for column in kept if not self._sources[column.path].in_row]
        self.needs_nexts = bool(rebuilt)
        # Only a buffer that stores them once can hold a row whose next values never came.
        self.rows_can_wait = not any(column.in_row for column in rebuilt)
        # Skip the continuity check where the saved flags already have its result. It must not run
        # again, since mutable fields may have been updated after they were added.
        self.is_checked = not form.final_bytes and _compared(form) <= _compared(saved.form)
        self._older_frames = max(1, *(column.stack for column in form.columns)) - 1
        # If a seam between two pieces were only marked as a cut, stacks after it would be padded as
        # at an episode's start, which invents frames. So an invalid step is put in between. A
        # piece's first rows then only supply frames to later rows.
        self.spaces_pieces = self._older_frames > 0
        row_bytes = saved.form.row_bytes + saved.form.final_bytes + _BYTES_PER_ROW
        step_bytes = row_bytes * spec.envs_per_writer
        self._chunk_steps = max(1, _CHUNK_BYTES // step_bytes)
        # A chunk and, stored once, its finals and the step after it.
        copies = 1 + bool(saved.form.final_bytes) + is_compressed(saved.spec)
        self.staging_bytes = copies * self._chunk_steps * step_bytes

    def _check_episodes(self) -> None:
        if self.spec.episodes and not self.saved.spec.episodes:
            raise SchemaError(
                "it was saved without episodes=, so the snapshot does not say where an env's steps "
                "break off, and windows would run across the breaks. Restore it without episodes=. "
                "If you know its rows to be in order, add its export() to a buffer that has them"
            )
        fills, ended_by = self._fills, _end_flags(self.saved.form)
        for column in self._form.columns:
            fill, source = fills.get(column.path), self._form.columns[column.source]
            is_new_end = column.role == Role.END_FLAG and column.path not in ended_by
            if is_new_end and (fill is None or fill.any()):
                raise SchemaError(
                    f"{column.name!r} did not end the saved episodes, and their ends cannot be "
                    "moved. Leave it out of Episodes, or add it as a new field filled with 0"
                )
            pair = {fills[c.path].tobytes() if c.path in fills else None for c in (column, source)}
            if not column.in_row and len(pair) > 1:
                raise SchemaError(
                    f"with store_once, {column.name!r} is the next row's {source.name!r}, so fill= "
                    "must give both the same value. Add both, or leave the pair out of next_of"
                )

    def load(self, state: ReplayState) -> Iterator[int]:
        """Fills the buffer a chunk at a time, and yields the bytes of the rows added so far."""
        storage, saved = state.storage, self.saved
        placement = self._placed(storage)
        self._start_lanes(storage, placement)
        plans = placement.lanes
        loaders = [_LaneLoader(self, storage, lane, plan) for lane, plan in enumerate(plans)]
        done, step_bytes = 0, storage.envs * field_bytes(self.spec.fields)
        for lane, steps in _turns(storage, placement):
            for start in steps[:: self._chunk_steps]:
                stop = min(start + self._chunk_steps, steps.stop)
                loaders[lane].append(start, stop)
                yield (done := done + (stop - start) * step_bytes)
        held, added = storage.native.totals()
        state.control[words.DELIVERED] = self._sampled(held, added)
        state.control[words.LATE_UPDATES] = saved.late_updates
        state.control[words.TOP_LEAF] = self._top_leaf_bits()
        vars(self).pop("_chunk", None)  # before the next buffer takes its own
        self._last_chunk = None
        self._loaded = storage, placement, sum(each.without_next for each in loaders)

    @functools.cached_property
    def _chunk(self) -> tuple[Steps, list[tuple[Path, NDArray[Any]]]]:
        """The memory that every chunk is read into, and each field's view of it."""
        steps = self.saved.blank(self._chunk_steps, self.spec.envs_per_writer)

        def values(path: Path) -> NDArray[Any]:
            if (fill := self._fills.get(path)) is None:
                return steps.values(self._sources[path])
            return np.broadcast_to(fill, (steps.flags.size, *fill.shape))

        return steps, [(column.path, values(column.path)) for column in self._form.columns]

    def blank_chunk(self, count: int) -> tuple[Steps, dict[str, Any]]:
        """Returns that many invalid steps to read into, and their fields."""
        if not self._last_chunk or len(self._last_chunk[0].flags) != count:
            whole, views = self._chunk
            steps = whole.part(slice(count), slice(None))
            self._last_chunk = steps, nest((path, view[: steps.flags.size]) for path, view in views)
        self._last_chunk[0].invalidate()
        return self._last_chunk

    def _placed(self, storage: ReplayStorage) -> Placement:
        lanes, steps = self.spec.writers, storage.geometry.lane_rows // storage.envs
        rows = min(storage.geometry.rows, lanes * storage.geometry.lane_rows)
        room = Room(lanes, storage.envs, steps, rows, self.spaces_pieces)
        # Where the ages of rows are known, or lanes have no room of their own, only age counts.
        own_steps = 0 if self.spec.pooled or self.saved.spec.pooled else steps
        return Placement(self.saved.ages(), self.saved.envs, room, own_steps)

    def _start_lanes(self, storage: ReplayStorage, placement: Placement) -> None:
        """Sets each lane's first position, so that `Replay.added` goes on from the saved count.

        A lane that gets only its own saved rows keeps their positions, and so their ids.
        """
        saved, plans, envs = self.saved, placement.lanes, storage.envs
        gone = [
            lane.added - saved.valid_rows(number, placement.starts[number])
            for number, lane in enumerate(saved.lanes)
        ]
        if placement.same_lanes:
            least = [lane.end - plan.steps for lane, plan in zip(saved.lanes, plans, strict=True)]
        else:
            least, total = [0] * len(plans), sum(gone)
            gone = [(total + number) // len(plans) for number in range(len(plans))]
        for lane in range(len(plans)):
            if position := max(least[lane] * envs, round_up(gone[lane], envs)):
                storage.native.start_lane(lane, position, position - gone[lane])

    def _sampled(self, held: int, added: int) -> int:
        """The count of sampled rows with which pacing goes on where it was."""
        saved, old, new = self.saved, self.saved.spec, self.spec
        same_terms = (new.pacing, new.min_size, added) == (old.pacing, old.min_size, saved.added)
        if new.pacing is None or (same_terms and held >= min(new.min_size, saved.held)):
            return saved.sampled
        rate, tolerance, credit = new.pacing.samples_per_insert, new.pacing.tolerance, 0.0
        if held < new.min_size:  # writers must get that far before anything can be sampled
            credit = (held - new.min_size) * rate
        elif old.pacing:
            earned = max(0, saved.added - old.min_size) * old.pacing.samples_per_insert
            credit = min(max(earned - saved.sampled, -tolerance), tolerance)
        return min(max(0, round((added - new.min_size) * rate - credit)), 1 << 63)

    def _top_leaf_bits(self) -> int:
        """The leaf that a row without a priority gets, under the new exponent."""
        top = np.array([self.saved.top_leaf_bits & 0xFFFFFFFF], np.uint32).view(np.float32)
        if (new := self.spec.priority) == self.saved.spec.priority:
            return self.saved.top_leaf_bits
        if not (
            new
            and top[0] > 0
            and (priority := priorities_of(self.saved.spec.priority, top))[0] >= 0
        ):
            return 0
        return leaf_bits(new, float(priority[0]))

    def losses(self) -> Iterator[str]:
        """Gives a sentence for each kind of loss, as the loaded buffer is now."""
        storage, placement, without_next = self._loaded
        saved = self.saved.held
        if left_out := saved - storage.native.totals()[0]:
            causes = []
            if (old := left_out - without_next) > 0:
                remedy, early = "raise capacity", any(x.evicted_early for x in storage.lanes())
                can_grow = storage.rows_with_memory() < storage.geometry.rows
                if early or (can_grow and not storage.cache):
                    remedy = "give the job more memory, or raise max_bytes,"
                causes.append(f"the oldest {old:,} do not fit ({remedy} to keep them)")
            if without_next:
                causes.append(f"{without_next:,} were saved before their next observation came")
            yield f"left out {left_out:,} of its {saved:,} rows: {', and '.join(causes)}"
        pieces = (piece for lane in placement.lanes for piece in lane.pieces)
        cut = (piece for piece in pieces if piece.start > placement.starts[piece.lane])
        if rows := sum(piece.width * min(piece.steps, self._older_frames) for piece in cut):
            yield (
                f"cannot sample up to {rows:,} rows, whose stacks were cut between lanes or envs. "
                "To avoid that, keep the saved writers and envs_per_writer, and give each lane "
                "room for all its rows"
            )


def _turns(storage: ReplayStorage, placement: Placement) -> Iterator[tuple[int, range]]:
    """The order in which to append the lanes' planned steps: the oldest first, as they age out."""
    rows = sum(plan.steps for plan in placement.lanes) * storage.envs
    size = rows_of_one_age(storage, rows) // storage.envs

    def blocks(lane: int, plan: LanePlan) -> Iterator[tuple[float, int, range]]:
        second = size - storage.lane(lane).end // storage.envs % size
        for start, stop in pairwise(chain([0], range(second, plan.steps, size), [plan.steps])):
            yield placement.time_of(plan, start), lane, range(start, stop)

    each = (blocks(lane, plan) for lane, plan in enumerate(placement.lanes) if plan.steps)
    return ((lane, steps) for _, lane, steps in heapq.merge(*each))


class _LaneLoader:
    """Appends the planned steps of one new lane, a chunk at a time."""

    def __init__(
        self, conversion: ReplayConversion, storage: ReplayStorage, lane: int, plan: LanePlan
    ) -> None:
        self._conversion, self._storage, self._lane, self._plan = conversion, storage, lane, plan
        self._writer: _native.Writer | None = None
        self._had_next = np.zeros(storage.envs, bool)  # in the last step that was appended
        self.without_next = 0  # valid rows that had to become invalid

    def append(self, start: int, stop: int) -> None:
        conversion, storage, is_last = self._conversion, self._storage, stop == self._plan.steps
        steps, rows = conversion.blank_chunk(stop - start)
        self._read(start, stop, steps)
        flags = steps.flags.reshape(-1)
        valid = flags & words.ROW_INVALID == 0
        links = flags & LINK_FLAGS | (LINK_EXACT | LINK_CHECKED * conversion.is_checked)
        if conversion.needs_nexts:
            self._mark_missing_nexts(steps.has_next, valid, links)
        elif not start:
            links[: storage.envs] |= LINK_NO_NEXT
        priorities = steps.priorities.reshape(-1) if storage.spec.priority else None
        writer = self._writer or storage.writer(self._lane)
        self._writer = None if is_last else writer
        outcome = writer.add(rows, valid, priorities, links, False)
        if isinstance(outcome, int):
            storage.raise_if_broken(outcome)
            raise AssertionError(f"appending saved rows gave outcome {outcome}")
        if is_last:
            writer.cut(self._had_next | (not conversion.needs_nexts))

    def _mark_missing_nexts(
        self, has_next: NDArray[np.bool_], valid: NDArray[np.bool_], links: NDArray[Any]
    ) -> None:
        """Changes ``valid`` and ``links`` for rows that were saved without their next values."""
        if not self._conversion.rows_can_wait:
            self.without_next += int(np.count_nonzero(valid & ~has_next.reshape(-1)))
            valid &= has_next.reshape(-1)
        links[~np.append(self._had_next, has_next[:-1])] |= LINK_NO_NEXT
        self._had_next = has_next[-1].copy()

    def _read(self, start: int, stop: int, steps: Steps) -> None:
        saved = self._conversion.saved
        for piece in self._plan.pieces:
            first, last = max(start, piece.to_step), min(stop, piece.to_step + piece.steps)
            if first < last:
                envs = slice(piece.to_env, piece.to_env + piece.width)
                part = steps.part(slice(first - start, last - start), envs)
                saved.read(piece.lane, piece.start + first - piece.to_step, piece.env, part)
                forget_jumps(part.flags, saved.spec.episodes, self._conversion.spec)
                if piece.to_step and first < piece.to_step + 2:
                    self._mark_seam(piece, part.flags, first - piece.to_step)

    def _mark_seam(self, piece: Piece, flags: NDArray[np.uint8], first: int) -> None:
        """Marks the start of a piece, so that no window or episode joins it to the rows before it.

        ``flags`` starts at the piece's step ``first``. Consecutive jumps count as a normaliser's
        drift, and a lone jump as a reset. So a jump at the seam is cleared, and a jump in the next
        step must not then look like a lone one.
        """
        saved = self._conversion.saved.step_flags(piece.lane, piece.start)
        jumped = saved[piece.env : piece.env + piece.width] & words.ROW_JUMPS != 0
        if first == 0:
            flags[0, jumped] &= 0xFF ^ (words.ROW_JUMPS | words.ROW_STARTS)
            if not self._conversion.spaces_pieces:
                flags[0] |= words.ROW_CUT
        for second in flags[1 - first : 2 - first]:
            second[jumped & (second & words.ROW_JUMPS != 0)] &= 0xFF ^ words.ROW_STARTS
