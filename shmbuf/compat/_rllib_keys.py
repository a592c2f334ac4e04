"""Names the keys of an RLlib config that are misspelt or misplaced, or that no spec can honour."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from typing import Any

from shmbuf.integrations._internals import suggestion

SECTION = "replay_buffer_config"

_log = logging.getLogger("shmbuf")
_PRIORITY_KEYS = ("alpha", "beta", *(f"prioritized_replay_{x}" for x in ("alpha", "beta", "eps")))
_PACING = "pace the writers with ReplaySpec(pacing=shmbuf.Pacing(...))"
_SEQUENCES = f"set 'replay_sequence_length' and 'replay_burn_in' in {SECTION}"
# Keys that shmbuf's specs cannot follow, outside and inside ``replay_buffer_config``. Each has the
# value at which it would change nothing, and the advice to give for any other value.
_UNUSED_OUTSIDE = {
    "training_intensity": (None, _PACING),
    "training_ratio": (None, _PACING),
    "store_buffer_in_checkpoints": (
        False,
        "call arena.save(path), or with a store arena.checkpoint()",
    ),
    "burn_in_len": (0, _SEQUENCES),
}
_UNUSED_INSIDE = {
    "underlying_buffer_config": (None, f"move its keys up into {SECTION}"),
    "num_shards": (1, "each writer has a lane, so pass writers="),
    "no_local_replay_buffer": (False, "allocate in the process that is to own the buffer"),
    "replay_ratio": (None, "mix a ring's rollouts with a replay buffer's samples yourself"),
    "replay_zero_init_states": (True, "states are fields like any other, sampled as stored"),
    "replay_sequence_override": (True, "sequences are cut when they are sampled"),
}
_OUTSIDE = (
    *(SECTION, "n_step", "gamma", "num_steps_sampled_before_learning_starts", "num_learners"),
    *("train_batch_size", "train_batch_size_per_learner", "batch_size_B", "batch_length_T"),
    *_UNUSED_OUTSIDE,
)
_INSIDE = (
    *("type", "capacity", "storage_unit", "batch_size_B", "batch_length_T", "replay_burn_in"),
    *("metrics_num_episodes_for_smoothing", "replay_buffer_shards_colocated_with_driver"),
    *_PRIORITY_KEYS,
    *_UNUSED_INSIDE,
)


def name_unknown_keys(
    config: Mapping[str, Any], section: Mapping[str, Any], retired: Collection[str]
) -> None:
    """Logs the keys that are unknown or in the wrong place.

    Outside the section, a config has hundreds of keys for other things. An unknown key there is
    logged only if it looks like a misspelling of one that matters to the buffer.
    """
    for key in section:
        if key not in (*_INSIDE, *retired):
            outside = f" It belongs outside {SECTION}." if key in _OUTSIDE else ""
            hint = outside or suggestion(key, [*_INSIDE, *retired])
            _log.warning("%s[%r] is not a key that shmbuf knows.%s", SECTION, key, hint)
    for key in config:
        if key in ("capacity", "storage_unit", "replay_burn_in"):
            _log.warning("the key %r has no effect there; use %s[%r]", key, SECTION, key)
        elif str(key).lstrip("_") not in (*_OUTSIDE, *retired, "minibatch_size") and (
            hint := suggestion(key, _OUTSIDE, 0.8)
        ):
            _log.warning("the key %r has no effect on the buffer.%s", key, hint)


def name_unused_keys(
    config: Mapping[str, Any],
    section: Mapping[str, Any],
    *,
    prioritized: bool,
    sequences: bool,
    by_policy: bool,
) -> None:
    inside = dict(_UNUSED_INSIDE)
    if not prioritized:
        inside |= dict.fromkeys(_PRIORITY_KEYS, (None, "choose a prioritized 'type'"))
    unused = [
        (key, remedy)
        for settings, table in ((config, _UNUSED_OUTSIDE), (section, inside))
        for key, (neutral, remedy) in table.items()
        if settings.get(key) not in (None, -1, neutral)
    ]
    models = (config.get(key) for key in ("model", "model_config", "_model_config"))
    if not sequences and any(_uses_lstm(model) for model in models):
        unused.append(("use_lstm", _SEQUENCES))
    if not by_policy and len(config.get("policies") or ()) > 1:
        unused.append(("policies", "pass policies= for a buffer for each"))
    for key, remedy in unused:
        _log.warning("the specs do not follow the config's %r; %s", key, remedy)


def _uses_lstm(model: Any) -> bool:
    return bool(
        model.get("use_lstm") if isinstance(model, Mapping) else getattr(model, "use_lstm", False)
    )
