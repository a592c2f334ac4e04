"""The replay buffer, as its writers and readers use it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import Handle
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.ids import id_vector
from shmbuf.buffers.replay.sampler import Options, seeds
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.replay.writer import Addition, require_priorities
from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.peers.arena_ref import ArenaRef
from shmbuf.spec.fields import for_each_step, leaves, nest, path_name
from shmbuf.spec.specs import ReplaySpec, check_pacing
from shmbuf.support.arguments import real_number, whole_number
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from shmbuf.buffers.replay.cursor import Cursor
    from shmbuf.buffers.replay.export import Export

_MOST_KNOWN_OPTIONS = 64
_CONSTANTS = {int, float, bool, str, tuple, frozenset, type(None)}


class Replay(Handle, _native.Adder):
    """A replay buffer, from `Arena.replay`. Its first `add` claims a lane."""

    __module__ = "shmbuf"

    def __init__(self, ref: ArenaRef, key: str, lane: int | None, seed: int | None) -> None:
        super().__init__(ref, key)
        self._named_lane = lane
        self._seeds = seeds(seed)
        # The native objects, once calls may go straight to them. They refuse when they need
        # attention: after a fork, after closing, and ten times a second.
        self._writer = None
        self._store: _native.Store | None = None
        self._last_size = 0  # of a sample that has passed every check
        self._known_options: dict[tuple[Any, ...], Options] = {}  # by the arguments given
        # Where the rows of an exported chunk were rearranged: the first id, and each row's place.
        self._last_places: tuple[int, NDArray[np.intp]] | None = None
        self._seeded_in = _native.fork_depth()

    def _arguments(self) -> tuple[Any, ...]:
        return self._named_lane, None

    def _state(self) -> ReplayState:
        if self._seeded_in != _native.fork_depth():
            # A forked child must not repeat its parent's random numbers.
            self._seeded_in, self._seeds = _native.fork_depth(), seeds(None)
        return ReplayState.of(self._ref.session(), self._key)

    def _storage(self) -> ReplayStorage:
        return self._state().storage

    def _observing(self) -> ReplayState:
        """Returns the state, for a call that a monitor might make."""
        state = self._state()
        state.session.note_onlooker()
        return state

    @property
    def spec(self) -> ReplaySpec:
        return self._state().spec

    def __len__(self) -> int:
        """The valid rows held."""
        return self._observing().storage.native.totals()[0]

    def __bool__(self) -> bool:
        return True

    @property
    def added(self) -> int:
        """The valid rows ever added, by all writers."""
        return self._observing().storage.native.totals()[1]

    @property
    def last_ids(self) -> NDArray[np.int64]:
        """The id of each row that this handle's last `add` was given, valid or not."""
        first, rearranged = self._first_id, self._last_places
        places = (
            rearranged[1] if rearranged and rearranged[0] == first else np.arange(self._id_count)
        )
        return np.asarray(first + self._id_step * places, np.int64)

    @_native.with_fast_path
    def add(
        self,
        rows: Mapping[str, Any],
        *,
        valid: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one or more whole steps.

        Args:
            rows: A value for each field, with rows along axis 0. Step ``t`` of env ``e`` is at
                ``t * envs_per_writer + e``.
            valid: A bool for each row. A row that is not valid takes room, and is never sampled.
            priority: A number for each row. By default a row gets the highest so far.
            timeout: The most seconds to wait. Only pacing, or a store's disk, makes this wait.

        Raises:
            SchemaError: A name or a shape is wrong, or a value does not fit its field.
            NoFreeLane: Other live processes hold all the lanes.
            BudgetExceeded: There is no memory for compressed values or final observations, and the
                buffer is not elastic. The message says how many of the rows were added.
            Timeout: Pacing or a slow disk held the rows back for that long.
            OSError: The store cannot be written, as when its disk is full. No row is lost.
            Closed: The arena has been closed.
        """
        self._add_slow(rows, valid, priority, False, timeout)

    @_native.with_fast_path
    def add_one(
        self,
        row: Mapping[str, Any],
        *,
        valid: bool = True,
        priority: float | None = None,
        timeout: float | None = None,
    ) -> None:
        """Adds one row, whose values have no leading axis. Otherwise it is as `add`."""
        self._add_slow(row, [valid], priority, True, timeout)

    def _add_slow(
        self,
        rows: object,
        valid: object,
        priority: object,
        single: bool,
        timeout: float | None,
        outlasts_disk: bool = False,
    ) -> None:
        state = self._state()
        addition = Addition(state, rows, valid, priority, single)
        state.session.check_owner()
        deadline = Deadline(None if outlasts_disk else timeout)
        while True:
            writer = state.writer(self._named_lane)
            state.wait_to_add(timeout)
            # Another thread may have released the lane meanwhile.
            if (
                outcome := writer.add(addition, self, deadline.left)
            ) != _native.NEEDS_UPKEEP or not writer.released:
                break
            addition = Addition(state, rows, valid, priority, single)
        if isinstance(outcome, int):
            state.session.check_open()
            state.storage.raise_if_broken(outcome)
            raise SchemaError("another thread reshaped the rows while they were being added")
        self._first_id, self._id_step, self._id_count = outcome
        self._last_places = None if addition.places is None else (outcome[0], addition.places)
        if state.spec.pacing:
            state.wake("readers")
        # Rows that follow an exported chunk must come here too, to be cut off from it.
        self._writer = writer.native if addition.chunk is None else None

    def break_episodes(self) -> None:
        """Says that this writer's envs were reset without an end flag. No window will span that."""
        self._state().writer(self._named_lane).native.cut()

    def release_lane(self) -> None:
        """Lets another process write this handle's lane, whose rows stay.

        It is a break in time, as at `break_episodes`. The next `add` claims a lane again.
        """
        self._state().release_lane(self._named_lane)

    def sample(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        along: Collection[str] | None = None,
        beta: float | None = None,
        fields: Collection[str] | None = None,
        uniform: bool = False,
        threads: int = 1,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws rows with replacement, once the buffer holds ``min_size``.

        Args:
            batch_size: The number of rows.
            n_step: The most steps in each row's window. The reward is their discounted sum. The
                next observation and the end flags are the last step's, and all else the first's.
            gamma: The discount in that sum.
            along: Fields, or groups, to give for every step of the window, shaped
                ``(batch_size, n_step, ...)``. Where a window is cut short they are padded with
                zeros, and ``batch.mask`` is false. A reward that is named here is not summed.
            beta: The exponent of the importance weights. The default is that of the `Priority`.
            fields: The only fields, or groups, to copy.
            uniform: Whether to ignore the priorities.
            threads: How many threads share the copying. They change no result.
            out: Arrays to fill, such as an earlier batch.
            timeout: The most seconds to wait for rows.

        Returns:
            The rows, which are the caller's to keep.

        Raises:
            SchemaError: An option is invalid or does not suit the spec, or most of the buffer's
                steps do not join up into windows.
            Timeout: No rows could be sampled for that long.
            CorruptSegment: A file of the store is damaged or missing.
            PeerDied: The last writer has died.
            BadValue: The guard has halted the run, or every row is in quarantine.
            Closed: The arena has been closed, or its writers have left while this waits for rows.
        """
        names = fields if fields is None else _names(fields)
        along_names = along if along is None else _names(along)
        given = (n_step, gamma, along_names, names, uniform, threads, beta is None)
        try:
            options = self._known_options[given]
        except (KeyError, TypeError):  # new, or with an array in it
            options = self._state().sampler.options(
                n_step,
                gamma,
                beta,
                None,
                0,
                along=along_names,
                fields=names,
                uniform=uniform,
                threads=threads,
            )
            self._remember(given, options)
        return self._sample(batch_size, options, beta, out, timeout)

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        burn_in: int = 0,
        stride: int = 1,
        full: bool = False,
        beta: float | None = None,
        fields: Collection[str] | None = None,
        uniform: bool = False,
        threads: int = 1,
        out: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Draws runs of one env's steps, shaped ``(batch_size, burn_in + length, ...)``.

        The drawn row, which ``ids`` names, is at index ``burn_in``. Steps outside its episode are
        zero, false in ``mask`` and -1 in ``step_ids``; ``full`` draws only runs with none. With
        ``stride``, the drawn row is step 0, ``stride``, ``2 * stride`` and so on of its episode.
        The other options are those of `sample`.
        """
        names = fields if fields is None else _names(fields)
        length = length if type(length) is int else whole_number("length", length)
        given = (length, burn_in, stride, full, names, uniform, threads, beta is None)
        try:
            options = self._known_options[given]
        except (KeyError, TypeError):
            options = self._state().sampler.options(
                n_step=1,
                gamma=1.0,
                beta=beta,
                length=length,
                burn_in=burn_in,
                stride=stride,
                full=full,
                fields=names,
                uniform=uniform,
                threads=threads,
            )
            self._remember(given, options)
        return self._sample(batch_size, options, beta, out, timeout)

    def _sample(
        self,
        batch_size: int,
        options: Options,
        beta: float | None,
        out: Mapping[str, Any] | None,
        timeout: float | None,
    ) -> Batch:
        # One seed for each call, whichever path it takes, so that timing cannot change the draws.
        store, stream = self._store, self._seeds
        seed = next(stream)
        arrays = out._fields if type(out) is Batch else out
        result = store and store.sample(batch_size, seed, options, beta, arrays, False, timeout)
        if type(result) is tuple:
            batch = Batch(*result)
        else:
            batch = self._sample_slowly(batch_size, (stream, seed), options, beta, out, timeout)
        if type(out) is Batch:
            out._take_extras(batch)
        return batch

    def _sample_slowly(
        self,
        batch_size: int,
        seeded: tuple[Iterator[int], int],
        options: Options,
        beta: float | None,
        out: Mapping[str, Any] | None,
        timeout: float | None,
    ) -> Batch:
        state, batch_size = self._state(), whole_number("batch_size", batch_size)
        seed = seeded[1] if self._seeds is seeded[0] else next(self._seeds)
        native, arrays = state.storage.native, out._fields if type(out) is Batch else out

        def attempt(checked_peers: bool = True) -> tuple[Any, ...] | int:
            nonlocal arrays
            result = native.sample(batch_size, seed, options, beta, arrays, checked_peers, timeout)
            if result == _native.NEEDS_CONVERSION:
                arrays = _checked_outputs(state, out, batch_size, options)
                result = native.sample(
                    batch_size, seed, options, beta, arrays, checked_peers, timeout
                )
            return result

        if self._last_size == batch_size and (
            drawn := state.sampler.draw_at_once(attempt, batch_size)
        ):
            return Batch(*drawn)
        deadline = Deadline(timeout)
        beta = None if beta is None else real_number("beta", beta, 0, 1)
        check_pacing(state.spec, batch_size)
        if out is not None and not state.sampler.reached_min_size:
            arrays = _checked_outputs(state, out, batch_size, options)  # before any wait
        if options.by_priority:
            state.sampler.own_priorities()
        drawn = self._draw(state, attempt, batch_size, deadline, options)
        self._store, self._last_size = None if state.spec.pacing else native, batch_size
        return Batch(*drawn)

    def _remember(self, given: tuple[Any, ...], options: Options) -> None:
        """Spares later calls with those arguments their checks."""
        if len(self._known_options) >= _MOST_KNOWN_OPTIONS:
            self._known_options.clear()
        if all(type(part) in _CONSTANTS or isinstance(part, np.number) for part in given):
            self._known_options[given] = options

    def _draw(
        self,
        state: ReplayState,
        attempt: Any,
        rows: int,
        deadline: Deadline,
        options: Options | None = None,
    ) -> Any:
        try:
            return state.sampler.draw(attempt, rows, deadline, options=options)
        finally:
            state.tell_of_findings()

    def sample_episodes(self, min_steps: int, *, timeout: float | None = None) -> list[Batch]:
        """Draws whole episodes, each as likely as any other, until they hold ``min_steps``."""
        state, min_steps = self._state(), whole_number("min_steps", min_steps)
        state.sampler.check_sampling(n_step=1, sequences=True, beta=None)
        check_pacing(state.spec, min_steps)
        storage, deadline = state.storage, Deadline(timeout)
        episodes: list[Batch] = []

        def attempt() -> list[Batch] | int:
            state.sampler.check_continuity(whole_episodes=True)
            steps = sum(len(episode.ids) for episode in episodes)
            while steps < min_steps:
                chosen = storage.native.choose_episodes(
                    next(self._seeds), min_steps - steps, deadline.left
                )
                if isinstance(chosen, int):
                    return chosen
                for _ in chosen[1:]:  # each has used a seed
                    next(self._seeds)
                for first_id, length in chosen:
                    episode = storage.fetch(storage.episode_ids(first_id, length), None, deadline)
                    if len(episode.ids) < length:
                        return _native.OVERTAKEN
                    episodes.append(episode)
                    steps += length
            state.control.add(words.DELIVERED, steps)
            return episodes

        self._draw(state, attempt, min_steps, deadline)
        return episodes

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Sets the priorities of rows.

        Args:
            ids: A vector of ids, such as a batch's. Those of a mixed batch that belong to another
                buffer are passed over.
            priorities: One number for each id, such as a TD error. Its magnitude is used.

        Returns:
            How many of this buffer's ids name a row that can never be sampled, because it has been
            overwritten, is invalid or in quarantine, or has lost the frames of its stack.

        Raises:
            SchemaError: The buffer has no priorities, a priority is not finite, or the ids are not
                a batch's. Nothing is changed.
        """
        store = self._store
        late = None if store is None else store.update_priorities(ids, priorities)
        if late is None:
            ids = id_vector(ids, self._storage)
            priorities = values.priorities("priorities", priorities, len(ids))
            late = None if store is None else store.update_priorities(ids, priorities)
        while late is None or late < 0:  # it is no sampler yet, or the tree is still catching up
            state = self._state()
            require_priorities(state.spec)
            state.sampler.own_priorities()
            late = state.storage.native.update_priorities(ids, priorities)
        if late and late == np.size(ids):  # nothing was changed, and the ids may have been cut
            id_vector(ids, self._storage)
        return late

    def update(self, ids: ArrayLike, values: Mapping[str, Any]) -> int:
        """Gives rows new values for some or all of their mutable fields.

        Under quarantine a row keeps its old values if a new one is bad.

        Args:
            ids: Ids of any shape, such as a batch's ``step_ids``. An id of -1 is passed over, and
                so are those of a mixed batch that belong to another buffer.
            values: Arrays by field, each with the shape of ``ids`` before its field's.

        Returns:
            How many of this buffer's ids name a row that can never be read, because it has been
            overwritten, is invalid or in quarantine, or has lost the frames of its stack.

        Raises:
            SchemaError: A field is not mutable, a value does not fit it, or the ids are not a
                batch's. Nothing is changed.
            Timeout: Too many other peers are stopped inside `update`.
        """
        with importing:
            from shmbuf.buffers.replay.updates import update_rows

        state = self._state()
        late = update_rows(state, ids, values)
        state.tell_of_findings()
        return late

    def get(self, ids: ArrayLike, *, fields: Collection[str] | None = None) -> Batch:
        """Reads rows by their ids.

        Args:
            ids: A vector of ids. Those of a mixed batch that belong to another buffer are passed
                over.
            fields: The only fields, or groups, to copy.

        Returns:
            Those of the rows that can still be sampled. Its ``ids`` tell which.

        Raises:
            SchemaError: The ids are not a batch's, or a field is unknown.
            BadValue: The guard has halted the run.
        """
        state = self._state()
        state.check_not_halted()
        wanted, picked = id_vector(ids, self._storage).copy(), state.storage.picking(fields)
        batch = state.storage.fetch(wanted, picked)
        state.tell_of_findings()
        return batch

    def cursor(self) -> Cursor:
        """The place after the rows added so far, for ``export(since=)``. It can be pickled."""
        with importing:
            from shmbuf.buffers.replay.export import cursor_at_end

        return cursor_at_end(self._state())

    def export(
        self,
        *,
        chunk_rows: int | None = None,
        since: Cursor | None = None,
        fields: Collection[str] | None = None,
    ) -> Export:
        """The rows that can be sampled, lane by lane and oldest first, in chunks of up to 16 MiB.

        With ``since``, only those added after that cursor. The iterator's ``cursor`` is where to
        go on, and its ``missed`` counts the valid rows that it had to leave out, such as those that
        aged out unread. `add` takes a chunk as it is, and keeps each env's steps in order.
        """
        with importing:
            from shmbuf.buffers.replay.export import Export

        return Export(self._state, chunk_rows, since, fields)


def _names(fields: object) -> object:
    """A list of names in a form that cannot change, which is checked when it is first seen."""
    return tuple(fields) if type(fields) is list and fields else fields


def _checked_outputs(
    state: ReplayState, out: object, count: int, options: Options
) -> dict[str, Any]:
    leading = (count, options.burn_in + options.length) if options.length else (count,)
    fields, arrays = dict(leaves(state.storage.sampled_fields(options.picked))), []
    for column in compress(state.storage.form.columns, options.along or b""):
        fields[column.path] = for_each_step(column.sampled, options.n_step)
    try:
        given = list(values.matched(nest(fields.items()), out))
    except SchemaError as error:
        raise SchemaError(f"out must have the fields that fields= picks, or all: {error}") from None
    for path, field, value in given:
        if not (array := values.destination(path, field, value, leading)).flags.carray:
            raise SchemaError(f"out[{path_name(path)!r}] must be C-contiguous and aligned")
        arrays.append((path, array))
    return nest(arrays)
