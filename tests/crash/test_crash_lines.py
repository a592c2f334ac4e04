"""SIGKILL and SIGSTOP before each line of the protocols that are written in Python."""

import signal

import crash_lifetime_scenes as lifetime
import crash_scenes as buffers
import pytest
from crash_victim import at_line, sweep
from crash_workers import warm_process

SCENES = [
    lifetime.Allocating,
    lifetime.Attaching,
    lifetime.Adopting,
    lifetime.OwnerClosing,
    lifetime.LastPeerLeaving,
    lifetime.Collecting,
    buffers.Publishing,
    buffers.ReadingWeights,
    buffers.Guarding,
]


@pytest.fixture(scope="module")
def call():
    with warm_process() as call:
        yield call


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "lines", ["every-eighth", pytest.param("the-rest", marks=pytest.mark.exhaustive)]
)
def test_the_promises_hold(call, scene, number, lines, shm_dir, record_property):
    first = 1 if number == signal.SIGKILL else 5
    steps = [n for n in range(1, 5000) if (n % 8 == first) == (lines == "every-eighth")]
    strikes = call(sweep, scene, at_line, number, shm_dir, steps)
    record_property("strikes", strikes)
    assert strikes >= 5
