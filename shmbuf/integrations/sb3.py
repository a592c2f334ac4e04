"""Stable-Baselines3: a replay buffer whose memory is checked and reserved before it is used."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import gc
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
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
    Limit,
    ReplaySpec,
    SchemaError,
    Timeout,
    allocate,
    largest_fit,
)
from shmbuf.adapter import (
    Run,
    as_array,
    as_fields,
    leaves,
    nest,
    read_runs,
    real_number,
    whole_number,
)
from shmbuf.integrations._common import refuse_keywords, warn_caller
from shmbuf.integrations._row_stream import RunReader, SavedRun, add_run, records
from shmbuf.integrations._sb3_arrays import READ_ONLY, StockArray
from shmbuf.integrations._sb3_frames import FrameStack
from shmbuf.integrations.gymnasium import fields_of, values_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["ShmReplayBuffer"]

_PIECE_BYTES = 4096
_REDRAWS = 100
_DEFAULT_GAMMA = float(np.float64(0.99))  # an object of its own, so a caller's 0.99 is told from it
_NOT_PICKLED = (
    *("_arena", "_spec", "_replay", "_rewards", "_stack", "_given"),
    *("_newest", "_steps", "_cursor", "_on_low_memory"),
)
_ELASTIC_KEYWORDS = ("min_capacity", "max_bytes", "cushion", "on_low_memory")

_with_arenas: weakref.WeakSet[ShmReplayBuffer] = weakref.WeakSet()
_loading_into: contextvars.ContextVar[Any] = contextvars.ContextVar("model", default=None)


def _stock_array(name: str) -> Any:
    def refuse(buffer: ShmReplayBuffer, value: object) -> None:
        raise SchemaError(READ_ONLY)

    return property(lambda buffer: buffer._stock_array(name), refuse)


class ShmReplayBuffer(ReplayBuffer):
    """A ``replay_buffer_class`` for SAC, TD3, DDPG and DQN, with plain or Dict observations.

    Its arena is allocated at the first `add`, so a model that is loaded only to predict takes no
    room. Give the keywords as ``replay_buffer_kwargs``; those from ``guard`` on are `allocate`'s.
    ``store_once`` keeps each observation once, in place of ``optimize_memory_usage``, and
    ``frame_stack`` each frame of a ``VecFrameStack`` once. ``mean_length`` is that of `Episodes`.
    ``min_capacity`` or ``max_bytes`` makes it elastic, with ``buffer_size`` as its capacity.
    ``compress`` is that of `Field`, for the observations, and makes it elastic too.
    ``threads`` is that of `Replay.sample`.
    """

    observations = _stock_array("obs")
    next_observations = _stock_array("next_obs")
    actions = _stock_array("action")
    rewards = _stock_array("reward")
    dones = _stock_array("dones")
    timeouts = _stock_array("timeouts")

    # An instance has these only where they differ, so that its pickle stays one of version 1.
    _frame_stack: int = 1
    _channels_order: Any = None
    _mean_length: int = Episodes().mean_length
    _compress: bool = False
    _threads: int = 1
    _min_capacity: int | None = None
    _max_bytes: int | str | None = None
    _cushion: int | str | None = None
    _on_low_memory: Callable[[Limit], object] | None = None  # which no pickle has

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
        gamma: float = _DEFAULT_GAMMA,
        store_once: bool = False,
        frame_stack: int = 1,
        channels_order: str | Mapping[str, str | None] | None = None,
        mean_length: int = _mean_length,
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
        steps = max(whole_number("buffer_size", buffer_size) // n_envs, 1)
        # Not ReplayBuffer.__init__, which would allocate the stock arrays.
        BaseBuffer.__init__(self, steps, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = BatchSpec("replay", 1, n_step=whole_number("n_steps", n_steps)).n_step
        self.gamma = real_number("gamma", gamma, 0, 1)
        if gamma is _DEFAULT_GAMMA and self.n_steps > 1:
            warn_caller(
                "n-step returns use gamma=0.99, whatever the model's gamma is, since SB3 does not "
                "pass that on; give gamma in replay_buffer_kwargs too"
            )
        episodes = Episodes(store_once=store_once, mean_length=mean_length)
        self._store_once = episodes.store_once
        if episodes.mean_length != self._mean_length:
            self._mean_length = episodes.mean_length
        if (frame_stack := whole_number("frame_stack", frame_stack)) > 1:
            self._store_once, self._frame_stack = True, frame_stack
            self._channels_order = channels_order
        if Field(compress=compress).compress:
            self._compress = True
        if (threads := BatchSpec("replay", 1, threads=threads).threads) > 1:
            self._threads = threads
        self._over_budget = over_budget
        for name, value in zip(
            _ELASTIC_KEYWORDS, (min_capacity, max_bytes, cushion, on_low_memory), strict=True
        ):
            if value != getattr(self, f"_{name}"):
                setattr(self, f"_{name}", value)
        self._plan_options: dict[str, Any] = {
            "guard": guard,
            "reserve": reserve,
            "memory_limit": memory_limit,
            "directory": directory,
            **({} if backing is None else {"backing": backing}),  # release 0.1 must load the rest
        }
        self._describe()

    def _describe(self) -> None:
        """Sets all that a pickle leaves out, as for a buffer without an arena."""
        self._arena: Arena | None = None
        self._stack: FrameStack | None = None
        if self._frame_stack > 1:
            self._stack = FrameStack(
                self.observation_space, self._frame_stack, self._channels_order
            )
        self._given = self._transition_fields()
        self._spec = self._specs(self.buffer_size * self.n_envs)["replay"]
        self._steps = 0  # added to this arena
        self._cursor = self.pos, self.full  # as this class last left them
        # Where time counts: the last step, as `add` was given it. Stored once, it is only here.
        self._newest: dict[str, Any] | None = None

    def _transition_fields(self) -> dict[str, Any]:
        obs, flag = fields_of(self.observation_space), Field(dtype="bool")
        action = Field(
            self.action_dim, self._maybe_cast_dtype(self.action_space.dtype) or "float32"
        )
        fields = {"obs": obs, "action": action, "reward": Field(), "next_obs": obs}
        return {**fields, "terminated": flag, "truncated": flag}

    def _specs(self, rows: int) -> dict[str, ReplaySpec]:
        fields = self._stack.fields(self._given) if self._stack else dict(self._given)
        if self._compress:
            seen = leaves({name: fields[name] for name in ("obs", "next_obs")})
            fields |= nest((path, dataclasses.replace(f, compress=True)) for path, f in seen)
        # The oldest steps' stacks need the frames before them, and store_once needs two steps.
        rows = max(rows, 2 * self._store_once * self.n_envs) + (self._frame_stack - 1) * self.n_envs
        specs = {}
        if self.n_steps > 1:
            # For `_clipped_returns`. A field called next_* is taken from a window's last step.
            fields["next_position"] = Field(dtype="int64")
            rewards = {"reward": Field(check=False)}
            specs["rewards"] = ReplaySpec(rewards, rows, envs_per_writer=self.n_envs)
        episodes = Episodes(
            next_of={"next_obs": "obs"}, store_once=self._store_once, mean_length=self._mean_length
        )
        if self._stack:
            depths = dict.fromkeys(("obs", "frames"), self._frame_stack)
            episodes = dataclasses.replace(episodes, stack=depths, pad="zero")
        timed = episodes if self.n_steps > 1 or self._store_once else None
        replay = ReplaySpec(
            fields,
            rows,
            envs_per_writer=self.n_envs,
            episodes=timed,
            min_capacity=self._min_capacity,
            max_bytes=self._max_bytes,
        )
        return {"replay": replay, **specs}

    @property
    def arena(self) -> Arena:
        """Allocates it, if that has not yet happened. Its replay buffer's key is ``"replay"``."""
        return self._allocated()

    def _allocated(self) -> Arena:
        if self._arena is None:
            if _with_arenas:
                gc.collect()  # a finished model is in a cycle, and holds its arena until then
            specs = self._specs(self.buffer_size * self.n_envs)
            try:
                arena = allocate(
                    None,
                    specs,
                    over_budget=self._over_budget,
                    processes=1,
                    cushion=self._cushion,
                    on_low_memory=self._on_low_memory,
                    **self._plan_options,
                )
            except BudgetExceeded as error:
                raise BudgetExceeded(f"{self._refusal()}\n\n{error}", error.plan) from None
            # The model's seed has gone into NumPy's global generator, as the stock buffer expects.
            self._replay = arena.replay("replay", seed=int(np.random.randint(1 << 62)))
            self._rewards = arena.replay("rewards") if "rewards" in specs else None
            self._arena = arena
            _with_arenas.add(self)
        return self._arena

    def _refusal(self) -> str:
        if self._compress or self._min_capacity is not None or self._max_bytes is not None:
            return "The elastic replay buffer does not fit, even at its min_capacity."
        advice = ""
        with contextlib.suppress(BudgetExceeded, SchemaError):
            options = {**self._plan_options, "processes": 1}
            rows = largest_fit(self._specs, multiple_of=self.n_envs, **options)
            advice = f"; buffer_size={rows} would"
        asked = self.buffer_size * self.n_envs
        return f"A replay buffer of buffer_size={asked} does not fit{advice}."

    def reset(self) -> None:
        """Empties the buffer and gives its memory back."""
        super().reset()
        if (arena := self._arena) is not None:
            self._describe()
            del self._replay, self._rewards
            _with_arenas.discard(self)
            arena.close()

    def _follow_cursor(self) -> None:
        """Callbacks empty the stock buffer, or rewind it, by assigning ``pos`` and ``full``."""
        if (self.pos, self.full) == self._cursor:
            return
        if not self.size():
            self.reset()
        else:
            warn_caller(
                "assigning pos or full does not change which rows a ShmReplayBuffer holds and "
                "samples; add the rows that it lacks, or call reset() to empty it"
            )
        self._cursor = self.pos, self.full

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: NDArray[Any],
        reward: NDArray[Any],
        done: NDArray[Any],
        infos: list[dict[str, Any]],
    ) -> None:
        self._follow_cursor()
        ended = np.zeros(self.n_envs, bool)
        ended[:] = as_array("done", done).ravel()
        timed_out = np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination and ended.any():
            timed_out = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        space = self.observation_space
        given = {"obs": values_of(space, obs), "action": action, "reward": reward}
        given["next_obs"] = values_of(space, next_obs)
        given |= {"terminated": ended & ~timed_out, "truncated": ended & timed_out}
        rows = {name: self._as_stored(name, self._given[name], given[name]) for name in given}
        self._add_step(rows, np.ones(self.n_envs, bool))
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0
        self._cursor = self.pos, self.full

    def _as_stored(self, name: str, field: Any, value: Any) -> Any:
        """Reshapes as freely as the stock buffer does. Dropping fractions gets a warning."""
        if isinstance(field, dict):
            return {key: self._as_stored(f"{name}/{key}", field[key], value[key]) for key in field}
        shape = (self.n_envs, *field.shape)
        array = as_array(name, value)
        if array.shape != shape:
            if name == "reward" and not array.ndim:
                array = np.broadcast_to(array, shape)
            flattens = name == "action" and array.size == np.prod(shape)
            if not flattens and array.squeeze().shape != tuple(n for n in shape if n != 1):
                raise SchemaError(f"{name}: expected shape {shape}, got {array.shape}")
            array = array.reshape(shape)
        if array.dtype == field.dtype:
            return array
        if array.dtype.kind not in "fiu" or "float" in field.dtype:
            _ = self.arena  # the first add allocates it
            given = as_fields({name: field}, {name: array}, shape[:1], replay=self._replay)
            return np.asarray(given[name])
        with np.errstate(invalid="ignore"):
            cast = array.astype(field.dtype)
        if (changed := cast != (np.trunc(array) if array.dtype.kind == "f" else array)).any():
            raise SchemaError(
                f"{name}: {array[changed][0]} does not fit the space's {field.dtype}; give the "
                "space the dtype that the env returns"
            )
        if not np.array_equal(cast, array):
            warn_caller(
                f"{name}: {array.dtype} values change when they are stored as the space's "
                f"{field.dtype}; give the space the dtype that the env returns"
            )
        return cast

    def _add_step(self, rows: dict[str, Any], valid: NDArray[np.bool_]) -> None:
        """A new call to ``learn`` resets the envs with no end flag. No window must span that."""
        stored, was_reset, starts = rows, False, np.zeros(self.n_envs, bool)
        if self._newest is not None:
            starts = _ends(self._newest)
            was_reset = _differs(self._newest["next_obs"], rows["obs"], ~starts)
        if self._stack:
            stored = self._stack.newest(rows, starts, ~_ends(rows))
        self._allocated()
        self._append(SavedRun(0, was_reset, stored, valid))
        if self._spec.episodes:
            self._newest = _copied(rows)

    def _append(self, run: SavedRun) -> None:
        if self._rewards is not None:
            self._rewards.add({"reward": run.rows["reward"]})
            positions = np.arange(start := self._steps * self.n_envs, start + len(run.valid))
            run = run._replace(rows={**run.rows, "next_position": positions})
        add_run(self._replay, run)
        self._steps += len(run.valid) // self.n_envs

    def sample(  # type: ignore[override]
        self, batch_size: int, env: VecNormalize | None = None
    ) -> ReplayBufferSamples | DictReplayBufferSamples:
        self._follow_cursor()
        if self._arena is None or not self.size():
            raise SchemaError("the replay buffer is empty; add to it before sampling")
        batch = self._from_first_step(batch_size) or self._drawn(batch_size)
        discounts = None
        if self.n_steps > 1 and batch.discounts is not None:
            discounts = self._tensor(batch.discounts[:, None])
        if env is not None and env.norm_reward and "next_position" in batch:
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

    def _from_first_step(self, batch_size: int) -> Batch | None:
        """Stored once, a step waits for its successor, but SB3 may train after the very first."""
        if not self._store_once or self._steps > 1 or self._newest is None:
            return None
        usable, guard = np.ones(self.n_envs, bool), self._plan_options["guard"]
        if guard and getattr(guard, "mode", None) != "observe":
            for _, array in leaves(self._newest):
                usable &= np.isfinite(array).reshape(self.n_envs, -1).all(1)
        if not usable.any():
            return None
        ids = np.random.choice(np.flatnonzero(usable), whole_number("batch_size", batch_size))
        rows = nest((path, array[ids]) for path, array in leaves(self._newest))
        return Batch(rows, ids, discounts=np.full(len(ids), self.gamma, np.float32))

    def _drawn(self, batch_size: int) -> Batch:
        draw = functools.partial(
            self._replay.sample,
            n_step=self.n_steps,
            gamma=self.gamma,
            threads=self._threads,
            timeout=0,
        )
        batch = draw(batch_size)
        if self._stack is None:
            return batch
        for _ in range(_REDRAWS):
            if not len(places := np.flatnonzero(~self._stack.is_whole(batch))):
                return Batch(self._stack.join(batch), batch.ids, discounts=batch.discounts)
            others = draw(len(places))
            old, new = ({**b, "ids": b.ids, "discounts": b.discounts} for b in (batch, others))
            for (_, array), (_, other) in zip(leaves(old), leaves(new), strict=True):
                array[places] = other
        raise Timeout(f"no step has all its frames yet; add {self._frame_stack} more steps first")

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
            return self._tensor(self._normalize_obs(obs.reshape(len(obs), *shape), env))
        shaped = {key: obs[str(key)].reshape(len(obs[str(key)]), *shape[key]) for key in shape}
        normalized: Any = self._normalize_obs(shaped, env)
        return {key: self._tensor(array) for key, array in normalized.items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        return self.to_torch(array, copy=False)  # a sample's arrays are its own already

    def _stock_array(self, name: str) -> Any:
        def view(shape: tuple[int, ...], dtype: Any, pick: Callable[[Any], Any]) -> StockArray:
            whole = (self.buffer_size, self.n_envs, *shape)
            return StockArray(whole, dtype, self.size, lambda steps: pick(self._rows_at(steps)))

        def part(key: Any) -> StockArray:
            return view(shapes[key], field[str(key)].dtype, lambda rows: rows[name][str(key)])

        if name in ("dones", "timeouts"):
            return view((), "float32", _ends if name == "dones" else lambda rows: rows["truncated"])
        field = self._given[name]
        shapes: Any = self.obs_shape if name.endswith("obs") else field.shape
        if isinstance(shapes, dict):
            return {key: part(key) for key in shapes}
        return view(shapes, field.dtype, lambda rows: rows[name])

    def _rows_at(self, places: NDArray[np.int64]) -> dict[str, Any]:
        """The rows of the steps that the stock buffer would hold at those values of ``pos``."""
        ages = (self.pos - 1 - places) % self.buffer_size
        ids = ((self._steps - 1 - ages)[:, None] * self.n_envs + np.arange(self.n_envs)).ravel()
        batch = self._replay.get(np.unique(ids[ids >= 0]))
        found, rows = batch.ids, dict(leaves(self._stack.join(batch) if self._stack else batch))
        if self._stack:
            found = np.where(self._stack.is_whole(batch), found, -1)
        if self._newest is not None:
            rows = {path: np.concatenate([rows[path], a]) for path, a in leaves(self._newest)}
            found = np.r_[found, np.arange(-self.n_envs, 0) + self._steps * self.n_envs]
        row_of = {id_: row for row, id_ in enumerate(found.tolist()) if id_ >= 0}
        order = np.array([row_of.get(id_, -1) for id_ in ids.tolist()])
        if (order < 0).any():
            raise SchemaError(
                f"step {places[order.argmin() // self.n_envs]} is not whole: it is in quarantine, "
                "or its earlier frames or final observation have aged out. Index other steps, or "
                "read all that is held with buffer.arena.replay('replay').export()"
            )
        return nest((path, array[order]) for path, array in rows.items())

    def _runs(self) -> Iterator[Run]:
        """The arena's rows, of which a stored-once newest step is completed from `_newest`."""
        for run in read_runs(self._replay):
            is_last = run.ids[-1] == self._steps * self.n_envs - 1
            if is_last and self._store_once and self._newest is not None:
                newest, nobody = self._newest, np.zeros(self.n_envs, bool)
                stored = dict(
                    leaves(self._stack.newest(newest, nobody, nobody) if self._stack else newest)
                )
                for path, array in leaves(run.rows):
                    array[-self.n_envs :] = stored.get(path, 0)
                run.valid[-self.n_envs :] = True
            yield run

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (_Contents(self),)


def _differs(first: Any, second: Any, envs: NDArray[np.bool_]) -> bool:
    if isinstance(first, dict):
        return any(_differs(first[key], second[key], envs) for key in first)
    return bool(first[envs].tobytes() != second[envs].tobytes())


def _copied(rows: dict[str, Any]) -> dict[str, Any]:
    return {key: _copied(a) if isinstance(a, dict) else a.copy() for key, a in rows.items()}


def _ends(rows: Mapping[str, Any]) -> NDArray[np.bool_]:
    return np.asarray(rows["terminated"] | rows["truncated"])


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
        version = 1 if buffer._stack is None else 2
        return _Loader, (version, type(buffer), state), None, self._pieces()

    def _pieces(self) -> Iterator[int]:
        if self._buffer.size():
            for record in records(self._buffer._spec, self._buffer._runs()):
                for start in range(0, len(record), _PIECE_BYTES):
                    yield int.from_bytes(b"\1" + record[start : start + _PIECE_BYTES])


class _Loader:
    """Pickles name this and `_loaded`, so neither can be moved or renamed."""

    def __init__(self, version: int, kind: type[ShmReplayBuffer], state: dict[str, Any]) -> None:
        if version not in (1, 2):
            raise CorruptSegment("this replay buffer was saved by a newer shmbuf; upgrade it")
        self.buffer = buffer = kind.__new__(kind)
        vars(buffer).update(state)
        buffer._describe()
        saved = buffer._spec
        _take_keywords(buffer, _loading_into.get())
        buffer._describe()
        # Rows that were saved without their breaks, or as whole stacks, go the way of `add`.
        timed = saved.episodes is None and buffer._spec.episodes is not None
        self._step_by_step = timed or ("frames" not in saved.fields and buffer._stack is not None)
        self.reader = RunReader(saved, self._take)
        if buffer.size():
            buffer._allocated()

    def _take(self, run: SavedRun) -> None:
        buffer = self.buffer
        rows = {name: value for name, value in run.rows.items() if name != "next_position"}
        if not self._step_by_step:
            buffer._append(run._replace(rows=rows))
            return
        for start in range(0, len(run.valid), buffer.n_envs):
            step = slice(start, start + buffer.n_envs)
            buffer._add_step(nest((path, a[step]) for path, a in leaves(rows)), run.valid[step])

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
        buffer._newest = None
    return buffer


def _take_keywords(loaded: ShmReplayBuffer, model: Any) -> None:
    """What the loading model has asked for takes the place of what was saved."""
    if isinstance(own := getattr(model, "replay_buffer", None), ShmReplayBuffer):
        asked = model.replay_buffer_kwargs
        options = {n: v for n, v in own._plan_options.items() if v or n in asked}
        if options.get("guard") is None:  # as for `restore`, only False turns a saved guard off
            options.pop("guard", None)
        loaded._plan_options = {**loaded._plan_options, **options}
        for name in ("handle_timeout_termination", "n_steps", "gamma"):
            if name in asked:
                setattr(loaded, name, getattr(own, name))
        private = ("over_budget", "store_once", "mean_length", "compress", "threads")
        for name in (*private, *_ELASTIC_KEYWORDS):
            if name in asked:
                setattr(loaded, f"_{name}", getattr(own, f"_{name}"))
        if own._stack and not loaded._stack:
            loaded._frame_stack, loaded._channels_order = own._frame_stack, own._channels_order
        loaded._store_once |= loaded._frame_stack > 1
        if "directory" in options:
            return
    if (saved := loaded._plan_options["directory"]) and not os.path.isdir(
        os.path.expanduser(saved)
    ):
        warn_caller(
            f"the replay buffer was saved with directory={os.fspath(saved)!r}, which is not here, "
            "so it goes to the default one; give directory in replay_buffer_kwargs to choose"
        )
        loaded._plan_options = {**loaded._plan_options, "directory": None}


def _telling_the_model(load: Callable[..., None]) -> Callable[..., None]:
    """SB3 unpickles a buffer with no word of the model, whose keywords the new arena needs."""

    @functools.wraps(load)
    def load_replay_buffer(self: Any, *arguments: Any, **options: Any) -> None:
        token, was_ours = _loading_into.set(self), isinstance(self.replay_buffer, ShmReplayBuffer)
        try:
            load(self, *arguments, **options)
        finally:
            _loading_into.reset(token)
        if was_ours and not isinstance(self.replay_buffer, ShmReplayBuffer):
            warn_caller(
                f"the file holds a {type(self.replay_buffer).__name__}, which has taken the place "
                "of the model's ShmReplayBuffer, so its budget, its guard and its other "
                "replay_buffer_kwargs no longer apply. To keep them, unpickle the file yourself, "
                "and pass each of its steps to model.replay_buffer.add"
            )

    return load_replay_buffer


OffPolicyAlgorithm.load_replay_buffer = _telling_the_model(  # type: ignore[method-assign]
    OffPolicyAlgorithm.load_replay_buffer
)
