"""Each new row is given once, or counted as missed."""

import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from elastic_kit import look, vise
from processes import finish, run_to_end, running
from replay_kit import STEP_FIELDS, episodes, exported, one_replay, steps

import shmbuf
from shmbuf import Field, Guard, ReplaySpec, SchemaError
from shmbuf.buffers.replay import cursor as cursors
from shmbuf.buffers.replay.row_range import RowRange
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.guard.settings import write_settings

GOLDEN = Path(__file__).parent / "golden" / "cursor_v1.pkl"
NUMBER = {"obs": Field()}
ONCE = episodes(store_once=True, mean_length=1)


class Follower:
    """Reads on from a cursor, which it keeps as a pickle."""

    def __init__(self, replay, cursor=None):
        self.replay, self.saved = replay, pickle.dumps(cursor)
        self.seen, self.missed = [], 0

    def read(self, chunks=None, between=lambda: None, **options):
        export = self.replay.export(since=pickle.loads(self.saved), **options)
        new = []
        for _, chunk in zip(range(10**9 if chunks is None else chunks), export, strict=False):
            new += chunk["obs"].reshape(len(chunk.ids), -1)[:, -1].tolist()
            between()
        self.saved, self.missed = pickle.dumps(export.cursor), self.missed + export.missed
        self.seen += new
        return new


def test_only_the_rows_since_are_given_and_those_gone_are_counted():
    with one_replay(NUMBER, 10) as (_, replay):
        replay.add({"obs": np.arange(4)})
        follower = Follower(replay, first := replay.cursor())
        assert follower.read() == []
        replay.add({"obs": np.arange(4, 8)}, valid=np.array([1, 0, 1, 1], bool))
        assert follower.read() == [4, 6, 7] and follower.read() == []
        replay.add({"obs": np.arange(8, 38)}, valid=np.arange(30) % 2 == 0)
        assert follower.read() == [28, 30, 32, 34, 36] and follower.missed == 10
        assert replay.export(since=first).missed == 13 and replay.export().missed == 0
        assert pickle.loads(follower.saved) == replay.cursor() != first
        assert "after 22 rows of 'replay'" in repr(replay.cursor())


def test_an_export_copies_only_the_fields_asked_for():
    fields = {**STEP_FIELDS, "image": Field(1 << 20, "uint8")}
    with one_replay(fields, 20, episodes=ONCE) as (_, replay):
        cursor = replay.cursor()
        replay.add(steps(np.arange(20)) | {"image": np.zeros((20, 1 << 20), np.uint8)})
        (chunk,) = replay.export(since=cursor, fields=["next_obs"])
        assert list(chunk) == ["next_obs"] and chunk["next_obs"].tolist() == [*range(1, 20)]
        with pytest.raises(SchemaError, match="Did you mean 'reward'"):
            replay.export(fields=["rewards"])


STORAGES = {
    "fixed": {},
    "pooled": {"pooled": True},
    "elastic": {"min_capacity": 60},
    "compressed": {"pooled": True},
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("form", ["plain", "episodes", "once", "stacks"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))]
)
def test_a_follower_accounts_for_every_row(storage, form, seed, tmp_path):
    rng, envs, lanes = np.random.default_rng(seed), 3, 2
    frame = Field(16, compress=storage == "compressed")
    options = {
        "plain": None,
        "episodes": episodes(),
        "once": ONCE,
        "stacks": episodes(store_once=True, mean_length=1, stack={"obs": 3}),
    }
    fields = STEP_FIELDS | {"obs": frame, "next_obs": frame}
    shape = {"writers": lanes, "envs_per_writer": envs, "episodes": options[form]}
    with one_replay(fields, 120, **shape, **STORAGES[storage]) as (arena, replay):
        write_settings(arena._ref.session().segment, Guard(dump_dir=tmp_path))  # with no process
        writers, times = [arena.replay(lane=lane) for lane in range(lanes)], [0] * lanes

        def add(most=4):
            lane, count = rng.integers(lanes), rng.integers(1, most) * envs
            obs = 10_000 * lane + times[lane] + np.arange(count)
            times[lane] += count
            reward = np.where(rng.random(count) < 0.03, np.nan, 1)
            rows = steps(obs, obs + envs, rng.random(count) < 0.2, reward)
            rows |= {name: rows[name][:, None].repeat(16, 1) for name in ("obs", "next_obs")}
            writers[lane].add(rows, valid=rng.random(count) < 0.9)

        add()
        export = replay.export(chunk_rows=rng.choice([1, 2, 100]))
        early = [v for chunk in export for v in chunk["obs"].reshape(len(chunk.ids), -1)[:, -1]]
        follower = Follower(replay, export.cursor)
        follower.seen, follower.missed = early, export.missed
        for _ in range(60):
            match rng.integers(8):
                case 0:
                    add(50)
                case 1:
                    writers[rng.integers(lanes)].release_lane()
                case 2:
                    follower.read(rng.integers(4), chunk_rows=rng.integers(1, 8))
                case 3:
                    follower.read(None, lambda: add(20), chunk_rows=rng.integers(4, 30))
                case 4:
                    follower.read()
                case _:
                    add()
        for writer in writers:
            writer.break_episodes()
        follower.read()
        assert len(set(follower.seen)) == len(follower.seen) == replay.added - follower.missed
        held = {v for c in replay.export() for v in c["obs"].reshape(len(c.ids), -1)[:, -1]}
        assert held and held <= set(follower.seen) and follower.missed


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("more", [30, 60, 130])
@pytest.mark.parametrize(
    "before", [(RowRange, "flags"), (ReplayStorage, "fetch"), (RowRange, "places")]
)
def test_rows_overwritten_while_a_chunk_is_read_are_counted_once(pooled, more, before, monkeypatch):
    with one_replay(NUMBER, 100, pooled=pooled) as (_, replay):
        follower, original = Follower(replay, replay.cursor()), getattr(*before)
        replay.add({"obs": np.arange(100)}, valid=np.arange(100) % 3 > 0)

        def overtaken(*arguments):
            monkeypatch.setattr(*before, original)
            replay.add({"obs": np.arange(100, 100 + more)}, valid=np.arange(more) % 7 > 0)
            return original(*arguments)

        monkeypatch.setattr(*before, overtaken)
        follower.read(1, chunk_rows=50)
        (mark,) = pickle.loads(follower.saved)._marks
        valid = np.concatenate([np.arange(100) % 3, np.arange(more) % 7]) > 0
        assert len(follower.seen) + follower.missed == valid[: mark.position].sum()
        follower.read()
        assert len(set(follower.seen)) == len(follower.seen) == replay.added - follower.missed


def test_a_step_that_awaits_its_successor_comes_later():
    with one_replay(STEP_FIELDS, 90, envs_per_writer=3, episodes=ONCE) as (_, replay):
        since_start, from_nothing = Follower(replay, replay.cursor()), Follower(replay)
        replay.add(steps([0, 1, 2], [3, 4, 5], done=[False, True, False]))
        assert (since_start.read(), from_nothing.read(), from_nothing.read()) == ([], [1], [])
        replay.add(steps([3, 4, 5], [6, 7, 8]))
        assert (since_start.read(), from_nothing.read()) == ([0, 1, 2], [0, 2])
        replay.release_lane()
        assert since_start.read() == from_nothing.read() == [3, 4, 5]
        assert since_start.missed == from_nothing.missed == 0


def add_and_end(arena, killed):
    arena.replay().add(steps([0, 1, 2, 3], [2, 3, 4, 5], done=[False, False, True, False]))
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    arena.close()


@pytest.mark.parametrize("killed", [False, True])
def test_a_dead_writers_last_step_comes_with_its_successor(killed):
    with one_replay(STEP_FIELDS, 90, envs_per_writer=2, episodes=ONCE) as (arena, replay):
        follower = Follower(replay, replay.cursor())
        with running(add_and_end, arena, killed) as writer:
            writer.join()
        assert (follower.read(), follower.missed) == ([0, 1, 2, 3][: 4 - 2 * killed], 0)
        replay.add(steps([4, 5], done=True))
        assert (follower.read(), follower.missed) == ([2, 3] * killed + [4, 5], 0)


def test_rows_whose_memory_was_given_back_are_missed():
    fields = {"obs": Field(1024)}
    with vise(stepped=True) as limit, one_replay(fields, 8000, min_capacity=100) as (arena, replay):
        follower = Follower(replay, replay.cursor())
        replay.add({"obs": np.arange(4000, dtype="f4")[:, None].repeat(1024, 1)})

        def squeeze():
            limit.set(1)
            look(arena)

        follower.read(None, squeeze, chunk_rows=50)
        assert follower.seen == [*range(50), *range(4000 - len(replay), 4000)]
        assert follower.missed == 4000 - len(follower.seen) > 2000


def write_numbers(arena, lane, count):
    replay = arena.replay(lane=lane)
    for start in range(lane * count, (lane + 1) * count, 10):
        obs = np.arange(start, start + 10)
        replay.add(steps(obs, obs + 2, done=obs % 11 == 0), valid=obs % 13 > 0)
    arena.close()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_follower_keeps_count_beside_running_writers(pooled):
    options = {"writers": 2, "envs_per_writer": 2, "episodes": ONCE, "pooled": pooled}
    with one_replay(STEP_FIELDS, 400, **options) as (arena, replay):
        follower = Follower(replay, replay.cursor())
        with (
            running(write_numbers, arena, 0, 20_000) as one,
            running(write_numbers, arena, 1, 20_000) as other,
        ):
            while one.is_alive() or other.is_alive():
                follower.read(chunk_rows=64)
            finish(one), finish(other)
        follower.read()
        assert len(set(follower.seen)) == len(follower.seen) == replay.added - follower.missed


def adopt_and_read(specs, saved):
    with shmbuf.allocate("kept", specs, keep=True, if_exists="adopt") as arena:
        assert Follower(arena.replay(), pickle.loads(saved)).read() == [2]


def test_a_cursor_serves_the_next_owner_of_a_kept_arena():
    specs = {"replay": ReplaySpec(NUMBER, 10)}
    with shmbuf.allocate("kept", specs, keep=True) as arena:
        arena.replay().add_one({"obs": 1})
        saved = pickle.dumps(arena.replay().cursor())
        arena.replay().add_one({"obs": 2})
    run_to_end(adopt_and_read, specs, saved)


def test_a_cursor_from_elsewhere_is_refused(tmp_path):
    specs = dict.fromkeys(("replay", "other"), ReplaySpec(NUMBER, 10))
    with shmbuf.allocate("run", specs) as arena, shmbuf.allocate("next", specs) as elsewhere:
        replay = arena.replay("replay")
        replay.add_one({"obs": 1})
        cursor = replay.cursor()
        arena.save(tmp_path / "saved")
        with pytest.raises(SchemaError, match="from the buffer 'replay', not 'other'"):
            arena.replay("other").export(since=cursor)
        with pytest.raises(SchemaError, match="from arena 'run'"):
            elsewhere.replay("replay").export(since=cursor)
        for wrong in (0, replay.export(), replay.cursor):
            with pytest.raises(SchemaError, match=r"since must be what replay\.cursor\(\)"):
                replay.export(since=wrong)
        with pytest.raises(SchemaError, match="never had"):
            replay.export(since=cursors.Cursor(cursor._origin, (cursors.Mark(2, 2),)))
        export = replay.export()
    with pytest.raises(shmbuf.Closed):
        next(export)
    assert (export.missed, "after 0 rows" in repr(export.cursor)) == (0, True)
    with (
        shmbuf.restore("run", tmp_path / "saved") as arena,
        pytest.raises(SchemaError, match=r"an earlier arena called 'run'.*restored.*export\(\)"),
    ):
        arena.replay("replay").export(since=cursor)


def test_the_pickle_of_version_1_stays(monkeypatch):
    marks = (cursors.Mark(1200, 1100, 0b101), cursors.Mark(0, 0))
    cursor = cursors.Cursor(cursors.Origin(bytes(range(16)), "replay", "run"), marks)
    assert pickle.loads(GOLDEN.read_bytes()) == cursor
    assert pickle.dumps(cursor, 4) == GOLDEN.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(cursors, "_VERSION", 2)
        later = pickle.dumps(cursor)
    with pytest.raises(SchemaError, match=r"version 2.*upgrade shmbuf"):
        pickle.loads(later)


def windows(replay):
    """For the newest frame of each row that can be sampled, its 3-step transition."""
    batch = replay.sample(4000, n_step=3, gamma=1)
    parts = [batch[name].reshape(4000, -1) for name in STEP_FIELDS]
    return {row[parts[0].shape[1] - 1]: tuple(row) for row in np.hstack(parts).tolist()}


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("stack", [None, {"obs": 3}])
@pytest.mark.parametrize("envs", [1, 3])
def test_the_windows_of_a_backup_go_on_across_exports(once, stack, envs):
    rng, shape = np.random.default_rng(0), {"writers": 2, "envs_per_writer": envs}
    parts = episodes(store_once=once, mean_length=1, **({"stack": stack} if stack else {}))
    specs = dict.fromkeys(("live", "backup"), ReplaySpec(STEP_FIELDS, 600, episodes=parts, **shape))
    with shmbuf.allocate(None, specs) as arena:
        live, cursor = arena.replay("live", seed=0), arena.replay("live").cursor()

        def back_up():
            export = live.export(since=cursor)
            for chunk in export:
                arena.replay("backup", lane=chunk.ids[0] % 2).add(pickle.loads(pickle.dumps(chunk)))
            return export.cursor

        for step in range(25):
            for lane in range(2):
                obs = 1000 * lane + step * envs + np.arange(envs)
                rows = steps(obs, obs + envs, done=rng.random(envs) < 0.15)
                arena.replay("live", lane=lane).add(rows, valid=rng.random(envs) < 0.95)
            cursor = back_up() if rng.random() < 0.6 else cursor
        for lane in range(2):
            arena.replay("live", lane=lane).break_episodes()
        back_up()
        for lane in range(2):
            arena.replay("backup", lane=lane).break_episodes()
        assert windows(arena.replay("backup", seed=0)) == windows(live)


@pytest.mark.parametrize("envs", [2, 1])
@pytest.mark.parametrize("stack", [None, {"obs": 3}])
def test_a_backup_invents_nothing_where_rows_were_missed(envs, stack):
    parts = episodes(**({"stack": stack} if stack else {}))
    specs = {
        "live": ReplaySpec(STEP_FIELDS, 20, envs_per_writer=2, episodes=parts),
        "backup": ReplaySpec(STEP_FIELDS, 200, envs_per_writer=envs, episodes=parts),
    }
    with shmbuf.allocate(None, specs) as arena:
        live, backup = arena.replay("live"), arena.replay("backup", seed=0)
        cursor = live.cursor()
        for start, stop in ((0, 16), (16, 60)):
            live.add(steps(np.arange(start, stop), np.arange(start, stop) + 2))
            for chunk in (export := live.export(since=cursor)):
                backup.add(chunk)
            cursor = export.cursor
        assert len(backup) == 60 - export.missed and export.missed == (28 if stack else 24)
        batch = backup.sample(2000, n_step=3, gamma=1)
        obs, next_obs = (batch[name].reshape(2000, -1)[:, -1] for name in ("obs", "next_obs"))
        assert np.array_equal(next_obs, obs + 2 * batch["reward"])
        if stack:
            later = [frames for frames in exported(backup, "obs") if frames[-1] > 3]
            assert later and (np.diff(later) == 2).all()
