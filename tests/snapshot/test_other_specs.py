"""`restore(specs=, fill=)`: what it converts, what it says, and what it refuses."""

import logging
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from golden_run import FIELDS, GOLDEN, SPECS, assert_filled

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.testing import pretend_limits

pytestmark = pytest.mark.usefixtures("no_guard_process")
SNAPSHOT = GOLDEN / "format-1.snapshot"
REPLAY = SPECS["replay"]
NUMBERS = {"x": Field(dtype="int64")}


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.WARNING, "shmbuf")
    return lambda: [m.split(", ", 1)[1] for m in caplog.messages if m.startswith("restored from")]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def golden_as(fill=None, **changes):
    specs = SPECS | {"replay": replace(REPLAY, **changes)}
    return shmbuf.restore(None, SNAPSHOT, specs=specs, fill=fill)


def save_numbers(path, spec, counts):
    """Lane n gets the numbers from n * 1,000,000 on."""
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        for lane, count in enumerate(counts):
            arena.replay(lane=lane).add({"x": np.arange(count) + lane * 10**6})
        arena.save(path)


def exported(replay, name):
    return [value for chunk in replay.export() for value in chunk[name].tolist()]


def test_the_saved_specs_restore_as_no_specs_do(said):
    with shmbuf.restore(None, SNAPSHOT, specs=dict(reversed(SPECS.items()))) as arena:
        assert_filled(arena)
    assert said() == []


def test_equal_specs_with_their_fields_in_another_order(path):
    fields = {"a": Field(), "b": Field()}
    specs = {"replay": ReplaySpec(fields, 4), "policy": WeightsSpec(fields)}
    with shmbuf.allocate(None, specs) as arena:
        arena.replay().add_one({"a": 1, "b": 2})
        arena.weights().publish({"a": 3, "b": 4})
        arena.save(path)
    turned = {k: replace(spec, fields=dict(reversed(fields.items()))) for k, spec in specs.items()}
    with shmbuf.restore(None, path, specs=turned) as arena:
        assert (exported(arena.replay(), "a"), arena.weights().read()[1]["a"]) == ([1], 3)


def test_the_golden_snapshot_in_a_larger_buffer_keeps_rows_ids_and_priorities(said):
    before = SNAPSHOT.read_bytes()
    with golden_as(capacity=1000) as arena, shmbuf.restore(None, SNAPSHOT) as same:
        replay = arena.replay(seed=0)
        assert (len(replay), replay.added) == (9, 11)
        for ours, theirs in zip(replay.export(), same.replay().export(), strict=True):
            np.testing.assert_equal((dict(ours), ours.ids), (dict(theirs), theirs.ids))
        batch = replay.sample(500, beta=1, timeout=0)
        priorities = dict(zip(batch["reward"], np.round(6 / batch.weights), strict=True))
        assert priorities == {4: 40, 5: 6, 6: 7, 7: 8, 20: 21, 21: 22}
        assert arena.ring().read(timeout=0).version == 2 and arena.weights().version == 3
    assert said() == [] and SNAPSHOT.read_bytes() == before


def test_the_golden_snapshot_in_one_plain_lane(said):
    episodes = Episodes(truncated=None)
    with golden_as(writers=1, episodes=episodes, priority=None, pacing=None) as arena:
        (chunk,) = arena.replay().export()
    rows = zip(chunk["reward"].tolist(), chunk["next_obs"]["pixels"][:, 0].tolist(), strict=True)
    assert dict(rows) == {3: 4, 4: 5, 5: 99, 6: 7, 7: 8, 20: 21, 21: 22}
    assert said() == [
        "'replay' left out 2 of its 9 rows: 2 were saved before their next observation came"
    ]


def test_a_smaller_buffer_keeps_each_lanes_newest_rows_and_says_how_many_went(path, said):
    spec = ReplaySpec(NUMBERS, 200, writers=2, pooled=False)
    save_numbers(path, spec, [250, 80])
    with shmbuf.restore(None, path, specs={"replay": replace(spec, capacity=20)}) as arena:
        assert exported(arena.replay(), "x") == [*range(240, 250), *range(10**6 + 70, 10**6 + 80)]
        assert arena.replay().get([2 * 249])["x"] == [249] and arena.replay().added == 330
    assert said() == [
        "'replay' left out 160 of its 180 rows: the oldest 160 do not fit (raise capacity to keep "
        "them)"
    ]


def test_one_lane_is_spread_evenly_over_several(path, said):
    save_numbers(path, spec := ReplaySpec(NUMBERS, 100_000, pooled=False), [60_000])
    with shmbuf.restore(None, path, specs={"replay": replace(spec, writers=4)}) as arena:
        assert [lane.held for lane in arena.stats()["replay"].lanes] == [15_000] * 4
        assert sorted(exported(arena.replay(), "x")) == list(range(60_000))
    assert said() == []


@pytest.mark.parametrize(("writers", "envs"), [(1, 4096), (4, 1024), (1, 4095), (3, 1000)])
def test_many_envs_are_regrouped_with_no_row_lost(path, writers, envs):
    save_numbers(
        path, ReplaySpec(NUMBERS, 2048 * 40, writers=2, envs_per_writer=2048), [2048 * 20] * 2
    )
    steps = -(-2048 * 40 // (writers * envs))
    spec = ReplaySpec(NUMBERS, steps * writers * envs, writers=writers, envs_per_writer=envs)
    with shmbuf.restore(None, path, specs={"replay": spec}) as arena:
        assert len(set(exported(arena.replay(), "x"))) == len(arena.replay()) == 2048 * 40


@pytest.mark.parametrize("jumps", [range(1, 10), (2, 3)], ids=["all along", "at the seam"])
def test_a_normalisers_drift_makes_no_episode_of_the_parts_at_a_seam(path, jumps):
    """Lane 1 has an episode's start, and lane 0, which comes to lie after it, another's end."""
    fields = {"obs": Field(), "next_obs": Field(), "terminated": Field(dtype="bool")}
    episodes = Episodes(reward=None, truncated=None, store_once=True, mean_length=1)
    spec = ReplaySpec(fields, 16, writers=2, episodes=episodes, pooled=False)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        for lane, t in enumerate([np.arange(10), np.arange(3)]):
            replay = arena.replay(lane=lane)
            replay.add({"obs": t + np.isin(t, jumps) / 2, "next_obs": t + 1, "terminated": t == 9})
            replay.break_episodes()
        arena.save(path)
    with shmbuf.restore(None, path, specs={"replay": replace(spec, writers=1)}) as arena:
        assert exported(arena.replay(), "next_obs") == [1, 2, 3, *range(3, 11)]
        with pytest.raises(shmbuf.Timeout):
            arena.replay().sample_episodes(1, timeout=0)


def test_short_episodes_cost_no_row_when_store_once_is_turned_on(path, said):
    fields = {"obs": Field(1 << 16), "next_obs": Field(1 << 16), "terminated": Field(dtype="bool")}
    episodes = Episodes(reward=None, truncated=None)
    with shmbuf.allocate(
        None, {"replay": (spec := ReplaySpec(fields, 8, episodes=episodes))}
    ) as arena:
        frames = np.zeros((8, 1 << 16), "f4")
        arena.replay().add({"obs": frames, "next_obs": frames, "terminated": np.ones(8, bool)})
        arena.save(path)
    for mean_length in (1, 50):
        once = replace(spec, episodes=replace(episodes, store_once=True, mean_length=mean_length))
        with shmbuf.restore(None, path, specs={"replay": once}) as arena:
            assert len(arena.replay()) == 8
    assert said() == []


def test_rows_get_the_usual_priority_when_priorities_are_turned_on():
    """Lanes that stay empty start at a position too, and must not pass for rows of priority 0."""
    episodes = replace(REPLAY.episodes, stack=None)
    with golden_as(writers=2, priority=None, episodes=episodes) as arena:
        arena.save(path := os.path.join(arena.directory, "plain"))
    spec = replace(REPLAY, writers=4, capacity=400, episodes=episodes, priority=Priority(alpha=1))
    with shmbuf.restore(None, path, specs={"replay": spec}) as arena:
        replay = arena.replay(seed=0)
        replay.update_priorities(replay.sample(1).ids, [2.0])
        assert set(np.round(replay.sample(200, beta=1).weights, 3).tolist()) == {0.5, 1}


def test_a_new_row_still_gets_the_highest_priority_so_far_under_another_exponent(path):
    spec = ReplaySpec(NUMBERS, 4, priority=Priority(alpha=1, epsilon=0))
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add({"x": [0]}, priority=100)
        arena.replay().update_priorities([0], [4])
        arena.save(path)
    root = replace(spec, priority=Priority(alpha=0.5, epsilon=0))
    with shmbuf.restore(None, path, specs={"replay": root}) as arena:
        arena.replay().add({"x": [1]})
        batch = arena.replay(seed=0).sample(100, beta=1)
        assert dict(zip(batch["x"], batch.weights, strict=True)) == pytest.approx({0: 1, 1: 0.2})


def until_it_waits(call):
    for count in range(10_000):
        try:
            call()
        except shmbuf.Timeout:
            return count


@pytest.mark.parametrize(
    ("changes", "credit"),
    [
        ({"capacity": 1000}, 30),
        ({"capacity": 20}, 30),
        ({"writers": 3}, 30),
        ({"min_size": 50}, 30),
        ({"pacing": Pacing(samples_per_insert=8, tolerance=100)}, 30),
        ({"pacing": Pacing(samples_per_insert=2, tolerance=20)}, 20),
    ],
)
def test_pacing_keeps_its_credit(path, changes, credit):
    spec = ReplaySpec(NUMBERS, 60, min_size=10, pacing=Pacing(samples_per_insert=2, tolerance=100))
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        for _ in range(10):
            arena.replay().add({"x": np.arange(10)})
            arena.replay().sample(15)
        arena.save(path)
    new = replace(spec, **changes)
    with shmbuf.restore(None, path, specs={"replay": new}) as arena:
        replay = arena.replay()
        assert until_it_waits(lambda: replay.sample(1, timeout=0)) == credit + new.pacing.tolerance


@pytest.mark.parametrize(("min_size", "adds"), [(1, 10), (500, 450)])
def test_pacing_that_is_turned_on_starts_level_and_lets_the_buffer_fill(path, min_size, adds):
    save_numbers(path, ReplaySpec(NUMBERS, 60), [5000])
    spec = ReplaySpec(
        NUMBERS, 600, min_size=min_size, pacing=Pacing(samples_per_insert=2, tolerance=20)
    )
    with shmbuf.restore(None, path, specs={"replay": spec}) as arena:
        replay = arena.replay()
        assert until_it_waits(lambda: replay.add_one({"x": 0}, timeout=0)) == adds
        replay.sample(1, timeout=0)


ADDED = {
    "cost": Field(),
    "flag": Field(dtype="bool"),
    "half": Field(2, "bfloat16"),
    "none": Field(0),
    "goal": {"at": Field((2, 2), "int8"), "near": Field()},
}


@pytest.mark.parametrize(
    "goal",
    [{"goal": 3}, {"goal/at": 3, "goal/near": 3}, {"goal": {"at": np.full((2, 2), 3), "near": 3}}],
)
def test_fields_are_added_and_dropped(goal):
    fields = {name: FIELDS[name] for name in ("reward", "next_obs")} | ADDED
    # The saved rewards stand, so that the same call will do for the next snapshot.
    fill = {"cost": 0.5, "flag": 1, "half": 2, "none": 0, "reward": -1, **goal}
    specs = {"replay": ReplaySpec(fields, 20)}
    with shmbuf.restore(None, SNAPSHOT, specs=specs, fill={"replay": fill}) as arena:
        (chunk,) = arena.replay().export()
    assert sorted(chunk["reward"]) == [3, 4, 5, 6, 7, 20, 21]
    assert (chunk["next_obs"]["pixels"][chunk["reward"] == 5] == 99).all()
    assert (chunk["cost"] == 0.5).all() and chunk["flag"].all() and (chunk["half"] == 2).all()
    assert (chunk["goal"]["at"] == 3).all() and (chunk["goal"]["near"] == 3).all()


def test_an_end_flag_and_a_stored_once_pair_are_added():
    fields = {**FIELDS, "cut": Field(dtype="bool"), "goal": Field(), "next_goal": Field()}
    fill = {"replay": {"cut": False, "goal": 5, "next_goal": 5}}
    with golden_as(
        fill, fields=fields, episodes=replace(REPLAY.episodes, truncated="cut")
    ) as arena:
        assert exported(arena.replay(), "next_goal") == [5] * 6


def test_rings_and_weights_change_and_buffers_come_and_go(said):
    specs = {
        "demos": ReplaySpec(NUMBERS, 10),
        "policy": WeightsSpec({"bias": Field(2), "w": Field(3, "float64")}),
        "ring": RingSpec({"y": Field(), "x": Field((2, 3), "int16")}, 1),
        "batches": BatchSpec("demos", 2),
    }
    fill = {"policy": {"bias": [1, 2]}, "ring": {"y": 7}}
    with shmbuf.restore(None, SNAPSHOT, specs=specs, fill=fill, drop=["replay"]) as arena:
        assert arena.specs == specs and len(arena.replay()) == 0
        version, weights = arena.weights().read(timeout=0)
        assert (version, *weights["bias"], *weights["w"]) == (3, 1, 2, 3, 0.5, -1)
        with arena.ring().read(timeout=0) as slot:
            assert slot.version == 3 and (slot["x"] == 3).all() and slot["y"] == 7
    assert said() == [
        "'ring' left out the oldest 1 of its 2 unread rollouts, which do not fit (raise slots to "
        "keep them)",
    ]


def with_fields(episodes=REPLAY.episodes, **fields):
    return {"replay": replace(REPLAY, fields=FIELDS | fields, episodes=episodes)}


CUT = replace(REPLAY.episodes, truncated="cut")
REFUSALS = [
    (
        with_fields(cost=Field()),
        None,
        "no values for 'cost'. Give each added field one, as in fill=",
    ),
    (with_fields(cost=Field()), {"replay": {"cots": 0}}, "Did you mean 'cost'?"),
    (with_fields(cost=Field()), {"cost": 0}, "names the buffer 'cost'"),
    (with_fields(cost=Field()), {"replay": 0}, "must give it a dict"),
    (with_fields(cost=Field()), 0, "fill must be a dict"),
    (with_fields(cost=Field(3)), {"replay": {"cost": [1, 2]}}, "one value of shape (3,)"),
    (with_fields(cost=Field((), "uint8")), {"replay": {"cost": 0.5}}, "could lose information"),
    (with_fields(cost=Field((), "uint8")), {"replay": {"cost": 256}}, "do not fit"),
    (with_fields(cost=Field()), {"replay": {"cost": "zero"}}, "expected dtype float32"),
    (with_fields(reward=Field(2)), None, "saved as float32 (), and specs= has float32 (2,)"),
    (with_fields(reward=Field(dtype="float64")), {"replay": {"reward": 0}}, "Declare it as saved"),
    (with_fields(CUT, cut=Field()), {"replay": {"cut": 1}}, "their ends cannot be moved"),
    (with_fields(g=Field(), next_g=Field()), {"replay": {"g": 0, "next_g": 1}}, "the same value"),
    (None, {"replay": {"cost": 0}}, "fill= names 'cost', but the fields are"),
    (None, {"batches": {}}, "names the buffer 'batches'"),
    ({"policy": WeightsSpec({"w": Field(4, "float64")})}, None, "'policy' from"),
    ({"ring": WeightsSpec({"x": Field((2, 3), "int16")})}, None, "saved as a RingSpec"),
    ({"buffer": REPLAY}, None, "the key that it was saved with"),
    (REPLAY, None, "specs must be a dict"),
]


@pytest.mark.parametrize(("specs", "fill", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_what_cannot_be_converted_is_refused_before_the_budget_is_asked(specs, fill, message):
    with pytest.raises(shmbuf.SchemaError, match=re.escape(message)):
        shmbuf.restore(None, SNAPSHOT, specs=specs, fill=fill, memory_limit="1MiB")


def test_episodes_cannot_be_added_to_rows_that_were_saved_without(path):
    save_numbers(path, spec := ReplaySpec(NUMBERS, 10), [5])
    episodes = Episodes(reward=None, terminated=None, truncated=None)
    with pytest.raises(shmbuf.SchemaError, match="Restore it without episodes="):
        shmbuf.restore(None, path, specs={"replay": replace(spec, episodes=episodes)})


@pytest.mark.parametrize("specs", [{"replay": replace(REPLAY, writers=1)}, {"ring": SPECS["ring"]}])
def test_damage_is_refused_even_in_a_buffer_that_is_left_out(path, shm_dir, specs):
    whole = SNAPSHOT.read_bytes()
    for at in range(whole.index(b"}]}}"), len(whole), 23):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        with pytest.raises(shmbuf.CorruptSegment, match="cannot restore"):
            shmbuf.restore("run", path, specs=specs)
        assert os.listdir(shm_dir) == []


@pytest.mark.parametrize("pooled", [False, True])
def test_the_options_of_allocate_apply_and_a_bad_row_stays_withheld(path, tmp_path, pooled):
    with shmbuf.allocate("run", {"replay": (spec := ReplaySpec({"x": Field()}, 8))}) as old:
        old.replay().add({"x": [1, np.nan, 3]})
        old.save(path)
        specs = {"replay": replace(spec, capacity=20, writers=2, pooled=pooled)}
        guard = shmbuf.Guard(dump_dir=tmp_path)
        options = {"guard": guard, "backing": "anonymous", "if_exists": "replace"}
        with shmbuf.restore("run", path, specs=specs, **options) as arena:
            assert old.closed and arena.backing == "anonymous"
            assert set(arena.replay(seed=0).sample(50)["x"]) == {1, 3}


def test_a_refusal_advises_a_capacity_that_restore_takes(path):
    spec = ReplaySpec({"x": Field(1000, "int64")}, 4000, writers=2)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        arena.replay().add({"x": np.arange(50).repeat(1000).reshape(50, -1)})
        arena.save(path)
    with pretend_limits(memory_limit="24MiB"):
        with pytest.raises(shmbuf.BudgetExceeded, match=r"in restore\(specs=") as refusal:
            shmbuf.restore(None, path)
        capacity = int(re.search(r"Use capacity=(\w+) for 'replay'", str(refusal.value))[1])
        assert refusal.value.plan.to_dict()["suggestion"]["value"] == capacity
        specs = {"replay": replace(spec, capacity=capacity)}
        with shmbuf.restore(None, path, specs=specs) as arena:
            assert len(arena.replay()) == 50


def test_a_refusal_does_not_advise_fewer_envs_in_saved_rollouts(path):
    specs = {"ring": RingSpec({"x": Field((1000, 2000))}, envs=1000)}
    with shmbuf.allocate(None, specs) as arena:
        arena.save(path)
    with pretend_limits(memory_limit="32MiB"):
        assert "Use envs=" in str(shmbuf.plan(specs))
        with pytest.raises(shmbuf.BudgetExceeded, match="Give the job more room") as refusal:
            shmbuf.restore(None, path)
    assert "envs=" not in str(refusal.value)


def test_the_plan_counts_a_step_that_is_larger_than_what_saving_takes(path):
    save_numbers(path, ReplaySpec(NUMBERS, 10), [5])
    specs = {"replay": ReplaySpec(NUMBERS, 10**6, envs_per_writer=10**6)}
    with pretend_limits(memory_limit="48MiB"):
        assert shmbuf.plan(specs).verdict == "ok"
        with pytest.raises(shmbuf.BudgetExceeded, match="converting"):
            shmbuf.restore(None, path, specs=specs)
