"""A pool's stores, with real shards in this process. ray_scenes.py has them on a real cluster."""

import contextlib
import errno
import os
from unittest import mock

import numpy as np
import pytest

pytest.importorskip("ray")

from ray import exceptions
from ray_stand_ins import stand_in_for_ray
from rows_on_disk import files_of

import shmbuf
from shmbuf import Field, Priority, ReplaySpec, WeightsSpec
from shmbuf.integrations import _ray_shard, _store_internals
from shmbuf.integrations import ray as shmbuf_ray
from shmbuf.integrations._ray_stores import Found, resumed_stores
from shmbuf.integrations.ray import NodeWarning
from shmbuf.support.disk_errors import disk_error

SPECS = {
    "replay": ReplaySpec({"x": Field()}, 100, priority=Priority(alpha=1, epsilon=0)),
    "policy": WeightsSpec({"w": Field()}),
}


class Cluster:
    """Each start has nodes with new ids. Each of those has the disk that it is given."""

    def __init__(self, monkeypatch, shm_dir, root):
        self.root, self.ids, self._disks = root, [], {}
        self.actors = stand_in_for_ray(monkeypatch, shm_dir, self.ids)
        for method in ("find_stores", "open", "remove_empty_stores"):
            wrapped = self._on_own_disk(getattr(_ray_shard.ShardServer, method))
            monkeypatch.setattr(_ray_shard.ShardServer, method, wrapped)

    def _on_own_disk(self, method):
        def call(server, *arguments):
            (link := self.root / "store").unlink(missing_ok=True)
            link.symlink_to(self._disks[[each.server for each in self.actors].index(server)])
            return method(server, *arguments)

        return call

    def start(self, disks="AA", resume=None, *, same_ids=False, **options):
        if not same_ids:
            self.ids[:] = [os.urandom(28).hex() for _ in disks]
        self.actors.clear()
        self._disks = [self.root / disk for disk in disks]
        return shmbuf_ray.allocate(
            "pool", SPECS, store=self.root / "store", resume=resume, **options
        )

    def failing_disk(self, node):
        keeper = _store_internals._maker(self.actors[node].server._arena)._keeper
        return mock.patch.object(keeper, "flush", side_effect=disk_error(errno.ENOSPC, "there"))


@pytest.fixture
def cluster(monkeypatch, shm_dir, tmp_path):
    return Cluster(monkeypatch, shm_dir, tmp_path)


def arenas(pool):
    for shard in pool.shards:
        with shmbuf.attach(f"pool-{shard.node_id[:8]}") as arena:
            yield arena


def step(pool, number):
    for place, arena in enumerate(arenas(pool)):
        arena.replay().add({"x": [10 * place + number]})
    pool.publish({"w": number})


def held(pool):
    return [[x for chunk in arena.replay().export() for x in chunk["x"]] for arena in arenas(pool)]


@pytest.mark.parametrize(("disks", "later"), [("AA", "AA"), ("AB", "BA"), ("AAB", "BAA")])
def test_every_node_comes_back_to_the_checkpoint_under_another_id(cluster, disks, later):
    with cluster.start(disks, "latest") as pool:
        step(pool, 1)
        step(pool, 2)
        assert [shard.rows["replay"] for shard in pool.shards] == [2] * len(disks)
        batch = next(pool.batches(200, prefetch=0))
        pool.update_priorities(batch.ids, batch["x"] % 10 == 2)
        number, then = pool.checkpoint(), held(pool)
        step(pool, 3)
        assert pool.checkpoint() == number + 1
        step(pool, 4)
        last = held(pool)
    with pytest.raises(shmbuf.NameTaken, match=r"pool\.checkpoint"):
        cluster.start(later)
    with cluster.start(later, "latest") as pool:
        assert held(pool) == last
    with cluster.start(later, np.int64(number)) as pool:
        assert held(pool) == then
        assert {float(arena.weights().read()[1]["w"]) for arena in arenas(pool)} == {2}
        again = next(pool.batches(200))
        assert set(again.ids) == set(batch.ids[batch["x"] % 10 == 2])
        assert pool.checkpoint() == number + 2


@pytest.mark.parametrize("restarts", [False, True])
def test_the_last_checkpoint_outlasts_any_number_that_fail_on_one_node(cluster, restarts):
    with contextlib.ExitStack() as running:
        pool = running.enter_context(cluster.start())
        step(pool, 1)
        number = pool.checkpoint()
        for attempt in (2, 3, 4):
            step(pool, attempt)
            with cluster.failing_disk(1), pytest.raises(OSError, match="disk is full"):
                pool.checkpoint()
            if restarts:
                pool.close()
                pool = running.enter_context(cluster.start(resume="latest"))
    before = files_of(cluster.root / "A")
    with pytest.raises(shmbuf.NotFound, match=f"all of its nodes. Pass resume={number} or"):
        cluster.start(resume=number + 3)
    assert files_of(cluster.root / "A") == before
    with cluster.start(resume=number) as pool:
        assert held(pool) == [[1], [11]]
        step(pool, 5)
        assert pool.checkpoint() == number + 4
    with cluster.start(resume=number + 4) as pool:
        assert held(pool) == [[1, 5], [11, 15]]


@pytest.mark.filterwarnings("ignore::shmbuf.integrations.ray.NodeWarning")
def test_no_checkpoint_leaves_a_node_out(cluster):
    with cluster.start() as pool:
        step(pool, 1)
        number = pool.checkpoint()
        cluster.actors[1].errors[None] = exceptions.ActorUnavailableError("dropped", None)
        with pytest.raises(shmbuf.Timeout, match="last one still stands"):
            pool.checkpoint()
        cluster.actors[1].errors[None] = exceptions.ActorUnschedulableError("dead")
        with pytest.raises(shmbuf.PeerDied, match="replace that node"):
            pool.checkpoint()
    with cluster.start(resume=number) as pool:
        assert held(pool) == [[1], [11]]


def test_an_actors_own_checkpoints_displace_none_of_the_pools(cluster):
    with cluster.start() as pool:
        step(pool, 1)
        number = pool.checkpoint()
        for _ in range(3):
            cluster.actors[0].server._arena.checkpoint()
    with cluster.start(resume=number) as pool:
        assert held(pool) == [[1], [11]] and pool.checkpoint() == number + 4


def test_other_nodes_are_refused_and_a_lost_disk_can_be_given_up(cluster):
    with cluster.start("AB") as pool:
        step(pool, 1)
        number = pool.checkpoint()
    before = files_of(cluster.root / "A")
    for disks in ("A", "ABC"):
        with pytest.raises(shmbuf.SchemaError, match="nodes= naming 2 nodes"):
            cluster.start(disks, number)
    with pytest.raises(shmbuf.NotFound, match="no data on any"):
        cluster.start("CD", number)
    with pytest.raises(shmbuf.NotFound, match=r"sees the store \S+node-1-of-2.*empty directory"):
        cluster.start("AC", "latest")
    with cluster.start("DE") as pool:
        step(pool, 7)
    with pytest.raises(shmbuf.NameTaken, match="several runs"):
        cluster.start("AE", "latest")
    assert files_of(cluster.root / "A") == before

    (cluster.root / "C" / next((cluster.root / "B").iterdir()).name).mkdir(parents=True)
    with pytest.warns(NodeWarning, match="starts empty"), cluster.start("CA", number) as pool:
        step(pool, 2)
        assert held(pool) == [[1, 2], [12]]
    with cluster.start("AC", number) as pool:
        assert held(pool) == [[1], []]


@pytest.mark.parametrize("node", [0, 1])
def test_no_node_goes_back_if_another_refuses(cluster, node):
    with cluster.start("AB") as pool:
        step(pool, 1)
        number = pool.checkpoint()
        step(pool, 2)
    (rows_index,) = (cluster.root / "AB"[node]).glob("*/0/0.index")
    whole, other = rows_index.read_bytes(), cluster.root / "BA"[node]
    rows_index.write_bytes(bytes(len(whole)))
    before = files_of(other)
    with pytest.raises(shmbuf.CorruptSegment, match=r"0\.index"):
        cluster.start("AB", number)
    assert files_of(other) == before
    rows_index.write_bytes(whole)
    with cluster.start("AB", "latest") as pool:
        assert held(pool) == [[1, 2], [11, 12]]


def test_the_newest_copy_of_each_store_is_taken():
    first, second = (f"node-{place}-of-2.0123abcd" for place in range(2))
    old, new = Found(True, [1], (2, 0)), Found(True, [1, 2], (3, 0))
    for seen in (
        [{first: old, second: new}, {first: new, second: old}],
        [{first: new, second: new}, {first: new}],
    ):
        placements, last = resumed_stores("root", "ab", seen, "latest")
        assert [each.node for each in placements] == [1, 0] and last == 2


def test_a_run_that_got_no_row_leaves_nothing_in_the_way(cluster):
    with cluster.start("AAA"), pytest.raises(shmbuf.NameTaken, match="in use"):
        _ray_shard.find_stores(cluster.root / "A", None)
    with cluster.start("AA"):
        assert len(list((cluster.root / "A").iterdir())) == 2


def test_kept_arenas_are_adopted_with_their_own_stores(cluster):
    options = {"keep": True, "if_exists": "adopt"}
    with cluster.start("AA", "latest", **options) as pool:
        step(pool, 1)
    with shmbuf.attach(f"pool-{cluster.ids[1][:8]}") as arena:
        arena.replay().add({"x": [12]})
    cluster.ids.reverse()
    with cluster.start("AA", "latest", same_ids=True, **options) as pool:
        assert held(pool) == [[1], [11, 12]]


def test_a_pool_needs_a_store_of_its_own(cluster):
    shmbuf.allocate(None, SPECS, store=cluster.root / "A").close()
    with pytest.raises(shmbuf.NameTaken, match="single arena's store"):
        cluster.start()
    with (
        mock.patch.object(cluster, "_disks", [cluster.root / "B"] * 4),
        shmbuf_ray.allocate("pool", SPECS) as pool,
        pytest.raises(shmbuf.SchemaError, match="no store"),
    ):
        pool.checkpoint()
