"""SIGKILL and SIGSTOP before each line of the protocols that are written in Python."""

import os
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
# Of each 32 lines.
_MORE = set(range(32)) - {1} if os.environ.get("SHMBUF_TEST_EVERY_STEP") else {10, 23}
_PARTS = [
    pytest.param({1}, id="some", marks=pytest.mark.exhaustive),
    pytest.param(_MORE, id="more", marks=pytest.mark.exhaustive),
]


@pytest.fixture(scope="module")
def call():
    with warm_process() as call:
        yield call


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, signal.SIGSTOP],
    ids=lambda number: number.name,
)
@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.timeout(600)
@pytest.mark.parametrize("part", _PARTS)
def test_the_promises_hold(call, scene, number, part, shm_dir, record_property):
    shift = 0 if number == signal.SIGKILL else 4
    steps = [n for n in range(1, 5000) if (n + shift) % 32 in part]
    strikes = call(sweep, scene, at_line, number, shm_dir, steps)
    record_property("strikes", strikes)
    assert strikes >= 1
