"""The table of peers, with their pids, figures and buffers. Only the locks tell who is alive."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import numpy as np

from shmbuf import _native
from shmbuf.errors import ShmbufError
from shmbuf.format import words
from shmbuf.format.regions import Region
from shmbuf.memory.segment import Segment
from shmbuf.spec.specs import MAX_PEERS

ENTRY_WORDS = words.PEER_BYTES // 8
ONLOOKER = 1 << 63  # in PEER_HANDLES: the peer has looked at statistics, as a monitor does


def buffer_bit(index: int) -> int:
    """A buffer's bit in PEER_HANDLES and PEER_ROLES. They are hints, so buffers may share one."""
    return 1 << index % 63


def pid_namespace() -> int:
    """Identifies this PID namespace. Pids can be compared only within one."""
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0


def entries(segment: Segment, *, used: bool = True) -> Iterator[_native.Words]:
    table = segment.layout.regions["peers"]
    tickets = segment.array(table, np.uint64)[words.PEER_TICKET :: ENTRY_WORDS]
    for index in np.flatnonzero((tickets != 0) == used):
        yield segment.words(Region(table.offset + int(index) * words.PEER_BYTES, words.PEER_BYTES))


def by_ticket(segment: Segment) -> dict[int, _native.Words]:
    return {entry[words.PEER_TICKET]: entry for entry in entries(segment)}


def pids_seen(segment: Segment) -> set[int]:
    """The pids of this namespace in the table, with those of peers that have left lately."""
    table = segment.array(segment.layout.regions["peers"], np.uint64).reshape(-1, ENTRY_WORDS)
    here = table[:, words.PEER_PID_NAMESPACE] == pid_namespace()
    return set(table[here, words.PEER_PID].tolist())


def is_stopped(segment: Segment, ticket: int) -> bool:
    """Whether a signal or a debugger holds that peer. False for one in another PID namespace."""
    return shows_stop(by_ticket(segment).get(ticket))


def shows_stop(entry: _native.Words | None) -> bool:
    """As `is_stopped`, for the peer in that entry of the table."""
    if entry is not None and entry[words.PEER_PID_NAMESPACE] == pid_namespace():
        path = f"/proc/{entry[words.PEER_PID]}/stat"
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read().rpartition(b") ")[2].startswith((b"T", b"t"))
    return False


def enter(segment: Segment, ticket: int) -> _native.Words:
    """Takes an entry for this peer. A dead peer's is reused only when the table is full."""
    for used in (False, True):
        for entry in entries(segment, used=used):
            holder = entry[words.PEER_TICKET]
            if not segment.is_alive(holder) and entry.compare_exchange(
                words.PEER_TICKET, holder, ticket
            ):
                for index in range(words.PEER_IS_GUARD, ENTRY_WORDS):
                    entry[index] = 0
                entry[words.PEER_PID] = os.getpid()
                entry[words.PEER_PID_NAMESPACE] = pid_namespace()
                entry[words.PEER_JOINED_NS] = time.time_ns()
                return entry
    raise ShmbufError(
        f"an arena has room for {MAX_PEERS:,} live peers; attach once in each process, and close "
        "handles that are no longer used"
    )
