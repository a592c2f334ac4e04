"""Takes stacked observations apart into frames, and joins them again.

SB3's ``VecFrameStack`` concatenates frames along the first or last axis, and starts an episode with
zeros. Gymnasium's ``FrameStackObservation`` stacks them along a new first axis, and by default
repeats the first frame. The buffer tells them apart by the data.
"""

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

# Stored beside each frame: how many of its stack's frames are not padding, and whether the padding
# repeats the first of them or is zero.
PADDING_FIELDS = {"frames": Field(dtype="uint16"), "repeats": Field(dtype="bool")}


class FrameStack:
    """Converts the ``obs`` and ``next_obs`` of a buffer's rows between stacks and single frames.

    ``axes`` has the axis of the frames for each part of an observation, by its path below ``obs``.
    """

    def __init__(self, space: spaces.Space[Any], depth: int, channels_order: Any) -> None:
        self.depth = depth
        self.axes: dict[tuple[str, ...], int] = {}
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        for key, part in parts.items():
            order = (
                channels_order.get(key) if isinstance(channels_order, Mapping) else channels_order
            )
            if order not in (None, "first", "last"):
                raise SchemaError(f"channels_order must be 'first', 'last' or None, got {order!r}")
            shape = part.shape or ()
            if not (possible := self._possible_axes(shape)):
                raise SchemaError(f"{part} is not {depth} frames along any axis. {self._remedy}")
            # By the time that an image reaches the buffer, SB3 has moved its channels to the front.
            is_first = order == "first" or (is_image_space(part) and shape[0] == min(shape))
            path = () if key is None else (str(key),)
            self.axes[path] = possible[0 if is_first else -1]

    @property
    def _remedy(self) -> str:
        return (
            f"frame_stack={self.depth} must be the depth of a VecFrameStack or a "
            "FrameStackObservation around the envs, and channels_order='first' or 'last' says "
            "along which axis it stacks; otherwise leave frame_stack out"
        )

    def _possible_axes(self, shape: tuple[int, ...]) -> list[int]:
        return [axis for axis, size in enumerate(shape) if size % self.depth == 0]

    def find_axes(self, rows: Mapping[str, Any]) -> None:
        """Finds the frames' axes from how the stacks shift in this step, if the step shows it."""
        arrays = dict(leaves(rows))
        for path, assumed in self.axes.items():
            obs, later = arrays["obs", *path], arrays["next_obs", *path]
            for axis in (assumed, *self._possible_axes(obs.shape[1:])):
                if _is_shifted(self._frames(obs, axis), self._frames(later, axis)):
                    self.axes[path] = axis
                    break

    def take_axes(self, stacked: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
        """Finds the frames' axes by comparing the stacks' fields with those in a store."""
        stacks, frames = dict(leaves(stacked)), dict(leaves(stored))
        for path in self.axes:
            whole, frame = stacks["obs", *path], frames.get(("obs", *path))
            for axis in self._possible_axes(whole.shape):
                if frame and frame.shape == self._one_frame(whole, axis).shape:
                    self.axes[path] = axis

    def _one_frame(self, field: Field, axis: int) -> Field:
        shape = list(field.shape)
        shape[axis] //= self.depth
        return Field(shape, field.dtype)

    def fields(self, stacked: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the fields to store, with one frame for each stack."""
        return self._each_stack(self._one_frame, stacked) | PADDING_FIELDS

    def _each_stack(self, change: Any, rows: Mapping[str, Any]) -> dict[str, Any]:
        return nest(
            (path, change(value, self.axes[path[1:]]) if path[0].endswith("obs") else value)
            for path, value in leaves(rows)
        )

    def _frames(self, stacks: NDArray[Any], axis: int) -> NDArray[Any]:
        """Returns a view shaped (rows, depth, *frame), as the buffer gives it back."""
        before, (size, *after) = stacks.shape[: axis + 1], stacks.shape[axis + 1 :]
        apart = stacks.reshape(*before, self.depth, size // self.depth, *after)
        return np.moveaxis(apart, axis + 1, 1)

    def check(
        self, rows: Mapping[str, Any], starts: NDArray[np.bool_], going_on: NDArray[np.bool_]
    ) -> None:
        """Raises unless a step's stacks can be rebuilt from single frames.

        A final observation is not checked, since VecNormalize rounds and clips it.
        """
        arrays = dict(leaves(self._each_stack(self._frames, rows)))
        for path in self.axes:
            if not _is_shifted(arrays["obs", *path][going_on], arrays["next_obs", *path][going_on]):
                raise SchemaError(f"a step does not shift the stack by one frame. {self._remedy}")
        if starts.any() and (self._padding(rows)["frames"][starts] > 1).any():
            raise SchemaError(
                "an episode's first stack is padded neither with zeros nor with its first frame, "
                "so it cannot be rebuilt. Use one of those paddings, or leave frame_stack out"
            )

    def _padding(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        zero: Any = True
        repeated: Any = True
        for path, stacks in leaves({"obs": rows["obs"]}):
            frames = self._frames(stacks, self.axes[path[1:]])
            within = tuple(range(2, frames.ndim))
            zero &= ~frames[:, :-1].any(within)
            repeated &= (frames[:, :-1] == frames[:, 1:]).all(within)
        zeros, copies = (np.logical_and.accumulate(each, 1).sum(1) for each in (zero, repeated))
        real = self.depth - np.maximum(zeros, copies)
        return {"frames": real.astype(np.uint16), "repeats": copies > zeros}

    def newest_frames(self, rows: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the rows to store for one step."""
        frames = self._each_stack(lambda stacks, axis: self._frames(stacks, axis)[:, -1], rows)
        return frames | self._padding(rows)

    def lacking_frames(self, stored: Mapping[str, Any]) -> NDArray[np.intp]:
        """Returns the rows whose earlier frames the buffer never had, and has replaced by zeros."""
        frames = stored["frames"]
        lacking: NDArray[np.bool_] = (frames != 0).sum(1) < frames[:, -1]
        return lacking.nonzero()[0]

    def join(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the env's stacks. Repeated frames are written into ``stored`` over its zeros."""
        repeating = stored["repeats"].nonzero()[0]

        def stacks(frames: NDArray[Any], axis: int, is_next: bool) -> NDArray[Any]:
            if len(repeating):
                real = stored["frames"][repeating, -1:].astype(int) + is_next
                sources = np.maximum(np.arange(self.depth), self.depth - real)
                frames[repeating] = frames[repeating[:, None], sources]
            shape = [len(frames), *frames.shape[2:]]
            shape[axis + 1] *= self.depth
            if axis:
                frames = np.ascontiguousarray(np.moveaxis(frames, 1, axis + 1))
            return frames.reshape(shape)

        rows = {name: value for name, value in stored.items() if name not in PADDING_FIELDS}
        for name in rows.keys() & {"obs", "next_obs"}:
            parts = leaves(rows[name]) if isinstance(rows[name], dict) else [((), rows[name])]
            rows |= nest(
                ((name, *path), stacks(frames, self.axes[path], name == "next_obs"))
                for path, frames in parts
            )
        return rows


def _is_shifted(frames: NDArray[Any], later: NDArray[Any]) -> bool:
    return frames[:, 1:].tobytes() == later[:, :-1].tobytes()
