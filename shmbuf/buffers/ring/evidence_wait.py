"""Holds a peer back from overwriting bad values, as by masking, until the dump has copied them.

A run has one dump, so only its first bad values are waited for.
"""

from __future__ import annotations

from typing import Any

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.events import dump_lacks_evidence, dump_needs_evidence, read_events
from shmbuf.buffers.ring.slot import Slot
from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.spec.specs import RingSpec
from shmbuf.support.deadline import Deadline, poll

# How long another peer that has claimed a finding gets to log it.
_REPORT_SECONDS = 0.02
# A dump that makes no progress for this long is not waited for. Its maker may be stopped in another
# PID namespace, where nobody can tell.
_STALL_SECONDS = 2.0


class EvidenceWait:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._progress: tuple[int, int] | None = None
        self._stall = Deadline(0)  # spans several calls, since each may have a short timeout

    def until_copied(self, ring: BufferState[RingSpec], slot: Slot, deadline: Deadline) -> bool:
        """Starts the dump, and returns whether the slot may be changed by the deadline."""
        if not poll(self._has_subject, _REPORT_SECONDS):
            slot._report_again()
        return self.until_over(ring, deadline)

    def until_over(self, state: BufferState[Any], deadline: Deadline) -> bool:
        """As `until_copied`, for a peer that has logged the finding itself."""
        state.tell_of_findings()
        return poll(lambda: state.session.closed or self._is_over(), deadline.left)

    def _has_subject(self) -> bool:
        """Whether the dump has an event to show. Its reporter may have been stopped or killed."""
        segment = self._segment
        return not dump_lacks_evidence(segment) or bool(
            read_events(segment, segment.control[words.DUMP_NEXT_EVENT], 1)
        )

    def _is_over(self) -> bool:
        if not dump_needs_evidence(self._segment):
            return True
        control = self._segment.control
        progress = control[words.DUMP_PROGRESS], control[words.DUMP_NEXT_EVENT]
        if progress != self._progress:
            self._progress, self._stall = progress, Deadline(_STALL_SECONDS)
        return self._stall.expired
