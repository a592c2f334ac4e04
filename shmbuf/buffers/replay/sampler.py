"""The reader's side of a replay buffer: its options and seeds, and the waits around a draw."""

import math
import os
from collections.abc import Callable, Iterator, Set
from itertools import count
from typing import NamedTuple, TypeVar

from shmbuf import _native
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.replay.pacing import Pacer
from shmbuf.buffers.replay.storage import CONTENDED_REASON, ReplayStorage
from shmbuf.errors import SchemaError, ShmbufError, Timeout
from shmbuf.format import words
from shmbuf.format.updates import samplers_of
from shmbuf.peers.roles import PeerStatus
from shmbuf.spec.cross_checks import check_full, check_sampling
from shmbuf.spec.fields import field_names, picked_along
from shmbuf.spec.options import MAX_THREADS, MAX_WINDOW
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.arguments import flag, real_number, whole_number
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import Mutex, importing

_Result = TypeVar("_Result")

# A wake-up from a writer can be missed, so a sampler that waits for rows looks again this often.
_STARVED_POLL_SECONDS = 0.02
# How long a sampler that finds only bad rows waits for good ones, before it raises `BadValue`.
_ALL_BAD_PATIENCE_SECONDS = 1.0
# How long to trust a finding that the jumps come from a normaliser. Checking takes milliseconds.
_DRIFT_TRUSTED_SECONDS = 1.0
_SMALL_SEED_BITS = 62

WAIT_REASONS = {
    _native.OVERTAKEN: "its rows are overwritten faster than they can be copied; raise capacity",
    _native.CONTENDED: CONTENDED_REASON,
    _native.UNFINISHED: "it is still being searched for rows that can be sampled, or its new rows "
    "are still being given priorities. The next call goes on from here; or raise timeout",
    _native.STARVED: "none of its rows can be sampled that way yet: a stored-once row needs its "
    "successor, a stack its frames, an episode its end, and a prioritized row a priority above 0",
}


class Unfinished(Timeout):
    """The time ran out during work, and not during a wait. The next call goes on with it."""


class Options(NamedTuple):
    """How to sample, in the order that the native code takes."""

    n_step: int
    gamma: float
    beta: float
    length: int
    burn_in: int
    stride: int
    full: bool
    by_priority: bool
    threads: int
    picked: bytes | None  # see `ReplayStorage.picking`
    along: bytes | None  # a bool for each column, or None if no column comes for every step

    def why_starved(self) -> str:
        """Returns the reasons why these options may leave no row to sample."""
        steps = self.burn_in + self.length
        return self.full * f"; full=True needs {steps:,} steps of one episode" + (
            self.stride > 1
        ) * (f"; stride={self.stride:,} needs an episode's start to be held, to count from")


def seeds(seed: int | None) -> Iterator[int]:
    """One number for each call, which the native code scrambles into a generator of its own."""
    if seed is None:
        return count(int.from_bytes(os.urandom(8)))
    if seed >> _SMALL_SEED_BITS:
        with importing:
            import hashlib

        return count(int.from_bytes(hashlib.blake2b(seed.to_bytes(16), digest_size=8).digest()))
    return count(seed * 0x9E3779B97F4A7C15 % (1 << _SMALL_SEED_BITS))


def _within_quota(threads: int) -> int:
    """More threads than a cgroup's quota pays for would get the whole job throttled."""
    if threads == 1:
        return 1
    with importing:
        from shmbuf.budget.limits.kernel_files import cpu_quota

    return math.ceil(min(threads, cpu_quota()))


class Sampler:
    """Waits until a draw can be made, and says why if it cannot."""

    def __init__(
        self, state: BufferState[ReplaySpec], storage: ReplayStorage, pacer: Pacer | None
    ) -> None:
        self._state, self._storage, self._pacer = state, storage, pacer
        self._spec = state.spec
        self._mutex = Mutex()
        self._kinds_checked: set[tuple[object, ...]] = set()
        self._only_drifts = Deadline(0)
        self.reached_min_size = False
        self._owns_priorities = False

    def own_priorities(self) -> None:
        """Makes this peer a sampler by priority, or raises if there are too many."""
        if self._owns_priorities:
            return
        state = self._state
        with self._mutex:
            state.session.check_open()
            self._storage.native.become_sampler(self._register())
            self._owns_priorities = True

    def _holder_words(self) -> tuple[_native.Words, range]:
        """Returns a table of words, and the indices in it of the samplers' tickets."""
        state, samplers = self._state, samplers_of(self._spec)
        if samplers <= 1:
            return state.control, range(words.HOLDER, words.HOLDER + samplers)
        size = words.SAMPLER_BYTES // 8
        table = state.segment.words(state.layout.regions["samplers"])
        return table, range(words.SAMPLER_HOLDER, size * samplers, size)

    def _register(self) -> int:
        state, (table, places) = self._state, self._holder_words()
        holders, ticket = [table[place] for place in places], state.session.ticket
        if ticket in holders:  # from a call that was interrupted
            return holders.index(ticket)
        for sampler, (place, holder) in enumerate(zip(places, holders, strict=True)):
            if not state.segment.is_alive(holder) and table.compare_exchange(place, holder, ticket):
                return sampler
        count = len(places)
        others = "another live peer samples" if count == 1 else f"{count} other live peers sample"
        raise ShmbufError(
            f"{others} {state.key!r} by priority, and only {'one' if count == 1 else count} can; "
            f"pass Priority(samplers={count + 1}) to the ReplaySpec, or sample with uniform=True"
        )

    def unregister(self) -> None:
        table, places = self._holder_words()
        for place in places:
            table.compare_exchange(place, self._state.session.ticket, 0)

    def options(
        self,
        n_step: int,
        gamma: float,
        beta: float | None,
        length: int | None,
        burn_in: int,
        *,
        along: object = None,
        stride: int = 1,
        full: bool = False,
        fields: object = None,
        uniform: bool = False,
        threads: int = 1,
    ) -> Options:
        spec, uniform = self._spec, flag("uniform", uniform)
        if beta is not None:
            if uniform:
                raise SchemaError("a uniform sample has no weights: give beta or uniform, not both")
            beta = real_number("beta", beta, 0, 1)
        along_columns: Set[int] = frozenset()
        if along is not None:
            names = None if fields is None else field_names(fields)
            along_columns = picked_along(spec.fields, names, field_names(along, "along"))
        columns = range(len(self._storage.form.columns))
        options = Options(
            whole_number("n_step", n_step, 1, MAX_WINDOW),
            real_number("gamma", gamma, 0, 1),
            beta if beta is not None else spec.priority.beta if spec.priority else 0.0,
            0 if length is None else whole_number("length", length, 1, MAX_WINDOW),
            whole_number("burn_in", burn_in, 0, MAX_WINDOW),
            whole_number("stride", stride, 1, MAX_WINDOW),
            flag("full", full),
            spec.priority is not None and not uniform,
            _within_quota(whole_number("threads", threads, 1, MAX_THREADS)),
            self._storage.picking(fields),
            bytes(number in along_columns for number in columns) if along_columns else None,
        )
        if options.full:
            check_full(spec, options.burn_in + options.length)
        self.check_sampling(options.n_step, length is not None, beta, along_columns)
        return options

    def check_sampling(
        self, n_step: int, sequences: bool, beta: float | None, along: Set[int] = frozenset()
    ) -> None:
        """Refuses a way of sampling that the buffer was not described for."""
        if (
            kind := (n_step > 1, sequences, beta is not None, frozenset(along))
        ) not in self._kinds_checked:
            check_sampling(self._spec, n_step=n_step, sequences=sequences, beta=beta, along=along)
            self._kinds_checked.add(kind)

    def check_writers(self) -> PeerStatus:
        """Returns the writers' status, and raises the errors that apply even if there are rows."""
        state = self._state
        state.session.check_open()
        state.check_not_halted()
        if (status := state.role_tables["writers"].status()) is PeerStatus.DIED:
            raise state.death_of("writers")
        return status

    def check_continuity(self, *, whole_episodes: bool = False) -> None:
        """Raises if most of the steps held do not join up.

        `sample_episodes` accepts the jumps that a normaliser causes. So with ``whole_episodes``,
        this raises only if the rows seem to mix several trajectories.
        """
        if not (counts := self._storage.native.count_jumps()):
            return
        with importing:
            from shmbuf.buffers.replay.continuity import disjoint_error, interleaves_trajectories

        if whole_episodes:
            if not self._only_drifts.expired:
                return
            if not interleaves_trajectories(self._storage):
                self._only_drifts = Deadline(_DRIFT_TRUSTED_SECONDS)
                return
        raise disjoint_error(self._storage, self._state.key, *counts)

    def draw_at_once(self, attempt: Callable[[bool], _Result | int], rows: int) -> _Result | None:
        """Makes one attempt without waiting. Returns None if the caller must go through `draw`."""
        pacer = self._pacer
        if pacer and pacer.reader_wait_reason(rows, take_turns=True):
            return None
        if isinstance(result := attempt(False), int):
            return None
        if pacer:
            self._state.wake("writers")
            if pacer.leave_queue(served=True):
                self._state.wake("readers")
        return result

    def draw(
        self,
        attempt: Callable[[], _Result | int],
        rows: int,
        deadline: Deadline,
        on_starved: Callable[[str], None] = lambda reason: None,
        options: Options | None = None,
    ) -> _Result:
        """Calls ``attempt`` until it gives a result, and not an int that says why it could not."""
        self._state.serve_as("readers")
        if self._pacer is None:
            return self._draw(attempt, rows, deadline, on_starved, options)
        served = False
        try:
            result, served = self._draw(attempt, rows, deadline, on_starved, options), True
            self._state.wake("writers")
            return result
        finally:
            if self._pacer.leave_queue(served=served):
                self._state.wake("readers")

    def _draw(
        self,
        attempt: Callable[[], _Result | int],
        rows: int,
        deadline: Deadline,
        on_starved: Callable[[str], None],
        options: Options | None,
    ) -> _Result:
        state, all_bad = self._state, None
        while True:
            seen, status = state.signal("readers"), self.check_writers()
            outcome, reason = _native.STARVED, self._below_min_size()
            paced = "" if reason else self._paced(rows, status, deadline)
            if not (reason := reason or paced):
                if not isinstance(result := attempt(), int):
                    return result
                self._storage.raise_if_broken(outcome := result)
                if outcome == _native.DISJOINT:
                    self.check_continuity()
                    continue  # it did not raise, so enough good rows have come meanwhile
                reason = WAIT_REASONS.get(outcome, WAIT_REASONS[_native.STARVED])
                reason += options.why_starved() if options and outcome == _native.STARVED else ""
            if outcome == _native.ALL_BAD:
                all_bad = all_bad or Deadline(_ALL_BAD_PATIENCE_SECONDS)
                if all_bad.expired or deadline.expired or status is PeerStatus.LEFT:
                    raise state.all_bad("row")
            elif outcome != _native.UNFINISHED:
                all_bad = None
            if outcome in (_native.STARVED, _native.ALL_BAD):
                self._raise_if_no_writer(status, bool(paced), deadline)
                on_starved(reason)
                # Each look at a buffer full of bad rows is a pass over all of it.
                seen = state.signal("readers") if all_bad else seen
                if not deadline.expired:
                    state.wait("readers", seen, min(deadline.left, _STARVED_POLL_SECONDS))
                    continue
            if deadline.expired and outcome != _native.NEEDS_UPKEEP:
                left = "; its writers have all left" if status is PeerStatus.LEFT else ""
                kind = Unfinished if outcome == _native.UNFINISHED else Timeout
                raise kind(*state.timed_out(deadline, reason + left).args)

    def _paced(self, rows: int, status: PeerStatus, deadline: Deadline) -> str:
        if self._pacer is None:
            return ""
        reason = self._pacer.reader_wait_reason(rows, take_turns=status is PeerStatus.PRESENT)
        if reason and not deadline.expired:
            self._pacer.queue(rows)
        return reason

    def _raise_if_no_writer(self, status: PeerStatus, paced: bool, deadline: Deadline) -> None:
        self._state.session.check_owner()
        self._state.check_newcomers("writers", status)
        # Another writer may come after the last has left. So a call with a timeout goes on waiting,
        # unless it is pacing that holds it back.
        if status is PeerStatus.LEFT and (paced or deadline.timeout == math.inf):
            raise self._state.departure_of("writers")
        if self._pacer and not paced and self._pacer.grant_a_step():
            self._state.wake("writers")

    def _below_min_size(self) -> str:
        if self.reached_min_size:
            return ""
        if (held := self._storage.native.totals()[0]) >= self._spec.min_size:
            self.reached_min_size = True
            return ""
        with importing:
            from shmbuf.buffers.replay.losses import shortfall_hint

        hint = shortfall_hint(self._storage)
        return f"it holds {held:,} valid rows, and min_size is {self._spec.min_size:,}{hint}"
