"""The role that saves the live arena, and checks what a restore then gives."""

import os

import content
import numpy as np
from combination import KEY, SHARES
from content import Marks, ranks_disagree, undone_updates
from replay_roles import MOST_SAMPLED, Rank, Updater
from roles import Role

import shmbuf


class Saver(Role):
    """Restores what is at the path, whether or not a save was struck.

    A snapshot has every row, update and priority that was acknowledged before it was begun.
    """

    is_slow = True

    def prepare(self):
        self.path = os.path.join(self.scratch, "snapshot")

    def step(self):
        if self.tally.in_save and os.path.exists(self.path):
            self.check({})
        at_least = {key: self.arena.replay(key).added for key in self.keys(shmbuf.ReplaySpec)}
        at_least |= {key: self.arena.weights(key).version for key in self.keys(shmbuf.WeightsSpec)}
        self.before = {
            kind: [Marks(tally.marks).copy() for tally in self.tallies.get(kind, ())]
            for kind in (Updater, Rank)
        }
        self.tally.in_save = 1
        self.call(self.arena.save, self.path, timeout=self.timeout)
        self.tally.in_save = 0
        self.check(at_least)

    def keys(self, kind):
        return [key for key, spec in self.stage.specs.items() if isinstance(spec, kind)]

    def check(self, at_least):
        with shmbuf.restore(None, self.path, directory=self.scratch, guard=False) as restored:
            wrong = self.wrong_rows(restored, is_fresh=bool(at_least)) + self.wrong_slots(restored)
            for key, least in at_least.items():
                found = (
                    restored.weights().version if key == "policy" else restored.replay(key).added
                )
                if found < least:
                    print(f"The snapshot of {key!r} has come to {found}, and not to {least}")
                    wrong += 1
        self.tally.wrong_in_snapshots += wrong
        self.tally.snapshots += 1

    def wrong_rows(self, restored, is_fresh):
        rows, wrong = self.stage.rows, 0
        for source, key in enumerate(key for key in SHARES if key in self.stage.specs):
            held = 0
            for chunk in restored.replay(key).export():
                wrong += np.count_nonzero(rows.wrong_transitions(chunk, source))
                wrong += not self.combination.episodes and rows.gaps(chunk.ids)
                held += len(chunk.ids)
                if is_fresh and key == KEY:
                    wrong += undone_updates(chunk, chunk.ids, self.before[Updater])
            wrong += not self.combination.episodes and held != len(restored.replay(key))
        if is_fresh and self.before[Rank] and not self.combination.pacing:
            wrong += self.lost_priorities(restored.replay(KEY))
        return wrong

    def lost_priorities(self, replay):
        return any(True for _ in replay.export(fields="id")) and ranks_disagree(
            replay.sample(MOST_SAMPLED, fields="id", timeout=30),
            lambda ids: sum(marks.get(ids) for marks in self.before[Rank]) > 0,
            self.combination.first_priorities,
        )

    def wrong_slots(self, restored):
        wrong = 0
        for ring in map(restored.ring, self.keys(shmbuf.RingSpec)):
            while len(ring):
                with ring.read(timeout=0) as slot:  # its last value may be the injected NaN
                    wrong += (slot["obs"].ravel()[:-1] != content.tags_of(slot["attempt"])).any()
        for weights in map(restored.weights, self.keys(shmbuf.WeightsSpec)):
            if weights.version:
                wrong += len(np.unique(list(weights.read(timeout=0)[1].values()))) != 1
        return wrong
