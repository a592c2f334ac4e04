"""`restore` leaves saved data out only on purpose."""

import os

import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Field, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.format.snapshot import RecordWriter

FIELDS = {"x": Field()}
SPECS = {
    "online": ReplaySpec(FIELDS, 10),
    "demos": ReplaySpec(FIELDS, 10),
    "unused": ReplaySpec(FIELDS, 10),
    "rollouts": RingSpec(FIELDS),
    "policy": WeightsSpec(FIELDS),
    "batches": BatchSpec("online", 1),
}


@pytest.fixture(params=["with counts", "without counts"])
def path(tmp_path, request, monkeypatch):
    if request.param == "without counts":
        monkeypatch.setattr(RecordWriter, "write_counts", lambda writer, counts: None)
    with shmbuf.allocate(None, SPECS) as arena:
        for key in ("online", "demos"):
            arena.replay(key).add({"x": np.arange(5)})
        with arena.ring().write() as slot:
            slot["x"] = 1
        arena.weights().publish({"x": 1})
        arena.save(tmp_path / "run")
    return tmp_path / "run"


def without(*keys):
    return {key: spec for key, spec in SPECS.items() if key not in keys}


@pytest.mark.parametrize("key", ["demos", "rollouts", "policy"])
def test_a_misspelt_key_is_refused_with_a_remedy_that_works(key, path, shm_dir, caplog):
    specs = without(key) | {key[:-1]: SPECS[key]}
    with pytest.raises(shmbuf.SchemaError, match=rf"adds '{key[:-1]}'.*drop=\['{key}'\]"):
        shmbuf.restore(None, path, specs=specs)
    assert os.listdir(shm_dir) == []
    for _ in range(2):  # the same line resumes from the next snapshot
        with shmbuf.restore(None, path, specs=specs, drop=[key]) as arena:
            assert arena.specs == specs and len(arena.replay("online")) == 5
            arena.save(path)
    assert "lacks the saved buffer" not in caplog.text


def test_only_saved_rows_have_to_be_named(path, caplog):
    with pytest.raises(shmbuf.SchemaError, match=r"drop=\['demos'\]"):
        shmbuf.restore(None, path, specs=without("demos"))
    specs = without("unused", "rollouts", "policy", "batches")
    with shmbuf.restore(None, path, specs=specs) as arena:
        assert len(arena.replay("demos")) == 5
    assert caplog.text.count("lacks the saved buffer") == 2


def test_without_specs_drop_restores_all_the_rest(path):
    with shmbuf.restore(None, path, drop=("demos", "policy")) as arena:
        assert arena.specs == without("demos", "policy")
        assert len(arena.replay("online")) == 5 and len(arena.ring()) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drop": "demos"}, "must be a list"),
        ({"drop": True}, "must be a list"),
        ({"drop": [1]}, "must be a list"),
        ({"drop": ["demo"]}, "Did you mean 'demos'"),
        ({"drop": list(SPECS)}, "leaves no buffer"),
        ({"drop": ["online"]}, "'batches'.*'online'"),
        ({"drop": ["demos"], "specs": SPECS}, "in both"),
    ],
)
def test_a_wrong_drop_is_explained(options, message, path):
    with pytest.raises(shmbuf.SchemaError, match=message):
        shmbuf.restore(None, path, **options)
