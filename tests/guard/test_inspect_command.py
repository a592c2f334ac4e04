import json
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from guarded import dumps_in, load, without_scanner

import shmbuf
from shmbuf import Field, ReplaySpec, RingSpec
from shmbuf.cli import _shmbuf
from shmbuf.testing import pretend_limits

GOLDEN = Path(__file__).parent / "golden" / "dump_v1.npz"


def inspect(*arguments, status=0, charset="utf-8"):
    result = CliRunner(charset=charset).invoke(_shmbuf, ["inspect", *map(str, arguments)])
    assert isinstance(result.exception, SystemExit | None), result.exception
    assert result.exit_code == status, result.output
    return result.output


def report(*arguments):
    return json.loads(inspect(*arguments, "--json"), parse_constant=pytest.fail)


def dump_rows(folder, fields, rows, envs=1, valid=None):
    with without_scanner(
        {"r": ReplaySpec(fields, 600, envs_per_writer=envs)}, dump_dir=folder
    ) as a:
        a.replay().add(rows, valid=valid)
        list(a.replay().export())
        return a.guard_events()[0].dump


@pytest.fixture
def blow_up(tmp_path):
    """In env 2, qvel[4] takes off at step 40 and reward at 52; both are NaN at 59, as is env 0."""
    fields = {"reward": Field(), "action": Field(2, bound=5), "qvel": Field(6), "$_": Field()}
    rng = np.random.default_rng(0)
    rows = {name: rng.uniform(0.5, 1, (60, 3, *field.shape)) for name, field in fields.items()}
    rows["qvel"][40:, 2, 4] = -20 * 3.0 ** np.arange(20)
    rows["reward"][52:, 2] = 1e3
    rows["qvel"][59, 2, 4] = rows["reward"][59, 2] = rows["reward"][59, 0] = np.nan
    return dump_rows(
        tmp_path, fields, {k: v.reshape(180, *v.shape[2:]) for k, v in rows.items()}, 3
    )


def test_it_names_the_first_bad_value_and_what_grew_before_it(blow_up):
    text = inspect(blow_up)
    assert "First bad value: nan in qvel[4] of env 2, at step 59" in text
    assert text.index("qvel[4] took off at step 40") < text.index("reward took off at step 52")
    assert "action took off" not in text
    assert "2 of 3 envs bad: 0, 2" in text
    assert max(map(len, text.splitlines()[1:])) <= 80
    assert inspect(blow_up.parent) == text
    assert inspect(blow_up, charset="ascii").isascii()


def test_json_is_strict_and_has_every_magnitude(blow_up):
    found = report(blow_up)
    assert found["first"] == found["faults"][0]
    assert [(f["field"], f["element"], f["env"], f["value"]) for f in found["faults"]] == [
        ("qvel", [4], 2, "nan"),
        ("reward", [], 2, "nan"),
        ("reward", [], 0, "nan"),
    ]
    assert [(g["field"], g["offset"]) for g in found["growth"]] == [("qvel", -19), ("reward", -7)]
    assert found["magnitudes"]["qvel"][40:43] == [20, 60, 180]


def test_another_env_can_be_followed_if_the_dump_has_it(blow_up):
    assert "Nothing in env 0 grew" in inspect(blow_up, "--env", 0)
    assert "whose envs are 0, 2" in inspect(blow_up, "--env", 1, status=1)


def test_plot_writes_a_png_beside_the_dump(blow_up):
    inspect(blow_up, "--plot")
    picture = blow_up.with_suffix(".png").read_bytes()
    assert picture.startswith(b"\x89PNG")
    assert min(struct.unpack(">II", picture[16:24])) > 400


def test_plot_copes_with_the_largest_floats_and_a_single_step(tmp_path):
    rows = {"huge": [1.7e308], "zero": [0.0], "bad": [np.inf]}
    dump = dump_rows(tmp_path, dict.fromkeys(rows, Field(dtype="float64")), rows)
    assert "inf in bad" in inspect(dump, "--plot", tmp_path / "out.png")
    assert (tmp_path / "out.png").stat().st_size > 1000


def test_plot_names_its_extra_and_never_overwrites_the_dump(blow_up, monkeypatch):
    assert "must end in .png" in inspect(blow_up, "--plot", blow_up, status=2)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in inspect(blow_up, "--plot", status=1)


def test_it_judges_as_the_guard_did(tmp_path):
    fields = {"logits": Field(check=False), "half": Field(dtype="bfloat16", bound=100)}
    rows = {"logits": np.full(4, -np.inf), "half": np.array([1, np.nan, 2, 512])}
    dump = dump_rows(tmp_path, fields, rows, valid=np.array([True, False, True, True]))
    assert "First bad value: 512 (bound 100) in half of env 0, at step 3" in inspect(dump)
    assert len(report(dump)["faults"]) == 1
    assert report(dump)["magnitudes"]["half"] == [1, None, 2, 512]


def test_in_a_ring_a_step_comes_before_the_rollouts_last_observation(tmp_path):
    fields = {"last_obs": Field((4, 3)), "obs": Field((4, 5, 3)), "reward": Field((4, 5))}
    with without_scanner({"ring": RingSpec(fields, envs=4)}, dump_dir=tmp_path) as arena:
        with arena.ring().write() as slot:
            slot["obs"][1, 2:, 1] = slot["last_obs"][1, 1] = np.nan
        with pytest.raises(shmbuf.BadValue):
            arena.ring().read(timeout=0)
    text = inspect(*dumps_in(tmp_path))
    assert "First bad value: nan in obs[1] of env 1, at step 2" in text
    assert "also nan in last_obs[1] of env 1, in the end" in text


def test_the_golden_dump_and_one_with_only_unilabs_keys_are_read(tmp_path):
    assert "nan in obs/speed[1] of env 1, at step 20" in inspect(GOLDEN)
    ours = ("field_", "meta_format", "meta_fields", "meta_valid", "meta_writer")
    arrays = {key: a for key, a in load(GOLDEN).items() if not key.startswith(ours)}
    np.savez(tmp_path / "clean.npz", **arrays)
    assert "No value in the dump is bad" in inspect(tmp_path / "clean.npz")
    arrays["states"][4, 1, 2] = np.nan
    np.savez(tmp_path / "bad.npz", **arrays)
    assert "nan in physics_state[2] of env 4, at step 19" in inspect(tmp_path / "bad.npz")
    np.savez(tmp_path / "empty.npz", **{**arrays, "states": np.array([])})
    assert "no history to plot" in inspect(tmp_path / "empty.npz", "--plot", status=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"meta_format_version": 2}, "upgrade shmbuf"),
        ({"states": np.array([{}], object)}, "not a dump"),
        ({"states": np.zeros(3)}, "not a dump"),
        ({"field_done": np.zeros((6, 2), "U1")}, "not a dump"),
        ({"meta_fields": "[1]"}, "not a dump"),
        ({"meta_dumped_env_ids": 3}, "not a dump"),
        ({"meta_valid": np.ones(2)}, "not a dump"),
    ],
)
def test_a_dump_that_makes_no_sense_is_refused(change, message, tmp_path):
    np.savez(tmp_path / "odd.npz", **{**load(GOLDEN), **change})
    assert message in inspect(tmp_path / "odd.npz", status=1)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "x.npz"
    assert "is not a file" in inspect(path, status=1)
    assert "nan_dump_latest.npz is not a file" in inspect(tmp_path, status=1)
    for content in (b"", b"text", GOLDEN.read_bytes()[:-40]):
        path.write_bytes(content)
        assert "not a dump" in inspect(path, status=1)
    np.savez(path, weights=np.ones(3))
    assert "meta_dumped_env_ids" in inspect(path, status=1)


def test_a_dump_too_large_for_the_memory_left_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("states.npy", bytes(4 << 20))
    with pretend_limits(memory_limit="16MiB"):
        assert "unpacks to 4.00 MiB" in inspect(tmp_path / "big.npz", status=1)
