"""The arrays that a ROWS record holds, in order, for saving and for loading alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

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
        """Those rows' finals. They were handed out in order, so they lie in few runs."""
        if not len(rows):
            return []
        slots = self.final_slots[cells][rows].astype(np.int64) % len(self.finals)
        runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
        return [self.finals[run[0] : run[-1] + 1] for run in runs]
