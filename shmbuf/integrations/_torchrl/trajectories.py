"""TorchRL's ways to read whole trajectories. Its own expect each one's steps to lie together."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import Subset
from torchrl.data import ReplayBuffer, TensorStorage  # type: ignore[import-untyped]
from torchrl.data.replay_buffers import query as stock  # type: ignore[import-untyped]

from shmbuf import Batch, Replay, SchemaError
from shmbuf.adapter import leaves, read_runs
from shmbuf.integrations._torchrl.groups import as_path
from shmbuf.integrations._torchrl.order import END_FLAGS, Timeline

if TYPE_CHECKING:
    from numpy.typing import NDArray

_NUMBER = "_shmbuf_trajectory"


def query(buffer: Any, predicate: Any = None, *, trajectory_key: Any = None) -> list[Any]:
    """`ReplayBuffer.query`, which gives one env's trajectories after another's."""
    replay: Replay = buffer.storage.replay
    if replay.spec.episodes is None and replay.spec.envs_per_writer > 1:
        raise SchemaError(
            "without Episodes, the buffer does not keep its envs' steps in order. Pass "
            "episodes=Episodes(...) to the ReplaySpec"
        )
    if not len(replay):
        return []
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
    """All rows, and which of them come after another env's row, a break or a missing row."""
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


def export_dataset(buffer: Any, trajectory_key: Any, step_key: Any) -> Any:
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
