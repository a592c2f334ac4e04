"""A small physics simulation, and the estimate of its one constant from what was recorded."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

GRAVITY = 9.81
OBS_DIM, ACTION_DIM = 3, 1

_SECONDS_PER_STEP = 0.05
_EPISODE_STEPS = 200


class Pendulums:
    """Rods of one metre and one kilogram, stepped as a Gymnasium vector environment is.

    That includes its autoreset. The step after an episode's last ignores the action and only
    resets the env, so it is no real transition.
    """

    def __init__(self, count: int) -> None:
        self._count = count

    def reset(self, *, seed: int) -> tuple[NDArray[np.float32], dict[str, Any]]:
        self._random = np.random.default_rng(seed)
        return self._start_episode(), {}

    def _start_episode(self) -> NDArray[np.float32]:
        self._angle = self._random.uniform(-np.pi, np.pi, self._count)
        self._speed = self._random.uniform(-1, 1, self._count)
        self._steps = 0
        return self._observe()

    def _observe(self) -> NDArray[np.float32]:
        parts = [np.cos(self._angle), np.sin(self._angle), self._speed]
        return np.stack(parts, axis=1, dtype=np.float32)

    def step(self, torques: NDArray[np.float32]) -> tuple[Any, ...]:
        if self._steps == _EPISODE_STEPS:
            obs = self._start_episode()
        else:
            acceleration = 1.5 * GRAVITY * np.sin(self._angle) + 3 * torques[:, 0]
            self._speed += acceleration * _SECONDS_PER_STEP
            self._angle += self._speed * _SECONDS_PER_STEP
            self._steps += 1
            obs = self._observe()
        truncated = np.full(self._count, self._steps == _EPISODE_STEPS)
        return obs, obs[:, 0] - 1, np.zeros(self._count, bool), truncated, {}


class GravityFit:
    """Least squares on the change of speed. One torn or bogus row shows in the error."""

    def __init__(self) -> None:
        self.rows = 0
        self.worst_error = 0.0
        self._gram, self._moments = np.zeros((2, 2)), np.zeros(2)

    def learn(self, obs: NDArray[Any], torques: NDArray[Any], next_obs: NDArray[Any]) -> None:
        causes = np.stack([obs[:, 1], torques[:, 0]], dtype=np.float64)
        effect = next_obs[:, 2].astype(np.float64) - obs[:, 2]
        self._gram += causes @ causes.T
        self._moments += causes @ effect
        self.rows += len(effect)
        # Unlike max, np.maximum keeps a NaN.
        error = np.abs(self._gains() @ causes - effect).max()
        self.worst_error = float(np.maximum(self.worst_error, error))

    def _gains(self) -> NDArray[Any]:
        return np.linalg.solve(self._gram, self._moments)

    @property
    def gravity(self) -> float:
        return float(self._gains()[0]) / (1.5 * _SECONDS_PER_STEP)

    @property
    def is_right(self) -> bool:
        return abs(self.gravity - GRAVITY) < 1e-3 and self.worst_error < 1e-4
