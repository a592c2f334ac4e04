"""The guard's settings, which live in the arena so that every peer acts on the same ones."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from typing import Any, Literal

from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.support.arguments import one_of, settle, whole_number

MODES = {
    "observe": words.GUARD_OBSERVE,
    "quarantine": words.GUARD_QUARANTINE,
    "halt": words.GUARD_HALT,
}
_MODE_NAMES = {word: name for name, word in MODES.items()}


@dataclass(frozen=True, kw_only=True)
class Guard:
    """What to do about NaN, Inf and out-of-bound values.

    ``"observe"`` reports them. ``"quarantine"`` also keeps their rows and slots from readers.
    Under ``"halt"`` the first makes readers raise `BadValue`. The first is also dumped, with the
    last ``history`` steps of up to ``max_envs_to_dump`` envs and a copy of ``model_file``, to
    ``dump_dir`` or else to a new private temporary directory.
    """

    mode: Literal["observe", "quarantine", "halt"] = "quarantine"
    dump_dir: str | os.PathLike[str] | None = None
    history: int = 100
    max_envs_to_dump: int = 5
    model_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        settle(
            self,
            mode=one_of("mode", self.mode, list(MODES)),
            dump_dir=_absolute("dump_dir", self.dump_dir),
            history=whole_number("history", self.history),
            max_envs_to_dump=whole_number("max_envs_to_dump", self.max_envs_to_dump),
            model_file=_absolute("model_file", self.model_file),
        )


def _absolute(name: str, path: object) -> str | None:
    """Makes a path absolute, since the process that dumps may have another working directory."""
    if path is None:
        return None
    if not isinstance(path, str | os.PathLike):
        raise SchemaError(f"{name} must be a path, got {path!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(path)))


def write_settings(segment: Segment, guard: Guard | None) -> None:
    if guard is not None:
        segment.write_note("guard_note", asdict(guard))
    segment.findings[words.GUARD_MODE] = MODES[guard.mode] if guard else words.GUARD_OFF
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
