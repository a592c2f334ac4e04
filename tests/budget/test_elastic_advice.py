"""What the budget advises for an elastic buffer, whose capacity costs next to nothing."""

import dataclasses
import re
import resource

import numpy as np
import pytest
from processes import run_to_end

import shmbuf
from shmbuf import Field, ReplaySpec
from shmbuf.buffers.replay.losses import explain_ceiling
from shmbuf.testing import pretend_limits

MIB = 1 << 20


def elastic(**options):
    return ReplaySpec({"obs": Field(250)}, 10**9, **options)


def test_a_refusal_names_a_min_capacity_that_fits():
    spec = elastic(min_capacity=10**6)
    with pretend_limits(memory_limit="128MiB"):
        with pytest.raises(shmbuf.BudgetExceeded) as caught:
            shmbuf.allocate(None, {"replay": spec})
        rows = int(re.search(r"Use min_capacity=([\d_]+) for 'replay'", str(caught.value))[1])
        assert 80_000 < rows < 100_000
        assert shmbuf.plan({"replay": dataclasses.replace(spec, min_capacity=rows)}).verdict == "ok"


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [({"min_capacity": 10}, 80_000, 100_000), ({"max_bytes": "32MiB"}, 30_000, 34_000)],
)
def test_the_largest_fit_is_a_min_capacity(options, least, most):
    with pretend_limits(memory_limit="128MiB"):
        assert least < shmbuf.largest_fit({"replay": elastic(**options)}) < most


def test_the_minimum_keeps_its_steps_when_the_envs_are_varied():
    with pretend_limits(memory_limit="128MiB"):
        specs = {"replay": ReplaySpec({"obs": Field(250)}, 10**6, min_capacity=1000)}
        assert 70 < shmbuf.largest_fit(specs, vary="envs") < 100


def test_a_large_fixed_buffer_is_advised_on_before_a_small_minimum():
    specs = {"replay": elastic(min_capacity=10), "demos": ReplaySpec({"obs": Field(250)}, 10**6)}
    with pretend_limits(memory_limit="128MiB"):
        advice = shmbuf.plan(specs).to_dict()["suggestion"]
    assert (advice["buffer"], advice["vary"]) == ("demos", "capacity")


def fill_under_ulimit(backing):
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, 16 * MIB))
    with shmbuf.allocate(None, {"replay": elastic(min_capacity=10)}, backing=backing) as arena:
        (replay := arena.replay()).add({"obs": np.ones((20_000, 250), "f")})
        storage, limit = replay._state().storage, arena.stats()["replay"].limited_by
        if backing == "auto":
            assert (arena.backing, len(replay)) == ("anonymous", 20_000)
        else:
            ((_, advice),) = explain_ceiling(storage, storage.lanes(), limit)
            assert limit == "mapping" and "ulimit -f" in advice


@pytest.mark.parametrize("backing", ["shm", "auto"])
def test_a_limit_on_the_size_of_files_is_named_or_avoided(backing):
    run_to_end(fill_under_ulimit, backing)


def allocate_under_ulimit(field, options):
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
    spec = ReplaySpec({"obs": field}, 10**10, min_capacity=1000, **options)
    shmbuf.allocate(None, {"replay": spec}).close()


@pytest.mark.parametrize(
    ("field", "options"),
    [(Field(256, mutable=True), {}), (Field(), {"priority": shmbuf.Priority(samplers=4)})],
)
def test_updates_and_priorities_count_in_the_addresses_that_a_buffer_may_take(field, options):
    run_to_end(allocate_under_ulimit, field, options)
