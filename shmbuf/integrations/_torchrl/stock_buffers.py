"""Makes any of TorchRL's own buffers work with a `ShmStorage`, or raises if it cannot.

Only the buffer that is given the storage changes. TorchRL's classes stay as they are.
"""

from __future__ import annotations

import functools
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch.utils.data import Subset
from torchrl.data import (  # type: ignore[import-untyped]
    HERReplayBuffer,
    RandomSampler,
    ReplayBuffer,
    TensorStorage,
)
from torchrl.data.replay_buffers import query as stock  # type: ignore[import-untyped]
from torchrl.data.replay_buffers.sample_units import Transition  # type: ignore[import-untyped]

from shmbuf import Batch, Replay, SchemaError
from shmbuf.adapter import Deadline, leaves, read_runs
from shmbuf.integrations._internals import check_room_to_copy, expect_rows
from shmbuf.integrations._torchrl.groups import as_path
from shmbuf.integrations._torchrl.order import END_FLAGS, Timeline
from shmbuf.integrations._torchrl.sampler import ShmSampler

if TYPE_CHECKING:
    from numpy.typing import NDArray

POLL_SECONDS = 0.02
READ_IN_PARTS = "Take a smaller slice, such as buffer[-1000:], or read replay.export() in chunks"
_NUMBER = "_shmbuf_trajectory"


def adapt(buffer: Any) -> None:
    """Replaces the parts of a new buffer that work only on TorchRL's own storages."""
    _check_options(buffer)
    buffer._init_collate_fn = buffer._init_collate_fn or _unchanged
    replacements: dict[str, Any] = {
        "can_sample": _can_sample,
        "wait_until_sampleable": _wait_until_sampleable,
        "query": _query,
        "_export_dataset": _export_dataset,
    }
    for name, method in replacements.items():
        if getattr(type(buffer), name) is getattr(ReplayBuffer, name):
            setattr(buffer, name, functools.partial(method, buffer))


def check_sampler(sampler: Any) -> None:
    if type(sampler) not in (RandomSampler, ShmSampler):
        _refuse_picking_by_place(type(sampler).__name__)


def _refuse_picking_by_place(what: str) -> NoReturn:
    raise SchemaError(
        f"{what} picks rows by their place, which other processes' adds can change. Use "
        "ShmReplayBuffer: it samples by the spec's priorities, and takes length= for slices and "
        "n_step= for returns"
    )


def _check_options(buffer: Any) -> None:
    """Refuses the options of a TorchRL buffer that cannot work on shared rows."""
    if isinstance(buffer, HERReplayBuffer):
        _refuse_picking_by_place("HERReplayBuffer")
    if buffer._sample_unit is not None and type(buffer._sample_unit) is not Transition:
        _refuse_picking_by_place("sample_unit=")
    if buffer._consume_after_n_samples is not None:
        raise SchemaError(
            "consume_after_n_samples cannot remove shared rows. Limit how often rows are sampled "
            "with Pacing in the ReplaySpec, or use a RingSpec to read each rollout once"
        )
    if buffer.dim_extend:
        raise SchemaError(
            "leave out dim_extend: with envs_per_writer in the ReplaySpec, extend takes a batch "
            "shaped [envs, time] as it is"
        )
    if type(buffer._init_checkpointer).__module__.startswith("torchrl."):
        raise SchemaError(
            "TorchRL's checkpointers cannot read a ShmStorage. Leave out checkpointer=, and dumps "
            "uses the storage's own"
        )


def _can_sample(buffer: Any, batch_size: int | None = None) -> bool:
    """TorchRL's ``can_sample``, with the checks of ``min_size`` and pacing that it lacks."""
    has_rows = ReplayBuffer.can_sample(buffer, batch_size)
    return bool(has_rows and buffer.storage._can_sample(batch_size or buffer.batch_size))


def _wait_until_sampleable(
    buffer: Any,
    min_items: int | None = None,
    timeout: float | None = None,
    cancel_event: Any = None,
) -> bool:
    """Polls for rows. TorchRL would sleep until a writer in this same process woke it."""
    deadline, storage = Deadline(timeout), buffer.storage
    while True:
        is_ready = ReplayBuffer.wait_until_sampleable(buffer, min_items, 0, cancel_event)
        if cancel_event is not None and cancel_event.is_set():
            return False
        count = min_items or buffer.batch_size
        if is_ready and storage._can_sample(count):
            return True
        expect_rows(storage.replay, count)  # which raises if the writers have died
        if deadline.expired:
            return False
        time.sleep(min(POLL_SECONDS, deadline.left))


def _query(buffer: Any, predicate: Any = None, *, trajectory_key: Any = None) -> list[Any]:
    """`ReplayBuffer.query`, for which each trajectory's steps must lie together."""
    replay: Replay = buffer.storage.replay
    if replay.spec.episodes is None and replay.spec.envs_per_writer > 1:
        raise SchemaError(
            "without Episodes, the buffer does not keep its envs' steps in order. Pass "
            "episodes=Episodes(...) to the ReplaySpec"
        )
    if not len(replay):
        return []
    check_room_to_copy(replay, len(replay), READ_IN_PARTS)
    batch, starts = _env_by_env(replay)
    rows = buffer.storage._tensordict(batch)
    keys = [key for key in stock._DEFAULT_TRAJECTORY_KEYS if key in rows.keys(True)]
    if (key := trajectory_key or next(iter(keys), None)) is not None:
        numbers = rows[key].reshape(rows.shape).numpy()
        starts[1:] |= numbers[1:] != numbers[:-1]
    else:
        arrays = dict(leaves(batch))
        names = [f"next/{flag}" for flag in END_FLAGS]
        starts = Timeline(replay.spec, end_flags=names).trajectory_starts(arrays, starts)
    rows.set(_NUMBER, torch.from_numpy(starts.cumsum()))
    found = stock._query_source(
        rows, transforms=buffer.transform.transforms, predicate=predicate, trajectory_key=_NUMBER
    )
    return [stock.Trajectory(trajectory.data.exclude(_NUMBER)) for trajectory in found]


def _env_by_env(replay: Replay) -> tuple[Batch, NDArray[np.bool_]]:
    """Returns all rows, and marks those that follow another env's row, a break or a missing row."""
    envs, lanes = replay.spec.envs_per_writer, defaultdict(list)
    for run in read_runs(replay):
        starts = np.zeros(len(run.ids), bool)
        starts[:envs] = run.after_break or run.lane not in lanes
        lanes[run.lane].append(np.stack([run.ids, run.valid, starts], 1))
    by_env = [np.concatenate(runs).reshape(-1, envs, 3).swapaxes(0, 1) for runs in lanes.values()]
    ids, valid, cut = np.concatenate([lane.reshape(-1, 3) for lane in by_env]).T
    batch = replay.get(ids[valid != 0])
    held = np.isin(ids, batch.ids)
    return batch, ((cut != 0) | ~np.roll(held, 1))[held]


def _export_dataset(buffer: Any, trajectory_key: Any, step_key: Any) -> Any:
    """What `ReplayBuffer.export` hands to its exporter."""
    dataset = buffer.storage.as_dataset()
    if trajectory_key is None or not len(dataset):
        return dataset
    keys = trajectory_key, step_key
    names = ["/".join(as_path(key)) for key in keys]
    batch = buffer.storage.replay.get(dataset.indices, fields=names)
    # TorchRL sorts the steps, from a copy of only those two fields.
    labels = ReplayBuffer(storage=TensorStorage(buffer.storage._tensordict(batch)))
    return Subset(dataset.dataset, batch.ids[labels._export_dataset(*keys).indices].tolist())


def _unchanged(data: Any) -> Any:
    return data
