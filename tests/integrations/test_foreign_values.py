"""Values as array libraries and config libraries hand them over."""

import collections
import dataclasses
import enum

import numpy as np
import pytest
import yaml

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec, RingSpec, WeightsSpec

need = pytest.importorskip
FIELDS = {"obs": {"x": Field(2), "n": Field(dtype="int32")}, "reward": Field()}
Obs = collections.namedtuple("Obs", "x n")


@dataclasses.dataclass
class Step:
    obs: object
    reward: object


def as_tensordict(x, n, reward):
    rows = {"obs": {"x": x, "n": n}, "reward": reward}
    return need("tensordict").TensorDict(rows, reward.shape)


def as_tensorclass(x, n, reward):
    class Transition(need("tensordict").TensorClass):
        obs: object
        reward: object

    rows = as_tensordict(x, n, reward)
    return Transition(rows["obs"], rows["reward"], batch_size=reward.shape)


def as_records(x, n, reward):
    rows = np.zeros(reward.shape, [("obs", [("x", "f4", (2,)), ("n", "i4")]), ("reward", "f4")])
    rows["obs"]["x"], rows["obs"]["n"], rows["reward"] = x, n, reward
    return rows


def with_gradients(x, n, reward):
    x, n, reward = map(need("torch").tensor, (x, n, reward))
    return {"obs": {"x": x.requires_grad_() * 1, "n": n}, "reward": reward.requires_grad_()}


CONTAINERS = {
    "TensorDict": as_tensordict,
    "tensorclass": as_tensorclass,
    "records": as_records,
    "gradients": with_gradients,
    "dataclass": lambda x, n, reward: Step(Obs(x, n), reward),
    "jax": lambda x, n, reward: need("jax").device_put(Step(Obs(x, n), reward).__dict__),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_call_that_takes_rows_takes_them_in_any_container(container):
    x, n = np.float32([[1, 2], [3, 4], [5, 6]]), np.int32([7, 8, 9])
    reward, make = np.float32([0.5, 1.5, 2.5]), CONTAINERS[container]
    many, one = make(x, n, reward), make(x[0], n[0, ...], reward[0, ...])
    assert shmbuf.fields_like(many, batched=True) == shmbuf.fields_like(one) == FIELDS
    specs = {"r": ReplaySpec(FIELDS, 8), "w": WeightsSpec(FIELDS), "q": RingSpec({"all": FIELDS})}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add(many)
        arena.replay().add_one(one)
        arena.weights().publish(one)
        with arena.ring().write() as slot:
            slot["all"] = one
        rows = arena.replay().get([0, 1, 2, 3])
        assert rows["obs"]["x"].tolist() == [*x.tolist(), [1, 2]]
        assert rows["reward"].tolist() == [0.5, 1.5, 2.5, 0.5]
        assert arena.weights().read()[1]["obs"]["n"] == 7
        with arena.ring().read() as slot:
            assert slot["all"]["obs"]["x"].tolist() == [1, 2]


def narrow(library, dtype, values):
    if library == "torch":
        return need("torch").tensor(values, dtype=getattr(need("torch"), dtype))
    array = np.array(values, getattr(need("ml_dtypes"), dtype))
    return need("jax").numpy.asarray(array) if library == "jax" else array


def stored(field, value):
    with shmbuf.allocate(None, {"r": ReplaySpec({"x": field}, 1 << 16)}) as arena:
        arena.replay().add({"x": value})
        return arena.replay().get(np.arange(len(value)))["x"]


@pytest.mark.parametrize("library", ["torch", "jax", "numpy"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_go_into_any_float_field_and_no_other(library, dtype):
    value = narrow(library, dtype, [1.5, -3.0])
    for target in ("float16", "bfloat16", "float32", "float64"):
        assert stored(Field(dtype=target), value).tolist() == [1.5, -3]
    assert stored(Field(), list(value)).tolist() == [1.5, -3]
    wanted = "bfloat16" if dtype == "bfloat16" else "float32"
    assert shmbuf.fields_like({"x": value}) == {"x": Field(2, wanted)}
    with pytest.raises(shmbuf.SchemaError, match="could lose information"):
        stored(Field(dtype="uint16"), value)


def test_floats_are_rounded_to_bfloat16_as_torch_rounds_them():
    torch, bits = need("torch"), np.random.default_rng(0).integers(1 << 32, size=50_000, dtype="u4")
    bits[:20_000] = bits[:20_000] & 0xFFFF0000 | 0x8000  # ties
    bits[:4] = 0x7F800001, 0xFFFFFFFF, 0x7F7F7FFF, 0xFF800000
    floats = bits.view(np.float32)
    floats = floats[~(np.isfinite(floats) & (bits & 0x7FFFFFFF >= 0x7F7F8000))]
    ours = torch.from_numpy(stored(Field(dtype="bfloat16"), floats).view("i2")).view(torch.bfloat16)
    theirs = torch.from_numpy(floats).bfloat16()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_tensors_serve_as_ids_priorities_and_destinations():
    torch, fields = need("torch"), {"x": Field(2), "h": Field(2, "bfloat16")}
    specs = {"r": ReplaySpec(fields, 4, priority=Priority(epsilon=0)), "w": WeightsSpec(fields)}
    with shmbuf.allocate(None, specs) as arena:
        replay, values = arena.replay(), torch.arange(6.0).reshape(3, 2)
        replay.add({"x": values, "h": values}, valid=torch.ones(3, dtype=bool))
        errors = torch.tensor([0.0, 2, 0], requires_grad=True).bfloat16()
        replay.update_priorities(torch.arange(3), errors)
        out = {"x": torch.empty(5, 2), "h": torch.empty(5, 2, dtype=torch.bfloat16)}
        replay.sample(torch.tensor(5), out=out)
        assert out["x"].tolist() == out["h"].tolist() == [[2, 3]] * 5
        arena.weights().publish({"x": values[2], "h": values[2]})
        into = {name: torch.nn.Parameter(tensor[0]) for name, tensor in out.items()}
        arena.weights().read_into(into)
        assert into["x"].tolist() == into["h"].tolist() == [4, 5]


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_a_librarys_dtypes_and_shapes_describe_a_field(library):
    module = need(library)
    for name in ("float32", "bfloat16", "uint8", "int64"):
        assert Field(2, getattr(module, name)) == Field(2, f"{library}.{name}") == Field(2, name)
    sizes = module.asarray([2, 3])
    assert Field(sizes) == Field(module.ones((2, 3)).shape) == Field((sizes[0], np.array(3)))
    assert Field(sizes.prod(), bound=sizes[0] / 4) == Field(6, bound=0.5)


CONFIG = """
capacity: 1e5
field: {shape: [2, 3], dtype: np.float16, bound: 1.0e3, check: 1}
priority: {epsilon: 1e-6}
episodes: {next_of: {later: obs}, stack: {obs: 2}, reward: null, terminated: null, truncated: null}
"""


@pytest.mark.parametrize("library", ["yaml", "omegaconf", "ml_collections"])
def test_a_config_describes_a_buffer(library):
    config, module = yaml.safe_load(CONFIG), need(library)
    if library != "yaml":
        config = (
            module.OmegaConf.create(CONFIG) if library == "omegaconf" else module.ConfigDict(config)
        )
    spec = ReplaySpec(
        dict.fromkeys(("obs", "later"), Field(**config["field"])),
        config["capacity"],
        priority=Priority(**config["priority"]),
        episodes=Episodes(**config["episodes"]),
    )
    assert (spec.capacity, spec.priority.epsilon) == (100_000, 1e-6)
    assert spec.fields["obs"] == Field((2, 3), "float16", bound=1000)
    assert (spec.episodes.next_of, spec.episodes.stack) == ({"later": "obs"}, {"obs": 2})


def test_enums_serve_as_names_and_choices():
    names = enum.Enum("Names", {"X": "x"}, type=str)
    pad = enum.Enum("Pad", "repeat zero")
    assert list(ReplaySpec({names.X: Field()}, 4).fields) == ["x"]
    assert Episodes(pad=pad.zero) == Episodes(pad="zero")


@pytest.mark.parametrize("text", ["10", "1e", "nan", "1e3 ", "true"])
def test_other_text_is_no_number(text):
    with pytest.raises(shmbuf.SchemaError, match="whole number"):
        Field(text)


def test_a_value_fits_the_fields_made_from_it_or_from_its_space():
    spaces, fields_of = need("gymnasium").spaces, need("shmbuf.integrations.gymnasium").fields_of
    hand = spaces.Tuple((spaces.Discrete(9, start=1), spaces.Box(1, 2, (2,))))
    space = spaces.Dict(hand=hand, extra=spaces.Dict(sensors=spaces.Dict()))  # as ManiSkill has
    with shmbuf.allocate(None, {"r": ReplaySpec(fields_of(space), 4)}) as arena:
        arena.replay().add_one(value := space.sample())
        with pytest.raises(shmbuf.SchemaError, match="unknown '2'"):
            arena.replay().add_one({"hand": (*value["hand"], 0)})
        (rows,) = arena.replay().export()
    np.testing.assert_equal([part[0] for part in rows["hand"].values()], value["hand"])
    rows = need("tensordict").TensorDict({"x": np.ones(2), "info": {}}, [2])
    with shmbuf.allocate(None, {"r": ReplaySpec(shmbuf.fields_like(rows[0]), 4)}) as arena:
        arena.replay().add(rows)
        assert dict(arena.replay().get([1])) == {"x": 1}


def test_jaxs_bfloat16_becomes_torchs():
    tensors = need("shmbuf.integrations.torch").as_tensors({"x": narrow("jax", "bfloat16", [1.5])})
    assert (tensors["x"].dtype, tensors["x"].tolist()) == (need("torch").bfloat16, [1.5])
