"""How a replay buffer's fields are packed into rows, and where each comes from in a sample."""

from collections.abc import Mapping
from typing import NamedTuple

from shmbuf.format.words import ENTRY_HEAD_BYTES, LOG_ALIGNMENT
from shmbuf.spec.columns import Role, resolve_parts
from shmbuf.spec.fields import Field, Fields, Path, leaves, path_name, storage_dtype
from shmbuf.spec.options import Episodes

_REFERENCE = Field(dtype="uint64")
_LEAST_COMPRESSED_BYTES = 64  # a smaller value would save less than its overhead


class Column(NamedTuple):
    path: Path
    field: Field
    role: Role
    offset: int  # in the row or, when not `in_row`, in an episode's final record
    in_row: bool
    source: int  # the column that a NEXT column follows; otherwise its own index
    stack: int  # frames in a sample, or 0 for no stack axis
    compressed: bool = False  # if so, what lies at `offset` is a reference into the log
    compared: bool = False  # whether `add` checks it against the next row's observation

    @property
    def name(self) -> str:
        return path_name(self.path)

    @property
    def sampled(self) -> Field:
        """The field as one step of a sample has it."""
        shape = (self.stack, *self.field.shape) if self.stack else self.field.shape
        return Field(shape, self.field.dtype)


class RowFormat(NamedTuple):
    columns: tuple[Column, ...]
    row_bytes: int
    final_bytes: int

    @property
    def compressed(self) -> list[Column]:
        return [column for column in self.columns if column.compressed]

    @property
    def pending_bytes(self) -> int:
        """The size of a row's stored-once next values, uncompressed."""
        return sum(column.field.nbytes for column in self.columns if not column.in_row)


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


def row_format(fields: Fields, episodes: Episodes | None, *, plain: bool = False) -> RowFormat:
    """With ``plain``, the records are as they would be without compression."""
    declared: list[tuple[Path, Field]] = list(leaves(fields))
    roles, sources, stacks, rebuilt, compared = resolve_parts(fields, episodes)
    asked = {index for index, (_, field) in enumerate(declared) if field.compress and not plain}
    # A stored-once next value is read from its source, so both are compressed or neither is.
    asked |= {sources[index] for index in rebuilt if index in asked}
    asked |= {index for index in rebuilt if sources[index] in asked}
    compressed = {
        index
        for index in asked
        if declared[index][1].nbytes >= _LEAST_COMPRESSED_BYTES and roles.get(index) != Role.REWARD
    }
    stored = [_REFERENCE if i in compressed else field for i, (_, field) in enumerate(declared)]
    final_offsets, final_bytes = pack({index: stored[index] for index in rebuilt})
    offsets, row_bytes = pack(
        {index: field for index, field in enumerate(stored) if index not in final_offsets}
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
            index in compressed,
            index in compared,
        )
        for index, (path, field) in enumerate(declared)
    )
    return RowFormat(columns, row_bytes, final_bytes)


def entry_bytes(size: int) -> int:
    """What a compressed value of that size takes in the log."""
    return ENTRY_HEAD_BYTES + round_up(size, LOG_ALIGNMENT)


def worst_log_bytes(form: RowFormat) -> tuple[int, int]:
    """Returns the most that one row takes in the log, and the most that one final does."""
    sizes = [(column.in_row, entry_bytes(column.field.nbytes)) for column in form.compressed]
    final = round_up(form.final_bytes, LOG_ALIGNMENT)
    return sum(n for in_row, n in sizes if in_row), final + sum(
        n for in_row, n in sizes if not in_row
    )
