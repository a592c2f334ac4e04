"""What the owner does for its store: flushing rows, cleaning up, and committing checkpoints."""

from __future__ import annotations

import dataclasses
import errno
import time
from collections.abc import Collection, Iterable, Mapping
from typing import Any, BinaryIO, Self

from shmbuf import _native
from shmbuf.budget.disk import DiskPlan
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import Closed, CorruptSegment, ShmbufError, Timeout
from shmbuf.format import words
from shmbuf.format.store import CHECKPOINT_FILE, HEAD, MANIFEST, Checkpoint, StoredFile
from shmbuf.peers.arena_ref import ClosingNeedsThread
from shmbuf.peers.job_limits import room_for_dirty_cache
from shmbuf.peers.pending_log import PendingLog
from shmbuf.peers.session import Session
from shmbuf.persistence.store.checkpoint_file import CheckpointFile
from shmbuf.persistence.store.directory import Point, StoreDirectory
from shmbuf.persistence.store.flushing import Flushing, Status
from shmbuf.persistence.store.folder import damaged, pieces
from shmbuf.persistence.store.space import Space
from shmbuf.spec.guard import Guard
from shmbuf.spec.specs import Specs
from shmbuf.support.deadline import Deadline
from shmbuf.support.disk_errors import disk_error, explaining
from shmbuf.support.locks import Mutex
from shmbuf.support.text import printable

_LOOK_SECONDS = 0.5  # between looks at the disk, while the flushers have no news


class Keeper:
    """Flushes an arena's replay buffers to an owned store, from now until `close`.

    The arena must have the rows of the store's latest state: it is new and the store is empty, or
    `load` has filled it, or it is the kept arena that wrote them. One thread at a time may call
    `new_file`, `commit` and `abandon`. Closing the directory is left to the caller.
    """

    def __init__(self, directory: StoreDirectory, session: Session, plan: DiskPlan) -> None:
        self._directory, self._segment = directory, session.segment
        self._pending_log = PendingLog.of(session)
        self._mutex = Mutex()  # for the logs, the pins and the manifest
        self._logs: list[Flushing] = []
        # By the name of a checkpoint's head: its buffer, and its segments.
        self._pins: dict[str, tuple[str, Collection[int]]] = {}
        self._drafts: dict[str, CheckpointFile] = {}
        self._closed, self._other_bytes = False, 0
        self._thread = ClosingNeedsThread(target=self._run, name="shmbuf-store", daemon=True)
        try:
            with explaining(directory.path):
                self._start(session, plan)
        except BaseException:
            self.close()
            raise

    @classmethod
    def resume(
        cls,
        directory: StoreDirectory,
        session: Session,
        plan: DiskPlan,
        point: Point,
        specs: Specs,
        guard: Guard | None,
    ) -> Self:
        """Discards what the store has after the arena's ``point``, and starts a keeper."""
        directory.go_back(point, specs, guard)
        return cls(directory, session, plan)

    @classmethod
    def adopt(
        cls, directory: StoreDirectory, session: Session, plan: DiskPlan, guard: Guard | None
    ) -> Self:
        """Starts a keeper for a kept arena, which must have the store's id and epoch."""
        directory.write_manifest(dataclasses.replace(directory.current, guard=guard))
        return cls(directory, session, plan)

    def _start(self, session: Session, plan: DiskPlan) -> None:
        directory = self._directory
        found = []
        for key, cut in directory.point(None).cuts.items():
            log, state = directory.log(key), ReplayState.of(session, key)
            lanes = state.storage.lanes()
            end, reached = log.end_of_written(cut.head, [lane.written for lane in lanes])
            for lane, on_disk in zip(lanes, reached, strict=True):
                if on_disk > lane.end or max(on_disk, lane.oldest) < lane.written:
                    raise CorruptSegment(
                        f"the store {printable(directory.path)} does not have the rows that "
                        f"{key!r} wrote to it, so it may be an older copy. Remove the kept arena "
                        "with `shmbuf rm`, and resume from the store alone"
                    )
            found.append((log, state, cut.head, end, reached))
        for log, state, head, end, reached in found:
            log.cut_off(end)
            # The last owner may have died when it had moved only some lanes' `written`.
            lane_words = state.segment.words(state.layout.regions["lanes"])
            for number, position in enumerate(reached):
                written = number * words.LANE_BYTES // 8 + words.LANE_WRITTEN
                lane_words[written] = max(position, lane_words[written])
            self._logs.append(Flushing(log, state, plan.buffers[log.key], head, end))
            state.control[words.DISK_DURABLE_ROWS] = sum(lane.end for lane in head.lanes)
            state.control[words.DISK_DURABLE_NS] = time.monotonic_ns()
            state.control[words.DISK_ERROR] = 0
        self._space = Space(directory.root, plan, self._logs, self._pending_log)
        self._settle()
        matches = filter(None, map(CHECKPOINT_FILE.fullmatch, directory.checkpoints.names()))
        self._serial = max((int(match[1]) for match in matches), default=0)
        self._look()
        for each in self._logs:
            each.flusher.start()
        self._thread.start()

    def close(self, forked: bool = False) -> None:
        """Stops flushing. Rows that were added since the last `commit` may not be on disk."""
        if forked:
            for draft in self._drafts.values():
                draft.abandon()
            return
        self._closed = True
        with self._mutex:
            for log in self._logs:
                log.flusher.stop()
        if self._thread.is_alive():
            self._thread.join()
        self._logs.clear()

    def _run(self) -> None:
        seen, next_look = 0, Deadline(0)
        while not self._closed:
            news = _native.wait_for_flushers(seen, next_look.left)
            if news != seen or next_look.expired:
                seen, next_look = news, Deadline(_LOOK_SECONDS)
                try:
                    self._look()
                except Closed:
                    return
                except Exception as error:
                    self._pending_log.add(
                        "could not look after the store, and will try again", error
                    )

    def _look(self) -> None:
        """Deletes old segments, and tells each flusher how much it may write."""
        with self._mutex:
            if self._closed:
                raise Closed("the store has been closed")
            refusals = [log.refusal for log in self._logs]
            try:
                for log in self._logs:
                    log.catch_up()
                    pins = (pinned for key, pinned in self._pins.values() if key == log.log.key)
                    log.clean_up(set().union(*pins))
                in_place = self._directory.root.is_in_place()
                self._space.share_out(self._other_bytes, 0 if in_place else errno.ENOENT)
            except (OSError, CorruptSegment) as error:
                for log in self._logs:
                    log.refuse(getattr(error, "errno", None) or errno.EBADMSG)
            total = self._other_bytes + sum(log.disk_bytes for log in self._logs)
            self._segment.control[words.STORE_BYTES] = total
            for log, before in zip(self._logs, refusals, strict=True):
                if log.refusal and not before:
                    problem = disk_error(log.refusal, self._directory.path).strerror
                    self._pending_log.add(
                        f"{log.log.key!r} takes no more rows for now, since {problem}"
                    )

    def _settle(self) -> None:
        """Removes the files that no checkpoint needs, and finds the segments that they pin."""
        directory = self._directory
        with self._mutex:
            manifests = (directory.current, *directory.unsettled)
            checkpoints = [each for manifest in manifests for each in manifest.checkpoints]
            self._pins = {
                head.name: self._pins.get(head.name) or (key, self._pinned_by(key, head))
                for each in checkpoints
                for key, head in each.heads.items()
            }
            sizes = {file.name: file.size for each in checkpoints for file in each.all_files}
            self._other_bytes = sum(sizes.values()) + 2 * (directory.root.size(MANIFEST) or 0)
            directory.remove_unnamed_files()

    def _pinned_by(self, key: str, head: StoredFile) -> Collection[int]:
        log, folder = self._directory.log(key), self._directory.checkpoints
        try:
            with folder.read(head.name) as file:
                return log.decode_head(file, folder.path_of(head.name)).segments
        except (OSError, CorruptSegment):  # the user may yet put back a copy of it
            return set(log.segments())

    def flush(self, deadline: Deadline) -> None:
        """Waits until all the rows that have been added so far are durable."""
        requests = {log: log.flusher.request() for log in self._logs}
        refused_at: dict[Flushing, int] = {}
        seen = 0
        while requests:
            for log, request in list(requests.items()):
                if (status := Status(*log.flusher.status())).served >= request:
                    del requests[log]
                elif status.tried >= request:
                    with self._mutex:
                        self._look()
                        # Once adds are refused, the flusher may use the reserve. So keep trying as
                        # long as rows get written.
                        if log.refusal and (status.error or refused_at.get(log) == status.appended):
                            raise disk_error(log.refusal, self._directory.path)
                        if log.refusal:
                            refused_at[log] = status.appended
                    requests[log] = log.flusher.request()
            if requests and deadline.expired:
                key = next(iter(requests)).log.key
                raise Timeout(
                    f"waited {deadline.timeout:g} s for the rows of {key!r} to reach the store "
                    f"{printable(self._directory.path)}: its disk is slow. They are still being "
                    "written"
                )
            seen = _native.wait_for_flushers(seen, deadline.left if requests else 0)

    def new_file(self, kind: str = "state") -> tuple[str, BinaryIO]:
        """Makes a file for the next checkpoint, and returns its name too."""
        self._serial += 1
        name = f"{self._serial}.{kind}"
        with explaining(self._directory.path):
            most_dirty_bytes = room_for_dirty_cache(self._segment)
            self._drafts[name] = CheckpointFile(self._directory.checkpoints, name, most_dirty_bytes)
        return name, self._drafts[name]

    def commit(
        self,
        number: int | None,
        files: Iterable[str],
        state: Mapping[str, Any],
        keep: Collection[int],
        deadline: Deadline,
    ) -> None:
        """Makes a durable checkpoint of the rows added so far, and of the given files.

        Args:
            number: The checkpoint's, or None for the one that `close` makes.
            files: The names from `new_file` and of earlier checkpoints' files that it needs.
            state: Notes of the caller's, for the manifest.
            keep: The numbers of the earlier checkpoints that stay.
            deadline: For the rows to reach the disk.

        Raises:
            Timeout, DiskError: No checkpoint was made, and the new files are gone.
        """
        directory = self._directory
        try:
            with explaining(directory.path):
                old = directory.current
                known = {file.name: file for each in old.checkpoints for file in each.files}
                stored = tuple(known.get(name) or self._drafts[name].finish() for name in files)
                self.flush(deadline)
                heads = {log.log.key: self._cut(log, number is not None) for log in self._logs}
                directory.checkpoints.sync()
                self._check_files(stored)
                kept = (each for each in old.checkpoints if each.number in keep)
                cuts = {key: head for key, head in heads.items() if head}
                new = Checkpoint(number, time.time(), cuts, stored, state)
                directory.write_manifest(
                    dataclasses.replace(
                        old,
                        whole=True,
                        next_number=max(old.next_number, (number or 0) + 1),
                        checkpoints=(*kept, new),
                    )
                )
        finally:
            self.abandon()

    def _cut(self, log: Flushing, is_numbered: bool) -> StoredFile | None:
        """Copies the log's durable head, whose segments are pinned from then on."""
        name, copy = self.new_file("head") if is_numbered else ("", None)
        with self._mutex:
            file = log.open_head()
            assert file
            head = log.log.decode_head(file, log.log.folder.path_of(HEAD))
            self._pins[name] = log.log.key, head.segments
            missing = log.missing_segment(head)
        with file:
            if missing:
                raise damaged(log.log.folder.path_of(missing), "it is missing")
            if not copy:
                return None
            for piece in pieces(file):
                copy.write(piece)
        return self._drafts[name].finish()

    def _check_files(self, files: Iterable[StoredFile]) -> None:
        """Raises if somebody has deleted a file that the new checkpoint needs."""
        if not self._directory.root.is_in_place():
            raise disk_error(errno.ENOENT, self._directory.path)
        for file in files:
            if self._directory.checkpoints.size(file.name) != file.size:
                raise damaged(
                    self._directory.checkpoints.path_of(file.name), "it is missing or truncated"
                )

    def abandon(self) -> None:
        """Removes the files from `new_file` that no checkpoint has taken."""
        while self._drafts:
            self._drafts.popitem()[1].abandon()
        try:
            self._settle()
            self._look()
        except (OSError, ShmbufError):  # what stays is removed after the next checkpoint
            pass
