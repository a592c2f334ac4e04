"""What users do with the stock buffer besides sampling, and stacks of frames."""

import copy
import gc
import importlib
import inspect
import os
import pickle
import shutil
import sys

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import gymnasium
from gymnasium import spaces
from processes import eventually
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack
from test_sb3 import LINE, PUSH, Counter, assert_alike, collected, counters, distinct, small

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
    if kind in ("reset", "zero", "reset dict"):

        def stacking_itself():
            env = gymnasium.wrappers.TimeLimit(Counter(as_dict="dict" in kind), 6)
            return gymnasium.wrappers.FrameStackObservation(env, 3, padding_type=kind.split()[0])

        return make_vec_env(stacking_itself, 2, seed=0)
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


@pytest.mark.filterwarnings("ignore:Treating image space")
@pytest.mark.parametrize("size", [400, 60], ids=["filling", "wrapped"])
@pytest.mark.parametrize("kind", ["vector", "picture", "dict", "reset", "zero", "reset dict"])
def test_frames_give_the_stock_transitions_through_resets_and_saving(kind, size):
    stock_class = DictReplayBuffer if "dict" in kind else ReplayBuffer
    ours, stock = (
        model_of(stacked(kind), cls, size, **options).learn(46).learn(54).replay_buffer
        for cls, options in (
            (ShmReplayBuffer, {"frame_stack": 3, "mean_length": 3}),
            (stock_class, {}),
        )
    )
    assert_alike(ours, stock)
    assert_alike(pickle.loads(pickle.dumps(copy.deepcopy(ours))), stock)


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


@pytest.mark.parametrize("kind", ["vector", "reset"])
@pytest.mark.parametrize("options", [{}, {"store_once": True}, {"frame_stack": 3}], ids=str)
def test_a_run_that_goes_on_in_mid_episode_after_a_load_has_the_stock_returns(
    kind, options, tmp_path
):
    def run(buffer_class, **options):
        model = model_of(stacked(kind), buffer_class, **options, **N_STEP).learn(4)
        model.save_replay_buffer(tmp_path / "rows")
        model.load_replay_buffer(tmp_path / "rows")
        return model.learn(30, reset_num_timesteps=False).replay_buffer

    assert_alike(run(ShmReplayBuffer, **options), run(NStepReplayBuffer))


@pytest.mark.parametrize("kind", ["vector", "reset"])
def test_a_buffer_that_begins_in_mid_episode_makes_no_stack_up(kind):
    def run(buffer_class, **options):
        model = model_of(stacked(kind), buffer_class, **options).learn(4)
        model.replay_buffer.reset()
        return rows_of(model.learn(30, reset_num_timesteps=False).replay_buffer)

    ours, stock = run(ShmReplayBuffer, frame_stack=3), run(ReplayBuffer)
    assert ours < stock and len(ours) >= len(stock) - 4


def test_the_first_step_shows_which_axis_has_the_frames():
    def run(buffer_class, **options):  # both of its axes have four values
        def env():
            return gymnasium.wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 4)

        model = collected(make_vec_env(env, 2, seed=0), buffer_class, 120, 100, **options)
        return model.replay_buffer

    assert_alike(copy.copy(run(ShmReplayBuffer, frame_stack=4)), run(ReplayBuffer))


def test_a_padding_of_another_kind_is_refused():
    def env():
        return gymnasium.wrappers.FrameStackObservation(Counter(), 3, padding_type=np.ones(2, "f"))

    with pytest.raises(shmbuf.SchemaError, match=r"padded neither.*leave frame_stack out"):
        model_of(make_vec_env(env, seed=0), ShmReplayBuffer, frame_stack=3).learn(20)


@pytest.mark.parametrize("seed", range(24))
def test_random_runs_give_the_stock_samples_after_every_step(seed):
    """Frames are often zero or unchanged, episodes may last one step, and the buffer is tiny."""
    random = np.random.default_rng(seed)
    n_envs, depth, repeats = random.integers(1, 4), random.integers(2, 5), seed // 4 % 2
    space, size = spaces.Box(0, 9, (depth, 5)), n_envs * random.integers(1, 12)
    options = [{}, {"store_once": True}, {"frame_stack": depth}, {"frame_stack": depth}][seed % 4]
    options |= {"n_steps": random.integers(2, 6), "gamma": 0.9, "compress": seed % 3 == 0}
    ours = ShmReplayBuffer(size, space, PUSH, "cpu", n_envs, **options)
    stock = NStepReplayBuffer(size, space, PUSH, "cpu", n_envs, n_steps=ours.n_steps, gamma=0.9)

    def frames():
        return np.repeat(random.integers(0, 3, (n_envs, 1, 1)), 5, 2).astype("f")

    def first_stacks():
        return np.hstack([np.repeat((first := frames()) * repeats, depth - 1, 1), first])

    obs = first_stacks()
    for _ in range(40):
        later, done = np.hstack([obs[:, 1:], frames()]), random.random(n_envs) < 0.25
        infos = [{"TimeLimit.truncated": ended and random.random() < 0.5} for ended in done]
        step = obs, later, random.random((n_envs, 1)), random.random(n_envs), done, infos
        ours.add(*step)
        stock.add(*step)
        obs = np.where(done[:, None, None], first_stacks(), later)
        if random.random() < 0.08:
            ours = pickle.loads(pickle.dumps(ours))
        assert_alike(ours, stock)


@pytest.mark.parametrize("options", [{"store_once": True}, {"compress": True}], ids=str)
def test_short_episodes_and_noise_cost_none_of_the_buffer_size(options):
    space, random = spaces.Box(0, 1, (2048,)), np.random.default_rng(0)
    ours = ShmReplayBuffer(600, space, PUSH, "cpu", 4, **options)
    stock = ReplayBuffer(600, space, PUSH, "cpu", 4)
    for _ in range(200):
        step = *random.random((2, 4, 2048), "f"), np.zeros(4), np.ones(4), np.ones(4), [{}] * 4
        ours.add(*step)
        stock.add(*step)
    np.testing.assert_array_equal(ours.next_observations, stock.next_observations)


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
    for write in (*writes, "np.add.at(b.rewards, 0, 1)", "b.observations['seen'] = 0"):
        with pytest.raises(ValueError, match="read-only"):
            exec(write, {"b": ours, "np": np})
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours.rewards)), stock.rewards)


def test_assigning_the_cursor_empties_the_buffer_or_is_refused():
    def emptied_and_refilled(kind):
        model = collected(counters(), kind, 20)
        model.replay_buffer.pos, model.replay_buffer.full = 0, False
        return model.learn(6, reset_num_timesteps=False)

    ours, stock = map(emptied_and_refilled, (ShmReplayBuffer, ReplayBuffer))
    assert rows_of(ours.replay_buffer) == rows_of(stock.replay_buffer)
    for name, remedy in (("pos", r"add\(\)"), ("buffer_size", "new"), ("n_envs", "new")):
        setattr(ours.replay_buffer, name, getattr(ours.replay_buffer, name) - 1)
        with pytest.raises(shmbuf.SchemaError, match=f"put back.*{remedy}"):
            ours.replay_buffer.sample(1)
        assert_alike(ours.replay_buffer, stock.replay_buffer)


def test_the_backing_is_passed_on_and_follows_the_loading_model(tmp_path):
    collected(counters(), ShmReplayBuffer, 20).save_replay_buffer(tmp_path / "rows")
    model = collected(counters(), ShmReplayBuffer, 20, backing="anonymous")
    assert model.replay_buffer.arena.backing == "anonymous"
    rows = rows_of(model.replay_buffer)
    model.load_replay_buffer(tmp_path / "rows")
    assert model.replay_buffer.arena.backing == "anonymous" and rows_of(model.replay_buffer) == rows


@pytest.mark.parametrize("buffer_class", [ReplayBuffer, ShmReplayBuffer])
def test_loading_is_sb3s_own_and_needs_no_buffer_beforehand(buffer_class, tmp_path):
    assert inspect.getsourcefile(SAC.load_replay_buffer) == inspect.getsourcefile(SAC.__base__)
    assert not hasattr(SAC.load_replay_buffer, "__wrapped__")
    model = collected(counters(), buffer_class, 10)
    model.save_replay_buffer(tmp_path / "rows")
    del model.replay_buffer
    model.load_replay_buffer(tmp_path / "rows")
    assert type(model.replay_buffer) is buffer_class and model.replay_buffer.size() == 5


def test_a_loaded_model_does_without_the_directories_that_are_gone(tmp_path, shm_dir):
    os.mkdir(directory := f"{shm_dir}/gone")
    options = {"directory": directory, "guard": shmbuf.Guard(dump_dir=tmp_path / "job" / "dumps")}
    saver = collected(counters(), ShmReplayBuffer, 10, **options)
    saver.save(tmp_path / "model")
    saver.save_replay_buffer(tmp_path / "rows")
    saver.replay_buffer.reset()
    os.rmdir(directory)
    (tmp_path / "job").touch()  # so that the dumps' directory cannot be made again
    for with_rows in (True, False):
        model = SAC.load(tmp_path / "model", counters())
        with pytest.warns(UserWarning, match="not here") as caught:
            if with_rows:
                model.load_replay_buffer(tmp_path / "rows")
            buffer = model.learn(4).replay_buffer
        assert sum("not here" in str(warning.message) for warning in caught) == 2
        assert buffer.size() == 2 + 5 * with_rows
    buffer.add(np.ones((2, 2)), np.ones((2, 2)), np.zeros(2), np.nan, False, [{}, {}])
    assert buffer.sample(100).rewards.isfinite().all()
    dump = eventually(lambda: eventually(buffer.arena.guard_events)[0].dump)
    assert dump.is_file()
    shutil.rmtree(dump.parent)
    with pytest.raises(shmbuf.ShmbufError, match="gone"):  # a new model's is a mistake
        collected(counters(), ShmReplayBuffer, 2, directory=directory)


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
    assert_alike(loaded, direct.replay_buffer)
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
    step = np.full((2, 2), 3.0), np.full((2, 2), 4.0), np.arange(12).reshape(2, 2, 3), 1.0, False
    stock.add(*step, [{}, {}])
    ours.add(*step, [{}, {}])
    with pytest.raises(shmbuf.SchemaError, match="done must be true or false"):
        ours.add(*step[:-1], 0.5, [{}, {}])
    assert rows_of(ours) == rows_of(stock)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", 300), ("uint8", 4.5), ("uint8", -1.0), ("int32", np.nan), ("float16", 7e4)],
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
    with pytest.raises(shmbuf.SchemaError, match=r"pass gamma=model\.gamma"):
        ShmReplayBuffer(8, LINE, PUSH, n_steps=3)


def test_an_old_gymnasium_is_named_with_the_version_to_install(monkeypatch):
    monkeypatch.delattr(gymnasium.vector, "AutoresetMode")  # which came with 1.1
    for name in [name for name in sys.modules if name.startswith("shmbuf.integrations.")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=r"pip install 'gymnasium>=1\.1'"):
        importlib.import_module("shmbuf.integrations.sb3")
