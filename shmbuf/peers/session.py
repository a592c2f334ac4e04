"""This process as one peer of an arena."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from shmbuf.errors import Closed, CorruptSegment, PeerDied
from shmbuf.format import words
from shmbuf.memory.locks import LockHolder, has_peers
from shmbuf.memory.segment import Segment
from shmbuf.peers import peer_table
from shmbuf.peers.roles import RoleTable
from shmbuf.support.locks import Mutex
from shmbuf.support.text import logger

if TYPE_CHECKING:
    from shmbuf.peers.held_store import HeldStore


class Part(Protocol):
    """Something that a session must close, such as a buffer's state or a thread."""

    def close(self, forked: bool) -> None:
        """Releases it. In a ``forked`` child it must not touch shared memory or join threads.

        If it is interrupted, it is called again.
        """


_Part = TypeVar("_Part", bound=Part)


def closed_error() -> Closed:
    return Closed("this arena was closed; attach again to go on using it")


class Session:
    """This process's connection to an arena. Until `join` it only observes, unseen by the peers."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.liveness_lock: LockHolder | None = None
        self.ticket = 0
        self.entry: Any = None
        self.is_owner = False
        self.closed = False
        self.store: HeldStore | None = None  # in the owner of an arena that has one
        self._is_onlooker = False
        # Reentrant, since a signal handler or the garbage collector may close at any point.
        self._mutex = Mutex()
        self._parts: dict[object, Part] = {}
        self._role_tables: set[RoleTable] = set()
        self._parts_to_close: list[Part] = []
        self._closing = False
        self._by_error = False

    def join(self) -> None:
        self.liveness_lock = self.liveness_lock or LockHolder(self.segment.descriptor)
        ticket = self.segment.control.add(words.LAST_TICKET, 1) + 1
        if not (ticket < words.TICKET_LIMIT and self.liveness_lock.take(ticket)):
            raise CorruptSegment(
                f"{self.segment.address.path} has run out of tickets, or their counter is damaged; "
                "allocate it anew"
            )
        self.ticket = ticket
        self.entry = peer_table.enter(self.segment, ticket)

    def lock_as_owner(self) -> bool:
        self.liveness_lock = self.liveness_lock or LockHolder(self.segment.descriptor)
        return self.liveness_lock.take(words.OWNER_BYTE)

    def become_owner(self) -> bool:
        if self.lock_as_owner():
            self.is_owner = True
            self.segment.control[words.OWNER_TICKET] = self.ticket
        return self.is_owner

    def become_guard(self) -> bool:
        if not (self.liveness_lock and self.liveness_lock.take(words.GUARD_BYTE)):
            return False
        self.entry[words.PEER_IS_GUARD] = 1
        return True

    def part(self, key: object, make: Callable[[], _Part]) -> _Part:
        """Returns the part with that key, made at first use. Parts close in reverse order."""
        if (part := self._parts.get(key)) is None:
            with self._mutex:
                self.check_open()
                if (part := self._parts.get(key)) is None:
                    part = self._parts.setdefault(key, make())
                    if self.closed:  # by a signal handler, which could not know of this part
                        self._parts = {}
                        part.close(False)
                        raise closed_error()
        return cast(_Part, part)

    def note_handle(self, key: str) -> None:
        """Tells waiters that this peer may be about to use that buffer. See `newcomers`."""
        if buffer := self.segment.layout.buffers.get(key):
            self._set_hint(words.PEER_HANDLES, peer_table.buffer_bit(buffer.index))

    def note_onlooker(self) -> None:
        """Tells waiters that this peer is a monitor, unless it also writes or reads."""
        if not self._is_onlooker:
            self._is_onlooker = True
            self._set_hint(words.PEER_HANDLES, peer_table.ONLOOKER)

    def _set_hint(self, word: int, bit: int) -> None:
        with self._mutex:
            if self.entry is not None and not self.closed:
                self.entry[word] |= bit

    def take_role(self, role_table: RoleTable, buffer: int, entry: int | None = None) -> int | None:
        with self._mutex:
            self.check_open()
            self._role_tables.add(role_table)
            taken = role_table.take(self.ticket, entry)
            if self.closed:  # by a signal handler, and an entry left active would read as a death
                role_table.leave(self.ticket)
                raise closed_error()
            if taken is not None:
                self._set_hint(words.PEER_ROLES, peer_table.buffer_bit(buffer))
            return taken

    def check_open(self) -> None:
        if self.closed:
            raise closed_error()

    def check_owner(self) -> None:
        """Raises if the owner is gone for good."""
        segment, name = self.segment, self.segment.address.name
        if self.is_owner or (segment.has_owner and not segment.control[words.ENDED]):
            return
        if segment.header.kept:
            if segment.address.names(segment.descriptor):
                return
            raise Closed(f"the kept arena {name!r} has no owner and was unlinked")
        # Read after the probe: an owner that leaves in order says so before it unlocks.
        if segment.control[words.ENDED] == words.ENDED_IN_ORDER:
            raise Closed(f"the owner of arena {name!r} has closed it")
        raise PeerDied(
            f"the owner of arena {name!r} died; allocate with keep=True to let workers outlive it"
        )

    def close(self, *, by_error: bool = False) -> None:
        """Leaves the arena. With ``by_error``, the other peers see a death."""
        if self._closing:  # in another thread, or below this signal handler
            return
        self._closing = True
        try:
            self._shut_down(by_error)
        except BaseException:
            # Ctrl-C must not leave a thread running, or a peer that looks alive and is not.
            self._shut_down(by_error)
            raise
        finally:
            self._closing = False

    def _shut_down(self, by_error: bool) -> None:
        """Closes the parts, leaves, and then releases the store. It can resume after Ctrl-C."""
        with self._mutex:
            self.closed, self._by_error = True, by_error
            self._parts_to_close += self._parts.values()
            self._parts = {}  # they refer back here, and hold the memory
        while self._parts_to_close:
            try:
                self._parts_to_close[-1].close(False)
            except Exception:
                logger().exception("a part of arena %r failed to close", self.segment.address.name)
            del self._parts_to_close[-1]
        if self.liveness_lock:
            self._leave(by_error)
        if self.store:
            self.store.release()
        # The last peer removes the name. If two leave at once, each has unlocked before it looks,
        # so at least one of them sees no peer.
        segment = self.segment
        if self.ticket and not (segment.header.kept or has_peers(segment.descriptor)):
            segment.address.remove(segment.descriptor)

    def tell_peers_of_end(self) -> None:
        """While closing, makes the other peers' calls raise, if the arena ends with this one."""
        if self.is_owner and not self.segment.header.kept:
            how = words.ENDED_BY_ERROR if self._by_error else words.ENDED_IN_ORDER
            self.segment.control[words.ENDED] = how

    def _leave(self, by_error: bool) -> None:
        segment = self.segment
        self.tell_peers_of_end()
        if self.is_owner and not segment.header.kept:
            # This can fail, as when there are no descriptors left. The name is then collected like
            # a killed owner's.
            with contextlib.suppress(OSError):
                segment.address.remove(segment.descriptor)
        if not by_error:
            for role_table in self._role_tables:
                role_table.leave(self.ticket)
            if self.entry is not None:
                self.entry.compare_exchange(words.PEER_TICKET, self.ticket, 0)
        if self.liveness_lock:
            self.liveness_lock.release(words.OWNER_BYTE)
        # Drop the lock without closing it. A slot that is still leased refers to it, and keeps this
        # peer alive until the lease ends.
        self.liveness_lock = None

    def forget(self) -> None:
        """Drops the session in a forked child, without releasing what the parent holds."""
        self.closed = self._closing = True
        self._mutex = Mutex()
        parts = [*self._parts_to_close, *self._parts.values()]
        self._parts_to_close, self._parts = [], {}
        for part in reversed(parts):
            part.close(True)
        if self.store:
            self.store.release()
