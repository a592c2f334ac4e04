"""UniLab's ``ipc.memory_budget`` and ``utils.nan_guard``. "MB" is 2**20 bytes, as it is there."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import SchemaError, appo, offpolicy, plan
from shmbuf.adapter import (
    as_array,
    current_limits,
    leaves,
    real_number,
    whole_number,
    write_nan_dump,
)
from shmbuf.compat._limits import tightest

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

__all__ = [
    "NanGuard",
    "NanGuardCfg",
    "estimate_appo_bytes",
    "estimate_offpolicy_bytes",
    "get_available_memory_bytes",
    "warn_if_over_budget",
]

_log = logging.getLogger("shmbuf")
_SKIP_VARIABLE = "UNILAB_SKIP_MEMORY_CHECK"


def _megabytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MB"


def _payload_bytes(specs: Mapping[str, Any]) -> int:
    return plan(specs, elsewhere=True).payload_bytes


def _product(name: str, size: int, counts: Mapping[str, int]) -> str:
    each = size // math.prod(map(int, counts.values()))
    factors = " x ".join(f"{int(count):,} {unit}" for unit, count in counts.items())
    return f"  {name}: {factors} x {each:,} B = {_megabytes(size)}"


def estimate_offpolicy_bytes(
    num_envs: int,
    replay_buffer_n: int,
    obs_dim: int,
    action_dim: int,
    critic_dim: int,
    batch_size: int,
    updates_per_step: int,
) -> dict[str, Any]:
    """``replay_buffer``, ``double_buffer_slots`` and ``total`` in bytes, and a ``breakdown``."""
    specs = offpolicy(
        num_envs, replay_buffer_n, obs_dim, action_dim, critic_dim, batch_size, updates_per_step
    )
    replay = _payload_bytes({"replay": specs["replay"]})
    slots = _payload_bytes(specs) - replay
    lines = [
        _product("replay buffer", replay, {"envs": num_envs, "steps": replay_buffer_n}),
        _product(
            "double buffer", slots, {"slots": 2, "rows": batch_size, "updates": updates_per_step}
        ),
    ]
    return {
        "replay_buffer": replay,
        "double_buffer_slots": slots,
        "total": replay + slots,
        "breakdown": "\n".join(lines),
    }


def estimate_appo_bytes(
    num_envs: int,
    steps_per_env: int,
    obs_dim: int,
    action_dim: int,
    critic_dim: int,
    num_slots: int = 4,
) -> dict[str, Any]:
    """``ring_buffer`` and ``total`` in bytes, and a ``breakdown``."""
    specs = appo(num_envs, steps_per_env, obs_dim, action_dim, critic_dim, num_slots)
    ring = _payload_bytes(specs)
    line = _product("ring buffer", ring, {"slots": num_slots, "envs": num_envs})
    breakdown = f"{line}\n    (each env: {steps_per_env:,} steps, and the observations after them)"
    return {"ring_buffer": ring, "total": ring, "breakdown": breakdown}


def get_available_memory_bytes() -> int | None:
    """The least headroom under the host's, the cgroups' and the stated limits."""
    if limit := tightest(current_limits(), "memory"):
        return limit.headroom_bytes
    import psutil

    try:
        return psutil.virtual_memory().available
    except (OSError, KeyError, ValueError, psutil.Error):
        return None


def warn_if_over_budget(estimated: Mapping[str, Any], label: str, threshold: float = 0.8) -> None:
    """Writes to stderr if the ``total`` is above that share of the available memory."""
    threshold = real_number("threshold", threshold)
    if os.environ.get(_SKIP_VARIABLE) or (available := get_available_memory_bytes()) is None:
        return
    if (total := estimated["total"]) > threshold * available:
        share = f"{total / available:.0%} of" if available else "more than"
        ring = "ring_buffer" in estimated
        settings = "steps_per_env or num_slots" if ring else "replay_buffer_n or batch_size"
        lines = [
            f"WARNING: {label} needs {_megabytes(total)} of shared memory, {share} the "
            f"{_megabytes(available)} available.",
            estimated.get("breakdown"),
            f"Lower num_envs, {settings}. `shmbuf doctor` shows each limit.",
            f"Set {_SKIP_VARIABLE}=1 to silence this.",
        ]
        print("\n".join(filter(None, lines)), file=sys.stderr, flush=True)


@dataclass
class NanGuardCfg:
    """Without an ``output_dir``, the dump goes to a new private temporary directory."""

    enabled: bool = False
    buffer_size: int = 100
    max_envs_to_dump: int = 5
    output_dir: str | os.PathLike[str] | None = None


class NanGuard:
    """A guard inside the simulator's own process, for data that is not in an arena."""

    def __init__(self, cfg: NanGuardCfg, num_envs: int, supports_state_playback: bool) -> None:
        self.cfg = cfg
        self.num_envs = whole_number("num_envs", num_envs)
        self.supports_state_playback = bool(supports_state_playback)
        self._most_envs = whole_number("max_envs_to_dump", cfg.max_envs_to_dump, 0)
        self._history = whole_number("buffer_size", cfg.buffer_size, 0)
        self._states: deque[NDArray[Any]] = deque(maxlen=self._history)
        self._last_bad: dict[str, NDArray[Any]] = {}
        self._dumped = False

    def _by_env(self, what: str, value: object) -> NDArray[Any]:
        array = as_array(what, value)
        if array.shape[:1] != (self.num_envs,) or array.dtype.kind not in "biuf":
            raise SchemaError(
                f"{what}: expected real numbers with the {self.num_envs} envs along axis 0, "
                f"got {array.dtype} {array.shape}"
            )
        return array

    def capture(self, physics_state: ArrayLike | None) -> None:
        """Keeps a copy, so the simulator may reuse its array. A new shape starts a new history."""
        if physics_state is None or not self.cfg.enabled or self._dumped:
            return
        state = self._by_env("physics_state", physics_state)
        if self._states and self._states[-1].shape != state.shape:
            self._states.clear()
        self._states.append(state.copy())

    def check(self, obs: Mapping[str, Any], reward: ArrayLike) -> NDArray[np.int32] | None:
        """The sorted ids of the envs with a NaN or an Inf. It goes on checking after the dump."""
        if not self.cfg.enabled:
            return None
        arrays = {
            "/".join(path): self._by_env("/".join(path), value)
            for path, value in leaves({"obs": obs, "reward": reward})
        }
        bad = {env for array in arrays.values() for env in self._bad_envs(array)}
        if not bad:
            return None
        if not self._dumped:
            self._last_bad = {name: array.copy() for name, array in arrays.items()}
        return np.array(sorted(bad), np.int32)

    def _bad_envs(self, array: NDArray[Any]) -> list[int]:
        if array.dtype.kind != "f" or (finite := np.isfinite(array)).all():
            return []
        bad: list[int] = np.flatnonzero(~finite.reshape(self.num_envs, -1).all(1)).tolist()
        return bad

    def dump(
        self, nan_env_ids: ArrayLike, model_file: str | os.PathLike[str] | None, step: int
    ) -> str | None:
        """Writes the first dump and returns its path. A failure is logged, and not raised."""
        if self._dumped:
            return None
        last = self.num_envs - 1
        bad = [whole_number("an env id", env, 0, last) for env in np.ravel(nan_env_ids).tolist()]
        step, dumped = whole_number("step", step, 0), bad[: self._most_envs]
        states = np.stack([state[dumped] for state in self._states]) if self._states else None
        latest = {name: array[dumped] for name, array in self._last_bad.items()}
        self._dumped, self._last_bad = True, {}
        self._states.clear()
        try:
            path = write_nan_dump(
                states,
                latest,
                step=step,
                num_envs=self.num_envs,
                bad_envs=bad,
                dumped_envs=dumped,
                history=self._history,
                playback=self.supports_state_playback,
                directory=self.cfg.output_dir,
                model_file=model_file,
            )
        except OSError as error:
            _log.error("could not write the NaN dump: %s. Set a writable output_dir", error)
            return None
        _log.warning("NaN or Inf in %d env(s) at step %d; dump in %s", len(bad), step, path)
        return path
