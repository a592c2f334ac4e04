"""Scenes for a reader of a store, from under which rows leave the cache or the disk."""

import tempfile
from pathlib import Path

import numpy as np
from processes import eventually
from store.disk_kit import (
    add_steps,
    assert_true_rows,
    leave_on_disk,
    segments,
    small_segments,
    spec_of,
    storage_of,
)

import shmbuf
from shmbuf import Field
from shmbuf.guard.settings import write_settings

STEPS = 60
MUTABLE = {"kept": Field(mutable=True), "changed": Field(mutable=True)}
STACKED = {"store_once": True, "mean_length": 5, "stack": {"obs": 2}}


class Evicting:
    """The cache is overwritten while the victim is stopped. It must get the very same rows, and
    report nothing of what it saw in between."""

    spec, on_disk_at_first = spec_of(STEPS, extra=MUTABLE), 0.5
    scanned_bytes = 0  # as a guard, which only the victim is

    def __init__(self, stack):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with small_segments():
            self.arena = stack.enter_context(
                shmbuf.allocate("run", {"replay": self.spec}, store=self.folder / "store")
            )
        add_steps(self.arena, STEPS)
        self.expected = [dict(batch) for batch in self.read()]
        leave_on_disk(self.arena, self.on_disk_at_first)
        write_settings(self.arena._ref.session().segment, shmbuf.Guard(dump_dir=self.folder))

    def read(self):
        replay = self.arena.replay(seed=1)
        yield replay.sample(20)
        yield replay.sample(2, n_step=3)
        if "kept" in self.spec.fields:
            replay.update(np.arange(20, 40), {"changed": np.arange(20, 40)})
        storage_of(self.arena).native.scan_ahead(self.scanned_bytes)
        yield replay.get(np.arange(20, 40))

    def act(self, arm):
        arm()
        self.scanned_bytes = 1 << 20
        for batch, expected in zip(self.read(), self.expected, strict=True):
            assert all(np.array_equal(batch[name], expected[name]) for name in expected)

    def while_stopped(self):
        leave_on_disk(self.arena)

    def afterwards(self, killed):
        assert self.arena.guard_events() == []
        batch = self.arena.replay().get(np.arange(20, 40))
        assert all(np.array_equal(batch[name], array) for name, array in self.expected[-1].items())


class EvictingAll(Evicting):
    on_disk_at_first = 0


class EvictingCompressed(Evicting):
    spec = spec_of(STEPS, 256, compress=True, episodes=STACKED)


class EvictingUnderASave(EvictingCompressed):
    def act(self, arm):
        arm()
        self.arena.save(self.folder / "snapshot")

    def afterwards(self, killed):
        if not killed:
            with shmbuf.restore("copy", self.folder / "snapshot", guard=False) as copy:
                batch = copy.replay().get(np.arange(20, 40))
            assert all(np.array_equal(batch[k], array) for k, array in self.expected[-1].items())


class Deleting(Evicting):
    """Every segment that the victim has chosen from is deleted while it is stopped."""

    spec, on_disk_at_first = spec_of(STEPS, 256, compress=True), 1

    def read(self):
        replay = self.arena.replay(seed=1)
        return replay.sample(20), replay.sample(2, n_step=3), replay.get(np.arange(20, 23))

    def act(self, arm):
        arm()
        for batch in self.read():
            assert_true_rows(self.spec, batch)

    def while_stopped(self):
        old = segments(self.folder / "store")
        for _ in range(4):
            add_steps(self.arena, STEPS)
            leave_on_disk(self.arena)
        eventually(lambda: not any(path.exists() for path in old))

    def afterwards(self, killed):
        assert self.arena.guard_events() == []
        assert_true_rows(self.spec, self.arena.replay().sample(50))
