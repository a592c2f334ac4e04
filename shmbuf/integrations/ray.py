"""One arena on each node of a Ray cluster, sampled by the learner as one pool."""

from __future__ import annotations

import concurrent.futures
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal

import numpy as np
import ray

import shmbuf
from shmbuf import Arena, BudgetExceeded, NotFound, PeerDied, SchemaError, ShmbufError, Timeout
from shmbuf.adapter import Deadline, format_bytes, real_number, whole_number
from shmbuf.integrations._common import check_specs, quoted, refuse_keywords, warn_caller
from shmbuf.integrations._ray_node import Node, NodeWarning
from shmbuf.integrations._ray_pool import Pool, Shard, seconds_left, stand_on
from shmbuf.integrations._ray_shard import Reply, arena_name
from shmbuf.integrations._ray_stores import Placement, has_data, new_stores, resumed_stores
from shmbuf.integrations._store_internals import checked_resume, is_refused_for_disk, store_path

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

    Args:
        name: The name by which actors `attach`.
        specs: The buffers that each node gets.
        nodes: Ray's node ids. The default is all live nodes that have CPUs.
        patience: A node that does not answer a call in so many seconds is left out until it does.
        seed: Makes the sampling repeatable.
        timeout: The most seconds to wait for the nodes to allocate.
        **options: Those of `shmbuf.allocate`. Each node's whole object store is added to
            ``reserve``. Each node has a store of its own inside the directory ``store``, and
            ``resume`` is ``"latest"`` or a number from `Pool.checkpoint`.

    Returns:
        The pool.

    Raises:
        BudgetExceeded: The arena or its store does not fit on some node.
        SchemaError: An argument is invalid, or the store was made by another number of nodes.
        NameTaken: As for `shmbuf.allocate`.
        NotFound: No node has one of the stores to resume, or one of them lacks the checkpoint.
        Timeout: A node took longer than ``timeout``.
        PeerDied: A node was lost meanwhile.
    """
    own = ("nodes", "patience", "seed", "timeout")
    refuse_keywords("allocate", options, [*own, *inspect.signature(shmbuf.allocate).parameters])
    check_specs(specs)
    specs, deadline = dict(specs), Deadline(timeout)
    seed = None if seed is None else whole_number("seed", seed, 0, 2**128 - 1)
    patience = real_number("patience", patience, above=True)
    if not isinstance(name, str):
        raise SchemaError(f"a pool needs a name, by which its actors attach; got {name!r:.200}")
    resume = checked_resume(options.get("resume"))
    if has_store := options.get("store") is not None:
        options["store"] = _root_of_stores(options["store"])
    chosen = _chosen_nodes(nodes)
    members = [Node(info["NodeID"], info["NodeManagerHostname"]) for info in chosen]
    object_store_bytes = {
        node: int(info["Resources"].get("object_store_memory", 0))
        for node, info in zip(members, chosen, strict=True)
    }
    random = np.random.default_rng(seed)
    pool = Pool(specs, members, patience, random, has_store)
    try:
        placements, last = _place_stores(name, members, options, resume, deadline)
        # A row's id has its node's place in the pool, which therefore goes with the store.
        members[:] = [members[each.node] for each in placements]
        openings = {}
        for node, placement in zip(members, placements, strict=True):
            own_seed = None if seed is None else int(random.integers(1 << 62))
            own_options = dict(options)
            if has_store:
                own_store = os.path.join(options["store"], placement.name)
                own_options.update(store=own_store, resume=placement.resume)
            arguments = specs, object_store_bytes[node], own_seed, own_options
            openings[node] = arena_name(name, node.node_id), *arguments
        # Going back forgets rows, so no node does that until all the others are known to fit.
        going_back = [
            x for x, each in zip(members, placements, strict=True) if isinstance(each.resume, int)
        ]
        calls = {node: node.call("open", *openings[node], node in going_back) for node in members}
        _answers(calls, deadline, object_store_bytes)
        calls = {node: node.call("open", *openings[node]) for node in going_back}
        _answers(calls, deadline, object_store_bytes)
        empty = [node for node, each in zip(members, placements, strict=True) if each.is_empty]
        for node in empty:
            warn_caller(f"{node}: its store has no data, so it starts empty", NodeWarning)
        if last:  # an empty store gets that checkpoint too, so that the pool can go back there
            _answers({node: node.call("checkpoint", last, None) for node in empty}, deadline)
            stand_on(pool, last)
    except BaseException:
        pool.close()
        raise
    return pool


def _root_of_stores(store: Any) -> str:
    """Makes the path absolute, since a worker may have another working directory.

    Symbolic links and ``~`` are left for each node to resolve.
    """
    store_path(store)
    path = os.fsdecode(store)
    return path if path.startswith("~") else os.path.abspath(path)


def _place_stores(
    name: str,
    nodes: Sequence[Node],
    options: dict[str, Any],
    resume: int | Literal["latest"] | None,
    deadline: Deadline,
) -> tuple[list[Placement], int | None]:
    """Returns what each node opens, and the last checkpoint. It changes no store that has data."""
    if (root := options.get("store")) is None:
        return [Placement(place, "") for place in range(len(nodes))], None
    calls = {x: x.call("find_stores", arena_name(name, x.node_id), options) for x in nodes}
    seen = [reply.stores or {} for reply in _answers(calls, deadline)]
    if has_data(seen):
        return resumed_stores(root, list(map(str, nodes)), seen, resume)
    placements = new_stores(root, len(nodes), resume)
    # Any stores that were found are empty ones of an earlier run, and are removed. Where several
    # nodes see the same store, only one of them removes it.
    removers = {store: node for node, found in zip(nodes, seen, strict=True) for store in found}
    for node in set(removers.values()):
        names = [store for store, remover in removers.items() if remover is node]
        _answers({node: node.call("remove_empty_stores", root, names)}, deadline)
    return placements, None


def _answers(
    calls: Mapping[Node, Future[Reply]],
    deadline: Deadline,
    object_store_bytes: Mapping[Node, int] | None = None,
) -> list[Reply]:
    # Wait for every node first, so that none is still allocating when an error closes the pool.
    concurrent.futures.wait(calls.values(), seconds_left(deadline))
    replies = []
    for node, call in calls.items():
        if not call.done():
            node.set_aside(deadline.timeout or 0)
            raise Timeout(f"waited {deadline.timeout:g} s for {node} to allocate; raise timeout")
        try:
            reply = node.answer(call)
        except BudgetExceeded as error:
            raise _refusal(node, error, (object_store_bytes or {}).get(node, 0)) from None
        if reply is None:
            raise PeerDied(f"{node} was lost while it allocated: {node.problem}")
        replies.append(reply)
    return replies


def _refusal(node: Node, error: BudgetExceeded, object_store_bytes: int) -> BudgetExceeded:
    if is_refused_for_disk(error):
        return BudgetExceeded(f"{node} has no room for its store.\n\n{error}", error.plan)
    return BudgetExceeded(
        f"{node} has no room for the arena beside Ray's object store of "
        f"{format_bytes(object_store_bytes)}, which counts as reserve. Follow a remedy below, or "
        f"start the node with a smaller --object-store-memory.\n\n{error}",
        error.plan,
    )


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
    """Joins the pool's arena on the node where this Ray actor, task or driver runs.

    Args:
        name: The name that `allocate` was given.
        timeout: The most seconds to wait for the arena to appear. None waits without limit.
        directory: The ``directory`` that `allocate` was given, if any.

    Returns:
        This node's arena, to be used like one from `shmbuf.attach`.

    Raises:
        NotFound: This node has no arena of that pool.
        ShmbufError: This process is not connected to Ray. Also any error of `shmbuf.attach`.
    """
    _require_ray()
    node_id = ray.get_runtime_context().get_node_id()
    try:
        return shmbuf.attach(arena_name(name, node_id), timeout=timeout, directory=directory)
    except NotFound as error:
        raise NotFound(
            f"node {node_id[:8]} has no arena of the pool {name!r}; start this actor with the "
            f"scheduling_strategy of one of the pool's shards ({error})"
        ) from None
