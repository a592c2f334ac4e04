"""Scenes for a ring that masks: the victim is its reader, or the guard that a reader overtakes."""

import tempfile
from pathlib import Path

import numpy as np
from crash_scenes import PATIENCE, assert_all_slots_are_free

import shmbuf
from shmbuf import Field, RingSpec
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings

ENVS, BAD_ENVS = 4, [1, 3]
FIELDS = {"head": Field((ENVS, 2)), "number": Field(), "tail": Field((ENVS, 2))}


def write_bad(ring, number):
    with ring.write(timeout=0) as slot:
        for array in slot.values():
            array[...] = number
        slot["tail"][BAD_ENVS, 1] = np.nan


def read_masked(ring):
    with ring.read(timeout=PATIENCE) as slot:
        assert np.flatnonzero(~slot.valid).tolist() == BAD_ENVS
        for name in ("head", "tail"):
            assert (slot[name] == slot["number"] * slot.valid[:, None]).all(), "half masked"
        return int(slot["number"])


class MaskScene:
    def __init__(self, stack):
        self.dumps = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        spec = RingSpec(FIELDS, slots=2, envs=ENVS, on_bad="mask")
        self.arena = stack.enter_context(shmbuf.allocate("run", {"ring": spec}, guard=False))
        write_settings(self.arena._ref.session().segment, shmbuf.Guard(dump_dir=self.dumps))
        self.ring = self.arena.ring()
        write_bad(self.ring, 1)

    def dumped(self):
        """The rollouts dumped. A peer that dies just after writing the file leaves a second."""
        self.arena.guard_events()  # waits for the dump
        numbers = set()
        for path in self.dumps.glob("nan_dump_*_step*.npz"):
            with np.load(path) as dump:
                assert np.isnan(dump["field_tail"][-1]).all(), "zeros in the dump"
                numbers.update(np.unique(dump["field_head"]))
        return numbers


class Masking(MaskScene):
    """Nobody takes a half-zeroed rollout for one that was written so."""

    def act(self, arm):
        arm()
        assert read_masked(self.ring) == 1
        self.arena.close()

    def while_stopped(self):
        slots = self.ring._state().slots
        for status in slots.statuses():
            if status.published and status.sequence == 0:
                assert slots.memory[status.slot, : FIELDS["head"].nbytes].view("f4").all()
        Scanner(self.arena._ref.session()).scan_round()
        for number in (2, 3):
            write_bad(self.ring, number)
            assert read_masked(self.ring) == number
        assert not len(self.ring)

    def afterwards(self, killed):
        self.while_stopped()
        assert_all_slots_are_free(self.ring)
        assert self.dumped() in ([{1}, {2}, {1, 2}] if killed else [{1}])


class MaskingUnderTheGuard(MaskScene):
    """Wherever the guard is stopped or killed, the reader masks and the dump has the original."""

    def act(self, arm):
        session = self.arena._ref.session()
        scanner = Scanner(session)
        assert session.become_guard()
        arm()
        scanner.scan_round()

    def while_stopped(self):
        assert read_masked(self.ring) == 1

    def afterwards(self, killed):
        if len(self.ring):
            self.while_stopped()
        assert self.dumped() == {1}
        envs = {event.env for event in self.arena.guard_events()}
        assert envs == set(BAD_ENVS) or (killed and envs == {BAD_ENVS[0]})
        assert_all_slots_are_free(self.ring)
