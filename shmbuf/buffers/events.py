"""Decodes the arena's log of bad values into `GuardEvent`s, and tells if a dump is pending."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from shmbuf import _native
from shmbuf.buffers.checks import element_of, value_of
from shmbuf.format import words
from shmbuf.memory.segment import Segment
from shmbuf.spec.fields import Field, leaves, path_name
from shmbuf.spec.specs import (
    ExchangeSpec,
    ReplaySpec,
    RingSpec,
    Spec,
    declared_fields,
    leading_axes,
)
from shmbuf.support.locks import importing
from shmbuf.support.text import printable

if TYPE_CHECKING:
    from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class GuardEvent:
    """A bad value that was found, from `Arena.guard_events`. Print it for a one-line report.

    It is the first bad element in one field of a row, or in one field of one env in a rollout.

    Attributes:
        number: The event's place among all the arena's events, from 0.
        time: When it was found, as by `time.time`.
        buffer: The key of the buffer.
        field: The name of the field, with "/" between the levels of a nested one.
        env: The env, counted within its lane, rollout or request. It is None for a ring's field
            that has no axis of envs.
        step: The step, counted likewise. It is None for a ring's field that has no axis of steps.
        element: The index of the bad element along the field's remaining axes.
        value: The bad value.
        writer: The lane, the ring's writer or the exchange's client that the value came from.
        sequence: In a ring, the rollout's `Slot.sequence`. Otherwise it is None.
        dump: The path of the dump, if the dump shows this event. Otherwise it is None.
    """

    __module__ = "shmbuf"

    number: int
    time: float
    buffer: str
    field: str
    env: int | None
    step: int | None
    element: tuple[int, ...]
    value: float
    writer: int
    sequence: int | None
    dump: Path | None

    def __str__(self) -> str:
        element = f"[{', '.join(map(str, self.element))}]" if self.element else ""
        places = {
            "env": self.env,
            "step": self.step,
            "rollout": self.sequence,
            "writer": self.writer,
        }
        where = ", ".join(f"{name} {at}" for name, at in places.items() if at is not None)
        dump = f"; dump in {self.dump}" if self.dump else ""
        return printable(
            f"{self.value:g} in {self.field}{element} of {self.buffer} ({where}){dump}"
        )


class Place(NamedTuple):
    """The attributes of a `GuardEvent` that depend on the kind of buffer."""

    env: int | None
    step: int | None
    element: tuple[int, ...]
    sequence: int | None


def place_of(spec: Spec, position: int, field: Field, element: tuple[int, ...]) -> Place:
    """Turns a logged position into env and step."""
    if isinstance(spec, RingSpec):
        axes = leading_axes(spec, field)
        env, step = element[0] if axes else None, element[1] if axes == 2 else None
        return Place(env, step, element[axes:], position)
    if isinstance(spec, ReplaySpec | ExchangeSpec):
        envs = spec.envs_per_writer if isinstance(spec, ReplaySpec) else spec.envs_per_client
        return Place(position % envs, position // envs, element, None)
    raise LookupError("this kind of buffer has no events")


def dump_subject(event: GuardEvent) -> list[object]:
    """Identifies what one dump shows: a ring's slot, or one step of a lane."""
    return [event.buffer, event.writer, event.step if event.sequence is None else event.sequence]


def read_events(segment: Segment, start: int = 0, most: int | None = None) -> list[GuardEvent]:
    """Returns the events from ``start`` on. The log keeps the very first, and the latest."""
    count = segment.findings[words.EVENT_COUNT]
    numbers = [0] if start == 0 else []
    numbers += range(max(start, count - words.FINDINGS_KEPT, 1), count)
    decoder = _Decoder(segment)
    events: list[GuardEvent] = []
    for number in numbers:
        if len(events) == most:
            break
        if event := decoder.event(number):
            events.append(event)
    return events


def describe_finding(segment: Segment, *, first: bool, buffer: str | None = None) -> str:
    count, decoder = segment.findings[words.EVENT_COUNT], _Decoder(segment)
    for number in [0] if first else reversed(range(count)[-words.FINDINGS_KEPT :]):
        if (event := decoder.event(number)) and buffer in (None, event.buffer):
            return str(event)
    return "see arena.guard_events()"


class _Decoder:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._dump = segment.read_note("dump_note")
        self._buffers = {
            buffer.index: (key, buffer.spec, list(leaves(declared_fields(buffer.spec))))
            for key, buffer in segment.layout.buffers.items()
        }

    def event(self, number: int) -> GuardEvent | None:
        offset = self._segment.layout.regions["findings"].offset
        if not (record := _native.read_event(self._segment.mapping, offset, number)):
            return None
        buffer, writer, position, field_number, flat_index, bits, time_ns = record
        try:
            key, spec, fields = self._buffers[buffer]
            path, field = fields[field_number]
            place = place_of(spec, position, field, element_of(field, flat_index))
        except (LookupError, ValueError, TypeError):
            return None
        event = GuardEvent(
            number=number,
            time=time_ns / 1e9,
            buffer=key,
            field=path_name(path),
            **place._asdict(),
            value=value_of(field, bits),
            writer=writer,
            dump=None,
        )
        if self._dump.get("subject") == dump_subject(event):
            with importing:
                from pathlib import Path

            return replace(event, dump=Path(str(self._dump.get("path"))))
        return event


def dump_is_due(segment: Segment) -> bool:
    """Whether there is an event to dump, and no dump yet."""
    return (
        segment.findings[words.EVENT_COUNT] > segment.control[words.DUMP_NEXT_EVENT]
        and not segment.control[words.DUMP_FINISHED]
        and segment.findings[words.GUARD_MODE] != words.GUARD_OFF
    )


def dump_lacks_evidence(segment: Segment) -> bool:
    """Whether there is no dump yet, and no live peer has copied the steps for one."""
    control = segment.control
    return not (control[words.DUMP_FINISHED] or segment.is_alive(control[words.DUMP_WRITER]))


def dump_needs_evidence(segment: Segment) -> bool:
    return dump_is_due(segment) and dump_lacks_evidence(segment)
