"""The arena behind a `ShmReplayBuffer`: steps go in, and rows are read by their ids.

A step has one row for each env. The arena has one writer, so a row's id is
``step * n_envs + env``, where steps count from the first that this arena was given.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from shmbuf import (
    Arena,
    BudgetExceeded,
    Episodes,
    Field,
    Replay,
    ReplaySpec,
    ShmbufError,
    Timeout,
    largest_fit,
)
from shmbuf.adapter import Run, leaves, nest, read_runs
from shmbuf.integrations._internals import (
    add_continuing,
    finish_draw,
    first_lane_span,
    guard_of,
    row_reader,
)
from shmbuf.integrations._sb3.frames import PADDING_FIELDS, FrameStack
from shmbuf.integrations._sb3.home import Home, Opened
from shmbuf.integrations._sb3.options import Options
from shmbuf.integrations._sb3.values import cast_copies, shaped
from shmbuf.integrations._store_internals import is_refused_for_disk, look_at_store
from shmbuf.integrations.gymnasium import fields_of

if TYPE_CHECKING:
    from numpy.typing import NDArray

_with_arenas: weakref.WeakSet[Steps] = weakref.WeakSet()
_NO_ROWS = np.empty(0, np.intp)


class Steps:
    """Holds a buffer's newest ``buffer_size`` steps. The arena is allocated at first use.

    Beside the fields in ``given``, each row has ``follows``: whether it continues the episode of
    its env's previous row. ``newest`` is a copy of the last step, with its stacks whole.
    """

    def __init__(
        self, buffer: ReplayBuffer, options: Options, home: Home, *, from_file: bool
    ) -> None:
        self.length, self.n_envs, self.options = buffer.buffer_size, buffer.n_envs, options
        self.home, self._from_file = home, from_file
        self._replaced: weakref.ref[Steps] | None = None  # which may still hold the store
        obs, flag = fields_of(buffer.observation_space), Field(dtype="bool")
        dtype = buffer.action_space.dtype
        action = Field(buffer.action_dim, "float32" if dtype in (None, "float64") else dtype)
        self.given: dict[str, Any] = {"obs": obs, "action": action, "reward": Field()}
        self.given |= {"next_obs": obs, "terminated": flag, "truncated": flag}
        self.stack: FrameStack | None = None
        if options.frame_stack > 1:
            space = buffer.observation_space
            self.stack = FrameStack(space, options.frame_stack, options.channels_order)
        self.count = self._count_at_opening = 0
        self.newest: dict[str, Any] | None = None
        self._opened: tuple[Opened, Replay] | None = None
        self._readers: dict[tuple[str, ...], Callable[..., Any]] = {}  # by their fields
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
            # Extra rows: the oldest steps' stacks need the frames before them, and those rows can
            # be read for saving only if their own earlier frames are held too.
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
        self._move_home()  # so that a checkpoint goes to the real store
        return (self._opened or self._open())[0].arena

    @property
    def replay(self) -> Replay:
        return (self._opened or self._open())[1]

    def _open(self) -> tuple[Opened, Replay]:
        _free_finished_models()
        if self._from_file:
            self.options = self.options.without_lost_paths()
        try:
            opened = self.home.open(self.spec(), self.options)
        except BudgetExceeded as error:
            raise BudgetExceeded(f"{self._refusal(error)}\n\n{error}", error.plan) from None
        # The model has seeded NumPy's global generator. A draw from it would change the run.
        seed = zlib.crc32(pickle.dumps(np.random.get_state()))
        self._opened = opened, opened.arena.replay(seed=seed)
        self._count_at_opening = first_lane_span(self._opened[1])[1] // self.n_envs
        _with_arenas.add(self)
        return self._opened

    def _refusal(self, error: BudgetExceeded) -> str:
        options, size, smaller = self.options, self.length * self.n_envs, ""
        if not options.store and (options.min_capacity or options.max_bytes):
            return "The elastic replay buffer does not fit, even at its min_capacity."
        with contextlib.suppress(ShmbufError):
            rows = largest_fit(
                lambda rows: {"replay": self.spec(rows)},
                multiple_of=self.n_envs,
                **options.for_plan(),
            )
            smaller = f"; buffer_size={rows} would" * (rows < size)
        if is_refused_for_disk(error):
            return (
                f"A replay buffer of buffer_size={size} cannot go into its store{smaller}. "
                "Give store and max_disk in replay_buffer_kwargs."
            )
        refusal = f"A replay buffer of buffer_size={size} does not fit{smaller}."
        if options.store and self.home.uses(options.store):
            return refusal
        return (
            f"{refusal} To keep its size, with the older rows on disk, give the model "
            "replay_buffer_kwargs={'store': 'a/directory/on/a/disk'}."
        )

    def resume(self) -> int:
        """Opens the store, and continues from its steps. Returns how many of them can be read."""
        assert self.home.path
        _free_finished_models()
        found = look_at_store(self.home.path)
        if self.home.resume == "latest" and not (found and (found.has_data or found.in_use)):
            # Allocate later, when the first step has shown the frames' axes.
            self.home.resume = None
            return 0
        if self.stack and found and isinstance(stored := found.specs.get("replay"), ReplaySpec):
            self.stack.take_axes(self.given, stored.fields)
        oldest, self.count = (end // self.n_envs for end in first_lane_span(self.replay))
        self.options.guard = guard_of(self.arena) or self.options.guard
        last = np.arange(self.n_envs) + (self.count - 1) * self.n_envs
        rows, missing = self.read(last, (*self.given, "follows"))
        self.newest = None if len(missing) else rows
        return max(0, self.count - oldest - (self.options.frame_stack - 1) * (oldest > 0))

    def finish_loading(self, replaced: Steps | None) -> None:
        """Completes a load. ``replaced`` belongs to the loading model's previous buffer."""
        self._end_last_step()
        if self.home.claim == "loading":
            self.home.claim = "replacing"
            if replaced:
                self._replaced = replaced._replaced or weakref.ref(replaced)

    def _end_last_step(self) -> None:
        if self.count and self.newest is None and self.options.store_once:
            self.replay.break_episodes()  # or the last step could not be read until the next one

    def _move_home(self) -> None:
        """Takes over the store, after a reset or a load. If that fails, nothing has changed."""
        self.home.warn_if_copy()
        if self.home.claim != "replacing":
            return
        _free_finished_models()
        holder = self._replaced() if self._replaced else None
        if holder and holder._opened and holder.home.uses(self.home.path):
            holder._close()
            holder.home.resume = "latest"
        old = copy.copy(self)
        with self.home.vacated() as aside:
            self._opened, self._readers, self.count = None, {}, 0
            try:
                self._open()
                for run in old.runs() if old.count else ():
                    self.append(run.rows, run.valid, after_break=run.after_break)
                self._end_last_step()
            except BaseException:
                try:
                    self.discard()
                finally:
                    vars(self).update(vars(old))
                    _with_arenas.add(self)
                raise
        if aside and holder and holder.home.uses(self.home.path):
            holder.home.path = aside  # whoever still has that buffer finds its rows
        self._replaced = None
        old._close()

    def _close(self) -> None:
        opened, self._opened, self._readers = self._opened, None, {}
        _with_arenas.discard(self)
        if opened:
            opened[0].close()

    def clear(self) -> None:
        """Drops every step, frees the memory, and lets go of the store."""
        self.count, self.newest = 0, None
        self.home.leave()
        self._close()

    def discard(self) -> None:
        """Gives up an arena that was only partly filled, and its store."""
        opened = self._opened
        self._close()
        if opened:
            opened[0].discard()

    def add(
        self,
        values: Mapping[str, Any],
        valid: NDArray[np.bool_] | None = None,
        *,
        loading: bool = False,
    ) -> None:
        """Adds one step, as the envs gave it."""
        rows = shaped(self.given, values, self.n_envs)
        if self.stack and not self._opened:
            self.stack.find_axes(rows)
        if self.home.claim != "own" and not loading:
            self._move_home()
        rows = cast_copies(self.given, rows, self.replay)
        starts = follows = np.zeros(self.n_envs, bool)
        if self.newest is not None:
            starts, follows = ends(self.newest), continues(self.newest, rows)
        rows["follows"] = follows
        is_first = self.count == self._count_at_opening  # a kill may have lost the steps before it
        if self.stack:
            self.stack.check(rows, starts & (not is_first), ~ends(rows))
        was_reset = self.newest is not None and not (starts | follows).all()
        if self.stack and is_first and follows.any():
            add_continuing(self.replay, self._as_stored(rows), follows)  # so stacks reach back
            self.count += 1
        else:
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
        self, ids: NDArray[np.int64], names: tuple[str, ...]
    ) -> tuple[dict[str, Any], NDArray[np.intp]]:
        """Returns those fields of each row, and the indices of the missing rows, which are zero."""
        if names not in self._readers:
            fields = (*names, *PADDING_FIELDS) if self.stack else names
            self._readers[names] = row_reader(self.replay, fields, threads=self.options.threads)
        rows, found = self._readers[names](ids)
        is_complete = len(found) == len(ids)
        if self.stack:
            if len(partial := self.stack.lacking_frames(rows)):
                found[partial], is_complete = -1, False
            rows = self.stack.join(rows)
        return (rows, _NO_ROWS) if is_complete else self._in_place(ids, rows, found)

    def _in_place(
        self, ids: NDArray[np.int64], rows: dict[str, Any], found: NDArray[np.int64]
    ) -> tuple[dict[str, Any], NDArray[np.intp]]:
        """Puts the rows that were ``found`` in the order of ``ids``, with any from `newest`."""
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
        return nest(whole), np.flatnonzero(~(held | waiting))

    def _waiting_ids(self) -> NDArray[np.int64]:
        """Returns the ids of the rows that must be read from `newest`, and not from the arena.

        With ``store_once``, the arena cannot give a step until the next one has its ``next_obs``.
        """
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

        Both are shaped (length, rows). A window stops at an episode's end, a reset, the newest
        step, or a row that is not held.
        """
        ahead = np.arange(0, length * self.n_envs, self.n_envs)[:, None] + ids
        mask = ahead < self.count * self.n_envs
        rows, missing = self.read(np.where(mask, ahead, ids).ravel(), ("reward", "follows"))
        mask.put(missing, False)
        mask[1:] &= rows["follows"].reshape(ahead.shape)[1:]
        for step in range(1, length):
            mask[step] &= mask[step - 1]
        return np.where(mask, rows["reward"].reshape(ahead.shape), np.float32(0)), mask

    def held_envs(self, steps: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns which rows of each step are held, shaped (steps, envs)."""
        ids = steps[:, None] * self.n_envs + np.arange(self.n_envs)
        held = np.ones(ids.shape, bool)
        held.put(self.read(ids.ravel(), ("follows",))[1], False)
        return held

    def draw_held(self, count: int) -> NDArray[np.int64]:
        """Draws steps that have at least one row that can be sampled."""
        try:
            batch = finish_draw(
                lambda wait: self.replay.sample(count, fields=["follows"], timeout=wait)
            )
        except Timeout:
            return np.full(count, self.count - 1)
        return batch.ids // self.n_envs

    def runs(self) -> Iterator[Run]:
        """Yields the arena's rows. With ``store_once``, the last step comes from `newest`."""
        for run in read_runs(self.replay):
            is_last = run.ids[-1] == self.count * self.n_envs - 1
            if is_last and self.options.store_once and self.newest is not None:
                stored = dict(leaves(self._as_stored(self.newest)))
                for path, array in leaves(run.rows):
                    array[-self.n_envs :] = stored[path]
                run.valid[-self.n_envs :] = True
            yield run


def _free_finished_models() -> None:
    if _with_arenas:
        gc.collect()  # a finished model is in a reference cycle, which keeps its arena and store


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
