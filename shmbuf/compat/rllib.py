"""RLlib's ``utils.replay_buffers.utils``, for shmbuf's buffers. It does not need Ray.

A ``replay_buffer`` is a `shmbuf.Replay`, or a dict of them by policy id.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbuf import Batch, Limit, Replay, SchemaError, Timeout
from shmbuf.adapter import (
    as_array,
    current_limits,
    format_bytes,
    leaves,
    nest,
    real_number,
    whole_number,
)
from shmbuf.compat._rllib_config import specs_from_config, validate_buffer_config
from shmbuf.integrations._common import quoted, tightest
from shmbuf.integrations._internals import finish_draw
from shmbuf.testing import always_sample

__all__ = [
    "patch_buffer_with_fake_sampling_method",
    "sample_min_n_steps_from_buffer",
    "specs_from_config",
    "update_priorities_in_replay_buffer",
    "validate_buffer_config",
    "warn_replay_buffer_capacity",
]

_log = logging.getLogger("shmbuf")
_WARN_SHARE = 0.2
_RETRY_SECONDS = 0.05  # for a draw that a writer overtakes

# The size up to which a check stands, by the limits being pretended. RLlib calls at every add, with
# items of varying size, and a filling buffer must not be held against what it has itself left over.
_cleared_bytes: dict[tuple[Limit, ...], float] = {}


def _item_bytes(item: Any) -> int:
    if callable(getattr(item, "size_bytes", None)):
        return int(item.size_bytes())
    if not isinstance(item, Mapping):
        raise SchemaError(f"item must be an RLlib batch or a dict of arrays, got {item!r:.200}")
    return sum(
        int(value.nbytes if hasattr(value, "nbytes") else as_array(str(path), value).nbytes)
        for path, value in leaves(item)
    )


def warn_replay_buffer_capacity(*, item: Any, capacity: float) -> None:
    """Holds ``capacity`` such items against the least headroom under any memory limit.

    Above it, `ValueError`; above a fifth, a warning; otherwise an info line. It logs once, and
    again only for a buffer of over twice the size.
    """
    capacity, each = math.ceil(real_number("capacity", capacity, above=True)), _item_bytes(item)
    size, pretended = capacity * each, current_limits(only_pretended=True)
    if size <= _cleared_bytes.get(pretended, -1):
        return
    message = f"the replay buffer will take {format_bytes(size)} ({capacity:,} items of {each:,} B)"
    room = math.inf
    if limit := tightest(current_limits(), "memory"):
        room = limit.headroom_bytes or 0
        message += f", and {format_bytes(room)} is left under the {limit.name} limit"
        message += f" ({limit.source})"
    if size > room:
        raise SchemaError(
            f"{message}; lower capacity below {room // each:,.0f}, or raise the limit. A buffer "
            "that is allocated with store= can be larger than memory, and needs no such check"
        )
    _cleared_bytes[pretended] = min(2 * size, room)
    _log.log(logging.WARNING if size > _WARN_SHARE * room else logging.INFO, "%s", message)


def _replays(replay_buffer: Any) -> list[Replay]:
    replays = [*replay_buffer.values()] if isinstance(replay_buffer, Mapping) else [replay_buffer]
    if not replays or not all(isinstance(replay, Replay) for replay in replays):
        raise SchemaError(
            "replay_buffer must come from arena.replay(), or be a dict of such by policy id; "
            f"got {replay_buffer!r:.200}"
        )
    return replays


@functools.cache
def _warn_once(policy: str, lacking: str) -> None:
    _log.warning("policy %r has no %s, so its priorities are not updated", policy, lacking)


def _batch_of(train_batch: Any, policy: str) -> Any:
    if hasattr(train_batch, "policy_batches"):
        return train_batch.policy_batches.get(policy)
    if isinstance(train_batch, Batch) or "batch_indexes" in train_batch:
        return train_batch
    return train_batch.get(policy)


def _one_id_each(batch: Any, count: int, length: int | None) -> NDArray[Any] | None:
    """Where a batch has an index for each step of a sequence, the first stands for it."""
    if isinstance(batch, Batch):
        return batch.ids
    if batch is None or batch.get("batch_indexes") is None:
        return None
    ids = as_array("batch_indexes", batch["batch_indexes"]).reshape(-1)
    if len(ids) == count:
        return ids
    if batch.get("seq_lens") is not None:
        lengths = as_array("seq_lens", batch["seq_lens"])
        if getattr(batch, "zero_padded", False):
            lengths = np.full(len(lengths), batch.max_seq_len)
        return np.asarray(ids[(np.cumsum(lengths) - lengths)[:count]])
    length = length if length and length > 1 else len(ids) // max(count, 1)
    if not count or len(ids) != count * length:
        raise SchemaError(
            f"{count:,} TD errors do not match {len(ids):,} batch_indexes; give one for each row, "
            "or one for each sequence of replay_sequence_length rows"
        )
    return ids[::length]


def update_priorities_in_replay_buffer(
    replay_buffer: Replay | Mapping[str, Replay],
    config: Mapping[str, Any] | None,
    train_batch: Any,
    train_results: Mapping[str, Any],
) -> None:
    """Each policy's absolute ``td_error`` becomes the priority of the rows that it trained on.

    ``train_batch`` is a sampled batch, or a dict of them by policy id, or RLlib's with the ids in
    ``batch_indexes``. A buffer without priorities ignores the call.
    """
    if not any(replay.spec.priority for replay in _replays(replay_buffer)):
        return
    length = ((config or {}).get("replay_buffer_config") or {}).get("replay_sequence_length")
    for policy, results in train_results.items():
        if str(policy).startswith("__all"):  # RLlib's totals over the policies
            continue
        if not isinstance(results, Mapping):
            raise SchemaError(
                "train_results must be a dict by policy id, such as {'default_policy': "
                f"{{'td_error': errors}}}}; got the keys {quoted(train_results)}"
            )
        replay = replay_buffer.get(policy) if isinstance(replay_buffer, Mapping) else replay_buffer
        errors = results.get("td_error")
        if errors is None:
            errors = (results.get("learner_stats") or {}).get("td_error")
        if replay is None:
            _warn_once(policy, "replay buffer")
        elif not replay.spec.priority:
            continue
        elif errors is None:
            _warn_once(policy, "td_error in train_results")
        else:
            errors = np.atleast_1d(as_array("td_error", errors))
            if (ids := _one_id_each(_batch_of(train_batch, policy), len(errors), length)) is None:
                _warn_once(policy, "batch_indexes in train_batch")
            else:
                replay.update_priorities(ids, errors)


def _joined(replay: Replay, batches: Sequence[Batch]) -> Batch:
    columns = zip(*map(leaves, batches), strict=True)
    fields = nest(
        (column[0][0], np.concatenate([part for _, part in column])) for column in columns
    )
    extras: dict[str, Any] = {
        name: np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("ids", "weights", "discounts", "mask", "step_ids")
        if getattr(batches[0], name) is not None
    }
    return Batch(fields, **extras)


def _at_least(replay: Replay, steps: int, length: int | None) -> Batch | None:
    if len(replay) < replay.spec.min_size:
        return None

    def drawn(sample: Any, *arguments: int) -> Any:
        return finish_draw(lambda wait: sample(*arguments, timeout=wait), _RETRY_SECONDS)

    try:
        if length is not None:
            batches = []
            while steps > 0:
                count = math.ceil(steps / whole_number("length", length))
                batches.append(drawn(replay.sample_sequences, count, length))
                steps -= np.asarray(batches[-1].mask).sum()
            return _joined(replay, batches)
        if replay.spec.episodes:
            return _joined(replay, drawn(replay.sample_episodes, steps))
        return finish_draw(lambda wait: replay.sample(steps, timeout=wait), _RETRY_SECONDS)
    except Timeout:  # as when no episode has ended yet
        return None


def sample_min_n_steps_from_buffer(
    replay_buffer: Replay | Mapping[str, Replay],
    min_steps: int,
    count_by_agent_steps: bool = False,
    *,
    length: int | None = None,
) -> Batch | dict[str, Batch] | None:
    """Whole episodes end to end, or sequences of ``length``, until they hold ``min_steps``.

    A buffer without `Episodes` gives single rows. A dict of buffers gives a dict of batches:
    counted by agent they reach ``min_steps`` together, and otherwise each does. The result is None
    when there is nothing to draw yet.
    """
    replays, steps = _replays(replay_buffer), whole_number("min_steps", min_steps)
    if not isinstance(replay_buffer, Mapping):
        return _at_least(replays[0], steps, length)
    ready = dict(replay_buffer)
    while ready:
        share = math.ceil(steps / len(ready)) if count_by_agent_steps else steps
        drawn = {policy: _at_least(replay, share, length) for policy, replay in ready.items()}
        batches = {policy: batch for policy, batch in drawn.items() if batch is not None}
        if len(batches) == len(ready) or (batches and not count_by_agent_steps):
            return batches
        ready = {policy: ready[policy] for policy in batches}  # which make up for the empty ones
    return None


def patch_buffer_with_fake_sampling_method(buffer: Replay, fake_sample_output: Any) -> None:
    """`shmbuf.testing.always_sample` under RLlib's name."""
    always_sample(buffer, fake_sample_output)
