"""Action chunks: fields that an n-step row has for every step. test_against_model.py has more."""

import numpy as np
import pytest
from replay_kit import FLAG, STEP_FIELDS, episodes, one_replay, steps

import shmbuf
from shmbuf import BatchSpec, Field, Guard, ReplaySpec, SchemaError

EPISODE = 10
ROBOT = {
    "obs": Field(2048),
    "next_obs": Field(2048),
    "action": {"arm": Field(3), "grip": Field(dtype="int8")},
    "reward": Field(),
    "done": FLAG,
}


def robot_rows(count, first=0):
    numbers = np.arange(first, first + count)
    return {
        "obs": numbers[:, None] + np.zeros(2048),
        "next_obs": numbers[:, None] + np.ones(2048),
        "action": {"arm": numbers[:, None] + np.zeros(3), "grip": numbers % 100},
        "reward": np.ones(count),
        "done": numbers % EPISODE == EPISODE - 1,
    }


def assert_chunks(batch, n_step):
    numbers = batch["obs"][:, :1] + np.arange(n_step)
    real = numbers // EPISODE == numbers[:, :1] // EPISODE
    assert batch.mask.dtype == bool and np.array_equal(batch.mask, real)
    assert np.array_equal(batch["action"]["arm"], (numbers * real)[..., None].repeat(3, 2))
    assert np.array_equal(batch["action"]["grip"], numbers % 100 * real)
    assert np.array_equal(batch["next_obs"][:, -1], numbers[:, 0] + real.sum(1))
    assert np.allclose(batch["reward"], (real * 0.99 ** np.arange(n_step)).sum(1))
    assert np.allclose(batch.discounts, 0.99 ** real.sum(1))


@pytest.mark.parametrize("n_step", [1, 4, 16])
@pytest.mark.parametrize("store_once", [False, True])
def test_chunks_are_padded_with_zeros_and_masked(n_step, store_once):
    with one_replay(ROBOT, 100, episodes=episodes(store_once=store_once)) as (arena, replay):
        replay.add(robot_rows(130))
        batch = replay.sample(300, n_step=n_step, along=["action"])
        threaded = arena.replay(seed=0).sample(300, n_step=n_step, along="action", threads=2)
        assert np.array_equal(batch.ids, threaded.ids)
        assert_chunks(batch, n_step)
        assert_chunks(threaded, n_step)
        assert replay.sample(3, n_step=n_step).mask is None


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("store_once", [False, True])
def test_each_step_of_a_chunk_has_its_own_stack(store_once, compress):
    fields = ROBOT | dict.fromkeys(("obs", "next_obs"), Field(2048, compress=compress))
    stacked = episodes(store_once=store_once, stack={"obs": 3})
    with one_replay(fields, 30, episodes=stacked) as (_, replay):
        replay.add(robot_rows(30))
        batch = replay.sample(100, n_step=4, along=["obs", "next_obs"])
    frames = batch.ids[:, None, None] + np.arange(4)[:, None] + np.arange(-2, 1)
    start, real = (batch.ids // EPISODE * EPISODE)[:, None, None], batch.mask[..., None]
    assert np.array_equal(batch["obs"][..., -1], np.maximum(frames, start) * real)
    assert np.array_equal(batch["next_obs"][..., -1], np.maximum(frames + 1, start) * real)


def test_out_gets_its_padding_and_its_mask_anew():
    with one_replay(ROBOT, 50, episodes=episodes()) as (_, replay):
        replay.add(robot_rows(50))
        batch = replay.sample(64, n_step=4, along=["action"])
        batch["action"]["arm"][:] = np.nan
        replay.sample(64, n_step=4, along=["action"], out=batch)
        assert_chunks(batch, 4)
        assert_chunks(replay.sample(64, n_step=4, along=["action"], out=dict(batch)), 4)
        with pytest.raises(SchemaError, match=r"action/arm.*\(64, 4, 3\)"):
            replay.sample(64, n_step=4, along=["action"], out=replay.sample(64))


@pytest.mark.parametrize("n_step", [1, 4])
def test_a_mixed_batch_has_the_chunks_of_each_source(n_step):
    specs = {
        "online": ReplaySpec(ROBOT, 50, episodes=episodes(), priority=shmbuf.Priority()),
        "demos": ReplaySpec(dict(reversed(ROBOT.items())), 50, episodes=episodes(store_once=True)),
        "batches": BatchSpec({"online": 0.5, "demos": 0.5}, 16, 2, n_step=n_step, along=["action"]),
    }
    with shmbuf.allocate(None, specs) as arena:
        arena.replay("online").add(robot_rows(50))
        arena.replay("demos").add(robot_rows(50, first=1000))
        batches = arena.batches(timeout=60)
        for _ in range(4):  # each slot is filled twice
            for batch in next(batches):
                assert np.array_equal(batch.sources, batch["obs"][:, 0] >= 1000)
                assert_chunks(batch, n_step)


def test_the_plan_counts_the_steps_of_the_named_fields_only():
    def planned(**options):
        batches = BatchSpec("replay", 4096, n_step=17, **options)
        specs = {"replay": ReplaySpec(ROBOT, 10, episodes=episodes()), "batches": batches}
        return shmbuf.plan(specs).segment_bytes

    each = 16 * 3 * 4 + 17  # the further actions and the mask
    assert planned(along=["action/arm"]) - planned() == pytest.approx(2 * 4096 * each, rel=0.01)


def test_a_group_gives_those_of_its_fields_that_are_picked():
    with one_replay(ROBOT, 20, episodes=episodes()) as (_, replay):
        replay.add(robot_rows(20))
        batch = replay.sample(5, n_step=2, along=["action"], fields=["action/arm", "reward"])
        assert list(batch["action"]) == ["arm"] and batch["action"]["arm"].shape == (5, 2, 3)


def test_chunks_need_no_reward_that_can_be_summed():
    fields = {"action": Field(), "score": Field(dtype="int32"), "done": FLAG}
    rows = {"action": [1, 2, 3], "score": [4, 5, 6], "done": [False, False, True]}
    with one_replay(fields, 3, episodes=episodes(reward=None)) as (_, replay):
        replay.add(rows)
        chunks = replay.sample(50, n_step=2, along=["action"])["action"]
        assert set(map(tuple, chunks.tolist())) == {(1, 2), (2, 3), (3, 0)}
    with one_replay(fields, 3, episodes=episodes(reward="score")) as (_, replay):
        replay.add(rows)
        chunks = replay.sample(50, n_step=2, along=["score"])["score"]
        assert set(map(tuple, chunks.tolist())) == {(4, 5), (5, 6), (6, 0)}
        with pytest.raises(SchemaError, match="float32 or float64"):
            replay.sample(1, n_step=2, along=["action"])


@pytest.mark.usefixtures("no_guard_process")
def test_a_chunk_stops_where_quarantine_stops_the_sum(tmp_path):
    guard = Guard(dump_dir=tmp_path)
    with one_replay(STEP_FIELDS, 4, episodes=episodes(), guard=guard) as (_, replay):
        replay.add(steps([1, 2, 3, 4], reward=[3e38, 3e38, 0, 0]))
        batch = replay.sample(100, n_step=3, along=["obs"])
        assert set(map(tuple, batch["obs"].tolist())) == {
            (1, 0, 0),
            (2, 3, 4),
            (3, 4, 0),
            (4, 0, 0),
        }
        assert np.array_equal(batch.mask, batch["obs"] > 0)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("along must be a list of names", {"along": []}),
        ("along must be a list of names", {"along": True}),
        ("along must be a list of names", {"along": b"action"}),
        ("along must name each field by a string", {"along": [("action", "arm")]}),
        ("along must name each field by a string", {"along": [["action"]]}),
        ("along must name fields.*'actoin'.*Did you mean 'action'", {"along": ["actoin"]}),
        ("fields= leaves out", {"along": ["action"], "fields": ["obs"]}),
        ("n_step must be at least 1", {"along": ["action"], "n_step": 0}),
    ],
)
def test_a_bad_along_is_refused(message, options):
    spec, options = ReplaySpec(ROBOT, 10, episodes=episodes()), {"n_step": 2} | options
    with pytest.raises(SchemaError, match=message):
        shmbuf.plan({"replay": spec, "batches": BatchSpec("replay", 4, **options)})
    with (
        shmbuf.allocate(None, {"replay": spec}) as arena,
        pytest.raises(SchemaError, match=message),
    ):
        arena.replay().sample(4, timeout=0, **options)


def test_chunks_need_episodes_and_are_no_sequences():
    with pytest.raises(SchemaError, match="give along or length"):
        BatchSpec("replay", 4, length=3, along=["action"])
    with one_replay(ROBOT, 10) as (_, replay), pytest.raises(SchemaError, match="episodes="):
        replay.sample(4, n_step=2, along=["action"], timeout=0)
