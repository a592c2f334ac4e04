"""Scenes for write-back and for shared priorities, on fixed, pooled and elastic buffers.

While the victim is stopped, the survivor works on the same rows. In the scenes that displace, it
then laps them, or gives their memory back and grows again, and works on their successors.
"""

import dataclasses
import mmap
import os
import signal
import tempfile
from functools import partial

import numpy as np
import pytest
from crash_scenes import PATIENCE
from crash_victim import Victim, at_crash_point, shared_numbers
from elastic_kit import UNBOUNDED, let_grow, look, vise

import shmbuf
from shmbuf import Field, ReplaySpec
from shmbuf.buffers.replay.row_range import RowRange

ROWS = 48
WIDTH = 1024  # so that each row and each update has pages of its own, and a punch shows
KINDS = {"fixed": {}, "pooled": {"pooled": True}, "elastic": {"min_capacity": 4}}
TARGETS = [1, 2]


class Replaying:
    def __init__(self, stack, kind="fixed", displaces=False):
        self.kind, self.displaces = kind, displaces
        self.limit = stack.enter_context(vise(stepped=True))
        spec = dataclasses.replace(self.spec, **KINDS[self.kind])
        self.arena = stack.enter_context(shmbuf.allocate("run", {"buffer": spec}, cushion=0))
        self.replay = self.arena.replay(seed=1)
        self.at_first = self.resident()
        self.add(ROWS)

    def resident(self):
        return 512 * os.fstat(self.arena._ref.session().segment.descriptor).st_blocks

    def ids(self):
        return np.concatenate([chunk.ids for chunk in self.replay.export(fields="id")])

    def shrink(self):
        self.limit.set(0)
        look(self.arena)
        self.limit.set(UNBOUNDED)
        let_grow(self.replay)

    def displace(self):
        if self.kind == "elastic":
            self.shrink()
        self.add(2 * ROWS)
        assert self.ids().min() >= ROWS


@dataclasses.dataclass(frozen=True)
class Variant:
    """A scene with its options, and a name for the report of a failure."""

    scene: type
    kind: str
    displaces: bool

    @property
    def __name__(self):
        return f"{self.scene.__name__}, {self.kind}{', displaced' * self.displaces}"

    def __call__(self, stack):
        return self.scene(stack, self.kind, self.displaces)


def _variants(*scenes):
    ways = [("fixed", False), *((kind, True) for kind in KINDS)]
    return [Variant(scene, *way) for scene in scenes for way in ways]


def _values(ids, version, names=("left", "right")):
    numbers = 10 * np.asarray(ids, np.float32) + version
    return dict.fromkeys(names, np.repeat(numbers[:, None], WIDTH, axis=1))


def _versions(batch, name):
    """Each value names its row, so one that is torn or on the wrong row shows."""
    assert (batch[name] == batch[name][:, :1]).all(), "a mix of old and new"
    assert (batch[name][:, 0] // 10 == batch.ids).all(), "another row's value"
    return batch[name][:, 0] % 10


class Updating(Replaying):
    """The victim takes `left` and `right` from version 1 to 2. The survivor updates `other`."""

    spec = ReplaySpec(
        {"id": Field(dtype="int64")}
        | {name: Field(WIDTH, mutable=True) for name in ("left", "right", "other")},
        ROWS,
    )

    def __init__(self, stack, *options):
        super().__init__(stack, *options)
        assert self.replay.update(TARGETS, _values(TARGETS, 1)) == 0
        self.others, self.least = {}, dict.fromkeys(TARGETS, 1)
        self.returned = shared_numbers(1)

    def add(self, count):
        ids = self.replay.added + np.arange(count)
        self.replay.add({"id": ids, **_values(ids, 0, ("left", "right", "other"))})

    def act(self, arm):
        arm()
        late = self.replay.update(TARGETS, _values(TARGETS, 2))
        assert self.displaces or not late
        self.returned[0] = 1

    def check(self):
        """No version goes back, and only the victim's targets can have moved on."""
        batch = self.replay.get(self.ids())
        versions = zip(
            *(_versions(batch, name) for name in ("left", "right", "other")), strict=True
        )
        for row, (left, right, other) in zip(batch.ids.tolist(), versions, strict=True):
            assert left == right, "half an update"
            assert other == self.others.get(row, 0), "the survivor's update was undone"
            least = max(self.least.get(row, 0), 2 * self.returned[0] * (row in TARGETS))
            assert least <= left <= (2 if row in TARGETS else least)
            self.least[row] = left

    def update_all(self, version):
        """Returns how many rows refused."""
        refused = 0
        for row in self.ids().tolist():
            if self.replay.update([row], _values([row], version, ["other"])):
                refused += 1
            else:
                self.others[row] = version
        self.check()
        return refused

    def while_stopped(self):
        self.check()
        assert self.update_all(3) <= 1, "it holds more than one row"
        if self.displaces:
            self.displace()
            self.check()
            assert self.update_all(4) <= 1, "it holds more than one row"

    def afterwards(self, killed):
        self.check()
        if killed and self.displaces:
            self.displace()
            self.check()
        assert self.update_all(5) == 0, "a row stays held"
        storage = self.replay._state().storage
        journals = storage.region("journals", "uint64").reshape(storage.updates.journals, -1)
        assert not journals[:, :2].any(), "a journal stays taken"
        if self.kind == "elastic":
            self.shrink()
            assert self.resident() <= self.at_first + (128 << 10), "lost memory"


class Recovering(Updating):
    """The victim first finishes the update of a peer that died with it half copied."""

    def __init__(self, stack, *options):
        super().__init__(stack, *options)
        arm = partial(at_crash_point, "update.half_copied", signal.SIGKILL, 1, lambda name: None)
        assert Victim(lambda: self.act(arm)).wait() == signal.SIGKILL
        self.least[TARGETS[0]] = 2


class Reading(Updating):
    """The victim reads, and the survivor updates what it is copying."""

    def act(self, arm):
        arm()
        batch = self.replay.sample(2, timeout=PATIENCE)
        assert (_versions(batch, "left") == _versions(batch, "right")).all(), "half an update"

    def while_stopped(self):
        if self.displaces:
            self.displace()
        ids = self.ids()
        assert self.replay.update(ids, _values(ids, 2)) == 0
        self.least = dict.fromkeys(ids.tolist(), 2)


class Saving(Reading):
    """The victim copies rows as they are stored: by id, as a dump does, and into a snapshot."""

    spec = dataclasses.replace(Updating.spec, priority=shmbuf.Priority(samplers=2))

    def __init__(self, stack, *options):
        super().__init__(stack, *options)
        self.path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "snapshot")

    def act(self, arm):
        arm()
        _versions(self.replay.get(TARGETS), "left")
        assert (
            not RowRange(self.replay._state().storage, 0, 0, ROWS).are_bad(np.array(TARGETS)).any()
        )
        self.arena.save(self.path)

    def afterwards(self, killed):
        super().afterwards(killed)
        if not killed:
            with shmbuf.restore("restored", self.path) as restored:
                for chunk in restored.replay().export():
                    assert (chunk["left"] // 10 == chunk["id"][:, None]).all(), "torn"


class Overslept(Reading):
    """The victim has drawn rows that are given back before it copies them."""

    fields = None  # with mutable ones, it copies a window at a time

    def __init__(self, stack):
        super().__init__(stack, "elastic", True)
        self.after_shrinking = None

    def act(self, arm):
        arm()
        self.replay.sample(200, fields=self.fields, timeout=PATIENCE)

    def while_stopped(self):
        self.shrink()
        self.after_shrinking = self.resident()

    def afterwards(self, killed):
        assert self.after_shrinking in (None, self.resident()), "it took the pages again"


class OversleptByColumn(Overslept):
    fields = "id"


class KeepingACell(Updating):
    """The victim is stopped while it copies an update to a row that is then given back."""

    def __init__(self, stack):
        super().__init__(stack, "elastic", True)
        self.while_held = None

    def given_back(self):
        return self.arena.stats()["buffer"].given_back_bytes

    def while_stopped(self):
        self.shrink()
        self.while_held = self.given_back(), self.resident()

    def afterwards(self, killed):
        if self.while_held is None:  # it came to its end without a stop
            return
        self.shrink()
        cell_bytes = self.replay._state().storage.updates[0]
        assert self.given_back() - self.while_held[0] == cell_bytes
        assert 0 < self.while_held[1] - self.resident() <= cell_bytes + 2 * mmap.PAGESIZE


class Sharing(Replaying):
    """The victim raises its targets' priorities from 2 to 4, beside two other ranks."""

    spec = ReplaySpec(
        {"id": Field(dtype="int64"), "wide": Field(WIDTH)},
        ROWS,
        priority=shmbuf.Priority(alpha=1, beta=1, epsilon=0, samplers=3),
    )

    def __init__(self, stack, *options):
        super().__init__(stack, *options)
        self.stack, self.returned = stack, shared_numbers(1)
        self.ranks = [self.replay, self.new_rank()]
        self.set(TARGETS, 2)
        self.allowed = {row: {2, 4} for row in TARGETS}
        self.check()

    def new_rank(self):
        self.attached = self.stack.enter_context(shmbuf.attach("run"))
        return self.attached.replay(seed=2)

    def add(self, count):
        rows = {"id": self.replay.added + np.arange(count), "wide": np.zeros((count, WIDTH))}
        self.replay.add(rows, priority=np.ones(count))

    def set(self, ids, priority):
        assert self.replay.update_priorities(ids, np.full(len(ids), priority)) == 0

    def act(self, arm):
        self.replay.sample(1)
        arm()
        late = self.replay.update_priorities(TARGETS, [4.0, 4.0])
        assert self.displaces or not late
        self.returned[0] = 1

    def seen_by(self, rank):
        batch = rank.sample(4000, fields="id", timeout=PATIENCE)
        return dict(zip(batch.ids.tolist(), np.rint(1 / batch.weights).tolist(), strict=True))

    def check(self):
        """The newest row keeps a priority of 1, which gives the weights their scale."""
        first, *others = map(self.seen_by, self.ranks)
        assert sorted(first) == self.ids().tolist(), "a row has lost its priority"
        assert all(other == first for other in others), "the ranks disagree"
        for row, priority in first.items():
            assert priority in self.allowed.get(row, {1}) - ({2} if self.returned[0] else set())

    def work_on(self, ids, priority):
        self.set(ids, priority)
        self.allowed |= {row: {priority, 4} if row in TARGETS else {priority} for row in ids}
        self.check()

    def while_stopped(self):
        self.check()
        with pytest.raises(shmbuf.ShmbufError, match="3 other live peers"):
            self.new_rank().sample(1)
        self.work_on(TARGETS, 3)
        if self.displaces:
            self.displace()
            self.work_on(self.ids()[:-1].tolist(), 3)

    def afterwards(self, killed):
        self.check()
        self.ranks.append(self.new_rank())  # in the victim's seat
        self.check()
        if killed and self.displaces:
            self.displace()
        self.work_on(self.ids()[:-1].tolist(), 5)


class Following(Sharing):
    """The victim is about to read a log when the survivor laps it there. It must miss nothing."""

    def __init__(self, stack, *options):
        super().__init__(stack, *options)
        self.ranks.pop()
        self.attached.close()
        self.allowed = {row: {2} for row in TARGETS} | {5: {6}}

    def act(self, arm):
        self.replay.sample(1)
        self.other = self.new_rank()  # which keeps the third seat
        self.other.update_priorities([5], [6.0])
        arm()
        self.replay.sample(1)
        seen = self.seen_by(self.replay)
        assert seen == self.seen_by(self.other), "the ranks disagree"
        assert seen.get(5, 6) == 6

    def while_stopped(self):
        self.work_on([7], 3)
        self.work_on([8] * 2000, 3)
        if self.displaces:
            self.displace()
            self.work_on(self.ids()[:-1].tolist(), 3)


UPDATING = _variants(Updating, Recovering)
READING = [Variant(Reading, kind, kind != "fixed") for kind in KINDS]
SAVING = [Variant(Saving, "fixed", True)]
SHARING = _variants(Sharing, Following)
