"""Ordinary inputs that are not arrays of the declared dtype must not fall onto a slow path.

Each is held against the plainest call or, where a conversion must cost more than that call does,
against the caller's own.
"""

import collections
import contextlib
import types
from functools import partial

import numpy as np
import pytest

import shmbuf
from bench.lines import Line
from bench.replays import one_thread_torch
from bench.run import OURS, allocate
from bench.workloads import G1, POOL_ROWS, SMALL

pytestmark = pytest.mark.usefixtures("one_core")

PLAIN, BY_HAND = "plain arrays", "converted by the caller"
BATCH, WITHIN = 256, 2


@pytest.fixture
def replay_of():
    with contextlib.ExitStack() as stack:
        yield lambda spec: stack.enter_context(allocate({"replay": spec})).replay()


def each(convert, rows):
    return {name: convert(value) for name, value in rows.items()}


class Tensors:
    name, module, quick = "CPU tensors", "torch", True


def tensors(run, rows):
    """Empty where torch is not installed."""
    return each(one_thread_torch().as_tensor, rows) if run.available([Tensors]) else {}


def record(run, race, what, calls, count, check):
    """``calls`` has the plain call, and by case either a call or that and the caller's own way."""
    turns = {}
    for case, call in calls.items():
        ways = call if isinstance(call, tuple) else (call,)
        for name, way in zip((OURS, BY_HAND), ways, strict=False):
            turns[case, name] = race.calls(OURS, way, count)
    times = race.times(turns, run.many_rounds)
    check(sum(turn.made for turn in turns.values()))
    for case in list(calls)[1:]:
        figures = {OURS: times[case, OURS], PLAIN: times[PLAIN, OURS]}
        against = PLAIN
        if (case, BY_HAND) in times:
            figures[BY_HAND], against = times[case, BY_HAND], BY_HAND
        race.record(Line.of(f"Inputs, {what}: {case}", figures, against=against, within=WITHIN))


def by_hand(add, convert, rows):
    return partial(add, rows), lambda: add(each(convert, rows))


def nested(values):
    return {"state": {name: values[name] for name in ("obs", "next_obs")}} | {
        name: value for name, value in values.items() if "obs" not in name
    }


@pytest.mark.parametrize("single", [False, True], ids=["add", "add_one"])
def test_inputs_of_one_row(run, race, replay_of, single):
    spec, exact = SMALL.spec(POOL_ROWS, priority=shmbuf.Priority()), SMALL.fresh_rows(1)
    pacing = shmbuf.Pacing(samples_per_insert=1, tolerance=10**9)
    replays = {
        PLAIN: replay_of(spec),
        "paced": replay_of(SMALL.spec(POOL_ROWS, pacing=pacing)),
        "nested": replay_of(shmbuf.ReplaySpec(nested(spec.fields), POOL_ROWS)),
        "int32": replay_of(
            shmbuf.ReplaySpec({**spec.fields, "step": shmbuf.Field(dtype="int32")}, POOL_ROWS)
        ),
    }
    adds = {name: replay.add_one if single else replay.add for name, replay in replays.items()}
    add, rows = adds[PLAIN], each(lambda array: array[0], exact) if single else exact
    flags = {name: rows[name].astype(bool) for name in ("dones", "truncated")}
    strided = each(lambda array: np.stack([array, array], -1)[..., 0], rows)
    calls = {
        PLAIN: partial(add, rows),
        "float64, and bool flags": partial(add, each(np.float64, rows) | flags),
        "int64 for int32": partial(adds["int32"], rows | {"step": 7 if single else np.array([7])}),
        "strided": partial(add, strided),
        "nested fields": partial(adds["nested"], nested(rows)),
        "an OrderedDict": partial(add, collections.OrderedDict(rows)),
        "a Batch": partial(add, shmbuf.Batch(rows, np.arange(1))),
        "another Mapping": by_hand(add, lambda array: array, types.MappingProxyType(rows)),
        "lists": by_hand(add, np.array, each(lambda array: array.tolist(), rows)),
        "valid= and priority=": lambda: add(rows, valid=np.True_, priority=0.5),
        "paced": partial(adds["paced"], rows),
    }
    if as_tensors := tensors(run, rows):
        calls[Tensors.name] = by_hand(add, one_thread_torch().Tensor.numpy, as_tensors)

    def check(made):
        assert sum(replay.added for replay in replays.values()) == made
        for replay in replays.values():
            for chunk in replay.export():
                stored = {**chunk, **chunk.get("state", {})}
                assert all((stored[name] == exact[name]).all() for name in exact)

    record(run, race, "add_one" if single else "add 1 row", calls, 200, check)


def test_inputs_of_many_rows(run, race, replay_of):
    replay, rows = replay_of(G1.spec(16 * POOL_ROWS, priority=shmbuf.Priority())), G1.pool
    add, packed = replay.add, np.hstack([array.reshape(POOL_ROWS, -1) for array in rows.values()])
    ends = np.cumsum([array[0].size for array in rows.values()])
    views = zip(rows.items(), np.hsplit(packed, ends[:-1]), strict=True)
    column = np.ones((POOL_ROWS, 1))
    calls = {
        PLAIN: partial(add, rows),
        "float64": by_hand(add, np.float32, each(np.float64, rows)),
        "columns of one array": partial(add, {n: view.reshape(a.shape) for (n, a), view in views}),
        "Fortran order": by_hand(add, np.ascontiguousarray, each(np.asfortranarray, rows)),
        "valid= and priority= as columns": partial(add, rows, valid=column > 0, priority=column),
    }
    if as_tensors := tensors(run, rows):
        calls[Tensors.name] = partial(add, as_tensors)

    def check(made):
        assert replay.added == made * POOL_ROWS
        G1.check(replay.sample(POOL_ROWS), POOL_ROWS)

    record(run, race, "add 2,048 G1 rows", calls, 3, check)


def test_inputs_of_update_priorities(run, race, replay_of):
    replay = replay_of(SMALL.spec(16 * POOL_ROWS, priority=shmbuf.Priority()))
    for _ in range(16):
        replay.add(SMALL.pool)
    ids, update = replay.sample(BATCH).ids, replay.update_priorities
    errors = np.random.default_rng(0).uniform(1e6, 2e6, BATCH).astype(np.float32)
    calls = {
        PLAIN: partial(update, ids, errors),
        "float64": partial(update, ids, np.float64(errors)),
        "a column": partial(update, ids, errors[:, None]),
        "a scalar": partial(update, ids, 1e6),
    }
    if as_tensors := tensors(run, {"ids": ids, "errors": errors}):
        calls[Tensors.name] = partial(update, *as_tensors.values())

    def check(_):
        assert np.isin(replay.sample(BATCH).ids, ids).mean() > 0.8

    record(run, race, "update 256 priorities", calls, 100, check)
