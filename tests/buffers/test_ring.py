import signal
import threading

import numpy as np
import psutil
import pytest
from processes import eventually, finish, running

import shmbuf
from shmbuf import Field, RingSpec
from shmbuf.adapter import slot_bytes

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


def test_a_slot_that_was_filled_outside_a_block_makes_the_next_write_raise_once():
    with ring_of() as arena:
        ring = arena.ring()
        slot = ring.write()
        slot["count"] = 4
        with pytest.warns(RuntimeWarning, match="without being published"):
            del slot
        with pytest.raises(shmbuf.SchemaError, match="outside a with block"):
            ring.write()
        slot = ring.write()
        slot["count"] = 4
        slot.discard()
        del slot
        put(ring, 5)
        assert (len(ring), take(ring)) == (1, 5)


def test_merging_into_a_group_writes_to_the_slot():
    with ring_of() as arena:
        with arena.ring().write() as slot:
            group = slot["obs"]
            group |= {"x": np.full((4, 6, 3), 2)}
            slot["count"] = 2
        assert take(arena.ring()) == 2


def test_what_a_writer_leaves_out_is_zero():
    fields = {"done": Field(8, "bool"), "group": {"a": Field(3), "b": Field(3)}, "rest": Field(5)}
    with shmbuf.allocate(None, {"ring": RingSpec(fields, 2)}) as arena:
        ring = arena.ring()
        for end in range(8):
            with ring.write(timeout=0) as slot:
                assert "rest" in slot
                slot["done"][end] = slot["done"][0] = True
                if end < 2:
                    slot["group"] = {"a": np.ones(3), "b": np.ones(3)}
                    slot["rest"] = np.ones(5)
                else:
                    slot["group"]["a"][1] += 2
                    with pytest.raises(shmbuf.SchemaError):
                        slot["rest"] = np.ones(4)
            with ring.read(timeout=0) as slot:
                assert set(np.flatnonzero(slot["done"])) == {0, end}
                assert slot["group"]["a"].tolist() == ([1, 1, 1] if end < 2 else [0, 2, 0])
                assert slot["group"]["b"].any() == slot["rest"].any() == (end < 2)


def test_a_slots_bytes_are_zeroed_around_what_was_written():
    with ring_of(1) as arena:
        ring = arena.ring()
        put(ring, 7), take(ring)
        with ring.write() as slot:
            slot["count"] = 3
            assert np.count_nonzero(slot_bytes(slot)) == 1
            slot_bytes(slot)[:4] = np.float32([5]).view(np.uint8)
        with ring.read() as slot:
            assert (slot["obs"]["x"].sum(), slot["count"]) == (5, 3)


def test_without_clearing_a_slot_has_its_old_data():
    with ring_of(1) as arena:
        ring = arena.ring()
        put(ring, 7), take(ring)
        for no in (False, np.False_):
            with ring.write(clear=no) as slot:
                assert slot["count"] == 7
            assert take(ring) == 7
        with pytest.raises(shmbuf.SchemaError, match="clear"):
            ring.write(clear="no")
        with pytest.raises(TypeError, match="'clear'"):
            ring.read(clear=False)


def test_assigning_to_a_nested_field_writes_to_the_slot():
    with ring_of() as arena:
        with arena.ring().write() as slot:
            group = slot["obs"]
            group["x"] = np.full((4, 6, 3), 1)
            group.update(x=group["x"] + 1)
            slot["count"] += 2
            with pytest.raises(shmbuf.SchemaError, match=r"'obs/x'.*shape"):
                group["x"] = 1
            with pytest.raises(shmbuf.SchemaError, match="unknown 'y'"):
                group["y"] = 1
        assert take(arena.ring()) == 2


def test_a_rollout_counts_as_read_only_if_its_reader_got_through():
    def rollouts():
        with ring.read() as slot:
            yield slot

    def counts():
        stats = arena.stats()["ring"]
        assert stats.written == stats.read + stats.dropped + stats.held
        return stats.read, stats.dropped

    with ring_of(5) as arena:
        ring = arena.ring()
        for count in range(5):
            put(ring, count)
        with pytest.raises(ZeroDivisionError), ring.read():
            raise ZeroDivisionError
        assert counts() == (0, 1)
        with ring.read() as slot:
            slot.discard()
        assert counts() == (0, 2)
        assert take(ring) == 2 and ring.read()["count"] == 3
        next(rollouts())
        assert counts() == (3, 2)


def die_reading(ring):
    with ring.read() as slot:
        kept = slot["count"]
    with ring.read():
        assert kept == 0
        signal.raise_signal(signal.SIGKILL)


def test_a_rollout_whose_reader_died_is_dropped_at_once_and_only_once():
    with ring_of(3) as arena:
        ring = arena.ring()
        put(ring, 0), put(ring, 1)
        with running(die_reading, ring) as reader:
            reader.join()
        before = arena.stats()["ring"]
        for count in range(3):
            put(ring, count, timeout=0)
        for stats in (before, arena.stats()["ring"]):
            assert (stats.read, stats.dropped) == (1, 1)


def test_a_full_ring_blocks_its_writer_until_a_slot_is_read():
    with ring_of(2) as arena:
        ring = arena.ring()
        put(ring, 0), put(ring, 1)
        with pytest.raises(shmbuf.Timeout, match="all 2 slots"):
            ring.write(timeout=0.02)
        before = arena.stats()["ring"].writers_waited
        writer = threading.Thread(target=put, args=(ring, 2))
        writer.start()
        eventually(lambda: arena.stats()["ring"].writers_waited > before)
        assert writer.is_alive()
        assert [take(ring, timeout=60) for _ in range(3)] == [0, 1, 2]
        writer.join()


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


def poll_in_vain(ring, message, **options):
    """The first poll looks at the peers, and the next ones repeat its answer while that holds."""
    for _ in range(3):
        with pytest.raises(shmbuf.Timeout, match=message):
            ring.read(timeout=0, **options)


def test_a_poll_hears_at_once_of_what_has_changed_since_the_last():
    with ring_of() as arena:
        ring = arena.ring()
        poll_in_vain(ring, "waited 0 s on 'ring': no usable rollout was published, and it has no")
        with shmbuf.attach(arena.name) as writer:
            put(writer.ring(), 1)
            assert take(ring, timeout=0) == 1
            poll_in_vain(ring, "rollout was published$")
            poll_in_vain(ring, "of version 5 or later was published$", min_version=5)
            put(writer.ring(), 2, version=4)
            poll_in_vain(ring, "has dropped 1 of its 2 rollouts", min_version=5)
            poll_in_vain(ring, "rollout was published$")
        with pytest.raises(shmbuf.Closed, match="have all left"):
            ring.read(timeout=0)


def write_and_stay(ring):
    put(ring, 1)
    signal.pause()


def test_a_poll_hears_at_once_that_the_writer_has_died():
    with ring_of() as arena:
        ring = arena.ring()
        with running(write_and_stay, arena.ring()):
            assert take(ring, timeout=60) == 1
            poll_in_vain(ring, "was published$")
        with pytest.raises(shmbuf.PeerDied):
            ring.read(timeout=0)
        poll_in_vain(ring, "it has no writer")
