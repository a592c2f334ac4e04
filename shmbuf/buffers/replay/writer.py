"""The writer of one lane, and the checks of what is added to it."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.batch import Batch
from shmbuf.buffers.replay.chunks import (
    ExportedBatch,
    Step,
    arrange,
    first_step,
    rows_of,
    step_after,
)
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.errors import SchemaError
from shmbuf.spec.fields import nest
from shmbuf.spec.foreign import to_numpy
from shmbuf.spec.specs import ReplaySpec

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shmbuf.peers.session import Session


_authors = itertools.count(1)


class Addition:
    """The arguments of one `Replay.add`, checked and in the forms that the native code takes."""

    def __init__(
        self,
        state: BufferState[ReplaySpec],
        rows: object,
        valid: object,
        priority: object,
        single: bool,
    ) -> None:
        spec = state.spec
        self.single = single
        self.chunk = rows if isinstance(rows, ExportedBatch) and spec.episodes else None
        given = rows_of(rows, spec) if isinstance(rows, ExportedBatch) else rows
        self.rows, self.count = _checked_rows(state, given, single)
        if not (self.chunk and self.chunk._export.envs == spec.envs_per_writer):
            _check_whole_steps(spec, self.count, single)
        self.valid: NDArray[np.bool_] | None = None
        self.priorities: NDArray[np.float32] | None = None
        self.links: NDArray[np.uint8] | None = None
        self.places: NDArray[np.intp] | None = None  # of the given rows, among those written
        if valid is not None:
            marks = values.per_row("valid", valid, self.count, "b", spread=True)
            self.valid = np.ascontiguousarray(marks, bool)
        if priority is not None:
            require_priorities(spec)
            self.priorities = values.priorities("priority", priority, self.count)

    def put_in_place(self, chunk: ExportedBatch, spec: ReplaySpec, continues: bool) -> None:
        places = arrange(chunk, spec, continues)
        if not np.array_equal(places.source, np.arange(self.count)):
            self.rows = places.of(self.rows)
        self.valid = places.valid & (True if self.valid is None else self.valid[places.source])
        self.priorities = None if self.priorities is None else self.priorities[places.source]
        self.links = places.links
        self.places = np.empty(self.count, np.intp)
        self.places[places.source[places.valid]] = np.flatnonzero(places.valid)


class LaneWriter:
    """Writes one lane. All handles of a process that name no other lane share it."""

    def __init__(self, storage: ReplayStorage, key: str, lane: int, session: Session) -> None:
        self.lane = lane
        self.native = storage.writer(lane, session)
        self.native.cut()  # which gives a dead writer's last step its next observations
        self.native.convert_with(_as_dict, to_numpy)
        if pacing := storage.spec.pacing:
            self.native.pace(pacing.samples_per_insert, pacing.tolerance, storage.spec.min_size)
        self.released = False
        self._key, self._spec = key, storage.spec
        self._awaited_step: Step | None = None
        self._newest_handle: weakref.ref[_native.Adder] | None = None
        self._newest_author = 0

    def add(
        self, addition: Addition, handle: _native.Adder, timeout: float
    ) -> tuple[int, int, int] | int:
        """Returns the new ids as (first, stride, count), or else the native code's outcome."""
        if (chunk := addition.chunk) is not None:
            addition.put_in_place(chunk, self._spec, first_step(chunk) == self._awaited_step)
        elif self._awaited_step:
            self.native.cut()
        self._awaited_step = None if chunk is None else step_after(chunk)
        return self.native.add(
            addition.rows,
            addition.valid,
            addition.priorities,
            addition.links,
            addition.single,
            self._author(handle),
            timeout,
        )

    def release(self) -> None:
        """Ends its writing for good, once other threads' adds are done."""
        self.released = True
        self.native.release()

    def _author(self, handle: _native.Adder) -> int:
        """Returns the handle's author number, by which the lane tells one handle from another.

        Two handles may be stepping different envs. So with no next observation to compare, windows
        stop wherever the author changes. A new handle gets the number of one that was dropped, so
        that a loop of ``arena.replay().add(rows)`` counts as one author.
        """
        if not handle._author:
            succeeds = self._newest_handle is not None and self._newest_handle() is None
            handle._author = self._newest_author if succeeds else next(_authors)
            self._newest_handle, self._newest_author = weakref.ref(handle), handle._author
        return handle._author


def _as_dict(given: object) -> dict[Any, Any] | None:
    """Returns a group's members as a dict, for the native code, or None if `Addition` must."""
    if type(given) is Batch:
        return given._fields
    if ExportedBatch in type(given).__mro__:  # isinstance is slow for an abstract class
        return None
    return values.as_dict(given)


def require_priorities(spec: ReplaySpec) -> None:
    if spec.priority is None:
        raise SchemaError("this buffer has no priorities: pass priority=Priority() to its spec")


def _checked_rows(
    state: BufferState[ReplaySpec], rows: object, single: bool
) -> tuple[dict[str, Any], int]:
    given = list(values.matched(state.spec.fields, rows))
    leading: tuple[int, ...] = ()
    if not single:
        path, field, value = given[0]
        first = values.as_array(f"field {path[-1]!r}", value)
        if first.shape == field.shape:
            raise SchemaError(
                f"field {path[-1]!r}: expected shape {('rows', *field.shape)}, got {first.shape}. "
                "add takes rows along axis 0; for a single row use add_one"
            )
        leading = first.shape[:1] or (1,)
    checked = nest(
        (path, values.converted(path, f, value, leading, state.guarded)) for path, f, value in given
    )
    return checked, leading[0] if leading else 1


def _check_whole_steps(spec: ReplaySpec, count: int, single: bool) -> None:
    if single and spec.envs_per_writer > 1:
        raise SchemaError(
            f"add_one needs envs_per_writer=1, and this buffer has {spec.envs_per_writer}; "
            "add a row for each env with add"
        )
    if count % spec.envs_per_writer:
        raise SchemaError(
            f"expected whole steps, a multiple of envs_per_writer={spec.envs_per_writer} rows, got "
            f"{count}; mark the rows to leave out with valid="
        )
