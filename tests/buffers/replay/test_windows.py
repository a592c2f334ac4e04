"""Cases of time order that the model's random histories do not reach."""

import gymnasium
import numpy as np
import pytest

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, ReplaySpec
from shmbuf.spec.fields import leaves

ENDS = {"reward": Field(), "terminated": Field(dtype="bool"), "truncated": Field(dtype="bool")}


def test_store_once_returns_what_plain_storage_does_on_real_autoreset():
    envs = gymnasium.make_vec("CartPole-v1", 3, "sync", max_episode_steps=18)
    fields = {"obs": Field(4), "next_obs": Field(4), **ENDS}
    specs = {
        key: ReplaySpec(
            fields, 300, envs_per_writer=3, episodes=Episodes(store_once=once, stack={"obs": 3})
        )
        for key, once in (("plain", False), ("once", True))
    }
    with shmbuf.allocate(None, specs) as arena:
        plain, once = arena.replay("plain"), arena.replay("once")
        obs, done, random = envs.reset(seed=0)[0], np.zeros(3, bool), np.random.default_rng(0)
        for _ in range(450):
            next_obs, *ends, _ = envs.step(random.integers(0, 2, 3))
            rows = {"obs": obs, "next_obs": next_obs, **dict(zip(ENDS, ends, strict=True))}
            plain.add(rows, valid=~done)
            once.add(rows, valid=~done)
            obs, done = next_obs, ends[1] | ends[2]
        held, all_plain = next(once.export()), next(plain.export())
        assert set(all_plain.ids) - set(held.ids) <= {1347, 1348, 1349}  # the newest step
        assert held["terminated"].any() and held["truncated"].any()
        assert held["reward"].min() == 1  # an autoreset's bogus row has 0
        for name, array in plain.get(held.ids).items():
            assert np.array_equal(held[name], array)


def test_the_stock_layout_keeps_truncation_apart_from_termination():
    with shmbuf.allocate(None, shmbuf.offpolicy(1, 10, 1, 1, 0, 4, 1)) as arena:
        replay, t = arena.replay(seed=0), np.arange(6.0)
        rows = {"obs": t[:, None], "next_obs": t[:, None] + 1, "actions": t[:, None]}
        ends = {"dones": [0, 1, -0.0, 1, 0, 0], "truncated": [0, 1, 0, 0, 0, 0]}
        replay.add(rows | ends | {"rewards": np.ones(6)})
        batch = replay.sample(200, n_step=3, gamma=0.5)
        columns = [batch["obs"][:, 0], batch["next_obs"][:, 0], batch["rewards"], batch.discounts]
        seen = set(zip(*columns, batch["dones"], batch["truncated"], strict=True))
    assert seen == {
        (0, 2, 1.5, 0.25, 1, 1),
        (1, 2, 1, 0.5, 1, 1),
        (2, 4, 1.5, 0.25, 1, 0),
        (3, 4, 1, 0.5, 1, 0),
        (4, 6, 1.5, 0.25, 0, 0),
        (5, 6, 1, 0.5, 0, 0),
    }


def test_a_reset_without_an_end_flag_never_gives_a_wrong_next_observation():
    fields = {"obs": Field(), "next_obs": Field(), **ENDS}
    spec = ReplaySpec(fields, 10, episodes=Episodes(store_once=True))
    with shmbuf.allocate(None, {"replay": spec}) as arena:
        replay = arena.replay()
        for obs in (0, 1, 2, 50, 51):
            replay.add_one({"obs": obs, "next_obs": obs + 1, **dict.fromkeys(ENDS, False)})
        held = next(replay.export())
    assert (held["obs"].tolist(), held["next_obs"].tolist()) == ([0, 1, 2, 50], [1, 2, 3, 51])


@pytest.mark.parametrize("store_once", [False, True])
def test_nested_sequences_come_through_the_double_buffer(store_once):
    obs = {"camera": Field((2, 3), "uint8"), "speed": Field(dtype="float64")}
    episodes = Episodes(store_once=store_once, stack={"obs/camera": 2})
    replay = ReplaySpec({"obs": obs, "next_obs": obs, **ENDS}, 50, episodes=episodes)
    specs = {"replay": replay, "batches": BatchSpec("replay", 16, 2, length=3, burn_in=2)}

    def observed(t):
        return {"camera": np.tile(t[:, None, None], (1, 2, 3)), "speed": t / 2}

    with shmbuf.allocate(None, specs) as arena:
        t = np.arange(1, 41)
        ends = {"reward": t, "terminated": t % 5 == 0, "truncated": t < 0}
        arena.replay().add({"obs": observed(t), "next_obs": observed(t + 1), **ends})
        for batch in next(arena.batches(seed=0)):
            assert batch["obs"]["camera"].shape == (16, 5, 2, 2, 3) and batch.discounts is None
            ids = batch.ids[:, None] + np.arange(-2, 3)
            assert np.array_equal(batch.mask, ids // 5 == batch.ids[:, None] // 5)
            rows = arena.replay().get(ids[batch.mask])
            for (_, packed), (_, wanted) in zip(leaves(batch), leaves(rows), strict=True):
                assert np.array_equal(packed[batch.mask], wanted)
                assert not packed[~batch.mask].any()
