"""A kind of buffer needs only its own module and its rows in the tables. This file is one."""

from dataclasses import dataclass

import numpy as np
import pytest

import shmbuf
from shmbuf.buffers.base import BufferState
from shmbuf.buffers.kinds import STATES
from shmbuf.format.layout import needs_of
from shmbuf.format.regions import Needs
from shmbuf.format.snapshot import Record
from shmbuf.persistence.saving import SAVERS
from shmbuf.persistence.slots import LOADERS
from shmbuf.spec.specs import KINDS, Spec

COUNTS_RECORD = 99


@dataclass(frozen=True)
class CountersSpec(Spec):
    count: int


@needs_of.register
def counters_needs(spec: CountersSpec, specs):
    return Needs({"counts": 8 * spec.count}, 8 * spec.count, (spec.count, "counters"))


class CountersState(BufferState):
    @property
    def counts(self):
        return self.segment.array(self.layout.regions["counts"], np.int64)

    def stats(self):
        return {"capacity": self.spec.count, "held": np.count_nonzero(self.counts)}

    def save(self, writer):
        writer.write(Record(COUNTS_RECORD, self.layout.index), [self.counts])

    def load(self, record, reader):
        reader.read_into(self.counts)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(KINDS, "counters", CountersSpec)
    monkeypatch.setitem(STATES, "counters", CountersState)
    monkeypatch.setitem(SAVERS, "counters", lambda writer, state, timeout: state.save(writer))
    monkeypatch.setitem(LOADERS, "counters", CountersState.load)


def test_it_is_planned_attached_counted_saved_and_restored(tmp_path):
    specs = {"hits": CountersSpec(5), "policy": shmbuf.WeightsSpec({"w": shmbuf.Field()})}
    assert "5 counters of 8 B" in str(shmbuf.plan(specs))
    with shmbuf.allocate(None, specs) as arena, shmbuf.attach(arena.name) as peer:
        CountersState.of(peer._ref.session(), "hits").counts[:2] = 7, 9
        assert (arena.stats()["hits"].kind, arena.stats()["hits"].held) == ("counters", 2)
        arena.save(tmp_path / "saved")
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        assert CountersState.of(arena._ref.session(), "hits").counts.tolist() == [7, 9, 0, 0, 0]
