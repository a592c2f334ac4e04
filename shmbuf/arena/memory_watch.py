"""The owner's hold on the native watch, and the thread that passes on what that has to tell."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import replace

from shmbuf import _native
from shmbuf.budget import Limit
from shmbuf.budget.growth import Cushion
from shmbuf.budget.limits.machine import Machine
from shmbuf.budget.native_gauges import OwnersGauges
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.format import words
from shmbuf.peers.session import Session
from shmbuf.spec.specs import is_elastic
from shmbuf.support.sizes import Size
from shmbuf.support.text import format_bytes

_log = logging.getLogger("shmbuf")

LowMemoryCallback = Callable[[Limit], object]


class MemoryWatch:
    """Takes memory from the arena's elastic buffers, and calls ``on_low_memory`` when none is left.

    The taking is native. Only the telling needs the GIL, and it has a thread of its own, since a
    callback may take long to write its checkpoint.
    """

    def __init__(
        self,
        session: Session,
        cushion: Cushion,
        on_low_memory: LowMemoryCallback | None,
        memory_limit: Size | None,
    ) -> None:
        segment = session.segment
        buffers = {k: b for k, b in segment.layout.buffers.items() if is_elastic(b.spec)}
        stores = tuple(ReplayState.of(session, key).storage.native for key in buffers)
        self.gauges = OwnersGauges(
            segment.address.directory,
            on_mount=segment.layout.backing == "shm",
            memory_limit=memory_limit,
            fixed_bytes=segment.layout.least_bytes - sum(b.least_bytes for b in buffers.values()),
        )
        may_grow = not segment.control[words.PAGES_STAY]
        self.native = _native.MemoryWatch(
            self.gauges.native, stores, session.ticket, *cushion, may_grow
        )
        # It must not refer to the arena, which it could then keep alive.
        address = segment.address
        self._messenger = _Messenger(address.name, address.directory, memory_limit, on_low_memory)

    def start(self) -> None:
        self.native.look()
        self.native.start()
        threading.Thread(
            target=self._messenger.run, args=(self.native,), name="shmbuf-low-memory", daemon=True
        ).start()

    def close(self, forked: bool) -> None:
        """It does not wait for a callback, which may itself be waiting for the closing thread."""
        self.native.stop()


class _Messenger:
    def __init__(
        self,
        name: str,
        directory: str,
        memory_limit: Size | None,
        on_low_memory: LowMemoryCallback | None,
    ) -> None:
        self._name, self._directory, self._memory_limit = name, directory, memory_limit
        self._on_low_memory = on_low_memory

    def run(self, watch: _native.MemoryWatch) -> None:
        seen, told = 0, (0, 0, False)
        while news := watch.wait(seen):
            seen, shrinks, shrink_cause, alarms, alarm_cause, cushion, punch_failed = news
            if shrinks > told[0]:
                self._tell_of_shrinking(*shrink_cause)
            if punch_failed > told[2]:
                _log.warning(
                    "the kernel would not take back memory of arena %r, which will grow no more",
                    self._name,
                )
            if alarms > told[1]:
                self._raise_alarm(self._limit(*alarm_cause), cushion)
            told = shrinks, alarms, punch_failed

    def _tell_of_shrinking(self, name: bytes, cap: int, headroom: int) -> None:
        _log.warning(
            "arena %r is giving back its oldest rows' memory, since only %s was left under the %s "
            "limit of %s. It grows again when there is room; stats() has the amounts",
            self._name,
            format_bytes(headroom),
            name.decode(),
            format_bytes(cap),
        )

    def _limit(self, name: bytes, cap: int, headroom: int) -> Limit:
        """The limit as the plan describes it, with the figures that raised the alarm."""
        known = (
            x
            for x in Machine(self._directory).limits(self._memory_limit)
            if x.name == name.decode()
        )
        limit = next(known, Limit(name.decode(), "memory", "the watch"))
        return replace(limit, limit_bytes=cap, used_bytes=cap - headroom, known=True)

    def _raise_alarm(self, limit: Limit, cushion: int) -> None:
        _log.warning(
            "memory is low: %s of a cushion of %s is left under the %s limit, and arena %r has "
            "nothing more to give back",
            format_bytes(limit.headroom_bytes or 0),
            format_bytes(cushion),
            limit.name,
            self._name,
        )
        try:
            if self._on_low_memory:
                self._on_low_memory(limit)
        except BaseException:  # sys.exit too, which would end only this thread
            _log.exception("on_low_memory of arena %r raised, and the run goes on", self._name)
