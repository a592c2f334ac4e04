"""A replay buffer in a snapshot: its counters, and each lane's rows with the newest first."""

from __future__ import annotations

from dataclasses import dataclass

from shmbuf import _native
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.replay.sampler import WAIT_REASONS
from shmbuf.buffers.replay.storage import ReplayStorage, Run
from shmbuf.format import words
from shmbuf.format.layout import saved_together
from shmbuf.format.snapshot import Kind, Parts, Record, RecordWriter, require
from shmbuf.spec.specs import ReplaySpec
from shmbuf.support.deadline import Deadline

_COUNTERS = (words.DELIVERED, words.LATE_UPDATES, words.TOP_LEAF)


def save_replay(
    writer: RecordWriter,
    state: BufferState[ReplaySpec],
    storage: ReplayStorage,
    timeout: float | None,
) -> None:
    # Read before the lanes, so that under pacing a restored run owes no samples it never earned.
    writer.write(Record(Kind.REPLAY, state.layout.index, *(state.control[w] for w in _COUNTERS)))
    for lane in range(state.spec.writers):
        deadline = Deadline(timeout)
        while not _save_lane(writer, storage, state.layout.index, lane, deadline):
            if deadline.expired:
                raise state.timed_out(deadline, WAIT_REASONS[_native.OVERTAKEN])


def _save_lane(
    writer: RecordWriter, storage: ReplayStorage, index: int, lane: int, deadline: Deadline
) -> bool:
    """Saves from the newest rows back until it meets the writer, which leaves no gap however fast
    that is. False if the writer had lapped even the newest."""

    def save_run(run: Run) -> bool:
        age = storage.age(lane, run.start)
        record = Record(Kind.ROWS, index, lane, run.start, len(run), age)
        return writer.write(record, run.stored(deadline), lambda: not run.lost())

    envs, state = storage.envs, storage.lane(lane)
    chunk, stop = saved_together(storage.spec, storage.form), state.end
    while stop > (oldest := storage.lane(lane).oldest):
        if save_run(run := storage.newest_run(lane, max(stop - chunk, oldest), stop)):
            stop = run.start
        elif not (chunk := len(run) // envs // 2 * envs):
            break
    # A pool's other writers may have taken all of an idle lane's rows, which leaves none to save.
    idle = storage.spec.pooled and storage.lane(lane).end == state.end
    if stop == state.end > state.oldest and not idle:
        return False
    return writer.write(Record(Kind.LANE, index, lane, state.end, state.invalid_ever, state.synced))


@dataclass
class _Loaded:
    """What the ROWS records of the current lane have brought so far."""

    lane: int
    oldest: int
    end: int
    invalid: int = 0
    next_final: int | None = None


class ReplayLoader:
    """Loads fixed lanes of the saved spec in place. `ReplayConversion` loads any other."""

    def __init__(self, storage: ReplayStorage, control: _native.Words) -> None:
        self._storage, self._control = storage, control
        self._loaded: _Loaded | None = None

    def load(self, record: Record, reader: Parts) -> None:
        if record.kind == Kind.ROWS:
            self._load_rows(record, reader)
        elif record.kind == Kind.LANE:
            self._finish_lane(record)
        else:
            require(record.kind == Kind.REPLAY)
            for word, value in zip(_COUNTERS, record[2:5], strict=True):
                self._control[word] = value

    def finish(self) -> None:
        require(self._loaded is None)

    def _load_rows(self, record: Record, reader: Parts) -> None:
        storage, (lane, start, count) = self._storage, record[2:5]
        loaded = self._loaded or _Loaded(lane, start + count, start + count)
        require(loaded.lane == lane < storage.spec.writers and start % storage.envs == 0)
        require(start + count == loaded.oldest and loaded.end < words.POSITION_LIMIT)
        require(loaded.end - start <= storage.lane_rows)
        invalid, next_final = storage.run(lane, start, start + count).load(reader.read_into)
        loaded.invalid += invalid
        loaded.next_final = next_final if loaded.next_final is None else loaded.next_final
        loaded.oldest, self._loaded = start, loaded

    def _finish_lane(self, record: Record) -> None:
        storage, (lane, end, invalid_ever, synced) = self._storage, record[2:]
        loaded, self._loaded = self._loaded or _Loaded(lane, end, end), None
        require((loaded.lane, loaded.end) == (lane, end))
        require(lane < storage.spec.writers and storage.lane(lane).end == 0)
        require(synced <= end < words.POSITION_LIMIT and end % storage.envs == 0)
        require(0 <= (invalid_gone := invalid_ever - loaded.invalid) <= loaded.oldest)
        storage.native.restore_lane(
            lane, loaded.oldest, end, invalid_gone, invalid_ever, synced, loaded.next_final or 0
        )
