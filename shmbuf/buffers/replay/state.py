"""One process's state for a replay buffer: its storage, the lanes that it writes, its sampler."""

from __future__ import annotations

import contextlib
import math
import threading
from typing import Any

from shmbuf import _native
from shmbuf.buffers.end import End
from shmbuf.buffers.replay.pacing import Pacer
from shmbuf.buffers.replay.sampler import Sampler
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.replay.writer import LaneWriter
from shmbuf.errors import Closed, NoFreeLane
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.member import Member
from shmbuf.spec.arguments import whole_number
from shmbuf.spec.specs import ReplaySpec


class ReplayEnd(End[ReplaySpec]):
    def __init__(self, member: Member, key: str) -> None:
        super().__init__(member, key)
        self.storage = storage = ReplayStorage(self.segment, key, self.layout, self.spec)
        self._pacer = Pacer(self.spec.pacing, storage, self.control) if self.spec.pacing else None
        # A reference back to this state would keep the memory until the cycle collector runs.
        self.sampler = Sampler(End(member, key), storage, self._pacer)
        self._mutex = threading.RLock()
        self._writers: dict[int, LaneWriter] = {}
        self.store, self.form, self.lane = storage.native, storage.form, storage.lane
        self.lane_rows, self.lane_finals = storage.lane_rows, storage.lane_finals
        self.row_checks = storage.checks["row_checks"]
        self.final_checks = storage.checks["final_checks"]

    def lane_array(self, region: str, dtype: str = "uint8", width: int | None = None) -> Any:
        cells = self.lane_finals if region in ("finals", "final_owners") else self.lane_rows
        shape = (self.spec.writers, cells) if width is None else (self.spec.writers, cells, width)
        return self.storage.region(region, dtype)[: math.prod(shape)].reshape(shape)

    def close(self, forked: bool) -> None:
        if not forked:
            for writer in list(self._writers.values()):
                with contextlib.suppress(Closed):  # when closing starts over
                    writer.native.cut()  # so that the last stored-once step can be sampled
        self.storage.native.close(forked)
        if self.spec.priority and self.member.ticket and not forked:
            self.control.replace(_native.HOLDER, self.member.ticket, 0)

    def writer(self, lane: int | None) -> LaneWriter:
        """Claims a lane. With none named, one that this peer already holds will do."""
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
                self._writers[held] = LaneWriter(self.storage, self.key, held)
            return self._writers[held]

    def live_lanes(self) -> set[int]:
        """The lanes that have a live writer."""
        holders = self.rosters["writers"].holders().items()
        return {lane for lane, ticket in holders if self.segment.is_alive(ticket)}

    def wait_to_add(self, timeout: float | None) -> None:
        """Under pacing, waits until one more step is within the tolerance."""
        deadline = Deadline(timeout)
        while True:
            seen = self.signal("writers")
            self.member.check_open()
            self.member.check_owner()
            if self._pacer is None or not (reason := self._pacer.writer_wait_reason()):
                return
            if not self.segment.header.kept:  # whose writers wait for the next learner
                self.check_served_by("readers")
            if deadline.expired:
                raise self.timed_out(deadline, reason)
            self.wait("writers", seen, deadline.left)
