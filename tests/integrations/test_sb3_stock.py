"""What users do with the stock buffer besides sampling, and stacks of frames."""

import copy
import gc
import os
import pickle

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import gymnasium
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from test_sb3 import LINE, PUSH, Counter, collected, counters, distinct, small

import shmbuf
from shmbuf.integrations.sb3 import ShmReplayBuffer
from shmbuf.testing import pretend_limits

N_STEP = {"n_steps": 3, "gamma": 0.9}
ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class Screen(Counter):
    """Counter's numbers in a picture with two colours, or in that and a vector."""

    def __init__(self, with_vector):
        super().__init__()
        picture, self.with_vector = spaces.Box(0, 255, (7, 8, 2), np.uint8), with_vector
        self.observation_space = spaces.Dict(seen=picture, count=LINE) if with_vector else picture

    def observe(self):
        count = super().observe()
        picture = np.random.default_rng(int(count[0])).integers(1, 256, (7, 8, 2), np.uint8)
        return {"seen": picture, "count": count} if self.with_vector else picture


def stacked(kind):
    if kind == "vector":
        return VecFrameStack(counters(), 3)
    envs = make_vec_env(lambda: gymnasium.wrappers.TimeLimit(Screen(kind == "dict"), 6), 2, seed=0)
    return VecFrameStack(envs, 3)


def model_of(env, kind, size=400, **options):
    class Blind(BaseFeaturesExtractor):  # the stock one for pictures needs larger ones
        def __init__(self, space):
            super().__init__(space, 1)

    return SAC(
        "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy",
        env,
        buffer_size=size,
        learning_starts=10_000,
        policy_kwargs={"net_arch": [2], "features_extractor_class": Blind},
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        seed=1,
        device="cpu",
    )


def rows_of(buffer):
    return set(map(tuple, distinct(buffer).round(4).tolist()))


@pytest.mark.parametrize("size", [400, 60], ids=["filling", "wrapped"])
@pytest.mark.parametrize("kind", ["vector", "picture", "dict"])
def test_frames_give_the_stock_transitions_through_resets_and_saving(kind, size):
    stock_class = DictReplayBuffer if kind == "dict" else ReplayBuffer
    ours, stock = (
        model_of(stacked(kind), cls, size, **options).learn(46).learn(54).replay_buffer
        for cls, options in (
            (ShmReplayBuffer, {"frame_stack": 3, "mean_length": 3}),
            (stock_class, {}),
        )
    )
    ever = rows_of(model_of(stacked(kind), stock_class).learn(46).learn(54).replay_buffer)
    held, sampled = rows_of(stock), rows_of(ours)
    assert sampled <= ever and len(held - sampled) <= 2  # the newest step
    loaded = rows_of(pickle.loads(pickle.dumps(ours)))
    assert loaded <= ever and len(held - loaded) <= 4 * stock.full


@pytest.mark.parametrize("options", [{}, {"frame_stack": 3, **N_STEP}], ids=str)
def test_compression_changes_no_transition_and_follows_the_loading_model(options, tmp_path):
    def model(**more):
        def env():
            screen = gymnasium.wrappers.TimeLimit(Screen(True), 6)
            return gymnasium.wrappers.TransformObservation(
                screen, lambda obs: {**obs, "seen": obs["seen"][[0] * 7]}, None
            )

        envs = VecFrameStack(make_vec_env(env, 2, seed=0), 3)
        return model_of(envs, ShmReplayBuffer, **options, **more)

    def ratio(buffer):
        return buffer.arena.stats()["replay"].compression_ratio

    plain, packed = model().learn(60), model(compress=True).learn(60).replay_buffer
    assert ratio(packed) > 1.2 and rows_of(packed) == rows_of(plain.replay_buffer)
    assert np.array_equal(packed.observations["seen"], plain.replay_buffer.observations["seen"])
    plain.save_replay_buffer(tmp_path / "rows")
    plain.load_replay_buffer(tmp_path / "rows")
    (converted := model(compress=True)).load_replay_buffer(tmp_path / "rows")
    for loaded in (converted.replay_buffer, pickle.loads(pickle.dumps(packed))):
        assert ratio(loaded) > 1.2 and rows_of(loaded) == rows_of(plain.replay_buffer)


def test_a_run_that_goes_on_in_mid_episode_after_a_load_makes_no_stack_up(tmp_path):
    def run(kind, **options):
        model = model_of(stacked("vector"), kind, **options).learn(4)
        model.save_replay_buffer(tmp_path / "rows")
        model.load_replay_buffer(tmp_path / "rows")
        return rows_of(model.learn(30, reset_num_timesteps=False).replay_buffer)

    ours, stock = run(ShmReplayBuffer, frame_stack=3), run(ReplayBuffer)
    assert ours <= stock and len(ours) >= len(stock) - 8


@pytest.mark.parametrize("options", [{}, {"store_once": True}, {"frame_stack": 3}], ids=str)
def test_td_targets_are_the_stock_buffers(options):
    def targets(buffer):
        batch = buffer.sample(4000)
        values = batch.next_observations @ torch.arange(1.0, 7) / 1000
        found = batch.rewards[:, 0] + (1 - batch.dones[:, 0]) * batch.discounts[:, 0] * values
        return dict(zip(batch.observations[:, 4].tolist(), found.tolist(), strict=True))

    ours = model_of(stacked("vector"), ShmReplayBuffer, mean_length=3, **options, **N_STEP)
    ours = targets(ours.learn(120).replay_buffer)
    # Four steps more, so that its own newest windows are whole.
    stock = targets(
        model_of(stacked("vector"), NStepReplayBuffer, **N_STEP).learn(128).replay_buffer
    )
    differing = [count for count in ours if ours[count] != pytest.approx(stock[count], abs=1e-4)]
    assert len(ours) >= 118 and len(differing) <= 4
    assert all(count % 1000 > 60 for count in differing)


def test_a_million_atari_rows_take_about_seven_gigabytes():
    screen = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    buffer = ShmReplayBuffer(1_000_000, screen, spaces.Discrete(4), frame_stack=4)
    with pretend_limits(memory_limit="1GiB"), pytest.raises(shmbuf.BudgetExceeded) as refusal:
        buffer.arena.close()
    assert 7.0e9 < refusal.value.plan.memory_bytes < 7.4e9


def test_a_frame_stack_that_is_not_the_envs_is_refused():
    for env, depth, said in [
        (stacked("vector"), 4, "not 4 frames"),
        (stacked("vector"), 2, "does not shift"),
        (counters(), 2, "does not shift"),
    ]:
        with pytest.raises(shmbuf.SchemaError, match=f"{said}.*VecFrameStack"):
            model_of(env, ShmReplayBuffer, frame_stack=depth).learn(20)


@pytest.mark.parametrize("steps", [20, 100], ids=["filling", "wrapped"])
@pytest.mark.parametrize("options", [{}, {"store_once": True, "mean_length": 2}], ids=str)
def test_the_stock_arrays_can_be_read(steps, options):
    ours = collected(counters(), ShmReplayBuffer, steps, **options).replay_buffer
    stock = collected(counters(), ReplayBuffer, steps).replay_buffer
    indices = [ours.pos - 1, -1, slice(2, None, 3), (3, 1), ([4, 4, -2], [0, 1, 1]), (..., 0), ()]
    for name in ARRAYS:
        array, wanted = getattr(ours, name), getattr(stock, name)
        assert (array.shape, array.dtype, len(array)) == (wanted.shape, wanted.dtype, 30)
        for index in [*indices, stock.dones == 1]:
            np.testing.assert_array_equal(array[index], wanted[index], strict=True)
        assert (array.max(), np.sum(array), (1 - array).min()) == (
            wanted.max(),
            wanted.sum(),
            (1 - wanted).min(),
        )
    if not options:
        np.testing.assert_array_equal(copy.deepcopy(ours).observations, stock.observations)


def test_the_arrays_have_keys_and_stacks_and_cannot_be_written():
    ours = model_of(stacked("dict"), ShmReplayBuffer, 60, frame_stack=3, mean_length=2)
    ours, stock = (m.learn(70).replay_buffer for m in (ours, model_of(stacked("dict"), None, 60)))
    for key in ("seen", "count"):
        np.testing.assert_array_equal(ours.observations[key], stock.observations[key])
    writes = ("b.rewards[0] = 1", "b.rewards *= 2", "b.rewards = 0", "b.rewards[0][0] = 1")
    for write in (*writes, "np.add.at(b.rewards, 0, 1)"):
        with pytest.raises(ValueError, match="read-only"):
            exec(write, {"b": ours, "np": np})
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours.rewards)), stock.rewards)


def test_assigning_the_cursor_empties_the_buffer_or_is_warned_of():
    def emptied_and_refilled(kind):
        model = collected(counters(), kind, 20)
        model.replay_buffer.pos, model.replay_buffer.full = 0, False
        return model.learn(6, reset_num_timesteps=False)

    ours, stock = map(emptied_and_refilled, (ShmReplayBuffer, ReplayBuffer))
    assert rows_of(ours.replay_buffer) == rows_of(stock.replay_buffer)
    ours.replay_buffer.pos -= 1
    with pytest.warns(UserWarning, match="assigning pos"):
        ours.replay_buffer.sample(1)


def test_the_backing_is_passed_on_and_follows_the_loading_model(tmp_path):
    collected(counters(), ShmReplayBuffer, 20).save_replay_buffer(tmp_path / "rows")
    model = collected(counters(), ShmReplayBuffer, 20, backing="anonymous")
    assert model.replay_buffer.arena.backing == "anonymous"
    rows = rows_of(model.replay_buffer)
    model.load_replay_buffer(tmp_path / "rows")
    assert model.replay_buffer.arena.backing == "anonymous" and rows_of(model.replay_buffer) == rows


def test_a_stock_buffer_that_is_loaded_in_place_of_ours_is_named(tmp_path):
    collected(counters(), ReplayBuffer, 4).save_replay_buffer(tmp_path / "rows")
    with pytest.warns(UserWarning, match="holds a ReplayBuffer.*guard"):
        collected(counters(), ShmReplayBuffer, 2).load_replay_buffer(tmp_path / "rows")


def test_only_false_turns_a_saved_guard_off(tmp_path):
    guard = shmbuf.Guard(mode="halt", dump_dir=tmp_path)
    saver = model_of(stacked("vector"), ShmReplayBuffer, guard=guard).learn(4)
    saver.save_replay_buffer(tmp_path / "rows")
    for given, mode in ((None, "halt"), (False, None)):
        model = model_of(stacked("vector"), ShmReplayBuffer, guard=given)
        model.load_replay_buffer(tmp_path / "rows")
        assert model.replay_buffer.arena.stats().guard.mode == mode


def test_the_loading_models_keywords_replace_the_saved_ones(tmp_path, shm_dir):
    os.mkdir(old := f"{shm_dir}/old")
    saver = model_of(stacked("vector"), ShmReplayBuffer, directory=old).learn(4).learn(40)
    saver.save_replay_buffer(tmp_path / "rows")
    saver.replay_buffer.reset()
    os.rmdir(old)
    os.mkdir(new := f"{shm_dir}/new")
    options = {
        "directory": new,
        "guard": shmbuf.Guard(dump_dir=tmp_path),
        "frame_stack": 3,
        **N_STEP,
    }
    model = model_of(stacked("vector"), ShmReplayBuffer, **options)
    model.load_replay_buffer(tmp_path / "rows")
    loaded = model.replay_buffer
    assert loaded.arena.directory == new and loaded.arena.stats().guard.mode == "quarantine"
    direct = (
        model_of(stacked("vector"), ShmReplayBuffer, frame_stack=3, **N_STEP).learn(4).learn(40)
    )
    # The two differ only in the windows that reach the newest step.
    ours, theirs = rows_of(loaded), rows_of(direct.replay_buffer)
    assert len(ours) == 44 and len(ours - theirs) <= 6
    assert loaded.arena.specs == direct.replay_buffer.arena.specs
    with pytest.warns(UserWarning, match="not here"):
        (plain := model_of(stacked("vector"), ShmReplayBuffer)).load_replay_buffer(
            tmp_path / "rows"
        )
    assert plain.replay_buffer.arena.directory == shm_dir and plain.replay_buffer.size() == 22


@pytest.mark.parametrize("options", [{"store_once": True}, {"frame_stack": 3, **N_STEP}], ids=str)
def test_the_very_first_step_can_be_sampled_when_stored_once(options):
    ours = model_of(stacked("vector"), ShmReplayBuffer, 2, **options).learn(2).replay_buffer
    kind, keywords = (NStepReplayBuffer, N_STEP) if "gamma" in options else (ReplayBuffer, {})
    assert rows_of(ours) == rows_of(
        model_of(stacked("vector"), kind, **keywords).learn(2).replay_buffer
    )


def test_a_guard_covers_the_very_first_step_too(tmp_path):
    guard, obs = shmbuf.Guard(dump_dir=tmp_path), np.ones((2, 2))
    buffer = ShmReplayBuffer(8, LINE, PUSH, "cpu", 2, store_once=True, guard=guard)
    buffer.add(obs, obs, np.zeros(2), [np.nan, 1], [False, False], [{}, {}])
    assert buffer.sample(50).rewards.eq(1).all()


def test_an_array_never_shows_a_step_that_is_not_held(tmp_path):
    buffer = ShmReplayBuffer(8, LINE, PUSH, "cpu", guard=shmbuf.Guard(dump_dir=tmp_path))
    for reward in (1, np.nan, 3):
        buffer.add(np.ones((1, 2)), np.ones((1, 2)), np.zeros(1), [reward], [False], [{}])
    assert buffer.rewards[::2, 0].tolist() == [1, 3, 0, 0]
    with pytest.raises(shmbuf.SchemaError, match=r"step 1 .*quarantine.*export"):
        buffer.rewards[:]


def test_values_are_reshaped_and_cast_as_by_the_stock_buffer():
    pixels, grid = spaces.Box(0, 255, (2,), np.uint8), spaces.Box(-9, 9, (2, 3))
    ours, stock = (kind(8, pixels, grid, "cpu", 2) for kind in (ShmReplayBuffer, ReplayBuffer))
    step = np.full((2, 2), 3.0), np.full((2, 2), 4.5), np.arange(12).reshape(2, 2, 3), 1.0, False
    stock.add(*step, [{}, {}])
    with pytest.warns(UserWarning, match="next_obs: float64 values change"):
        ours.add(*step, [{}, {}])
    assert rows_of(ours) == rows_of(stock)


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint8", 300), ("uint8", -1.0), ("int32", np.nan), ("float16", 7e4)]
)
def test_a_value_outside_the_spaces_dtype_is_refused(dtype, value):
    space = spaces.Box(0, 9, (1,), np.dtype(dtype).type)
    ours = ShmReplayBuffer(8, space, spaces.Discrete(2), "cpu")
    with pytest.raises(shmbuf.SchemaError, match=r"does not fit|too large"):
        ours.add(np.array([[value]]), np.ones((1, 1)), np.ones(1, int), 1.0, False, [{}])
    assert ours.size() == 0


def test_finished_trials_give_their_memory_to_the_next(shm_dir):
    gc.disable()
    try:
        for _ in range(3):
            model = DQN(
                "MlpPolicy",
                "CartPole-v1",
                buffer_size=99,
                replay_buffer_class=ShmReplayBuffer,
                **small(),
            )
            model.itself = model.learn(4)
            assert len(os.listdir(shm_dir)) == 1
    finally:
        gc.enable()


def test_keywords_that_are_misspelt_or_missing_are_named():
    with pytest.raises(TypeError, match="Did you mean 'n_steps'"):
        ShmReplayBuffer(8, LINE, PUSH, n_step=3)
    with pytest.warns(UserWarning, match="give gamma"):
        ShmReplayBuffer(8, LINE, PUSH, n_steps=3)
