"""The double buffer, as the learner uses it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

from shmbuf.buffers.base import Handle
from shmbuf.buffers.batches.minibatches import Minibatches
from shmbuf.buffers.batches.state import BatchesState
from shmbuf.peers.arena_ref import ArenaRef
from shmbuf.spec.specs import BatchSpec
from shmbuf.support.deadline import Deadline


class Batches(Handle, Iterator[Minibatches]):
    """An endless iterator over the steps of a double buffer, from `Arena.batches`.

    A step never changes, however long it is kept. After `Timeout` or `PeerDied`, iterate again.
    """

    __module__ = "shmbuf"

    def __init__(self, ref: ArenaRef, key: str, timeout: float | None, copy: bool) -> None:
        super().__init__(ref, key)
        self._timeout = timeout
        self._copy = copy

    def _arguments(self) -> tuple[Any, ...]:
        return self._timeout, self._copy

    def _state(self) -> BatchesState:
        return BatchesState.of(self._ref.session(), self._key)

    @property
    def spec(self) -> BatchSpec:
        return self._state().spec

    @property
    def beta(self) -> float | None:
        """The exponent of the importance weights, for slots that are filled from now on.

        Setting it sets every prioritized source's. Until then it is the first one's.
        """
        return next((s.options.beta for s in self._state().sources if s.prioritized), None)

    @beta.setter
    def beta(self, beta: float) -> None:
        self._state().set_beta(beta)

    @property
    def shares(self) -> Mapping[str, float]:
        """Each source's share of a minibatch, for slots that are begun from now on.

        Assign a whole dict, in which a source that is left out gets none. `Batch.sources` goes on
        counting in the spec's order.
        """
        return self._state().filler.shares

    @shares.setter
    def shares(self, shares: Mapping[str, float]) -> None:
        self._state().filler.set_shares(shares)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Minibatches:
        state = self._state()
        try:
            return state.take(Deadline(self._timeout), self._copy)
        finally:
            state.tell_of_findings()
