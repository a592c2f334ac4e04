# ruff: noqa: E402
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

jax = pytest.importorskip("jax")

import shmbuf
from shmbuf import BatchSpec, Field, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.integrations.jax import as_arrays

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # it has moved
FIELDS = {"z": Field(64), "obs": {"half": Field(2, "bfloat16"), "bits": Field(2, "uint16")}}


def numbered(numbers):
    x = np.array(numbers)[..., None]
    return {"z": x + np.zeros(64), "obs": {"half": x + np.zeros(2), "bits": x + np.zeros(2, int)}}


@pytest.fixture
def arena():
    specs = {
        "r": ReplaySpec(FIELDS, 50, priority=Priority(), pooled=True),
        "b": BatchSpec("r", 4, 2),
    }
    with shmbuf.allocate(
        None, {**specs, "q": RingSpec(FIELDS, 2), "w": WeightsSpec(FIELDS)}
    ) as arena:
        arena.replay().add(numbered(range(50)))
        yield arena


def test_a_batch_passes_through_jit_and_tree_map(arena):
    traces = []

    @jax.jit
    def loss(batch):
        traces.append(list(batch))
        return batch["z"][:, 0] * batch.weights, batch

    for _ in range(3):
        values, back = loss(batch := arena.replay().sample(8))
        assert values.tolist() == back.ids.tolist() == batch.ids.tolist() and back.mask is None
    assert traces == [["z", "obs"]]
    assert "z: (8, 64)" in repr(jax.tree.map(np.shape, batch))
    paths = [jax.tree_util.keystr(p) for p, _ in jax.tree_util.tree_leaves_with_path(batch)]
    assert {"['obs']['half']", ".weights"} < set(paths)


def test_bfloat16_arrives_as_bfloat16_from_every_way_of_reading():
    episodes = shmbuf.Episodes(reward=None, terminated="end", truncated=None)
    spec = ReplaySpec({**FIELDS, "end": Field(dtype="bool")}, 9, episodes=episodes)
    with shmbuf.allocate(None, {"r": spec, "b": BatchSpec("r", 4, 2)}) as arena:
        replay = arena.replay()
        replay.add({**numbered(range(6)), "end": np.arange(6) == 5})
        batches = [replay.sample(4), replay.sample(4), replay.get([1]), replay.get([1, 99])]
        batches += [*replay.export(), *replay.sample_episodes(1), next(arena.batches(copy=True))[1]]
        batches += [pickle.loads(pickle.dumps(batches[0])), next(arena.batches()).whole]
        for batch in batches:
            obs = jax.jit(lambda batch: batch["obs"])(batch)
            assert (obs["half"].dtype, obs["bits"].dtype) == (jax.numpy.bfloat16, np.uint16)
            assert obs["half"][:, 0].tolist() == batch.ids.tolist()
            assert batch["obs"]["half"].dtype == jax.numpy.bfloat16


def test_a_mixed_batch_keeps_its_sources_and_step_ids_of_64_bits():
    spec = ReplaySpec(
        FIELDS, 50, episodes=shmbuf.Episodes(reward=None, terminated=None, truncated=None)
    )
    batches = BatchSpec({"a": 0.5, "b": 0.5}, 4, length=2, full=True, fields=["obs/half"])
    with shmbuf.allocate(None, {"a": spec, "b": spec, "batches": batches}) as arena:
        arena.replay("a").add(numbered(range(50)))
        arena.replay("b").add(numbered(range(50, 100)))
        batch = as_arrays(next(arena.batches())[0])
    assert batch.step_ids.dtype == np.int64 and batch["obs"]["half"].dtype == jax.numpy.bfloat16
    numbers = batch.step_ids % 2**30 + 50 * batch.sources[:, None]
    assert batch["obs"]["half"][..., 0].tolist() == numbers.tolist()


def test_a_mixed_batchs_ids_are_refused_after_jit_where_they_still_show_the_padding():
    spec = ReplaySpec(
        FIELDS, 50, episodes=shmbuf.Episodes(reward=None, terminated=None, truncated=None)
    )
    batches = BatchSpec({"a": 0.5, "b": 0.5}, 4, length=4)
    with shmbuf.allocate(None, {"a": spec, "b": spec, "batches": batches}) as arena:
        for key in "ab":
            arena.replay(key).add(numbered(range(3)))
        batch = next(arena.batches(timeout=60))[0]
        ids, real = jax.jit(lambda batch: (batch.ids, batch.step_ids >= 0))(batch)
        assert np.array_equal(real, batch.mask)
        with pytest.raises(shmbuf.SchemaError, match="JAX cuts ids to 32 bits"):
            arena.replay("a").get(ids)
        assert len(arena.replay("a").get(as_arrays(batch).ids).ids) == 2


def test_arrays_that_jax_makes_of_a_step_without_copying_never_change():
    specs = {"r": ReplaySpec({"z": Field(64)}, 50), "b": BatchSpec("r", 16, 2)}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add({"z": numbered(range(50))["z"]})
        batches, kept = arena.batches(timeout=60), []
        for _ in range(8):
            kept.append(as_arrays(next(batches).whole, copy=False))
    for batch in kept:
        assert batch["z"][:, 0].tolist() == batch.ids.tolist()


def test_what_as_arrays_gives_outlasts_the_slot_and_has_its_dtypes(arena):
    kept = []
    for number in range(5):
        with arena.ring().write() as slot:
            for name, value in numbered(number).items():
                slot[name] = value
        with arena.ring().read() as slot:
            kept.append(as_arrays(slot))
    arena.weights().publish(kept[3])
    kept.append(as_arrays(arena.weights().read()[1], fields=FIELDS))
    assert [float(arrays["z"][0]) for arrays in kept] == [0, 1, 2, 3, 4, 3]
    assert [float(arrays["obs"]["half"][0]) for arrays in kept] == [0, 1, 2, 3, 4, 3]
    for batch in [as_arrays(next(arena.batches()).whole) for _ in range(5)]:
        assert batch.ids.dtype == np.int64 and batch["z"][:, 0].tolist() == batch.ids.tolist()


@pytest.mark.parametrize(
    ("dtype", "fine", "wide"),
    [("int64", -(1 << 31), 1 << 31), ("uint64", (1 << 32) - 1, 1 << 32), ("float64", np.inf, 1e39)],
)
def test_a_value_that_does_not_fit_32_bits_is_not_narrowed(dtype, fine, wide):
    def entries(value):
        fields = {"obs": {"x": np.array([1, value], dtype)}}
        batch = shmbuf.Batch(fields, np.arange(2))
        moves = (as_arrays, jax.device_put, jax.jit(lambda batch: batch))
        return [partial(as_arrays, fields), *(partial(move, batch) for move in moves)]

    for enter in entries(fine):
        assert enter()["obs"]["x"].tolist() == [1, fine]
    for enter in entries(wide):
        with pytest.raises(shmbuf.SchemaError, match=r"'obs/x' holds .*jax_enable_x64"):
            enter()
        with enable_x64(True):
            assert enter()["obs"]["x"].tolist() == [1, wide]


CHECK = """
batch = shmbuf.Batch({"x": numpy.ones(2)}, numpy.arange(2))
assert not {"torch", "jax", "gymnasium", "ray", "ml_dtypes"} & set(sys.modules) or early
assert importlib.util.find_spec("jax")
import jax
assert len(jax.tree.leaves(batch)) == 2 and "shmbuf" not in repr(jax.__spec__.loader.__class__)
"""


@pytest.mark.parametrize("early", [False, True])
def test_jax_may_be_imported_before_or_after_and_never_by_shmbuf(early):
    program = f"import importlib.util, sys, numpy, {'jax, ' * early}shmbuf\nearly = {early}{CHECK}"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_slots_arrays_say_which_envs_are_valid_also_inside_jit(arena):
    spec = RingSpec({"x": Field((3, 2))}, envs=3, on_bad="mask")
    with shmbuf.allocate(None, {"ring": spec}) as guarded:
        with guarded.ring().write() as slot:
            slot["x"] = [[1, 1], [np.nan, 2], [3, 3]]
        with guarded.ring().read(timeout=60) as slot:
            arrays = as_arrays(slot)
    valid, x = jax.jit(lambda arrays: (arrays.valid, arrays["x"]))(arrays)
    assert valid.tolist() == [True, False, True] and x[:, 0].tolist() == [1, 0, 3]
    assert list(arrays) == ["x"]
    with arena.ring().write() as slot:
        assert jax.jit(lambda arrays: arrays)(as_arrays(slot)).valid is None
