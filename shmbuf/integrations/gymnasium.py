"""Gymnasium: fields from spaces, and a wrapper that records a vector env's transitions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import Env
from gymnasium.error import ResetNeeded

try:
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
except ImportError:
    raise ImportError(
        f"shmbuf's adapters need Gymnasium 1.1 or later, and this is {gymnasium.__version__}, "
        "whose vector envs do not say how they reset. Run: pip install 'gymnasium>=1.1'"
    ) from None

from shmbuf import Field, PeerDied, Replay, SchemaError, Timeout
from shmbuf.adapter import as_array, as_fields, leaves, nest
from shmbuf.integrations._autoreset import Autoreset
from shmbuf.integrations._common import quoted, warn_caller
from shmbuf.integrations._env_frames import EnvFrames
from shmbuf.integrations._env_spaces import copied, fields_at, fields_of, values_of
from shmbuf.integrations._internals import DiskError, rows_added_before
from shmbuf.integrations._vector_envs import as_vector_env, reward_shape, single_space

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["Recorder", "fields_of", "transition_fields", "values_of"]

_Result: TypeAlias = tuple[Any, Any, Any, Any, Any]


def transition_fields(
    env: Env[Any, Any] | VectorEnv, *, single_frame: bool = False
) -> dict[str, Any]:
    """Makes the fields that `Recorder` writes for an env, named as `Episodes` expects them.

    Args:
        env: One env, or a batch of them. The fields are those of one env's step. An env with a
            ``reward_space``, as in MO-Gymnasium, gets a reward for each objective.
        single_frame: The env's observations are stacks of frames along axis 0, of which only the
            newest is stored. `Episodes` then needs ``stack`` and ``pad``, to rebuild them.

    Returns:
        ``obs``, ``action``, ``reward``, ``next_obs``, ``terminated`` and ``truncated``.

    Raises:
        SchemaError: The env lacks a space, or has one without a fixed size.
    """
    observations, actions = (
        single_space(env, "observation_space"),
        single_space(env, "action_space"),
    )
    obs = {"obs": fields_at(observations, ("obs",))}
    if single_frame:
        obs = nest((path, Field(field.shape[1:], field.dtype)) for path, field in leaves(obs))
    return {
        **obs,
        "action": fields_at(actions, ("action",)),
        "reward": Field(reward_shape(env)),
        "next_obs": obs["obs"],
        "terminated": Field(dtype="bool"),
        "truncated": Field(dtype="bool"),
    }


class Recorder(VectorWrapper):
    """Adds every step of a vector env to a replay buffer, under any autoreset mode.

    ``next_obs`` at the end of an episode is its final observation, and a step that only resets an
    env is never sampled. Put it outside all other wrappers.

    Args:
        envs: A vector env, or a `gymnasium.Env` that steps ``num_envs`` envs at once.
        replay: A buffer with the fields of `transition_fields`, and perhaps others.
        timeout: As for `Replay.add`.
        autoreset_mode: How the envs reset. It is needed if they neither declare that nor put
            final observations in ``info``.

    Raises:
        SchemaError: The buffer does not fit the envs.
    """

    def __init__(
        self,
        envs: VectorEnv | Env[Any, Any],
        replay: Replay,
        *,
        timeout: float | None = None,
        autoreset_mode: AutoresetMode | str | None = None,
    ) -> None:
        super().__init__(envs := as_vector_env(envs))
        self.single_observation_space = single_space(envs, "observation_space")
        self.single_action_space = single_space(envs, "action_space")
        self._replay, self._timeout = replay, timeout
        if (count := getattr(envs.unwrapped, "batch_size", None) or envs.num_envs) != envs.num_envs:
            raise SchemaError(
                f"each step returns whichever {count} of the {envs.num_envs} envs are ready, so a "
                "row has no fixed env; make them with batch_size=num_envs"
            )
        self._autoreset = Autoreset(envs, autoreset_mode)
        self._frames = EnvFrames(replay.spec, transition_fields(envs))
        self._extra_fields = _extra_fields(envs, replay, self._frames)
        self._reward_shape = dict(leaves(replay.spec.fields))["reward",].shape
        self._stacked = np.zeros(envs.num_envs, bool)  # envs whose earlier frames are stored
        self._obs: Any = None
        self._ended = np.zeros(envs.num_envs, bool)  # envs that have ended and await a reset
        self._under_way = np.zeros(envs.num_envs, bool)  # envs in the middle of an episode
        # Whether to break the episodes before the next row. At first that is needed, since the
        # lane's last step may be another Recorder's.
        self._broken = True
        self._held_back: tuple[dict[str, Any], NDArray[np.bool_], _Result] | None = None

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the envs.

        If that cuts an episode short, `Replay.break_episodes` is called before the next row is
        added, so that no n-step return or sequence of any env spans the reset.

        Args:
            seed: Passed on to the envs.
            options: Passed on too. Its ``reset_mask``, or ManiSkill's ``env_idx``, chooses envs.

        Returns:
            What the envs return.

        Raises:
            SchemaError: The break would cut other envs off from the earlier frames of their stacks.
        """
        if self._held_back:
            self._add_held_back()
        # Read first, since the env removes the key. The second is ManiSkill's.
        masks = [options[key] for key in ("reset_mask", "env_idx") if options and key in options]
        chosen = np.zeros(self.num_envs, bool)
        chosen[as_array("the envs to reset", masks[0]) if masks else slice(None)] = True
        if self._frames.paths and self._under_way[chosen].any() and self._under_way[~chosen].any():
            raise SchemaError(
                "a reset in the midst of one env's episode would cut the other envs off from their "
                "earlier frames. End that episode with truncated, reset all the envs, or leave out "
                "single_frame"
            )
        obs, info = self.env.reset(seed=seed, options=options)
        self._broken |= bool(self._under_way[chosen].any())
        self._ended[chosen] = self._under_way[chosen] = False
        self._obs = copied(values_of(self.single_observation_space, obs))
        return obs, info

    def step(self, actions: Any, extra: Mapping[str, Any] | None = None) -> _Result:
        """Steps the envs, and adds a row for each.

        After `Timeout`, `PeerDied` or an `OSError` of the store, the next call finishes that step,
        and ignores its arguments.

        Args:
            actions: Passed on to the envs.
            extra: The buffer's other fields, with one row for each env.

        Returns:
            What the envs return.

        Raises:
            SchemaError: A value does not fit its field, or an episode has ended whose final
                observation is not known. Also any error of `Replay.add`.
            ResetNeeded: An env that does not reset itself has not been reset.
        """
        if not self._held_back:
            self._take_step(actions, extra or {})
        return self._add_held_back()

    def _take_step(self, actions: Any, extra: Mapping[str, Any]) -> None:
        if self._obs is None:
            raise ResetNeeded("call reset on the Recorder before this step")
        if self._autoreset.mode is AutoresetMode.DISABLED and self._ended.any():
            raise ResetNeeded(
                f"the episodes of envs {np.flatnonzero(self._ended)} have ended. Call reset on the "
                "Recorder, with options={'reset_mask': ended}, or in ManiSkill with 'env_idx'"
            )
        if extra or self._extra_fields:
            fields, leading = {"extra": self._extra_fields}, (self.num_envs,)
            extra = as_fields(fields, {"extra": extra}, leading, replay=self._replay)["extra"]
        # Envs may clip the actions in place, and reuse the arrays that they return.
        rows = copied({**extra, "action": values_of(self.single_action_space, actions)})
        was_broken, self._broken = self._broken, True  # stays so if this step is refused
        # If the step fails, the envs' state is unknown, and only a reset lets them go on.
        rows["obs"], self._obs = self._obs, None
        obs, reward, terminated, truncated, info = result = self._autoreset.step(actions)
        rows |= {"terminated": self._flags(terminated), "truncated": self._flags(truncated)}
        rows["next_obs"] = self._obs = copied(values_of(self.single_observation_space, obs))
        ended, valid = rows["terminated"] | rows["truncated"], ~self._ended
        starts, self._under_way = ~self._under_way, valid & ~ended
        if self._autoreset.mode is not AutoresetMode.SAME_STEP:
            self._ended = ended
        elif ended.any():
            rows["next_obs"] = self._autoreset.with_final_observations(self._obs, ended, info)
        rows["reward"] = self._rewards(reward)
        self._frames.refuse_stacks_of_stacks(rows, valid)
        if self._frames.paths:
            valid = self._with_whole_stacks(rows, valid, starts, was_broken)
            rows = self._frames.newest(rows)
        self._held_back, self._broken = (rows, valid, result), was_broken

    def _flags(self, flags: Any) -> NDArray[np.bool_]:
        array = as_array("an end flag", flags).astype(bool)
        return array.reshape(-1) if array.ndim else np.full(self.num_envs, array)

    def _rewards(self, rewards: Any) -> NDArray[Any]:
        array = as_array("reward", rewards)
        if {array.shape[1:], self._reward_shape} <= {(), (1,)}:
            return array.reshape(-1, *self._reward_shape)
        if array.shape[1:] != self._reward_shape:
            raise SchemaError(
                f"each env's reward has the shape {array.shape[1:]}, but the buffer's field has "
                f"{self._reward_shape}. Make its ReplaySpec from transition_fields(envs) | "
                f"{{'reward': Field({array.shape[1:]})}}"
            )
        return array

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
                "the step that failed has cut the envs off from their earlier frames, so the rest "
                "of their episodes is left out. Reset the envs after such an error"
            )
        self._stacked = whole
        return whole

    def _add_held_back(self) -> _Result:
        assert self._held_back
        (rows, valid, result), self._held_back = self._held_back, None
        if self._broken:
            self._replay.break_episodes()
        self._broken = True  # stays so if these rows are lost, so that no window spans the gap
        try:
            self._replay.add(rows, valid=valid, timeout=self._timeout)
        except (Timeout, PeerDied, DiskError) as error:
            rest = slice(rows_added_before(error), None)
            rows = nest((path, array[rest]) for path, array in leaves(rows))
            self._held_back, self._broken = (rows, valid[rest], result), False
            raise
        self._broken = False
        return result


def _extra_fields(envs: VectorEnv, replay: Replay, frames: EnvFrames) -> dict[str, Any]:
    """Checks that the buffer fits these envs, and returns its fields that they do not fill."""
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
    needed["reward"] = held.get("reward", ())  # envs need not declare it, so each step is checked
    if unlike := [name for name in {**needed, **held} if held.get(name) != needed.get(name)]:
        raise SchemaError(
            f"the buffer's fields do not fit these envs at {quoted(unlike)}: it has {held}, and "
            f"they need {needed}. Make its ReplaySpec from transition_fields(envs). To store "
            "stacks of n frames as one frame each, add single_frame=True there, and give the spec "
            "Episodes(stack={'obs': n})"
        )
    return {name: field for name, field in spec.fields.items() if name not in wanted}
