"""Which step of an n-step window each field comes from, as far as its name tells."""

import re

import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, ReplaySpec, SchemaError
from shmbuf.cli.spec_file import read_spec_file
from shmbuf.spec.fields import leaves, nest

STEPS = np.arange(100.0)
ENDS = {"reward": np.ones(100), "terminated": STEPS % 10 == 9, "truncated": STEPS < 0}


def spec_of(rows, **options):
    fields = ((path, Field(a.shape[1:], a.dtype.name)) for path, a in leaves(rows))
    return ReplaySpec(nest(fields), 200, episodes=Episodes(**options))


def named(values):
    return nest((tuple(name.split("/")), array) for name, array in {**ENDS, **values}.items())


def sampled(values, n_step=3, **options):
    rows = named(values)
    with shmbuf.allocate(None, {"replay": spec_of(rows, **options)}) as arena:
        arena.replay().add(rows)
        batch = arena.replay(seed=0).sample(500, n_step=n_step, gamma=1.0)
    return {"/".join(path): array for path, array in leaves(batch)} | {"ids": batch.ids}


PAIRS = [
    *(("obs", later) for later in ("obs_next", "new_obs", "obs2", "next/obs", "obs_tp1", "obs_")),
    *(("obs", later) for later in ("next_observation", "next_state", "nextObs", "nextobs", "nobs")),
    *(("obs", later) for later in ("obs_prime", "obs_2", "obs_new", "next.obs", "obs'")),
    ("observations", "next_obs"),
    ("observation", "next/observation"),
    ("state", "next_states"),
    ("states", "new_states"),
    ("s", "s2"),
    ("s", "s_"),
    ("s", "sp"),
    ("obs_t", "obs_tp1"),
    ("pixels", "pixels_next"),
    ("agent/obs", "agent/next_obs"),
    ("agent/obs", "next/agent/obs"),
    ("obs/camera", "obs_next/camera"),
    ("obs/camera", "obs/next_camera"),
    ("obs/last_action", "new_obs/last_action"),
    ("critic_obs", "critic_obs2"),
]


@pytest.mark.parametrize("store_once", [False, True])
@pytest.mark.parametrize(("earlier", "later"), PAIRS)
def test_a_next_observation_is_paired_and_checked(earlier, later, store_once):
    obs = STEPS + 1000 * (STEPS // 7)  # with resets that no flag tells of
    batch = sampled({earlier: obs, later: obs + 1}, store_once=store_once)
    assert np.array_equal(batch[later] - batch[earlier], batch["reward"])
    assert set(batch["reward"]) == {1, 2, 3}


@pytest.mark.parametrize(
    "name",
    [
        *("done", "dones", "not_done", "is_terminal", "timeouts", "info/TimeLimit.truncated"),
        *("goal_next", "next/step", "next_value", "action_next"),
    ],
)
def test_what_is_plainly_the_last_steps_needs_no_mention(name):
    batch = sampled({"obs": STEPS, "action": STEPS, "value": -STEPS, name: STEPS})
    assert np.array_equal(batch[name], batch["ids"] + batch["reward"] - 1)
    assert batch["reward"].max() == 3


@pytest.mark.parametrize(
    "name", ["camera2", "prev_action", "prev_done", "steps_until_done", "obs/done", "last_obs"]
)
def test_other_fields_are_the_first_steps(name):
    others = {"obs/x": STEPS, "next_obs/x": STEPS + 1, "camera": STEPS, "action": STEPS}
    twin = {"next_obs/done": STEPS + 1} if name == "obs/done" else {}
    batch = sampled({**others, name: STEPS, **twin})
    assert np.array_equal(batch[name], batch["ids"])


def test_a_done_beside_the_observation_stays_there_if_the_end_flags_are_under_next():
    ends = {"terminated": "next/done", "truncated": None}
    batch = sampled({"done": STEPS, "next/done": ENDS["terminated"]}, **ends)
    assert np.array_equal(batch["done"], batch["ids"])


def test_last_step_adds_to_the_guess_and_an_empty_one_turns_it_off():
    values = {"done": STEPS, "info/success": STEPS}
    batch = sampled(values, last_step=["info"])
    for name in values:
        assert np.array_equal(batch[name], batch["ids"] + batch["reward"] - 1)
    batch = sampled(values, last_step=[])
    assert np.array_equal(batch["done"], batch["ids"])


@pytest.mark.parametrize(
    ("earlier", "later", "dtype"),
    [
        ("obs1", "obs2", "float64"),
        ("obs0", "obs1", "float64"),
        ("prev_obs", "obs", "float64"),
        ("o_tm1", "o_t", "float64"),
        ("goal", "new_goal", "float64"),
        ("pixels", "pixels2", "float64"),
        ("obs", "obs_t+1", "float64"),
        ("state", "resulting_state", "float64"),
        ("obs", "obs2", "float32"),
        ("obs", "masks", "float64"),
        ("obs", "discount", "float64"),
    ],
)
def test_an_unclear_name_is_refused_with_both_arguments_to_paste(earlier, later, dtype):
    values = {earlier: STEPS, later: (STEPS + 1).astype(dtype), "done": STEPS}
    assert len(sampled(values, n_step=1)["ids"]) == 500
    with pytest.raises(SchemaError, match=re.escape(repr(later))) as refusal:
        sampled(values)
    specs = {"replay": spec_of(named(values)), "batches": BatchSpec("replay", 4, n_step=3)}
    with pytest.raises(SchemaError, match=re.escape(str(refusal.value))):
        shmbuf.plan(specs)
    yes, no = (eval(f"dict({a})") for a in re.findall(r"\w+=[\[{].*?[\]}]", str(refusal.value)))
    batch = sampled(values, **yes)
    assert np.array_equal(batch[later], batch["ids"] + batch["reward"])
    batch = sampled(values, **no)
    assert np.array_equal(batch[later], batch["ids"] + 1)
    assert np.array_equal(batch["done"], batch["ids"] + batch["reward"] - 1)


def test_a_next_observation_is_not_left_unchecked_for_want_of_a_pair():
    values = {"pixels": STEPS, "next_obs": STEPS + 8}  # as from a vector env
    with pytest.raises(SchemaError, match=re.escape("next_of={'next_obs': 'pixels'}")):
        sampled(values)
    with pytest.raises(SchemaError, match="do not join up"):
        sampled(values, next_of={"next_obs": "pixels"})
    assert sampled(values, next_of={})["reward"].max() == 3

    values = {"t": STEPS, "obs": STEPS.astype("float32"), "obs_next": STEPS + 8}
    with pytest.raises(SchemaError, match=re.escape("next_of={'obs_next': 'obs'}")):
        sampled(values)
    with pytest.raises(SchemaError, match="make them agree"):
        sampled(values, next_of={"obs_next": "obs"})


@pytest.mark.parametrize("name", ["intrinsic_reward", "rewards_int", "r_aux"])
def test_a_further_reward_is_not_left_at_one_step_unasked(name):
    with pytest.raises(SchemaError, match=f"the sum of {name!r}"):
        sampled({name: np.ones(100)})
    assert sampled({name: np.ones(100)}, last_step=[])[name].max() == 1
    assert sampled({"prev_reward": np.ones(100), "reward_to_go": STEPS})["prev_reward"].max() == 1


def test_every_reward_of_a_group_is_summed():
    batch = sampled({"reward": {"task": np.ones(100), "intrinsic_reward": np.full(100, 2.0)}})
    assert batch["reward/task"].max() == 3
    assert np.array_equal(batch["reward/intrinsic_reward"], 2 * batch["reward/task"])


def test_sequences_are_refused_only_for_an_unclear_observation():
    def sample(values):
        with shmbuf.allocate(None, {"replay": spec_of(named(values))}) as arena:
            arena.replay().add(named(values))
            return arena.replay().sample_sequences(5, 3)

    assert sample({"camera": STEPS, "camera2": STEPS, "mask": STEPS}).mask.any()
    with pytest.raises(SchemaError, match="next_of"):
        sample({"obs1": STEPS, "obs2": STEPS + 1})


def test_three_numbered_observations_are_no_pair():
    with pytest.raises(SchemaError, match="next_of"):
        sampled({"obs": STEPS, "obs2": STEPS + 1, "obs3": STEPS})


def test_numbered_observations_with_their_own_next_ones_are_clear():
    values = {"obs": STEPS, "next_obs": STEPS + 1, "obs2": -STEPS, "next_obs2": -STEPS - 1}
    batch = sampled(values)
    assert np.array_equal(batch["obs2"] - batch["next_obs2"], batch["reward"])


@pytest.mark.parametrize("last_step", ["done", 3, ["dome"], ["reward"], ["obs"], [1]])
def test_a_bad_last_step_is_refused(last_step):
    with pytest.raises(SchemaError, match="last_step"):
        spec_of(named({"obs": STEPS, "next_obs": STEPS, "done": STEPS}), last_step=last_step)


def test_a_spec_file_takes_both_options(tmp_path):
    (path := tmp_path / "specs.toml").write_text(
        "[buffers.replay]\ncapacity = 10\n"
        "fields = {reward = [], terminated = [], truncated = [], won = []}\n"
        "episodes = {last_step = ['won'], check_continuity = false}\n"
    )
    episodes = read_spec_file(str(path))[0]["replay"].episodes
    assert episodes == Episodes(last_step=["won"], check_continuity=False)
