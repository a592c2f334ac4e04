"""A resume takes each lane's rows from many extents, and refuses a lane that has a gap."""

import pytest
from store_kit import FIELDS, opened, rows

from shmbuf import CorruptSegment, ReplaySpec
from shmbuf.persistence.store.directory import StoreDirectory


@pytest.fixture
def log(tmp_path):
    """Two lanes take turns, with three extents each. Those are single steps, which never split."""
    spec = ReplaySpec(FIELDS, 1000, writers=2, envs_per_writer=10)
    with opened({"replay": spec}, tmp_path / "store") as arena:
        lanes = [arena.replay(lane=lane) for lane in range(2)]
        for replay in lanes * 3:
            replay.add(rows(0, 10))
            arena.checkpoint()
    with StoreDirectory.read(str(tmp_path.resolve() / "store")) as directory:
        yield directory.log("replay")


def runs_of(log, **second_lane):
    head = log.cut(log.folder, "head").head
    head = head._replace(lanes=(head.lanes[0], head.lanes[1]._replace(**second_lane)))
    return [run for _, runs in log.held(head) for run in zip(*runs, strict=True)]


def test_a_run_begins_at_its_lanes_floor(log):
    held = [(0, 0, 0, 10), (0, 10, 20, 30), (1, 14, 34, 40), (0, 20, 40, 50), (1, 20, 50, 60)]
    assert runs_of(log, floor=14) == held


def test_a_gap_is_reported_with_its_place(log, monkeypatch):
    for written, position in ((31, 30), (25, 20)):
        with pytest.raises(CorruptSegment, match=f"lane 1 from position {position} on"):
            runs_of(log, written=written)
    segment = log.segment(0, log.cut(log.folder, "head").head.place)
    segment.extents.position[3] += 1
    monkeypatch.setattr(log, "segment", lambda number, end: segment)
    with pytest.raises(CorruptSegment, match="lane 1 from position 10 on"):
        runs_of(log)
