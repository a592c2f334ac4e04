"""A ring in a snapshot: the rollouts that wait to be read."""

from __future__ import annotations

from shmbuf.buffers.ring.slot import SlotStatus
from shmbuf.buffers.ring.slots import Slots
from shmbuf.errors import CorruptSegment
from shmbuf.format.snapshot import Kind, Parts, Record, RecordWriter, require


def save_ring(writer: RecordWriter, slots: Slots, index: int) -> None:
    """Saves the unread rollouts.

    A rollout that is recycled or masked meanwhile was read or dropped, and is left out.
    """

    def save_slot(status: SlotStatus) -> None:
        writer.write(
            Record(Kind.SLOT, index, status.version, status.writer),
            [slots.memory[status.slot]],
            lambda: slots.still_holds(status),
        )

    for status in slots.filled():
        if status.published:
            save_slot(status)


class RingLoader:
    def __init__(self, slots: Slots, key: str) -> None:
        self._slots, self._key = slots, key

    def load(self, record: Record, reader: Parts) -> None:
        require(record.kind == Kind.SLOT)
        slot = self._slots.core.write(None, record.first, 0.0, False, record.second, True)
        if slot is None:
            raise CorruptSegment(f"it holds more rollouts than {self._key!r} has slots")
        with slot:
            reader.read_into(slot._view_bytes())

    def finish(self) -> None:
        pass
