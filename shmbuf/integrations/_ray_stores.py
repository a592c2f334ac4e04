"""A pool's stores: one directory for each node, and which node takes which after a restart.

A directory's name has the node's place in the pool and nothing of Ray's, since ids and addresses
change. A node finds its store by looking, so local disks and a shared file system work alike.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from shmbuf import NameTaken, NotFound, SchemaError
from shmbuf.integrations._store_internals import is_store, look_at_store, remove_store, store_path

_NAME = re.compile(r"node-(\d+)-of-(\d+)\.([0-9a-f]{8})")  # the place, the count, the run
_ENDING_SECONDS = 2  # for Ray to end the actors of a learner that has just died


class Found(NamedTuple):
    """A store's directory, as one node sees it."""

    has_data: bool = False
    checkpoints: Sequence[int] = ()
    progress: tuple[int, int] = (0, 0)
    is_kept: bool = False  # by the arena that this node is to adopt


class Placement(NamedTuple):
    """What one node opens."""

    node: int
    name: str
    resume: int | Literal["latest"] | None = None
    is_empty: bool = False  # though the pool resumes


def find_stores(root: str, kept: str | None) -> dict[str, Found]:
    """Lists the stores that this node sees. ``kept`` is the store of the arena that it has."""
    if is_store(root := store_path(root)):
        raise NameTaken(f"{root} is a single arena's store. Give the pool another store=")
    found = {}
    for name in filter(_NAME.fullmatch, os.listdir(root) if os.path.isdir(root) else ()):
        found[name], path = Found(), store_path(os.path.join(root, name))
        if state := look_at_store(path, _ENDING_SECONDS):
            if state.in_use:
                raise NameTaken(
                    f"the store {root} is in use. Stop that run, or give this one another store="
                )
            found[name] = Found(state.has_data, state.checkpoints, state.progress, path == kept)
    return found


def remove_empty_stores(root: str, names: Sequence[str]) -> None:
    for path in (store_path(os.path.join(root, name)) for name in names):
        remove_store(path, only_if_empty=True)
        with contextlib.suppress(OSError):
            os.rmdir(path)


def has_data(seen: Sequence[Mapping[str, Found]]) -> bool:
    return any(each.has_data or each.is_kept for found in seen for each in found.values())


def new_stores(root: str, count: int, resume: int | Literal["latest"] | None) -> list[Placement]:
    if isinstance(resume, int):
        raise NotFound(
            f"there is no checkpoint {resume} at {root}, which has no data on any of these nodes. "
            "Check the path, and that these nodes have the disks that the run had, or pass "
            'resume="latest" to start empty'
        )
    return [Placement(place, name) for place, name in enumerate(_names(count, os.urandom(4).hex()))]


def _names(count: int, run: str) -> list[str]:
    return [f"node-{place}-of-{count}.{run}" for place in range(count)]


def resumed_stores(
    root: str,
    nodes: Sequence[str],
    seen: Sequence[Mapping[str, Found]],
    resume: int | Literal["latest"] | None,
) -> tuple[list[Placement], int | None]:
    """Gives each store to a node that sees it.

    Args:
        root: The pool's ``store``.
        nodes: How to name each node.
        seen: What `find_stores` gave on each. Some of it has data.
        resume: As given.

    Returns:
        The placements in the pool's order, and the checkpoint that later ones must not displace.
    """
    used = {name for found in seen for name, x in found.items() if x.has_data or x.is_kept}
    runs = {match.group(2, 3) for match in map(_NAME.fullmatch, used) if match}
    sights = "; ".join(
        f"{node} sees {', '.join(sorted(found)) or 'none'}"
        for node, found in zip(nodes, seen, strict=True)
    )
    if resume is None:
        raise NameTaken(
            f'the store {root} already has data. Pass resume="latest" to go on from all of it, or '
            "a number from pool.checkpoint(). To start over, choose another store=, or delete that "
            "directory on every node"
        )
    if len(runs) > 1:
        raise NameTaken(
            f"{root} has the stores of several runs, whose names end differently: {sights}. Move "
            "away those that you do not want to resume"
        )
    ((count, run),) = runs
    names = _names(int(count), run)
    if len(names) != len(nodes):
        raise SchemaError(
            f"the store {root} was made by {count} nodes, and this pool has {len(nodes)}: "
            f"{sights}. Resume with nodes= naming {count} nodes, or start over with another store="
        )
    takers = _matched([_choices(name, seen) for name in names])
    if lacking := [name for place, name in enumerate(names) if place not in takers]:
        raise NotFound(
            f"no node is left that sees the store {os.path.join(root, lacking[0])}: {sights}. Use "
            "the node that has it, or copy it to one that has none. To go on without its rows, "
            "make an empty directory of that name on such a node"
        )
    stores = [seen[takers[place]][name] for place, name in enumerate(names)]
    lists = [set(store.checkpoints) for store in stores if store.has_data]
    common = sorted(set.intersection(*lists)) if lists else []
    if isinstance(resume, int) and resume not in common:
        raise NotFound(
            f"the store {root} has no checkpoint {resume} on all of its nodes. Pass "
            + "".join(f"resume={number} or " for number in common)
            + 'resume="latest"'
        )
    placements = [
        Placement(takers[place], name, resume if store.has_data else "latest", name not in used)
        for place, (name, store) in enumerate(zip(names, stores, strict=True))
    ]
    return placements, resume if isinstance(resume, int) else max(common, default=None)


def _choices(name: str, seen: Sequence[Mapping[str, Found]]) -> list[int]:
    """Returns the nodes that see the newest copy of a store, or the one whose arena has it."""
    ranks = {
        node: (found[name].progress, found[name].has_data, found[name].is_kept)
        for node, found in enumerate(seen)
        if name in found
    }
    best = max(ranks.values(), default=None)
    return [node for node, rank in ranks.items() if rank == best]


def _matched(choices: Sequence[Sequence[int]]) -> dict[int, int]:
    """Returns a node of its own for as many places as can have one: a bipartite matching."""
    places: dict[int, int] = {}  # by node

    def take(place: int, tried: set[int]) -> bool:
        for node in sorted(choices[place], key=places.__contains__):
            if node not in tried:
                tried.add(node)
                if node not in places or take(places[node], tried):
                    places[node] = place
                    return True
        return False

    for place in range(len(choices)):
        take(place, set())
    return {place: node for node, place in places.items()}
