import copy
import gc
import io
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

import gymnasium
import torch
from elastic_kit import vise
from gymnasium import spaces
from heap_kit import peak_bytes
from processes import eventually
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import shmbuf
from shmbuf.buffers.replay.storage import ReplayStorage
from shmbuf.integrations.sb3 import ShmReplayBuffer
from shmbuf.testing import pretend_limits

GOLDEN = Path(__file__).with_name("golden") / "sb3_buffer_v1.pkl"
LINE = spaces.Box(-1e6, 1e6, (2,))
PUSH = spaces.Box(-1, 1, (1,), np.float64)


def small():
    return {"policy_kwargs": {"net_arch": [8]}, "batch_size": 16, "device": "cpu"}


class Counter(gymnasium.Env):
    """Never shows an observation twice. Episodes last 3 to 8 steps, and are cut at 6."""

    def __init__(self, as_dict=False, discrete=False):
        self.observation_space = LINE
        if as_dict:
            image = spaces.Box(0, 255, (2, 3), np.uint8)
            self.observation_space = spaces.Dict(count=LINE, mood=spaces.Discrete(3), seen=image)
        self.action_space = spaces.Discrete(3) if discrete else PUSH
        self.as_dict, self.count = as_dict, None

    def observe(self):
        self.count += 1
        count = np.array([self.count, self.left], np.float32)
        if not self.as_dict:
            return count
        return {"count": count, "mood": self.count % 3, "seen": np.full((2, 3), self.left, "u1")}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = self.count or 1000 * seed
        self.left = self.np_random.integers(3, 9)
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        return self.observe(), self.np_random.normal() ** 3, self.left == 0, False, {}


def counters(n_envs=2, **options):
    return make_vec_env(
        lambda: gymnasium.wrappers.TimeLimit(Counter(**options), 6), n_envs=n_envs, seed=0
    )


def collected(env, buffer_class, steps=100, buffer_size=60, **options):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    algorithm = DQN if isinstance(env.action_space, spaces.Discrete) else SAC
    model = algorithm(
        policy,
        env,
        buffer_size=buffer_size,
        learning_starts=10_000,
        replay_buffer_class=buffer_class,
        replay_buffer_kwargs=options,
        seed=1,
        **small(),
    )
    return model.learn(steps)


def tensors_of(samples):
    flat = {}
    for name, value in samples._asdict().items():
        parts = value if isinstance(value, dict) else {} if value is None else {"": value}
        flat |= {f"{name}/{key}": parts[key] for key in sorted(parts)}
    return flat


def distinct(buffer, env=None):
    """Every transition that the buffer can give, as a row of numbers, in a fixed order."""
    columns = [t.reshape(3000, -1).double() for t in tensors_of(buffer.sample(3000, env)).values()]
    rows = {row.tobytes(): row for row in torch.cat(columns, 1).numpy()}
    return np.array(sorted(rows.values(), key=np.ndarray.tolist))


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    torch.testing.assert_close(tensors_of(ours), tensors_of(stock), rtol=0, atol=0)


def assert_same_draws(ours, stock, env=None):
    samples = []
    for buffer in (ours, stock):
        np.random.seed(0)
        samples.append(buffer.sample(500, env))
    assert_same(*samples)


def assert_alike(ours, stock, env=None):
    assert (ours.size(), ours.pos, ours.full) == (stock.size(), stock.pos, stock.full)
    assert_same_draws(ours, stock, env)


@pytest.mark.parametrize("steps", [40, 100], ids=["filling", "wrapped"])
@pytest.mark.parametrize(
    ("stock_class", "env_options", "options"),
    [
        (ReplayBuffer, {}, {}),
        (ReplayBuffer, {"discrete": True, "n_envs": 1}, {}),
        (ReplayBuffer, {}, {"handle_timeout_termination": False}),
        (DictReplayBuffer, {"as_dict": True}, {}),
        (NStepReplayBuffer, {}, {"n_steps": 3, "gamma": 0.9}),
        (NStepReplayBuffer, {}, {"n_steps": 4, "gamma": 1.0}),
    ],
)
def test_gives_the_stock_buffers_transitions(stock_class, env_options, options, steps):
    ours, stock = (
        collected(counters(**env_options), kind, steps, **options).replay_buffer
        for kind in (ShmReplayBuffer, stock_class)
    )
    assert_alike(ours, stock)


@pytest.mark.parametrize(
    ("stock_class", "as_dict", "options"),
    [
        (ReplayBuffer, False, {}),
        (DictReplayBuffer, True, {}),
        (NStepReplayBuffer, False, {"n_steps": 3, "gamma": 0.9}),
    ],
)
def test_normalizes_and_clips_as_the_stock_buffer_does(stock_class, as_dict, options):
    def model(kind):
        keys = ["count"] if as_dict else None
        env = VecNormalize(counters(as_dict=as_dict), clip_reward=0.2, norm_obs_keys=keys)
        return collected(env, kind, **options)

    ours, stock = model(ShmReplayBuffer), model(stock_class)
    assert_alike(ours.replay_buffer, stock.replay_buffer, stock.get_vec_normalize_env())


def test_a_time_limit_is_not_a_termination():
    batch = collected(counters(), ShmReplayBuffer).replay_buffer.sample(3000)
    assert torch.equal(batch.dones[:, 0] == 1, batch.next_observations[:, 1] == 0)
    assert torch.equal(batch.next_observations[:, 0], batch.observations[:, 0] + 1)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(5), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(4)], ids=str
)
def test_discrete_spaces_have_the_stock_shapes(space):
    space.seed(0)
    buffers = [kind(8, space, space, "cpu", n_envs=2) for kind in (ShmReplayBuffer, ReplayBuffer)]
    for step in range(3):
        obs, action = (np.array([s.sample(), s.sample()]) for s in (space, buffers[0].action_space))
        for buffer in buffers:
            buffer.add(obs, obs[::-1], action, np.array([step, -step]), np.zeros(2), [{}, {}])
    assert_alike(*buffers)


def assert_returns_stay_in_one_episode(buffer):
    batch = buffer.sample(3000)
    steps = torch.round(torch.log(batch.discounts[:, 0]) / np.log(buffer.gamma))
    assert set(steps.tolist()) == {1, 2, 3}
    assert torch.equal(batch.next_observations[:, 0] - batch.observations[:, 0], steps)


def test_no_return_spans_the_reset_of_a_second_learn_even_after_saving():
    model = (
        collected(counters(), ShmReplayBuffer, steps=4, n_steps=3, gamma=0.99).learn(4).learn(20)
    )
    assert_returns_stay_in_one_episode(model.replay_buffer)
    assert_returns_stay_in_one_episode(pickle.loads(pickle.dumps(model.replay_buffer)))


def test_store_once_halves_the_memory_and_keeps_final_observations():
    image = spaces.Box(0, 255, (1, 40, 40), np.uint8)
    both, once = (
        shmbuf.plan(ShmReplayBuffer(20_000, image, PUSH, store_once=once).arena.specs).segment_bytes
        for once in (False, True)
    )
    assert once < 0.6 * both
    ours = collected(counters(), ShmReplayBuffer, 60, 5000, store_once=True).replay_buffer
    stock = collected(counters(), ReplayBuffer, 60, 5000).replay_buffer
    assert_alike(ours, stock)
    assert_alike(copy.deepcopy(ours), stock)


@pytest.mark.parametrize(
    ("as_dict", "options"), [(False, {"n_steps": 3, "gamma": 0.99}), (True, {})]
)
def test_a_run_resumes_from_its_files(tmp_path, shm_dir, as_dict, options):
    model = collected(counters(as_dict=as_dict), ShmReplayBuffer, **options)
    before = distinct(model.replay_buffer)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    del model
    gc.collect()
    model = SAC.load(tmp_path / "model", counters(as_dict=as_dict), learning_starts=0)
    assert os.listdir(shm_dir) == []  # the old arena is gone, and loading a model takes none
    model.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(distinct(model.replay_buffer), before)
    assert (model.replay_buffer.pos, model.replay_buffer.full) == (20, True)
    model.learn(4, reset_num_timesteps=False)
    assert model.replay_buffer.pos == 22


def test_saving_and_loading_take_no_second_copy(tmp_path):
    buffer = ShmReplayBuffer(512, spaces.Box(0, 1, (1 << 14,)), PUSH, "cpu", n_envs=8)
    obs = np.ones((8, 1 << 14), np.float32)
    for step in range(64):
        buffer.add(obs * step, obs, np.zeros(8), np.zeros(8), np.zeros(8), [{}] * 8)

    def save_and_load():
        with open(tmp_path / "buffer.pkl", "w+b") as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
            assert file.tell() > 64 << 20
            file.seek(0)
            assert pickle.load(file).arena.replay().get([511])["obs"].min() == 63

    assert peak_bytes(save_and_load) < 24 << 20


def test_a_save_to_a_tmpfs_stops_before_the_memory_limit_and_gives_its_memory_back(shm_dir):
    model = collected(counters(), ShmReplayBuffer, steps=2)
    buffer = model.replay_buffer = ShmReplayBuffer(192, spaces.Box(0, 1, (1 << 14,)), PUSH, "cpu")
    for _ in range(192):  # 24 MiB
        buffer.add(np.ones((1, 1 << 14)), np.ones((1, 1 << 14)), np.zeros(1), [0], [False], [{}])
    path = Path(shm_dir, "buffer.pkl")
    with (
        pretend_limits(memory_limit="100MiB", memory_used="80MiB"),
        pytest.raises(shmbuf.ShmbufError, match=r"buffer\.pkl: that directory is in memory"),
    ):
        model.save_replay_buffer(path)
    assert path.stat().st_blocks * 512 < 1 << 20
    with pretend_limits(memory_limit="100MiB", memory_used="68MiB"):
        model.save_replay_buffer(path)
        model.save_replay_buffer(in_memory := io.BytesIO())
    assert path.read_bytes() == in_memory.getvalue()
    model.load_replay_buffer(path)
    assert model.replay_buffer.size() == 192
    path.unlink()


@pytest.mark.parametrize("options", [{}, {"n_steps": 3, "store_once": True}], ids=str)
def test_the_stats_count_the_transitions_sampled(options):
    buffer = collected(counters(), ShmReplayBuffer, **options).replay_buffer
    buffer.sample(0), buffer.sample(50), buffer._get_samples(np.arange(7)), buffer.rewards[:5]
    assert buffer.arena.stats()["replay"].read == 57


def golden_buffer():
    buffer = ShmReplayBuffer(8, LINE, PUSH, "cpu", n_steps=2, gamma=0.5)
    for step in range(3):
        obs = np.full((1, 2), step)
        buffer.add(obs, obs + 1, np.zeros(1), np.ones(1), np.array([step == 2]), [{}])
    return buffer


@pytest.mark.skipif(np.__version__ == "1.26.0", reason="it cannot read NumPy 2's pickles")
def test_reads_a_file_of_the_first_version():
    assert distinct(pickle.loads(GOLDEN.read_bytes())).tolist() == [
        [0, 0, 0, 2, 2, 0, 1.5, 0.25],
        [1, 1, 0, 3, 3, 1, 1.5, 0.25],
        [2, 2, 0, 3, 3, 1, 1.0, 0.5],
    ]


def test_a_damaged_file_is_refused():
    saved = pickle.dumps(golden_buffer())
    three = np.float32(3).tobytes()[::-1] * 2  # the last next_obs, as a pickled integer holds it
    assert saved.count(three) == 1
    with pytest.raises(shmbuf.CorruptSegment, match="damaged"):
        pickle.load(io.BytesIO(saved.replace(three, bytes(8))))


def test_what_does_not_fit_is_refused_with_a_size_that_does(shm_dir):
    with pretend_limits(memory_limit="64MiB", memory_used="40MiB"):
        with pytest.raises(shmbuf.BudgetExceeded, match="buffer_size=1000000 does not fit") as no:
            collected(counters(), ShmReplayBuffer, buffer_size=1_000_000, n_steps=3, gamma=0.99)
        assert os.listdir(shm_dir) == []
        size = int(re.search(r"buffer_size=(\d+) would", str(no.value))[1])
        model = collected(counters(), ShmReplayBuffer, buffer_size=size, n_steps=3, gamma=0.99)
        assert model.replay_buffer.size() == 50 and size > 100_000


def test_a_saved_buffer_that_does_not_fit_is_refused_too():
    saved = pickle.dumps(golden_buffer())
    with pretend_limits(memory_limit="1MiB"), pytest.raises(shmbuf.BudgetExceeded):
        pickle.loads(saved)


@pytest.mark.parametrize("options", [{}, {"store_once": True, "n_steps": 3, "gamma": 0.9}])
def test_an_elastic_buffer_yields_and_is_saved_without_its_callback(options):
    wide, calls = spaces.Box(-1e6, 1e6, (4096,)), []
    elastic = {"min_capacity": 50, "max_bytes": "64MiB", "cushion": "8MiB"}
    with vise() as limit:
        buffer = ShmReplayBuffer(
            10**6, wide, PUSH, on_low_memory=lambda limit: calls.append(limit), **elastic, **options
        )
        for step in range(600):
            obs = np.full((1, 4096), step, "f")
            buffer.add(obs, obs + 1, np.zeros((1, 1)), np.ones(1), np.zeros(1), [{}])
        assert len(buffer.arena.replay("replay")) >= 599
        limit.set(1 << 20)
        eventually(lambda: calls)
    for each in (buffer, pickle.loads(pickle.dumps(buffer))):
        spec, samples = each.arena.specs["replay"], each.sample(2000)
        assert (spec.min_capacity, spec.max_bytes) == (50, 64 << 20)
        assert each._steps.options.cushion == "8MiB"
        assert 400 < samples.observations.min() <= 552 and samples.observations.max() >= 598
        assert (samples.next_observations > samples.observations).all()


def test_a_guard_keeps_a_nan_from_the_learner():
    buffer = ShmReplayBuffer(8, LINE, PUSH, "cpu", guard=shmbuf.Guard())
    for reward in (1, np.nan):
        buffer.add(np.ones((1, 2)), np.ones((1, 2)), np.zeros(1), [reward], [False], [{}])
    assert buffer.sample(100).rewards.eq(1).all()
    assert eventually(buffer.arena.guard_events)[0].field == "reward"


@pytest.mark.parametrize("options", [{}, {"store_once": True}], ids=str)
def test_returns_stop_before_a_row_in_quarantine_and_the_other_envs_go_on(options, tmp_path):
    guard = shmbuf.Guard(dump_dir=tmp_path)
    buffer = ShmReplayBuffer(24, LINE, PUSH, "cpu", 2, n_steps=3, gamma=1, guard=guard, **options)
    bad = {2, 102, 5, 108}
    for step in range(10):
        obs = np.repeat([[step], [step + 100]], 2, 1)
        rewards = [np.nan if count in bad else 1 for count in obs[:, 0]]
        buffer.add(obs, obs + 1, np.zeros(2), rewards, [False, False], [{}, {}])
    rows = distinct(buffer)
    assert set(rows[:, 0]) == {*range(10), *range(100, 110)} - bad
    for first, later, total in rows[:, [0, 3, 6]]:
        stop = min(count for count in (*bad, 10, 110, first + 3) if count > first)
        assert (later, total) == (stop, stop - first)
    with pytest.raises(shmbuf.SchemaError, match=r"step 2 is not held.*sample\(\)"):
        buffer._get_samples(np.array([1, 2]))


@pytest.mark.parametrize(("mode", "rewards"), [("halt", [1, np.nan]), ("quarantine", [np.nan])])
def test_a_halt_or_nothing_but_quarantine_is_raised(mode, rewards, tmp_path):
    buffer = ShmReplayBuffer(8, LINE, PUSH, "cpu", guard=shmbuf.Guard(mode=mode, dump_dir=tmp_path))
    with pytest.raises(shmbuf.BadValue):
        for reward in rewards:
            buffer.add(np.ones((1, 2)), np.ones((1, 2)), np.zeros(1), [reward], [False], [{}])
        buffer.sample(100)


def test_reset_empties_it_and_frees_the_memory(shm_dir):
    buffer = golden_buffer()
    buffer.reset()
    assert buffer.size() == 0 and os.listdir(shm_dir) == []
    assert pickle.loads(pickle.dumps(buffer)).size() == 0
    with pytest.raises(shmbuf.SchemaError, match="empty"):
        buffer.sample(1)


def test_bad_calls_name_the_remedy():
    with pytest.raises(shmbuf.SchemaError, match="store_once"):
        ShmReplayBuffer(8, LINE, PUSH, optimize_memory_usage=True)
    buffer = golden_buffer()
    with pytest.raises(shmbuf.SchemaError, match=r"obs: expected shape \(1, 2\), got \(1, 3\)"):
        buffer.add(np.ones((1, 3)), np.ones((1, 2)), np.zeros(1), [0], [False], [{}])
    assert buffer.size() == 3


def test_threads_change_no_sample_and_are_saved(monkeypatch):
    one, three = (collected(counters(), ShmReplayBuffer, threads=n).replay_buffer for n in (1, 3))
    three, asked, fetch = pickle.loads(pickle.dumps(three)), set(), ReplayStorage.fetch

    def spied(*arguments, threads):
        asked.add(threads)
        return fetch(*arguments, threads=threads)

    monkeypatch.setattr("shmbuf.budget.limits.kernel_files.cpu_quota", lambda: 8)
    monkeypatch.setattr(ReplayStorage, "fetch", spied)
    assert_same_draws(one, three)
    assert asked == {1, 3}
    with pytest.raises(shmbuf.SchemaError, match="threads"):
        ShmReplayBuffer(10, LINE, PUSH, "cpu", threads=0)
