"""Works out which env and step each row of a TorchRL batch is, and where the breaks are.

A collector's batch is ``[envs, time]``, and flattening it puts one env after the other. The buffer
takes one step after the other. A flat batch can be in either order, so we look for clues in its
rows. A row's ``next`` values equal the top-level values of the row that follows it, and the two
rows have the same trajectory id.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import ReplaySpec, SchemaError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Path = tuple[str, ...]
TRAJECTORY: Path = ("collector", "traj_ids")
END_FLAGS = ("done", "terminated", "truncated")


class Timeline:
    """Orders one writer's batches, given as flat arrays by path. It remembers the last step."""

    def __init__(self, spec: ReplaySpec, end_flags: Sequence[str] = ()) -> None:
        self._envs, self._is_timed = spec.envs_per_writer, spec.episodes is not None
        names = (spec.episodes.terminated, spec.episodes.truncated) if spec.episodes else ()
        self._end_flags = {name for name in (*names, *end_flags) if name}
        self._next_of = (spec.episodes and spec.episodes.next_of) or {}
        self._last: dict[Path, NDArray[Any]] = {}
        self._last_goes_on = np.zeros(self._envs, bool)
        # For each clue, how many more links between steps have held than broken. A link holds if
        # the clue's two keys are equal in the two rows. In made-up data, none holds.
        self._trust: dict[Path, int] = {}

    def order(
        self, arrays: Mapping[Path, Any], shape: Sequence[int], names: Sequence[str | None]
    ) -> NDArray[np.int64]:
        """The rows' places in the batch, in the order that `Replay.add` takes."""
        envs, places = self._envs, np.arange(math.prod(shape))
        if "time" in names and len(shape) > 1 and len(places) == envs * shape[names.index("time")]:
            return np.moveaxis(places.reshape(shape), names.index("time"), 0).ravel()
        is_by_env = len(shape) > 1 and math.prod(shape[:-1]) == envs
        if self._is_timed and len(shape) > 1 and not is_by_env:
            raise SchemaError(
                f"expected a TensorDict shaped [{envs}, time], got {list(shape)}. Set "
                "envs_per_writer in the ReplaySpec to the number of envs, and if time is another "
                "axis, name it: data.refine_names('time', ...)"
            )
        if len(places) % envs:
            raise SchemaError(
                f"{len(places):,} rows are not whole steps of {envs} envs. Pass a batch shaped "
                f"[{envs}, time]. To add whole trajectories one after the other, give the "
                "ReplaySpec envs_per_writer=1"
            )
        if len(places) <= envs or envs == 1:
            return places
        by_env = places.reshape(envs, -1).T.ravel()
        usual, other = (by_env, places) if is_by_env else (places, by_env)
        if not self._is_timed or (is_by_env and shape[0] != shape[-1]):
            return usual
        fit, other_fit = (self._fit(arrays, order) for order in (usual, other))
        if other_fit > max(fit, 0.5):
            return other
        if not is_by_env and not fit > max(other_fit, 0.5):
            raise SchemaError(
                "nothing in this flat batch tells which env a row is from. Pass it shaped "
                f"[{envs}, time], as a collector gives it"
            )
        return usual

    def _clues(self, arrays: Mapping[Path, Any]) -> list[tuple[Path, Path]]:
        """Pairs of a key in one row, and the key of the following row that should equal it."""
        if TRAJECTORY in arrays:
            return [(TRAJECTORY, TRAJECTORY)]
        by_name, pairs = {"/".join(path): path for path in arrays}, []
        for name, path in by_name.items():
            earlier = name[5:] if name.startswith(("next/", "next_")) else ""
            for later, source in self._next_of.items():
                if f"{name}/".startswith(f"{later}/"):
                    earlier = source + name.removeprefix(later)
            if earlier in by_name and path[-1] not in (*END_FLAGS, "reward"):
                pairs.append((path, by_name[earlier]))
        return [(a, b) for a, b in pairs if arrays[a].shape == arrays[b].shape and arrays[a].size]

    def _goes_on(self, arrays: Mapping[Path, Any], count: int) -> NDArray[np.bool_]:
        ends = np.zeros(count, bool)
        for path, array in arrays.items():
            if "/".join(path) in self._end_flags and array.size == count:
                ends |= array.ravel() != 0
        return ~ends

    def _fit(self, arrays: Mapping[Path, Any], order: NDArray[np.int64]) -> float:
        """The share of links between steps that hold in that order, by the clue that fits worst."""
        rows, following = order[: -self._envs], order[self._envs :]
        goes_on = self._goes_on(arrays, len(order))[rows]
        rows, following = rows[goes_on], following[goes_on]
        if not len(rows):
            return 1.0
        shares = [
            _same(arrays[a][rows], arrays[b][following]).mean() for a, b in self._clues(arrays)
        ]
        return float(min(shares, default=0.0))

    def breaks(self, arrays: Mapping[Path, Any], count: int) -> list[int]:
        """Finds the steps where an env was reset with no end flag, and returns their first rows.

        ``arrays`` are in the order of `Replay.add`.
        """
        envs = self._envs
        if not self._is_timed or not count:
            return []
        goes_on = np.concatenate([self._last_goes_on, self._goes_on(arrays, count)])
        broken, last = np.zeros(count, bool), {}
        for said, seen in self._clues(arrays):
            first = _same(self._last.get(said, arrays[seen][:envs]), arrays[seen][:envs])
            holds = np.concatenate([first, _same(arrays[said][:-envs], arrays[seen][envs:])])
            votes = np.where(holds, 1, -1)[goes_on[:count]]
            self._trust = {**self._trust, said: self._trust.get(said, 0) + int(votes.sum())}
            if said == TRAJECTORY or self._trust[said] > 0:
                broken |= goes_on[:count] & ~holds
            last[said] = arrays[said][-envs:].copy()
        self._last, self._last_goes_on = last, goes_on[count:]
        return [step * envs for step in np.flatnonzero(broken.reshape(-1, envs).any(1)).tolist()]

    def trajectory_starts(
        self, arrays: Mapping[Path, Any], known: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Marks the rows that begin a trajectory. Each env's rows must lie together.

        They are the ``known`` starts, and the rows after an end flag or a jump in the observations.
        """
        starts = known.copy()
        starts[1:] |= ~self._goes_on(arrays, len(starts))[:-1]
        linked = ~starts[1:]
        for said, seen in self._clues(arrays):
            holds = _same(arrays[said][:-1], arrays[seen][1:])
            if 2 * holds[linked].sum() > linked.sum():
                starts[1:] |= ~holds
        return starts


def _same(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns whether the two arrays are equal in each row. A NaN equals a NaN."""
    if first.shape != second.shape:
        return np.zeros(len(second), bool)
    equal = (first == second) | ((first != first) & (second != second))
    return np.asarray(equal.all(tuple(range(1, equal.ndim))))
