import contextlib
import os
import re
import signal
import stat
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from guarded import dumps_in, judged, load, without_scanner, zeros
from processes import finish, running

import shmbuf
from shmbuf import Episodes, Field, Guard, ReplaySpec, RingSpec
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.format import dump as dump_file
from shmbuf.guard import dumper
from shmbuf.guard.evidence import ring as ring_evidence

GOLDEN = Path(__file__).parent / "golden" / "dump_v1.npz"
ENVS = 8
FIELDS = {
    "physics_state": Field(3, "float64"),
    "obs": {"speed": Field(2, bound=1e6)},
    "done": Field(dtype="bool"),
}
REPLAY = {"replay": ReplaySpec(FIELDS, 16 * ENVS, envs_per_writer=ENVS)}


def stamp(steps, envs):
    """A value that tells its step and env, shaped (steps, envs)."""
    return 100.0 * np.array(steps)[:, None] + np.array(envs)


def add_steps(arena, steps, bad=lambda step: (), valid=lambda step: None):
    for step in steps:
        rows = zeros(FIELDS, ENVS)
        rows["physics_state"][:] = rows["obs"]["speed"][:] = stamp([step], range(ENVS)).T
        rows["obs"]["speed"][list(bad(step)), 1] = np.nan
        arena.replay().add(rows, valid=valid(step))


def dump_of(arena):
    """Scans in the order of writing, as the guard process would."""
    list(arena.replay().export())
    return load(arena.guard_events()[0].dump)


def no_dumping(arena):
    """Holds this peer's turn, so that its background thread cannot dump meanwhile."""
    return dumper._Dumper.of(arena._ref.session()).mutex


def golden_scene(folder):
    with without_scanner(REPLAY, dump_dir=folder, history=6, max_envs_to_dump=2) as arena:
        add_steps(arena, range(23), bad=lambda step: (6, 1, 4) if step == 20 else ())
        return dump_of(arena)


def test_a_replay_dump_has_the_steps_up_to_the_bad_one_across_the_wrap(tmp_path):
    dump = golden_scene(tmp_path)
    history = stamp(range(15, 21), [1, 4])
    assert dump["states"].shape == (6, 2, 3)
    np.testing.assert_array_equal(dump["states"][..., 2], history)
    np.testing.assert_array_equal(dump["field_obs/speed"][..., 0], history)
    assert np.argwhere(np.isnan(dump["field_obs/speed"])).tolist() == [[5, 0, 1], [5, 1, 1]]
    assert dump["field_done"].shape == (6, 2)
    expected = {
        "num_envs_total": ENVS,
        "nan_env_ids": [1, 4, 6],
        "dumped_env_ids": [1, 4],
        "buffer_size": 6,
        "buffer_len": 6,
        "detection_step": 20,
        "model_file": "",
        "supports_state_playback": True,
    }
    assert {name: dump[f"meta_{name}"].tolist() for name in expected} == expected


def test_the_format_is_that_of_the_golden_file(tmp_path):
    dump, golden = golden_scene(tmp_path), load(GOLDEN)
    assert {key: a.dtype for key, a in dump.items()} == {key: a.dtype for key, a in golden.items()}
    for key in golden.keys() - {"meta_timestamp"}:
        np.testing.assert_array_equal(dump[key], golden[key], err_msg=key)


@pytest.mark.parametrize(("bad_step", "first_kept"), [(0, 0), (3, 0), (40, 25)])
def test_the_history_is_as_long_as_the_buffer_allows(bad_step, first_kept, tmp_path):
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        add_steps(arena, range(bad_step + 1), bad=lambda step: [2] * (step == bad_step))
        states = dump_of(arena)["states"]
    np.testing.assert_array_equal(states[..., 0], stamp(range(first_kept, bad_step + 1), [2]))


def test_a_reader_that_meets_a_late_row_of_a_diverged_env_dumps_the_onset(tmp_path):
    with without_scanner(REPLAY, dump_dir=tmp_path, history=3) as arena:
        add_steps(arena, range(16), bad=lambda step: [2] * (step >= 5))
        arena.replay().get([14 * ENVS + 2])
        (event,) = arena.guard_events()
    assert event.step == 14
    np.testing.assert_array_equal(load(event.dump)["states"][..., 0], stamp([3, 4, 5], [2]))


def test_steps_that_a_writer_overwrites_during_the_copy_are_left_out(tmp_path, monkeypatch):
    copy, writes = RowRange.raw, iter([range(16, 19)])

    def overtaken_copy(*arguments):
        with one_at_a_time:
            add_steps(arena, next(writes, ()))
        return copy(*arguments)

    one_at_a_time = threading.Lock()
    monkeypatch.setattr(RowRange, "raw", overtaken_copy)
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        add_steps(arena, range(16), bad=lambda step: [2] * (step == 10))
        states = dump_of(arena)["states"]
    np.testing.assert_array_equal(states[..., 0], stamp(range(3, 11), [2]))


def test_if_the_first_bad_step_is_gone_the_next_finding_is_dumped(tmp_path):
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        with no_dumping(arena):
            add_steps(arena, [0], bad=lambda step: [1])
            arena.replay().get([1])
            add_steps(arena, range(1, 20), bad=lambda step: [4] * (step == 19))
        arena.replay().get([19 * ENVS + 4])
        first, second = arena.guard_events()
    assert (first.dump, load(second.dump)["meta_detection_step"]) == (None, 19)


def test_invalid_rows_are_not_findings_and_are_marked_in_the_dump(tmp_path):
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        add_steps(
            arena,
            range(4),
            bad=lambda step: [2] * (step % 2),
            valid=lambda step: np.full(ENVS, step != 1),
        )
        assert dump_of(arena)["meta_valid"].tolist() == [[True], [False], [True], [True]]
        assert [event.step for event in arena.guard_events()] == [3]


def test_a_bad_final_observation_that_is_stored_apart_is_dumped(tmp_path):
    fields = {"obs": Field(), "next_obs": Field(), "terminated": Field(dtype="bool")}
    episodes = Episodes(reward=None, truncated=None, store_once=True)
    specs = {"replay": ReplaySpec(fields, 16, episodes=episodes)}
    rows = {"obs": [0.0, 1, 10, 11], "next_obs": [1, 2, 11, np.inf], "terminated": [0, 1, 0, 1]}
    with without_scanner(specs, dump_dir=tmp_path) as arena:
        arena.replay().add({**rows, "terminated": np.array(rows["terminated"], bool)})
        dump = dump_of(arena)
    assert {name: dump[f"field_{name}"][:, 0].tolist() for name in rows} == rows
    assert (dump["states"].size, dump["meta_supports_state_playback"]) == (0, False)


ROLLOUT = {"physics_state": Field((ENVS, 4, 3)), "reward": Field((ENVS, 4)), "last": Field(ENVS)}
RING = {"ring": RingSpec(ROLLOUT, slots=6, envs=ENVS)}


def write_rollout(arena, first_step, bad=()):
    with arena.ring().write() as slot:
        slot["reward"][:] = stamp(range(first_step, first_step + 4), range(ENVS)).T
        slot["physics_state"][:] = slot["reward"][..., None]
        slot["last"][:] = np.arange(ENVS)
        for env, step in bad:
            slot["reward"][env, step] = np.nan


def test_a_ring_dump_runs_back_through_the_same_writers_earlier_rollouts(tmp_path):
    guard = Guard(dump_dir=tmp_path, history=9)
    with shmbuf.allocate(None, RING, guard=guard) as arena, shmbuf.attach(arena.name) as other:
        for first_step in (0, 4):
            write_rollout(arena, first_step)
            write_rollout(other, 5000)
        arena.ring().read().discard()
        write_rollout(arena, 8, bad=[(1, 3), (5, 2), (7, 2)])
        dump = load(judged(arena)[0].dump)
    np.testing.assert_array_equal(dump["states"][..., 0], stamp(range(2, 11), [5, 7]))
    assert np.isnan(dump["field_reward"]).tolist() == [[False] * 2] * 8 + [[True] * 2]
    assert dump["untimed_last"].tolist() == [5, 7]
    assert (dump["meta_detection_step"], dump["meta_sequence"]) == (2, 4)


def test_a_slot_that_is_reused_during_the_copy_is_left_out(tmp_path, monkeypatch):
    copy = ring_evidence._Rollouts.copy

    def overtaken_copy(rollouts, state, *rest):
        if state.sequence == 0:
            write_rollout(arena, 5000)
        return copy(rollouts, state, *rest)

    monkeypatch.setattr(ring_evidence._Rollouts, "copy", overtaken_copy)
    specs = {"ring": RingSpec(ROLLOUT, slots=2, envs=ENVS)}
    with without_scanner(specs, mode="observe", dump_dir=tmp_path) as arena:
        write_rollout(arena, 0)
        write_rollout(arena, 4, bad=[(3, 1)])
        arena.ring().read().discard()
        with arena.ring().read():
            states = load(arena.guard_events()[0].dump)["states"]
    np.testing.assert_array_equal(states[..., 0], stamp([4, 5], [3]))


def test_a_reader_dumps_a_bad_slot_before_it_frees_it(tmp_path):
    with without_scanner({"ring": RingSpec(ROLLOUT, 1, envs=ENVS)}, dump_dir=tmp_path) as arena:
        write_rollout(arena, 0, bad=[(3, 1)])
        with pytest.raises(shmbuf.BadValue):
            arena.ring().read(timeout=0)
        write_rollout(arena, 4)
    np.testing.assert_array_equal(load(*dumps_in(tmp_path))["states"][..., 0], stamp([0, 1], [3]))


def test_in_a_ring_without_axes_each_slot_is_a_step(tmp_path):
    with without_scanner({"ring": RingSpec({"x": Field(2)})}, dump_dir=tmp_path) as arena:
        for value in (1, 2, np.inf):
            with arena.ring().write() as slot:
                slot["x"][:] = value
            with contextlib.suppress(shmbuf.Timeout):
                arena.ring().read(timeout=0).discard()
    assert load(*dumps_in(tmp_path))["field_x"][:, 0, 0].tolist() == [1, 2, np.inf]


def test_one_physics_state_for_a_whole_rollout_still_becomes_the_states(tmp_path):
    fields = {"a": Field((2, 4)), "b": Field((2, 4)), "physics_state": Field((2, 7))}
    with without_scanner({"ring": RingSpec(fields, envs=2)}, dump_dir=tmp_path) as arena:
        with arena.ring().write() as slot:
            slot["physics_state"][1] = np.nan
        with pytest.raises(shmbuf.BadValue):
            arena.ring().read(timeout=0)
    dump = load(*dumps_in(tmp_path))
    assert (dump["states"].shape, dump["meta_buffer_len"]) == ((1, 1, 7), 1)


def test_the_model_and_a_relative_link_lie_beside_a_private_dump(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (model := tmp_path / "robot.xml").write_text("<mujoco/>")
    with without_scanner(REPLAY, model_file=model) as arena:
        add_steps(arena, range(3), bad=lambda step: [0] * (step == 2))
        assert dump_of(arena)["meta_model_file"] == str(model)
        path = arena.guard_events()[0].dump
    assert re.fullmatch(r"nan_dump_\d{8}_\d{6}_step2\.npz", path.name)
    assert path.with_name(f"{path.stem}_model.xml").read_text() == "<mujoco/>"
    assert os.readlink(path.with_name("nan_dump_latest.npz")) == path.name
    assert len(os.listdir(path.parent)) == 3
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path.parent, path)] == [0o700, 0o600]


def test_a_failed_dump_is_logged_once_and_the_guard_goes_on(tmp_path, caplog, capfd):
    (tmp_path / "file").touch()
    with shmbuf.allocate(None, REPLAY, guard=Guard(dump_dir=tmp_path / "file" / "in")) as arena:
        for step in range(2):
            add_steps(arena, [step], bad=lambda step: [step])
            events = judged(arena)
        assert [(event.env, event.dump) for event in events] == [(0, None), (1, None)]
        assert (arena.stats().guard.alive, arena.stats().guard.restarts) == (True, 0)
    assert caplog.text.count("could not write the dump") == 1
    assert "Not a directory" in caplog.text
    assert capfd.readouterr().err == ""


def test_a_peer_killed_in_mid_dump_leaves_no_dump_and_the_next_peer_writes_it(tmp_path):
    def die_writing(name):
        dump_file._write_npz = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        arena = shmbuf.attach(name)
        add_steps(arena, [0], bad=lambda step: [1])
        arena.replay().sample(200)
        arena.close()

    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        with no_dumping(arena):
            with running(die_writing, arena.name) as peer:
                peer.join()
            assert (peer.exitcode, os.listdir(tmp_path)) == (-signal.SIGKILL, [])
        assert load(arena.guard_events()[0].dump)["meta_nan_env_ids"].tolist() == [1]
        assert len(dumps_in(tmp_path)) == 1


def test_events_name_the_dump_while_another_thread_is_still_gathering_it(tmp_path, monkeypatch):
    gathering, go_on, gather = threading.Event(), threading.Event(), dumper._copy_evidence

    def slow_gather(*arguments):
        if threading.current_thread() is not threading.main_thread():
            gathering.set()
            go_on.wait(30)
        return gather(*arguments)

    monkeypatch.setattr(dumper, "_copy_evidence", slow_gather)
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena:
        add_steps(arena, [0], bad=lambda step: [1])
        arena.replay().get([1])
        assert gathering.wait(30)
        threading.Timer(0.05, go_on.set).start()
        events = arena.guard_events()
    assert [event.dump for event in events] == dumps_in(tmp_path)


def test_many_readers_of_one_bad_row_give_one_event_and_one_dump(tmp_path):
    with without_scanner(REPLAY, dump_dir=tmp_path) as arena, contextlib.ExitStack() as stack:
        add_steps(arena, range(4), bad=lambda step: [3] * (step == 2))
        readers = [stack.enter_context(running(lambda: arena.replay().sample(999))) for _ in "1234"]
        for reader in readers:
            finish(reader)
        assert [event.dump for event in arena.guard_events()] == dumps_in(tmp_path)


def test_runs_that_share_a_directory_never_replace_each_others_dumps(tmp_path, monkeypatch):
    monkeypatch.setattr(dump_file.time, "time", lambda: 1.7e9)
    for run in range(3):
        found = dump_file.Evidence(step=1, total_envs=run, bad_envs=[], dumped_envs=[], timed={})
        dump_file.write_dump(found, directory=tmp_path, history=1, model_file="absent.xml")
    assert [load(path)["meta_num_envs_total"] for path in dumps_in(tmp_path)] == [0, 1, 2]
    assert load(tmp_path / "nan_dump_latest.npz")["meta_num_envs_total"] == 2


def test_a_new_owner_is_not_halted_and_gets_a_dump_of_its_own(tmp_path):
    options = {"guard": Guard(mode="halt", dump_dir=tmp_path), "keep": True, "if_exists": "adopt"}
    for run in range(2):
        with shmbuf.allocate("kept", REPLAY, **options) as arena:
            assert not arena.stats().guard.halted
            add_steps(arena, [run], bad=lambda step: [step])
            assert load(judged(arena)[-1].dump)["meta_nan_env_ids"].tolist() == [run]
            assert arena.stats().guard.halted
    assert len(dumps_in(tmp_path)) == 2
