"""The plan has room for a writer so slow that each of its steps is written alone."""

import numpy as np
import pytest
from crashing_run import keeper_of
from store_kit import opened

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec
from shmbuf.support.deadline import Deadline

OBS = Field(9, "uint8")
FIELDS = {"obs": OBS, "next_obs": OBS, "reward": Field(), "done": Field(dtype="bool")}
ONCE = Episodes(terminated="done", truncated=None, store_once=True)


@pytest.mark.parametrize(
    "options", [{}, {"episodes": ONCE, "priority": Priority()}], ids=["plain", "once"]
)
def test_a_step_takes_no_more_disk_than_was_planned(tmp_path, options):
    def needed(capacity):
        specs = {"replay": ReplaySpec(FIELDS, capacity, **options)}
        store = shmbuf.plan(specs, store=tmp_path, max_disk="1GiB").to_dict()["store"]
        return store["needed_bytes"] - store["checkpoint_bytes"]

    step = {name: np.zeros((1, *field.shape), field.dtype) for name, field in FIELDS.items()}
    with opened({"replay": ReplaySpec(FIELDS, 100, **options)}, tmp_path) as arena:
        for _ in range(8):
            arena.replay().add(step, priority=1 if options else None)
            keeper_of(arena).flush(Deadline(60))
        written = arena.replay()._storage().lane(0).written
        taken = sum(path.stat().st_size for path in tmp_path.glob("0/0.*")) / written
    assert 80 < taken <= (needed(4_000_000) - needed(3_000_000)) / 1_000_000
