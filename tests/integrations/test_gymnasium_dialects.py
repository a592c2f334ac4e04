"""Vector envs that are not Gymnasium's own, and envs that stack frames."""

import inspect
import runpy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import TransformObservation
from inherited import assert_all_decided, inherited_members

import shmbuf
from shmbuf import Episodes, ReplaySpec, SchemaError
from shmbuf.integrations.gymnasium import Recorder, transition_fields

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Clocks(VectorEnv):
    """Env i counts to 2 + i. It declares no mode, and resets at once if it has ``tell``."""

    num_envs = 2
    single_observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Discrete(2)
    observation_space = batch_space(single_observation_space, 2)

    def __init__(self, tell=None, wrap=np.array):
        self.tell, self.wrap = tell, wrap

    def reset(self, *, seed=None, options=None):
        self.t, self.over = np.zeros(2), np.zeros(2, bool)
        return {"t": self.wrap(self.t[:, None])}, {}

    def step(self, actions):
        idle = self.over & (self.tell is None)
        self.t = np.where(idle, 0, self.t + 1)
        self.over, info = self.t == [2, 3], {}
        if self.tell and self.over.any():
            info = self.tell(self.wrap(self.t[:, None].copy()), self.over)
            self.t[self.over] = 0
        rest = map(self.wrap, (1.0 * ~idle, self.over.astype(int), np.zeros(2, bool)))
        return {"t": self.wrap(self.t[:, None])}, *rest, info


TELLINGS = {
    "ManiSkill": lambda t, over: {"final_observation": {"t": t}},
    "0.29": lambda t, over: {
        "final_observation": np.array(
            [{"t": x} if o else None for x, o in zip(t, over, strict=True)]
        )
    },
    "1.x": lambda t, over: {"final_obs": [{"t": x} for x in t]},
    "SB3": lambda t, over: [{"terminal_observation": {"t": x}} for x in t],
}


def transitions(envs, user_resets=False, **options):
    spec = ReplaySpec(transition_fields(envs), 99, envs_per_writer=2)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        recorder = Recorder(envs, arena.replay(), **options)
        recorder.reset()
        for _ in range(12):
            _, _, ended, _, _ = recorder.step(np.zeros(2, int))
            if user_resets and ended.any():
                recorder.reset(options={"env_idx": np.flatnonzero(ended)})
        rows = arena.replay().get(np.arange(24))
    steps = np.c_[rows.ids % 2, rows["obs"]["t"], rows["next_obs"]["t"], rows["terminated"]]
    return len(steps), set(map(tuple, steps.tolist()))


TRUE = {(0, 0, 1, 0), (0, 1, 2, 1), (1, 0, 1, 0), (1, 1, 2, 0), (1, 2, 3, 1)}


@pytest.mark.parametrize("telling", TELLINGS)
def test_a_final_observation_in_info_tells_of_same_step_resets(telling, monkeypatch):
    # ale-py writes its own mode into the dict that all vector envs inherit.
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)
    assert transitions(Clocks(TELLINGS[telling])) == (24, TRUE)


def test_an_env_of_tensors_is_recorded():
    torch = pytest.importorskip("torch")

    def wrap(array):
        return torch.tensor(array, requires_grad=array.dtype.kind == "f")

    assert transitions(Clocks(TELLINGS["ManiSkill"], wrap)) == (24, TRUE)


def test_envs_that_tell_nothing_of_their_resets_need_the_keyword():
    for envs in (Clocks(), Clocks(lambda t, over: {})):
        with pytest.raises(SchemaError, match=r"autoreset_mode='NextStep'.*'final_obs'"):
            transitions(envs)
    assert transitions(Clocks(), autoreset_mode="NextStep") == (17, TRUE)
    with pytest.raises(SchemaError, match="'SameStep'"):
        transitions(Clocks(), autoreset_mode="same")


def test_nothing_is_stored_after_an_end_that_was_not_understood():
    spec = ReplaySpec(transition_fields(Clocks()), 99, envs_per_writer=2)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        recorder = Recorder(Clocks(), arena.replay())
        recorder.reset()
        recorder.step([0, 0])
        for error in (SchemaError, gym.error.ResetNeeded):
            with pytest.raises(error):
                recorder.step([0, 0])
        assert len(arena.replay()) == 2


def test_a_declared_mode_that_the_envs_contradict_is_refused():
    envs = Clocks(TELLINGS["0.29"])
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with pytest.raises(SchemaError, match="autoreset_mode='SameStep' or 'NextStep'"):
        transitions(envs)
    assert transitions(envs, autoreset_mode="SameStep") == (24, TRUE)


def test_a_final_observation_that_its_mask_rules_out_is_missing():
    def tell(t, over):
        return {"final_observation": {"t": 0 * t}, "_final_observation": ~over}

    with pytest.raises(SchemaError, match="final observation is missing"):
        transitions(Clocks(tell), autoreset_mode="SameStep")


class Shifted(VectorWrapper):
    """Adds to the observations in place, and perhaps to the final ones."""

    def __init__(self, envs, by, finals):
        super().__init__(envs)
        self.by, self.finals = by, finals

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return {"t": obs["t"] + self.by}, info

    def step(self, actions):
        obs, *rest, info = self.env.step(actions)
        obs["t"] += self.by
        if self.finals and info:
            info["final_observation"]["t"] += self.by
        return obs, *rest, info


@pytest.mark.parametrize("given", [None, "SameStep"])
def test_a_wrapper_that_passes_over_final_observations_is_named(given, monkeypatch):
    monkeypatch.setattr(VectorEnv, "metadata", {})
    envs = Clocks(TELLINGS["ManiSkill"])
    # This one changes nothing before the second env's episode ends.
    with warnings.catch_warnings(action="ignore"):  # Gymnasium's own, about the missing mode
        clipped = TransformObservation(envs, lambda obs: {"t": obs["t"].clip(0, 2)})
    for wrapped in (clipped, Shifted(envs, 5, finals=False)):
        with pytest.raises(SchemaError, match=f"Look at '{type(wrapped).__name__}'"):
            transitions(wrapped, autoreset_mode=given)
    shifted = {(env, obs + 5, later + 5, end) for env, obs, later, end in TRUE}
    assert transitions(Shifted(envs, 5, finals=True), autoreset_mode=given) == (24, shifted)
    assert transitions(Shifted(envs, 0, finals=False), autoreset_mode=given) == (24, TRUE)
    assert "step" not in vars(envs)


class Simulator(gym.Env):
    """A batch in one `gymnasium.Env`, whose env i counts to 2 + i. It reuses all that it returns.

    With ``resets``, it acts as IsaacLab's envs do, whose info keeps old final observations.
    Without, it acts as ManiSkill's, whose user resets them.
    """

    num_envs = 2
    single_observation_space = Clocks.single_observation_space
    single_action_space = Clocks.single_action_space
    observation_space = batch_space(single_observation_space, 2)
    action_space = batch_space(single_action_space, 2)

    def __init__(self, resets=True, compute_final_obs=True, declares=True):
        self.resets, self.compute_final_obs = resets, compute_final_obs
        mode = {"autoreset_mode": AutoresetMode.SAME_STEP} if resets and declares else {}
        self.metadata = {"render_modes": ["ansi"], **mode}
        self.t, self.over, self.extras = np.zeros((2, 1), np.float32), np.zeros(2, bool), {}
        self.render_mode, self.closings = "ansi", 0

    def reset(self, seed=None, options=None):
        self.t[options["env_idx"] if options else slice(None)] = 0
        return {"t": self.t}, self.extras

    def step(self, action):
        self.t += 1
        self.over[:] = self.t[:, 0] == [2, 3]
        if self.resets and self.over.any():
            if self.compute_final_obs:
                self.extras["final_obs"] = {"t": self.t.copy()}
            self.t[self.over] = 0
        return {"t": self.t}, np.ones((2, 1)), self.over, False, self.extras

    def render(self):
        return "picture"

    def close(self):
        self.closings += 1


@pytest.mark.parametrize("declares", [False, True])
@pytest.mark.parametrize("wrap", [lambda env: env, gym.wrappers.OrderEnforcing])
def test_isaaclabs_batch_is_recorded_if_it_computes_final_observations(wrap, declares):
    assert transitions(wrap(Simulator(declares=declares))) == (24, TRUE)
    with pytest.raises(SchemaError, match="compute_final_obs=True"):
        transitions(wrap(Simulator(compute_final_obs=False, declares=declares)))


def test_an_observation_wrapper_around_isaaclabs_batch_is_named():
    envs = gym.wrappers.TransformObservation(Simulator(), lambda obs: {"t": -obs["t"]}, None)
    with pytest.raises(SchemaError, match="Look at 'TransformObservation'"):
        transitions(envs)


def test_final_observations_that_a_wrapper_gives_are_checked_too():
    class Resetting(gym.Wrapper):
        def step(self, action):
            obs, reward, ended, truncated, _ = self.env.step(action)
            info = {"final_obs": {"t": obs["t"].copy()}}
            obs, _ = self.env.reset(options={"env_idx": ended})
            return obs, reward, ended, truncated, info

    envs = Resetting(Simulator(resets=False))
    assert transitions(envs) == (24, TRUE)
    with pytest.raises(SchemaError, match="Look at 'TransformObservation'"):
        transitions(gym.wrappers.TransformObservation(envs, lambda obs: {"t": -obs["t"]}, None))


def test_maniskills_batch_is_recorded_as_its_user_resets_it():
    envs = gym.wrappers.OrderEnforcing(Simulator(resets=False))
    with pytest.raises(SchemaError, match="'Disabled' if you reset them"):
        transitions(envs)
    with pytest.raises(gym.error.ResetNeeded, match="env_idx"):
        transitions(envs, autoreset_mode="Disabled")
    assert transitions(envs, user_resets=True, autoreset_mode="Disabled") == (24, TRUE)
    envs.unwrapped.auto_reset = False  # as its vector env says
    assert transitions(envs, user_resets=True) == (24, TRUE)


@pytest.mark.parametrize("make", [Simulator, lambda: gym.make_vec("CartPole-v1", 2)])
def test_every_member_that_the_recorder_inherits_is_the_envs_own(make):
    envs = make()
    same = {"observation_space", "action_space", "single_observation_space", "single_action_space"}
    same |= {"num_envs", "metadata", "spec", "render_mode", "unwrapped"}
    same |= {"np_random", "np_random_seed"}
    tried = {"__init__", "reset", "step", "render", "close", "close_extras", "closed", "__repr__"}
    # What those keep their values in, and what never reaches the envs or the buffer.
    inner = {"env", "_np_random", "_np_random_seed", "_metadata", "_add_info", "__del__"}
    inner |= {f"_{name}" for name in same if name.endswith("space")}
    inner |= {"__orig_bases__", "__parameters__"}
    stock = VectorWrapper(gym.make_vec("CartPole-v1", 1))
    assert_all_decided(inherited_members(Recorder, "gymnasium", stock), same | tried | inner, ())

    spec = ReplaySpec(transition_fields(envs), 99, envs_per_writer=2)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        recorder = Recorder(envs, arena.replay())
    recorder.np_random = np.random.default_rng(0)
    assert {name for name in same if getattr(recorder, name) != getattr(envs, name)} == set()
    assert str(envs) in repr(recorder) and not recorder.closed
    recorder.close()
    recorder.close()
    assert recorder.closed == getattr(envs, "closed", True)
    if isinstance(envs, Simulator):
        assert (recorder.render(), envs.closings) == ("picture", 1)


def test_an_old_gymnasium_is_named(monkeypatch):
    monkeypatch.delattr(gym.vector, "AutoresetMode")
    monkeypatch.setattr(gym, "__version__", "0.29.1")
    with pytest.raises(ImportError, match=r"1\.1 or later, and this is 0\.29\.1.*pip install"):
        runpy.run_path(inspect.getfile(Recorder))


def stacked_carts(mode, padding):
    def make():
        env = gym.make("CartPole-v1", max_episode_steps=14)
        return gym.wrappers.FrameStackObservation(env, 3, padding_type=padding)

    return SyncVectorEnv([make] * 3, autoreset_mode=mode)


def ataris(mode, **options):
    vector_env = pytest.importorskip("ale_py.vector_env")
    small = {"img_height": 20, "img_width": 20, "max_num_frames_per_episode": 300}
    return vector_env.AtariVectorEnv(
        "breakout", 2, autoreset_mode=mode, episodic_life=True, stack_num=3, **small, **options
    )


def recorded(envs, single_frame, interrupt=False, pooled=False, **episodes):
    """The 2-step windows that can be sampled after seeded play, by id."""
    fields = transition_fields(envs, single_frame=single_frame)
    episodes = Episodes(mean_length=4, **episodes)
    spec = ReplaySpec(fields, 999, envs_per_writer=envs.num_envs, episodes=episodes, pooled=pooled)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        envs = Recorder(envs, arena.replay())
        envs.reset(seed=0)
        envs.action_space.seed(0)
        for step in range(100):
            if interrupt and step == 5:
                envs.reset(options={"reset_mask": np.arange(envs.num_envs) == 0})
            envs.step(envs.action_space.sample())
        batch = arena.replay(seed=0).sample(6000, n_step=2)
    rows = (
        b"".join(map(np.ndarray.tobytes, map(np.array, row)))
        for row in zip(*batch.values(), strict=True)
    )
    assert batch["terminated"].any()
    return {id_: row for id_, row in zip(batch.ids, rows, strict=True) if id_ < 97 * envs.num_envs}


@pytest.mark.parametrize("store_once", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP], ids=str)
@pytest.mark.parametrize(("padding", "pad"), [("reset", "repeat"), ("zero", "zero")])
def test_single_frames_give_the_stacks_that_the_env_gave(padding, pad, mode, store_once):
    envs = stacked_carts(mode, padding)
    frames = recorded(envs, True, stack={"obs": 3}, pad=pad, store_once=store_once)
    assert frames == recorded(stacked_carts(mode, padding), False)


@pytest.mark.parametrize(("mode", "store_once"), [("NextStep", False), ("SameStep", True)])
def test_single_frames_give_the_stacks_that_ale_py_gave(mode, store_once):
    frames = recorded(ataris(mode), True, stack={"obs": 3}, pad="zero", store_once=store_once)
    assert frames == recorded(ataris(mode), False)


def test_single_frames_give_the_same_stacks_across_a_pools_blocks():
    options = {"pooled": True, "stack": {"obs": 3}, "store_once": True}
    frames = recorded(stacked_carts("SameStep", "reset"), True, **options)
    assert frames == recorded(stacked_carts("SameStep", "reset"), False)


def test_a_reset_of_one_env_that_would_cost_the_others_their_stacks_is_refused():
    with pytest.raises(SchemaError, match="reset all the envs"):
        recorded(stacked_carts("NextStep", "reset"), True, True, stack={"obs": 3})


def test_an_observation_that_only_has_the_shape_of_a_stack_is_stacked():
    def make():
        return gym.wrappers.ReshapeObservation(gym.make("CartPole-v1"), (2, 2))

    assert recorded(SyncVectorEnv([make]), False, stack={"obs": 2})


def test_frames_that_would_come_out_wrong_are_refused():
    with pytest.raises(SchemaError, match="pad='zero'"):
        recorded(stacked_carts("NextStep", "zero"), True, stack={"obs": 3})
    with pytest.raises(SchemaError, match=r"stack=\{'obs': n\}"):
        recorded(stacked_carts("NextStep", "zero"), True)
    with pytest.raises(SchemaError, match="no stack of frames"):
        recorded(gym.make_vec("CartPole-v1", 2), True, stack={"obs": 4})
    with pytest.raises(SchemaError, match="stack of stacks"):
        recorded(stacked_carts("NextStep", "zero"), False, stack={"obs": 3})


def test_envs_that_answer_in_any_order_are_refused():
    with pytest.raises(SchemaError, match="batch_size=num_envs"):
        recorded(ataris("NextStep", batch_size=1), False)
