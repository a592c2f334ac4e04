"""Fits any of TorchRL's buffers to a `ShmStorage`, or says why it cannot have one.

Only the buffer that is given the storage changes. TorchRL's classes stay as they are.
"""

from __future__ import annotations

import functools
import time
from typing import Any, NoReturn

from torchrl.data import (  # type: ignore[import-untyped]
    HERReplayBuffer,
    RandomSampler,
    ReplayBuffer,
)
from torchrl.data.replay_buffers.sample_units import Transition  # type: ignore[import-untyped]

from shmbuf import SchemaError
from shmbuf.adapter import Deadline
from shmbuf.integrations._internals import expect_rows
from shmbuf.integrations._torchrl import trajectories
from shmbuf.integrations._torchrl.sampler import ShmSampler

POLL_SECONDS = 0.02


def adapt(buffer: Any) -> None:
    """Replaces the parts of a new buffer that work only on TorchRL's own storages."""
    _check_options(buffer)
    buffer._init_collate_fn = buffer._init_collate_fn or _unchanged
    replacements: dict[str, Any] = {
        "can_sample": _can_sample,
        "wait_until_sampleable": _wait_until_sampleable,
        "query": trajectories.query,
        "_export_dataset": trajectories.export_dataset,
    }
    for name, method in replacements.items():
        if getattr(type(buffer), name) is getattr(ReplayBuffer, name):
            setattr(buffer, name, functools.partial(method, buffer))


def check_sampler(sampler: Any) -> None:
    if type(sampler) not in (RandomSampler, ShmSampler):
        _refuse_picking_by_place(type(sampler).__name__)


def _refuse_picking_by_place(what: str) -> NoReturn:
    raise SchemaError(
        f"{what} picks rows by their place, which other processes change under it. Use "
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
    """TorchRL's default sampler knows nothing of ``min_size`` or pacing."""
    has_rows = ReplayBuffer.can_sample(buffer, batch_size)
    return bool(has_rows and buffer.storage._can_sample(batch_size or buffer.batch_size))


def _wait_until_sampleable(
    buffer: Any,
    min_items: int | None = None,
    timeout: float | None = None,
    cancel_event: Any = None,
) -> bool:
    """TorchRL sleeps until its own writer wakes it, which one in another process never does."""
    deadline, storage = Deadline(timeout), buffer.storage
    while True:
        is_ready = ReplayBuffer.wait_until_sampleable(buffer, min_items, 0, cancel_event)
        if cancel_event is not None and cancel_event.is_set():
            return False
        count = min_items or buffer.batch_size
        if is_ready and storage._can_sample(count):
            return True
        expect_rows(storage.replay, count)  # which tells of writers that have died
        if deadline.expired:
            return False
        time.sleep(min(POLL_SECONDS, deadline.left))


def _unchanged(data: Any) -> Any:
    return data
