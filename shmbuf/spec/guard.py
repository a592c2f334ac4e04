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
# In characters of JSON. The arena's note of the settings must hold two such paths.
_LONGEST_PATH = 8000


@dataclass(frozen=True, kw_only=True)
class Guard:
    """What to do about NaN, Inf and values beyond a field's ``bound``. Pass it to `allocate`.

    The guard is a process that scans an arena's data for such bad values. Each one that it finds is
    logged, and is listed by `Arena.guard_events`. For the first, it also writes a dump: a file with
    the steps that led up to the value, for ``shmbuf inspect``. Snapshots, stores and kept arenas
    remember their guard.

    Args:
        mode: ``"observe"`` only reports bad values. ``"quarantine"`` also keeps the rows and
            rollouts that have them from readers. ``"halt"`` makes readers raise `BadValue` from the
            first bad value on.
        dump_dir: The directory for the dump. The default is a new private temporary directory, so
            in a container name a volume.
        history: The most steps in the dump.
        max_envs_to_dump: The most envs in the dump.
        model_file: A file to copy beside the dump, such as the simulator's model of the robot.

    Raises:
        SchemaError: An argument has the wrong type or is out of range.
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
