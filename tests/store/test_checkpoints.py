"""What a checkpoint holds, what it costs, and who can make one."""

import contextlib
import ctypes
import errno
import itertools
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from processes import eventually, finish, running
from store_kit import (
    EVERYTHING,
    FIELDS,
    PLAIN,
    column,
    files_of,
    is_durable,
    numbers,
    opened,
    owned_elsewhere,
    priorities,
    rows,
    state_of,
    step,
)

import shmbuf
from shmbuf import Episodes, Field, Guard, Pacing, Priority, ReplaySpec, WeightsSpec
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import read_settings, write_settings
from shmbuf.persistence.checkpoint import contents
from shmbuf.persistence.store.directory import peek
from shmbuf.persistence.store.keeper import Keeper

LINEAR = Priority(alpha=1, epsilon=0)


@pytest.mark.parametrize("backing", ["shm", "anonymous"])
def test_a_checkpoint_comes_back_exactly_and_nothing_later(tmp_path, backing):
    saved = {}
    with opened(EVERYTHING, tmp_path, backing=backing) as arena:
        for number in range(60):  # the buffer goes round twice
            step(arena, number)
            if number % 7 == 0:
                saved[arena.checkpoint()] = state_of(arena)
        last = state_of(arena)
    assert list(saved) == [*range(1, 10)]
    for resume, expected in [("latest", last), (9, saved[9]), (9, saved[9]), (8, saved[8])]:
        with opened(EVERYTHING, tmp_path, resume, backing=backing) as arena:
            assert state_of(arena) == expected
            step(arena, 99)
    for forgotten in (7, 9):
        with pytest.raises(shmbuf.NotFound, match=f"no checkpoint {forgotten}.*has 8"):
            opened(EVERYTHING, tmp_path, forgotten)
    with opened(EVERYTHING, tmp_path, 8) as arena:
        assert arena.checkpoint() == 10


def state_bytes(store):
    return {k: len(data) for k, data in files_of(store / "checkpoints").items() if "state" in k}


@pytest.mark.parametrize("samplers", [1, 2])
def test_a_checkpoint_writes_only_what_is_new(tmp_path, samplers):
    fields = {"obs": Field(), "hidden": Field(64, mutable=True)}
    specs = {
        "replay": ReplaySpec(fields, 50_000, priority=Priority(samplers=samplers)),
        "policy": WeightsSpec({"w": Field(50_000)}),
    }

    def new_bytes(arena):
        before = state_bytes(tmp_path)
        arena.checkpoint()
        return sum(size for name, size in state_bytes(tmp_path).items() if name not in before)

    with opened(specs, tmp_path) as arena:
        replay = arena.replay()
        replay.add({"obs": np.zeros(40_000), "hidden": np.zeros((40_000, 64))})
        replay.update_priorities(np.arange(40_000), np.full(40_000, 2))
        replay.update(np.arange(4000), {"hidden": np.ones((4000, 64))})
        arena.weights().publish({"w": np.ones(50_000)})
        assert new_bytes(arena) > 1_400_000
        assert new_bytes(arena) == 0
    with opened(specs, tmp_path, "latest") as arena:
        arena.replay().update_priorities(np.arange(0, 4000, 400), np.full(10, 3))
        arena.replay().update([7], {"hidden": np.full((1, 64), 2)})
        assert 0 < new_bytes(arena) < 3000


@pytest.mark.parametrize("changed", [1, 200])
def test_the_chain_of_deltas_stays_short(tmp_path, monkeypatch, changed):
    monkeypatch.setattr(contents, "_MOST_FILES", 5)
    specs, rng = {"replay": ReplaySpec(FIELDS, 1000, priority=LINEAR)}, np.random.default_rng(0)
    with opened(specs, tmp_path) as arena:
        (replay := arena.replay()).add(rows(0, 1000))
        for _ in range(13):
            replay.update_priorities(rng.integers(1000, size=changed), rng.random(changed))
            number, expected = arena.checkpoint(), priorities(replay)
            sizes = state_bytes(tmp_path).values()
            assert len(sizes) <= 6 and sum(sizes) < 3 * max(sizes) + 4000
    with opened(specs, tmp_path, number) as arena:
        assert priorities(arena.replay()) == expected


def test_the_newest_stored_once_step_keeps_its_updated_priority(tmp_path):
    fields = {"obs": Field(), "next_obs": Field(), "reward": Field(), "done": Field(dtype="bool")}
    episodes = Episodes(terminated="done", truncated=None, store_once=True)
    specs = {"replay": ReplaySpec(fields, 100, episodes=episodes, priority=LINEAR)}
    with opened(specs, tmp_path) as arena:
        steps = {"obs": [0, 1], "next_obs": [1, 2], "reward": [0, 0], "done": [False, True]}
        arena.replay().add(steps, priority=1)
        arena.replay().update_priorities([1], [4])
        number = arena.checkpoint()
    with opened(specs, tmp_path, number) as arena:
        batch = arena.replay(seed=0).sample(100, beta=1)
        assert dict(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True)) == {0: 1, 1: 0.25}


def test_pacing_goes_on_where_it_was(tmp_path):
    pacing = Pacing(samples_per_insert=2, tolerance=40)
    specs = {"replay": ReplaySpec(FIELDS, 100, pacing=pacing)}
    with opened(specs, tmp_path) as arena:
        arena.replay().add(rows(0, 11))
        arena.replay().sample(30)
        number = arena.checkpoint()
        arena.replay().sample(20)
    for resume, left in [("latest", 10), (number, 30)]:
        with opened(specs, tmp_path, resume) as arena:
            with pytest.raises(shmbuf.Timeout, match="pacing"):
                arena.replay().sample(left + 1, timeout=0)
            arena.replay().sample(left, timeout=60)


def test_verdicts_are_kept_and_no_bad_row_is_reported_twice(tmp_path):
    guard, store, bad = Guard(dump_dir=tmp_path, history=7), tmp_path / "store", rows(0, 100)
    bad["obs"][[3, 50]] = np.nan
    with opened(PLAIN, store) as arena:
        write_settings((session := arena._ref.session()).segment, guard)
        arena.replay().add(bad)
        Scanner(session).scan_round()
        number = arena.checkpoint()
    with opened(PLAIN, store, number) as arena:
        assert read_settings(arena._ref.session().segment) == guard
        assert arena.replay()._state().storage.lane(0).scanned_end == 100
        assert set(arena.replay().sample(5000).ids.tolist()) == set(range(100)) - {3, 50}
        assert arena.stats()["replay"].quarantined == 2 and not arena.guard_events()
    with opened(PLAIN, store, "latest", guard=False) as arena:
        assert read_settings(arena._ref.session().segment) is None


def test_an_arena_needs_no_replay_buffer_to_have_a_store(tmp_path):
    specs = {"policy": EVERYTHING["policy"]}
    with opened(specs, tmp_path) as arena:
        arena.weights().publish({"w": np.full(5, 1)})
        number = arena.checkpoint()
        arena.weights().publish({"w": np.full(5, 2)})
    for resume, version in [("latest", 2), (number, 1)]:
        with opened(specs, tmp_path, resume) as arena:
            found, arrays = arena.weights().read(timeout=0)
            assert (found, arrays["w"].tolist()) == (version, [version] * 5)


def test_a_checkpoint_needs_a_store_and_an_open_arena(tmp_path):
    with shmbuf.allocate(None, PLAIN) as arena, pytest.raises(shmbuf.SchemaError, match="store="):
        arena.checkpoint()
    with opened(PLAIN, tmp_path) as arena, pytest.raises(shmbuf.SchemaError, match="timeout"):
        arena.checkpoint(-1)
    with pytest.raises(shmbuf.Closed):
        arena.checkpoint()


def act(replay, added):
    """Adds for ever. A row's priority is its number plus 1, and its update is its negative."""
    with contextlib.suppress(shmbuf.Closed):
        for first in itertools.count(0, 10):
            replay.add(rows(first, first + 10), priority=np.arange(first, first + 10) + 1)
            added.value = first + 10
            ids, values = replay.last_ids, {"reward": -np.arange(first, first + 10)}
            # An update also counts as late while a descheduled actor holds its cell.
            while replay.update(ids, values) and len(replay.get(ids).ids) == 10:
                pass


def test_a_checkpoint_is_consistent_while_actors_go_on(tmp_path):
    specs = {"replay": ReplaySpec(FIELDS, 3000, writers=2, priority=LINEAR)}
    counts = [multiprocessing.RawValue("q") for _ in range(2)]
    with (
        opened(specs, tmp_path) as arena,
        running(act, arena.replay(lane=0), counts[0]),
        running(act, arena.replay(lane=1), counts[1]),
    ):
        for _ in range(4):
            least = max(counts[0].value, counts[1].value) + 500
            eventually(lambda least=least: min(count.value for count in counts) > least)
            arena.replay().sample(64)
            before, number = [count.value for count in counts], arena.checkpoint()
            after = [count.value for count in counts]
    with opened(specs, tmp_path, number) as arena:
        replay = arena.replay()
        ids, obs, reward = (np.array(column(replay, name)) for name in ("ids", "obs", "reward"))
        assert len(ids) >= 2900 and (obs == ids // 2).all()
        assert priorities(replay) == (obs + 1).tolist()
        for number, lane in enumerate(replay._state().storage.lanes()):
            assert before[number] <= lane.end <= after[number] + 10
            own = ids % 2 == number
            assert obs[own].tolist() == [*range(lane.oldest, lane.end)]
            updated = own & (obs < before[number] - 10)
            assert (reward[updated] == -obs[updated]).all() and (abs(reward) == obs).all()


def test_close_loses_no_add_that_returned(tmp_path):
    specs = {"replay": ReplaySpec(FIELDS, 3000, priority=LINEAR)}
    added = multiprocessing.RawValue("q")
    with opened(specs, tmp_path) as arena, running(act, arena.replay(), added) as actor:
        eventually(lambda: added.value > 100)
        arena.close()
        finish(actor)
    with opened(specs, tmp_path, "latest") as arena:
        assert added.value <= arena.replay().added <= added.value + 10


def test_several_threads_may_make_checkpoints(tmp_path):
    def work(lane):
        arena.replay(lane=lane).add(rows(0, 10))
        return arena.checkpoint()

    specs = {"replay": ReplaySpec(FIELDS, 1000, writers=4)}
    with opened(specs, tmp_path) as arena, ThreadPoolExecutor(4) as pool:
        made = list(pool.map(work, [0, 1, 2, 3] * 3))
    with opened(specs, tmp_path, max(made)) as arena:
        assert len(arena.replay()) == 120


@contextlib.contextmanager
def before_each_commit(action):
    commit = Keeper.commit

    def hooked(keeper, *arguments):
        action()
        commit(keeper, *arguments)

    with mock.patch.object(Keeper, "commit", hooked):
        yield


def test_a_signal_handler_may_make_one_in_the_midst_of_another(tmp_path):
    made, signalled, handling = [], [], threading.Event()

    def handler(*_):
        handling.set()
        arena.replay().add(rows(10, 20))
        made.append(arena.checkpoint())

    def interrupt():
        if not signalled:
            signalled.append(os.kill(os.getpid(), signal.SIGTERM))
            handling.wait(60)

    usual = signal.signal(signal.SIGTERM, handler)
    try:
        with opened(PLAIN, tmp_path) as arena, before_each_commit(interrupt):
            arena.replay().add(rows(0, 10))
            made.append(arena.checkpoint())
    finally:
        signal.signal(signal.SIGTERM, usual)
    for number in made:
        with opened(PLAIN, tmp_path, number) as arena:
            assert numbers(arena.replay()) == [*range(20)]


def test_checkpoints_that_timed_out_do_not_displace_the_last_that_returned(tmp_path):
    turns = threading.Semaphore(0)
    with opened(PLAIN, tmp_path) as arena:
        arena.replay().add(rows(0, 10))
        number = arena.checkpoint()
        with before_each_commit(turns.acquire):
            for later in range(1, 4):
                arena.replay().add(rows(10 * later, 10 * later + 10))
                with pytest.raises(shmbuf.Timeout, match="last checkpoint still stands"):
                    arena.checkpoint(timeout=0)
                turns.release()
                eventually(lambda later=later: number + later in peek(str(tmp_path)).numbers)
    with opened(PLAIN, tmp_path, number) as arena:
        assert numbers(arena.replay()) == [*range(10)]


def test_what_a_failed_checkpoint_had_is_in_the_next(tmp_path):
    with opened(EVERYTHING, tmp_path) as arena:
        step(arena, 0)
        arena.checkpoint()
        step(arena, 1)
        with (
            mock.patch.object(Keeper, "flush", side_effect=OSError(errno.ENOSPC, "full")),
            pytest.raises(shmbuf.ShmbufError, match="disk is full") as caught,
        ):
            arena.checkpoint()
        assert isinstance(caught.value, OSError) and caught.value.errno == errno.ENOSPC
        number, expected = arena.checkpoint(), state_of(arena)
    with opened(EVERYTHING, tmp_path, number) as arena:
        assert state_of(arena) == expected


def test_close_saves_the_rows_even_if_the_rest_fails_and_says_so(tmp_path, caplog):
    full = OSError(errno.ENOSPC, "full")
    with mock.patch.object(contents.RecordWriter, "finish", side_effect=full):
        with pytest.raises(OSError, match="disk is full"), opened(EVERYTHING, tmp_path) as arena:
            step(arena, 0)
        assert arena.closed and "may lack" in caplog.text and "disk is full" in caplog.text
    with opened(EVERYTHING, tmp_path, "latest") as arena:
        assert numbers(arena.replay()) == [*range(40)]


def test_a_peer_that_is_not_the_owner_makes_checkpoints(tmp_path):
    with owned_elsewhere("run", EVERYTHING, store=tmp_path) as (owner, arena):
        step(arena, 0)
        number, expected = arena.checkpoint(), state_of(arena)
        os.kill(owner.process.pid, signal.SIGSTOP)
        os.waitpid(owner.process.pid, os.WUNTRACED)
        with pytest.raises(shmbuf.Timeout, match="owner is stopped"):
            arena.checkpoint(timeout=0.01)
        owner.kill()
        with pytest.raises(shmbuf.PeerDied):
            arena.checkpoint()
    with opened(EVERYTHING, tmp_path, number) as arena:
        assert state_of(arena) == expected


def test_rows_reach_the_disk_while_the_learner_holds_the_gil(tmp_path):
    holding, held = os.pipe()

    def learn():
        library = ctypes.PyDLL(None)  # whose functions keep the GIL
        with opened(PLAIN, tmp_path):
            write, pause = library.write, library.pause
            sys.setswitchinterval(1000)
            write(held, b"!", 1)
            pause()

    with running(learn):
        os.read(holding, 1)
        with shmbuf.attach("run") as arena:
            arena.replay().add(rows(0, 100))
            eventually(lambda: is_durable(arena))
    os.close(holding)
    os.close(held)
    with opened(PLAIN, tmp_path, "latest") as arena:
        assert numbers(arena.replay()) == [*range(100)]
