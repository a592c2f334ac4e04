"""One process's state for an exchange: its clients' places, the turn to serve, and the counters.

``_native/exchange/exchange.h`` explains the protocol.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import BufferState, Side
from shmbuf.buffers.checks import Placed, checklist, element_of, value_of
from shmbuf.buffers.ring.evidence_wait import EvidenceWait
from shmbuf.errors import BadValue, NoFreeLane
from shmbuf.format import words
from shmbuf.format.slots import exchange_format
from shmbuf.peers import peer_table
from shmbuf.peers.session import Session
from shmbuf.spec.fields import leaves, path_name, storage_dtype
from shmbuf.spec.foreign import to_numpy
from shmbuf.spec.specs import ExchangeSpec, declared_fields
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import Mutex

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Only once a client has been silent for this long is its process checked for being dead or stopped.
_SUSPECT_SECONDS = 0.5
_STANDBY_SECONDS = 0.1


class Requests(_native.Taken, Mapping[str, Any]):
    """The requests that one `Exchange.gather` has taken, for a ``with`` block that calls `reply`.

    It maps each field of the request to a contiguous array, with a row for each env of the clients
    that asked. The arrays are yours to keep.
    """

    __slots__ = ()

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class ExchangeState(BufferState[ExchangeSpec]):
    side_names: ClassVar[Mapping[Side, str]] = {"writers": "clients", "readers": "servers"}

    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        spec, regions = self.spec, self.layout.regions
        self.fields = list(leaves(declared_fields(spec)))
        self.offsets, reply_offset, slot_bytes = exchange_format(spec)
        self.slots = self.segment.array(regions["slots"]).reshape(spec.clients, slot_bytes)
        self._places = self.slots.view(np.uint64)
        self._answered = self._places[:, reply_offset // 8 + words.REPLY_ANSWERED]
        self.core = _native.Exchange(
            self.segment.mapping,
            self.segment.native_regions(regions),
            index=self.layout.index,
            clients=spec.clients,
            envs=spec.envs_per_client,
            slot_bytes=slot_bytes,
            reply_offset=reply_offset,
            request=self._described("request"),
            reply=self._described("reply"),
            requests_type=Requests,
            to_dict=values.as_dict,
            to_array=to_numpy,
        )
        self._mutex = Mutex()
        self._handles: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        # For each place held, the thread that last joined it. An id would pass to the next thread.
        self._threads: dict[int, threading.Thread] = {}
        self._evidence_wait = EvidenceWait(self.segment)

    def placed(self, part: str) -> list[Placed]:
        """The fields of the request or of the reply, each as one array over a client's envs."""
        envs = self.spec.envs_per_client
        return [
            Placed(number, replace(f, shape=(envs, math.prod(f.shape))), self.offsets[number], envs)
            for number, (path, f) in enumerate(self.fields)
            if path[0] == part
        ]

    def _described(self, part: str) -> tuple[Any, ...]:
        placed = self.placed(part)
        fields = tuple(
            (each.offset, storage_dtype(each.field), self.fields[each.number][1].shape)
            for each in placed
        )
        return values.nesting(getattr(self.spec, part)), checklist(placed), fields

    def close(self, forked: bool) -> None:
        self.core.close(forked)
        if not forked:
            with self._mutex:
                self.control.compare_exchange(words.HOLDER, self.session.ticket, 0)
            self.wake("writers")

    def check_running(self) -> None:
        self.session.check_open()
        self.session.check_owner()
        self.check_not_halted()

    def place_for(self, handle: object, client: int | None) -> int:
        """Returns the handle's place, which it takes at first use.

        A new handle reuses the place of one that was dropped, so that a loop of
        ``arena.exchange().ask(rows)`` stays one client.
        """
        with self._mutex:
            if handle not in self._handles:
                thread, in_use = threading.current_thread(), set(self._handles.values())
                if client is None:
                    idle = self._threads.keys() - in_use
                    client = min(idle, key=lambda x: self._threads[x] != thread, default=None)
                if client is None or client not in self._threads:
                    client = self._take_place(client)
                if self._threads.get(client) != thread:
                    self.core.start_afresh(client)
                self._threads[client], self._handles[handle] = thread, client
            return self._handles[handle]

    def _take_place(self, client: int | None) -> int:
        table, ticket = self.role_tables["writers"], self.session.ticket
        holders = table.holders()
        # Prefer a place that an interrupted call of ours has taken. Dead clients' places come last,
        # since those clients may be restarted.
        others = sorted(
            (each for each in range(self.spec.clients) if each not in self._threads),
            key=lambda each: (holders.get(each) != ticket, each in holders),
        )
        for place in others if client is None else [client]:
            if self.session.take_role(table, self.layout.index, place) is not None:
                return place
        which = f"all {self.spec.clients} place(s)" if client is None else f"place {client}"
        raise NoFreeLane(
            f"live clients hold {which} of {self.key!r}. Each handle that asks is one client, so "
            "raise clients= in the ExchangeSpec, or first have the process that holds it end"
        )

    def request_number(self, client: int) -> int:
        """Returns the number of the request that is in the client's slot, or is being written."""
        asked = client * self._places.shape[1] + words.PLACE_ASKED
        return self.segment.words(self.layout.regions["slots"])[asked] >> words.ASKED_NUMBER_SHIFT

    def is_answered(self, client: int, number: int) -> bool:
        return 0 < number == int(self._answered[client])

    def report(self, number: int, flat_index: int, bits: int, deadline: Deadline) -> None:
        """Waits for the dump of a bad request or reply, and raises if the guard withholds it."""
        withheld = self.segment.findings[words.GUARD_MODE] >= words.GUARD_QUARANTINE
        self.control.add(words.QUARANTINED, withheld)
        self._evidence_wait.until_over(self, deadline)  # the next request overwrites the evidence
        self.check_not_halted()
        if withheld:
            path, field = self.fields[number]
            env, index = divmod(flat_index, math.prod(field.shape))
            fate = "was not sent" if path[0] == "request" else "was withheld"
            raise BadValue(
                f"a {path[0]} of {self.key!r} {fate}: {path_name(path[1:])!r} has "
                f"{value_of(field, bits):g} at {(env, *element_of(field, index))}. Ask again "
                "with sound values, and the server will reset its state for this client"
            )

    def wait_to_serve(self, deadline: Deadline) -> bool:
        """Returns whether this process is the server by the deadline."""
        while True:
            seen, ticket = self.signal("writers"), self.session.ticket
            with self._mutex:
                self.check_running()
                holder = self.control[words.HOLDER]
                if holder == ticket or (
                    not self.segment.is_alive(holder)
                    and self.control.compare_exchange(words.HOLDER, holder, ticket)
                ):
                    return True
            if deadline.expired:
                return False
            self.control.wait(words.ROOM_SIGNAL, seen, min(deadline.left, _STANDBY_SECONDS))

    def _silences(self) -> NDArray[np.float64]:
        """The seconds since each place's client was last inside `ask`, or NaN if none ever was."""
        heard = self._places[:, words.PLACE_HEARD_NS] / 1e9
        return np.where(heard > 0, np.maximum(0, time.monotonic() - heard), np.nan)

    def count_absent(self) -> int:
        """Counts the clients that have asked before, and are now dead, stopped or gone."""
        silences = self._silences()
        silent = np.flatnonzero(silences > _SUSPECT_SECONDS).tolist()
        if not (silent and (silences <= _SUSPECT_SECONDS).any()):  # no active client is waiting
            return 0
        holders, entries = self.role_tables["writers"].holders(), peer_table.by_ticket(self.segment)
        return sum(
            not self.segment.is_alive(ticket) or peer_table.shows_stop(entries.get(ticket))
            for ticket in map(holders.get, silent, itertools.repeat(0))
        )

    def stats(self) -> dict[str, Any]:
        places = self._places[:, : words.PLACE_ASKED + 1].copy()
        asked = places[:, words.PLACE_ASKED]
        numbers = asked >> np.uint64(words.ASKED_NUMBER_SHIFT)
        waiting = (asked & words.ASKED_POSTED != 0) & (numbers != self._answered)
        holders, entries = self.role_tables["writers"].holders(), peer_table.by_ticket(self.segment)
        peers = [entries.get(holders.get(client, 0)) for client in range(self.spec.clients)]
        silences = [
            None if peer is None or math.isnan(seconds) else seconds
            for peer, seconds in zip(peers, self._silences().tolist(), strict=True)
        ]
        return {
            "capacity": self.spec.clients,
            "held": int(waiting.sum()),
            "written": int(numbers.sum()),
            "read": int(places[:, words.PLACE_RECEIVED].sum()),
            "writers_waited": int(places[:, words.PLACE_WAITED_NS].sum()) / 1e9,
            "silent_seconds": tuple(silences),
            "longest_silence": max(filter(None, silences), default=0.0),
            "client_pids": tuple(None if peer is None else peer[words.PEER_PID] for peer in peers),
        }
