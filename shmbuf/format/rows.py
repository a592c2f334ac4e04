"""How a replay buffer's fields are packed into rows, and where each comes from in a sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shmbuf.spec.columns import Role, resolve_parts
from shmbuf.spec.fields import Field, Fields, Path, leaves, path_name, storage_dtype
from shmbuf.spec.options import Episodes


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
    roles, sources, stacks, rebuilt = resolve_parts(fields, episodes)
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
