"""The sampler of a `ShmReplayBuffer`, which leaves the choice of rows to shmbuf."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data import RandomSampler  # type: ignore[import-untyped]

from shmbuf import Batch, Replay, ReplaySpec, SchemaError
from shmbuf.integrations._internals import finish_draw
from shmbuf.integrations._sampling import Sampling
from shmbuf.integrations._torchrl import samples

_STATE_FILE = "sampler.json"


class ShmSampler(RandomSampler):  # type: ignore[misc]
    """Draws transitions, n-step rows or slices from a `ShmStorage`, by the spec's priorities."""

    def __init__(self, spec: ReplaySpec, sampling: Sampling, timeout: float | None) -> None:
        options = self.options = sampling.options
        samples.check_windows(spec, options)
        self._spec, self._sampling, self._timeout = spec, sampling, timeout
        self._sums_windows = samples.needs_whole_windows(spec, options)
        self._gives_step_ids = samples.needs_step_ids(spec)
        self._unshaped_groups = samples.groups_with_time_axes(spec, options)
        self.beta = options.beta
        if self.beta is None and spec.priority and not sampling.uniform:
            self.beta = spec.priority.beta

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("alpha", "eps"):
            raise SchemaError(
                f"{name} cannot change, since all processes share the priorities. Set it with "
                "Priority(alpha=, epsilon=) in the ReplaySpec, and anneal sampler.beta instead"
            )
        super().__setattr__(name, value)

    @property
    def alpha(self) -> float:
        return self._spec.priority.alpha if self._spec.priority else 0.0

    @property
    def default_priority(self) -> float:
        self._refuse_with_priorities()
        return 1.0

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        self._refuse_with_priorities()

    def _refuse_with_priorities(self) -> None:
        if self._spec.priority:
            raise SchemaError(
                "shmbuf gives new rows the highest priority so far, which cannot be read. To "
                "change a row's priority, use update_priority(index, priority)"
            )

    def _sampleable_count(self, storage: Any, batch_size: int) -> int:
        return len(storage) if storage._can_sample(batch_size) else 0

    def _set_sample_names(self, data: Any) -> Any:
        if self.options.length and getattr(data, "batch_dims", 0) == 2:
            data.names = [None, "time"]
        return data

    def sample(self, storage: Any, batch_size: int) -> tuple[torch.Tensor, dict[str, Any]]:
        replay = storage._seeded_replay()
        batch, steps = finish_draw(lambda wait: self._draw(replay, batch_size, wait), self._timeout)
        ids, weights = batch.ids, batch.weights
        if self.options.along:
            batch = samples.with_mask_as_field(batch)
        elif (real := batch.mask) is not None:
            batch = samples.marked_slices(self._spec, batch, with_ids=self._gives_step_ids)
            # An ensemble needs the index and the info to have the sample's shape.
            ids = np.where(real, ids[:, None], -1)
            weights = None if weights is None else weights[:, None].repeat(real.shape[1], 1)
        rows, index = storage._tensordict(batch, self._unshaped_groups), torch.from_numpy(ids)
        if steps is not None:
            rows.set(samples.STEPS, torch.from_numpy(steps))
        storage._hold(index, rows)
        return index, {} if weights is None else {"priority_weight": torch.from_numpy(weights)}

    def _draw(self, replay: Replay, batch_size: int, timeout: float | None) -> tuple[Batch, Any]:
        """Returns the batch and, for n-step rows, how many steps each has."""
        options = self.options
        keywords: dict[str, Any] = {"beta": self.beta, "timeout": timeout}
        if not self._sums_windows:
            batch = self._sampling.draw(replay, batch_size, **keywords)
            return batch, samples.steps_summed(batch, options)
        windows = replay.sample_sequences(
            batch_size,
            options.n_step,
            fields=options.fields and (*options.fields, *samples.end_flags(self._spec)),
            uniform=self._sampling.uniform,
            threads=options.threads,
            **keywords,
        )
        return samples.sum_windows(self._spec, windows, options)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Sets priorities. If a row or a slice is given several, it gets the largest."""
        if self._spec.priority is None:
            super().update_priority(index, priority, storage=storage)
            return
        ids = torch.as_tensor(index).numpy(force=True)
        given = torch.as_tensor(priority).double().abs().numpy(force=True)
        if not ids.size:
            return
        if self.options.length and ids.ndim == 2 and given.size == len(ids):
            given = np.broadcast_to(given.reshape(-1, 1), ids.shape)
        if given.size == 1:
            given = np.broadcast_to(given.reshape(()), ids.shape)
        if given.size % ids.size or not given.size:
            raise SchemaError(
                f"expected a priority for each index of shape {ids.shape}, got shape {given.shape}"
            )
        ids, given = ids.ravel(), given.reshape(ids.size, -1).max(1)
        ids, given = ids[ids != -1], given[ids != -1]  # a slice's padding
        if self.options.length:
            order = np.lexsort((given, ids))  # a NaN comes last, and is then refused
            ids, given = ids[order], given[order]
            is_largest = np.diff(ids, append=-1) != 0
            ids, given = ids[is_largest], given[is_largest]
        storage.replay.update_priorities(ids, given)

    def state_dict(self) -> dict[str, Any]:
        """Returns only ``beta``, because the priorities are saved with the rows."""
        return {} if self.beta is None else {"beta": float(self.beta)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.beta is not None:
            self.beta = state_dict.get("beta", self.beta)

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        Path(path, _STATE_FILE).write_text(json.dumps(self.state_dict()))

    def loads(self, path: str | Path) -> None:
        if (saved := Path(path, _STATE_FILE)).is_file():
            self.load_state_dict(json.loads(saved.read_text()))
