"""One process's state for a set of weights: the waits, the errors, and saving.

Each publish and each read is one native call, which no signal handler can interrupt.
``_native/weights.h`` explains the protocol.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.base import BufferState, Loader
from shmbuf.buffers.checks import Placed, checklist, element_of, value_of
from shmbuf.buffers.weights.arrays import Selection
from shmbuf.errors import BadValue, CorruptSegment, SchemaError
from shmbuf.format import words
from shmbuf.format.ring_slots import slot_format
from shmbuf.peers.session import Session
from shmbuf.spec.fields import field_names, leaves, path_name
from shmbuf.spec.specs import WeightsSpec
from shmbuf.support.deadline import Deadline
from shmbuf.support.forking import importing
from shmbuf.support.log import logger
from shmbuf.support.mutex import Mutex

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shmbuf.format.snapshot import Parts, Record, RecordWriter

# A publisher waits for readers about as long as a slow one takes to copy the weights.
_WAIT_SECONDS_PER_BYTE = 1e-9
_SAVED_TOGETHER = 1 << 20


class WeightsState(BufferState[WeightsSpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        self.fields = list(leaves(self.spec.fields))
        offsets, size = slot_format(self.spec.fields)
        self.copies = self.segment.array(self.layout.regions["slots"]).reshape(-1, size)
        placed = [Placed(n, field, offsets[n]) for n, (_, field) in enumerate(self.fields)]
        self._checks = checklist(placed)
        self._native = _native.Weights(
            self.segment.mapping,
            self.segment.native_regions(self.layout.regions),
            copy_bytes=size,
            fields=tuple(
                (each.offset, values.field_view(self.copies[0], each.offset, each.field))
                for each in placed
            ),
            checks=self._checks,
            ticket=session.ticket,
        )
        self._publishing = Mutex()
        self._selection = functools.lru_cache(16)(functools.partial(Selection, self.spec.fields))

    def close(self, forked: bool) -> None:
        self._native.close(forked)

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
            with self._publishing:  # threads share a ticket, so the native turn cannot part them
                outcome, version, detail = self._native.publish(tuple(arrays), spare_readers)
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
            elif outcome == _native.NEEDS_CONVERSION:  # a value may overflow; this decides
                path, field = self.fields[detail]
                arrays[detail] = values.converted(path, field, arrays[detail], (), self.guarded)
            elif outcome == _native.ALL_BAD:
                raise BadValue(
                    f"{self.key!r} was not published: {self._describe(*detail)}. "
                    f"Version {self.version} stands"
                )
            else:
                raise self._damaged()

    def selection(self, fields: object) -> Selection:
        return self._selection(None if fields is None else field_names(fields))

    def read(
        self, selection: Selection, arrays: list[NDArray[Any]], newer_than: int, deadline: Deadline
    ) -> int:
        self.serve_as("readers")
        while self.version <= newer_than:
            self._wait_for_version(newer_than, deadline)
        outcome, version, detail = self._native.read_into(selection.spread(arrays))
        if outcome == _native.DONE:
            return version
        if outcome == _native.ALL_BAD:
            raise BadValue(
                f"version {version} of {self.key!r} was published before the guard came, and is "
                f"withheld: {self._describe(*detail)}. Publish good weights, or wait with "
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
        raise self._damaged()

    def _wait_for_version(self, newer_than: int, deadline: Deadline) -> None:
        seen = self.signal("readers")
        self.session.check_open()
        status = self.role_tables["writers"].status()
        # Read after the status, since a publisher's last version comes before the news of its end.
        if (version := self.version) > newer_than:
            return
        self.raise_for("writers", status)
        if deadline.expired:
            raise self.timed_out(
                deadline, f"its version is {version}, and one above {newer_than} is wanted"
            )
        self.wait("readers", seen, deadline.left)

    def _describe(self, number: int, flat_index: int, bits: int) -> str:
        path, field = self.fields[number]
        return (
            f"{path_name(path)!r} has {value_of(field, bits):g} at {element_of(field, flat_index)}"
        )

    def _damaged(self) -> CorruptSegment:
        return CorruptSegment(
            f"the version of {self.key!r} is damaged; allocate the arena anew, or restore it"
        )

    def save(self, writer: RecordWriter, timeout: float | None) -> None:
        with importing:
            from shmbuf.format.snapshot import Kind, Record

        deadline, pin = Deadline(timeout), _native.WeightsPin(self._native)
        while self.version:
            version, copy = pin.move_to_newest()
            if not version:
                raise self._damaged()
            record = Record(Kind.WEIGHTS, self.layout.index, version)
            if writer.write(record, _pieces(self.copies[copy], pin), pin.renew):
                return
            if deadline.expired:
                raise self.timed_out(
                    deadline, "new versions kept replacing the one being saved; allow more time"
                )

    def loader(self) -> Loader:
        return self

    def load(self, record: Record, reader: Parts) -> None:
        with importing:
            from shmbuf.format.snapshot import Kind, require

        require(record.kind == Kind.WEIGHTS and 0 < record.first < words.POSITION_LIMIT)
        reader.read_into(self.copies[0])
        self._native.commit_first_copy(record.first)

    def finish(self) -> None:
        if self.version and self.guarded and (found := self._checks.find(self.copies[0], 1)):
            logger().warning(
                "the restored weights %r will not be handed out: %s. Publish good ones, or "
                "restore an earlier snapshot",
                self.key,
                self._describe(*found[0]),
            )


def _pieces(copy: NDArray[Any], pin: _native.WeightsPin) -> Iterator[NDArray[Any]]:
    """Yields the copy's bytes for as long as the pin can be renewed."""
    for start in range(0, len(copy), _SAVED_TOGETHER):
        if not pin.renew():
            return
        yield copy[start : start + _SAVED_TOGETHER]
