"""The writers and readers of rings and of weights."""

import time

import content
import numpy as np
from combination import POLICY
from roles import Role

import shmbuf


def _is_poisoned(attempt):
    return content.ENDS[content.tags_of(attempt)]


def _steps_of(attempt):
    """Those after the last that is filled are zero. One rollout in four has none."""
    return np.where(np.arange(64) < attempt % 4 * 16, attempt, 0)


class DroppingWriter(Role):
    key, bursts = "dropping", True

    def prepare(self):
        self.ring = self.arena.ring(self.key)

    def step(self):
        self.call(self.write)

    def write(self):
        tally = self.tally
        tally.attempts += 1
        poisoned = self.quarantine and _is_poisoned(tally.attempts)
        steps, clear = _steps_of(tally.attempts), self.random.random() < 3 / 4
        with self.ring.write(timeout=self.timeout, clear=clear) as self.lease:
            slot = self.lease
            slot["writer"][...], slot["attempt"][...] = self.number, tally.attempts
            slot["acknowledged"][...] = tally.acknowledged
            for env in range(len(slot["obs"])):
                slot["obs"][env] = content.tags_of(tally.attempts)
            if filled := np.count_nonzero(steps) if clear else len(steps):
                slot["steps"][:filled] = steps[:filled]
            old_view = slot["obs"][1:] if self.random.random() < 1 / 4 else np.empty(0)
            if not self.combination.aimed and self.random.random() < 1 / 8:
                time.sleep(0.002)  # so that many faults strike a writer that holds a slot
            if poisoned:
                slot["obs"][-1, -1] = np.nan
        masks = self.ring.spec.on_bad == "mask" and self.combination.guard != "halt"
        tally.acknowledged += not poisoned or masks
        tally.poisoned += poisoned
        old_view[...] = -1  # which no reader may see


class BlockingWriter(DroppingWriter):
    key, waits_for = "blocking", ("BlockingReader",)


class DroppingReader(Role):
    key, waits_for, bursts = "dropping", ("DroppingWriter",), True

    def prepare(self):
        self.ring = self.arena.ring(self.key)
        self.kept = []  # views that have outlived their block, each with a copy

    def as_forked_child(self):
        self.check_kept()
        super().as_forked_child()
        self.check_kept()

    def check_kept(self):
        self.tally.torn += sum(view.tobytes() != copy for view, copy in self.kept)

    def step(self):
        self.check_kept()
        self.kept = [each for each in self.kept if self.random.random() < 0.7]
        tally = self.tally
        if tally.in_read:  # a reader that dies or is interrupted takes one rollout with it
            tally.excused[:] = [count + 1 for count in tally.excused]
        tally.in_read = 1
        try:
            with (
                self.refused_if_halted(),
                self.call(self.ring.read, timeout=self.timeout) as self.lease,
            ):
                self.check(self.lease)
        except shmbuf.ShmbufError:
            tally.in_read = 0
            raise
        tally.in_read = 0

    def check(self, slot):
        tally, writer, attempt = self.tally, int(slot["writer"]), int(slot["attempt"])
        tally.out_of_order += attempt <= tally.last_attempt[writer]
        tally.last_attempt[writer] = attempt
        self.check_none_lost(writer, int(slot["acknowledged"]))
        self.check_values(slot, attempt)
        tally.torn += (slot["steps"] != _steps_of(attempt)).any()
        if self.random.random() < 1 / 2:
            self.kept.append((view := slot["obs"][1:], view.tobytes()))
        tally.rollouts += 1

    def check_values(self, slot, attempt):
        self.count_faults((slot["obs"] != content.tags_of(attempt)).any(), slot["obs"])

    def check_none_lost(self, writer, acknowledged):
        pass


class BlockingReader(DroppingReader):
    key, waits_for = "blocking", ("BlockingWriter",)

    def check_none_lost(self, writer, acknowledged):
        tally = self.tally
        missing = acknowledged - tally.last_acknowledged[writer] - 1
        tally.lost += max(0, missing - tally.excused[writer])
        tally.last_acknowledged[writer] = acknowledged
        tally.excused[writer] = 0


class Masked:
    """A poisoned rollout comes too, with only its last env zeroed."""

    def check_values(self, slot, attempt):
        valid = np.ones(len(slot["obs"]), bool)
        valid[-1] = not (self.quarantine and _is_poisoned(attempt))
        wrong = (slot["obs"] != content.tags_of(attempt) * valid[:, None]).any()
        self.count_faults(wrong or (slot.valid != valid).any(), slot["obs"])
        self.tally.masked += not valid[-1]


class MaskedWriter(BlockingWriter):
    key, waits_for = "masked", ("MaskedReader",)


class MaskedReader(Masked, BlockingReader):
    key, waits_for = "masked", ("MaskedWriter",)


class MaskedDroppingWriter(DroppingWriter):
    key = "masked_dropping"


class MaskedDroppingReader(Masked, DroppingReader):
    key, waits_for = "masked_dropping", ("MaskedDroppingWriter",)


RINGS = {
    reader.key: {writer: 2, reader: 1}
    for writer, reader in (
        (BlockingWriter, BlockingReader),
        (DroppingWriter, DroppingReader),
        (MaskedWriter, MaskedReader),
        (MaskedDroppingWriter, MaskedDroppingReader),
    )
}


def _weight_arrays():
    return {name: np.zeros(f.shape, f.dtype) for name, f in POLICY.fields.items()}


class Publisher(Role):
    waits_for = ("Publisher",)

    def prepare(self):
        self.weights, self.arrays = self.arena.weights(), _weight_arrays()

    def step(self):
        if self.random.random() < 1 / 64:
            # It stands for a slow reader. Without one, no pinned copy would ever be taken.
            self.pin = shmbuf._native.WeightsPin(self.weights._state().native)
            self.pin.move_to_newest()
        value = self.random.getrandbits(24)
        for array in self.arrays.values():
            array[:] = value
        if poisoned := self.quarantine and self.random.random() < 1 / 32:
            self.arrays["second"][7] = np.nan
            self.tally.poisoned += 1
        try:
            self.tally.acknowledged = self.call(
                self.weights.publish, self.arrays, timeout=self.timeout
            )
            self.tally.bad_values += poisoned
        except shmbuf.BadValue:
            self.tally.errors += not poisoned


class WeightsReader(Role):
    def prepare(self):
        self.weights, self.arrays = self.arena.weights(), _weight_arrays()

    def step(self):
        self.check(self.arrays)  # also after a call that raised
        newest = max(tally.acknowledged for tally in self.tallies[Publisher])
        if self.random.random() < 2 / 3:
            version = self.call(self.weights.read_into, self.arrays, timeout=self.timeout)
        else:
            names = self.random.sample(list(POLICY.fields), 2)
            version, arrays = self.call(self.weights.read, fields=names, timeout=self.timeout)
            self.tally.torn += arrays.keys() != set(names)
            self.check(arrays)
        self.tally.lost += version < newest
        self.tally.weights += 1

    def check(self, named_arrays):
        arrays = list(named_arrays.values())
        self.count_faults(any((array != arrays[0][0]).any() for array in arrays), *arrays)
