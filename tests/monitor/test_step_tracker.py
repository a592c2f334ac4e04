import gc
import mmap
import pickle
import time

import pytest
from processes import eventually, run_to_end

import shmbuf
from shmbuf import Field, RingSpec, StepTracker
from shmbuf.arena import step_tracker as tracker_module
from shmbuf.arena.step_tracker import Published

MIB = 1 << 20
SPECS = {"ring": RingSpec({"x": Field(32 * MIB, "uint8")}, slots=1)}


@pytest.fixture
def advance(monkeypatch):
    """Moves the tracker's clock, which otherwise stands still, by some milliseconds."""
    now = [10**9]
    monkeypatch.setattr(tracker_module, "perf_counter_ns", lambda: now[0])
    return lambda milliseconds: now.__setitem__(0, now[0] + int(milliseconds * 1e6))


def times(tracker):
    stats = tracker.stats()
    return stats.steps, stats.last_seconds, stats.mean_seconds, stats.total_seconds


def test_a_block_times_only_itself_and_one_that_raises_is_not_a_step(advance):
    tracker = StepTracker()
    assert times(tracker) == (0, 0, 0, 0)
    for milliseconds in (10, 30):
        advance(500)
        with tracker:
            advance(milliseconds)
    with pytest.raises(KeyError), tracker:
        raise KeyError
    assert times(tracker) == (2, 0.03, 0.02, 0.04)
    tracker.reset()
    assert times(tracker) == (0, 0, 0, 0)


def test_step_times_from_one_call_to_the_next(advance):
    tracker = StepTracker()
    for milliseconds in (10, 30):
        advance(milliseconds)
        tracker.step()
    assert times(tracker) == (2, 0.03, 0.02, 0.04)


def test_the_process_is_sampled_by_time_and_not_by_step(advance, monkeypatch):
    reads = []
    monkeypatch.setattr(tracker_module, "heap_bytes", lambda process: reads.append(1) or 1)
    tracker = StepTracker()
    for _ in range(10_000):
        advance(0.1)
        tracker.step()
        tracker.stats()
    assert len(reads) == 4


def test_memory_is_the_heap_without_the_arena_and_its_peak_stays(advance):
    def sampled():
        advance(300)
        return tracker.stats()

    with shmbuf.allocate(None, SPECS) as arena:
        gc.collect()
        tracker = StepTracker(arena)
        start = sampled().memory_bytes
        with arena.ring().write() as slot:
            slot["x"][:] = 1
        assert sampled().memory_bytes < start + 8 * MIB
        heap = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)  # malloc might have that much at hand
        heap[:: mmap.PAGESIZE] = bytes(64 * MIB // mmap.PAGESIZE)
        assert (high := sampled().memory_bytes) > start + 32 * MIB
        del heap
        assert sampled().memory_bytes < high - 32 * MIB
        assert sampled().peak_memory_bytes >= high


def test_cpu_is_the_share_of_a_core_between_samples(advance):
    tracker, end = StepTracker(), time.process_time() + 0.05
    while time.process_time() < end:
        pass
    advance(1000)
    assert 5 <= tracker.stats().cpu_percent < 50


def published(arena):
    return Published.read(arena._ref.session().entry)


def test_a_forked_or_unpickled_tracker_counts_its_own_steps_as_its_own_peer():
    def child(tracker):
        tracker.step()
        assert tracker.stats().steps == published(tracker._arena).steps == 1

    with shmbuf.allocate(None, SPECS) as arena:
        tracker = StepTracker(arena)
        for _ in range(5):
            tracker.step()
        eventually(lambda: tracker.stats() and published(arena).steps == 5)
        run_to_end(child, tracker)
        child(pickle.loads(pickle.dumps(tracker)))
        assert published(arena).steps == 5


def test_it_outlives_its_arena_and_refuses_anything_else():
    with shmbuf.allocate(None, SPECS) as arena:
        tracker = StepTracker(arena)
    tracker.step()
    assert tracker.stats().steps == 1
    with pytest.raises(shmbuf.SchemaError, match="allocate or attach"):
        StepTracker("run1")
