import threading

import numpy as np
import psutil
import pytest
from processes import eventually, finish, running

import shmbuf
from shmbuf import Field, RingSpec

FIELDS = {"obs": {"x": Field((4, 6, 3))}, "count": Field(dtype="int64")}


def ring_of(slots=3, **options):
    return shmbuf.allocate(None, {"ring": RingSpec(FIELDS, slots, **options)})


def put(ring, count, **options):
    with ring.write(**options) as slot:
        slot["obs"]["x"][:] = slot["count"][...] = count


def take(ring, **options):
    with ring.read(**options) as slot:
        assert (slot["obs"]["x"] == slot["count"]).all()
        return int(slot["count"])


def test_a_reader_sees_the_writers_own_memory_and_cannot_write_to_it():
    with ring_of() as arena:
        with arena.ring().write(version=7) as slot:
            written = slot["obs"]["x"]
            slot["obs"] = {"x": np.ones((4, 6, 3))}
            assert slot.sequence is None
        with arena.ring().read() as slot:
            assert np.shares_memory(slot["obs"]["x"], written) and slot["obs"]["x"].all()
            assert (slot.version, slot.writer, slot.sequence, list(slot)) == (7, 0, 0, list(FIELDS))
            with pytest.raises(ValueError, match="read-only"):
                slot["obs"]["x"][0] = 0
            with pytest.raises(ValueError, match="WRITEABLE"):
                slot["obs"]["x"].flags.writeable = True
            with pytest.raises(shmbuf.SchemaError, match="being read"):
                slot["count"] = 1
        with pytest.raises(shmbuf.Closed, match="lease has ended"):
            slot["count"]


@pytest.mark.parametrize(("name", "value"), [("count", 0.5), ("count", [1]), ("cuont", 1)])
def test_assigning_a_field_is_checked(name, value):
    with ring_of() as arena, arena.ring().write() as slot, pytest.raises(shmbuf.SchemaError):
        slot[name] = value


def test_only_a_clean_exit_publishes_and_no_slot_is_lost_otherwise():
    with ring_of(1) as arena:
        ring = arena.ring()
        with ring.write(timeout=0) as slot:
            slot.discard()
        with pytest.raises(KeyboardInterrupt), ring.write(timeout=0):
            raise KeyboardInterrupt
        with pytest.warns(RuntimeWarning, match="without being published"):
            ring.write(timeout=0)
        assert len(ring) == 0
        put(ring, 5, timeout=0)
        assert (len(ring), take(ring, timeout=0)) == (1, 5)


def test_a_full_ring_blocks_its_writer_until_a_slot_is_read():
    with ring_of(2) as arena:
        ring = arena.ring()
        put(ring, 0), put(ring, 1)
        with pytest.raises(shmbuf.Timeout, match="all 2 slots"):
            ring.write(timeout=0.02)
        writer = threading.Thread(target=put, args=(ring, 2))
        writer.start()
        writer.join(0.1)
        assert writer.is_alive()
        assert [take(ring, timeout=60) for _ in range(3)] == [0, 1, 2]
        writer.join()
        assert arena.stats()["ring"].writers_waited > 0


def test_drop_oldest_spares_the_leased_slot():
    with ring_of(3, when_full="drop_oldest") as arena:
        ring = arena.ring()
        put(ring, 0)
        with ring.read() as leased:
            for count in range(1, 10):
                put(ring, count, timeout=0)
            assert not leased["obs"]["x"].any()
        assert [take(ring), take(ring), arena.stats()["ring"].dropped] == [8, 9, 7]


def test_rollouts_of_an_old_policy_are_skipped_and_counted():
    with ring_of(4) as arena:
        ring = arena.ring()
        for version in (1, 5, 2, 3):
            put(ring, version, version=version)
        assert [take(ring, min_version=3), take(ring, min_version=3)] == [5, 3]
        put(ring, 0)
        with pytest.raises(shmbuf.Timeout, match="version 3 or later"):
            ring.read(min_version=3, timeout=0)
        put(ring, 0)
        assert take(ring, min_version=-2) == 0
        stats = arena.stats()["ring"]
        assert (stats.written, stats.read, stats.stale) == (6, 3, 3)


def test_a_writer_can_set_the_version_once_it_has_the_slot():
    with ring_of() as arena:
        with arena.ring().write() as slot:
            slot.version = np.int64(9)
            with pytest.raises(shmbuf.SchemaError, match="0 or more"):
                slot.version = -1
        with arena.ring().read() as slot, pytest.raises(shmbuf.SchemaError, match="being written"):
            slot.version = 1
        assert slot.version == 9


@pytest.mark.parametrize("used_before", [False, True])
def test_arguments_are_checked_alike_at_the_first_call_and_at_later_ones(used_before):
    with ring_of() as arena:
        ring = arena.ring()
        if used_before:
            put(ring, 0), take(ring)
        put(arena.ring() if used_before else shmbuf.attach(arena.name).ring(), 1, version=5)
        for wrong in (True, 1.5, "1", None, 1 << 63, -1 << 63):
            with pytest.raises(shmbuf.SchemaError, match="min_version"):
                ring.read(min_version=wrong)
            with pytest.raises(shmbuf.SchemaError, match="version"):
                ring.write(version=wrong)
        with pytest.raises(shmbuf.SchemaError, match="version"):
            ring.write(version=-1)
        for wrong in (-1, float("nan"), "1", True):
            with pytest.raises(shmbuf.SchemaError, match="timeout"):
                ring.read(timeout=wrong)
        for call in (ring.read, ring.write):
            with pytest.raises(TypeError, match="no positional"):
                call(1)
            with pytest.raises(TypeError, match="'timeuot'"):
                call(timeuot=1)
        put(ring, 2, version=np.int64(6), timeout=np.float32(1))
        assert take(ring, min_version=np.int64(6), timeout=float("inf")) == 2
        put(ring, 3, version=np.uint8(7))
        assert take(ring, min_version=np.int32(7), timeout=np.float32(1)) == 3


def read_twice(ring):
    assert [take(ring, timeout=60), take(ring, timeout=60)] == [1, 2]


def test_a_waiter_sleeps_in_the_kernel_and_is_woken():
    with ring_of() as arena:
        put(arena.ring(), 1)
        with running(read_twice, arena.ring()) as reader:
            eventually(lambda: arena.stats()["ring"].readers_waited > 0)
            eventually(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_SLEEPING)
            put(arena.ring(), 2)
            finish(reader)
