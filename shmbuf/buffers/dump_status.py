"""How far the arena's dump has come, for those who make it and those who hold its evidence."""

from __future__ import annotations

from shmbuf.format import words
from shmbuf.memory.segment import Segment


def dump_is_due(segment: Segment) -> bool:
    """Whether there is an event to dump, and no dump yet."""
    return (
        segment.findings[words.EVENT_COUNT] > segment.control[words.DUMP_NEXT_EVENT]
        and not segment.control[words.DUMP_FINISHED]
        and segment.findings[words.GUARD_MODE] != words.GUARD_OFF
    )


def dump_lacks_evidence(segment: Segment) -> bool:
    """Whether there is no dump yet, and no live peer has copied the steps for one."""
    control = segment.control
    return not (control[words.DUMP_FINISHED] or segment.is_alive(control[words.DUMP_WRITER]))


def dump_needs_evidence(segment: Segment) -> bool:
    return dump_is_due(segment) and dump_lacks_evidence(segment)
