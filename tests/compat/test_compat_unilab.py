import os
import re
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

from shmbuf.cli import _shmbuf
from shmbuf.compat import unilab
from shmbuf.compat.unilab import NanGuard, NanGuardCfg
from shmbuf.testing import pretend_limits

GIB = 1 << 30
G1 = {"obs_dim": 98, "action_dim": 29, "critic_dim": 101}


def g1_offpolicy():
    return unilab.estimate_offpolicy_bytes(2048, 512, **G1, batch_size=8192, updates_per_step=8)


def test_the_g1_task_has_unilabs_sizes():
    offpolicy, appo = g1_offpolicy(), unilab.estimate_appo_bytes(2048, 24, **G1)
    assert "2,048 envs x 512 steps x 1,720 B = 1,720.0 MB" in offpolicy.pop("breakdown")
    assert "180.2 MB" in appo.pop("breakdown")
    assert offpolicy == {
        "replay_buffer": 1_803_550_720,
        "double_buffer_slots": 225_443_840,
        "critic_graph_staging_slots": 0,
        "total": 2_028_994_560,
    }
    assert appo == {"ring_buffer": 188_973_056, "total": 188_973_056}


def test_without_a_critic_its_fields_are_left_out():
    assert unilab.estimate_offpolicy_bytes(3, 5, 7, 2, 0, 4, 1)["total"] == (15 + 8) * 19 * 4
    assert unilab.estimate_appo_bytes(3, 5, 7, 2, 0, 2)["total"] == 2 * 3 * (5 * 13 + 7) * 4


def test_available_memory_is_the_containers_and_falls_back_to_psutil(monkeypatch):
    with pretend_limits(memory_limit="64GiB", memory_used="40GiB"):
        assert unilab.get_available_memory_bytes() == 24 * GIB
    monkeypatch.setattr(unilab, "current_limits", tuple)
    assert unilab.get_available_memory_bytes() > 0


def test_the_budget_warning_says_all_that_is_needed_and_can_be_silenced(capsys, monkeypatch):
    def said(**options):
        unilab.warn_if_over_budget(g1_offpolicy(), "SAC", **options)
        return capsys.readouterr().err

    monkeypatch.setenv("UNILAB_SKIP_MEMORY_CHECK", "")
    with pretend_limits(memory_limit="2GiB", shm_size="8GiB"):
        text = said()
        for part in ("SAC", "1,935.0 MB", "2,048.0 MB", "94%", "replay_buffer_n", "UNILAB_SKIP"):
            assert part in text
        assert g1_offpolicy()["breakdown"] in text
        assert said(threshold=0.95) == ""
    with pretend_limits(memory_limit="2GiB", memory_used="2GiB"):
        assert "more than" in said()
        monkeypatch.setenv("UNILAB_SKIP_MEMORY_CHECK", "0")
        assert said() == ""


def test_the_critics_staging_slots_are_counted():
    estimate = unilab.estimate_offpolicy_bytes(2048, 512, 98, 29, 101, 8192, 8, 10)
    assert estimate["critic_graph_staging_slots"] == 2 * 65_536 * 40
    assert estimate["total"] == g1_offpolicy()["total"] + 2 * 65_536 * 40
    assert "8 updates x 40 B = 5.0 MB" in estimate["breakdown"]


def test_a_small_mount_is_warned_of_and_refused(capsys, shm_dir):
    free = unilab.get_shared_memory_available_bytes(shm_dir)
    assert free == pytest.approx(shutil.disk_usage(shm_dir).free, abs=GIB)
    assert unilab.get_shared_memory_available_bytes(f"{shm_dir}/absent") is None
    unilab.raise_if_shared_memory_over_budget(g1_offpolicy(), "SAC", path=f"{shm_dir}/absent")
    with pretend_limits(memory_limit="64GiB", shm_size="3GiB", shm_used="1GiB"):
        unilab.warn_if_over_budget(g1_offpolicy(), "SAC")
        assert "2,048.0 MB free in /dev/shm" in capsys.readouterr().err
        with pytest.raises(MemoryError, match=r"(?s)SAC.*1,935.0.*2,048.0.*/dev/shm.*num_envs"):
            unilab.raise_if_shared_memory_over_budget(g1_offpolicy(), "SAC")
        unilab.raise_if_shared_memory_over_budget(g1_offpolicy(), "SAC", threshold=0.95)


def test_bad_controls_are_logged_at_every_step_and_dumped(tmp_path, caplog):
    guard, ctrl = guard_for(tmp_path), np.zeros((6, 2))
    for empty in (np.zeros(0), np.zeros((6, 0)), []):
        guard.capture(empty)
    assert guard.check_ctrl(ctrl, step=6) is guard.check({"x": ctrl[:, :0]}, ctrl[:, 0], 6) is None
    ctrl[[4, 2], 1] = np.inf
    with np.load(guard.dump(guard.check_ctrl(ctrl, step=7), None, 7)) as dump:
        assert np.isinf(dump["untimed_ctrl"][:, 1]).tolist() == [True, True]
        assert not dump["states"].size
    assert guard.check({"x": ctrl}, ctrl[:, 0], step=8).tolist() == [2, 4]
    assert "ctrl of 2 env(s) at step 7, first [2, 4]" in caplog.messages[0]
    assert "at step 8, first [2, 4]" in caplog.messages[-1]


def guard_for(folder, envs=6, **options):
    return NanGuard(NanGuardCfg(enabled=True, output_dir=str(folder), **options), envs, True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4", "longdouble"])
def test_check_gives_the_sorted_envs_with_any_nan_or_inf(dtype, tmp_path):
    guard, reward = guard_for(tmp_path), np.zeros(6, dtype)
    obs = {"state": np.zeros((3, 2, 6), dtype).T, "more": {"pixels": np.zeros((6, 4), np.uint8)}}
    assert guard.check(obs, reward) is None
    obs["state"][5, 1, 2], obs["state"][3, 0, 0], reward[[0, 3]] = np.nan, -np.inf, np.inf
    ids = guard.check(obs, reward)
    assert (ids.tolist(), ids.dtype) == ([0, 3, 5], np.int32)
    assert NanGuard(NanGuardCfg(), 6, True).check(obs, reward) is None


def test_the_history_survives_a_reused_array_and_only_the_dump_is_limited(tmp_path, caplog):
    (model := tmp_path / "g1.xml").write_text("model")
    guard, state = guard_for(tmp_path / "out", buffer_size=3, max_envs_to_dump=2), np.zeros((6, 2))
    for step in range(5):
        state[:] = 10 * step + np.arange(6)[:, None]
        guard.capture(state)
        guard.capture(None)
    obs, reward = {"x": np.zeros((6, 1))}, np.array([0, np.nan, 0, np.nan, np.nan, 0])
    path = guard.dump(guard.check(obs, reward), str(model), np.int64(4))
    assert re.search(r"/out/nan_dump_\d{8}_\d{6}_step4\.npz$", path)
    assert path in caplog.text
    with np.load(tmp_path / "out" / "nan_dump_latest.npz") as dump:
        assert dump["states"][..., 0].tolist() == [[21, 23], [31, 33], [41, 43]]
        assert dump["meta_nan_env_ids"].tolist() == [1, 3, 4]
        assert (dump["meta_buffer_len"], dump["meta_num_envs_total"]) == (3, 6)
    assert os.path.exists(path.replace(".npz", "_model.xml"))
    assert "nan in reward of env 1" in CliRunner().invoke(_shmbuf, ["inspect", path]).output
    assert guard.check(obs, reward).tolist() == [1, 3, 4]
    assert guard.dump([1], str(model), 5) is None


def test_a_dump_without_captures_has_empty_states(tmp_path):
    guard = NanGuard(NanGuardCfg(True, output_dir=tmp_path), 2, False)
    with np.load(guard.dump(np.array([1]), "", 0)) as dump:
        assert (dump["states"].size, dump["meta_buffer_len"]) == (0, 0)
        assert not dump["meta_supports_state_playback"]


def test_a_failed_dump_does_not_end_the_run(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert guard_for(tmp_path / "file").dump([0], None, 1) is None
    assert "could not write" in caplog.text


def test_data_that_is_not_by_env_is_refused(tmp_path):
    guard = guard_for(tmp_path)
    with pytest.raises(ValueError, match=r"obs/x.*6 envs along axis 0.*\(3, 6\)"):
        guard.check({"x": np.zeros((3, 6))}, np.zeros(6))
    with pytest.raises(ValueError, match="physics_state"):
        guard.capture([object()] * 6)
    with pytest.raises(ValueError, match="at most 5"):
        guard.dump([6], None, 0)
