import itertools
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from processes import running

import shmbuf
from shmbuf import Field, WeightsSpec

FIELDS = {
    "layer": {"w": Field((100, 100)), "b": Field(100, "float64")},
    "steps": Field(dtype="int64"),
}


def arrays(value):
    layer = {"w": np.full((100, 100), value, "f"), "b": np.full(100, value, "d")}
    return {"layer": layer, "steps": np.array(value)}


def value_of(arrays):
    assert (arrays["layer"]["w"] == arrays["steps"]).all()
    assert (arrays["layer"]["b"] == arrays["steps"]).all()
    return int(arrays["steps"])


@pytest.fixture
def weights():
    with shmbuf.allocate(None, {"policy": WeightsSpec(FIELDS)}) as arena:
        yield arena.weights()


def test_a_reader_gets_the_newest_version(weights):
    assert weights.version == 0
    assert [weights.publish(arrays(value)) for value in (10, 20, 30)] == [1, 2, 3]
    mine = arrays(0)
    assert (weights.read_into(mine, newer_than=1), value_of(mine)) == (3, 30)
    version, copy = weights.read()
    weights.publish(arrays(40)), weights.publish(arrays(50))
    assert (version, value_of(copy)) == (3, 30)


def test_a_reader_waits_for_a_newer_version_with_its_arrays_untouched(weights):
    weights.publish(arrays(1))
    mine = arrays(0)
    with pytest.raises(shmbuf.Timeout, match="version is 1, and one above 1"):
        weights.read_into(mine, newer_than=1, timeout=0.02)
    reader = threading.Thread(target=lambda: weights.read_into(mine, newer_than=1, timeout=60))
    reader.start()
    reader.join(0.1)
    assert reader.is_alive() and value_of(mine) == 0
    weights.publish(arrays(2))
    reader.join()
    assert value_of(mine) == 2


def test_wrong_arrays_are_refused_on_both_sides(weights):
    weights.publish(arrays(1))
    wrong = arrays(2) | {"steps": np.zeros(2, int)}
    for call in (weights.publish, weights.read_into):
        with pytest.raises(shmbuf.SchemaError, match="'steps'"):
            call(wrong)
    assert (weights.version, value_of(weights.read()[1])) == (1, 1)
    assert wrong["layer"]["b"][0] == 2


def publish_without_end(weights, values):
    prepared = [arrays(value) for value in values]
    while True:
        for each in prepared:
            weights.publish(each)


def test_weights_are_never_torn_by_two_publishers_flat_out(weights):
    mine, version, seen = arrays(0), 0, set()
    with (
        running(publish_without_end, weights, [1, 2, 3]),
        running(publish_without_end, weights, [4, 5, 6]),
    ):
        while version < 10_000 or len(seen) < 4:
            newer = weights.read_into(mine, timeout=60)
            assert newer >= version
            version = newer
            seen.add(value_of(mine))


@pytest.mark.usefixtures("no_guard_process")
def test_a_guard_refuses_weights_that_are_not_finite(tmp_path):
    spec = WeightsSpec(
        {"w": Field((2, 3)), "half": Field(2, "bfloat16"), "mask": Field(check=False)}
    )
    good = {"w": np.ones((2, 3)), "half": np.array([1, -3.39e38]), "mask": -np.inf}
    with shmbuf.allocate(None, {"policy": spec}, guard=shmbuf.Guard(dump_dir=tmp_path)) as arena:
        weights = arena.weights()
        weights.publish(good)
        with pytest.raises(shmbuf.BadValue, match=r"'w' has nan at \(1, 2\). Version 1 stands"):
            weights.publish(good | {"w": [[0, 0, 0], [0, 0, np.nan]]})
        with pytest.raises(shmbuf.BadValue, match="'half' has -inf"):
            weights.publish(good | {"half": np.array([0, -np.inf])})
        version, read = weights.read()
        assert version == 1 and read["w"].all()
        assert weights.publish(good) == 2


@pytest.mark.parametrize(
    ("fields", "changed"),
    [
        ("steps", {"steps"}),
        (["layer"], {"w", "b"}),
        (("steps", "layer/b"), {"steps", "b"}),
        ({"layer", "layer/w", "steps"}, {"w", "b", "steps"}),
    ],
)
def test_fields_picks_what_is_read(weights, fields, changed):
    def flat(tree):
        return {"steps": tree["steps"]} if "layer" not in tree else tree.pop("layer") | tree

    weights.publish(arrays(7))
    everything = arrays(0)
    assert weights.read_into(everything, fields=fields) == 1
    assert {name for name, array in flat(everything).items() if array.any()} == changed
    version, only = weights.read(fields=fields)
    weights.publish(arrays(8))
    assert version == 1 and all((array == 7).all() for array in flat(dict(only)).values())
    assert weights.read_into(only, fields=fields) == 2
    assert {name for name, array in flat(only).items() if (array == 8).all()} == changed


@pytest.mark.parametrize(
    ("given", "fields", "message"),
    [
        ({}, ["step"], "no field 'step'.*'steps'"),
        ({}, [], "list of names"),
        ({}, [0], "by a string"),
        ({"layer": {"w": np.zeros((100, 100), "f")}}, ["layer"], "missing 'b'"),
        ({"steps": np.array(0), "stepz": np.array(0)}, ["steps"], "unknown 'stepz'"),
        ({"layer": {"b": np.zeros(100, "f")}}, ["layer/b"], "float64"),
    ],
)
def test_wrong_fields_are_refused(weights, given, fields, message):
    weights.publish(arrays(1))
    with pytest.raises(shmbuf.SchemaError, match=message):
        weights.read_into(given, fields=fields)


LAYOUTS = [
    lambda array: array[:5, :6, :700].copy(),
    lambda array: array[:5, :6, :700],
    lambda array: array[::2, ::2, ::2],
    lambda array: array[:5, :6, :700][::-1, :, ::-1],
    lambda array: np.asfortranarray(array[:5, :6, :700]),
    lambda array: np.frombuffer(bytearray(1) + array.tobytes(), array.dtype, 21000, 1).reshape(
        5, 6, 700
    ),
]
FLOATS = ["float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize(("given", "stored"), list(itertools.product(FLOATS, FLOATS)))
def test_arrays_may_have_any_strides_and_published_floats_are_cast(given, stored):
    numbers = np.random.default_rng(0).normal(size=(10, 12, 1400)).astype("f").astype(given)
    with shmbuf.allocate(None, {"w": WeightsSpec({"w": Field((5, 6, 700), stored)})}) as arena:
        for layout, other in zip(LAYOUTS, reversed(LAYOUTS), strict=True):
            arena.weights().publish({"w": layout(numbers)})
            mine = other(around := np.zeros(numbers.shape, stored))
            arena.weights().read_into({"w": mine})
            assert np.array_equal(mine, layout(numbers).astype("f").astype(stored))
            mine[...] = 0
            assert not around.any()


@pytest.mark.parametrize(("given", "stored"), list(itertools.product(FLOATS[:2], FLOATS)))
def test_every_16_bit_float_is_cast_as_numpy_casts_it(given, stored):
    numbers = np.arange(1 << 16, dtype=np.uint16).view(given)
    with np.errstate(all="ignore"):
        expected = numbers.astype("f").astype(stored).astype("d")
        kept = np.isfinite(expected) | ~np.isfinite(numbers.astype("f"))
        spec = WeightsSpec({"w": Field(int(kept.sum()), stored)})
        with shmbuf.allocate(None, {"w": spec}) as arena:
            arena.weights().publish({"w": numbers[kept]})
            np.testing.assert_array_equal(
                arena.weights().read()[1]["w"].astype("d"), expected[kept]
            )


@pytest.mark.parametrize(
    ("value", "stored", "guarded"),
    [
        (np.float32(70_000), "float16", False),
        (np.float32(70_000), "float16", True),
        (ml_dtypes.bfloat16(65_536), "float16", False),
        (np.finfo("f").min, "bfloat16", False),
        (np.float64(1e39), "float32", False),
    ],
)
@pytest.mark.usefixtures("no_guard_process")
def test_a_value_that_would_become_inf_is_refused(value, stored, guarded, tmp_path):
    spec = WeightsSpec({"first": Field(), "w": Field(3000, stored)})
    guard = guarded and shmbuf.Guard(dump_dir=tmp_path)
    with shmbuf.allocate(None, {"w": spec}, guard=guard) as arena:
        weights, given = arena.weights(), np.ones(3000, value.dtype)
        weights.publish({"first": 1, "w": given})
        given[-1] = value
        with pytest.raises(shmbuf.BadValue if guarded else shmbuf.SchemaError, match="'w'"):
            weights.publish({"first": 2, "w": given})
        version, read = weights.read()
        assert version == read["first"] == 1 and (read["w"] == 1).all()


@pytest.mark.usefixtures("no_owner_threads")
def test_neither_side_makes_a_private_copy():
    count = 3 << 20
    with shmbuf.allocate(None, {"w": WeightsSpec({"w": Field(count)})}) as arena:
        weights, wide, mine = arena.weights(), np.arange(count, dtype="d"), np.zeros(count, "f")
        tracemalloc.start()
        try:
            weights.publish({"w": wide})
            weights.read_into({"w": mine})
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()
        assert np.array_equal(mine, wide)


@pytest.mark.usefixtures("no_owner_threads")
def test_a_small_array_that_is_kept_from_a_read_does_not_keep_the_others():
    with shmbuf.allocate(None, {"weights": WeightsSpec(FIELDS)}) as arena:
        weights = arena.weights()
        weights.publish(arrays(3))
        weights.read()
        tracemalloc.start()
        try:
            kept = [weights.read()[1]["steps"] for _ in range(100)]
            assert tracemalloc.get_traced_memory()[0] < 5 * FIELDS["layer"]["w"].nbytes
        finally:
            tracemalloc.stop()
    assert all(steps == 3 and steps.ctypes.data % 64 == 0 for steps in kept)
