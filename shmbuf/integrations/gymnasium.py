"""Gymnasium: fields from spaces, and a wrapper that records a vector env's transitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from shmbuf import Field, PeerDied, Replay, SchemaError, Timeout
from shmbuf.adapter import as_array, as_fields, leaves, nest
from shmbuf.integrations._common import quoted, warn_caller
from shmbuf.integrations._env_frames import EnvFrames

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["Recorder", "fields_of", "transition_fields", "values_of"]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Gymnasium 1, Gymnasium 0.29 and ManiSkill, and Stable-Baselines3
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_Result: TypeAlias = tuple[Any, Any, Any, Any, Any]


def fields_of(space: Space[Any]) -> Field | dict[str, Any]:
    """A Field with the space's shape and dtype or, for a Dict or Tuple, a nested dict of them.

    The parts of a Tuple are called ``"0"``, ``"1"`` and so on. An empty Dict in a Dict is left out.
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
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    return {key: p for key, p in parts.items() if not isinstance(p, spaces.Dict) or _parts(p)}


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


def transition_fields(
    env: Env[Any, Any] | VectorEnv, *, single_frame: bool = False
) -> dict[str, Any]:
    """The fields that `Recorder` writes, named as `Episodes` expects them.

    With ``single_frame``, the env's observations are stacks of frames along axis 0, of which only
    the newest is stored. `Episodes` then needs ``stack`` and ``pad``, to rebuild them.
    """
    if isinstance(env, VectorEnv):
        observations, actions = env.single_observation_space, env.single_action_space
    else:
        observations, actions = env.observation_space, env.action_space
    obs = {"obs": _fields_of(observations, ("obs",))}
    if single_frame:
        obs = nest((path, Field(field.shape[1:], field.dtype)) for path, field in leaves(obs))
    return {
        **obs,
        "action": _fields_of(actions, ("action",)),
        "reward": Field(),
        "next_obs": obs["obs"],
        "terminated": Field(dtype="bool"),
        "truncated": Field(dtype="bool"),
    }


class Recorder(VectorWrapper):
    """Adds every step of a vector env to a replay buffer, under any autoreset mode.

    ``next_obs`` at the end of an episode is its final observation, and a step that only resets an
    env is never sampled. Put it outside all other wrappers. ``timeout`` is for `Replay.add`.
    ``autoreset_mode`` is for envs that declare none; without it, the first episode's end tells.
    """

    def __init__(
        self,
        envs: VectorEnv,
        replay: Replay,
        *,
        timeout: float | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise SchemaError(
                f"Recorder wraps a vector env, got {envs!r:.200}; "
                "make one with gymnasium.make_vec(id, num_envs=1)"
            )
        super().__init__(envs)
        self._replay, self._timeout = replay, timeout
        if (count := getattr(envs.unwrapped, "batch_size", None) or envs.num_envs) != envs.num_envs:
            raise SchemaError(
                f"each step returns whichever {count} of the {envs.num_envs} envs are ready, so a "
                "row has no fixed env; make them with batch_size=num_envs"
            )
        self._mode = _declared_mode(envs, autoreset_mode)
        self._mode_is_settled, self._mode_is_a_guess = autoreset_mode is not None, False
        self._frames = EnvFrames(replay.spec, transition_fields(envs))
        self._extra_fields = _extra_fields(envs, replay, self._frames)
        self._stacked = np.zeros(envs.num_envs, bool)  # the buffer holds its earlier frames
        self._obs: Any = None
        self._ended = np.zeros(envs.num_envs, bool)  # and not yet reset
        self._under_way = np.zeros(envs.num_envs, bool)  # has rows that no end flag has closed
        self._broken = True  # the lane's last step may be another Recorder's
        self._held_back: tuple[dict[str, Any], NDArray[np.bool_], _Result] | None = None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resetting an env in the midst of its episode is a break in time for all of them."""
        if self._held_back:
            self._add_held_back()
        # Read first, since the env removes the key. The second is ManiSkill's.
        masks = [options[key] for key in ("reset_mask", "env_idx") if options and key in options]
        chosen = as_array("the envs to reset", masks[0]) if masks else slice(None)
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
            fields, leading = {"extra": self._extra_fields}, (self.num_envs,)
            extra = as_fields(fields, {"extra": extra}, leading, replay=self._replay)["extra"]
        # Envs may clip the actions in place, and reuse the arrays that they return.
        rows = _copied({**extra, "action": values_of(self.single_action_space, actions)})
        obs, reward, terminated, truncated, info = result = self.env.step(actions)
        flags = _copied({"terminated": terminated, "truncated": truncated})
        rows |= {name: flag.astype(bool, copy=False) for name, flag in flags.items()}
        rows |= {"obs": self._obs, "reward": as_array("reward", reward)}
        rows["next_obs"] = self._obs = _copied(values_of(self.single_observation_space, obs))
        ended, valid = rows["terminated"] | rows["truncated"], ~self._ended
        starts, self._under_way = ~self._under_way, valid & ~ended
        was_broken, self._broken = self._broken, True  # stays so if this step is refused
        if self._mode_is_a_guess and (ended | (rows["reward"] != 0))[~valid].any():
            raise SchemaError(
                "the step after an episode's end has a reward or an end flag, so these envs reset "
                "in the same step, and the last next_obs stored was the next episode's. Have them "
                "put the final observation in info['final_obs'], and pass autoreset_mode='SameStep'"
            )
        if not self._mode_is_settled and ended.any():
            self._settle_mode(ended, info)
        if self._mode is not AutoresetMode.SAME_STEP:
            self._ended = ended
        elif ended.any():
            rows["next_obs"] = self._with_final_observations(ended, info)
        if self._frames.paths:
            valid = self._with_whole_stacks(rows, valid, starts, was_broken)
            rows = self._frames.newest(rows)
        self._held_back, self._broken = (rows, valid, result), was_broken

    def _settle_mode(self, ended: NDArray[np.bool_], info: Any) -> None:
        """At the first episode's end, a final observation in ``info`` tells of same-step resets."""
        self._mode_is_settled = True
        has_final = _final_observation(info, int(ended.argmax())) is not None
        if self._mode is None and has_final:
            self._mode = AutoresetMode.SAME_STEP
        elif self._mode is None:
            self._mode, self._mode_is_a_guess = AutoresetMode.NEXT_STEP, True
            warn_caller(
                "these envs declare no autoreset mode and gave no final observation in info, so "
                "they are taken to reset at the next step. Pass autoreset_mode= to the Recorder to "
                "say so"
            )
        elif self._mode is AutoresetMode.NEXT_STEP and has_final:
            # Gymnasium writes a vector env's mode into the metadata of the single envs' class.
            self._mode_is_a_guess = True
            warn_caller(
                "these envs declare next-step resets, but gave a final observation in info, as "
                "envs do that reset in the same step. Pass autoreset_mode= to the Recorder to say "
                "which it is"
            )

    def _with_whole_stacks(
        self,
        rows: dict[str, Any],
        valid: NDArray[np.bool_],
        starts: NDArray[np.bool_],
        broken: bool,
    ) -> NDArray[np.bool_]:
        """Leaves out an env whose earlier frames a break has cut off, until its next episode."""
        padded = self._frames.rebuildable(rows, valid, starts)
        whole = valid & (padded | (self._stacked & (not broken)))
        if broken and (valid & ~whole).any():
            warn_caller(
                "a reset in the midst of one env's episode cuts the others off from their earlier "
                "frames, so the rest of their episodes is left out. End it with truncated instead"
            )
        self._stacked = whole
        return whole

    def _with_final_observations(self, ended: NDArray[np.bool_], info: Any) -> Any:
        batch = _copied({"obs": self._obs})
        for env in np.flatnonzero(ended).tolist():
            if (found := _final_observation(info, env)) is None:
                raise SchemaError(
                    "an episode ended under SAME_STEP autoreset, but info has no 'final_obs'; "
                    "have the env and its wrappers pass it on, or use another autoreset mode"
                )
            final, row = found
            parts = leaves({"obs": values_of(self.single_observation_space, final)})
            for (_, array), (_, part) in zip(leaves(batch), parts, strict=True):
                array[env] = as_array("the final observation", part if row is None else part[row])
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


def _declared_mode(envs: VectorEnv, given: AutoresetMode | str | None) -> AutoresetMode | None:
    """Vector envs share metadata dicts, above all the base class's, so an attribute comes first."""
    metadata = {} if envs.metadata is VectorEnv.metadata else envs.metadata
    mode = given or getattr(envs.unwrapped, "autoreset_mode", metadata.get("autoreset_mode"))
    modes: dict[Any, AutoresetMode] = {n: m for m in AutoresetMode for n in (m, m.name, m.value)}
    if mode is not None and mode not in modes:
        names = quoted(mode.value for mode in AutoresetMode)
        raise SchemaError(
            f"autoreset_mode must be an AutoresetMode or one of {names}, got {mode!r}"
        )
    return modes.get(mode)


def _final_observation(info: Any, env: int) -> tuple[Any, int | None] | None:
    """One env's final observation and None, or a batch of them and the env's row in it."""
    source = info[env] if isinstance(info, list | tuple) else info
    finals = next((source[key] for key in _FINAL_KEYS if source.get(key) is not None), None)
    if finals is None or source is not info:
        return None if finals is None else (finals, None)
    if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object):
        return None if finals[env] is None else (finals[env], None)
    return finals, env


def _copied(value: Any) -> Any:
    if isinstance(value, Mapping):
        return nest((path, _copied(part)) for path, part in leaves(value))
    return as_array("a value of the envs", value).copy()


def _extra_fields(envs: VectorEnv, replay: Replay, frames: EnvFrames) -> dict[str, Any]:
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
    held = {"/".join(path): field.shape for path, field in leaves(ours)}
    needed = {"/".join(path): f.shape[path in frames.paths :] for path, f in leaves(wanted)}
    if unlike := [name for name in {**needed, **held} if held.get(name) != needed.get(name)]:
        raise SchemaError(
            f"the buffer's fields do not fit these envs at {quoted(unlike)}: it has {held}, and "
            f"they need {needed}. Make its ReplaySpec from transition_fields(envs). To store "
            "stacks of n frames as one frame each, add single_frame=True there, and give the spec "
            "Episodes(stack={'obs': n})"
        )
    return {name: field for name, field in spec.fields.items() if name not in wanted}
