"""The learner's side of a pool: it samples, updates and publishes through the nodes' shards."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import ray

from shmbuf import (
    Batch,
    Closed,
    Field,
    PeerDied,
    ReplaySpec,
    SchemaError,
    ShmbufError,
    Timeout,
    WeightsSpec,
)
from shmbuf.adapter import Deadline, as_array, as_fields, leaves, whole_number
from shmbuf.integrations._common import quoted, warn_caller
from shmbuf.integrations._ray_node import Node, NodeWarning, State, pinned_to
from shmbuf.integrations._ray_sampler import PoolSampler
from shmbuf.integrations._ray_shard import Reply
from shmbuf.integrations._sampling import SampleOptions, Sampling

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_CLOSING_SECONDS = 300  # for a node to write all that its store lacks
_MIXED_IDS_FROM = 1 << 52  # ids this large are a mixed batch's, so no pool gave them out
_KINDS = {"replay": ReplaySpec, "weights": WeightsSpec}


@dataclass(frozen=True, kw_only=True)
class Shard:
    """One node's arena, as the learner last heard of it. `Pool.shards` lists them.

    Attributes:
        node_id: Ray's id of the node.
        host: The node's host name.
        state: ``"up"``, ``"silent"`` while the node does not answer, or ``"lost"`` once it is gone
            for good. Only a node that is up is sampled.
        rows: For each replay buffer, how many rows can be sampled from this node. It is 0 while the
            buffer has fewer than its ``min_size``.
        problem: Why the node gives no rows, if that is known. Otherwise it is empty.
    """

    node_id: str
    host: str
    state: State
    rows: Mapping[str, int]
    problem: str

    @property
    def scheduling_strategy(self) -> NodeAffinitySchedulingStrategy:
        """What to pass to ``Actor.options(scheduling_strategy=...)``, to start on this node."""
        return pinned_to(self.node_id)


class Pool:
    """The arenas on all the nodes, which a learner samples as if they were one.

    Get it from `allocate`, and use it in a ``with`` block or call `close`. Only the process that
    made it may use it, from one thread. Actors call `attach` instead.

    When a node is lost or stops answering, the pool gives a `NodeWarning` and goes on without it.
    Its calls raise `PeerDied` once every node is lost, and `Closed` after `close`.
    """

    def __init__(
        self,
        specs: Mapping[str, Any],
        nodes: list[Node],
        patience: float,
        random: np.random.Generator,
        has_store: bool,
    ) -> None:
        self._specs, self._nodes, self._patience = specs, nodes, patience
        self._has_store = has_store
        self._last_checkpoint: int | None = None  # that all nodes have
        self._closed = False
        self._highest_ids: dict[str, int] = {}  # that were given out, by key
        self._sampler = PoolSampler(nodes, patience, random, self._highest_ids)

    @property
    def shards(self) -> list[Shard]:
        """The state of each node, lost ones included. Reading it asks every node that is up."""
        self._upkeep()
        self._await([(node, node.call("count")) for node in self._nodes if node.state == "up"])
        keys = [key for key, spec in self._specs.items() if isinstance(spec, ReplaySpec)]
        return [
            Shard(
                node_id=node.node_id,
                host=node.host,
                state=node.state,
                rows={key: node.rows.get(key, 0) for key in keys},
                problem=node.problem,
            )
            for node in self._nodes
        ]

    def batches(
        self,
        batch_size: int,
        *,
        key: str | None = None,
        prefetch: int = 2,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> Iterator[Batch]:
        """Samples without end, from each node in proportion to the rows that it holds.

        Args:
            batch_size: The rows, or the sequences, in one batch.
            key: The key of the replay buffer. It is needed only if there are several.
            prefetch: How many more batches to fetch while you work on one.
            timeout: The most seconds to wait for each batch.
            **options: The sampling options of `BatchSpec`, such as ``n_step`` and ``length``, and
                the ``uniform`` of `Replay.sample`.

        Returns:
            An iterator over batches. Getting a batch raises `Timeout` after ``timeout``, and
            `PeerDied` if every node's writers died before it had ``min_size`` rows. The iterator
            can be used again after either.

        Raises:
            SchemaError: The key is unknown, or an option is invalid or does not suit the buffer.
            TypeError: An option is unknown.
        """
        key = self._key("replay", key)
        sampling = Sampling("batches", self._specs[key], options, batch_size)
        prefetch = whole_number("prefetch", prefetch, 0, 1024)
        Deadline(timeout)
        return self._sampler.batches(key, sampling, prefetch, timeout, self._upkeep)

    def _uncut(self, ids: ArrayLike, key: str) -> NDArray[Any]:
        array = as_array("ids", ids)
        highest = self._highest_ids.get(key, 0)
        if array.dtype in (np.int32, np.uint32) and highest > np.iinfo(array.dtype).max:
            raise SchemaError(
                f"the ids of {key!r} need 64 bits to name their rows. JAX cuts ids to 32 bits, so "
                "pass the NumPy ids of the batch that was sampled"
            )
        return array

    def update_priorities(
        self, ids: ArrayLike, priorities: ArrayLike, *, key: str | None = None
    ) -> None:
        """Sends each priority to the node that its row came from, and does not wait.

        Priorities for a node that is silent or lost are dropped.

        Args:
            ids: The ``ids`` of a batch from `batches`.
            priorities: One finite number for each id, or one for all, as for
                `Replay.update_priorities`.
            key: The key of the replay buffer. It is needed only if there are several.

        Raises:
            SchemaError: The buffer has no priorities, or an argument is invalid. Nothing is
                changed.
        """
        key = self._key("replay", key)
        if self._specs[key].priority is None:
            raise SchemaError(f"{key!r} has no priorities: pass priority=Priority() to its spec")
        ids, checked = _checked_priorities(self._uncut(ids, key), priorities)
        local_ids, numbers = np.divmod(ids, len(self._nodes))
        self._upkeep()
        for number, node in enumerate(self._nodes):
            if node.state == "up" and (own := (numbers == number) & _of_a_pool(ids)).any():
                node.server.update_priorities.remote(key, local_ids[own], checked[own])

    def update(self, ids: ArrayLike, values: Mapping[str, Any], *, key: str | None = None) -> int:
        """Overwrites mutable fields of sampled rows on their nodes, as `Replay.update` does.

        It waits for the nodes that are up.

        Args:
            ids: The ``ids`` or ``step_ids`` of a batch from `batches`.
            values: The new values of fields that have ``mutable=True``, with one row for each id.
            key: The key of the replay buffer. It is needed only if there are several.

        Returns:
            How many of the rows were not updated, because they can no longer be read, or because
            their node is silent or lost.

        Raises:
            SchemaError: A field is not mutable, or an argument is invalid. Nothing is changed.
        """
        key = self._key("replay", key)
        ids, checked = _checked_update(self._specs[key], self._uncut(ids, key), values)
        local_ids, numbers = np.divmod(ids, len(self._nodes))
        self._upkeep()
        calls, sent = [], []
        for number, node in enumerate(self._nodes):
            if node.state == "up" and (own := (numbers == number) & _of_a_pool(ids)).any():
                rows = {name: array[own] for name, array in checked.items()}
                calls.append((node, node.call("update", key, local_ids[own], rows)))
                sent.append(int(own.sum()))
        replies = zip(sent, self._await(calls), strict=True)
        return int(_of_a_pool(ids).sum()) - sum(
            rows - reply.late for rows, reply in replies if reply
        )

    def publish(self, arrays: Mapping[str, Any], *, key: str | None = None) -> None:
        """Publishes weights on every node, and waits until those that are up have them.

        A silent node gets them when it answers again. They cross the network once for each node,
        however many actors it has.

        Args:
            arrays: A value for each field of the `WeightsSpec`.
            key: The key of the weights. It is needed only if there are several.

        Raises:
            SchemaError: The key is unknown, or the arrays do not match the spec. Also any error of
                `Weights.publish` on a node.
        """
        key = self._key("weights", key)
        checked = as_fields(self._specs[key].fields, arrays)
        self._upkeep()
        self._send_weights(self._nodes, key, ray.put(checked))
        self._upkeep()

    def _send_weights(self, nodes: list[Node], key: str, stored: object) -> None:
        up = [node for node in nodes if node.state == "up"]
        try:
            self._await([(node, node.call("publish", key, stored, self._patience)) for node in up])
        finally:
            for node in nodes:
                if node.state == "silent":
                    node.owed_weights[key] = stored

    def checkpoint(self, timeout: float | None = None) -> int:
        """Makes every node's present state durable in its store, while writers go on.

        If it raises, the last number that it returned is still good, however often that happens.

        Args:
            timeout: The most seconds to wait for the nodes and their disks.

        Returns:
            Its number. Save that with the model, and pass it to `allocate` as ``resume``.

        Raises:
            SchemaError: The pool has no store.
            OSError: A node's store cannot be written. The error is also a `ShmbufError`.
            Timeout: It took longer than ``timeout``, or a node is silent.
            PeerDied: A node is lost.
        """
        deadline = Deadline(timeout)
        if not self._has_store:
            raise SchemaError(
                "this pool has no store to make a checkpoint in; pass allocate store="
            )
        self._upkeep()
        brief = Deadline(min(deadline.left, self._patience))
        replies = self._ask_all(brief, "keep_checkpoint", self._last_checkpoint)
        number = max(reply.checkpoint for reply in replies)
        replies = self._ask_all(deadline, "checkpoint", number, timeout)
        if any(reply.checkpoint != number for reply in replies):
            raise ShmbufError(
                "a node made a checkpoint of its own meanwhile. Call pool.checkpoint() again, and "
                "let no actor call checkpoint() on its arena"
            )
        stand_on(self, number)
        return number

    def _ask_all(self, deadline: Deadline, method: str, *arguments: Any) -> list[Reply]:
        """One step of a checkpoint, which needs an answer from every node."""
        self._refuse_if_lost()
        calls = [node.call(method, *arguments) for node in self._nodes]
        concurrent.futures.wait(calls, seconds_left(deadline))
        replies = []
        for node, call in zip(self._nodes, calls, strict=True):
            if not call.done() or (reply := node.answer(call)) is None:
                self._refuse_if_lost()
                raise Timeout(
                    f"there is no new checkpoint, since {node} did not answer in time. The last "
                    "one still stands; call again, or allow more time"
                )
            replies.append(reply)
        return replies

    def _refuse_if_lost(self) -> None:
        if lost := [node for node in self._nodes if node.state == "lost"]:
            raise PeerDied(
                f"there is no new checkpoint, since {lost[0]} is lost. The last one still stands. "
                "Close this pool, replace that node, and allocate again with that checkpoint's "
                'number as resume, or with resume="latest"'
            )

    def _await(self, calls: list[tuple[Node, Future[Reply]]]) -> list[Reply | None]:
        concurrent.futures.wait([call for _, call in calls], self._patience)
        replies = []
        for node, call in calls:
            if not (done := call.done()):
                node.set_aside(self._patience)
            replies.append(node.answer(call) if done else None)
        return replies

    def _upkeep(self) -> None:
        if self._closed:
            raise Closed("this pool was closed")
        for node in self._nodes:
            node.read_probe()
            while node.state == "up" and node.owed_weights:
                self._send_weights([node], *node.owed_weights.popitem())
            if node.state == "silent":
                node.send_probe()
        if all(node.state == "lost" for node in self._nodes):
            causes = "; ".join(f"{node}: {node.problem}" for node in self._nodes)
            raise PeerDied(f"every node of the pool is lost, so allocate a new one. {causes}")

    def _key(self, kind: str, key: str | None) -> str:
        keys = [name for name, spec in self._specs.items() if isinstance(spec, _KINDS[kind])]
        if key is None and len(keys) == 1:
            return keys[0]
        if key is None or key not in keys:
            raise SchemaError(f"key must name one of the pool's {kind} buffers: {quoted(keys)}")
        return key

    def close(self) -> None:
        """Closes every node's arena, so that its writers get `Closed`.

        A node with a store first writes all that the store lacks, for ``resume="latest"``.
        """
        if self._closed:
            return
        self._closed = True
        if not ray.is_initialized():
            return
        try:
            calls = {node: node.call("close") for node in self._nodes if node.state != "lost"}
            up = [call for node, call in calls.items() if node.state == "up"]
            concurrent.futures.wait(up, _CLOSING_SECONDS if self._has_store else self._patience)
            if self._has_store:
                concurrent.futures.wait(calls.values(), self._patience)
                for node, call in calls.items():
                    if not call.done() or call.exception():
                        problem = "did not close in order, so its store may lack the last rows"
                        warn_caller(f"{node}: {problem}", NodeWarning)
        finally:
            for node in self._nodes:
                ray.kill(node.server)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Pool stays with its learner; give actors its name, to pass to attach")


def stand_on(pool: Pool, number: int) -> None:
    """Records that every node has this checkpoint, and tells the nodes to keep it.

    They keep it however many later checkpoints are made on only some of the nodes.
    """
    pool._last_checkpoint = number
    for node in pool._nodes:
        node.call("keep_checkpoint", number)


def seconds_left(deadline: Deadline) -> float:
    return min(deadline.left, threading.TIMEOUT_MAX)


def _of_a_pool(ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    return (ids >= 0) & (ids < _MIXED_IDS_FROM)


def _checked_priorities(ids: ArrayLike, priorities: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """Raises here for what a node would refuse, since nobody waits for the node's answer."""
    ids, priorities = as_array("ids", ids), as_array("priorities", priorities)
    if priorities.shape in ((), (ids.size, 1)):
        priorities = np.broadcast_to(priorities.reshape(-1), ids.size)
    fields = {"ids": Field(dtype="int64"), "priorities": Field(dtype="float64")}
    checked = as_fields(fields, {"ids": ids, "priorities": priorities}, (ids.size,))
    if (ids < 0).any() or not np.isfinite(priorities).all():
        raise SchemaError(
            "ids must come from a batch's ids, and priorities must be finite; nothing was changed"
        )
    return checked["ids"], checked["priorities"]


def _checked_update(
    spec: ReplaySpec, ids: ArrayLike, values: object
) -> tuple[NDArray[Any], dict[str, Any]]:
    """Raises here what a node would raise, so that bad input updates no node at all."""
    mutable = {"/".join(path): field for path, field in leaves(spec.fields) if field.mutable}
    given = leaves(values) if isinstance(values, Mapping) else ()
    named = {"/".join(map(str, path)): value for path, value in given}
    if not named or named.keys() - mutable.keys():
        raise SchemaError(
            "values must be a dict of fields that were declared with mutable=True, which are "
            f"{quoted(mutable)}; got {quoted(named) if named else type(values).__name__}"
        )
    ids = as_array("ids", ids)
    ids = as_fields({"ids": Field(dtype="int64")}, {"ids": ids}, ids.shape)["ids"]
    if (ids < -1).any():
        raise SchemaError("ids must come from a batch's ids or step_ids; nothing was changed")
    return ids, as_fields({name: mutable[name] for name in named}, named, ids.shape)
