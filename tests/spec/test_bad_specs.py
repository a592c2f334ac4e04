import subprocess
import sys

import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec

X = {"x": Field()}
STEP = {name: Field() for name in ("obs", "next_obs", "reward", "terminated", "truncated")}


def with_batches(replay, *args, **options):
    return shmbuf.plan({"replay": replay, "batches": BatchSpec("replay", *args, **options)})


def paced(tolerance):
    pacing = Pacing(samples_per_insert=8, tolerance=tolerance)
    return ReplaySpec(X, 64, envs_per_writer=4, pacing=pacing)


REFUSALS = {
    "at least 0, got -1": lambda: Field((3, -1)),
    "nothing to store": lambda: ReplaySpec({"x": Field((3, 0))}, 5),
    "at least 1, got -5": lambda: ReplaySpec(X, -5),
    "whole number, got 2.5": lambda: ReplaySpec(X, 2.5),
    "whole number, got True": lambda: ReplaySpec(X, True),
    "far larger": lambda: ReplaySpec(X, 10**5000),
    "larger than any machine": lambda: Field((1 << 40, 1 << 40)),
    "more than any machine": lambda: ReplaySpec({"x": Field(1 << 30)}, 1 << 40),
    "Did you mean 'float32'": lambda: Field(dtype="flaot32"),
    "got <class 'object'>": lambda: Field(dtype=object),
    "got 'complex64'": lambda: Field(dtype="complex64"),
    "above 0, got nan": lambda: Field(bound=float("nan")),
    "non-empty dict": lambda: ReplaySpec({}, 5),
    "'x' must be a Field": lambda: ReplaySpec({"x": (3,)}, 5),
    "both called 'a/b'": lambda: ReplaySpec({"a/b": Field(), "a": {"b": Field()}}, 5),
    "at least 8 rows": lambda: ReplaySpec(X, 7, writers=2, envs_per_writer=4),
    "never reached": lambda: ReplaySpec(X, 10, writers=3, min_size=11),
    "at least 4 slots": lambda: RingSpec(X, 3, when_full="drop_oldest", writers=2),
    "Did you mean 'drop_oldest'": lambda: RingSpec(X, when_full="drop-oldest"),
    "no field's shape starts": lambda: RingSpec(X, envs=4),
    "divide evenly": lambda: shmbuf.offpolicy(5, 10, 1, 1, 0, 1, 1, writers=2),
    "Pass reward=None": lambda: ReplaySpec(X, 5, episodes=Episodes()),
    "store_once needs next_of": lambda: ReplaySpec(
        STEP, 5, episodes=Episodes(store_once=True, next_of={})
    ),
    "shapes and dtypes": lambda: ReplaySpec(STEP | {"obs": Field(2)}, 5, episodes=Episodes()),
    "one value per row": lambda: ReplaySpec(STEP | {"truncated": Field(2)}, 5, episodes=Episodes()),
    "cannot be stacked": lambda: ReplaySpec(STEP, 5, episodes=Episodes(stack={"next_obs": 2})),
    "must be shmbuf.Priority": lambda: ReplaySpec(X, 5, priority=0.6),
    "alpha must be a finite": lambda: Priority(alpha=-1),
    "replay buffers are none": lambda: shmbuf.plan({"batches": BatchSpec("replay", 4)}),
    "where episodes end": lambda: with_batches(ReplaySpec(X, 5), 4, n_step=3),
    "beta needs priorities": lambda: with_batches(ReplaySpec(X, 5), 4, beta=0.4),
    "n_step or length": lambda: BatchSpec("replay", 4, n_step=2, length=3),
    "deadlock.*tolerance=32": lambda: paced(31),
    "deadlock.*tolerance=80": lambda: with_batches(paced(79), 32, 4),
    "specs must be a dict": lambda: shmbuf.allocate(None, ReplaySpec(X, 5)),
    "guard must be": lambda: shmbuf.allocate(None, {"r": ReplaySpec(X, 5)}, guard="halt"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_spec_is_refused_when_given(message):
    with pytest.raises(shmbuf.SchemaError, match=message):
        REFUSALS[message]()


def test_numbers_and_dtypes_may_be_written_as_people_write_them():
    typed = ReplaySpec({"x": Field(np.int64(3), np.uint8), "y": Field([2], bool)}, 1e6)
    assert typed == ReplaySpec({"x": Field((3,), "uint8"), "y": Field((2,), "bool")}, 1_000_000)


def test_another_operating_system_is_told_that_linux_is_needed():
    program = "import sys; sys.platform = 'darwin'; import shmbuf"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: shmbuf needs Linux" in result.stderr
