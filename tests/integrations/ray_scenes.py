"""Tests that share one cluster, in this order, since the last ones take its second node away.

test_ray.py runs them. The driver is on the first node. The second has a limit of its own.
"""

import contextlib
import os
import pickle
import re
import signal
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
import ray_cluster
from processes import eventually

import shmbuf
from shmbuf import Episodes, Field, Priority, ReplaySpec, WeightsSpec
from shmbuf.integrations import ray as shmbuf_ray
from shmbuf.integrations.ray import NodeWarning
from shmbuf.testing import pretend_limits

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20
FIELDS = {"x": Field(dtype="int64"), "seen": {"wide": Field(256)}, "reward": Field()}
TIME = Episodes(terminated=None, truncated=None)
SPECS = {
    "replay": ReplaySpec(FIELDS, 4000, writers=4, pooled=True, min_size=10, episodes=TIME),
    "ranked": ReplaySpec(
        FIELDS, 100, writers=2, pooled=True, priority=Priority(alpha=1, epsilon=0)
    ),
    "latent": ReplaySpec(FIELDS | {"seen": {"wide": Field(256, mutable=True)}}, 8, episodes=TIME),
    "spoiled": ReplaySpec(FIELDS, 100),
    "policy": WeightsSpec({"w": Field(50_000)}),
}
SECOND = 10_000  # rows from this number on were written on the second node


def rows(numbers):
    x = np.array(numbers)
    return {"x": x, "seen": {"wide": np.repeat(x[:, None], 256, 1)}, "reward": np.ones(len(x))}


class Writer:
    def join(self, name):
        self.arena = shmbuf_ray.attach(name)

    def add(self, numbers, key="replay"):
        self.arena.replay(key).add(rows(numbers))

    def weights(self, newer_than):
        return self.arena.weights().read(newer_than=newer_than, timeout=60)[1]["w"][-1]

    def owner(self):
        return next(peer.pid for peer in self.arena.peers() if peer.owner)


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster.two_nodes(pretend_limits(memory_limit="400MiB")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def node_ids(cluster):
    return [cluster.head_node.node_id, next(iter(cluster.worker_nodes)).node_id]


def remote_writer(shard, name):
    writer = ray.remote(Writer).options(scheduling_strategy=shard.scheduling_strategy).remote()
    ray.get(writer.join.remote(name))
    return writer


@contextlib.contextmanager
def pool_and_writers(name, node_ids, **options):
    with shmbuf_ray.allocate(name, SPECS, nodes=node_ids, seed=0, **options) as pool:
        near = Writer()
        near.join(name)
        with near.arena:
            yield pool, near, remote_writer(pool.shards[1], name)


@pytest.fixture(scope="module")
def shared(node_ids):
    with pool_and_writers("shared", node_ids, patience=60, guard=shmbuf.Guard()) as pool_and_both:
        yield pool_and_both


def arenas(name):
    return list(Path(os.environ["SHMBUF_DIR"]).glob(f"shmbuf.{name}-*"))


def states(pool):
    return [shard.state for shard in pool.shards]


def categories(caught):
    return {warning.category for warning in caught}


def test_sampling_waits_for_min_size_and_goes_on_after_a_timeout(shared):
    pool, near, _ = shared
    near.add(range(9))
    batches = pool.batches(64, key="replay", timeout=0.2)
    with pytest.raises(shmbuf.Timeout, match="fewer rows than min_size"):
        next(batches)
    near.add(range(9, 1000))

    def batch_or_none():
        with contextlib.suppress(shmbuf.Timeout):
            return next(batches)

    assert eventually(batch_or_none)["x"].shape == (64,)


def test_nodes_are_sampled_in_proportion_to_their_rows(shared):
    pool, _, far = shared
    batches = pool.batches(1000, key="replay", timeout=60)
    assert next(batches)["x"].max() < SECOND
    ray.get(far.add.remote(range(SECOND, SECOND + 3000)))
    eventually(lambda: next(batches)["x"].max() >= SECOND)  # a running learner hears of new rows
    drawn = [next(batches) for _ in range(26)][2:]
    for batch in drawn:
        assert batch["seen"]["wide"].shape == (1000, 256) and batch["x"].flags.writeable
        assert (batch["seen"]["wide"] == batch["x"][:, None]).all()
    x, ids = np.stack([b["x"] for b in drawn]), np.stack([b.ids for b in drawn])
    assert (x >= SECOND).mean() == pytest.approx(0.75, abs=0.02)
    assert (x[:, :100] >= SECOND).mean() == pytest.approx(0.75, abs=0.06)
    assert len(set(zip(x.flat, ids.flat, strict=True))) == len(set(x.flat)) == len(set(ids.flat))
    assert [shard.rows["replay"] for shard in pool.shards] == [1000, 3000]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_later_batches_are_drawn_while_the_learner_works(shared, prefetch):
    pool, near, _ = shared

    def rows_read():
        assert states(pool) == ["up", "up"]  # a node answers in order, so all its draws are done
        second = shmbuf.attach(f"shared-{pool.shards[1].node_id[:8]}")
        return near.arena.stats()["replay"].read + second.stats()["replay"].read

    before = rows_read()
    next(pool.batches(50, key="replay", prefetch=prefetch))
    assert rows_read() - before == 50 * (1 + prefetch)


def test_returns_and_sequences_come_with_their_discounts_and_masks(shared):
    pool = shared[0]
    batch = next(pool.batches(500, key="replay", n_step=2, gamma=0.5))
    last = np.isin(batch["x"], [999, SECOND + 2999])
    assert (batch["reward"] == np.where(last, 1, 1.5)).all()
    assert (batch.discounts == np.where(last, 0.5, 0.25)).all()
    batch = next(pool.batches(50, key="replay", n_step=3, along=["x"]))
    assert (batch["x"] == (batch["x"][:, :1] + np.arange(3)) * batch.mask).all()
    batch = next(pool.batches(50, key="replay", length=3))
    assert (batch["x"] == (batch["x"][:, :1] + np.arange(3)) * batch.mask).all()


def test_sequences_are_picked_strided_and_named_step_by_step(shared):
    options = {"length": 4, "burn_in": 1, "stride": 5, "fields": ["x"], "threads": 2}
    batch = next(shared[0].batches(4000, key="replay", **options))
    assert list(batch) == ["x"] and not (batch["x"][:, 1] % 5).any() and not batch.mask.all()
    x = batch["x"]
    assert (batch.step_ids == np.where(batch.mask, x % SECOND * 8 + x // SECOND, -1)).all()
    assert next(shared[0].batches(4000, key="replay", full=True, **options)).mask.all()


def test_priorities_go_back_to_their_nodes(shared):
    pool, near, far = shared
    near.add([0, 1], "ranked")
    ray.get(far.add.remote([SECOND, SECOND + 1], "ranked"))
    assert [shard.rows["ranked"] for shard in pool.shards] == [2, 2]
    batch = next(pool.batches(200, key="ranked"))
    pool.update_priorities(batch.ids, np.isin(batch["x"], [0, SECOND + 1]) * 1.0, key="ranked")
    batch = next(pool.batches(200, key="ranked"))
    assert set(batch["x"]) == {0, SECOND + 1} and batch.weights.max() == 1
    batch = next(pool.batches(200, key="ranked", uniform=True))
    assert set(batch["x"]) == {0, 1, SECOND, SECOND + 1} and batch.weights is None


def test_updates_go_back_to_their_nodes(shared):
    pool, near, far = shared
    near.add(range(4), "latent")
    ray.get(far.add.remote(range(SECOND, SECOND + 4), "latent"))
    assert [shard.rows["latent"] for shard in pool.shards] == [4, 4]
    batch = next(pool.batches(200, key="latent", length=2))
    negated = {"seen": {"wide": -batch["seen"]["wide"]}}
    for ids, values, message in (
        (batch.step_ids, {"x": batch["x"]}, "mutable=True, which are 'seen/wide'"),
        (batch.ids, negated, "shape"),
        (batch.step_ids - 2, negated, "ids must come from"),
    ):
        with pytest.raises(shmbuf.SchemaError, match=message):
            pool.update(ids, values, key="latent")
    assert pool.update(batch.step_ids, negated, key="latent") == 0
    of_a_mixed_batch = np.arange(2) + (1 << 52) + (1 << 30)
    some = {"seen": {"wide": batch["seen"]["wide"][0]}}
    assert pool.update(of_a_mixed_batch, some, key="latent") == 0
    long_run = mock.patch.dict(pool._highest_ids, latent=1 << 31)
    with long_run, pytest.raises(shmbuf.SchemaError, match="JAX cuts"):
        pool.update(batch.step_ids.astype(np.int32), negated, key="latent")
    later = next(pool.batches(200, key="latent"))
    assert (-later["x"] == later["seen"]["wide"].T).all()
    near.add(range(8), "latent")
    late = pool.update(batch.step_ids, negated, key="latent")
    assert late == (batch.mask & (batch["x"] < SECOND)).sum()


def test_a_node_whose_rows_are_all_in_quarantine_is_reported_and_made_up_for(shared):
    pool, near, far = shared
    near.arena.replay("spoiled").add({**rows([0, 1]), "reward": [np.nan, np.inf]})
    ray.get(far.add.remote([SECOND], "spoiled"))
    assert [shard.rows["spoiled"] for shard in pool.shards] == [2, 1]
    with pytest.warns(NodeWarning, match="quarantine"):
        batch = next(pool.batches(100, key="spoiled", prefetch=0, timeout=60))
    assert batch["x"].tolist() == [SECOND] * 100


def test_weights_reach_the_actors_of_every_node(shared):
    pool, near, far = shared
    waiting = far.weights.remote(0)
    pool.publish({"w": np.full(50_000, 7.0)})
    assert near.weights(0) == ray.get(waiting) == 7


def test_bad_calls_are_refused_and_the_pool_goes_on(shared, node_ids):
    pool = shared[0]
    for call, message in [
        (lambda: pool.batches(8), "'replay', 'ranked'"),
        (lambda: pool.batches(8, key="ranked", n_step=2), "Episodes"),
        (lambda: pool.publish({"w": np.zeros(3)}), "expected shape"),
        (lambda: pool.update_priorities([0], [1], key="replay"), "no priorities"),
        (lambda: shmbuf_ray.allocate("other", SPECS, nodes=["gpu-7"]), "ids of live nodes"),
    ]:
        with pytest.raises(shmbuf.SchemaError, match=message):
            call()
    with pytest.raises(shmbuf.NotFound, match="scheduling_strategy"):
        shmbuf_ray.attach("other")
    with pytest.raises(shmbuf.NameTaken):
        shmbuf_ray.allocate("shared", SPECS, nodes=node_ids[0])
    with pytest.raises(TypeError, match="attach"):
        pickle.dumps(pool)
    assert len(next(pool.batches(8, key="replay")).ids) == 8


def test_a_nodes_dead_writer_is_reported_and_its_rows_stay(shared):
    pool, _, far = shared
    batches = pool.batches(400, key="replay", timeout=60)
    with pytest.warns(NodeWarning, match="last writer of 'replay' died") as caught:
        os.kill(ray.get(far.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
        eventually(lambda: len(next(batches).ids) == 400 and NodeWarning in categories(caught))
    eventually(lambda: next(batches)["x"].max() >= SECOND)


def test_closing_leaves_no_arena_and_tells_the_writers(shared):
    pool, near, _ = shared
    assert len(arenas("shared")) == 2
    pool.close()
    assert arenas("shared") == []
    with pytest.raises(shmbuf.Closed):
        near.add([0])
    with pytest.raises(shmbuf.Closed):
        pool.publish({"w": np.zeros(50_000)})


def test_every_bit_of_a_seed_counts(node_ids):
    def drawn(seed):
        specs, near = {"replay": SPECS["replay"]}, Writer()
        with shmbuf_ray.allocate("seeded", specs, nodes=node_ids[0], seed=seed) as pool:
            near.join("seeded")
            with near.arena:
                near.add(range(1000))
                return frozenset(next(pool.batches(20, prefetch=0, timeout=60))["x"])

    assert drawn(5) == drawn(5) != drawn(5 + 2**127)


def of_size(mebibytes):
    return {"replay": ReplaySpec({"x": Field(MIB, "uint8")}, mebibytes)}


def test_a_node_without_room_beside_its_object_store_refuses_for_all(node_ids):
    with pytest.raises(shmbuf.BudgetExceeded) as refusal:
        shmbuf_ray.allocate("large", of_size(210))  # under 400 MiB, but for the store's 200
    assert re.match(f"node {node_ids[1][:8]} .* object store of 200.0 MiB", str(refusal.value))
    assert refusal.value.plan.verdict == "refuse" and arenas("large") == []


def test_the_object_store_keeps_its_share_of_the_mount(node_ids):
    mount = os.statvfs(os.environ["SHMBUF_DIR"])
    free = mount.f_bavail * mount.f_frsize // MIB
    with pytest.raises(shmbuf.BudgetExceeded, match=r"200\.0 MiB of the same mount"):
        shmbuf_ray.allocate("large", of_size(free - 100), nodes=node_ids[:1], backing="shm")


def test_an_elastic_buffer_grows_on_a_node_within_its_options(node_ids):
    specs = {"replay": ReplaySpec(FIELDS, 10**9, min_capacity=100, max_bytes="8MiB")}
    options = {"nodes": node_ids[1:], "cushion": "64MiB", "on_low_memory": lambda limit: None}
    with shmbuf_ray.allocate("elastic", specs, **options) as pool:
        writer = remote_writer(pool.shards[0], "elastic")
        ray.get(writer.add.remote(range(20_000)))
        x = next(pool.batches(2000, timeout=60))["x"]
        assert 12_000 < x.min() < 15_000
    with pytest.raises(shmbuf.BudgetExceeded, match="leaves no room"):
        shmbuf_ray.allocate("elastic", specs, **options | {"cushion": "1GiB"})
    with pytest.raises(shmbuf.SchemaError, match="on_low_memory"):
        shmbuf_ray.allocate("elastic", specs, **options | {"on_low_memory": "print"})


def test_a_compressed_field_comes_from_a_node_as_a_plain_one_does(node_ids):
    fields = {**FIELDS, "seen": {"wide": Field(256, compress=True)}}
    specs = {"packed": ReplaySpec(fields, 1000), "plain": ReplaySpec(FIELDS, 1000)}
    with shmbuf_ray.allocate("packed", specs, nodes=node_ids[1:]) as pool:
        writer, seen = remote_writer(pool.shards[0], "packed"), {}
        for key in specs:
            ray.get(writer.add.remote(range(20), key))
            batch = next(pool.batches(1000, key=key, timeout=60))
            seen[key] = np.unique(np.c_[batch["x"], batch["seen"]["wide"]], axis=0)
        assert len(seen["plain"]) == 20 and np.array_equal(seen["packed"], seen["plain"])
        with shmbuf.attach(f"packed-{pool.shards[0].node_id[:8]}") as arena:
            assert arena.stats()["packed"].compression_ratio > 5


def test_each_node_resumes_a_store_from_the_pools_checkpoint(node_ids):
    specs = {"replay": ReplaySpec(FIELDS, 6000, max_bytes="1MiB"), "policy": SPECS["policy"]}
    with tempfile.TemporaryDirectory(dir="/tmp") as store:
        with shmbuf_ray.allocate("stored", specs, nodes=node_ids, store=store) as pool:
            arenas = [shmbuf.attach(f"stored-{node_id[:8]}") for node_id in node_ids]
            for arena, first in zip(arenas, (0, SECOND), strict=True):
                arena.replay().add(rows(range(first, first + 5000)))
            pool.publish({"w": np.full(50_000, 3.0)})
            number = pool.checkpoint(timeout=60)
            assert all(arena.stats()["replay"].rows_in_memory < 2000 for arena in arenas)
            arenas[0].replay().add(rows([5000]))
            pool.publish({"w": np.full(50_000, 4.0)})
        options = {"nodes": node_ids[::-1], "store": store, "resume": number}
        with shmbuf_ray.allocate("resumed", specs, **options) as pool:
            assert [shard.rows["replay"] for shard in pool.shards] == [5000, 5000]
            batch = next(pool.batches(2000, timeout=60))
            assert (batch["seen"]["wide"] == batch["x"][:, None]).all()
            assert (batch.ids == batch["x"] % SECOND * 2 + batch["x"] // SECOND).all()
            with shmbuf_ray.attach("resumed") as arena:
                assert arena.weights().read(timeout=0)[1]["w"][-1] == 3
            assert pool.checkpoint(timeout=60) == number + 1
        with pytest.raises(shmbuf.BudgetExceeded, match="no room for its store"):
            shmbuf_ray.allocate(
                "small", specs, nodes=node_ids[0], store=f"{store}/2", max_disk="2MiB"
            )


def test_the_manuals_example_runs(cluster):
    page = Path(__file__).parents[2].joinpath("docs", "ray.md").read_text()
    names = {"__name__": "__main__"}
    with mock.patch.object(ray, "init"):
        exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["batch"]["obs"].shape == (256, 17)


def test_a_stalled_node_is_left_out_and_a_lost_one_shrinks_the_pool(cluster, node_ids):
    with pool_and_writers("frail", node_ids, patience=60) as (pool, near, far):
        near.add(range(100))
        ray.get(far.add.remote(range(SECOND, SECOND + 100)))
        eventually(lambda: [shard.rows["replay"] for shard in pool.shards] == [100, 100])
        far_owner = ray.get(far.owner.remote())

        os.kill(far_owner, signal.SIGSTOP)
        batches = pool.batches(200, key="replay", timeout=60)
        with (
            mock.patch.object(pool._sampler, "_patience", 2),
            pytest.warns(NodeWarning, match=f"{node_ids[1][:8]}.*no answer in 2 s"),
        ):
            batch = next(batches)
        assert len(batch.ids) == 200 and batch["x"].max() < SECOND
        pool.publish({"w": np.full(50_000, 5.0)})
        assert pool.shards[1].state == "silent"
        os.kill(far_owner, signal.SIGCONT)
        with pytest.warns(NodeWarning, match="back in the pool"):
            eventually(lambda: states(pool) == ["up", "up"])
        eventually(lambda: next(batches)["x"].max() >= SECOND)
        assert ray.get(far.weights.remote(0)) == 5

        cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        with (
            mock.patch.object(pool._sampler, "_patience", 2),
            pytest.warns(NodeWarning, match=f"{node_ids[1][:8]}.*is lost"),
        ):
            eventually(lambda: len(next(batches).ids) == 200 and states(pool) == ["up", "lost"], 60)
        assert max([next(batches)["x"].max() for _ in range(5)][3:]) < SECOND
        pool.publish({"w": np.full(50_000, 6.0)})
        assert near.weights(1) == 6

        os.kill(near.owner(), signal.SIGKILL)
        with pytest.warns(NodeWarning), pytest.raises(shmbuf.PeerDied, match="every node"):
            for _ in batches:
                time.sleep(0.01)


def test_nothing_was_aimed_beyond_loopback(cluster):
    assert ray_cluster.attempts_to_leave() == 0
