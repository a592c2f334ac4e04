"""Sampling a pool: asking each node for its share of a batch, and merging the parts."""

from __future__ import annotations

import concurrent.futures
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shmbuf import Batch, PeerDied, Timeout
from shmbuf.adapter import Deadline, leaves, nest
from shmbuf.integrations._ray_node import Node
from shmbuf.integrations._ray_shard import Reply
from shmbuf.integrations._sampling import Sampling

_EMPTY_POLL_SECONDS = 0.02


class _Call(NamedTuple):
    node: int
    rows: int
    future: Future[Reply]
    patience: Deadline


@dataclass
class _Draw:
    """One batch on its way: rows not yet asked for, calls in flight, and parts that have come."""

    unasked: int
    calls: list[_Call] = field(default_factory=list)
    parts: list[tuple[int, Batch]] = field(default_factory=list)


class PoolSampler:
    """Draws batches from the nodes, in proportion to the rows that each holds.

    A row's id in the pool is ``id on its node * number of nodes + its node's number``. The highest
    that has been given out for each buffer is noted in ``highest_ids``.
    """

    def __init__(
        self,
        nodes: list[Node],
        patience: float,
        random: np.random.Generator,
        highest_ids: dict[str, int],
    ) -> None:
        self._nodes, self._patience, self._random = nodes, patience, random
        self._highest_ids = highest_ids
        self._reported_deaths: dict[str, list[int | None]] = {}

    def batches(
        self,
        key: str,
        sampling: Sampling,
        prefetch: int,
        timeout: float | None,
        upkeep: Callable[[], None],
    ) -> Iterator[Batch]:
        """Samples without end. ``upkeep`` updates the nodes' states, and raises to end a wait."""
        batch_size = sampling.options.batch_size
        draws: deque[_Draw] = deque()

        def next_batch() -> Batch:
            draws.extend(_Draw(batch_size) for _ in range(prefetch + 1 - len(draws)))
            self._complete(draws, key, sampling, Deadline(timeout), upkeep)
            return self._merged(draws.popleft().parts, key)

        # Not a generator, which its first exception would end.
        return map(lambda _: next_batch(), itertools.count())  # noqa: C417

    def _complete(
        self,
        draws: deque[_Draw],
        key: str,
        sampling: Sampling,
        deadline: Deadline,
        upkeep: Callable[[], None],
    ) -> None:
        first = draws[0]
        while True:
            upkeep()
            for draw in draws:
                self._ask(draw, key, sampling)
            if first.calls:
                seconds = min(deadline.left, *(call.patience.left for call in first.calls))
                futures = [call.future for call in first.calls]
                concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_COMPLETED)
                self._gather(first)
            elif first.unasked:
                self._check_writers(key)
                time.sleep(min(_EMPTY_POLL_SECONDS, deadline.left))
            if not first.calls and not first.unasked:
                return
            if deadline.expired:
                raise Timeout(f"waited {deadline.timeout:g} s on {key!r}: {self._states(key)}")

    def _check_writers(self, key: str) -> None:
        """Raises, once for the same deaths, if no node has rows and none has a writer left."""
        nodes = [node for node in self._nodes if node.state != "lost"]
        deaths = [node.writer_deaths.get(key) for node in nodes]
        if all(deaths) and deaths != self._reported_deaths.get(key):
            self._reported_deaths[key] = deaths
            raise PeerDied(
                f"on every node, the last writer of {key!r} died before the buffer had min_size "
                "rows; start others and call again"
            )

    def _ask(self, draw: _Draw, key: str, sampling: Sampling) -> None:
        if not draw.unasked:
            return
        shares = sizes = np.array([node.rows.get(key, 0) for node in self._nodes])
        if sizes.any():
            shares = self._random.multinomial(draw.unasked, sizes / sizes.sum())
        for number, (node, rows) in enumerate(zip(self._nodes, shares.tolist(), strict=True)):
            if rows:
                future = node.call("sample", key, rows, sampling)
                draw.calls.append(_Call(number, rows, future, Deadline(self._patience)))
                draw.unasked -= rows
            else:
                node.send_probe()  # a node that is asked for nothing would never report new rows

    def _gather(self, draw: _Draw) -> None:
        """Collects the nodes' rows. Those that a node fails to send are asked of the others."""
        for call in list(draw.calls):
            node, done = self._nodes[call.node], call.future.done()
            if not done and node.state == "up" and not call.patience.expired:
                continue
            draw.calls.remove(call)
            draw.unasked += call.rows
            if not done:
                node.set_aside(self._patience)
            elif (reply := node.answer(call.future)) and reply.batch is not None:
                draw.parts.append((call.node, reply.batch))
                draw.unasked -= call.rows

    def _merged(self, parts: list[tuple[int, Batch]], key: str) -> Batch:
        """Joins the parts in random order, so that any slice is a fair sample of the pool."""
        counts = [len(part.ids) for _, part in parts]
        places = np.split(self._random.permutation(sum(counts)), np.cumsum(counts)[:-1])

        def merge(pieces: list[Any]) -> Any:
            if pieces[0] is None:
                return None
            whole = np.empty((sum(counts), *pieces[0].shape[1:]), pieces[0].dtype)
            for where, piece in zip(places, pieces, strict=True):
                whole[where] = piece
            return whole

        def pool_ids(ids: Any, node: int) -> Any:
            if ids is None:
                return None
            ids = np.where(ids < 0, ids, ids * len(self._nodes) + node)
            self._highest_ids[key] = max(self._highest_ids.get(key, 0), int(ids.max()))
            return ids

        columns = [dict(leaves(part)) for _, part in parts]
        extras = ("weights", "discounts", "mask")
        weights, discounts, mask = (merge([getattr(p, name) for _, p in parts]) for name in extras)
        return Batch(
            nest((path, merge([part[path] for part in columns])) for path in columns[0]),
            merge([pool_ids(part.ids, number) for number, part in parts]),
            weights,
            discounts,
            mask,
            merge([pool_ids(part.step_ids, number) for number, part in parts]),
        )

    def _states(self, key: str) -> str:
        def state(node: Node) -> str:
            if node.problem:
                return f"is {node.state}: {node.problem}"
            return "has yet to answer" if node.rows.get(key) else "holds fewer rows than min_size"

        return "; ".join(f"{node} {state(node)}" for node in self._nodes)
