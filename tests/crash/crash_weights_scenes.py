"""Publishers and readers of weights, struck while pinned copies are being taken."""

import numpy as np
import pytest
from crash_scenes import PATIENCE, Publishing, numbers_in, rows_of
from crash_victim import die_after

import shmbuf
from shmbuf import _native
from shmbuf.format import words


def pinned(weights):
    pin = _native.WeightsPin(weights._state().native)
    pin.move_to_newest()
    return pin


def publish(weights, **changes):
    return weights.publish(rows_of(weights.version + 1) | changes, timeout=0)


class TakingPinnedCopies(Publishing):
    """Both spare copies are pinned. A reader that loses one must be able to finish at once."""

    def __init__(self, stack):
        super().__init__(stack)
        self.pins = []
        for _ in range(3):
            self.acknowledged[0] = publish(self.weights)
            self.pins.append(pinned(self.weights))

    def act(self, arm):
        assert self.weights.version == 5
        arm()
        for _ in range(2):
            self.acknowledged[0] = publish(self.weights)

    def while_stopped(self):
        super().while_stopped()
        arrays = rows_of(0)
        assert self.weights.read_into(arrays, timeout=0) == numbers_in(arrays)

    def afterwards(self, killed):
        """A version that the victim only stamped holds other numbers than its successor's."""
        self.while_stopped()
        self.pins.clear()
        version = self.weights.publish(rows_of(-1), timeout=0)
        read = self.weights.read(timeout=0)
        assert (read[0], numbers_in(read[1])) == (version, -1)


class LosingItsCopy(Publishing):
    """An earlier reader has the other spare copy, so the victim's is overwritten under it."""

    def __init__(self, stack):
        super().__init__(stack)
        self.senior = pinned(self.weights)
        publish(self.weights)

    def act(self, arm):
        arrays = rows_of(0)
        assert self.weights.version == 3
        arm()
        assert self.weights.read_into(arrays, timeout=0) == numbers_in(arrays)

    def while_stopped(self):
        for _ in range(3):
            self.senior.renew()
            publish(self.weights)

    def afterwards(self, killed):
        self.while_stopped()
        version, arrays = self.weights.read(timeout=0)
        assert version == numbers_in(arrays) == self.weights.version


class LosingItsCopyToADeadPublisher(LosingItsCopy):
    """The victim's copy is left half written, here by a publish that is refused half way."""

    def while_stopped(self):
        publish(self.weights)
        self.senior.renew()

        def refused():
            with pytest.raises(shmbuf.SchemaError):
                publish(self.weights, tail=np.full(3, 1e300))

        die_after(refused)


class ReadingAsTheGuardComes(LosingItsCopy):
    """A publisher that has not seen the guard commits a bad version after the victim has begun."""

    def __init__(self, stack):
        super().__init__(stack)
        self.guard_words = self.weights._state().segment.findings
        self.guard_words[words.GUARD_MODE] = words.GUARD_QUARANTINE

    def act(self, arm):
        arrays = rows_of(0)
        assert self.weights.version == 3
        arm()
        try:
            assert self.weights.read_into(arrays, timeout=PATIENCE) == numbers_in(arrays)
        except shmbuf.BadValue:
            assert numbers_in(arrays) == 0

    def while_stopped(self):
        self.guard_words[words.GUARD_MODE] = words.GUARD_OFF
        publish(self.weights, value=np.nan)
        self.guard_words[words.GUARD_MODE] = words.GUARD_QUARANTINE
        self.senior.renew()
        with pytest.raises(shmbuf.BadValue):
            publish(self.weights, value=np.inf)

    def afterwards(self, killed):
        assert publish(self.weights) == numbers_in(self.weights.read(timeout=0)[1])


PUBLISHING = [Publishing, TakingPinnedCopies]
READING = [LosingItsCopy, LosingItsCopyToADeadPublisher, ReadingAsTheGuardComes]
