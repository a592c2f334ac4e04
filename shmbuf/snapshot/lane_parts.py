"""The arrays that a ROWS record holds, in order, for saving and for loading alike."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers.replay_end import ReplayEnd, has_final

if TYPE_CHECKING:
    from numpy.typing import NDArray


class LaneParts:
    """First ``flags``, then each of ``per_row``, then the finals of the rows that have one."""

    def __init__(self, end: ReplayEnd, lane: int) -> None:
        self.flags = end.lane_array("flags")[lane]
        self.per_row: list[NDArray[Any]] = [end.lane_array("rows", width=end.form.row_bytes)[lane]]
        if end.spec.priority:
            self.per_row += [
                end.lane_array(name, "float32")[lane] for name in ("first_priorities", "tree")
            ]
        self._envs = end.spec.envs_per_writer
        self._control = end.control
        self.stores_once = bool(end.lane_finals)
        if self.stores_once:
            self.final_slots = end.lane_array("final_slots", "uint32")[lane]
            self.final_owners = end.lane_array("final_owners", "uint64")[lane]
            self.finals = end.lane_array("finals", width=end.form.final_bytes)[lane]
            self.per_row.append(self.final_slots)

    def rows_with_finals(self, cells: slice) -> NDArray[np.intp]:
        """Counted from the first of ``cells``."""
        return np.flatnonzero(has_final(self.flags[cells]) & self.stores_once)

    def final_runs(self, cells: slice, rows: NDArray[np.intp]) -> list[NDArray[np.uint8]]:
        return list(self._runs(self.final_slots[cells][rows])) if len(rows) else []

    def _runs(self, slots: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
        """The finals in those slots. They were handed out in order, so they lie in few runs."""
        slots = slots.astype(np.int64) % len(self.finals)
        for run in np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1) if len(slots) else ():
            yield self.finals[run[0] : run[-1] + 1]

    def saved(self, cells: slice, start: int) -> tuple[Iterator[NDArray[Any]], Callable[[], bool]]:
        """The arrays to save, and a test that the breaks' finals among them were not reused."""
        if not self.stores_once:
            return (array[cells] for array in (self.flags, *self.per_row)), lambda: True
        flags = self.flags[cells].copy()  # first: a break's flag is set after its final is written
        self._control[0]  # a fence
        slots = self.final_slots[cells].copy()
        breaks = np.flatnonzero(
            flags & (_native.ROW_ENDS | _native.ROW_BREAKS) == _native.ROW_BREAKS
        )

        def owned(rows: NDArray[np.intp], at: NDArray[np.uint32]) -> NDArray[np.bool_]:
            owners = self.final_owners[at % len(self.finals)]
            return np.asarray(owners == (rows + start).astype(np.uint64) | np.uint64(1 << 63))

        kept = breaks[owned(breaks, slots[breaks])]
        kept_slots = slots[kept]
        flags[breaks] &= 0xFF ^ _native.ROW_BREAKS
        flags[kept] |= _native.ROW_BREAKS | _native.ROW_ENDS
        ending = np.flatnonzero(has_final(flags))
        finals = self._runs(sources := slots[ending])
        # A break's final may be handed out after others of its step. A loader takes the last row's
        # slot for the newest, so each step's slots are saved in the order of their handing out.
        steps, room = ending // self._envs, len(self.finals)
        ages = sources.astype(np.int64) - sources[np.searchsorted(steps, steps)]
        slots[ending] = sources[np.lexsort(((ages + room // 2) % room, steps))]
        arrays = chain([flags], (array[cells] for array in self.per_row[:-1]), [slots], finals)
        return arrays, lambda: bool(owned(kept, kept_slots).all())
