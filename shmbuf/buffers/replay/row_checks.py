"""The guard's checks for the records that a replay buffer stores."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shmbuf.buffers.checks import Placed, checklist
from shmbuf.format.rows import Column, RowFormat
from shmbuf.spec.columns import Role
from shmbuf.spec.fields import is_scanned

if TYPE_CHECKING:
    pass


def _stricter_than_source(form: RowFormat, column: Column) -> bool:
    """Whether a value that passes as an observation may fail as this next observation."""
    source = form.columns[column.source].field
    return is_scanned(column.field) and column.field != source


def checklists(form: RowFormat) -> dict[str, Any]:
    """The checks of a row, of a final, and of next observations that the following row lends."""
    own = [(c, Placed(n, c.field, c.offset)) for n, c in enumerate(form.columns)]
    lent = [
        (c, placed._replace(offset=form.columns[c.source].offset))
        for c, placed in own
        if c.role == Role.NEXT
    ]
    stricter = [(c, placed) for c, placed in lent if _stricter_than_source(form, c)]
    # A row's observation is also a frame of its next stack, and must pass as that too.
    in_row = [p for c, p in own if c.in_row] + [p for c, p in stricter if c.stack > 1]
    return {
        "row_checks": checklist(in_row),
        "final_checks": checklist(placed for c, placed in own if not c.in_row),
        "borrowed_checks": checklist(placed for c, placed in lent if not c.in_row),
        "borrowed_checks_differ": any(not c.in_row for c, _ in stricter),
    }
