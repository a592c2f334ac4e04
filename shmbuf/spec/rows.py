"""How a replay buffer's fields are packed into rows, and where each comes from in a sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum

from shmbuf.errors import SchemaError
from shmbuf.spec.fields import Field, Fields, Path, leaves, path_name, storage_dtype
from shmbuf.spec.options import Episodes
from shmbuf.text import listing, suggestion


class Role(IntEnum):
    """Which step of an n-step window gives a column. Mirrors ``enum role`` in store.h."""

    FIRST = 0
    LAST = 1
    REWARD = 2
    END_FLAG = 3
    NEXT = 4


@dataclass(frozen=True)
class Column:
    path: Path
    field: Field
    role: Role
    offset: int  # in the row or, when not `in_row`, in an episode's final record
    in_row: bool
    source: int  # the column that a NEXT column follows; otherwise its own index
    stack: int  # frames in a sample, or 0 for no stack axis

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def sampled(self) -> Field:
        """The field as one step of a sample has it."""
        shape = (self.stack, *self.field.shape) if self.stack else self.field.shape
        return Field(shape, self.field.dtype)


@dataclass(frozen=True)
class RowFormat:
    columns: tuple[Column, ...]
    row_bytes: int
    final_bytes: int


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pack(fields: Mapping[int, Field]) -> tuple[dict[int, int], int]:
    """Offsets and stride of a record. Widest dtype first aligns every field without gaps."""
    widths = {index: storage_dtype(field).itemsize for index, field in fields.items()}
    offsets, end = {}, 0
    for index in sorted(fields, key=lambda index: -widths[index]):
        offsets[index] = end
        end += fields[index].nbytes
    return offsets, round_up(end, max(widths.values(), default=1))


def row_format(fields: Fields, episodes: Episodes | None) -> RowFormat:
    declared: list[tuple[Path, Field]] = list(leaves(fields))
    roles: dict[int, Role] = {}
    sources: dict[int, int] = {}
    stacks: dict[int, int] = {}
    rebuilt: Iterable[int] = ()
    if episodes is not None:
        finder = _Finder(declared)
        sources = finder.sources(episodes.next_of)
        roles = finder.roles(episodes, sources)
        stacks = finder.stacks(episodes.stack or {}, sources, roles)
        if episodes.store_once:
            if not sources:
                raise SchemaError("store_once needs next_of, such as {'next_obs': 'obs'}")
            rebuilt = sorted(sources)
    final_offsets, final_bytes = pack({index: declared[index][1] for index in rebuilt})
    offsets, row_bytes = pack(
        {index: field for index, (_, field) in enumerate(declared) if index not in final_offsets}
    )
    offsets |= final_offsets
    columns = tuple(
        Column(
            path,
            field,
            roles.get(index, Role.FIRST),
            offsets[index],
            index not in final_offsets,
            sources.get(index, index),
            stacks.get(index, 0),
        )
        for index, (path, field) in enumerate(declared)
    )
    return RowFormat(columns, row_bytes, final_bytes)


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
