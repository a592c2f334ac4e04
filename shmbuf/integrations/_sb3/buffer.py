"""`ShmReplayBuffer`: the interface of SB3's replay buffers, on an arena."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsIndex

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from shmbuf import Arena, Guard, Limit, SchemaError
from shmbuf.adapter import as_array, whole_number
from shmbuf.integrations._common import refuse_keywords
from shmbuf.integrations._internals import count_as_sampled
from shmbuf.integrations._sb3.arrays import READ_ONLY, StockArray, StockArrays
from shmbuf.integrations._sb3.home import Home
from shmbuf.integrations._sb3.model import (
    forget_checkpoint,
    is_being_loaded,
    model_making_buffer,
    return_settings,
)
from shmbuf.integrations._sb3.options import Options
from shmbuf.integrations._sb3.pickling import reduced
from shmbuf.integrations._sb3.steps import Steps, ends
from shmbuf.integrations._sb3.values import end_flags
from shmbuf.integrations._store_internals import store_path
from shmbuf.integrations.gymnasium import values_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from stable_baselines3.common.vec_env import VecNormalize

_REDRAWS = 100


class _NotHeld(SchemaError):
    """``places`` are the indices, as they were given, of the steps that cannot be read."""

    places: NDArray[np.int64]

    @classmethod
    def at(cls, places: NDArray[np.int64]) -> Self:
        error = cls(
            f"step {places[0]} is not held: it was never added, it is in quarantine, or its memory "
            "or its earlier frames are gone. Index other steps, call sample(), or read all that "
            "is held with buffer.arena.replay().export()"
        )
        error.places = places
        return error


def _stock_array(name: str) -> Any:
    def refuse(buffer: ShmReplayBuffer, value: object) -> None:
        raise SchemaError(READ_ONLY)

    doc = "A read-only view of SB3's array of this name. Indexing it copies the chosen steps."
    return property(lambda buffer: buffer._stock_array(name), refuse, doc=doc)


def _known_once_resumed(name: str) -> Any:
    """An attribute that a buffer with ``resume`` gets from its store, when it is first needed."""

    def read(buffer: ShmReplayBuffer) -> Any:
        """As in SB3's buffer. With ``resume``, the first use opens the store."""
        buffer._resume()
        return vars(buffer)[name]

    return functools.cached_property(read)


class ShmReplayBuffer(ReplayBuffer):
    """A ``replay_buffer_class`` for SAC, TD3, DDPG and DQN, with plain or Dict observations.

    With the same seed, it gives the samples that SB3's own buffers give. Its arena is allocated at
    the first `add`, so a model that is loaded only to predict takes no room. The model passes the
    arguments up to ``optimize_memory_usage``. Give the others as ``replay_buffer_kwargs``.

    Args:
        buffer_size: The most transitions to hold, over all the envs.
        observation_space: The space of one env's observations.
        action_space: The space of one env's actions.
        device: Where the tensors of a sample go.
        n_envs: The number of envs.
        optimize_memory_usage: Must be False. Use ``store_once``, which saves as much.
        handle_timeout_termination: Whether an episode that a time limit ends counts as truncated,
            so that its last value is bootstrapped. Otherwise it counts as terminated.
        n_steps: The n of n-step returns. The default is the model's.
        gamma: The discount of those returns. The default is the model's.
        store_once: Keeps each observation once, in place of ``optimize_memory_usage``.
        frame_stack: The depth of the envs' ``VecFrameStack`` or ``FrameStackObservation``. Each
            frame is then kept once.
        channels_order: The axis of the frames, if the first step does not show it.
        mean_length: As for `Episodes`.
        compress: Compresses the observations.
        min_capacity: Makes the buffer elastic, with ``buffer_size`` as its capacity. With a
            ``store``, it bounds the rows in memory, and none is dropped.
        max_bytes: Makes the buffer elastic, and bounds its memory. With a ``store``, no row is
            dropped for that.
        store: A directory on a disk for the rows, so that ``buffer_size`` may exceed memory.
        resume: ``"latest"`` goes on from the store's rows, and a number from that checkpoint of
            ``buffer.arena``. The store is opened when the buffer is first used.
        threads: How many threads share the reading of a sample's observations.
        guard: As for `allocate`.
        over_budget: As for `allocate`.
        reserve: As for `allocate`.
        memory_limit: As for `allocate`.
        directory: As for `allocate`.
        backing: As for `allocate`.
        cushion: As for `allocate`.
        on_low_memory: As for `allocate`.
        max_disk: As for `allocate`.
        **unknown: Refused, with a hint at the keyword that was probably meant.

    Raises:
        SchemaError: An argument is invalid or contradicts the model, or a buffer with ``n_steps``
            has neither a model nor ``gamma``.
        TypeError: A keyword is unknown.
    """

    observations = _stock_array("obs")
    next_observations = _stock_array("next_obs")
    actions = _stock_array("action")
    rewards = _stock_array("reward")
    dones = _stock_array("dones")
    timeouts = _stock_array("timeouts")
    pos = _known_once_resumed("pos")
    full = _known_once_resumed("full")
    _cursor = _known_once_resumed("_cursor")  # pos and full, as this class last set them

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
        n_steps: int | None = None,
        gamma: float | None = None,
        store_once: bool = False,
        frame_stack: int = 1,
        channels_order: str | Mapping[str, str | None] | None = None,
        mean_length: int = Options.mean_length,
        compress: bool = False,
        min_capacity: int | None = None,
        max_bytes: int | str | None = None,
        threads: int = 1,
        guard: Guard | bool | None = None,
        over_budget: Literal["refuse", "warn"] | None = None,
        reserve: int | str | None = None,
        memory_limit: int | str | None = None,
        directory: str | os.PathLike[str] | None = None,
        backing: Literal["shm", "anonymous", "auto"] | None = None,
        cushion: int | str | None = None,
        on_low_memory: Callable[[Limit], object] | None = None,
        store: str | os.PathLike[str] | None = None,
        resume: SupportsIndex | Literal["latest"] | None = None,
        max_disk: int | str | None = None,
        **unknown: object,
    ) -> None:
        refuse_keywords("ShmReplayBuffer", unknown, inspect.signature(ShmReplayBuffer).parameters)
        if optimize_memory_usage:
            raise SchemaError(
                "ShmReplayBuffer does not take optimize_memory_usage=True. Pass "
                "replay_buffer_kwargs={'store_once': True}, which saves as much memory and also "
                "handles time limits"
            )
        n_envs = whole_number("n_envs", n_envs)
        length = max(whole_number("buffer_size", buffer_size) // n_envs, 1)
        # Not ReplayBuffer.__init__, which would allocate the stock arrays.
        BaseBuffer.__init__(self, length, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        model = model_making_buffer()
        self.n_steps, self.gamma = return_settings(model, n_steps, gamma)
        options = Options(
            store_once=store_once,
            frame_stack=frame_stack,
            channels_order=channels_order,
            mean_length=mean_length,
            compress=compress,
            min_capacity=min_capacity,
            max_bytes=max_bytes,
            threads=threads,
            guard=guard,
            over_budget=over_budget,
            reserve=reserve,
            memory_limit=memory_limit,
            directory=directory,
            backing=backing,
            cushion=cushion,
            on_low_memory=on_low_memory,
            store=None if store is None else store_path(store),
            max_disk=max_disk,
        )
        home = Home(options.store, resume)
        self._steps = Steps(self, options, home, from_file=is_being_loaded(model))
        self._cursor = self.pos, self.full
        if home.resume:
            del self.pos, self.full, self._cursor
            forget_checkpoint(model)

    def _resume(self) -> None:
        if "_cursor" not in vars(self):
            held = self._steps.resume()
            full = held >= self.buffer_size
            self._cursor = self._steps.count % self.buffer_size if full else held, full
            vars(self).setdefault("pos", self._cursor[0])
            vars(self).setdefault("full", full)

    @property
    def arena(self) -> Arena:
        """The arena, allocated now if need be. Its replay buffer has the key ``"replay"``."""
        self._resume()
        return self._steps.arena

    def reset(self) -> None:
        """Empties the buffer, and gives its memory back.

        A store's rows are not deleted. The next `add` renames the store, and starts a new one.
        """
        super().reset()
        self._cursor = self.pos, self.full
        self._steps.clear()

    def _follow_assignments(self) -> None:
        """Reacts if someone has assigned ``pos``, ``full``, ``buffer_size`` or ``n_envs``.

        Callbacks do that to empty, rewind or resize the stock buffer. Only emptying works here.
        """
        shape = self._steps.length, self._steps.n_envs
        if (self.buffer_size, self.n_envs) != shape:
            self.buffer_size, self.n_envs = shape
            raise SchemaError(
                "buffer_size and n_envs cannot be assigned, and have been put back. Make a new "
                "ShmReplayBuffer, and add the steps to it"
            )
        if self._cursor == (self.pos, self.full):
            return
        if self.size():
            self.pos, self.full = self._cursor
            raise SchemaError(
                "assigning pos and full can only empty a ShmReplayBuffer, so they have been put "
                "back. Call add() or extend() to fill it, and reset() to empty it"
            )
        self.reset()

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        """Adds one step of all envs, with the arguments of SB3's ``ReplayBuffer.add``.

        Args:
            obs: The observations before the step.
            next_obs: The observations after it.
            action: The actions.
            reward: The rewards.
            done: Whether each env's episode has ended.
            infos: A dict for each env, whose ``TimeLimit.truncated`` marks an end by a time limit.

        Raises:
            BudgetExceeded: The buffer does not fit in memory, or its store on the disk.
            NameTaken: The store is in use, or has rows and there is no ``resume``.
            OSError: The store cannot be written, as when its disk is full. No row is lost.
            SchemaError: A value has the wrong shape, or does not fit its space's dtype.
        """
        self._follow_assignments()
        space = self.observation_space
        step = {"obs": values_of(space, obs), "next_obs": values_of(space, next_obs)}
        flags = end_flags(done, infos if self.handle_timeout_termination else None, self.n_envs)
        self._steps.add({**step, "action": action, "reward": reward, **flags})
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0
        self._cursor = self.pos, self.full

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Draws transitions as SB3's buffers do, from NumPy's global generator.

        Args:
            batch_size: How many to draw, with replacement.
            env: The ``VecNormalize`` that normalizes observations and rewards, if there is one.

        Returns:
            Tensors on ``device``. With ``n_steps``, they have returns and their ``discounts``.

        Raises:
            SchemaError: The buffer is empty.
            BadValue: The guard has halted the run, or has every row in quarantine.
        """
        self._follow_assignments()
        if not self.size():
            raise SchemaError("the replay buffer is empty; add to it before sampling")
        places = np.random.randint(0, self.size(), whole_number("batch_size", batch_size, 0))
        for _ in range(_REDRAWS):
            try:
                return self._get_samples(places, env=env)
            except _NotHeld as error:
                if not (lost := np.isin(places, error.places)).any():
                    raise
            ages = self._steps.count - 1 - self._steps.draw_held(int(lost.sum()))
            places[lost] = (self.pos - 1 - np.minimum(ages, self.size() - 1)) % self.buffer_size
        return self._get_samples(places, env=env)

    def _get_samples(  # type: ignore[override]
        self, batch_inds: NDArray[Any], env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        """Gives one env's transition from each of those steps. Subclasses call and override it."""
        self._follow_assignments()
        places = as_array("batch_inds", batch_inds)
        steps, n_envs = self._steps_at(places), self.n_envs
        # With one env, SB3's own buffer draws no random number for the env, so neither do we.
        ids = steps if n_envs == 1 else steps * n_envs + np.random.randint(0, n_envs, len(steps))
        rows, missing = self._transitions(ids, env)
        while len(missing):
            choices = self._steps.held_envs(steps[missing])
            choices[np.arange(len(missing)), ids[missing] % n_envs] = False
            if not choices.any(1).all():
                raise _NotHeld.at(places[missing][~choices.any(1)])
            others = (choices * (1 + np.random.random(choices.shape))).argmax(1)
            ids[missing] = steps[missing] * n_envs + others
            rows, missing = self._transitions(ids, env)
        count_as_sampled(self._steps.replay, len(ids))
        is_dict = isinstance(self.obs_shape, dict)
        return (DictReplayBufferSamples if is_dict else ReplayBufferSamples)(
            observations=self._observations(rows["obs"], env),
            actions=self._tensor(rows["action"]),
            next_observations=self._observations(rows["next_obs"], env),
            dones=self._tensor(rows["terminated"][:, None].astype(np.float32)),
            rewards=self._tensor(rows["reward"]),
            discounts=self._tensor(rows["discount"]) if "discount" in rows else None,
        )

    def _steps_at(self, places: NDArray[Any]) -> NDArray[np.int64]:
        """Turns SB3's indices into step numbers, which are negative where there is no step yet."""
        length, pos = self.buffer_size, int(self.pos)
        if places.ndim != 1 or places.dtype.kind not in "iu":
            raise SchemaError(f"expected a vector of indices, got {places!r:.200}")
        if len(places) and (  # `max` and `min` take several times as long
            places.item(places.argmax()) >= length or places.item(places.argmin()) < -length
        ):
            raise IndexError(f"an index is out of bounds for a buffer of {length} steps")
        return self._steps.count - 1 - (pos - 1 - places.astype(np.int64, copy=False)) % length

    def _transitions(
        self, ids: NDArray[np.int64], env: VecNormalize | None
    ) -> tuple[dict[str, Any], NDArray[np.intp]]:
        """Returns the rows, with normalized rewards or returns, and the indices of missing rows."""
        read = self._steps.read
        if self.n_steps == 1:
            rows, missing = read(ids, ("obs", "action", "reward", "next_obs", "terminated"))
            rows["reward"] = self._normalize_reward(rows["reward"][:, None], env)
            return rows, missing
        rewards, mask = self._steps.read_windows(ids, self.n_steps)
        lengths = mask.sum(0)
        rows, missing = read(ids, ("obs", "action"))
        last, last_missing = read(ids + (lengths - 1) * self.n_envs, ("next_obs", "terminated"))
        # In float32 and in this order, the sums round as those of SB3's NStepReplayBuffer do.
        powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)[:, None]
        terms = self._normalize_reward(rewards, env) * powers[:-1] * mask
        returns = np.ascontiguousarray(terms.T).sum(1, keepdims=True)
        rows.update(last, reward=returns, discount=powers.take(lengths, axis=0))
        if len(missing) or len(last_missing) or np.count_nonzero(lengths) < len(ids):
            missing = np.union1d(np.union1d(missing, last_missing), np.flatnonzero(lengths == 0))
        return rows, missing

    def _observations(self, obs: Any, env: VecNormalize | None) -> Any:
        shape: Any = self.obs_shape
        if not isinstance(shape, dict):
            return self._tensor(self._normalize_obs(obs.reshape(len(obs), *shape), env))
        shaped = {key: obs[str(key)].reshape(len(obs[str(key)]), *shape[key]) for key in shape}
        normalized: Any = self._normalize_obs(shaped, env)
        return {key: self._tensor(array) for key, array in normalized.items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        return self.to_torch(array, copy=False)  # a sample's arrays are already copies

    def _stock_array(self, name: str) -> Any:
        self._follow_assignments()
        names = {"dones": ("terminated", "truncated"), "timeouts": ("truncated",)}.get(
            name, (name,)
        )

        def view(shape: tuple[int, ...], dtype: Any, pick: Callable[[Any], Any]) -> StockArray:
            whole = (self.buffer_size, self.n_envs, *shape)
            return StockArray(whole, dtype, self.size, lambda at: pick(self._rows_at(at, names)))

        def part(key: Any) -> StockArray:
            return view(shapes[key], field[str(key)].dtype, lambda rows: rows[name][str(key)])

        if name in ("dones", "timeouts"):
            return view((), "float32", ends if name == "dones" else lambda rows: rows["truncated"])
        field = self._steps.given[name]
        shapes: Any = self.obs_shape if name.endswith("obs") else field.shape
        if isinstance(shapes, dict):
            return StockArrays({key: part(key) for key in shapes})
        return view(shapes, field.dtype, lambda rows: rows[name])

    def _rows_at(self, places: NDArray[np.int64], names: tuple[str, ...]) -> dict[str, Any]:
        ids = self._steps_at(places)[:, None] * self.n_envs + np.arange(self.n_envs)
        rows, missing = self._steps.read(ids.ravel(), names)
        if len(missing):
            raise _NotHeld.at(places[np.unique(missing // self.n_envs)])
        return rows

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __reduce__(self) -> tuple[Any, ...]:
        self._follow_assignments()
        state = self.__getstate__()  # which a subclass may override
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != "_steps"}
        return reduced(type(self), state, self._steps)

    def __copy__(self) -> Self:
        """Two buffers cannot share one arena's writer, so a copy has rows of its own."""
        return copy.deepcopy(self)
