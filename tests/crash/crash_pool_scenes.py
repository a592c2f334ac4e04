"""Scenes for a pool, whose writers take each other's blocks and finals."""

import dataclasses
from unittest import mock

import pytest
from crash_replay_scenes import AddingBreaks
from crash_scenes import Adding, AddingEpisodes

import shmbuf
from shmbuf.format import geometry

BLOCK, BLOCKS, FINALS = 4, 8, 6


class Pooling(Adding):
    """The victim takes blocks from both lanes, and the survivor then takes all of the victim's."""

    spec = dataclasses.replace(Adding.spec, pooled=True)

    def __init__(self, stack):
        with (
            mock.patch.object(geometry, "_pool_blocks", return_value=(BLOCK, BLOCKS)),
            mock.patch.object(geometry, "_finals", self.finals),
        ):
            super().__init__(stack)
        self.add(self.replay, 1, 11)

    def finals(self, spec, form, rows, writers):
        return rows if form.final_bytes else 0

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
        block = storage.native.locate(0, end - 1)[0] // BLOCK
        while self.lane(0).oldest < end or storage.blocks_taken() % BLOCKS != block:
            self.add(self.replay, 1, 1)

    act = PoolingAfterLoss.act

    def afterwards(self, killed):
        successor = self.arena.replay(lane=0)
        end = self.add(successor, 0, 1)
        self.check_holds(0, end - 1, end)
        super().afterwards(killed)


class PoolingEpisodes(Pooling, AddingEpisodes):
    spec = dataclasses.replace(AddingEpisodes.spec, pooled=True)


class PoolingBreaks(Pooling, AddingBreaks):
    spec = PoolingEpisodes.spec


class PoolingFewFinals(Pooling, AddingEpisodes):
    """The finals run out long before the blocks do."""

    spec = PoolingEpisodes.spec

    def finals(self, spec, form, rows, writers):
        return FINALS

    def check_survivor(self):
        self.held()
        end = self.add(self.replay, 1, 2 * BLOCK * BLOCKS)
        self.check_holds(1, end - FINALS, end)

    def afterwards(self, killed):
        self.check_survivor()
        end = self.add(self.arena.replay(lane=0), 0, BLOCK * BLOCKS)
        self.check_holds(0, end - FINALS, end)
