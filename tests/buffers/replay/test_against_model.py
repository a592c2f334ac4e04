"""Random histories over every combination of features, each compared with the naive model."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from unittest import mock

import numpy as np
import pytest
from elastic_kit import UNBOUNDED, let_grow, look, vise
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from replay_model import Model, Pool, Row

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Guard, Priority, ReplaySpec
from shmbuf.buffers.replay.state import ReplayState
from shmbuf.format import geometry, words
from shmbuf.guard.scanner import Scanner
from shmbuf.guard.settings import write_settings

GAMMA = 0.9
BOUND = 1e6
WIDTH = 32  # enough for a key to pay
NAMES = ("terminated", "obs", "reward", "next_obs", "truncated")
# The checks of obs and of next_obs.
CHECKS = [
    ({}, {}),
    ({}, {}),
    ({"check": False}, {}),
    ({}, {"bound": BOUND}),
    ({"bound": BOUND}, {}),
]
seeds = st.integers(0, 2**32)


pickings = st.none() | st.lists(st.sampled_from(NAMES), min_size=1, max_size=3)


def assert_same(batch, index, expected, fields=None):
    assert set(batch) == set(fields or NAMES)
    for name, array in batch.items():
        got, wanted = array[index], expected[name]
        assert (got == wanted).all() or np.allclose(got, wanted, 1e-12, 0, equal_nan=True), name


def fails(field, value):
    return field.check and not (abs(value) <= (field.bound or 1e38)).all()


class ReplayMachine(RuleBasedStateMachine):
    @initialize(seed=seeds)
    def allocate(self, seed):
        rng = np.random.default_rng(seed)
        lanes, envs, frames = (int(n) for n in rng.integers(1, 4, 3))
        store_once, self.prioritized, self.guarded = (bool(b) for b in rng.integers(0, 2, 3))
        pad, self.lane_steps = str(rng.choice(["repeat", "zero"])), int(rng.integers(4, 14))
        self.end_chance = rng.choice([0.05, 0.2, 0.7, 1.0], p=[0.3, 0.4, 0.2, 0.1])
        self.jump_chance = rng.choice([0, 0.1, 0.6, 1.0])  # resets, interventions, a normaliser
        pooled, self.elastic = (kind := rng.integers(5)) > 0, kind in (2, 3)
        obs, next_obs = [
            Field(WIDTH, compress=bool(kind >= 3 and rng.random() < 0.8), **checks)
            for checks in CHECKS[rng.integers(len(CHECKS))]
        ]
        reward = Field(dtype="float64", mutable=bool(rng.integers(2)))
        if reward.mutable and not (store_once or obs.compress):
            obs = dataclasses.replace(obs, mutable=True)
        self.samplers = int(rng.integers(1, 4)) if self.prioritized else 1
        kinds = (Field(dtype="bool"), obs, reward, next_obs, Field())
        self.fields = dict(zip(NAMES, kinds, strict=True))
        self.top_certain = self.top_possible = 0.0
        stack = {"obs": frames} if frames > 1 else None
        block_steps = int(rng.choice([1, 2, 3, 4]))
        self.lane_steps *= 1 + 3 * self.elastic
        self.least, self.capacity = 4 * lanes * envs, self.lane_steps * lanes * envs
        checks = bool(rng.random() < 0.7)
        replay = ReplaySpec(
            self.fields,
            self.capacity,
            writers=lanes,
            envs_per_writer=envs,
            episodes=Episodes(store_once=store_once, stack=stack, pad=pad, check_continuity=checks),
            priority=Priority(alpha=0.5, epsilon=0, samplers=self.samplers)
            if self.prioritized
            else None,
            pooled=bool(pooled),
            min_capacity=self.least if self.elastic else None,
        )
        self.folder = tempfile.mkdtemp(dir=os.environ["SHMBUF_DIR"])
        self.model = Model(lanes, envs, frames, pad, store_once, checks)
        self.serial = 0
        along = [name for name in NAMES if rng.random() < 0.2] or None
        batches = BatchSpec("replay", 6, 2, n_step=3, gamma=GAMMA, along=along)
        specs = {"replay": replay, "batches": batches}
        # A pool this small would have blocks of one step.
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(
            mock.patch.object(geometry, "_block_steps", return_value=block_steps)
        )
        if block_steps % 2:  # the lanes share pages of their tables, as hundreds of them do
            self.stack.enter_context(mock.patch.object(geometry, "_SMALL_TABLES_BYTES", 0))
        self.limit = self.stack.enter_context(vise(stepped=True))
        # Where the model cannot tell which rows go, it is told, and checks all else.
        self.told_of_evictions = self.elastic
        self.adopt(shmbuf.allocate(None, specs, guard=False, cushion=0))
        if pooled and not self.elastic:
            blocks = ReplayState.of(self.session, "replay").storage.geometry.blocks
            self.model.pool = Pool(self.model.oldest, block_steps, blocks)
        self.lane_steps *= lanes if pooled else 1

    def adopt(self, arena):
        self.arena, self.replay = arena, arena.replay(seed=0)
        self.writers = [shmbuf.attach(arena.name) for _ in range(self.model.lanes)]
        self.ranks = [shmbuf.attach(arena.name) for _ in range(self.samplers - 1)]
        self.waiting = [rank.replay(seed=1 + number) for number, rank in enumerate(self.ranks)]
        self.fresh = [True] * self.model.lanes
        self.session = arena._ref.session()
        if self.guarded:  # without its process, so that a rule decides how far it has come
            write_settings(self.session.segment, Guard(dump_dir=self.folder))

    def close(self):
        for arena in (*self.writers, *self.ranks, self.arena):
            arena.close()

    def teardown(self):
        if hasattr(self, "arena"):
            self.close()
            self.stack.close()
            shutil.rmtree(self.folder)

    def new_obs(self, rng):
        self.serial += 1
        odd = self.guarded and rng.random() < 0.04
        # Mostly a background that changes now and then, and sometimes noise.
        source = rng if rng.random() < 0.1 else np.random.default_rng(self.serial // 40)
        obs = source.random(WIDTH, np.float32) * (source.random() < 0.8)
        obs[:2] = self.serial, rng.choice([np.nan, 2 * BOUND]) if odd else 0
        return obs

    def new_row(self, rng, lane, env, priority):
        model, fields = self.model, self.fields
        rows = model.history[lane][env]
        goes_on = rows and not rows[-1].ends and rng.random() >= self.jump_chance
        obs, next_obs = rows[-1].next_obs if goes_on else self.new_obs(rng), self.new_obs(rng)
        reward = np.nan if self.guarded and rng.random() < 0.04 else float(rng.normal())
        bad = np.isnan(reward) or fails(fields["obs"], obs) or fails(fields["next_obs"], next_obs)
        ends = rng.random() < self.end_chance
        return Row(
            id=(len(rows) * model.envs + env) * model.lanes + lane,
            obs=obs,
            next_obs=next_obs,
            reward=reward,
            terminated=bool(ends and (kind := rng.integers(3)) != 0),
            truncated=bool(ends and kind != 1),
            valid=rng.random() > 0.08,
            bad=bad or (model.frames > 1 and fails(fields["next_obs"], obs)),
            after_break=self.fresh[lane],
            priority=float(rng.uniform(0.1, 0.9)) if priority else None,
        )

    @rule(seed=seeds)
    def add(self, seed):
        # A seed can come twice, and rewards must be unique.
        rng, model, added = np.random.default_rng([seed, self.serial]), self.model, []
        lane, priority = int(rng.integers(model.lanes)), self.prioritized and rng.random() < 0.7
        for _ in range(rng.choice([1, 1, 2, 3, 5, 17])):
            added += [self.new_row(rng, lane, env, priority) for env in range(model.envs)]
            model.append_step(lane, added[-model.envs :])
            self.fresh[lane] = False
        (writer := self.writers[lane].replay(lane=lane)).add(
            {name: np.array([getattr(row, name) for row in added]) for name in NAMES},
            valid=[row.valid for row in added],
            priority=[row.priority for row in added] if priority else None,
        )
        assert writer.last_ids.tolist() == [row.id for row in added]
        self.age_out(lane)
        if self.prioritized:
            self.give_leaves(added, look=not priority or rng.random() < 0.5)

    def give_leaves(self, added, look):
        """A row without a priority gets the highest that the sampler has seen at its next look."""
        usable = {row.id for row in self.usable()} if look else ()
        for row in added:
            if row.priority is not None:
                row.leaf = row.priority**0.5
                self.top_possible = max(self.top_possible, row.leaf)
                self.top_certain = max(self.top_certain, row.leaf * (row.id in usable))
            elif self.top_certain == self.top_possible and row.id in usable:
                row.leaf = self.top_certain or 1.0
        if look:
            self.replay.update_priorities([], [])

    def age_out(self, lane):
        storage = ReplayState.of(self.session, "replay").storage
        if not self.told_of_evictions:
            self.model.age_out(lane, self.lane_steps)
            return
        oldest = [state.oldest // self.model.envs for state in storage.lanes()]
        assert all(map(int.__ge__, oldest, self.model.oldest))
        self.model.oldest[:] = oldest
        if self.elastic and not self.replay._state().control[words.LOG_SHORTAGE]:
            added = sum(len(rows) for envs in self.model.history for rows in envs)
            assert len(self.model.held()) >= min(self.least, added)

    @precondition(lambda self: self.elastic)
    @rule(seed=seeds)
    def give_back(self, seed):
        rng, least = np.random.default_rng(seed), self.replay._state().layout.least_bytes
        size = rng.uniform(least, self.arena.stats()["replay"].reserved_bytes)
        self.limit.set(int(size * 41 / 40))
        look(self.arena)
        self.limit.set(UNBOUNDED)
        if rng.random() < 0.7:
            let_grow(self.replay)
        self.age_out(0)

    @rule(lane=st.integers(0, 2), how=st.sampled_from(["leave", "release", "say"]))
    def break_time(self, lane, how):
        lane %= self.model.lanes
        if how == "release":
            self.writers[lane].replay(lane=lane).release_lane()
        elif how == "leave":
            self.writers[lane].close()
            self.writers[lane] = shmbuf.attach(self.arena.name)
        else:
            self.writers[lane].replay(lane=lane).break_episodes()
        if not self.fresh[lane]:
            self.model.settle(lane)
            self.age_out(lane)
        self.fresh[lane] = True

    @precondition(lambda self: self.samplers > 1)
    @rule()
    def let_another_rank_sample(self):
        self.waiting.append(self.replay)
        self.replay = self.waiting.pop(0)

    @precondition(lambda self: self.fields["reward"].mutable and self.model.held())
    @rule(seed=seeds)
    def write_back(self, seed):
        rng, model = np.random.default_rng([seed, self.serial]), self.model
        names = ["obs", "reward"][rng.integers(2) if self.fields["obs"].mutable else 1 :]
        names, held = names[: rng.integers(1, 3)], {row.id for row in model.held()}
        ever = [row for envs in model.history for rows in envs for row in rows if not row.bad]
        chosen = [ever[index] for index in rng.integers(len(ever), size=8)] if ever else []
        new = [{"obs": self.new_obs(rng), "reward": rng.normal()} for _ in chosen]
        for row, values in zip(chosen, new, strict=True):
            checks = [self.fields["obs"]] + [self.fields["next_obs"]] * (model.frames > 1)
            bad = "obs" in names and any(fails(field, values["obs"]) for field in checks)
            for name in names if row.id in held and not bad else ():
                setattr(row, name, values[name])
        if chosen:
            arrays = {name: np.array([values[name] for values in new]) for name in names}
            late = self.replay.update([row.id for row in chosen], arrays)
            assert late == sum(not self.is_or_will_be_readable(row) for row in chosen)

    @precondition(lambda self: self.guarded)
    @rule()
    def let_the_guard_catch_up(self):
        Scanner(self.session).scan_round()

    @rule()
    def save_and_restore(self):
        self.told_of_evictions, self.model.pool = self.replay.spec.pooled, None
        self.arena.save(path := os.path.join(self.folder, "snapshot"))
        self.close()
        self.adopt(shmbuf.restore(None, path, guard=False, cushion=0))
        for lane in range(self.model.lanes):
            self.model.settle(lane)

    def is_or_will_be_readable(self, row):
        """Stored once, an env's newest row may yet get its next observation."""
        lane, rows, step = self.model.locate(row.id)
        if step == len(rows) - 1 and step >= self.model.oldest[lane]:
            return row.valid and not row.bad and self.model.stack(lane, rows, step) is not None
        return self.model.can_sample(row.id)

    def usable(self):
        return [row for row in self.model.held() if self.model.can_sample(row.id)]

    def refuses_windows(self):
        """Checks that it does so exactly when most of its steps do not join up."""
        refuses = False
        try:
            self.replay.sample(1, n_step=2, uniform=True, timeout=0)
        except shmbuf.SchemaError as error:
            refuses = "do not join up" in str(error)
        except (shmbuf.Timeout, shmbuf.BadValue):
            if not len(self.replay):
                return False
        assert self.model.mostly_jumps() in (refuses, None)
        return refuses

    def check_transitions(self, batch, n_step, fields=None, along=None):
        assert (batch.mask is None) == (along is None)
        for index, row_id in enumerate(batch.ids):
            assert self.model.can_sample(row_id)
            expected, discount = self.model.transition(row_id, n_step, GAMMA)
            steps = self.model.steps_along(row_id, n_step) if along else ()
            for name in set(along or ()):
                padding = np.zeros_like(expected[name])
                expected[name] = np.array([step[name] if step else padding for step in steps])
                assert batch[name][index].shape == expected[name].shape
                assert batch.mask[index].tolist() == [step is not None for step in steps]
            assert_same(batch, index, expected, fields)
            assert batch.discounts[index] == pytest.approx(discount)

    def check_weights(self, batch, beta, uniform=False):
        if uniform or not self.prioritized:
            assert batch.weights is None
            return
        located = map(self.model.locate, batch.ids)
        leaves = np.array([rows[step].leaf or np.nan for _, rows, step in located])
        least = (batch.weights ** (1 / beta) * leaves)[~np.isnan(leaves)]
        assert batch.weights.max() == 1 and np.allclose(least, least[:1], rtol=1e-4)

    @rule(n_step=st.integers(1, 5), fields=pickings, along=pickings, uniform=st.booleans())
    def sample(self, n_step, fields, along, uniform):
        fields = fields and fields + (along or [])
        options = {"n_step": n_step, "fields": fields, "along": along}
        options |= {"uniform": uniform, "timeout": 0}
        stacks = self.model.frames > 1 and {"obs", "next_obs"} & set(fields or NAMES)
        if self.refuses_windows() and (n_step > 1 or stacks):
            with pytest.raises(shmbuf.SchemaError, match="do not join up"):
                self.replay.sample(1, **options)
            return
        if not self.usable():
            with pytest.raises((shmbuf.Timeout, shmbuf.BadValue)):
                self.replay.sample(1, **options)
            return
        batch = self.replay.sample(20, gamma=GAMMA, **options)
        self.check_transitions(batch, n_step, fields, along)
        self.check_weights(batch, 0.4, uniform)
        self.check_transitions(
            self.replay.sample(20, gamma=GAMMA, out=batch, **options), n_step, fields, along
        )
        if not self.refuses_windows():
            chunks = self.replay.sample(10, n_step=4, gamma=GAMMA, along=NAMES, timeout=0)
            self.check_transitions(chunks, 4, along=NAMES)
        picked = self.replay.get(batch.ids, fields=fields)
        for index, row_id in enumerate(batch.ids):
            assert_same(picked, index, self.model.transition(row_id)[0], fields)

    @precondition(lambda self: self.usable())
    @rule()
    def every_usable_row_is_drawn(self):
        drawn = self.replay.sample(8000, fields=["reward"], timeout=0).ids
        assert set(drawn.tolist()) == {row.id for row in self.usable()}

    @precondition(lambda self: self.usable() and self.model.mostly_jumps() is False)
    @rule()
    def go_through_the_double_buffer(self):
        self.save_and_restore()  # so that no slot was filled before the latest rows came
        for batch in next(batches := self.arena.batches(timeout=30)):
            self.check_transitions(batch, 3, along=batches.spec.along)
            self.check_weights(batch, 0.4)
        self.save_and_restore()

    @precondition(lambda self: self.usable() and self.model.mostly_jumps() is False)
    @rule(seed=seeds, fields=pickings)
    def sample_sequences(self, seed, fields):
        rng, model = np.random.default_rng(seed), self.model
        length, burn_in, stride = (int(n) for n in rng.integers((1, 0, 1), (6, 4, 4)))
        full, uniform = (bool(chance < 0.3) for chance in rng.random(2))
        options = {"burn_in": burn_in, "stride": stride, "full": full, "uniform": uniform}
        options |= {"fields": fields, "timeout": 0}

        def real_steps(row_id):
            return range(-model.steps_behind(row_id, burn_in), model.steps_ahead(row_id, length))

        starts = {
            row.id for row in self.usable() if stride == 1 or model.is_stride_start(row.id, stride)
        }
        starts = {each for each in starts if not full or len(real_steps(each)) == burn_in + length}
        if not starts:
            with pytest.raises((shmbuf.Timeout, shmbuf.SchemaError), match=r"full=True|stride="):
                self.replay.sample_sequences(1, length, **options)
            return
        assert set(self.replay.sample_sequences(3000, length, **options).ids.tolist()) == starts
        batch = self.replay.sample_sequences(8, length, **options)
        self.check_weights(batch, 0.4, uniform)
        for index, row_id in enumerate(batch.ids):
            real = real_steps(row_id)
            for t, offset in enumerate(range(-burn_in, length)):
                step_id = row_id + offset * model.envs * model.lanes if offset in real else -1
                assert (batch.mask[index, t], batch.step_ids[index, t]) == (offset in real, step_id)
                expected = (
                    model.transition(step_id)[0] if offset in real else dict.fromkeys(NAMES, 0)
                )
                assert_same(batch, (index, t), expected, fields)

    @rule()
    def sample_episodes(self):
        lengths = {row.id: self.model.episode_length(row.id) for row in self.model.held()}
        if not any(lengths.values()):
            with pytest.raises((shmbuf.Timeout, shmbuf.BadValue)):
                self.replay.sample_episodes(1, timeout=0)
            return
        episodes = self.replay.sample_episodes(9, timeout=0)
        sizes = [len(episode.ids) for episode in episodes]
        assert sum(sizes[:-1]) < 9 <= sum(sizes)
        for episode in episodes:
            assert len(episode.ids) == lengths[episode.ids[0]]
            for index, row_id in enumerate(episode.ids):
                assert_same(episode, index, self.model.transition(row_id)[0])

    @precondition(lambda self: self.prioritized and self.usable())
    @rule(seed=seeds)
    def update_priorities(self, seed):
        rng, model = np.random.default_rng(seed), self.model
        gone = [
            rows[0]
            for lane, envs in enumerate(model.history)
            for rows in envs
            if model.oldest[lane]
        ]
        chosen = [row for row in self.usable() if rng.random() < 0.5]
        for row in chosen:
            row.priority = float(rng.uniform(0.1, 0.9))
            row.leaf = row.priority**0.5
            self.top_certain = max(self.top_certain, row.leaf)
            self.top_possible = max(self.top_possible, row.leaf)
        errors = [-row.priority for row in chosen] + [0.5] * len(gone)
        assert self.replay.update_priorities([row.id for row in chosen + gone], errors) == len(gone)

    @rule()
    def export(self):
        chunks = list(self.replay.export(chunk_rows=5))
        assert [i for chunk in chunks for i in chunk.ids] == [row.id for row in self.usable()]
        for chunk in chunks:
            for index, row_id in enumerate(chunk.ids):
                assert_same(chunk, index, self.model.transition(row_id)[0])

    @precondition(lambda self: self.model.frames == 1 and self.usable())
    @rule(seed=seeds)
    def export_and_add_elsewhere(self, seed):
        """Windows in the copy are never wrong, and as long as the original's in whole chunks."""
        rng, model = np.random.default_rng(seed), self.model
        envs, chunk_rows = rng.choice([1, model.envs]), rng.choice([None, 4, 2 * model.envs])
        once = bool(rng.integers(2))
        episodes = Episodes(store_once=once, mean_length=1, check_continuity=model.checks)
        fields = {**self.fields, **dict.fromkeys(("obs", "next_obs"), Field(WIDTH, check=False))}
        spec = ReplaySpec(fields, 2000 * envs, envs_per_writer=envs, episodes=episodes)
        # An update changes an observation, and the copy compares what it is given.
        compared, compares = model.store_once or model.checks, once or model.checks
        finds_more_jumps = compares and (not compared or self.fields["obs"].mutable)
        by_reward = {row.reward: row.id for row in self.usable()}
        with shmbuf.allocate(None, {"copy": spec}, guard=False) as arena:
            copy = arena.replay(seed=0)
            for chunk in self.replay.export(chunk_rows=chunk_rows):
                copy.add(chunk)
            copy.break_episodes()
            assert len(copy) == len(by_reward)
            if copy._state().storage.native.count_jumps():
                assert self.jump_chance > 0.5 or self.fields["obs"].mutable
                return
            batch = copy.sample(200, n_step=3, gamma=GAMMA, timeout=0)
            for index, reward in enumerate(copy.get(batch.ids)["reward"]):
                steps = round(np.log(batch.discounts[index]) / np.log(GAMMA))
                expected, discount = model.transition(by_reward[reward], steps, GAMMA)
                assert_same(batch, index, expected)
                assert batch.discounts[index] == pytest.approx(discount)
                if chunk_rows is None and not finds_more_jumps:
                    assert steps == model.steps_ahead(by_reward[reward], 3)

    @invariant()
    def counts_agree(self):
        assert len(self.replay) == sum(row.valid for row in self.model.held())
        history, stats = self.model.history, self.arena.stats()["replay"]
        if self.replay.spec.pooled and not self.elastic:
            added = sum(len(rows) for envs in history for rows in envs)
            assert len(self.model.held()) >= min(self.capacity, added)
        for lane, envs in enumerate(history):
            held = [row for rows in envs for row in rows[self.model.oldest[lane] :]]
            assert stats.lanes[lane].held == sum(row.valid for row in held)
        assert self.replay.added == sum(
            row.valid for envs in history for rows in envs for row in rows
        )


@pytest.fixture(autouse=True)
def little_room_for_finals(monkeypatch):
    monkeypatch.setattr(geometry, "_PLANNED_FINALS_BYTES", 0)


@pytest.mark.parametrize(
    "examples", [12, pytest.param(60, marks=pytest.mark.exhaustive)], ids=["few", "many"]
)
def test_random_histories(examples):
    chosen = settings(
        max_examples=int(os.environ.get("SHMBUF_TEST_EXAMPLES", examples)),
        stateful_step_count=40,
        phases=[Phase.generate],  # steps are drawn from seeds, which do not shrink
    )
    run_state_machine_as_test(ReplayMachine, settings=chosen)
