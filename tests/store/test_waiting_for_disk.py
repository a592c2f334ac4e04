"""What `add` does when the disk is behind, failing, or has nobody to write to it."""

import contextlib
import errno
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cache_kit import Stream, mark_written, two_levels
from elastic_kit import look, vise
from processes import eventually, finish, running

import shmbuf
from shmbuf.format import words

STEPS = 3000  # many times the room for unwritten rows


@contextlib.contextmanager
def slow_disk(stream, name=None, keep=False, **options):
    specs = {"replay": stream.spec(4 * STEPS, **options)}
    with two_levels(16 << 10), shmbuf.allocate(name, specs, guard=False, keep=keep) as arena:
        yield arena, arena.replay()


def await_a_wait(replay):
    control = replay._state().control
    seen = control[words.WRITERS_WAITED_NS]
    eventually(lambda: control[words.WRITERS_WAITED_NS] > seen)


def write_until(replay, *futures):
    eventually(lambda: mark_written(replay) or all(future.done() for future in futures))
    return [future.result() for future in futures]


@pytest.mark.parametrize("timeout", [0, 0.01, np.float32(0.01)])
def test_a_timeout_says_why_and_how_many_rows_were_added(timeout):
    stream = Stream()
    with slow_disk(stream) as (_, replay):
        stream.add(replay, 0, 1)  # so that the next takes the fast path
        with pytest.raises(shmbuf.Timeout, match="faster than the store's disk") as raised:
            stream.add(replay, 0, STEPS, timeout=timeout)
        added = int(re.search(r"the first (\d+) of", str(raised.value))[1])
        assert len(replay) == 1 + added
        with pytest.raises(shmbuf.Timeout, match="none of this call"):
            stream.add(replay, 0, 1, timeout=timeout)
        stream.check_cached(replay)


@pytest.mark.parametrize(("capacity", "room"), [(STEPS, 16 << 10), (400, 1 << 20)])
def test_a_writer_wakes_the_flusher_before_it_has_to_wait(capacity, room):
    stream = Stream()
    with two_levels(room), shmbuf.allocate(None, {"r": stream.spec(capacity)}, guard=False) as run:
        replay = run.replay()
        control = replay._state().control
        for _ in range(STEPS):
            stream.add(replay, 0, 1, timeout=0)
            if control[words.FLUSH_SIGNAL]:
                break
        assert len(replay) > 10
        stream.add(replay, 0, len(replay) // 2, timeout=0)


@pytest.mark.parametrize("kind", ["plain", "once", "compressed"])
def test_a_large_add_goes_on_as_rows_are_written(kind):
    stream = Stream(kind)
    with slow_disk(stream) as (_, replay), ThreadPoolExecutor() as pool:
        adding = pool.submit(stream.add, replay, 0, STEPS // 3)
        await_a_wait(replay)
        write_until(replay, adding)
        assert replay.last_ids.tolist() == list(range(STEPS // 3))
        stream.check_cached(replay)


def test_the_rows_of_a_waiting_add_stay_together():
    def add(number, count):
        handle = arena.replay()
        handle.add(stream.rows(handle.spec, np.full(count, number)))
        return handle.last_ids.tolist()

    stream = Stream()
    with slow_disk(stream) as (arena, replay), ThreadPoolExecutor() as pool:
        first = pool.submit(add, 1, 1000)
        await_a_wait(replay)
        second = pool.submit(add, 2, 1)
        assert write_until(replay, first, second) == [list(range(1000)), [1000]]


def test_releasing_the_lane_waits_for_a_waiting_add():
    stream = Stream()
    with slow_disk(stream) as (_, replay), ThreadPoolExecutor() as pool:
        adding = pool.submit(stream.add, replay, 0, 1000)
        await_a_wait(replay)
        write_until(replay, adding, pool.submit(replay.release_lane))
        assert len(replay) == 1000


@contextlib.contextmanager
def signalled_while_waiting(replay, handler):
    def send():
        await_a_wait(replay)
        os.kill(os.getpid(), signal.SIGUSR1)

    before, sender = signal.signal(signal.SIGUSR1, handler), threading.Thread(target=send)
    try:
        sender.start()
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, before)


def test_ctrl_c_ends_a_wait_and_leaves_the_lane_usable():
    stream = Stream("once")
    with slow_disk(stream) as (_, replay):
        with (
            signalled_while_waiting(replay, signal.default_int_handler),
            pytest.raises(KeyboardInterrupt),
        ):
            stream.add(replay, 0, STEPS)
        stream.add_and_write(replay, 0, 500)
        stream.check_cached(replay)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda arena: Stream().add(arena.replay(), 0, 1), "a signal handler called add"),
        (lambda arena: arena.replay().release_lane(), "the lane was released"),
        (lambda arena: arena.close(), "closed"),
    ],
)
def test_a_signal_handler_cannot_hang_or_spoil_a_waiting_add(act, message):
    stream = Stream()
    with (
        slow_disk(stream) as (arena, replay),
        signalled_while_waiting(replay, lambda *_: act(arena)),
        pytest.raises(shmbuf.ShmbufError, match=message),
    ):
        stream.add(replay, 0, STEPS)


def test_a_disk_error_is_raised_until_it_is_gone():
    stream = Stream("once")
    with slow_disk(stream) as (_, replay), ThreadPoolExecutor() as pool:
        control = replay._state().control
        adding = pool.submit(stream.add, replay, 0, STEPS)
        await_a_wait(replay)
        control[words.DISK_ERROR] = errno.ENOSPC
        with pytest.raises(OSError, match=rf"disk is full.* the first {len(replay)} of"):
            adding.result()
        stream.write(replay)
        with pytest.raises(shmbuf.ShmbufError, match="none of this call") as raised:
            stream.add(replay, 0, 1)
        assert raised.value.errno == errno.ENOSPC
        control[words.DISK_ERROR] = 0
        stream.add_and_write(replay, 0, 500)
        stream.check_cached(replay)


def test_adds_that_time_out_halfway_through_the_log_leak_none_of_it():
    stream = Stream("compressed", width=512, episode=1)
    with vise(stepped=True) as limit, slow_disk(stream, envs_per_writer=3) as (arena, replay):
        limit.set(0)
        look(arena)
        replay._state().control[words.UNWRITTEN_CREDIT] = 1 << 40  # so only the log stops it
        for _ in range(5):
            for _ in range(20):
                with pytest.raises(shmbuf.Timeout):
                    stream.add(replay, 0, 1000, timeout=0)
            stream.add_and_write(replay, 0, 50)
        stream.check_cached(replay)


def add_for_ever(name, error):
    with shmbuf.attach(name) as arena, pytest.raises(error):
        Stream().add(arena.replay(), 0, 100 * STEPS)


def own(name, keep):
    with slow_disk(Stream(), name, keep):
        signal.pause()


def test_a_waiting_add_sees_the_owner_close():
    with (
        slow_disk(Stream(), "run") as (arena, replay),
        running(add_for_ever, "run", shmbuf.Closed) as writer,
    ):
        await_a_wait(replay)
        arena.close()
        finish(writer)


def test_a_waiting_add_sees_the_owner_die():
    with (
        running(own, "run", False) as owner,
        shmbuf.attach("run", timeout=30) as arena,
        running(add_for_ever, "run", shmbuf.PeerDied) as writer,
    ):
        await_a_wait(arena.replay())
        owner.kill()
        finish(writer)


@pytest.mark.parametrize("had_just_shrunk", [False, True])
def test_with_no_owner_add_goes_on_until_nothing_more_fits(had_just_shrunk):
    stream = Stream()
    try:
        with running(own, "run", True) as owner, shmbuf.attach("run", timeout=30) as arena:
            replay = arena.replay()
            eventually(lambda: replay._state().control[words.HARD_CEILING])
            owner.kill()
            owner.join()
            if had_just_shrunk:
                replay._state().control[words.CEILING] = 0
            stream.add(replay, 0, 4 * STEPS, timeout=0)
            with pytest.raises(shmbuf.Timeout, match="no owner"):
                stream.add(replay, 0, STEPS, timeout=0.01)
            stream.check_cached(replay)
            assert replay._storage().lane(0).cache_floor == 0
    finally:
        shmbuf.unlink("run")
