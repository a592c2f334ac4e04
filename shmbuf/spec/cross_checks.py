"""Checks specs against each other, and against the ways in which they are sampled."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set

from shmbuf.errors import SchemaError
from shmbuf.spec.columns import Role, find_unclear_fields, resolve_parts
from shmbuf.spec.fields import leaves, picked_along
from shmbuf.spec.shares import check_sources_agree
from shmbuf.spec.specs import (
    MAX_BUFFERS,
    BatchSpec,
    ReplaySpec,
    Spec,
    check_pacing,
    lane_rows,
    shares_of,
)
from shmbuf.support.arguments import label
from shmbuf.support.text import listing, suggestion


def check_sampling(
    spec: ReplaySpec, *, n_step: int, sequences: bool, beta: float | None, along: Set[int]
) -> None:
    """Refuses a way of sampling that the buffer was not described for.

    ``along`` has the numbers of the fields that come for every step.
    """
    if beta is not None and spec.priority is None:
        raise SchemaError("beta needs priorities: pass priority=Priority() to the ReplaySpec")
    if (n_step > 1 or sequences) and spec.episodes is None:
        raise SchemaError(
            "n-step returns, sequences and episodes need to know where episodes end: "
            "pass episodes=Episodes(...) to the ReplaySpec"
        )
    if n_step > 1:
        roles, fields = resolve_parts(spec.fields, spec.episodes).roles, list(leaves(spec.fields))
        summed = {number for number, role in roles.items() if role == Role.REWARD} - along
        dtypes = {fields[number][1].dtype for number in summed}
        # Demonstrations have action chunks, and often no reward.
        if not (dtypes or along) or dtypes - {"float32", "float64"}:
            raise SchemaError(
                "n-step returns need Episodes(reward=...) to name a float32 or float64 field; "
                f"its dtype is {listing(dtypes)}"
            )
    if n_step > 1 or sequences:
        _check_names(spec, n_step > 1)


def _check_names(spec: ReplaySpec, n_step: bool) -> None:
    """Raises if a field's name leaves it unclear which step of a window it should come from."""
    assert spec.episodes
    unclear, questions = find_unclear_fields(spec.fields, spec.episodes, n_step=n_step), []
    if unclear.pairs:
        later, earlier = next(iter(unclear.pairs.items()))
        questions.append(
            f"{later!r} may be the next step's {earlier!r}. If it is, pass "
            f"next_of={unclear.sure_pairs | unclear.pairs!r} to Episodes. If it is not, pass "
            f"next_of={unclear.sure_pairs!r}"
        )
    if unclear.last_step:
        questions.append(
            f"an n-step row may need {listing(unclear.last_step)} from its last step. If it does, "
            f"pass last_step={unclear.last_step!r} to Episodes. If it does not, pass "
            f"last_step={unclear.sure_last_step!r}"
        )
    if unclear.rewards:
        questions.append(
            f"an n-step row may need the sum of {listing(unclear.rewards)} too. If it does, "
            "declare all the rewards in one dict of fields, and name that in Episodes(reward=...). "
            f"If the first step's will do, pass last_step={unclear.sure_last_step!r} to Episodes"
        )
    if questions:
        raise SchemaError(
            f"the fields' names do not say how to make windows: {'. Also, '.join(questions)}"
        )


def check_full(spec: ReplaySpec, steps: int) -> None:
    """Refuses sequences without padding that are longer than any env's history can be."""
    most = lane_rows(spec) // spec.envs_per_writer
    if steps > most:
        raise SchemaError(
            f"full=True needs {steps:,} steps of one env, and the buffer holds at most {most:,}; "
            "raise capacity, or lower length and burn_in"
        )


def checked_specs(specs: object) -> dict[str, Spec]:
    """Checks the specs of one arena against each other, and returns them as a dict."""
    if not isinstance(specs, Mapping) or not 0 < len(specs) <= MAX_BUFFERS:
        raise SchemaError(
            f"specs must be a dict of 1 to {MAX_BUFFERS} specs, such as "
            f"{{'replay': ReplaySpec(...)}}; got {specs!r:.200}"
        )
    replays = {key: spec for key, spec in specs.items() if isinstance(spec, ReplaySpec)}
    for key, spec in specs.items():
        label("a buffer's key", key)
        if not isinstance(spec, Spec):
            raise SchemaError(
                f"{key!r} must be a ReplaySpec, BatchSpec, RingSpec, WeightsSpec or ExchangeSpec, "
                f"got {spec!r:.200}"
            )
        if isinstance(spec, BatchSpec):
            _check_batches(key, spec, replays)
    return dict(specs)


def _check_batches(key: str, spec: BatchSpec, replays: Mapping[str, ReplaySpec]) -> None:
    shares = shares_of(spec)
    for source in shares:
        if source not in replays:
            raise SchemaError(
                f"{key!r} samples from {source!r}, but the replay buffers are "
                f"{listing(replays)}.{suggestion(source, map(str, replays))}"
            )
    prioritized = any(replays[source].priority for source in shares)
    for source, share in shares.items():
        replay, beta = replays[source], None if prioritized else spec.beta
        try:
            along = picked_along(replay.fields, spec.fields, spec.along or ())
            check_sampling(
                replay, n_step=spec.n_step, sequences=bool(spec.length), beta=beta, along=along
            )
            check_full(replay, spec.full * (spec.burn_in + (spec.length or 0)))
            check_pacing(replay, math.ceil(share * spec.batch_size * spec.updates_per_step))
        except SchemaError as error:
            if len(shares) == 1:
                raise
            raise SchemaError(f"{key!r} samples from {source!r}: {error}") from None
    forms = {source: (replays[source].fields, replays[source].episodes) for source in shares}
    check_sources_agree(key, forms, spec.fields)
