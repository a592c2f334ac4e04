"""Writes a snapshot. It reads as any reader does, so that no writer waits for it."""

from __future__ import annotations

import os

from shmbuf import _native
from shmbuf.buffers.replay.sampler import WAIT_REASONS
from shmbuf.buffers.replay_end import ReplayEnd
from shmbuf.buffers.ring import RingEnd, SlotState
from shmbuf.buffers.weights import WeightsEnd
from shmbuf.progress import progress
from shmbuf.segment.deadline import Deadline
from shmbuf.segment.member import Member
from shmbuf.snapshot.lane_parts import LaneParts
from shmbuf.snapshot.records import STAGING_BYTES, Kind, Record, RecordWriter
from shmbuf.snapshot.replacing import replacing
from shmbuf.spec.specs import ReplaySpec, RingSpec, WeightsSpec

_ROW_EXTRA_BYTES = 32  # flags, priorities, and the indices that saving works with


def save(member: Member, path: str | os.PathLike[str], timeout: float | None) -> None:
    Deadline(timeout)
    layout = member.segment.layout
    with replacing(path) as file, progress("saving up to", layout.payload_bytes) as show:
        writer = RecordWriter(file, layout.description, show)
        for key, spec in layout.specs.items():
            if isinstance(spec, ReplaySpec):
                _save_replay(writer, ReplayEnd.of(member, key), timeout)
            elif isinstance(spec, RingSpec):
                _save_ring(writer, RingEnd.of(member, key))
            elif isinstance(spec, WeightsSpec):
                _save_weights(writer, WeightsEnd.of(member, key), Deadline(timeout))
        writer.finish()


def _save_replay(writer: RecordWriter, end: ReplayEnd, timeout: float | None) -> None:
    # Read before the lanes, so that under pacing a restored run owes no samples it never earned.
    counters = [
        end.control[word] for word in (_native.DELIVERED, _native.LATE_UPDATES, _native.TOP_LEAF)
    ]
    writer.write(Record(Kind.REPLAY, end.layout.index, *counters))
    for lane in range(end.spec.writers):
        deadline = Deadline(timeout)
        while not _save_lane(writer, end, lane):
            if deadline.expired:
                raise end.timed_out(deadline, WAIT_REASONS[_native.OVERTAKEN])


def _save_lane(writer: RecordWriter, end: ReplayEnd, lane: int) -> bool:
    """Goes from the newest rows back until it meets the writer, which leaves no gap however fast
    that is. False if the writer had lapped even the newest."""
    parts, envs = LaneParts(end, lane), end.spec.envs_per_writer
    row_bytes = end.form.row_bytes + end.form.final_bytes + _ROW_EXTRA_BYTES
    chunk = max(1, STAGING_BYTES // 2 // (row_bytes * envs)) * envs
    state = end.lane(lane)
    stop = state.end
    while stop > (oldest := end.lane(lane).oldest):
        start = max(stop - chunk, oldest, (stop - 1) // end.lane_rows * end.lane_rows)
        if _save_rows(
            writer, end, parts, Record(Kind.ROWS, end.layout.index, lane, start, stop - start)
        ):
            stop = start
        elif not (chunk := (stop - start) // envs // 2 * envs):
            break
    if stop == state.end > state.oldest:
        return False
    return writer.write(
        Record(Kind.LANE, end.layout.index, lane, state.end, state.invalid_ever, state.synced)
    )


def _save_rows(writer: RecordWriter, end: ReplayEnd, parts: LaneParts, record: Record) -> bool:
    lane, start, count = record[2:5]
    cells = slice(start % end.lane_rows, start % end.lane_rows + count)
    arrays, finals_kept = parts.saved(cells, start)
    return writer.write(record, arrays, lambda: end.lane(lane).oldest <= start and finals_kept())


def _save_ring(writer: RecordWriter, end: RingEnd) -> None:
    """The rollouts that wait to be read. One that is recycled meanwhile was read or dropped."""

    def save_slot(state: SlotState) -> None:
        writer.write(
            Record(Kind.SLOT, end.layout.index, state.version, state.writer),
            [end.memory[state.slot]],
            lambda: end.look(state.slot).generation == state.generation,
        )

    for state in sorted(end.states(), key=lambda state: state.sequence):
        if state.phase == _native.SLOT_FILLED and state.published:
            save_slot(state)


def _save_weights(writer: RecordWriter, end: WeightsEnd, deadline: Deadline) -> None:
    def save_version(version: int) -> bool:
        record = Record(Kind.WEIGHTS, end.layout.index, version)
        return writer.write(record, [end.copies[version % 2]], lambda: end.is_whole(version))

    while (version := end.version) and not save_version(version):
        if deadline.expired:
            raise end.timed_out(
                deadline, "versions come faster than they can be saved; save from the publisher"
            )
