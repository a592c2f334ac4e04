"""Reads the conventions of batched envs: Gymnasium's, IsaacLab's, ManiSkill's and SuperSuit's."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper

from shmbuf import SchemaError


class AsVectorEnv(VectorEnv):
    """A `gymnasium.Env` that steps a whole batch, as in IsaacLab and ManiSkill, as a vector env."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.env, self.num_envs = env, attribute(env, "num_envs")
        self.single_observation_space = single_space(env, "observation_space")
        self.single_action_space = single_space(env, "action_space")
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata, self.spec, self.render_mode = env.metadata, env.spec, env.render_mode

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    @property
    def np_random(self) -> np.random.Generator:
        return self.env.np_random

    @np_random.setter
    def np_random(self, value: np.random.Generator) -> None:
        self.env.np_random = value

    @property
    def np_random_seed(self) -> int:
        return self.env.np_random_seed

    def __repr__(self) -> str:
        return str(self.env)


def as_vector_env(envs: object) -> VectorEnv:
    if isinstance(envs, VectorEnv):
        return envs
    if isinstance(envs, gym.Env) and attribute(envs, "num_envs"):
        return AsVectorEnv(envs)
    raise SchemaError(
        f"Recorder wraps a Gymnasium vector env, or a gymnasium.Env with num_envs, got "
        f"{envs!r:.200}; make one with gymnasium.make_vec(id, num_envs=1)"
    )


def layers(env: Any) -> list[Any]:
    """The env's wrappers from the outside in, and then the env that they wrap."""
    is_wrapper = isinstance(env, gym.Wrapper | VectorWrapper | AsVectorEnv)
    return [env, *layers(env.env)] if is_wrapper else [env]


def attribute(env: Any, name: str) -> Any:
    """The outermost value of that name, or None. Wrappers do not pass on what they do not know."""
    values = (getattr(layer, name, None) for layer in layers(env))
    return next((value for value in values if value is not None), None)


def single_space(env: Any, name: str) -> gym.Space[Any]:
    """One env's space. Plain envs and SuperSuit's vector envs have it without ``single_``."""
    space = attribute(env, f"single_{name}") if attribute(env, "num_envs") else None
    if not isinstance(space := getattr(env, name, None) if space is None else space, gym.Space):
        raise SchemaError(
            f"{type(env).__name__} has no single_{name} or {name} that is a Gymnasium space. For "
            "a PettingZoo env, pass supersuit.pettingzoo_env_to_vec_env_v1(env)"
        )
    return space


def reward_shape(env: Any) -> tuple[int, ...]:
    """MO-Gymnasium's envs have a ``reward_space``, which its LinearReward sums to one number."""
    if any(type(layer).__name__ == "LinearReward" for layer in layers(env)):
        return ()
    return getattr(attribute(env, "reward_space"), "shape", None) or ()
