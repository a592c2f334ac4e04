"""The recorder on SuperSuit's and MO-Gymnasium's own vector envs."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shmbuf
from shmbuf import Episodes, Field, ReplaySpec, SchemaError
from shmbuf.integrations.gymnasium import Recorder, transition_fields

pettingzoo = pytest.importorskip("pettingzoo")
supersuit = pytest.importorskip("supersuit")
mo_gymnasium = pytest.importorskip("mo_gymnasium")


class Race(pettingzoo.ParallelEnv):
    """Two agents, each of which observes its number and the time, for three steps."""

    render_mode = None

    def __init__(self):
        self.metadata, self.possible_agents = {"name": "race"}, ["a", "b"]

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def for_each(self, make):
        return {agent: make(number) for number, agent in enumerate(self.possible_agents)}

    def observe(self):
        return self.for_each(lambda number: np.float32([number, self.time]))

    def reset(self, seed=None, options=None):
        self.agents, self.time = self.possible_agents[:], 0
        return self.observe(), self.for_each(lambda _: {})

    def step(self, actions):
        self.time += 1
        ends = self.for_each(lambda _: False), self.for_each(lambda _: self.time == 3)
        return self.observe(), self.for_each(float), *ends, self.for_each(lambda _: {})


def arena_for(envs, **fields):
    options = {"envs_per_writer": envs.num_envs, "episodes": Episodes()}
    spec = ReplaySpec(transition_fields(envs) | fields, 999, **options)
    return shmbuf.allocate(None, {"replay": spec})


def play(envs, replay, steps):
    """Returns the reward of each row, by its id."""
    recorder = Recorder(envs, replay)
    recorder.reset(seed=0)
    recorder.single_action_space.seed(0)
    actions = ([recorder.single_action_space.sample()] * envs.num_envs for _ in range(steps))
    return np.concatenate([recorder.step(np.array(action))[1] for action in actions])


@pytest.mark.parametrize(("copies", "processes"), [(0, 0), (2, 0), (2, 2)])
def test_supersuits_agents_are_recorded_as_envs(copies, processes):
    envs = supersuit.pettingzoo_env_to_vec_env_v1(Race())
    if copies:
        envs = supersuit.concat_vec_envs_v1(envs, copies, processes)
    assert transition_fields(envs)["obs"] == Field(2)
    with arena_for(envs) as arena:
        play(envs, arena.replay(), 9)
        (rows,) = arena.replay().export()
    envs.close()
    agents, times = rows.ids % 2, rows.ids // envs.num_envs % 3
    assert len(agents) == 9 * envs.num_envs
    np.testing.assert_array_equal(rows["obs"], np.c_[agents, times])
    np.testing.assert_array_equal(rows["next_obs"], np.c_[agents, times + 1])
    np.testing.assert_array_equal(rows["reward"], agents)
    np.testing.assert_array_equal(rows["truncated"], times == 2)


def test_a_pettingzoo_env_is_told_of_supersuit():
    with pytest.raises(SchemaError, match="pettingzoo_env_to_vec_env_v1"):
        transition_fields(Race())


def treasure_hunt():
    return mo_gymnasium.make("deep-sea-treasure-v0")


def treasure_hunts():
    return mo_gymnasium.wrappers.vector.MOSyncVectorEnv([treasure_hunt] * 2)


def test_each_objective_has_its_own_reward_and_n_step_return():
    envs = mo_gymnasium.wrappers.vector.MORecordEpisodeStatistics(treasure_hunts())
    assert transition_fields(envs) == transition_fields(treasure_hunt())
    with arena_for(envs) as arena:
        rewards = play(envs, arena.replay(), 100)
        (rows,) = arena.replay().export()
        batch = arena.replay(seed=0).sample(300, n_step=2, gamma=0.5)
    assert rows["terminated"].sum() > 4 and (rows["reward"][:, 1] == -1).all()
    np.testing.assert_array_equal(rows["reward"], rewards[rows.ids])
    second = np.r_[rewards, np.zeros((2, 2))][batch.ids + 2] * (batch.discounts < 0.5)[:, None]
    np.testing.assert_allclose(batch["reward"], rewards[batch.ids] + 0.5 * second, rtol=1e-6)


def test_objectives_that_a_wrapper_sums_are_one_reward():
    one = mo_gymnasium.wrappers.LinearReward(treasure_hunt(), np.ones(2))
    assert transition_fields(one)["reward"] == Field()
    envs = gym.wrappers.vector.TransformReward(treasure_hunts(), lambda reward: reward.sum(1))
    with arena_for(envs) as arena, pytest.raises(SchemaError, match=r"'reward': Field\(\(\)\)"):
        play(envs, arena.replay(), 1)
    with arena_for(envs, reward=Field()) as arena:
        rewards = play(envs, arena.replay(), 1)
        assert arena.replay().get([0, 1])["reward"].tolist() == rewards.tolist()
