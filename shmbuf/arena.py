"""An arena as its peers hold it, and the way to join one."""

from __future__ import annotations

import os
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Literal, Self, overload

from shmbuf.buffers.batches import Batches, BatchesEnd
from shmbuf.buffers.findings import GuardEvent, read_events
from shmbuf.buffers.replay import Replay
from shmbuf.buffers.replay_end import seeds
from shmbuf.buffers.ring import Ring
from shmbuf.buffers.weights import Weights
from shmbuf.directory import resolve_directory
from shmbuf.errors import SchemaError
from shmbuf.forking import importing
from shmbuf.guard.first_dump import await_dump, dump_if_due, dump_leased_slot
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.link import Link, closed_on_failure, open_live
from shmbuf.segment.member import Member
from shmbuf.segment.names import Address, checked_name
from shmbuf.segment.program_end import is_failure
from shmbuf.spec.arguments import FrozenMap, flag, whole_number
from shmbuf.spec.specs import KINDS, Specs
from shmbuf.text import listing, suggestion

if TYPE_CHECKING:
    from shmbuf.figures import Peer, Stats

_MAX_SEED = (1 << 128) - 1


class Arena:
    """All the buffers of one run, from `allocate`, `attach` or `restore`.

    It can be pickled or inherited by a forked child, and so can its buffers' handles; the other
    process joins as a new peer at its first use. A buffer's key is needed only where the arena has
    several of that kind.
    """

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def name(self) -> str:
        return self._link.address.name

    @property
    def directory(self) -> str:
        return self._link.address.directory

    @property
    def specs(self) -> Specs:
        return FrozenMap(self._link.member().segment.layout.specs)

    @property
    def closed(self) -> bool:
        return self._link.closed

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
        key = self._key("replay", key)
        replay = Replay(self._link, key, dump_if_due, lane, _checked_seed(seed))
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
        """``timeout`` is for each step. With ``copy``, a step is the caller's to keep."""
        key = self._key("batches", key)
        Deadline(timeout)
        if seed is not None:
            BatchesEnd.of(self._link.member(), key).seeds = seeds(_checked_seed(seed))
        return Batches(self._link, key, dump_if_due, timeout, flag("copy", copy))

    def ring(self, key: str | None = None) -> Ring:
        key = self._key("ring", key)
        return Ring(self._link, key, partial(dump_leased_slot, key))

    def weights(self, key: str | None = None) -> Weights:
        return Weights(self._link, self._key("weights", key), dump_if_due)

    def peers(self) -> list[Peer]:
        with importing:
            from shmbuf.figures import read_peers

        return read_peers(self._link.member().segment)

    @overload
    def stats(self, *, flat: Literal[False] = False) -> Stats: ...
    @overload
    def stats(self, *, flat: Literal[True]) -> dict[str, float]: ...
    def stats(self, *, flat: bool = False) -> Stats | dict[str, float]:
        """With ``flat``, a dict of numbers for TensorBoard or W&B."""
        with importing:
            from shmbuf.figures import flatten, read_stats

        stats = read_stats(self._link.member())
        return flatten(stats) if flat else stats

    def guard_events(self, *, start: int = 0) -> list[GuardEvent]:
        """The first finding and the latest 1,024, from the one numbered ``start`` on."""
        member = self._link.member()
        await_dump(member)
        return read_events(member.segment, whole_number("start", start, 0))

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = 60) -> None:
        """Writes a snapshot for `restore` while writers go on, and then moves it to ``path``.

        ``timeout`` bounds the retries for weights that are published faster than they are copied.
        """
        with importing:
            from shmbuf.snapshot.saving import save

        save(self._link.member(), path, timeout)

    def close(self) -> None:
        """Leaves in order. If this is the owner, and the arena is not kept, its name goes too."""
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._link.close(by_error=is_failure(error))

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
    member = Member(open_live(address, timeout, other_users))
    with closed_on_failure(Link.of(member, other_users)) as link:
        member.join()
    return Arena(link)


def _checked_seed(seed: int | None) -> int | None:
    return None if seed is None else whole_number("seed", seed, 0, _MAX_SEED)
