"""The `Arena` class, and `attach`."""

from __future__ import annotations

import functools
import os
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from shmbuf.buffers.base import BufferState, finding_listeners
from shmbuf.errors import SchemaError
from shmbuf.format.layout import Backing
from shmbuf.memory.names import Address, checked_name
from shmbuf.peers.arena_ref import ArenaRef, closed_on_failure, open_live
from shmbuf.peers.program_end import is_failure
from shmbuf.peers.session import Session
from shmbuf.spec.specs import KINDS, Specs
from shmbuf.support.arguments import FrozenMap, flag, resolve_directory, whole_number
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import importing
from shmbuf.support.text import listing, suggestion

if TYPE_CHECKING:
    from collections.abc import Callable

    from shmbuf.arena.stats import Peer, Stats
    from shmbuf.buffers.batches.handle import Batches
    from shmbuf.buffers.events import GuardEvent
    from shmbuf.buffers.exchange.handle import Exchange
    from shmbuf.buffers.replay.handle import Replay
    from shmbuf.buffers.ring.handle import Ring
    from shmbuf.buffers.weights.handle import Weights

_MAX_SEED = (1 << 128) - 1


class Arena:
    """The shared memory of one run, with all its buffers, from `allocate`, `attach` or `restore`.

    Its methods `replay`, `batches`, `ring`, `weights` and `exchange` return handles, through which
    you use the buffers. You can pass the arena or a handle to another process, under any start
    method. That process attaches when it first uses it.

    A ``with`` block closes the arena at its end. If the block ends with an error, the other
    processes are told that this one died.
    """

    def __init__(self, ref: ArenaRef) -> None:
        segment = ref.session().segment
        self.__setstate__((ref, segment.layout.backing, bool(segment.store)))

    def __getstate__(self) -> tuple[ArenaRef, Backing, bool]:
        return self._ref, self._backing, self._has_store

    def __setstate__(self, state: tuple[ArenaRef, Backing, bool]) -> None:
        self._ref, self._backing, self._has_store = state
        if self._has_store:
            _checkpoint_asker()

    @property
    def name(self) -> str:
        """The name by which other processes attach."""
        return self._ref.address.name

    @property
    def directory(self) -> str:
        """The directory that has the arena's file, such as ``/dev/shm``."""
        return self._ref.address.directory

    @property
    def backing(self) -> Backing:
        """Where the memory comes from: ``"shm"`` for a file in `directory`, or ``"anonymous"``."""
        return self._backing

    @property
    def specs(self) -> Specs:
        """Each buffer's spec, by its key. The mapping is read-only."""
        return FrozenMap(self._ref.session().segment.layout.specs)

    @property
    def closed(self) -> bool:
        """Whether this process has closed the arena."""
        return self._ref.closed

    def _key(self, kind: str, key: str | None) -> str:
        keys = [name for name, spec in self.specs.items() if isinstance(spec, KINDS[kind])]
        if key is None and len(keys) == 1:
            return keys[0]
        if key is not None and key in keys:
            return key
        kind_name = KINDS[kind].__name__
        if not keys:
            problem = f"no {kind_name}; its buffers are {listing(self.specs)}"
        elif key is None:
            problem = f"several {kind_name}s, so name one of {listing(keys)}"
        else:
            problem = f"no {kind_name} {key!r}, only {listing(keys)}.{suggestion(key, keys)}"
        raise SchemaError(f"arena {self.name!r} has {problem}")

    def replay(
        self, key: str | None = None, *, lane: int | None = None, seed: int | None = None
    ) -> Replay:
        """Returns a handle of a replay buffer, for adding and sampling.

        Args:
            key: The buffer's key in the specs. It is needed only if there are several replay
                buffers.
            lane: The lane that this handle writes, from 0 to ``writers - 1``. Give it so that a
                restarted actor goes on in its old lane. By default the first ``add`` takes a free
                one.
            seed: Makes this handle's sampling repeatable. The seed does not pass to another process
                with the handle.

        Returns:
            A new handle.

        Raises:
            SchemaError: The arena has no such replay buffer, or the buffer has no such lane.
        """
        with importing:
            from shmbuf.buffers.replay.handle import Replay

        key = self._key("replay", key)
        replay = Replay(self._ref, key, lane, _checked_seed(seed))
        if lane is not None:
            whole_number("lane", lane, 0, replay.spec.writers - 1)
        return replay

    def batches(
        self,
        key: str | None = None,
        *,
        timeout: float | None = None,
        copy: bool = False,
        seed: int | None = None,
    ) -> Batches:
        """Returns an endless iterator over the minibatches that a `BatchSpec` describes.

        Each item is one step of the learner, with ``updates_per_step`` minibatches. A thread
        samples the next step while you train on this one. A step never changes, however long you
        keep it.

        Args:
            key: The key of the `BatchSpec`. It is needed only if there are several.
            timeout: The most seconds to wait for each step.
            copy: Whether to copy each step to private memory, so that the thread can refill its
                shared memory at once.
            seed: Makes the sampling repeatable. A second call with the same seed goes on with the
                same stream of draws, and does not start it again.

        Returns:
            The iterator. `Batches` lists the errors that iterating can raise.

        Raises:
            SchemaError: The arena has no such `BatchSpec`, or an argument is invalid.

        Example:
            >>> specs = {
            ...     "replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17)}, 10_000),
            ...     "batches": shmbuf.BatchSpec("replay", batch_size=64, updates_per_step=2),
            ... }
            >>> with shmbuf.allocate(None, specs) as arena:
            ...     arena.replay().add({"obs": np.zeros((100, 17))})
            ...     batches = arena.batches(timeout=60)
            ...     for batch in next(batches):
            ...         print(batch["obs"].shape)
            (64, 17)
            (64, 17)
        """
        with importing:
            from shmbuf.buffers.batches.handle import Batches
            from shmbuf.buffers.batches.state import BatchesState

        key = self._key("batches", key)
        Deadline(timeout)
        if seed is not None:
            BatchesState.of(self._ref.session(), key).set_seed(_checked_seed(seed))
        return Batches(self._ref, key, timeout, flag("copy", copy))

    def ring(self, key: str | None = None) -> Ring:
        """Returns a handle of a ring, for writing and reading rollouts.

        Args:
            key: The ring's key in the specs. It is needed only if there are several rings.

        Returns:
            A new handle.

        Raises:
            SchemaError: The arena has no such ring.
        """
        with importing:
            from shmbuf.buffers.ring.handle import Ring

        return Ring(self._ref, self._key("ring", key))

    def weights(self, key: str | None = None) -> Weights:
        """Returns a handle of a set of weights, for publishing and reading them.

        Args:
            key: The key of the `WeightsSpec`. It is needed only if there are several.

        Returns:
            A new handle.

        Raises:
            SchemaError: The arena has no such weights.
        """
        with importing:
            from shmbuf.buffers.weights.handle import Weights

        return Weights(self._ref, self._key("weights", key))

    def exchange(self, key: str | None = None, *, client: int | None = None) -> Exchange:
        """Returns a handle of an exchange, on which clients call ``ask`` and a server ``gather``.

        Args:
            key: The exchange's key in the specs. It is needed only if there are several exchanges.
            client: The place that this handle asks from, from 0 to ``clients - 1``. Give it so that
                a restarted actor keeps its envs' numbers. By default the first ``ask`` takes a free
                place.

        Returns:
            A new handle. Each handle that asks is one client, so give each thread its own.

        Raises:
            SchemaError: The arena has no such exchange, or the exchange has no such place.
        """
        with importing:
            from shmbuf.buffers.exchange.handle import Exchange

        key = self._key("exchange", key)
        if client is not None:
            client = whole_number("client", client, 0, vars(self.specs[key])["clients"] - 1)
        return Exchange(self._ref, key, client)

    def _observing(self) -> Session:
        """Returns the session, for a call that only looks at the arena."""
        session = self._ref.session()
        session.note_onlooker()
        return session

    def peers(self) -> list[Peer]:
        """Lists the processes that are attached to the arena, and those that died while attached.

        Returns:
            A `Peer` for each, in the order in which they attached. Processes that left normally are
            not listed.
        """
        with importing:
            from shmbuf.arena.stats import read_peers

        return read_peers(self._observing().segment)

    @overload
    def stats(self, *, flat: Literal[False] = False) -> Stats: ...
    @overload
    def stats(self, *, flat: Literal[True]) -> dict[str, float]: ...
    def stats(self, *, flat: bool = False) -> Stats | dict[str, float]:
        """Reads the counters of every buffer and of the guard.

        Args:
            flat: Whether to return only the numbers, in one dict for TensorBoard or W&B.

        Returns:
            A `Stats`. With ``flat``, a dict of floats with keys such as ``"replay/held"`` and
            ``"guard/findings"``.
        """
        with importing:
            from shmbuf.arena.stats import flatten, read_stats

        stats = read_stats(self._observing())
        return flatten(stats) if flat else stats

    def guard_events(self, *, start: int = 0) -> list[GuardEvent]:
        """Lists the bad values that have been found. If a dump is being written, it waits for that.

        Args:
            start: The ``number`` of the first event to return, so that you can ask for new ones
                only.

        Returns:
            The events, oldest first. The arena keeps the very first event and the latest 1,024.
        """
        with importing:
            from shmbuf.buffers.events import read_events
            from shmbuf.guard.dumper import await_dump

        session = self._observing()
        await_dump(session)
        return read_events(session.segment, whole_number("start", start, 0))

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = 60) -> None:
        """Writes the arena's contents to a snapshot file, which `restore` reads.

        Writers may go on meanwhile. The file appears at ``path`` only once it is complete. It
        replaces an earlier snapshot there, unless a replay buffer has lost most of its rows since.
        That snapshot is then kept beside the new one, with ``.earlier-N`` added to its name.

        Every call writes all the data. For regular checkpoints, use a store and `checkpoint`.

        Args:
            path: The snapshot's file. Missing directories are made.
            timeout: The most seconds to go on retrying data that is overwritten faster than it can
                be copied. It does not limit the writing itself.

        Raises:
            OSError: The file cannot be written, or ``path`` holds something other than a snapshot.
                The error is also a `ShmbufError`, and what was at ``path`` is untouched.
            Timeout: The retries took longer than ``timeout``.
        """
        with importing:
            from shmbuf.guard.settings import read_settings
            from shmbuf.persistence.saving import save

        session = self._observing()
        save(session, read_settings(session.segment), path, timeout)

    def checkpoint(self, timeout: float | None = None) -> int:
        """Makes the arena's present state durable in its store, so that a run can resume from it.

        The rows are already on disk, apart from the newest, so this writes only what has changed.
        Writers may go on meanwhile. Any thread, signal handler or attached process may call it. The
        store keeps the newest two checkpoints.

        Args:
            timeout: The most seconds to wait for the disk.

        Returns:
            The checkpoint's number. Save it with your model, and pass it to `allocate` as
            ``resume``.

        Raises:
            SchemaError: The arena has no store.
            OSError: The store cannot be written. The error is also a `ShmbufError`.
            Timeout: It took longer than ``timeout``. The last number returned is still good.
            PeerDied: The arena has no owner, and only the owner writes to the store.

        Example:
            >>> specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17)}, 10_000)}
            >>> with shmbuf.allocate("run7", specs, store="runs/7") as arena:
            ...     arena.replay().add({"obs": np.zeros((100, 17))})
            ...     number = arena.checkpoint()
            ...     arena.replay().add({"obs": np.zeros((50, 17))})
            >>> with shmbuf.allocate("run7", specs, store="runs/7", resume=number) as arena:
            ...     len(arena.replay())
            100
        """
        return _checkpoint_asker()(self._ref.session(), timeout)

    def close(self) -> None:
        """Detaches this process from the arena. Calling it again does nothing.

        The arena's handles then raise `Closed`. Batches and other arrays that you have read stay
        valid.

        When the owner closes an arena that is not kept, the name is removed, and the other
        processes' adds and waits raise `Closed`. An owner with a store first writes all that the
        store lacks, for ``resume="latest"``.

        Raises:
            OSError: The store could not be written, so it lacks the latest rows, priorities or
                weights. The arena is closed all the same, and its checkpoints are still good.
                If `checkpoint` or ``add`` has already raised the failure, it is only logged.
        """
        if unsaved := self._ref.close():
            raise unsaved

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (unsaved := self._ref.close(by_error=is_failure(error))) and error is None:
            raise unsaved

    def __repr__(self) -> str:
        return f"<shmbuf.Arena {self.name!r}{' (closed)' if self.closed else ''}>"


def attach(
    name: str,
    *,
    timeout: float | None = 0,
    directory: str | os.PathLike[str] | None = None,
    other_users: bool = False,
) -> Arena:
    """Attaches this process to an arena that another process has allocated.

    Args:
        name: The name that was given to `allocate`.
        timeout: The most seconds to wait for the arena to appear. By default it does not wait.
        directory: The arena's directory, if the owner gave one to `allocate`.
        other_users: Whether to accept an arena that belongs to another user. Set it only if you
            trust that user.

    Returns:
        The arena. Closing it detaches only this process.

    Raises:
        NotFound: No such arena appeared in time, or this process may not use it. An arena whose
            owner has died counts as absent, unless it is kept.
        CorruptSegment: The file is damaged, or was made by another release of shmbuf.

    Example:
        >>> specs = {"replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17)}, 10_000)}
        >>> owner = shmbuf.allocate("run7", specs)  # in the learner
        >>> with shmbuf.attach("run7", timeout=30) as arena:  # in an actor
        ...     arena.replay().add({"obs": np.zeros((100, 17))})
        >>> len(owner.replay())
        100
        >>> owner.close()
    """
    address = Address(resolve_directory(directory), checked_name(name))
    session = Session(open_live(address, timeout, other_users))
    with closed_on_failure(ArenaRef.of(session, other_users)) as ref:
        session.join()
    return Arena(ref)


@functools.cache
def _checkpoint_asker() -> Callable[[Session, float | None], int]:
    """An arena with a store loads this at once, since an import in a signal handler could hang."""
    with importing:
        from shmbuf.persistence.checkpoint.requests import ask_for_checkpoint

    return ask_for_checkpoint


def _start_dump(state: BufferState[Any]) -> None:
    with importing:
        from shmbuf.guard.dumper import on_finding

    on_finding(state)


finding_listeners.append(_start_dump)


def _checked_seed(seed: int | None) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, _MAX_SEED)
