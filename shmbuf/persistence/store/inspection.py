"""Lists what a store has, and verifies every byte that a resume could use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shmbuf.format.extents import sound_bytes
from shmbuf.format.store import Checkpoint, Head, Manifest, Place, StoredFile
from shmbuf.persistence.store import lock
from shmbuf.persistence.store.directory import StoreDirectory, peek
from shmbuf.persistence.store.folder import DamagedFile, damaged
from shmbuf.persistence.store.log import Cut, Log
from shmbuf.support.disk_errors import explaining
from shmbuf.support.progress import progress

Problems = dict[str, str]  # by the file's path


class State(NamedTuple):
    """What one value of ``resume`` would give."""

    number: int | None  # None for "latest"
    checkpoint: Checkpoint | None
    cuts: dict[str, Cut]  # without those whose heads are damaged
    problems: Problems


class Inspection(NamedTuple):
    path: str
    manifest: Manifest
    owner: str | None
    states: list[State]  # the latest first
    log_bytes: dict[str, int]
    verified_bytes: int

    @property
    def problems(self) -> Problems:
        return {path: text for state in self.states for path, text in state.problems.items()}


def inspect_store(path: str) -> Inspection:
    """Verifies a store. It takes no lock, so it also works on a store that is in use."""
    with StoreDirectory.read(path, beside_owner=True) as directory, explaining(path, "read"):
        manifest, owner = directory.current, lock.owner_of(directory.root)
        if not manifest.whole:
            return Inspection(path, manifest, owner, [], {}, 0)
        sizes = {key: _log_bytes(directory, key) for key in manifest.replays}
        with progress("verifying", sum(sizes.values())) as show:
            verifier = _Verifier(directory, show)
            states = list(verifier.states())
        if any(state.problems for state in states) and (owner or peek(path) != manifest):
            states = _without_deleted(directory, states)
        return Inspection(path, manifest, owner, states, sizes, verifier.verified_bytes)


def _log_bytes(directory: StoreDirectory, key: str) -> int:
    try:
        log = directory.log(key)
    except DamagedFile:
        return 0
    return sum(map(log.segment_bytes, log.segments()))


def _without_deleted(directory: StoreDirectory, states: list[State]) -> list[State]:
    """Leaves out the problems of files that a running owner no longer needs, and has deleted."""
    directory.manifest = manifest = peek(directory.path) or directory.current
    needed = {
        directory.checkpoints.path_of(file.name)
        for each in manifest.checkpoints
        for file in each.all_files
    }
    for number in (None, *manifest.numbers):
        for key in manifest.replays:
            try:
                log, segments = directory.log(key), directory.cut(key, number).head.segments
            except DamagedFile as error:
                needed.add(error.path)
            else:
                names = (f"{segment}.{x}" for segment in segments for x in ("rows", "index"))
                needed.update(map(log.folder.path_of, names))
    return [
        state._replace(problems={x: text for x, text in state.problems.items() if x in needed})
        for state in states
        if state.number in (None, *manifest.numbers)
    ]


class _Verifier:
    def __init__(self, directory: StoreDirectory, show: Callable[[int], None]) -> None:
        self._directory, self._show = directory, show
        self._verdicts: dict[object, Problems] = {}
        self.verified_bytes = 0

    def states(self) -> Iterator[State]:
        manifest = self._directory.current
        yield self._state(None, manifest.latest)
        for checkpoint in reversed(manifest.checkpoints):
            if checkpoint.number is not None:
                yield self._state(checkpoint.number, checkpoint)

    def _state(self, number: int | None, checkpoint: Checkpoint | None) -> State:
        state = State(number, checkpoint, {}, {})
        for file in checkpoint.files if checkpoint else ():
            state.problems.update(self._once(file, self._verify_file, file))
        for key in self._directory.current.replays:
            try:
                cut = state.cuts[key] = self._directory.cut(key, number)
                state.problems.update(self._verify_log(self._directory.log(key), cut.head))
            except DamagedFile as error:
                state.problems[error.path] = error.problem
        return state

    def _once(self, what: object, verify: Callable[..., None], *arguments: object) -> Problems:
        """Calls ``verify`` only once for each file, since the states share most of their files."""
        if what not in self._verdicts:
            self._verdicts[what] = {}
            try:
                verify(*arguments)
            except DamagedFile as error:
                self._verdicts[what] = {error.path: error.problem}
        return self._verdicts[what]

    def _verify_file(self, file: StoredFile) -> None:
        self._directory.open_file(file).close()
        self.verified_bytes += file.size

    def _verify_log(self, log: Log, head: Head) -> Problems:
        problems = {}
        for number in head.segments:
            what = log.key, head.place if number == head.place.segment else number
            problems.update(self._once(what, self._verify_segment, log, number, head.place))
        if not problems:
            for _ in log.held(head):  # which raises for a gap
                pass
        return problems

    def _verify_segment(self, log: Log, number: int, end: Place) -> None:
        segment, name = log.segment(number, end), f"{number}.rows"
        extents = (each.tolist() for each in (segment.extents.lane, *segment.extents[3:5]))
        with log.folder.read(name) as file:
            for lane, offset, size in zip(*extents, strict=True):
                try:
                    data = os.pread(file.fileno(), size, offset)
                except OSError as error:
                    problem = f"it cannot be read at byte {offset:,}: {error.strerror}"
                    raise damaged(log.folder.path_of(name), problem) from None
                if (sound := sound_bytes(data, log.salt, lane, number, offset)) != size:
                    problem = f"the rows at byte {offset + sound:,} are damaged"
                    raise damaged(log.folder.path_of(name), problem)
                self.verified_bytes += size
                self._show(self.verified_bytes)
        self.verified_bytes += len(segment.entries)
