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
    """An endless iterator over a double buffer's steps, from `Arena.batches`.

    Each step is a `Minibatches`, and never changes, however long you keep it.

    Iterating raises the errors of `Replay.sample`. After `Timeout` or `PeerDied` you can iterate
    again. It also raises `BudgetExceeded` if the steps that you keep have taken most of the free
    memory, and `ShmbufError` if another live process reads the same double buffer.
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
        """The `BatchSpec` that the double buffer was allocated with."""
        return self._state().spec

    @property
    def beta(self) -> float | None:
        """The exponent of the importance weights, or None without priorities. You can set it.

        A new value shows up to two steps later, since those have been sampled already. In a mix of
        buffers, setting it applies to all those with priorities. Until then it gives the first
        one's value.
        """
        return next((s.options.beta for s in self._state().sources if s.prioritized), None)

    @beta.setter
    def beta(self, beta: float) -> None:
        self._state().set_beta(beta)

    @property
    def shares(self) -> Mapping[str, float]:
        """Each replay buffer's share of a minibatch, by its key. You can set it.

        Assign a whole dict of shares that add up to 1. A buffer that you leave out gets 0. New
        shares show up to two steps later. `Batch.sources` still counts in the order of the spec.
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
