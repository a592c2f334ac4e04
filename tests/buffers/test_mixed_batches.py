"""A double buffer over several replay buffers, and with the options of sampling."""

import contextlib
import itertools
import math
import os
import pickle
import signal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import eventually, running

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, SchemaError
from shmbuf.buffers.batches.filling import Quotas
from shmbuf.cli.top.watcher import Watcher
from shmbuf.guard.settings import write_settings

FRAME = Field(32)
FIELDS = {"obs": FRAME, "next_obs": FRAME, "reward": Field(), "done": Field(dtype="bool")}
EPISODE = 10
FIRSTS = {"online": 0, "demos": 1000}
HALVES = {"online": 0.5, "demos": 0.5}


def replay_spec(fields=FIELDS, once=False, stack=None, **options):
    parts = Episodes(terminated="done", truncated=None, store_once=once, stack=stack or {})
    return ReplaySpec(fields, 400, **{"episodes": parts, **options})


def add(arena, key, count=40):
    """A row's observation is its id, on top of its buffer's first."""
    replay = arena.replay(key)
    ids = np.arange(replay.added, replay.added + count)
    obs = np.repeat((FIRSTS[key] + ids)[:, None], 32, 1).astype(np.float32)
    rows = {"obs": obs, "next_obs": obs + 1, "reward": np.ones(count), "extra": ids}
    rows["done"] = ids % EPISODE == EPISODE - 1
    replay.add({name: rows[name] for name in replay.spec.fields})


@contextlib.contextmanager
def mixing(shares=HALVES, size=(8, 4), online=None, demos=None, filled=FIRSTS, **options):
    specs = {"online": online or replay_spec(), "demos": demos or replay_spec()}
    with shmbuf.allocate(None, specs | {"batches": BatchSpec(shares, *size, **options)}) as arena:
        for key in filled:
            add(arena, key)
        yield arena, arena.batches(timeout=30, seed=0)


def minibatches(batches, steps):
    for step in itertools.islice(batches, steps):
        yield from step


def places(ids):
    """Each row's id in its own buffer, which is the id without its source."""
    return ids % 2**30


def numbers(batch):
    return places(batch.ids) + 1000 * batch.sources


@settings(max_examples=40)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), st.integers(1, 300))
def test_quotas_are_rounded_up_or_down_and_never_drift(parts, batch_size):
    shares = np.float32(parts) / np.float32(sum(parts))
    exact = np.array(parts) * batch_size / sum(parts)
    counts = np.array(Quotas(shares.tolist(), batch_size).deal(100, (0,) * len(parts))[0])
    assert (counts.sum(1) == batch_size).all() and (abs(counts - exact) < 1).all()
    drift = abs((counts - exact).cumsum(0)).max()
    assert drift < (1 if len(parts) <= 3 else 2)


@pytest.mark.parametrize(("share", "size"), [(0.25, (8, 4)), (0.3, (7, 3)), (0.01, (4, 1))])
def test_each_minibatch_has_its_shares_and_remainders_carry_over(share, size):
    with mixing({"online": 1 - share, "demos": share}, size) as (arena, batches):
        due, given = share * size[0], 0
        for number, batch in enumerate(minibatches(batches, 60), 1):
            assert np.array_equal(batch["obs"][:, 0], numbers(batch)) and batch.weights is None
            assert math.floor(due) <= batch.sources.sum() <= math.ceil(due)
            assert abs((given := given + batch.sources.sum()) - number * due) < 0.51
        eventually(lambda: arena.stats()["batches"].written == 61)
        stats = arena.stats()
        assert stats["online"].read + stats["demos"].read == 61 * math.prod(size)
        assert abs(stats["demos"].read - 61 * size[1] * due) < 0.51


def test_shares_that_change_at_every_step_still_carry_over():
    with mixing({"online": 0.99, "demos": 0.01}, (10, 1)) as (_, batches):
        given = 0
        for step in range(100):
            batches.shares = {"demos": 0.01 + step * 1e-6, "online": 0.99 - step * 1e-6}
            given += next(batches).whole.sources.sum()
        assert given == 10


COMPRESSED = Field(32, compress=True)
STORED = {
    "alike": replay_spec(),
    "in another order": replay_spec(dict(reversed(FIELDS.items()))),
    "once": replay_spec(once=True),
    "pooled": replay_spec(pooled=True),
    "elastic": replay_spec(min_capacity=100),
    "compressed": replay_spec(FIELDS | {"obs": COMPRESSED, "next_obs": COMPRESSED}, once=True),
}


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("side", FIRSTS)
def test_sources_may_be_stored_differently(stored, n_step, side):
    with mixing(n_step=n_step, gamma=0.5, **{side: STORED[stored]}) as (_, batches):
        for batch in minibatches(batches, 3):
            steps = np.minimum(n_step, EPISODE - places(batch.ids) % EPISODE)
            assert (numbers(batch) == batch["obs"].T).all()
            assert (numbers(batch) + steps == batch["next_obs"].T).all()
            assert np.array_equal(batch["done"], (places(batch.ids) + steps) % EPISODE == 0)
            assert np.array_equal(batch.discounts, 0.5**steps)
            assert np.array_equal(batch["reward"], 2 - 2 * 0.5**steps)


def test_a_source_without_episodes_is_discounted_as_single_steps():
    with mixing(online=replay_spec(episodes=None), gamma=0.5) as (_, batches):
        assert (next(batches).whole.discounts == 0.5).all()


def test_each_source_is_drawn_by_its_own_rule():
    online = replay_spec(priority=Priority(alpha=1, beta=1, epsilon=0))
    with mixing({"online": 0.7, "demos": 0.3}, (333, 5), online) as (arena, batches):
        priorities = 1.0 + np.arange(40) % 4
        arena.replay("online").update_priorities(np.arange(40), priorities)
        counts = np.zeros((2, 40))
        for batch in minibatches(batches, 12):
            own = batch.sources == 0
            drawn = priorities[places(batch.ids)[own]]
            assert np.allclose(batch.weights[own], drawn.min() / drawn)
            assert (batch.weights[~own] == 1).all()
            np.add.at(counts, (batch.sources, places(batch.ids)), 1)
        for seen, odds in zip(counts, (priorities, np.ones(40)), strict=True):
            expected = seen.sum() * odds / odds.sum()
            assert 15 < ((seen - expected) ** 2 / expected).sum() < 80  # 39 degrees of freedom
        assert batches.beta == 1
        batches.beta = 0
        assert (list(itertools.islice(batches, 3))[-1].whole.weights == 1).all()


def test_sources_draw_independently_and_a_seed_repeats():
    def drawn(threads):
        with mixing(size=(400, 1), threads=threads) as (_, batches):
            return places(next(batches).whole.ids).reshape(2, -1)

    ids = drawn(1)
    assert (ids[0] == ids[1]).mean() < 0.1 and np.array_equal(ids, drawn(2))


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("shares", [HALVES, "online"])
def test_step_ids_and_sources_lead_to_the_rows(shares, copy):
    demos = replay_spec(writers=2, once=True)
    with mixing(shares, demos=demos, length=4, burn_in=2) as (arena, _):
        batches = arena.batches(timeout=30, copy=copy)
        kept = list(next(batches))
        before = [pickle.loads(pickle.dumps(batch)) for batch in kept]
        list(itertools.islice(batches, 3))
        for batch, then in zip(kept, before, strict=True):
            assert (batch.sources is None) == (shares == "online")
            assert np.array_equal(batch.step_ids[:, 2], batch.ids)
            assert np.array_equal(batch.step_ids >= 0, then.mask)
            sources = np.zeros(8) if batch.sources is None else batch.sources
            for number, key in enumerate(FIRSTS):
                real = then.mask & (sources == number)[:, None]
                rows = arena.replay(key).get(batch.step_ids[real])
                assert np.array_equal(rows["obs"], then["obs"][real])


@pytest.mark.parametrize("shares", [HALVES, "online"])
def test_stride_and_full(shares):
    with mixing(shares, (64, 2), length=4, stride=3, full=True) as (_, batches):
        whole = next(batches).whole
        assert whole.mask.all() and set(places(whole.ids) % EPISODE) == {0, 3, 6}


def test_a_starved_learner_is_told_of_full():
    with mixing(length=11, full=True) as (arena, _):
        eventually(lambda: "full=True needs 11 steps" in timeout_of(arena))


@pytest.mark.parametrize("n_step", [1, 2])
def test_a_slot_has_only_the_picked_fields_which_alone_must_agree(n_step):
    demos = replay_spec({"extra": Field(dtype="int64"), **FIELDS})
    with mixing(size=(256, 4), demos=demos, fields=["done", "reward"], n_step=n_step) as (_, steps):
        whole, block = (step := next(steps)).whole, step.block
        assert list(whole) == ["reward", "done"] and block.nbytes == 1024 * (8 + 16)
        assert np.array_equal(whole["done"], places(whole.ids) % EPISODE >= EPISODE - n_step)


def test_stacks_are_mixed_with_fields_that_hold_whole_stacks():
    whole = replay_spec(FIELDS | dict.fromkeys(("obs", "next_obs"), Field((2, 32))))
    stacked = replay_spec(stack={"obs": 2})
    with mixing(online=stacked, demos=whole, filled=["online"]) as (arena, batches):
        for chunk in arena.replay("online").export():
            arena.replay("demos").add(chunk)
        batch = next(batches).whole
        assert np.array_equal(batch["obs"][:, 1, 0], places(batch.ids))
        assert np.array_equal(
            batch["obs"][:, 0, 0], places(batch.ids) - (places(batch.ids) % EPISODE > 0)
        )


def timeout_of(arena):
    with pytest.raises(shmbuf.Timeout) as raised:
        next(arena.batches(timeout=0.02))
    return str(raised.value)


def test_an_empty_source_is_waited_for_only_while_it_has_a_share():
    demos = replay_spec(priority=Priority())
    with mixing({"online": 1, "demos": 0}, demos=demos, filled=["online"]) as (arena, batches):
        assert not next(batches).whole.sources.any() and (next(batches).whole.weights == 1).all()
        eventually(lambda: arena.stats()["batches"].written == 3)
        batches.shares = HALVES
        next(batches)
        eventually(lambda: "'demos' cannot be sampled: it holds 0" in timeout_of(arena))
        batches.shares = {"online": 1}
        assert not next(batches).whole.sources.any()
        add(arena, "demos")
        batches.shares = {"demos": 0.75, "online": 0.25}
        assert list(batches.shares.items()) == [("online", 0.25), ("demos", 0.75)]
        assert list(itertools.islice(batches, 3))[-1][0].sources.tolist() == [0] * 2 + [1] * 6


def load_demos(arena, count, killed):
    add(arena, "demos", count)
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    arena.close()


@pytest.mark.parametrize("killed", [False, True])
def test_demonstrations_outlive_their_writer(killed):
    with mixing(filled=["online"]) as (arena, batches):
        with running(load_demos, arena, 40, killed) as loader:
            loader.join()
        if killed:
            with pytest.raises(shmbuf.PeerDied, match="'demos'"):
                next(batches)
        assert all(batch.sources.sum() == 4 for batch in minibatches(batches, 5))


def test_a_source_that_can_never_be_sampled_can_be_left_out():
    with mixing(demos=replay_spec(min_size=50), filled=["online"]) as (arena, batches):
        with running(load_demos, arena, 40, False) as loader:
            loader.join()
        with pytest.raises(shmbuf.Closed, match="writers of 'demos' have all left"):
            next(batches)
        eventually(lambda: batches._state()._failure)  # it has tried again
        batches.shares = {"online": 1}
        assert not next(batches).whole.sources.any()


def test_pacing_counts_only_a_sources_own_rows():
    online = replay_spec(pacing=Pacing(samples_per_insert=2, tolerance=9))
    with mixing({"online": 0.25, "demos": 0.75}, online=online, filled=["demos"]) as pair:
        arena, batches = pair
        add(arena, "online", 4)
        next(batches)
        add(arena, "online", 4)
        next(batches)
        eventually(lambda: "'online' cannot be sampled: pacing" in timeout_of(arena))
        assert (arena.stats()["online"].read, arena.stats()["demos"].read) == (16, 48)
        with pytest.raises(SchemaError, match=r"would deadlock.*tolerance=17"):
            batches.shares = {"online": 1}


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ({"online": 0.5, "demos": 0.6}, "add up to 1"),
        ({"online": 1.5, "demos": -0.5}, "share of 'demos'"),
        ({"online": np.nan, "demos": 1}, "share of 'online'"),
        ({"online": 0.5, "demo": 0.5}, "Did you mean 'demos'"),
        ([0.5, 0.5], "must be a dict"),
    ],
)
def test_bad_shares_change_nothing(shares, message):
    with mixing() as (_, batches):
        with pytest.raises(SchemaError, match=message):
            batches.shares = shares
        with pytest.raises(TypeError):
            batches.shares["demos"] = 1
        with pytest.raises(SchemaError, match="beta needs priorities"):
            batches.beta = 0.5
        assert batches.shares == HALVES and batches.beta is None


def test_a_bad_row_of_any_source_is_withheld(tmp_path):
    specs = {"online": replay_spec(), "demos": replay_spec(), "batches": BatchSpec(HALVES, 200)}
    with shmbuf.allocate(None, specs) as arena:
        write_settings(arena._ref.session().segment, shmbuf.Guard(dump_dir=tmp_path))
        add(arena, "online"), add(arena, "demos", 1)
        arena.replay("demos").add({**arena.replay("demos").get([0]), "reward": [np.nan]})
        assert (next(arena.batches(timeout=30)).whole["reward"] == 1).all()
        assert [event.buffer for event in arena.guard_events()] == ["demos"]


def test_a_snapshot_keeps_the_mix(tmp_path):
    with mixing({"demos": 0.25, "online": 0.75}, fields=["obs"]) as (arena, _):
        arena.save(tmp_path / "saved")
    with shmbuf.restore(None, tmp_path / "saved") as arena:
        batch = next(arena.batches(timeout=30))[0]
        assert (batch["obs"][:, 0] >= 1000).tolist() == [True] * 2 + [False] * 6
        assert batch.sources.tolist() == [0] * 2 + [1] * 6


def test_top_blames_the_actors_of_any_source_that_starves():
    with mixing(filled=["online"]) as (arena, _):
        watcher = Watcher(arena._ref.session().segment)

        def report():
            timeout_of(arena)
            return watcher.report()

        assert report().to_dict()["buffers"]["batches"]["sources"] == ("online", "demos")
        eventually(lambda: report().bottleneck.side == "actors")


def test_what_is_written_back_by_source_shows_in_later_steps_and_exports():
    fields = FIELDS | {"extra": Field(dtype="int64", mutable=True)}
    online, demos = replay_spec(fields, pooled=True), replay_spec(fields, once=True)
    with mixing(size=(400, 1), online=online, demos=demos, length=3) as (arena, batches):
        batch, cursor = next(batches).whole, arena.replay("demos").cursor()
        for number, key in enumerate(FIRSTS):
            step_ids = batch.step_ids[batch.sources == number]
            assert (
                arena.replay(key).update(step_ids, {"extra": -places(step_ids) - FIRSTS[key]}) == 0
            )
        later = list(itertools.islice(batches, 3))[-1].whole
        assert np.array_equal(later["extra"], -later["obs"][..., 0])
        assert next(arena.replay("demos").export())["extra"].max() == -1000
        assert not list(arena.replay("demos").export(since=cursor))


def test_two_learners_mix_by_one_set_of_priorities():
    specs = {
        "online": replay_spec(priority=Priority(epsilon=0, samplers=2)),
        "demos": replay_spec(),
        **dict.fromkeys(("first", "second"), BatchSpec(HALVES, 8)),
    }
    with shmbuf.allocate(None, specs) as arena, shmbuf.attach(arena.name) as other:
        add(arena, "online"), add(arena, "demos")
        (
            next(arena.batches("first", timeout=30)),
            next(batches := other.batches("second", timeout=30)),
        )
        arena.replay("online").update_priorities(np.arange(40), 1.0 * (np.arange(40) == 7))
        assert places(list(itertools.islice(batches, 3))[-1].whole.ids[:4]).tolist() == [7] * 4
