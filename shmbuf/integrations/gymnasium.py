"""Gymnasium: fields from spaces, and a wrapper that records a vector env's transitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmbuf import Field, PeerDied, Replay, SchemaError, Timeout
from shmbuf.adapter import as_fields, leaves, nest
from shmbuf.integrations._common import quoted

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["Recorder", "fields_of", "transition_fields", "values_of"]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_Result: TypeAlias = tuple[Any, Any, Any, Any, Any]


def fields_of(space: Space[Any]) -> Field | dict[str, Any]:
    """A Field with the space's shape and dtype or, for a Dict or Tuple, a nested dict of them.

    The parts of a Tuple are called ``"0"``, ``"1"`` and so on.
    """
    return _fields_of(space, ())


def _fields_of(space: object, path: tuple[str, ...]) -> Field | dict[str, Any]:
    if isinstance(space, _ARRAY_SPACES):
        return Field(space.shape or (), np.dtype(space.dtype))
    where = f" at {'/'.join(path)!r}" if path else ""
    if not (parts := _parts(space)):
        raise SchemaError(
            f"no field can hold {space!r:.200}{where}. Fields have a fixed size: use Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a non-empty Dict or Tuple of those, and "
            "pad what varies"
        )
    group = {str(key): _fields_of(part, (*path, str(key))) for key, part in parts.items()}
    if len(group) < len(parts):
        raise SchemaError(f"the Dict{where} has two keys that read the same; rename one")
    return group


def _parts(space: object) -> Mapping[Any, Space[Any]]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else {}


def values_of(space: Space[Any], value: Any) -> Any:
    """A member of the space, or a batch of them, nested as `fields_of` is. Nothing is copied."""
    if not (parts := _parts(space)):
        return value
    return {str(key): values_of(part, _part(value, key, space)) for key, part in parts.items()}


def _part(value: Any, key: object, space: Space[Any]) -> Any:
    try:
        return value[key]
    except (LookupError, TypeError):
        raise SchemaError(
            f"expected a member of {space!r:.200}, but {value!r:.200} has no part {key!r}"
        ) from None


def transition_fields(env: Env[Any, Any] | VectorEnv) -> dict[str, Any]:
    """The fields that `Recorder` writes, named as `Episodes` expects them."""
    if isinstance(env, VectorEnv):
        observations, actions = env.single_observation_space, env.single_action_space
    else:
        observations, actions = env.observation_space, env.action_space
    return {
        "obs": _fields_of(observations, ("obs",)),
        "action": _fields_of(actions, ("action",)),
        "reward": Field(),
        "next_obs": _fields_of(observations, ("next_obs",)),
        "terminated": Field(dtype="bool"),
        "truncated": Field(dtype="bool"),
    }


class Recorder(VectorWrapper):
    """Adds every step of a vector env to a replay buffer, under any autoreset mode.

    ``next_obs`` at the end of an episode is its final observation, and a step that only resets an
    env is never sampled. Put it outside all other wrappers. ``timeout`` is for `Replay.add`.
    """

    def __init__(self, envs: VectorEnv, replay: Replay, *, timeout: float | None = None) -> None:
        if not isinstance(envs, VectorEnv):
            raise SchemaError(
                f"Recorder wraps a vector env, got {envs!r:.200}; "
                "make one with gymnasium.make_vec(id, num_envs=1)"
            )
        super().__init__(envs)
        self._replay, self._timeout = replay, timeout
        # Vector envs of one class may share one metadata dict, so the attribute comes first.
        mode = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", mode))
        self._extra_fields = _extra_fields(envs, replay)
        self._obs: Any = None
        self._ended = np.zeros(envs.num_envs, bool)  # and not yet reset
        self._under_way = np.zeros(envs.num_envs, bool)  # has rows that no end flag has closed
        self._broken = False
        self._held_back: tuple[dict[str, Any], NDArray[np.bool_], _Result] | None = None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resetting an env in the midst of its episode is a break in time for all of them."""
        if self._held_back:
            self._add_held_back()
        chosen = (options or {}).get("reset_mask", slice(None))  # the env removes this key
        obs, info = self.env.reset(seed=seed, options=options)
        self._broken |= bool(self._under_way[chosen].any())
        self._ended[chosen] = self._under_way[chosen] = False
        self._obs = _copied(values_of(self.single_observation_space, obs))
        return obs, info

    def step(self, actions: Any, extra: Mapping[str, Any] | None = None) -> _Result:
        """``extra`` has the buffer's other fields, with one row for each env.

        After `Timeout` or `PeerDied`, the next call finishes that step, and ignores its arguments.
        """
        if not self._held_back:
            self._take_step(actions, extra or {})
        return self._add_held_back()

    def _take_step(self, actions: Any, extra: Mapping[str, Any]) -> None:
        if self._obs is None:
            raise ResetNeeded("call reset on the Recorder before its first step")
        if extra or self._extra_fields:
            extra = as_fields({"extra": self._extra_fields}, {"extra": extra}, (self.num_envs,))[
                "extra"
            ]
        # Envs may clip the actions in place, and reuse the arrays that they return.
        rows = _copied({**extra, "action": values_of(self.single_action_space, actions)})
        obs, reward, terminated, truncated, info = result = self.env.step(actions)
        ended, valid = np.logical_or(terminated, truncated), ~self._ended
        rows |= {"obs": self._obs, "reward": reward}
        rows |= {"terminated": terminated, "truncated": truncated}
        rows["next_obs"] = self._obs = _copied(values_of(self.single_observation_space, obs))
        self._under_way = valid & ~ended
        if self._mode is not AutoresetMode.SAME_STEP:
            self._ended = ended
        elif ended.any():
            rows["next_obs"] = self._with_final_observations(ended, info)
        self._held_back = rows, valid, result

    def _with_final_observations(self, ended: NDArray[np.bool_], info: Any) -> Any:
        batch = _copied({"obs": self._obs})
        for env in np.flatnonzero(ended):
            try:
                final = info[env]["final_obs"] if isinstance(info, list) else info["final_obs"][env]
            except KeyError:
                raise SchemaError(
                    "an episode ended under SAME_STEP autoreset, but info has no 'final_obs'; "
                    "have the env and its wrappers pass it on, or use another autoreset mode"
                ) from None
            parts = leaves({"obs": values_of(self.single_observation_space, final)})
            for (_, array), (_, part) in zip(leaves(batch), parts, strict=True):
                array[env] = part
        return batch["obs"]

    def _add_held_back(self) -> _Result:
        assert self._held_back
        held_back, self._held_back = self._held_back, None
        rows, valid, result = held_back
        if self._broken:
            self._replay.break_episodes()
        self._broken = True  # stays so if these rows are lost, so that no window spans the gap
        try:
            self._replay.add(rows, valid=valid, timeout=self._timeout)
        except (Timeout, PeerDied):
            self._held_back, self._broken = held_back, False
            raise
        self._broken = False
        return result


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return nest((path, _copied(part)) for path, part in leaves(value))
    return np.asarray(value).copy()


def _extra_fields(envs: VectorEnv, replay: Replay) -> dict[str, Any]:
    """The buffer's other fields, once it is known to fit these envs."""
    spec, wanted = replay.spec, transition_fields(envs)
    if spec.envs_per_writer != envs.num_envs and (
        spec.episodes or envs.num_envs % spec.envs_per_writer
    ):
        raise SchemaError(
            f"there are {envs.num_envs} envs, but the buffer has envs_per_writer="
            f"{spec.envs_per_writer}; give its ReplaySpec envs_per_writer={envs.num_envs}"
        )
    ours = {name: field for name, field in spec.fields.items() if name in wanted}
    held, needed = ({"/".join(p): f.shape for p, f in leaves(side)} for side in (ours, wanted))
    if unlike := [name for name in {**needed, **held} if held.get(name) != needed.get(name)]:
        raise SchemaError(
            f"the buffer's fields do not fit these envs at {quoted(unlike)}: it has {held}, and "
            f"they need {needed}. Make its ReplaySpec from transition_fields(envs)"
        )
    return {name: field for name, field in spec.fields.items() if name not in wanted}
