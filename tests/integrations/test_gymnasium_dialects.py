"""Vector envs that are not Gymnasium's own, and envs that stack frames."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import shmbuf
from shmbuf import Episodes, ReplaySpec, SchemaError
from shmbuf.integrations.gymnasium import Recorder, transition_fields

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Clocks(VectorEnv):
    """Env i counts to 2 + i. It declares no mode, and resets at once if it has ``tell``."""

    num_envs = 2
    single_observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Discrete(2)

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


def transitions(envs, **options):
    spec = ReplaySpec(transition_fields(envs), 99, envs_per_writer=2)
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        recorder = Recorder(envs, arena.replay(), **options)
        recorder.reset()
        for _ in range(12):
            recorder.step(np.zeros(2, int))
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


def test_next_step_resets_are_assumed_with_a_warning_that_the_keyword_silences():
    with pytest.warns(UserWarning, match="autoreset_mode="):
        assert transitions(Clocks()) == (17, TRUE)
    assert transitions(Clocks(), autoreset_mode="NextStep") == (17, TRUE)
    with pytest.raises(SchemaError, match="'SameStep'"):
        transitions(Clocks(), autoreset_mode="same")


def test_same_step_resets_without_a_final_observation_are_refused():
    with pytest.warns(UserWarning), pytest.raises(SchemaError, match="reset in the same step"):
        transitions(Clocks(lambda t, over: {}))


def test_a_declared_mode_that_the_envs_contradict_is_named_and_then_refused():
    envs = Clocks(TELLINGS["0.29"])
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    with (
        pytest.warns(UserWarning, match="declare next-step"),
        pytest.raises(SchemaError, match="SameStep"),
    ):
        transitions(envs)
    assert transitions(envs, autoreset_mode="SameStep") == (24, TRUE)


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


def test_no_stack_is_made_up_after_a_reset_of_one_env():
    with pytest.warns(UserWarning, match="rest of their episodes"):
        frames = recorded(stacked_carts("NextStep", "reset"), True, True, stack={"obs": 3})
    whole = recorded(stacked_carts("NextStep", "reset"), False, True)
    assert frames.items() < whole.items() and len(frames) > len(whole) - 20


def test_frames_that_would_come_out_wrong_are_refused_or_warned_of():
    with pytest.raises(SchemaError, match="pad='zero'"):
        recorded(stacked_carts("NextStep", "zero"), True, stack={"obs": 3})
    with pytest.raises(SchemaError, match=r"stack=\{'obs': n\}"):
        recorded(stacked_carts("NextStep", "zero"), True)
    with pytest.raises(SchemaError, match="no stack of frames"):
        recorded(gym.make_vec("CartPole-v1", 2), True, stack={"obs": 4})
    with pytest.warns(UserWarning, match="stack of stacks"):
        recorded(stacked_carts("NextStep", "zero"), False, stack={"obs": 3})


def test_envs_that_answer_in_any_order_are_refused():
    with pytest.raises(SchemaError, match="batch_size=num_envs"):
        recorded(ataris("NextStep", batch_size=1), False)
