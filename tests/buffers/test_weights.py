import threading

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
