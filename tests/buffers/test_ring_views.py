"""Views that outlive a slot's block: a reader's never change, and a writer's change nothing."""

import collections
import contextlib
import os
import random
import resource
import threading
from multiprocessing import Event, Semaphore
from pathlib import Path

import numpy as np
import psutil
import pytest
from processes import eventually, finish, run_to_end, running

import shmbuf
from shmbuf import Field, RingSpec
from shmbuf.adapter import leaves, slot_bytes

FIELDS = {"obs": Field((4, 700)), "group": {"x": Field((4, 3)), "none": Field(0)}, "n": Field()}
PATIENCE = 30

WAYS_TO_KEEP = {
    "field": lambda slot: [slot["obs"]],
    "scalar": lambda slot: [slot["n"]],
    "view of a view": lambda slot: [slot["obs"].T[5:][::2]],
    "group": lambda slot: [array for _, array in leaves(slot["group"])],
    "dict": lambda slot: [array for _, array in leaves(dict(slot))],
    "memoryview": lambda slot: [np.asarray(memoryview(slot["obs"]))],
    "bytes": lambda slot: [slot_bytes(slot)[:64].view(np.float32)],
}


@pytest.fixture(params=["shm", "anonymous"])
def allocate(request):
    def allocate(slots=4, fields=FIELDS, **options):
        spec = RingSpec(fields, slots, **options)
        return shmbuf.allocate(None, {"ring": spec}, backing=request.param)

    return allocate


def put(ring, number, timeout=0):
    with ring.write(timeout=timeout) as slot:
        for _, array in leaves(slot):
            array[...] = number


def keep(ring, name="obs", timeout=0):
    with ring.read(timeout=timeout) as slot:
        return slot[name]


def lap(ring, laps=8):
    for _ in range(laps):
        put(ring, -1)
        assert (keep(ring) == -1).all()


def mappings():
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions = line.split()[:2]
        yield range(*(int(end, 16) for end in addresses.split("-"))), permissions, line


def is_shared(array):
    return next(flags[3] == "s" for span, flags, _ in mappings() if array.ctypes.data in span)


@pytest.mark.parametrize("slots", [1, 2, 3, 4, 9])
def test_kept_views_never_change(allocate, slots):
    with allocate(slots) as arena:
        ring, kept = arena.ring(), []
        for number, way in enumerate(list(WAYS_TO_KEEP.values()) * 3):
            put(ring, number)
            with ring.read(timeout=0) as slot:
                kept += [(number, array) for array in way(slot)]
        lap(ring, slots)
        assert all((array == number).all() for number, array in kept)
    assert all((array == number).all() and not array.flags.writeable for number, array in kept)


@pytest.mark.parametrize("options", [{}, {"when_full": "drop_oldest"}, {"writers": 2}])
def test_the_usual_loop_neither_copies_nor_remaps(allocate, options):
    with allocate(**options) as arena:
        ring, addresses = arena.ring(), set()
        for number in range(20):
            with ring.write(timeout=0) as slot:
                written = slot["obs"]
                written[...] = number
            with ring.read(timeout=0) as slot:
                obs = slot["obs"]
            assert is_shared(obs) and (obs == number).all()
            addresses |= {obs.ctypes.data, written.ctypes.data}
        assert len(addresses) <= 4


def test_a_view_that_is_kept_for_good_gives_way_to_the_usual_loop(allocate):
    with allocate(3) as arena:
        put(ring := arena.ring(), 7)
        first = keep(ring)
        for number in range(6):
            put(ring, number)
            assert is_shared(keep(ring))
        assert (first == 7).all() and not is_shared(first)


@pytest.mark.parametrize("seed", range(4))
def test_random_use_by_several_readers(allocate, seed):
    """Each reader is a peer of its own. They overlap their leases, and drop views at random."""
    rng = random.Random(seed)
    options = {"when_full": "drop_oldest"} if seed % 2 else {}
    with allocate(4 + seed, **options) as arena, contextlib.ExitStack() as peers:
        readers = [peers.enter_context(shmbuf.attach(arena.name)).ring() for _ in range(3)]
        kept, leased = [], []
        for number in range(300):
            put(arena.ring(), number)  # never waits, since a slot is always left for it
            leased.append(slot := rng.choice(readers).read(timeout=0))
            kept += [(number, view) for view in rng.choice(list(WAYS_TO_KEEP.values()))(slot)]
            while len(leased) > rng.randrange(2):
                leased.pop(0).__exit__(None, None, None)
            kept = [each for each in kept if rng.random() < 0.8]
            assert all((view == expected).all() for expected, view in kept)


@pytest.mark.usefixtures("no_guard_process")
def test_a_masked_rollout_stays_masked(tmp_path):
    spec = RingSpec({"obs": Field((4, 8))}, 3, envs=4, on_bad="mask")
    with shmbuf.allocate(None, {"ring": spec}, guard=shmbuf.Guard(dump_dir=tmp_path)) as arena:
        ring, kept = arena.ring(), []
        for number in range(1, 9):
            with ring.write(timeout=PATIENCE) as slot:
                slot["obs"][...] = number
                slot["obs"][number % 4, 3] = np.nan
            with ring.read(timeout=PATIENCE) as slot:
                kept.append((slot["obs"], slot.valid))
    for number, (obs, valid) in enumerate(kept, 1):
        assert np.flatnonzero(~valid).tolist() == [number % 4]
        assert (obs == number * valid[:, None]).all()


def test_one_thread_can_fill_the_ring_while_it_keeps_views(allocate):
    with allocate() as arena:
        ring, kept = arena.ring(), []
        for start in range(0, 12, 4):
            for number in range(start, start + 4):
                put(ring, number)
            kept += [keep(ring) for _ in range(4)]
        assert [set(obs.flat) for obs in kept] == [{number} for number in range(12)]


def test_a_writer_does_not_time_out_on_a_slot_that_its_own_process_withholds(allocate):
    with allocate() as arena:
        ring, kept = arena.ring(), []
        put(ring, 7)
        (reader := threading.Thread(target=lambda: kept.append(keep(ring)))).start()
        reader.join()
        for number in range(4):
            put(ring, number)
        assert (kept[0] == 7).all()


def put_all(ring, numbers):
    for number in numbers:
        put(ring, number, PATIENCE)


def test_a_reader_that_waits_for_a_writer_to_fill_the_ring_is_not_deadlocked(allocate):
    def writer():
        assert go.wait(PATIENCE)
        put_all(ring, range(4))

    with allocate() as arena:
        ring, go = arena.ring(), Event()
        with running(writer) as process:
            put(ring, 7)
            kept = keep(ring)
            assert is_shared(kept)
            go.set()
            finish(process)
        assert len(ring) == 4 and (kept == 7).all()


def test_a_reader_can_lease_every_slot_at_once_while_it_keeps_views(allocate):
    with allocate() as arena, running(put_all, ring := arena.ring(), range(16)):
        kept = []
        for _ in range(4):
            with contextlib.ExitStack() as stack:
                slots = [stack.enter_context(ring.read(timeout=PATIENCE)) for _ in range(4)]
                kept += [slot["obs"] for slot in slots]
        assert [set(obs.flat) for obs in kept] == [{number} for number in range(16)]


def test_a_withheld_slot_comes_back_when_its_last_view_dies(allocate):
    def free_slots():
        return sum(not status.phase for status in ring._state().slots.statuses())

    with allocate() as arena:
        put(ring := arena.ring(), 1)
        with ring.read() as slot:
            row, n = slot["obs"][0], slot["n"]
        del row
        assert free_slots() == 3
        del n
        assert free_slots() == 4


def test_the_slots_of_a_dead_reader_do_not_make_the_next_one_copy(allocate):
    def reader():
        kept = [keep(ring), keep(ring)]
        os._exit(sum(map(is_shared, kept)))

    with allocate() as arena:
        put_all(ring := arena.ring(), range(3))
        with running(reader) as process:
            process.join()
            assert process.exitcode == 2
        assert is_shared(keep(ring))
        assert arena.stats()["ring"].dropped == 0


def test_views_outlive_their_readers_close_and_hold_no_slot(allocate):
    with allocate() as arena:
        put_all(ring := arena.ring(), (1, 2))
        with shmbuf.attach(arena.name) as peer:
            withheld, running_lease = keep(peer.ring()), peer.ring().read()
            leased = running_lease["obs"]
        running_lease.__exit__(None, None, None)
        put_all(ring, range(4))
        assert (withheld == 1).all() and (leased == 2).all()
        assert not is_shared(withheld) and not is_shared(leased)


def test_after_close_no_view_maps_the_arena(allocate):
    def count_shared():
        return sum(flags[3] == "s" for _, flags, _ in mappings())

    def scene():
        before = count_shared()
        with allocate() as arena:
            with arena.ring().write() as slot:
                written = slot["obs"]
            read = keep(arena.ring(), "n")
        eventually(lambda: count_shared() <= before)  # once the owner's last thread has ended
        assert not written.any() and not read

    run_to_end(scene)


@pytest.mark.parametrize("inside_the_block", [False, True])
def test_a_forked_childs_views_never_change(allocate, inside_the_block):
    def child():
        assert lapped.acquire(timeout=PATIENCE)
        assert (kept[0] == 7).all() and not is_shared(kept[0])
        kept.clear()
        lap(ring)

    with allocate() as arena, contextlib.ExitStack() as block:
        ring, lapped = arena.ring(), Semaphore(0)
        put(ring, 7)
        kept = [block.enter_context(ring.read())["obs"][1:]]
        if not inside_the_block:
            block.close()
        with running(child) as process:
            assert (kept[0] == 7).all()
            kept.clear()
            block.close()
            lap(ring)
            lapped.release()
            finish(process)
        assert arena.stats()["ring"].read == 17


def test_a_writers_old_views_cannot_change_a_rollout(allocate):
    with allocate(1) as arena:
        ring = arena.ring()
        with ring.write() as slot:
            whole = slot["obs"]
            whole[...] = 1
        with pytest.raises(ValueError, match="read-only"):
            whole[0] = 9
        with pytest.raises(ValueError, match="WRITEABLE"):
            whole.flags.writeable = True
        assert (keep(ring) == 1).all()
        for name in ("view of a view", "bytes"):
            with ring.write() as slot:
                slot["obs"] = np.full((4, 700), 2)
                (derived,) = WAYS_TO_KEEP[name](slot)
            with ring.read() as slot:
                assert (derived == 2).all()
                derived[...] = 9
                assert (slot["obs"] == 2).all()


def test_nor_can_those_of_a_discarded_slot_or_of_a_forked_child(allocate):
    def child():
        row[...] = 9
        with pytest.raises(ValueError, match="read-only"):
            whole[...] = 9

    with allocate(1) as arena:
        ring = arena.ring()
        with ring.write() as slot:
            discarded = slot["obs"][0]
            slot.discard()
        with ring.write() as slot:
            whole, row = slot["obs"], slot["obs"][1]
            run_to_end(child)
            discarded[...] = 9
            whole += 1
        assert (keep(ring) == 1).all()


def test_any_number_of_views_can_be_kept(allocate):
    with allocate() as arena:
        ring, kept, before = arena.ring(), [], len(list(mappings()))
        for number in range(2000):
            put(ring, number)
            kept.append(keep(ring, "n"))
        assert kept == list(range(2000)) and not kept[-1].flags.writeable
        assert len(list(mappings())) < before + 200
        put(ring, 1)
        with ring.read() as slot:
            assert slot["n"] == 1 and np.shares_memory(slot_bytes(slot), slot["n"])
            assert is_shared(slot["obs"])


def test_a_small_view_does_not_keep_a_large_fields_memory(allocate):
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    with allocate(2, {"obs": Field(1 << 19), "n": Field()}) as arena:
        ring, numbers, before = arena.ring(), [], private_bytes()
        latest = collections.deque(maxlen=1)
        for number in range(30):
            put(ring, number)
            with ring.read() as slot:
                numbers.append(slot["n"])
                latest.append(slot["obs"])
        assert numbers == list(range(30)) and (latest[0] == 29).all()
        assert private_bytes() - before < 12 << 20


def test_another_thread_sees_no_change_while_its_view_is_moved(allocate):
    def watch():
        while not done.is_set():
            number, obs = latest
            seen.add(bool((obs == number).all()))

    with allocate(3, {"obs": Field(1 << 18)}) as arena:
        ring, done, seen = arena.ring(), threading.Event(), set()
        put(ring, 1)
        latest = 1, keep(ring)
        (watcher := threading.Thread(target=watch)).start()
        try:
            for number in range(2, 40):
                put(ring, number)
                latest = number, keep(ring)
            eventually(lambda: seen)
        finally:
            done.set()
            watcher.join()
        assert seen == {True}


def test_without_memory_for_a_copy_no_value_is_wrong(allocate):
    @contextlib.contextmanager
    def no_memory():
        limits = resource.getrlimit(resource.RLIMIT_AS)
        room = psutil.Process().memory_info().vms + (2 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
        yield
        resource.setrlimit(resource.RLIMIT_AS, limits)

    def scene():
        put(ring, 1)
        slot = ring.read()
        kept = slot["obs"]
        with no_memory():
            slot.__exit__(None, None, None)
            with pytest.raises(shmbuf.Timeout):
                ring.write(timeout=0)
        slot = ring.write(timeout=0)
        part = slot["obs"][1:]
        with no_memory(), pytest.raises(MemoryError, match="not published"):
            slot.__exit__(None, None, None)
        del part
        put(ring, 2)
        assert (kept == 1).all() and (keep(ring) == 2).all()

    with allocate(1, {"obs": Field(1 << 21)}) as arena:
        ring = arena.ring()
        run_to_end(scene)
