"""Tensors that share a slot's memory, and outlive its block."""

import numpy as np
import pytest

import shmbuf
from shmbuf import Field, RingSpec

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

from shmbuf.integrations.jax import as_arrays  # noqa: E402
from shmbuf.integrations.torch import as_tensors  # noqa: E402

FIELDS = {"x": Field((4, 1024)), "half": Field(8, "bfloat16")}

WAYS = {
    "as_tensors": lambda slot: as_tensors(slot)["x"][1:].T,
    "bfloat16": lambda slot: as_tensors(slot)["half"],
    "from_numpy": lambda slot: torch.from_numpy(slot["x"]),
    "dlpack": lambda slot: torch.from_dlpack(as_tensors(slot)["x"]),
    "device_put": lambda slot: jax.device_put(slot["x"]),
    "as_arrays": lambda slot: as_arrays(slot, copy=False)["x"],
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("way", WAYS)
def test_a_readers_tensors_never_change(way, slots):
    with shmbuf.allocate(None, {"ring": RingSpec(FIELDS, slots)}) as arena:
        ring, kept = arena.ring(), []
        for number in range(10):
            with ring.write(timeout=0) as slot:
                slot["x"], slot["half"] = np.full((4, 1024), number), np.full(8, float(number))
            with ring.read(timeout=0) as slot:
                kept.append(WAYS[way](slot))
    assert all((tensor == number).all() for number, tensor in enumerate(kept))


def test_a_writers_old_tensors_cannot_change_the_rollout():
    with shmbuf.allocate(None, {"ring": RingSpec(FIELDS)}) as arena:
        with arena.ring().write() as slot:
            tensor = as_tensors(slot)["x"].fill_(1)
        with arena.ring().read() as slot:
            tensor += 1
            assert (slot["x"] == 1).all() and (tensor == 2).all()
