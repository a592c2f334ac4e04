"""Explains why most of a replay buffer's steps do not follow from the step before them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.format.rows import Column

_MOST_LOOKED_AT_ROWS = 1 << 14
_MOST_LOOKED_AT_BYTES = 1 << 20
_MOST_FOLLOWED_JUMPS = 64

_SEVERAL_STREAMS = (
    "threads, handles or Recorders that step different envs share a lane: give the ReplaySpec a "
    "lane for each with writers=, and take it with arena.replay(lane=...)"
)


class _Evidence(NamedTuple):
    """What the newest rows of one lane show."""

    column: Column  # the next observation that differs most often
    # How many rows later that value most often appears as an observation. None if it mostly never
    # does.
    distance: int | None


def disjoint_error(storage: ReplayStorage, key: str, jumps: int, steps: int) -> SchemaError:
    """The error for a buffer in which ``jumps`` of ``steps`` do not join up."""
    what = f"{key!r} cannot be sampled in windows: {jumps:,} of its {steps:,} steps"
    until = "Single steps can still be sampled, and so can windows once most of its steps join up"
    if not (compared := [column for column in storage.form.columns if column.compared]):
        return SchemaError(
            f"{what} were added by another handle than the step before them. Most likely, "
            f"{_SEVERAL_STREAMS}. If they step the same envs, use one handle. {until}."
        )
    column, distance = _examine(storage) or (compared[0], None)
    envs = f"envs_per_writer={distance}" if distance else "envs_per_writer to their number"
    causes = [
        f"each add has a row for each of several envs, and the ReplaySpec has envs_per_writer="
        f"{storage.envs}: set {envs}",
        _SEVERAL_STREAMS,
        "the rows are not added in the order of time: add step t of env e at row t * envs + e",
        "the observations are normalised or augmented anew at each step: add them raw, or pass "
        f"Episodes(check_continuity=False){' without store_once' * bool(storage.form.final_bytes)}",
        f"{column.name!r} is something else: name the true pairs with Episodes(next_of=...)",
    ]
    seen = f", though it is often that of {distance:,} rows later" if distance else ""
    return SchemaError(
        f"{what} do not join up. A row's {column.name!r} is not the following step's "
        f"{storage.form.columns[column.source].name!r}{seen}. {until}. The likely causes:"
        + "".join(f"\n- {cause}" for cause in causes)
    )


def interleaves_trajectories(storage: ReplayStorage) -> bool:
    """Whether a buffer's many jumps come from mixing trajectories, and not from a normaliser."""
    if not any(column.compared for column in storage.form.columns):
        return True
    evidence = _examine(storage)
    return bool(evidence and evidence.distance)


def _examine(storage: ReplayStorage) -> _Evidence | None:
    """Looks at the lane whose newest rows have the most jumps."""
    columns, envs = storage.form.columns, storage.envs
    compared = [number for number, column in enumerate(columns) if column.compared]
    widest = max(columns[number].field.nbytes for number in compared)
    rows = min(_MOST_LOOKED_AT_ROWS, max(16, _MOST_LOOKED_AT_BYTES // widest)) + envs
    runs = [
        RowRange(storage, number, max(lane.oldest, lane.end - rows), lane.end)
        for number, lane in enumerate(storage.lanes())
    ]
    run = max(runs, key=lambda run: int(np.count_nonzero(run.flags() & words.ROW_JUMPS)))
    before = np.flatnonzero(run.flags()[envs:] & words.ROW_JUMPS)[:_MOST_FOLLOWED_JUMPS]
    before = before[: max(8, _MOST_LOOKED_AT_BYTES // widest // 4)]
    if not len(before):
        return None

    def values(number: int, places: NDArray[np.int64]) -> NDArray[np.uint8]:
        return run.raw(number, places, slice(0, columns[number].field.nbytes))

    def differing(number: int) -> NDArray[np.int64]:
        unequal = values(number, before) != values(columns[number].source, before + envs)
        return np.asarray(before[unequal.any(axis=1)])

    number = max(compared, key=lambda number: len(differing(number)))
    jumped, places = differing(number), np.arange(len(run) - envs)
    seen: dict[int, list[int]] = {}
    for place, value in enumerate(values(columns[number].source, places)):
        seen.setdefault(hash(value.tobytes()), []).append(place)
    distances: Counter[int] = Counter()
    resumed = 0
    for place, value in zip(jumped.tolist(), values(number, jumped), strict=True):
        later = [each - place for each in seen.get(hash(value.tobytes()), ()) if each > place]
        distances.update(later[:_MOST_FOLLOWED_JUMPS])
        resumed += bool(later)
    distance = distances.most_common(1)[0][0] if 2 * resumed > len(jumped) else None
    return _Evidence(columns[number], distance)
