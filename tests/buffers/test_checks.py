"""The scan kernel's integer test agrees with NumPy's arithmetic, at every vector width."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from shmbuf import Field, _native
from shmbuf.buffers.checks import Placed, checklist

DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "uint64", "int64"]


@pytest.fixture(autouse=True)
def widest_vectors_afterwards():
    yield
    _native.choose_vectors(2)


@given(
    st.sampled_from(DTYPES).flatmap(lambda dtype: arrays(dtype, st.integers(1, 700))),
    st.none() | st.sampled_from([0.1, 1, 100, 127, 128, 255, 1e6, 1e300]),
)
def test_the_first_bad_element_is_found(values, bound):
    if values.dtype.kind == "f":
        limit = values.dtype.type(min(bound or np.inf, float(np.finfo(values.dtype).max)))
        bad = ~(np.abs(values) <= limit)
    else:
        bad = np.array([abs(value) > (bound or np.inf) for value in values.tolist()])
    checks = checklist([Placed(0, Field(values.shape, values.dtype, bound=bound), 0)])
    for level in range(3):
        _native.choose_vectors(level)
        assert [found[1] for found in checks.find(values, 5)] == np.flatnonzero(bad)[:1].tolist()
