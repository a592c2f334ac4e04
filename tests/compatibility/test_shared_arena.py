"""A process of the release and one of main share an arena, with either in each role."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import release
from interpreter import Raised, api
from numbered_rows import LANES, STEP, Stream
from processes import eventually

import shmbuf
from shmbuf import Field, Pacing, Priority, RingSpec, WeightsSpec

STREAM = Stream()


def allocate(stream, spec_options, dump_dir=None, **options):
    spec_options = dict(spec_options)
    if spec_options.pop("prioritized", False):
        spec_options["priority"] = Priority(alpha=1, epsilon=0)
    if spec_options.pop("paced", False):
        spec_options["pacing"] = Pacing(samples_per_insert=1, tolerance=100)
    specs = {
        "replay": stream.spec(**spec_options),
        "ring": RingSpec({"x": Field(4)}, slots=2),
        "policy": WeightsSpec({"w": Field(4)}),
    }
    guard = dump_dir and shmbuf.Guard(dump_dir=dump_dir)
    return shmbuf.allocate("run", specs, guard=guard, **options)


def owner_and_guest(pair, stream=STREAM, options=None, **spec_options):
    owner = pair[0].hold(allocate, stream, spec_options, **(options or {}))
    return owner, pair[1].attach("run")


def add(arena, stream, lane, start, stop):
    stream.add(arena.replay(lane=lane), lane, start, stop)


def offered(arena, stream):
    return stream.check_all(arena)


def add_and_sample(arena, stream, lane, seconds):
    """Returns how many rows it added."""
    replay, end, position = arena.replay(lane=lane), time.monotonic() + seconds, 0
    while time.monotonic() < end or position < 2000:
        stream.add(replay, lane, position, position := position + 50)
        stream.check_samples(replay)
    return position


@pytest.mark.parametrize(
    ("store_once", "break_share"), [(False, 0), (True, 0), (True, 0.3)], ids=str
)
def test_both_write_and_sample_at_once(pair, store_once, break_share, tmp_path):
    stream = Stream(break_share)
    arenas = owner_and_guest(pair, stream, {"dump_dir": tmp_path}, store_once=store_once)
    for lane, side in enumerate(pair):
        side.begin(add_and_sample, arenas[lane], stream, lane, 0.7)
    added = [side.finish() for side in pair]
    valid = sum(stream.valid(stream.ids(lane, 0, added[lane])).sum() for lane in range(LANES))
    for arena in arenas:
        assert {row % LANES for row in arena.run(offered, stream)} == {0, 1}
        assert arena.stats(flat=True)["replay/written"] == valid
        assert arena.guard_events() == []


@pytest.mark.parametrize("width", [3, 8192], ids=["roomy", "finals_wrap"])
@pytest.mark.parametrize("break_share", [0.05, 0.5, 1])
def test_no_peer_gets_a_wrong_row_at_breaks_of_a_stored_once_stream(
    pair, break_share, width, tmp_path
):
    """They take turns on one lane. Each reads it, saves it, and restores the other's snapshot."""
    stream, position = Stream(break_share, width), 0
    readers = owner_and_guest(pair, stream, store_once=True, lane_rows=102)
    for turn, rows in enumerate([60, 2, 30, 250, 16, 130]):
        writer = pair[turn % 2].attach("run")
        writer.run(add, stream, 0, position, position := position + rows)
        seen = dict(zip(pair, (arena.run(offered, stream) for arena in readers), strict=True))
        by_version = {side.version: set(ids) for side, ids in seen.items()}
        assert by_version["release"] <= by_version["main"]
        for saver, (side, other) in zip(readers, (pair, pair[::-1]), strict=True):
            saver.save(tmp_path / "snapshot")
            restored = other.hold(api, "restore", None, tmp_path / "snapshot")
            assert set(restored.run(offered, stream)) >= by_version["release"], side.version
            restored.run(add, stream, 0, position, position + 40)
            assert restored.run(offered, stream)
            restored.close()
        writer.close()
    newest = stream.ids(0, position - 20, position - STEP)
    unbroken = ~stream.breaks_after(newest) & stream.valid(newest + STEP) | stream.ends(newest)
    assert set(newest[unbroken & stream.valid(newest)]) <= by_version["release"]


def priorities_seen(arena):
    """Each row's priority over the lowest, from the importance weights."""
    batch = arena.replay().sample(20_000, beta=1, timeout=5)
    return dict(zip(batch.ids.tolist(), np.rint(1 / batch.weights).tolist(), strict=True))


def add_with_priorities(arena, lane, start, priorities):
    ids = STREAM.ids(lane, start, start + 4)
    arena.replay(lane=lane).add(STREAM.rows(ids), priority=priorities)


@pytest.mark.parametrize("ending", ["closes", "is killed"])
def test_one_samples_by_priority_and_the_other_takes_over(pair, ending):
    owner, guest = owner_and_guest(pair, prioritized=True)
    owner.run(add_with_priorities, 0, 0, [1, 2, 3, 4])
    assert guest.run(priorities_seen) == {0: 1, 2: 2, 4: 3, 6: 4}
    guest.hold("replay").update_priorities([2], [9])
    owner.run(add_with_priorities, 0, 4, None)
    with pytest.raises(Raised, match="another live peer"):
        owner.run(priorities_seen)
    guest.close() if ending == "closes" else pair[1].kill()
    assert owner.run(priorities_seen) == {0: 1, 2: 9, 4: 3, 6: 4, 8: 9, 10: 9, 12: 9, 14: 9}


def write_rollout(arena, version):
    with arena.ring().write(version=version, timeout=30) as slot:
        slot["x"][:] = version


def read_rollout(arena):
    with arena.ring().read(timeout=30) as slot:
        return slot.version, slot["x"].tolist()


def test_rollouts_and_weights_pass_both_ways_and_wake_a_waiter(pair):
    arenas = owner_and_guest(pair)
    for version in range(1, 7):
        writer, reader = arenas[version % 2], arenas[1 - version % 2]
        pair[1 - version % 2].begin(read_rollout, reader)
        writer.run(write_rollout, version)
        assert pair[1 - version % 2].finish() == [version, [version] * 4]
        assert writer.hold("weights").publish({"w": np.full(4, version)}) == version
        seen, weights = reader.hold("weights").read(newer_than=version - 1, timeout=0)
        assert seen == version and (weights["w"] == version).all()


def test_pacing_holds_back_the_other_versions_writer(pair):
    learner, actor = owner_and_guest(pair, paced=True)
    rows, replay = STREAM.rows(np.arange(200)), actor.hold("replay")
    replay.add(rows)
    with pytest.raises(Raised, match=r"^Timeout"):
        replay.add(rows, timeout=0.05)
    learner.hold("replay").sample(150, timeout=0)
    replay.add(rows, timeout=0)


@pytest.mark.parametrize(("ending", "error"), [("closes", "Closed"), ("is killed", "PeerDied")])
@pytest.mark.parametrize("who", ["owner", "writer"])
def test_the_end_of_the_other_is_heard(pair, who, ending, error, shm_dir):
    arenas = owner_and_guest(pair)
    going = int(who == "writer")
    arenas[going].run(write_rollout, 1)
    staying = arenas[1 - going]
    assert staying.run(read_rollout)[0] == 1
    arenas[going].close() if ending == "closes" else pair[going].kill()
    with pytest.raises(Raised, match=f"^{error}"):
        staying.run(read_rollout)
    staying.close()
    assert os.listdir(shm_dir) == []


def test_a_lane_is_refused_while_its_writer_lives_and_taken_once_it_is_dead(pair):
    owner, guest = owner_and_guest(pair)
    guest.run(add, STREAM, 0, 0, 40)
    with pytest.raises(Raised, match=r"^NoFreeLane"):
        owner.run(add, STREAM, 0, 40, 80)
    pair[1].kill()
    owner.run(add, STREAM, 0, 40, 80)
    ids = STREAM.ids(0, 0, 80)
    assert owner.run(offered, STREAM) == ids[STREAM.valid(ids)].tolist()


def test_a_killed_owners_kept_arena_is_adopted(pair):
    owner, _ = owner_and_guest(pair, options={"keep": True})
    owner.run(add, STREAM, 0, 0, 40)
    held = owner.run(offered, STREAM)
    with pytest.raises(Raised, match=r"^NameTaken"):
        pair[1].hold(allocate, STREAM, {}, keep=True, if_exists="adopt")
    pair[0].kill()
    successor = pair[1].hold(allocate, STREAM, {}, keep=True, if_exists="adopt")
    with pytest.raises(Raised, match=r"^PeerDied"):  # the owner was also the last writer
        successor.run(offered, STREAM)
    assert successor.run(offered, STREAM) == held


def test_the_others_arena_is_listed_and_watched_and_collected_once_dead(pair):
    pair[0].hold(allocate, STREAM, {}).run(add, STREAM, 0, 0, 40)
    assert "'live'" in str(pair[1].report("ls"))
    assert str(pair[0].process.pid) in str(pair[1].report("top", "run", "--interval", 0.1))
    assert pair[1].run(api, "collect_garbage") == []
    pair[0].kill()
    assert pair[1].run(api, "collect_garbage") == ["run"]


def add_a_nan(arena):
    rows = STREAM.rows(STREAM.ids(0, 0, 20))
    rows["obs"][13, 1] = np.nan
    arena.replay(lane=0).add(rows)


def assert_quarantined(arenas, dump_dir):
    eventually(lambda: (dump_dir / "nan_dump_latest.npz").exists())
    for arena in arenas:
        drawn = arena.hold("replay").sample(2000, timeout=30)["ids"]
        assert set(drawn) == set(STREAM.ids(0, 0, 20)) - {13 * LANES}
        (event,) = arena.guard_events()
        assert [event[key] for key in ("field", "env", "step", "element")] == ["obs", 1, 6, [1]]
    assert len(list(dump_dir.glob("nan_dump_2*.npz"))) == 1


@pytest.mark.parametrize("finder", ["the guard", "the guest"])
def test_the_owners_guard_covers_the_other_version(pair, finder, tmp_path):
    arenas = owner_and_guest(pair, options={"dump_dir": tmp_path})
    (guard,) = (peer["pid"] for peer in arenas[1].peers() if peer["guard"])
    if finder == "the guest":
        os.kill(guard, signal.SIGSTOP)
    try:
        arenas[1].run(add_a_nan)
        if finder == "the guest":
            arenas[1].hold("replay").sample(2000, timeout=30)
        assert_quarantined(arenas, tmp_path)
    finally:
        os.kill(guard, signal.SIGCONT)


def test_the_other_versions_guard_command_guards_an_arena(pair, tmp_path):
    owner = pair[0].hold(allocate, STREAM, {})
    command = [sys.executable, "-P", "-m", "shmbuf", "guard", "run", "--dump-dir", tmp_path]
    with subprocess.Popen(command, env=release.environment(pair[1].version)) as guard:
        try:
            eventually(lambda: owner.stats()["guard"]["mode"])
            owner.run(add_a_nan)
            assert_quarantined([owner], tmp_path)
        finally:
            guard.terminate()
    assert guard.returncode == 0


def test_the_release_refuses_a_pool_and_never_collects_it(old, new, shm_dir):
    owner = new.hold(allocate, STREAM, {"pooled": True})
    for _ in ("alive", "dead"):
        with pytest.raises(Raised, match=r"format 2.*upgrade shmbuf"):
            old.attach("run")
        assert old.run(api, "collect_garbage") == []
        assert os.listdir(shm_dir) == ["shmbuf.run"]
        new.kill()
    del owner
