"""A value is stored as it was given, or rounded, or refused. It never becomes another."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Field, ReplaySpec, RingSpec, SchemaError, WeightsSpec, _native

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TOO_LARGE = [
    ("float16", np.float32(65520)),
    ("float16", -70_000.0),
    ("float16", 70_000),
    ("float16", np.uint16(65535)),
    ("float16", np.uint64(1 << 63)),
    ("float16", ml_dtypes.bfloat16(70_000)),
    ("bfloat16", np.float32(3.4e38)),
    ("bfloat16", -3.4e38),
    ("bfloat16", 1e39),
    ("float32", -1e39),
    ("float64", np.longdouble("1e400")),
]


def every_buffer(field, **options):
    fields = {"first": Field(mutable=True), "x": field}
    specs = {"r": ReplaySpec(fields, 8), "q": RingSpec(fields, 2), "w": WeightsSpec(fields)}
    return shmbuf.allocate(None, specs | {"b": BatchSpec("r", 2)}, **options)


def writes(arena, value, replay=None):
    """Each way to write ``value`` to the field x."""
    replay, column = replay or arena.replay(), np.asanyarray(value)[None]

    def assign():
        with arena.ring().write() as slot:
            slot["x"] = value

    return {
        "add": lambda: replay.add({"first": [9.0], "x": column}),
        "add a list": lambda: replay.add({"first": [9.0], "x": [value]}),
        "add_one": lambda: replay.add_one({"first": 9.0, "x": value}),
        "update": lambda: replay.update([0], {"first": [9.0], "x": column}),
        "assign": assign,
        "publish": lambda: arena.weights().publish({"first": 9.0, "x": value}),
    }


def assert_refused_everywhere(field, value, message, **options):
    with every_buffer(field, **options) as arena:
        good = {"first": 1.0, "x": np.ones(field.shape, bool)}
        (replay := arena.replay()).add_one(good)  # after which this handle adds natively
        arena.weights().publish(good)
        for write in writes(arena, value, replay).values():
            with pytest.raises(SchemaError, match=message):
                write()
        version, weights = arena.weights().read()
        assert (arena.replay().added, version, arena.stats().buffers["q"].held) == (1, 1, 0)
        for stored in (arena.replay().get([0]), weights):
            assert (stored["first"] == 1).all() and (stored["x"] == 1).all()


@pytest.mark.parametrize(("dtype", "value"), TOO_LARGE)
def test_a_finite_value_never_becomes_inf(dtype, value, vectors):
    assert_refused_everywhere(Field((), dtype, mutable=True), value, "would be stored as Inf")
    array = np.zeros((3, 700), np.asarray(value).dtype)
    array[-1, -1] = value
    for laid_out in (array, np.asfortranarray(array), np.repeat(array, 2, 1)[:, ::2]):
        field = Field(array.shape, dtype, mutable=True)
        assert_refused_everywhere(field, laid_out, "would be stored as Inf")


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_transposed_image_does_not_overflow():
    image = np.array([[1, 2, 3], [4, 5, 1e39]]).T
    assert_refused_everywhere(Field((3, 2), mutable=True), image, "would be stored as Inf")


def test_swapped_bytes_are_checked_and_stored_by_value():
    field = Field(2, "float16", mutable=True)
    assert_refused_everywhere(field, np.array([1, 7e4], ">f4"), "70000.0 is too large")
    with every_buffer(field) as arena:
        for write in writes(arena, np.array([1.5, 2], ">f2")).values():
            write()
        assert arena.replay().get([0, 1, 2])["x"].tolist() == [[1.5, 2]] * 3
        assert arena.weights().read()[1]["x"].tolist() == [1.5, 2]


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [("float16", 65519.9), ("bfloat16", 3.396e38), ("float32", 3.4028235e38)],
)
def test_inf_nan_and_what_rounds_to_the_largest_value_are_stored(dtype, largest):
    given = np.array([np.inf, -np.inf, np.nan, largest])
    wanted = [np.inf, -np.inf, np.nan, float(ml_dtypes.finfo(dtype).max)]
    with every_buffer(Field(4, dtype, mutable=True)) as arena:
        for write in writes(arena, given).values():
            write()
        with arena.ring().read() as slot:
            found = [*arena.replay().get([0, 1, 2])["x"], slot["x"], arena.weights().read()[1]["x"]]
            np.testing.assert_array_equal(np.array(found, float), [wanted] * 5)


def test_a_large_update_is_checked_to_its_end_before_any_row_changes():
    spec = ReplaySpec({"x": Field(1000, "float16", mutable=True)}, 500)
    with shmbuf.allocate(None, {"r": spec}) as arena:
        arena.replay().add({"x": np.zeros((500, 1000))})
        (new := np.ones((500, 1000)))[-1, -1] = 1e5
        with pytest.raises(SchemaError, match="would be stored as Inf"):
            arena.replay().update(np.arange(500), {"x": new})
        assert not arena.replay().get(np.arange(500))["x"].any()


def test_a_fill_value_is_checked_too(tmp_path):
    with shmbuf.allocate(None, {"r": ReplaySpec({"a": Field()}, 8)}) as arena:
        arena.replay().add_one({"a": 1})
        arena.save(tmp_path / "saved")
    specs = {"r": ReplaySpec({"a": Field(), "x": Field(2, "float16")}, 8)}
    with pytest.raises(SchemaError, match="would be stored as Inf"):
        shmbuf.restore(None, tmp_path / "saved", specs=specs, fill={"r": {"x": 70_000}})


@pytest.mark.usefixtures("no_guard_process")
def test_under_a_guard_an_overflow_is_a_finding(tmp_path):
    guard = shmbuf.Guard(dump_dir=tmp_path)
    with every_buffer(Field((), "float16", mutable=True), guard=guard) as arena:
        replay, write = arena.replay(), writes(arena, 70_000.0)
        replay.add_one({"first": 1.0, "x": 1.0})
        for name in ("add", "add_one", "update", "assign"):
            write[name]()
        assert replay.sample(64)["x"].tolist() == [1] * 64
        assert {event.value for event in arena.guard_events()} == {np.inf}
        with pytest.raises(shmbuf.BadValue, match="'x' has inf"):
            write["publish"]()


@pytest.mark.usefixtures("no_guard_process")
def test_a_field_that_the_guard_skips_does_not_overflow_either(tmp_path):
    field = Field((), "float16", mutable=True, check=False)
    assert_refused_everywhere(field, 7e4, "stored as Inf", guard=shmbuf.Guard(dump_dir=tmp_path))


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        ("float32", np.ma.array([1.0, 2], mask=[0, 1]), "masked; give them a value"),
        ("int64", np.ma.array([1, 2], mask=[0, 1]), "masked; give them a value"),
        ("float32", np.array([1, 2j]), "got complex128"),
        ("float64", [1, 1 << 70], "an integer of over 64 bits"),
        ("int64", [1 << 63, 1 << 63], "do not fit"),
        ("float32", [1.0, None], "as for None"),
        ("int64", np.array([1, 2], "timedelta64[s]"), "got timedelta64"),
        ("bfloat16", np.array([0x3FC0, 0], np.uint16), "its bits or whole numbers"),
        ("bfloat16", np.array([0x3FC0, 0], np.int16), "its bits or whole numbers"),
        ("uint16", np.ones(2, ml_dtypes.bfloat16), "could lose information"),
    ],
)
def test_what_has_no_value_in_the_fields_dtype_is_refused(dtype, value, message):
    assert_refused_everywhere(Field(2, dtype, mutable=True), value, message)


@pytest.mark.filterwarnings("ignore:.*converting a masked element")
@pytest.mark.parametrize("masked", [np.ma.masked, np.ma.array(5, mask=True)])
def test_a_masked_number_in_a_list_is_refused(masked):
    with every_buffer(Field()) as arena:
        (replay := arena.replay()).add({"first": [1], "x": [1]})
        with pytest.raises(SchemaError, match="masked; give them a value"):
            replay.add({"first": [1, 2], "x": [1, masked]})
        assert arena.replay().added == 1


def test_a_masked_array_with_nothing_masked_is_stored():
    with every_buffer(Field(2, mutable=True)) as arena:
        for write in writes(arena, np.ma.masked_invalid([1.0, 2])).values():
            write()
        assert arena.replay().get([0, 1, 2])["x"].tolist() == [[1, 2]] * 3


@pytest.fixture(params=[0, 2], ids=["baseline", "widest"])
def vectors(request):
    _native.choose_vectors(request.param)
    yield
    _native.choose_vectors(2)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_are_rounded_to_float16_as_numpy_rounds_them(source, vectors):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(source)
    ties = (halves[:-1] + halves[1:]) / 2
    given = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    given = np.stack([given, -given])
    with shmbuf.allocate(None, {"r": ReplaySpec({"x": Field(given.shape[1], "f2")}, 2)}) as arena:
        replay = arena.replay()
        for _ in range(2):  # a handle's first add is cast by Python, and later ones natively
            replay.add({"x": given})
            assert replay.get(replay.last_ids)["x"].tobytes() == given.astype("f2").tobytes()


def test_bfloat16_reads_as_its_value_from_every_buffer():
    with every_buffer(Field(2, "bfloat16", mutable=True)) as arena:
        replay, wanted = arena.replay(), [1.5, -3]
        for write in writes(arena, np.array(wanted)).values():
            write()
        with arena.ring().write() as slot:
            slot["x"][...] = wanted
        out = {"first": np.empty(1, "f4"), "x": np.empty((1, 2), ml_dtypes.bfloat16)}
        into = {"first": np.empty((), "f4"), "x": np.empty(2, ml_dtypes.bfloat16)}
        arena.weights().read_into(into)
        batches = [replay.sample(1), replay.sample(1, out=out), replay.get([0]), *replay.export()]
        found = [batch["x"][0] for batch in [*batches, next(arena.batches())[0]]]
        found += [into["x"], arena.weights().read()[1]["x"]]
        for _ in range(2):
            with arena.ring().read() as slot:
                found.append(slot["x"].copy())
        for array in found:
            assert (array.dtype, array.tolist()) == (ml_dtypes.bfloat16, wanted)
        with pytest.raises(SchemaError, match="of bfloat16"):
            replay.sample(1, out=out | {"x": np.empty((1, 2), np.uint16)})


def test_ml_dtypes_is_imported_only_for_a_bfloat16_field():
    program = """
import sys, shmbuf
with shmbuf.allocate(None, {"r": shmbuf.ReplaySpec({"x": shmbuf.Field((), "f2")}, 8)}) as arena:
    arena.replay().add_one({"x": 1})
    arena.replay().sample(1)
assert "ml_dtypes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
