"""What a pool does about failures that a test cluster cannot be made to show.

The shards are real, but run in this process. Their calls fail with Ray's own exceptions.
"""

import contextlib
import os
import signal

import numpy as np
import pytest

pytest.importorskip("ray")

import ray
from processes import eventually
from ray import exceptions
from ray_stand_ins import stand_in_for_ray

import shmbuf
from shmbuf import Field, ReplaySpec, WeightsSpec
from shmbuf.integrations import ray as shmbuf_ray
from shmbuf.integrations.ray import NodeWarning

pytestmark = pytest.mark.filterwarnings("ignore::shmbuf.integrations.ray.NodeWarning")

NODE_IDS = [letter * 56 for letter in "ab"]
SPECS = {
    "replay": ReplaySpec({"x": Field()}, 10, min_size=2),
    "policy": WeightsSpec({"w": Field()}),
}
UNAVAILABLE = exceptions.ActorUnavailableError("the connection dropped", None)


@pytest.fixture
def actors(monkeypatch, shm_dir):
    return stand_in_for_ray(monkeypatch, shm_dir, NODE_IDS)


@pytest.fixture
def pool(actors):
    with shmbuf_ray.allocate("pool", SPECS) as pool:
        yield pool


def arena_of(node):
    return shmbuf.attach(f"pool-{NODE_IDS[node][:8]}")


def states(pool):
    return [shard.state for shard in pool.shards]


@pytest.mark.parametrize(
    "error",
    [
        exceptions.OutOfMemoryError("killed by the memory monitor"),
        exceptions.ActorUnschedulableError("its node is dead"),
        exceptions.NodeDiedError("the node died"),
        exceptions.WorkerCrashedError(),
        exceptions.RuntimeEnvSetupError("it cannot start"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_a_shard_that_will_never_answer_is_lost(pool, actors, error):
    with arena_of(0) as arena:
        arena.replay().add({"x": np.ones(2)})
        actors[1].errors[None] = error
        with pytest.warns(NodeWarning, match="is lost"):
            eventually(lambda: states(pool) == ["up", "lost"])
        assert next(pool.batches(3, timeout=60))["x"].tolist() == [1] * 3
        actors[0].errors[None] = error
        with pytest.raises(shmbuf.PeerDied, match="every node"):
            next(pool.batches(3, timeout=60))


def test_a_batch_that_the_object_store_lost_costs_no_node(pool, actors):
    with arena_of(0) as arena:
        arena.replay().add({"x": np.ones(2)})
        actors[0].errors["sample"] = exceptions.ObjectStoreFullError()
        with pytest.raises(shmbuf.Timeout):
            next(batches := pool.batches(3, timeout=0.1))
        actors[0].errors.clear()
        eventually(lambda: states(pool) == ["up", "up"])

        def batch_or_none():
            with contextlib.suppress(shmbuf.Timeout):
                return next(batches)

        assert len(eventually(batch_or_none).ids) == 3


def test_weights_stay_owed_until_a_node_has_taken_them(pool, actors):
    actors[1].errors[None] = UNAVAILABLE
    pool.publish({"w": 7.0})
    assert [states(pool) for _ in range(3)] == [["up", "silent"]] * 3
    actors[1].errors = {"publish": UNAVAILABLE}  # it comes back, and drops out again at once
    for _ in range(3):
        assert states(pool) == ["up", "silent"]
    actors[1].errors.clear()
    eventually(lambda: states(pool) == ["up", "up"])
    with arena_of(1) as arena:
        assert arena.weights().read(timeout=0)[1]["w"] == 7


def test_a_learner_does_not_wait_for_writers_that_died_before_min_size(pool):
    def add_one_and_die(node):
        if not (pid := os.fork()):
            try:
                replay = arena_of(node).replay()
                replay.add({"x": np.ones(1)})
                os.kill(os.getpid(), signal.SIGKILL)
            finally:
                os._exit(1)
        os.waitpid(pid, 0)

    add_one_and_die(0)
    with pytest.warns(NodeWarning, match="last writer") as caught:
        eventually(lambda: pool.shards and any(x.category is NodeWarning for x in caught))
    with pytest.raises(shmbuf.Timeout):
        next(pool.batches(1, timeout=0.1))  # the other node may still get a writer
    add_one_and_die(1)
    with pytest.raises(shmbuf.PeerDied, match=r"on every node.*start others"):
        next(pool.batches(1, timeout=60))
    with pytest.raises(shmbuf.Timeout):
        next(pool.batches(1, timeout=0.1))
    with arena_of(0) as arena:
        arena.replay().add({"x": np.ones(1)})
        assert len(next(pool.batches(4, timeout=60)).ids) == 4


@pytest.mark.filterwarnings("ignore::shmbuf.BudgetWarning")
def test_an_arena_leaves_the_mount_to_an_object_store_that_needs_it(actors, shm_dir):
    mount = os.statvfs(shm_dir)
    ray.nodes()[0]["Resources"]["object_store_memory"] = mount.f_blocks * mount.f_frsize
    options = {"nodes": NODE_IDS[0], "over_budget": "warn"}
    with shmbuf_ray.allocate("pool", SPECS, backing="auto", **options), arena_of(0) as arena:
        assert arena.backing == "anonymous"
    with pytest.raises(shmbuf.BudgetExceeded, match="of the same mount"):
        shmbuf_ray.allocate("pool", SPECS, backing="shm", **options)
