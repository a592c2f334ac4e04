"""RLlib's ``replay_buffer_config``: its validation, and the specs that it stands for."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from shmbuf import BatchSpec, Episodes, Priority, ReplaySpec, SchemaError
from shmbuf.adapter import whole_number
from shmbuf.compat._rllib_keys import SECTION as _SECTION
from shmbuf.compat._rllib_keys import name_unknown_keys, name_unused_keys
from shmbuf.integrations._common import check_specs, quoted
from shmbuf.integrations._internals import suggestion

_log = logging.getLogger("shmbuf")
_UNSET = (None, -1)  # -1 is what RLlib leaves in a retired key
_DEFAULT_CAPACITY = 10_000

_PRIORITIZED = (
    "PrioritizedReplayBuffer",
    "PrioritizedEpisodeReplayBuffer",
    "MultiAgentPrioritizedReplayBuffer",
    "MultiAgentPrioritizedEpisodeReplayBuffer",
    "MultiAgentMixInReplayBuffer",
)
_UNIFORM = (
    "ReplayBuffer",
    "EpisodeReplayBuffer",
    "MultiAgentReplayBuffer",
    "MultiAgentEpisodeReplayBuffer",
    "ReservoirReplayBuffer",
    "FifoReplayBuffer",
)
_WITHOUT_SPEC = {
    "ReservoirReplayBuffer": "a lane always drops its oldest rows; use 'ReplayBuffer'",
    "FifoReplayBuffer": "a queue is a shmbuf.RingSpec",
    "MultiAgentMixInReplayBuffer": "mix a ring's rollouts with a replay buffer's samples yourself",
}

_REFUSED = {
    "buffer_size": f"use {_SECTION}['capacity']",
    "prioritized_replay": (
        f"choose by {_SECTION}['type'], such as 'MultiAgentPrioritizedReplayBuffer'"
    ),
}
_MOVED = {
    "burn_in": "replay_burn_in",
    **{
        key: key
        for key in (
            "prioritized_replay_alpha",
            "prioritized_replay_beta",
            "prioritized_replay_eps",
            "learning_starts",
            "replay_batch_size",
            "replay_sequence_length",
            "replay_mode",
            "worker_side_prioritization",
        )
    },
}


def _first_set(settings: Mapping[str, Any], *keys: str, default: Any = None) -> Any:
    return next((settings[key] for key in keys if settings.get(key) not in _UNSET), default)


def _one_of(what: str, value: object, known: Collection[str]) -> str:
    if isinstance(value, str) and value in known:
        return value
    raise SchemaError(
        f"{what} is {value!r:.200}, not one of {quoted(known)}.{suggestion(value, known)}"
    )


def _type_name(section: Mapping[str, Any]) -> str:
    """Returns the name of the buffer's type. A subclass counts as its nearest RLlib base class."""
    known = (*_UNIFORM, *_PRIORITIZED)
    if (kind := section.get("type")) is None:
        raise SchemaError(f"{_SECTION} needs a 'type', such as 'MultiAgentReplayBuffer'")
    if isinstance(kind, type):
        kind = next((base.__name__ for base in kind.__mro__ if base.__name__ in known), kind)
    name = kind.rpartition(".")[2] if isinstance(kind, str) else kind
    return _one_of(f"{_SECTION}['type']", name, known)


def _settings(config: Any) -> Mapping[str, Any]:
    """Returns the config as a dict, since an AlgorithmConfig raises when some keys are read."""
    return config if isinstance(config, Mapping) else dict(config.to_dict())


def _batch_steps(config: Mapping[str, Any]) -> Any:
    """The steps that RLlib samples at once, for all its learners together."""
    each = _first_set(config, "train_batch_size_per_learner", "_train_batch_size_per_learner")
    if each is None or config.get("enable_rl_module_and_learner") is False:
        return config.get("train_batch_size")
    learners = whole_number("num_learners", config.get("num_learners") or 1)
    return whole_number("train_batch_size_per_learner", each) * learners


def _section(config: Mapping[str, Any]) -> dict[str, Any]:
    """The validated section, as a new dict."""
    given = config.get(_SECTION) or {}
    if not isinstance(given, Mapping):
        raise SchemaError(f"{_SECTION} must be a dict, got {given!r:.200}")
    section = dict(given)
    for key, remedy in _REFUSED.items():
        if any(_first_set(place, key) is not None for place in (config, section)):
            raise SchemaError(f"the key {key!r} is retired; {remedy}")
    for old, new in _MOVED.items():
        value = _first_set(config, old, default=_first_set(section, old))
        if value is not None and section.get(new) != value:
            _log.warning("the key %r is retired there; use %s[%r]", old, _SECTION, new)
            section[new] = value
    if (
        _first_set(section, "replay_batch_size") is None
        and (steps := _batch_steps(config)) is not None
    ):
        section["replay_batch_size"] = steps
    name_unknown_keys(config, section, [*_MOVED, *_REFUSED])
    name = _type_name(section)
    mode = section.get("replay_mode") or "independent"
    mode = _one_of("replay_mode", getattr(mode, "value", mode), ("independent", "lockstep"))
    if name in _PRIORITIZED and mode == "lockstep":
        raise SchemaError(
            f"a {name} keeps priorities for each policy, which replay_mode='lockstep' cannot "
            "follow; use 'independent', or a type without priorities"
        )
    if name not in _PRIORITIZED and section.get("worker_side_prioritization"):
        raise SchemaError(
            f"worker_side_prioritization needs priorities, and a {name} has none; turn it off, "
            "or use a prioritized type"
        )
    return section


def validate_buffer_config(config: MutableMapping[str, Any]) -> None:
    """Checks an RLlib config's replay settings, and copies retired keys to their new place.

    The new place is ``replay_buffer_config``. Retired, misplaced and misspelt keys are logged.

    Args:
        config: The config, which is changed in place.

    Raises:
        SchemaError: The settings are invalid, and ``config`` is left unchanged. This error is a
            `ValueError`, as RLlib's is.
    """
    section = _section(_settings(config))
    if isinstance(config.get(_SECTION), MutableMapping):
        config[_SECTION].update(section)
    else:
        config[_SECTION] = section


def _episodes(fields: Mapping[str, Any]) -> Episodes:
    """Finds the reward and the end flags among the fields, by RLlib's names or by shmbuf's."""

    def column(*names: str) -> str | None:
        return next((name for name in names if name in fields), None)

    terminated = column("terminateds", "dones", "terminated")
    if terminated is None:
        raise SchemaError(
            "n-step returns, sequences and episodes need a field 'terminateds'; "
            "or pass episodes=shmbuf.Episodes(...) to name yours"
        )
    return Episodes(
        reward=column("rewards", "reward"),
        terminated=terminated,
        truncated=column("truncateds", "truncated"),
        next_of={"new_obs": "obs"} if "new_obs" in fields and "obs" in fields else None,
    )


def _priority(section: Mapping[str, Any]) -> Priority:
    options = {
        "alpha": _first_set(section, "prioritized_replay_alpha", "alpha"),
        "beta": _first_set(section, "prioritized_replay_beta", "beta"),
        "epsilon": _first_set(section, "prioritized_replay_eps"),
    }
    return Priority(**{name: value for name, value in options.items() if value is not None})


def _n_step(config: Mapping[str, Any]) -> int | None:
    """Returns the config's ``n_step``, or None if it is a range of several values.

    Given a pair, RLlib draws each row's n from that range, without its upper end.
    """
    n_step = _first_set(config, "n_step", default=1)
    if not isinstance(n_step, Sequence) or isinstance(n_step, str) or len(n_step) != 2:
        return whole_number("n_step", n_step)
    least, end = (whole_number("n_step", n) for n in n_step)
    if end - least in (0, 1):
        return least
    _log.warning(
        "n_step=%s asks for a random n for each row, which no BatchSpec can follow, so the specs "
        "have none. Give one number; to vary it, call replay.sample(size, n_step=n) yourself",
        n_step,
    )
    return None


def specs_from_config(
    config: Mapping[str, Any],
    fields: Mapping[str, Any],
    *,
    writers: int = 1,
    pooled: bool = True,
    min_capacity: int | None = None,
    max_bytes: int | str | None = None,
    envs_per_writer: int = 1,
    episodes: Episodes | None = None,
    policies: Iterable[str] | None = None,
) -> dict[str, Any]:
    """Makes the specs that an RLlib config describes.

    Settings that no spec can follow are logged, with what to do in their place.

    Args:
        config: A dict or an ``AlgorithmConfig``. It is not changed.
        fields: The fields of one row, as for `ReplaySpec`.
        writers: As for `ReplaySpec`.
        pooled: As for `ReplaySpec`. With True, the capacity means what it does in RLlib, which
            keeps the newest rows of all the writers together.
        min_capacity: As for `ReplaySpec`. It makes each buffer elastic.
        max_bytes: As for `ReplaySpec`. It makes each buffer elastic.
        envs_per_writer: As for `ReplaySpec`.
        episodes: As for `ReplaySpec`. If the config needs episodes, the default finds the fields by
            their usual names, such as ``rewards`` and ``terminateds``.
        policies: Policy ids. Each then gets a buffer of its own.

    Returns:
        Specs for `allocate`, under ``"replay"`` and, if the config has a batch size, ``"batches"``.
        With ``policies``, the keys are each id and ``"<id>_batches"``.

    Raises:
        SchemaError: The config is invalid, or asks for a type of buffer that shmbuf does not have.
    """
    config = _settings(config)
    section = _section(config)
    if (name := _type_name(section)) in _WITHOUT_SPEC:
        raise SchemaError(f"shmbuf has no {name}: {_WITHOUT_SPEC[name]}")
    keys = {"replay": "batches"}
    if policies is not None:
        keys = {p: f"{p}_batches" for p in ([policies] if isinstance(policies, str) else policies)}
        if len(keys) > 1 and "lockstep" in str(section.get("replay_mode")).lower():
            raise SchemaError(
                "policies in buffers of their own are sampled independently; for "
                "replay_mode='lockstep', nest each policy's fields in one buffer"
            )
    length = _first_set(config, "batch_length_T", default=1)
    length = _first_set(section, "replay_sequence_length", "batch_length_T", default=length)
    length = whole_number("replay_sequence_length", length)
    if (steps := _first_set(section, "replay_batch_size")) is not None:
        batch_size = max(1, whole_number("replay_batch_size", steps) // length)
    else:
        batch_size = _first_set(config, "batch_size_B", default=_first_set(section, "batch_size_B"))
    n_step, burn_in = _n_step(config), _first_set(section, "replay_burn_in", default=0)
    name_unused_keys(
        config,
        section,
        prioritized=name in _PRIORITIZED,
        sequences=length > 1,
        by_policy=policies is not None,
    )
    if batch_size is None and n_step and (n_step != 1 or length > 1 or burn_in):
        _log.warning(
            "the config has no train_batch_size, so no spec holds its n_step=%s, sequence length "
            "of %s and burn-in of %s; pass them to sample or sample_sequences",
            *(n_step, length, burn_in),
        )
    unit = section.get("storage_unit") or "timesteps"
    by_steps = getattr(unit, "value", unit) == "timesteps"
    if episodes is None and (length > 1 or burn_in or n_step != 1 or not by_steps):
        episodes = _episodes(fields)
    starts = _first_set(config, "num_steps_sampled_before_learning_starts", default=1)
    replay = ReplaySpec(
        fields,
        _first_set(section, "capacity", default=_DEFAULT_CAPACITY),
        writers=writers,
        pooled=pooled,
        min_capacity=min_capacity,
        max_bytes=max_bytes,
        envs_per_writer=envs_per_writer,
        min_size=_first_set(section, "learning_starts", default=starts) or 1,
        episodes=episodes,
        priority=_priority(section) if name in _PRIORITIZED else None,
    )
    specs: dict[str, Any] = dict.fromkeys(keys, replay)
    if batch_size is not None and n_step:
        for key, batches_key in keys.items():
            specs[batches_key] = BatchSpec(
                key,
                batch_size,
                n_step=n_step,
                gamma=config.get("gamma", 0.99),
                length=length if length > 1 or burn_in else None,
                burn_in=burn_in,
            )
    check_specs(specs)
    return specs
