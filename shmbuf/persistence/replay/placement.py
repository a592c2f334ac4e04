"""Chooses the newest saved steps that another replay buffer has room for, and where each goes.

A lane is a rectangle of steps by envs. The saved ones are cut into smaller rectangles where the new
lanes call for it, so an env keeps its order within a piece. Nothing here reads or writes a row.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# The envs of a lane must have equally many steps. Shorter ones are padded with invalid rows, up to
# this share of all rows. Beyond that, pieces are cut to even them out.
_MOST_PADDING = 0.125
# Evening out cuts no piece shorter than this, since windows stop at every cut.
_LEAST_STEPS = 256
_BISECTIONS = 60


class LaneAges(NamedTuple):
    """When a saved lane's steps were added, on a scale from 0 to 1 that all lanes share.

    ``steps`` runs from the lane's oldest to its end, and between them its pace is even.
    """

    steps: Sequence[int]
    times: Sequence[float]

    def time_of(self, step: int) -> float:
        return _interpolated(step, self.steps, self.times)

    def step_at(self, time: float) -> int:
        return int(_interpolated(time, self.times, self.steps))


def _interpolated(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    """As `numpy.interp`, which would convert both lists at every call."""
    if (after := bisect_right(xs, x)) in (0, len(xs)):
        return ys[-1 if after else 0]
    share = (x - xs[after - 1]) / (xs[after] - xs[after - 1])
    return ys[after - 1] + share * (ys[after] - ys[after - 1])


class Room(NamedTuple):
    """What the new buffer has room for."""

    lanes: int
    envs: int
    lane_steps: int
    rows: int  # in all, which in a pool is less than the lanes' sum
    spacing: int  # invalid steps to leave between two pieces


class Piece(NamedTuple):
    """Some steps of ``width`` envs of a saved lane, and their place in a new one."""

    lane: int
    env: int
    width: int
    start: int
    stop: int
    to_env: int = 0
    to_step: int = 0  # counted from the new lane's first

    @property
    def steps(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> int:
        return self.steps * self.width


class LanePlan(NamedTuple):
    pieces: list[Piece]
    steps: int


class _Vacancy(NamedTuple):
    """Envs of a new lane, whose last ``taken`` steps are already filled."""

    taken: int
    lane: int
    env: int
    width: int


class Placement:
    """Decides which saved steps are kept, and where each goes.

    ``starts`` has the first step that is kept of each saved lane, and ``lanes`` has the plan of
    each new lane. If there are as many lanes and envs as before, each lane's rows go first to that
    same lane, and it keeps ``own_steps`` of them however old they are.
    """

    def __init__(self, ages: Sequence[LaneAges], envs: int, room: Room, own_steps: int) -> None:
        self._ages, self._envs, self._room, self._own_steps = ages, envs, room, own_steps
        self.same_lanes = (len(ages), envs) == (room.lanes, room.envs)
        rows, unplaced = room.rows, 1
        while unplaced:  # spacing takes room too, and how much shows only in packing
            self.starts = self._newest(rows)
            self.lanes, unplaced = self._packed(room.lane_steps)
            rows = self._rows_from(self.starts) - unplaced
        if not self.same_lanes and self._is_uneven():
            self._level()

    def time_of(self, lane: LanePlan, step: int) -> float:
        """When the oldest row in that step of a new lane was first added."""
        times = [
            self._ages[piece.lane].time_of(piece.start + step - piece.to_step)
            for piece in lane.pieces
            if 0 <= step - piece.to_step < piece.steps
        ]
        return min(times, default=0)

    def _rows_from(self, starts: Sequence[int]) -> int:
        return (sum(line.steps[-1] for line in self._ages) - sum(starts)) * self._envs

    def _newest(self, rows: int) -> list[int]:
        """Where each saved lane must start, for at most that many rows to be left."""
        too_many = [line.steps[0] for line in self._ages]
        if self._rows_from(too_many) <= rows:
            return too_many
        own = self._own_steps * self.same_lanes
        best = latest = [max(line.steps[0], line.steps[-1] - own) for line in self._ages]
        too_early, late_enough = 0.0, 1.0
        for _ in range(_BISECTIONS):
            time = (too_early + late_enough) / 2
            starts = list(map(min, (line.step_at(time) for line in self._ages), latest))
            if self._rows_from(starts) <= rows:
                late_enough, best = time, starts
            else:
                too_early, too_many = time, starts
        # Of the steps that are equally old, as many as fit.
        spare = (rows - self._rows_from(best)) // self._envs
        for number, start in enumerate(too_many):
            more = max(0, min(spare, best[number] - start))
            best[number], spare = best[number] - more, spare - more
        return best

    def _is_uneven(self) -> bool:
        """Whether a lane had to be cut anyway, or invalid rows would take much of the room."""
        cut = any(p.start > self.starts[p.lane] for lane in self.lanes for p in lane.pieces)
        taken = sum(lane.steps for lane in self.lanes) * self._room.envs
        allowed = min(self._room.rows, (1 + _MOST_PADDING) * self._rows_from(self.starts))
        return cut or taken > allowed

    def _level(self) -> None:
        """Spreads the rows over all envs of all lanes, so that none has to overwrite early."""
        room = self._room
        columns = room.lanes * room.envs
        steps = max(
            -(-self._rows_from(self.starts) // columns), min(_LEAST_STEPS, room.rows // columns)
        )
        while steps < room.lane_steps:
            lanes, unplaced = self._packed(steps)
            if not unplaced:
                self.lanes = lanes
                return
            steps += -(-unplaced // columns)

    def _packed(self, most_steps: int) -> tuple[list[LanePlan], int]:
        """Fills the lanes backwards from their ends, always the emptiest envs with the newest rows.

        Returns their plans, and the number of rows that found no place.
        """
        room = self._room
        placed: list[list[Piece]] = [[] for _ in range(room.lanes)]
        whole = [
            Piece(lane, 0, self._envs, start, line.steps[-1])
            for lane, (start, line) in enumerate(zip(self.starts, self._ages, strict=True))
        ]
        vacancies = [_Vacancy(0, lane, 0, room.envs) for lane in range(room.lanes)]
        waiting: deque[Piece] = deque()

        def put(piece: Piece, vacancy: _Vacancy) -> _Vacancy:
            """Places its newest steps, with ``to_step`` counted back from the lane's end."""
            steps, width = min(piece.steps, most_steps - vacancy.taken), piece.width
            taken, start = vacancy.taken + steps, piece.stop - steps
            placed[vacancy.lane].append(
                piece._replace(start=start, to_env=vacancy.env, to_step=-taken)
            )
            if start > piece.start:
                waiting.append(piece._replace(stop=start))
            return vacancy._replace(taken=taken + room.spacing, width=width)

        if self.same_lanes:
            vacancies = sorted(
                put(piece, own) if piece.steps else own
                for piece, own in zip(whole, vacancies, strict=True)
            )
        else:
            waiting += sorted((p for p in whole if p.steps), key=self._newness, reverse=True)
        while waiting and vacancies[0].taken < most_steps:
            piece, vacancy = waiting.popleft(), heapq.heappop(vacancies)
            width = min(piece.width, vacancy.width)
            if rest := piece.width - width:
                waiting.appendleft(piece._replace(env=piece.env + width, width=rest))
            if rest := vacancy.width - width:
                heapq.heappush(vacancies, vacancy._replace(env=vacancy.env + width, width=rest))
            heapq.heappush(vacancies, put(piece._replace(width=width), vacancy))
        return list(map(_from_the_front, placed)), sum(piece.rows for piece in waiting)

    def _newness(self, piece: Piece) -> tuple[float, int]:
        return self._ages[piece.lane].time_of(piece.stop), piece.steps


def _from_the_front(pieces: list[Piece]) -> LanePlan:
    steps = max((-piece.to_step for piece in pieces), default=0)
    return LanePlan([piece._replace(to_step=piece.to_step + steps) for piece in pieces], steps)
