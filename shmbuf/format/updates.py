"""The regions that let rows change after they were added: mutable fields and shared priorities."""

from typing import NamedTuple

from shmbuf.format import words
from shmbuf.format.regions import CACHE_LINE
from shmbuf.format.rows import RowFormat, pack, round_up
from shmbuf.spec.specs import ReplaySpec

_LEAST_JOURNALS = 8
_LEAST_LOG_ENTRIES, _MOST_LOG_ENTRIES = 1 << 10, 1 << 17


class UpdateFormat(NamedTuple):
    """See _native/replay/updates.h."""

    cell_bytes: int
    journal_bytes: int
    journals: int  # as many calls of `Replay.update` can run at once
    offsets: list[int | None]  # by column, among a record's values


def update_format(spec: ReplaySpec, form: RowFormat) -> UpdateFormat | None:
    mutable = {number: c.field for number, c in enumerate(form.columns) if c.field.mutable}
    if not mutable:
        return None
    offsets, size = pack(mutable)
    return UpdateFormat(
        words.UPDATE_HEAD_BYTES + round_up(size, 8),
        round_up(words.JOURNAL_HEAD_BYTES + round_up(size, 8), CACHE_LINE),
        max(_LEAST_JOURNALS, samplers_of(spec)),
        [offsets.get(number) for number in range(len(form.columns))],
    )


def samplers_of(spec: ReplaySpec) -> int:
    return spec.priority.samplers if spec.priority else 0


def log_entries(rows: int) -> int:
    """Returns the length of each sampler's log of changed ids.

    For a sampler that is further behind, rebuilding its tree costs no more than following the log.
    """
    return min(max(_LEAST_LOG_ENTRIES, 1 << (rows // 4).bit_length()), _MOST_LOG_ENTRIES)


def update_sizes(spec: ReplaySpec, form: RowFormat, rows: int) -> dict[str, int]:
    """The sizes of those regions that the spec needs."""
    sizes = {}
    if (samplers := samplers_of(spec)) > 1:
        sizes["samplers"] = words.SAMPLER_BYTES * samplers
        sizes["priority_logs"] = 8 * log_entries(rows) * samplers
        sizes["shared_leaves"] = 8 * rows
    if updates := update_format(spec, form):
        sizes["journals"] = updates.journal_bytes * updates.journals
        sizes["updates"] = updates.cell_bytes * rows
    return sizes
