"""The guard's checks for the records that a replay buffer stores."""

from __future__ import annotations

from typing import Any

from shmbuf.buffers.checks import Placed, checklist
from shmbuf.format.rows import Column, RowFormat
from shmbuf.spec.columns import Role
from shmbuf.spec.fields import is_scanned

_CHECK_BITS = 15


def _stricter_than_source(form: RowFormat, column: Column) -> bool:
    """Whether a value that passes as an observation may fail as this next observation."""
    source = form.columns[column.source].field
    return is_scanned(column.field) and (column.field.bound, True) != (source.bound, source.check)


def _check_bit(form: RowFormat, column: Column) -> int:
    """Returns the bit, in the reference to a compressed value, that says it fails this column.

    An observation also serves as a next observation, so it has a bit for each such column too.
    """
    if column.role != Role.NEXT:
        return 0
    alike = [c for c in form.columns if c.role == Role.NEXT and c.source == column.source]
    return 1 + alike.index(column) % (_CHECK_BITS - 1)


def value_checks(form: RowFormat, number: int) -> tuple[object, int]:
    """What a value is checked for as it is compressed or updated, and the bit for the result."""
    column = form.columns[number]
    if not any(c.compressed or c.field.mutable for c in (column, form.columns[column.source])):
        return None, 0
    return checklist([Placed(number, column.field, 0)]), _check_bit(form, column)


def checklists(form: RowFormat) -> dict[str, Any]:
    """Returns the checks for rows, for final observations, and for borrowed next observations.

    With ``store_once``, a row borrows its next observation from the following row.
    """

    def placed(number: int, stored_as: Column) -> tuple[Column, Placed]:
        column = form.columns[number]
        bit = _check_bit(form, column) if stored_as.compressed else None
        return column, Placed(number, column.field, stored_as.offset, bit=bit)

    own = [placed(number, column) for number, column in enumerate(form.columns)]
    lent = [placed(p.number, form.columns[c.source]) for c, p in own if c.role == Role.NEXT]
    stricter = [(c, p) for c, p in lent if _stricter_than_source(form, c)]
    # A row's observation is also a frame of its next stack, and must pass as that too.
    in_row = [p for c, p in own if c.in_row] + [p for c, p in stricter if c.stack > 1]
    return {
        "row_checks": checklist(in_row),
        "final_checks": checklist(p for c, p in own if not c.in_row),
        "borrowed_checks": checklist(p for c, p in lent if not c.in_row),
        "borrowed_checks_differ": any(not c.in_row for c, _ in stricter),
    }
