"""The guard's settings, and the rule for which guard an arena gets."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Literal

from shmbuf.errors import SchemaError
from shmbuf.spec.fields import leaves
from shmbuf.spec.specs import RingSpec, Spec, Specs, declared_fields
from shmbuf.support.arguments import one_of, settle, whole_number

MODES = ("observe", "quarantine", "halt")
_LONGEST_PATH = 8000  # as JSON. Two of them fit in the arena's note of the settings.


@dataclass(frozen=True, kw_only=True)
class Guard:
    """What to do about NaN, Inf and out-of-bound values.

    ``"observe"`` reports them. ``"quarantine"`` also keeps their rows and slots from readers.
    Under ``"halt"`` the first makes readers raise `BadValue`. The first is also dumped, with the
    last ``history`` steps of up to ``max_envs_to_dump`` envs and a copy of ``model_file``, to
    ``dump_dir`` or else to a new private temporary directory.

    Snapshots and kept arenas remember their guard.
    """

    __module__ = "shmbuf"

    mode: Literal["observe", "quarantine", "halt"] = "quarantine"
    dump_dir: str | os.PathLike[str] | None = None
    history: int = 100
    max_envs_to_dump: int = 5
    model_file: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        settle(
            self,
            mode=one_of("mode", self.mode, MODES),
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
    absolute = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    if len(json.dumps(absolute)) > _LONGEST_PATH:
        raise SchemaError(f"{name} is too long; use a shorter path")
    return absolute


def choose_guard(given: object, specs: Specs) -> Guard | None:
    """Returns the guard that the argument ``guard=`` stands for. `None` leaves it to the specs."""
    if given is None:
        given = any(map(_needs_guard, specs.values()))
    if isinstance(given, bool):
        return Guard() if given else None
    if not isinstance(given, Guard):
        raise SchemaError(
            f"guard must be shmbuf.Guard(...), True, False or None, got {given!r:.200}"
        )
    return given


def _needs_guard(spec: Spec) -> bool:
    """Whether the spec asks for something that only the guard does."""
    if isinstance(spec, RingSpec) and spec.on_bad == "mask":
        return True
    return any(
        field.check and field.bound is not None for _, field in leaves(declared_fields(spec))
    )
