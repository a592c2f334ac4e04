"""One arena on each node of a Ray cluster, sampled by the learner as one pool."""

from __future__ import annotations

import concurrent.futures
import inspect
import os
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import ray

import shmbuf
from shmbuf import Arena, BudgetExceeded, NotFound, PeerDied, SchemaError, ShmbufError, Timeout
from shmbuf.adapter import Deadline, format_bytes, real_number, whole_number
from shmbuf.integrations._common import check_specs, quoted, refuse_keywords
from shmbuf.integrations._ray_node import Node, NodeWarning
from shmbuf.integrations._ray_pool import Pool, Shard
from shmbuf.integrations._ray_shard import Reply, arena_name

__all__ = ["NodeWarning", "Pool", "Shard", "allocate", "attach"]


def allocate(
    name: str,
    specs: Mapping[str, Any],
    *,
    nodes: Iterable[str] | None = None,
    patience: float = 10,
    seed: int | None = None,
    timeout: float | None = 300,
    **options: Any,
) -> Pool:
    """Allocates ``specs`` on each node, within that node's own limits, or else on none.

    ``nodes`` are Ray's node ids, by default those of all live nodes that have CPUs. Each node's
    whole object store is added to ``reserve``. A node that does not answer a call in ``patience``
    seconds is left out until it does. The other options are those of `shmbuf.allocate`.
    """
    own = ("nodes", "patience", "seed", "timeout")
    refuse_keywords("allocate", options, [*own, *inspect.signature(shmbuf.allocate).parameters])
    check_specs(specs)
    specs, deadline = dict(specs), Deadline(timeout)
    seed = None if seed is None else whole_number("seed", seed, 0, 2**128 - 1)
    patience = real_number("patience", patience, above=True)
    if not isinstance(name, str):
        raise SchemaError(f"a pool needs a name, by which its actors attach; got {name!r:.200}")
    chosen = _chosen_nodes(nodes)
    members = [Node(info["NodeID"], info["NodeManagerHostname"]) for info in chosen]
    random = np.random.default_rng(seed)
    pool = Pool(specs, members, patience, random)
    try:
        openings = []
        for node, info in zip(members, chosen, strict=True):
            store_bytes = int(info["Resources"].get("object_store_memory", 0))
            own_seed = None if seed is None else int(random.integers(1 << 62))
            arguments = arena_name(name, node.node_id), specs, store_bytes, own_seed, options
            openings.append((node, store_bytes, node.call("open", *arguments)))
        # All of them, so that none is still allocating when a refusal closes the pool.
        concurrent.futures.wait([call for *_, call in openings], _seconds(deadline))
        for node, store_bytes, call in openings:
            _check_opened(node, store_bytes, call, deadline)
    except BaseException:
        pool.close()
        raise
    return pool


def _seconds(deadline: Deadline) -> float:
    return min(deadline.left, threading.TIMEOUT_MAX)


def _check_opened(node: Node, store_bytes: int, call: Future[Reply], deadline: Deadline) -> None:
    if not call.done():
        raise Timeout(f"waited {deadline.timeout:g} s for {node} to allocate; raise timeout")
    try:
        reply = node.answer(call)
    except BudgetExceeded as error:
        raise BudgetExceeded(
            f"{node} has no room for the arena beside Ray's object store of "
            f"{format_bytes(store_bytes)}, which counts as reserve. Follow a remedy below, or "
            f"start the node with a smaller --object-store-memory.\n\n{error}",
            error.plan,
        ) from None
    if reply is None:
        raise PeerDied(f"{node} was lost while it allocated: {node.problem}")


def _require_ray() -> None:
    if not ray.is_initialized():
        raise ShmbufError("this process is not connected to Ray; call ray.init() first")


def _chosen_nodes(node_ids: Iterable[str] | None) -> list[dict[str, Any]]:
    _require_ray()
    live = {info["NodeID"]: info for info in ray.nodes() if info["Alive"]}  # type: ignore[no-untyped-call]
    if node_ids is None:
        node_ids = [node_id for node_id, info in live.items() if info["Resources"].get("CPU")]
    wanted = list(dict.fromkeys([node_ids] if isinstance(node_ids, str) else node_ids))
    if not wanted or any(node_id not in live for node_id in wanted):
        raise SchemaError(
            f"nodes must be one or more ids of live nodes, which are {quoted(live)}; "
            f"got {quoted(wanted)}"
        )
    return [live[node_id] for node_id in wanted]


def attach(
    name: str, *, timeout: float | None = 0, directory: str | os.PathLike[str] | None = None
) -> Arena:
    """Joins the pool's arena on the node where this Ray actor, task or driver runs."""
    _require_ray()
    node_id = ray.get_runtime_context().get_node_id()
    try:
        return shmbuf.attach(arena_name(name, node_id), timeout=timeout, directory=directory)
    except NotFound as error:
        raise NotFound(
            f"node {node_id[:8]} has no arena of the pool {name!r}; start this actor with the "
            f"scheduling_strategy of one of the pool's shards ({error})"
        ) from None
