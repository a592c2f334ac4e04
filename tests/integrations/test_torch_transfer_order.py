"""The order of pinning, copying and releasing, against a stand-in for CUDA.

It shows what shmbuf asks of CUDA and when. What a real GPU makes of that, it cannot show.
"""

# ruff: noqa: E402
import contextlib
import gc
import itertools
import mmap
import time
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from processes import eventually, run_to_end

import shmbuf
from shmbuf import BatchSpec, Field, ReplaySpec, RingSpec
from shmbuf.integrations.torch import TensorSteps, as_tensors


def pages_of(start, size):
    return range(start // mmap.PAGESIZE, (start + size - 1) // mmap.PAGESIZE + 1)


class LateCuda:
    """The runtime, a stream and an event in one. A copy happens only once it is waited for."""

    device = torch.device("cuda", 0)

    def __init__(self):
        self.pins, self.pinned, self.queued, self.kernels = [], {}, [], []
        self.copies = self.status = self.pending = 0

    def cudaHostRegister(self, start, size, flags):
        pages = set(pages_of(start, size))
        assert not any(pages.intersection(pages_of(*other)) for other in self.pinned.items())
        if not self.status:
            self.pins.append(start)
            self.pinned[start] = size
        self.pending = self.status
        return self.status

    def launch(self, *shape, device):
        """As torch does after each kernel, it raises the pending error, which clears it."""
        error, self.pending = self.pending, 0
        if error:
            raise RuntimeError(f"CUDA error {error}")

    def cudaHostUnregister(self, start):
        assert not self.queued
        del self.pinned[start]
        return 0

    def copy(self, source, device, non_blocking=False):
        self.copies += 1
        if not non_blocking:
            return source.clone()
        offsets = {source.data_ptr() - start: size for start, size in self.pinned.items()}
        assert any(0 <= offset <= size - source.nbytes for offset, size in offsets.items())
        self.queued.append((target := torch.zeros_like(source), source))
        return target

    def contiguous(self, source):
        """A kernel, which runs after the copies that are queued."""
        if not self.queued:
            return source.clone(memory_format=torch.contiguous_format)
        self.kernels.append((target := torch.zeros(source.shape, dtype=source.dtype), source))
        return target

    def record_event(self):
        return self

    def wait_event(self, event):
        pass

    def synchronize(self):
        time.sleep(0.01)  # time for the packer to refill a slot that was handed back too soon
        for work in (self.queued, self.kernels):
            while work:
                torch.Tensor.copy_(*work.pop())


@pytest.fixture
def cuda(monkeypatch):
    cuda = LateCuda()
    for name in ("cudart", "Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda: cuda)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "to", lambda *args, **kw: cuda.copy(*args, **kw))
    monkeypatch.setattr(torch.Tensor, "contiguous", lambda tensor: cuda.contiguous(tensor))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    monkeypatch.setattr(torch, "ones", cuda.launch)
    return cuda


@pytest.fixture
def arena(cuda):
    fields = {"x": Field(dtype="int64"), "y": Field()}
    specs = {"r": ReplaySpec(fields, 999), "b": BatchSpec("r", 8, 2), "ring": RingSpec(fields, 3)}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add({"x": np.arange(999), "y": np.zeros(999)})
        yield arena


def test_slots_are_pinned_once_and_each_is_leased_until_its_one_copy_is_done(cuda, arena):
    # A new iterator each time, since the copy in flight belongs to the buffer.
    steps = [next(TensorSteps(arena.batches(), device="cuda")) for _ in range(8)]
    assert (len(cuda.pins), cuda.copies, len(cuda.queued)) == (1, 8, 1)
    arena.close()
    assert not cuda.pinned
    for batch in itertools.chain(*steps):
        assert batch["x"].tolist() == batch.ids.tolist()


def test_a_slot_is_not_refilled_during_its_copy_however_the_next_steps_are_taken(cuda, arena):
    batch, _ = next(TensorSteps(arena.batches(), device="cuda"))
    for _ in range(5):
        next(arena.batches())
    cuda.synchronize()
    assert batch["x"].tolist() == batch.ids.tolist()


def test_steps_in_private_memory_are_moved_at_once(cuda, arena):
    kept = [next(arena.batches()) for _ in range(2)]
    batch, _ = next(TensorSteps(arena.batches(), device="cuda"))
    assert batch["x"].tolist() == batch.ids.tolist() and not cuda.queued
    assert all(np.array_equal(step.whole["x"], step.whole.ids) for step in kept)


def test_a_rollout_has_arrived_before_its_lease_can_end(cuda, arena):
    ring, kept = arena.ring(), []
    for _ in range(2):
        for number in range(3):
            with ring.write() as slot:
                slot["x"] = len(kept) + number
        for _ in range(3):
            with ring.read() as slot:
                kept.append(as_tensors(slot, device="cuda"))
                assert not cuda.queued
    assert [int(tensors["x"]) for tensors in kept] == list(range(6))
    assert (len(cuda.pins), cuda.copies) == (1, 6)


def test_private_copies_of_steps_are_not_pinned(cuda, arena):
    batch, _ = next(TensorSteps(arena.batches(copy=True), device="cuda"))
    assert batch["x"].tolist() == batch.ids.tolist()
    assert not cuda.pins


def test_a_forked_child_leaves_its_parents_pins_alone(cuda, arena):
    next(TensorSteps(arena.batches(), device="cuda"))

    def child():
        arena.close()
        assert cuda.pinned and cuda.queued

    run_to_end(child)


def test_a_refusal_to_pin_names_the_way_around_it(cuda, arena):
    cuda.status = 801
    with pytest.raises(shmbuf.ShmbufError, match=r"CUDA error 801.*\.to\(device\)"):
        next(TensorSteps(arena.batches(), device="cuda"))
    assert not cuda.pending


def test_a_refusal_to_pin_takes_no_step(cuda, arena):
    steps, cuda.status = TensorSteps(arena.batches(), device="cuda"), 801
    with pytest.raises(shmbuf.ShmbufError, match="could not pin"):
        next(steps)
    assert arena.stats().buffers["b"].read == 0
    cuda.status = 0
    next(steps)
    assert arena.stats().buffers["b"].read == 1


def test_small_buffers_that_share_a_page_are_all_pinned_and_then_unmapped(cuda, shm_dir):
    specs = {key: RingSpec({"x": Field()}, 2) for key in "abcd"}
    with shmbuf.allocate(None, specs) as arena:
        for number, key in enumerate(specs):
            with arena.ring(key).write() as slot:
                slot["x"] = number
            with arena.ring(key).read() as slot:
                assert as_tensors(slot, device="cuda")["x"] == number
        assert len(cuda.pinned) == 4
    del arena, slot
    gc.collect()
    assert not cuda.pinned
    # Closing does not wait for the thread that reports on memory.
    eventually(lambda: str(shm_dir) not in Path("/proc/self/maps").read_text())
