"""What a victim does to a buffer, and what must hold when it is stopped or killed at any step.

A scene is set up by the survivor. `act` runs in the victim, which calls ``arm`` before the part
under test. `while_stopped` and `afterwards` run in the survivor.
"""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from crash_victim import die_after, shared_numbers

import shmbuf
from shmbuf import Field, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings

# A row holds one number three times, so that half of one shows.
FIELDS = {"head": Field((3,)), "value": Field(), "tail": Field((3,))}
PATIENCE = 30


def rows_of(numbers):
    numbers = np.asarray(numbers, np.float32)
    wide = np.repeat(numbers[..., None], 3, axis=-1)
    return {"head": wide, "value": numbers.copy(), "tail": wide.copy()}


def numbers_in(rows):
    value = np.asarray(rows["value"])
    assert (rows["head"] == value[..., None]).all(), "torn"
    assert (rows["tail"] == value[..., None]).all(), "torn"
    return value.astype(int).tolist()


def write_rollout(ring, number, timeout=0, **changes):
    with ring.write(timeout=timeout) as slot:
        for name, value in (rows_of(number) | changes).items():
            slot[name][...] = value


def drain(ring):
    numbers = []
    with contextlib.suppress(shmbuf.Timeout):
        while True:
            with ring.read(timeout=0) as slot:
                numbers.append(numbers_in(slot))
    return numbers


def has_slept(ring):
    """Whether a reader has gone to sleep since the last rollout was published."""
    return ring._state().signal("readers") & 1


def assert_all_slots_are_free(ring):
    for slot in [ring.write(timeout=0) for _ in range(ring.spec.slots)]:
        slot.discard()


class Scene:
    def __init__(self, stack):
        self.arena = stack.enter_context(shmbuf.allocate("run", {"buffer": self.spec}))

    def while_stopped(self):
        self.afterwards(killed=False)


class Adding(Scene):
    """The victim laps lane 0. A row's number is its id, so one in the wrong place shows too."""

    LANE, STEP = 16, 6
    spec = ReplaySpec(FIELDS, 2 * LANE, writers=2, pooled=False)

    def __init__(self, stack):
        super().__init__(stack)
        self.replay = self.arena.replay(lane=1)
        self.acknowledged = shared_numbers(1)
        self.add(self.replay, 1, 4)

    def rows(self, ids):
        return rows_of(ids)

    def check(self, batch):
        assert numbers_in(batch) == batch.ids.tolist()
        assert (batch.ids % 5 != 4).all(), "an invalid row"

    def add(self, replay, lane, count):
        end = replay._state().storage.lane(lane).end + count
        ids = 2 * np.arange(end - count, end) + lane
        replay.add(self.rows(ids), valid=ids % 5 != 4)
        return end

    def act(self, arm):
        replay = self.arena.replay(lane=0)
        self.acknowledged[0] = self.add(replay, 0, self.LANE - 2)
        arm()
        for _ in range(2):
            self.acknowledged[0] = self.add(replay, 0, self.STEP)

    def held(self):
        chunks = list(self.replay.export())
        for batch in (*chunks, self.replay.sample(200, timeout=0)):
            self.check(batch)
        return {int(number) for chunk in chunks for number in chunk.ids}

    def check_holds(self, lane, start, end):
        held = self.held()
        assert held >= {n for n in range(2 * start + lane, 2 * end, 2) if n % 5 != 4}, "lost"
        assert len(self.replay) == len(held)

    def check_survivor(self):
        end = self.add(self.replay, 1, self.LANE + 1)
        self.check_holds(1, end - self.LANE, end)
        self.check_holds(0, self.acknowledged[0] + self.STEP - self.LANE, self.acknowledged[0])

    def while_stopped(self):
        self.check_survivor()
        with pytest.raises(shmbuf.NoFreeLane):
            self.add(self.arena.replay(lane=0), 0, 1)

    def afterwards(self, killed):
        self.check_survivor()
        successor = self.arena.replay(lane=0)
        self.add(successor, 0, 1)  # less than the victim claimed, which must not come back
        self.held()
        end = self.add(successor, 0, self.LANE)
        self.check_holds(0, end - self.LANE, end)


class AddingEpisodes(Adding):
    """The same with observations stored once, whose finals are written apart from their rows."""

    spec = ReplaySpec(
        {**FIELDS, "next_value": Field(), "terminated": Field(dtype="bool")},
        2 * Adding.LANE,
        writers=2,
        pooled=False,
        episodes=shmbuf.Episodes(reward=None, truncated=None, store_once=True),
    )

    def rows(self, ids):
        ends = ids % 3 == 0
        following = np.where(ends, -ids, ids + 2).astype(np.float32)
        return {**rows_of(ids), "next_value": following, "terminated": ends}

    def check(self, batch):
        super().check(batch)
        assert (batch["next_value"] == self.rows(batch.ids)["next_value"]).all(), "a wrong final"

    def check_holds(self, lane, start, end):
        """The last row may still wait for its successor. A dead writer's last one must not."""
        ids = range(2 * start + lane, 2 * (end - 1), 2)
        assert self.held() >= {n for n in ids if n % 5 != 4}, "lost"


class Sampling(Scene):
    """The writer laps a stopped sampler, whose batch must still be whole."""

    spec = ReplaySpec(FIELDS, 16)

    def __init__(self, stack):
        super().__init__(stack)
        self.replay = self.arena.replay()
        self.replay.add(rows_of(range(16)))

    def act(self, arm):
        arm()
        batch = self.replay.sample(600, timeout=PATIENCE)
        assert numbers_in(batch) == batch.ids.tolist()

    def afterwards(self, killed):
        start = self.replay.added
        self.replay.add(rows_of(range(start, start + 21)))
        assert set(numbers_in(self.replay.sample(2000))) == set(range(start + 5, start + 21))


class Prioritizing(Scene):
    """The next sampler finds the victim's update made or not made, and the tree true to it."""

    spec = ReplaySpec(FIELDS, 512, priority=shmbuf.Priority(alpha=1.0))

    def __init__(self, stack):
        super().__init__(stack)
        self.replay = self.arena.replay(seed=1)
        self.replay.add(rows_of(range(500)))

    def act(self, arm):
        arm()
        numbers_in(self.replay.sample(8))
        self.replay.update_priorities([300], [1e9])

    def while_stopped(self):
        self.replay.add(rows_of([500]), priority=[1.0])

    def afterwards(self, killed):
        drawn = numbers_in(self.replay.sample(8000, timeout=0))
        all_alike = killed and len(set(drawn)) > 495
        assert all_alike or drawn.count(300) > 7900


class Leasing(Scene):
    """The victim takes back a dead peer's slot, writes 1 to 3, and reads until it has slept."""

    spec = RingSpec(FIELDS, slots=4)

    def __init__(self, stack):
        super().__init__(stack)
        self.ring, self.drained = self.arena.ring(), []
        self.written, self.read = shared_numbers(4), shared_numbers(4)
        assert drain(self.ring) == []
        die_after(self.ring.write)
        write_rollout(self.ring, 0)
        self.written[0] = 1

    def act(self, arm):
        arm()
        for number in (1, 2, 3):
            write_rollout(self.ring, number)
            self.written[number] = 1
        while not has_slept(self.ring):
            with contextlib.suppress(shmbuf.Timeout), self.ring.read(timeout=0.002) as slot:
                self.read[numbers_in(slot)] += 1

    def while_stopped(self):
        self.drained += drain(self.ring)
        for number in range(10, 18):
            write_rollout(self.ring, number)
            assert drain(self.ring) == [number]

    def afterwards(self, killed):
        self.while_stopped()
        assert self.drained == sorted(self.drained)
        times_read = self.read + np.bincount(self.drained, minlength=4)
        assert times_read.max() <= 1, "read twice"
        assert (self.written > times_read).sum() <= killed, "lost, beyond the one in its hands"
        assert_all_slots_are_free(self.ring)


class Dropping(Scene):
    """The victim recycles the oldest rollouts, around one that the survivor is reading."""

    spec = RingSpec(FIELDS, slots=4, when_full="drop_oldest", writers=2)

    def __init__(self, stack):
        super().__init__(stack)
        self.ring = self.arena.ring()
        for number in range(4):
            write_rollout(self.ring, number)
        self.leased = self.ring.read()

    def act(self, arm):
        arm()
        for number in (4, 5):
            write_rollout(self.ring, number)

    def while_stopped(self):
        for number in range(10, 16):
            write_rollout(self.ring, number)
        assert drain(self.ring)[-2:] == [14, 15]
        assert numbers_in(self.leased) == 0

    def afterwards(self, killed):
        self.while_stopped()
        self.leased.discard()
        assert_all_slots_are_free(self.ring)


class Waking(Scene):
    """A sleeping reader gets its rollout even if the writer never comes to wake it."""

    spec = RingSpec(FIELDS, slots=2)

    def __init__(self, stack):
        super().__init__(stack)
        self.ring = self.arena.ring()
        self.ring.write().discard()
        self.reading = stack.enter_context(ThreadPoolExecutor(1)).submit(self.read)

    def read(self):
        with self.ring.read(timeout=PATIENCE) as slot:
            return numbers_in(slot)

    def act(self, arm):
        while not has_slept(self.ring):
            pass
        arm()
        write_rollout(self.ring, 7)

    def afterwards(self, killed):
        assert self.reading.result(PATIENCE / 2) == 7


class Publishing(Scene):
    spec = WeightsSpec(FIELDS)

    def __init__(self, stack):
        super().__init__(stack)
        self.weights, self.acknowledged = self.arena.weights(), shared_numbers(1)
        for version in (1, 2):
            self.acknowledged[0] = self.weights.publish(rows_of(version))

    def act(self, arm):
        assert self.weights.version == 2
        arm()
        for version in (3, 4):
            self.acknowledged[0] = self.weights.publish(rows_of(version))

    def while_stopped(self):
        version, arrays = self.weights.read(timeout=0)
        assert numbers_in(arrays) == version
        assert version - self.acknowledged[0] in (0, 1)

    def afterwards(self, killed):
        self.while_stopped()
        self.acknowledged[0] = self.weights.publish(rows_of(self.weights.version + 1), timeout=0)
        self.while_stopped()


class ReadingWeights(Publishing):
    """The publisher goes round every copy while a reader is stopped."""

    def act(self, arm):
        arrays = rows_of(0)
        assert self.weights.version == 2
        arm()
        version = self.weights.read_into(arrays, timeout=PATIENCE)
        assert numbers_in(arrays) == version

    def while_stopped(self):
        for _ in range(3):
            version = self.weights.version + 1
            assert self.weights.publish(rows_of(version), timeout=0) == version

    def afterwards(self, killed):
        self.while_stopped()


class Guarding:
    """The victim is the guard, and dumps. Bad rows and slots move while it is stopped."""

    def __init__(self, stack):
        specs = {"replay": ReplaySpec(FIELDS, 16), "ring": RingSpec(FIELDS, slots=2)}
        self.dumps = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        self.arena = stack.enter_context(shmbuf.allocate("run", specs))
        self.replay, self.ring = self.arena.replay(), self.arena.ring()
        # As allocate(guard=...) does, but for starting a process.
        write_settings(self.arena._ref.session().segment, shmbuf.Guard(dump_dir=self.dumps))
        self.fill(bad_row=3, bad_rollout=0)

    def fill(self, bad_row, bad_rollout):
        numbers = self.replay.added + np.arange(16)
        rows = rows_of(numbers)
        rows["tail"][bad_row, 1] = np.nan
        self.replay.add(rows)
        self.good_rows, self.good_rollouts = set(np.delete(numbers, bad_row)), [1 - bad_rollout]
        for number in range(2):
            changes = {"tail": np.nan} if number == bad_rollout else {}
            write_rollout(self.ring, number, PATIENCE, **changes)  # the dump may pin a slot

    def check_readers(self):
        assert set(numbers_in(self.replay.sample(1000, timeout=0))) == self.good_rows
        delivered = []
        while len(self.ring):
            with (
                contextlib.suppress(shmbuf.BadValue, shmbuf.Timeout),
                self.ring.read(timeout=0) as slot,
            ):
                delivered.append(numbers_in(slot))
        assert delivered == self.good_rollouts
        for path in self.dumps.glob("nan_dump_*"):
            with np.load(path) as dump:
                assert np.isnan(
                    dump["field_tail" if "field_tail" in dump else "untimed_tail"]
                ).any()

    def act(self, arm):
        member = self.arena._ref.session()
        scanner = Scanner(member)
        assert member.become_guard()
        arm()
        scanner.scan_round()

    def while_stopped(self):
        self.check_readers()
        self.fill(bad_row=9, bad_rollout=1)

    def afterwards(self, killed):
        self.check_readers()
        self.fill(bad_row=12, bad_rollout=0)
        successor = Scanner(self.arena._ref.session())
        while successor.scan_round():
            pass
        stats = self.arena.stats()
        assert stats["replay"].guard_lag == stats["ring"].guard_lag == 0
        self.check_readers()
        assert {event.buffer for event in self.arena.guard_events()} == {"replay", "ring"}
        assert list(self.dumps.glob("nan_dump_*_step*.npz")), "nobody wrote the dump in its place"
