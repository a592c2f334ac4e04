"""A lease on a ring's slot, and the slots as seen without one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.errors import SchemaError
from shmbuf.format import words
from shmbuf.spec.fields import Field, Path
from shmbuf.spec.specs import RingSpec

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Slot(_native.Lease, Mapping[str, Any]):
    """One rollout in a ring, which `Ring.write` or `Ring.read` gives you for a ``with`` block.

    It maps each field's name to an array that views shared memory. A writer fills the arrays in
    place, or assigns a whole field with ``slot[name] = value``. A writer's arrays are valid only
    inside the block. A reader's are read-only, and keep their values after the block.

    Attributes:
        version: The policy version that the writer gave. A writer may also set it inside the block,
            as when it fetches weights after waiting for the slot.
        writer: The number of the writer, from 0, in the order of their first writes.
        sequence: The rollout's place among all that were published, from 0. It is None in a slot
            that is being written.
    """

    __module__ = "shmbuf"
    __slots__ = ()

    @property
    def valid(self) -> NDArray[np.bool_] | None:
        """A bool for each env, which is False if ``on_bad="mask"`` has zeroed that env.

        At least one is True. The array is read-only, and yours to keep. In a ring without ``envs``
        this is None.
        """
        return self._valid

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __setitem__(self, name: str, value: object) -> None:
        """Copies a whole field, or group of fields, under the rules of `Replay.add`."""
        self._assign((), name, value)

    def _assign(self, group: Path, name: str, value: object) -> None:
        fields: Any = self._spec.fields
        if self.sequence is not None:
            raise SchemaError("a slot that is being read cannot be written; copy the field first")
        for key in group:
            fields = fields[key]
        if isinstance(field := fields.get(name), Field):
            given: Any = [((*group, name), field, value)]
        else:
            given = values.matched({name: field} if field else fields, {name: value}, group)
        checked = [
            (path, values.converted(path, field, part, (), self._guarded))
            for path, field, part in given
        ]
        for path, array in checked:
            self._fill(self._numbers_at(path), array)

    def _numbers_at(self, path: Path) -> Any:
        numbers = self._numbers
        for key in path:
            numbers = numbers[key]
        return numbers

    def _group(self, *path: str) -> dict[str, Any]:
        arrays = {
            name: self._view(number) if isinstance(number, int) else self._group(*path, name)
            for name, number in self._numbers_at(path).items()
        }
        return _GroupBeingWritten(arrays, self, path) if self.sequence is None else arrays


class _GroupBeingWritten(dict[str, Any]):
    """A writer's nested fields. Assigning to one copies into the slot, as at the top level."""

    def __init__(self, arrays: Mapping[str, Any], slot: Slot, path: Path) -> None:
        super().__init__(arrays)
        self._slot, self._path = slot, path

    def __setitem__(self, name: str, value: object) -> None:
        self._slot._assign(self._path, name, value)

    def update(self, *given: Any, **named: Any) -> None:
        for name, value in dict(*given, **named).items():
            self[name] = value

    def __ior__(self, given: Any) -> Self:  # type: ignore[override, misc]
        self.update(given)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class SlotStatus(NamedTuple):
    """A slot's state, read without a lease. Validate a copy with `Slots.still_holds` afterwards."""

    slot: int
    phase: int
    generation: int
    published: bool
    scanned: bool
    sequence: int
    version: int
    writer: int
    ticket: int
    serial: int


class Slots:
    def __init__(self, spec: RingSpec, core: _native.Ring[Slot], memory: NDArray[np.uint8]) -> None:
        self.spec, self.core, self.memory = spec, core, memory

    def status(self, slot: int) -> SlotStatus:
        return SlotStatus(*self.core.look(slot))

    def still_holds(self, status: SlotStatus) -> bool:
        """Whether the slot has that rollout as it was published: not reused, and not masked."""
        now = self.status(status.slot)
        return now.published and now.generation == status.generation

    def statuses(self) -> list[SlotStatus]:
        """Returns every slot's status, in the order of publication."""
        return sorted(map(self.status, range(self.spec.slots)), key=lambda status: status.sequence)

    def filled(self) -> list[SlotStatus]:
        return [status for status in self.statuses() if status.phase == words.SLOT_FILLED]
