"""The small runs whose snapshots and kept arenas are golden files, and what each must give back.

Every release runs this module, so it uses only the public interface.
"""

import contextlib
import math
import multiprocessing
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec

ENVS = 3
FLAG = Field(dtype="bool")
PRIORITY = {"alpha": 1, "beta": 1, "epsilon": 0}


class Run(NamedTuple):
    specs: Callable[[], dict]
    since: int = 1  # the first format that could store it
    options: tuple = ()  # for `allocate`
    until: float = math.inf  # the last format that it is written in


def _replay(*, episodes=None, camera=None, more=None, capacity=90, **options):
    obs = {"camera": Field((8, 12), "uint8", **camera or {}), "joints": Field(2, "float64")}
    fields = {"obs": obs, "next_obs": obs, "action": Field(2, "bfloat16"), "reward": Field()}
    fields |= {"terminated": FLAG, "truncated": FLAG, **(more or {})}
    episodes = None if episodes is None else Episodes(**episodes)
    spec = ReplaySpec(
        fields, capacity, writers=2, envs_per_writer=ENVS, episodes=episodes, **options
    )
    return {"replay": spec}


def _every_kind():
    return _replay() | {
        "batches": BatchSpec("replay", 4, 2),
        "ring": RingSpec({"x": Field((2, 3), "int16"), "y": {"z": Field(2)}}, 4, envs=2),
        "policy": WeightsSpec({"w": Field(3, "float64"), "b": Field(2, "bfloat16")}),
    }


def _paced():
    pacing = Pacing(samples_per_insert=2, tolerance=1e6)
    return _replay(
        episodes={"stack": {"obs/camera": 2}}, priority=Priority(**PRIORITY), pacing=pacing
    )


def _mutable(**options):
    more = {"latent": Field(2, mutable=True), "tag": Field(3, "uint8", mutable=True)}
    return _replay(episodes={}, more=more, priority=Priority(**PRIORITY, samplers=2), **options)


def _mixed():
    ring = RingSpec({"x": Field((2, 3), "int16"), "y": {"z": Field(2)}}, envs=2, on_bad="mask")
    mix = BatchSpec({"replay": 0.5, "demos": 0.5}, 4, fields=["obs"], threads=2)
    return _replay(pooled=True) | {"demos": _replay()["replay"], "batches": mix, "ring": ring}


def _chunks():
    episodes = {"last_step": ["done"], "check_continuity": False}
    return _replay(episodes=episodes, more={"done": FLAG}) | {
        "batches": BatchSpec("replay", 4, n_step=3, along=["action"]),
        "exchange": shmbuf.ExchangeSpec({"x": Field(3)}, {"y": Field()}, clients=2),
    }


_ONCE = {"store_once": True}
_STACKED = {"store_once": True, "stack": {"obs/camera": 3}, "pad": "zero"}
_LZ4 = {"compress": True}
# Names that no release up to 5ca3275 took for a next observation or an end flag.
_OTHER_NAMES = {"critic": Field(), "critic_next": Field(), "done": FLAG}
RUNS = {
    "fixed": Run(_every_kind),
    "paced": Run(_paced),
    "stored_once": Run(lambda: _replay(episodes=_STACKED)),
    "other_names": Run(lambda: _replay(episodes=_ONCE, more=_OTHER_NAMES), until=2),
    "killed": Run(lambda: _replay(episodes=_ONCE)),
    "guarded": Run(lambda: _replay(episodes={}), options=(("guard", True),)),
    "pooled": Run(lambda: _replay(pooled=True, episodes={}, priority=Priority(**PRIORITY)), 2),
    "pooled_stored_once": Run(
        lambda: _replay(pooled=True, episodes=_ONCE, priority=Priority(**PRIORITY)), 2
    ),
    "pooled_in_blocks": Run(lambda: _replay(pooled=True, episodes=_ONCE, capacity=2700), 2),
    "elastic": Run(lambda: _replay(min_capacity=30, priority=Priority(**PRIORITY)), 2),
    "elastic_stored_once": Run(lambda: _replay(max_bytes="8MiB", episodes=_STACKED), 2),
    "compressed": Run(lambda: _replay(camera=_LZ4, episodes={}), 2),
    "compressed_stored_once": Run(lambda: _replay(camera=_LZ4, episodes=_STACKED), 2),
    "mutable": Run(_mutable, 2),
    "mutable_pooled": Run(lambda: _mutable(pooled=True), 2),
    "mixed": Run(_mixed, 2),
    "anonymous": Run(_every_kind, 2, (("backing", "anonymous"),)),
    "private": Run(lambda: _replay(pooled=False, episodes=_STACKED), 3),
    "unsized": Run(lambda: _replay(capacity=None, max_bytes="8MiB", episodes=_ONCE), 3),
    "chunks": Run(_chunks, 3),
}


def steps(spec, lane, start, stop):
    """Some steps of a lane. Env 1's observations jump once, at step 20, with no end flag."""
    step, env = np.divmod(np.arange(start * ENVS, stop * ENVS), ENVS)
    terminated, truncated = (step + env) % 7 == 6, (step + lane) % 11 == 10

    def obs(time):
        camera = np.zeros((len(time), 8, 12), np.uint8)
        camera[:, 0], camera[:, 1, 0] = np.arange(12) + env[:, None], time % 251
        return {"camera": camera, "joints": np.stack([time, 10 * lane + env], axis=1) + 0.0}

    time = step + 100 * ((env == 1) & (step >= 20))
    rows = {"obs": obs(time), "next_obs": obs(time + 1 + 50 * (terminated | truncated))}
    rows |= {
        "action": np.stack([step % 8 + 0.5, -env], axis=1).astype(bfloat16),
        "reward": step / 4 + env,
    }
    rows |= {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    rows |= {"critic": step + 0.0, "critic_next": -step + 0.0}
    rows |= {"latent": np.zeros((len(step), 2)), "tag": np.zeros((len(step), 3), np.uint8)}
    options = {"valid": (step % 13 != 9) | (env != 2)}
    if spec.priority:
        options["priority"] = 1.0 + (step + env) % 3
    return {name: rows[name] for name in spec.fields}, options


def _write(name, key, run_name, lane, start, stop):
    with shmbuf.attach(name) as arena:
        replay = arena.replay(key, lane=lane)
        for first, last in (start, stop - 3), (stop - 3, stop):
            rows, options = steps(replay.spec, lane, first, last)
            if run_name == "guarded" and last == stop:
                rows["reward"][4] = np.nan
            replay.add(rows, **options)
            if lane == 1 and last < stop:
                replay.break_episodes()
        if run_name == "killed":
            os._exit(1)


def _capacity(spec):
    """A buffer with no capacity gets as many rows as the others."""
    return spec.capacity or 90


def _fill_replay(arena, key, run_name):
    """Returns a cursor from the middle of the run, if the release has cursors."""
    replay, cursor = arena.replay(key), None
    laps = max(1, _capacity(replay.spec) // 90)
    for lane, start, stop in (0, 0, 18 * laps), (1, 0, 8 * laps), (0, 18 * laps, 26 * laps):
        cursor = replay.cursor() if hasattr(replay, "cursor") else None
        arguments = arena.name, key, run_name, lane, start, stop
        writer = multiprocessing.get_context("fork").Process(target=_write, args=arguments)
        writer.start()
        writer.join()
    with shmbuf.attach(arena.name) as learner:
        replay = learner.replay(key)
        ids = np.concatenate([chunk.ids for chunk in replay.export()])
        if replay.spec.priority:
            replay.sample(5, timeout=60)
            replay.update_priorities(ids[::5], 4 + ids[::5] % 2)
        if "latent" in replay.spec.fields:
            replay.update(ids[::3], {"latent": np.stack([ids[::3], -ids[::3]], axis=1)})
            replay.update(ids[::4], {"tag": np.full((len(ids[::4]), 3), 7)})
    return cursor


def fill(arena, run_name):
    """Returns the cursors, by buffer."""
    cursors = {}
    for key, spec in arena.specs.items():
        if isinstance(spec, ReplaySpec):
            cursors[key] = _fill_replay(arena, key, run_name)
        for version in range(1, 7) if isinstance(spec, RingSpec) else ():
            with arena.ring(key).write(version=version) as slot:
                slot["x"], slot["y"] = np.full((2, 3), version), {"z": [version, 0.5]}
            if version < 4:
                with arena.ring(key).read():
                    pass
        for version in range(1, 4) if isinstance(spec, WeightsSpec) else ():
            halves = np.array([1.5, version], bfloat16)
            arena.weights(key).publish({"w": [version, 0.5, -1], "b": halves})
    return cursors


def flat(prefix, arrays):
    """Copies of nested arrays, by name, with bfloat16 as its bits."""
    if hasattr(arrays, "keys"):
        return {n: a for key in arrays for n, a in flat(f"{prefix}/{key}", arrays[key]).items()}
    array = np.asarray(arrays).copy()
    return {prefix: array.view(np.uint16) if array.dtype.name == "bfloat16" else array}


def rows_by_id(prefix, batches, extras=()):
    """Each row of those batches once, in the order of the ids."""
    parts = [flat(prefix, {**b, **{x: getattr(b, x) for x in ("ids", *extras)}}) for b in batches]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    _, first = np.unique(joined[f"{prefix}/ids"], return_index=True)
    return {name: array[first] for name, array in joined.items()}


def _replay_contents(arena, key):
    replay = arena.replay(key, seed=0)
    spec, stats = replay.spec, arena.stats()[key]
    values = flat(key, {"held": len(replay), "added": replay.added, "read": stats.read})
    values |= rows_by_id(f"{key}/rows", replay.export())
    draws = 60 * _capacity(spec)  # so that every row comes up
    with contextlib.suppress(shmbuf.PeerDied):  # the news of a killed writer, which comes once
        replay.sample(1, timeout=60)
    if spec.priority:
        drawn = rows_by_id(key, [replay.sample(draws, timeout=60)], ["weights"])
        values[f"{key}/priorities"] = np.round(1 / drawn[f"{key}/weights"], 2)
    if spec.episodes and _capacity(spec) < 100:
        sequences = replay.sample_sequences(draws, 3, burn_in=1, timeout=60)
        values |= rows_by_id(f"{key}/sequences", [sequences], ["mask"])
    if spec.episodes and "done" not in spec.fields:
        returns = replay.sample(draws, n_step=3, gamma=0.5, timeout=60)
        values |= rows_by_id(f"{key}/returns", [returns], ["discounts"])
    return values


def contents(arena):
    """All that a user can read from the arena, as arrays by name. It empties the rings."""
    values = {}
    for key, spec in arena.specs.items():
        if isinstance(spec, ReplaySpec):
            values |= _replay_contents(arena, key)
        for number in range(len(arena.ring(key))) if isinstance(spec, RingSpec) else ():
            with arena.ring(key).read(timeout=60) as slot:
                values |= flat(f"{key}/{number}", {**slot, "version": slot.version})
        if isinstance(spec, WeightsSpec):
            version, arrays = arena.weights(key).read(timeout=60)
            values |= flat(key, {**arrays, "version": version})
    return values


def rows_since(arena, cursors):
    """The ids that each cursor has yet to give."""
    return {
        f"{key}/since": np.sort(np.concatenate([c.ids for c in arena.replay(key).export(since=at)]))
        for key, at in cursors.items()
        if at is not None
    }
