"""The part that each of a replay buffer's fields plays in a sample, as `Episodes` gives it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Fields, Path, leaves, path_name
from shmbuf.spec.naming import Name, Time, is_end_flag, is_not_observed, may_be_end_flag, parse_name
from shmbuf.spec.options import Episodes
from shmbuf.support.text import listing, suggestion


class Role(IntEnum):
    """Which step of an n-step window gives a column. Mirrors ``enum role`` in storage.h."""

    FIRST = 0
    LAST = 1
    REWARD = 2
    END_FLAG = 3
    NEXT = 4


class Parts(NamedTuple):
    """By the number of a field, in the order declared."""

    roles: dict[int, Role]  # where not FIRST
    sources: dict[int, int]  # the field that each NEXT one follows
    stacks: dict[int, int]  # frames in a sample
    stored_once: list[int]
    compared: list[int]  # NEXT fields that a writer compares with the following row


class Doubts(NamedTuple):
    """Fields whose names leave open which step of a window they should come from."""

    pairs: dict[str, str]  # that may belong in ``next_of``
    sure_pairs: dict[str, str]
    last_step: list[str]
    sure_last_step: list[str]


def resolve_parts(fields: Fields, episodes: Episodes | None) -> Parts:
    if episodes is None:
        return Parts({}, {}, {}, [], [])
    finder = _Finder(fields, episodes)
    sources = finder.sources(finder.next_of)
    roles = finder.roles(sources)
    stacks = finder.stacks(sources, roles)
    if episodes.store_once and not sources:
        raise SchemaError("store_once needs next_of, such as {'next_obs': 'obs'}")
    pairs = [index for index in sorted(sources) if finder.fields[index].nbytes]
    if episodes.store_once:
        return Parts(roles, sources, stacks, pairs, pairs)
    observed = [index for index in pairs if finder.is_observed(index)]
    return Parts(roles, sources, stacks, [], observed if episodes.check_continuity else [])


def find_doubts(fields: Fields, episodes: Episodes) -> Doubts:
    finder = _Finder(fields, episodes)
    roles = finder.roles(finder.sources(finder.next_of))
    unplaced = {n for n, group in finder.groups.items() if roles.keys().isdisjoint(group.values())}
    pairs = {later: earlier for later, earlier in finder.doubtful.items() if later in unplaced}
    flags = [
        path_name(path)
        for path, field in zip(finder.paths, finder.fields, strict=True)
        if path_name(path) in unplaced
        and math.prod(field.shape) == 1
        and finder.is_beside_ends(path)
        and may_be_end_flag(path)
    ]
    # What cannot be a pair can still come from the last step.
    unlike = [later for later, earlier in pairs.items() if not finder.are_alike(later, earlier)]
    return Doubts(
        {later: earlier for later, earlier in pairs.items() if later not in unlike},
        dict(finder.next_of),
        unlike + flags if episodes.last_step is None else [],
        [path_name(finder.paths[index]) for index in sorted(roles) if roles[index] is Role.LAST],
    )


class _Finder:
    """Resolves the names in `Episodes`, each a field or a group of fields, to column indices."""

    def __init__(self, fields: Fields, episodes: Episodes) -> None:
        self._episodes = episodes
        self.fields = [field for _, field in leaves(fields)]
        self.paths = [path for path, _ in leaves(fields)]
        self.groups: dict[str, dict[Path, int]] = {}
        self._names: dict[str, Name] = {}
        for index, path in enumerate(self.paths):
            for depth in range(1, len(path) + 1):
                if (name := path_name(path[:depth])) not in self.groups:
                    self.groups[name], self._names[name] = {}, parse_name(path[:depth])
                self.groups[name][path[depth:]] = index
        self.doubtful: dict[str, str] = {}
        self.next_of = self._pair_by_names() if episodes.next_of is None else episodes.next_of

    def members(self, option: str, name: str, remedy: str = "") -> dict[Path, int]:
        if name not in self.groups:
            raise SchemaError(
                f"Episodes({option}=...) names {name!r}, but the fields are "
                f"{listing(self.groups)}.{suggestion(name, self.groups)}{remedy}"
            )
        return self.groups[name]

    def _pair_by_names(self) -> dict[str, str]:
        """Returns the pairs that the names leave no doubt of, and notes the doubtful ones."""
        prefixed = {path[0] for path in self.paths if path[0].startswith("next_")}
        pairs = {name: name[5:] for name in sorted(prefixed) if name[5:] in self.groups}
        named = [self._episodes.reward, self._episodes.terminated, self._episodes.truncated]
        taken = self._indices([*pairs, *pairs.values(), *named, *(self._episodes.last_step or ())])
        by_stem: dict[tuple[str, ...], list[str]] = {}
        for name, parsed in self._names.items():
            by_stem.setdefault(parsed.loose_stem, []).append(name)
        # The surest words pair first. A group comes before its members, so it pairs as a whole.
        for later in sorted(self._names, key=lambda name: list(Time).index(self._names[name].time)):
            parsed = self._names[later]
            if taken & self._indices([later]) or not parsed.stem:
                continue
            kin = [name for name in by_stem[parsed.loose_stem] if name != later]
            earlier, sure = self._earlier_of(parsed, kin)
            if earlier is None or not all(map(self.is_observed, self._indices([later]))):
                continue
            if sure and not taken & self._indices([earlier]) and self.are_alike(later, earlier):
                pairs[later] = earlier
                taken |= self._indices([later, earlier])
            elif parsed.time is not Time.NEXT:
                self.doubtful[later] = earlier
                taken |= self._indices([later])
        return pairs

    def _earlier_of(self, later: Name, kin: list[str]) -> tuple[str | None, bool]:
        """Which of the fields with a like name this one may follow, and whether it surely does."""

        def at(*times: Time) -> list[str]:
            found = [name for name in kin if self._names[name].time in times]
            return [name for name in found if self._names[name].stem == later.stem] or found

        present = at(Time.PRESENT)
        if later.time is Time.NEXT:
            found, sure = present, True
        elif later.time is Time.LIKELY_NEXT:
            found, sure = present or at(Time.PREVIOUS), later.is_observation
        elif not later.is_observation:
            return None, False
        elif later.time is Time.SECOND and present:
            found, sure = (
                present,
                not at(Time.FIRST)
                and (*later.stem, "3") not in {name.stem for name in self._names.values()},
            )
        elif at(Time.NEXT, Time.LIKELY_NEXT) or later.time is Time.PREVIOUS:
            return None, False
        elif later.time is Time.PRESENT:
            found, sure = at(Time.PREVIOUS), False
        else:  # "obs1" after "obs0", or "obs2" after "obs1"
            found, sure = (
                [
                    name
                    for name in at(Time.FIRST)
                    if self._names[name] != later or name.endswith("0")
                ],
                False,
            )
        return next(iter(found), None), sure and len(found) == 1

    def _indices(self, names: Iterable[str | None]) -> set[int]:
        return {index for name in names for index in self.groups.get(name or "", {}).values()}

    def are_alike(self, later: str, earlier: str) -> bool:
        return self._forms(self.groups[later]) == self._forms(self.groups[earlier])

    def is_observed(self, index: int) -> bool:
        """A member of an observation is part of it, even if it is an action."""
        path = self.paths[index]
        inside = any(self._names[path_name(path[:n])].is_observation for n in range(1, len(path)))
        return inside or not is_not_observed(path)

    def is_beside_ends(self, path: Path) -> bool:
        """Where "next/done" ends an episode, a plain "done" tells of the step before."""
        ends = self._indices([self._episodes.terminated, self._episodes.truncated])
        ends_are_next = any(parse_name(self.paths[index]).time is Time.NEXT for index in ends)
        groups = (self._names[path_name(path[:n])] for n in range(1, len(path)))
        return bool(ends) and not ends_are_next and not any(g.is_observation for g in groups)

    def sources(self, next_of: Mapping[str, str]) -> dict[int, int]:
        sources: dict[int, int] = {}
        for later, earlier in next_of.items():
            followers, followed = self.members("next_of", later), self.members("next_of", earlier)
            if not self.are_alike(later, earlier):
                raise SchemaError(
                    f"{later!r} must have the shapes and dtypes of {earlier!r} to be its next; "
                    "make them agree, or leave the pair out of next_of"
                )
            sources |= {index: followed[path] for path, index in followers.items()}
        if chained := sources.keys() & sources.values():
            name = path_name(self.paths[min(chained)])
            raise SchemaError(f"{name!r} is on both sides of next_of; it can be on one only")
        return sources

    def _forms(self, members: dict[Path, int]) -> dict[Path, tuple[object, ...]]:
        return {path: (self.fields[i].shape, self.fields[i].dtype) for path, i in members.items()}

    def _of_last_step(self, followed: set[int]) -> set[int]:
        given = self._episodes.last_step
        found = {
            index for name in given or () for index in self.members("last_step", name).values()
        }
        for index, path in enumerate(self.paths):
            is_next = self._names[path_name(path)].time is Time.NEXT
            guessed = given != () and (is_next or (is_end_flag(path) and self.is_beside_ends(path)))
            if (guessed and index not in followed) or path[0].startswith("next_"):
                found.add(index)
        return found

    def roles(self, sources: dict[int, int]) -> dict[int, Role]:
        episodes = self._episodes
        named = self._indices(episodes.last_step or ())
        roles = dict.fromkeys(self._of_last_step(set(sources.values())), Role.LAST)
        roles |= dict.fromkeys(sources, Role.NEXT)
        taken = {*sources, *sources.values()}
        if clash := named & {*sources.values(), *self._indices([episodes.reward])}:
            raise SchemaError(
                f"{path_name(self.paths[min(clash)])!r} has another part in Episodes, so it cannot "
                "come from a window's last step; leave it out of last_step"
            )
        for option in ("reward", "terminated", "truncated"):
            if (name := getattr(episodes, option)) is None:
                continue
            remedy = f" Pass {option}=None if there is no such field."
            for index in self.members(option, name, remedy).values():
                if index in taken:
                    raise SchemaError(f"{name!r} has two parts in Episodes; it can have one only")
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
