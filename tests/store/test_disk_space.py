"""A store stays within max_disk, leaves a tenth of its disk free, and deletes old segments."""

import bisect
import contextlib
import errno
import os
import types

import numpy as np
import pytest
from crashing_run import keeper_of
from processes import eventually
from store_kit import opened
from store_reader import read_rows

import shmbuf
from shmbuf import Field, ReplaySpec
from shmbuf.format import words
from shmbuf.persistence.store import flushing, space
from shmbuf.persistence.store.inspection import inspect_store
from shmbuf.support.deadline import Deadline

ROW_BYTES, MIB = 4096, 1 << 20
FIELDS = {"x": Field(ROW_BYTES // 8, "int64")}


def add(replay, count):
    for _ in range(count // 10):
        counted = np.arange(replay.added, replay.added + 10)
        replay.add({"x": np.repeat(counted[:, None], ROW_BYTES // 8, axis=1)})


def held(replay):
    return [number for chunk in replay.export() for number in chunk["x"][:, -1].tolist()]


def size_of(store):
    """Its owner may be deleting files meanwhile."""
    total = 0
    for folder, _, names in os.walk(store):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.stat(os.path.join(folder, name)).st_size
    return total


def settle(arena):
    """After this, the store writes and drops nothing until more rows are added."""
    keeper_of(arena).flush(Deadline(60))
    keeper_of(arena)._look()


@pytest.fixture
def disk(monkeypatch, tmp_path):
    """Makes the running store's file system 40 MiB large, of which others take ``disk.taken``."""
    pretended = types.SimpleNamespace(taken=0, free=None)
    pretended.free = lambda: 40 * MIB - pretended.taken - size_of(tmp_path)
    real = os.statvfs

    def statvfs(where):
        if not isinstance(where, int) and not str(where).startswith(str(tmp_path)):
            return real(where)
        if isinstance(where, int) and not os.readlink(f"/proc/self/fd/{where}").startswith(
            str(tmp_path)
        ):
            return real(where)
        return os.statvfs_result((1, 1, 40 * MIB, *[pretended.free()] * 2, 0, 0, 0, 0, 255))

    monkeypatch.setattr(space.os, "statvfs", statvfs)
    return pretended


def test_only_what_the_lanes_and_two_checkpoints_need_stays(tmp_path):
    with opened({"replay": ReplaySpec(FIELDS, 200)}, tmp_path, max_disk="4MiB") as arena:
        replay, full = arena.replay(), 200 * ROW_BYTES
        control = replay._state().control
        add(replay, 400)
        first = arena.checkpoint()
        add(replay, 1500)
        settle(arena)
        assert 2 * full < size_of(tmp_path) < 2.4 * full
        assert full < control[words.DISK_PINNED_BYTES] < 1.2 * full
        assert control[words.DISK_BYTES] == pytest.approx(size_of(tmp_path / "0"), rel=0.01)
        total = replay._state().segment.control[words.STORE_BYTES]
        assert total == pytest.approx(size_of(tmp_path), rel=0.01)
        assert [x["x"][0] for x in read_rows(tmp_path, "replay", first).values()] == [
            *range(200, 400)
        ]
        arena.checkpoint(), arena.checkpoint()
        assert size_of(tmp_path) < 1.2 * full and control[words.DISK_PINNED_BYTES] == 0


@pytest.mark.exhaustive
def test_an_idle_lane_pins_only_its_own_segments(tmp_path):
    specs = {"replay": ReplaySpec(FIELDS, 200, writers=2)}
    with opened(specs, tmp_path, max_disk="2MiB") as arena:
        add(arena.replay(lane=0), 10)
        add(arena.replay(lane=1), 1000)
        settle(arena)
        assert size_of(tmp_path) < 1.3 * 200 * ROW_BYTES


def test_a_lane_that_goes_on_after_a_pause_needs_no_deleted_segment(tmp_path, monkeypatch):
    """Its first rows overtake the other lane's backlog, and so outlive the segments after them."""
    monkeypatch.setattr("shmbuf.budget.disk._LEAST_SEGMENT_BYTES", 0)
    specs = {"replay": ReplaySpec(FIELDS, 200, writers=2)}
    with opened(specs, tmp_path, max_disk="8MiB") as arena:
        slow, fast = arena.replay(lane=0), arena.replay(lane=1)
        log = (keeper := keeper_of(arena))._logs[0]
        with keeper._mutex:
            log.allow(0, 0)
            add(fast, 50)
            slow.add({"x": np.full((1, ROW_BYTES // 8), -1)})
        add(fast, 180)
        settle(arena)
        slow.add({"x": np.full((1, ROW_BYTES // 8), -2)})
        number, expected = arena.checkpoint(), sorted(held(fast))
        assert expected[:2] == [-2, -1]
    with opened(specs, tmp_path, number, max_disk="8MiB") as arena:
        assert sorted(held(arena.replay())) == expected


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::shmbuf.BudgetWarning")
@pytest.mark.parametrize(
    ("row_bytes", "capacity", "writers", "envs", "steps", "store_once"),
    [
        (4096, 200, 1, 1, 10, False),
        (4096, 2000, 64, 1, 1, False),
        (4096, 2048, 4, 64, 1, False),
        (4096, 1024, 8, 32, 1, True),
        (172, 2000, 1, 1, 8, False),
    ],
)
def test_the_least_max_disk_that_the_plan_accepts_is_enough(
    tmp_path, row_bytes, capacity, writers, envs, steps, store_once
):
    added = {"obs": np.zeros((steps * envs, row_bytes), np.uint8)}
    fields, episodes = {"obs": Field(row_bytes, "uint8")}, None
    if store_once:
        flags = np.zeros(steps * envs, bool)
        added |= {"next_obs": added["obs"], "reward": flags, "done": flags}
        fields |= {"next_obs": fields["obs"], "reward": Field(), "done": Field(dtype="bool")}
        episodes = shmbuf.Episodes(terminated="done", truncated=None, store_once=True)
    spec = ReplaySpec(fields, capacity, writers=writers, envs_per_writer=envs, episodes=episodes)

    def is_admitted(size):
        return shmbuf.plan({"r": spec}, store=tmp_path, max_disk=size).verdict != "refuse"

    least, rng = bisect.bisect(range(1 << 26), False, 1, key=is_admitted), np.random.default_rng(0)
    with opened({"r": spec}, tmp_path, max_disk=least) as arena:
        lanes = [arena.replay(lane=lane) for lane in range(writers)]
        while lanes[0].added < 1.3 * capacity:
            lanes[rng.integers(writers) * rng.integers(2)].add(added)
            if writers == 1:  # a slow writer's rows are flushed a few at a time
                keeper_of(arena).flush(Deadline(60))
        assert len(lanes[0]) >= capacity and size_of(tmp_path) <= least


def test_a_stated_capacity_makes_add_raise_until_checkpoints_release_their_rows(tmp_path):
    with opened({"replay": ReplaySpec(FIELDS, 200)}, tmp_path, max_disk="1500KiB") as arena:
        add(replay := arena.replay(), 200)
        number = arena.checkpoint()
        with pytest.raises(OSError, match=r"reached max_disk.*checkpoint\(\) twice") as caught:
            add(replay, 1000)
        assert caught.value.errno == errno.ENOSPC
        settle(arena)
        assert size_of(tmp_path) <= 1500 << 10
        assert held(replay) == list(range(replay.added - 200, replay.added))
        assert len(read_rows(tmp_path, "replay", number)) == 200
        arena.checkpoint(), arena.checkpoint()
        add(replay, 50)


def test_with_no_capacity_the_oldest_rows_go_and_a_resume_says_so(tmp_path, caplog):
    specs = {"replay": ReplaySpec(FIELDS)}
    with opened(specs, tmp_path, max_disk="2MiB") as arena:
        add(replay := arena.replay(), 300)
        number = arena.checkpoint()
        for _ in range(30):
            add(replay, 10)
            assert size_of(tmp_path) <= 2 * MIB
        settle(arena)
        assert len(replay) > 300 and held(replay) == list(range(600 - len(replay), 600))
    assert "drops its oldest rows" in caplog.text
    caplog.clear()
    with opened(specs, tmp_path, number, max_disk="2MiB") as arena:
        left = len(arena.replay())
        assert 0 < left < 300 and held(arena.replay()) == list(range(300 - left, 300))
        assert f"without its oldest {300 - left} rows" in caplog.text
        add(arena.replay(), 100)
        settle(arena)
        with (keeper := keeper_of(arena))._mutex:
            while keeper._logs[0].drop_oldest():
                pass
    with opened(specs, tmp_path, number, max_disk="2MiB") as arena:
        assert (len(arena.replay()), arena.replay().added) == (0, 300)
        add(arena.replay(), 20)
    assert sorted(read_rows(tmp_path, "replay")) == [(0, at) for at in range(300, 320)]
    assert not inspect_store(str(tmp_path)).problems


def test_a_resume_finishes_dropping_a_segment(tmp_path):
    specs = {"replay": ReplaySpec(FIELDS)}
    with opened(specs, tmp_path, max_disk="2MiB") as arena:
        add(arena.replay(), 300)
        arena.checkpoint()
    (marker := tmp_path / "0" / "0.dropped").hardlink_to(tmp_path / "0" / "0.rows")
    (tmp_path / "0" / "0.rows").unlink()  # as if its owner was killed just after the rename
    with opened(specs, tmp_path, "latest", max_disk="2MiB") as arena:
        assert not marker.stat().st_size
        add(replay := arena.replay(), 300)
        settle(arena)
        assert held(replay) == list(range(600 - len(replay), 600))


def test_a_resume_keeps_the_rows_that_the_disk_already_has(tmp_path, disk):
    specs = {"demos": ReplaySpec(FIELDS), "replay": ReplaySpec(FIELDS)}
    with opened(specs, tmp_path) as arena:
        add(arena.replay("replay"), 1000)
        number = arena.checkpoint()
    disk.taken = 31 * MIB
    with opened(specs, tmp_path, number) as arena:
        assert held(arena.replay("replay")) == list(range(1000))


def test_rows_go_to_leave_a_tenth_free_when_others_fill_the_disk(tmp_path, disk):
    specs = {"demos": ReplaySpec(FIELDS), "replay": ReplaySpec(FIELDS)}
    with opened(specs, tmp_path) as arena:
        add(arena.replay("demos"), 300)
        add(replay := arena.replay("replay"), 2000)
        settle(arena)
        settle(arena)
        disk.taken = 26 * MIB
        add(replay, 500)
        settle(arena)
        assert disk.free() >= 4 * MIB
        assert 500 < len(replay) < 2000 and held(replay) == list(range(2500 - len(replay), 2500))
        assert len(arena.replay("demos")) == 300


@pytest.mark.parametrize(("capacity", "taken"), [(4000, 34 * MIB), (None, 37 * MIB)])
def test_add_raises_if_no_room_can_be_made(tmp_path, disk, caplog, capacity, taken):
    with opened({"replay": ReplaySpec(FIELDS, capacity)}, tmp_path) as arena:
        add(replay := arena.replay(), 100)
        disk.taken = taken
        settle(arena)
        with pytest.raises(OSError, match="Free some space"):
            add(replay, 3000)
        settle(arena)
        assert len(read_rows(tmp_path, "replay")) == len(replay) == replay.added
        eventually(lambda: "takes no more rows" in caplog.text)
        disk.taken = 0
        eventually(lambda: not replay._state().control[words.DISK_ERROR])
        add(replay, 10)


def test_a_store_far_below_its_plan_has_small_segments_to_drop(tmp_path, monkeypatch):
    """A quota can stop it there, and only a segment that is complete can be dropped."""
    monkeypatch.setattr(flushing, "LARGE_SEGMENT_BYTES", small := 10 * ROW_BYTES)
    with opened({"replay": ReplaySpec(FIELDS)}, tmp_path / "store", max_disk="64MiB") as arena:
        for _ in range(8):
            add(arena.replay(), 50)
            settle(arena)
        (log,) = keeper_of(arena)._logs
        sizes = [log.log.segment_bytes(number) for number in log.log.segments()]
    assert max(sizes[:8]) < 1.2 * small
    assert 1.5 * small < max(sizes) < sum(sizes) / 12
