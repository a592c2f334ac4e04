"""Where a `ShmReplayBuffer` keeps its rows on disk, and what it may do to the store that it names.

A store's rows are never deleted. A buffer that is reset or loaded renames the store once it has to
write there. Until then, and always if it is a copy, its rows are in a temporary store.
"""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import Literal

from shmbuf import Arena, NameTaken, ReplaySpec, SchemaError, ShmbufError, allocate
from shmbuf.integrations._sb3.options import Options
from shmbuf.integrations._store_internals import (
    checked_resume,
    look_at_store,
    remove_if_abandoned,
    remove_store,
    set_store_aside,
)

# What a buffer may do with the store that it names. "own" uses the store, and "copy" never does.
# "loading" uses it only if it is empty. "replacing" will rename it, and start a new one.
Claim = Literal["own", "copy", "loading", "replacing"]

# In a temporary store's name. No user would give it to a copy that is to be kept.
_TEMPORARY = ".copy-shmbuf-temporary-"

_log = logging.getLogger("shmbuf")


class Opened:
    """An open arena. If its store is temporary, closing or dropping this deletes that store."""

    def __init__(self, arena: Arena, store: str | None, *, is_temporary: bool = False) -> None:
        self.arena, self._store, self._pid = arena, store, os.getpid()
        self._remove = None
        if store and is_temporary:
            self._remove = weakref.finalize(self, _remove_temporary, arena, store, self._pid)

    def close(self) -> None:
        (self._remove or self.arena.close)()

    def discard(self) -> None:
        """Closes the arena and deletes its store, after a failure to fill it with loaded rows."""
        self.close()
        if self._store and not self._remove and self._pid == os.getpid():
            remove_store(self._store)


def _remove_temporary(arena: Arena, store: str, pid: int) -> None:
    arena.close()
    if pid == os.getpid():
        shutil.rmtree(store, ignore_errors=True)


def _remove_killed_jobs_copies(store: str) -> None:
    parents = {os.path.dirname(store)}
    with contextlib.suppress(FileNotFoundError):  # a read-only container may have none
        parents.add(tempfile.gettempdir())
    for parent in parents:
        for name in glob.glob(f"*{_TEMPORARY}*", root_dir=parent, include_hidden=True):
            if os.path.realpath(path := os.path.join(parent, name)) != store:  # one being rescued
                remove_if_abandoned(path)


class Home:
    """Decides which store a buffer's arena uses, and allocates that arena.

    ``path`` is None for a buffer with no store. ``resume`` applies only to the next `open`.
    """

    def __init__(self, path: str | None, resume: object = None, claim: Claim = "own") -> None:
        self.path, self.resume = path, checked_resume(resume)
        if path is None and resume is not None:
            raise SchemaError("resume= applies to a store, so pass store= too")
        self.claim: Claim = claim if path else "own"
        self._was_used = self._was_warned = False

    def open(self, spec: ReplaySpec, options: Options) -> Opened:
        if self.path:
            _remove_killed_jobs_copies(self.path)
        if self.claim == "own":
            return self._open_here(spec, options)
        assert self.path
        if self.claim != "copy":
            with contextlib.suppress(ShmbufError):  # if the error persists, the first add raises it
                if not ((found := look_at_store(self.path)) and (found.has_data or found.in_use)):
                    return self._open_here(spec, options)
        # None stands for memory, with no store. Compressed rows may need far more memory than their
        # plan says, so for them memory is the last choice.
        places = [os.path.dirname(self.path), None]
        places.insert(1 if options.compress else 2, tempfile.gettempdir())
        refusals = {}
        for parent in places:
            try:
                return self._open_elsewhere(spec, options, parent)
            except (ShmbufError, OSError) as error:
                refusals[parent] = error
        raise refusals[None]

    def _open_here(self, spec: ReplaySpec, options: Options) -> Opened:
        keywords = options.for_allocate()
        keywords.update(store=self.path, resume=self.resume)
        try:
            arena = allocate(None, {"replay": spec}, **keywords)
        except NameTaken as error:
            raise NameTaken(f"{error}.\n\n{self._advice}") from None
        except SchemaError as error:
            if self.resume:
                error.add_note(
                    "To resume, a ShmReplayBuffer needs the same spaces, n_envs, store_once, "
                    "mean_length, frame_stack and compress. To change those options, go through "
                    "save_replay_buffer and load_replay_buffer."
                )
            raise
        self.claim, self.resume, self._was_used = "own", None, True
        return Opened(arena, self.path)

    def _open_elsewhere(self, spec: ReplaySpec, options: Options, parent: str | None) -> Opened:
        assert self.path
        keywords = options.for_allocate()
        if parent is None:  # with no store, min_capacity and max_bytes would drop rows
            spec = dataclasses.replace(spec, min_capacity=None, max_bytes=None)
            keywords |= {"store": None, "max_disk": None, "over_budget": "refuse"}
            return Opened(allocate(None, {"replay": spec}, **keywords), None)
        store = tempfile.mkdtemp(prefix=os.path.basename(self.path) + _TEMPORARY, dir=parent)
        keywords.update(store=store)
        try:
            arena = allocate(None, {"replay": spec}, **keywords)
        except BaseException:
            shutil.rmtree(store, ignore_errors=True)
            raise
        return Opened(arena, store, is_temporary=True)

    @property
    def _advice(self) -> str:
        return (
            "With Stable-Baselines3, give store and resume in replay_buffer_kwargs, as in "
            f"replay_buffer_kwargs={{'store': {self.path!r}, 'resume': 'latest'}}. A model's "
            "load() takes that keyword too. Another buffer in this process holds its store until "
            "you call its reset(), or drop its model."
        )

    def uses(self, path: str | None) -> bool:
        """Whether the buffer's rows go to the store at that path."""
        return self.claim == "own" and self.path == path

    def leave(self) -> None:
        """Notes that the buffer was emptied. If it was using the store, it will set that aside."""
        if self.path and self.claim == "own" and (self._was_used or self.resume):
            self.claim, self.resume = "replacing", None

    def warn_if_copy(self) -> None:
        if self.claim == "copy" and not self._was_warned:
            self._was_warned = True
            _log.warning(
                "this replay buffer is a copy, so its rows and checkpoints do not go to the store "
                "%s, and end with it. To keep them, load it with load_replay_buffer into a model "
                "that has a store",
                self.path,
            )

    @contextlib.contextmanager
    def vacated(self) -> Iterator[str | None]:
        """Renames the store, and yields its new path. If the block raises, it renames it back."""
        assert self.path
        try:
            aside = set_store_aside(self.path)
        except NameTaken as error:
            raise NameTaken(f"{error}.\n\n{self._advice}") from None
        self.claim = "own"
        try:
            yield aside
        except BaseException as error:
            self.claim = "replacing"
            if aside:
                os.rename(aside, self.path)
                error.add_note(
                    f"The earlier rows in {self.path} are always kept. Go on from them with "
                    "resume='latest' in replay_buffer_kwargs, or delete them to make room."
                )
            raise
        if aside:
            _log.warning(
                "the replay buffer was reset or loaded, so the rows that the store %s had are now "
                "in %s. Delete that directory if you do not need them",
                *(self.path, aside),
            )
