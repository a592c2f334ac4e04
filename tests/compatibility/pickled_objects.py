"""One of every object that users pickle, and the checks on it once another version has loaded it.

To write the golden file, run this in the release, and only for a new release, under a new name:

    cd tests/compatibility && PYTHONPATH=$(python release.py) python pickled_objects.py
"""

import copy
import dataclasses
import lzma
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
from plain_values import assert_unchanged, differences, outline, plain

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.compat.green import GreenMetrics
from shmbuf.compat.unilab import NanGuardCfg
from shmbuf.testing import pretend_limits

GOLDEN = Path(__file__).with_name("golden") / "pickles-0.1.0.xz"
NAME = "pickled"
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


def _rows(steps, bad_row=None):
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
    replay.add(_rows(8, bad_row=5))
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


def _handles(arena):
    return {
        "arena": arena,
        "replay": arena.replay(lane=1),
        "batches": arena.batches(timeout=30, copy=True),
        "ring": arena.ring(),
        "weights": arena.weights(),
        "tracker": shmbuf.StepTracker(arena),
    }


def allocate(name, dump_dir):
    return shmbuf.allocate(name, specs(), guard=shmbuf.Guard(dump_dir=dump_dir), keep=True)


def _described(value):
    if isinstance(value, BaseException):
        return {"class": type(value).__name__, "message": str(value)}
    return plain(value)


def dump_all(dump_dir, protocol=pickle.DEFAULT_PROTOCOL):
    """The pickles, what each object held, and the kept arena that the handles belong to."""
    with allocate(NAME, dump_dir) as arena:
        objects = settings() | results(arena)
        dumped = {
            "directory": arena.directory,
            "objects": {name: pickle.dumps(value, protocol) for name, value in objects.items()},
            "held": {name: _described(value) for name, value in objects.items()},
            "handles": {name: pickle.dumps(h, protocol) for name, h in _handles(arena).items()},
        }
    return dumped | {"arena": Path(arena.directory, f"shmbuf.{NAME}").read_bytes()}


def check_object(dumped, name, fresh):
    """``fresh`` is this version's own object of that name."""
    loaded = pickle.loads(dumped["objects"][name])
    assert type(loaded) is type(fresh) or name == "the arena's specs"
    for each in (loaded, copy.deepcopy(loaded)):
        assert_unchanged(dumped["held"][name], _described(each))
        lacking = differences(outline(_described(fresh)), outline(_described(each)))
        assert [line for line in lacking if "has lost" in line] == []
        assert repr(each) and str(each)
    if dataclasses.is_dataclass(loaded):
        assert dataclasses.replace(loaded) == loaded
    if name in settings():
        assert loaded == fresh and (not type(fresh).__hash__ or hash(loaded) == hash(fresh))
    if isinstance(plan := getattr(loaded, "plan", loaded), shmbuf.Plan):
        assert plan.to_dict()["verdict"] == plan.verdict and str(plan).startswith(plan.verdict)


def check_specs_allocate(dumped):
    loaded = {key: pickle.loads(dumped["objects"][f"spec of {key}"]) for key in specs()}
    with shmbuf.allocate(None, loaded, guard=pickle.loads(dumped["objects"]["guard"])) as arena:
        arena.replay().add(_rows(4))
        assert arena.specs == specs() and len(next(arena.batches(timeout=30))) == 2


def check_handles(dumped, directory):
    """The pickles name the arena's directory, so the new one's name must be as long."""
    Path(directory, f"shmbuf.{NAME}").touch(0o600)
    Path(directory, f"shmbuf.{NAME}").write_bytes(dumped["arena"])
    was, now = os.fsencode(dumped["directory"]), os.fsencode(directory)
    assert len(was) == len(now)
    loaded = {name: pickle.loads(p.replace(was, now)) for name, p in dumped["handles"].items()}
    with shmbuf.allocate(NAME, specs(), keep=True, if_exists="adopt"), loaded["arena"] as arena:
        loaded["replay"].add(_rows(2))
        assert arena.replay().get([1, 3, 5, 7]).ids.tolist() == [1, 3, 5, 7]  # it kept its lane
        assert [len(batch.ids) for batch in next(loaded["batches"])] == [3, 3]
        with loaded["ring"].write(version=4) as slot:
            slot["x"][:] = 5
        with arena.ring().read(timeout=0) as slot:
            assert slot.version == 4 and (slot["x"] == 5).all()
        assert loaded["weights"].read(timeout=0)[1]["w"].tolist() == [1, 2, 3]
        loaded["tracker"].step()
        assert loaded["tracker"].stats().steps == 1


def read_golden():
    return pickle.loads(lzma.decompress(GOLDEN.read_bytes()))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="shmbuf-test-", dir="/dev/shm") as mount,
        tempfile.TemporaryDirectory() as dumps,
    ):
        os.environ["SHMBUF_DIR"] = mount
        GOLDEN.write_bytes(lzma.compress(pickle.dumps(dump_all(dumps))))
