"""The exchange, as its clients and its server use it.

`ask` and `gather` are in ``asking.c`` and ``gathering.c`` of ``_native/binding/``, which call the
methods here.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import Handle
from shmbuf.buffers.exchange.state import ExchangeState, Requests
from shmbuf.peers.arena_ref import ArenaRef
from shmbuf.peers.roles import PeerStatus
from shmbuf.spec.fields import nest
from shmbuf.spec.specs import ExchangeSpec
from shmbuf.support.arguments import real_number, whole_number
from shmbuf.support.deadline import Deadline


class Exchange(Handle, _native.Exchanger):
    """A handle of an exchange, from `Arena.exchange`.

    Clients call `ask`, and each handle that asks is one client. One process at a time is the
    server, and calls `gather`.
    """

    if TYPE_CHECKING:

        def ask(self, rows: Mapping[str, Any], *, timeout: float | None = None) -> dict[str, Any]:
            """Sends a row for each of this client's envs, and returns the reply's rows.

            ``help(exchange.ask)`` has the arguments, the errors and an example.
            """

        def gather(
            self, *, at_least: int = 1, wait: float = 0.0, timeout: float | None = None
        ) -> Requests:
            """Takes every waiting request as the server, for a ``with`` block that replies.

            ``help(exchange.gather)`` has the arguments, the errors and an example.
            """

    def __init__(self, ref: ArenaRef, key: str, client: int | None = None) -> None:
        super().__init__(ref, key)
        self._client = client

    def _arguments(self) -> tuple[Any, ...]:
        return (self._client,)

    def _state(self) -> ExchangeState:
        return ExchangeState.of(self._ref.session(), self._key)

    @property
    def spec(self) -> ExchangeSpec:
        """The `ExchangeSpec` that the exchange was allocated with."""
        return self._state().spec

    def _seconds(self, name: str, value: object) -> float:
        return math.inf if value == math.inf else real_number(name, value)

    def _at_least(self, value: object) -> int:
        return whole_number("at_least", value, 1, self.spec.clients)

    def _converted(self, part: str, rows: object, count: int) -> dict[str, Any]:
        state = self._state()
        return nest(
            (path, values.converted((part, *path), field, value, (count,), state.guarded))
            for path, field, value in values.matched(getattr(state.spec, part), rows)
        )

    def _join_as_client(self) -> tuple[_native.Exchange, int]:
        state = self._state()
        state.check_running()
        return state.core, state.place_for(self, self._client)

    def _check_servers(
        self, client: int, number: int, timeout: float | None, expired: bool
    ) -> None:
        """Raises if a client should stop waiting for the reply to request ``number``."""
        state = self._state()
        # Read the server's status first, and look for the reply afterwards. A server may have
        # replied just before it ended.
        status = state.role_tables["readers"].status()
        if state.is_answered(client, number):
            return
        state.check_not_halted()
        state.raise_for("readers", status)
        if expired:
            reason = "the server has not replied" if status is PeerStatus.PRESENT else _NO_SERVER
            raise state.timed_out(Deadline(timeout), reason if number else _SHARED_CLIENT)

    def _report(self, field: int, element: int, bits: int, seconds: float) -> None:
        self._state().report(field, element, bits, Deadline(seconds))

    def _join_as_server(
        self, at_least: int, timeout: float | None, seconds: float
    ) -> tuple[_native.Exchange, int]:
        """Waits until this process is the server. Also returns how many clients are absent."""
        state = self._state()
        state.serve_as("readers")
        if not state.wait_to_serve(Deadline(seconds)):
            raise state.timed_out(
                Deadline(timeout), "another process is its server, until it dies or leaves"
            )
        return state.core, state.count_absent() if at_least > 1 else 0

    def _check_clients(self, timeout: float | None, expired: bool) -> None:
        """Raises if no request is waiting, and the server should stop waiting for one."""
        state = self._state()
        status = state.role_tables["writers"].status()
        if state.core.waiting():
            return
        state.raise_for("writers", status)
        if expired:
            clients = "" if status is PeerStatus.PRESENT else ", and it has no client"
            raise state.timed_out(Deadline(timeout), f"no request came{clients}")


_NO_SERVER = "it has no server; some process must call gather"
_SHARED_CLIENT = "another thread is asking as the same client; give each its own arena.exchange()"
