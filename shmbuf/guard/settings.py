"""The guard's settings, which live in the arena so that every peer acts on the same ones."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.spec.guard import Guard

_MODE_WORDS = {
    "observe": words.GUARD_OBSERVE,
    "quarantine": words.GUARD_QUARANTINE,
    "halt": words.GUARD_HALT,
}
_MODE_NAMES = {word: name for name, word in _MODE_WORDS.items()}


def write_settings(segment: Segment, guard: Guard | None) -> None:
    if guard is not None:
        segment.write_note("guard_note", asdict(guard))
    segment.findings[words.GUARD_MODE] = _MODE_WORDS[guard.mode] if guard else words.GUARD_OFF
    if guard is None or guard.mode != "halt":
        segment.findings[words.HALTED] = 0


def read_settings(segment: Segment) -> Guard | None:
    """Reads the settings from the arena. None if it has no guard.

    The mode comes from the word that readers act on, since the note may be half written.
    """
    if (word := segment.findings[words.GUARD_MODE]) == words.GUARD_OFF:
        return None
    mode: dict[str, Any] = {"mode": _MODE_NAMES.get(word, "quarantine")}
    try:
        return Guard(**segment.read_note("guard_note") | mode)
    except (TypeError, ValueError):
        return Guard(**mode)
