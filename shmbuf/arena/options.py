"""The options that `allocate` and `restore` share, as given and as checked."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, SupportsIndex, TypedDict

from shmbuf.budget.admission import checked_policy
from shmbuf.budget.backing import checked_backing
from shmbuf.budget.footprint import Usage
from shmbuf.budget.growth import Cushion
from shmbuf.budget.limits.disk import store_path
from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.spec.guard import Guard, choose_guard
from shmbuf.spec.specs import Specs
from shmbuf.support.arguments import flag, one_of, resolve_directory, whole_number
from shmbuf.support.text import logger


class Options(TypedDict, total=False):
    guard: Guard | bool | None
    over_budget: Literal["refuse", "warn"] | None
    processes: int | None
    reserve: int | str | None
    memory_limit: int | str | None
    keep: bool
    if_exists: Literal["fail", "adopt", "replace"]
    directory: str | os.PathLike[str] | None
    backing: Literal["shm", "anonymous", "auto"] | None
    cushion: int | str | None
    on_low_memory: Callable[[Limit], object] | None
    store: str | os.PathLike[str] | None
    resume: SupportsIndex | Literal["latest"] | None
    max_disk: int | str | None


@dataclass(frozen=True, kw_only=True)
class CheckedOptions:
    guard: Guard | None
    guard_was_given: bool
    over_budget: str
    processes: int | None
    reserve: int | str | None
    memory_limit: int | str | None
    keep: bool
    if_exists: str
    directory: str
    backing: str
    cushion: Cushion
    on_low_memory: Callable[[Limit], object] | None
    store: str | None
    resume: int | Literal["latest"] | None
    max_disk: int | str | None

    def remembering(self, guard: Guard | None) -> CheckedOptions:
        """Returns these options with a saved or kept arena's guard, unless ``guard=`` was given."""
        if guard is None or self.guard_was_given:
            return self
        if guard.dump_dir and not _can_write_in(Path(guard.dump_dir)):
            logger().warning(
                "the guard's dump_dir was %r, which cannot be written here, so a dump will go to a "
                "temporary directory. Pass guard=Guard(dump_dir=...) to choose another",
                guard.dump_dir,
            )
            guard = replace(guard, dump_dir=None)
        return replace(self, guard=guard)


def _can_write_in(directory: Path) -> bool:
    """Whether the directory can be written, or else can be made."""
    nearest = next(each for each in (directory, *directory.parents) if os.path.lexists(each))
    return os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK, effective_ids=True)


def checked_resume(resume: object) -> int | Literal["latest"] | None:
    if resume is None:
        return None
    if isinstance(resume, str) and resume == "latest":
        return "latest"
    try:
        # A number that was saved in a state dict can come back as an array of one element.
        return whole_number("resume", getattr(resume, "item", lambda: resume)())
    except (ValueError, RuntimeError):
        raise SchemaError(
            'resume must be "latest", or a number that arena.checkpoint() returned, got '
            f"{resume!r:.200}"
        ) from None


def check_options(options: Options, specs: Specs) -> CheckedOptions:
    """Fills in the defaults. Raises `SchemaError` for a bad value, even if it is not needed."""
    reserve, on_low_memory = options.get("reserve"), options.get("on_low_memory")
    guard = choose_guard(options.get("guard"), specs)
    usage = Usage.checked(options.get("processes"), 0 if reserve is None else reserve, False)
    if not (on_low_memory is None or callable(on_low_memory)):
        raise SchemaError(
            f"on_low_memory must be a function of a Limit, got {on_low_memory!r:.200}"
        )
    store = options.get("store")
    for name in ("resume", "max_disk"):
        if store is None and options.get(name) is not None:
            raise SchemaError(f"{name}= applies to a store, so pass store= too")
    return CheckedOptions(
        guard=guard,
        guard_was_given=options.get("guard") is not None,
        over_budget=checked_policy(options.get("over_budget")),
        processes=usage.processes,
        reserve=reserve,
        memory_limit=options.get("memory_limit"),
        keep=flag("keep", options.get("keep", False)),
        if_exists=one_of(
            "if_exists", options.get("if_exists", "fail"), ("fail", "adopt", "replace")
        ),
        directory=resolve_directory(options.get("directory")),
        backing=checked_backing(options.get("backing"), options.get("directory")),
        cushion=Cushion.parse(options.get("cushion")),
        on_low_memory=on_low_memory,
        store=None if store is None else store_path(store),
        resume=checked_resume(options.get("resume")),
        max_disk=options.get("max_disk"),
    )
