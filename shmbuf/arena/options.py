"""The options that `allocate` and `restore` share, as given and as checked."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypedDict

from shmbuf.budget.backing import checked_backing
from shmbuf.budget.growth import Cushion
from shmbuf.budget.limits.limit import Limit
from shmbuf.errors import SchemaError
from shmbuf.guard.settings import Guard
from shmbuf.support.arguments import flag, one_of
from shmbuf.support.directory import resolve_directory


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
    cushion: int | str
    on_low_memory: Callable[[Limit], object] | None


@dataclass(frozen=True, kw_only=True)
class CheckedOptions:
    guard: Guard | None
    over_budget: str | None
    processes: int | None
    reserve: int | str | None
    memory_limit: int | str | None
    keep: bool
    if_exists: str
    directory: str
    backing: str
    cushion: Cushion
    on_low_memory: Callable[[Limit], object] | None


def check_options(options: Options) -> CheckedOptions:
    """Fills in the defaults. Raises `SchemaError` for a bad value."""
    guard, on_low_memory = options.get("guard"), options.get("on_low_memory")
    if isinstance(guard, bool):
        guard = Guard() if guard else None
    if not isinstance(guard, Guard | None):
        raise SchemaError(f"guard must be shmbuf.Guard(...) or None, got {guard!r}")
    if not (on_low_memory is None or callable(on_low_memory)):
        raise SchemaError(
            f"on_low_memory must be a function of a Limit, got {on_low_memory!r:.200}"
        )
    return CheckedOptions(
        guard=guard,
        over_budget=options.get("over_budget"),
        processes=options.get("processes"),
        reserve=options.get("reserve"),
        memory_limit=options.get("memory_limit"),
        keep=flag("keep", options.get("keep", False)),
        if_exists=one_of(
            "if_exists", options.get("if_exists", "fail"), ("fail", "adopt", "replace")
        ),
        directory=resolve_directory(options.get("directory")),
        backing=checked_backing(options.get("backing")),
        cushion=Cushion.parse(options.get("cushion", "10%")),
        on_low_memory=on_low_memory,
    )
