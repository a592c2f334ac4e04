"""One process's state for a set of weights: the waits, the errors, and saving.

Each publish and each read is one native call, which no signal handler can interrupt.
``_native/weights.h`` explains the protocol.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.checks import Placed, checklist, element_of, value_of
from shmbuf.buffers.weights.arrays import Selection
from shmbuf.errors import BadValue, CorruptSegment, SchemaError
from shmbuf.format import words
from shmbuf.format.slots import slot_format
from shmbuf.peers.session import Session
from shmbuf.spec.fields import field_names, leaves, path_name
from shmbuf.spec.specs import WeightsSpec
from shmbuf.support.deadline import Deadline
from shmbuf.support.locks import Mutex

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A publisher waits for readers about as long as a slow one takes to copy the weights.
_WAIT_SECONDS_PER_BYTE = 1e-9


class WeightsState(BufferState[WeightsSpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        self.fields = list(leaves(self.spec.fields))
        offsets, size = slot_format(self.spec.fields)
        self.copies = self.segment.array(self.layout.regions["slots"]).reshape(-1, size)
        placed = [Placed(n, field, offsets[n]) for n, (_, field) in enumerate(self.fields)]
        self.checks = checklist(placed)
        self.native = _native.Weights(
            self.segment.mapping,
            self.segment.native_regions(self.layout.regions),
            copy_bytes=size,
            fields=tuple(
                (each.offset, values.field_view(self.copies[0], each.offset, each.field))
                for each in placed
            ),
            checks=self.checks,
            ticket=session.ticket,
        )
        self._publishing = Mutex()
        self._selection = functools.lru_cache(16)(functools.partial(Selection, self.spec.fields))

    def close(self, forked: bool) -> None:
        self.native.close(forked)

    def stats(self) -> dict[str, Any]:
        return {"capacity": 1, "held": min(1, self.version)}

    @property
    def version(self) -> int:
        return self.control[words.WRITTEN]

    def publish(self, arrays: list[NDArray[Any]], deadline: Deadline) -> int:
        self.serve_as("writers")
        patience: Deadline | None = None
        while True:
            seen = self.signal("writers")
            spare_readers = patience is None or not patience.expired
            with self._publishing:  # the native lock is per process, so it admits all its threads
                outcome, version, detail = self.native.publish(tuple(arrays), spare_readers)
            if outcome == _native.DONE:
                return version
            if outcome == _native.UNFINISHED:
                longest = _WAIT_SECONDS_PER_BYTE * self.copies.shape[1]
                patience = patience or Deadline(min(longest, deadline.left))
                self.wait("writers", seen, patience.left)
            elif outcome == _native.STARVED:
                if deadline.expired:
                    raise self.timed_out(deadline, "another peer is in the midst of publishing")
                self.wait("writers", seen, deadline.left)
            elif outcome == _native.NEEDS_CONVERSION:  # Python checks for an overflow
                path, field = self.fields[detail]
                arrays[detail] = values.converted(path, field, arrays[detail], (), self.guarded)
            elif outcome == _native.ALL_BAD:
                raise BadValue(
                    f"{self.key!r} was not published: {self.describe(*detail)}. "
                    f"Version {self.version} stands"
                )
            else:
                raise self.damaged()

    def selection(self, fields: object) -> Selection:
        return self._selection(None if fields is None else field_names(fields))

    def read(
        self, selection: Selection, arrays: list[NDArray[Any]], newer_than: int, deadline: Deadline
    ) -> int:
        self.serve_as("readers")
        while self.version <= newer_than:
            self._wait_for_version(newer_than, deadline)
        outcome, version, detail = self.native.read_into(selection.spread(arrays))
        if outcome == _native.DONE:
            return version
        if outcome == _native.ALL_BAD:
            raise BadValue(
                f"version {version} of {self.key!r} was published before the guard started, and is "
                f"withheld: {self.describe(*detail)}. Publish good weights, or wait with "
                f"newer_than={version}"
            )
        if outcome == _native.NEEDS_CONVERSION:
            name = path_name(self.fields[selection.numbers[detail]][0])
            effect = f"Version {version} was read with 0 in its place" if version else None
            raise SchemaError(
                f"field {name!r} of {self.key!r} has a value that is too large for "
                f"{arrays[detail].dtype}; read it into a wider dtype, or clip it before you "
                f"publish. {effect or 'Nothing was read'}"
            )
        raise self.damaged()

    def _wait_for_version(self, newer_than: int, deadline: Deadline) -> None:
        seen = self.signal("readers")
        self.session.check_open()
        status = self.role_tables["writers"].status()
        # Read the version after the status. A publisher may have published just before it ended.
        if (version := self.version) > newer_than:
            return
        self.raise_for("writers", status)
        if deadline.expired:
            raise self.timed_out(
                deadline, f"its version is {version}, and one above {newer_than} is wanted"
            )
        self.wait("readers", seen, deadline.left)

    def describe(self, number: int, flat_index: int, bits: int) -> str:
        path, field = self.fields[number]
        return (
            f"{path_name(path)!r} has {value_of(field, bits):g} at {element_of(field, flat_index)}"
        )

    def damaged(self) -> CorruptSegment:
        return CorruptSegment(
            f"the version of {self.key!r} is damaged; allocate the arena anew, or restore it"
        )
