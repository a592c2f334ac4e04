"""The five kinds of buffer, and the checks that each passes when it is described."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias

from shmbuf.errors import SchemaError
from shmbuf.spec.columns import Role, resolve_parts
from shmbuf.spec.fields import (
    Field,
    Fields,
    field_names,
    freeze_fields,
    leaves,
    path_name,
    without_replay_options,
)
from shmbuf.spec.foreign import to_mapping
from shmbuf.spec.options import MAX_THREADS, MAX_WINDOW, OPTION_TYPES, Episodes, Pacing, Priority
from shmbuf.spec.shares import checked_shares
from shmbuf.support.arguments import (
    MAX_BYTES,
    ValueObject,
    flag,
    label,
    one_of,
    real_number,
    settle,
    whole_number,
)
from shmbuf.support.sizes import MIB, Size, parse_size

MAX_PEERS = 1024
MAX_SLOTS = 4096
MAX_BUFFERS = 1024
MAX_COMPRESSED_STEP_BYTES = 512 << 20  # so that a block of the log is under 4 GiB


KINDS: dict[str, type[Spec]] = {}


class Spec(ValueObject):
    """The description of one buffer. A subclass names its kind, as files and reports spell it."""

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            KINDS[kind] = cls


@dataclass(frozen=True, eq=False, repr=False)
class ReplaySpec(Spec, kind="replay"):
    """Describes a replay buffer, which holds the newest rows that its writers have added.

    A buffer is elastic if it has no ``capacity``, or has ``min_capacity`` or ``max_bytes``. It then
    grows while the job has memory to spare, and drops its oldest rows when the job needs that
    memory. With a store, those rows are sampled from disk instead of being dropped.

    Args:
        fields: A dict with a `Field` for each value in one row. It may be nested.
        capacity: How many rows to hold, invalid ones included. It is rounded up to whole steps.
            Unless the buffer is elastic, no row is dropped before this many are held.
        writers: The most processes that add at the same time. Each writes a lane of its own.
        envs_per_writer: How many envs each writer runs. One step has a row for each of them.
        min_size: Sampling waits until the buffer holds this many valid rows.
        episodes: Says where episodes end. N-step returns, sequences and frame stacks need it.
        priority: Turns on prioritized sampling.
        pacing: Holds writers and samplers to a replay ratio.
        pooled: Whether the writers share the capacity. If not, each has an equal and private share,
            so that an idle writer's rows stay. That needs a fixed capacity, no compression and no
            store.
        min_capacity: Makes the buffer elastic, with memory for at least this many rows at all
            times.
        max_bytes: Makes the buffer elastic, and never lets it take more memory than this size.

    Raises:
        SchemaError: An argument is invalid, or does not go with another.

    Example:
        A million rows, from four actors that run eight envs each:

        >>> fields = {"obs": shmbuf.Field(17), "action": shmbuf.Field(6), "reward": shmbuf.Field()}
        >>> spec = shmbuf.ReplaySpec(fields, 1_000_000, writers=4, envs_per_writer=8)
    """

    fields: Fields
    capacity: int | None = None
    _: KW_ONLY
    writers: int = 1
    envs_per_writer: int = 1
    min_size: int = 1
    episodes: Episodes | None = None
    priority: Priority | None = None
    pacing: Pacing | None = None
    pooled: bool = True
    min_capacity: int | None = None
    max_bytes: Size | None = None

    def __post_init__(self) -> None:
        settle(
            self,
            fields=freeze_fields(self.fields),
            writers=whole_number("writers", self.writers, 1, MAX_PEERS),
            envs_per_writer=whole_number("envs_per_writer", self.envs_per_writer),
            min_size=whole_number("min_size", self.min_size),
            pooled=flag("pooled", self.pooled),
        )
        if self.capacity is not None:
            settle(self, capacity=whole_number("capacity", self.capacity))
        if self.min_capacity is not None:
            settle(self, min_capacity=whole_number("min_capacity", self.min_capacity))
        if self.max_bytes is not None:
            settle(self, max_bytes=parse_size(self.max_bytes, "max_bytes"))
        for option, kind in OPTION_TYPES.items():
            if not isinstance(value := getattr(self, option), kind | None):
                raise SchemaError(f"{option} must be shmbuf.{kind.__name__}(...), got {value!r}")
        if not self.pooled and (is_elastic(self) or is_compressed(self)):
            raise SchemaError(
                "pooled=False gives each writer a fixed share of the capacity, so it needs a "
                "capacity, and cannot go with min_capacity, max_bytes or compress=True"
            )
        self._check_capacity()
        self._check_elastic()
        self._check_mutable()
        check_pacing(self, rows_per_sample=1)

    def _check_mutable(self) -> None:
        parts = resolve_parts(self.fields, self.episodes)
        shared = {*parts.stored_once, *(parts.sources[index] for index in parts.stored_once)}
        for index, (path, field) in enumerate(leaves(self.fields)):
            if field.mutable and parts.roles.get(index) == Role.END_FLAG:
                raise SchemaError(
                    f"{path_name(path)!r} cannot be mutable, since it ends episodes, and their "
                    "ends are settled when rows are added. Keep what changes in another field"
                )
            if field.mutable and index in shared:
                raise SchemaError(
                    f"{path_name(path)!r} cannot be mutable, since with store_once two rows share "
                    "its value. Leave the pair out of next_of, or turn store_once off"
                )

    def _check_capacity(self) -> None:
        steps = _least_steps(self)
        least = steps * self.writers * self.envs_per_writer
        rows = self.capacity or least_rows(self)
        _check_size(f"{rows:,} rows", rows, self.fields)
        if self.capacity is not None and self.capacity < least:
            raise SchemaError(
                f"capacity must be at least {least:,} rows, for {steps} step(s) of "
                f"{self.envs_per_writer:,} env(s) from {self.writers} writer(s); "
                f"got {self.capacity:,}"
            )
        if self.min_size > (held := usable_rows(self)):
            raise SchemaError(
                f"min_size={self.min_size:,} is never reached, since the buffer holds {held:,} "
                "rows; lower it or raise capacity"
            )

    def _check_elastic(self) -> None:
        least, most = self.min_capacity, self.capacity
        if least is not None and not self.min_size <= least <= (most or least):
            bounds = f"from min_size={self.min_size:,}" + (
                f" to capacity={most:,}" if most else " up"
            )
            raise SchemaError(f"min_capacity must be {bounds}, got {least:,}")
        step_bytes = self.envs_per_writer * field_bytes(self.fields)
        if is_compressed(self) and step_bytes > MAX_COMPRESSED_STEP_BYTES:
            raise SchemaError(
                f"a step with compressed fields takes at most {MAX_COMPRESSED_STEP_BYTES >> 20} "
                f"MiB, and this takes {step_bytes >> 20:,}; lower envs_per_writer"
            )
        if not isinstance(self.max_bytes, int):
            return
        # Only the layout knows the exact size. Here a lower bound decides whether to refuse, and an
        # upper bound gives a size to recommend.
        once, fields = resolve_parts(self.fields, self.episodes).stored_once, leaves(self.fields)
        stored = sum(field.nbytes for index, (_, field) in enumerate(fields) if index not in once)
        rows = least_rows(self)
        # With a store, which only the layout knows of, min_size rows need not fit into memory.
        if self.max_bytes < (rows if self.min_capacity else self.envs_per_writer) * stored:
            spare_rows = 4 * self.writers * self.envs_per_writer
            mutable = sum(field.nbytes + 24 for _, field in fields if field.mutable)
            sharing = self.priority.samplers - 1 if self.priority else 0
            each = field_bytes(self.fields) + 32 + mutable + 13 * sharing
            enough = 1.1 * (rows + spare_rows) * each + (8 + sharing) * mutable + 3 * sharing * MIB
            enough += (2 + 3 * self.writers * is_compressed(self)) * MIB + 4096 * self.writers**2
            enough += 12 * self.writers * step_bytes * is_compressed(self)
            raise SchemaError(max_bytes_problem(self, math.ceil(enough)))


@dataclass(frozen=True, eq=False, repr=False)
class BatchSpec(Spec, kind="batches"):
    """Describes a double buffer, which samples a replay buffer in the background.

    A thread samples the next minibatches while the learner trains on the last ones. `Arena.batches`
    delivers them, to one process at a time.

    Args:
        replay: The key of the replay buffer to sample. To mix several, give a dict with each one's
            share of every minibatch, such as ``{"online": 0.75, "demos": 0.25}``. The shares must
            add up to 1.
        batch_size: The rows in one minibatch.
        updates_per_step: The minibatches that the learner gets at a time.
        n_step: As for `Replay.sample`.
        gamma: As for `Replay.sample`.
        along: As for `Replay.sample`.
        beta: As for `Replay.sample`. `Batches.beta` changes it during the run.
        length: Makes each row a sequence of this many steps, as in `Replay.sample_sequences`. It
            cannot go with ``n_step`` or ``along``.
        burn_in: As for `Replay.sample_sequences`.
        stride: As for `Replay.sample_sequences`.
        full: As for `Replay.sample_sequences`.
        fields: As for `Replay.sample`.
        threads: As for `Replay.sample`.

    Raises:
        SchemaError: An argument is invalid, or does not go with another.

    Example:
        >>> specs = {
        ...     "replay": shmbuf.ReplaySpec({"obs": shmbuf.Field(17)}, 100_000),
        ...     "batches": shmbuf.BatchSpec("replay", batch_size=256, updates_per_step=8),
        ... }
    """

    replay: str | Mapping[str, float]
    batch_size: int
    updates_per_step: int = 1
    _: KW_ONLY
    n_step: int = 1
    gamma: float = 0.99
    along: Sequence[str] | None = None
    beta: float | None = None
    length: int | None = None
    burn_in: int = 0
    stride: int = 1
    full: bool = False
    fields: Sequence[str] | None = None
    threads: int = 1

    def __post_init__(self) -> None:
        settle(
            self,
            replay=label("the key of a BatchSpec's replay buffer", self.replay)
            if to_mapping(self.replay) is None
            else checked_shares(self.replay),
            batch_size=whole_number("batch_size", self.batch_size),
            updates_per_step=whole_number("updates_per_step", self.updates_per_step, 1, 1 << 16),
            n_step=whole_number("n_step", self.n_step, 1, MAX_WINDOW),
            gamma=real_number("gamma", self.gamma, 0, 1),
            along=None if self.along is None else field_names(self.along, "along"),
            burn_in=whole_number("burn_in", self.burn_in, 0, MAX_WINDOW),
            stride=whole_number("stride", self.stride, 1, MAX_WINDOW),
            full=flag("full", self.full),
            fields=None if self.fields is None else field_names(self.fields),
            threads=whole_number("threads", self.threads, 1, MAX_THREADS),
        )
        whole_number("batch_size * updates_per_step", self.batch_size * self.updates_per_step)
        if self.beta is not None:
            settle(self, beta=real_number("beta", self.beta, 0, 1))
        if self.length is not None:
            settle(self, length=whole_number("length", self.length, 1, MAX_WINDOW))
            if self.n_step > 1:
                raise SchemaError("a sequence holds single steps: give n_step or length, not both")
            if self.along:
                raise SchemaError(
                    "a sequence has every field for every step: give along or length, not both"
                )
        elif self.burn_in or self.stride > 1 or self.full:
            option = "burn_in" if self.burn_in else "full" if self.full else "stride"
            raise SchemaError(f"{option} is for sequences: give length too")


@dataclass(frozen=True, eq=False, repr=False)
class RingSpec(Spec, kind="ring"):
    """Describes a ring: a queue of rollouts, which are written and read without a copy.

    Args:
        fields: A dict with a `Field` for each array in one whole rollout. It may be nested.
        slots: How many rollouts there is room for, with those being written or read.
        envs: The number of envs, which is the size of axis 0 in the fields that have such an axis.
            The guard needs it to say which env had a bad value.
        steps: The number of steps, which is the size of axis 1 in the fields that have such an
            axis. It needs ``envs``. The default is the commonest size of that axis.
        when_full: With ``"block"``, a writer waits for a free slot. With ``"drop_oldest"``, it
            overwrites the oldest unread rollout. That needs at least ``writers + 2`` slots.
        writers: The number of processes that write at the same time.
        on_bad: What the guard's quarantine does with a rollout that has a bad value. ``"drop"``
            drops all of it. ``"mask"`` delivers it with the bad envs zeroed, and marks them in
            `Slot.valid`. ``"mask"`` needs ``envs``, and turns the guard on.

    Raises:
        SchemaError: An argument is invalid, or does not go with another.

    Example:
        Rollouts of 24 steps from eight envs:

        >>> fields = {"obs": shmbuf.Field((8, 24, 17)), "reward": shmbuf.Field((8, 24))}
        >>> shmbuf.RingSpec(fields, slots=4, envs=8).steps
        24
    """

    fields: Fields
    slots: int = 4
    _: KW_ONLY
    envs: int | None = None
    steps: int | None = None
    when_full: Literal["block", "drop_oldest"] = "block"
    writers: int = 1
    on_bad: Literal["drop", "mask"] = "drop"

    def __post_init__(self) -> None:
        settle(
            self,
            fields=without_replay_options(freeze_fields(self.fields)),
            on_bad=one_of("on_bad", self.on_bad, ("drop", "mask")),
            slots=whole_number("slots", self.slots, 1, MAX_SLOTS),
            when_full=one_of("when_full", self.when_full, ("block", "drop_oldest")),
            writers=whole_number("writers", self.writers, 1, MAX_PEERS),
        )
        _check_size(f"{self.slots} slots", self.slots, self.fields)
        if self.when_full == "drop_oldest" and self.slots < self.writers + 2:
            raise SchemaError(
                f"drop_oldest needs at least {self.writers + 2} slots: one for each of "
                f"{self.writers} writer(s), one being read and one to drop; got {self.slots}"
            )
        self._settle_axes()

    def _settle_axes(self) -> None:
        shapes = [field.shape for _, field in leaves(self.fields)]
        if self.envs is None:
            if self.steps is not None:
                raise SchemaError("steps is the axis after the envs: give envs too")
            if self.on_bad == "mask":
                raise SchemaError("on_bad='mask' zeroes single envs: give envs, the size of axis 0")
            return
        envs = whole_number("envs", self.envs)
        if not any(shape[:1] == (envs,) for shape in shapes):
            raise SchemaError(f"envs={envs}, but no field's shape starts with it: {shapes[:20]}")
        lengths = Counter(s[1] for s in shapes if len(s) > 1 and s[0] == envs and s[1])
        steps = max(lengths, key=lengths.__getitem__, default=None)
        if self.steps is not None and (steps := whole_number("steps", self.steps)) not in lengths:
            raise SchemaError(f"steps={steps}, but no field's shape starts with ({envs}, {steps})")
        settle(self, envs=envs, steps=steps)


@dataclass(frozen=True, eq=False, repr=False)
class WeightsSpec(Spec, kind="weights"):
    """Describes a set of arrays, such as a policy's parameters, whose newest version is shared.

    Args:
        fields: A dict with a `Field` for each array. It may be nested. The arena keeps three copies
            of them, so that publishing and reading can overlap.

    Raises:
        SchemaError: ``fields`` is not a non-empty dict of fields.

    Example:
        >>> parameters = {"w": np.zeros((6, 17), np.float32), "b": np.zeros(6, np.float32)}
        >>> spec = shmbuf.WeightsSpec(shmbuf.fields_like(parameters))
    """

    fields: Fields

    def __post_init__(self) -> None:
        settle(self, fields=without_replay_options(freeze_fields(self.fields)))
        _check_size("two copies", 2, self.fields)


@dataclass(frozen=True, eq=False, repr=False)
class ExchangeSpec(Spec, kind="exchange"):
    """Describes an exchange, on which clients send requests and one server replies.

    It is made for central inference: actors send observations, and one process runs the policy for
    all of them.

    Args:
        request: The fields that a client sends for one env.
        reply: The fields that it gets back for one env.
        clients: The most clients at the same time. Each has a place of its own for its request.
        envs_per_client: How many envs each client runs. A request and its reply have a row for
            each.

    Raises:
        SchemaError: An argument is invalid.

    Example:
        >>> request, reply = {"obs": shmbuf.Field(17)}, {"action": shmbuf.Field(6)}
        >>> spec = shmbuf.ExchangeSpec(request, reply, clients=4, envs_per_client=8)
    """

    request: Fields
    reply: Fields
    _: KW_ONLY
    clients: int
    envs_per_client: int = 1

    def __post_init__(self) -> None:
        for part in ("request", "reply"):
            try:
                settle(self, **{part: without_replay_options(freeze_fields(getattr(self, part)))})
            except SchemaError as error:
                raise SchemaError(f"{part}: {error}") from None
        settle(
            self,
            clients=whole_number("clients", self.clients, 1, MAX_PEERS),
            envs_per_client=whole_number("envs_per_client", self.envs_per_client),
        )
        envs = self.clients * self.envs_per_client
        _check_size(f"{envs:,} envs", envs, declared_fields(self))


Specs: TypeAlias = Mapping[str, Spec]


def kind_of(spec: Spec) -> str:
    return next(kind for kind, spec_type in KINDS.items() if isinstance(spec, spec_type))


def field_arguments(kind: type) -> list[str]:
    """Names the arguments of a kind of spec that declare fields.

    The ``fields`` of a `BatchSpec` is not one, since it only selects among a replay buffer's.
    """
    if issubclass(kind, ExchangeSpec):
        return ["request", "reply"]
    declares = "fields" in getattr(kind, "__dataclass_fields__", ())
    return ["fields"] if declares and not issubclass(kind, BatchSpec) else []


def declared_fields(spec: Spec) -> Fields:
    """Returns all of a spec's fields. An exchange has the groups ``request`` and ``reply``."""
    groups = {name: getattr(spec, name) for name in field_arguments(type(spec))}
    fields: Fields = groups.get("fields", groups)
    return fields


def shares_of(spec: BatchSpec) -> Mapping[str, float]:
    """The keys of the replay buffers that it samples from, each with its share."""
    return {spec.replay: 1.0} if isinstance(spec.replay, str) else spec.replay


def field_bytes(fields: Fields) -> int:
    return sum(field.nbytes for _, field in leaves(fields))


def is_elastic(spec: Spec) -> bool:
    """Whether the user lets the buffer drop rows early, to free memory."""
    return isinstance(spec, ReplaySpec) and (
        spec.capacity is None or spec.min_capacity is not None or spec.max_bytes is not None
    )


def is_compressed(spec: Spec) -> bool:
    return isinstance(spec, ReplaySpec) and any(field.compress for _, field in leaves(spec.fields))


def _least_steps(spec: ReplaySpec) -> int:
    """The steps that a lane must hold for one of them to be sampled."""
    parts = resolve_parts(spec.fields, spec.episodes)
    return max(parts.stacks.values(), default=1) + bool(parts.stored_once)


def least_rows(spec: ReplaySpec) -> int:
    """The rows that an elastic or compressed buffer always has room for."""
    sampleable = _least_steps(spec) * spec.writers * spec.envs_per_writer
    return max(spec.min_capacity or spec.min_size, sampleable)


def max_bytes_problem(spec: ReplaySpec, enough_bytes: int) -> str:
    return (
        f"max_bytes={spec.max_bytes:,} is too little for the buffer's minimum of "
        f"{least_rows(spec):,} rows; pass max_bytes='{-(-enough_bytes // MIB)}MiB' or more, or "
        f"lower {'min_capacity' if spec.min_capacity else 'min_size'}"
    )


def lane_rows(spec: ReplaySpec) -> int:
    """The most rows that one writer's lane holds, in whole steps. It is huge with no capacity."""
    step = spec.envs_per_writer * (1 if spec.pooled else spec.writers)
    return -(-(spec.capacity or MAX_BYTES) // step) * spec.envs_per_writer


def usable_rows(spec: ReplaySpec) -> int:
    """The capacity, rounded up to whole steps."""
    return lane_rows(spec) * (1 if spec.pooled else spec.writers)


def leading_axes(spec: RingSpec, field: Field) -> int:
    """2 if the field starts with the ring's envs and steps, 1 with the envs alone, or else 0."""
    if field.shape[:1] != (spec.envs,):
        return 0
    return 2 if field.shape[1:2] == (spec.steps,) else 1


def _check_size(what: str, count: int, fields: Fields) -> None:
    if count * field_bytes(fields) > MAX_BYTES:
        raise SchemaError(
            f"{what} of {field_bytes(fields):,} bytes each are more than any machine can map"
        )


def check_pacing(spec: ReplaySpec, rows_per_sample: int) -> None:
    """Refuses a tolerance under which a step and a sample could each wait for the other."""
    if spec.pacing is None:
        return
    step = spec.envs_per_writer * spec.pacing.samples_per_insert
    least = max(step, (step + rows_per_sample) / 2)
    if spec.pacing.tolerance < least:
        raise SchemaError(
            f"this pacing would deadlock: one step earns {step:g} samples and one sample takes "
            f"{rows_per_sample:,}, which needs tolerance={math.ceil(least)} or more, "
            f"not {spec.pacing.tolerance:g}"
        )
