"""Takes the stacks of SB3's ``VecFrameStack`` apart into frames, and joins them again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from shmbuf import Field, SchemaError
from shmbuf.adapter import leaves, nest

if TYPE_CHECKING:
    from numpy.typing import NDArray


class FrameStack:
    """``VecFrameStack`` concatenates ``depth`` frames along one axis, after zeros at the start.

    The methods take the rows of a buffer, and change ``obs`` and ``next_obs``.
    """

    def __init__(self, space: spaces.Space[Any], depth: int, channels_order: Any) -> None:
        self.depth = depth
        self._axes: dict[tuple[str, ...], int] = {}
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        for key, part in parts.items():
            order = (
                channels_order.get(key) if isinstance(channels_order, Mapping) else channels_order
            )
            if order not in (None, "first", "last"):
                raise SchemaError(f"channels_order must be 'first', 'last' or None, got {order!r}")
            # By the time that an image reaches the buffer, SB3 has moved its channels to the front.
            shape = part.shape if isinstance(part, spaces.Box) else ()
            is_first = order == "first" or (is_image_space(part) and shape[0] == min(shape))
            axis = 0 if is_first else len(shape) - 1
            if not shape or shape[axis] % depth:
                raise SchemaError(f"{part} is not {depth} frames along axis {axis}. {self._remedy}")
            for name in ("obs", "next_obs"):
                self._axes[(name,) if key is None else (name, str(key))] = axis

    @property
    def _remedy(self) -> str:
        return (
            f"frame_stack={self.depth} and channels_order must be the n_stack and channels_order "
            "of a VecFrameStack around the envs; otherwise leave frame_stack out"
        )

    def fields(self, stacked: Mapping[str, Any]) -> dict[str, Any]:
        """One frame for each stack, and ``frames``: how many of a stack's are not padding."""

        def one_frame(field: Field, axis: int) -> Field:
            shape = list(field.shape)
            shape[axis] //= self.depth
            return Field(shape, field.dtype)

        changed = (
            (p, one_frame(f, self._axes[p]) if p in self._axes else f) for p, f in leaves(stacked)
        )
        return {**nest(changed), "frames": Field(dtype="uint16")}

    def split(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        """Views shaped (rows, depth, *frame), as the buffer samples them."""

        def frames(array: NDArray[Any], axis: int) -> NDArray[Any]:
            before, size, after = (
                array.shape[: axis + 1],
                array.shape[axis + 1],
                array.shape[axis + 2 :],
            )
            apart = array.reshape(*before, self.depth, size // self.depth, *after)
            return np.moveaxis(apart, axis + 1, 1)

        return nest(
            (p, frames(a, self._axes[p]) if p in self._axes else a) for p, a in leaves(rows)
        )

    def join(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `split`. It copies nothing where the frames lie along axis 0."""

        def stacks(array: NDArray[Any], axis: int) -> NDArray[Any]:
            shape = [len(array), *array.shape[2:]]
            shape[axis + 1] *= self.depth
            return np.moveaxis(array, 1, axis + 1).reshape(shape)

        return nest(
            (p, stacks(a, self._axes[p]) if p in self._axes else a) for p, a in leaves(rows)
        )

    def newest(
        self, rows: Mapping[str, Any], starts: NDArray[np.bool_], going_on: NDArray[np.bool_]
    ) -> dict[str, Any]:
        """The rows to store for one step, once its stacks are known to be VecFrameStack's.

        A final observation is not checked, since VecNormalize rounds and clips it.
        """
        arrays, count = dict(leaves(self.split(rows))), len(starts)
        filled = np.zeros((count, self.depth), bool)
        filled[:, -1] = True
        for path in (path for path in self._axes if path[0] == "obs"):
            obs, later = arrays[path], arrays["next_obs", *path[1:]]
            if obs[going_on, 1:].tobytes() != later[going_on, :-1].tobytes():
                raise SchemaError(f"a step does not shift the stack by one frame. {self._remedy}")
            filled |= obs.any(tuple(range(2, obs.ndim)))
        frames = (self.depth - filled.argmax(1)).astype(np.uint16)
        if (frames[starts] > 1).any():
            raise SchemaError(f"an episode's first stack is not padded with zeros. {self._remedy}")
        kept = nest((p, a[:, -1] if p in self._axes else a) for p, a in arrays.items())
        return {**kept, "frames": frames}

    @staticmethod
    def is_whole(sampled: Mapping[str, Any]) -> NDArray[np.bool_]:
        """False where the buffer has padded real frames away, as just after a load."""
        frames = sampled["frames"]
        return np.asarray(np.count_nonzero(frames, axis=1) >= frames[:, -1])
