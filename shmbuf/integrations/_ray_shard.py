"""The Ray actor that owns one node's arena. None of its calls waits for rows."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import ray

from shmbuf import (
    BadValue,
    Batch,
    BudgetExceeded,
    Closed,
    NotFound,
    PeerDied,
    Replay,
    ReplaySpec,
    SchemaError,
    Timeout,
    allocate,
    attach,
    plan,
)
from shmbuf.adapter import format_bytes, parse_size
from shmbuf.integrations._internals import finish_draw, store_of
from shmbuf.integrations._ray_stores import Found, find_stores, remove_empty_stores
from shmbuf.integrations._sampling import Sampling
from shmbuf.integrations._store_internals import check_resume, keep_checkpoint, next_checkpoint


class Reply(NamedTuple):
    rows: dict[str, int]  # by replay buffer: how many can be sampled from now
    # The buffers that are short of min_size since their last writer died. A new death has a new
    # number.
    writer_deaths: dict[str, int]
    batch: Batch | None = None
    obstacle: str = ""  # why there is no batch
    news: tuple[Warning | str, ...] = ()  # for the learner to be warned of
    late: int = 0  # the rows that an update came too late for
    checkpoint: int = 0  # the number that was made, or that comes next
    stores: Mapping[str, Found] | None = None


def arena_name(name: str, node_id: str) -> str:
    """Adds the node's id to the pool's name, since nodes on one host share a /dev/shm."""
    return f"{name}-{node_id[:8]}"


class ShardServer:
    def __init__(self) -> None:
        self._replays: dict[str, Replay] = {}
        self._all_bad: set[str] = set()
        self._deaths: dict[str, tuple[int, int]] = {}  # the last one's number, and the rows by then
        self._death_numbers = itertools.count(1)

    def find_stores(self, name: str, options: dict[str, Any]) -> Reply:
        kept = None
        if options.get("if_exists") == "adopt":
            directory = options.get("directory")
            with contextlib.suppress(NotFound), attach(name, directory=directory) as arena:
                kept = store_of(arena)
        return Reply({}, {}, stores=find_stores(options["store"], kept))

    def remove_empty_stores(self, root: str, names: Sequence[str]) -> Reply:
        remove_empty_stores(root, names)
        return Reply({}, {})

    def open(
        self,
        name: str,
        specs: Mapping[str, Any],
        object_store_bytes: int,
        seed: int | None,
        options: dict[str, Any],
        only_checks: bool = False,
    ) -> Reply:
        reserve = parse_size(options.get("reserve") or 0, "reserve") + object_store_bytes
        options = {**options, "reserve": reserve}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # A kept arena that is about to be adopted has its room already.
            if options.get("if_exists") != "adopt" or not _exists(name, options):
                options |= _backing_beside_object_store(specs, object_store_bytes, options)
            if only_checks:
                check_resume(name, specs, cast(Any, options))
                return Reply({}, {})
            self._arena = allocate(name, specs, **options)
        for key, spec in specs.items():
            if isinstance(spec, ReplaySpec):
                self._replays[key] = self._arena.replay(key, seed=seed)
        return self.count()._replace(news=tuple(warning.message for warning in caught))

    def count(self) -> Reply:
        rows, deaths = {}, {}
        for key, replay in self._replays.items():
            rows[key] = len(replay)
            if rows[key] < replay.spec.min_size:
                rows[key] = 0
                if death := self._writer_death(key, replay):
                    deaths[key] = death
        return Reply(rows, deaths)

    def _writer_death(self, key: str, replay: Replay) -> int:
        """Returns a number for the death of the buffer's last writer, or 0 if there was none.

        The learner does not sample a buffer below ``min_size``, so no sample would tell it of that.
        """
        try:
            with contextlib.suppress(Timeout, Closed, BadValue, SchemaError):
                replay.sample(1, uniform=True, timeout=0)
        except PeerDied:
            self._deaths[key] = next(self._death_numbers), replay.added
        number, added = self._deaths.get(key, (0, 0))
        return number if added == replay.added else 0

    def sample(self, key: str, count: int, sampling: Sampling) -> Reply:
        replay = self._replays[key]
        news: tuple[str, ...] = ()
        try:
            batch = finish_draw(lambda wait: sampling.draw(replay, count, timeout=wait))
        except PeerDied as error:
            obstacle, news = str(error), (f"its last writer of {key!r} died; the rows stay",)
        except BadValue as error:
            if self._arena.stats().guard.halted:
                raise
            obstacle, news = str(error), () if key in self._all_bad else (str(error),)
            self._all_bad.add(key)
        except (Timeout, Closed) as error:
            obstacle = str(error)
        else:
            self._all_bad.discard(key)
            return self.count()._replace(batch=batch)
        counted = self.count()
        return counted._replace(rows={**counted.rows, key: 0}, obstacle=obstacle, news=news)

    def publish(self, key: str, arrays: Mapping[str, Any], timeout: float) -> Reply:
        self._arena.weights(key).publish(arrays, timeout=timeout)
        return self.count()

    def update_priorities(self, key: str, ids: Any, priorities: Any) -> None:
        self._replays[key].update_priorities(ids, priorities)

    def update(self, key: str, ids: Any, values: Mapping[str, Any]) -> Reply:
        late = self._replays[key].update(ids, values)
        return self.count()._replace(late=late)

    def keep_checkpoint(self, number: int | None) -> Reply:
        """Keeps the last checkpoint that all nodes made, and returns the next number."""
        keep_checkpoint(self._arena, number)
        return self.count()._replace(checkpoint=next_checkpoint(self._arena))

    def checkpoint(self, number: int, timeout: float | None) -> Reply:
        next_checkpoint(self._arena, number)
        made = self._arena.checkpoint(timeout)
        return self.count()._replace(checkpoint=made)

    def close(self) -> None:
        if hasattr(self, "_arena"):
            self._arena.close()


def _exists(name: str, options: dict[str, Any]) -> bool:
    try:
        attach(name, directory=options.get("directory")).close()
    except NotFound:
        return False
    return True


def _backing_beside_object_store(
    specs: Mapping[str, Any], object_store_bytes: int, options: dict[str, Any]
) -> dict[str, str]:
    """Returns the ``backing`` option, if the arena must leave the mount to Ray's object store.

    Ray reserves no pages, so its workers would get SIGBUS on a mount that the arena filled.
    """
    names = ("processes", "reserve", "guard", "directory", "memory_limit", "backing")
    plan_options = {
        name: options[name] for name in (*names, "store", "max_disk") if name in options
    }
    alone = plan(specs, **plan_options)
    directory = alone.to_dict()["directory"]
    shared = os.path.isdir(directory) and os.stat(directory).st_dev == _object_store_device()
    if not shared or alone.to_dict()["backing"] == "anonymous":
        return {}
    mount = next(limit for limit in alone.limits if limit.name == "mount")
    if mount.headroom_bytes is None:
        return {}
    room = mount.headroom_bytes - object_store_bytes
    beside = plan(specs, shm_size=max(1, room), **plan_options)
    if beside.to_dict()["backing"] == "anonymous":
        return {"backing": "anonymous"}
    if alone.segment_bytes > room:
        raise BudgetExceeded(
            f"The object store will take {format_bytes(object_store_bytes)} of the same mount, "
            f"which leaves the declared mount below.\n\n{beside}",
            beside,
        )
    return {}


def _object_store_device() -> int:
    """Finds the device of the object store, from the file that a worker maps to use it."""
    ray.put(b"")
    with open("/proc/self/maps", errors="replace") as maps:
        found = re.search(r" ([0-9a-f]+):([0-9a-f]+) \d+ +/.*plasma\w+ \(deleted\)", maps.read())
    if found is None:
        return os.stat("/dev/shm").st_dev
    return os.makedev(int(found[1], 16), int(found[2], 16))
