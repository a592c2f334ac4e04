"""The native code takes ordinary inputs itself, and stores the bits that Python's rules give."""

import collections
import dataclasses
import sys
import types

import numpy as np
import pytest
from replay_kit import STEP_FIELDS, episodes, one_replay

import shmbuf
from shmbuf import Field, Pacing, Priority, SchemaError, _native
from shmbuf.buffers import values
from shmbuf.spec.fields import DTYPES

SOURCES = [name for name in DTYPES if name != "bfloat16"]
LAYOUTS = {
    "contiguous": lambda array: array,
    "every other": lambda array: np.stack([array, array], -1)[..., 0],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "Fortran": np.asfortranarray,
    "one row repeated": lambda array: np.broadcast_to(array[0], array.shape),
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}
# Ties and neighbours of ties in float32 and bfloat16, and an integer that a double rounds wrongly.
FLOATS = [0.0, -0.0, 1 + 2**-24, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-30, 1e-40, 1e-300, 0.1]
FLOATS += [np.nan, np.inf, -np.inf, 65504.0]
WHOLE = [2**60 + 2**36 + 1, 2**24 + 1, -1, 0, 1]


def natively(replay, rows, valid=None, priority=None, single=False):
    """Adds the rows without Python's conversions, and tells whether that could be done."""
    writer = replay._state().writer(None).native
    if isinstance(result := writer.add(rows, valid, priority, None, single), int):
        assert result == _native.NEEDS_CONVERSION
        return None
    first, step, count = result
    return first + step * np.arange(count)


def edge_values(source, field):
    """Values of the source's dtype that the field can hold."""
    if source == "bool":
        return np.array([False, True])
    if source.startswith("float"):
        return np.array(FLOATS, source)
    low, high = np.iinfo(source).min, np.iinfo(source).max
    if field == "float16":
        low, high = max(low, -65504), min(high, 65504)
    elif "int" in field:
        low, high = max(low, np.iinfo(field).min), min(high, np.iinfo(field).max)
    return np.array([low, high, *(each for each in WHOLE if low <= each <= high)], source)


def by_the_rules(field, value, leading):
    try:
        return values.converted(("x",), field, value, leading).tobytes()
    except SchemaError:
        return None


def stored(replay, ids):
    return None if ids is None else replay.get(ids)["x"].tobytes()


@pytest.mark.parametrize("shape", [(), (5,), (2, 3)], ids=str)
def test_every_pair_of_dtypes_in_every_layout_is_stored_or_refused_as_python_would(shape):
    specs = {name: shmbuf.ReplaySpec({"x": Field(shape, name)}, 64) for name in DTYPES}
    with shmbuf.allocate(None, specs, guard=False) as arena:
        for name in DTYPES:
            replay, field = arena.replay(name), Field(shape, name)
            for source in SOURCES:
                array = np.resize(edge_values(source, name), (13, *shape))
                if source == "uint64" and "int" in name and name != source:
                    assert natively(replay, {"x": array}) is None  # left to Python
                    continue
                for layout, arrange in LAYOUTS.items():
                    given, case = arrange(array), (source, name, layout)
                    wanted = by_the_rules(field, given, (13,))
                    assert stored(replay, natively(replay, {"x": given})) == wanted, case
                for row in array[: 1 if shape else None]:
                    for given in (row, row.tolist()):
                        if np.asarray(given).dtype == np.uint64 and source != "uint64":
                            continue
                        ids = natively(replay, {"x": given}, single=True)
                        assert stored(replay, ids) == by_the_rules(field, given, ()), (name, given)


@pytest.mark.parametrize("name", [n for n in DTYPES if "int" in n and n != "int64"])
def test_an_integer_just_out_of_range_is_refused_and_nothing_is_written(name):
    limits = np.iinfo(name)
    with one_replay({"x": Field(700, name), "y": Field(dtype=name)}, 64) as (_, replay):
        fine = {"x": np.zeros((8, 700), np.int64), "y": np.zeros(8, np.int64)}
        replay.add(fine)
        for bad in [limits.min - 1] + [limits.max + 1] * (name != "uint64"):
            for key in fine:
                (spoilt := fine[key].copy()).flat[-1] = bad
                with pytest.raises(SchemaError, match="do not fit"):
                    replay.add(fine | {key: spoilt})
            with pytest.raises(SchemaError, match="do not fit"):
                replay.add_one({"x": fine["x"][0], "y": bad})
        assert replay.added == 8


@pytest.mark.parametrize("layout", ["contiguous", "Fortran", "reversed"])
@pytest.mark.parametrize(
    "options",
    [{}, {"pooled": True}, {"episodes": episodes(store_once=True)}, {"min_capacity": 4096}],
    ids=["fixed", "pooled", "stored once", "compressed"],
)
def test_large_casts_give_what_exact_rows_do(options, layout):
    """They are made while the rows are packed, unless something else reads the values too."""
    rng, count = np.random.default_rng(0), 1500
    frame = Field(40, compress="min_capacity" in options)
    fields = STEP_FIELDS | {"obs": frame, "next_obs": frame, "done": Field()}
    fields |= {"action": Field(60), "tokens": Field(9, "int16"), "exact": Field(33)}
    frames = rng.standard_normal((count + 1, 40))
    rows = {"obs": frames[:-1], "next_obs": frames[1:], "reward": rng.random(count)}
    rows |= {"done": np.arange(count) % 500 == 499, "action": rng.random((count, 60))}
    rows |= {"tokens": rng.integers(-999, 999, (count, 9)), "exact": rng.random((count, 33), "f4")}
    with one_replay(fields, 4096, **options) as (_, replay):
        for _ in range(4):  # so that one add goes round the end
            ids = natively(replay, {name: LAYOUTS[layout](array) for name, array in rows.items()})
            got = replay.get(ids)
            for name, array in rows.items():
                assert np.array_equal(got[name], array.astype(fields[name].dtype)), name


def test_more_fields_than_fit_on_the_stack_are_cast_and_let_go():
    fields = {f"x{place}": Field(30) for place in range(100)}
    rows = {name: np.full((2, 30), place + 0.1) for place, name in enumerate(fields)}
    with one_replay(fields, 8) as (_, replay):
        before = [sys.getrefcount(array) for array in rows.values()]
        got = replay.get(natively(replay, rows))
        assert natively(replay, rows | {"x99": "text"}) is None
        assert [sys.getrefcount(array) for array in rows.values()] == before
        assert all(np.array_equal(got[name], np.float32(rows[name])) for name in fields)


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: object
    y: object


class Doubling(dict):
    def __getitem__(self, key):
        return 2 * super().__getitem__(key)


class Foreign:
    def __init__(self, read):
        self._read = read

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._read())


CONTAINERS = {
    "OrderedDict": lambda x, y: collections.OrderedDict(y=y, x=x),
    "defaultdict": lambda x, y: collections.defaultdict(list, x=x, y=y),
    "a dict that overrides its reading": lambda x, y: Doubling(x=x / 2, y=y / 2),
    "Mapping": lambda x, y: types.MappingProxyType({"x": x, "y": y}),
    "Batch": lambda x, y: shmbuf.Batch({"x": x, "y": y}, np.arange(2)),
    "named tuple": Pair,
    "dataclass": Record,
    "record array": lambda x, y: np.rec.fromarrays([x, y], names="x,y"),
    "an empty info": lambda x, y: {"info": {}, "x": x, "y": y},
    "foreign arrays": lambda x, y: {"x": Foreign(lambda: x), "y": np.ma.array(y)},
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_containers_are_taken_natively_at_any_depth(kind):
    x, y, pair = np.array([1.0, 2]), np.array([3.0, 4]), {"x": Field(), "y": Field()}
    given = CONTAINERS[kind](x, y)
    with one_replay(pair, 8) as (_, replay):
        assert replay.get(natively(replay, given))["y"].tolist() == [3, 4]
    with one_replay({"0": pair, "1": Field()}, 8) as (_, replay):
        got = replay.get(natively(replay, (given, y)))
        assert (got["0"]["x"].tolist(), got["1"].tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (collections.defaultdict(float, x=1.0, z=2.0), "missing y"),
        ({"x": 1.0, "y": 2.0, "info": {"lives": 3}}, "unknown info"),
        ({"x": 1.0, "y": {}, "z": 2.0}, "unknown z"),
        ({"x": 1.0, "y": [[1], [2, 3]]}, "cannot be read"),
        ({"x": 1.0, "y": 1j}, "could lose"),
        ((1.0, 2.0), "expected a dict"),
    ],
)
def test_what_is_wrong_is_still_explained(rows, message):
    with one_replay({"x": Field(), "y": Field()}, 8) as (_, replay):
        replay.add_one(row={"x": 0, "y": 0})
        with pytest.raises(SchemaError) as caught:
            replay.add_one(rows)
        assert message in str(caught.value).replace("'", "") and replay.added == 1


def test_a_value_whose_conversion_is_interrupted_or_closes_the_arena_is_not_written():
    def interrupt():
        raise KeyboardInterrupt

    with one_replay({"x": Field()}, 8) as (arena, replay):
        replay.add_one({"x": 0})
        with pytest.raises(KeyboardInterrupt):
            natively(replay, {"x": Foreign(interrupt)}, single=True)
        assert replay.added == 1
        with pytest.raises(shmbuf.Closed):
            replay.add_one({"x": Foreign(lambda: arena.close() or 1.0)})


MARKS, ERRORS = np.array([True, False, True]), np.array([-0.1, 1e300, 3])


@pytest.mark.parametrize(
    "valid", [MARKS, MARKS[:, None], MARKS.repeat(2)[::2], MARKS.tolist(), False, np.True_], ids=str
)
def test_valid_is_taken_natively(valid):
    with one_replay({"x": Field()}, 8) as (_, replay):
        ids = natively(replay, {"x": np.zeros(3)}, valid)
        assert replay.get(ids).ids.tolist() == ids[np.resize(valid, 3)].tolist()


@pytest.mark.parametrize(
    "priority",
    [
        *(ERRORS, ERRORS[:, None], ERRORS[::-1], ERRORS.tolist(), ERRORS.astype(">f8")),
        *(np.float32([[-1], [2], [3]]), np.float16([1, -2, 3]), np.array([-128, 0, 5], "i1")),
        *(-0.1, 2**60 + 2**36 + 1, np.float32(-2), np.array(0.3), np.uint8(3)),
    ],
    ids=str,
)
def test_priorities_are_taken_natively_as_their_magnitudes(priority):
    magnitudes = np.abs(np.resize(priority, 3).astype(np.float64))
    wanted = np.minimum(magnitudes, np.finfo(np.float32).max).astype(np.float32)
    assert values.priorities("priority", priority, 3).tobytes() == wanted.tobytes()
    weights = []
    for given in (priority, wanted):
        with one_replay({"x": Field()}, 8, priority=Priority(alpha=0.01)) as (_, replay):
            replay.add({"x": [0.0]}, priority=1)
            assert natively(replay, {"x": np.zeros(3)}, priority=given) is not None
            weights.append(replay.sample(64).weights.tobytes())
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    "options",
    [
        *({"valid": bad} for bad in (None, 1, [True, True], [[True]])),
        *({"priority": bad} for bad in (np.nan, np.array([-np.inf]), True, [1, 2], "1")),
        *({"timeout": bad} for bad in (-1, np.nan, True, "1")),
    ],
    ids=str,
)
def test_bad_options_are_refused_after_the_first_add_too(options):
    with one_replay({"x": Field()}, 8, priority=Priority()) as (_, replay):
        replay.add_one({"x": 0})
        with pytest.raises(SchemaError, match=next(iter(options))):
            replay.add_one({"x": 1}, **options)
        assert replay.added == 1


def test_paced_adds_go_straight_through_and_count_the_valid_rows_of_all_lanes(monkeypatch):
    options = {"writers": 2, "envs_per_writer": 2, "min_size": 4}
    options["pacing"] = Pacing(samples_per_insert=0.5, tolerance=100)
    with one_replay({"x": Field()}, 4096, **options) as (arena, _):
        handles, rows, slow = [arena.replay(lane=n) for n in range(2)], {"x": np.zeros(2)}, []
        add_slow = shmbuf.Replay._add_slow
        monkeypatch.setattr(
            shmbuf.Replay, "_add_slow", lambda *given: slow.append(1) or add_slow(*given)
        )
        with pytest.raises(shmbuf.Timeout, match="holds writers back"):
            for turn in range(1000):
                handles[turn % 2].add(rows, valid=[True, False], timeout=0)
        # The last add that was let in saw (202 - 4) * 0.5, and a step of 2 * 0.5.
        assert handles[0].added == 203
        assert len(slow) < 100
