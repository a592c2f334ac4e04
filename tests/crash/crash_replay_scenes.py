"""Scenes for stored-once breaks, and for marks that a stopped peer sets too late."""

import os
import tempfile

import numpy as np
from crash_scenes import PATIENCE, AddingEpisodes, Guarding, write_rollout

import shmbuf
from shmbuf.guard.scanner import Scanner


class AddingBreaks(AddingEpisodes):
    """No observation is the next one before it, so rows get their finals after their commit."""

    def rows(self, ids):
        rows = super().rows(ids)
        return {**rows, "next_value": rows["next_value"] + np.float32(0.5)}

    def act(self, arm):
        super().act(arm)
        self.arena.replay(lane=0).break_episodes()


class SavingEpisodes(AddingEpisodes):
    """The writer goes on while a save is stopped. The snapshot's newest step must be whole."""

    def __init__(self, stack):
        super().__init__(stack)
        self.path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "snapshot")

    def act(self, arm):
        arm()
        self.arena.save(self.path, timeout=PATIENCE)

    def while_stopped(self):
        for _ in range(2):  # so that both copies of the pending values change
            self.add(self.replay, 1, 1)

    def afterwards(self, killed):
        if not killed:
            with shmbuf.restore("restored", self.path) as restored:
                (chunk,) = restored.replay().export()
                self.check(chunk)
                assert len(chunk.ids) == len(restored.replay()) >= 4, "lost"


class LateMark(Guarding):
    """The stopped guard has found a bad row and a bad slot. Their successors are bad too."""

    def while_stopped(self):
        self.check_readers()
        self.fill(bad_row=3, bad_rollout=0)

    def afterwards(self, killed):
        if self.replay.added > 16:
            self.check_readers()
            events = self.arena.guard_events()
            assert 19 in {event.step for event in events if event.buffer == "replay"}
            assert 2 in {event.sequence for event in events}


class LateSlotMark(Guarding):
    """While the guard is stopped, the slot's mark changes to that of an earlier rollout."""

    def __init__(self, stack):
        super().__init__(stack)
        self.check_readers()
        write_rollout(self.ring, 0, tail=np.nan)

    def while_stopped(self):
        end = self.ring._state()
        states = end.segment.array(end.layout.regions["states"], np.uint64).reshape(2, -1)
        states[:, 7] = 77

    def afterwards(self, killed):
        if killed:
            Scanner(self.arena._ref.session()).scan_round()
        assert 2 in {event.sequence for event in self.arena.guard_events()}
