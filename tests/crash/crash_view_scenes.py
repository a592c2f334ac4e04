"""Scenes for a ring's views that outlive their block: the victim keeps them."""

import contextlib

from crash_scenes import FIELDS, PATIENCE, Scene, drain, numbers_in, write_rollout

from shmbuf import RingSpec, Timeout


class KeepingViews(Scene):
    """The victim withholds a slot, and copies out of it to withhold the next."""

    spec = RingSpec(FIELDS, slots=3)

    def __init__(self, stack):
        super().__init__(stack)
        self.ring = self.arena.ring()
        assert drain(self.ring) == []
        for number in (1, 2, 3):
            write_rollout(self.ring, number)

    def act(self, arm):
        kept = []
        arm()
        with contextlib.suppress(Timeout):
            while True:
                with self.ring.read(timeout=0) as slot:
                    kept.append((slot.sequence + 1, dict(slot)))
        assert all(numbers_in(views) == number for number, views in kept), "a kept view changed"

    def while_stopped(self):
        drain(self.ring)
        for number in range(10, 16):
            write_rollout(self.ring, number)
            assert drain(self.ring) == [number]

    def afterwards(self, killed):
        self.while_stopped()
        for _ in range(self.spec.slots):
            write_rollout(self.ring, 20, PATIENCE)
        stats = self.arena.stats()["buffer"]
        assert stats.written == stats.read + stats.dropped + stats.held
        assert stats.dropped <= killed


class KeepingAWritersViews(Scene):
    """The victim writes through a slice after its block."""

    spec = RingSpec(FIELDS, slots=2)

    def __init__(self, stack):
        super().__init__(stack)
        self.ring = self.arena.ring()

    def act(self, arm):
        arm()
        with self.ring.write(timeout=0) as slot:
            head = slot["head"][:]
        head += 1

    def afterwards(self, killed):
        write_rollout(self.ring, 1)
        assert sorted(drain(self.ring)) in ([1], [0, 1])
