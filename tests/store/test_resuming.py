"""Going on from a store: after a crash or a close, with other sizes, and when it is refused."""

import dataclasses
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
from processes import eventually, run_to_end
from store_kit import (
    EVERYTHING,
    FIELDS,
    PLAIN,
    column,
    die,
    files_of,
    numbers,
    opened,
    owned_elsewhere,
    priorities,
    rows,
    run_until_killed,
    state_of,
    step,
    wait_until_durable,
)

import shmbuf
from shmbuf import Field, NameTaken, NotFound, ReplaySpec, SchemaError
from shmbuf.budget import disk
from shmbuf.format import words
from shmbuf.memory.draft import Draft
from shmbuf.persistence.checkpoint.maker import CheckpointMaker
from shmbuf.persistence.store.directory import StoreDirectory
from shmbuf.persistence.store.keeper import Keeper


def changed(**options):
    return {"replay": dataclasses.replace(PLAIN["replay"], **options)}


@pytest.fixture
def store(tmp_path):
    """It has rows 0 to 99 in checkpoint 1, and up to 199 since."""
    with opened(PLAIN, tmp_path / "store") as arena:
        arena.replay().add(rows(0, 100))
        assert arena.checkpoint() == 1
        arena.replay().add(rows(100, 200))
    return tmp_path / "store"


def test_after_a_crash_the_latest_has_the_checkpoints_state_and_all_later_rows(tmp_path):
    with owned_elsewhere("run", EVERYTHING, store=tmp_path) as (_, arena):
        step(arena, 0)
        arena.checkpoint()
        expected = state_of(arena)
        step(arena, 2)
        wait_until_durable(arena)
    for name in ("obs", "reward"):
        expected[name] += range(80, 120)
    expected["ids"] += range(80, 160, 2)
    expected["priorities"] += [3] * 40
    with opened(EVERYTHING, tmp_path, "latest") as arena:
        assert state_of(arena) == expected | {"added": 80}


def test_rows_after_the_last_checkpoint_are_scanned_again(tmp_path):
    bad, guard = rows(0, 20), shmbuf.Guard(dump_dir=tmp_path)
    bad["obs"][7] = np.inf
    with owned_elsewhere("run", PLAIN, store=tmp_path / "store", guard=guard) as (_, arena):
        arena.replay().add(bad)
        eventually(arena.guard_events)
        wait_until_durable(arena)
    with opened(PLAIN, tmp_path / "store", "latest") as arena:
        assert set(arena.replay().sample(1000).ids.tolist()) == set(range(20)) - {7}
        assert len(eventually(arena.guard_events)) == 1


def fail_in_the_block(store):
    with pytest.raises(ZeroDivisionError), opened(EVERYTHING, store) as arena:
        step(arena, 0)
        raise ZeroDivisionError


def drop_the_handle(store):
    step(opened(EVERYTHING, store), 0)
    gc.collect()


def end_a_child(store):
    kept = []
    run_to_end(lambda: kept.append(opened(EVERYTHING, store)) or step(kept[0], 0))


def end_the_program_by_an_error(store):
    code = (
        "import sys, shmbuf, store_kit as kit\n"
        "kit.step(arena := shmbuf.allocate('run', kit.EVERYTHING, store=sys.argv[1]), 0)\n"
        "1 / 0"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run(
        [sys.executable, "-c", code, store], env=os.environ | paths, capture_output=True, text=True
    )
    assert ended.stderr.endswith("ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize(
    "end", [fail_in_the_block, drop_the_handle, end_a_child, end_the_program_by_an_error]
)
def test_every_orderly_end_saves_everything(tmp_path, end):
    with shmbuf.allocate(None, EVERYTHING) as arena:
        step(arena, 0)
        expected = state_of(arena)
    end(tmp_path)
    with opened(EVERYTHING, tmp_path, "latest") as arena:
        assert state_of(arena) == expected


@pytest.mark.parametrize(("step_of_it", "closes"), [("_look", True), ("_cut", False)])
def test_a_finaliser_may_end_the_arena_on_the_stores_own_threads(tmp_path, step_of_it, closes):
    def run():
        step(last := opened(EVERYTHING, tmp_path), 0)
        segment, handles = last._ref.session().segment, [last]
        del last
        usual = getattr(Keeper, step_of_it)

        def collecting(keeper, *arguments):
            with keeper._mutex:
                if handles and closes:
                    handles[0].close()
                handles.clear()
            return usual(keeper, *arguments)

        with mock.patch.object(Keeper, step_of_it, collecting):
            segment.control.add(words.CHECKPOINTS_ASKED, step_of_it == "_cut")
            segment.control.notify(words.CHECKPOINT_ASK_SIGNAL)
            eventually(lambda: not handles and threading.active_count() == 1)

    run_to_end(run)
    with opened(EVERYTHING, tmp_path, "latest") as arena:
        assert len(arena.replay()) == 40 and arena.weights().version == 1


def test_ctrl_c_during_close_loses_nothing(tmp_path):
    commit, interrupted = Keeper.commit, threading.Event()

    def interrupt(*arguments):
        while not interrupted.wait(0.05):  # one that comes just before a wait does not end it
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        commit(*arguments)

    def handler(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    step(arena := opened(EVERYTHING, tmp_path), 0)
    expected, usual = state_of(arena), signal.signal(signal.SIGUSR1, handler)
    try:
        with mock.patch.object(Keeper, "commit", interrupt), pytest.raises(KeyboardInterrupt):
            arena.close()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    with opened(EVERYTHING, tmp_path, "latest") as arena:
        assert state_of(arena) == expected


def test_a_forked_child_neither_closes_the_store_nor_holds_it(store):
    with opened(PLAIN, store, "latest") as arena:
        run_to_end(arena.close)
        run_to_end(lambda: arena.replay().add(rows(200, 210)) or arena.checkpoint())
        assert arena.checkpoint() == 3
    with opened(PLAIN, store, 2) as arena:
        assert numbers(arena.replay()) == [*range(210)]


def test_a_closed_arena_leaves_no_thread_or_descriptor(store):
    def in_use():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), {thread.name for thread in threading.enumerate()}

    descriptors, threads = in_use()
    with opened(PLAIN, store, "latest") as arena:
        arena.replay().sample(100)
        arena.checkpoint()
    with pytest.raises(NameTaken):
        opened(PLAIN, store)
    # Closing does not wait for the thread that reports on memory.
    eventually(lambda: (now := in_use())[0] <= descriptors and now[1] <= threads)


class Tensor:
    """Has what matters of ``torch.tensor(1)``."""

    ndim = 0

    def item(self):
        return 1


@pytest.mark.parametrize("number", [np.int64(1), np.array(1), np.array([1]), 1.0, Tensor()])
def test_a_number_may_come_back_as_an_array(store, number):
    with opened(PLAIN, store, number) as arena:
        assert len(arena.replay()) == 100


@pytest.mark.parametrize("resume", [True, False, 0, -1, 1.5, "1", "last", [1], np.ones(2, int)])
def test_a_wrong_resume_is_refused(tmp_path, resume):
    with pytest.raises(SchemaError, match=r'resume must be "latest", or a number'):
        opened(PLAIN, tmp_path / "new", resume)


@pytest.mark.parametrize("option", [{"resume": "latest"}, {"max_disk": "1GiB"}])
def test_the_options_of_a_store_need_one(option):
    with pytest.raises(SchemaError, match="pass store= too"):
        shmbuf.allocate(None, PLAIN, **option)


@pytest.mark.parametrize(
    "specs, options, error, message",
    [
        (PLAIN, {"resume": 3}, NotFound, "no checkpoint 3.*mounted"),
        (changed(pooled=False), {}, SchemaError, "pooled=False"),
        (PLAIN, {"max_disk": 1000}, shmbuf.BudgetExceeded, "max_disk"),
        (PLAIN, {"memory_limit": "2MiB"}, shmbuf.BudgetExceeded, "memory"),
    ],
)
def test_a_new_store_that_is_refused_leaves_nothing(tmp_path, specs, options, error, message):
    with pytest.raises(error, match=message):
        shmbuf.allocate("run", specs, store=tmp_path / "runs" / "7", **options)
    assert not list(tmp_path.iterdir())


def test_a_store_that_never_had_data_is_as_good_as_new(tmp_path):
    opened(EVERYTHING, tmp_path, "latest").close()
    with opened(PLAIN, tmp_path) as arena:
        assert arena.specs == PLAIN


def test_a_directory_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "model.pt").write_text("precious")
    with pytest.raises(NameTaken, match=r"model\.pt"):
        opened(PLAIN, tmp_path, "latest")
    assert os.listdir(tmp_path) == ["model.pt"]


@pytest.mark.parametrize(
    "specs, options, error, message",
    [
        (PLAIN, {"resume": None}, NameTaken, 'has data.*resume="latest".*resume=1 '),
        (PLAIN, {"resume": 2}, NotFound, "no checkpoint 2"),
        (changed(writers=2), {}, SchemaError, r"writers = 1, not 2.*restore\(.*specs="),
        (changed(fields={"obs": Field(3)}), {}, SchemaError, "field 'reward'"),
        (changed(pooled=False), {}, SchemaError, "pooled"),
        (EVERYTHING, {}, SchemaError, "'policy' is only in the specs given"),
        (PLAIN, {"memory_limit": "2MiB"}, shmbuf.BudgetExceeded, "memory"),
        (PLAIN, {"max_disk": 1000}, shmbuf.BudgetExceeded, "max_disk"),
    ],
)
def test_a_resume_that_is_refused_forgets_nothing(store, specs, options, error, message):
    before = files_of(store)
    with pytest.raises(error, match=message):
        shmbuf.allocate("run", specs, store=store, **{"resume": 1, **options})
    assert files_of(store) == before


def test_a_resume_that_does_not_get_its_name_forgets_nothing(store):
    before, publish, rivals = files_of(store), Draft.publish, []

    def lose_the_race(draft):
        with mock.patch.object(Draft, "publish", publish):
            rivals.append(shmbuf.allocate("run", PLAIN))
        publish(draft)

    with mock.patch.object(Draft, "publish", lose_the_race):
        for message in ("meanwhile", "live owner"):
            with pytest.raises(NameTaken, match=message):
                opened(PLAIN, store, 1)
    rivals[0].close()
    assert files_of(store) == before


def test_nobody_attaches_before_the_store_has_gone_back(store):
    go_back, tried = StoreDirectory.go_back, []

    def try_first(*arguments):
        with pytest.raises(NotFound, match="not finished resuming") as caught:
            shmbuf.attach("run")
        tried.append(caught)
        go_back(*arguments)

    with mock.patch.object(StoreDirectory, "go_back", try_first), opened(PLAIN, store, 1):
        shmbuf.attach("run").close()
    assert tried


def test_a_store_that_another_run_holds_is_refused(store, no_patience):
    with opened(PLAIN, store, "latest") as arena:
        with pytest.raises(NameTaken, match="in use by arena 'run'"):
            shmbuf.allocate("other", PLAIN, store=store, resume=1, if_exists="replace")
        assert len(arena.replay()) == 200


def test_a_cell_that_is_run_again_replaces_its_own_arena(store):
    first = opened(PLAIN, store, "latest")
    first.replay().add(rows(200, 210))
    for options, error in [({}, NameTaken), ({"resume": 5}, NotFound)]:
        with pytest.raises(error):
            opened(PLAIN, store, if_exists="replace", **options)
    assert not first.closed
    second = opened(PLAIN, store, "latest", if_exists="replace")
    assert first.closed and numbers(second.replay()) == [*range(210)]
    with opened(PLAIN, store, 1, if_exists="replace") as third:
        assert second.closed and numbers(third.replay()) == [*range(100)]


@pytest.mark.parametrize(
    "sizes, oldest",
    [
        ({"capacity": 30}, 170),
        ({"capacity": 50_000, "max_bytes": "8MiB"}, 0),
        ({"capacity": None, "min_capacity": 10}, 0),
    ],
)
def test_a_resume_takes_other_sizes(store, caplog, sizes, oldest):
    with opened(changed(**sizes), store, "latest", max_disk="64MiB") as arena:
        assert arena.specs == changed(**sizes)
        assert numbers(arena.replay()) == column(arena.replay(), "ids") == [*range(oldest, 200)]
        assert ("left out the oldest 170 of its 200" in caplog.text) == bool(oldest)
        arena.replay().add(rows(200, 210))
    with opened(PLAIN, store, "latest") as arena:
        assert numbers(arena.replay()) == [*range(oldest + 10 * bool(oldest), 210)]
    with opened(PLAIN, store, 1) as arena:
        assert numbers(arena.replay()) == [*range(100)]


def test_a_buffer_with_no_capacity_keeps_its_rows_with_less_headroom(tmp_path, monkeypatch):
    specs, options = changed(capacity=None), {"max_disk": "64MiB"}
    with opened(specs, tmp_path, **options) as arena:
        arena.replay().add(rows(0, 5000))
    monkeypatch.setattr(disk, "_INDEX_DIVISOR", 1 << 30)  # its usual share now indexes no row
    with opened(specs, tmp_path, "latest", **options) as arena:
        assert numbers(arena.replay()) == [*range(5000)]


def test_priorities_and_updates_follow_their_rows_into_another_capacity(tmp_path):
    def held(replay):
        parts = column(replay, "ids"), column(replay, "reward"), priorities(replay)
        return set(zip(*parts, strict=True))

    with opened(EVERYTHING, tmp_path) as arena:
        for number in range(40):
            step(arena, number)
        had = held(arena.replay())
    for capacity in (5000, 300):
        specs = EVERYTHING | {
            "replay": dataclasses.replace(EVERYTHING["replay"], capacity=capacity)
        }
        with opened(specs, tmp_path, "latest") as arena:
            has = held(arena.replay())
            assert has <= had and len(has) >= min(capacity, len(had))


def test_buffers_and_fields_may_come_in_another_order(tmp_path):
    specs = {"a": PLAIN["replay"], "b": PLAIN["replay"]}
    with opened(specs, tmp_path) as arena:
        arena.replay("a").add(rows(0, 5))
    turned = ReplaySpec(dict(reversed(FIELDS.items())), 1000)
    with opened({"b": turned, "a": turned}, tmp_path, "latest") as arena:
        assert numbers(arena.replay("a")) == [*range(5)] and not len(arena.replay("b"))


def test_a_resume_reads_no_row(store):
    for path in store.glob("0/*.rows"):
        path.write_bytes(bytes(path.stat().st_size))
    with opened(PLAIN, store, "latest") as arena:
        assert len(arena.replay()) == 200
        with pytest.raises(shmbuf.CorruptSegment, match=r"\.rows"):
            arena.replay().sample(1)


def test_a_damaged_file_of_a_checkpoint_is_named(tmp_path):
    with opened(EVERYTHING, tmp_path) as arena:
        step(arena, 0)
        number = arena.checkpoint()
        files = files_of(tmp_path / "checkpoints")
    assert len(files) == 4
    for name, data in files.items():
        (tmp_path / "checkpoints" / name).write_bytes(data[:-9] + b"?" + data[-8:])
        before = files_of(tmp_path)
        with pytest.raises(shmbuf.CorruptSegment, match=name):
            opened(EVERYTHING, tmp_path, number)
        assert files_of(tmp_path) == before
        (tmp_path / "checkpoints" / name).write_bytes(data)


def since(arena, cursor):
    export = arena.replay().export(since=pickle.loads(pickle.dumps(cursor)))
    return numbers(arena.replay(), export), export.missed


def test_a_cursor_goes_on_unless_its_rows_were_forgotten(tmp_path):
    with opened(PLAIN, tmp_path) as arena:
        arena.replay().add(rows(0, 5))
        early = arena.replay().cursor()
        arena.replay().add(rows(5, 10))
        number, exact = arena.checkpoint(), arena.replay().cursor()
        arena.replay().add(rows(10, 15))
        late = arena.replay().cursor()
    with shmbuf.allocate("another-name", PLAIN, store=tmp_path, resume="latest") as arena:
        arena.replay().add(rows(15, 20))
        assert since(arena, late) == ([*range(15, 20)], 0)
    for resume in (number, "latest"):
        with opened(PLAIN, tmp_path, resume) as arena:
            arena.replay().add(rows(100, 120 if resume == number else 100))
            assert since(arena, early) == ([*range(5, 10), *range(100, 120)], 0)
            assert since(arena, exact) == ([*range(100, 120)], 0)
            with pytest.raises(SchemaError, match=f"forgotten.*back to checkpoint {number}"):
                since(arena, late)


def test_a_cursor_that_had_read_what_a_crash_lost_goes_on_with_the_new_rows(store, tmp_path):
    def crash():
        arena = opened(PLAIN, store, "latest")
        for log in arena._ref.session()._parts[CheckpointMaker]._keeper._logs:
            log.flusher.stop()
        arena.replay().add(rows(200, 210))
        (tmp_path / "cursor").write_bytes(pickle.dumps(arena.replay().cursor()))
        die()

    run_until_killed(crash)
    with opened(PLAIN, store, "latest") as arena:
        arena.replay().add(rows(300, 320))
        cursor = pickle.loads((tmp_path / "cursor").read_bytes())
        assert since(arena, cursor) == ([*range(300, 320)], 0)


def test_a_cursor_means_nothing_in_a_new_store_at_the_same_path(store, tmp_path):
    with opened(PLAIN, store, "latest") as arena:
        cursor = arena.replay().cursor()
    store.rename(tmp_path / "old")
    with opened(PLAIN, store) as arena, pytest.raises(SchemaError, match="an earlier arena"):
        since(arena, cursor)
    with opened(PLAIN, tmp_path / "old", "latest") as arena:
        assert since(arena, cursor) == ([], 0)
