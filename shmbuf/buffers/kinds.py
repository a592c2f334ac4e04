"""The table of the kinds of buffer. `BufferState` says what each must offer."""

from __future__ import annotations

from typing import Any

from shmbuf.buffers.base import BufferState
from shmbuf.buffers.batches.state import BatchesState
from shmbuf.buffers.exchange.state import ExchangeState
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.ring.state import RingState
from shmbuf.buffers.weights.state import WeightsState
from shmbuf.peers.session import Session
from shmbuf.spec.specs import kind_of

STATES: dict[str, type[BufferState[Any]]] = {
    "replay": ReplayState,
    "batches": BatchesState,
    "ring": RingState,
    "weights": WeightsState,
    "exchange": ExchangeState,
}


def all_states(session: Session) -> list[BufferState[Any]]:
    """The session's state for each buffer, in the order of the specs."""
    specs = session.segment.layout.specs
    return [STATES[kind_of(spec)].of(session, key) for key, spec in specs.items()]
