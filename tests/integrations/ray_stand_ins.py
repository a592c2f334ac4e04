"""Ray's calls, for a pool whose real shards run in this process."""

import os
import types
from concurrent.futures import Future

import ray
from ray import exceptions

import shmbuf
from shmbuf.integrations import _ray_shard


class Actor:
    """``errors`` has the exception that each method fails with, or under None, that all do."""

    def __init__(self, kind):
        self.server, self.errors = kind(), {}

    def __getattr__(self, method):
        def remote(*arguments):
            future = Future()
            if error := self.errors.get(method, self.errors.get(None)):
                future.set_exception(error)
            else:
                try:
                    future.set_result(getattr(self.server, method)(*arguments))
                except shmbuf.ShmbufError as error:
                    future.set_exception(exceptions.RayTaskError(method, "", error))
            return types.SimpleNamespace(future=lambda: future)

        return types.SimpleNamespace(remote=remote)


def stand_in_for_ray(monkeypatch, shm_dir, node_ids):
    """Returns the list that gets each actor. The cluster follows later changes to ``node_ids``."""
    made, holder = [], types.SimpleNamespace

    def start(kind):
        made.append(Actor(kind))
        return made[-1]

    resources = {"CPU": 1, "object_store_memory": 8 << 20}
    node = {"NodeManagerHostname": "here", "Alive": True, "Resources": resources}
    stand_ins = {
        "is_initialized": lambda: True,
        "put": lambda value: value,
        "kill": lambda actor: actor.server.close(),
        "nodes": lambda: [{"NodeID": node_id, **node} for node_id in node_ids],
        "remote": lambda kind: holder(options=lambda **_: holder(remote=lambda: start(kind))),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(ray, name, stand_in)
    monkeypatch.setattr(_ray_shard, "_object_store_device", lambda: os.stat(shm_dir).st_dev)
    return made
