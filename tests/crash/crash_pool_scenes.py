"""Scenes for a pool, whose writers take each other's blocks and finals."""

import contextlib
import dataclasses
import signal
from functools import partial
from unittest import mock

import numpy as np
import pytest
from crash_replay_scenes import AddingBreaks
from crash_scenes import FIELDS, Adding, AddingEpisodes, Scene, rows_of
from crash_victim import Victim, at_crash_point

import shmbuf
from shmbuf.format import layout, words
from shmbuf.format.geometry import Geometry

BLOCK, BLOCKS, FINALS = 4, 8, 6


class Pooling(Adding):
    """The victim takes blocks from both lanes, and the survivor then takes all of the victim's."""

    spec = dataclasses.replace(Adding.spec, pooled=True)
    blocks, finals, page_bits = BLOCKS, 2 * BLOCK * BLOCKS, 0

    def __init__(self, stack):
        with mock.patch.object(layout, "geometry_of", self.geometry):
            super().__init__(stack)
        self.add(self.replay, 1, 11)

    def geometry(self, spec, form, room_bytes=None):
        """Each block of the log has one final, and the log cannot grow."""
        finals = self.finals * bool(form.final_bytes)
        log = words.LOG_ALIGNMENT * bool(finals), finals, finals
        return Geometry(BLOCK * self.blocks, BLOCK, self.blocks, self.blocks, *log, self.page_bits)

    def lane(self, index):
        return self.replay._state().storage.lane(index)

    def check_survivor(self):
        """While it is stopped, the victim can keep one block from the others, but no row in it."""
        self.held()
        end = self.add(self.replay, 1, 2 * BLOCK * BLOCKS)
        self.check_holds(1, end - BLOCK * (BLOCKS - 2), end)
        assert self.lane(0).oldest == self.lane(0).end >= self.acknowledged[0]

    def while_stopped(self):
        self.check_survivor()
        with pytest.raises(shmbuf.NoFreeLane):
            self.add(self.arena.replay(lane=0), 0, 1)

    def afterwards(self, killed):
        self.held()
        successor = self.arena.replay(lane=0)
        self.add(successor, 0, 1)
        self.check_survivor()
        end = self.add(successor, 0, BLOCK * BLOCKS + -self.lane(0).end % BLOCK)
        self.check_holds(0, end - BLOCK * BLOCKS, end)
        assert self.lane(0).oldest == end - BLOCK * BLOCKS, "a lost block"


class PoolingAfterLoss(Pooling):
    """The victim's lane has a part-filled block, which has been taken from it."""

    def __init__(self, stack):
        super().__init__(stack)
        earlier = self.arena.replay(lane=0)
        self.add(earlier, 0, 2)
        earlier.release_lane()
        self.add(self.replay, 1, BLOCK * BLOCKS + 1)

    def act(self, arm):
        arm()
        self.acknowledged[0] = self.add(self.arena.replay(lane=0), 0, self.STEP)


class PoolingItsOwnAgain(Pooling):
    """The block that was taken from the victim's lane has come round, and is offered to it again.

    Its table leads there already, so a successor resumes the block as soon as it has an owner.
    """

    def __init__(self, stack):
        super().__init__(stack)
        earlier, storage = self.arena.replay(lane=0), self.replay._state().storage
        end = self.add(earlier, 0, 2)
        earlier.release_lane()
        block, control = storage.native.age(0, end - 1) % BLOCKS, self.replay._state().control
        while self.lane(0).oldest < end or control[words.NEXT_BLOCK] % BLOCKS != block:
            self.add(self.replay, 1, 1)

    act = PoolingAfterLoss.act

    def afterwards(self, killed):
        successor = self.arena.replay(lane=0)
        end = self.add(successor, 0, 1)
        self.check_holds(0, end - 1, end)
        super().afterwards(killed)


class PoolingInPages(Pooling):
    page_bits = 1


class PoolingItsOwnAgainInPages(PoolingItsOwnAgain):
    page_bits = 1


class PoolingEpisodes(Pooling, AddingEpisodes):
    spec = dataclasses.replace(AddingEpisodes.spec, pooled=True)


class PoolingBreaks(Pooling, AddingBreaks):
    spec = PoolingEpisodes.spec


class PoolingFewFinals(Pooling, AddingEpisodes):
    """The finals run out long before the blocks do, which costs an elastic buffer its rows."""

    spec = dataclasses.replace(PoolingEpisodes.spec, min_capacity=1)
    finals = FINALS

    def check_survivor(self):
        self.held()
        end = self.add(self.replay, 1, 2 * BLOCK * BLOCKS)
        self.check_holds(1, end - FINALS, end)

    def afterwards(self, killed):
        self.check_survivor()
        end = self.add(self.arena.replay(lane=0), 0, BLOCK * BLOCKS)
        self.check_holds(0, end - FINALS, end)


class TakingAPartFilledBlock(Pooling):
    """The victim takes the block that the survivor is filling, and has more invalid rows."""

    def act(self, arm):
        replay = self.arena.replay(lane=0)
        self.add(replay, 0, BLOCK * (BLOCKS - 1))
        arm()
        self.acknowledged[0] = self.add(replay, 0, 1)

    def while_stopped(self):
        self.afterwards(killed=False)

    def afterwards(self, killed):
        end = self.add(self.replay, 1, BLOCK + 1)
        self.check_holds(1, end - BLOCK, end)


class LeavingAnEmptyBlock(Pooling):
    """The successor comes almost a lap later. Its rows must outlive the victim's empty block."""

    def act(self, arm):
        replay = self.arena.replay(lane=0)
        arm()
        self.add(replay, 0, BLOCK)

    def while_stopped(self):
        self.held()

    def afterwards(self, killed):
        self.add(self.replay, 1, BLOCK * (BLOCKS - 3))
        end = self.add(self.arena.replay(lane=0), 0, BLOCK)
        self.add(self.replay, 1, BLOCK * 3)
        self.check_holds(0, end - BLOCK, end)


class KeepingTheCapacity(Scene):
    """A full buffer with the usual spare room. Its writers die four times at the same step."""

    CAPACITY = 1600
    spec = dataclasses.replace(Adding.spec, capacity=CAPACITY, writers=1, pooled=True)

    def __init__(self, stack):
        super().__init__(stack)
        self.replay = self.arena.replay()
        self.geometry = self.replay._state().storage.geometry
        for lane in range(self.spec.writers):
            self.add(lane, self.geometry.rows).release_lane()

    def add(self, lane, count):
        replay = self.arena.replay(lane=lane)
        replay.add(rows_of(np.zeros(count)))
        return replay

    def act(self, arm):
        def die():
            arm()
            self.add(0, 1)

        for lane in (0, self.spec.writers - 1, 0):
            with contextlib.closing(Victim(die)) as earlier:
                earlier.wait()
            rest = -self.replay._state().storage.lane(0).end % self.geometry.block_rows
            self.add(0, rest + self.geometry.block_rows).release_lane()
            self.add(lane, self.geometry.block_rows).release_lane()
        die()

    def while_stopped(self):
        assert len(self.replay) >= self.CAPACITY

    def afterwards(self, killed):
        writers = [self.add(lane, 1) for lane in range(self.spec.writers)]
        for number in range(self.geometry.rows):
            assert len(self.replay) >= self.CAPACITY, "a lost block"
            writers[number % len(writers)].add(rows_of([0]))


class KeepingASharedCapacity(KeepingTheCapacity):
    spec = dataclasses.replace(KeepingTheCapacity.spec, writers=2)


class LeavingFinals(PoolingFewFinals):
    """The victim's rows take finals, which are reused before or after its successor has come."""

    blocks = 50  # so that only the reuse of finals evicts rows
    LAP, MOST_OF_A_LAP = 16, 10
    reused_before_successor = LAP
    finals = LAP

    def take_finals(self, replay, count):
        log = replay._state().storage.region("log_blocks", "uint64")
        locks = log[words.UNIT_LOCK :: words.BLOCK_BYTES // 8]
        goal = (locks >> words.LOCK_TICKET_BITS).sum() + count
        while (locks >> words.LOCK_TICKET_BITS).sum() < goal:
            self.add(replay, 1, 1)

    def write_finals(self, arm):
        replay = self.arena.replay(lane=0)
        arm()
        self.add(replay, 0, BLOCK)  # three of which take a final

    act = write_finals

    def while_stopped(self):
        self.held()

    def succeed(self):
        """Returns the position of the successor's first row."""
        return self.add(self.arena.replay(lane=0), 0, BLOCK) - BLOCK

    def afterwards(self, killed):
        self.take_finals(self.replay, self.reused_before_successor)
        first = self.succeed()
        self.take_finals(self.replay, self.MOST_OF_A_LAP)
        assert self.lane(0).oldest <= first, "the successor's rows were evicted"
        self.check_holds(0, first, first + BLOCK)


class LeavingFinalsNotYetReused(LeavingFinals):
    reused_before_successor = LeavingFinals.MOST_OF_A_LAP


class _AfterADeath(LeavingFinals):
    def __init__(self, stack):
        super().__init__(stack)
        arm = partial(at_crash_point, "append.written", signal.SIGKILL, 1, len)
        assert Victim(lambda: self.write_finals(arm)).wait() == signal.SIGKILL


class Succeeding(_AfterADeath):
    """The victim is itself a successor, and is clearing up after the dead writer."""

    reused_before_successor = LeavingFinals.MOST_OF_A_LAP


class ReusingADeadWritersFinals(_AfterADeath):
    """The successor comes while the victim is about to evict the dead writer's rows."""

    def __init__(self, stack):
        super().__init__(stack)
        self.take_finals(self.replay, self.MOST_OF_A_LAP + 2)
        self.replay.release_lane()
        self.first = None

    def act(self, arm):
        arm()
        self.take_finals(self.arena.replay(lane=1), 4)

    def while_stopped(self):
        self.first = self.succeed()

    def afterwards(self, killed):
        first = self.succeed() if self.first is None else self.first
        assert self.lane(0).oldest <= first, "the successor's rows were evicted"


class Counting(Scene):
    """The writers replace the rows of a full buffer while the victim counts them."""

    spec = shmbuf.ReplaySpec(FIELDS, 32, writers=2)

    def __init__(self, stack):
        super().__init__(stack)
        self.lanes = [self.arena.replay(lane=lane) for lane in range(2)]
        self.while_stopped()

    def act(self, arm):
        replay = self.arena.replay()
        arm()
        assert len(replay) >= self.spec.capacity

    def while_stopped(self):
        for replay in self.lanes:
            replay.add(rows_of(range(24)))

    def afterwards(self, killed):
        assert len(self.lanes[0]) >= self.spec.capacity


class CountingPrivateLanes(Counting):
    spec = dataclasses.replace(Counting.spec, pooled=False)
