"""Saving and restoring near a memory limit. A file on a tmpfs is memory too."""

import os
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from processes import run_as_own_job

import shmbuf
from shmbuf import adapter
from shmbuf.budget.limits.machine import Machine
from shmbuf.testing import pretend_limits

MIB = 1 << 20
FIELDS = {"x": shmbuf.Field(1024, "uint8")}
pytestmark = pytest.mark.filterwarnings("ignore::shmbuf.BudgetWarning")


def allocate(spec, room_mib, **options):
    used = next(x.used_bytes for x in Machine(None).limits("64GiB") if x.name == "declared")
    limit = used + room_mib * MIB
    warnings.simplefilter("ignore", shmbuf.BudgetWarning)
    return shmbuf.allocate(None, {"r": spec}, memory_limit=limit, reserve=0, **options)


def add(arena, mib, key=None):
    for _ in range(mib):
        arena.replay(key).add({"x": np.ones((1024, 1024), "u1")})


def test_a_save_that_would_pass_the_limit_fails_and_keeps_the_earlier_one(shm_dir, tmp_path):
    run_as_own_job(save_past_the_limit, shm_dir, tmp_path)


def save_past_the_limit(shm_dir, tmp_path):
    path = Path(shm_dir, "saved")
    with allocate(shmbuf.ReplaySpec(FIELDS, 80 << 10), 140) as arena:
        add(arena, 2)
        arena.save(path)
        earlier = path.read_bytes()
        add(arena, 78)
        with pytest.raises(shmbuf.ShmbufError, match=r"in memory.*leaves only.*another place"):
            arena.save(path)
        assert path.read_bytes() == earlier and len(os.listdir(shm_dir)) == 2
        with (
            pytest.raises(shmbuf.ShmbufError, match="in memory"),
            adapter.atomic_write(path) as file,
        ):
            for _ in range(80):
                file.write(bytes(MIB))
        if Machine(tmp_path).mount.type != "tmpfs":
            arena.save(tmp_path / "saved")


def test_a_save_does_not_take_an_elastic_buffers_cushion(shm_dir):
    run_as_own_job(save_into_the_cushion, shm_dir)


def save_into_the_cushion(shm_dir):
    spec = shmbuf.ReplaySpec(FIELDS, 10**7, min_capacity=40 << 10)
    with allocate(spec, 200, cushion="130MiB") as arena:
        add(arena, 40)
        with pytest.raises(shmbuf.ShmbufError, match="in memory"):
            arena.save(f"{shm_dir}/saved")
        assert len(arena.replay()) == 40 << 10


def test_a_dump_leaves_out_a_model_that_does_not_fit(shm_dir, tmp_path):
    (model := tmp_path / "model.pt").write_bytes(bytes(24 * MIB))
    options = {"step": 1, "num_envs": 1, "bad_envs": [0], "dumped_envs": [0], "history": 1}
    with pretend_limits(memory_limit="100MiB", memory_used="90MiB"):
        dump = adapter.write_nan_dump(
            None, {"x": np.ones(1)}, playback=False, directory=shm_dir, model_file=model, **options
        )
    assert os.path.exists(dump) and not list(Path(shm_dir).glob("*.pt"))


def test_a_restore_into_less_memory_favours_no_key_and_logs_each_loss(tmp_path, caplog):
    specs = dict.fromkeys("abc", shmbuf.ReplaySpec(FIELDS, 60 << 10, min_capacity=1000))
    with shmbuf.allocate(None, specs) as arena:
        for key, mib in zip(specs, (60, 60, 4), strict=True):
            add(arena, mib, key)
        arena.save(tmp_path / "saved")
    with pretend_limits(memory_limit="100MiB"), shmbuf.restore(None, tmp_path / "saved") as arena:
        held = {key: len(arena.replay(key)) for key in specs}
    assert held["c"] == 4 << 10 and held["a"] == pytest.approx(held["b"], rel=0.15)
    for key in "ab":
        logged = re.search(rf"'{key}' left out ([\d,]+) of", caplog.text)[1].replace(",", "")
        assert int(logged) == pytest.approx((60 << 10) - held[key], rel=0.05)
