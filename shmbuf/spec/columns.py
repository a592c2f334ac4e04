"""Works out from `Episodes` which step of a window each of a replay buffer's fields comes from."""

import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Field, Fields, Path, leaves, path_name
from shmbuf.spec.naming import Time, is_end_flag, is_further_reward, may_be_end_flag
from shmbuf.spec.options import Episodes
from shmbuf.spec.pairing import (
    FieldTable,
    Pairs,
    guess_pairs,
    lookalike_pair,
    unpaired_next_observation,
)
from shmbuf.support.text import listing, suggestion


class Role(IntEnum):
    """Which step of an n-step window gives a column. Mirrors ``enum role`` in storage.h."""

    FIRST = 0
    LAST = 1
    REWARD = 2
    END_FLAG = 3
    NEXT = 4


class Parts(NamedTuple):
    """The role of each field. Fields are identified by their index, in the order declared."""

    roles: dict[int, Role]  # only for the fields whose role is not FIRST
    sources: dict[int, int]  # for each NEXT field, the field whose next value it is
    stacks: dict[int, int]  # for each stacked field, the frames in a sample
    stored_once: list[int]
    compared: list[int]  # NEXT fields that a writer compares with the following row


class UnclearFields(NamedTuple):
    """Fields whose names leave open which step of a window they should come from."""

    pairs: dict[str, str]  # pairs that may belong in ``next_of``
    sure_pairs: dict[str, str]
    last_step: list[str]
    sure_last_step: list[str]
    rewards: list[str]  # further rewards, which may have to be summed too


def resolve_parts(fields: Fields, episodes: Episodes | None) -> Parts:
    if episodes is None:
        return Parts({}, {}, {}, [], [])
    return _resolved(tuple(leaves(fields)), episodes)


@functools.lru_cache(16)  # planning asks many times
def _resolved(declared: Sequence[tuple[Path, Field]], episodes: Episodes) -> Parts:
    finder = _Finder(declared, episodes)
    sources = finder.sources()
    roles = finder.roles(sources)
    stacks = finder.stacks(sources, roles)
    if episodes.store_once and not sources:
        raise SchemaError("store_once needs next_of, such as {'next_obs': 'obs'}")
    pairs = [index for index in sorted(sources) if finder.fields[index].nbytes]
    if episodes.store_once:
        return Parts(roles, sources, stacks, pairs, pairs)
    observed = [index for index in pairs if finder.is_observed(index)]
    return Parts(roles, sources, stacks, [], observed if episodes.check_continuity else [])


def find_unclear_fields(fields: Fields, episodes: Episodes, *, n_step: bool) -> UnclearFields:
    """Finds the fields that the user must explain before windows can be sampled.

    ``n_step`` is true for n-step rows, and false for sequences. Sequences need the pairs of
    observations only to check that their steps join up.
    """
    finder, parts = _Finder(tuple(leaves(fields)), episodes), resolve_parts(fields, episodes)
    last = [index for index, role in sorted(parts.roles.items()) if role is Role.LAST]
    sure, pairs = finder.pairs
    flags = []
    if n_step:
        later = (index for index in (*parts.sources, *last) if finder.is_observed(index))
        if episodes.next_of is None and not pairs and next(later, None) is None:
            pairs = lookalike_pair(finder)
        flags = [
            path_name(path)
            for index, path in enumerate(finder.paths)
            if index not in parts.roles and finder.may_be_end_flag(index)
        ]
    elif parts.compared or not episodes.check_continuity:
        pairs = {}
    pairs = {a: b for a, b in pairs.items() if parts.roles.keys().isdisjoint(finder.indices([a]))}
    # A field that cannot be paired can still come from the last step.
    unlike = [name for name, earlier in pairs.items() if finder.form(name) != finder.form(earlier)]
    pairs = {name: earlier for name, earlier in pairs.items() if name not in unlike}
    if not (pairs or parts.compared) and episodes.next_of is None and episodes.check_continuity:
        pairs = unpaired_next_observation(finder, set(parts.roles))
    asks = n_step and episodes.last_step is None
    return UnclearFields(
        pairs,
        sure,
        unlike + flags if asks else [],
        [path_name(finder.paths[index]) for index in last],
        [
            path_name(path)
            for index, path in enumerate(finder.paths)
            if asks and len(path) == 1 and index not in parts.roles and is_further_reward(path)
        ],
    )


class _Finder(FieldTable):
    """Resolves the names in `Episodes`, each a field or a group of fields, to column indices."""

    def __init__(self, declared: Sequence[tuple[Path, Field]], episodes: Episodes) -> None:
        super().__init__(declared)
        self._episodes, ends = episodes, (episodes.terminated, episodes.truncated)
        # Where "next/done" ends an episode, a plain "done" describes the step before.
        times = {self.names[name].time for name in ends if name and name in self.names}
        self._has_plain_ends = bool(times) and Time.NEXT not in times
        if episodes.next_of is None:
            self.pairs = guess_pairs(self, (episodes.reward, *ends, *(episodes.last_step or ())))
        else:
            self.pairs = Pairs(dict(episodes.next_of), {})

    def members(self, option: str, name: str, remedy: str = "") -> dict[Path, int]:
        if name not in self.groups:
            raise SchemaError(
                f"Episodes({option}=...) names {name!r}, but the fields are "
                f"{listing(self.groups)}.{suggestion(name, self.groups)}{remedy}"
            )
        return self.groups[name]

    def _is_beside_ends(self, index: int) -> bool:
        return self._has_plain_ends and not self.is_in_observation(index)

    def may_be_end_flag(self, index: int) -> bool:
        is_scalar = math.prod(self.fields[index].shape) == 1
        return is_scalar and self._is_beside_ends(index) and may_be_end_flag(self.paths[index])

    def sources(self) -> dict[int, int]:
        sources: dict[int, int] = {}
        for later, earlier in self.pairs.sure.items():
            followers, followed = self.members("next_of", later), self.members("next_of", earlier)
            if self.form(later) != self.form(earlier):
                raise SchemaError(
                    f"{later!r} must have the shapes and dtypes of {earlier!r} to be its next; "
                    "make them agree, or leave the pair out of next_of"
                )
            sources |= {index: followed[path] for path, index in followers.items()}
        if chained := sources.keys() & sources.values():
            name = path_name(self.paths[min(chained)])
            raise SchemaError(f"{name!r} is on both sides of next_of; it can be on one only")
        return sources

    def _of_last_step(self, followed: set[int]) -> set[int]:
        given = self._episodes.last_step
        found = {
            index for name in given or () for index in self.members("last_step", name).values()
        }
        for index, path in enumerate(self.paths):
            is_next = self.names[path_name(path)].time is Time.NEXT
            guessed = given != () and (
                is_next or (is_end_flag(path) and self._is_beside_ends(index))
            )
            if (guessed and index not in followed) or path[0].startswith("next_"):
                found.add(index)
        return found

    def roles(self, sources: dict[int, int]) -> dict[int, Role]:
        episodes = self._episodes
        named = self.indices(episodes.last_step or ())
        roles = dict.fromkeys(self._of_last_step(set(sources.values())), Role.LAST)
        roles |= dict.fromkeys(sources, Role.NEXT)
        taken = {*sources, *sources.values()}
        if clash := named & {*sources.values(), *self.indices([episodes.reward])}:
            raise SchemaError(
                f"{path_name(self.paths[min(clash)])!r} has another role in Episodes, so it cannot "
                "come from a window's last step; leave it out of last_step"
            )
        for option in ("reward", "terminated", "truncated"):
            if (name := getattr(episodes, option)) is None:
                continue
            remedy = f" Pass {option}=None if there is no such field."
            for index in self.members(option, name, remedy).values():
                if index in taken:
                    raise SchemaError(f"{name!r} has two roles in Episodes; it can have one only")
                if option != "reward" and math.prod(self.fields[index].shape) != 1:
                    raise SchemaError(
                        f"{option} must be one value per row, but {name!r} has shape "
                        f"{self.fields[index].shape}"
                    )
                roles[index] = Role.REWARD if option == "reward" else Role.END_FLAG
                taken.add(index)
        return roles

    def stacks(self, sources: dict[int, int], roles: dict[int, Role]) -> dict[int, int]:
        stack = self._episodes.stack or {}
        depths = {i: n for name, n in stack.items() for i in self.members("stack", name).values()}
        for index, depth in depths.items():
            follows = index in sources and depths.get(sources[index]) == depth
            if roles.get(index, Role.LAST) is not Role.LAST and not follows:
                raise SchemaError(
                    f"{path_name(self.paths[index])!r} cannot be stacked: name the observation, "
                    "and its next follows"
                )
        return depths | {i: depths[source] for i, source in sources.items() if source in depths}
