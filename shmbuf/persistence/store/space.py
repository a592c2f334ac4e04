"""Keeps a store within its room on the disk.

Each flusher may write only as much as it is allowed, and writers wait while it is held up. When no
room can be made, `add` is refused, and the flusher may use what was set aside for the rows that had
already been added. So no row that `add` took is left without room.
"""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from shmbuf.budget.disk import DiskPlan
from shmbuf.peers.pending_log import PendingLog
from shmbuf.persistence.store.flushing import Flushing
from shmbuf.persistence.store.folder import Folder
from shmbuf.support.disk_errors import DISK_NEARLY_FULL, MAX_DISK_REACHED, NO_SPACE
from shmbuf.support.text import format_bytes, printable

_CHECKPOINTS_PLANNED = 4  # see budget/disk.py
_NO_LIMIT = 1 << 62


class Room(NamedTuple):
    """The bytes by which the logs may still grow. A figure is negative if they are too large.

    ``for_new_rows`` leaves alone the room that is set aside for rows that were added but are not
    yet written. ``for_added_rows`` includes that room, and applies once `add` is refused.
    """

    for_new_rows: int
    for_added_rows: int
    cause: int  # the error to report if the room runs out


def room_of(plan: DiskPlan, held: int, checkpoints: int, reserved: int, free: float) -> Room:
    """Works out the room under ``max_disk`` and on the file system, whichever is less.

    ``held`` is all the bytes that the store takes, and ``checkpoints`` is the part of that in the
    checkpoints' own files. ``reserved`` is set aside for rows that are not yet written.
    """
    planned = plan.checkpoint_bytes
    for_checkpoints = max(planned - checkpoints, planned // _CHECKPOINTS_PLANNED)
    by_cap = (plan.max_disk or _NO_LIMIT) - held - for_checkpoints
    by_disk = free - plan.left_free_bytes - for_checkpoints
    if by_cap < by_disk:
        cause = MAX_DISK_REACHED
    else:
        cause = (
            DISK_NEARLY_FULL
            if plan.left_free_bytes and free > plan.left_free_bytes / 2
            else NO_SPACE
        )
    return Room(int(min(by_cap, by_disk)) - reserved, int(min(by_cap, free)), cause)


class Space:
    def __init__(
        self, root: Folder, plan: DiskPlan, logs: Sequence[Flushing], pending_log: PendingLog
    ) -> None:
        self._root, self._plan, self._logs, self._pending_log = root, plan, logs, pending_log
        self._reserved_bytes = sum(log.reserved_bytes for log in logs)
        self._left_free_bytes = plan.left_free_bytes + self._reserved_bytes
        self._appended = dict.fromkeys(logs, 0)
        self._failures_seen = dict.fromkeys(logs, 0)  # the last commit that found no space
        self._dropped_bytes = dict.fromkeys(logs, 0)  # since the last write that succeeded
        self._warned: set[Flushing] = set()

    def _room(self, other_bytes: int) -> Room:
        status = os.statvfs(self._root.descriptor)
        free = status.f_bavail * status.f_frsize if status.f_blocks else math.inf
        held = other_bytes + sum(log.disk_bytes for log in self._logs)
        return room_of(self._plan, held, other_bytes, self._reserved_bytes, free)

    def share_out(self, other_bytes: int, trouble: int) -> None:
        """Makes room if need be, and tells each flusher and its writers what they may do.

        ``other_bytes`` is what the store takes besides its logs. ``trouble`` is an errno with which
        every `add` must be refused, or 0.
        """
        waiting = [log for log in self._logs if log.status.is_held or log.refusal]
        busy = [log for log in self._logs if log.status.appended != self._appended[log]]
        self._appended = {log: log.status.appended for log in self._logs}
        room = self._room(other_bytes)
        if busy or waiting:
            room = self._make_room(room, [*busy, *waiting])
        for log in self._logs:
            status, cause = log.status, trouble or log.status.error
            if log in busy or not (status.error or status.is_held):
                self._dropped_bytes[log] = 0
            if status.found_no_space and not trouble:
                cause = self._after_no_space(log)
            elif not cause and log in waiting and room.for_new_rows <= 0:
                cause = room.cause
            log.refuse(cause)
            share = max(0, room.for_added_rows if cause else room.for_new_rows)
            log.allow(-(-share // len(self._logs)), 0 if cause else self._left_free_bytes)

    def _make_room(self, room: Room, writing: Sequence[Flushing]) -> Room:
        """Drops the oldest rows of buffers with no capacity, to keep room for one more segment.

        A buffer that is not being written drops rows only while it has more than its share. If
        other files have filled the disk so far that dropping all it may would not help, nothing is
        dropped.
        """
        wanted, freed = max(log.segment_bytes for log in writing) - room.for_new_rows, 0
        logs = [log for log in self._logs if log in writing or log.disk_bytes > log.plan.max_bytes]
        if room.for_new_rows + sum(log.droppable_bytes for log in logs) <= 0:
            return room
        while logs and freed < wanted:
            log = max(logs, key=lambda log: log.disk_bytes / max(1, log.plan.max_bytes))
            before = log.disk_bytes
            if not self._drop(log):
                logs.remove(log)
            freed += before - log.disk_bytes
        # Counted and not measured, since a file system may be slow to show what was freed.
        return Room(room.for_new_rows + freed, room.for_added_rows + freed, room.cause)

    def _after_no_space(self, log: Flushing) -> int:
        """Reacts to a write that found no space. Returns the cause to refuse `add` for, or 0.

        A quota, or a disk that filled suddenly, shows only in this way. This drops only as much as
        the write needed, and has it tried again. If it fails again, other files are taking the
        space, and dropping more might lose all the rows for nothing.
        """
        if self._failures_seen[log] == log.status.commits:
            return log.refusal
        self._failures_seen[log], before = log.status.commits, log.disk_bytes
        if self._dropped_bytes[log] >= log.next_round_bytes or not self._drop(log):
            return log.status.error
        self._dropped_bytes[log] += before - log.disk_bytes
        log.flusher.request()
        return 0

    def _drop(self, log: Flushing) -> bool:
        if not log.drop_oldest():
            return False
        if log not in self._warned:
            self._warned.add(log)
            self._pending_log.add(
                f"the store {printable(self._root.path)} is short of room, so {log.log.key!r} "
                "drops its oldest rows, from checkpoints too, to stay at about "
                f"{format_bytes(log.disk_bytes)}. To keep more, free some space or raise max_disk"
            )
        return True
