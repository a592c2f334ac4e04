import copy
import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Priority, ReplaySpec
from shmbuf.compat import rllib
from shmbuf.testing import always_sample, pretend_limits

SECTION = "replay_buffer_config"


@pytest.fixture(autouse=True)
def forget_what_was_logged():
    rllib._cleared_bytes.clear()
    rllib._warn_once.cache_clear()


def test_no_compat_module_loads_ray_or_another_heavy_library():
    code = (
        "import sys, shmbuf.compat.rllib, shmbuf.compat.unilab, shmbuf.compat.green;"
        "assert not {'ray', 'torch', 'rich', 'click', 'matplotlib', 'psutil'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


KIB_ITEMS = [
    {"obs": {"a": np.zeros(254, np.float32)}, "reward": 1.0},
    SimpleNamespace(size_bytes=lambda: 1024),
]


@pytest.mark.parametrize("item", KIB_ITEMS)
@pytest.mark.parametrize(("gibs", "level"), [(4, "INFO"), (5, "WARNING"), (24, "WARNING")])
def test_the_capacity_check_logs_once_by_the_share_of_the_headroom(item, gibs, level, caplog):
    caplog.set_level(logging.INFO)
    with pretend_limits(memory_limit="64GiB", memory_used="40GiB"):
        for capacity in (gibs << 20, (gibs << 20) - 0.5):
            rllib.warn_replay_buffer_capacity(item=item, capacity=capacity)
        assert [record.levelname for record in caplog.records] == [level]
        with pytest.raises(ValueError, match=r"30.0 GiB.*24.0 GiB is left under the cgroup"):
            rllib.warn_replay_buffer_capacity(item=item, capacity=30 << 20)


def test_a_filling_buffer_is_not_held_against_what_it_left_over(monkeypatch):
    rllib.warn_replay_buffer_capacity(item=KIB_ITEMS[0], capacity=1000)
    monkeypatch.setenv("SHMBUF_MEMORY_LIMIT", "1KiB")
    rllib.warn_replay_buffer_capacity(item=KIB_ITEMS[0], capacity=1100)
    with pytest.raises(ValueError, match="declared"):
        rllib.warn_replay_buffer_capacity(item=KIB_ITEMS[0], capacity=9000)


X = {"x": Field()}
PRIORITIZED = ReplaySpec(X, 8, priority=Priority(alpha=1, epsilon=0))


@pytest.fixture
def buffers():
    """Eight rows in each; at first only row 7 has a priority."""
    with shmbuf.allocate(
        None, {"a": PRIORITIZED, "b": PRIORITIZED, "c": ReplaySpec(X, 8)}
    ) as arena:
        replays = {key: arena.replay(key, seed=0) for key in "abc"}
        for key, replay in replays.items():
            replay.add({"x": np.arange(8.0)}, priority=None if key == "c" else np.eye(8)[7])
        yield replays


def priorities(replay):
    """Those above zero, by row, as multiples of row 7's."""
    batch = replay.sample(2000, beta=1)
    weights = dict(zip(batch.ids.tolist(), batch.weights.tolist(), strict=True))
    return {row: round(weights[7] / weight, 3) for row, weight in weights.items() if row != 7}


def test_each_policys_absolute_td_errors_become_its_priorities(buffers):
    batches = {key: replay.get([1, 2]) for key, replay in buffers.items()}
    results = {
        "a": {"td_error": np.array([-2.0, 3.0])},
        "b": {"learner_stats": {"td_error": [[0.5], [-4.0]]}},
        "c": {"td_error": [1.0, 1.0]},
        "__all__": {"num_steps": 2},
    }
    rllib.update_priorities_in_replay_buffer(buffers, {}, batches, results)
    assert (priorities(buffers["a"]), priorities(buffers["b"])) == ({1: 2, 2: 3}, {1: 0.5, 2: 4})


def test_each_buffer_takes_its_own_rows_of_a_mixed_batch():
    spec = shmbuf.ReplaySpec({"x": shmbuf.Field()}, 8, priority=shmbuf.Priority(epsilon=0))
    mix = shmbuf.BatchSpec({"a": 0.5, "b": 0.5}, 200)
    with shmbuf.allocate(None, {"a": spec, "b": spec, "mix": mix}) as arena:
        for key in "ab":
            arena.replay(key).add({"x": [0.0, 1.0]})
        batch = next(arena.batches(timeout=60)).whole
        results = {"default_policy": {"td_error": 1.0 * (batch["x"] == batch.sources)}}
        for number, key in enumerate("ab"):
            rllib.update_priorities_in_replay_buffer(arena.replay(key), {}, batch, results)
            assert set(arena.replay(key).sample(100)["x"]) == {number}


class Padded(dict):
    zero_padded, max_seq_len = True, 3


@pytest.mark.parametrize(
    ("batch", "second"),
    [
        ({"batch_indexes": [0, 1, 2, 3, 4, 5]}, 3),
        ({"batch_indexes": [0, 1, 2, 3, 4, 5], "seq_lens": [2, 3, 1]}, 2),
        (Padded(batch_indexes=[0, 0, 0, 4, 5, 0], seq_lens=[1, 2]), 4),
    ],
)
def test_one_error_stands_for_a_sequence_by_its_first_index(buffers, batch, second):
    config = {SECTION: {"replay_sequence_length": 3}}
    train_batch = SimpleNamespace(policy_batches={"p": batch})
    results = {"p": {"td_error": np.array([2.0, 5.0])}}
    rllib.update_priorities_in_replay_buffer(buffers["a"], config, train_batch, results)
    assert priorities(buffers["a"]) == {0: 2, second: 5}


def test_a_policy_without_errors_or_indices_is_skipped_with_one_warning(buffers, caplog):
    batches = {"a": buffers["a"].get([1]), "b": {"x": [1.0]}}
    results = {"a": {"learner_stats": {}}, "b": {"td_error": [2.0]}}
    for _ in range(3):
        rllib.update_priorities_in_replay_buffer(buffers, None, batches, results)
        rllib.update_priorities_in_replay_buffer(buffers["c"], None, None, {"c": {}})
    assert ["td_error" in text for text in caplog.messages] == [True, False]
    assert priorities(buffers["a"]) == priorities(buffers["b"]) == {}


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"p": {"td_error": [1.0, 1.0]}}, "2 TD errors do not match 3"),
        ({"p": {"td_error": [1.0, np.nan, 1.0]}}, "finite"),
        ({"td_error": np.ones(3)}, "by policy id"),
    ],
)
def test_errors_that_do_not_fit_are_refused_and_change_nothing(buffers, results, message):
    batch = {"batch_indexes": [0, 1, 2]}
    with pytest.raises(ValueError, match=message):
        rllib.update_priorities_in_replay_buffer(buffers["a"], {}, batch, results)
    assert priorities(buffers["a"]) == {}


@pytest.fixture
def episodic():
    fields = {"t": Field(dtype="int32"), "terminated": Field(dtype="bool")}
    spec = ReplaySpec(fields, 100, episodes=Episodes(reward=None, truncated=None))
    with shmbuf.allocate(None, dict.fromkeys(("a", "b", "empty"), spec)) as arena:
        replays = {key: arena.replay(key, seed=0) for key in arena.specs}
        for key in "ab":
            replays[key].add({"t": np.arange(20) % 5, "terminated": np.arange(20) % 5 == 4})
        yield replays


def test_whole_episodes_or_sequences_are_drawn_until_there_are_enough_steps(episodic, buffers):
    batch = rllib.sample_min_n_steps_from_buffer(episodic["a"], 11, count_by_agent_steps=False)
    assert batch["t"].tolist() == [0, 1, 2, 3, 4] * 3
    batch = rllib.sample_min_n_steps_from_buffer(episodic["a"], 30, False, length=4)
    assert np.array_equal(batch.step_ids >= 0, batch.mask)
    assert 30 <= batch.mask.sum() < 34
    assert batch["t"].shape == (len(batch.ids), 4)
    assert len(rllib.sample_min_n_steps_from_buffer(buffers["c"], 11, False).ids) == 11


def test_steps_are_counted_by_env_or_over_all_agents(episodic):
    for by_agent, each in ((False, 20), (True, 10)):
        batches = rllib.sample_min_n_steps_from_buffer(episodic, 20, by_agent)
        assert {key: len(batch.ids) for key, batch in batches.items()} == {"a": each, "b": each}


def test_a_buffer_with_no_whole_episode_gives_none(episodic):
    empty = episodic["empty"]
    assert rllib.sample_min_n_steps_from_buffer({"p": empty}, 5, True) is None
    empty.add_one({"t": 0, "terminated": False})
    assert rllib.sample_min_n_steps_from_buffer(empty, 5, False) is None
    with pytest.raises(ValueError, match=r"arena\.replay"):
        rllib.sample_min_n_steps_from_buffer([], 5, False)


@pytest.mark.parametrize("patch", [always_sample, rllib.patch_buffer_with_fake_sampling_method])
def test_a_patched_buffer_always_samples_the_batch_given(episodic, patch):
    batch = episodic["a"].get([3])
    patch(episodic["empty"], batch)
    assert episodic["empty"].sample(256, n_step=3) is episodic["empty"].sample(1) is batch
    assert len(episodic["b"].sample(4).ids) == 4


def config_with(kind="MultiAgentPrioritizedReplayBuffer", inside=(), **top_level):
    return {SECTION: {"type": kind, **dict(inside)}, **top_level}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "needs a 'type'"),
        ({SECTION: None}, "needs a 'type'"),
        (config_with("ReplayBufer"), "Did you mean 'ReplayBuffer'"),
        (config_with(buffer_size=10), "capacity"),
        (config_with(inside={"buffer_size": 10}), "capacity"),
        (config_with(prioritized_replay=False), "'type'"),
        (config_with(replay_mode="lockstep"), "lockstep"),
        (config_with("ReplayBuffer", {"worker_side_prioritization": True}), "has none"),
    ],
)
def test_a_config_that_cannot_work_is_refused_and_left_alone(config, message):
    before = copy.deepcopy(config)
    with pytest.raises(ValueError, match=message):
        rllib.validate_buffer_config(config)
    assert config == before


@pytest.mark.parametrize(
    ("old", "value"),
    [
        ("burn_in", 4),
        ("prioritized_replay_alpha", 0.5),
        ("prioritized_replay_beta", 0.5),
        ("prioritized_replay_eps", 0.5),
        ("learning_starts", 0),
        ("replay_batch_size", 7),
        ("replay_sequence_length", 7),
        ("replay_mode", "independent"),
    ],
)
def test_a_moved_key_is_moved_with_one_warning_that_names_its_place(old, value, caplog):
    config, new = config_with(**{old: value}), old.replace("burn", "replay_burn")
    for _ in range(2):
        rllib.validate_buffer_config(config)
    assert config[SECTION][new] == value
    assert [f"{SECTION}['{new}']" in text for text in caplog.messages] == [True]


def test_rllibs_unset_markers_classes_and_dotted_types_pass(caplog):
    custom = type("Mine", (type("PrioritizedReplayBuffer", (), {}),), {})
    for kind in (custom, "ray.rllib.utils.replay_buffers.PrioritizedReplayBuffer"):
        unset = {"buffer_size": -1, "prioritized_replay": -1, "replay_sequence_length": None}
        config = config_with(kind, train_batch_size=32, **unset)
        rllib.validate_buffer_config(config)
        assert config[SECTION] == {"type": kind, "replay_batch_size": 32}
        assert rllib.specs_from_config(config, X)["replay"].priority == Priority()
    assert not caplog.records


COLUMNS = {
    **dict.fromkeys(("obs", "new_obs", "rewards"), Field()),
    **dict.fromkeys(("terminateds", "truncateds"), Field(dtype="bool")),
}


def test_a_dqn_config_becomes_specs_that_sample_as_it_asks():
    inside = {"capacity": 5e4, "alpha": 0.7, "beta": 0.5}
    options = {"train_batch_size": 32, "n_step": 3, "gamma": 0.5}
    config = config_with("PrioritizedEpisodeReplayBuffer", inside, **options)
    config["num_steps_sampled_before_learning_starts"] = 10
    specs = rllib.specs_from_config(config, COLUMNS, writers=2)
    replay = specs["replay"]
    assert (replay.capacity, replay.min_size, replay.writers) == (50_000, 10, 2)
    assert replay.priority == Priority(alpha=0.7, beta=0.5)
    steps, never = np.arange(50.0), np.zeros(50, bool)
    with shmbuf.allocate(None, specs) as arena:
        rows = {"obs": steps, "new_obs": steps + 1, "rewards": np.ones(50)}
        arena.replay().add({**rows, "terminateds": never, "truncateds": never})
        (batch,) = next(arena.batches(timeout=60))
        whole = batch["obs"] < 47
        assert len(batch.ids) == 32
        assert set(batch["rewards"][whole]) == {1.75}
        assert set((batch["new_obs"] - batch["obs"])[whole]) == {3}


def test_sequences_and_policies_become_specs_and_other_types_are_refused():
    inside = {"replay_sequence_length": 20, "replay_burn_in": 5}
    config = config_with("MultiAgentReplayBuffer", inside, train_batch_size=640)
    specs = rllib.specs_from_config(config, COLUMNS, policies=["p", "q"])
    assert specs["q_batches"] == BatchSpec("q", 32, length=20, burn_in=5)
    assert (specs["p"].capacity, specs["p"].priority) == (10_000, None)
    with pytest.raises(ValueError, match="terminateds"):
        rllib.specs_from_config(config, X)
    with pytest.raises(ValueError, match="RingSpec"):
        rllib.specs_from_config(config_with("FifoReplayBuffer"), X)


@pytest.mark.parametrize(
    ("settings", "batches"),
    [
        ({"train_batch_size": 32, "train_batch_size_per_learner": 64}, BatchSpec("replay", 64)),
        ({"_train_batch_size_per_learner": 64, "num_learners": 2}, BatchSpec("replay", 128)),
        (
            {
                "train_batch_size": 8,
                "train_batch_size_per_learner": 64,
                "enable_rl_module_and_learner": False,
            },
            BatchSpec("replay", 8),
        ),
        ({"batch_size_B": 4, "batch_length_T": 16}, BatchSpec("replay", 4, length=16)),
        (
            {"train_batch_size": 8, "n_step": [3, 4], "minibatch_size": None},
            BatchSpec("replay", 8, n_step=3),
        ),
    ],
)
def test_each_way_of_giving_the_batch_is_honoured_before_and_after_validation(
    settings, batches, caplog
):
    config = config_with("EpisodeReplayBuffer", **settings)
    for _ in range(2):
        assert rllib.specs_from_config(config, COLUMNS)["batches"] == batches
        rllib.validate_buffer_config(config)
    assert not caplog.records


@pytest.mark.parametrize(
    ("inside", "outside", "said"),
    [
        ({"capacty": 5}, {}, "Did you mean 'capacity'"),
        ({"n_step": 3}, {}, "belongs outside"),
        ({"alpha": 0.5}, {}, "'alpha'; choose a prioritized"),
        ({"underlying_buffer_config": {"type": "PrioritizedReplayBuffer"}}, {}, "move its keys"),
        ({"num_shards": 4}, {}, "writers="),
        ({}, {"n_steps": 3}, "Did you mean 'n_step'"),
        ({}, {"gama": 0.9}, "Did you mean 'gamma'"),
        ({}, {"capacity": 5}, "use replay_buffer_config['capacity']"),
        ({}, {"n_step": (2, 5)}, "n_step=(2, 5)"),
        ({}, {"training_intensity": 8}, "Pacing"),
        ({}, {"burn_in_len": 4}, "replay_burn_in"),
        ({}, {"model": {"use_lstm": True}}, "replay_sequence_length"),
        ({}, {"policies": {"p", "q"}}, "policies="),
    ],
)
def test_a_key_that_is_not_honoured_is_named(inside, outside, said, caplog):
    rllib.specs_from_config(config_with("ReplayBuffer", inside, **outside), COLUMNS)
    assert [said in text for text in caplog.messages] == [True]


def test_min_capacity_and_max_bytes_make_the_configs_buffer_elastic():
    config = config_with("EpisodeReplayBuffer", {"capacity": 10**9})
    specs = rllib.specs_from_config(config, COLUMNS, min_capacity=5000, max_bytes="32MiB")
    assert (specs["replay"].min_capacity, specs["replay"].max_bytes) == (5000, 32 << 20)
    assert shmbuf.plan(specs).segment_bytes < 16 << 20


def test_pooled_writers_share_the_configs_capacity():
    config = config_with("PrioritizedEpisodeReplayBuffer", {"capacity": 40}, n_step=2)
    with shmbuf.allocate(
        None, rllib.specs_from_config(config, COLUMNS, writers=8, pooled=True)
    ) as arena:
        rows = {name: np.ones((60, *f.shape), f.dtype) for name, f in COLUMNS.items()}
        (replay := arena.replay(lane=5)).add(rows)
        batch = rllib.sample_min_n_steps_from_buffer(replay, 30, length=1)
        errors = {"default_policy": {"td_error": np.ones(30)}}
        rllib.update_priorities_in_replay_buffer(replay, config, batch, errors)
        assert len(replay) == 40 and len(batch.ids) == 30


@pytest.mark.parametrize("key", ["train_batch_size", "train_batch_size_per_learner"])
def test_a_range_of_n_steps_gives_episodes_and_no_batch_spec(key, caplog):
    specs = rllib.specs_from_config(config_with(n_step=(2, 5), **{key: 8}), COLUMNS)
    assert list(specs) == ["replay"] and specs["replay"].episodes
    assert ["n_step=(2, 5)" in text and "one number" in text for text in caplog.messages] == [True]
