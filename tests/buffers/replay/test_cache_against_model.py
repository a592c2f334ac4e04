"""The reference test with a store, whose boundary between memory and disk moves at random.

Every call is also made on plain storage with the same seed, and must give the very same result.
"""

import dataclasses
import os
import tempfile
import types
from unittest import mock

import numpy as np
import pytest
import test_against_model as plain
from hypothesis import Phase, settings
from hypothesis.stateful import initialize, invariant, precondition, rule, run_state_machine_as_test
from store.cache_kit import spoil_evicted, wait_until_written
from test_against_model import little_room_for_finals  # noqa: F401

import shmbuf
from shmbuf.budget import disk
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings


def assert_equal(ours, theirs):
    if isinstance(ours, list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair)
    elif isinstance(ours, shmbuf.Batch):
        assert set(ours) == set(theirs)
        assert_equal([ours[name] for name in ours], [theirs[name] for name in ours])
        for part in ("ids", "weights", "discounts", "mask", "step_ids"):
            assert_equal(getattr(ours, part), getattr(theirs, part))
    elif isinstance(ours, np.ndarray):
        assert (ours.shape, ours.tobytes()) == (theirs.shape, theirs.tobytes())
    else:
        assert ours == theirs


class Twins:
    """A handle of an arena with a store, and the same handle of a plain one."""

    def __init__(self, stored, other):
        self.stored, self.other = stored, other

    def __getattr__(self, name):
        return getattr(self.stored, name)


class TwinReplays(Twins):
    def __len__(self):
        assert len(self.stored) == len(self.other)
        return len(self.stored)

    def __bool__(self):
        return True

    def __getattr__(self, name):
        if name.startswith("_") or not callable(getattr(self.stored, name)):
            return getattr(self.stored, name)

        def outcome(replay, arguments, options):
            try:
                result = getattr(replay, name)(*arguments, **options)
                return list(result) if name == "export" else result
            except shmbuf.ShmbufError as error:
                return error

        def both(*arguments, **options):
            theirs = outcome(self.other, arguments, {k: options[k] for k in options if k != "out"})
            if isinstance(ours := outcome(self.stored, arguments, options), Exception):
                assert type(ours) is type(theirs), ours
                raise ours
            assert_equal(ours, theirs)
            return ours

        return both


class TwinArenas(Twins):
    @property
    def name(self):
        return self.stored.name, self.other.name

    def replay(self, **options):
        return TwinReplays(self.stored.replay(**options), self.other.replay(**options))

    def save(self, path):
        self.stored.save(path)
        self.other.save(f"{path}.plain")

    def close(self):
        self.stored.close()
        self.other.close()


def twin_shmbuf(folder):
    """Stands for the package in the reference test."""

    def on_disk():
        return {"store": tempfile.mkdtemp(dir=folder), "max_disk": "64MiB"}

    def allocate(name, specs, **options):
        if "replay" not in specs:
            return shmbuf.allocate(name, specs, **options)
        stored = dataclasses.replace(specs["replay"], pooled=True)
        other = dataclasses.replace(stored, min_capacity=None)  # which would let it drop rows
        return TwinArenas(
            shmbuf.allocate(name, specs | {"replay": stored}, **options, **on_disk()),
            shmbuf.allocate(name, specs | {"replay": other}, **options),
        )

    def restore(name, path, **options):
        stored = shmbuf.restore(name, path, **options, **on_disk())
        return TwinArenas(stored, shmbuf.restore(name, f"{path}.plain", **options))

    twins = {"allocate": allocate, "restore": restore}
    twins["attach"] = lambda names: TwinArenas(*map(shmbuf.attach, names))
    return types.SimpleNamespace(**{name: getattr(shmbuf, name) for name in shmbuf.__all__} | twins)


class CacheMachine(plain.ReplayMachine):
    rows_on_disk = 0  # over all examples

    @initialize(seed=plain.seeds)
    def allocate(self, seed):
        self.boundaries = np.random.default_rng([seed, 1])
        disk._MOST_UNWRITTEN_BYTES = int(self.boundaries.choice([1, 2000, 1 << 20]))
        super().allocate(seed)
        self.told_of_evictions, self.model.pool = True, None
        for first in range(6):  # an example may never choose to add
            self.add(first)
            self.move_the_boundary()

    def adopt(self, arena):
        super().adopt(arena)
        self.other_session = arena.other._ref.session()
        if self.guarded:
            write_settings(self.other_session.segment, shmbuf.Guard(dump_dir=self.folder))

    @precondition(lambda self: self.guarded)
    @rule()
    def let_the_guard_catch_up(self):
        for session in (self.session, self.other_session):
            Scanner(session).scan_round()

    @invariant()
    def move_the_boundary(self):
        storage = self.replay._storage()
        if self.boundaries.random() < 0.5:
            wait_until_written(self.replay)
            for index, lane in enumerate(storage.lanes()):
                goal = self.boundaries.integers(lane.oldest, lane.end + 1)
                storage.native.evict_below(index, int(goal))
        spoil_evicted(self.replay)
        for lane, other in zip(storage.lanes(), self.replay.other._storage().lanes(), strict=True):
            assert (lane.oldest, lane.end) == (other.oldest, other.end)
            CacheMachine.rows_on_disk += max(0, lane.cache_floor - lane.oldest)


@pytest.mark.timeout(900)  # it waits for many syncs
def test_every_result_equals_plain_storages(tmp_path):
    examples = int(os.environ.get("SHMBUF_TEST_EXAMPLES", 40)) // 10
    with (
        mock.patch.object(plain, "shmbuf", twin_shmbuf(tmp_path)),
        mock.patch.object(disk, "_MOST_UNWRITTEN_BYTES"),
    ):
        options = settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate])
        run_state_machine_as_test(CacheMachine, settings=options)
    assert CacheMachine.rows_on_disk
