"""Drop-in versions of RLlib's ``utils.replay_buffers.utils``, for shmbuf's buffers.

Ray need not be installed. A ``replay_buffer`` is a `shmbuf.Replay`, or a dict of them by policy id.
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

# The buffer size up to which no new check is needed, for each set of limits that a test pretends.
# RLlib checks at every add. By then the buffer has taken part of the free memory itself, so a new
# check could refuse a buffer that fits.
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
    """Checks that a full replay buffer would fit into the memory that the job has left.

    It logs a warning if the buffer takes over a fifth of that memory, and otherwise an info line.
    You can call it at every add, since it checks again only for a buffer that is over twice as
    large, or larger than the room that it found.

    Args:
        item: One item of the buffer, as an RLlib batch or a dict of arrays.
        capacity: How many such items the buffer will hold.

    Raises:
        SchemaError: The buffer would not fit, or an argument is invalid. This error is a
            `ValueError`, as RLlib's is.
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
    """Returns one row id for each of ``count`` TD errors, or None if the batch has no ids.

    If the batch has an id for each step of a sequence, the first step's id stands for the sequence.
    """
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
    """Sets the priorities of the rows that each policy trained on to its absolute TD errors.

    A buffer without priorities ignores the call. A policy that has no buffer, no TD errors or no
    ids is skipped, with one warning in the log.

    Args:
        replay_buffer: The buffer, or a dict of them by policy id.
        config: RLlib's config, or None. Only the ``replay_sequence_length`` in its
            ``replay_buffer_config`` is read.
        train_batch: A sampled `Batch`, a dict of them by policy id, or an RLlib batch that has the
            ids in ``batch_indexes``.
        train_results: A dict by policy id. Each value has ``td_error``, directly or in its
            ``learner_stats``.

    Raises:
        SchemaError: An argument has another form, or the TD errors do not match the ids in number.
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
    """Samples until the batch has at least ``min_steps`` steps. It does not wait for writers.

    A buffer with `Episodes` gives whole episodes, one after the other. Any other gives single rows.

    Args:
        replay_buffer: The buffer, or a dict of them by policy id.
        min_steps: The fewest steps to return.
        count_by_agent_steps: For a dict of buffers, whether their batches reach ``min_steps``
            together. Otherwise each batch reaches it alone.
        length: Samples sequences of this many steps instead. Their padding does not count.

    Returns:
        A batch, or for a dict of buffers a dict of batches, without the policies that have nothing
        to sample yet. None if no buffer has anything to sample yet.

    Raises:
        SchemaError: An argument is invalid. Also any error of `Replay.sample` except `Timeout`.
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
    """Makes a buffer's ``sample`` return a fixed batch, as `shmbuf.testing.always_sample` does.

    Args:
        buffer: The handle to change, from `Arena.replay`.
        fake_sample_output: What ``sample`` returns from now on.

    Raises:
        SchemaError: ``buffer`` is not a replay buffer.
    """
    always_sample(buffer, fake_sample_output)
