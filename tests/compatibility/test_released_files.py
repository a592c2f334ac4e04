"""The release's dumps and spec files read the same, and main's dumps hold what the release's do."""

import re

import numpy as np
import pytest
from plain_values import assert_unchanged

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec, RingSpec

_STEPS, _ENVS = 30, 3


def _growing(*shape):
    values = np.random.default_rng(0).random((_STEPS, _ENVS, *shape), np.float32) + 1
    values[-8:, 1] *= 1e3
    return values


def _dump_replay(guard, store_once):
    fields = {"obs": {"a": Field(2)}, "next_obs": {"a": Field(2)}, "physics_state": Field(4)}
    fields |= {"reward": Field(bound=1e9), "terminated": Field(dtype="bool")}
    episodes = Episodes(truncated=None, store_once=store_once)
    spec = ReplaySpec(fields, 300, writers=2, envs_per_writer=_ENVS, episodes=episodes)
    obs, reward = _growing(2).reshape(-1, 2), _growing().ravel()
    reward[-2], ends = np.nan, np.arange(len(reward)) // _ENVS % 10 == 9
    rows = {"obs": {"a": obs}, "next_obs": {"a": np.roll(obs, -_ENVS, 0)}, "reward": reward}
    rows |= {"physics_state": _growing(4).reshape(-1, 4), "terminated": ends}
    with shmbuf.allocate(None, {"replay": spec}, guard=guard) as arena:
        arena.replay(lane=1).add(rows, valid=np.arange(len(reward)) != 20 * _ENVS)
        arena.replay().sample(4096)
        return arena.guard_events()


def _dump_ring(guard):
    spec = RingSpec({"obs": Field((_ENVS, _STEPS, 2)), "last": Field((_ENVS, 2))}, envs=_ENVS)
    with shmbuf.allocate(None, {"ring": spec}, guard=guard) as arena:
        for bad in (False, True, False):
            with arena.ring().write() as slot:
                slot["obs"], slot["last"] = _growing(2).swapaxes(0, 1), _growing(2)[0]
                slot["obs"][1, 25, 1] = np.inf if bad else 1
        for _ in range(2):
            arena.ring().read(timeout=5).discard()
        return arena.guard_events()


def _dump_unilab(folder):
    from shmbuf.compat.unilab import NanGuard, NanGuardCfg

    guard = NanGuard(NanGuardCfg(enabled=True, output_dir=str(folder)), _ENVS, True)
    for state in _growing(4):
        guard.capture(state)
    bad = guard.check({"obs": np.array([[1], [np.nan], [1]])}, np.ones(_ENVS))
    guard.dump(bad, "", _STEPS)


def write_dump(kind, folder):
    """Returns the events, without what differs from run to run."""
    if kind == "unilab":
        return _dump_unilab(folder)
    guard = shmbuf.Guard(dump_dir=folder, history=40)
    events = _dump_ring(guard) if kind == "ring" else _dump_replay(guard, kind == "stored once")
    return [(e.buffer, e.field, e.writer, e.env, e.step, e.element, e.sequence) for e in events]


@pytest.mark.parametrize("kind", ["replay", "stored once", "ring", "unilab"])
def test_dumps_hold_the_same_and_read_the_same(old, new, kind, tmp_path):
    written = []
    for side in (old, new):
        events = side.run(write_dump, kind, tmp_path / side.version)
        with np.load(path := tmp_path / side.version / "nan_dump_latest.npz") as dump:
            written.append({key: dump[key] for key in dump.keys() - {"meta_timestamp"}})
        written[-1]["events"] = events
        assert_unchanged(old.report("inspect", path), new.report("inspect", path))
    assert_unchanged(*written)


_AS_SAVED = {
    "plain": str.encode,
    "with a byte-order mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "pasted": lambda text: f"```\n{text}```\n".replace(" ", "\xa0").encode(),
}
_TYPED = {
    "comments.json": '// a\n{"buffers": {"weights": {"fields": {"a//b,]": [2, 3,], /* c */},},},}',
    "counts.yaml": "buffers:\n replay:\n  capacity: 1,000k\n  fields: {on: 84x84, no: '(3,)'}",
    "anchors.yaml": "appo: {<<: &a {num_envs: 8, obs_dim: 5, action_dim: 2, critic_dim: 0}, "
    "steps_per_env: 4}\noffpolicy: {<<: *a, replay_buffer_n: 9, batch_size: 3, "
    "updates_per_step: 1}",
}


def assert_read_alike(old, new, path):
    options = ("--memory-limit", "4TiB", "--shm-size", "4TiB")
    before, after = (side.report("plan", path, *options) for side in (old, new))
    for report in (before, after):
        report["buffers"] = {
            key: [buffer["kind"], buffer["payload_bytes"], buffer["segment_bytes"]]
            for key, buffer in report["buffers"].items()
        }
    for key in ("buffers", "segment_bytes", "processes"):
        assert_unchanged(before[key], after[key])


@pytest.mark.parametrize("suffix", [True, False])
@pytest.mark.parametrize("saved", _AS_SAVED)
@pytest.mark.parametrize("form", ["toml", "yaml", "json"])
def test_spec_files_with_every_option(old, new, released, tmp_path, form, saved, suffix):
    text = (released / f"tests/budget/golden/specs_v1.{form}").read_text()
    (path := tmp_path / f"run.{form if suffix else 'txt'}").write_bytes(_AS_SAVED[saved](text))
    assert_read_alike(old, new, path)


@pytest.mark.parametrize("name", [*_TYPED, "documented.toml"])
def test_spec_files_as_people_type_them(old, new, released, tmp_path, name):
    documented = re.search(r"```toml\n(.*?)```", (released / "docs/budget.md").read_text(), re.S)
    (tmp_path / name).write_text(_TYPED.get(name, documented[1]))
    assert_read_alike(old, new, tmp_path / name)
