import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import shmbuf
from shmbuf import Episodes, Field, Pacing, ReplaySpec, SchemaError
from shmbuf.integrations.gymnasium import Recorder, fields_of, transition_fields, values_of

LENGTHS = (1, 3, 4)
every_mode = pytest.mark.parametrize("mode", list(AutoresetMode), ids=lambda mode: mode.name)


class Counter(gym.Env):
    """Observes its episode's length, number and step. Odd ones terminate, even ones time out."""

    observation_space = spaces.Dict(
        length=spaces.Discrete(9),
        clock=spaces.Tuple((spaces.Discrete(999), spaces.Box(0, 9, (1,)))),
    )
    action_space = spaces.Tuple((spaces.Discrete(999), spaces.Box(-9, 9, (2,))))

    def __init__(self, length):
        self.length, self.episode = length, -1

    def observe(self):
        return {"length": self.length, "clock": (self.episode, np.float32([self.time]))}

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        action[1][:] = 0  # as an env that clips in place does
        self.time += 1
        ends, odd = self.time == self.length, self.episode % 2 == 1
        return self.observe(), 1.0, ends and odd, ends and not odd, {}


def counters(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, lengths=LENGTHS):
    makers = [lambda length=length: Counter(length) for length in lengths]
    options = {"context": "fork"} if kind is AsyncVectorEnv else {}  # which starts at once
    return kind(makers, autoreset_mode=mode, copy=False, **options)


def arena_for(envs, extra=None, **options):
    options = {"envs_per_writer": envs.num_envs, "episodes": Episodes(), **options}
    spec = ReplaySpec(transition_fields(envs) | (extra or {}), 999, **options)
    return shmbuf.allocate(None, {"replay": spec})


def actions(envs, number=0):
    return np.full(envs.num_envs, number), np.ones((envs.num_envs, 2), np.float32)


def play(envs, steps, mode=AutoresetMode.NEXT_STEP):
    envs.reset()
    for number in range(steps):
        _, _, terminated, truncated, _ = envs.step(actions(envs, number))
        if mode is AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            envs.reset(options={"reset_mask": ended})


def assert_true_transitions(rows, n_step=1):
    obs, next_obs = rows["obs"], rows["next_obs"]
    steps = next_obs["clock"]["1"][:, 0] - obs["clock"]["1"][:, 0]
    ends = next_obs["clock"]["1"][:, 0] == obs["length"]
    assert set(steps) == set(range(1, n_step + 1))
    assert (rows["reward"] == steps).all()
    assert (next_obs["clock"]["0"] == obs["clock"]["0"]).all()
    assert (next_obs["length"] == obs["length"]).all()
    assert (rows["terminated"] == ends & (obs["clock"]["0"] % 2 == 1)).all()
    assert (rows["truncated"] == ends & (obs["clock"]["0"] % 2 == 0)).all()
    assert (rows["action"]["1"] == 1).all()


@pytest.mark.parametrize(
    ("space", "fields"),
    [
        (spaces.Box(0, 255, (4, 5, 3), np.uint8), Field((4, 5, 3), "uint8")),
        (spaces.Box(-np.inf, np.inf, (), np.float64), Field((), "float64")),
        (spaces.Discrete(3, start=-1), Field((), "int64")),
        (spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32), Field((2, 2), "int32")),
        (spaces.MultiBinary([2, 3]), Field((2, 3), "int8")),
        (spaces.Dict({7: spaces.MultiBinary(2)}), {"7": Field(2, "int8")}),
        (
            Counter.observation_space,
            {"length": Field((), "int64"), "clock": {"0": Field((), "int64"), "1": Field(1)}},
        ),
    ],
)
def test_a_fixed_size_space_gives_fields_that_hold_its_members(space, fields):
    assert fields_of(space) == fields
    row = {"x": values_of(space, space.sample())}
    with shmbuf.allocate(None, {"replay": ReplaySpec({"x": fields}, 4)}) as arena:
        arena.replay().add_one(row)
        stored = arena.replay().sample(1)

    def first(tree):
        return {k: first(v) for k, v in tree.items()} if hasattr(tree, "items") else tree[0]

    np.testing.assert_equal(first(stored), row)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
        spaces.Dict(),
    ],
)
def test_a_space_without_a_fixed_size_is_refused_by_its_path(space):
    with pytest.raises(SchemaError, match=r"at 'goal/1'.*fixed size"):
        fields_of(spaces.Dict(goal=spaces.Tuple((spaces.Discrete(2), space))))


def test_a_value_that_lacks_a_part_is_refused():
    with pytest.raises(SchemaError, match="has no part 'clock'"):
        values_of(Counter.observation_space, {"length": 1})


def test_one_env_and_a_vector_of_them_have_the_same_fields():
    assert transition_fields(Counter(1)) == transition_fields(counters())


@every_mode
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_every_real_step_is_stored_with_its_own_next_observation(mode, kind):
    with arena_for(envs := counters(mode, kind)) as arena:
        play(Recorder(envs, arena.replay()), 20, mode)
        (rows,) = arena.replay().export()
    envs.close()
    assert_true_transitions(rows)
    for length in LENGTHS:
        resets = range(length, 20, length + 1) if mode is AutoresetMode.NEXT_STEP else ()
        numbers = rows["action"]["0"][rows["obs"]["length"] == length]
        assert list(numbers) == [number for number in range(20) if number not in resets]


@every_mode
@pytest.mark.parametrize("store_once", [False, True])
def test_n_step_returns_stay_within_an_episode(mode, store_once):
    envs = counters(mode)
    with arena_for(envs, episodes=Episodes(store_once=store_once)) as arena:
        play(Recorder(envs, arena.replay()), 20, mode)
        assert_true_transitions(arena.replay(seed=0).sample(500, n_step=3, gamma=1), 3)


@every_mode
@pytest.mark.parametrize("masked", [False, True])
def test_no_window_spans_a_reset_in_the_midst_of_an_episode(mode, masked):
    with arena_for(envs := counters(mode, lengths=(5, 5))) as arena:
        envs = Recorder(envs, arena.replay())
        play(envs, 2)
        envs.reset(options={"reset_mask": np.array([True, False])} if masked else None)
        envs.step(actions(envs))
        envs.step(actions(envs))
        assert_true_transitions(arena.replay(seed=0).sample(200, n_step=2, gamma=1), 2)


@every_mode
@pytest.mark.parametrize("store_once", [False, True])
def test_recorders_share_a_pool_as_they_write(mode, store_once):
    episodes = Episodes(store_once=store_once, mean_length=1)
    with arena_for(counters(), writers=4, pooled=True, episodes=episodes) as arena:
        for lane, steps in [(0, 200), (3, 280)]:
            play(Recorder(counters(mode), arena.replay(lane=lane)), steps, mode)
        assert_true_transitions(rows := arena.replay(seed=0).sample(3000, n_step=3, gamma=1), 3)
    assert (rows.ids % 4 == 3).mean() == pytest.approx(280 * 3 / 999, abs=0.03)


def test_a_reset_after_an_episodes_end_leaves_no_step_to_drop():
    with arena_for(envs := counters(lengths=(2,))) as arena:
        envs = Recorder(envs, arena.replay())
        play(envs, 2)
        play(envs, 2)
        assert len(arena.replay()) == 4


def test_final_observations_are_found_in_a_list_of_infos():
    envs = gym.wrappers.vector.DictInfoToList(counters(AutoresetMode.SAME_STEP))
    with arena_for(envs) as arena:
        play(Recorder(envs, arena.replay()), 9)
        assert_true_transitions(*arena.replay().export())


def test_a_natively_vectorised_env_is_recorded():
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    with arena_for(envs) as arena:
        envs = Recorder(envs, arena.replay())
        envs.reset(seed=0)
        for _ in range(40):
            envs.step(np.ones(4, int))
        (rows,) = arena.replay().export()
    assert rows["terminated"].sum() > 8
    position, speed = rows["obs"][:, 0], rows["obs"][:, 1]
    np.testing.assert_allclose(rows["next_obs"][:, 0], position + 0.02 * speed, atol=1e-6)


def test_extra_fields_are_stored_and_checked_before_the_envs_move():
    with arena_for(envs := counters(), {"log_prob": Field()}) as arena:
        envs = Recorder(envs, arena.replay())
        envs.reset()
        with pytest.raises(SchemaError, match="missing 'log_prob'"):
            envs.step(actions(envs))
        envs.step(actions(envs), {"log_prob": [-1.0, -2.0, -3.0]})
        (rows,) = arena.replay().export()
    assert list(rows["log_prob"]) == [-1, -2, -3]
    assert not rows["obs"]["clock"]["1"].any()


def test_a_step_that_timed_out_is_finished_by_the_next_call():
    envs = counters(lengths=(9,))
    with arena_for(envs, pacing=Pacing(samples_per_insert=1, tolerance=1)) as arena:
        envs = Recorder(envs, arena.replay(), timeout=0)
        with pytest.raises(shmbuf.Timeout):
            play(envs, 3)
        arena.replay().sample(1)
        obs, *_ = envs.step(actions(envs, 77))
        (rows,) = arena.replay().export()
    assert obs["clock"][1] == 3
    assert list(rows["action"]["0"]) == [0, 1, 2]
    assert_true_transitions(rows)


def test_no_window_spans_a_step_that_the_buffer_refused():
    with arena_for(envs := counters(lengths=(9,))) as arena:
        envs = Recorder(envs, arena.replay())
        envs.reset()
        envs.step(actions(envs))
        with pytest.raises(SchemaError, match="action/0"):
            envs.step(actions(envs, 0.5))
        envs.step(actions(envs))
        assert_true_transitions(arena.replay(seed=0).sample(50, n_step=2, gamma=1))


def test_a_recorder_that_cannot_work_is_refused_at_once():
    with arena_for(counters()) as arena:
        with pytest.raises(SchemaError, match="make_vec"):
            Recorder(Counter(1), arena.replay())
        with pytest.raises(SchemaError, match="envs_per_writer=6"):
            Recorder(counters(lengths=LENGTHS * 2), arena.replay())
        with pytest.raises(SchemaError, match="transition_fields"):
            Recorder(gym.make_vec("Pendulum-v1", 3), arena.replay())
        with pytest.raises(gym.error.ResetNeeded):
            Recorder(counters(), arena.replay()).step(None)
