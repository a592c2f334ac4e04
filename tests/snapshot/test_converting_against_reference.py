"""Drawn histories, restored into drawn specs and compared with what was added.

Every row has a serial number, so the reference is a dict. It says what must hold for any placement.
"""

import logging
import os
from dataclasses import dataclass

import numpy as np
import pytest

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec
from shmbuf.format import geometry, replay_needs
from shmbuf.format.rows import row_format
from shmbuf.persistence.replay import conversion, placement, saved_rows

SEEDS = range(int(os.environ.get("SHMBUF_TEST_EXAMPLES", 40)))
GAMMA = 0.5
FIELDS = {
    "serial": Field(dtype="int64"),
    "obs": Field(2, "int32"),
    "next_obs": Field(2, "int32"),
    "reward": Field(dtype="float64"),
    "terminated": Field(dtype="bool"),
    "truncated": Field(dtype="uint8"),
}


@dataclass(eq=False)
class Row:
    serial: int
    id: int
    lane: int
    step: int
    obs: int
    next_obs: int
    terminated: bool
    truncated: bool
    valid: bool
    priority: float
    before: "Row | None"  # its env's last row, unless time broke off there
    after: "Row | None" = None

    @property
    def reward(self):
        return float(self.serial)

    @property
    def ends(self):
        return self.terminated or self.truncated

    @property
    def jumps(self):
        before = self.before
        return bool(before and before.valid and not before.ends and before.next_obs != self.obs)

    def follows(self, jumps_cut):
        before = self.before
        in_episode = before and before.valid and self.valid and not before.ends
        return bool(in_episode) and not (jumps_cut and self.jumps)


def drawn_spec(rng, like=None):
    """Another spec keeps about half of what it is ``like``."""
    writers, envs = int(rng.integers(1, 5)), int(rng.choice([1, 1, 2, 3, 4]))
    if like and rng.random() < 0.4:
        writers, envs = like.writers, like.envs_per_writer
    steps = int(rng.integers(4, 16))
    if like and rng.random() < 0.4:
        steps = 4 + like.capacity * int(rng.choice([1, 3])) // (writers * envs)
    episodes = Episodes(
        store_once=rng.random() < 0.5,
        stack={"obs": int(rng.integers(2, 4))} if rng.random() < 0.4 else None,
        mean_length=int(rng.choice([1, 1, 1, 8])),
        check_continuity=rng.random() < 0.7,
    )
    fields = dict(FIELDS)
    if rng.random() < 0.3:
        fields = {
            "added" if like else "dropped": Field(3, "int16"),
            **dict(reversed(fields.items())),
        }
    return ReplaySpec(
        fields,
        steps * writers * envs,
        writers=writers,
        envs_per_writer=envs,
        episodes=episodes if rng.random() < 0.9 and (not like or like.episodes) else None,
        priority=Priority(alpha=rng.choice([0.5, 1]), epsilon=0.01) if rng.random() < 0.6 else None,
        pooled=rng.random() < 0.5,
    )


def frames_of(spec):
    return spec.episodes.stack["obs"] if spec.episodes and spec.episodes.stack else 1


def stores_once(spec):
    return bool(spec.episodes and spec.episodes.store_once)


def checks(spec):
    return bool(spec.episodes and spec.episodes.check_continuity)


def play(rng, arena, spec):
    """Adds a history with ends, invalid rows, jumps and breaks. Returns its rows by serial."""
    rows, envs = {}, spec.envs_per_writer
    last, steps = [[None] * envs for _ in range(spec.writers)], [0] * spec.writers
    end, jump, invalid = (rng.choice(c) for c in ([0.02, 0.2, 0.6], [0, 0, 0.1, 0.7], [0, 0.1]))
    shares = rng.dirichlet(np.full(spec.writers, rng.choice([0.5, 50])))
    handles = [arena.replay(lane=lane) for lane in range(spec.writers)]
    for _ in range(int(rng.choice([0.3, 1, 2]) * spec.capacity / envs / 2)):
        lane, added = int(rng.choice(spec.writers, p=shares)), []
        for _ in range(rng.integers(1, 4)):
            for env, before in enumerate(last[lane]):
                serial, ends = len(rows) + 1, rng.random() < end
                goes_on = before and not before.ends and rng.random() >= jump
                row = rows[serial] = last[lane][env] = Row(
                    serial=serial,
                    id=(steps[lane] * envs + env) * spec.writers + lane,
                    lane=lane,
                    step=steps[lane],
                    obs=before.next_obs if goes_on else -serial,
                    next_obs=serial,
                    terminated=ends and serial % 3 > 0,
                    truncated=ends and serial % 3 < 2,
                    valid=rng.random() >= invalid,
                    priority=rng.uniform(0.5, 1),
                    before=before,
                )
                if before:
                    before.after = row
                added.append(row)
            steps[lane] += 1
        values = {name: np.array([getattr(row, name) for row in added]) for name in FIELDS}
        values |= {name: np.stack([values[name]] * 2, axis=1) for name in ("obs", "next_obs")}
        if "dropped" in spec.fields:
            values["dropped"] = np.ones((len(added), 3), int)
        priority = [row.priority for row in added] if spec.priority else None
        handles[lane].add(values, valid=[row.valid for row in added], priority=priority)
        if rng.random() < 0.1:
            handles[lane].break_episodes()
            last[lane] = [None] * envs
    if spec.priority and rng.random() < 0.7:
        chosen = [rows[serial] for serial in ids_by_serial(handles[0]) if rng.random() < 0.5]
        for row in chosen:
            row.priority = rng.uniform(1, 2)
        handles[0].update_priorities([row.id for row in chosen], [row.priority for row in chosen])
    return rows


def ids_by_serial(replay):
    pairs = [pair for c in replay.export() for pair in zip(c["serial"], c.ids, strict=True)]
    assert len(pairs) == len(dict(pairs)), "a row is there twice"
    return {int(serial): int(row_id) for serial, row_id in pairs}


class Restored:
    def __init__(self, rows, old, new, replay):
        self.rows, self.old, self.new, self.replay = rows, old, new, replay
        self.ids = ids_by_serial(replay)
        self.jumps_cut = stores_once(new) or checks(new) or (stores_once(old) and not checks(old))
        self.stride = new.writers * new.envs_per_writer

    def stacks_of(self, row):
        """The right stacks. Where only the new buffer stores once, a seam may hide a jump."""
        frames = [row.obs]
        while len(frames) < frames_of(self.new) and row.follows(self.jumps_cut):
            frames.insert(0, (row := row.before).obs)
        return frames[:1] * (frames_of(self.new) - len(frames)) + frames

    def check_step(self, got, first, last=None):
        """``got`` has one sampled transition, from the row ``first`` to ``last``."""
        last = last or first
        assert first.valid and got["serial"] == first.serial
        assert got["obs"][..., 1].reshape(-1).tolist() == self.stacks_of(first)
        later = [*self.stacks_of(last)[1:], last.next_obs]
        assert got["next_obs"][..., 1].reshape(-1).tolist() == later
        assert (got["terminated"], got["truncated"]) == (last.terminated, last.truncated)
        assert "added" not in got or got["added"].tolist() == [7, 8, 9]

    def lies_after(self, row, other):
        """Whether both can be sampled, and are one env's consecutive steps in the new buffer."""
        return self.ids.get(row.serial, -1) == self.ids.get(other.serial, -9999) + self.stride

    def check_rows(self):
        for chunk in self.replay.export():
            for got in each_of(chunk):
                self.check_step(got, self.rows[got["serial"]])

    def check_windows(self):
        batch = self.replay.sample(60, n_step=3, gamma=GAMMA, timeout=0)
        for got, discount in zip(each_of(batch), batch.discounts, strict=True):
            window = [self.rows[got["serial"]]]
            while GAMMA ** len(window) > discount:
                window.append(window[-1].after)
                assert window[-1].follows(self.jumps_cut)
            self.check_step(got, window[0], window[-1])
            assert got["reward"] == sum(GAMMA**k * row.reward for k, row in enumerate(window))
            after = window[-1].after
            if len(window) < 3 and after and after.follows(self.jumps_cut):
                assert not self.lies_after(after, window[-1]), "the window stopped for no reason"

    def check_sequences(self):
        batch = self.replay.sample_sequences(20, 3, burn_in=2, timeout=0)
        for sequence, mask in zip(each_of(batch), batch.mask, strict=True):
            steps = list(each_of({name: values[mask] for name, values in sequence.items()}))
            self.check_consecutive(steps, self.jumps_cut)

    def check_consecutive(self, steps, jumps_cut):
        rows = [self.rows[got["serial"]] for got in steps]
        for got, row, before in zip(steps, rows, [None, *rows], strict=False):
            self.check_step(got, row)
            assert not before or (row.before is before and row.follows(jumps_cut))
        return rows

    def check_episodes(self):
        try:
            episodes = self.replay.sample_episodes(30, timeout=0)
        except shmbuf.Timeout:
            return
        for episode in episodes:
            rows = self.check_consecutive(list(each_of(episode)), jumps_cut=False)
            assert rows[-1].ends and not rows[0].follows(self.jumps_cut)

    def check_priorities(self):
        batch = self.replay.sample(200, beta=1, fields=["serial"], timeout=0)
        if not self.old.priority:
            assert (batch.weights == 1).all()
            return
        rows = [self.rows[serial] for serial in batch["serial"]]
        leaves = np.array([row.priority + 0.01 for row in rows]) ** self.new.priority.alpha
        least = batch.weights * leaves
        assert np.allclose(least, least[:1], rtol=1e-4)


def each_of(batch):
    columns = dict(batch)
    return ({n: v[i] for n, v in columns.items()} for i in range(len(columns["serial"])))


def check_what_is_kept(restored, saved_ids, saved_len, saved_added, log):
    old, new, rows, replay = restored.old, restored.new, restored.rows, restored.replay
    left_out = saved_len - len(replay)
    assert (f"left out {left_out:,} of its {saved_len:,} rows" in log) == (left_out > 0)
    assert replay.added == saved_added
    same_lanes = (old.writers, old.envs_per_writer) == (new.writers, new.envs_per_writer)
    if new is old:
        assert saved_ids.items() <= restored.ids.items() and left_out == 0
    room = geometry.geometry_of(new, row_format(new.fields, new.episodes))
    sure = new.capacity
    lanes_fit = sure >= old.capacity and (new.pooled or not old.pooled)
    if same_lanes and lanes_fit and frames_of(new) <= frames_of(old):
        assert saved_ids.items() <= restored.ids.items()
    if frames_of(new) > 1:
        return  # which rows lend their frames depends on the placement
    kept = [rows[serial] for serial in restored.ids]
    firsts = {row.lane: row.step for row in sorted(kept, key=lambda row: -row.step)}
    newer = {s for s in saved_ids if rows[s].step >= firsts.get(rows[s].lane, np.inf)}
    # A pool drops whole blocks, which need not end at one step where a lane's envs were parted.
    missing, allowed = newer - restored.ids.keys(), 0 if same_lanes else room.rows - sure
    assert len(missing) <= allowed, "an older row was kept in the place of a newer one"
    if saved_ids.keys() - restored.ids.keys():
        unusable = sum(not row.valid for row in rows.values())
        assert len(kept) + unusable > sure - old.envs_per_writer, "there was room for more"


@pytest.mark.parametrize(
    "seeds",
    [SEEDS, pytest.param(range(1400, 1700), marks=pytest.mark.exhaustive)],
    ids=["few", "many"],
)
def test_drawn_histories_restore_into_drawn_specs(seeds, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(geometry, "_PLANNED_FINALS_BYTES", 0)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    monkeypatch.setattr(os, "fdatasync", lambda fd: None)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        # So that small buffers have many records, chunks and pieces too.
        monkeypatch.setattr(replay_needs, "_ROWS_RECORD_BYTES", int(rng.choice([1, 900, 1 << 20])))
        monkeypatch.setattr(conversion, "_CHUNK_BYTES", int(rng.choice([1, 900, 1 << 20])))
        monkeypatch.setattr(placement, "_LEAST_STEPS", int(rng.choice([1, 256])))
        monkeypatch.setattr(saved_rows, "_SMALL_STEP_BYTES", int(rng.choice([1, 100, 8192])))
        monkeypatch.setattr(geometry, "_SPARE_SHARE_DIVISOR", int(rng.choice([2, 4, 100])))
        old = drawn_spec(rng)
        new = old if rng.random() < 0.25 else drawn_spec(rng, old)
        try:
            run_case(rng, old, new, tmp_path / "saved", caplog)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


def run_case(rng, old, new, path, caplog):
    with shmbuf.allocate(None, {"replay": old}) as arena:
        rows, replay = play(rng, arena, old), arena.replay()
        saved = ids_by_serial(replay), len(replay), replay.added
        arena.save(path)
    fill = {"replay": {"added": [7, 8, 9]}} if "added" in new.fields else None
    caplog.clear()
    with (
        caplog.at_level(logging.WARNING, "shmbuf"),
        shmbuf.restore(None, path, specs={"replay": new}, fill=fill) as arena,
    ):
        restored = Restored(rows, old, new, arena.replay(seed=0))
        restored.check_rows()
        check_what_is_kept(restored, *saved, caplog.text)
        if counts := restored.replay._state().storage.native.count_jumps():
            assert checks(new) and counts[1] < 2 * counts[0] <= 2 * sum(
                r.jumps for r in rows.values()
            )
            with pytest.raises(shmbuf.SchemaError, match="do not join up"):
                restored.check_windows()
        elif restored.ids and new.episodes:
            restored.check_windows()
            restored.check_sequences()
            restored.check_episodes()
        if restored.ids and new.priority:
            restored.check_priorities()
