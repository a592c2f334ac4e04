"""Weights: two copies, of which a publisher writes the one that is not the newest.

A copy's stamp is its version, or 0 while it is being written. A reader that finds the same stamp
before and after its own copy has read that version whole, since versions are never reused.

A signal handler may close or publish in the midst of a publish. It cancels the stores that the
interrupted call has yet to make, and that call then starts over.
"""

from __future__ import annotations

import operator
import threading
from collections import deque
from collections.abc import Callable
from itertools import chain, repeat, starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf.buffers.base import BufferState, Loader
from shmbuf.buffers.checks import Placed, checklist, element_of, value_of
from shmbuf.buffers.values import slot_fields
from shmbuf.errors import BadValue
from shmbuf.format import words
from shmbuf.format.ring_slots import slot_format
from shmbuf.peers.session import Session
from shmbuf.spec.fields import leaves, path_name
from shmbuf.spec.specs import WeightsSpec
from shmbuf.support.deadline import Deadline
from shmbuf.support.forking import importing
from shmbuf.support.log import logger

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from shmbuf.format.snapshot import Parts, Record, RecordWriter

# The control word with the newest version that is known to have no bad value.
_CHECKED = words.SCANNED


class _Stores:
    """Makes stores to shared memory, until a signal handler calls `cancel`."""

    def __init__(self) -> None:
        self._due: list[tuple[Any, Any, Any]] = []
        self._gate = [self._due]

    def make(self, *stores: tuple[Any, Any, Any]) -> None:
        """Sets each ``target[index] = value``. No bytecode runs, so no handler comes between."""
        self._due[:] = stores
        deque(starmap(operator.setitem, chain.from_iterable(self._gate)), maxlen=0)
        self._due.clear()

    def cancel(self) -> None:
        self._gate.clear()
        self._due.clear()

    @property
    def cancelled(self) -> bool:
        return not self._gate


class WeightsState(BufferState[WeightsSpec]):
    def __init__(self, session: Session, key: str) -> None:
        super().__init__(session, key)
        self.fields = list(leaves(self.spec.fields))
        self.copies = self.segment.array(self.layout.regions["slots"]).reshape(2, -1)
        offsets = slot_format(self.spec.fields)[0]
        self._checks = checklist(
            Placed(number, field, offsets[number]) for number, (_, field) in enumerate(self.fields)
        )
        self._views = [self.views_of(copy) for copy in self.copies]
        self._publishing = threading.RLock()
        self._stores = _Stores()
        self._forked = False
        self._staging_turn = threading.RLock()
        self._spare_staging: list[tuple[NDArray[np.uint8], list[NDArray[Any]]]] = []

    def views_of(self, memory: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [view for _, view in leaves(slot_fields(self.spec.fields, memory))]

    def close(self, forked: bool) -> None:
        self._forked = forked
        if forked:
            self._stores.cancel()
            return
        if not self.session.ticket:  # an observer writes nothing
            return
        with self._publishing:  # the turn must not pass on while another thread writes a copy
            self._stores.cancel()
            self.control.compare_exchange(words.HOLDER, self.session.ticket, 0)

    def stats(self) -> dict[str, Any]:
        return {"capacity": 1, "held": min(1, self.version)}

    def save(self, writer: RecordWriter, timeout: float | None) -> None:
        with importing:
            from shmbuf.format.snapshot import Kind, Record

        def save_version(version: int) -> bool:
            record = Record(Kind.WEIGHTS, self.layout.index, version)
            return writer.write(record, [self.copies[version % 2]], lambda: self.is_whole(version))

        deadline = Deadline(timeout)
        while (version := self.version) and not save_version(version):
            if deadline.expired:
                raise self.timed_out(
                    deadline, "versions come faster than they can be saved; save from the publisher"
                )

    def loader(self) -> Loader:
        return self

    def load(self, record: Record, reader: Parts) -> None:
        with importing:
            from shmbuf.format.snapshot import Kind, require

        require(record.kind == Kind.WEIGHTS and 0 < record.first < words.POSITION_LIMIT)
        reader.read_into(self.copies[record.first % 2])
        self.stamp(record.first)

    def finish(self) -> None:
        if self.version and (fault := self.first_bad_value(self.copies[self.version % 2])):
            logger().warning(
                "the restored weights %r will not be handed out: %s. Publish good ones, or "
                "restore an earlier snapshot",
                self.key,
                fault,
            )

    @property
    def version(self) -> int:
        return self.control[words.WRITTEN]

    def is_whole(self, version: int) -> bool:
        return self.control[words.STAMPS + version % 2] == version

    def stamp(self, version: int) -> None:
        self.control[words.STAMPS + version % 2] = version
        self.control[words.WRITTEN] = version
        self.wake("readers")

    def first_bad_value(self, memory: NDArray[np.uint8]) -> str | None:
        """Describes the first bad value in a copy. None if there is none, or no guard."""
        if self._is_guarded():
            for number, flat_index, bits in self._checks.find(memory, 1):
                path, field = self.fields[number]
                where = element_of(field, flat_index)
                return f"{path_name(path)!r} has {value_of(field, bits):g} at {where}"
        return None

    def _is_guarded(self) -> bool:
        return self.segment.findings[words.GUARD_MODE] != words.GUARD_OFF

    def publish(self, arrays: list[NDArray[Any]], deadline: Deadline) -> int:
        ticket = self.session.ticket
        while True:
            seen = self.signal("writers")
            with self._publishing:
                self._stores.cancel()
                stores = self._stores = _Stores()
                self.session.check_open()
                holder = self.control[words.HOLDER]
                if holder == ticket or not self.segment.is_alive(holder):
                    try:
                        if self.control.compare_exchange(words.HOLDER, holder, ticket) and (
                            version := self._write(arrays, stores)
                        ):
                            return version
                    finally:
                        if not self._forked:
                            self.control.compare_exchange(words.HOLDER, ticket, 0)
                            self.wake("writers")
                    continue
            if deadline.expired:
                raise self.timed_out(deadline, "another peer is in the midst of publishing")
            self.wait("writers", seen, deadline.left)

    def _write(self, arrays: list[NDArray[Any]], stores: _Stores) -> int:
        """Writes the older copy. Returns the new version, or 0 if it was cancelled."""
        control, version, published = self.control, self.version + 1, [0]
        stamp, views = words.STAMPS + version % 2, self._views[version % 2]
        stores.make((control, stamp, 0), *zip(views, repeat(...), arrays))
        checked = version if self._is_guarded() else 0
        fault = checked and self.first_bad_value(self.copies[version % 2])
        if fault and not stores.cancelled:
            control.add(words.FINDINGS, 1)
            raise BadValue(f"{self.key!r} was not published: {fault}. Version {version - 1} stands")
        stores.make(
            (control, _CHECKED, checked),
            (control, stamp, version),
            (control, words.WRITTEN, version),
            (published, 0, version),
        )
        self.wake("readers")
        return published[0]

    def copy_into(self, memory: NDArray[np.uint8], version: int) -> bool:
        """Copies a version, and returns whether it was whole.

        It scans one that no guard checked.
        """
        checked = self.control[_CHECKED] == version
        np.copyto(memory, self.copies[version % 2])
        if not self.is_whole(version):
            return False
        if not checked and (fault := self.first_bad_value(memory)):
            raise BadValue(
                f"version {version} of {self.key!r} was published before the guard came, and is "
                f"withheld: {fault}. Publish good weights, or wait with newer_than={version}"
            )
        return True

    def read(self, copy: Callable[[int], bool], newer_than: int, deadline: Deadline) -> int:
        self.serve_as("readers")
        while True:
            seen = self.signal("readers")
            self.session.check_open()
            if (version := self.version) > newer_than and self.is_whole(version) and copy(version):
                self.control.add(words.DELIVERED, 1)
                return version
            if self.version == version:
                self._wait_for_version(version, newer_than, seen, deadline)
            elif deadline.expired and deadline.timeout:
                raise self.timed_out(deadline, "versions come faster than they can be copied")

    def _wait_for_version(
        self, version: int, newer_than: int, seen: int, deadline: Deadline
    ) -> None:
        status = self.role_tables["writers"].status()
        if self.version != version:  # a publisher's last version comes before the news of its end
            return
        self.raise_for("writers", status)
        if deadline.expired:
            raise self.timed_out(
                deadline, f"its version is {version}, and one above {newer_than} is wanted"
            )
        self.wait("readers", seen, deadline.left)

    def copy_through_staging(self, arrays: list[NDArray[Any]], version: int) -> bool:
        """Copies a version to private memory, and only if it is whole, to ``arrays``.

        Threads take turns, since the plan counts one staging buffer for each process.
        """
        with self._staging_turn:
            try:
                staging, views = self._spare_staging.pop()
            except IndexError:  # the first read, or a signal handler's in the midst of another
                staging = np.empty_like(self.copies[0])
                views = self.views_of(staging)
            try:
                if whole := self.copy_into(staging, version):
                    # No bytecode runs inside this loop, so Ctrl-C cannot leave the arrays half new.
                    deque(map(np.ndarray.__setitem__, arrays, repeat(...), views), maxlen=0)
                return whole
            finally:
                self._spare_staging[:] = [(staging, views)]
