"""Logs the guard's findings, with a rate limit."""

from __future__ import annotations

import logging
import shlex

from shmbuf.buffers.events import read_events
from shmbuf.format import words
from shmbuf.guard.dumper import await_dump
from shmbuf.peers.session import Session
from shmbuf.support.deadline import Deadline
from shmbuf.support.text import printable

_log = logging.getLogger("shmbuf")
_EVENTS_PER_PERIOD = 5
_PERIOD_SECONDS = 10.0
_DUMP_SECONDS = 2.0  # how long a line is held back, so that it can name the dump


def _log_dump(name: str, note: dict[str, object]) -> None:
    if "error" in note:
        _log.error(
            "could not write the dump of arena %r: %s. The guard goes on; for the next run, give "
            "it a dump_dir that is writable and has room",
            name,
            printable(note["error"]),
        )
    elif "path" in note:
        command = f"shmbuf inspect {shlex.quote(printable(note['path']))}"
        _log.warning("to see what led to the first bad value in arena %r: %s", name, command)


class EventLog:
    """Logs up to five events in ten seconds, and then one line that counts the rest."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._next = session.segment.findings[words.EVENT_COUNT]
        self._period = Deadline(_PERIOD_SECONDS)
        self._allowance = _EVENTS_PER_PERIOD
        self._dump_note = session.segment.read_note("dump_note")

    def catch_up(self, *, last: bool = False) -> None:
        segment = self._session.segment
        count = segment.findings[words.EVENT_COUNT]
        if count > self._next and self._allowance:
            await_dump(self._session, _DUMP_SECONDS)
            for event in read_events(segment, self._next, self._allowance):
                _log.warning("bad value in arena %r: %s", segment.address.name, event)
                self._next, self._allowance = event.number + 1, self._allowance - 1
        if count and (note := segment.read_note("dump_note")) != self._dump_note:
            self._dump_note = note
            _log_dump(segment.address.name, note)
        if self._period.expired or last:
            if count > self._next:
                _log.warning(
                    "%d more bad values in arena %r; arena.guard_events() has the latest",
                    count - self._next,
                    segment.address.name,
                )
                self._next = count
            self._period, self._allowance = Deadline(_PERIOD_SECONDS), _EVENTS_PER_PERIOD
