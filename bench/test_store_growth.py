"""Ten times the segments, the rows, the writers, the buffers or the checkpoints, in a store.

Nothing may grow faster than its work. The quick set has small stores, and shows only the figure
that is nearest to that bound.
"""

import contextlib
import resource
import shutil
import tracemalloc
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
import pytest

import shmbuf
from bench.lines import Line
from bench.run import OURS, allocate, needs
from bench.timing import Turn, timed

pytestmark = [needs(shmbuf.allocate, "store"), pytest.mark.usefixtures("one_core")]

USUAL, SLACK, BATCH, FLOATS = "the usual", 1.5, 256, 64
USUAL_FILE_LIMIT = 1024
OPTIONS = {"guard": False, "backing": "shm", "reserve": 0}
UNITS = {"manifest": "B", "heap of a resume": "B"}
# What has ten times the work to do. The rest has none more.
_READING_ALL = {"resume", "inspect"}
MORE_WORK = {
    "segments": _READING_ALL | {"checkpoint", "clean-up"},
    "rows": _READING_ALL | {"heap of a resume"},
    "writers": _READING_ALL | {"stats", "manifest"},
    "buffers": _READING_ALL | {"checkpoint", "clean-up", "attach", "stats", *UNITS},
    "checkpoints": _READING_ALL | {"checkpoint", "manifest"},
}


class Shape(NamedTuple):
    rows: int
    writers: int
    segments: int = 64
    buffers: int = 1
    checkpoints: int = 4


def specs_of(shape):
    fields, priority = {"x": shmbuf.Field(FLOATS)}, shmbuf.Priority()
    spec = shmbuf.ReplaySpec(fields, shape.rows, writers=shape.writers, priority=priority)
    return {f"replay{number}": spec for number in range(shape.buffers)}


def open_store(shape, path):
    """Only a store of over 1 TiB has more than 64 segments. Smaller segments stand in here."""
    sizes = {"_SEGMENTS": shape.segments, "_LEAST_SEGMENT_BYTES": 1}
    with mock.patch.multiple("shmbuf.budget.disk", **sizes):
        return allocate(specs_of(shape), store=path, resume="latest", **OPTIONS)


def fill(shape, path):
    """All the lanes write in turn, and priorities change before each checkpoint."""
    count = shape.rows // shape.checkpoints // shape.writers
    rows = {"x": np.tile(np.arange(FLOATS, dtype=np.float32), (count, 1))}
    with open_store(shape, path) as arena:
        lanes = [[arena.replay(key, lane=n) for n in range(shape.writers)] for key in arena.specs]
        for _ in range(shape.checkpoints):
            for replays in lanes:
                for replay in replays:
                    replay.add(rows)
                replays[0].update_priorities(replays[0].last_ids[:1], [1.0])
            arena.checkpoint()
    assert len(list(path.glob("0/*.rows"))) > shape.segments // 2
    return {"x": rows["x"][:1]}


def turns_of(stack, shape, path):
    """A resumed store, whose rows are all on disk, and a turn for each figure."""
    from shmbuf.persistence.checkpoint.maker import CheckpointMaker
    from shmbuf.persistence.store.inspection import inspect_store

    one = fill(shape, path / "live")
    idle = shutil.copytree(path / "live", path / "idle")
    arena = stack.enter_context(open_store(shape, path / "live"))
    replay, held = arena.replay("replay0"), len(arena.replay("replay0"))
    assert held > 0.9 * shape.rows
    assert sum(len(chunk.ids) for chunk in replay.export()) == held  # which warms the page cache

    def check(batch):
        assert (batch["x"] == one["x"]).all()

    def attach():
        with shmbuf.attach(arena.name) as peer:
            assert len(peer.replay("replay0")) >= held

    def resume():
        with open_store(shape, idle) as resumed:
            assert len(resumed.replay("replay0")) == held

    def heap():
        tracemalloc.start()
        resume()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    def inspect():
        assert not inspect_store(str(idle)).problems

    return {
        "add": timed(partial(replay.add, one), 50),
        "sample from disk": timed(partial(replay.sample, BATCH, uniform=True), 20, check),
        "checkpoint": timed(arena.checkpoint, 2),
        "clean-up": timed(arena._ref.session()._parts[CheckpointMaker]._keeper._look, 10),
        "attach": timed(attach, 4),
        "stats": timed(arena.stats, 10),
        "resume": timed(resume, 1),
        "inspect": timed(inspect, 1),
        "manifest": Turn(lambda: (idle / "manifest").stat().st_size),
        "heap of a resume": Turn(heap),
    }


@pytest.fixture
def usual_file_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(USUAL_FILE_LIMIT, limits[0]), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("more", MORE_WORK)
def test_growth_of_a_store(run, race, tmp_path, usual_file_limit, more):
    if not run.full and more not in ("segments", "rows"):
        pytest.skip("only with --full")
    rows = 1280 * run.scaled(128 if run.full else 8)
    usual = Shape(rows, 8, checkpoints=16) if run.full else Shape(rows, 2)
    shapes = {OURS: usual._replace(**{more: 10 * getattr(usual, more)}), USUAL: usual}
    files = psutil.Process().num_fds()
    with contextlib.ExitStack() as stack:
        turns = {
            (what, name): turn
            for name, shape in shapes.items()
            for what, turn in turns_of(stack, shape, tmp_path / name).items()
        }
        figures = race.times(turns, run.few_rounds)
        files = psutil.Process().num_fds() - files
    shutil.rmtree(tmp_path)
    size = {"size": ", ".join(f"{count:,} {name}" for name, count in usual._asdict().items())}
    lines = [
        Line.of(
            f"Ten times a store's {more}: {what}",
            {name: figures[what, name] for name in shapes},
            unit=UNITS.get(what, "s"),
            within=SLACK * (10 if what in MORE_WORK[more] else 1),
            **size,
        )
        for what in dict.fromkeys(what for what, _ in turns)
    ]
    share = {OURS: files / USUAL_FILE_LIMIT}
    case = f"Ten times a store's {more}: open files, of {USUAL_FILE_LIMIT:,}"
    opened = Line.of(case, share, unit="%", under=1 / 3, **size)
    race.record(*lines if run.full else [max(lines, key=lambda x: x.ratio / x.within)], opened)
