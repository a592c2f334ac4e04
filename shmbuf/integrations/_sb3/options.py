"""The keywords of `ShmReplayBuffer` that say how its rows are stored."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from shmbuf import BatchSpec, Episodes, Field, Guard, Limit, SchemaError
from shmbuf.adapter import parse_size, whole_number
from shmbuf.integrations._common import warn_caller
from shmbuf.integrations._store_internals import store_path


@dataclasses.dataclass(kw_only=True)
class Options:
    """`ShmReplayBuffer` describes each of them."""

    store_once: bool = False
    frame_stack: int = 1
    channels_order: str | Mapping[str, str | None] | None = None
    mean_length: int = Episodes().mean_length
    compress: bool = False
    min_capacity: int | None = None
    max_bytes: int | str | None = None
    threads: int = 1
    guard: Guard | bool | None = None
    over_budget: Literal["refuse", "warn"] | None = None
    reserve: int | str | None = None
    memory_limit: int | str | None = None
    directory: str | os.PathLike[str] | None = None
    backing: Literal["shm", "anonymous", "auto"] | None = None
    cushion: int | str | None = None
    on_low_memory: Callable[[Limit], object] | None = None
    store: str | None = None
    max_disk: int | str | None = None

    def __post_init__(self) -> None:
        episodes = Episodes(store_once=self.store_once, mean_length=self.mean_length)
        self.frame_stack = whole_number("frame_stack", self.frame_stack)
        self.store_once = episodes.store_once or self.frame_stack > 1
        self.mean_length = episodes.mean_length
        self.compress = Field(compress=self.compress).compress
        self.threads = BatchSpec("replay", 1, threads=self.threads).threads
        self.store = None if self.store is None else store_path(self.store)
        if self.max_disk is not None:
            parse_size(self.max_disk, "max_disk")
            if self.store is None:
                raise SchemaError("max_disk= applies to a store, so pass store= too")

    def for_plan(self) -> dict[str, Any]:
        names = ("guard", "reserve", "memory_limit", "directory", "backing", "store", "max_disk")
        return {"processes": 1, **{name: getattr(self, name) for name in names}}

    def for_allocate(self) -> dict[str, Any]:
        names = ("over_budget", "cushion", "on_low_memory")
        return self.for_plan() | {name: getattr(self, name) for name in names}

    def overridden_by(self, keywords: Mapping[str, Any]) -> Options:
        """Returns these saved options, with the keywords of the model that loads them."""
        changes = {name: value for name, value in keywords.items() if name in vars(self)}
        if changes.get("guard") is None:  # as for `restore`, only False turns a saved guard off
            changes.pop("guard", None)
        if self.store and changes.get("store", self.store) is None:
            # With the store these limited only its cache. Without it they would drop rows.
            changes = dict.fromkeys(("min_capacity", "max_bytes", "max_disk")) | changes
        if self.frame_stack > 1:  # the file has single frames
            changes |= {"frame_stack": self.frame_stack, "channels_order": self.channels_order}
        return dataclasses.replace(self, **changes)

    def without_lost_paths(self) -> Options:
        """Returns these saved options, without any directories that this machine does not have."""
        directory, guard = self.directory, self.guard
        if directory and not _is_writable(Path(directory).expanduser()):
            _warn_of_lost("directory", directory, "the buffer goes to the default place")
            directory = None
        if isinstance(guard, Guard) and guard.dump_dir and not _can_be_made(Path(guard.dump_dir)):
            _warn_of_lost("dump_dir", guard.dump_dir, "a dump will go to a temporary directory")
            guard = dataclasses.replace(guard, dump_dir=None)
        return dataclasses.replace(self, directory=directory, guard=guard)


def _is_writable(directory: Path) -> bool:
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)


def _can_be_made(directory: Path) -> bool:
    return _is_writable(next(filter(os.path.lexists, (directory, *directory.parents))))


def _warn_of_lost(name: str, path: str | os.PathLike[str], outcome: str) -> None:
    warn_caller(
        f"the saved {name}={os.fspath(path)!r} is not here or cannot be written, so {outcome}. To "
        "choose another, load the model with new replay_buffer_kwargs"
    )
