import re

import numpy as np
import pytest
from processes import eventually

import shmbuf
from shmbuf import Field, Limit, ReplaySpec
from shmbuf.arena.memory_monitor import Trend
from shmbuf.peers.job_limits import owners_limits
from shmbuf.testing import pretend_limits

SPECS = {"replay": ReplaySpec({"x": Field()}, 8)}
GIB = 1 << 30


def warnings_for(gibs_left):
    """The second and text of each warning, for a reading a second under a limit of 64 GiB."""
    trend, told = Trend(), {}
    for second, left in enumerate(gibs_left):
        limit = Limit("cgroup", "memory", "memory.max", 64 * GIB, int((64 - left) * GIB))
        if warning := trend.warning(limit, second):
            told[second] = warning
    return told


@pytest.mark.parametrize(
    "gibs_left",
    [
        pytest.param([2] * 600, id="tight from the start"),
        pytest.param([*range(60, 20, -5), *[20] * 600], id="workers starting up"),
        pytest.param(3 + np.sin(np.arange(600)) / 2, id="tight and noisy"),
    ],
)
def test_a_run_that_is_not_running_out_hears_nothing(gibs_left):
    assert warnings_for(gibs_left) == {}


def test_a_slow_leak_is_told_at_a_tenth_of_the_limit_and_at_each_halving():
    left = np.linspace(32, 0.5, 10_000)
    assert [round(left[second], 1) for second in warnings_for(left)] == [6.4, 3.2, 1.6, 0.8]


def test_a_fast_leak_is_told_earlier_with_the_time_that_is_left():
    first = next(iter(warnings_for(range(40, 0, -1)).values()))
    assert first == (
        "15.0 GiB is left under the cgroup limit of 64.0 GiB (memory.max), down from 40.0 GiB, "
        "and gone in about 15 s"
    )


def test_memory_that_comes_and_goes_is_told_only_now_and_then():
    assert len(warnings_for([30, 30, 3] * 300)) == 3


def seen_by_owner(arena):
    return {x.name: x.limit_bytes for x in owners_limits(arena._ref.session().segment)}


def test_the_owner_warns_of_shrinking_headroom_by_itself(caplog):
    with pretend_limits(memory_limit="8GiB"), shmbuf.allocate("run", SPECS) as arena:
        assert eventually(lambda: seen_by_owner(arena))["cgroup"] == 8 * GIB
        assert not caplog.records
        with pretend_limits(memory_limit="8GiB", memory_used="7.5GiB"):
            eventually(lambda: caplog.records)
    assert re.search(r"511\.\d MiB is left under the cgroup limit of 8.00 GiB", caplog.text)


def test_a_declared_limit_is_watched():
    with (
        pretend_limits(memory_limit="8GiB"),
        shmbuf.allocate("run", SPECS, memory_limit="4GiB") as arena,
    ):
        eventually(lambda: seen_by_owner(arena).get("cgroup") == 8 * GIB)
        assert eventually(lambda: seen_by_owner(arena).get("declared")) == 4 * GIB
