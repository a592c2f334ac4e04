"""The layout of a ring, and of the fields in a slot."""

from __future__ import annotations

from shmbuf.format.regions import CACHE_LINE, REGION_ALIGNMENT, ROLE_TABLE_BYTES, Needs
from shmbuf.format.rows import round_up
from shmbuf.format.words import SLOT_STATE_BYTES
from shmbuf.spec.fields import Fields, leaves
from shmbuf.spec.specs import RingSpec, field_bytes


def ring_needs(spec: RingSpec) -> Needs:
    slot_bytes = slot_format(spec.fields)[1]
    sizes = {
        "writers": ROLE_TABLE_BYTES,
        "readers": ROLE_TABLE_BYTES,
        "states": SLOT_STATE_BYTES * spec.slots,
        "slots": slot_bytes * spec.slots,
    }
    payload = field_bytes(spec.fields) * spec.slots
    return Needs(sizes, payload, (spec.slots, "slots"), spec.writers, record_bytes=slot_bytes)


def slot_format(fields: Fields) -> tuple[list[int], int]:
    """Each field's offset in a ring's slot or a copy of the weights, and the size of that."""
    offsets, end = [], 0
    for _, field in leaves(fields):
        offsets.append(end)
        end = round_up(end + field.nbytes, CACHE_LINE)
    return offsets, round_up(end, REGION_ALIGNMENT)
