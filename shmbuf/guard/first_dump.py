"""One dump for each run, written by whichever peer comes to the first finding first."""

from __future__ import annotations

import contextlib
import threading

from shmbuf import _native
from shmbuf.buffers.findings import dump_subject, read_events
from shmbuf.errors import Closed
from shmbuf.guard.dump_file import Evidence, write_dump
from shmbuf.guard.evidence import gather_evidence
from shmbuf.guard.settings import Guard, read_settings
from shmbuf.segment.deadline import poll
from shmbuf.segment.mapped import DUMP_FINISHED, DUMP_HOLDER, DUMP_NEXT_EVENT, Segment
from shmbuf.segment.member import Member

_PATIENCE_SECONDS = 2.0


class _Turn:
    """Keeps a member's own threads apart, as its ticket in DUMP_HOLDER cannot."""

    def __init__(self) -> None:
        self.mutex = threading.Lock()

    def close(self, forked: bool) -> None:
        pass


def _is_due(segment: Segment) -> bool:
    return (
        segment.findings[_native.EVENT_COUNT] > segment.control[DUMP_NEXT_EVENT]
        and not segment.control[DUMP_FINISHED]
    )


def dump_if_due(member: Member) -> None:
    """Never raises, nor waits for another peer: a run must not end for want of its dump."""
    segment = member.segment
    if not _is_due(segment) or not member.ticket or not (guard := read_settings(segment)):
        return
    try:
        _dump(member, guard)
    except Closed:
        pass
    except Exception as error:
        _note_failure(segment, error)


def _note_failure(segment: Segment, error: Exception) -> None:
    if not segment.control[DUMP_FINISHED]:
        segment.write_note("dump_note", {"error": f"{str(error) or repr(error):.1000}"})
        segment.control[DUMP_FINISHED] = 1


def _is_being_written(member: Member) -> bool:
    holder = member.segment.control[DUMP_HOLDER]
    if holder != member.ticket and member.segment.is_alive(holder):
        return True
    return member.part(_Turn, _Turn).mutex.locked()


def _dump(member: Member, guard: Guard) -> None:
    segment, control = member.segment, member.segment.control
    holder, mutex = control[DUMP_HOLDER], member.part(_Turn, _Turn).mutex
    if _is_being_written(member):
        return
    # The evidence is copied before the turn is taken, so that a reader who finds the turn taken
    # can free its slot at once.
    if not (found := _first_evidence(member, guard)) or _is_being_written(member):
        return
    with mutex:
        try:
            if control.replace(DUMP_HOLDER, holder, member.ticket) and not control[DUMP_FINISHED]:
                _write(segment, guard, *found)
        finally:
            control.replace(DUMP_HOLDER, member.ticket, 0)


def _write(segment: Segment, guard: Guard, subject: list[object], evidence: Evidence) -> None:
    try:
        path = write_dump(
            evidence, directory=guard.dump_dir, history=guard.history, model_file=guard.model_file
        )
        segment.write_note("dump_note", {"path": str(path), "subject": subject})
        segment.control[DUMP_FINISHED] = 1
    except Exception as error:  # noted before the turn is free, or the next peer would try too
        _note_failure(segment, error)


def _first_evidence(member: Member, guard: Guard) -> tuple[list[object], Evidence] | None:
    control, gone = member.segment.control, []
    for event in read_events(member.segment, control[DUMP_NEXT_EVENT]):
        if (subject := dump_subject(event)) not in gone:
            if evidence := gather_evidence(member, event, guard):
                return subject, evidence
            gone.append(subject)
        control[DUMP_NEXT_EVENT] = event.number + 1
    return None


def await_dump(member: Member) -> None:
    """Gives a peer that is writing the dump a moment, so that events can name its path."""

    def settled() -> bool:
        dump_if_due(member)  # each time, since the peer that was writing may have died
        return bool(member.segment.control[DUMP_FINISHED]) or not _is_being_written(member)

    with contextlib.suppress(Closed):
        poll(settled, _PATIENCE_SECONDS)


def start_afresh(segment: Segment) -> None:
    """For a new owner: the last run's halt and dump are not this run's."""
    segment.findings[_native.HALTED] = 0
    segment.control[DUMP_NEXT_EVENT] = segment.findings[_native.EVENT_COUNT]
    if "error" in segment.read_note("dump_note"):
        segment.write_note("dump_note", {})
    segment.control[DUMP_FINISHED] = 0
