"""The learner's connection to one node, and what it knows of that node's state."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any, Literal

import ray
from ray.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmbuf import BudgetWarning
from shmbuf.integrations._common import warn_caller
from shmbuf.integrations._ray_shard import Reply, ShardServer

State = Literal["up", "silent", "lost"]
# Ray never restarts a shard. Calls to one that its memory monitor killed give OutOfMemoryError.
_DEATHS = (ActorDiedError, OutOfMemoryError, ActorUnschedulableError)


class NodeWarning(UserWarning):
    """A node was lost, has fallen silent or has come back, or something is wrong with its rows."""


def pinned_to(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


class Node:
    """Calls one node's `ShardServer`, and follows whether the node is up, silent or lost.

    A node that is silent or lost counts as having no rows. A silent node always has one small call
    outstanding, the probe, whose answer shows that it is back.
    """

    def __init__(self, node_id: str, host: str) -> None:
        self.node_id, self.host = node_id, host
        self.state: State = "up"
        self.problem = ""
        self.rows: dict[str, int] = {}
        self.writer_deaths: dict[str, int] = {}  # as in `Reply`
        self.owed_weights: dict[str, Any] = {}
        self.probe: Future[Reply] | None = None
        remote: Any = ray.remote(ShardServer)
        self.server = remote.options(num_cpus=0, scheduling_strategy=pinned_to(node_id)).remote()

    def __str__(self) -> str:
        return f"node {self.node_id[:8]} ({self.host})"

    def call(self, method: str, *arguments: Any) -> Future[Reply]:
        """Starts a call. It returns a future, so that Ray fetches the answer once it exists."""
        future: Future[Reply] = getattr(self.server, method).remote(*arguments).future()
        return future

    def send_probe(self) -> None:
        if self.probe is None and self.state != "lost":
            self.probe = self.call("count")

    def read_probe(self) -> None:
        if (probe := self.probe) is None or not probe.done():
            return
        self.probe = None
        if (reply := self.answer(probe, is_probe=True)) and self.state == "silent":
            self.state, self.problem, self.rows = "up", "", reply.rows
            self._warn("answers again, and is back in the pool")

    def answer(self, future: Future[Reply], *, is_probe: bool = False) -> Reply | None:
        """Reads a finished call's reply, and updates what is known of the node.

        An error in the shard's own code is raised. If the node is lost or cannot be reached, this
        warns and returns None.
        """
        try:
            reply = future.result()
        except RayTaskError as error:
            cause: BaseException = error.cause
            cause.add_note(f"This happened on {self}.")
            raise cause from None
        except RayError as error:
            # A probe's answer is too small to be lost in the object store. If it fails, and Ray
            # does not call the actor unavailable, no later one will succeed.
            if isinstance(error, _DEATHS) or (is_probe and not isinstance(error, RayActorError)):
                self._lose(error)
            else:
                self._leave_out(type(error).__name__, f"cannot be reached ({type(error).__name__})")
            return None
        known, self.writer_deaths = self.writer_deaths, reply.writer_deaths
        for key, _ in reply.writer_deaths.items() - known.items():
            self._warn(f"its last writer of {key!r} died before the buffer had min_size rows")
        if self.state == "up":
            self.rows, self.problem = reply.rows, reply.obstacle or self._standing_problem(reply)
        for news in reply.news:
            self._warn(str(news), type(news) if isinstance(news, BudgetWarning) else NodeWarning)
        return reply

    def _standing_problem(self, reply: Reply) -> str:
        return "" if reply.batch is not None else self.problem

    def set_aside(self, waited: float) -> None:
        self._leave_out(f"no answer in {waited:g} s", f"gave no answer in {waited:g} s")

    def _leave_out(self, problem: str, event: str) -> None:
        """Marks the node as silent, and sends a probe to learn whether it comes back or is gone."""
        if self.state == "up":
            self.state, self.rows, self.problem = "silent", {}, problem
            self.send_probe()
            self._warn(f"{event}, and is left out until it answers")

    def _lose(self, error: RayError) -> None:
        if self.state != "lost":
            held, self.rows = sum(self.rows.values()), {}
            self.state, self.probe, self.problem = "lost", None, " ".join(str(error).split())
            self.owed_weights.clear()
            self._warn(f"is lost, and the pool goes on without its {held:,} rows: {self.problem}")

    def _warn(self, text: str, category: type[Warning] = NodeWarning) -> None:
        warn_caller(f"{self}: {text}", category)
