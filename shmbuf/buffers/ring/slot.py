"""A lease on a ring's slot, and a slot's status as seen without one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.errors import SchemaError
from shmbuf.spec.fields import leaves

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Slot(_native.Lease, Mapping[str, Any]):
    """A lease on one slot: its fields as views of shared memory, valid inside the ``with`` block.

    ``version`` is what the writer gave or set, ``writer`` its number, and ``sequence`` the
    rollout's place among all published, from 0. `discard` ends the lease and publishes nothing.
    """

    __slots__ = ()

    @property
    def valid(self) -> NDArray[np.bool_] | None:
        """For each env, False if ``on_bad="mask"`` has zeroed it. None in a ring without ``envs``.

        At least one is True. The array is read-only, and the caller's to keep.
        """
        return self._valid

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __setitem__(self, name: str, value: object) -> None:
        """Copies a whole field, or group of fields, under the rules of `Replay.add`."""
        if self._fields and self.sequence is not None:
            raise SchemaError("a slot that is being read cannot be written; copy the field first")
        fields = self._handle.spec.fields
        given = values.matched({name: fields[name]} if name in fields else fields, {name: value})
        checked = [values.converted(path, field, part, ()) for path, field, part in given]
        for (_, view), array in zip(leaves({name: self[name]}), checked, strict=True):
            np.copyto(view, array)


class SlotStatus(NamedTuple):
    """A slot seen without a lease. A copy is whole if `Slots.still_holds` says so afterwards."""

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
