"""TorchRL: a storage and a writer through which its buffers sample what any process adds.

TorchRL picks indices in one call and fetches their rows in another, which is not safe beside
writers that it does not know of. Here shmbuf draws the rows in the first call, and the index that
is handed on, which holds their ids, carries them to the second.
"""

from __future__ import annotations

import copy
import functools
import itertools
import logging
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import (  # type: ignore[import-untyped]
    RandomSampler,
    ReplayBuffer,
    Storage,
    TensorDictReplayBuffer,
    Writer,
)
from torchrl.data.replay_buffers.checkpointers import (  # type: ignore[import-untyped]
    StorageCheckpointerBase,
)

from shmbuf import (
    Batch,
    BatchSpec,
    NotFound,
    Replay,
    ReplaySpec,
    SchemaError,
    ShmbufError,
    Timeout,
    attach,
)
from shmbuf.adapter import (
    Deadline,
    add_rows,
    as_array,
    as_fields,
    atomic_write,
    leaves,
    nest,
    origin,
    read_runs,
)
from shmbuf.integrations._common import draw, draw_options, sampling, warn_caller
from shmbuf.integrations._row_stream import RunReader, add_run, records
from shmbuf.integrations._torchrl_order import END_FLAGS, Timeline
from shmbuf.integrations.torch import as_tensors

__all__ = ["ShmReplayBuffer", "ShmStorage", "ShmWriter"]

_CARRIED = "_shmbuf_rows"
_ROWS_FILE = "rows.shmbuf"
_POLL_SECONDS = 0.02
# What TorchRL's buffers and losses leave in a TensorDict that passes through them.
_BOOKKEEPING = ("index", "priority_weight", "step_ids", "steps_to_next_obs", "td_error")
_MOST_DIRTY_BYTES = 32 << 20


class _Checkpointer(StorageCheckpointerBase):  # type: ignore[misc]
    def dumps(self, storage: ShmStorage, path: str | Path) -> None:
        storage._check_can_be_saved()
        with atomic_write(target := Path(path, _ROWS_FILE)) as file:
            synced = 0
            for record in records(storage.replay.spec, read_runs(storage.replay)):
                file.write(record)
                # Page cache counts against a memory limit, and stays until it is on disk.
                if file.tell() - synced > _MOST_DIRTY_BYTES:
                    os.fdatasync(file.fileno())
                    synced = file.tell()
            if 2 * len(storage.replay) < storage.replay.added:
                _keep_if_fuller(target, file.tell())

    def loads(self, storage: ShmStorage, path: str | Path) -> None:
        if not (saved := Path(path, _ROWS_FILE)).is_file():
            raise NotFound(f"there is no {saved}; pass the path given to a ShmStorage's dumps")

        def pieces() -> Iterator[bytes]:
            with saved.open("rb") as file:
                yield from iter(lambda: file.read(1 << 20), b"")

        storage._load(pieces)


def _keep_if_fuller(rows: Path, new_bytes: int) -> None:
    """Sets the rows of the last checkpoint aside if the next has under half of them.

    The file's size stands for its rows, which are not compressed. Only the fullest file is kept.
    """
    kept = rows.with_name(f"{rows.name}.earlier")
    old_bytes, kept_bytes = (file.stat().st_size if file.is_file() else 0 for file in (rows, kept))
    if old_bytes > 2 * new_bytes and old_bytes >= kept_bytes:
        rows.replace(kept)
        logging.getLogger("shmbuf").warning(
            "the buffer has lost most of its rows since the last checkpoint, whose rows are kept "
            "as %s. To load them, rename that file to %s",
            kept,
            rows.name,
        )


class ShmStorage(Storage):  # type: ignore[misc]
    """A replay buffer's rows as TensorDicts, nested as its fields are.

    An index is a row's id, as in a sample's ``"index"``, and is never used for another row. A
    slice counts the rows now held, oldest first, and fixed lanes one after the other. Use it with
    `ShmWriter`.
    """

    _default_checkpointer = _Checkpointer

    def __init__(self, replay: Replay) -> None:
        if not isinstance(replay, Replay):
            raise SchemaError(f"expected arena.replay(), got {replay!r:.200}")
        spec = replay.spec
        whole_steps = spec.envs_per_writer * (1 if spec.pooled else spec.writers)
        super().__init__(spec.capacity - spec.capacity % whole_steps)
        self.replay = replay

    def attach(self, buffer: Any) -> None:
        """Fills in the two things that a buffer knows only for TorchRL's own storages."""
        super().attach(buffer)
        if isinstance(buffer, ReplayBuffer):
            buffer._init_collate_fn = buffer._init_collate_fn or _unchanged
            buffer.wait_until_sampleable = functools.partial(_wait_until_sampleable, buffer)

    def __len__(self) -> int:
        return len(self.replay)

    def _tensordict(self, batch: Batch) -> TensorDict:
        size = batch.ids.shape if batch.mask is None else batch.mask.shape
        return TensorDict(dict(as_tensors(batch)), list(size))

    def _index_of(self, batch: Batch) -> torch.Tensor:
        index = torch.from_numpy(batch.ids)
        setattr(index, _CARRIED, self._tensordict(batch))
        return index

    def _rand_given_ndim(self, batch_size: int) -> torch.Tensor:
        """What TorchRL's default sampler calls."""
        return self._index_of(self.replay.sample(batch_size, timeout=0))

    def get(self, index: Any) -> TensorDict:
        if isinstance(carried := getattr(index, _CARRIED, None), TensorDict):
            delattr(index, _CARRIED)
            return carried
        self._check_samplers()
        if isinstance(index, slice):
            held = [run.ids[run.valid] for run in read_runs(self.replay)]
            ids = np.concatenate([np.empty(0, np.int64), *held])[index]
            return self._tensordict(self.replay.get(ids))
        ids = np.asarray(index)
        batch = self.replay.get(ids.reshape(-1)) if (ids >= 0).all() else None
        if batch is None or len(batch.ids) < ids.size:
            gone = np.setdiff1d(ids, batch.ids) if batch else ids[ids < 0]
            raise IndexError(
                f"no row has the id {gone[0]}, or it was overwritten. An index is an id from a "
                "sample; take rows by their place with a slice, such as buffer[-10:]"
            )
        return self._tensordict(batch).reshape(ids.shape)

    def _check_samplers(self) -> None:
        for buffer in self._attached_entities:
            sampler = buffer.sampler if isinstance(buffer, ReplayBuffer) else None
            if sampler is not None and type(sampler) not in (RandomSampler, _Sampler):
                raise SchemaError(
                    f"{type(sampler).__name__} picks rows by their place, which other processes "
                    "change under it. Use ShmReplayBuffer: it samples by the spec's priorities, "
                    "and takes length= for slices and n_step= for returns"
                )

    def __iter__(self) -> Iterator[TensorDict]:
        for run in read_runs(self.replay):
            yield from self._tensordict(self.replay.get(run.ids[run.valid])).unbind(0)

    def contains(self, item: Any) -> Any:
        ids = np.asarray(item)
        found = np.isin(ids, self.replay.get(ids[ids >= 0]).ids)
        return torch.from_numpy(found) if ids.ndim else bool(found)

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        raise SchemaError(
            "a ShmStorage's rows cannot be assigned, only added: pass writer=ShmWriter() to the "
            "buffer, and use add or extend"
        )

    def _empty(self) -> None:
        raise ShmbufError("rows that other processes share cannot be emptied; allocate a new arena")

    def state_dict(self) -> dict[str, Any]:
        self._check_can_be_saved()
        stream = map(bytearray, records(self.replay.spec, read_runs(self.replay)))
        return {"rows": [torch.frombuffer(record, dtype=torch.uint8) for record in stream]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._load(lambda: (record.cpu().numpy().tobytes() for record in state_dict["rows"]))

    def _check_can_be_saved(self) -> None:
        spec = self.replay.spec
        if spec.pacing or (spec.episodes and spec.episodes.stack):
            raise SchemaError(
                "a buffer with pacing or frame stacks cannot go into a TorchRL checkpoint; use "
                "arena.save(path) and shmbuf.restore"
            )

    def _load(self, pieces: Callable[[], Iterable[bytes]]) -> None:
        self._check_can_be_saved()
        if self.replay.added:
            raise SchemaError("a checkpoint loads only into a new arena, before its writers start")
        spec, (shared, key) = self.replay.spec, origin(self.replay)
        # As a peer of its own, whose leaving frees the lanes for the writers.
        with attach(shared.name, directory=shared.directory) as arena:
            lanes = [arena.replay(key, lane=lane) for lane in range(spec.writers)]
            # The first pass only checks, so that a damaged checkpoint adds nothing.
            for take in (lambda run: None, lambda run: add_run(lanes[run.lane], run)):
                reader = RunReader(spec, take)
                for piece in pieces():
                    reader.feed(piece)
                reader.finish()


def _unchanged(data: Any) -> Any:
    return data


def _wait_until_sampleable(
    buffer: Any,
    min_items: int | None = None,
    timeout: float | None = None,
    cancel_event: Any = None,
) -> bool:
    """TorchRL sleeps until its own writer wakes it, which one in another process never does."""
    deadline, replay = Deadline(timeout), buffer.storage.replay
    while True:
        pause = min(_POLL_SECONDS, deadline.left)
        if not type(buffer).wait_until_sampleable(buffer, min_items, pause, cancel_event):
            if cancel_event is not None and cancel_event.is_set():
                return False
        elif len(replay) >= replay.spec.min_size:
            return True
        try:
            replay.sample(1, uniform=True, timeout=pause)  # which is what tells of dead writers
        except Timeout:
            if deadline.expired:
                return False
        else:
            return True


class ShmWriter(Writer):  # type: ignore[misc]
    """Adds to this process's lane of the `ShmStorage`, which the first add claims.

    ``extend`` takes a TensorDict shaped ``[envs_per_writer, time]``, as collectors give, or a flat
    one, whose order it reads off the rows. ``timeout`` is for pacing.
    """

    def __init__(self, *, timeout: float | None = None) -> None:
        super().__init__()
        Deadline(timeout)
        self._timeout = timeout
        self._timeline: Timeline | None = None

    def register_storage(self, storage: Storage) -> None:
        if not isinstance(storage, ShmStorage):
            raise SchemaError(f"ShmWriter needs a ShmStorage, got {type(storage).__name__}")
        super().register_storage(storage)

    @property
    def _write_count(self) -> int:
        return int(self._storage.replay.added)

    def add(self, data: Any) -> Any:
        return _add_step(self.extend, data)

    def extend(self, data: Any) -> torch.Tensor:
        replay: Replay = self._storage.replay
        spec, data = replay.spec, _as_tensordict(data, 1)
        # A copy, since a batch that times out may be offered again.
        timeline = copy.copy(self._timeline) or Timeline(spec)
        steps = None if "steps_to_next_obs" in spec.fields else data.get("steps_to_next_obs", None)
        if steps is not None and (steps > 1).any():
            warn_caller(
                "these rows hold n-step returns, and the spec has no field 'steps_to_next_obs', so "
                "they will be discounted as one step. Add that field, or store single steps and "
                "pass n_step= to ShmReplayBuffer"
            )
        flat = data.reshape(-1).exclude(*(name for name in _BOOKKEEPING if name not in spec.fields))
        arrays = {path: as_array("/".join(path), value) for path, value in leaves(flat.to_dict())}
        order = timeline.order(arrays, data.shape, data.names)
        if (np.diff(order) < 0).any():
            arrays = {path: array[order] for path, array in arrays.items()}
        rows, valid = nest(arrays.items()), np.ones(len(order), bool)
        if "collector" not in spec.fields:
            valid = rows.pop("collector", {}).get("mask", valid)  # false in a trajectory's padding
        rows = as_fields(spec.fields, rows, order.shape, replay=replay)
        breaks, ids = timeline.breaks(arrays, len(order)), np.empty(len(order), np.int64)
        for start, stop in itertools.pairwise(sorted({0, *breaks, len(order)})):
            if start in breaks:
                replay.break_episodes()
            piece = nest((path, array[start:stop]) for path, array in leaves(rows))
            added = add_rows(replay, piece, valid=valid[start:stop], timeout=self._timeout)
            ids[order[start:stop]] = added
        self._timeline = timeline
        return torch.from_numpy(ids).reshape(data.shape)

    def _empty(self, empty_write_count: bool = True) -> None:
        pass

    # The arena holds the cursors, so there is nothing here to save.
    def dumps(self, path: str | Path) -> None:
        pass

    def loads(self, path: str | Path) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _as_tensordict(data: Any, batch_dims: int) -> TensorDictBase:
    if isinstance(data, TensorDictBase):
        return data
    if not isinstance(data, Mapping):
        raise SchemaError(f"expected a TensorDict or a dict of tensors, got {type(data).__name__}")
    return TensorDict.from_dict(dict(data), auto_batch_size=True, batch_dims=batch_dims)


def _add_step(extend: Callable[[Any], torch.Tensor], data: Any) -> Any:
    """Adds one row, or one step of several envs, as a collector does without ``extend_buffer``."""
    ids = extend(_as_tensordict(data, 0).unsqueeze(-1)).squeeze(-1)
    return ids if ids.ndim else int(ids)


def _needs_whole_window(spec: ReplaySpec) -> bool:
    """Whether some field under ``next`` has no part in `Episodes`, so is the first step's."""
    assert spec.episodes
    episodes = spec.episodes
    known = (episodes.reward, episodes.terminated, episodes.truncated, *(episodes.next_of or ()))
    names = ("/".join(path) for path, _ in leaves(spec.fields) if path[0] == "next")
    return any(not any(_is_in(name, group) for group in known) for name in names)


def _is_in(name: str, group: str | None) -> bool:
    return f"{name}/".startswith(f"{group}/")


def _end_flags(spec: ReplaySpec) -> list[str]:
    paths = (path for path, _ in leaves(spec.fields))
    return ["/".join(path) for path in paths if path[:-1] == ("next",) and path[-1] in END_FLAGS]


def _n_step_rows(spec: ReplaySpec, windows: Batch, way: BatchSpec) -> tuple[Batch, Any]:
    """Sums each sequence up to its first end flag. All else under ``next`` is its last step's."""
    assert spec.episodes and windows.mask is not None
    episodes, real, rows = spec.episodes, windows.mask.copy(), []
    for path, array in leaves(windows):
        if path[:-1] == ("next",) and path[-1] in END_FLAGS and array.size == real.size:
            real[:, 1:] &= array.reshape(real.shape)[:, :-1].cumsum(1) == 0
    steps, factors = real.sum(1), real * way.gamma ** np.arange(real.shape[1])
    of_last = ("next", episodes.terminated, episodes.truncated, *(episodes.next_of or ()))
    of_last += tuple(episodes.last_step or ())
    for path, array in leaves(windows):
        name = "/".join(path)
        if way.fields and not any(_is_in(name, group) for group in way.fields):
            continue  # an end flag that was drawn only to end the sum
        if _is_in(name, episodes.reward):
            rows.append((path, np.einsum("bt,bt...->b...", factors, array).astype(array.dtype)))
        elif name.startswith("next_") or any(_is_in(name, group) for group in of_last):
            rows.append((path, array[np.arange(len(steps)), steps - 1]))
        else:
            rows.append((path, array[:, 0].copy()))
    return Batch(nest(rows), windows.ids, windows.weights), steps


def _warn_of_unnamed_flags(spec: ReplaySpec) -> None:
    assert spec.episodes
    named = {spec.episodes.terminated, spec.episodes.truncated}
    present = {"/".join(path) for path, _ in leaves(spec.fields)} & {f"next/{x}" for x in END_FLAGS}
    if present - named and "next/done" not in named and len(present & named) < 2:
        warn_caller(
            f"the spec's Episodes do not name {min(present - named)!r}, so a slice may run past "
            "it; pass terminated='next/done', which is set at every end of an episode"
        )


class _Sampler(RandomSampler):  # type: ignore[misc]
    _uniform = False  # for an older pickle

    def __init__(self, way: BatchSpec, uniform: bool, timeout: float | None) -> None:
        self.way, self._uniform, self._timeout = way, uniform, timeout
        self.beta = way.beta

    def can_sample(self, storage: ShmStorage, batch_size: int) -> bool:
        return len(storage) >= storage.replay.spec.min_size

    def sample(self, storage: ShmStorage, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        way, replay = self.way, storage.replay
        options = draw_options(way, self._uniform) | {"beta": self.beta, "timeout": self._timeout}
        steps = None
        if way.n_step > 1 and _needs_whole_window(replay.spec):
            del options["n_step"], options["gamma"]
            options["fields"] = way.fields and (*way.fields, *_end_flags(replay.spec))
            windows = draw(replay, batch_size, length=way.n_step, **options)
            batch, steps = _n_step_rows(replay.spec, windows, way)
        else:
            batch = draw(replay, batch_size, **options)
        if way.n_step > 1 and 0 < way.gamma < 1 and batch.discounts is not None:
            # Value estimators raise gamma to this power, which changes neither 0 nor 1.
            exponents = np.log(np.maximum(batch.discounts, 1e-45), dtype=float) / math.log(
                way.gamma
            )
            steps = np.rint(exponents).astype(np.int64)
        info = {"priority_weight": batch.weights, "mask": batch.mask, "steps_to_next_obs": steps}
        if any(field.mutable for _, field in leaves(replay.spec.fields)):
            info["step_ids"] = batch.step_ids
        tensors = {name: torch.from_numpy(a) for name, a in info.items() if a is not None}
        return storage._index_of(batch), tensors

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        if storage.replay.spec.priority is None:
            warnings.warn("priorities are ignored: the ReplaySpec has no Priority()", stacklevel=4)
            return
        ids = torch.as_tensor(index).numpy(force=True).reshape(-1)
        magnitudes = torch.as_tensor(priority).double().abs()
        if magnitudes.ndim and len(ids):
            magnitudes = magnitudes.reshape(len(ids), -1).amax(1)
        storage.replay.update_priorities(ids, magnitudes.numpy(force=True))


class ShmReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """A TensorDictReplayBuffer on a `ShmStorage` and a `ShmWriter`, sampled in shmbuf's ways.

    The options from ``n_step`` to ``threads`` are those of `Replay.sample` and
    `Replay.sample_sequences`, and ``sampler.beta`` can be set, for annealing. Where a field is
    mutable, slices have ``"step_ids"``, for `Replay.update`. ``timeout`` is how long pacing may
    hold a sample or an add back. The other options are TorchRL's.
    """

    def __init__(
        self,
        replay: Replay,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        beta: float | None = None,
        length: int | None = None,
        burn_in: int = 0,
        stride: int = 1,
        full: bool = False,
        fields: Sequence[str] | None = None,
        uniform: bool = False,
        threads: int = 1,
        timeout: float | None = 0,
        **options: Any,
    ) -> None:
        storage = ShmStorage(replay)
        way = sampling(
            replay.spec,
            1,
            n_step=n_step,
            gamma=gamma,
            beta=beta,
            length=length,
            burn_in=burn_in,
            stride=stride,
            full=full,
            fields=fields,
            uniform=uniform,
            threads=threads,
        )
        if length:
            _warn_of_unnamed_flags(replay.spec)
        writer, sampler = ShmWriter(timeout=timeout), _Sampler(way, uniform, timeout)
        super().__init__(storage=storage, writer=writer, sampler=sampler, **options)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """New rows get the highest priority so far, since only the sampling process may set one."""
        return super().extend(tensordicts, update_priority=bool(update_priority))

    def add(self, data: Any) -> Any:
        return _add_step(self.extend, data)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """A slice gets the largest ``priority_key`` among its real steps."""
        priority = data.get(self.priority_key, None)
        if priority is None or self.storage.replay.spec.priority is None:
            return
        if self.sampler.way.length:
            priority = priority.reshape(*data.shape, -1) * data["mask"].unsqueeze(-1)
        self.update_priority(data["index"].reshape(data.shape[0], -1)[:, 0], priority)
