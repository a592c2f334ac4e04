"""A TorchRL replay buffer with shmbuf's priorities, n-step returns and sequences."""

from __future__ import annotations

import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NoReturn

import torch
from tensordict import TensorDictBase
from torchrl.data import TensorDictReplayBuffer  # type: ignore[import-untyped]

from shmbuf import Replay, SchemaError, Timeout
from shmbuf.adapter import Deadline, leaves
from shmbuf.integrations._sampling import OPTION_NAMES, Sampling
from shmbuf.integrations._torchrl.groups import as_path
from shmbuf.integrations._torchrl.sampler import ShmSampler
from shmbuf.integrations._torchrl.stock_buffers import POLL_SECONDS, check_sampler
from shmbuf.integrations._torchrl.storage import ShmStorage, refuse_assignment
from shmbuf.integrations._torchrl.writer import PRIORITY, ShmWriter, add_step


class ShmReplayBuffer(TensorDictReplayBuffer):  # type: ignore[misc]
    """A TensorDictReplayBuffer on a `ShmStorage` and a `ShmWriter`.

    Args:
        replay: The buffer, from `Arena.replay`. With a store, it can be larger than memory.
        timeout: How many seconds pacing may hold a sample or an add back. None waits without limit.
            A store's disk is always waited for.
        **options: Those of `Replay.sample` or of `Replay.sample_sequences`, which are ``n_step``,
            ``gamma``, ``along``, ``beta``, ``length``, ``burn_in``, ``stride``, ``full``,
            ``fields``, ``uniform`` and ``threads``. Any others, such as ``batch_size``, are
            TorchRL's.

    Raises:
        SchemaError: An option does not suit the buffer's spec, or cannot work on shared rows.
    """

    def __init__(self, replay: Replay, *, timeout: float | None = 0, **options: Any) -> None:
        if given := options.keys() & {"storage", "sampler", "writer"}:
            raise SchemaError(
                f"ShmReplayBuffer has its own {min(given)}. Choose how it samples with n_step=, "
                "length= and the spec's Priority"
            )
        storage = ShmStorage(replay)
        ours: Any = {name: options.pop(name) for name in OPTION_NAMES if name in options}
        sampler = ShmSampler(replay.spec, Sampling("ShmReplayBuffer", replay.spec, ours), timeout)
        writer, self._draws_block = ShmWriter(timeout=timeout), timeout != 0
        super().__init__(storage=storage, writer=writer, sampler=sampler, **options)

    @classmethod
    def _ServiceClass(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise SchemaError(
            "a Ray actor on another node cannot reach this arena. Use the buffer in this process, "
            "or use shmbuf.integrations.ray for a buffer that spans nodes"
        )

    as_remote = _ServiceClass

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> Any:
        """Adds a batch of rows.

        Args:
            tensordicts: A collector's ``[envs_per_writer, time]``, or a flat batch.
            update_priority: Unless it is false, the batch's ``priority_key`` has the rows'
                priorities. Without that key they get the highest so far.

        Returns:
            The rows' ids, in the batch's shape.

        Raises:
            SchemaError: The keys are not the spec's, or the order of the rows cannot be told.
        """
        spec = self.storage.replay.spec
        if not isinstance(tensordicts, TensorDictBase):
            return super().extend(tensordicts)  # which refuses it
        if (data := self.transform.inv(tensordicts)) is None:
            return torch.zeros((0, 1), dtype=torch.long)
        key, rows = self.priority_key, data
        if (priority := data.get(key, None)) is not None:
            is_field = as_path(key) in dict(leaves(spec.fields))
            rows = data.copy() if is_field else data.exclude(key)
            if spec.priority and update_priority is not False and data.numel():
                rows.set(PRIORITY, priority.detach().reshape(*data.shape, -1).abs().amax(-1))
        index = self._extend(rows)
        data.set("index", index)
        return index

    def add(self, data: Any) -> Any:
        return add_step(self.extend, data)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        *,
        wait: bool = False,
        timeout: float | None = None,
        cancel_event: Any = None,
    ) -> Any:
        """Samples as TorchRL does. ``wait`` also waits for pacing, and for unpadded slices."""
        deadline, pause = Deadline(timeout) if wait else None, POLL_SECONDS / 32
        while not (wait and cancel_event is not None and cancel_event.is_set()):
            was_prefetched = bool(self._prefetch_queue)  # and so may have been drawn too early
            # A draw with a timeout of its own must not begin before there are rows for it.
            waiting = {"wait": wait and self._draws_block, "cancel_event": cancel_event}
            try:
                return super().sample(
                    batch_size, return_info, include_info, timeout=timeout, **waiting
                )
            except Timeout:
                if was_prefetched:
                    continue
                if deadline is None or deadline.expired:
                    raise
            time.sleep(min(pause := min(2 * pause, POLL_SECONDS), deadline.left))
        raise RuntimeError("Replay-buffer sampling was cancelled.")

    def _synchronize_futures_locked(self) -> None:
        """A prefetch that found nothing to sample is no reason for a checkpoint to fail."""
        queue: deque[Future[Any]] = self._prefetch_queue
        for future in [future for future in queue if isinstance(future.exception(), Timeout)]:
            queue.remove(future)
        super()._synchronize_futures_locked()

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """A slice gets the largest ``priority_key`` among its real steps."""
        priority = data.get(self.priority_key, None)
        if priority is not None and self.storage.replay.spec.priority is not None:
            self.update_priority(data["index"], priority)

    def set_sampler(self, sampler: Any) -> Any:
        check_sampler(sampler)
        return super().set_sampler(sampler)

    def set_storage(self, storage: Any, collate_fn: Any = None) -> NoReturn:
        raise SchemaError("a ShmReplayBuffer keeps its storage; make another ShmReplayBuffer")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        refuse_assignment()

    def update_if_present(self, **arguments: Any) -> NoReturn:
        refuse_assignment()

    submit_update_if_present = update_if_present
