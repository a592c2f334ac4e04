"""The layouts of rings, weights, exchanges and double buffers, and of the fields in their slots."""

from typing import NamedTuple, cast

from shmbuf.format.regions import (
    CACHE_LINE,
    REGION_ALIGNMENT,
    ROLE_TABLE_BYTES,
    Needs,
    Region,
    place,
)
from shmbuf.format.rows import pack, round_up, row_format
from shmbuf.format.words import (
    COPY_STATE_BYTES,
    PLACE_BYTES,
    REPLY_HEAD_BYTES,
    SLOT_STATE_BYTES,
    WEIGHTS_COPIES,
)
from shmbuf.spec.fields import Field, Fields, Path, for_each_step, leaves, picked, picked_along
from shmbuf.spec.specs import (
    BatchSpec,
    ExchangeSpec,
    ReplaySpec,
    RingSpec,
    Specs,
    WeightsSpec,
    declared_fields,
    field_bytes,
    shares_of,
)


def ring_needs(spec: RingSpec, specs: Specs) -> Needs:
    needs = _slots_needs(spec.fields, spec.slots, "slots", SLOT_STATE_BYTES)
    return needs._replace(writers=spec.writers)


def weights_needs(spec: WeightsSpec, specs: Specs) -> Needs:
    return _slots_needs(spec.fields, WEIGHTS_COPIES, "copies", COPY_STATE_BYTES)


def _slots_needs(fields: Fields, count: int, unit: str, state_bytes: int) -> Needs:
    slot_bytes = slot_format(fields)[1]
    sizes = {
        "writers": ROLE_TABLE_BYTES,
        "readers": ROLE_TABLE_BYTES,
        "states": state_bytes * count,
        "slots": slot_bytes * count,
    }
    return Needs(sizes, field_bytes(fields) * count, (count, unit), record_bytes=slot_bytes)


def slot_format(fields: Fields) -> tuple[list[int], int]:
    """Each field's offset in a ring's slot or a copy of the weights, and the size of that."""
    offsets, end = [], 0
    for _, field in leaves(fields):
        offsets.append(end)
        end = round_up(end + field.nbytes, CACHE_LINE)
    return offsets, round_up(end, REGION_ALIGNMENT)


def exchange_needs(spec: ExchangeSpec, specs: Specs) -> Needs:
    sizes = {
        "writers": 8 * spec.clients,
        "readers": ROLE_TABLE_BYTES,
        "slots": exchange_format(spec).slot_bytes * spec.clients,
    }
    payload = spec.clients * spec.envs_per_client * field_bytes(declared_fields(spec))
    # The server has a copy of all the requests, and one of a reply that it casts.
    return Needs(sizes, payload, (spec.clients, "clients"), spec.clients, private_bytes=payload)


class ExchangeFormat(NamedTuple):
    """A client's slot: its place's words, its request, the reply's head, and the reply."""

    offsets: list[int]  # of the request's fields, and then of the reply's
    reply_offset: int
    slot_bytes: int


def exchange_format(spec: ExchangeSpec) -> ExchangeFormat:
    offsets, start, end = [], 0, 0
    for head_bytes, fields in ((PLACE_BYTES, spec.request), (REPLY_HEAD_BYTES, spec.reply)):
        start = round_up(end, 2 * CACHE_LINE)  # processors fetch lines in pairs
        end = start + head_bytes
        for _, field in leaves(fields):
            offsets.append(end)
            end = round_up(end + spec.envs_per_client * field.nbytes, 8)
    return ExchangeFormat(offsets, start, round_up(end, 2 * CACHE_LINE))


class BatchFormat(NamedTuple):
    """One slot of a double buffer: packed steps, then what a sample has besides its fields."""

    rows: int
    steps_per_row: int
    mask_steps: int  # in each row of the mask, or 0 if there is none
    fields: dict[Path, Field]  # those picked, as sampled, in the first source's order
    offsets: dict[Path, int]
    step_bytes: int
    regions: dict[str, Region]
    slot_bytes: int


def batches_needs(spec: BatchSpec, specs: Specs) -> Needs:
    slot = batch_format(spec, specs)
    steps = slot.rows * slot.steps_per_row
    payload = 2 * steps * sum(field.nbytes for field in slot.fields.values())
    # One step is filled in private memory while the learner keeps both slots. Each step's ids, step
    # ids and sources are private too. A mix also keeps a few minibatches' sources to copy from, and
    # makes weights of 1.
    private = slot.slot_bytes + 16 * slot.rows + 16 * steps * bool(spec.length)
    private += 0 if isinstance(spec.replay, str) else 20 * slot.rows + 32 * spec.batch_size
    sizes = {"readers": 8, "slots": 2 * slot.slot_bytes}
    return Needs(sizes, payload, (2, "slots"), private_bytes=private)


def batch_format(spec: BatchSpec, specs: Specs) -> BatchFormat:
    first = cast(ReplaySpec, specs[next(iter(shares_of(spec)))])
    columns = row_format(first.fields, first.episodes).columns
    fields = {columns[n].path: columns[n].sampled for n in picked(first.fields, spec.fields)}
    for number in picked_along(first.fields, spec.fields, spec.along or ()):
        fields[columns[number].path] = for_each_step(columns[number].sampled, spec.n_step)
    rows = spec.batch_size * spec.updates_per_step
    steps = spec.burn_in + spec.length if spec.length else 1
    mask_steps = steps if spec.length else spec.n_step if spec.along else 0
    by_number, step_bytes = pack(dict(enumerate(fields.values())))
    offsets = {path: by_number[number] for number, path in enumerate(fields)}
    regions, slot_bytes = place(
        {
            "steps": rows * steps * step_bytes,
            "ids": 8 * rows,
            "weights": 4 * rows,
            "discounts": 4 * rows,
            "mask": rows * mask_steps,
        }
    )
    return BatchFormat(rows, steps, mask_steps, fields, offsets, step_bytes, regions, slot_bytes)
