"""The part that each of a replay buffer's fields plays in a sample, as `Episodes` gives it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Field, Fields, Path, leaves, path_name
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


def resolve_parts(fields: Fields, episodes: Episodes | None) -> Parts:
    if episodes is None:
        return Parts({}, {}, {}, [])
    finder = _Finder(list(leaves(fields)))
    sources = finder.sources(episodes.next_of)
    roles = finder.roles(episodes, sources)
    stacks = finder.stacks(episodes.stack or {}, sources, roles)
    if episodes.store_once and not sources:
        raise SchemaError("store_once needs next_of, such as {'next_obs': 'obs'}")
    rebuilt = [index for index in sorted(sources) if finder.fields[index].nbytes]
    return Parts(roles, sources, stacks, rebuilt if episodes.store_once else [])


class _Finder:
    """Resolves the names in `Episodes`, each a field or a group of fields, to column indices."""

    def __init__(self, declared: list[tuple[Path, Field]]) -> None:
        self.fields = [field for _, field in declared]
        self.paths = [path for path, _ in declared]
        self.groups: dict[str, dict[Path, int]] = {}
        for index, path in enumerate(self.paths):
            for depth in range(1, len(path) + 1):
                self.groups.setdefault(path_name(path[:depth]), {})[path[depth:]] = index

    def members(self, option: str, name: str, remedy: str = "") -> dict[Path, int]:
        if name not in self.groups:
            raise SchemaError(
                f"Episodes({option}=...) names {name!r}, but the fields are "
                f"{listing(self.groups)}.{suggestion(name, self.groups)}{remedy}"
            )
        return self.groups[name]

    def sources(self, next_of: Mapping[str, str] | None) -> dict[int, int]:
        if next_of is None:
            prefixed = {path[0] for path in self.paths if path[0].startswith("next_")}
            next_of = {name: name[5:] for name in sorted(prefixed) if name[5:] in self.groups}
        sources: dict[int, int] = {}
        for later, earlier in next_of.items():
            followers, followed = self.members("next_of", later), self.members("next_of", earlier)
            if self._forms(followers) != self._forms(followed):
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

    def roles(self, episodes: Episodes, sources: dict[int, int]) -> dict[int, Role]:
        roles = {i: Role.LAST for i, path in enumerate(self.paths) if path[0].startswith("next_")}
        roles |= dict.fromkeys(sources, Role.NEXT)
        taken = {*sources, *sources.values()}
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

    def stacks(
        self, stack: Mapping[str, int], sources: dict[int, int], roles: dict[int, Role]
    ) -> dict[int, int]:
        depths = {}
        for name, depth in stack.items():
            for index in self.members("stack", name).values():
                if index in roles:
                    raise SchemaError(
                        f"{name!r} cannot be stacked: name the observation, and its next follows"
                    )
                depths[index] = depth
        return depths | {i: depths[source] for i, source in sources.items() if source in depths}
