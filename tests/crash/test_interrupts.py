"""Ctrl-C at every place where Python can deliver it.

Those are the start of a function and the return from a built-in one, which is what a profile hook
sees. A line hook would also strike between a ``with`` block and its exit, where no signal can.
"""

import contextlib
import gc
import itertools
import os
import signal
import sys
import threading

import exchange_kit
import pytest
from crash_lifetime_scenes import SPECS, assert_works
from crash_scenes import (
    FIELDS,
    assert_all_slots_are_free,
    drain,
    numbers_in,
    rows_of,
    write_rollout,
)
from crash_victim import in_protocol
from processes import eventually

import shmbuf
from shmbuf.support.locks import Mutex


@pytest.fixture(autouse=True)
def forgotten_unraisables(monkeypatch):
    """Python drops an exception that lands in a finaliser. pytest would keep it, and its frames."""
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: None)


@pytest.fixture(autouse=True)
def quick_collections():
    """Leaves only explicit collections, and spares them the objects that exist already.

    One that came by itself could swallow an interrupt, or be under way in another thread.
    """
    gc.collect()
    gc.freeze()
    gc.disable()
    yield
    gc.enable()


def interrupt(step, act, prepared):
    """Returns whether ``act`` came as far as that step. The exception is gone by then."""
    places = 0

    def profile(frame, event, argument):
        nonlocal places
        entered = event == "call" and (in_protocol(frame) or in_protocol(frame.f_back))
        if entered or (event == "c_return" and in_protocol(frame)):
            places += 1
            if places == step:
                raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(profile)
            act(prepared)
        finally:
            sys.setprofile(None)
    gc.collect()
    return places >= step


@pytest.fixture
def interrupted_everywhere(record_property):
    def sweep(act, prepare=lambda: None):
        """Yields what ``prepare`` gave, after each interrupted ``act``."""
        for step in itertools.count(1):
            struck = interrupt(step, act, prepared := prepare())
            yield prepared
            if not struck:
                record_property("strikes", step - 1)
                assert step > 5
                return

    return sweep


def until_no_memory_is_held(folder):
    """Closing does not wait for the thread that reports on memory, which may still use the file."""

    def holds_memory(number):
        with contextlib.suppress(FileNotFoundError):
            link = f"/proc/self/fd/{number}"
            return f"{folder}/" in os.readlink(link) and os.stat(link).st_blocks

    def holds_none():
        gc.collect()
        return not any(map(holds_memory, os.listdir("/proc/self/fd")))

    eventually(holds_none)


def background_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("shmbuf")]


def test_a_real_signal_never_leaves_a_mutex_held():
    """Under Python 3.14, about half of these interrupts leave a plain lock held."""
    mutex, before = Mutex(), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(30):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    with mutex:
                        pass
            with pytest.raises(RuntimeError, match="un-acquired"):
                mutex.release()
    finally:
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("first_use", [True, False])
def test_no_slot_is_stranded(interrupted_everywhere, first_use):
    with shmbuf.allocate("run", {"ring": shmbuf.RingSpec(FIELDS, slots=2)}) as arena:
        survivor, own = arena.ring(), shmbuf.attach("run").ring()
        write_rollout(survivor, 0)
        drain(survivor)

        def act(ring):
            with ring.write(timeout=0) as slot:
                for name, value in rows_of(5).items():
                    slot[name] = value
            with ring.read(timeout=0) as slot:
                numbers_in(slot)

        prepare = (lambda: shmbuf.attach("run").ring()) if first_use else (lambda: own)
        for ring in interrupted_everywhere(act, prepare):
            assert drain(survivor) in ([], [5])
            assert_all_slots_are_free(survivor)
            act(ring)


@pytest.mark.exhaustive
def test_an_exchange_strands_no_request_place_or_turn(interrupted_everywhere):
    with shmbuf.allocate("run", exchange_kit.specs(clients=2)) as arena:
        other = arena.exchange()
        with pytest.raises(shmbuf.Timeout):
            exchange_kit.ask(other, 0, timeout=0)

        def prepare():
            peer = shmbuf.attach("run")
            with contextlib.suppress(shmbuf.Timeout):  # so that no client hears that all have left
                peer.exchange().gather(timeout=0)
            asked = exchange_kit.in_thread(exchange_kit.ask, other, 1)
            exchange_kit.until_held(arena, 1)
            return peer, asked

        def act(prepared):
            exchange = prepared[0].exchange()
            with contextlib.suppress(shmbuf.Timeout):
                exchange_kit.ask(exchange, 2, timeout=0)
            with exchange.gather(at_least=2, timeout=0) as requests:
                assert exchange_kit.numbers_in(requests) == [1]

        for peer, asked in interrupted_everywhere(act, prepare):
            with peer:
                assert exchange_kit.serve(peer.exchange()) == [(0, 1, True)]
                asked.result()
                assert exchange_kit.step(peer.exchange(), peer.exchange(), 3) == [(1, 3, True)]


def test_a_first_add_takes_one_lane_however_often_it_is_tried(interrupted_everywhere):
    with shmbuf.allocate("run", SPECS):
        for arena in interrupted_everywhere(
            lambda arena: arena.replay().add(rows_of([1])), lambda: shmbuf.attach("run")
        ):
            with arena, shmbuf.attach("run") as other:
                assert_works(arena)
                assert_works(other)


def test_weights_stay_whole_and_the_turn_to_publish_passes_on(interrupted_everywhere):
    with shmbuf.allocate("run", {"policy": shmbuf.WeightsSpec(FIELDS)}) as arena:
        own, other, arrays = arena.weights(), shmbuf.attach("run").weights(), rows_of(0)

        def act(weights):
            weights.publish(rows_of(weights.version + 1), timeout=0)
            weights.read_into(arrays, timeout=0)

        for _ in interrupted_everywhere(act, lambda: own):
            numbers_in(arrays)
            act(other)
            assert numbers_in(arrays) == other.version


@pytest.mark.exhaustive
def test_the_double_buffer_goes_on_with_one_packer(interrupted_everywhere):
    specs = {**SPECS, "batches": shmbuf.BatchSpec("replay", 8)}
    with shmbuf.allocate("run", specs) as owner:
        owner.replay().add(rows_of(range(8)))
        for arena in interrupted_everywhere(
            lambda arena: next(arena.batches(timeout=30)), lambda: shmbuf.attach("run")
        ):
            with arena:
                for step in itertools.islice(arena.batches(timeout=30), 3):
                    numbers_in(step.whole)


@pytest.mark.exhaustive
def test_an_allocation_leaves_no_name_lock_or_thread(interrupted_everywhere, shm_dir):
    before = background_threads()
    for _ in interrupted_everywhere(lambda _: shmbuf.allocate("run", SPECS).close()):
        assert os.listdir(shm_dir) == []
        for thread in set(background_threads()) - set(before):
            thread.join(30)
            assert not thread.is_alive()
    until_no_memory_is_held(shm_dir)


@pytest.mark.exhaustive
def test_an_elastic_allocation_leaves_no_monitor(interrupted_everywhere, shm_dir):
    def native_monitors():
        names = []
        for task in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:
                names.append(file.read())
        return names.count("shmbuf-monitor\n")

    specs = {"replay": shmbuf.ReplaySpec(FIELDS, 1000, min_capacity=10)}
    before, monitors_before = set(background_threads()), native_monitors()
    for _ in interrupted_everywhere(lambda _: shmbuf.allocate("run", specs).close()):
        assert os.listdir(shm_dir) == []
        eventually(lambda: native_monitors() <= monitors_before)
        for thread in set(background_threads()) - before:
            thread.join(30)
            assert not thread.is_alive()
    until_no_memory_is_held(shm_dir)


def test_an_attachment_leaves_no_peer(interrupted_everywhere, shm_dir):
    with shmbuf.allocate("run", SPECS) as arena:
        for _ in interrupted_everywhere(lambda _: shmbuf.attach("run").close()):
            assert sum(peer.alive for peer in arena.peers()) == 1
    until_no_memory_is_held(shm_dir)


@pytest.mark.exhaustive
def test_an_adoption_can_be_tried_again(interrupted_everywhere):
    def adopt(_):
        shmbuf.allocate("run", SPECS, keep=True, if_exists="adopt").close()

    adopt(None)
    for _ in interrupted_everywhere(adopt):
        adopt(None)


@pytest.mark.exhaustive
def test_closing_again_finishes_the_job(interrupted_everywhere, shm_dir):
    def prepare():
        arena = shmbuf.allocate("run", SPECS)
        assert_works(arena)
        return arena, arena.replay(), shmbuf.attach("run")

    for arena, replay, peer in interrupted_everywhere(lambda held: held[0].close(), prepare):
        arena.close()
        assert os.listdir(shm_dir) == []
        assert sum(other.alive for other in peer.peers()) == 1
        with pytest.raises(shmbuf.Closed):
            replay.add(rows_of([1]))
        peer.close()
