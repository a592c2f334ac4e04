"""The replay buffer, as its writers and readers use it.

Most calls go straight to the native code. When that declines one, `writer` checks the rows to add,
and `drawing` checks the arguments of a sample and waits for it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import Handle
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.drawing import draw_batch, draw_episodes
from shmbuf.buffers.replay.ids import id_vector
from shmbuf.buffers.replay.sampler import Options, seeds
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.buffers.replay.writer import Addition, require_priorities
from shmbuf.errors import SchemaError
from shmbuf.peers.arena_ref import ArenaRef
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.arguments import whole_number
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import importing

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from shmbuf.buffers.replay.cursor import Cursor
    from shmbuf.buffers.replay.export import Export

_MOST_KNOWN_OPTIONS = 64
_CONSTANTS = {int, float, bool, str, tuple, frozenset, type(None)}


class Replay(Handle, _native.Adder):
    """A handle of a replay buffer, from `Arena.replay`.

    Actors `add` rows, and learners `sample` them. A process takes a lane at its first `add`, and
    keeps it until it closes the arena or calls `release_lane`. ``len(replay)`` is the number of
    valid rows held.
    """

    __module__ = "shmbuf"

    def __init__(self, ref: ArenaRef, key: str, lane: int | None, seed: int | None) -> None:
        super().__init__(ref, key)
        self._named_lane = lane
        self._seeds = seeds(seed)
        # Once these are set, `add` and `sample` call the native code directly. It declines a call
        # when Python has checks to make: after a fork, after closing, and ten times a second.
        self._writer = None
        self._native_storage: _native.Storage | None = None
        self._last_size = 0  # the last batch size that passed every check
        self._known_options: dict[tuple[Any, ...], Options] = {}  # by the arguments given
        # Set if the last `add` rearranged an exported chunk: the first id, and each row's place.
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
        """The `ReplaySpec` that the buffer was allocated with."""
        return self._state().spec

    def __len__(self) -> int:
        """Returns the number of valid rows held, including any that are in quarantine."""
        return self._observing().storage.native.totals()[0]

    def __bool__(self) -> bool:
        return True

    @property
    def added(self) -> int:
        """The number of valid rows that were ever added, by all the writers."""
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
        """Adds one or more whole steps. Once the buffer is full, they replace its oldest rows.

        Args:
            rows: An array, a tensor or a list for every field, nested as the fields are, with the
                rows along axis 0. Step ``t`` of env ``e`` is row ``t * envs_per_writer + e``.
                Values are cast to their field's dtype, but floats are never cast to integers, and
                nothing is broadcast.
            valid: A bool for each row. Pass False for a row that must never be sampled, such as the
                one that follows an autoreset. It still takes up room.
            priority: A number for each row, if the buffer has priorities. By default a row gets the
                highest priority so far.
            timeout: The most seconds to wait for pacing, for a store's disk, or for the owner to
                free memory that a growing buffer needs.

        Raises:
            SchemaError: A name or a shape is wrong, or a value does not fit its field's dtype.
                Nothing was added.
            NoFreeLane: Other live processes hold all the lanes, or the one that was asked for.
            BudgetExceeded: There is no memory for compressed values or final observations, and the
                buffer is not elastic. The message says how many of the rows were added.
            Timeout: Pacing, a slow disk or a stopped owner held the rows back for too long.
            OSError: The store cannot be written, as when its disk is full. No earlier row is lost,
                and the message says how many of these rows were added.
            PeerDied: The arena's owner has died, or pacing waits for a learner that has died.
            Closed: The arena has been closed, or pacing waits for a learner that has left.

        Example:
            One step of four envs:

            >>> fields = {"obs": shmbuf.Field(17), "reward": shmbuf.Field()}
            >>> specs = {"replay": shmbuf.ReplaySpec(fields, 10_000, envs_per_writer=4)}
            >>> with shmbuf.allocate(None, specs) as arena:
            ...     replay = arena.replay()
            ...     replay.add({"obs": np.zeros((4, 17)), "reward": [0.0, 1.0, 0.0, 0.5]})
            ...     len(replay)
            4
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
        """Adds one row, to a buffer with ``envs_per_writer=1``.

        Args:
            row: A value for every field, with that field's own shape and no axis of rows.
            valid: False if the row must never be sampled.
            priority: The row's priority, as for `add`.
            timeout: The most seconds to wait, as for `add`.

        Raises:
            ShmbufError: The same errors as `add`.
        """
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
        # After an exported chunk the next `add` must take this path too, which puts a break between
        # them.
        self._writer = writer.native if addition.chunk is None else None

    def break_episodes(self) -> None:
        """Tells the buffer that all of this writer's envs were reset without an end flag.

        No n-step return, sequence or frame stack will then join the rows before this call to those
        after it.

        Raises:
            NoFreeLane: This process has no lane yet, and other live processes hold them all.
        """
        self._state().writer(self._named_lane).native.cut()

    def release_lane(self) -> None:
        """Gives up this handle's lane, so that another process can write to it. Its rows stay.

        Call it at the end of each task in a pool of workers. It breaks the episodes, as
        `break_episodes` does. The next `add` takes a lane again.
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
        """Draws random rows, with replacement. It waits until the buffer holds ``min_size`` rows.

        Rows are drawn uniformly from all the lanes, or by priority if the buffer has priorities.

        Args:
            batch_size: The number of rows.
            n_step: Makes each row an n-step transition, over at most this many steps. Its reward is
                their discounted sum. Its next observation and end flags are the last step's, and
                its other fields the first step's. It has fewer steps at the end of an episode, or
                among an env's newest rows, and ``batch.discounts`` allows for that. The spec must
                have ``episodes``.
            gamma: The discount in that sum, from 0 to 1.
            along: The names of fields or groups to give for each of the ``n_step`` steps, as for
                action chunks. They are shaped ``(batch_size, n_step, ...)``. Missing steps are
                zero, and False in ``batch.mask``. A reward that is named here is not summed.
            beta: The exponent of the importance weights. The default is that of the spec's
                `Priority`.
            fields: The names of the only fields or groups to copy. The default is all.
            uniform: Whether to ignore the priorities, as an evaluator may want to.
            threads: How many threads share the copying of a large sample. A seed gives the same
                rows for any number.
            out: Arrays to fill in place of new ones, by field. If it is an earlier batch, its
                ``ids`` and other attributes are replaced too.
            timeout: The most seconds to wait for rows.

        Returns:
            The rows, as C-contiguous arrays that are yours to keep.

        Raises:
            SchemaError: An option is invalid or does not suit the spec. Or windows are needed, and
                in most steps the observation is not the previous step's next observation.
            Timeout: No rows could be sampled in time. The message says why.
            PeerDied: The last writer has died, or the owner has died while this waits for rows.
            BadValue: The guard has halted the run, or every row is in quarantine.
            CorruptSegment: A file of the store is damaged or missing.
            Closed: The arena has been closed, or its writers have all left while this waits for
                rows.
            ShmbufError: More processes sample by priority than ``Priority(samplers=)`` allows.

        Example:
            >>> fields = {"obs": shmbuf.Field(17), "reward": shmbuf.Field()}
            >>> with shmbuf.allocate(None, {"replay": shmbuf.ReplaySpec(fields, 10_000)}) as arena:
            ...     replay = arena.replay(seed=0)
            ...     replay.add({"obs": np.zeros((100, 17)), "reward": np.ones(100)})
            ...     batch = replay.sample(256)
            >>> batch["obs"].shape, batch["reward"].shape, batch.ids.shape
            ((256, 17), (256,), (256,))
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
        """Draws random sequences of one env's consecutive steps, as for a recurrent policy.

        One row is drawn for each sequence, as in `sample`, and its neighbours come with it. A
        sequence never crosses the start or the end of an episode. The spec must have ``episodes``.

        Args:
            batch_size: The number of sequences.
            length: The number of steps from the drawn row on, including that row.
            burn_in: The number of further steps before the drawn row.
            stride: Draws only rows that are step 0, ``stride``, ``2 * stride`` and so on of their
                episode.
            full: Whether to draw only sequences that need no padding, in the burn-in either.
            beta: As for `sample`.
            fields: As for `sample`.
            uniform: As for `sample`.
            threads: As for `sample`.
            out: As for `sample`.
            timeout: The most seconds to wait for rows.

        Returns:
            A batch whose arrays are shaped ``(batch_size, burn_in + length, ...)``. The drawn row,
            which ``ids`` names, is at index ``burn_in``. Missing steps are padded with zeros. They
            are False in ``mask``, and -1 in ``step_ids``.

        Raises:
            ShmbufError: The same errors as `sample`.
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
        storage, stream = self._native_storage, self._seeds
        seed = next(stream)
        arrays = out._fields if type(out) is Batch else out
        result = storage and storage.sample(batch_size, seed, options, beta, arrays, False, timeout)
        if type(result) is tuple:
            batch = Batch(*result)
        else:
            state, batch_size = self._state(), whole_number("batch_size", batch_size)
            if self._seeds is not stream:  # this is a forked child, with seeds of its own
                seed = next(self._seeds)
            is_repeat = self._last_size == batch_size
            batch = draw_batch(state, batch_size, seed, options, beta, out, timeout, is_repeat)
            self._native_storage = None if state.spec.pacing else state.storage.native
            self._last_size = batch_size
        if type(out) is Batch:
            out._take_extras(batch)
        return batch

    def _remember(self, given: tuple[Any, ...], options: Options) -> None:
        """Caches checked options, so that later calls with the same arguments skip the checks."""
        if len(self._known_options) >= _MOST_KNOWN_OPTIONS:
            self._known_options.clear()
        if all(type(part) in _CONSTANTS or isinstance(part, np.number) for part in given):
            self._known_options[given] = options

    def sample_episodes(self, min_steps: int, *, timeout: float | None = None) -> list[Batch]:
        """Draws whole episodes, with replacement, until they have enough steps together.

        Each episode that the buffer holds from its start to its end is equally likely, whatever its
        length and its priorities. The spec must have ``episodes``.

        Args:
            min_steps: The least number of steps that the episodes must have together.
            timeout: The most seconds to wait for a complete episode.

        Returns:
            A batch for each episode, with its steps in order along axis 0.

        Raises:
            ShmbufError: The same errors as `sample`.
        """
        state, min_steps = self._state(), whole_number("min_steps", min_steps)
        return draw_episodes(state, min_steps, self._seeds, timeout)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Sets the priorities of rows.

        Args:
            ids: A vector of ids, such as ``batch.ids``. In a batch that mixes several buffers, the
                ids of the other buffers' rows are ignored.
            priorities: One number for each id, such as a TD error. Its absolute value is used.

        Returns:
            How many of the updates came too late, because their row can never be sampled again.
            Such a row has been overwritten, is invalid or in quarantine, or has lost the frames of
            its stack.

        Raises:
            SchemaError: The buffer has no priorities, a priority is not finite, or the ids cannot
                be a batch's. Nothing is changed.
            ShmbufError: More processes use the priorities than ``Priority(samplers=)`` allows.
        """
        storage = self._native_storage
        late = None if storage is None else storage.update_priorities(ids, priorities)
        if late is None:
            ids = id_vector(ids, self._storage)
            priorities = values.priorities("priorities", priorities, len(ids))
            late = None if storage is None else storage.update_priorities(ids, priorities)
        while late is None or late < 0:  # not yet a sampler, or the sum tree is behind
            state = self._state()
            require_priorities(state.spec)
            state.sampler.own_priorities()
            late = state.storage.native.update_priorities(ids, priorities)
        if late and late == np.size(ids):  # no id matched: raise if JAX cut them to 32 bits
            id_vector(ids, self._storage)
        return late

    def update(self, ids: ArrayLike, values: Mapping[str, Any]) -> int:
        """Gives rows new values for some or all of their mutable fields, such as recurrent states.

        A reader gets a row's old values or its new ones, and never a mix. Under the guard's
        quarantine, a row keeps its old values if a new one is bad.

        Args:
            ids: Ids of any shape, such as ``batch.ids`` or ``batch.step_ids``. An id of -1 is
                ignored. So are the ids of the other buffers' rows, in a batch that mixes several
                buffers.
            values: An array for each field to change, shaped ``(*ids.shape, *field.shape)``.

        Returns:
            How many of the updates came too late, because their row can never be read again. Such a
            row has been overwritten, is invalid or in quarantine, or has lost the frames of its
            stack.

        Raises:
            SchemaError: A field is not mutable, a value does not fit it, or the ids cannot be a
                batch's. Nothing is changed.
            Timeout: This call waited 10 s, because too many other processes are stopped inside
                `update`.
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
            ids: A vector of ids, such as ``batch.ids``. In a batch that mixes several buffers, the
                ids of the other buffers' rows are ignored.
            fields: The names of the only fields or groups to copy. The default is all.

        Returns:
            A batch with those of the rows that can still be sampled, so it may be shorter than
            ``ids``. Its own ``ids`` tell which rows it has.

        Raises:
            SchemaError: The ids cannot be a batch's, or a field is unknown.
            BadValue: The guard has halted the run.
            CorruptSegment: A file of the store is damaged or missing.
        """
        state = self._state()
        state.check_not_halted()
        wanted, picked = id_vector(ids, self._storage).copy(), state.storage.picking(fields)
        batch = state.storage.fetch(wanted, picked)
        state.tell_of_findings()
        return batch

    def cursor(self) -> Cursor:
        """Marks the position after the rows added so far.

        Returns:
            A cursor to pass to `export` as ``since``. It can be pickled, and used in any process.
        """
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
        """Reads every row that can be sampled, one lane after another and oldest first.

        To copy rows to another buffer, pass each chunk itself to that buffer's `add`, which keeps
        each env's steps in order. Writers may go on during an export.

        Args:
            chunk_rows: The most rows in one chunk. The default is about 16 MiB of rows. With
                episodes, it is rounded down to whole steps.
            since: A cursor. If you give one, only the rows that were added after it are read.
            fields: The names of the only fields or groups to copy. The default is all.

        Returns:
            An iterator that gives each chunk as a `Batch`. Its ``cursor`` is the position to go on
            from next time. Its ``missed`` counts the valid rows that it had to leave out, such as
            those that were overwritten before it came to them.

        Raises:
            SchemaError: A field is unknown, or the cursor is not from this buffer of this arena or
                store.
            CorruptSegment: While iterating, if a file of the store is damaged or missing.
        """
        with importing:
            from shmbuf.buffers.replay.export import Export

        return Export(self._state, chunk_rows, since, fields)


def _names(fields: object) -> object:
    """Turns a list of names into a tuple, so that it can be a key of the cache of options."""
    return tuple(fields) if type(fields) is list and fields else fields
