"""An arena as its peers hold it, and the way to join one."""

from __future__ import annotations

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
    from shmbuf.arena.stats import Peer, Stats
    from shmbuf.buffers.batches.handle import Batches
    from shmbuf.buffers.events import GuardEvent
    from shmbuf.buffers.exchange.handle import Exchange
    from shmbuf.buffers.replay.handle import Replay
    from shmbuf.buffers.ring.handle import Ring
    from shmbuf.buffers.weights.handle import Weights

_MAX_SEED = (1 << 128) - 1


class Arena:
    """All the buffers of one run, from `allocate`, `attach` or `restore`.

    It can be pickled or inherited by a forked child, and so can its buffers' handles; the other
    process joins as a new peer at its first use. A buffer's key is needed only where the arena has
    several of that kind.
    """

    def __init__(self, ref: ArenaRef) -> None:
        self._ref = ref
        self._backing = ref.session().segment.layout.backing

    @property
    def name(self) -> str:
        return self._ref.address.name

    @property
    def directory(self) -> str:
        return self._ref.address.directory

    @property
    def backing(self) -> Backing:
        return self._backing

    @property
    def specs(self) -> Specs:
        return FrozenMap(self._ref.session().segment.layout.specs)

    @property
    def closed(self) -> bool:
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
        """``lane`` lets a restarted actor keep its place. ``seed`` makes sampling repeatable."""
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
        """Returns an endless iterator over the steps of a double buffer. A step never changes.

        Args:
            key: Which double buffer, if there are several.
            timeout: The most seconds to wait for each step.
            copy: Whether to copy each step out of its slot, which is then refilled at once.
            seed: Makes the sampling repeatable. Giving the same one again goes on with its draws.

        Raises:
            SchemaError: The arena has no such double buffer, or an argument is wrong.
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
        with importing:
            from shmbuf.buffers.ring.handle import Ring

        return Ring(self._ref, self._key("ring", key))

    def weights(self, key: str | None = None) -> Weights:
        with importing:
            from shmbuf.buffers.weights.handle import Weights

        return Weights(self._ref, self._key("weights", key))

    def exchange(self, key: str | None = None, *, client: int | None = None) -> Exchange:
        """Returns an exchange, on which clients call ``ask`` and a server calls ``gather``.

        Args:
            key: Which exchange, if there are several.
            client: The place that this handle asks from, so that a restarted actor keeps its envs'
                numbers. By default it takes a free one at its first ``ask``.

        Raises:
            SchemaError: The arena has no such exchange, or that has no such place.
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
        with importing:
            from shmbuf.arena.stats import read_peers

        return read_peers(self._observing().segment)

    @overload
    def stats(self, *, flat: Literal[False] = False) -> Stats: ...
    @overload
    def stats(self, *, flat: Literal[True]) -> dict[str, float]: ...
    def stats(self, *, flat: bool = False) -> Stats | dict[str, float]:
        """With ``flat``, a dict of numbers for TensorBoard or W&B."""
        with importing:
            from shmbuf.arena.stats import flatten, read_stats

        stats = read_stats(self._observing())
        return flatten(stats) if flat else stats

    def guard_events(self, *, start: int = 0) -> list[GuardEvent]:
        """The first finding and the latest 1,024, from the one numbered ``start`` on."""
        with importing:
            from shmbuf.buffers.events import read_events
            from shmbuf.guard.dumper import await_dump

        session = self._observing()
        await_dump(session)
        return read_events(session.segment, whole_number("start", start, 0))

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = 60) -> None:
        """Writes a snapshot for `restore` while writers go on, and then moves it to ``path``.

        A snapshot at ``path`` is replaced, unless a replay buffer has since lost most of its rows.
        That snapshot is then kept beside the new one, with ``.earlier-N`` added to its name.

        Args:
            path: The snapshot's file. Missing directories are made.
            timeout: Bounds the retries for data that is overwritten faster than it is copied.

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
        """Makes the arena's present state durable in its store, while writers go on.

        Any thread, signal handler or peer may call it. The newest two checkpoints are kept.

        Args:
            timeout: The most seconds to wait for the disk.

        Returns:
            Its number. Save that with the model, and pass it to `allocate` as ``resume``.

        Raises:
            SchemaError: The arena has no store.
            OSError: The store cannot be written. The error is also a `ShmbufError`.
            Timeout: It took longer than ``timeout``. The last number returned is still good.
            PeerDied: The arena has no owner.
        """
        with importing:
            from shmbuf.persistence.checkpoint.requests import ask_for_checkpoint

        return ask_for_checkpoint(self._ref.session(), timeout)

    def close(self) -> None:
        """Leaves in order. If this is the owner, and the arena is not kept, its name goes too.

        An owner first writes all that its store lacks, for ``resume="latest"``.
        """
        self._ref.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._ref.close(by_error=is_failure(error))

    def __repr__(self) -> str:
        return f"<shmbuf.Arena {self.name!r}{' (closed)' if self.closed else ''}>"


def attach(
    name: str,
    *,
    timeout: float | None = 0,
    directory: str | os.PathLike[str] | None = None,
    other_users: bool = False,
) -> Arena:
    """Joins an arena from any process, waiting up to ``timeout`` for it to be allocated.

    Another user's arena is refused unless ``other_users`` is set.
    """
    address = Address(resolve_directory(directory), checked_name(name))
    session = Session(open_live(address, timeout, other_users))
    with closed_on_failure(ArenaRef.of(session, other_users)) as ref:
        session.join()
    return Arena(ref)


def _start_dump(state: BufferState[Any]) -> None:
    with importing:
        from shmbuf.guard.dumper import on_finding

    on_finding(state)


finding_listeners.append(_start_dump)


def _checked_seed(seed: int | None) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, _MAX_SEED)
