"""Adds TensorDicts to a `ShmStorage`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Storage, Writer  # type: ignore[import-untyped]

from shmbuf import Replay, ReplaySpec, SchemaError
from shmbuf.adapter import Deadline, as_array, as_fields, leaves, nest
from shmbuf.integrations._internals import add_under_pacing
from shmbuf.integrations._torchrl.groups import group_shapes
from shmbuf.integrations._torchrl.order import Timeline
from shmbuf.integrations._torchrl.samples import LOSS_MASK, STEPS
from shmbuf.integrations._torchrl.storage import ShmStorage

# The key under which a ShmReplayBuffer passes on the rows' priorities.
PRIORITY = "_shmbuf_priority"
# What TorchRL's buffers and losses leave in a TensorDict that passes through them.
_BOOKKEEPING = ("index", "index_generation", "priority_weight", "step_ids", "td_error", STEPS)


class ShmWriter(Writer):  # type: ignore[misc]
    """Adds to this process's lane of the `ShmStorage`, which the first add claims.

    ``extend`` takes a TensorDict shaped ``[envs_per_writer, time]``, as collectors give, or a flat
    one, whose order it works out from the rows.

    Args:
        timeout: How many seconds pacing may hold an add back. None waits without limit. A store's
            disk is always waited for.
    """

    def __init__(self, *, timeout: float | None = None) -> None:
        super().__init__()
        Deadline(timeout)
        self._timeout = timeout
        self._timeline: Timeline | None = None

    def register_storage(self, storage: Storage) -> None:
        if not isinstance(storage, ShmStorage):
            raise SchemaError(f"ShmWriter needs a ShmStorage, got {type(storage).__name__}")
        storage._check_samplers()  # a new buffer has its sampler by now
        super().register_storage(storage)

    @property
    def _write_count(self) -> int:
        return int(self._storage.replay.added)

    def add(self, data: Any) -> Any:
        return add_step(self.extend, data)

    def extend(self, data: Any) -> torch.Tensor:
        replay: Replay = self._storage.replay
        spec, data = replay.spec, as_tensordict(data, 1)
        _check_single_steps(spec, data)
        # A copy, since a batch that times out may be offered again.
        timeline = copy.copy(self._timeline) or Timeline(spec)
        flat = data.reshape(-1).exclude(*(name for name in _BOOKKEEPING if name not in spec.fields))
        arrays = {path: as_array("/".join(path), value) for path, value in leaves(flat.to_dict())}
        order = timeline.order(arrays, data.shape, data.names)
        if (np.diff(order) < 0).any():
            arrays = {path: array[order] for path, array in arrays.items()}
        per_row = {"valid": np.ones(len(order), bool), "priority": arrays.pop((PRIORITY,), None)}
        declared = dict(leaves(spec.fields))
        if LOSS_MASK in arrays and LOSS_MASK not in declared:  # false in a trajectory's padding
            per_row["valid"] = arrays[LOSS_MASK].reshape(-1)
        rows = nest(
            item for item in arrays.items() if item[0] in declared or item[0][0] != "collector"
        )
        rows = as_fields(spec.fields, rows, order.shape, replay=replay)
        breaks, ids = timeline.breaks(arrays, len(order)), np.empty(len(order), np.int64)
        for start, stop in itertools.pairwise(sorted({0, *breaks, len(order)})):
            if start in breaks:
                replay.break_episodes()
            piece = nest((path, array[start:stop]) for path, array in leaves(rows))
            options = {name: a[start:stop] for name, a in per_row.items() if a is not None}
            ids[order[start:stop]] = add_under_pacing(replay, piece, self._timeout, **options)
        if self._timeline is None:
            self._storage._group_shapes = group_shapes(spec, flat)
        self._timeline = timeline
        return torch.from_numpy(ids).reshape(data.shape)

    # The arena holds the cursors, so there is nothing here to empty or to save.
    def _empty(self, empty_write_count: bool = True) -> None:
        pass

    def dumps(self, path: str | Path) -> None:
        pass

    def loads(self, path: str | Path) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


def _check_single_steps(spec: ReplaySpec, data: TensorDictBase) -> None:
    steps = None if STEPS in spec.fields else data.get(STEPS, None)
    if steps is not None and (steps > 1).any():
        raise SchemaError(
            f"these rows hold n-step returns, which would be discounted as one step. Give the spec "
            f"the field {STEPS!r}: Field(dtype='int64'), or store single steps and pass n_step= to "
            "ShmReplayBuffer"
        )


def as_tensordict(data: Any, batch_dims: int) -> TensorDictBase:
    if isinstance(data, TensorDictBase):
        return data
    if not isinstance(data, Mapping):
        raise SchemaError(f"expected a TensorDict or a dict of tensors, got {type(data).__name__}")
    return TensorDict.from_dict(dict(data), auto_batch_size=True, batch_dims=batch_dims)


def add_step(extend: Callable[[Any], torch.Tensor], data: Any) -> Any:
    """Adds one row, or one step of several envs, as a collector does without ``extend_buffer``."""
    ids = extend(as_tensordict(data, 0).unsqueeze(-1)).squeeze(-1)
    return ids if ids.ndim else int(ids)
