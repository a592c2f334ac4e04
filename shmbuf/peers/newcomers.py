"""Noticing that the writer or reader whom a call waits for died before its first call.

Until that call a process has no role, so nothing says for sure that it was meant to be the writer,
and not a monitor or an evaluator. The table of peers gives hints: each peer notes which buffers it
has a handle of, and whether it has only looked at statistics. A waiter reports a death at once if
the hints are clear. It waits longer if they are weak, or if another process may still be starting.
"""

import math
import os
import time
from typing import NamedTuple

from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import importing

# How long a waiter goes on after it has seen a death.
BRIEF_SECONDS = 1.5  # a likely worker died, and nobody seems about to take its place
DOUBTFUL_SECONDS = 30.0  # nobody is left, but what died may have had another job
LONG_SECONDS = 300.0  # some other process may still be starting

_LOOK_SECONDS = 0.1
_SLOW_LOOK_SECONDS = 1.0  # after a look at every process of the machine


class _Peer(NamedTuple):
    ticket: int
    pid: int | None  # None in another PID namespace
    alive: bool
    is_owner: bool
    is_bystander: bool  # it is the guard, only looks, or has a role in this buffer already
    has_handle: bool  # of this buffer
    did_nothing: bool


class Newcomers:
    """The processes that may yet serve on one side of a buffer, as one waiter sees them."""

    def __init__(self, segment: Segment, buffer: int, actors: int | None) -> None:
        """``actors`` is how many the spec expects on that side, or None on the learner's side."""
        self._segment, self._bit, self._actors = segment, peer_table.buffer_bit(buffer), actors
        self._reported: set[int] = set()
        self._reported_workers = 0
        self._first_seen: float | None = None
        self._next_look = Deadline(0)

    def forget_deaths(self) -> None:
        """Call this when a death is reported, so that the caller can wait for a successor."""
        self._reported = {peer.ticket for peer in self._peers() if not peer.alive}
        self._reported_workers = self._segment.control[words.FAILED_WORKERS]
        self._first_seen = None

    def have_died(self, own_ticket: int) -> bool:
        """Whether to give up a wait for a side on which nobody serves."""
        if not self._next_look.expired:
            return False
        self._next_look = Deadline(_LOOK_SECONDS)
        peers, control = self._peers(), self._segment.control
        dead = [
            peer
            for peer in peers
            if not (peer.alive or peer.is_bystander or peer.ticket in self._reported)
            and peer.ticket >= control[words.OWNER_TICKET]  # or it belonged to an earlier run
        ]
        worker_failed = control[words.FAILED_WORKERS] > self._reported_workers
        if not (dead or worker_failed):
            return False
        if self._first_seen is None:
            self._first_seen = time.monotonic()
        others = [peer for peer in peers if peer.alive and peer.ticket != own_ticket]
        likely = worker_failed or any(peer.has_handle or peer.did_nothing for peer in dead)
        patience = self._patience(others, sum(peer.has_handle for peer in dead), likely)
        return time.monotonic() >= self._first_seen + patience

    def _patience(self, others: list[_Peer], dead_with_handle: int, likely: bool) -> float:
        for_learner = self._actors is None
        # The owner is usually the learner, and has handles that it only passes on to its actors.
        if any(peer.has_handle and (for_learner or not peer.is_owner) for peer in others):
            return math.inf
        starting = any(
            not peer.is_bystander or (for_learner and peer.is_owner) for peer in others
        ) or self._has_unjoined_worker(others)
        if self._actors is not None and dead_with_handle >= self._actors:
            return BRIEF_SECONDS if starting else 0.0
        if starting:
            return LONG_SECONDS if likely or not for_learner else math.inf
        return BRIEF_SECONDS if likely else DOUBTFUL_SECONDS

    def _has_unjoined_worker(self, others: list[_Peer]) -> bool:
        """Whether this process or the owner has a Python descendant that is no peer."""
        with importing:
            from shmbuf.budget.limits.job_usage import workers_below

        roots = {os.getpid(), *(peer.pid for peer in others if peer.is_owner and peer.pid)}
        unjoined = set(workers_below(roots)) - {peer.pid for peer in others}
        if unjoined:
            self._next_look = Deadline(_SLOW_LOOK_SECONDS)
        return bool(unjoined)

    def _peers(self) -> list[_Peer]:
        segment, here, peers = self._segment, peer_table.pid_namespace(), []
        for entry in peer_table.entries(segment):
            ticket, handles = entry[words.PEER_TICKET], entry[words.PEER_HANDLES]
            alive, roles = segment.is_alive(ticket), entry[words.PEER_ROLES]
            if not ticket or entry[words.PEER_TICKET] != ticket:
                continue  # it has left in order meanwhile
            only_looks = handles & peer_table.ONLOOKER and not roles
            is_bystander = bool(entry[words.PEER_IS_GUARD] or only_looks or roles & self._bit)
            peers.append(
                _Peer(
                    ticket,
                    entry[words.PEER_PID] if entry[words.PEER_PID_NAMESPACE] == here else None,
                    alive,
                    is_owner=ticket == segment.control[words.OWNER_TICKET],
                    is_bystander=is_bystander,
                    has_handle=bool(handles & self._bit) and not is_bystander,
                    did_nothing=not (handles or roles),
                )
            )
        return peers
