"""One process's end of a replay buffer: its store, its lanes, and the waits around them."""

from __future__ import annotations

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from shmbuf import _native
from shmbuf.buffers.checks import Placed, checklist
from shmbuf.buffers.end import End
from shmbuf.errors import CorruptSegment, NoFreeLane, ShmbufError
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.member import Member
from shmbuf.segment.roster import Attendance
from shmbuf.spec.arguments import real_number, whole_number
from shmbuf.spec.fields import FLOAT_DTYPES, Field, Fields, storage_dtype
from shmbuf.spec.layout import lane_finals
from shmbuf.spec.options import MAX_WINDOW
from shmbuf.spec.rows import row_format
from shmbuf.spec.specs import ReplaySpec, check_sampling, lane_rows

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_Result = TypeVar("_Result")

# A writer's nudge can be missed, so a starved sampler looks again this often.
_STARVED_POLL_SECONDS = 0.02
# Long enough for good rows to follow a bad first one.
_ALL_BAD_PATIENCE_SECONDS = 1.0


class LaneState(NamedTuple):
    """Read it again after copying rows: those from its ``oldest`` on were copied whole."""

    oldest: int
    end: int
    invalid_ever: int
    vouched: int
    synced: int


class Options(NamedTuple):
    """How to sample, in the order that the native code takes."""

    n_step: int
    gamma: float
    beta: float
    length: int
    burn_in: int


def seeds(seed: int | None) -> Iterator[int]:
    """One number for each call, which the native code scrambles into a generator of its own."""
    start = int.from_bytes(os.urandom(8)) if seed is None else seed * 0x9E3779B97F4A7C15
    return count(start % (1 << 62))


def has_final(flags: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Which rows of a store-once buffer have a final observation. Mirrors append.c."""
    ends: NDArray[np.bool_] = flags & (_native.ROW_ENDS | _native.ROW_INVALID) == _native.ROW_ENDS
    return ends


def _nesting(key: str, fields: Field | Fields) -> Iterator[tuple[str, int]]:
    """Each key with its number of members. Interned, a key is found by identity in most dicts."""
    members = {} if isinstance(fields, Field) else fields
    yield sys.intern(key), len(members)
    for name, member in members.items():
        yield from _nesting(name, member)


class ReplayEnd(End[ReplaySpec]):
    def __init__(self, member: Member, key: str) -> None:
        super().__init__(member, key)
        spec = self.spec
        self.form = form = row_format(spec.fields, spec.episodes)
        self.lane_rows = lane_rows(spec)
        self.lane_finals = lane_finals(spec, form)
        self.row_checks, self.final_checks = (
            checklist(
                Placed(number, column.field, column.offset)
                for number, column in enumerate(form.columns)
                if column.in_row == in_row
            )
            for in_row in (True, False)
        )
        self.store = _native.Store(
            self.segment.mapping,
            self.segment.native_regions(self.layout.regions),
            index=self.layout.index,
            lanes=spec.writers,
            capacity=self.lane_rows,
            envs=spec.envs_per_writer,
            final_capacity=self.lane_finals,
            row_bytes=form.row_bytes,
            final_bytes=form.final_bytes,
            columns=[
                (
                    *(storage_dtype(c.field), c.field.shape, storage_dtype(c.field).itemsize),
                    *(c.field.dtype in FLOAT_DTYPES, c.offset, c.in_row, c.role, c.source, c.stack),
                )
                for c in form.columns
            ],
            nesting=tuple(_nesting("", spec.fields)),
            row_checks=self.row_checks,
            final_checks=self.final_checks,
            episodic=spec.episodes is not None,
            pad_with_zeros=spec.episodes is not None and spec.episodes.pad == "zero",
            priority=(spec.priority.alpha, spec.priority.epsilon) if spec.priority else None,
        )
        self._mutex = threading.RLock()
        self._writers: dict[int, _native.Writer] = {}
        self._ways_checked: set[tuple[bool, ...]] = set()
        self._reached_min_size = False
        self._owns_priorities = False

    def close(self, forked: bool) -> None:
        self.store.close(forked)
        if self._owns_priorities and not forked:
            self.control.replace(_native.HOLDER, self.member.ticket, 0)

    def lane(self, index: int) -> LaneState:
        return LaneState(*self.store.lane(index))

    def lane_array(
        self, region: str, dtype: str = "uint8", width: int | None = None
    ) -> NDArray[Any]:
        """A region as stored, shaped (lane, cell) or (lane, cell, ``width``)."""
        cells = self.lane_finals if region in ("finals", "final_owners") else self.lane_rows
        shape = (self.spec.writers, cells) if width is None else (self.spec.writers, cells, width)
        array = self.segment.array(self.layout.regions[region], dtype)
        return array[: math.prod(shape)].reshape(shape)

    def writer(self, lane: int | None) -> tuple[int, _native.Writer]:
        """Claims a lane. With none named, one that this member already holds will do."""
        if lane is not None:
            lane = whole_number("lane", lane, 0, self.spec.writers - 1)
        with self._mutex:
            held = next(iter(self._writers), None) if lane is None else lane
            if held is None or held not in self._writers:
                held = self.member.take_seat(self.rosters["writers"], lane)
                if held is None:
                    which = f"all {self.spec.writers} lane(s)" if lane is None else f"lane {lane}"
                    raise NoFreeLane(
                        f"a live writer holds {which} of {self.key!r}; give the ReplaySpec one "
                        "lane per writer process with writers=, or end that process first"
                    )
                self._writers[held] = _native.Writer(self.store, held)
            return held, self._writers[held]

    def own_priorities(self) -> None:
        if self._owns_priorities:
            return
        with self._mutex:
            self.member.check_open()
            holder, ticket = self.control[_native.HOLDER], self.member.ticket
            if holder != ticket and (
                self.segment.is_alive(holder)
                or not self.control.replace(_native.HOLDER, holder, ticket)
            ):
                raise ShmbufError(
                    f"another live peer samples {self.key!r} by priority, and only one can; "
                    "sample through one handle, or give each learner a buffer of its own"
                )
            if not self._owns_priorities:
                self.store.rebuild_tree()
                self._owns_priorities = True

    def options(
        self, n_step: int, gamma: float, beta: float | None, length: int | None, burn_in: int
    ) -> Options:
        if beta is not None:
            beta = real_number("beta", beta, 0, 1)
        options = Options(
            whole_number("n_step", n_step, 1, MAX_WINDOW),
            real_number("gamma", gamma, 0, 1),
            beta if beta is not None else self.spec.priority.beta if self.spec.priority else 0.0,
            0 if length is None else whole_number("length", length, 1, MAX_WINDOW),
            whole_number("burn_in", burn_in, 0, MAX_WINDOW),
        )
        way = (options.n_step > 1, length is not None, beta is not None)
        if way not in self._ways_checked:
            check_sampling(self.spec, n_step=options.n_step, sequences=way[1], beta=beta)
            self._ways_checked.add(way)
        return options

    def _credit(self) -> float:
        """Under pacing: how many sampled rows the readers are behind the writers."""
        assert self.spec.pacing
        earned = (self.store.totals()[1] - self.spec.min_size) * self.spec.pacing.samples_per_insert
        return earned - self.control[_native.DELIVERED]

    def wait_to_add(self, timeout: float | None) -> None:
        """Under pacing, waits until one more step is within the tolerance."""
        deadline = Deadline(timeout)
        while True:
            seen = self.signal("writers")
            self.member.check_open()
            self.member.check_owner()
            if (pacing := self.spec.pacing) is None:
                return
            step = self.spec.envs_per_writer * pacing.samples_per_insert
            credit = self._credit()
            if credit + step <= pacing.tolerance or self.control.replace(_native.GRANT, 1, 0):
                return
            if not self.segment.header.kept:  # whose writers wait for the next learner
                self.check_served_by("readers")
            if deadline.expired:
                more = math.ceil(credit + step - pacing.tolerance)
                raise self.timed_out(
                    deadline, f"pacing holds writers back until {more:,} more rows are sampled"
                )
            self.wait("writers", seen, deadline.left)

    def check_writers(self) -> Attendance:
        """What any reader must hear of, starved or not."""
        self.member.check_open()
        self.check_not_halted()
        if (attendance := self.rosters["writers"].attendance()) is Attendance.DIED:
            raise self.death_of("writers")
        return attendance

    def draw(
        self,
        attempt: Callable[[], _Result | int],
        rows: int,
        timeout: float | None,
        on_starved: Callable[[str], None] = lambda unmet: None,
    ) -> _Result:
        """Calls ``attempt`` until it gives a result and not a native outcome."""
        deadline, all_bad = Deadline(timeout), None
        self.serve_as("readers")
        while True:
            seen = self.signal("readers")
            attendance = self.check_writers()
            outcome, paced = _native.STARVED, False
            if not (unmet := self._below_min_size()) and not (
                paced := bool(unmet := self._paced(rows))
            ):
                result = attempt()
                if not isinstance(result, int):
                    if self.spec.pacing:
                        self.wake("writers")
                    return result
                outcome, unmet = result, self.explain(result)
            all_bad = outcome == _native.ALL_BAD and (
                all_bad or Deadline(_ALL_BAD_PATIENCE_SECONDS)
            )
            if all_bad and (all_bad.expired or deadline.expired or attendance is Attendance.LEFT):
                raise self.all_bad("row")
            if outcome not in (_native.OVERTAKEN, _native.NEEDS_UPKEEP):
                self._check_hope(attendance, paced, deadline)
                on_starved(unmet)
                if not deadline.expired:
                    # Each look at a buffer full of bad rows is a pass over all of it.
                    self.wait(
                        "readers",
                        self.signal("readers") if all_bad else seen,
                        min(deadline.left, _STARVED_POLL_SECONDS),
                    )
                    continue
            if deadline.expired and outcome != _native.NEEDS_UPKEEP:
                left = "; its writers have all left" if attendance is Attendance.LEFT else ""
                raise self.timed_out(deadline, unmet + left)

    def _check_hope(self, attendance: Attendance, paced: bool, deadline: Deadline) -> None:
        self.member.check_owner()
        # Short-lived writers may come one after another, so a bounded wait for rows runs its time.
        if attendance is Attendance.LEFT and (paced or deadline.timeout == math.inf):
            raise self.departure_of("writers")
        if self.spec.pacing and not paced and self.control.replace(_native.GRANT, 0, 1):
            self.wake("writers")  # pacing must not hold back the rows that would end this wait

    def _below_min_size(self) -> str:
        if not self._reached_min_size:
            if (held := self.store.totals()[0]) < self.spec.min_size:
                idle = sum(not self.lane(lane).end for lane in range(self.spec.writers))
                lanes = f"; {idle} of its {self.spec.writers} lanes have had no row" if idle else ""
                return (
                    f"it holds {held:,} valid rows, and min_size is {self.spec.min_size:,}{lanes}"
                )
            self._reached_min_size = True
        return ""

    def _paced(self, rows: int) -> str:
        if (pacing := self.spec.pacing) and (short := rows - self._credit() - pacing.tolerance) > 0:
            more = math.ceil(short / pacing.samples_per_insert)
            return f"pacing holds readers back until {more:,} more rows have been added"
        return ""

    def raise_if_broken(self, outcome: int) -> None:
        """Raises for an outcome that waiting cannot mend."""
        if outcome == _native.NO_MEMORY:
            raise MemoryError(f"no memory to work on {self.key!r}")
        if outcome == _native.CORRUPT:
            raise CorruptSegment(
                f"the counters of {self.key!r} make no sense: something other than shmbuf has "
                "written to the arena. Allocate it anew, or restore a snapshot"
            )

    def explain(self, outcome: int) -> str:
        self.raise_if_broken(outcome)
        if outcome == _native.OVERTAKEN:
            return "its rows are overwritten faster than they can be copied; raise capacity"
        return (
            "none of its rows can be sampled that way yet: a stored-once row needs its successor, "
            "a stack its frames, an episode its end, and a prioritized row a priority above 0"
        )
