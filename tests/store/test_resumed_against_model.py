"""Random histories with checkpoints, kills and resumes, each compared with the naive model."""

import copy
import dataclasses
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule, run_state_machine_as_test
from store_kit import Owner, wait_until_durable

import shmbuf

sys.path.append(str(Path(__file__).parents[1] / "buffers" / "replay"))
import test_against_model as plain
from test_against_model import little_room_for_finals  # noqa: F401

REMEMBERED = ("model", "top_certain", "top_possible")


def all_rows(model):
    return [row for envs in model.history for rows in envs for row in rows]


class ResumedMachine(plain.ReplayMachine):
    """The owner is a child that does nothing else, so that it can be killed at any time."""

    owner = None

    @initialize(seed=plain.seeds)
    def allocate(self, seed):
        super().allocate(seed)
        specs = dict(self.arena.specs)
        self.close()
        replay = dataclasses.replace(specs["replay"], pooled=True, min_capacity=None)
        self.specs = specs | {"replay": replay}
        self.elastic, self.told_of_evictions, self.model.pool = False, True, None
        self.disk = tempfile.mkdtemp()
        self.store, self.checkpoints, self.last = os.path.join(self.disk, "0"), [], None
        self.resume(None)

    def teardown(self):
        super().teardown()
        if self.owner:
            self.owner.kill()
            shutil.rmtree(self.disk)

    def resume(self, resume):
        options = {"store": self.store, "resume": resume, "max_disk": "64MiB"}
        self.owner = Owner("run", self.specs, guard=False, cushion=0, **options)
        self.adopt(shmbuf.attach("run"))
        for lane in range(self.model.lanes):
            self.model.settle(lane)

    def state(self):
        return copy.deepcopy({name: getattr(self, name) for name in REMEMBERED})

    def stop(self, killed):
        if killed:
            self.owner.kill()
        else:
            self.owner.close()
            self.last = self.state()
        self.close()

    def new_row(self, *arguments):
        row = super().new_row(*arguments)
        leaf = None if row.priority is None else row.priority**0.5
        row.as_added = dataclasses.replace(row, leaf=leaf)
        return row

    @rule()
    def checkpoint(self):
        self.last = self.state()
        self.checkpoints = [*self.checkpoints[-1:], (self.arena.checkpoint(), self.last)]

    @precondition(lambda self: self.checkpoints)
    @rule(older=st.booleans(), killed=st.booleans())
    def go_back(self, older, killed):
        self.stop(killed)
        del self.checkpoints[1 if older else 2 :]
        number, self.last = self.checkpoints[-1]
        vars(self).update(copy.deepcopy(self.last))
        self.resume(number)

    @rule()
    def save_and_restore(self):
        self.stop(killed=False)
        self.resume("latest")

    @rule()
    def crash(self):
        wait_until_durable(self.arena)
        self.stop(killed=True)
        saved = {row.id: row for row in all_rows(self.last["model"])} if self.last else {}
        for row in all_rows(self.model):
            then = saved.get(row.id, row.as_added)
            row.obs, row.reward, row.leaf = then.obs, then.reward, then.leaf
        self.top_certain = self.last["top_certain"] if self.last else 0.0
        self.resume("latest")

    @rule()
    def restore_into_a_new_store(self):
        self.stop(killed=False)
        source, self.store = self.store, tempfile.mkdtemp(dir=self.disk)
        shmbuf.restore(None, source, store=self.store, guard=False, cushion=0).close()
        self.checkpoints, self.last = [], self.state()
        self.resume("latest")
        self.age_out(0)


@pytest.mark.parametrize("examples", [1, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_every_feature_survives_checkpoints_and_resumes(examples):
    examples = int(os.environ.get("SHMBUF_TEST_EXAMPLES", examples))
    chosen = settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate])
    run_state_machine_as_test(ResumedMachine, settings=chosen)
