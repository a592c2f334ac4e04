"""Which copy of the weights a publisher takes, and what readers and saves then get."""

import contextlib
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest
from processes import eventually, finish, running

import shmbuf
from shmbuf import Field, WeightsSpec, _native
from shmbuf.buffers.weights import state as weights_state
from shmbuf.format import words
from shmbuf.format.snapshot import RecordWriter

SMALL = {"w": Field(3, "int64")}
# Large enough to be copied without the GIL, and in several pieces.
LARGE = {name: Field(1 << 18, "int64") for name in "ab"}


@contextlib.contextmanager
def published(fields):
    with shmbuf.allocate(None, {"policy": WeightsSpec(fields)}) as arena:
        publish(arena.weights())
        yield arena, arena.weights()


def filled(fields, number):
    return {name: np.full(field.shape, number) for name, field in fields.items()}


def publish(weights, timeout=0):
    """Each version holds its own number."""
    return weights.publish(filled(weights.spec.fields, weights.version + 1), timeout=timeout)


def number_in(arrays):
    (number,) = {int(end) for array in arrays.values() for end in (array.min(), array.max())}
    return number


def pinned(weights):
    pin = _native.WeightsPin(weights._state().native)
    pin.move_to_newest()
    return pin


def prolong_pins(weights):
    """Makes them last for 7 s, since they could expire while this process has no core."""
    state = weights._state()
    copies = state.segment.array(state.layout.regions["states"], np.uint64)
    copies[words.COPY_EXPIRES_NS :: words.COPY_STATE_BYTES // 8] = time.monotonic_ns() + 7 * 10**9


def publish_without_end(weights):
    while True:
        publish(weights)


@pytest.fixture
def long_wait_for_readers(monkeypatch):
    monkeypatch.setattr(weights_state, "_WAIT_SECONDS_PER_BYTE", 1000)


def test_one_pinned_copy_is_never_taken_and_never_waited_for(long_wait_for_readers):
    with published(SMALL) as (_, weights):
        pin, state = pinned(weights), weights._state()
        state.wait = None
        for _ in range(10):
            publish(weights, timeout=None)
        assert pin.renew()


@pytest.mark.parametrize("senior_was_overtaken", [False, True])
def test_the_reader_that_began_first_keeps_its_copy(senior_was_overtaken):
    with published(SMALL) as (_, weights):
        senior = pinned(weights)
        publish(weights)
        junior = pinned(weights)
        if senior_was_overtaken:  # so it is now on the newer copy
            publish(weights)
            senior.move_to_newest()
        for _ in range(5):
            prolong_pins(weights)
            publish(weights)
        assert (senior.renew(), junior.renew()) == (True, False)


def test_a_publisher_waits_for_a_reader_that_is_about_to_finish(long_wait_for_readers):
    with published(SMALL) as (_, weights):
        senior = pinned(weights)
        publish(weights)
        juniors, waits = [pinned(weights)], []
        publish(weights)
        weights._state().wait = lambda *_: waits.append(juniors.pop().renew())
        prolong_pins(weights)
        publish(weights, timeout=None)
        assert waits == [True] and senior.renew()


def test_stopped_readers_hold_a_publisher_up_once_and_lose_their_priority(long_wait_for_readers):
    with published(SMALL) as (_, weights):
        first = pinned(weights)
        publish(weights)
        second = pinned(weights)
        publish(weights)
        assert publish(weights, timeout=None) == 4  # when the pins have expired
        weights._state().wait = None
        for _ in range(10):
            publish(weights, timeout=None)
        assert (first.renew(), second.renew()) == (False, True)


def test_a_stopped_reader_does_not_starve_a_later_one():
    with published(SMALL) as (_, weights):
        stopped = pinned(weights)
        publish(weights)
        later = pinned(weights)

        def survives():
            later.move_to_newest()
            publish(weights), publish(weights)
            return later.renew()

        eventually(survives)
        assert not stopped.renew()


def test_many_readers_all_get_whole_versions_from_a_publisher_that_never_waits():
    def read(weights):
        mine = filled(LARGE, 0)
        for _ in range(15):
            assert weights.read_into(mine, timeout=0) == number_in(mine)

    with published(LARGE) as (_, weights), contextlib.ExitStack() as stack:
        stack.enter_context(running(publish_without_end, weights))
        eventually(lambda: weights.version > 1)
        for reader in [stack.enter_context(running(read, weights)) for _ in range(6)]:
            finish(reader)


@pytest.mark.parametrize("rivals", [0, 1])
def test_a_save_gets_a_whole_version_while_versions_come_fast(rivals, tmp_path, monkeypatch):
    """With a rival that began earlier, the save loses its copy, and starts again."""
    put, calls = RecordWriter._put, itertools.count()

    def put_slowly(writer, data):
        put(writer, data)
        if isinstance(data, np.ndarray):
            for _ in range(3):
                all(pin.renew() for pin in pins)
                publish(weights)
            pins.clear()
            assert next(calls) < 20

    with published(LARGE) as (arena, weights):
        pins = [pinned(weights) for _ in range(rivals)]
        publish(weights)
        monkeypatch.setattr(RecordWriter, "_put", put_slowly)
        arena.save(tmp_path / "snapshot")
    with shmbuf.restore(None, tmp_path / "snapshot") as restored:
        version, arrays = restored.weights().read(timeout=0)
        assert version == number_in(arrays) and (rivals or version == 2)


@contextlib.contextmanager
def filling(weights, mine, threads=1):
    """Other threads read into ``mine`` without pause, while new versions keep coming."""
    done = threading.Event()

    def read():
        with contextlib.suppress(shmbuf.Closed):
            while not done.is_set():
                weights.read_into(mine)

    readers = [threading.Thread(target=read) for _ in range(threads)]
    with running(publish_without_end, weights):
        eventually(lambda: weights.version > 1)
        for reader in readers:
            reader.start()
        try:
            eventually(lambda: mine["a"][0])
            yield
        finally:
            done.set()
            for reader in readers:
                reader.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("threads", [1, 3])
def test_a_forked_child_finds_one_version_in_arrays_that_threads_are_filling(threads):
    mine = filled(LARGE, 0)
    with published(LARGE) as (_, weights), filling(weights, mine, threads):
        for _ in range(15):
            with running(number_in, mine) as child:
                finish(child)


def test_close_waits_for_a_read_in_another_thread():
    mine = filled(LARGE, 0)
    with published(LARGE) as (owner, _):
        arena = shmbuf.attach(owner.name)
        with filling(arena.weights(), mine):
            arena.close()
            assert number_in(mine)


def test_a_signal_handler_finds_one_version_in_the_arrays():
    mine, seen, main = filled(LARGE, 0), set(), os.getpid()

    def pester():
        while True:
            os.kill(main, signal.SIGUSR1)
            threading.Event().wait(0.005)

    def handler(*_):
        if not handler.running:
            handler.running = True
            seen.add(number_in(mine))
            handler.running = False

    handler.running = False
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with (
            published(LARGE) as (_, weights),
            running(publish_without_end, weights),
            running(pester),
        ):
            while len(seen) < 20:
                weights.read_into(mine)
    finally:
        signal.signal(signal.SIGUSR1, before)
