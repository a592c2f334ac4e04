"""One of every object that users pickle."""

import pickle

import numpy as np
from ml_dtypes import bfloat16
from plain_values import plain

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.compat.green import GreenMetrics
from shmbuf.compat.unilab import NanGuardCfg
from shmbuf.testing import pretend_limits

_OBS = {"camera": Field((2, 2), "uint8"), "joints": Field(2, bound=100.0)}
_FIELDS = {"obs": _OBS, "next_obs": _OBS, "gain": Field(), "done": Field(dtype="bool")}
_EPISODES = {"reward": "gain", "terminated": "done", "truncated": None}
_ERRORS = (
    *("ShmbufError", "SchemaError", "NameTaken", "NotFound", "Timeout", "PeerDied", "Closed"),
    *("BadValue", "CorruptSegment", "NoFreeLane", "BudgetWarning"),
)


def specs():
    episodes = Episodes(
        **_EPISODES, next_of={"next_obs": "obs"}, stack={"obs/camera": 2}, pad="zero", mean_length=9
    )
    return {
        "replay": ReplaySpec(
            _FIELDS,
            64,
            writers=2,
            envs_per_writer=2,
            min_size=3,
            episodes=episodes,
            priority=Priority(alpha=0.5, beta=0.7, epsilon=1e-3),
            pacing=Pacing(samples_per_insert=2, tolerance=1e4),
        ),
        "batches": BatchSpec("replay", 3, 2, n_step=2, gamma=0.5, beta=0.1),
        "ring": RingSpec({"x": Field((2, 3))}, 4, envs=2, steps=3, when_full="drop_oldest"),
        "policy": WeightsSpec({"w": Field(3, "float64")}),
    }


def settings():
    """What users build themselves, so that each must equal one built anew."""
    return {
        **{f"spec of {key}": spec for key, spec in specs().items()},
        "field": Field(),
        "field with options": Field((2, 3), "bfloat16", bound=4, check=False),
        "episodes": Episodes(),
        "stored once": ReplaySpec(_FIELDS, 10, episodes=Episodes(**_EPISODES, store_once=True)),
        "priority": Priority(),
        "pacing": Pacing(samples_per_insert=1, tolerance=5),
        "plain replay": ReplaySpec({"x": Field()}, 10),
        "sequences": BatchSpec("replay", 4, length=5, burn_in=2),
        "plain ring": RingSpec({"x": Field()}),
        "offpolicy": shmbuf.offpolicy(4, 8, 3, 2, 1, 4, 2, n_step=3, priority=Priority()),
        "appo": shmbuf.appo(4, 8, 3, 2, 0),
        "fields": shmbuf.fields_like({"a": {"b": 1.0}, "c": np.zeros(2, np.int8)}),
        "guard": shmbuf.Guard(),
        "guard with options": shmbuf.Guard(
            mode="halt", dump_dir="/dumps", history=7, max_envs_to_dump=2, model_file="/model.xml"
        ),
        "UniLab's settings": NanGuardCfg(enabled=True, buffer_size=5),
        "Green Agent's metrics": GreenMetrics(total_steps=3),
    }


def rows(steps, bad_row=None):
    count = np.arange(2 * steps)
    obs = {"camera": np.ones((2 * steps, 2, 2), np.uint8), "joints": np.stack([count, count], 1)}
    gain = np.where(count == bad_row, np.nan, count)
    return {"obs": obs, "next_obs": obs, "gain": gain, "done": count % 7 == 6}


def _refusal():
    try:
        with pretend_limits(memory_limit="1MiB"):
            shmbuf.allocate(None, specs())
    except shmbuf.BudgetExceeded as error:
        return error
    raise AssertionError("the arena was not refused")


def results(arena):
    """What shmbuf returns."""
    replay, tracker = arena.replay(lane=0, seed=0), shmbuf.StepTracker()
    replay.add(rows(8, bad_row=5))
    arena.weights().publish({"w": [1, 2, 3]})
    tracker.step()
    with pretend_limits(memory_limit="64GiB", memory_used="1GiB", shm_size="8GiB"):
        plan = shmbuf.plan(specs(), processes=3, reserve="1GiB", guard=True)
    return {
        "batch": replay.sample(200, n_step=2),
        "batch of sequences": replay.sample_sequences(2, 3),
        "minibatches": next(arena.batches(copy=True)),
        "plan": plan,
        "plan for elsewhere": shmbuf.plan(specs(), memory_limit="4MiB", elsewhere=True),
        "limit": plan.limits[0],
        "stats": arena.stats(),
        "peer": arena.peers()[0],
        "step stats": tracker.stats(),
        "event": arena.guard_events()[0],
        "the arena's specs": arena.specs,
        "BudgetExceeded": _refusal(),
        **{name: getattr(shmbuf, name)("what went wrong") for name in _ERRORS},
    }


def _of_format_2(arena):
    """What came after the first release."""
    fields = {"obs": Field(64, compress=True), "z": Field(mutable=True)}
    mix = BatchSpec(
        {"a": 0.25, "b": 0.75}, 4, length=2, stride=2, full=True, fields=["x"], threads=2
    )
    return {
        "pool": ReplaySpec({"x": Field()}, 10, writers=2, pooled=True),
        "elastic": ReplaySpec(fields, 10**6, min_capacity=10, priority=Priority(samplers=2)),
        "bounded": ReplaySpec({"x": Field()}, 10**6, max_bytes="16MiB"),
        "mix": mix,
        "masking ring": RingSpec({"x": Field(2)}, envs=2, on_bad="mask"),
        "chunk": next(arena.replay().export()),
        "cursor": arena.replay().cursor(),
    }


def _of_format_3(arena):
    episodes = Episodes(**_EPISODES, last_step=["done"], check_continuity=False)
    exchange = shmbuf.ExchangeSpec({"x": Field(3)}, {"y": Field()}, clients=2, envs_per_client=4)
    with shmbuf.allocate(None, {"exchange": exchange}) as other:
        exchange_stats = other.stats()
    return {
        "unsized": ReplaySpec(_FIELDS, writers=2, episodes=episodes),
        "private": ReplaySpec({"x": Field()}, 10, writers=2, pooled=False),
        "chunks": BatchSpec("replay", 4, n_step=3, along=["gain"]),
        "batch of chunks": arena.replay().sample(4, n_step=3, along=["gain"]),
        "exchange": exchange,
        "an exchange's stats": exchange_stats,
    }


def _half_batch():
    with shmbuf.allocate(None, {"replay": ReplaySpec({"x": Field(dtype="bfloat16")}, 4)}) as arena:
        arena.replay().add({"x": np.array([1.5], bfloat16)})
        return arena.replay().sample(2)


def described(value):
    if isinstance(value, BaseException):
        return {"class": type(value).__name__, "message": str(value)}
    return plain(value)


def everything(dump_dir):
    with shmbuf.allocate(None, specs(), guard=shmbuf.Guard(dump_dir=dump_dir)) as arena:
        objects = settings() | results(arena)
        if hasattr(shmbuf.Replay, "cursor"):
            objects |= _of_format_2(arena)
        if hasattr(shmbuf, "ExchangeSpec"):
            objects |= _of_format_3(arena)
    return objects | {"batch of bfloat16": _half_batch()}


def pickles(dump_dir):
    """By name, each object's pickles in the oldest and the newest protocol, and what it held."""
    return {
        name: ([pickle.dumps(value, protocol) for protocol in (2, 5)], described(value))
        for name, value in everything(dump_dir).items()
    }
