"""Filling one slot of a double buffer, from each of its sources in turn."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.replay.sampler import Options
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.errors import SchemaError
from shmbuf.format.slots import BatchFormat
from shmbuf.spec.shares import checked_shares
from shmbuf.spec.specs import BatchSpec, check_pacing, shares_of
from shmbuf.support.arguments import FrozenMap
from shmbuf.support.deadline import Deadline
from shmbuf.support.text import listing, suggestion

Counts = tuple[int, ...]

# Fractions of a row are counted in units of 1 / _PARTS. Common shares are exact in these units, so
# the pattern of counts repeats, and its plans can be cached.
_PARTS = 10**6 * 9 * 7 * 11 * 13
_WHOLE_WITHIN = 1e-7  # the rounding error allowed in a share, which may have been a float32
UPKEEP_SECONDS = 0.1
_ONE = struct.pack("=f", 1)
# Planning a slot of small rows can take a fifth as long as filling it.
_PLANS_REMEMBERED, _SEGMENTS_REMEMBERED = 128, 1 << 13


class Quotas:
    """Divides each minibatch's rows among the sources. Fractions of a row carry over."""

    def __init__(self, shares: Collection[float], batch_size: int) -> None:
        total = math.fsum(shares)
        exact = [share / total * batch_size for share in shares]
        slack = min(_WHOLE_WITHIN * batch_size, 0.5 / len(exact))
        exact = [round(rows) if abs(rows - round(rows)) < slack else rows for rows in exact]
        self._whole = tuple(map(math.floor, exact))
        self._fractions = {
            source: round(rows % 1 * _PARTS) for source, rows in enumerate(exact) if rows % 1
        }
        self._spare = batch_size - sum(self._whole)

    def deal(self, minibatches: int, owed: Counts) -> tuple[tuple[Counts, ...], Counts]:
        """Returns each source's rows in the next minibatches, and the fractions then owed to each.

        The rows that are left after rounding down go to the sources that are owed the most, one
        each.
        """
        if not self._spare:
            return (self._whole,) * minibatches, owed
        dealt, due = [], list(owed)
        for _ in range(minibatches):
            counts = list(self._whole)
            for source, fraction in self._fractions.items():
                due[source] += fraction
            for source in sorted(self._fractions, key=due.__getitem__)[-self._spare :]:
                counts[source] += 1
                due[source] -= _PARTS
            dealt.append(tuple(counts))
        return tuple(dealt), tuple(due)


class Source:
    """A replay buffer, and how a double buffer samples it."""

    def __init__(self, replay: ReplayState, spec: BatchSpec, form: BatchFormat) -> None:
        self.replay, self._spec = replay, spec
        self.prioritized = replay.spec.priority is not None
        self.offsets = [form.offsets.get(c.path, 0) for c in replay.storage.form.columns]
        self.upkeep = Deadline(0)  # until it expires, draws skip the check of the peers
        self.options = self.options_with(spec.beta if self.prioritized else None)

    def options_with(self, beta: float | None) -> Options:
        spec = self._spec
        return self.replay.sampler.options(
            *(spec.n_step, spec.gamma, beta, spec.length, spec.burn_in),
            along=spec.along,
            stride=spec.stride,
            full=spec.full,
            fields=spec.fields,
            threads=spec.threads,
        )

    def take_sampler_place(self) -> None:
        if self.prioritized:
            self.replay.sampler.own_priorities()


class _Part(NamedTuple):
    """One source's rows in a slot."""

    source: Source
    segments: NDArray[np.int64]  # pairs of a first row and a count, one for each minibatch
    rows: int


class _Plan(NamedTuple):
    counts: tuple[Counts, ...]
    parts: tuple[_Part, ...]
    owed: Counts  # after the slot


def _plan(sources: Sequence[Source], minibatches: int, quotas: Quotas, owed: Counts) -> _Plan:
    counts, owed = quotas.deal(minibatches, owed)
    segments: list[list[int]] = [[] for _ in sources]
    first = 0
    for minibatch in counts:
        for own, rows in zip(segments, minibatch, strict=True):
            own += (first, rows) if rows else ()
            first += rows
    parts = (
        _Part(source, np.array(own, np.int64), sum(own[1::2]))
        for source, own in zip(sources, segments, strict=True)
        if own
    )
    return _Plan(counts, tuple(parts), owed)


def _source_numbers(counts: Counts) -> bytes:
    """A minibatch's `Batch.sources`."""
    return b"".join(struct.pack("=q", number) * rows for number, rows in enumerate(counts))


@dataclass
class _Job:
    """A slot that is being filled.

    After an error, filling goes on from here. Starting again would count rows twice under pacing.
    """

    parts: list[_Part]  # still to draw
    owed: Counts
    step_ids: NDArray[np.int64] | None
    sources: NDArray[np.int64] | None


class _ShareWithdrawn(Exception):
    """The source that is being waited for no longer has a share."""


class Filler:
    """Fills slots, on the packer thread. The learner may change the shares and options meanwhile.

    It makes and copies arrays through plain bytes. NumPy would release the GIL, and getting that
    back from a busy learner takes milliseconds.
    """

    def __init__(self, spec: BatchSpec, form: BatchFormat, sources: Sequence[Source]) -> None:
        self._spec, self._form, self._sources = spec, form, sources
        self._mixes = not isinstance(spec.replay, str)
        self.weighted = any(source.prioritized for source in sources)
        self._needs_ones = self.weighted and not all(source.prioritized for source in sources)
        self.set_shares(shares_of(spec))
        self._owed: Counts = (0,) * len(sources)
        remembered = max(1, _SEGMENTS_REMEMBERED // (spec.updates_per_step * len(sources)))
        remember = functools.lru_cache(min(remembered, _PLANS_REMEMBERED))
        self._planned = remember(functools.partial(_plan, sources, spec.updates_per_step))
        self._source_numbers = functools.lru_cache(4)(_source_numbers)
        self._job: _Job | None = None
        self.drawing_from: Source | None = None
        self.starved_because = ""

    def set_shares(self, given: object) -> None:
        """Checks and sets new shares. A source that is left out gets 0."""
        shares, keys = checked_shares(given), list(shares_of(self._spec))
        for key in shares:
            if key not in keys:
                raise SchemaError(
                    f"this double buffer samples from {listing(keys)}, not {key!r}; its sources "
                    f"are fixed by its BatchSpec.{suggestion(key, keys)}"
                )
        shares = FrozenMap({key: shares.get(key, 0.0) for key in keys})
        for source in self._sources:
            check_pacing(source.replay.spec, math.ceil(shares[source.replay.key] * self._form.rows))
        self._mix = shares, Quotas(shares.values(), self._spec.batch_size)

    @property
    def shares(self) -> Mapping[str, float]:
        return self._mix[0]

    def has_share(self, source: Source) -> bool:
        return self.shares[source.replay.key] > 0

    def fill(
        self,
        block: NDArray[np.uint8],
        seed: Callable[[], int],
    ) -> tuple[NDArray[np.int64] | None, NDArray[np.int64] | None]:
        """Waits for each source in turn. Returns the step's step ids and sources, if any.

        After an error, call it again with the same block.
        """
        while True:
            job = self._job
            if job is None or not all(self.has_share(part.source) for part in job.parts):
                job = self._job = self._begin(block)
            try:
                while job.parts:
                    self._draw(job.parts[0], block, seed, job.step_ids)
                    del job.parts[0]
            except _ShareWithdrawn:
                self._job = None
            else:
                self._job, self._owed = None, job.owed
                steps = job.step_ids
                return None if steps is None else steps.reshape(self._form.rows, -1), job.sources

    def _begin(self, block: NDArray[np.uint8]) -> _Job:
        spec, form = self._spec, self._form
        plan, sources = self._planned(self._mix[1], self._owed), None
        if self._mixes:
            numbers = bytearray().join(map(self._source_numbers, plan.counts))
            sources = np.frombuffer(numbers, np.int64)
        if self._needs_ones:
            offset, size = form.regions["weights"]
            block.data[offset : offset + size] = _ONE * form.rows
        step_ids = np.empty(form.rows * form.steps_per_row, np.int64) if spec.length else None
        return _Job(list(plan.parts), plan.owed, step_ids, sources)

    def _draw(
        self,
        part: _Part,
        block: NDArray[np.uint8],
        seed: Callable[[], int],
        step_ids: NDArray[np.int64] | None,
    ) -> None:
        source = self.drawing_from = part.source
        replay, form = source.replay, self._form

        def attempt(checked_peers: bool = True) -> tuple[()] | int:
            self.starved_because = ""
            place = block, form.regions, source.offsets, form.step_bytes, step_ids, self._mixes
            return replay.storage.native.fill(part.segments, seed(), source.options, *place) or ()

        def on_starved(reason: str) -> None:
            if not self.has_share(source):
                self.starved_because = ""
                raise _ShareWithdrawn
            self.starved_because = f"{replay.key!r} cannot be sampled: {reason}"

        if source.upkeep.expired or replay.sampler.draw_at_once(attempt, part.rows) is None:
            source.take_sampler_place()
            replay.sampler.draw(attempt, part.rows, Deadline(None), on_starved, source.options)
            source.upkeep = Deadline(UPKEEP_SECONDS)
