"""Finds out how a vector env resets, and where an episode's final observation is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper

from shmbuf import SchemaError
from shmbuf.adapter import as_array, leaves
from shmbuf.integrations._common import quoted
from shmbuf.integrations._env_spaces import copied, values_of
from shmbuf.integrations._vector_envs import AsVectorEnv, layers, single_space

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Gymnasium 1 and IsaacLab; Gymnasium 0.29 and ManiSkill; Stable-Baselines3 and SuperSuit
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_ADVICE = (
    "have the envs and their wrappers put it in info['final_obs']. In IsaacLab, set "
    "compute_final_obs=True in the env's config"
)


class _EpisodeEnd(NamedTuple):
    """Copies of what a step returned: all envs' observations, and one env's final observation."""

    env: int
    batch: list[NDArray[Any]]
    final: list[NDArray[Any]]


class Autoreset:
    """Steps the envs, and checks at the first episode's end that they reset as ``mode`` says.

    Until then, ``mode`` is None for envs that declare none.
    """

    def __init__(self, envs: VectorEnv, given: AutoresetMode | str | None) -> None:
        self.mode, self._mode_was_given = _declared_mode(envs, given), bool(given)
        self._envs, self._space = envs, single_space(envs, "observation_space")
        self._layers = layers(envs)
        self._is_checked = False

    def step(self, actions: Any) -> Any:
        if self._is_checked:
            return self._envs.step(actions)
        # Any layer may be the one that resets the envs, so each is compared with the outermost.
        ends: dict[int, _EpisodeEnd | None] = {}

        def note_end(depth: int, result: Any) -> None:
            with contextlib.suppress(SchemaError):  # this layer's space is out of date
                ends[depth] = _episode_end(self._layers[depth], result)

        with contextlib.ExitStack() as watches:
            if self.mode in (None, AutoresetMode.SAME_STEP):
                for depth, layer in enumerate(self._layers[1:], 1):
                    watches.enter_context(_watching_steps(layer, partial(note_end, depth)))
            result = self._envs.step(actions)
        for depth, end in ends.items():
            if end:
                self._check_wrappers(result, depth, end)
        if _ended(result).any():
            self._settle_mode(_episode_end(self._envs, result))
            self._is_checked = True
        return result

    def with_final_observations(self, obs: Any, ended: NDArray[np.bool_], info: Any) -> Any:
        """A copy of the observations, in which each env that has ended has its final one."""
        batch = copied({"obs": obs})
        for env in np.flatnonzero(ended).tolist():
            if (found := _final_observation(info, env)) is None:
                raise SchemaError(
                    f"env {env} has reset in the same step, and its episode's final observation "
                    f"is missing: {_ADVICE}"
                )
            for (_, array), part in zip(leaves(batch), _parts(self._space, *found), strict=True):
                if part.shape != array.shape[1:]:
                    raise SchemaError(
                        f"a final observation in info has the shape {part.shape}, but an "
                        f"observation has {array.shape[1:]}; have the wrappers change both alike"
                    )
                array[env] = part
        return batch["obs"]

    def _settle_mode(self, end: _EpisodeEnd | None) -> None:
        if self.mode is None and end is None:
            raise SchemaError(
                "an episode has ended, but these envs declare no autoreset mode and give no final "
                "observation in info. Pass autoreset_mode='NextStep' to the Recorder if their next "
                "step resets them, or 'Disabled' if you reset them. If they reset in the same "
                f"step, the final observation is missing: {_ADVICE}"
            )
        if self.mode is None:
            self.mode = AutoresetMode.SAME_STEP
        # Older Gymnasiums write a vector env's mode into the metadata of the single envs' class.
        may_be_wrong = self.mode is not AutoresetMode.SAME_STEP and not self._mode_was_given
        if may_be_wrong and end and not _equal(end.final, [part[end.env] for part in end.batch]):
            raise SchemaError(
                f"these envs declare the autoreset mode {self.mode.value!r}, but give another "
                "final observation in info, as envs do that reset in the same step. Pass "
                f"autoreset_mode='SameStep' or {self.mode.value!r} to the Recorder to say which"
            )

    def _check_wrappers(self, result: Any, depth: int, unwrapped: _EpisodeEnd) -> None:
        """Raises if wrappers above that layer change the observations but not the final one."""
        if (found := _final_observation(result[4], unwrapped.env)) is None:
            return
        try:
            final = _parts(single_space(self._layers[depth], "observation_space"), *found)
        except SchemaError:  # a wrapper has given it another structure
            return
        wrappers = [layer for layer in self._layers[:depth] if not isinstance(layer, AsVectorEnv)]
        skipping = list(filter(_skips_final_observations, wrappers))
        is_changed = skipping or not _equal(_parts(self._space, result[0]), unwrapped.batch)
        if is_changed and _equal(final, unwrapped.final):
            names = quoted(type(wrapper).__name__ for wrapper in skipping or wrappers)
            raise SchemaError(
                "a wrapper changes the observations, but not the final observation in info, so an "
                f"episode's last next_obs would be wrong. Look at {names}. Have it change the "
                "final observation too, or put it outside the Recorder, which then stores the "
                "observations unchanged"
            )


def _ended(result: Any) -> NDArray[np.bool_]:
    terminated, truncated = (as_array("an end flag", flag).ravel() for flag in result[2:4])
    return np.asarray(np.logical_or(terminated, truncated))


def _episode_end(envs: Any, result: Any) -> _EpisodeEnd | None:
    """Describes the first env whose episode has ended, if it has a final observation."""
    env = int((ended := _ended(result)).argmax())
    if not ended[env] or (found := _final_observation(result[4], env)) is None:
        return None
    space = single_space(envs, "observation_space")
    return _EpisodeEnd(env, _parts(space, result[0]), _parts(space, *found))


def _parts(space: gym.Space[Any], value: Any, row: int | None = None) -> list[NDArray[Any]]:
    """Copies of the value's arrays, or of that row of each."""
    parts = (part for _, part in leaves({"obs": values_of(space, value)}))
    return [copied(part if row is None else part[row]) for part in parts]


def _equal(left: list[NDArray[Any]], right: list[NDArray[Any]]) -> bool:
    """Whether they have the same values, apart from rounding by a cast."""
    return len(left) == len(right) and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True)
        for a, b in zip(left, right, strict=True)
    )


def _declared_mode(envs: VectorEnv, given: AutoresetMode | str | None) -> AutoresetMode | None:
    """Returns the autoreset mode that was given, or that the envs declare, or None.

    An env's attribute counts before its metadata, since unrelated envs can share a metadata dict.
    """
    base, metadata = layers(envs)[-1], envs.metadata
    is_shared = metadata is VectorEnv.metadata or metadata is gym.Env.metadata
    mode = given or getattr(base, "autoreset_mode", None)
    if mode is None and getattr(base, "auto_reset", None) is False:  # ManiSkill's
        mode = AutoresetMode.DISABLED
    elif mode is None and not is_shared:
        mode = metadata.get("autoreset_mode")
    modes: dict[Any, AutoresetMode] = {n: m for m in AutoresetMode for n in (m, m.name, m.value)}
    if mode is not None and mode not in modes:
        names = quoted(mode.value for mode in AutoresetMode)
        raise SchemaError(
            f"autoreset_mode must be an AutoresetMode or one of {names}, got {mode!r}"
        )
    return modes.get(mode)


def _final_observation(info: Any, env: int) -> tuple[Any, int | None] | None:
    """Finds an env's final observation in ``info``, or returns None.

    The result is that observation and None, or a batch of them and the env's row in the batch.
    """
    source = info[env] if isinstance(info, list | tuple) else info
    if (key := next((key for key in _FINAL_KEYS if source.get(key) is not None), None)) is None:
        return None
    finals = source[key]
    if source is not info:
        return finals, None
    if f"_{key}" in info and not info[f"_{key}"][env]:
        return None
    if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object):
        return None if finals[env] is None else (finals[env], None)
    return finals, env


def _skips_final_observations(wrapper: object) -> bool:
    """Whether it has the ``step`` of Gymnasium's observation wrappers, which ignores ``info``."""
    stock_steps = (VectorObservationWrapper.step, gym.ObservationWrapper.step)
    return getattr(type(wrapper), "step", None) in stock_steps


@contextlib.contextmanager
def _watching_steps(env: Any, watch: Callable[[Any], None]) -> Iterator[None]:
    """Shows ``watch`` what ``env.step`` returns, before any wrapper around the env changes it."""
    step, is_own = env.step, "step" in vars(env)

    def watched_step(*arguments: Any, **options: Any) -> Any:
        watch(result := step(*arguments, **options))
        return result

    try:
        env.step = watched_step
        yield
    finally:
        env.step = step
        if not is_own:
            del env.step
