# ruff: noqa: E402
import pytest

jax = pytest.importorskip("jax")

from heap_kit import peak_bytes

import shmbuf
from shmbuf import Field, WeightsSpec
from shmbuf.integrations.jax import as_arrays


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
@pytest.mark.parametrize("given", ["float32", "bfloat16"])
def test_weights_on_the_cpu_go_in_and_out_without_a_copy(given, stored):
    cpu, spec = jax.devices("cpu")[0], WeightsSpec({"b": Field(3), "w": Field(1 << 20, stored)})
    params = jax.device_put({"b": jax.numpy.ones(3), "w": jax.numpy.ones(1 << 20, given)}, cpu)
    with shmbuf.allocate(None, {"policy": spec}) as arena:
        weights = arena.weights()
        assert peak_bytes(lambda: weights.publish(params)) < 1 << 20
        read = weights.read()[1]
    moved = as_arrays(read, device=cpu, copy=False)
    assert moved["w"].unsafe_buffer_pointer() == read["w"].ctypes.data
    assert (moved["w"] == 1).all()
