"""Stores one frame of each step, for a vector env whose observations are stacks of frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import ReplaySpec, SchemaError
from shmbuf.adapter import leaves, nest

if TYPE_CHECKING:
    from numpy.typing import NDArray

# An observation is taken for a stack of frames once this many steps have shifted it along its first
# axis, and no step has done anything else.
_SHIFTS_OF_A_STACK = 16


class EnvFrames:
    """Knows which parts the env gives as stacks, and checks that the buffer can rebuild them.

    ``given`` has the env's fields, and ``paths`` those of them that are stored as one frame.
    """

    def __init__(self, spec: ReplaySpec, given: Mapping[str, Any]) -> None:
        self.paths: set[tuple[str, ...]] = set()
        # Parts that the buffer stacks and whose shape could be a stack's, with the shifts seen.
        self._suspects: dict[tuple[str, ...], int] = {}
        self._pad = spec.episodes.pad if spec.episodes else ""
        depths, held = (spec.episodes and spec.episodes.stack) or {}, dict(leaves(spec.fields))
        for path, field in leaves({"obs": given["obs"]}):
            names = ("/".join(path[:end]) for end in range(1, len(path) + 1))
            depth = next((depths[name] for name in names if name in depths), None)
            if depth is None or path not in held or field.shape[:1] not in ((1,), (depth,)):
                continue
            if held[path].shape == field.shape[1:]:
                self.paths |= {path, ("next_obs", *path[1:])}
            elif field.shape[0] > 1 and len(field.shape) > 1:
                self._suspects[path] = 0

    def refuse_stacks_of_stacks(self, rows: Mapping[str, Any], valid: NDArray[np.bool_]) -> None:
        """Raises if the env gives stacks of frames that the buffer would stack again.

        The shape cannot tell three frames from three colours, so this watches how steps change it.
        """
        for path in list(self._suspects):
            arrays = dict(leaves(rows))
            obs, later = arrays[path][valid], arrays["next_obs", *path[1:]][valid]
            if obs[:, 1:].tobytes() != later[:, :-1].tobytes():
                del self._suspects[path]
                continue
            self._suspects[path] += obs.tobytes() != later.tobytes()
            if self._suspects[path] >= _SHIFTS_OF_A_STACK:
                raise SchemaError(
                    f"the envs give {'/'.join(path)!r} as a stack of frames, and Episodes(stack=) "
                    "would make a stack of stacks of it. Make the fields with "
                    "transition_fields(envs, single_frame=True), or leave out stack"
                )

    def newest(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        return nest((path, a[:, -1] if path in self.paths else a) for path, a in leaves(rows))

    def rebuildable(
        self, rows: Mapping[str, Any], valid: NDArray[np.bool_], starts: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Which envs' ``obs`` are padded as the buffer pads the first row after a break.

        Raises if that is not so where an episode ``starts``, or if a step shifts no stack.
        """
        arrays, padded = dict(leaves(rows)), np.ones(len(valid), bool)
        for path in (path for path in self.paths if path[0] == "obs"):
            obs, later = arrays[path], arrays["next_obs", *path[1:]]
            if obs[valid, 1:].tobytes() != later[valid, :-1].tobytes():
                raise SchemaError(
                    f"{'/'.join(path)!r} is stored as one frame, but a step does not shift it by "
                    "one along axis 0, so it is no stack of frames; leave out single_frame"
                )
            filler = obs[:, -1:] if self._pad == "repeat" else 0
            padded &= (obs[:, :-1] == filler).reshape(len(obs), -1).all(1)
        if (valid & starts & ~padded).any():
            other = "zero" if self._pad == "repeat" else "repeat"
            raise SchemaError(
                f"an episode's first stack is not padded as Episodes(pad={self._pad!r}) would pad "
                f"it; pass pad={other!r}. ale-py pads with 'zero', and FrameStackObservation by "
                "default with 'repeat'"
            )
        return padded
