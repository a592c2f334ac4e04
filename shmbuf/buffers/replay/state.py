"""One process's state for a replay buffer: its storage, the lanes that it writes, its sampler."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Any

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.replay.pacing import Pacer
from shmbuf.buffers.replay.sampler import Sampler
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.replay.writer import LaneWriter
from shmbuf.errors import Closed, NoFreeLane
from shmbuf.format import words
from shmbuf.peers import newcomers
from shmbuf.peers.roles import PeerStatus
from shmbuf.peers.session import Session
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.arguments import MAX_BYTES, whole_number
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import Mutex, importing
from shmbuf.support.text import printable

_SCANNED_TOGETHER_BYTES = 8 << 20  # of one lane, before the others get their turn


class ReplayState(BufferState[ReplaySpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        # While paced writers wait for a learner: the rows sampled so far, and when to give up.
        self._stalled: tuple[int, Deadline] | None = None
        self.storage = storage = ReplayStorage(
            self.segment, key, self.layout, self.spec, session.ticket
        )
        self._pacer = Pacer(self.spec.pacing, storage, self.control) if self.spec.pacing else None
        # A reference back to this state would keep the memory until the cycle collector runs.
        self.sampler = Sampler(BufferState(session, key), storage, self._pacer)
        self._mutex = Mutex()
        self._writers: dict[int, LaneWriter] = {}

    def close(self, forked: bool) -> None:
        if not forked:
            for writer in list(self._writers.values()):
                with contextlib.suppress(Closed):  # if Ctrl-C has made closing start again
                    writer.native.cut()  # so that the last stored-once step can be sampled
        self.storage.native.close(forked)
        if self.session.ticket and not forked:
            self.sampler.unregister()

    def stats(self) -> dict[str, Any]:
        with importing:
            from shmbuf.buffers.replay.losses import disk_stats, replay_stats

        stats = replay_stats(self.storage, self.live_lanes())
        if self.storage.form.compressed:
            stats["compression_ratio"] = self.storage.compression_ratio()
        if self.storage.cache:
            stats |= disk_stats(self.storage, self.control)
        return stats | (self._memory_stats() if self.layout.yields else {})

    def _memory_stats(self) -> dict[str, Any]:
        reserved, control = self.storage.native.reserved()[0], self.control
        geometry, index_bytes = self.layout.row_geometry, self.layout.index_bytes[0]
        assert geometry
        most = int(self.spec.max_bytes or MAX_BYTES) + index_bytes
        name = struct.pack("<3Q", *(control[words.BINDING + index] for index in range(3)))
        rows, row_bytes = self.storage.rows_with_memory(), self.storage.form.row_bytes
        rows_left = self.storage.most_rows - rows
        each = max(row_bytes, (reserved - index_bytes) // max(1, rows))
        unit = max(geometry.block_rows * row_bytes, geometry.log_block_bytes)
        room = {
            "capacity": max(0, rows_left) * each,
            "max_bytes": max(0, most - reserved - unit),
            "mapping": MAX_BYTES * (rows < geometry.rows),
            printable(name.rstrip(b"\0").decode(errors="replace")): control[words.ROOM],
        }
        return {
            "reserved_bytes": reserved,
            "given_back_bytes": control[words.GIVEN_BACK],
            "limited_by": min(filter(None, room), key=room.__getitem__),
        }

    def scan_ahead(self, on_bad: Callable[[], object]) -> int:
        return self.storage.native.scan_ahead(_SCANNED_TOGETHER_BYTES)

    def losses(self) -> Iterator[tuple[str, str]]:
        with importing:
            from shmbuf.buffers.replay.losses import explain_ceiling, explain_losses

        lanes = self.storage.lanes()
        yield from explain_losses(self.storage, lanes)
        if self.storage.is_elastic and not self.storage.cache:
            stats, geometry = self._memory_stats(), self.storage.geometry
            # After a restore or a shrink, rows are gone though there is room to grow.
            little = stats["reserved_bytes"] // min(10, geometry.least_blocks)
            if stats["limited_by"] == "mapping" or self.control[words.ROOM] <= little:
                yield from explain_ceiling(self.storage, lanes, stats["limited_by"])

    def writer(self, lane: int | None) -> LaneWriter:
        """Returns the writer of a lane, and takes the lane if need be.

        If ``lane`` is None, any lane will do, and one that this peer already holds comes first.
        """
        if lane is not None:
            lane = whole_number("lane", lane, 0, self.spec.writers - 1)
        with self._mutex:
            held = next(iter(self._writers), None) if lane is None else lane
            if held is None or held not in self._writers or self._writers[held].released:
                held = self.session.take_role(self.role_tables["writers"], self.layout.index, lane)
                if held is None:
                    which = f"all {self.spec.writers} lane(s)" if lane is None else f"lane {lane}"
                    raise NoFreeLane(
                        f"a live writer holds {which} of {self.key!r}; give the ReplaySpec one "
                        "lane per writer process with writers=, or first have that process end or "
                        "call release_lane()"
                    )
                self._writers[held] = LaneWriter(self.storage, self.key, held, self.session)
            return self._writers[held]

    def release_lane(self, lane: int | None) -> None:
        """Gives up the lane that `writer` would return, if this peer holds it."""
        with self._mutex:
            self.session.check_open()
            held = next(iter(self._writers), None) if lane is None else lane
            if held is not None and held in self._writers:
                self._writers[held].release()
                del self._writers[held]
            table, ticket = self.role_tables["writers"], self.session.ticket
            # This also finishes a call that was interrupted just above.
            for entry, holder in table.holders().items():
                if holder == ticket and entry not in self._writers:
                    table.release(ticket, entry)

    def live_lanes(self) -> set[int]:
        holders = self.role_tables["writers"].holders().items()
        return {lane for lane, ticket in holders if self.segment.is_alive(ticket)}

    def wait_to_add(self, timeout: float | None) -> None:
        """Under pacing, waits until one more step is within the tolerance."""
        deadline = Deadline(timeout)
        while True:
            seen = self.signal("writers")
            self.session.check_open()
            self.session.check_owner()
            if self._pacer is None or not (reason := self._pacer.writer_wait_reason()):
                return
            if not self.segment.header.kept or self._next_learner_is_overdue():
                self.check_served_by("readers")
            if deadline.expired:
                raise self.timed_out(deadline, reason)
            self.wait("writers", seen, deadline.left)

    def _next_learner_is_overdue(self) -> bool:
        """Whether a kept arena's writers have waited too long for a new learner under pacing."""
        sampled = self.control[words.DELIVERED]
        if self._stalled is None or self._stalled[0] != sampled:
            self._stalled = sampled, Deadline(newcomers.LONG_SECONDS)
        elif self.role_tables["readers"].status() is PeerStatus.PRESENT:
            self._stalled = None
        return self._stalled is not None and self._stalled[1].expired
