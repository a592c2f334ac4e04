"""Stable-Baselines3: a replay buffer whose memory is checked and reserved before it is used."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from shmbuf import (
    Arena,
    Batch,
    BatchSpec,
    BudgetExceeded,
    CorruptSegment,
    Episodes,
    Field,
    Guard,
    ReplaySpec,
    SchemaError,
    allocate,
    largest_fit,
)
from shmbuf.adapter import real_number, whole_number
from shmbuf.integrations._common import numpy_dtype
from shmbuf.integrations._row_stream import RunReader, SavedRun, add_run, records
from shmbuf.integrations.gymnasium import fields_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["ShmReplayBuffer"]

_PICKLE_VERSION = 1
_PIECE_BYTES = 4096
_NOT_PICKLED = ("_arena", "_spec", "_replay", "_rewards", "_expected")


class ShmReplayBuffer(ReplayBuffer):
    """A ``replay_buffer_class`` for SAC, TD3, DDPG and DQN, with plain or Dict observations.

    Its arena is allocated at the first `add`, so a model that is loaded only to predict takes no
    room. Give the keywords as ``replay_buffer_kwargs``; those from ``guard`` on are `allocate`'s.
    ``store_once`` keeps each observation once, in place of ``optimize_memory_usage``.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = 0.99,
        store_once: bool = False,
        guard: Guard | None = None,
        over_budget: Literal["refuse", "warn"] | None = None,
        reserve: int | str = 0,
        memory_limit: int | str | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise SchemaError(
                "ShmReplayBuffer does not take optimize_memory_usage=True. Pass "
                "replay_buffer_kwargs={'store_once': True}, which saves as much memory and also "
                "handles time limits"
            )
        n_envs = whole_number("n_envs", n_envs)
        steps = max(whole_number("buffer_size", buffer_size) // n_envs, 1)
        # Not ReplayBuffer.__init__, which would allocate the stock arrays.
        BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = BatchSpec("replay", 1, n_step=whole_number("n_steps", n_steps)).n_step
        self.gamma = real_number("gamma", gamma, 0, 1)
        self._store_once = Episodes(store_once=store_once).store_once
        self._over_budget = over_budget
        self._plan_options: dict[str, Any] = {
            "guard": guard,
            "reserve": reserve,
            "memory_limit": memory_limit,
            "directory": directory,
        }
        self._spec = self._specs(steps * n_envs)["replay"]
        self._arena: Arena | None = None

    def _specs(self, rows: int) -> dict[str, ReplaySpec]:
        action_dtype = np.dtype(self._maybe_cast_dtype(self.action_space.dtype))
        fields = {
            "obs": fields_of(self.observation_space),
            "action": Field(self.action_dim, action_dtype),
            "reward": Field(),
            "next_obs": fields_of(self.observation_space),
            "terminated": Field(dtype="bool"),
            "truncated": Field(dtype="bool"),
        }
        specs = {}
        if self.n_steps > 1:
            # For `_clipped_returns`. A field called next_* is taken from a window's last step.
            fields["next_position"] = Field(dtype="int64")
            rewards = {"reward": Field(check=False)}
            specs["rewards"] = ReplaySpec(rewards, rows, envs_per_writer=self.n_envs)
        episodes = Episodes(next_of={"next_obs": "obs"}, store_once=self._store_once)
        timed = episodes if self.n_steps > 1 or self._store_once else None
        replay = ReplaySpec(fields, rows, envs_per_writer=self.n_envs, episodes=timed)
        return {"replay": replay, **specs}

    @property
    def arena(self) -> Arena:
        """Allocates it, if that has not yet happened. Its replay buffer's key is ``"replay"``."""
        return self._allocated()

    def _allocated(self) -> Arena:
        if self._arena is None:
            specs = self._specs(self._spec.capacity)
            try:
                arena = allocate(
                    None, specs, over_budget=self._over_budget, processes=1, **self._plan_options
                )
            except BudgetExceeded as error:
                raise BudgetExceeded(f"{self._refusal()}\n\n{error}", error.plan) from None
            # The model's seed has gone into NumPy's global generator, as the stock buffer expects.
            self._replay = arena.replay("replay", seed=int(np.random.randint(1 << 62)))
            self._rewards = arena.replay("rewards") if "rewards" in specs else None
            self._expected: tuple[Any, NDArray[np.bool_]] | None = None
            self._arena = arena
        return self._arena

    def _refusal(self) -> str:
        advice = ""
        with contextlib.suppress(BudgetExceeded, SchemaError):
            options = {**self._plan_options, "processes": 1}
            rows = largest_fit(self._specs, multiple_of=self.n_envs, **options)
            advice = f"; buffer_size={rows} would"
        return f"A replay buffer of buffer_size={self._spec.capacity} does not fit{advice}."

    def reset(self) -> None:
        """Empties the buffer and gives its memory back."""
        super().reset()
        if (arena := self._arena) is not None:
            self._arena = None
            del self._replay, self._rewards
            arena.close()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        ended = np.asarray(done, bool)
        timed_out = np.zeros_like(ended)
        if self.handle_timeout_termination and ended.any():
            timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        given = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        given |= {"terminated": ended & ~timed_out, "truncated": ended & timed_out}
        rows = {name: self._as_stored(name, self._spec.fields[name], given[name]) for name in given}
        self._allocated()
        if self.n_steps > 1:
            self._notice_reset(rows)
        self._append(SavedRun(0, False, rows, np.ones(self.n_envs, bool)))
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _as_stored(self, name: str, field: Any, value: Any) -> Any:
        """Casts and reshapes as freely as the stock buffer does."""
        if not isinstance(field, Field):
            return {key: self._as_stored(f"{name}/{key}", field[key], value[key]) for key in field}
        array, shape = np.asarray(value, numpy_dtype(field)), (self.n_envs, *field.shape)
        if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
            raise SchemaError(f"{name}: expected shape {shape}, got {array.shape}")
        return array.reshape(shape)

    def _notice_reset(self, rows: dict[str, Any]) -> None:
        """A new call to ``learn`` resets the envs with no end flag. No return must span that."""

        def parts(obs: Any) -> list[NDArray[Any]]:
            return list(obs.values()) if isinstance(obs, dict) else [obs]

        if self._expected is not None:
            expected, going_on = self._expected
            pairs = zip(expected, parts(rows["obs"]), strict=True)
            if any(said != obs[going_on].tobytes() for said, obs in pairs):
                self._replay.break_episodes()
        going_on = ~(rows["terminated"] | rows["truncated"])
        self._expected = [obs[going_on].tobytes() for obs in parts(rows["next_obs"])], going_on

    def _append(self, run: SavedRun) -> None:
        if self._rewards is None:
            add_run(self._replay, run)
            return
        start = self._rewards.added
        positions = np.arange(start, start + len(run.valid))
        self._rewards.add({"reward": run.rows["reward"]})
        add_run(self._replay, run._replace(rows={**run.rows, "next_position": positions}))

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        if not self.size():
            raise SchemaError("the replay buffer is empty; add to it before sampling")
        batch = self._replay.sample(batch_size, n_step=self.n_steps, gamma=self.gamma, timeout=0)
        discounts = None
        if self.n_steps > 1 and batch.discounts is not None:
            discounts = self._tensor(batch.discounts[:, None])
        if self.n_steps > 1 and env is not None and env.norm_reward:
            rewards = self._clipped_returns(batch, env)
        else:
            rewards = self._normalize_reward(batch["reward"][:, None], env)
        is_dict = isinstance(self.observation_space, spaces.Dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=self._observations(batch["obs"], env),
            actions=self._tensor(batch["action"]),
            next_observations=self._observations(batch["next_obs"], env),
            dones=self._tensor(batch["terminated"][:, None].astype(np.float32)),
            rewards=self._tensor(rewards),
            discounts=discounts,
        )

    def _clipped_returns(self, batch: Batch, env: VecNormalize) -> NDArray[np.float32]:
        """VecNormalize clips each reward, so normalizing their sum would give another number."""
        assert self._rewards is not None
        steps = np.arange(self.n_steps)
        positions = batch.ids[:, None] + steps * self.n_envs  # with one lane, an id is a position
        inside = positions <= batch["next_position"][:, None]
        normalized = np.zeros(positions.shape)
        normalized[inside] = env.normalize_reward(self._rewards.get(positions[inside])["reward"])
        return np.asarray(normalized @ self.gamma**steps, np.float32)[:, None]

    def _observations(self, obs: Any, env: VecNormalize | None) -> Any:
        shape: Any = self.obs_shape
        if not isinstance(shape, dict):
            return self._tensor(self._normalize_obs(obs.reshape(-1, *shape), env))
        shaped = {key: obs[key].reshape(-1, *shape[key]) for key in shape}
        normalized: Any = self._normalize_obs(shaped, env)
        return {key: self._tensor(array) for key, array in normalized.items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        return self.to_torch(array, copy=False)  # a sample's arrays are its own already

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (_Contents(self),)


class _Contents:
    """Pickles as a `_Loader` and the rows to feed it.

    The rows go as integers, because a pickler and an unpickler hold on to all the bytes and arrays
    that pass through them. That would double the memory of a buffer that was sized to fit once.
    """

    def __init__(self, buffer: ShmReplayBuffer) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = self._buffer
        state = {name: value for name, value in vars(buffer).items() if name not in _NOT_PICKLED}
        return _Loader, (_PICKLE_VERSION, type(buffer), state), None, self._pieces()

    def _pieces(self) -> Iterator[int]:
        if self._buffer.size():
            for record in records(self._buffer._replay):
                for start in range(0, len(record), _PIECE_BYTES):
                    yield int.from_bytes(b"\1" + record[start : start + _PIECE_BYTES])


class _Loader:
    """Pickles name this and `_loaded`, so neither can be moved or renamed."""

    def __init__(self, version: int, kind: type[ShmReplayBuffer], state: dict[str, Any]) -> None:
        if version != _PICKLE_VERSION:
            raise CorruptSegment("this replay buffer was saved by a newer shmbuf; upgrade it")
        self.buffer = buffer = kind.__new__(kind)
        vars(buffer).update(state, _arena=None)
        buffer._spec = buffer._specs(buffer.buffer_size * buffer.n_envs)["replay"]
        self.reader = RunReader(buffer._spec, buffer._append)
        if buffer.size():
            buffer._allocated()

    def append(self, piece: int) -> None:
        self.reader.feed(piece.to_bytes((piece.bit_length() + 7) // 8)[1:])

    def extend(self, pieces: Iterable[int]) -> None:
        for piece in pieces:
            self.append(piece)


def _loaded(loader: _Loader) -> ShmReplayBuffer:
    buffer = loader.buffer
    if buffer.size():
        loader.reader.finish()
        buffer._replay.break_episodes()  # the envs that go on from here start afresh
    return buffer
