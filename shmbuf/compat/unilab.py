"""Drop-in versions of UniLab's ``ipc.memory_budget`` and ``utils.nan_guard``.

The calls match UniLab's commit 08f4282 and the revisions before it. As in UniLab, "MB" in a message
means 2**20 bytes.
"""

from __future__ import annotations

import logging
import math
import os
import sys
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shmbuf import SchemaError, appo, offpolicy, plan
from shmbuf.adapter import (
    as_array,
    current_limits,
    leaves,
    real_number,
    whole_number,
    write_nan_dump,
)
from shmbuf.integrations._common import tightest

__all__ = [
    "NanGuard",
    "NanGuardCfg",
    "estimate_appo_bytes",
    "estimate_offpolicy_bytes",
    "get_available_memory_bytes",
    "get_shared_memory_available_bytes",
    "raise_if_shared_memory_over_budget",
    "warn_if_over_budget",
]

_log = logging.getLogger("shmbuf")
_SKIP_VARIABLE = "UNILAB_SKIP_MEMORY_CHECK"


def _megabytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MB"


def _payload_bytes(specs: Mapping[str, Any]) -> int:
    return plan(specs, elsewhere=True).payload_bytes


def _product(name: str, size: int, counts: Mapping[str, int]) -> str:
    counts = {unit: whole_number(unit, count) for unit, count in counts.items()}
    each = size // math.prod(counts.values())
    factors = " x ".join(f"{count:,} {unit}" for unit, count in counts.items())
    return f"  {name}: {factors} x {each:,} B = {_megabytes(size)}"


def estimate_offpolicy_bytes(
    num_envs: int,
    replay_buffer_n: int,
    obs_dim: int,
    action_dim: int,
    critic_dim: int,
    batch_size: int,
    updates_per_step: int,
    critic_graph_staging_width: int = 0,
) -> dict[str, Any]:
    """Works out the shared memory that an off-policy trainer's data takes.

    Args:
        num_envs: The number of envs.
        replay_buffer_n: How many steps of each env the replay buffer holds.
        obs_dim: The size of an observation.
        action_dim: The size of an action.
        critic_dim: The size of the critic's own observation, or 0.
        batch_size: The rows in one minibatch.
        updates_per_step: The minibatches that the learner gets at a time.
        critic_graph_staging_width: If it is not 0, two more slots are counted, whose rows have this
            many float32 values.

    Returns:
        A dict with the bytes of ``replay_buffer``, ``double_buffer_slots`` and
        ``critic_graph_staging_slots``, their ``total``, and a ``breakdown`` as text.

    Raises:
        SchemaError: An argument is not a whole number, or is out of range.
    """
    specs = offpolicy(
        num_envs, replay_buffer_n, obs_dim, action_dim, critic_dim, batch_size, updates_per_step
    )
    replay = _payload_bytes({"replay": specs["replay"]})
    slots = _payload_bytes(specs) - replay
    width = whole_number("critic_graph_staging_width", critic_graph_staging_width, 0)
    counts = {"slots": 2, "rows": batch_size, "updates": updates_per_step}
    staging = math.prod(whole_number(*count) for count in counts.items()) * width * 4
    lines = [
        _product("replay buffer", replay, {"envs": num_envs, "steps": replay_buffer_n}),
        _product("double buffer", slots, counts),
        *([_product("critic graph staging", staging, counts)] if staging else []),
    ]
    return {
        "replay_buffer": replay,
        "double_buffer_slots": slots,
        "critic_graph_staging_slots": staging,
        "total": replay + slots + staging,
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
    """Works out the shared memory that an APPO trainer's ring of rollouts takes.

    Args:
        num_envs: The number of envs in one rollout.
        steps_per_env: The number of steps in one rollout.
        obs_dim: The size of an observation.
        action_dim: The size of an action.
        critic_dim: The size of the critic's own observation, or 0.
        num_slots: How many rollouts the ring has room for.

    Returns:
        A dict with the bytes of ``ring_buffer``, the same as ``total``, and a ``breakdown`` as
        text.

    Raises:
        SchemaError: An argument is not a whole number, or is out of range.
    """
    specs = appo(num_envs, steps_per_env, obs_dim, action_dim, critic_dim, num_slots)
    ring = _payload_bytes(specs)
    line = _product("ring buffer", ring, {"slots": num_slots, "envs": num_envs})
    breakdown = f"{line}\n    (each env: {steps_per_env:,} steps, and the observations after them)"
    return {"ring_buffer": ring, "total": ring, "breakdown": breakdown}


def get_available_memory_bytes() -> int | None:
    """Finds out how much more memory this job can take.

    Returns:
        The bytes left under the tightest limit, whether that is the host's, a cgroup's or one that
        you stated. None if no limit can be read.
    """
    if limit := tightest(current_limits(), "memory"):
        return limit.headroom_bytes
    import psutil

    try:
        return psutil.virtual_memory().available
    except (OSError, KeyError, ValueError, psutil.Error):
        return None


def get_shared_memory_available_bytes(path: str | os.PathLike[str] = "/dev/shm") -> int | None:
    """Finds out how much room a shared memory mount has.

    Args:
        path: The mount.

    Returns:
        Its free bytes, or None if it does not exist or has no size limit.
    """
    mount = tightest(current_limits(path), "mount")
    return mount.headroom_bytes if mount else None


def _excess(
    estimated: Mapping[str, Any], label: str, threshold: float, room: int | None, where: str
) -> list[str]:
    """Returns the lines of a complaint if ``total`` is above that share of the room."""
    total, threshold = (
        whole_number("total", estimated["total"], 0),
        real_number("threshold", threshold),
    )
    if room is None or total <= threshold * room:
        return []
    share = f"{total / room:.0%} of" if room else "more than"
    ring = "ring_buffer" in estimated
    settings = "steps_per_env or num_slots" if ring else "replay_buffer_n or batch_size"
    lines = [
        f"{label} needs {_megabytes(total)} of shared memory, {share} the "
        f"{_megabytes(room)} {where}.",
        estimated.get("breakdown"),
        f"Lower num_envs, {settings}. `shmbuf doctor` shows each limit, and how to raise it.",
    ]
    return [line for line in lines if line]


def warn_if_over_budget(estimated: Mapping[str, Any], label: str, threshold: float = 0.8) -> None:
    """Writes a warning to stderr if an estimate takes too much of the memory, or of /dev/shm.

    Setting ``UNILAB_SKIP_MEMORY_CHECK`` turns the check off.

    Args:
        estimated: The result of `estimate_offpolicy_bytes` or `estimate_appo_bytes`.
        label: What the warning calls the trainer.
        threshold: The share of the free room above which to warn.

    Raises:
        SchemaError: ``threshold``, or the estimate's ``total``, is invalid.
    """
    if os.environ.get(_SKIP_VARIABLE):
        return
    rooms = {
        "available": get_available_memory_bytes(),
        "free in /dev/shm": get_shared_memory_available_bytes(),
    }
    known = ((room, where) for where, room in rooms.items() if room is not None)
    room, where = min(known, default=(None, ""))
    if lines := _excess(estimated, f"WARNING: {label}", threshold, room, where):
        print(
            *lines,
            f"Set {_SKIP_VARIABLE}=1 to silence this.",
            sep="\n",
            file=sys.stderr,
            flush=True,
        )


def raise_if_shared_memory_over_budget(
    estimated: Mapping[str, Any],
    label: str,
    threshold: float = 0.8,
    path: str | os.PathLike[str] = "/dev/shm",
) -> None:
    """Refuses an estimate that takes too much of a shared memory mount.

    Args:
        estimated: The result of `estimate_offpolicy_bytes` or `estimate_appo_bytes`.
        label: What the error calls the trainer.
        threshold: The share of the mount's free bytes above which to refuse.
        path: The mount. If it does not exist or has no size limit, nothing is refused.

    Raises:
        MemoryError: The estimate's ``total`` is above that share.
        SchemaError: ``threshold``, or the estimate's ``total``, is invalid.
    """
    room = get_shared_memory_available_bytes(path)
    if lines := _excess(estimated, label, threshold, room, f"free in {os.fspath(path)}"):
        raise MemoryError("\n".join(lines))


@dataclass
class NanGuardCfg:
    """The settings of a `NanGuard`.

    Args:
        enabled: Whether the guard captures and checks anything.
        buffer_size: How many of the latest physics states a dump has.
        max_envs_to_dump: The most envs whose values a dump has.
        output_dir: Where the dump goes. The default is a new private temporary directory.
    """

    enabled: bool = False
    buffer_size: int = 100
    max_envs_to_dump: int = 5
    output_dir: str | os.PathLike[str] | None = None


class NanGuard:
    """Looks for NaN and Inf inside the simulator's own process, and dumps the steps before them.

    It is for data that is not in an arena. For data that is, use `shmbuf.Guard`.

    Args:
        cfg: The settings.
        num_envs: The number of envs. Every array that it is given has them along axis 0.
        supports_state_playback: Whether the simulator can replay the captured states. The dump
            records this.

    Raises:
        SchemaError: ``num_envs``, or a count in ``cfg``, is invalid.
    """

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
        """Remembers one step's physics state for the dump.

        Args:
            physics_state: The state of all envs. It is copied, so the simulator may reuse its
                array. None and an empty array are ignored. A state of a new shape makes the guard
                forget the earlier ones.

        Raises:
            SchemaError: The state is not an array of real numbers with the envs along axis 0.
        """
        if physics_state is None or not self.cfg.enabled or self._dumped:
            return
        if not (state := as_array("physics_state", physics_state)).size:
            return  # what a backend without playback gives
        state = self._by_env("physics_state", state)
        if self._states and self._states[-1].shape != state.shape:
            self._states.clear()
        self._states.append(state.copy())

    def check(
        self, obs: Mapping[str, Any], reward: ArrayLike, step: int = 0
    ) -> NDArray[np.int32] | None:
        """Looks for NaN and Inf in one step's observations and rewards, and logs what it finds.

        It goes on checking after the dump has been written.

        Args:
            obs: The observations, as a dict of arrays that may be nested.
            reward: The rewards.
            step: The step's number, for the log.

        Returns:
            The sorted ids of the envs that have such a value. None if no env has, or if the guard
            is not enabled.

        Raises:
            SchemaError: A value is not an array of real numbers with the envs along axis 0.
        """
        return self._check({"obs": obs, "reward": reward}, step)

    def check_ctrl(self, ctrl: ArrayLike, step: int = 0) -> NDArray[np.int32] | None:
        """Looks for NaN and Inf in one step's controls, and logs what it finds.

        Args:
            ctrl: The controls of all envs.
            step: The step's number, for the log.

        Returns:
            The same as `check`.

        Raises:
            SchemaError: ``ctrl`` is not an array of real numbers with the envs along axis 0.
        """
        return self._check({"ctrl": ctrl}, step)

    def _check(self, values: Mapping[str, Any], step: int) -> NDArray[np.int32] | None:
        if not self.cfg.enabled:
            return None
        named = (("/".join(map(str, path)), value) for path, value in leaves(values))
        arrays = {name: self._by_env(name, value) for name, value in named if value is not None}
        bad = {env for array in arrays.values() for env in self._bad_envs(array)}
        if not bad:
            return None
        if not self._dumped:
            self._last_bad = {name: array.copy() for name, array in arrays.items()}
        ids, what = sorted(bad), " or ".join(values)
        _log.warning(
            "NaN or Inf in %s of %d env(s) at step %s, first %s", what, len(ids), step, ids[:5]
        )
        return np.array(ids, np.int32)

    def _bad_envs(self, array: NDArray[Any]) -> list[int]:
        if array.dtype.kind != "f" or (finite := np.isfinite(array)).all():
            return []
        bad: list[int] = np.flatnonzero(~finite.reshape(self.num_envs, -1).all(1)).tolist()
        return bad

    def dump(
        self, nan_env_ids: ArrayLike, model_file: str | os.PathLike[str] | None, step: int
    ) -> str | None:
        """Writes the captured states and the last bad values to a file, for ``shmbuf inspect``.

        Only the first call writes. A failure to write is logged, and not raised.

        Args:
            nan_env_ids: The envs that went bad, as `check` returned them.
            model_file: A file to copy beside the dump, such as the robot's model, or None.
            step: The number of the step that went bad.

        Returns:
            The path of the dump, or None if this call wrote none.

        Raises:
            SchemaError: An env id or ``step`` is out of range.
        """
        if self._dumped:
            return None
        last = self.num_envs - 1
        ids = as_array("nan_env_ids", nan_env_ids).ravel().tolist()
        bad = [whole_number("an env id", env, 0, last) for env in ids]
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
