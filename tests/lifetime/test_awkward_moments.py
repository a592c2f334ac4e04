"""Signal handlers inside calls, forks inside imports, kills inside saves, and children's ends."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from lifetime_kit import PATIENCE, SPECS, held, put, python, rows, take
from processes import eventually, run_to_end, running

import shmbuf
from shmbuf.format.snapshot import RecordWriter
from shmbuf.support import atomic_write

LAYERS = {name: shmbuf.Field(3, "int64") for name in "abc"}


def handled_at(step, handler, act):
    """Runs ``handler`` at one of the places where a signal's would. False if there are too few."""
    places = itertools.count(1)
    struck = []

    def profile(frame, event, argument):
        if event in ("call", "c_return") and next(places) == step:
            struck.append(step)
            handler()

    sys.setprofile(profile)
    try:
        act()
    finally:
        sys.setprofile(None)
    return bool(struck)


def layers(number):
    return {name: np.full(3, number) for name in LAYERS}


def whole(weights):
    version, arrays = weights.read(timeout=0)
    (number,) = {int(value) for array in arrays.values() for value in array}
    return version, number


@pytest.mark.parametrize("handler_does", ["close", "publish", "both"])
def test_a_handler_in_the_midst_of_publish_tears_nothing_and_reuses_no_version(handler_does):
    def trial(step):
        arena, versions = shmbuf.attach("run"), {}
        weights = arena.weights()

        def publish(handle, number):
            version = handle.publish(layers(number), timeout=0)
            assert versions.setdefault(version, number) == number

        def handler():
            if handler_does != "close":
                publish(weights, 2)
            if handler_does != "publish":
                arena.close()
            publish(other, 3)
            publish(other, 4)

        def act():
            with contextlib.suppress(shmbuf.Closed):
                publish(weights, 1)

        publish(weights, 0)
        with arena:
            struck = handled_at(step, handler, act)
            assert whole(other) == max(versions.items())
            assert sorted(versions) == list(range(min(versions), max(versions) + 1)) or (
                handler_does != "publish"
            )
        return struck

    with shmbuf.allocate("run", {"policy": shmbuf.WeightsSpec(LAYERS)}) as owner:
        other = owner.weights()
        assert next(step for step in itertools.count(1) if not trial(step)) > 20


def test_a_handler_that_closes_during_a_first_use_leaves_no_peer_and_no_lane():
    def trial(step):
        link = type(owner._ref)(*owner._ref.__reduce__()[1])
        replay = shmbuf.Replay(link, "replay", None, None)

        def act():
            with contextlib.suppress(shmbuf.Closed):
                replay.add(rows(1))

        struck = handled_at(step, link.close, act)
        if not struck:
            link.close()
        assert sum(peer.alive for peer in owner.peers()) == 1
        owner.replay().sample(1, timeout=0)  # which would tell of a writer's death
        return struck

    with shmbuf.allocate("run", {"replay": SPECS["replay"]}) as owner:
        with shmbuf.attach("run") as first:
            first.replay().add(rows(1))
        assert next(step for step in itertools.count(1, 7) if not trial(step)) > 100


def test_finalisers_in_a_forked_child_cannot_act_for_the_parent():
    refused = multiprocessing.get_context("fork").RawValue("i", 0)
    parent, local, ready, done = (
        os.getpid(),
        threading.local(),
        threading.Event(),
        threading.Event(),
    )

    class Flusher:
        def __del__(self):
            for call in calls if os.getpid() != parent else ():
                try:
                    call()
                except shmbuf.Closed:
                    refused.value += 1

    def work():
        local.flusher = Flusher()
        ready.set()
        done.wait()

    with shmbuf.allocate("run", SPECS) as arena:
        replay, ring, weights = arena.replay(), arena.ring(), arena.weights()
        calls = [
            lambda: weights.publish({"x": [1] * 4}),
            lambda: arena.replay().add(rows(1)),
            lambda: put(arena.ring(), 1),
            replay.break_episodes,
        ]
        for call in calls:
            call()
        (thread := threading.Thread(target=work)).start()
        ready.wait()
        run_to_end(lambda: replay.add(rows(2)))
        done.set()
        thread.join()
        assert (refused.value, held(replay), len(ring), weights.version) == (4, [1, 2], 1, 1)


def test_no_call_imports_a_module_while_a_fork_could_happen(tmp_path):
    run = python(f"""
        import numpy as np, shmbuf
        from shmbuf.support.locks import importing
        from shmbuf.guard.settings import write_settings

        def watch(event, arguments):
            if event == "import" and not importing._is_owned():
                print(arguments[0])

        sys.addaudithook(watch)
        x, path = {{"x": shmbuf.Field(1 << 18)}}, "{tmp_path}/snapshot"
        specs = dict(a=shmbuf.ReplaySpec(x, 8), b=shmbuf.BatchSpec("a", 2), c=shmbuf.RingSpec(x))
        str(shmbuf.plan(specs))
        with shmbuf.allocate(None, specs) as arena:
            write_settings(arena._ref.session().segment, shmbuf.Guard(dump_dir="{tmp_path}"))
            values = np.ones((8, 1 << 18))
            values[-1] = np.nan
            arena.replay().add({{"x": values}})
            arena.replay(seed=1 << 100)
            list(arena.replay().export()), arena.replay().sample(2), next(arena.batches())
            assert arena.guard_events()[0].dump
            arena.stats(flat=True), arena.peers(), arena.save(path), shmbuf.StepTracker(arena)
            try:
                arena.replay().add({{"y": values}})
            except shmbuf.SchemaError:
                pass
        shmbuf.restore(None, path).close()
    """)
    assert (run.returncode, run.stdout.split()) == (0, []), run.stderr


def test_a_fork_waits_for_another_threads_import():
    inside, order = threading.Event(), []

    def slow_import():
        with shmbuf.support.locks.importing:
            inside.set()
            time.sleep(0.1)
            order.append("imported")

    (thread := threading.Thread(target=slow_import)).start()
    inside.wait()
    run_to_end(lambda: sys.exit(order != ["imported"]))
    thread.join()


@pytest.mark.parametrize("imported", ["before shmbuf", "after shmbuf", "during the fork"])
def test_a_fork_and_an_import_that_needs_loggings_lock_do_not_deadlock(imported):
    run = python(f"""
        import os, signal, threading, time
        signal.alarm({PATIENCE})
        if {imported == "before shmbuf"}:
            import logging
        from shmbuf.support.locks import importing
        if {imported == "after shmbuf"}:
            import logging
        inside = threading.Event()

        def log():
            import logging
            logging.getLogger("new")

        def slow_import():
            with importing:
                inside.set()
                time.sleep(0.1)
                log()

        threading.Thread(target=slow_import).start()
        inside.wait()
        child = os.fork()
        signal.alarm({PATIENCE})
        (thread := threading.Thread(target=log)).start()  # the lock is free on both sides
        thread.join()
        sys.exit(os.wait()[1] if child else 0)
    """)
    assert run.returncode == 0 and "Exception ignored" not in run.stderr, run.stderr


def save_until(arena, number, path):
    RecordWriter.finish = lambda writer: (writer._file.flush(), signal.raise_signal(number))
    arena.save(path)


def test_a_killed_save_leaves_no_file(shm_dir):
    with shmbuf.allocate("run", SPECS) as arena:
        with running(save_until, arena, signal.SIGKILL, f"{shm_dir}/snapshot") as killed:
            killed.join()
        assert (killed.exitcode, os.listdir(shm_dir)) == (-signal.SIGKILL, ["shmbuf.run"])


def test_without_unnamed_files_a_save_removes_a_killed_ones_part_but_not_a_live_ones(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(atomic_write, "O_TMPFILE", os.O_DIRECTORY)  # fails, as it does on NFS

    def parts():
        return [path.name.split(".")[1] for path in tmp_path.glob(".*.part") if path.stat().st_size]

    with shmbuf.allocate("run", SPECS) as arena:
        with running(save_until, arena, signal.SIGKILL, tmp_path / "killed") as killed:
            killed.join()
        assert parts() == ["killed"]
        with running(save_until, arena, signal.SIGSTOP, tmp_path / "live") as live:
            os.waitid(os.P_PID, live.pid, os.WSTOPPED)
            arena.save(tmp_path / "next")
            assert parts() == ["live"]


def test_another_hosts_part_is_removed_only_when_it_is_old(tmp_path):
    fresh, old = (tmp_path / f".{name}.shmbuf-{'0' * 16}.part" for name in ("fresh", "old"))
    for part in (fresh, old):
        part.write_text("rows")
    os.utime(old, (0, 0))
    with shmbuf.allocate("run", SPECS) as arena:
        arena.save(tmp_path / "next")
    assert (fresh.exists(), old.exists()) == (True, False)


def mapped(folder):
    gc.collect()
    with open("/proc/self/maps") as maps:
        return folder in maps.read()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_the_start_of_a_thread_keeps_no_memory(shm_dir, tmp_path):
    def start_both_threads():
        with shmbuf.restore("run", tmp_path / "snapshot") as arena:
            next(arena.batches(timeout=PATIENCE))

    with shmbuf.allocate("run", {**SPECS, "batches": shmbuf.BatchSpec("replay", 1)}) as arena:
        arena.replay().add(rows(1))
        arena.save(tmp_path / "snapshot")
    del arena
    for step in itertools.count(1):
        places = itertools.count(1)

        def profile(frame, event, argument, step=step, places=places):
            # From Python 3.14 the hook also sees a `with` statement take threading's own lock. An
            # interrupt there keeps any later thread from starting, which only Python can mend.
            if getattr(argument, "__name__", "") == "__enter__":
                return
            starting = frame.f_code is threading.Thread.start.__code__
            if starting and event in ("call", "c_return") and next(places) == step:
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            start_both_threads()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        eventually(lambda: not mapped(shm_dir))
    assert step > 2


def end_by(ring, error):
    put(ring, 1)
    if error:
        raise error


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize(
    ("error", "news"),
    [
        (None, shmbuf.Closed),
        (SystemExit(3), shmbuf.Closed),
        (KeyboardInterrupt(), shmbuf.Closed),
        (shmbuf.Closed(), shmbuf.Closed),
        (ValueError("expected by the test"), shmbuf.PeerDied),
    ],
    ids=repr,
)
def test_only_an_error_makes_a_childs_end_a_death(method, error, news, shm_dir):
    with shmbuf.allocate("run", SPECS) as arena:
        with running(end_by, arena.ring(), error, method=method) as child:
            child.join()
        assert take(arena.ring()) == 1
        with pytest.raises(news):
            take(arena.ring())


def add_one_row(replay, idle_seconds=0):
    KEPT.append(replay)
    replay.add(rows(1))
    time.sleep(idle_seconds)


KEPT = []


def test_the_death_of_a_pools_idle_worker_names_its_cause_and_the_cure_works():
    with shmbuf.allocate("run", SPECS) as arena:
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(add_one_row, (arena.replay(),))
            pool.close()
            pool.join()
        arena.replay().sample(1, timeout=PATIENCE)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(add_one_row, (arena.replay(), 10 * PATIENCE))
            eventually(lambda: arena.replay().added == 2)
        with pytest.raises(shmbuf.PeerDied, match=r"Pool.*SIGTERM.*pool\.close\(\)"):
            eventually(lambda: arena.replay().sample(1, timeout=PATIENCE) is None)
