"""Ten times the rows, the writers or the fields, in each kind of replay buffer.

Nothing may grow faster than its work. The quick set has small buffers, and shows only the figure
that is nearest to that bound.
"""

import contextlib
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest

import shmbuf
from bench.lines import Line
from bench.run import OURS, allocate
from bench.timing import Turn, timed

pytestmark = [
    pytest.mark.usefixtures("one_core"),
    pytest.mark.skipif(not hasattr(shmbuf.Arena, "backing"), reason="this release has one kind"),
]

USUAL, SLACK, BATCH, STEP = "the usual", 1.5, 256, 128
OPTIONS = {"guard": False, "backing": "shm", "reserve": 0}
KINDS = {
    "fixed": {},
    "pooled": {"pooled": True},
    "elastic": {"min_capacity": 1024},
    "compressed": {"min_capacity": 1024},
}
# What has ten times the work to do. The rest has none more.
MORE_WORK = {
    "rows": {"allocate", "save", "memory"},
    "writers": {"stats", "save"},
    "fields": {"allocate", "attach", "add", "sample", "save", "memory"},
}


class Shape(NamedTuple):
    rows: int
    writers: int
    fields: int = 4


def specs_of(kind, shape):
    """Each field has 128 bytes. One in four is compressed, where any is."""
    fields = {
        f"x{place}": shmbuf.Field(32, compress=kind == "compressed" and place % 4 == 0)
        for place in range(shape.fields)
    }
    return {"replay": shmbuf.ReplaySpec(fields, shape.rows, writers=shape.writers, **KINDS[kind])}


def turns_of(stack, kind, shape, path):
    """A full buffer that all its lanes have written, and a turn for each figure."""
    specs = specs_of(kind, shape)
    arena = stack.enter_context(allocate(specs, **OPTIONS))
    handles = [arena.replay(lane=lane) for lane in range(shape.writers)]
    numbers = np.pad(np.arange(1, STEP + 1, dtype=np.float32)[:, None], [(0, 0), (0, 31)])
    rows = {name: numbers + place for place, name in enumerate(specs["replay"].fields)}
    for turn in range(shape.rows // STEP * 9 // 8):
        handles[turn % shape.writers].add(rows)
    replay, one = handles[0], {name: array[:1] for name, array in rows.items()}
    assert len(replay) > 0.9 * shape.rows

    def check(batch):
        assert (batch[f"x{shape.fields - 1}"] == batch["x0"] + shape.fields - 1).all()
        assert (batch["x0"][:, 0] >= 1).all()

    def attach():
        with shmbuf.attach(arena.name) as peer:
            assert len(peer.replay()) > 0.9 * shape.rows

    def save():
        arena.save(path)
        os.unlink(path)

    file = os.path.join(arena.directory, f"shmbuf.{arena.name}")
    return {
        "allocate": timed(lambda: allocate(specs, **OPTIONS).close(), 1),
        "attach": timed(attach, 4),
        "add": timed(partial(replay.add, one), 500),
        "sample": timed(partial(replay.sample, BATCH), 20, check),
        "stats": timed(arena.stats, 10),
        "save": timed(save, 1),
        "memory": Turn(lambda: 512 * os.stat(file).st_blocks),
    }


@pytest.mark.parametrize("more", MORE_WORK)
@pytest.mark.parametrize("kind", KINDS)
def test_growth(run, race, tmp_path, kind, more):
    writers, wanted = (8, 160 * 1024) if run.full else (2, 5 * 1024)
    step = 10 * writers * STEP
    rows = run.fit(lambda n: specs_of(kind, Shape(11 * n, writers)), wanted, copies=3, step=step)
    usual = Shape(rows, writers)
    shapes = {OURS: usual._replace(**{more: 10 * getattr(usual, more)}), USUAL: usual}
    with contextlib.ExitStack() as stack:
        turns = {
            (what, name): turn
            for name, shape in shapes.items()
            for what, turn in turns_of(stack, kind, shape, tmp_path / "snapshot").items()
        }
        figures = race.times(turns, run.few_rounds)
    lines = [
        Line.of(
            f"Ten times the {more}, {kind}: {what}",
            {name: figures[what, name] for name in shapes},
            unit="B" if what == "memory" else "s",
            within=SLACK * (10 if what in MORE_WORK[more] else 1),
            size=f"{usual.rows:,} rows, {usual.writers} writers and {usual.fields} fields",
            reduced=rows < wanted,
        )
        for what in dict.fromkeys(what for what, _ in turns)
    ]
    race.record(*lines if run.full else [max(lines, key=lambda line: line.ratio / line.within)])
