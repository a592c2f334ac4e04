"""The arena behind a `ShmReplayBuffer`: steps go in, and rows are read by their ids.

A step has one row for each env. The arena has one writer, so a row's id is
``step * n_envs + env``, where steps count from the first that this arena was given.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import pickle
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from shmbuf import (
    Arena,
    Batch,
    BudgetExceeded,
    Episodes,
    Field,
    Replay,
    ReplaySpec,
    SchemaError,
    Timeout,
    allocate,
    largest_fit,
)
from shmbuf.adapter import Run, leaves, nest, read_runs
from shmbuf.integrations._sb3.frames import PADDING_FIELDS, FrameStack
from shmbuf.integrations._sb3.options import Options
from shmbuf.integrations._sb3.values import cast_copies, shaped
from shmbuf.integrations.gymnasium import fields_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_with_arenas: weakref.WeakSet[Steps] = weakref.WeakSet()


class Steps:
    """Holds a buffer's newest ``buffer_size`` steps. The arena is allocated at first use.

    Beside the fields in ``given``, each row has ``follows``: whether it continues the episode of
    its env's previous row. ``newest`` is a copy of the last step, with its stacks whole.
    """

    def __init__(self, buffer: ReplayBuffer, options: Options, *, from_file: bool) -> None:
        self.length, self.n_envs, self.options = buffer.buffer_size, buffer.n_envs, options
        self._from_file = from_file
        obs, flag = fields_of(buffer.observation_space), Field(dtype="bool")
        dtype = buffer.action_space.dtype
        action = Field(buffer.action_dim, "float32" if dtype in (None, "float64") else dtype)
        self.given: dict[str, Any] = {"obs": obs, "action": action, "reward": Field()}
        self.given |= {"next_obs": obs, "terminated": flag, "truncated": flag}
        self.stack: FrameStack | None = None
        if options.frame_stack > 1:
            space = buffer.observation_space
            self.stack = FrameStack(space, options.frame_stack, options.channels_order)
        self.count = 0
        self.newest: dict[str, Any] | None = None
        self._opened: tuple[Arena, Replay] | None = None
        self.spec()  # refuses bad options now

    def spec(self, rows: int | None = None) -> ReplaySpec:
        options, rows = self.options, rows or self.length * self.n_envs
        fields = self.stack.fields(self.given) if self.stack else dict(self.given)
        if options.compress:
            seen = leaves({name: fields[name] for name in ("obs", "next_obs")})
            fields |= nest((path, dataclasses.replace(f, compress=True)) for path, f in seen)
        episodes = None
        if options.store_once:
            episodes = Episodes(
                next_of={"next_obs": "obs"},
                store_once=True,
                mean_length=options.mean_length,
                stack=dict.fromkeys(("obs", "frames"), options.frame_stack) if self.stack else None,
                pad="zero",
            )
            # The oldest steps need the frames before them. So do those frames, to be saved.
            rows = max(rows, 2 * self.n_envs) + 2 * (options.frame_stack - 1) * self.n_envs
        return ReplaySpec(
            {**fields, "follows": Field(dtype="bool")},
            rows,
            envs_per_writer=self.n_envs,
            episodes=episodes,
            min_capacity=options.min_capacity,
            max_bytes=options.max_bytes,
        )

    @property
    def arena(self) -> Arena:
        return (self._opened or self._open())[0]

    @property
    def replay(self) -> Replay:
        return (self._opened or self._open())[1]

    def _open(self) -> tuple[Arena, Replay]:
        if _with_arenas:
            gc.collect()  # a finished model is in a cycle, and holds its arena until then
        if self._from_file:
            self.options = self.options.without_lost_paths()
        try:
            arena = allocate(None, {"replay": self.spec()}, **self.options.for_allocate())
        except BudgetExceeded as error:
            raise BudgetExceeded(f"{self._refusal()}\n\n{error}", error.plan) from None
        # The model has seeded NumPy's global generator. A draw from it would change the run.
        seed = zlib.crc32(pickle.dumps(np.random.get_state()))
        self._opened = arena, arena.replay(seed=seed)
        _with_arenas.add(self)
        return self._opened

    def _refusal(self) -> str:
        if self.options.min_capacity is not None or self.options.max_bytes is not None:
            return "The elastic replay buffer does not fit, even at its min_capacity."
        advice = ""
        with contextlib.suppress(BudgetExceeded, SchemaError):
            rows = largest_fit(
                lambda rows: {"replay": self.spec(rows)},
                multiple_of=self.n_envs,
                **self.options.for_plan(),
            )
            advice = f"; buffer_size={rows} would"
        return f"A replay buffer of buffer_size={self.length * self.n_envs} does not fit{advice}."

    def clear(self) -> None:
        """Drops every step, and frees the memory."""
        opened, self._opened, self.count, self.newest = self._opened, None, 0, None
        _with_arenas.discard(self)
        if opened:
            opened[0].close()

    def add(self, values: Mapping[str, Any], valid: NDArray[np.bool_] | None = None) -> None:
        """Adds one step, as the envs gave it."""
        rows = shaped(self.given, values, self.n_envs)
        if self.stack and not self._opened:
            self.stack.find_axes(rows)
        rows = cast_copies(self.given, rows, self.replay)
        starts = follows = np.zeros(self.n_envs, bool)
        if self.newest is not None:
            starts, follows = ends(self.newest), continues(self.newest, rows)
        rows["follows"] = follows
        if self.stack:
            self.stack.check(rows, starts, ~ends(rows))
        was_reset = self.newest is not None and not (starts | follows).all()
        self.append(self._as_stored(rows), valid, after_break=was_reset)
        self.newest = rows

    def _as_stored(self, rows: dict[str, Any]) -> dict[str, Any]:
        return self.stack.newest_frames(rows) if self.stack else rows

    def append(
        self, stored: Mapping[str, Any], valid: NDArray[np.bool_] | None, *, after_break: bool
    ) -> None:
        """Adds whole steps that have the spec's fields."""
        if after_break and self.stack:
            self.replay.break_episodes()
        self.replay.add(stored, valid=valid)
        self.count += len(stored["follows"]) // self.n_envs

    def read(
        self, ids: NDArray[np.int64], names: Sequence[str]
    ) -> tuple[dict[str, Any], NDArray[np.bool_]]:
        """Returns those fields of each row, and which rows are held. The others are zero."""
        batch = self._fetch(ids[ids >= 0], [*names, *PADDING_FIELDS] if self.stack else names)
        rows, found = dict(batch), batch.ids
        if self.stack:
            rows, found = self.stack.join(rows), np.where(self.stack.is_whole(rows), found, -1)
        if np.array_equal(found, ids) and found.min(initial=0) >= 0:
            return rows, np.ones(len(ids), bool)
        held = (ids >= 0) & np.isin(ids, found)
        order = np.argsort(found)
        sources = order[np.searchsorted(found, ids[held], sorter=order)]
        waiting = ~held & np.isin(ids, self._waiting_ids())
        newest, whole = dict(leaves(self.newest or {})), []
        for path, array in leaves(rows):
            filled = np.zeros((len(ids), *array.shape[1:]), array.dtype)
            filled[held] = array[sources]
            if waiting.any():
                filled[waiting] = newest[path][ids[waiting] % self.n_envs]
            whole.append((path, filled))
        return nest(whole), held | waiting

    def _fetch(self, ids: NDArray[np.int64], names: Sequence[str]) -> Batch:
        replay, threads = self.replay, self.options.threads
        if threads == 1 or not any(name.endswith("obs") for name in names):
            return replay.get(ids, fields=names)
        with ThreadPoolExecutor(threads) as pool:
            shares = np.array_split(ids, threads)
            parts = list(pool.map(lambda share: replay.get(share, fields=names), shares))
        columns = [dict(leaves(part)) for part in parts]
        rows = nest((path, np.concatenate([c[path] for c in columns])) for path in columns[0])
        return Batch(rows, np.concatenate([part.ids for part in parts]))

    def _waiting_ids(self) -> NDArray[np.int64]:
        """Returns the rows to read from `newest`. Stored once, a step waits for its successor."""
        usable, guard = np.full(self.n_envs, self.options.store_once), self.options.guard
        if self.newest is None:
            usable[:] = False
        elif guard and getattr(guard, "mode", None) != "observe":
            for _, array in leaves(self.newest):
                usable &= np.isfinite(array).reshape(self.n_envs, -1).all(1)
        return (self.count - 1) * self.n_envs + np.flatnonzero(usable)

    def read_windows(
        self, ids: NDArray[np.int64], length: int
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Returns the rewards of ``length`` steps from each row on, and a mask of those that count.

        A window stops at an episode's end, a reset, the newest step, or a row that is not held.
        """
        ahead = ids[:, None] + np.arange(length) * self.n_envs
        exists = ahead < self.count * self.n_envs
        rows, held = self.read(np.where(exists, ahead, ids[:, None]).ravel(), ("reward", "follows"))
        mask = exists & held.reshape(ahead.shape)
        mask[:, 1:] &= rows["follows"].reshape(ahead.shape)[:, 1:]
        mask = np.logical_and.accumulate(mask, axis=1)
        return np.where(mask, rows["reward"].reshape(ahead.shape), np.float32(0)), mask

    def held_envs(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns which rows of each step are held, shaped (steps, envs)."""
        ids = steps[:, None] * self.n_envs + np.arange(self.n_envs)
        return self.read(ids.ravel(), ("follows",))[1].reshape(ids.shape)

    def draw_held(self, count: int) -> NDArray[np.int64]:
        """Draws steps that have a row in memory and out of quarantine."""
        try:
            return self.replay.sample(count, fields=["follows"], timeout=0).ids // self.n_envs
        except Timeout:
            return np.full(count, self.count - 1)

    def runs(self) -> Iterator[Run]:
        """Yields the arena's rows, with a step that waits for its successor taken from `newest`."""
        for run in read_runs(self.replay):
            is_last = run.ids[-1] == self.count * self.n_envs - 1
            if is_last and self.options.store_once and self.newest is not None:
                stored = dict(leaves(self._as_stored(self.newest)))
                for path, array in leaves(run.rows):
                    array[-self.n_envs :] = stored[path]
                run.valid[-self.n_envs :] = True
            yield run


def ends(rows: Mapping[str, Any]) -> NDArray[np.bool_]:
    return np.asarray(rows["terminated"] | rows["truncated"])


def continues(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> NDArray[np.bool_]:
    """Returns which of the later rows go on with the earlier rows' episodes.

    A new call to ``learn`` resets the envs with no end flag, which only the observations show.
    """
    same, befores, afters = ~ends(earlier), earlier["next_obs"], later["obs"]
    for key in befores if isinstance(befores, dict) else [...]:
        before, after = (
            obs[key].reshape(len(same), -1).view(np.uint8) for obs in (befores, afters)
        )
        same &= (before == after).all(1)
    return same
