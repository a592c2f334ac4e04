"""Scenes for an elastic buffer: a writer that grows it, and a monitor that shrinks it."""

import dataclasses
import os
from unittest import mock

import numpy as np
from crash_scenes import AddingEpisodes
from elastic_kit import UNBOUNDED, let_grow, look, vise

from shmbuf import Field
from shmbuf.arena.memory_monitor import MemoryMonitor
from shmbuf.budget.growth import Cushion
from shmbuf.format import geometry

LEAST, WIDTH = 16, 1024


class Growing(AddingEpisodes):
    """The victim grows the rows and the log. Each row has pages of its own, so a punch shows."""

    spec = dataclasses.replace(
        AddingEpisodes.spec,
        fields={**AddingEpisodes.spec.fields, "wide": Field(WIDTH), "next_wide": Field(WIDTH)},
        capacity=1200,
        pooled=True,
        min_capacity=LEAST,
        episodes=dataclasses.replace(AddingEpisodes.spec.episodes, mean_length=3),
    )
    STEP = 7

    def __init__(self, stack):
        self.limit = stack.enter_context(vise(stepped=True))
        stack.enter_context(mock.patch.object(geometry, "_PLANNED_FINALS_BYTES", 0))
        super().__init__(stack)
        self.at_first = self.resident()
        self.add(self.replay, 1, 30)

    def widened(self, values):
        return np.repeat(values[:, None], WIDTH, axis=1)

    def rows(self, ids):
        rows = super().rows(ids)
        for name in ("", "next_"):
            rows[f"{name}wide"] = self.widened(rows[f"{name}value"])
        return rows

    def check(self, batch):
        super().check(batch)
        for name in ("", "next_"):
            assert (batch[f"{name}wide"] == self.widened(batch[f"{name}value"])).all(), "punched"

    def resident(self):
        return 512 * os.fstat(self.arena._ref.session().segment.descriptor).st_blocks

    def shrink(self):
        self.limit.set(0)
        look(self.arena)
        self.limit.set(UNBOUNDED)

    def grow(self, kept=60):
        let_grow(self.replay)
        end = self.add(self.replay, 1, 120)
        self.check_holds(1, end - kept, end)

    def while_stopped(self):
        self.grow()
        self.shrink()
        self.held()
        self.grow()

    def afterwards(self, killed):
        self.held()
        self.grow()
        self.shrink()
        end = self.add(self.arena.replay(lane=0), 0, 3 * LEAST)
        self.check_holds(0, end - LEAST // 2, end)
        self.shrink()
        assert self.resident() <= self.at_first + (128 << 10), "lost memory"


class Compressing(Growing):
    """The wide values are mostly one background, so most of their entries depend on a key."""

    spec = dataclasses.replace(
        Growing.spec, fields={**Growing.spec.fields, "wide": Field(WIDTH, compress=True)}
    )

    def widened(self, values):
        wide = np.tile(np.random.default_rng(0).random(WIDTH, np.float32), (len(values), 1))
        wide[:, : WIDTH // 8] *= values[:, None]
        return wide


class Shrinking(Growing):
    """The victim is the monitor. While it is stopped, the survivor grows into what it retired."""

    def act(self, arm):
        self.limit.set(0)
        monitor = MemoryMonitor(self.arena._ref.session(), Cushion(), None, None)
        arm()
        monitor.native.look()

    def while_stopped(self):
        self.grow(kept=LEAST // 2)  # it cannot grow into what the victim is punching
