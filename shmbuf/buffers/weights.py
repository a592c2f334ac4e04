"""Weights: two copies, of which a publisher writes the one that is not the newest.

A copy's stamp is its version, or 0 while it is being written. A reader that finds the same stamp
before and after its own copy has read that version whole, since versions are never reused.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Mapping
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from shmbuf import _native
from shmbuf.buffers import values
from shmbuf.buffers.checks import Placed, checklist, element_of, value_of
from shmbuf.buffers.end import End, Handle
from shmbuf.buffers.ring import slot_fields
from shmbuf.errors import BadValue
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.member import Member
from shmbuf.spec.arguments import MAX_BYTES, whole_number
from shmbuf.spec.fields import leaves, path_name
from shmbuf.spec.layout import slot_format
from shmbuf.spec.specs import WeightsSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray


class WeightsEnd(End[WeightsSpec]):
    def __init__(self, member: Member, key: str) -> None:
        super().__init__(member, key)
        self.fields = list(leaves(self.spec.fields))
        self.copies = self.segment.array(self.layout.regions["slots"]).reshape(2, -1)
        offsets = slot_format(self.spec.fields)[0]
        self._checks = checklist(
            Placed(number, field, offsets[number]) for number, (_, field) in enumerate(self.fields)
        )
        self._views = [self.views_of(copy) for copy in self.copies]
        self._publishing = threading.RLock()
        self._spare_staging: list[tuple[NDArray[np.uint8], list[NDArray[Any]]]] = []

    def views_of(self, memory: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [view for _, view in leaves(slot_fields(self.spec.fields, memory))]

    def close(self, forked: bool) -> None:
        if not forked:
            with self._publishing:  # the turn must not pass on while a copy is being written
                pass

    @property
    def version(self) -> int:
        return self.control[_native.WRITTEN]

    def is_whole(self, version: int) -> bool:
        return self.control[_native.STAMPS + version % 2] == version

    def stamp(self, version: int) -> None:
        self.control[_native.STAMPS + version % 2] = version
        self.control[_native.WRITTEN] = version
        self.wake("readers")

    def publish(self, arrays: list[NDArray[Any]], deadline: Deadline) -> int:
        ticket = self.member.ticket
        while True:
            seen = self.signal("writers")
            with self._publishing:
                self.member.check_open()
                holder = self.control[_native.HOLDER]
                if holder == ticket or not self.segment.is_alive(holder):
                    try:
                        if self.control.replace(_native.HOLDER, holder, ticket):
                            return self._write(arrays)
                    finally:
                        self.control.replace(_native.HOLDER, ticket, 0)
                        self.wake("writers")
            if deadline.expired:
                raise self.timed_out(deadline, "another peer is in the midst of publishing")
            self.wait("writers", seen, deadline.left)

    def _write(self, arrays: list[NDArray[Any]]) -> int:
        version = self.version + 1
        self.control[_native.STAMPS + version % 2] = 0
        for view, array in zip(self._views[version % 2], arrays, strict=True):
            np.copyto(view, array)
        if self.segment.findings[_native.GUARD_MODE] != _native.GUARD_OFF:
            for number, flat_index, bits in self._checks.find(self.copies[version % 2], 1):
                path, field = self.fields[number]
                self.control.add(_native.FINDINGS, 1)
                raise BadValue(
                    f"{self.key!r} was not published: {path_name(path)!r} has "
                    f"{value_of(field, bits):g} at {element_of(field, flat_index)}. "
                    f"Version {version - 1} stands"
                )
        self.stamp(version)
        return version

    def read(self, staging: NDArray[np.uint8], newer_than: int, deadline: Deadline) -> int:
        self.serve_as("readers")
        while True:
            seen = self.signal("readers")
            self.member.check_open()
            if (version := self.version) > newer_than and self.is_whole(version):
                np.copyto(staging, self.copies[version % 2])
                if self.is_whole(version):
                    self.control.add(_native.DELIVERED, 1)
                    return version
            if self.version == version:
                self._wait_for_version(version, newer_than, seen, deadline)
            elif deadline.expired and deadline.timeout:
                raise self.timed_out(deadline, "versions come faster than they can be copied")

    def _wait_for_version(
        self, version: int, newer_than: int, seen: int, deadline: Deadline
    ) -> None:
        attendance = self.rosters["writers"].attendance()
        if self.version != version:  # a publisher's last version comes before the news of its end
            return
        self.raise_for("writers", attendance)
        if deadline.expired:
            raise self.timed_out(
                deadline, f"its version is {version}, and one above {newer_than} is wanted"
            )
        self.wait("readers", seen, deadline.left)

    def read_into(self, arrays: list[NDArray[Any]], newer_than: int, deadline: Deadline) -> int:
        try:
            staging, views = self._spare_staging.pop()
        except IndexError:
            staging = np.empty_like(self.copies[0])
            views = self.views_of(staging)
        try:
            version = self.read(staging, newer_than, deadline)
            # No bytecode runs inside this loop, so Ctrl-C cannot leave the arrays half new.
            deque(map(np.ndarray.__setitem__, arrays, repeat(...), views), maxlen=0)
            return version
        finally:
            self._spare_staging.append((staging, views))


class Weights(Handle):
    """A published set of arrays, from `Arena.weights`. Versions count from 1."""

    def _end(self) -> WeightsEnd:
        return WeightsEnd.of(self._link.member(), self._key)

    @property
    def spec(self) -> WeightsSpec:
        return self._end().spec

    @property
    def version(self) -> int:
        """The newest version, or 0 before the first. Cheap enough to ask at every step."""
        return self._end().version

    def publish(self, arrays: Mapping[str, Any], *, timeout: float | None = None) -> int:
        """Returns the new version. It waits only for another publisher, never for readers."""
        end = self._end()
        given = values.matched(end.spec.fields, arrays)
        checked = [values.converted(path, field, value, ()) for path, field, value in given]
        end.serve_as("writers")
        return end.publish(checked, Deadline(timeout))

    def read_into(
        self, arrays: Mapping[str, Any], *, newer_than: int = 0, timeout: float | None = None
    ) -> int:
        """Waits for a version above ``newer_than``, copies the newest, and returns its number.

        After an error ``arrays`` are untouched, and after Ctrl-C they are all old or all new.
        """
        end = self._end()
        given = values.matched(end.spec.fields, arrays)
        checked = [values.destination(path, field, value, ()) for path, field, value in given]
        return end.read_into(checked, _checked_version(newer_than), Deadline(timeout))

    def read(
        self, *, newer_than: int = 0, timeout: float | None = None
    ) -> tuple[int, dict[str, Any]]:
        """Like `read_into`, but returns the version and new arrays."""
        end = self._end()
        memory = np.empty_like(end.copies[0])
        version = end.read(memory, _checked_version(newer_than), Deadline(timeout))
        return version, slot_fields(end.spec.fields, memory)


def _checked_version(newer_than: int) -> int:
    return max(0, whole_number("newer_than", newer_than, -MAX_BYTES))
